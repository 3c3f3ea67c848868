//! Which route runs, and what the result says of it.

use megablock::gpu::{DeviceBuf, ErrorKind, Gpu, GpuFile, Policy, Request, StagedCause, Transfer, Vendor};
use megablock::storage::DirectFile;

use crate::rig::{LEN, Rig, direct, staged};
use crate::support::child::forked;
use crate::support::stand_in::{self, count, fail, for_each_vendor};
use crate::support::{KIB, MIB};

fn by_route(transfer: &Transfer) -> [usize; 3] {
    [transfer.direct, transfer.unconfirmed, transfer.staged]
}

#[test]
fn the_aligned_middle_goes_direct_and_is_confirmed_only_if_the_fallback_is_off() {
    for_each_vendor(|vendor| {
        let rig = Rig::new();
        let (file, device) = (rig.file(direct()), rig.gpu.alloc(MIB).unwrap());
        let vendors =
            |bytes, staged| if vendor == Vendor::Nvidia { [bytes, 0, staged] } else { [0, bytes, staged] };
        assert_eq!(by_route(&file.read_at(&device, 0).unwrap()), vendors(MIB, 0));
        assert_eq!(
            (count("cuMemcpyHtoDAsync_v2"), count("setting 1 false")),
            (0, (vendor == Vendor::Nvidia).into())
        );
        let ragged = file.write_at(&device.slice(100..100 + 12 * KIB).unwrap(), 100).unwrap();
        assert_eq!(
            (by_route(&ragged), ragged.buffered, ragged.cause),
            (vendors(8 * KIB, 4 * KIB), 4 * KIB, Some(StagedCause::Unaligned))
        );
        assert_eq!(by_route(&file.read_at(&device.slice(1..8193).unwrap(), 0).unwrap()), [0, 0, 8192]);
        assert_eq!(count("cuFileBufRegister"), 1);
        let past_the_end = by_route(&file.read_at(&device, 8192).unwrap());
        assert_eq!(
            past_the_end,
            if vendor == Vendor::Nvidia { vendors(LEN - 8192, 0) } else { vendors(MIB - 8192, LEN - MIB) }
        );
    });
    stand_in::with(Vendor::Amd).env("HIPFILE_ALLOW_COMPAT_MODE", "false").run(|| {
        let rig = Rig::new();
        assert_eq!(
            by_route(&rig.file(direct()).read_at(&rig.gpu.alloc(MIB).unwrap(), 0).unwrap()),
            [MIB, 0, 0]
        );
    });
}

#[test]
fn a_refusal_is_retried_staged_and_remembered_for_that_file_alone() {
    for_each_vendor(|vendor| {
        let rig = Rig::new();
        // hipFile up to 0.6 gives HIP's own code, negated.
        let own = if vendor == Vendor::Nvidia { [5043, 5045] } else { [-999, -2] };
        for code in
            [libc::ENODEV, libc::EREMOTEIO, libc::ENOTTY, 5008, 5011, 5030, 5036].into_iter().chain(own)
        {
            let (file, device, calls) =
                (rig.file(direct()), rig.gpu.alloc(LEN).unwrap(), count("cuFileRead"));
            fail("cuFileRead", 0, code);
            for _ in 0..2 {
                let transfer = file.read_at(&device, 0).unwrap();
                assert!(
                    transfer.staged == LEN && matches!(transfer.cause, Some(StagedCause::Refused { .. })),
                    "{transfer}"
                );
            }
            assert!(count("cuFileRead") == calls + 1 && rig.download(&device) == rig.contents);
        }
        let (file, device) = (rig.file(direct()), rig.gpu.alloc(MIB).unwrap());
        for code in [libc::EIO, 5022, 7777] {
            fail("cuFileRead", 0, code);
            assert!(file.read_at(&device, 0).is_err() && file.staged_cause().is_none());
        }
    });
}

#[test]
fn direct_only_never_stages() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        let (file, device) = (rig.file(direct().policy(Policy::DirectOnly)), rig.gpu.alloc(8192).unwrap());
        let in_memory = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        let unaligned = file.write_at(&device, 1).unwrap_err();
        fail("cuFileRead", 0, libc::ENODEV);
        let on_tmpfs = GpuFile::options()
            .policy(Policy::DirectOnly)
            .register(&rig.gpu, &DirectFile::open(&in_memory).unwrap());
        for (error, cause) in [
            (unaligned, "unaligned"),
            (file.read_at(&device, 0).unwrap_err(), "refused"),
            (on_tmpfs.unwrap_err(), "tmpfs"),
        ] {
            assert!(error.kind() == ErrorKind::NoDirectRoute && error.to_string().contains(cause), "{error}");
        }
        assert!(
            rig.on_disk() == rig.contents
                && count("cuMemcpyHtoDAsync_v2") + count("cuMemcpyDtoHAsync_v2") == 0
        );
    });
}

#[test]
fn each_vendor_obeys_its_own_variables() {
    for (vendor, own, other) in [(Vendor::Nvidia, "CUFILE", "HIPFILE"), (Vendor::Amd, "HIPFILE", "CUFILE")] {
        let with =
            |prefix, name, value| stand_in::with(vendor).env(&format!("{prefix}_{name}_COMPAT_MODE"), value);
        with(own, "FORCE", "TRUE").run(|| {
            let rig = Rig::new();
            assert_eq!(
                rig.file(direct()).staged_cause().unwrap().to_string(),
                format!("{own}_FORCE_COMPAT_MODE is on")
            );
            assert!(direct().policy(Policy::DirectOnly).register(&rig.gpu, &rig.open()).is_err());
        });
        with(other, "FORCE", "true").run(|| assert_eq!(Rig::new().file(direct()).staged_cause(), None));
        with(own, "ALLOW", "0").run(|| {
            let rig = Rig::new();
            let read = |options| rig.file(options).read_at(&rig.gpu.alloc(100).unwrap(), 0);
            assert_eq!(
                (read(direct()).unwrap_err().kind(), read(staged()).unwrap().staged),
                (ErrorKind::NoDirectRoute, 100)
            );
        });
        with(own, "ALLOW", "maybe")
            .run(|| assert!(Gpu::open(0).unwrap_err().to_string().contains("ALLOW_COMPAT_MODE")));
    }
}

#[test]
fn what_is_missing_is_named() {
    stand_in::with_only(&[]).run(|| {
        let error = Gpu::builder().vendor(Vendor::Nvidia).open(0).unwrap_err();
        assert!(error.kind() == ErrorKind::NoGpu && error.to_string().contains("libcuda.so.1"), "{error}");
    });
    stand_in::with_only(&["libcuda.so.1"]).run(|| {
        let cause = Rig::new().file(direct()).staged_cause().cloned();
        assert!(
            matches!(&cause, Some(StagedCause::Library { reason, .. }) if reason.contains("libcufile.so.0")),
            "{cause:?}"
        );
    });
    stand_in::with(Vendor::Nvidia).run(|| {
        fail("cuInit", 0, 100);
        assert!(Gpu::open(0).unwrap_err().to_string().contains("finds no GPU"));
        assert_eq!(megablock::gpu::devices(), []);
    });
}

#[test]
fn a_library_that_fails_to_open_costs_the_process_no_descriptor() {
    stand_in::with(Vendor::Nvidia).run(|| {
        let (input, rig) = (std::fs::read_link("/proc/self/fd/0").unwrap(), Rig::new());
        fail("cuFileDriverOpen", 0, 5030);
        assert!(rig.file(direct()).staged_cause().unwrap().to_string().contains("/run/udev"));
        assert_eq!(std::fs::read_link("/proc/self/fd/0").unwrap(), input);
    });
}

#[test]
fn staging_is_bounded_avoids_the_page_cache_and_needs_no_locked_memory() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        rig.open().set_size(100 * MIB as u64).unwrap();
        let (device, pinned) = (rig.gpu.alloc(100 * MIB - 1).unwrap(), count("most pinned"));
        let cached = |options| rig.file(options).read_at(&device, 1).unwrap().buffered;
        assert_eq!([cached(staged()), cached(staged().page_cache(true))], [0, device.len()]);
        assert_eq!((count("most pinned") - pinned, count("cuMemHostRegister_v2")), (2 << 20, 2));
        crate::real::load_under_the_default_limit();
    });
}

#[test]
fn a_call_never_exceeds_the_vendors_limit() {
    stand_in::with(Vendor::Nvidia).run(|| {
        let (rig, len) = (Rig::new(), (2 << 30) + 4096);
        let transfer = rig.file(direct()).read_at(&rig.gpu.alloc(len).unwrap(), 0).unwrap();
        assert_eq!((transfer.direct, count("cuFileRead")), (LEN, 1));
    });
}

#[test]
fn foreign_memory_is_neither_registered_nor_freed_and_other_gpus_memory_is_refused() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        let (owner, file) = (rig.gpu.alloc(MIB).unwrap(), rig.file(direct()));
        // SAFETY: the owner keeps the range alive.
        let foreign = unsafe { DeviceBuf::from_raw(&rig.gpu, owner.address() + 4096, 8192, owner) };
        assert_eq!(file.read_at(&foreign, 0).unwrap().staged, 0);
        assert!(rig.download(&foreign) == rig.contents[..8192] && count("cuFileBufRegister") == 0);
        foreign.export().unwrap();
        let elsewhere = Gpu::open(1).unwrap().alloc(MIB).unwrap();
        assert!(file.read_at(&elsewhere, 0).unwrap_err().to_string().contains("belongs to GPU 1"));
    });
}

#[test]
fn a_forked_child_gets_errors_and_its_drops_call_nothing() {
    for_each_vendor(|_| {
        let rig = Rig::new();
        let (file, device) = (rig.file(direct()), rig.gpu.alloc(LEN).unwrap());
        file.read_at(&device, 0).unwrap();
        let mut stream = rig.gpu.stream().unwrap();
        stream.push(Request::read(&file, &device, 1));
        stream.wait().unwrap().result.unwrap();
        let mut held = Some((stream, file, device));
        let child = forked(|| {
            let ((_, file, device), live) = (held.as_ref().unwrap(), count("live"));
            assert_eq!(
                [file.read_at(device, 0).unwrap_err().kind(), Gpu::open(0).unwrap_err().kind()],
                [ErrorKind::Forked; 2]
            );
            held = None;
            assert_eq!(count("live"), live);
        });
        assert!(child.success());
    });
}

#[test]
fn a_batch_of_many_short_requests_and_a_long_one_moves_every_byte_both_ways() {
    for_each_vendor(|_| {
        let rig = Rig::on(megablock::gpu::Gpu::builder().chunk_size(64 << 10).depth(3).open(0).unwrap());
        let (file, new) = (rig.file(staged()), crate::rig::random_bytes(9, LEN));
        // The short ones get 48 slots, so their copies are waited for in groups.
        let ends: Vec<_> = (0..=200).map(|number| number * 4096).chain([LEN]).collect();
        let [source, target] = [(); 2].map(|()| rig.upload(&new));
        for (make, device) in [(Request::read as fn(_, &_, _) -> _, &target), (Request::write, &source)] {
            let parts = ends
                .windows(2)
                .map(|ends| make(&file, &device.slice(ends[0]..ends[1]).unwrap(), ends[0] as u64));
            assert!(rig.gpu.batch(&parts.collect::<Vec<_>>()).iter().all(Result::is_ok));
        }
        assert!(rig.download(&target) == rig.contents && rig.on_disk() == new);
    });
}
