//! A fiber that moves to another thread. The plug-in and the loader's tests both have this code.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::thread;

const LAYOUT: Layout = Layout::new::<[u64; 4]>();
const THREADS: usize = 4;

struct Fiber<'a, A> {
    heap: &'a A,
    own: libc::ucontext_t,
    caller: libc::ucontext_t,
    /// The object that it got in its latest turn.
    got: usize,
}

/// The heap's fast paths are inlined into the loop, where a compiler would keep a thread-local's address.
unsafe extern "C" fn take_one_in_each_turn<A: GlobalAlloc>(fiber: *mut Fiber<'_, A>) {
    // SAFETY: the thread that has switched to the fiber waits for it, and the object is freed once.
    unsafe {
        let heap = (*fiber).heap;
        loop {
            let object = black_box(heap.alloc(LAYOUT));
            (*fiber).got = object as usize;
            heap.dealloc(object, LAYOUT);
            libc::swapcontext(&raw mut (*fiber).own, &raw const (*fiber).caller);
        }
    }
}

/// Gives the fiber a turn, and then does the same on a new thread while this one lives. Counts the turns in which the
/// fiber got the object on top of its thread's cache.
fn turns_from_the_own_cache<A: GlobalAlloc + Sync>(fiber: usize, left: usize) -> usize {
    if left == 0 {
        return 0;
    }
    let pointer = fiber as *mut Fiber<'_, A>;
    // SAFETY: one thread at a time uses the fiber, and the object is freed once.
    let is_own = unsafe {
        let on_top = black_box((*pointer).heap.alloc(LAYOUT));
        (*pointer).heap.dealloc(on_top, LAYOUT);
        libc::swapcontext(&raw mut (*pointer).caller, &raw const (*pointer).own);
        (*pointer).got == on_top as usize
    };
    usize::from(is_own)
        + thread::spawn(move || turns_from_the_own_cache::<A>(fiber, left - 1)).join().unwrap()
}

pub fn uses_each_threads_own_cache<A: GlobalAlloc + Sync + 'static>(heap: &A) -> bool {
    let mut stack = vec![0u8; 1 << 20];
    // SAFETY: contexts may be zeroed. The fiber and its stack stay in place until its last turn is over.
    unsafe {
        let mut fiber = Fiber { heap, own: std::mem::zeroed(), caller: std::mem::zeroed(), got: 0 };
        let fiber = &raw mut fiber;
        libc::getcontext(&raw mut (*fiber).own);
        ((*fiber).own.uc_stack.ss_sp, (*fiber).own.uc_stack.ss_size) =
            (stack.as_mut_ptr().cast(), stack.len());
        let entry =
            std::mem::transmute::<*const (), extern "C" fn()>(take_one_in_each_turn::<A> as *const ());
        libc::makecontext(&raw mut (*fiber).own, entry, 1, fiber);
        turns_from_the_own_cache::<A>(fiber as usize, THREADS) == THREADS
    }
}
