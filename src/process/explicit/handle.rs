//! A counted reference to an explicit heap. The last one gives it up.
#![allow(unsafe_code, reason = "owns the heap")]

use core::ops::Deref;
use core::ptr::NonNull;

use super::instance::{HeapSpec, Instance};
use super::spare;
use crate::heap::Policy;
use crate::meta::Record;
use crate::process::state::{self, KERNEL, SETTINGS, STARTING, WITHOUT_GLOBAL_HEAP};
use crate::process::{helper, load, registry, start, thread};
use crate::settings::Settings;
use crate::sync::{COUNT_SHARDS, ShardedCount};
use crate::sys::numa::PolicyError;
use crate::sys::{Linux, thread_numbers};

/// The instance's address, with the shard that this reference is counted on in its low bits.
pub(crate) struct Handle(NonNull<Instance>);

const _: () = assert!(COUNT_SHARDS.is_power_of_two() && COUNT_SHARDS <= align_of::<Instance>());

// SAFETY: it is a shared reference to a value that is `Sync`, and any thread may destroy that.
unsafe impl Send for Handle where Instance: Sync {}
// SAFETY: a shared handle gives only shared references to a value that is `Sync`.
unsafe impl Sync for Handle where Instance: Sync {}

/// The process's settings, and what it has found out about the kernel. A sandbox concerns every heap, so
/// these are the global heap's if that has started.
fn host() -> (&'static Settings, &'static Linux) {
    load::keep_linked();
    let _starting = STARTING.lock();
    SETTINGS.get().zip(KERNEL.get()).unwrap_or_else(|| {
        let (settings, kernel) = WITHOUT_GLOBAL_HEAP.get_or_init(|| {
            let settings =
                SETTINGS.get().copied().unwrap_or_else(|| Settings::DEFAULT.overridden_by_environment());
            (settings, start::detect_kernel(&settings))
        });
        (settings, kernel)
    })
}

impl Handle {
    /// `Ok(None)` means that there is no memory for the heap's records.
    pub fn new(spec: HeapSpec) -> Result<Option<Self>, PolicyError> {
        let instance = match spare::take(spec) {
            Some(spare) => Some(spare),
            None => Self::make(spec)?,
        };
        let Some(handle) = instance.map(Self) else { return Ok(None) };
        registry::add(&handle.entry);
        thread::note_safe_moment();
        Ok(Some(handle))
    }

    fn make(spec: HeapSpec) -> Result<Option<NonNull<Instance>>, PolicyError> {
        // This comes first, since it starts the global heap if that is the program's allocator.
        let room = core::hint::black_box(Box::new_uninit());
        let (settings, kernel) = host();
        let kernel = Box::write(room, kernel.for_explicit_heap(spec.nodes)?);
        let policy =
            Policy { may_split: settings.split && spec.may_use_small_pages, ..start::policy(settings) };
        Ok(Instance::new(kernel, spec, policy).and_then(|instance| NonNull::new(Record::as_ptr(instance))))
    }

    #[inline(always)]
    fn instance(&self) -> *const Instance {
        self.0.as_ptr().map_addr(|addr| addr & !(COUNT_SHARDS - 1))
    }

    /// # Safety
    ///
    /// The last reference has gone.
    #[cold]
    unsafe fn destroy(instance: *const Instance) {
        // SAFETY: the last reference has gone, and after the removal nothing else finds the heap.
        unsafe {
            registry::remove(&(*instance).entry);
            spare::keep_or_destroy(NonNull::new_unchecked(instance.cast_mut()));
        }
        // The helper ends if it has no heap left.
        if state::heap().is_none() {
            helper::wake();
        }
    }
}

impl Deref for Handle {
    type Target = Instance;

    #[inline(always)]
    fn deref(&self) -> &Instance {
        // SAFETY: this reference keeps the instance alive.
        unsafe { &*self.instance() }
    }
}

impl Clone for Handle {
    #[inline]
    fn clone(&self) -> Self {
        let shard = thread_numbers::current_or_new() % COUNT_SHARDS;
        self.handles.add(shard);
        Self(NonNull::from(&**self).map_addr(|addr| addr | shard))
    }
}

impl Drop for Handle {
    #[inline]
    fn drop(&mut self) {
        let instance = self.instance();
        let shard = self.0.addr().get() % COUNT_SHARDS;
        // SAFETY: this reference is counted on that shard, and is not used again.
        unsafe {
            if ShardedCount::remove(&raw const (*instance).handles, shard) {
                Self::destroy(instance);
            }
        }
    }
}
