//! Lets a test see each lock and each write to a record. In other builds it compiles to nothing.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    Locked {
        is_brief: bool,
    },
    /// The lock is still held.
    Unlocks {
        is_brief: bool,
    },
    FoundTaken,
    Sleeps {
        is_bounded: bool,
    },
    /// A write to this address, in a record or a lock.
    Wrote(usize),
    #[cfg(any(test, fuzzing))]
    SystemCall,
}

#[cfg(any(loom, not(any(test, fuzzing))))]
#[inline(always)]
pub(crate) fn observe(_: Event) {}

#[cfg(all(not(loom), any(test, fuzzing)))]
pub(crate) use observed::*;

#[cfg(all(not(loom), any(test, fuzzing)))]
mod observed {
    use std::cell::Cell;
    use std::rc::Rc;

    use super::Event;

    type Observer = Rc<dyn Fn(Event)>;

    thread_local! {
        static BRIEF_LOCKS: Cell<usize> = const { Cell::new(0) };
        static IS_OBSERVED: Cell<bool> = const { Cell::new(false) };
        static OBSERVER: Cell<Option<Observer>> = const { Cell::new(None) };
    }

    #[inline]
    pub(crate) fn observe(event: Event) {
        match event {
            Event::Locked { is_brief: true } => BRIEF_LOCKS.set(BRIEF_LOCKS.get() + 1),
            Event::Unlocks { is_brief: true } => BRIEF_LOCKS.set(BRIEF_LOCKS.get() - 1),
            Event::SystemCall => {
                assert_eq!(BRIEF_LOCKS.get(), 0, "a system call under a lock that others need")
            }
            _ => {}
        }
        if IS_OBSERVED.get() {
            tell_observer(event);
        }
    }

    /// The observer runs as another thread would: it holds no lock, and is not itself observed.
    #[cold]
    fn tell_observer(event: Event) {
        let observer = OBSERVER.take();
        let held = BRIEF_LOCKS.replace(0);
        observer.as_ref().inspect(|observer| observer(event));
        BRIEF_LOCKS.set(held);
        OBSERVER.set(observer);
    }

    /// Tells `observer` of all that the calling thread does in `run`.
    #[cfg(test)]
    pub(crate) fn observing<R>(observer: impl Fn(Event) + 'static, run: impl FnOnce() -> R) -> R {
        let before = (OBSERVER.replace(Some(Rc::new(observer))), IS_OBSERVED.replace(true));
        let result = run();
        OBSERVER.set(before.0);
        IS_OBSERVED.set(before.1);
        result
    }
}
