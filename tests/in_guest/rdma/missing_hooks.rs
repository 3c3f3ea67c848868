//! Takes the place of the crate's hooks in a build without `--cfg megablock_pretend`.
//!
//! The tests that need the hooks then still compile, and they fail rather than go missing.

use std::ffi::c_void;

use megablock::rdma::EndpointBuilder;

const ADVICE: &str = "this test needs `--cfg megablock_pretend`; run it through tests/guest/test";

type RegisterDmaBuf = unsafe extern "C" fn(*mut c_void, u64, usize, u64, i32, u32) -> *mut c_void;

#[allow(clippy::missing_safety_doc, reason = "these only panic, and are unsafe because the real hooks are")]
pub trait MissingHooks: Sized {
    unsafe fn __pretend(self, _has_windows: bool, _is_iwarp: bool) -> Self {
        panic!("{ADVICE}")
    }

    #[cfg_attr(not(feature = "gpu"), allow(dead_code, reason = "only the tests of GPUs call it"))]
    unsafe fn __pretend_dma_bufs(self, _register: RegisterDmaBuf) -> Self {
        panic!("{ADVICE}")
    }
}

impl MissingHooks for EndpointBuilder {}
