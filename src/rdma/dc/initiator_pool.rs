//! The initiator pool assigns READs to DC initiators. It makes no calls: the caller creates the
//! initiators.
//!
//! An initiator has one READ at a time, so a dead target blocks only the initiators that read from it.
//! A failed initiator is replaced, because its queue pair is in the error state.

use std::collections::{BTreeMap, VecDeque};

pub(super) struct InitiatorPool<I, W> {
    size: usize,
    idle: Vec<I>,
    /// The key is a ticket. No ticket is used twice, so a late completion of a discarded initiator
    /// finds nothing.
    busy: BTreeMap<u64, (I, W)>,
    waiting: VecDeque<W>,
    next_ticket: u64,
}

impl<I, W> InitiatorPool<I, W> {
    pub fn new(size: usize) -> Self {
        Self { size, idle: Vec::new(), busy: BTreeMap::new(), waiting: VecDeque::new(), next_ticket: 0 }
    }

    pub fn push(&mut self, work: W) {
        self.waiting.push_back(work);
    }

    /// Gives the oldest waiting work an initiator and a ticket, or gives it back if `make` fails.
    #[allow(clippy::type_complexity, reason = "it has one caller")]
    pub fn assign<E>(
        &mut self,
        make: impl FnOnce() -> Result<I, E>,
    ) -> Option<Result<(u64, &mut (I, W)), (W, E)>> {
        let work = self.waiting.pop_front_if(|_| self.busy.len() < self.size)?;
        self.next_ticket += 1;
        Some(match self.idle.pop().map_or_else(make, Ok) {
            Ok(initiator) => {
                Ok((self.next_ticket, self.busy.entry(self.next_ticket).or_insert((initiator, work))))
            }
            Err(error) => Err((work, error)),
        })
    }

    pub fn succeed(&mut self, ticket: u64) -> Option<W> {
        let (initiator, work) = self.busy.remove(&ticket)?;
        self.idle.push(initiator);
        Some(work)
    }

    /// Removes the work that `is_lost` selects, and returns it with its initiator, if it has one.
    /// `is_lost` is given the ticket of work that has started.
    pub fn abandon(&mut self, is_lost: impl Fn(Option<u64>, &W) -> bool) -> Vec<(Option<I>, W)> {
        let busy = self.busy.extract_if(.., |&ticket, (_, work)| is_lost(Some(ticket), work));
        let mut lost: Vec<_> = busy.map(|(_, (initiator, work))| (Some(initiator), work)).collect();
        for work in std::mem::take(&mut self.waiting) {
            if is_lost(None, &work) { lost.push((None, work)) } else { self.waiting.push_back(work) }
        }
        lost
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_work_ends_once_and_no_initiator_is_shared_or_used_after_a_failure() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (size, mut made, mut last_started) = (random.usize(1..6), 0, None);
            let (mut pool, mut flying, mut dead, mut ended) =
                (InitiatorPool::new(size), BTreeMap::new(), BTreeSet::new(), Vec::new());
            for work in 0..200 {
                pool.push(work);
                while let Some(assigned) =
                    pool.assign(|| (random.u8(..20) > 0).then(|| (made += 1, made).1).ok_or(()))
                {
                    match assigned {
                        Ok((ticket, &mut (initiator, work))) => {
                            assert!(
                                !dead.contains(&initiator)
                                    && !flying.values().any(|&other| other == initiator)
                            );
                            assert!(
                                last_started.replace(work) < Some(work)
                                    && flying.insert(ticket, initiator).is_none()
                            );
                        }
                        Err((work, ())) => ended.push(work),
                    }
                }
                assert!(made - dead.len() <= size && (pool.waiting.is_empty() || flying.len() == size));
                let Some(ticket) = random.choice(flying.keys().copied()).filter(|_| random.bool()) else {
                    continue;
                };
                if random.u8(..8) > 0 {
                    ended.push(pool.succeed(ticket).unwrap());
                } else {
                    for (initiator, work) in pool.abandon(|lost, work| lost == Some(ticket) || work % 7 == 0)
                    {
                        dead.extend(initiator);
                        ended.push(work);
                    }
                }
                flying.retain(|&other, initiator| other != ticket && !dead.contains(initiator));
                assert!(pool.succeed(ticket).is_none());
            }
            ended.extend(pool.abandon(|_, _| true).into_iter().map(|(_, work)| work));
            ended.sort_unstable();
            assert!(ended.into_iter().eq(0..200));
        }
    }
}
