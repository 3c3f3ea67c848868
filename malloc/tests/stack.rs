//! How much stack a call needs, through Rust's interfaces and C's. The bounds are for optimised builds.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::process::Command;
use std::sync::{Barrier, Mutex};

use megablock::{Heap, Megablock};
use megablock_malloc as _;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[global_allocator]
static ALLOC: Megablock = Megablock::new();

/// Runs `work` as a fiber, and returns how many bytes of its stack that has used.
fn depth_of(mut work: impl FnMut()) -> usize {
    const PAINT: u8 = 0xA5;
    extern "C" fn run(work: *mut &mut dyn FnMut()) {
        // SAFETY: the closure outlives the fiber.
        unsafe { (*work)() }
    }
    let mut work: &mut dyn FnMut() = &mut work;
    // The stack is mapped, so that `work` can make the thread's first allocation.
    let (len, flags) = (256 * KIB, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: the contexts may be zeroed, and they and the stack stay in place until the fiber has returned.
    unsafe {
        let stack = libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        stack.write_bytes(PAINT, len);
        let [mut back, mut fiber]: [libc::ucontext_t; 2] = std::mem::zeroed();
        libc::getcontext(&raw mut fiber);
        (fiber.uc_stack.ss_sp, fiber.uc_stack.ss_size, fiber.uc_link) = (stack, len, &raw mut back);
        let entry = std::mem::transmute::<extern "C" fn(*mut &mut dyn FnMut()), extern "C" fn()>(run);
        libc::makecontext(&raw mut fiber, entry, 1, &raw mut work);
        libc::swapcontext(&raw mut back, &raw const fiber);
        let unused =
            std::slice::from_raw_parts(stack.cast::<u8>(), len).iter().take_while(|&&byte| byte == PAINT);
        len - unused.count()
    }
}

struct Malloc;

// SAFETY: C's functions do what these must.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: it takes any size.
        unsafe { libc::memalign(layout.align(), layout.size()).cast() }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: it takes any size. The work asks for zeroes only with a small alignment.
        unsafe { libc::calloc(1, layout.size()).cast() }
    }

    unsafe fn dealloc(&self, object: *mut u8, _: Layout) {
        // SAFETY: the caller gives up the object.
        unsafe { libc::free(object.cast()) }
    }

    unsafe fn realloc(&self, object: *mut u8, _: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller gives up the object.
        unsafe { libc::realloc(object.cast(), size).cast() }
    }
}

const THREADS: usize = 4;

/// Threads meet in arenas, free each other's buffers, grow and shrink objects, and fail. Returns the deepest use.
fn depth_on(heap: &(dyn GlobalAlloc + Sync), trim: &(dyn Fn() + Sync)) -> usize {
    let bytes = |size| Layout::from_size_align(size, 8).unwrap();
    let (slots, barrier) = ([const { Mutex::new(None) }; 512], Barrier::new(THREADS));
    // SAFETY: each object is written within its size, and freed once with its layout.
    let work = |thread: usize| unsafe {
        barrier.wait();
        for step in 0..30_000 {
            let number = (step * THREADS + thread).wrapping_mul(0x9E37_79B9) >> 8;
            let size = if step % 20_000 < 8000 { 8 + number % 5000 } else { 33 * KIB + number % (60 * KIB) };
            let object = black_box(heap.alloc(bytes(size)));
            object.write(1);
            let before = slots[number % slots.len()].lock().unwrap().replace((object as usize, size));
            if let Some((object, size)) = before {
                heap.dealloc(object as *mut u8, bytes(size));
            }
        }
        for is_filled in [true, false] {
            let (mut object, mut size) = (heap.alloc_zeroed(bytes(100)), 100);
            for next in (8..27).chain((10..24).rev()).map(|shift| (1 << shift) + 100) {
                (object, size) = (black_box(heap.realloc(object, bytes(size), next)), next);
                object.write_bytes(1, if is_filled { size } else { 1 });
                let zeroed = black_box(heap.alloc_zeroed(bytes(size)));
                zeroed.write_bytes(1, if is_filled { size } else { 1 });
                heap.dealloc(zeroed, bytes(size));
            }
            heap.dealloc(object, bytes(size));
        }
        assert!(black_box(heap.alloc(bytes(1 << 45))).is_null());
        trim();
        black_box(megablock::counters());
    };
    std::thread::scope(|scope| {
        let threads: [_; THREADS] =
            std::array::from_fn(|thread| scope.spawn(move || depth_of(|| work(thread))));
        threads.map(|thread| thread.join().unwrap()).into_iter().max().unwrap()
    })
}

/// Each test has a new heap, since the first of each record takes the longest way. The settings add the paths of a
/// limit, and of ticks on the program's own threads.
fn in_new_processes(most: usize, measure: impl Fn() -> usize) {
    if std::env::var_os("MEASURES_STACK").is_some() {
        let depth = measure();
        return assert!(depth <= most, "{depth} bytes");
    }
    for (name, value) in [("MEGABLOCK_LIMIT", ""), ("MEGABLOCK_LIMIT", "40M"), ("MEGABLOCK_BACKGROUND", "0")]
    {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([std::thread::current().name().unwrap(), "--exact"]);
        let output = command.env("MEASURES_STACK", "1").env(name, value).output().unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && stdout.contains("1 passed"), "{name}={value}: {stdout}");
    }
}

#[test]
fn the_global_allocator_needs_at_most_4_kib() {
    in_new_processes(4 * KIB, || depth_on(&ALLOC, &megablock::trim_splitting_hugepages));
}

#[test]
fn malloc_needs_at_most_4_kib() {
    // SAFETY: the call has no preconditions.
    in_new_processes(4 * KIB, || depth_on(&Malloc, &|| _ = unsafe { libc::malloc_trim(0) }));
}

#[test]
fn an_explicit_heap_needs_at_most_4_kib() {
    in_new_processes(4 * KIB, || {
        let heap = Heap::builder().limit(4 << 30).build().unwrap();
        depth_on(&heap, &|| heap.trim_splitting_hugepages())
    });
}

#[test]
fn a_fork_needs_at_most_4_kib() {
    in_new_processes(4 * KIB, || {
        drop(black_box(vec![1u8; 64 * MIB]));
        let (mut child, mut status) = (0, 0);
        // SAFETY: the child only measures, and exits.
        unsafe {
            let depth = depth_of(|| child = libc::fork());
            if child == 0 {
                libc::_exit((depth / 256).min(255) as i32);
            }
            libc::waitpid(child, &raw mut status, 0);
            depth.max(libc::WEXITSTATUS(status) as usize * 256)
        }
    });
}

#[cfg(feature = "profile")]
#[test]
fn a_profile_needs_at_most_16_kib() {
    in_new_processes(16 * KIB, || {
        let of_start = depth_of(|| megablock::profile::start_with_interval(16 * KIB).unwrap());
        of_start.max(depth_on(&ALLOC, &|| ())).max(depth_on(&Malloc, &|| ()))
    });
}
