//! Runs a pattern's phases in this process.

use std::{io, mem, panic, process, thread};

use fastrand::Rng;

use crate::object::Object;
use crate::pattern::{Moment, Pattern, Phase};
use crate::usage::{self, Usage};
use crate::{deadline, forks, threads};

/// Writes the objects that were only reserved, and checks all. None is ever freed.
fn finish(phase: &Phase, mut kept: Vec<Vec<Object>>) {
    for object in kept.iter_mut().flatten() {
        if phase.moment == Moment::AtExit {
            object.write(phase.writing);
        }
        object.check();
    }
    mem::forget(kept);
}

pub fn run(pattern: &Pattern) -> io::Result<Usage> {
    // The other threads would wait at a barrier for one that has panicked.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::abort();
    }));
    deadline::set();
    let mut random = Rng::with_seed(pattern.seed).fork();
    let mut total = Usage::default();
    let mut all_kept = Vec::new();
    for phase in &pattern.phases {
        thread::sleep(phase.pause);
        let seed = random.u64(..);
        if phase.forks == 0 {
            all_kept.push((phase, threads::run(phase, seed)));
        } else {
            let family =
                forks::run(phase.forks, |index| finish(phase, threads::run(phase, seed ^ index as u64)))?;
            total.peak = total.peak.max(family.peak);
            total.overhead_micros += family.overhead_micros;
        }
    }
    for (phase, kept) in all_kept {
        finish(phase, kept);
    }
    total.peak = total.peak.max(usage::own_peak()?);
    Ok(total)
}
