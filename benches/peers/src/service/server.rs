//! The allocators, and a server process that runs on one of them.

use std::io::{BufRead, BufReader, Error, Result};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use megablock_peers::launch::{JEMALLOC_BACKGROUND, JEMALLOC_SETTINGS, JEMALLOC_THREAD};
use megablock_peers::status::{Memory, has_thread};
use megablock_peers::svg::{MEGABLOCK_COLOUR, PEER_COLOUR};

pub struct Allocator {
    pub name: &'static str,
    pub binary: &'static str,
    pub colour: &'static str,
}

pub static ALLOCATORS: [Allocator; 3] = [
    Allocator { name: "megablock", binary: "serve-megablock", colour: MEGABLOCK_COLOUR },
    Allocator { name: "jemalloc", binary: "serve-jemalloc", colour: PEER_COLOUR },
    Allocator { name: "mimalloc", binary: "serve-mimalloc", colour: "#0ea5e9" },
];

/// Dropping it ends the process.
pub struct Server {
    child: Child,
    is_jemalloc: bool,
    pub port: u16,
}

impl Server {
    pub fn start(binaries: &Path, allocator: &Allocator) -> Result<Self> {
        let child = Command::new(binaries.join(allocator.binary))
            .env(JEMALLOC_SETTINGS, JEMALLOC_BACKGROUND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        // The server exists before its port is known, so that every error below ends the process.
        let (mut server, mut line) =
            (Self { child, is_jemalloc: allocator.name == "jemalloc", port: 0 }, String::new());
        BufReader::new(server.child.stdout.take().expect("the output is piped")).read_line(&mut line)?;
        server.port = line.trim().parse().map_err(|_| Error::other("the server printed no port"))?;
        Ok(server)
    }

    /// Call it after the run: the thread names itself, and may not have done so when the port is printed.
    pub fn check_background_thread(&self) -> Result<()> {
        if self.is_jemalloc && !has_thread(&self.child.id().to_string(), JEMALLOC_THREAD) {
            return Err(Error::other("jemalloc did not start its background thread"));
        }
        Ok(())
    }

    pub fn memory(&self) -> Result<Memory> {
        Memory::of(&self.child.id().to_string()).ok_or_else(|| Error::other("the server has exited"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
