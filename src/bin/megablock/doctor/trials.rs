//! Finds out which backing a program would get, by trying.

use megablock::dma::DmaPool;
use megablock::{Backing, FallbackCause};
use serde::{Deserialize, Serialize};

use crate::output::Failure;
use crate::probe;

const TRIAL_BYTES: usize = 8 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Trial {
    /// The backing that was asked for, by the name that `MEGABLOCK_PAGES` takes.
    pub asked: String,
    pub got: Option<String>,
    /// The share of the memory that the kernel reports as on hugepages.
    pub hugepage_share: Option<f64>,
    /// Why `got` is not `asked`, as a word for programs and as a sentence.
    pub cause: Option<String>,
    pub reason: Option<String>,
}

impl Trial {
    pub fn failed_for(&self, cause: FallbackCause) -> bool {
        self.cause.as_deref() == Some(cause_name(cause))
    }
}

fn cause_name(cause: FallbackCause) -> &'static str {
    match cause {
        FallbackCause::PoolEmpty => "pool_empty",
        FallbackCause::LimitReached => "limit_reached",
        FallbackCause::Unsupported => "unsupported",
        FallbackCause::KernelTooOld => "kernel_too_old",
        FallbackCause::ThpDisabled => "thp_disabled",
        FallbackCause::ThpDisabledForProcess => "thp_disabled_for_process",
        FallbackCause::Fragmented => "fragmented",
        FallbackCause::NodeFull => "node_full",
        _ => "refused",
    }
}

/// Runs in the probe's process.
pub fn try_this_heap() -> Result<Trial, Failure> {
    let mut buffer = Vec::new();
    buffer.try_reserve_exact(TRIAL_BYTES)?;
    buffer.resize(TRIAL_BYTES, 1u8);
    let stats = megablock::stats();
    std::hint::black_box(buffer);
    let asked = stats.preferred.ok_or("the heap is unused")?;
    let cause = stats.fallbacks.iter().find(|step| step.from == asked).map(|step| step.cause);
    Ok(Trial {
        asked: asked.name().into(),
        got: stats.parts.iter().max_by_key(|part| part.usage.in_use).map(|part| part.backing.name().into()),
        hugepage_share: stats.kernel.map(|kernel| kernel.hugepage_share()),
        cause: cause.map(|cause| cause_name(cause).into()),
        reason: cause.map(|cause| cause.to_string()),
    })
}

pub fn try_heaps() -> Vec<Trial> {
    let try_heap = |pages: Backing| {
        let mut trial = Trial { asked: pages.name().into(), ..Trial::default() };
        if let Err(failure) = probe::ask(pages, &["heap".into()], |answer| trial = answer) {
            trial.reason = Some(failure.to_string());
        }
        trial
    };
    [Backing::Thp, Backing::Huge2M, Backing::Huge1G].map(try_heap).into()
}

pub fn try_pool() -> Trial {
    let asked = Backing::Huge2M.name().into();
    match DmaPool::builder().build().map(|pool| pool.stats()) {
        Ok(stats) => {
            let cause =
                stats.regions.iter().flat_map(|region| &region.fallbacks).map(|step| step.cause).next();
            Trial {
                asked,
                got: stats.backing().map(|backing| backing.name().into()),
                hugepage_share: None,
                cause: cause.map(|cause| cause_name(cause).into()),
                reason: cause.map(|cause| cause.to_string()),
            }
        }
        Err(error) => Trial { asked, reason: Some(error.to_string()), ..Trial::default() },
    }
}
