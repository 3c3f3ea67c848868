//! One operation on a file, as a series of system calls that any engine can make.
//!
//! Each step is planned from what is left, so a short transfer needs no special care.
#![allow(unsafe_code, reason = "copies between the caller's memory and a bounce buffer")]

use std::io;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use nix::errno::Errno;
use smallvec::SmallVec;

use super::statx::Alignment;
use super::step::{Action, Segment, Step};
use super::write_order::{self, Claim, Route};
use super::{BufferedCause, DirectFile, Engine, Error, ErrorKind, Transfer};
use crate::sync::blocking::spawn_or_run;

/// The most bytes and segments in one system call.
const MAX_STEP: usize = 1 << 30;
const MAX_SEGMENTS: usize = 1024;
const MAX_BOUNCE: usize = 1 << 20;
/// How often in a row a step is tried again, by io_uring and then by a blocking call.
const RETRIES: u32 = 8;
/// A job that has to wait pauses for an eighth of the time that it has waited so far, within these limits.
const MIN_PAUSE: Duration = Duration::from_micros(20);
const MAX_PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum IoPath {
    Direct,
    /// Direct I/O through the job's own aligned bounce buffer.
    Bounced,
    Buffered(BufferedCause),
}

/// What an engine must do for a job.
pub(super) enum Next<'a> {
    Call(Step<'a>),
    /// The job waits for another write, or for a thread. Ask again after this time.
    Pause(Duration),
    /// `Job::run` gives the result at once.
    Done,
}

pub(super) struct Job {
    pub file: DirectFile,
    pub action: Action,
    offset: u64,
    len: usize,
    /// The caller's segments that remain to be transferred, in reverse order.
    rest: SmallVec<[Segment; 1]>,
    /// The alignment that direct steps keep to, or `None` if there can be none.
    direct: Option<Alignment>,
    io_path: IoPath,
    step: SmallVec<[Segment; 1]>,
    bounce: Vec<u8>,
    longest_step: usize,
    retries: u32,
    /// The planned step's place among the file's writes.
    claim: Option<Claim>,
    /// The sum of the pauses since the last system call.
    waited: Duration,
    /// It exists once a stacked file's sync has started, and is set when that is done.
    witness_sync: Option<Arc<OnceLock<()>>>,
    transfer: Transfer,
    outcome: Option<Result<(), Error>>,
}

impl Job {
    /// # Safety
    ///
    /// The segments stay valid until the job is dropped, and while any step is with the kernel.
    /// Meanwhile nothing else writes them, or for a read, reads them. A read's are writable.
    pub unsafe fn new(
        file: DirectFile,
        action: Action,
        offset: u64,
        segments: impl DoubleEndedIterator<Item = Segment>,
    ) -> Self {
        let rest: SmallVec<[Segment; 1]> = segments.rev().filter(|segment| segment.len > 0).collect();
        let len = rest.iter().fold(0usize, |sum, segment| sum.saturating_add(segment.len));
        let direct = file.0.direct.as_ref().map(|&(_, alignment)| {
            let is_aligned = (offset as usize | len) & (alignment.offset - 1) == 0;
            Alignment { offset: if is_aligned { alignment.offset } else { alignment.block() }, ..alignment }
        });
        let (step, bounce, transfer) = Default::default();
        let mut job = Self {
            file,
            action,
            offset,
            len,
            rest,
            direct,
            io_path: IoPath::Direct,
            step,
            bounce,
            longest_step: 0,
            retries: 0,
            claim: None,
            waited: Duration::ZERO,
            witness_sync: None,
            transfer,
            outcome: None,
        };
        let extent = if let Action::Allocate { len } = action { len } else { len as u64 };
        if offset.checked_add(extent).is_none_or(|end| end > i64::MAX as u64) {
            job.refuse(ErrorKind::InvalidInput, "no file reaches beyond 2^63 - 1 bytes");
        } else if action.is_sync() && job.file.0.is_stacked {
            // A stacked file's sync has no step of its own. `poll_witness_sync` or `run` makes it, and `result` reads
            // its error from the record.
            job.outcome = Some(Ok(()));
        } else if extent == 0 && !action.is_sync() {
            job.outcome = Some(Ok(()));
        }
        job
    }

    pub fn without_memory(file: DirectFile, action: Action, offset: u64) -> Self {
        // SAFETY: there are no segments.
        unsafe { Self::new(file, action, offset, std::iter::empty()) }
    }

    pub fn use_page_cache(&mut self) {
        self.direct = None;
    }

    /// Whether the next step should be a blocking call, rather than io_uring's.
    pub fn is_stalled(&self) -> bool {
        self.retries >= RETRIES
    }

    fn description(&self) -> String {
        let (path, len, offset) = (self.file.path().display(), self.len, self.offset);
        match self.action {
            Action::Read => format!("read {len} bytes at {offset} of {path}"),
            Action::Write => format!("write {len} bytes at {offset} of {path}"),
            Action::SyncData | Action::SyncAll => format!("sync {path}"),
            Action::Allocate { len } => format!("allocate {len} bytes at {offset} of {path}"),
        }
    }

    fn refuse(&mut self, kind: ErrorKind, problem: impl std::fmt::Display) {
        self.outcome = Some(Err(Error::new(kind, self.description(), problem)));
    }

    /// What to do next. It never waits.
    pub fn next(&mut self) -> Next<'_> {
        if self.outcome.is_some() {
            return if self.poll_witness_sync().is_pending() { self.pause() } else { Next::Done };
        }
        let offset = self.offset + self.transfer.bytes as u64;
        // A write that has paused keeps its plan.
        if self.claim.is_none() {
            self.plan_step(offset);
        }
        if self.action == Action::Write && !self.claim_blocks(offset) {
            return self.pause();
        }
        let direct = self.file.0.direct.as_ref().filter(|_| !matches!(self.io_path, IoPath::Buffered(_)));
        let fd = direct.map_or(&self.file.0.buffered, |(direct, _)| direct).as_raw_fd();
        Next::Call(Step {
            action: self.action,
            fd,
            offset,
            segments: &self.step,
            is_in_place: self.io_path != IoPath::Bounced,
        })
    }

    fn pause(&mut self) -> Next<'static> {
        let pause = (self.waited / 8).clamp(MIN_PAUSE, MAX_PAUSE);
        self.waited += pause;
        Next::Pause(pause)
    }

    /// Claims the planned step's blocks, and returns whether it may start.
    fn claim_blocks(&mut self, offset: u64) -> bool {
        if self.file.0.direct.is_none() {
            return true;
        }
        let route = if matches!(self.io_path, IoPath::Buffered(_)) { Route::Buffered } else { Route::Direct };
        let end = offset + self.step_len() as u64;
        let order = &self.file.0.inode().order;
        let claim = self.claim.get_or_insert_with(|| order.claim(route, offset..end));
        if !self.waited.is_zero() {
            write_order::collect_everywhere();
        }
        order.is_granted(claim)
    }

    pub fn release_claim(&mut self) {
        if let Some(claim) = self.claim.take() {
            self.file.0.inode().order.release(claim);
        }
    }

    /// Whether the job, whose steps are done, still needs a stacked file's sync. A direct write's errors are its own,
    /// but those of a write through the page cache can go to any sync.
    fn needs_witness_sync(&self) -> bool {
        let is_cached_dsync =
            self.action == Action::Write && self.file.0.is_dsync && self.transfer.buffered > 0;
        self.file.0.is_stacked && (self.action.is_sync() || is_cached_dsync)
    }

    /// Starts any sync through the witness, on a thread since it holds a lock. It is ready once that is done.
    fn poll_witness_sync(&mut self) -> Poll<()> {
        if self.witness_sync.is_none() && self.needs_witness_sync() {
            let done = Arc::clone(self.witness_sync.insert(Arc::default()));
            let (file, is_full) = (self.file.clone(), self.action == Action::SyncAll);
            spawn_or_run("megablock-sync", move || {
                file.0.sync_through_witness(is_full);
                // The file must close with its last request, so this clone goes first.
                drop(file);
                _ = done.set(());
            });
        }
        if self.witness_sync.as_ref().is_some_and(|done| done.get().is_none()) {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }

    fn step_len(&self) -> usize {
        self.step.iter().map(|segment| segment.len).sum()
    }

    fn plan_step(&mut self, offset: u64) {
        let left = self.len - self.transfer.bytes;
        match self.direct.filter(|_| left > 0) {
            None => self.plan(IoPath::Buffered(BufferedCause::Unsupported), left),
            Some(alignment) => {
                let to_boundary = (offset as usize).wrapping_neg() & (alignment.offset - 1);
                let whole = left.saturating_sub(to_boundary) & !(alignment.offset - 1);
                match (to_boundary, whole) {
                    (_, 0) => self.plan(IoPath::Buffered(BufferedCause::Unaligned), left),
                    (0, _) => self.plan_direct(alignment, whole),
                    _ => self.plan(IoPath::Buffered(BufferedCause::Unaligned), to_boundary),
                }
            }
        }
    }

    /// The first `len` bytes of what is left.
    fn front(rest: &[Segment], mut len: usize) -> impl Iterator<Item = Segment> {
        rest.iter().rev().map_while(move |segment| {
            let part = Segment { len: segment.len.min(len), ..*segment };
            len -= part.len;
            (part.len > 0).then_some(part)
        })
    }

    fn plan(&mut self, io_path: IoPath, len: usize) {
        self.io_path = io_path;
        self.step.clear();
        self.step.extend(Self::front(&self.rest, len.min(MAX_STEP)).take(MAX_SEGMENTS));
    }

    fn plan_direct(&mut self, alignment: Alignment, len: usize) {
        self.plan(IoPath::Direct, len);
        let is_aligned = |part: &&Segment| {
            part.start.addr() & (alignment.memory - 1) | part.len & (alignment.offset - 1) == 0
        };
        self.step.truncate(self.step.iter().take_while(is_aligned).count());
        if self.step.is_empty() {
            let (len, align) = (len.min(MAX_BOUNCE.max(alignment.offset)), alignment.memory.max(4096));
            self.bounce.resize(self.bounce.len().max(len + align), 0);
            let skipped = self.bounce.as_ptr().addr().wrapping_neg() & (align - 1);
            self.step.push(Segment::writable(&mut self.bounce[skipped..skipped + len]));
            self.io_path = IoPath::Bounced;
            if self.action == Action::Write {
                self.copy_bounced(len);
            }
        }
    }

    /// Copies between the caller's memory and the bounce buffer, in the direction of the transfer.
    fn copy_bounced(&self, len: usize) {
        let mut bounced = self.step[0].start;
        for Segment { start, len } in Self::front(&self.rest, len) {
            let (from, to) = if self.action == Action::Write { (start, bounced) } else { (bounced, start) };
            // SAFETY: the caller of `new` lends the segment for the whole job, and the bounce buffer has the room.
            unsafe { ptr::copy_nonoverlapping(from, to, len) };
            bounced = bounced.wrapping_add(len);
        }
    }

    /// Takes the kernel's answer to the last step: a count, or a negated error number.
    pub fn finish_step(&mut self, answer: isize, engine: Engine) {
        self.release_claim();
        self.waited = Duration::ZERO;
        let asked = self.step_len();
        if asked >= self.longest_step {
            (self.longest_step, self.transfer.engine) = (asked, engine);
        }
        let is_direct = !matches!(self.io_path, IoPath::Buffered(_));
        let fail = |job: &Self, error: io::Error| Some(Err(Error::os(job.description(), error)));
        match usize::try_from(answer).map_err(|_| -answer as i32) {
            Err(libc::EINTR) => {}
            // io_uring cancels a thread's requests when that thread exits.
            Err(libc::EAGAIN | libc::ECANCELED) if self.retries < 2 * RETRIES => self.retries += 1,
            // Some file systems accept O_DIRECT at `open`, and refuse it only now.
            Err(libc::EINVAL) if is_direct && !self.file.0.requires_direct => self.direct = None,
            Err(libc::EINVAL) if is_direct => {
                self.refuse(ErrorKind::DirectUnsupported, BufferedCause::Unsupported)
            }
            Err(errno) => self.outcome = fail(self, io::Error::from_raw_os_error(errno)),
            Ok(0) if self.action == Action::Write => {
                self.outcome = fail(self, io::ErrorKind::WriteZero.into())
            }
            Ok(0) => self.outcome = Some(Ok(())),
            Ok(count) => self.advance(count.min(asked)),
        }
    }

    fn advance(&mut self, mut count: usize) {
        match self.io_path {
            IoPath::Direct => {}
            IoPath::Bounced => self.transfer.bounced += count,
            IoPath::Buffered(cause) => {
                (self.transfer.buffered, self.transfer.cause) = (self.transfer.buffered + count, Some(cause))
            }
        }
        if self.io_path == IoPath::Bounced && self.action == Action::Read {
            self.copy_bounced(count);
        }
        self.transfer.bytes += count;
        self.retries = 0;
        while let Some(segment) = self.rest.last_mut().filter(|_| count > 0) {
            let done = segment.len.min(count);
            (*segment, count) =
                (Segment { start: segment.start.wrapping_add(done), len: segment.len - done }, count - done);
            if segment.len == 0 {
                self.rest.pop();
            }
        }
        if self.rest.is_empty() {
            self.outcome = Some(Ok(()));
        }
    }

    /// The result of a job that has no next step.
    fn result(&mut self) -> Result<Transfer, Error> {
        let outcome = self.outcome.take().expect("the job is done");
        let syncs = self.action.is_sync() || (self.action == Action::Write && self.file.0.is_dsync);
        // This is asked first, since such a write may count as lost at any moment.
        let covers_failed_write = self.action.is_sync() && self.file.0.inode().has_untaken_errors();
        if syncs && let Some(errno) = self.file.0.after_sync(self.write_back_failure(&outcome)) {
            return Err(Error::lost(self.description(), errno));
        } else if covers_failed_write {
            let error = Error::os(self.description(), self.file.0.inode().latest_errno());
            return Err(error.advising("an earlier write has failed so; take its result, and write it again"));
        }
        outcome.map(|()| self.transfer).map_err(|error| error.after(self.transfer.bytes))
    }

    /// The error of a job that syncs, if that may have cost the file bytes that it had taken.
    fn write_back_failure(&self, outcome: &Result<(), Error>) -> Option<Errno> {
        let errno = Errno::from_raw(outcome.as_ref().err()?.raw_os_error()?);
        let is_loss = match errno {
            Errno::EAGAIN | Errno::ECANCELED | Errno::EBADF | Errno::EINVAL => false,
            // A write fails with these before it has taken the bytes. If its write-back met one of them
            // instead, the witness tells.
            Errno::ENOSPC | Errno::EDQUOT | Errno::EFBIG | Errno::EPERM | Errno::ENOMEM => {
                self.action.is_sync()
            }
            _ => true,
        };
        is_loss.then_some(errno)
    }

    /// Makes the remaining system calls on this thread.
    pub fn run(&mut self) -> Result<Transfer, Error> {
        while self.outcome.is_none() {
            match self.next() {
                Next::Call(step) => {
                    let answer = step.call();
                    self.finish_step(answer, Engine::Syscalls);
                }
                Next::Pause(time) => std::thread::sleep(time),
                Next::Done => {}
            }
        }
        if self.witness_sync.is_none() && self.needs_witness_sync() {
            self.file.0.sync_through_witness(self.action == Action::SyncAll);
        }
        self.result()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.release_claim();
    }
}
