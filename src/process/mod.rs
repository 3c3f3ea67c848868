//! The global and explicit heaps in a process, and their ties to loading, threads, `fork` and exit.
//!
//! Each part uses only those above it in this table.
//!
//! | Part | Job |
//! |---|---|
//! | `state`, `locals` | what the process and each thread hold: the global heap, its settings, the thread's cache |
//! | `registry` | the explicit heaps that exist |
//! | `gather` | reads a heap's counters and statistics |
//! | `users` | counts the threads that have used a heap |
//! | `helper` | the one thread that ticks all heaps, and when it starts and ends |
//! | `thread` | enrols a thread and gives it a cache, and takes that back at its exit |
//! | `controls` | what a program can ask of the global heap: figures, trims, and changes of settings |
//! | `exit`, `fork_gate`, `fork`, `load` | the hooks for those moments |
//! | `start` | makes the global heap |
//! | `rust_caller`, `debug_caller`, `c_caller`, `explicit` | the ways in |

#[cfg(feature = "malloc")]
pub(crate) mod c_caller;
pub(crate) mod controls;
mod exit;
pub(crate) mod explicit;
pub(crate) mod fork;
#[cfg(feature = "malloc")]
mod fork_gate;
mod gather;
pub(crate) mod helper;
mod load;
mod locals;
pub(crate) mod registry;
mod rust_caller;
mod start;
mod state;
mod thread;
mod users;

pub(crate) use controls::{counters, stats};
#[cfg(feature = "malloc")]
pub(crate) use locals::fix_thread_words;
#[cfg(any(feature = "malloc", feature = "profile"))]
pub(crate) use state::heap;
#[cfg(feature = "profile")]
pub(crate) use {
    locals::{is_in_c_call, unprofiled},
    state::{unless_forking, uses_system},
};

pub(crate) use crate::heap::Caller;

/// `controls::trim`, which also ends the spare explicit heaps.
pub(crate) fn trim(splits: bool) -> usize {
    explicit::spare::destroy_all() + controls::trim(splits)
}

cfg_if! {
    // The heap has `shortcuts` under the same condition.
    if #[cfg(all(debug_assertions, target_arch = "x86_64", not(any(megablock_invariants, loom, miri))))] {
        mod debug_caller;
        pub(crate) use debug_caller::ThisThread;
    } else {
        pub(crate) use rust_caller::ThisThread;
    }
}
