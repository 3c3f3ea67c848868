//! `MEGABLOCK_SYSTEM`, with glibc as the witness. `tests/scripts/check-tools` runs it under valgrind.

use std::alloc::{GlobalAlloc, Layout};

use crate::ALLOC;
use crate::support::child::isolated;
use crate::support::{KIB, MIB};

#[test]
fn every_object_is_the_system_allocators_and_has_its_full_size() {
    let body = || {
        let sizes = [1, 1025, 1150, 40 * KIB, 41 * KIB, 20 * MIB, 33 * KIB, 100, 3];
        for align in [1, 64, 8 * KIB] {
            let layout = |size| Layout::from_size_align(size, align).unwrap();
            // SAFETY: each call gets the object's current layout. glibc aborts on an object that is not its own.
            unsafe {
                let mut object = ALLOC.alloc_zeroed(layout(1));
                assert_eq!(object.replace(7), 0);
                for pair in sizes.windows(2) {
                    object = ALLOC.realloc(object, layout(pair[0]), pair[1]);
                    assert!(libc::malloc_usable_size(object.cast()) >= pair[1] && object.addr() % align == 0);
                    assert_eq!(object.read(), 7);
                }
                ALLOC.dealloc(object, layout(3));
                libc::free(ALLOC.alloc(layout(MIB)).cast());
            }
        }
        assert!(std::thread::spawn(|| vec![0u8; MIB]).join().unwrap().iter().all(|&byte| byte == 0));
        assert!(Vec::<u8>::new().try_reserve(1 << 60).is_err());
        megablock::set_limit(MIB);
        megablock::flush_thread_cache();
        assert_eq!((megablock::trim(), megablock::counters()), (0, megablock::Counters::default()));
        assert!(megablock::stats().uses_system);
    };
    let run = isolated().env("MEGABLOCK_SYSTEM", " On").env("MEGABLOCK_STATS", "1");
    run.run_and_check(body, |stderr| {
        assert!(stderr.lines().count() == 1 && stderr.contains("unset MEGABLOCK_SYSTEM"))
    });
}
