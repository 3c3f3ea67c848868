//! The runtime's streams and events, which put work on the GPU in order.
//!
//! A wait that fails proves nothing: the work may still be queued. Whatever that work names is freed or
//! handed back only after a wait has succeeded, and is leaked otherwise.
#![allow(unsafe_code, reason = "calls the runtime")]

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, thread};

use super::abi::{self, Driver, Handle};
use super::error::Error;
use super::runtime::{Context, Raw};
use crate::failure::catch_panic;

/// Two ranges of one length, and which way to copy.
#[derive(Clone, Copy)]
pub(super) enum Memcpy {
    ToGpu { from: *const u8, to: u64, len: usize },
    FromGpu { from: u64, to: *mut u8, len: usize },
    Within { from: u64, to: u64, len: usize },
}

// SAFETY: it only names memory. Whoever starts the copy promises that the memory is valid.
unsafe impl Send for Memcpy {}

/// # Safety
///
/// `work` is a `Box<F>`, which this takes.
unsafe extern "C" fn callback<F: FnOnce()>(work: *mut c_void) {
    // SAFETY: the caller gives up `work`, which is a `Box<F>`.
    catch_panic(unsafe { Box::from_raw(work.cast::<F>()) });
}

/// A stream of the runtime.
pub(super) struct RawStream {
    pub context: Arc<Context>,
    pub raw: Raw,
    pub is_owned: bool,
}

impl RawStream {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let mut raw = ptr::null_mut();
        // SAFETY: the output is live.
        context.call("create a stream", |calls| unsafe {
            (calls.stream_create)(&raw mut raw, abi::STREAM_NON_BLOCKING)
        })?;
        Ok(Self { context: Arc::clone(context), raw: Raw(raw), is_owned: true })
    }

    /// # Safety
    ///
    /// It is a stream of this context, and outlives the result.
    pub unsafe fn borrowed(context: &Arc<Context>, raw: Handle) -> Self {
        Self { context: Arc::clone(context), raw: Raw(raw), is_owned: false }
    }

    /// # Safety
    ///
    /// Both ranges stay valid until the stream has passed the copy. Until then nothing else writes
    /// the host's, nor reads it if it is the target.
    pub unsafe fn copy(&self, copy: Memcpy) -> Result<(), Error> {
        let call = |calls: &Driver| match copy {
            // SAFETY: the caller keeps both ranges valid, and the host's unwritten, until the copy is done.
            Memcpy::ToGpu { from, to, len } => unsafe { (calls.upload)(to, from, len, self.raw.0) },
            // SAFETY: the caller keeps both ranges valid, and the host's untouched, until the copy is done.
            Memcpy::FromGpu { from, to, len } => unsafe { (calls.download)(to, from, len, self.raw.0) },
            // SAFETY: the caller keeps both ranges valid until the stream has passed the copy.
            Memcpy::Within { from, to, len } => unsafe { (calls.copy_on_gpu)(to, from, len, self.raw.0) },
        };
        let is_on_gpu = matches!(copy, Memcpy::Within { .. });
        self.context
            .call(if is_on_gpu { "copy on the GPU" } else { "copy between the host and the GPU" }, call)
    }

    /// Runs `work` on a thread of the runtime when the stream gets there. It must not call the
    /// runtime, even by a drop, nor wait for the GPU. If the GPU fails first, it is leaked.
    pub fn call_on_host<F: FnOnce() + Send + 'static>(&self, work: F) -> Result<(), Error> {
        let work = Box::into_raw(Box::new(work));
        // SAFETY: `callback` suits the box, and the runtime calls it once.
        let launch = |calls: &Driver| unsafe { (calls.call_on_host)(self.raw.0, callback::<F>, work.cast()) };
        // SAFETY: the runtime has refused the box.
        self.context
            .call("add a step to a stream", launch)
            .inspect_err(|_| drop(unsafe { Box::from_raw(work) }))
    }

    pub fn wait(&self) -> Result<(), Error> {
        // SAFETY: the stream is live.
        self.context.call("wait for the GPU", |calls| unsafe { (calls.stream_wait)(self.raw.0) })
    }

    /// Waits, through any number of failures, until the stream is idle or its context is dead. Returns
    /// whether it is idle. This is for memory that is only borrowed, and so cannot be leaked.
    pub fn wait_until_stopped(&self) -> bool {
        let mut previous = 0;
        // SAFETY: the stream is live.
        while let Some(code) = self.context.code_of(|calls| unsafe { (calls.stream_wait)(self.raw.0) }) {
            let is_dead =
                || abi::FATAL.contains(&code) || (code == abi::UNKNOWN && Event::new(&self.context).is_err());
            if code == 0 || (code == previous && is_dead()) {
                return code == 0;
            }
            previous = code;
            thread::sleep(Duration::from_millis(1));
        }
        false
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: the stream is ours, and is not used again.
            let _ = self.context.call("", |calls| unsafe { (calls.stream_destroy)(self.raw.0) });
        }
    }
}

/// Fires when a stream has passed the place where it was last recorded.
pub(super) struct Event {
    context: Arc<Context>,
    raw: Raw,
}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        Self::with_flags(context, 0)
    }

    /// An event whose waits sleep. Those of others may spin.
    pub fn sleeping(context: &Arc<Context>) -> Result<Self, Error> {
        Self::with_flags(context, abi::EVENT_BLOCKING_SYNC)
    }

    fn with_flags(context: &Arc<Context>, flags: u32) -> Result<Self, Error> {
        let mut raw = ptr::null_mut();
        // SAFETY: the output is live.
        context.call("create an event", |calls| unsafe {
            (calls.event_create)(&raw mut raw, abi::EVENT_DISABLE_TIMING | flags)
        })?;
        Ok(Self { context: Arc::clone(context), raw: Raw(raw) })
    }

    pub fn record(&self, stream: &RawStream) -> Result<(), Error> {
        // SAFETY: both are live.
        self.context
            .call("record an event", |calls| unsafe { (calls.event_record)(self.raw.0, stream.raw.0) })
    }

    /// Whether `wait` would return at once, as it also does after a failure.
    pub fn is_done(&self) -> bool {
        // SAFETY: the event is live.
        self.context.code_of(|calls| unsafe { (calls.event_query)(self.raw.0) }) != Some(abi::NOT_READY)
    }

    pub fn wait(&self) -> Result<(), Error> {
        // SAFETY: the event is live.
        self.context.call("wait for the GPU", |calls| unsafe { (calls.event_wait)(self.raw.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and is not used again.
        let _ = self.context.call("", |calls| unsafe { (calls.event_destroy)(self.raw.0) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_does_not_leave_a_callback() {
        let held = Arc::new(());
        let clone = Arc::clone(&held);
        let work: Box<dyn FnOnce()> = Box::new(move || panic!("on purpose, holding {clone:?}"));
        // SAFETY: it is such a box.
        unsafe { callback::<Box<dyn FnOnce()>>(Box::into_raw(Box::new(work)).cast()) };
        assert_eq!(Arc::strong_count(&held), 1);
    }
}
