//! One thread's part of a phase: the lifetimes of its objects.

use std::collections::VecDeque;
use std::mem;
use std::sync::mpsc::SyncSender;

use fastrand::Rng;

use crate::object::Object;
use crate::pattern::{Lifetime, Moment, Phase, Writing};

pub struct Worker<'a> {
    phase: &'a Phase,
    /// The sizes to draw from.
    sizes: &'a [usize],
    random: Rng,
    consumer: Option<SyncSender<Vec<Object>>>,
    /// The next message to the consumer.
    outbox: Vec<Object>,
    message_len: usize,
    /// The objects that are live for now, with the newest last.
    window: VecDeque<Object>,
    kept: Vec<Object>,
}

/// The objects that a worker leaves.
pub struct Remains {
    /// The main thread frees these.
    pub window: VecDeque<Object>,
    pub kept: Vec<Object>,
}

impl<'a> Worker<'a> {
    pub fn new(
        phase: &'a Phase,
        sizes: &'a [usize],
        seed: u64,
        consumer: Option<SyncSender<Vec<Object>>>,
    ) -> Self {
        Self {
            phase,
            sizes,
            random: Rng::with_seed(seed),
            consumer,
            outbox: Vec::new(),
            message_len: phase.message_len(),
            window: VecDeque::with_capacity(phase.objects),
            kept: Vec::new(),
        }
    }

    /// Runs all the rounds, but leaves the last one's objects live.
    pub fn run(&mut self) {
        let Phase { objects, rounds, .. } = *self.phase;
        self.allocate(objects);
        for _ in 1..rounds {
            if matches!(self.phase.lifetime, Lifetime::Fifo | Lifetime::Random) {
                self.replace_window();
            } else {
                self.end_round();
                self.allocate(objects);
            }
        }
    }

    /// Frees or keeps each object of the window.
    pub fn end_round(&mut self) {
        if self.phase.lifetime == Lifetime::Kept {
            self.kept = mem::take(&mut self.window).into();
        }
        while let Some(object) = self.window.pop_front() {
            match self.phase.lifetime {
                Lifetime::Survivors(one_in) if self.random.usize(..one_in) == 0 => self.kept.push(object),
                _ => self.free(object),
            }
        }
    }

    pub fn finish(mut self) -> Remains {
        self.send();
        Remains { window: self.window, kept: self.kept }
    }

    fn replace_window(&mut self) {
        let mut left = self.phase.objects;
        let batch = if self.phase.moment == Moment::AfterBatch { left.div_ceil(4) } else { 1 };
        while left > 0 {
            let count = batch.min(left);
            for _ in 0..count {
                let victim = match self.phase.lifetime {
                    Lifetime::Random => self.window.swap_remove_back(self.random.usize(..self.window.len())),
                    _ => self.window.pop_front(),
                };
                self.free(victim.expect("a batch is no longer than the window"));
            }
            self.allocate(count);
            left -= count;
        }
    }

    fn allocate(&mut self, count: usize) {
        let Phase { call, writing, moment, .. } = *self.phase;
        let at_once = if moment == Moment::AtOnce { writing } else { Writing::Nothing };
        let first = self.window.len();
        for _ in 0..count {
            let size = self.sizes[self.random.usize(..self.sizes.len())];
            self.window.push_back(Object::new(call, size, at_once, self.random.u8(..)));
        }
        if moment == Moment::AfterBatch {
            for object in self.window.range_mut(first..) {
                object.write(writing);
            }
        }
    }

    fn free(&mut self, object: Object) {
        if self.consumer.is_none() {
            drop(object);
            return;
        }
        if self.outbox.is_empty() {
            self.outbox.reserve_exact(self.message_len);
        }
        self.outbox.push(object);
        if self.outbox.len() == self.message_len {
            self.send();
        }
    }

    fn send(&mut self) {
        if let Some(consumer) = &self.consumer {
            consumer.send(mem::take(&mut self.outbox)).expect("the consumer outlives the workers");
        }
    }
}
