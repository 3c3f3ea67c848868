//! Makes the global heap, at the first allocation.

use super::state::{HEAP, KERNEL, SETTINGS, STARTING, USES_SYSTEM, uses_system};
use super::{exit, helper, load};
use crate::heap::{Heap, Policy};
use crate::mblock::MBlockLayer;
use crate::settings::{Background, Settings};
use crate::stats::Size;
use crate::sys::{Linux, report};

/// Makes the heap with these settings, unless another thread just has, or they ask for none.
#[cold]
pub(super) fn start(settings: &Settings) -> Option<&'static Heap> {
    if uses_system() {
        return None;
    }
    load::keep_linked();
    let changes = STARTING.lock();
    if HEAP.get().is_some() || uses_system() {
        return HEAP.get();
    }
    #[cfg(feature = "malloc")]
    if super::state::AT_LOAD.get().is_none() {
        crate::sys::process::find_environment_early();
    }
    let settings = SETTINGS.get_or_init(|| settings.overridden_by_environment());
    if settings.print_stats {
        exit::print_stats_at_exit();
    }
    if settings.system {
        USES_SYSTEM.set(true);
        return None;
    }
    let mblocks =
        MBlockLayer::for_heap(KERNEL.get_or_init(|| detect_kernel(settings)), Heap::table_bytes(false))?;
    let heap = Heap::new(mblocks, settings.pages, policy(settings))?;
    changes.apply(&heap, settings);
    reserve(&mblocks, settings);
    HEAP.set(Some(heap));
    HEAP.get()
}

pub(super) fn policy(settings: &Settings) -> Policy {
    Policy {
        may_split: settings.split,
        is_one_of_many: helper::is_in_a_plain_library(),
        wake_helper: helper::wake_from_call,
        ..Policy::DEFAULT
    }
}

pub(super) fn detect_kernel(settings: &Settings) -> Linux {
    let kernel = match settings.background {
        Background::Never => Linux::detect().with_memory_calls_only(),
        Background::WithThreads | Background::Always => Linux::detect(),
    };
    if settings.split { kernel } else { kernel.without_mincore() }
}

fn reserve(mblocks: &MBlockLayer, settings: &Settings) {
    let wanted = Size(settings.reserve);
    let total = Size(mblocks.kernel().total_memory());
    if wanted.0 > total.0 {
        report::warn(format_args!(
            "cannot reserve {wanted}: the machine has {total}; lower MEGABLOCK_RESERVE"
        ));
    } else if let got = Size(mblocks.reserve(wanted.0, settings.pages))
        && got.0 < wanted.0
    {
        report::warn(format_args!(
            "reserved {got} of {wanted}: the kernel refused more; lower MEGABLOCK_RESERVE or raise `ulimit -v`"
        ));
    }
}
