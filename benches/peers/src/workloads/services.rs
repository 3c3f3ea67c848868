//! Long-running programs whose load comes and goes. Each ends with a quiet period, and leaks what it
//! keeps, so that it is measured. Each checks the values that it reads, and its checksum is the
//! number of bytes that it still uses.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::hint::black_box;
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::{cache_value_size, size};

const MIB: usize = 1 << 20;

/// Serves this many operations every 100 ms for 14 s, which outlasts jemalloc's decay time of 10 s.
fn trickle(operations: usize, mut serve: impl FnMut()) {
    for _ in 0..140 {
        (0..operations).for_each(|_| serve());
        thread::sleep(Duration::from_millis(100));
    }
}

/// The bytes are never zero, so that they are really written and a discarded page shows.
fn filler(len: usize) -> u8 {
    len as u8 | 1
}

fn value(len: usize) -> Vec<u8> {
    black_box(vec![filler(len); len])
}

fn check(value: &[u8]) {
    let mut one_in_each_page = value.iter().step_by(4096).chain(value.last());
    assert!(one_in_each_page.all(|&byte| byte == filler(value.len())), "a live value has changed");
}

/// Returns the bytes in use.
fn leak(values: Vec<Vec<u8>>) -> u64 {
    black_box(values.leak()).iter().inspect(|value| check(value)).map(|value| value.len() as u64).sum()
}

struct Cache {
    values: Vec<Vec<u8>>,
    random: Rng,
}

impl Cache {
    fn new(seed: u64) -> Self {
        Self { values: Vec::new(), random: Rng::with_seed(seed) }
    }

    fn add(&mut self, bytes: usize, len: fn(&mut Rng) -> usize) {
        let mut added = 0;
        while added < bytes {
            let len = len(&mut self.random);
            self.values.push(value(len));
            added += len;
        }
    }

    fn evict(&mut self, percent: usize) {
        self.random.shuffle(&mut self.values);
        self.values.truncate(self.values.len() * (100 - percent) / 100);
        self.values.shrink_to_fit();
    }

    /// A new value is as long as the one that it replaces, so that the live bytes stay the same.
    fn replace_slowly(mut self, operations: usize) -> u64 {
        trickle(operations, || {
            let index = self.random.usize(..self.values.len());
            check(&self.values[index]);
            self.values[index] = value(self.values[index].len());
        });
        leak(self.values)
    }
}

/// 700 MiB of values lose 80%.
fn evicted_cache() -> Cache {
    let mut cache = Cache::new(9);
    cache.add(700 * MIB, cache_value_size);
    cache.evict(80);
    cache
}

pub fn cache_eviction() -> u64 {
    evicted_cache().replace_slowly(20)
}

/// After the eviction come 500 MiB of values that are larger than any that was evicted.
pub fn cache_shift() -> u64 {
    let mut cache = evicted_cache();
    cache.add(500 * MIB, |random| size(random, 18..20));
    cache.replace_slowly(20)
}

/// 430 MiB of values of 64 bytes to 1 KiB shrink to 5%.
pub fn cache_shrink() -> u64 {
    let mut cache = Cache::new(10);
    cache.add(430 * MIB, |random| size(random, 6..10));
    cache.evict(95);
    cache.replace_slowly(200)
}

/// Each request fills a body of 64 KiB to 2 MiB, and leaves a record of 256 bytes to 2 KiB.
pub fn request_records() -> u64 {
    let (mut records, mut random) = (Vec::new(), Rng::with_seed(11));
    let mut serve = |in_flight: usize| {
        let receive = |_| {
            let body = value(size(&mut random, 16..21));
            records.push(value(size(&mut random, 8..11)));
            body
        };
        let mut bodies: Vec<_> = (0..in_flight).map(receive).collect();
        random.shuffle(&mut bodies);
        bodies.into_iter().for_each(|body| check(&body));
    };
    (0..28).for_each(|_| serve(400));
    trickle(1, || serve(1));
    leak(records)
}

/// 1,600 connections each reserve 128 KiB to 1 MiB, and use 2 to 6 KiB.
pub fn idle_connections() -> u64 {
    let open = |random: &mut Rng| {
        let (mut buffer, used) = (Vec::with_capacity(size(random, 17..20)), random.usize(2048..6144));
        buffer.resize(used, filler(used));
        black_box(buffer)
    };
    let mut random = Rng::with_seed(12);
    let mut buffers: Vec<_> = (0..1600).map(|_| open(&mut random)).collect();
    trickle(4, || {
        check(&buffers.swap_remove(random.usize(..buffers.len())));
        buffers.push(open(&mut random));
    });
    leak(buffers)
}

/// 270 maps in six sizes reserve 730 MiB, and hold ten entries each. The trickle rebuilds them.
pub fn presized_maps() -> u64 {
    type Map = HashMap<u64, [u64; 3], BuildHasherDefault<DefaultHasher>>;
    let build = |index: usize, random: &mut Rng| {
        let mut map = Map::with_capacity_and_hasher(7000 << (index % 6), Default::default());
        map.extend((0..10).map(|_| random.u64(..)).map(|key| (key, [key; 3])));
        black_box(map)
    };
    let mut random = Rng::with_seed(13);
    let maps = Vec::leak((0..270).map(|index| build(index, &mut random)).collect());
    trickle(1, || {
        let index = random.usize(..maps.len());
        maps[index] = build(index, &mut random);
    });
    let bytes_in_use = |map: &Map| {
        assert!(map.iter().all(|(&key, &value)| value == [key; 3]), "a live entry has changed");
        // A map writes one control byte for each bucket, however little it holds.
        map.capacity().next_power_of_two() + map.len() * size_of::<(u64, [u64; 3])>()
    };
    black_box(maps).iter().map(bytes_in_use).sum::<usize>() as u64
}
