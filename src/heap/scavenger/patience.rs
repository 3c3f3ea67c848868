//! How long free memory must stay unused before it goes back. This is policy alone.
//!
//! A program that works in slow rounds takes back what was just released. When that happens, the
//! wait grows to outlast the pause. A release that is not regretted resets it.

use crate::tuning::{IDLE_TICKS, MAX_IDLE_TICKS, TICK_MS, WORTH_REGRETTING};

const LONGEST_MS: u64 = MAX_IDLE_TICKS as u64 * TICK_MS;

/// Releases that came close together.
#[derive(Clone, Copy)]
struct Episode {
    started_ms: u64,
    released: usize,
    /// What the count of faulted bytes was when it started.
    faulted: usize,
}

pub(super) struct Patience {
    pub ticks: usize,
    episode: Option<Episode>,
}

impl Patience {
    pub const NEW: Self = Self { ticks: IDLE_TICKS, episode: None };

    /// `faulted` counts the bytes that the heap has had to get from the kernel, since the start.
    pub fn update(&mut self, faulted: usize, now_ms: u64) {
        let Some(episode) = self.episode else { return };
        let pause_ms = self.ticks as u64 * TICK_MS + now_ms.saturating_sub(episode.started_ms);
        let regrown = faulted.wrapping_sub(episode.faulted);
        if now_ms.saturating_sub(episode.started_ms) > LONGEST_MS {
            let ticks = if episode.released >= WORTH_REGRETTING { IDLE_TICKS } else { self.ticks };
            *self = Self { ticks, episode: None };
        } else if pause_ms <= LONGEST_MS
            && episode.released.min(regrown) >= WORTH_REGRETTING.max(episode.released / 2)
        {
            *self =
                Self { ticks: ((pause_ms * 3 / 2 / TICK_MS) as usize).min(MAX_IDLE_TICKS), episode: None };
        }
    }

    pub fn note_release(&mut self, bytes: usize, faulted: usize, now_ms: u64) {
        if bytes > 0 {
            self.episode.get_or_insert(Episode { started_ms: now_ms, released: 0, faulted }).released +=
                bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 100 << 20;

    #[test]
    fn the_wait_outlasts_a_pause_that_was_regretted_and_then_falls_back() {
        let mut patience = Patience::NEW;
        patience.note_release(BYTES, 0, 1500);
        patience.update(BYTES / 10, 2000);
        assert_eq!(patience.ticks, IDLE_TICKS);
        patience.update(BYTES, 3000);
        assert!((3000..=4500).contains(&(patience.ticks as u64 * TICK_MS)));
        patience.note_release(BYTES, BYTES, 60_000);
        patience.update(2 * BYTES, 90_000);
        assert_eq!(patience.ticks, IDLE_TICKS);
    }

    #[test]
    fn a_pause_that_no_wait_could_outlast_changes_nothing() {
        let mut patience = Patience::NEW;
        patience.note_release(BYTES, 0, 0);
        patience.update(BYTES, LONGEST_MS - 1);
        assert_eq!(patience.ticks, IDLE_TICKS);
    }
}
