//! Whether frees should bypass the thread caches, so that sparse spans can drain. This is policy alone.
//!
//! That helps a heap that has shrunk. A steady load may keep as much free for ever, and there it would
//! only disturb busy threads. So it works in rounds, and pauses after one that changed nothing.

use crate::tuning::{COMPACTING_DIVISOR, COMPACTION_PAUSE_MS, FUTILE_DIVISOR, WORTH_COMPACTING};

/// The heap at a tick, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// Free in spans and chunks, and perhaps resident.
    pub dirty: usize,
    pub used: usize,
    /// Frees that have bypassed the caches, since the start.
    pub bypassed: usize,
    pub now_ms: u64,
}

/// Each state has the reading at its start.
#[derive(Clone, Copy)]
pub(super) enum Compaction {
    Off,
    Round(Reading),
    Paused(Reading),
}

impl Compaction {
    /// Says whether to compact until the next tick.
    pub fn update(&mut self, now: Reading) -> bool {
        *self = match *self {
            _ if now.dirty < WORTH_COMPACTING.max(now.used / COMPACTING_DIVISOR) => match *self {
                // A load that hovers around the threshold must not start afresh each time.
                Self::Paused(_) => *self,
                Self::Off | Self::Round(_) => Self::Off,
            },
            Self::Round(start) if now.bypassed - start.bypassed < WORTH_COMPACTING.max(now.used / 2) => *self,
            Self::Round(start) if now.dirty.abs_diff(start.dirty) < start.dirty / FUTILE_DIVISOR => {
                Self::Paused(now)
            }
            Self::Paused(start)
                if now.dirty < start.dirty + start.dirty / 4
                    && now.now_ms < start.now_ms + COMPACTION_PAUSE_MS =>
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
            (75, 150, 6 + COMPACTION_PAUSE_MS, true),
        ];
        for (dirty, bypassed, now_ms, expected) in steps {
            let reading = Reading { dirty: dirty * MIB, used: 100 * MIB, bypassed: bypassed * MIB, now_ms };
            assert_eq!(compaction.update(reading), expected, "at {now_ms} ms");
        }
    }
}
