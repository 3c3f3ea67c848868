//! The heap and the dynamic loader. A static program cannot load a library, so these tests stand apart.

#[cfg(target_env = "gnu")]
#[path = "fixtures/plugin/fibers.rs"]
mod fibers;
mod support;

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use support::child::{forked, isolated};
use support::kernel::{resident, status, thread_count, threads_named};
use support::libraries::HEAP_PLUGIN;
use support::{KIB, MIB, eventually, objects};

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new();

#[test]
fn a_free_under_the_loaders_lock_gives_memory_back_while_another_thread_loads_a_library() {
    static IS_INSIDE: AtomicBool = AtomicBool::new(false);
    extern "C" fn callback(_: *mut libc::dl_phdr_info, _: usize, held: *mut c_void) -> c_int {
        IS_INSIDE.store(true, Relaxed);
        // This gives `dlopen` time to take its other locks, and to wait for this one.
        thread::sleep(Duration::from_millis(300));
        // SAFETY: the caller passes its vector.
        unsafe { &mut *held.cast::<Vec<Box<[u8]>>>() }.clear();
        1
    }
    isolated().with_library(&HEAP_PLUGIN).run(|| {
        let (mut held, plugin) = (objects(64 * MIB, 64 * MIB), plugin_path());
        let loader = thread::spawn(move || {
            while !IS_INSIDE.load(Relaxed) {
                thread::sleep(Duration::from_millis(1));
            }
            // SAFETY: the path is a C string, and the library's constructors are ours.
            assert!(!unsafe { libc::dlopen(plugin.as_ptr(), libc::RTLD_NOW) }.is_null());
        });
        // SAFETY: the callback gets what it expects. The alarm ends the test if it deadlocks.
        unsafe {
            libc::alarm(60);
            libc::dl_iterate_phdr(Some(callback), (&raw mut held).cast());
        }
        loader.join().unwrap();
        eventually("the memory is back", || resident() < 24 * MIB);
    });
}

fn plugin_path() -> CString {
    CString::new(HEAP_PLUGIN.path().as_os_str().as_encoded_bytes()).unwrap()
}

#[test]
fn a_library_can_be_unloaded_while_its_helper_runs_and_threads_have_its_caches() {
    // With a delay, the memory stays until the library's helper releases it.
    isolated().env("MEGABLOCK_RELEASE_DELAY", "1s").with_library(&HEAP_PLUGIN).run(|| {
        let use_and_unload = || {
            // SAFETY: the names are C strings, and the function has this type.
            unsafe {
                let library = libc::dlopen(plugin_path().as_ptr(), libc::RTLD_NOW);
                assert!(!library.is_null());
                let churn: extern "C" fn(usize) =
                    std::mem::transmute(libc::dlsym(library, c"churn".as_ptr()));
                churn(64 * MIB);
                assert_eq!(libc::dlclose(library), 0);
            }
        };
        for _ in 0..2 {
            thread::spawn(use_and_unload).join().unwrap();
            assert!(status("VmHWM:") > 60 * MIB);
            eventually("the library's memory is back", || resident() < 24 * MIB);
        }
    });
}

fn function_in(library: &CStr, name: &CStr) -> *mut c_void {
    // SAFETY: the names and the message are C strings, and the library's constructors are ours.
    unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        assert!(!handle.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        libc::dlsym(handle, name.as_ptr())
    }
}

#[cfg(target_env = "gnu")]
#[test]
fn a_fiber_that_moves_uses_its_new_threads_cache() {
    isolated().with_library(&HEAP_PLUGIN).run(|| {
        assert!(fibers::uses_each_threads_own_cache(&ALLOC));
        assert!(fibers::uses_each_threads_own_cache(&megablock::Heap::builder().build().unwrap()));
        // SAFETY: the function has this type.
        let in_a_library: extern "C" fn() -> bool =
            unsafe { std::mem::transmute(function_in(&plugin_path(), c"fibers_may_move")) };
        assert!(in_a_library());
    });
}

/// Loads this many copies of the plug-in, and returns the function of each that writes and frees some bytes.
fn load_copies(count: usize) -> Vec<extern "C" fn(usize)> {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let load = |number| {
        let copy = folder.path().join(format!("lib{number}.so"));
        std::fs::copy(HEAP_PLUGIN.path(), &copy).unwrap();
        let path = CString::new(copy.as_os_str().as_encoded_bytes()).unwrap();
        // SAFETY: the function has this type.
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn(usize)>(function_in(&path, c"churn")) }
    };
    (0..count).map(load).collect()
}

/// The loader has little room for thread-local data at fixed offsets, so no feature may ask for that.
#[test]
fn a_hundred_libraries_with_a_heap_load_into_one_process_and_start_no_thread() {
    isolated().with_library(&HEAP_PLUGIN).run(|| {
        let (before, libraries) = (thread_count(), load_copies(100));
        libraries.iter().for_each(|churn| churn(8 * MIB));
        assert!(resident() < 400 * MIB, "{} MiB", resident() / MIB);
        thread::spawn(move || libraries.iter().for_each(|churn| churn(100 * KIB))).join().unwrap();
        eventually("the thread has gone, and left no other", || thread_count() <= before);
    });
}

#[test]
fn a_library_whose_heap_grows_large_gets_a_helper_though_no_thread_is_new() {
    isolated().with_library(&HEAP_PLUGIN).run(|| {
        let churn = load_copies(1)[0];
        churn(100 * KIB);
        let before = threads_named("megablock");
        churn(64 * MIB);
        eventually("the library has a helper", || threads_named("megablock") > before);
    });
}

#[test]
fn the_helpers_of_libraries_with_large_heaps_do_not_keep_each_other_alive() {
    isolated().with_library(&HEAP_PLUGIN).run(|| {
        let libraries = load_copies(2);
        let child = || {
            libraries.iter().for_each(|churn| churn(32 * MIB));
            assert_eq!(threads_named("megablock"), 0);
            let work = || {
                libraries.iter().for_each(|churn| churn(100 * KIB));
                eventually("the program and each library have a helper", || threads_named("megablock") == 3);
            };
            thread::scope(|scope| scope.spawn(work).join().unwrap());
            eventually("all helpers have ended", || thread_count() == 1);
        };
        assert!(forked(child).success());
    });
}
