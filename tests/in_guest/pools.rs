//! DMA pools on hugetlb pages and on both nodes.

use megablock::dma::{DmaPool, Error};
use megablock::storage::{DirectFile, Engine, Queue, Request};
use megablock::{Backing, FallbackCause};

use crate::guest::{assortment, pages_taken, pool_file, set, set_pools};
use crate::support::child::{forked, isolated};
use crate::support::kernel::{is_only_reserved, mapping_at, node_at, page_size_at, status};
use crate::support::limits::run_on_cpu;
use crate::support::{GIB, MIB, addr, eventually};

fn causes(pool: &DmaPool) -> Vec<FallbackCause> {
    pool.stats().regions[0].fallbacks.iter().map(|step| step.cause).collect()
}

guest_tests! {
    fn a_pool_lies_on_the_pages_and_the_node_that_it_asks_for() {
        for (pages, page, capacity) in [(Backing::Huge2M, 2 * MIB, 8 * MIB), (Backing::Huge1G, GIB, GIB)] {
            for node in [0, 1] {
                let pool = DmaPool::builder().capacity(7 * MIB).require_pages(pages).node(node).build().unwrap();
                let (buf, stats) = (pool.get(capacity).unwrap(), pool.stats());
                assert_eq!((page_size_at(addr(&*buf)), node_at(addr(&buf[capacity - 1]))), (page, node));
                assert_eq!((stats.backing(), stats.node(), stats.capacity), (Some(pages), Some(node), capacity));
                assert_eq!(pages_taken(page)[node as usize], capacity / page);
                drop((pool, buf));
                assert_eq!(pages_taken(page), [0, 0]);
            }
        }
    }

    fn by_default_a_pool_takes_2_mib_pages_of_the_callers_node_and_none_pass_to_the_heap() {
        isolated().before_start(|| run_on_cpu(1)).run(|| {
            let pool = DmaPool::builder().build().unwrap();
            assert_eq!((pages_taken(2 * MIB), pages_taken(GIB)), ([0, 2], [0, 0]));
            drop(pool);
            let _held = assortment();
            assert_eq!((status("HugetlbPages:"), status("VmLck:")), (0, 0));
        });
    }

    fn a_pool_steps_down_with_each_cause_and_is_not_rounded_to_1_gib() {
        let holder = DmaPool::builder().require_pages(Backing::Huge1G).capacity(2 * GIB).build().unwrap();
        let pool = DmaPool::builder().pages(Backing::Huge1G).build().unwrap();
        assert_eq!((pool.stats().capacity, pool.stats().backing()), (4 * MIB, Some(Backing::Huge2M)));
        drop(pool);
        let _empty = set_pools(2 * MIB, 0);
        let pool = DmaPool::builder().pages(Backing::Huge1G).build().unwrap();
        assert_eq!(causes(&pool), [FallbackCause::PoolEmpty; 2]);
        assert_eq!(mapping_at(addr(&*pool.get(1).unwrap())).unwrap().thp, 4 * MIB);
        let demanded = DmaPool::builder().require_pages(Backing::Huge2M).build().unwrap_err();
        assert!(matches!(demanded, Error::NoPages { .. }) && demanded.to_string().contains("nr_hugepages"));
        drop(holder);
    }

    fn a_pool_takes_several_regions_only_to_use_hugetlb_pages_that_do_not_suffice() {
        let regions = |capacity| {
            let pool = DmaPool::builder().pages(Backing::Huge1G).capacity(capacity).build().unwrap();
            Vec::from_iter(pool.stats().regions.iter().map(|region| (region.size, region.backing)))
        };
        assert_eq!(regions(2 * GIB), [(2 * GIB, Backing::Huge1G)]);
        let expected = [(GIB, Backing::Huge1G), (GIB, Backing::Huge1G), (4 * MIB, Backing::Huge2M)];
        assert_eq!(regions(2 * GIB + 4 * MIB), expected);
    }

    fn each_gib_of_a_large_pool_has_fixed_buffers_and_so_has_what_it_grows_by() {
        let builder = DmaPool::builder().pages(Backing::Small).capacity(GIB + 4 * MIB);
        let (pool, folder) = (builder.max_capacity(usize::MAX).build().unwrap(), tempfile::tempdir().unwrap());
        let file = DirectFile::create(folder.path().join("file")).unwrap();
        let mut queues = [(); 2].map(|()| Queue::builder().fixed_buffers(true).build(&pool).unwrap());
        let _most = pool.get(GIB - 2 * MIB).unwrap();
        let lengths = [MIB, 2 * MIB, 3 * MIB, MIB];
        let engines = [Engine::UringFixed, Engine::Uring, Engine::UringFixed, Engine::UringFixed];
        let bufs = lengths.map(|len| pool.get(len).unwrap());
        assert_eq!(Vec::from_iter(pool.stats().regions.iter().map(|region| region.size)), [GIB + 4 * MIB, GIB]);
        for ((byte, mut buf), engine) in (1..).zip(bufs).zip(engines) {
            buf.fill(byte);
            let buf = buf.freeze();
            for queue in &mut queues {
                std::fs::write(file.path(), []).unwrap();
                queue.push(Request::write(&file, buf.clone(), 0));
                assert_eq!(queue.wait().unwrap().unwrap().result.unwrap().engine, engine, "buffer {byte}");
                assert!(std::fs::read(file.path()).unwrap() == *buf, "buffer {byte}");
            }
        }
        assert_eq!(pool.trim(), GIB);
        eventually("the trimmed region is unpinned", || status("VmPin:") <= 2 * (GIB + 4 * MIB));
        drop(queues);
        eventually("all of the pool is unpinned", || status("VmPin:") == 0);
    }

    fn a_pool_that_was_rounded_up_to_1_gib_grows_by_that() {
        let pool = DmaPool::builder().require_pages(Backing::Huge1G).max_capacity(2 * GIB).build().unwrap();
        let _both = [(); 2].map(|()| pool.get(GIB).unwrap());
        assert_eq!(pages_taken(GIB), [1, 1]);
    }

    fn a_demanded_node_comes_before_the_page_size() {
        let _empty = set(&pool_file(1, 2 * MIB, "nr_hugepages"), 0);
        let pool = DmaPool::builder().node(1).build().unwrap();
        assert_eq!((pool.stats().backing(), pool.stats().node()), (Some(Backing::Thp), Some(1)));
        assert_eq!((causes(&pool), pages_taken(2 * MIB)), (vec![FallbackCause::NodeFull], [0, 0]));
        assert!(DmaPool::builder().node(2).build().unwrap_err().to_string().contains("[0, 1]"));
    }

    fn a_cgroup_limit_means_fallback_for_a_pool_too() {
        isolated().in_cgroup("hugetlb.2MB.max", "6M").run(|| {
            let pool = DmaPool::builder().max_capacity(8 * MIB).build().unwrap();
            let _both = [(); 2].map(|()| pool.get_zeroed(4 * MIB).unwrap());
            let regions = pool.stats().regions;
            assert_eq!([regions[0].backing, regions[1].backing], [Backing::Huge2M, Backing::Thp]);
            assert_eq!(regions[1].fallbacks[0].cause, FallbackCause::LimitReached);
        });
    }

    fn a_fork_costs_a_hugetlb_pool_no_page() {
        let _just_enough = set_pools(2 * MIB, 1);
        let mut buf = DmaPool::builder().require_pages(Backing::Huge2M).build().unwrap().get(4 * MIB).unwrap();
        let start = addr(&*buf);
        assert!(forked(|| assert!(is_only_reserved(start..start + 4 * MIB))).success());
        buf.fill(1);
    }

    fn a_trim_gives_hugetlb_pages_back() {
        let pool = DmaPool::builder().require_pages(Backing::Huge2M).node(0).max_capacity(12 * MIB).build().unwrap();
        drop([(); 3].map(|()| pool.get(4 * MIB).unwrap()));
        assert_eq!((pages_taken(2 * MIB), pool.trim(), pages_taken(2 * MIB)), ([6, 0], 8 * MIB, [2, 0]));
    }

    #[cfg(feature = "rdma")]
    fn a_pool_stays_out_of_children_whatever_libibverbs_does_to_its_ranges() {
        for (setting, pages) in [("RDMAV_FORK_SAFE", Backing::Thp), ("RDMAV_HUGEPAGES_SAFE", Backing::Huge2M)] {
            // Newer versions of the library give no advice on this kernel without the last of these.
            isolated().env(setting, "1").env("RDMAV_FORK_SAFE", "1").env("RDMAV_USE_MADVISE", "1").run(|| {
                let pool = DmaPool::builder().require_pages(pages).capacity(2 * MIB).build().unwrap();
                let mut buf = pool.get(2 * MIB).unwrap();
                buf.fill(7);
                let start = addr(&*buf);
                let has_advice = || mapping_at(start).unwrap().flags.contains(" dc");
                let stays_out = || forked(|| assert!(is_only_reserved(start..start + 2 * MIB))).success();
                let domain = megablock::rdma::Endpoint::new(&pool).unwrap().domain("rxe0").unwrap();
                assert!(has_advice() && stays_out());
                drop(domain);
                assert!(!has_advice(), "the library no longer takes the advice back, so this tests nothing");
                assert!(stays_out() && has_advice() && buf[MIB] == 7);
            });
        }
    }

    fn a_pool_goes_to_the_node_of_a_device_however_that_is_named() {
        isolated().before_start(|| run_on_cpu(0)).run(|| {
            // The emulated firmware gives devices no node, so say that this one has.
            let controller = std::fs::canonicalize("/sys/class/block/nvme2n1/device").unwrap();
            let pci = std::fs::canonicalize("/sys/class/nvme/nvme2/device").unwrap();
            std::fs::write(pci.join("numa_node"), "1").unwrap();
            let address = pci.file_name().unwrap().to_str().unwrap();
            let node_of = |device: &str| DmaPool::builder().node_of(device).build().unwrap().stats().node();
            for device in ["nvme2n1", "/dev/nvme2n1", "/dev/nvme2", address, &address[5..], controller.to_str().unwrap()] {
                assert_eq!(node_of(device), Some(1), "{device}");
            }
            assert_eq!(["nvme1n1", "lo", "rxe0"].map(node_of), [Some(0); 3]);
            let preferring = |device: &str| DmaPool::builder().prefer_node_of(device).build().unwrap().stats().node();
            assert_eq!(["nvme2n1", "no-such-disk"].map(preferring), [Some(1), Some(0)]);
        });
    }
}

/// io_uring counts all of a user's processes against one limit, which only the guest has to itself.
#[cfg(feature = "storage")]
mod queues {
    use megablock::storage::{DirectFile, Engine, ErrorKind, Queue, Request};

    use super::*;
    use crate::support::files::run;
    use crate::support::limits::become_a_user_with_locked_memory;

    /// Runs `test` with a disk, as a user with the usual limit.
    fn as_a_user(test: impl FnOnce(&DirectFile)) {
        isolated().run(|| {
            let disk = DirectFile::open("/dev/nvme1n1").unwrap();
            become_a_user_with_locked_memory(8 * MIB);
            test(&disk);
        });
    }

    fn engine_of_a_read(queue: &mut Queue, pool: &DmaPool, disk: &DirectFile) -> Engine {
        run(queue, Request::read(disk, pool.get(4096).unwrap(), 0)).result.unwrap().engine
    }

    guest_tests! {
        fn sixteen_queues_share_one_pin_of_the_default_pool() {
            as_a_user(|disk| {
                let pool = DmaPool::builder().build().unwrap();
                let mut queues = Vec::from_iter((0..17).map(|_| Queue::new(&pool).unwrap()));
                queues.remove(0);
                for queue in &mut queues {
                    assert_eq!((engine_of_a_read(queue, &pool, disk), queue.fallback_reason()), (Engine::UringFixed, None));
                }
                assert_eq!(status("VmPin:"), 4 * MIB);
                drop(queues);
                assert_eq!(status("VmPin:"), 0);
            });
        }

        fn a_restart_gets_the_pins_of_the_last_process() {
            as_a_user(|_| {
                let required = Queue::builder().io_uring(true).fixed_buffers(true);
                let new_pool = || DmaPool::builder().capacity(6 * MIB).lock(false).build().unwrap();
                assert!((0..4).all(|_| forked(|| std::mem::forget(required.build(&new_pool()).unwrap())).success()));
            });
        }

        fn a_queue_does_not_wait_for_room_and_takes_its_pin_once_there_is() {
            as_a_user(|disk| {
                let [first, pool] = [(); 2].map(|()| DmaPool::builder().capacity(6 * MIB).lock(false).build().unwrap());
                let last = Queue::builder().fixed_buffers(true).build(&first).unwrap();
                // Waiting would take a sleep.
                crate::support::limits::forbid(libc::SYS_clock_nanosleep);
                let mut queue = Queue::new(&pool).unwrap();
                assert!(engine_of_a_read(&mut queue, &pool, disk) == Engine::Uring && queue.fallback_reason().is_some());
                drop(last);
                let start = std::time::Instant::now();
                while engine_of_a_read(&mut queue, &pool, disk) != Engine::UringFixed {
                    assert!(start.elapsed().as_secs() < 60, "gave up waiting for the pin");
                }
                assert_eq!((queue.engine(), queue.fallback_reason()), (Engine::UringFixed, None));
            });
        }

        fn where_others_have_the_room_a_queue_goes_without_fixed_buffers_and_says_so() {
            as_a_user(|disk| {
                let builder = DmaPool::builder().lock(false);
                let growing = builder.clone().capacity(6 * MIB).max_capacity(12 * MIB).build().unwrap();
                let (required, pool) = (Queue::builder().fixed_buffers(true).build(&growing).unwrap(), builder.build().unwrap());
                let mut second = Queue::new(&pool).unwrap();
                assert_eq!(engine_of_a_read(&mut second, &pool, disk), Engine::Uring);
                assert!(second.fallback_reason().unwrap().contains("ulimit -l"));
                assert_eq!(Queue::builder().fixed_buffers(true).build(&pool).unwrap_err().kind(), ErrorKind::Registration);

                // Only a queue that requires fixed buffers keeps its pool from growing.
                let _all = growing.get(6 * MIB).unwrap();
                assert!(matches!(growing.get(1), Err(Error::Registration { .. })));
                let mut first = Queue::new(&growing).unwrap();
                drop(required);
                assert_eq!((first.engine(), first.fallback_reason()), (Engine::UringFixed, None));
                assert_eq!(engine_of_a_read(&mut first, &growing, disk), Engine::Uring);
                assert!(first.fallback_reason().unwrap().contains("grew"));
            });
        }
    }
}
