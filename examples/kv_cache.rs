//! Offloads the KV-cache pages of many conversations to a file between their turns, and reloads them.
//!
//!     cargo run --release --features tokio --example kv_cache [FOLDER]
//!
//! The pages take 16 times the pool. Each conversation is a task, and all share one pool and one queue.

use std::error::Error;
use std::time::Instant;

use megablock::dma::{DmaBuf, DmaPool};
use megablock::storage::{AsyncQueue, DirectFile, Request, Transfer};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PAGE: usize = 64 << 10;
const CONVERSATIONS: usize = 128;
/// Each turn adds a page.
const TURNS: usize = 8;
const POOL: usize = CONVERSATIONS * TURNS * PAGE / 16;

#[derive(Clone)]
struct Cache {
    pool: DmaPool,
    queue: AsyncQueue,
    file: DirectFile,
}

/// Stands for the model, which would compute the keys and values.
fn byte_of(conversation: usize, page: usize) -> u8 {
    (conversation * 31 + page * 7) as u8
}

impl Cache {
    /// Takes the memory of a whole turn in one buffer. Tasks that each held some pages while they waited for more
    /// could deadlock.
    async fn reload(&self, offset: u64, pages: usize) -> Result<(Vec<DmaBuf>, Transfer)> {
        let mut rest = self.pool.get_async((pages + 1) * PAGE).await?;
        let mut reads = Vec::new();
        for page in 0..pages {
            let after = rest.split_off(PAGE)?;
            // The reads start now, and go to the kernel together with those of other tasks.
            reads.push(self.queue.run(Request::read(&self.file, rest, offset + (page * PAGE) as u64)));
            rest = after;
        }
        let (mut bufs, mut transfer) = (Vec::new(), Transfer::default());
        for read in reads {
            let done = read.await;
            transfer += done.result?;
            bufs.extend(done.buffers.into_one());
        }
        bufs.push(rest);
        Ok((bufs, transfer))
    }

    async fn converse(self, conversation: usize) -> Result<Transfer> {
        let (offset, mut total) = ((conversation * TURNS * PAGE) as u64, Transfer::default());
        for turn in 0..TURNS {
            let (mut pages, read) = self.reload(offset, turn).await?;
            let mut new = pages.pop().expect("a turn has a new page");
            if !pages.iter().enumerate().all(|(page, buf)| *buf == [byte_of(conversation, page); PAGE]) {
                return Err(format!("a page of conversation {conversation} came back changed").into());
            }
            drop(pages);
            new.fill(byte_of(conversation, turn));
            total += read;
            total +=
                self.queue.run(Request::write(&self.file, new, offset + (turn * PAGE) as u64)).await.result?;
        }
        Ok(total)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).unwrap_or(".".into());
    let file = DirectFile::try_from(tempfile::tempfile_in(folder)?)?;
    file.allocate(0, (CONVERSATIONS * TURNS * PAGE) as u64)?;
    let pool = DmaPool::builder().capacity(POOL).lock(false).build()?;
    let cache = Cache { queue: AsyncQueue::new(&pool)?, pool, file };
    cache.queue.fallback_reason().inspect(|reason| println!("{reason}"));

    let start = Instant::now();
    let tasks =
        JoinSet::from_iter((0..CONVERSATIONS).map(|conversation| cache.clone().converse(conversation)));
    let total: Transfer = tasks.join_all().await.into_iter().sum::<Result<_>>()?;
    println!("{CONVERSATIONS} conversations of {TURNS} turns took {:.0?}\n{total}", start.elapsed());
    println!("the pool lent at most {} KiB", cache.pool.stats().high_water >> 10);
    Ok(())
}
