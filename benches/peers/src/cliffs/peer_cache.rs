//! Keeps the peers' figures in a file, so that a later run measures only the judged libraries.
//!
//! A line holds each peer's runs, microseconds and peak, then a tab, the seed and the description.
//! So a seed whose pattern has changed is measured again. The last line for a pattern counts.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::figures::{Best, Figures, PEERS};
use crate::pattern::Pattern;

pub struct PeerCache {
    file: File,
    entries: HashMap<String, Vec<Best>>,
}

fn key(pattern: &Pattern) -> String {
    format!("{} {pattern}", pattern.seed)
}

fn parse(line: &str) -> Option<(String, Vec<Best>)> {
    let (numbers, key) = line.split_once('\t')?;
    let numbers: Vec<u64> =
        numbers.split_whitespace().map(|word| word.parse().ok()).collect::<Option<_>>()?;
    if numbers.len() != 3 * PEERS.len() {
        return None;
    }
    let best = |peer: &[u64]| Best {
        runs: peer[0] as u32,
        figures: Some(Figures { micros: peer[1], peak: peer[2] }),
    };
    Some((key.into(), numbers.chunks(3).map(best).collect()))
}

impl PeerCache {
    pub fn open(path: &Path) -> Result<Self, String> {
        let explain = |error| format!("cannot use {} as the peer cache: {error}", path.display());
        let file = File::options().read(true).append(true).create(true).open(path).map_err(explain)?;
        let entries = io::read_to_string(&file).map_err(explain)?.lines().filter_map(parse).collect();
        Ok(Self { file, entries })
    }

    pub fn get(&self, pattern: &Pattern) -> Option<&[Best]> {
        self.entries.get(&key(pattern)).map(Vec::as_slice)
    }

    /// Stores the figures, unless they are known or a peer has failed.
    pub fn put(&mut self, pattern: &Pattern, peers: &[Best]) -> io::Result<()> {
        if self.get(pattern).is_some_and(|known| known[0].runs >= peers[0].runs) {
            return Ok(());
        }
        let mut line = String::new();
        for peer in peers {
            let Some(Figures { micros, peak }) = peer.figures else {
                return Ok(());
            };
            line += &format!("{} {micros} {peak} ", peer.runs);
        }
        line += &format!("\t{}\n", key(pattern));
        self.file.write_all(line.as_bytes())
    }
}
