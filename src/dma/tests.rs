//! The pool on tiny regions, with devices that fail.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use super::*;
use crate::testing::pool_rig::Rig;
use crate::testing::{drive_pool, for_each_seed};

#[test]
fn random_operations_agree_with_the_model() {
    for_each_seed(300, 1500, drive_pool);
}

#[test]
fn the_high_water_mark_is_exact_for_one_thread() {
    let pool = Rig::default().pool(512, 512, 512);
    let take =
        |count, blocks: usize| (0..count).map(|_| pool.get(blocks * ALIGNMENT).unwrap()).collect::<Vec<_>>();
    drop(take(10, 1));
    drop(take(3, 4));
    assert_eq!(pool.stats().high_water, 12 * ALIGNMENT);
    drop((take(10, 1), take(3, 4)));
    assert_eq!((pool.stats().in_use, pool.stats().high_water), (0, 22 * ALIGNMENT));
}

/// Panics at one region, or cannot let go of any.
struct Faulty {
    panics_at: usize,
}

impl Registrar for Faulty {
    type Key = ();

    fn register(&self, region: &Region) -> Result<(), RegistrarError> {
        assert_ne!(region.index(), self.panics_at);
        Ok(())
    }

    fn deregister(&self, _: &Region, (): ()) -> Result<(), RegistrarError> {
        if self.panics_at == usize::MAX { Err("busy".into()) } else { Ok(()) }
    }
}

#[test]
fn a_registrars_error_may_look_at_the_pool() {
    #[derive(Clone, Debug)]
    struct Curious(crate::dma::DmaPool);
    impl std::error::Error for Curious {}
    impl std::fmt::Display for Curious {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(f, "full at {}", self.0.stats().in_use)
        }
    }
    impl Registrar for Curious {
        type Key = ();
        fn register(&self, region: &Region) -> Result<(), RegistrarError> {
            if region.index() == 0 { Ok(()) } else { Err(self.clone().into()) }
        }
        fn deregister(&self, _: &Region, (): ()) -> Result<(), RegistrarError> {
            Ok(())
        }
    }
    let pool = Rig::default().pool(1, 1, 2);
    let _held = (pool.attach(Curious(pool.clone())).unwrap(), pool.get(1).unwrap());
    assert!(pool.get(1).unwrap_err().to_string().contains("full at 4096"));
}

#[test]
fn a_registrar_that_panics_during_growth_is_rolled_back() {
    let rig = Rig::default();
    let pool = rig.pool(1, 1, 2);
    let (_device, faulty) =
        (pool.attach(rig.device(1)).unwrap(), pool.attach(Faulty { panics_at: 1 }).unwrap());
    let _first = pool.get(1).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| pool.get(1))).is_err());
    assert_eq!(rig.records().regions.len(), 1);
    drop(faulty);
    assert_eq!(pool.get(1).unwrap().region().index(), 1);
}

#[test]
fn a_region_that_a_device_will_not_let_go_of_stays_mapped() {
    let rig = Rig::default();
    drop(rig.pool(1, 2, 2).attach(Faulty { panics_at: usize::MAX }).unwrap());
    assert_eq!(rig.records().regions.len(), 2);
}

#[test]
fn forgetting_leaks_and_never_unmaps() {
    let forgets: [fn(&Rig, &DmaPool); 2] =
        [|_, pool| std::mem::forget(pool.get(1)), |rig, pool| std::mem::forget(pool.attach(rig.device(1)))];
    for forget in forgets {
        let rig = Rig::default();
        forget(&rig, &rig.pool(1, 1, 1));
        assert_eq!(rig.records().regions.len(), 1);
    }
}

#[test]
fn a_key_is_only_for_buffers_of_its_pool() {
    let rig = Rig::default();
    let [one, other] = [(); 2].map(|()| rig.pool(1, 1, 1));
    assert_eq!(one.attach(rig.device(1)).unwrap().key(&other.get(1).unwrap().freeze()), None);
}

#[test]
fn a_waker_may_use_the_pool_when_it_is_woken_or_dropped() {
    struct Reentrant(DmaPool);
    impl Wake for Reentrant {
        fn wake(self: Arc<Self>) {
            assert_eq!(self.0.stats().waiting, 0);
        }
    }
    impl Drop for Reentrant {
        fn drop(&mut self) {
            assert!(self.0.stats().capacity > 0);
        }
    }
    let pool = Rig::default().pool(1, 1, 1);
    let (held, mut futures) = (pool.get(1).unwrap(), [pool.get_async(1), pool.get_async(1)]);
    let poll = |future: &mut GetFuture| {
        Pin::new(future)
            .poll(&mut Context::from_waker(&Waker::from(Arc::new(Reentrant(pool.clone())))))
            .is_ready()
    };
    assert!(!poll(&mut futures[0]) && !poll(&mut futures[0]) && !poll(&mut futures[1]));
    let [mut first, second] = futures;
    drop((second, held));
    assert!(poll(&mut first));
}

#[test]
fn what_is_cached_never_costs_a_buffer_of_another_length() {
    for (blocks, hole) in [(256, 100..400), (192, 0..0), (3, 1..5), (24, 7..40)] {
        let pool = Rig::default().pool(3072, 3072, 3072);
        let take_all =
            |blocks: usize| Vec::from_iter(std::iter::from_fn(|| pool.get(blocks * ALIGNMENT).ok()));
        let mut small = if hole.is_empty() { vec![pool.get(1).unwrap()] } else { take_all(1) };
        small.drain(hole);
        // This fails, and moves the hole to the free list.
        assert!(pool.get(3072 * ALIGNMENT).is_err());
        drop(small);
        assert_eq!(take_all(blocks).len(), 3072 / blocks);
    }
}

#[test]
fn a_waker_that_panics_does_not_keep_others_asleep() {
    struct Panics;
    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }
    let pool = Rig::default().pool(2, 2, 2);
    let (all, mut first) = (pool.get(2 * ALIGNMENT).unwrap(), pool.get_async(1));
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&Arc::new(Panics).into())).is_pending());
    std::thread::scope(|scope| {
        scope.spawn(|| pool.get_timeout(1, std::time::Duration::MAX).unwrap());
        while pool.stats().waiting < 2 {
            std::thread::yield_now();
        }
        assert!(catch_unwind(AssertUnwindSafe(|| drop(all))).is_err());
    });
}
