//! Binds this thread, and so the program that it becomes, to a NUMA node.

use std::path::PathBuf;

use megablock::__cli::{bind_thread_memory, entries, name_of, usable_nodes};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use crate::output::Failure;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub fn argument(text: &str) -> Result<u32, &'static str> {
    text.trim().parse().map_err(|_| "expected the number of one node, such as 0")
}

pub fn folder(node: u32) -> PathBuf {
    format!("/sys/devices/system/node/node{node}").into()
}

pub fn bind(node: u32) -> Result<(), Failure> {
    let usable: Vec<_> = usable_nodes().collect();
    if !usable.is_empty() && !usable.contains(&node) {
        return Err(
            format!("cannot use node {node}: the nodes with memory for this process are {usable:?}").into()
        );
    }
    bind_thread_memory(node).map_err(|error| {
        format!("cannot use node {node}: set_mempolicy: {error}; in a container, that needs CAP_SYS_NICE")
    })?;
    let allowed = sched_getaffinity(THIS_THREAD)?;
    let cpus: Vec<usize> = entries(&folder(node))
        .into_iter()
        .filter_map(|entry| name_of(&entry).strip_prefix("cpu")?.parse().ok())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .collect();
    // A node may have only memory.
    if !cpus.is_empty() {
        let mut set = CpuSet::new();
        cpus.into_iter().try_for_each(|cpu| set.set(cpu))?;
        sched_setaffinity(THIS_THREAD, &set)?;
    }
    Ok(())
}
