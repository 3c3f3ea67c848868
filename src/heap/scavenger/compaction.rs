//! Whether frees should bypass the thread caches, so that sparse spans can drain. This is policy: it calls nothing.
//!
//! That helps a heap that has shrunk. A steady load may keep as much free for ever, and there it would
//! only disturb busy threads. So it works in rounds, and pauses after one that changed nothing.

use crate::heap::tuning::{COMPACTING_DIVISOR, COMPACTION_PAUSE, WORTH_RELEASING};
use crate::meta::Tick;

/// Fewer bytes of holes are not worth disturbing the threads for.
const WORTH_COMPACTING: usize = 2 * WORTH_RELEASING;

/// The heap at a tick, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    /// Free in spans and chunks, and perhaps resident.
    pub holes: usize,
    pub used: usize,
    /// Frees that have bypassed the caches, since the start.
    pub bypassed: usize,
    pub now: Tick,
}

/// Each state has the figures at its start.
#[derive(Clone, Copy)]
pub(super) enum Compaction {
    Off,
    Round(Progress),
    Paused(Progress),
}

impl Compaction {
    /// Says whether to compact until the next tick.
    pub fn update(&mut self, now: Progress) -> bool {
        *self = match *self {
            _ if now.holes < WORTH_COMPACTING.max(now.used / COMPACTING_DIVISOR) => match *self {
                // A load that hovers around the threshold must not start afresh each time.
                Self::Paused(_) => *self,
                Self::Off | Self::Round(_) => Self::Off,
            },
            Self::Round(start) if now.bypassed - start.bypassed < WORTH_COMPACTING.max(now.used / 2) => *self,
            Self::Round(start)
                if now.holes.abs_diff(start.holes) < start.holes / (2 * COMPACTING_DIVISOR) =>
            {
                Self::Paused(now)
            }
            Self::Paused(start)
                if now.holes < start.holes + start.holes / 4 && now.now < start.now + COMPACTION_PAUSE =>
            {
                *self
            }
            _ => Self::Round(now),
        };
        matches!(self, Self::Round(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn it_goes_on_while_it_helps_and_after_a_pause_needs_news() {
        let mut compaction = Compaction::Off;
        let steps = [
            (10, 0, 0, false),
            (80, 0, 0, true),
            (60, 50, 1, true),
            (59, 90, 2, true),
            (59, 100, 3, false),
            (70, 100, 4, false),
            (75, 100, 5, true),
            (75, 150, 6, false),
            (75, 150, 6 + u64::from(COMPACTION_PAUSE.0) * crate::meta::TICK_MS, true),
        ];
        for (holes, bypassed, now_ms, expected) in steps {
            let reading = Progress {
                holes: holes * MIB,
                used: 100 * MIB,
                bypassed: bypassed * MIB,
                now: Tick::at_ms(now_ms),
            };
            assert_eq!(compaction.update(reading), expected, "at {now_ms} ms");
        }
    }
}
