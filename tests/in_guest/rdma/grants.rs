//! A peer reaches what was granted, and nothing else.

use megablock::rdma::{Access, Endpoint, ErrorKind, RemoteBuf, Request};

#[cfg(not(megablock_pretend))]
use super::missing_hooks::MissingHooks;
use super::{Rig, run};
use crate::guest::{hide, shell};
use crate::support::KIB;
use crate::support::child::isolated;
use crate::support::limits::limit_locked_memory;

const LEN: usize = 4 * KIB - 96;

/// Soft-RoCE does not check a window's range, so only the tests may use its windows.
fn pretending(has_windows: bool, is_iwarp: bool) -> Rig {
    // SAFETY: no test reaches past a window.
    Rig::with(unsafe { Endpoint::builder().__pretend(has_windows, is_iwarp) })
}

guest_tests! {
    fn a_peer_cannot_reach_past_its_range_or_use_the_regions_key() {
        let rig = Rig::new();
        for (shift, len, by_region_key) in [(-1, 1, false), (0, LEN + 1, false), (LEN as i64, 1, false), (4096, 1, false), (0, 1, true)] {
            for is_write in [true, false] {
                let (mut near, mut far) = rig.pair();
                let mut before = rig.filled(12 * KIB, 1);
                let mut middle = before.split_off(4 * KIB).unwrap();
                let after = middle.split_off(4 * KIB).unwrap();
                middle.set_len(LEN).unwrap();
                let grant = far.grant(middle, Access::ReadWrite).unwrap();
                let key = if by_region_key { far.domain().local_key(&before).unwrap() } else { grant.descriptor().key() };
                let forged = RemoteBuf::new(grant.descriptor().address().wrapping_add_signed(shift), len as u64, key);
                let request = if is_write { Request::write } else { Request::read }(rig.filled(len, 2), forged);
                assert_eq!(run(&mut near, request).unwrap_err().kind(), ErrorKind::AccessDenied);
                let mut middle = grant.revoke().unwrap();
                middle.set_len(4 * KIB).unwrap();
                assert!([before, middle, after].iter().all(|buf| buf[..] == [1; 4 * KIB]));
            }
        }
        rig.assert_every_buffer_is_back();
    }

    fn a_revoked_key_and_the_wrong_direction_are_refused_with_and_without_windows() {
        for rig in [Rig::new(), pretending(true, false)] {
            for (access, is_revoked, is_write) in [(Access::Write, true, true), (Access::Read, true, false), (Access::Read, false, true), (Access::Write, false, false)] {
                let (mut near, mut far) = rig.pair();
                let grant = far.grant(rig.filled(LEN, 1), access).unwrap();
                let (remote, make) = (grant.descriptor(), |is_write| if is_write { Request::write } else { Request::read });
                assert_eq!(run(&mut near, make(access == Access::Write)(rig.filled(LEN, 1), remote)).unwrap()[..], [1; LEN]);
                let mut grant = Some(grant);
                let revoked = grant.take_if(|_| is_revoked).map(|grant| grant.revoke().unwrap());
                assert_eq!(run(&mut near, make(is_write)(rig.filled(LEN, 2), remote)).unwrap_err().kind(), ErrorKind::AccessDenied);
                drop(far);
                assert_eq!(revoked.unwrap_or_else(|| grant.unwrap().revoke().unwrap())[..], [1; LEN]);
            }
            rig.assert_every_buffer_is_back();
        }
    }

    fn a_window_needs_no_registration_and_serves_its_own_connection_alone() {
        let rig = pretending(true, false);
        let ((_near, mut far), (mut stranger, _other)) = (rig.pair(), rig.pair());
        let grant = far.grant_read(rig.filled(LEN, 1).freeze()).unwrap();
        assert_eq!(shell("rdma resource show mr").lines().filter(|line| line.contains("pid")).count(), 1);
        assert_eq!(run(&mut stranger, Request::read(rig.filled(LEN, 0), grant.descriptor())).unwrap_err().kind(), ErrorKind::AccessDenied);
        std::mem::forget(grant);
        drop(far);
        assert_eq!(rig.pool.stats().in_use, 4 * KIB);
    }

    fn on_epyc_the_pool_is_relaxed_and_a_writable_window_gets_a_strict_registration() {
        isolated().before_start(|| hide(c"/mnt")).run(|| {
            shell("echo 'model name : AMD EPYC 7763' > /mnt/cpuinfo; mount --bind /mnt/cpuinfo /proc/cpuinfo");
            let count = || shell("rdma resource show mr").lines().count();
            for (setting, is_relaxed, extra) in [(None, true, 1), (Some(true), true, 0), (Some(false), false, 0)] {
                let settings = setting.into_iter().fold(Endpoint::builder(), |settings, on| settings.relaxed_ordering(on));
                // SAFETY: the test does not reach past a window.
                let rig = Rig::with(unsafe { settings.__pretend(true, false) });
                let ((mut near, mut far), before) = (rig.pair(), count());
                let grant = far.grant(rig.filled(LEN, 1), Access::Write).unwrap();
                assert_eq!((far.domain().has_relaxed_ordering(), count()), (is_relaxed, before + extra), "{setting:?}");
                run(&mut near, Request::write(rig.filled(LEN, 2), grant.descriptor())).unwrap();
                assert!(grant.revoke().unwrap()[..] == [2; LEN] && count() == before);
            }
            limit_locked_memory(64 << 20);
            let is_relaxed = |rig: Rig| rig.endpoint.domain("rxe0").unwrap().has_relaxed_ordering();
            assert_eq!([pretending(true, false), Rig::new()].map(is_relaxed), [false, true]);
        });
    }

    fn on_iwarp_a_reads_buffer_is_open_for_that_read_alone() {
        let rig = pretending(false, true);
        let (mut near, mut far) = rig.pair();
        let (grant, count) = (far.grant(rig.filled(LEN, 1), Access::Read).unwrap(), || shell("rdma resource show mr").lines().count());
        let before = count();
        near.push(Request::read(rig.filled(LEN, 0), grant.descriptor()));
        near.submit();
        assert_eq!(count(), before + 1);
        assert!(near.wait().unwrap().into_buffer().unwrap()[..] == [1; LEN] && count() == before);
        let mut empty = rig.filled(1, 0);
        empty.set_len(0).unwrap();
        let reads = [Request::read(empty, grant.descriptor()), Request::read(rig.filled(1, 0), grant.descriptor()).fence()];
        for request in reads.into_iter().chain([Request::send(rig.filled(1, 0)).immediate(1)]) {
            assert_eq!(run(&mut near, request).unwrap_err().kind(), ErrorKind::Unsupported);
        }
    }
}
