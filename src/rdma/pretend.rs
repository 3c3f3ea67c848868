//! Hooks with which the guest's tests let Soft-RoCE pass for other devices.
//!
//! They bypass what keeps the API safe, so only a build with `--cfg megablock_pretend` has them.
#![allow(unsafe_code, reason = "passes duties on to the tests")]

use std::ffi::c_void;

use super::abi::RegisterDmaBuf;
use super::device::Device;
use super::settings::{EndpointBuilder, Overrides};

impl Overrides {
    pub fn apply(self, mut device: Device) -> Device {
        device.info.has_windows = self.has_windows.unwrap_or(device.info.has_windows);
        device.info.is_iwarp = self.is_iwarp.unwrap_or(device.info.is_iwarp);
        device.register_dma_buf = self.register_dma_buf;
        device
    }
}

impl EndpointBuilder {
    /// Treats the device as if it had windows, or spoke iWARP.
    ///
    /// # Safety
    ///
    /// With windows on Soft-RoCE, no peer reaches past its grant.
    #[doc(hidden)]
    pub unsafe fn __pretend(mut self, has_windows: bool, is_iwarp: bool) -> Self {
        self.overrides.has_windows = Some(has_windows);
        self.overrides.is_iwarp = Some(is_iwarp);
        self
    }

    /// Calls `register` in place of `ibv_reg_dmabuf_mr`.
    ///
    /// # Safety
    ///
    /// The function keeps that one's contract.
    #[doc(hidden)]
    pub unsafe fn __pretend_dma_bufs(mut self, register: RegisterDmaBuf<c_void>) -> Self {
        // SAFETY: the types differ only in what the result points to, which does not change the ABI.
        let register = unsafe { std::mem::transmute::<RegisterDmaBuf<c_void>, RegisterDmaBuf>(register) };
        self.overrides.register_dma_buf = Some(register);
        self
    }
}
