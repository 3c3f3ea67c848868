//! What a profile says, against what the test has allocated.

use std::hint::black_box;
use std::io::ErrorKind;
use std::thread;

use megablock::profile;

use crate::reader::{Profile, assert_near};
use crate::support::child::isolated;
use crate::support::{KIB, MIB};

/// The size is part of the code, so that the linker cannot merge two of these.
macro_rules! allocators {
    ($($name:ident: $size:expr),*) => {$(
        #[inline(never)]
        fn $name() -> Vec<u8> {
            black_box(Vec::with_capacity($size))
        }
    )*};
}

allocators!(make_tiny: 24, make_small: 1000, make_medium: 20_000, make_large: 300_000, make_huge: 4 * MIB);

#[test]
fn no_size_is_favoured_in_a_pattern_that_repeats_exactly() {
    isolated().run(|| {
        profile::start().unwrap();
        let rounds = 1500;
        let sites = [
            ("make_tiny", make_tiny as fn() -> Vec<u8>, 43_690),
            ("make_small", make_small, 1000),
            ("make_medium", make_medium, 50),
            ("make_large", make_large, 4),
            ("make_huge", make_huge, 1),
        ];
        for (_, make, count) in sites.iter().cycle().take(rounds * sites.len()) {
            (0..*count).for_each(|_| drop(make()));
        }
        let profile = Profile::now();
        assert_eq!(profile.period, 512 << 10);
        for (name, make, count) in sites {
            let figures = profile.under(name);
            assert_near(figures.objects, rounds * count);
            assert_near(figures.bytes, rounds * count * make().capacity());
            assert_eq!((figures.live_objects, figures.live_bytes), (0, 0));
            assert!(profile.stacks().any(|stack| stack[0].ends_with(name)), "{name} is no leaf");
        }
    });
}

#[test]
fn threads_that_are_short_lived_or_were_running_already_count_alike() {
    isolated().run(|| {
        let (ask, asked) = std::sync::mpsc::sync_channel(0);
        let running =
            thread::spawn(move || asked.iter().for_each(|count| (0..count).for_each(|_| drop(make_tiny()))));
        [1_000_000, 0].into_iter().for_each(|count| ask.send(count).unwrap());
        profile::start_with_interval(16 * KIB).unwrap();
        ask.send(2_000_000).unwrap();
        drop(ask);
        running.join().unwrap();
        // Each thread allocates less than one interval.
        (0..4000).for_each(|_| thread::spawn(|| (0..12).for_each(|_| drop(make_small()))).join().unwrap());
        let profile = Profile::now();
        assert_near(profile.under("make_tiny").objects, 2_000_000);
        assert_near(profile.under("make_small").objects, 48_000);
    });
}

#[test]
fn frees_are_followed_on_other_threads_and_after_a_stop() {
    isolated().run(|| {
        profile::start_with_interval(8 * KIB).unwrap();
        let mut held: Vec<_> =
            (0..50_000).map(|_| make_small()).chain((0..100).map(|_| make_large())).collect();
        let live = || ["make_small", "make_large"].map(|name| Profile::now().under(name).live_bytes);
        assert_near(live()[0], 50_000_000);
        let half = held.split_off(25_000);
        thread::spawn(|| drop(half)).join().unwrap();
        assert_near(live()[0], 25_000_000);
        assert_eq!(live()[1], 0);
        profile::stop();
        let before = Profile::now().under("make_small");
        held.fill_with(make_small);
        assert!(!profile::is_running() && live() == [0, 0]);
        assert_eq!(Profile::now().under("make_small").bytes, before.bytes);
    });
}

#[inline(never)]
fn resize_all(held: &mut [Vec<u8>], size: usize) {
    for buffer in held {
        buffer.truncate(size);
        buffer.reserve_exact(size - buffer.len());
        buffer.shrink_to(size);
        assert!(black_box(buffer).iter().all(|&byte| byte == 9));
    }
}

#[test]
fn a_resized_object_is_charged_once_at_its_new_size() {
    isolated().run(|| {
        profile::start_with_interval(4 * KIB).unwrap();
        let mut held: Vec<_> = (0..4000).map(|_| make_small()).collect();
        held.iter_mut().for_each(|buffer| buffer.resize(1000, 9));
        for size in [5000, 5100, 40_000, 44_000, 300_000, 100_000, 6000] {
            resize_all(&mut held, size);
            let profile = Profile::now();
            assert_near(profile.under("resize_all").live_bytes, 4000 * size);
            assert_eq!(profile.under("make_small").live_bytes, 0);
        }
        drop(held);
        assert_eq!(Profile::now().under("resize_all").live_bytes, 0);
    });
}

#[test]
fn each_refusal_names_its_fix() {
    isolated().run(|| {
        assert!(profile::dump(Vec::new()).unwrap_err().to_string().contains("profile::start()"));
        for interval in [0, 19, usize::MAX] {
            assert!(profile::start_with_interval(interval).unwrap_err().to_string().contains("from 4 KiB"));
        }
        assert!(!profile::is_running());
        profile::start().unwrap();
        assert_eq!(profile::dump(&mut [0; 10][..]).unwrap_err().kind(), ErrorKind::WriteZero);
        assert!(Vec::<u8>::new().try_reserve(1 << 60).is_err() && Profile::now().under("").bytes < 1 << 30);
    });
    isolated().env("MEGABLOCK_SYSTEM", "1").run(|| {
        assert!(profile::start().unwrap_err().to_string().contains("unset MEGABLOCK_SYSTEM"));
    });
}
