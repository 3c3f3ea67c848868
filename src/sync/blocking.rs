//! The mutex, condition variable and threads of the pool and the layers that use it: `std`'s, without poisoning.
//!
//! Each keeps all of its state in itself. A lock that parks its threads in a table of the whole process
//! would find the parent's threads there in a forked child.

use std::sync::PoisonError;
use std::time::Duration;

#[cfg(loom)]
use loom::sync as inner;
#[cfg(not(loom))]
use std::sync as inner;

pub(crate) use inner::MutexGuard;

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(inner::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(inner::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cfg(any(feature = "rdma", feature = "storage"))]
    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(std::sync::TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(std::sync::TryLockError::WouldBlock) => None,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Condvar(inner::Condvar);

impl Condvar {
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    /// May return early. No time passes in a loom model, so there a lost wake-up shows as a deadlock.
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>, timeout: Duration) -> MutexGuard<'a, T> {
        self.0.wait_timeout(guard, timeout).unwrap_or_else(PoisonError::into_inner).0
    }
}

/// Runs `work` on a thread that nobody joins. Where no thread can start, the caller does the work.
pub(crate) fn spawn_or_run(name: &str, work: impl FnOnce() + Send + 'static) {
    #[cfg(loom)]
    let builder = loom::thread::Builder::new().stack_size(1 << 15);
    #[cfg(not(loom))]
    let builder = std::thread::Builder::new();
    let shared = std::sync::Arc::new(std::sync::Mutex::new(Some(work)));
    let run = move || {
        let work = shared.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(work) = work {
            work();
        }
    };
    match builder.name(name.into()).spawn(run.clone()) {
        #[cfg(loom)]
        Ok(helper) => HELPERS.with_borrow_mut(|helpers| helpers.push(helper)),
        #[cfg(not(loom))]
        Ok(_) => {}
        Err(_) => run(),
    }
}

#[cfg(loom)]
thread_local! {
    /// A model must join these before it ends. All of its threads run on one real thread.
    pub(crate) static HELPERS: std::cell::RefCell<Vec<loom::thread::JoinHandle<()>>> = const { std::cell::RefCell::new(Vec::new()) };
}
