//! Scatter reads: their routes, their cost and their failures. `scenarios` checks their bytes.

use megablock::gpu::{DeviceBuf, ErrorKind, Gpu, GpuFile, Policy, StagedCause, Vendor};

use crate::direct::confirming;
use crate::rig::{LEN, Rig, direct, random_bytes, staged};
use crate::support::stand_in::{self, count, fail, fail_times, for_each_vendor};
use crate::support::{KIB, MIB};

/// 300 neighbours that start 8 bytes into a block, each with an allocation of its own.
fn small_tensors(rig: &Rig) -> Vec<(u64, DeviceBuf)> {
    Vec::from_iter((0..300).map(|index| (8 + index * 3072, rig.gpu.alloc(3072).unwrap())))
}

fn assert_loaded(rig: &Rig, parts: &[(u64, DeviceBuf)]) {
    parts.iter().for_each(|(offset, buf)| {
        assert!(rig.download(buf) == rig.contents[*offset as usize..][..buf.len()])
    });
}

#[test]
fn small_unaligned_ranges_go_direct_in_one_call_through_a_buffer_that_is_kept() {
    for &vendor in Vendor::ALL {
        confirming(stand_in::with(vendor)).run(|| {
            let rig = Rig::on(Gpu::open(0).unwrap());
            let (file, parts) = (rig.file(direct().policy(Policy::DirectOnly)), small_tensors(&rig));
            let read = file.read_scatter(&parts).unwrap();
            assert!(
                read.transfers.iter().all(|one| (one.bytes, one.direct, one.bounced) == (3072, 3072, 3072))
            );
            let whole_blocks = (8 + 300 * 3072usize).next_multiple_of(file.alignment()) as i64;
            assert_eq!(
                [read.disk_bytes as i64, count("bytes moved by cuFile"), count("cuFileRead")],
                [whole_blocks, whole_blocks, 1]
            );
            let allocations = count("cuMemAlloc_v2");
            assert_eq!((file.read_scatter(&parts).unwrap(), count("cuMemAlloc_v2")), (read, allocations));
            assert_loaded(&rig, &parts);
        });
    }
}

#[test]
fn staged_neighbours_share_one_upload() {
    for_each_vendor(|_| {
        let rig = Rig::on(Gpu::open(0).unwrap());
        let parts = small_tensors(&rig);
        let total = rig.file(staged()).read_scatter(&parts).unwrap().total();
        assert_eq!(
            (total.staged, total.cause, count("cuMemcpyHtoDAsync_v2")),
            (300 * 3072, Some(StagedCause::Policy), 1)
        );
        assert_loaded(&rig, &parts);
    });
}

#[test]
fn a_long_range_is_read_in_place_where_its_route_allows() {
    for_each_vendor(|vendor| {
        let mut rig = Rig::new();
        rig.contents = random_bytes(3, 2 * MIB + 100);
        std::fs::write(&rig.path, &rig.contents).unwrap();
        let (whole, len) = (rig.gpu.alloc(3 * MIB).unwrap(), 2 * MIB + 92);
        for (options, skip, is_in_place) in [(direct(), 8, true), (direct(), 1, false), (staged(), 1, true)] {
            let file = rig.file(options);
            let parts = [(8, whole.slice(skip..skip + len).unwrap())];
            let (read, ends) = (file.read_scatter(&parts).unwrap(), file.alignment() + 92);
            assert_eq!(
                (read.total().bounced, read.disk_bytes),
                (if is_in_place { ends } else { len }, 8 + len as u64)
            );
            if file.staged_cause().is_none() {
                let tail =
                    if vendor == Vendor::Amd { (100, Some(StagedCause::EndOfFile)) } else { (0, None) };
                assert_eq!((read.total().staged, read.total().cause), tail);
            }
            assert_loaded(&rig, &parts);
        }
    });
}

#[test]
fn a_refusal_midway_is_staged_and_reported_for_the_ranges_that_it_touched() {
    stand_in::with(Vendor::Nvidia).run(|| {
        let rig = Rig::new();
        let (file, parts) = (rig.file(direct()), small_tensors(&rig));
        fail("cuFileRead", 4, libc::ENODEV);
        let read = file.read_scatter(&parts).unwrap();
        assert!(
            read.transfers
                .iter()
                .all(|one| one.direct + one.staged == 3072 && one.cause.is_some() == (one.staged > 0))
        );
        assert!(
            read.transfers[0].direct == 3072
                && matches!(read.transfers[299].cause, Some(StagedCause::Refused { .. }))
        );
        assert_loaded(&rig, &parts);
    });
}

#[test]
fn a_failure_leaves_nothing_queued_or_else_abandons_the_targets() {
    stand_in::with(Vendor::Nvidia).run(|| {
        let rig = Rig::new();
        let (file, parts) = (rig.file(direct()), small_tensors(&rig));
        let kind = |file: &GpuFile, parts| file.read_scatter(parts).unwrap_err().kind();
        let elsewhere = [(0, Gpu::open(1).unwrap().alloc(KIB).unwrap())];
        assert_eq!(kind(&file, &elsewhere), ErrorKind::InvalidInput);
        for (function, successes, code) in [
            ("cuMemAlloc_v2", 0, 2),
            ("cuFileRead", 2, libc::EIO),
            ("cuMemcpyDtoDAsync_v2", 70, 1),
            ("cuStreamSynchronize", 1, 1),
        ] {
            fail(function, successes, code);
            assert!(file.read_scatter(&parts).is_err(), "{function}");
            file.read_scatter(&parts).unwrap();
        }
        assert_loaded(&rig, &parts);
        assert_eq!(file.read_scatter(&[(LEN as u64, parts[0].1.clone())]).unwrap().total().bytes, 0);

        fail_times("cuStreamSynchronize", 0, 2, 1);
        assert_eq!(kind(&file, &parts[..1]), ErrorKind::Driver);
        assert!(file.read_at(&parts[0].1, 0).unwrap_err().to_string().contains("allocate another"));
        file.read_scatter(&parts[1..]).unwrap();
    });
}
