//! What can go wrong with an explicit heap, and the fix for it.

use std::{fmt, io};

use crate::process::explicit::Instance;
use crate::stats::Size;
use crate::sys::{Backing, FallbackCause};

/// The kinds of [`HeapError`], without their details.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeapErrorKind {
    /// A setting or a request is beyond its limits.
    InvalidInput,
    /// The memory cannot be placed on that node.
    NoSuchNode,
    /// The kernel does not let the process choose its nodes.
    NoMemoryPolicy,
    /// The hard limit has no room.
    OverLimit,
    /// The kernel has not given the memory.
    NoPages,
}

/// Why a [`Heap`](crate::Heap) or an [`MBlockAllocator`](crate::mblock::MBlockAllocator) could not be built,
/// or could not give memory. Its `Display` form names the fix.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields' names say it")]
pub enum HeapError {
    /// A setting is beyond its limits, or contradicts another.
    #[non_exhaustive]
    InvalidSettings { problem: String },
    /// A request for MBlocks is beyond its limits.
    #[non_exhaustive]
    InvalidRequest { problem: String },
    /// The memory cannot be placed on this node.
    #[non_exhaustive]
    NoSuchNode { node: u32, usable: Vec<u32> },
    /// The kernel does not let the process choose its nodes.
    NoMemoryPolicy,
    /// The hard limit has no room for these bytes.
    #[non_exhaustive]
    OverLimit { bytes: usize, limit: usize },
    /// The kernel has not given these bytes, on the lowest backing that was allowed.
    #[non_exhaustive]
    NoPages { bytes: usize, backing: Backing, cause: FallbackCause },
}

impl HeapError {
    pub(super) fn of_failure(instance: &Instance, bytes: usize, cause: FallbackCause) -> Self {
        match instance.spec.limit {
            Some(limit) if cause == FallbackCause::OverLimit => Self::OverLimit { bytes, limit },
            _ => Self::NoPages { bytes, backing: instance.heap.mblocks.limits().lowest, cause },
        }
    }

    /// For a request that has just failed.
    pub(super) fn noted(instance: &Instance, bytes: usize) -> Self {
        Self::of_failure(instance, bytes, instance.note_failure(bytes, false))
    }
}

impl fmt::Display for HeapError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::InvalidSettings { ref problem } => write!(f, "cannot build the heap: {problem}"),
            Self::InvalidRequest { ref problem } => write!(f, "cannot allocate MBlocks: {problem}"),
            Self::NoSuchNode { node, ref usable } => write!(
                f,
                "cannot place memory on node {node}: the usable nodes are {usable:?}; choose one of those, or check \
                 cpuset.mems"
            ),
            Self::NoMemoryPolicy => f.write_str(
                "cannot choose the heap's nodes: the kernel refuses mbind or get_mempolicy; allow both in the seccomp \
                 filter (in Docker, with --cap-add SYS_NICE), or choose no node",
            ),
            Self::OverLimit { bytes, limit } => write!(
                f,
                "cannot allocate {}: the heap's limit of {} has no room for it; free memory, or raise the limit",
                Size(bytes),
                Size(limit)
            ),
            Self::NoPages { bytes, backing, cause } => {
                write!(f, "cannot get {} on {backing}: {cause}", Size(bytes))
            }
        }
    }
}

crate::failure::error_interface!(HeapError, this =>
    kind: HeapErrorKind = match this {
        Self::InvalidSettings { .. } | Self::InvalidRequest { .. } => HeapErrorKind::InvalidInput,
        Self::NoSuchNode { .. } => HeapErrorKind::NoSuchNode,
        Self::NoMemoryPolicy => HeapErrorKind::NoMemoryPolicy,
        Self::OverLimit { .. } => HeapErrorKind::OverLimit,
        Self::NoPages { .. } => HeapErrorKind::NoPages,
    },
    io_kind: match this.kind() {
        HeapErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
        HeapErrorKind::NoSuchNode => io::ErrorKind::NotFound,
        HeapErrorKind::NoMemoryPolicy => io::ErrorKind::PermissionDenied,
        HeapErrorKind::OverLimit | HeapErrorKind::NoPages => io::ErrorKind::OutOfMemory,
    },
    source: None
);
