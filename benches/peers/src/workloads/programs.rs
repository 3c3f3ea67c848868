//! Programs built on real crates.

use std::thread;

use fastrand::Rng;
use quote::ToTokens;
use serde_json::{Value, json};

pub(super) fn word(random: &mut Rng) -> String {
    (0..random.usize(3..14)).map(|_| random.lowercase()).collect()
}

/// Parses, copies, edits and prints a document of a few megabytes, keeping recent versions.
pub fn json() -> u64 {
    let mut random = Rng::with_seed(7);
    let record = |id: u32| {
        let tags: Vec<_> = (0..random.usize(..6)).map(|_| word(&mut random)).collect();
        let text: Vec<_> = (0..random.usize(..20)).map(|_| word(&mut random)).collect();
        json!({ "id": id, "tags": tags, "text": text.join(" "), "owner": { "name": word(&mut random), "rank": id % 7 } })
    };
    let mut text = Value::from_iter((0..20_000).map(record)).to_string();
    let mut versions = vec![Value::Null; 3];
    for round in 0..10 {
        let mut document: Value = serde_json::from_str(&text).unwrap();
        versions[round % 3] = document.clone();
        document
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|record| record["owner"]["rank"] = json!([round]));
        text = document.to_string();
    }
    text.len() as u64
}

/// Parses this package's workloads as Rust, keeps the trees, and prints them again.
pub fn syntax_trees() -> u64 {
    let sources = [include_str!("objects.rs"), include_str!("buffers.rs"), include_str!("footprint.rs")];
    let trees: Vec<_> =
        sources.iter().cycle().take(900).map(|source| syn::parse_file(source).unwrap()).collect();
    trees.iter().map(|tree| tree.to_token_stream().to_string().len() as u64).sum()
}

/// Four threads compile regular expressions, keep the recent ones, and search with them.
pub fn regex_threads() -> u64 {
    regex_on(4)
}

pub(super) fn regex_on(threads: usize) -> u64 {
    let worker = |seed| {
        let (mut random, mut recent) = (Rng::with_seed(seed), vec![None; 40]);
        let search = |round: usize| {
            let [first, second, third] = [(); 3].map(|()| word(&mut random));
            let regex =
                regex::Regex::new(&format!(r"(?i)({first}|{second})\s+(\w+)-\d{{2,4}}\b{third}?")).unwrap();
            let found = regex.captures_iter(&format!("{second} été-2024 {first} x-12").repeat(20)).count();
            recent[round % 40] = Some(regex);
            found as u64 + first.len() as u64
        };
        (0..200).map(search).sum::<u64>()
    };
    let workers: Vec<_> = (0..threads as u64).map(|seed| thread::spawn(move || worker(seed))).collect();
    workers.into_iter().map(|worker| worker.join().unwrap()).sum()
}
