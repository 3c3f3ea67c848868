//! The cache's values, in a hash map that is sharded so that threads seldom wait for each other.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};

use fastrand::Rng;

const SHARDS: usize = 64;

#[derive(Default)]
struct Shard {
    values: HashMap<u64, Box<[u8]>>,
    live_bytes: usize,
}

pub struct Store([Mutex<Shard>; SHARDS]);

impl Default for Store {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl Store {
    fn shard(&self, key: u64) -> MutexGuard<'_, Shard> {
        self.0[key as usize % SHARDS].lock().unwrap()
    }

    /// A miss reads as an empty value.
    pub fn get(&self, key: u64, read: impl FnOnce(&[u8])) {
        read(self.shard(key).values.get(&key).map_or(&[], |value| value));
    }

    pub fn set(&self, key: u64, value: Box<[u8]>) {
        let mut shard = self.shard(key);
        shard.live_bytes += value.len();
        shard.live_bytes -= shard.values.insert(key, value).map_or(0, |old| old.len());
    }

    pub fn evict(&self, percent: u8) {
        for shard in &self.0 {
            let shard = &mut *shard.lock().unwrap();
            // The key decides, so that every allocator loses the same values.
            let evicted = shard.values.extract_if(|&key, _| Rng::with_seed(key).u8(..100) < percent);
            shard.live_bytes -= evicted.map(|(_, value)| value.len()).sum::<usize>();
        }
    }

    pub fn live_bytes(&self) -> usize {
        self.0.iter().map(|shard| shard.lock().unwrap().live_bytes).sum()
    }
}
