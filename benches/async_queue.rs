//! 4 KiB random reads at a depth of 32: an `AsyncQueue` beside the plain `Queue` and `spawn_blocking` with `pread`.
//! It writes a file of 1 GiB in `BENCH_DIR`, and prints the median of `RUNS` (75) runs of 0.2 s, taken by turns.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::{Duration, Instant};

use megablock::dma::{DmaBuf, DmaPool};
use megablock::storage::{AsyncQueue, DirectFile, Queue, Request};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

const BLOCK: usize = 4096;
const BLOCKS: u64 = 1 << 18;
const DEPTH: usize = 32;
const TIME: Duration = Duration::from_millis(200);

fn any_offset() -> u64 {
    fastrand::u64(..BLOCKS) * BLOCK as u64
}

fn plain(pool: &DmaPool, file: &DirectFile, queue: &mut Queue) -> f64 {
    let (start, mut reads) = (Instant::now(), 0);
    (0..DEPTH).for_each(|_| queue.push(Request::read(file, pool.get(BLOCK).unwrap(), any_offset())));
    // Taking all that is ready before the next wait makes the largest batches.
    while let Some(done) = queue.take_ready().or_else(|| queue.wait().unwrap()) {
        assert_eq!(done.result.unwrap().bytes, BLOCK);
        reads += 1;
        if start.elapsed() < TIME {
            queue.push(Request::read(file, done.buffers.into_one().unwrap(), any_offset()));
        }
    }
    f64::from(reads) / start.elapsed().as_secs_f64()
}

/// Each task has one read in flight.
fn in_tasks<Read: Future<Output = DmaBuf> + Send>(
    runtime: &Runtime,
    pool: &DmaPool,
    read: impl Fn(DmaBuf) -> Read + Clone + Send + 'static,
) -> f64 {
    let start = Instant::now();
    let task = |_| {
        let (mut buf, read, mut reads) = (pool.get(BLOCK).unwrap(), read.clone(), 0);
        async move {
            while start.elapsed() < TIME {
                (buf, reads) = (read(buf).await, reads + 1);
            }
            reads
        }
    };
    let counts = runtime.block_on(async { JoinSet::from_iter((0..DEPTH).map(task)).join_all().await });
    f64::from(counts.into_iter().sum::<u32>()) / start.elapsed().as_secs_f64()
}

fn shared(runtime: &Runtime, pool: &DmaPool, file: &DirectFile) -> f64 {
    let (queue, file) = (AsyncQueue::new(pool).unwrap(), file.clone());
    in_tasks(runtime, pool, move |buf| {
        let read = queue.run(Request::read(&file, buf, any_offset()));
        async {
            let done = read.await;
            assert_eq!(done.result.unwrap().bytes, BLOCK);
            done.buffers.into_one().unwrap()
        }
    })
}

fn blocking(runtime: &Runtime, pool: &DmaPool, file: &Arc<File>) -> f64 {
    let file = Arc::clone(file);
    in_tasks(runtime, pool, move |mut buf| {
        let file = Arc::clone(&file);
        let read =
            tokio::task::spawn_blocking(move || file.read_exact_at(&mut buf, any_offset()).map(|()| buf));
        async { read.await.unwrap().unwrap() }
    })
}

fn main() {
    let folder = std::env::var_os("BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
    let (mut temporary, mut bytes) = (tempfile::NamedTempFile::new_in(folder).unwrap(), vec![0; 256 * BLOCK]);
    fastrand::fill(&mut bytes);
    (0..BLOCKS / 256).for_each(|_| temporary.write_all(&bytes).unwrap());
    temporary.as_file().sync_all().unwrap();
    let file = DirectFile::options().require_direct(true).open(&temporary).unwrap();
    let raw = Arc::new(File::options().read(true).custom_flags(libc::O_DIRECT).open(&temporary).unwrap());
    let pool = DmaPool::builder().capacity(2 << 20).lock(false).build().unwrap();
    let mut queue = Queue::new(&pool).unwrap();
    let [one, many] = [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.enable_io().build().unwrap());

    let runs = std::env::var("RUNS").map_or(75, |runs| runs.parse().unwrap());
    let rounds = Vec::from_iter((0..runs).map(|_| {
        [
            plain(&pool, &file, &mut queue),
            shared(&one, &pool, &file),
            shared(&many, &pool, &file),
            blocking(&one, &pool, &raw),
            blocking(&many, &pool, &raw),
        ]
    }));
    let median = |figure: &dyn Fn(&[f64; 5]) -> f64| {
        let mut all = Vec::from_iter(rounds.iter().map(figure));
        all.sort_by(f64::total_cmp);
        all[all.len() / 2]
    };
    println!("{}\n\n| | Thousands of reads a second | Ratio to `Queue` |\n|---|--:|--:|", queue.engine());
    let names = [
        "`Queue`",
        "`AsyncQueue`, current-thread runtime",
        "`AsyncQueue`, multi-thread runtime",
        "`spawn_blocking`, current-thread runtime",
        "`spawn_blocking`, multi-thread runtime",
    ];
    for (index, name) in names.into_iter().enumerate() {
        println!(
            "| {name} | {:.0} | {:.2} |",
            median(&|round| round[index]) / 1e3,
            median(&|round| round[index] / round[0])
        );
    }
}
