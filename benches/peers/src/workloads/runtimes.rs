//! Programs on rayon and tokio. Each has four workers, however many cores there are.

use std::collections::HashMap;

use fastrand::Rng;
use rayon::prelude::*;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::programs::word;

const WORKERS: usize = 4;

type Counts = HashMap<String, u64>;

fn count_words(mut counts: Counts, line: &str) -> Counts {
    for word in line.split(' ') {
        *counts.entry(word.to_uppercase()).or_default() += 1;
    }
    counts
}

fn merge(mut counts: Counts, others: Counts) -> Counts {
    for (word, count) in others {
        *counts.entry(word).or_default() += count;
    }
    counts
}

/// Makes lines of text, counts their words by map and reduce, and ranks the words.
pub fn word_counts() -> u64 {
    let mut random = Rng::with_seed(26);
    let words: Vec<_> = (0..20_000).map(|_| word(&mut random)).collect();
    let line = |seed| {
        let mut random = Rng::with_seed(seed);
        let picks = (0..random.usize(2..24)).map(|_| words[random.usize(..words.len())].as_str());
        picks.collect::<Vec<_>>().join(" ")
    };
    let round = |round: u64| {
        let lines: Vec<_> = (round << 32..(round << 32) + 40_000).into_par_iter().map(line).collect();
        let counts =
            lines.par_iter().map(String::as_str).fold(Counts::new, count_words).reduce(Counts::new, merge);
        let mut ranked: Vec<_> = counts.into_par_iter().map(|(word, count)| (count, word)).collect();
        ranked.par_sort();
        ranked.iter().rev().take(1000).map(|(count, word)| count * word.len() as u64).sum::<u64>()
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(WORKERS).build().unwrap();
    pool.install(|| (0..3).map(round).sum())
}

struct Request {
    key: String,
    reply: oneshot::Sender<Vec<u8>>,
}

async fn serve(mut requests: mpsc::Receiver<Request>) {
    while let Some(Request { key, reply }) = requests.recv().await {
        reply.send(key.repeat(key.len()).into_bytes()).unwrap();
    }
}

async fn ask(actor: mpsc::Sender<Request>, key: String) -> u64 {
    let (reply, response) = oneshot::channel();
    actor.send(Request { key: format!("/users/{key}"), reply }).await.unwrap();
    response.await.unwrap().len() as u64
}

/// Spawns waves of small tasks, each of which asks one of eight actors and awaits its reply.
pub fn small_tasks() -> u64 {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(WORKERS).build().unwrap();
    let waves = runtime.spawn(async {
        let mut random = Rng::with_seed(27);
        let mut actors = Vec::new();
        for _ in 0..8 {
            let (sender, receiver) = mpsc::channel(256);
            tokio::spawn(serve(receiver));
            actors.push(sender);
        }
        let mut checksum = 0;
        for _ in 0..40 {
            let mut tasks = JoinSet::new();
            for _ in 0..random.usize(500..10_000) {
                tasks.spawn(ask(actors[random.usize(..actors.len())].clone(), word(&mut random)));
            }
            checksum += tasks.join_all().await.into_iter().sum::<u64>();
        }
        checksum
    });
    runtime.block_on(waves).unwrap()
}
