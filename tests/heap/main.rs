//! The installed allocator on the real kernel. These tests need no privilege and no set-up.

mod calls;
mod capacity;
mod controls;
mod counters;
mod fork;
mod host_process;
mod hostile;
mod mapping_names;
#[cfg(debug_assertions)]
mod misuse;
mod pages;
mod release;
mod settings;
mod sparse;
#[path = "../support/mod.rs"]
mod support;
mod system;
mod threads;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();
