//! Direct I/O on NVMe, where both O_DIRECT and io_uring must work.

use std::path::PathBuf;

use megablock::Backing;
use megablock::dma::DmaPool;
use megablock::storage::{BufferedCause, DirectFile, Engine, ErrorKind, Queue, Request, Route};

use crate::guest::{set, shell};
use crate::support::child::isolated;
use crate::support::files::{compare_with_std, pool, run, share_blocks};
use crate::support::kernel::status;
use crate::support::limits::limit_locked_memory;
use crate::support::{KIB, MIB};

/// A new file system on the first disk, and a path in it.
struct Mounted(PathBuf);

fn mount(make: &str, options: &str) -> Mounted {
    shell(&format!(
        "modprobe -a ext4 xfs && mkdir -p /run/disk && {make} && mount {options} /dev/nvme0n1 /run/disk"
    ));
    Mounted("/run/disk/file".into())
}

impl Drop for Mounted {
    fn drop(&mut self) {
        shell("umount /run/disk");
    }
}

const EXT4: &str = "mkfs.ext4 -qF -b 4096 /dev/nvme0n1 32M";

guest_tests! {
    fn ext4_xfs_and_a_bare_device_agree_with_std() {
        let pool = pool(2 * MIB);
        let mut queue = Queue::builder().io_uring(true).build(&pool).unwrap();
        for make in [EXT4, "mkfs.xfs -qf /dev/nvme0n1"] {
            let disk = mount(make, "");
            compare_with_std(&disk.0, &pool, &mut queue, 1, 300);
            assert_eq!(DirectFile::open(&disk.0).unwrap().alignment(), Some(512));
        }
        // The model starts as zeroes, and other tests write to this disk.
        shell("dd if=/dev/zero of=/dev/nvme1n1 bs=4M count=1 oflag=direct status=none");
        compare_with_std("/dev/nvme1n1".as_ref(), &pool, &mut queue, 2, 300);
    }

    fn aligned_and_ragged_writes_to_one_block_all_arrive() {
        share_blocks(&mount(EXT4, "").0, 1);
        share_blocks("/dev/nvme1n1".as_ref(), 1);
    }

    fn the_aligned_part_leaves_nothing_in_the_page_cache() {
        let (disk, pool) = (mount(EXT4, ""), pool(2 * MIB));
        let transfer = DirectFile::create(&disk.0).unwrap().write_at(&pool.get(MIB).unwrap(), 101).unwrap();
        assert_eq!((transfer.route(), transfer.buffered, transfer.bounced), (Route::Mixed, 4 * KIB, MIB - 4 * KIB));
        assert_eq!(shell("fincore --noheadings --output PAGES /run/disk/file").trim(), "2");
    }

    fn a_file_system_that_only_pretends_to_do_direct_io_is_found_out() {
        let disk = mount(EXT4, "-o data=journal");
        let transfer = DirectFile::create(&disk.0).unwrap().write_at(&pool(MIB).get(8192).unwrap(), 0).unwrap();
        assert_eq!((transfer.route(), transfer.cause), (Route::Buffered, Some(BufferedCause::Unsupported)));
    }

    fn a_full_disk_is_its_own_error_and_the_buffer_comes_back() {
        let (disk, pool) = (mount(EXT4, ""), pool(2 * MIB));
        let (file, mut queue) = (DirectFile::create(&disk.0).unwrap(), Queue::new(&pool).unwrap());
        let mut writes = (0..64).map(|number| run(&mut queue, Request::write(&file, pool.get(MIB).unwrap(), number << 20)));
        let failed = writes.find(|completion| completion.result.is_err()).unwrap();
        assert_eq!((failed.result.unwrap_err().kind(), failed.buffers.into_one().unwrap().len()), (ErrorKind::DiskFull, MIB));
        assert_eq!(file.allocate(0, 1 << 30).unwrap_err().kind(), ErrorKind::DiskFull);
    }

    fn regions_of_each_page_size_are_pinned_once_also_after_growth() {
        let file = DirectFile::open("/dev/nvme1n1").unwrap();
        for pages in [Backing::Huge1G, Backing::Huge2M, Backing::Thp, Backing::Small] {
            let pool = DmaPool::builder().require_pages(pages).max_capacity(8 * MIB).build().unwrap();
            let mut queue = Queue::new(&pool).unwrap();
            [0, 1].into_iter().for_each(|_| queue.push(Request::read(&file, pool.get(3 * MIB).unwrap(), 0)));
            queue.push(Request::read(&file, crate::support::files::pool(MIB).get(4096).unwrap(), 0).tag(1));
            assert_eq!((status("VmPin:"), pool.stats().registrars), (pool.stats().capacity, vec!["io_uring".into()]));
            while let Some(completion) = queue.wait().unwrap() {
                let (transfer, engine) = (completion.result.unwrap(), [Engine::UringFixed, Engine::Uring][completion.tag as usize]);
                assert_eq!((transfer.route(), transfer.engine), (Route::Direct, engine));
            }
            drop(queue);
            crate::support::eventually("the pins are gone", || status("VmPin:") == 0);
        }
    }

    fn pins_beyond_the_locked_memory_limit_name_the_fix_and_roll_back() {
        isolated().run(|| {
            limit_locked_memory(8 * MIB);
            let pool = DmaPool::builder().capacity(16 * MIB).region_size(4 * MIB).lock(false).build().unwrap();
            assert!(Queue::new(&pool).unwrap().fallback_reason().unwrap().contains("ulimit -l"));
            let error = Queue::builder().fixed_buffers(true).build(&pool).unwrap_err();
            assert!(error.kind() == ErrorKind::Registration && error.to_string().contains("ulimit -l"), "{error}");
            crate::support::eventually("the pins are gone", || status("VmPin:") == 0);
            assert_eq!(Queue::builder().fixed_buffers(false).build(&pool).unwrap().engine(), Engine::Uring);
            assert_eq!(Queue::new(&DmaPool::builder().build().unwrap()).unwrap().engine(), Engine::UringFixed);
        });
    }

    fn with_io_uring_disabled_io_is_still_direct() {
        let (_disabled, pool) = (set("/proc/sys/kernel/io_uring_disabled", 2), pool(2 * MIB));
        let (file, mut queue) = (DirectFile::open("/dev/nvme1n1").unwrap(), Queue::new(&pool).unwrap());
        let transfer = run(&mut queue, Request::read(&file, pool.get(MIB).unwrap(), 512)).result.unwrap();
        assert_eq!((transfer.route(), transfer.engine), (Route::Direct, Engine::Syscalls));
    }
}
