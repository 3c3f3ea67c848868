//! Runs work in forked children, one after another. Each then sleeps until all are done.

use std::io::{self, Read, Write};

use crate::deadline;
use crate::usage::{self, Usage};

/// Returns the memory of the whole family, as it is when the last child is done.
pub fn run(count: usize, work: impl Fn(usize)) -> io::Result<Usage> {
    let (mut release_reader, release_writer) = io::pipe()?;
    let mut children = Vec::new();
    for index in 0..count {
        let (mut done_reader, mut done_writer) = io::pipe()?;
        // SAFETY: the benchmark has no other thread between phases, and an allocator guards its own.
        let child = unsafe { libc::fork() };
        if child < 0 {
            return Err(io::Error::last_os_error());
        }
        if child == 0 {
            drop(release_writer);
            deadline::set();
            work(index);
            let waited = done_writer.write_all(&[0]).and_then(|()| release_reader.read(&mut [0]));
            // SAFETY: `_exit` may be called at any time.
            unsafe { libc::_exit(i32::from(waited.is_err())) };
        }
        drop(done_writer);
        children.push(child);
        done_reader.read_exact(&mut [0]).map_err(|_| io::Error::other("a forked child has died"))?;
    }
    let mut family = usage::of_family(&children)?;
    drop(release_writer);
    for child in children {
        let (status, resources) = usage::wait(child)?;
        if !status.success() {
            return Err(io::Error::other(format!("a forked child has failed: {status}")));
        }
        family.peak = family.peak.max(resources.ru_maxrss as u64 * 1024);
    }
    Ok(family)
}
