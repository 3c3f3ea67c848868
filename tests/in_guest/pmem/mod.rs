//! Durable remote writes, on emulated persistent memory and on NVMe.

mod command;
mod crash_points;
mod crashes;
mod cuts;
mod durability;
mod endings;
mod faults;
mod library;
#[path = "../../../examples/replicated_log/log.rs"]
mod log;
mod power_cut;
mod versions;
mod write_log;

use megablock::pmem::{Client, Method, Server, ServerBuilder, Target};

use crate::guest::shell;
use crate::pattern;
use crate::rdma::ADDRESS;
use crate::support::child::is_isolated;

const RAM_DISKS: &str = "modprobe brd rd_nr=4 rd_size=65536";
const DEVDAX: &str = "/dev/dax0.0";
/// What an RPC client says when it connects.
const GREETING: &[u8] = b"MBPM\x02R";

/// Returns the devdax device. Changing the namespace's mode takes seconds, so it is not changed back.
fn devdax() -> &'static str {
    shell(&format!("[ -e {DEVDAX} ] || ndctl create-namespace -f -e namespace0.0 -m devdax -a 2M"));
    DEVDAX
}

/// A sparse file of 64 MiB on a new ext4, which is unmounted on drop.
struct Mounted(&'static str);

fn mount(device: &str, options: &str) -> Mounted {
    if !is_isolated() {
        shell(&format!(
            "modprobe ext4; mkdir -p /run/disk; mkfs.ext4 -qF -b 4096 {device} 100M; mount {options} {device} /run/disk
             truncate -s 64M /run/disk/target"
        ));
    }
    Mounted("/run/disk/target")
}

fn ordinary_file() -> Mounted {
    mount("/dev/nvme0n1", "")
}

fn fsdax() -> Mounted {
    shell("grep -qs 1 /sys/block/pmem0/queue/dax || ndctl create-namespace -f -e namespace0.0 -m fsdax");
    mount("/dev/pmem0", "-o dax")
}

impl Drop for Mounted {
    fn drop(&mut self) {
        shell("umount /run/disk");
    }
}

/// Whether to crash as often as the docs state, which takes minutes.
fn is_long_run() -> bool {
    std::env::var_os("LONG_RUNS").is_some()
}

fn one_sided() -> ServerBuilder {
    Server::builder().ddio_off(true).allow_software_write_read(true)
}

fn serve(settings: ServerBuilder, path: &str) -> Server {
    settings.start(Target::open(path).unwrap(), (ADDRESS, 0)).unwrap()
}

fn connect(server: &Server, method: Method) -> Client {
    Client::builder().method(method).connect(server.local_addr()).unwrap()
}

/// Bytes that depend on `start` and on their place.
fn known(start: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    pattern::fill(&mut bytes, start);
    bytes
}

fn read(client: &mut Client, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    client.read(offset, &mut bytes).unwrap();
    bytes
}
