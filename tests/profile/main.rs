//! Heap profiles of the installed allocator. `tests/scripts/check-tools` reads them with Go's pprof.

mod environment;
mod estimates;
mod hazards;
mod reader;
#[path = "../support/mod.rs"]
mod support;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();
