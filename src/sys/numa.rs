//! Which node a thread should take memory from, and the policy of a mapping. `/sys` may be absent.
#![allow(unsafe_code, reason = "system calls")]

use core::ffi::{c_int, c_uint};
use core::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::file;
use super::syscall::syscall;
use super::{Access, Backing, Errno, Extent, memory, thread};

/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;
/// CPUs from this number up pay a system call for each look-up.
const REMEMBERED_CPUS: usize = 1024;

/// Each CPU's node plus one, or zero until it is known.
static NODE_OF_CPU: [AtomicU16; REMEMBERED_CPUS] = [const { AtomicU16::new(0) }; _];

const MPOL_DEFAULT: c_int = 0;
const MPOL_PREFERRED: usize = 1;
const MPOL_BIND: usize = 2;
const MPOL_INTERLEAVE: usize = 3;
const MPOL_LOCAL: c_int = 4;
const MPOL_F_NODE: usize = 1;
const MPOL_F_ADDR: usize = 2;
const MPOL_F_MEMS_ALLOWED: usize = 4;

#[derive(Clone, Copy)]
struct NodeSet([u64; MAX_NODES / 64]);

impl NodeSet {
    const EMPTY: Self = Self([0; MAX_NODES / 64]);
    /// The kernel reads one bit fewer than it is told.
    const BITS: usize = MAX_NODES + 1;

    fn only(node: u32) -> Self {
        Self(core::array::from_fn(|word| u64::from(word == node as usize / 64) << (node % 64)))
    }

    fn contains(&self, node: u32) -> bool {
        self.0.get(node as usize / 64).is_some_and(|word| word >> (node % 64) & 1 == 1)
    }

    fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    fn iter(self) -> impl Iterator<Item = u32> {
        (0..MAX_NODES as u32).filter(move |&node| self.contains(node)).take(self.len())
    }
}

fn get_mempolicy(addr: usize, flags: usize) -> Result<(c_int, NodeSet), Errno> {
    let (mut mode, mut nodes) = (0, NodeSet::EMPTY);
    let (mode_out, nodes_out) = (&raw mut mode, nodes.0.as_mut_ptr());
    // SAFETY: both outputs are live, and the set has the stated size.
    unsafe { syscall!(SYS_get_mempolicy, mode_out, nodes_out, NodeSet::BITS, addr, flags) }?;
    Ok((mode, nodes))
}

fn mbind(extent: Extent, mode: usize, nodes: &NodeSet) -> Result<(), Errno> {
    let set = nodes.0.as_ptr();
    // SAFETY: the set is live and has the stated size; a policy does not change contents.
    unsafe { syscall!(SYS_mbind, extent.addr, extent.len, mode, set, NodeSet::BITS, 0) }.map(drop)
}

fn may_set_policy(allowed: &NodeSet) -> bool {
    mbind(Extent::new(0, 0), MPOL_PREFERRED, allowed).is_ok()
}

/// The nodes of the process's cpuset. Without the call, only a machine of one node is known.
fn allowed_now() -> Option<NodeSet> {
    let errno = match get_mempolicy(0, MPOL_F_MEMS_ALLOWED) {
        Ok((_, nodes)) => return Some(nodes),
        Err(errno) => errno,
    };
    let has_one_node = file::for_setup(|files| {
        match files.read_line(format_args!("/sys/devices/system/node/has_memory"), &mut [0; 32]) {
            Some(nodes) => nodes == "0",
            // A kernel without NUMA lacks the call and the file. A sandbox may hide both, and then all of `/sys`.
            None => errno == Errno(libc::ENOSYS) || files.open(c"/sys/devices/system/cpu/online").is_ok(),
        }
    });
    has_one_node.then(|| NodeSet::only(0))
}

/// The size of a node's memory, if it is known.
pub(crate) fn memory_of(node: u32) -> Option<usize> {
    file::for_setup(|files| {
        // The first line is "Node 0 MemTotal: 4096 kB".
        let mut buffer = [0; 64];
        let line =
            files.read_line(format_args!("/sys/devices/system/node/node{node}/meminfo"), &mut buffer)?;
        line.split_ascii_whitespace().nth(3)?.parse::<usize>().ok()?.checked_mul(1024)
    })
}

/// The bytes that a node has free in hugetlb pages of this size, if that is known.
pub(crate) fn free_hugetlb_of(node: u32, page: usize) -> Option<usize> {
    let kib = page >> 10;
    let path = format_args!("/sys/devices/system/node/node{node}/hugepages/hugepages-{kib}kB/free_hugepages");
    file::for_setup(|files| files.read_number(path))?.checked_mul(page)
}

/// The nodes that memory may come from now, if the kernel will say.
pub fn usable_nodes() -> impl Iterator<Item = u32> {
    allowed_now().unwrap_or(NodeSet::EMPTY).iter()
}

/// From now on the calling thread takes memory only from this node, and so does a program that it becomes.
#[cfg(feature = "cli")]
pub fn bind_thread_memory(node: u32) -> std::io::Result<()> {
    let nodes = NodeSet::only(node);
    // SAFETY: the set is live and has the stated size.
    unsafe { syscall!(SYS_set_mempolicy, MPOL_BIND, nodes.0.as_ptr(), NodeSet::BITS) }
        .map(drop)
        .map_err(|Errno(code)| std::io::Error::from_raw_os_error(code))
}

fn cpu_and_node() -> Option<(usize, u32)> {
    let (mut cpu, mut node): (c_uint, c_uint) = (0, 0);
    // SAFETY: both outputs are live.
    unsafe { syscall!(SYS_getcpu, &raw mut cpu, &raw mut node) }.ok()?;
    Some((cpu as usize, node))
}

/// The node of the page at a mapped address, unless the kernel will not say.
pub(crate) fn node_at(addr: usize) -> Option<u32> {
    get_mempolicy(addr, MPOL_F_NODE | MPOL_F_ADDR).ok().map(|(node, _)| node as u32)
}

/// Where the kernel puts this thread's pages, found by faulting one in.
fn node_of_a_fresh_page() -> Option<u32> {
    let len = memory::page_size();
    let addr = memory::map(0, len, len, Backing::Small, Access::Now).ok()?;
    // SAFETY: the page was just mapped and is ours alone.
    unsafe { (addr as *mut u8).write_volatile(1) };
    let node = node_at(addr);
    // SAFETY: the page is not used again.
    let _ = unsafe { memory::unmap(Extent::new(addr, len)) };
    node
}

/// Which nodes a heap takes its memory from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodePolicy {
    /// The calling thread's, or any other when that is full.
    Local,
    /// This one, or any other when it is full.
    Preferred(u32),
    Bound(u32),
    /// Every usable one, a page at a time.
    Interleaved,
}

pub(crate) enum PolicyError {
    NoSuchNode(u32),
    /// The process may not set memory policies, as in a container with the default seccomp filter.
    Refused,
}

/// The nodes that the process may use, as they were at start.
pub(crate) struct Topology {
    allowed: NodeSet,
    /// Set when there is nothing to choose: the node that all memory is counted on.
    only_node: Option<u32>,
    /// `None` leaves placement to the kernel.
    policy: Option<NodePolicy>,
}

impl Topology {
    fn new(allowed: NodeSet, only_node: Option<u32>, policy: Option<NodePolicy>) -> Self {
        Self { allowed, only_node, policy }
    }

    pub fn detect() -> Self {
        let allowed = get_mempolicy(0, MPOL_F_MEMS_ALLOWED).map_or(NodeSet::EMPTY, |(_, nodes)| nodes);
        // A policy from `numactl` is the user's choice, and `mbind` would override it.
        let (mode, chosen) = get_mempolicy(0, 0).unwrap_or((MPOL_DEFAULT, NodeSet::EMPTY));
        let is_default = matches!(mode, MPOL_DEFAULT | MPOL_LOCAL);
        let choice = allowed.len() > 1 && is_default && may_set_policy(&allowed);
        let only_node =
            (!choice).then(|| if is_default { allowed } else { chosen }.iter().next().unwrap_or(0));
        Self::new(allowed, only_node, choice.then_some(NodePolicy::Local))
    }

    /// The topology of a heap that the program places itself. That wins over `numactl`, but not over a cpuset.
    pub fn with_policy(&self, policy: NodePolicy) -> Result<Self, PolicyError> {
        let node = match policy {
            NodePolicy::Local => return Ok(Self::new(self.allowed, self.only_node, self.policy)),
            NodePolicy::Preferred(node) | NodePolicy::Bound(node) => Some(node),
            NodePolicy::Interleaved => None,
        };
        let allowed = allowed_now().ok_or(PolicyError::Refused)?;
        if let Some(node) = node.filter(|&node| !allowed.contains(node)) {
            return Err(PolicyError::NoSuchNode(node));
        }
        // With one node there is nothing to choose yet, but a bound heap must stay there if its cpuset grows.
        let is_set =
            (allowed.len() > 1 || matches!(policy, NodePolicy::Bound(_))) && may_set_policy(&allowed);
        if allowed.len() > 1 && !is_set {
            return Err(PolicyError::Refused);
        }
        Ok(Self::new(allowed, node.or(allowed.iter().next()), is_set.then_some(policy)))
    }

    /// Gives a new mapping its policy. `node` is the one that it is counted on. A mere preference never fails.
    pub fn place(&self, extent: Extent, node: u32) -> Result<(), Errno> {
        match self.policy {
            None => Ok(()),
            Some(NodePolicy::Local | NodePolicy::Preferred(_)) => {
                mbind(extent, MPOL_PREFERRED, &NodeSet::only(node)).or(Ok(()))
            }
            Some(NodePolicy::Bound(_)) => mbind(extent, MPOL_BIND, &NodeSet::only(node)),
            Some(NodePolicy::Interleaved) => mbind(extent, MPOL_INTERLEAVE, &self.allowed),
        }
    }

    /// The nodes that memory is spread over, if it is interleaved over more than one.
    pub fn interleaved(&self) -> impl Iterator<Item = u32> {
        if self.policy == Some(NodePolicy::Interleaved) { self.allowed } else { NodeSet::EMPTY }.iter()
    }

    /// Whether pages that other nodes have free are out of reach.
    pub fn is_bound(&self) -> bool {
        matches!(self.policy, Some(NodePolicy::Bound(_))) && self.allowed.len() > 1
    }

    pub fn node(&self, position: usize) -> Option<u32> {
        match self.only_node {
            Some(node) => (position == 0).then_some(node),
            None => self.allowed.iter().nth(position),
        }
    }

    pub fn current_node(&self) -> u32 {
        if let Some(node) = self.only_node {
            return node;
        }
        let slot = thread::current_cpu().and_then(|cpu| NODE_OF_CPU.get(cpu));
        let known = slot.and_then(|slot| u32::from(slot.load(Relaxed)).checked_sub(1));
        // The pools share the table, and may have started in another cpuset.
        known.filter(|&node| self.allowed.contains(node)).unwrap_or_else(|| self.learn_current_node())
    }

    #[cold]
    fn learn_current_node(&self) -> u32 {
        let first_allowed = || self.allowed.iter().next().unwrap_or(0);
        let Some((cpu, mut node)) = cpu_and_node() else { return first_allowed() };
        if !self.allowed.contains(node) {
            // The CPU's own node has no memory, or lies outside the cpuset.
            node = node_of_a_fresh_page().unwrap_or_else(first_allowed);
        }
        if let Some(slot) = NODE_OF_CPU.get(cpu) {
            slot.store(node as u16 + 1, Relaxed);
        }
        node
    }
}
