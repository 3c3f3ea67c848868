//! Peers that die, fall silent or were never there, and limits that are too low.

use std::time::Duration;

use megablock::rdma::{Access, Endpoint, ErrorKind, Request};

use super::{ADDRESS, LONG, Rig, run, silence};
use crate::guest::hide;
use crate::support::child::isolated;
use crate::support::files::pool;
use crate::support::limits::limit_locked_memory;
use crate::support::{KIB, MIB};

fn impatient() -> Rig {
    Rig::with(Endpoint::builder().timeout(Duration::from_secs(1)).keepalive(Some(Duration::from_millis(100))))
}

guest_tests! {
    fn a_peer_that_was_never_there() {
        let rig = impatient();
        let deaf = rig.endpoint.listen((ADDRESS, 0)).unwrap();
        let error = |host, port| rig.endpoint.connect((host, port), b"").unwrap_err();
        assert!(error(ADDRESS, 9).to_string().contains("nothing listens"));
        assert_eq!(error(ADDRESS, deaf.local_addr().port()).kind(), ErrorKind::TimedOut);
        for host in ["192.0.2.77", "127.0.0.1"] {
            let error = error(host, 9);
            assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable | ErrorKind::NoDevice), "{error}");
        }
        assert!(rig.endpoint.listen("127.0.0.1:9").unwrap_err().to_string().contains("rdma link"));
        assert!(rig.endpoint.listen(deaf.local_addr()).unwrap_err().to_string().contains("another port"));
    }

    fn a_listener_that_closes_on_a_request_is_explained() {
        let rig = Rig::new();
        let listener = rig.endpoint.listen((ADDRESS, 0)).unwrap();
        let address = listener.local_addr();
        let closer = std::thread::spawn(|| super::close_on_a_request(listener));
        let error = rig.endpoint.connect(address, b"").unwrap_err();
        assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains("stopped listening"), "{error}");
        closer.join().unwrap();
    }

    fn either_side_finds_a_peer_that_has_closed_or_crashed_and_keeps_its_last_message() {
        let rig = impatient();
        for (is_swapped, has_crashed) in [(false, false), (false, true), (true, false), (true, true)] {
            let (mut near, mut far) = rig.pair();
            if is_swapped {
                std::mem::swap(&mut near, &mut far);
            }
            (0..2).for_each(|_| near.push(Request::receive(rig.filled(9, 0))));
            near.submit();
            run(&mut far, Request::send(rig.filled(3, 7))).unwrap();
            if has_crashed { silence(&far) } else { far.disconnect() }
            assert_eq!(near.wait().unwrap().into_buffer().unwrap()[..], [7; 3]);
            let error = near.wait_timeout(LONG).unwrap().result.unwrap_err();
            assert_eq!(error.kind(), if has_crashed { ErrorKind::TimedOut } else { ErrorKind::Disconnected }, "{error}");
            assert_eq!(run(&mut near, Request::send(rig.filled(1, 0))).unwrap_err().kind(), error.kind());
            rig.assert_every_buffer_is_back();
        }
    }

    fn an_idle_peer_is_not_a_dead_one_but_one_that_never_receives_is() {
        let rig = impatient();
        let (mut near, _far) = rig.pair();
        near.push(Request::receive(rig.filled(1, 0)));
        assert!(near.wait_timeout(Duration::from_millis(1500)).is_none() && near.failure().is_none());
        assert_eq!(run(&mut near, Request::send(rig.filled(1, 0))).unwrap_err().kind(), ErrorKind::TimedOut);
    }

    fn time_spent_without_polling_is_not_held_against_the_peer() {
        let rig = impatient();
        let (mut near, mut far) = rig.pair();
        let grant = far.grant(rig.filled(MIB, 1), Access::Read).unwrap();
        std::thread::sleep(Duration::from_millis(1100));
        for side in [&mut near, &mut far] {
            run(side, Request::read(rig.filled(MIB, 0), grant.descriptor())).unwrap();
        }
    }

    fn reads_in_flight_keep_their_buffers_through_a_timeout_and_never_land_after_a_drop() {
        let rig = Rig::new();
        let (mut near, mut far) = rig.pair();
        let grant = far.grant(rig.filled(MIB, 1), Access::Read).unwrap();
        silence(&far);
        near.push(Request::read(rig.filled(MIB, 0), grant.descriptor()));
        assert!(near.wait_timeout(Duration::from_millis(200)).is_none() && rig.pool.stats().in_use == 2 * MIB);
        drop(near);
        for round in 0..10 {
            let (mut near, _far) = rig.pair();
            (0..7).for_each(|_| near.push(Request::read(rig.pool.get(MIB).unwrap(), grant.descriptor())));
            near.submit();
            std::thread::sleep(Duration::from_millis(2 * round));
            assert!(rig.pool.get(KIB).is_err());
            drop(near);
            let reused: Vec<_> = (0..7).map(|_| rig.filled(MIB, 2)).collect();
            std::thread::sleep(Duration::from_millis(50));
            assert!(reused.iter().all(|buf| !buf.contains(&1)));
        }
    }

    fn a_low_limit_no_device_and_no_library_each_name_the_fix() {
        let fails_with = |kind, fix| {
            let error = Endpoint::new(&pool(16 * MIB)).and_then(|endpoint| endpoint.listen((ADDRESS, 0))).unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(fix), "{error}");
        };
        isolated().run(|| {
            limit_locked_memory(8 * MIB);
            fails_with(ErrorKind::Limit, "ulimit -l");
            let pool = pool(6 * MIB);
            let refused = Endpoint::new(&pool).unwrap().domain("rxe0").unwrap().grant(pool.get(4 * MIB).unwrap(), Access::Read).unwrap_err();
            assert!(refused.to_string().contains("ulimit -l") && refused.buffer.is_some());
        });
        isolated().before_start(|| [c"/sys/class", c"/dev/infiniband"].into_iter().for_each(hide)).run(|| fails_with(ErrorKind::NoDevice, "rdma link add"));
        isolated().before_start(|| hide(c"/dev/infiniband")).run(|| fails_with(ErrorKind::NoDevice, "/dev/infiniband"));
        std::fs::write("/run/libibverbs.so.1", "").unwrap();
        isolated().env("LD_LIBRARY_PATH", "/run").run(|| fails_with(ErrorKind::NoLibrary, "libibverbs.so.1"));
    }
}
