//! The heap and the dynamic loader. A static program cannot load a library, so these tests stand apart.

mod support;

use std::ffi::{CString, c_int, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use support::child::isolated;
use support::kernel::{has_helper_thread, resident};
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
        // A helper that runs already would keep the memory until its delay is over.
        eventually("no helper runs", || !has_helper_thread());
        // SAFETY: the callback gets what it expects. The alarm ends the test if it deadlocks.
        unsafe {
            libc::alarm(60);
            libc::dl_iterate_phdr(Some(callback), (&raw mut held).cast());
        }
        loader.join().unwrap();
        assert!(resident() < 24 * MIB, "{} MiB", resident() / MIB);
        drop(objects(200, 64 * MIB));
        eventually("a helper starts after all", || {
            drop(objects(64 * KIB, 64 * KIB));
            has_helper_thread()
        });
    });
}

fn plugin_path() -> CString {
    CString::new(HEAP_PLUGIN.path().as_os_str().as_encoded_bytes()).unwrap()
}

#[test]
fn a_library_can_be_unloaded_while_its_helper_runs_and_threads_have_its_caches() {
    isolated().with_library(&HEAP_PLUGIN).run(|| {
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
            assert!(resident() > 60 * MIB);
            eventually("the library's memory is back", || resident() < 24 * MIB);
        }
    });
}
