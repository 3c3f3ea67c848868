//! Direct file I/O at any offset and length, blocking or queued, and [`check()`], which says whether a
//! path has a direct route to a GPU.
//!
//! ```
//! use megablock::dma::DmaPool;
//! use megablock::storage::{DirectFile, Queue, Request};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("example");
//! let pool = DmaPool::builder().capacity(2 << 20).build()?;
//! let file = DirectFile::create(&path)?;
//! let written = file.write_at(&pool.get_zeroed(100_000)?, 0)?;
//! println!("{written}"); // How much went direct, and why the rest did not.
//!
//! let mut queue = Queue::new(&pool)?;
//! queue.push(Request::read(&file, pool.get(8192)?, 4096).tag(7));
//! while let Some(completion) = queue.wait()? {
//!     assert_eq!((completion.tag, completion.result?.bytes), (7, 8192));
//!     let buf = completion.buffers.into_one();
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Concurrent writes
//!
//! A transfer whose offset and length are multiples of [`DirectFile::alignment`] is *aligned*, and
//! goes direct. Any other is cut at multiples of [`DirectFile::block_size`], and its ragged ends go
//! through the page cache. Writes to different bytes may be in flight together, from any of the process's threads,
//! queues and `DirectFile`s. Where both routes meet in one block, the later write waits for the earlier.

mod blocking;
mod check;
mod cursor;
mod error;
mod file;
mod inode;
mod job;
mod open;
pub(crate) mod preflight;
mod queue;
mod scatter;
pub(crate) mod spans;
mod statx;
mod std_traits;
mod step;
mod sync_record;
mod transfer;
pub(crate) mod write_back;
mod write_order;

#[cfg(feature = "pmem")]
pub(crate) use check::examine;
pub use check::{
    FileSystem, Finding, Judgement, KernelSupport, Layer, LayerKind, PathCheck, PathKind, Vendor, Verdict,
    check, check_mounts,
};
#[cfg(any(test, fuzzing))]
pub(crate) use check::{mapper, mounts};
pub use cursor::Cursor;
pub use error::{Error, ErrorKind};
pub use file::DirectFile;
#[cfg(feature = "gpu")]
pub use open::OpenOptions;
#[cfg(feature = "tokio")]
pub use queue::{AsyncQueue, RunFuture};
pub use queue::{Completion, Queue, QueueBuilder, Request};
pub use scatter::Scattered;
pub use transfer::{BufferedCause, Engine, Route, Transfer};

crate::event_loop::raw_fd::raw_fd_from_as_fd!(DirectFile, Queue);
