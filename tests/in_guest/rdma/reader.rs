//! Flow-controlled reads from several peers.

use std::time::Duration;

use megablock::rdma::{Access, Endpoint, ErrorKind, Reader, Request};

use super::{LONG, Rig, silence};
use crate::support::{KIB, eventually, is_readable};

guest_tests! {
    fn every_byte_arrives_whatever_the_segment_and_the_window() {
        let rig = Rig::with(Endpoint::builder().depth(16));
        let mut random = fastrand::Rng::with_seed(3);
        for (segment, window) in [(32_768, 8), (999, 1), (1000, 100_000), (usize::MAX, 3)] {
            let mut reader = Reader::builder().max_read_size(segment).max_outstanding_reads(window).build().unwrap();
            let mut peers = Vec::new();
            for _ in 0..3 {
                let ((near, mut far), mut buf) = (rig.pair(), rig.filled(100_000, 0));
                random.fill(&mut buf);
                let (bytes, grant, id) = (buf.to_vec(), far.grant(buf, Access::Read).unwrap(), reader.add(near));
                for start in [0, 77, 99_999] {
                    reader.push(id, rig.filled(100_000 - start, 0), grant.descriptor().slice(start as u64..100_000).unwrap(), start as u64);
                }
                peers.push((id, bytes, vec![99_999, 77, 0], grant, far));
            }
            while let Some(done) = reader.wait() {
                let (_, bytes, tags, ..) = peers.iter_mut().find(|peer| peer.0 == done.peer).unwrap();
                assert_eq!((tags.pop(), done.result.unwrap()), (Some(done.tag), 100_000 - done.tag as usize));
                assert!(done.buffers.into_one().unwrap()[..] == bytes[done.tag as usize..]);
            }
            assert!(peers.iter().all(|peer| peer.2.is_empty() && reader.remove(peer.0).unwrap().failure().is_none()));
        }
        assert!(Reader::builder().max_read_size(0).build().is_err() && Reader::builder().max_outstanding_reads(0).build().is_err());
    }

    fn peers_that_stalled_with_the_whole_window_hold_no_later_one_up() {
        let rig = Rig::with(Endpoint::builder().timeout(10 * LONG).ack_timeout(LONG));
        let grant = rig.endpoint.domain("rxe0").unwrap().grant(rig.filled(300 * KIB, 1), Access::Read).unwrap();
        for window in [1, 8] {
            let (mut reader, mut kept) = (Reader::builder().max_outstanding_reads(window).build().unwrap(), Vec::new());
            for is_stalled in [true, true, false] {
                let (near, far) = rig.pair();
                is_stalled.then(|| silence(&far));
                let peer = reader.add(near);
                reader.push(peer, rig.filled(300 * KIB, 0), grant.descriptor(), 0);
                let done = reader.wait_timeout(if is_stalled { Duration::ZERO } else { LONG });
                assert_eq!(done.map(|done| (done.peer, done.result.unwrap())), (!is_stalled).then_some((peer, 300 * KIB)));
                kept.push(far);
            }
        }
    }

    fn a_readers_descriptor_covers_its_peers_messages_and_rests_after_a_failure() {
        let rig = Rig::with(Endpoint::builder().keepalive(None));
        let ((near, mut far), mut reader) = (rig.pair(), Reader::builder().build().unwrap());
        let peer = reader.add(near);
        let mut connection = reader.connection(peer).unwrap();
        connection.push(Request::receive(rig.filled(9, 0)));
        connection.submit();
        // A new descriptor watches nothing but its timer, whose interrupt takes a moment.
        assert!(is_readable(&reader, 60_000) && reader.poll().is_none());
        far.push(Request::send(rig.filled(9, 1)));
        far.submit();
        while far.poll().is_none() {
            assert!(is_readable(&far, 60_000));
        }
        while reader.connection(peer).unwrap().take_ready().is_none() {
            assert!(is_readable(&reader, 60_000) && reader.poll().is_none());
        }
        drop(far);
        while reader.connection(peer).unwrap().failure().is_none() {
            assert!(is_readable(&reader, 60_000) && reader.poll().is_none());
        }
        eventually("the descriptor rests", || reader.poll().is_none() && !is_readable(&reader, 100));
    }

    fn a_reader_takes_no_other_readers_id_for_its_own() {
        let rig = Rig::new();
        let ((near, far), [mut first, mut second]) = (rig.pair(), [(); 2].map(|()| Reader::builder().build().unwrap()));
        let (foreign, own) = (first.add(near), second.add(far));
        assert!(second.remove(foreign).is_none() && second.remove(own).is_some());
    }

    fn peers_that_stall_fail_or_are_removed_hold_nobody_up() {
        let rig = Rig::with(Endpoint::builder().timeout(Duration::from_secs(3)));
        let mut reader = Reader::builder().build().unwrap();
        let grant = rig.endpoint.domain("rxe0").unwrap().grant(rig.filled(512 * KIB, 1), Access::Read).unwrap();
        let [stalled, removed, mut closed, sound] = [(); 4].map(|()| rig.pair()).map(|(near, far)| (reader.add(near), far));
        [&stalled, &removed].iter().for_each(|(_, far)| silence(far));
        closed.1.disconnect();
        for id in [stalled.0, removed.0, closed.0, sound.0] {
            (0..2).for_each(|_| reader.push(id, rig.filled(512 * KIB, 0), grant.descriptor(), 0));
            assert!(id != stalled.0 || reader.poll().is_none());
        }
        let mut ends = Vec::new();
        while let Some(done) = reader.wait_timeout(Duration::from_millis(100)).or_else(|| reader.remove(removed.0).and_then(|_| reader.poll())).or_else(|| reader.wait()) {
            assert!(done.buffers.into_one().is_some_and(|buf| done.result.is_err() || !buf.contains(&0)));
            ends.push((done.peer, done.result.map_err(|error| error.kind())));
        }
        let of = |id| ends.iter().filter(move |end| end.0 == id).map(|end| end.1).collect::<Vec<_>>();
        assert_eq!([of(sound.0), of(closed.0), of(removed.0)], [[Ok(512 * KIB); 2], [Err(ErrorKind::Disconnected); 2], [Err(ErrorKind::Disconnected); 2]]);
        assert_eq!(ends[6..], [(stalled.0, Err(ErrorKind::TimedOut)); 2]);
        drop(grant);
        rig.assert_every_buffer_is_back();
    }
}
