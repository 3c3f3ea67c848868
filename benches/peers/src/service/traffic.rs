//! What one client sends during a run. It has keys of its own, so it knows what each read must return.

use std::io::{Error, Result};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use megablock_peers::cache::protocol::MAX_VALUE;
use megablock_peers::workloads::cache_value_size;

use crate::client::Client;
use crate::phases::{EVICTION, FILL_BYTES, LOAD, QUIET};

pub const CLIENTS: usize = 16;

pub struct Timing {
    /// From the start of the run.
    pub sent: Duration,
    pub latency: Duration,
}

pub struct Log {
    /// When the client had stored its share of the values.
    pub filled: Duration,
    /// The requests after that.
    pub requests: Vec<Timing>,
}

struct Entry<'a> {
    key: u64,
    value: &'a [u8],
}

/// Random bytes. Every value is a slice of them, so that the clients need keep no copies.
pub fn noise() -> Vec<u8> {
    let mut noise = vec![0; MAX_VALUE];
    Rng::with_seed(15).fill(&mut noise);
    noise
}

fn new_value<'a>(noise: &'a [u8], random: &mut Rng) -> &'a [u8] {
    let len = cache_value_size(random);
    &noise[random.usize(..=noise.len() - len)..][..len]
}

/// Fills its share of the cache, then reads values at random and replaces one in three of those that it
/// finds. It forgets a key that was evicted, so that the cache stays small.
pub fn send(mut client: Client, index: usize, noise: &[u8], start: Instant) -> Result<Log> {
    let (mut random, mut entries, mut bytes) = (Rng::with_seed(index as u64), Vec::new(), 0);
    while bytes < FILL_BYTES / CLIENTS && start.elapsed() < LOAD.end {
        let entry = Entry { key: random.u64(..), value: new_value(noise, &mut random) };
        client.set(entry.key, entry.value)?;
        bytes += entry.value.len();
        entries.push(entry);
    }
    let (filled, mut requests) = (start.elapsed(), Vec::new());
    let mut record = |sent| requests.push(Timing { sent, latency: start.elapsed() - sent });
    while start.elapsed() < QUIET.end {
        let place = random.choice(0..entries.len()).ok_or_else(|| Error::other("a client has no values"))?;
        let (Entry { key, value }, sent) = (&mut entries[place], start.elapsed());
        let found = client.get(*key)?;
        record(sent);
        match found {
            None if start.elapsed() >= EVICTION.start => _ = entries.swap_remove(place),
            _ if found != Some(value) => {
                return Err(Error::other(format!("key {key} lost the value that was set")));
            }
            _ if random.u8(..3) == 0 => {
                *value = new_value(noise, &mut random);
                let sent = start.elapsed();
                client.set(*key, value)?;
                record(sent);
            }
            _ => {}
        }
        if start.elapsed() >= QUIET.start {
            thread::sleep(Duration::from_millis(random.u64(50..150)));
        }
    }
    Ok(Log { filled, requests })
}
