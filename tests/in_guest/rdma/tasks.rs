//! Connections and readers in tokio tasks.

use std::time::Duration;

use megablock::rdma::{Access, AsyncConnection, AsyncReader, Endpoint, ErrorKind, RemoteBuf, Request};
use tokio::task::JoinSet;
use tokio::time::timeout;

#[cfg(not(megablock_pretend))]
use super::missing_hooks::MissingHooks;
use super::{ADDRESS, LONG, Rig, silence};
use crate::support::runtimes::{is_pending, one_thread, soon, two_threads, until};
use crate::support::{KIB, eventually, is_readable};

const MOMENT: Duration = Duration::from_millis(10);

guest_tests! {
    fn tasks_connect_accept_grant_and_read() {
        // SAFETY: no peer reaches past its grant.
        for rig in [Rig::new(), Rig::with(unsafe { Endpoint::builder().__pretend(true, false) })] {
            two_threads().block_on(soon(async {
                let mut listener = rig.endpoint.listen((ADDRESS, 0)).unwrap();
                let address = listener.local_addr();
                let hook = |peer: &megablock::rdma::Incoming| if peer.greeting().starts_with(b"friend") { Ok(()) } else { Err("who?".into()) };
                assert!(timeout(MOMENT, listener.accept_async(hook)).await.is_err());
                let client = async {
                    assert_eq!(rig.endpoint.connect_async(address, b"foe").await.unwrap_err().kind(), ErrorKind::Rejected);
                    rig.endpoint.start_connect(address, b"friend", [rig.filled(64, 0)]).unwrap().await
                };
                let (near, far) = tokio::join!(client, listener.accept_async(hook));
                let [near, far] = [near, far].map(|connection| AsyncConnection::new(connection.unwrap()).unwrap());
                assert_eq!((near.peer_addr(), &far.greeting()[..6]), (address, &b"friend"[..]));

                let grant = far.grant(rig.filled(200 * KIB, 7), Access::Read).await.unwrap();
                let mut message = rig.filled(RemoteBuf::ENCODED_LEN, 0);
                message.copy_from_slice(&grant.descriptor().to_bytes());
                #[cfg(feature = "bytes")]
                let message = bytes::Bytes::from(message);
                assert_eq!(far.run(Request::send(message).tag(9)).await.tag, 9);
                let remote = RemoteBuf::from_bytes(&near.earlier().await.unwrap().into_buffer().unwrap()).unwrap();
                assert!(near.earlier().await.is_none());
                #[cfg(feature = "bytes")]
                assert_eq!(far.run(Request::send(bytes::Bytes::from_static(b"x"))).await.result.unwrap_err().kind(), ErrorKind::InvalidInput);

                let task = |number: usize| {
                    let (near, buf) = (near.clone(), rig.filled(number * 10_000, 0));
                    async move {
                        if number.is_multiple_of(2) { near.read(buf, remote).await.buffers } else { near.run(Request::read(buf, remote)).await.buffers }
                    }
                };
                for buffers in JoinSet::from_iter((1..12).map(task)).join_all().await {
                    assert!(buffers.into_one().unwrap().iter().all(|&byte| byte == 7));
                }
                let (mut end, receive) = (near.closed(), near.run(Request::receive(rig.filled(1, 0))));
                assert!(is_pending(&mut end).await);
                drop(far);
                assert_eq!((end.await.kind(), receive.await.result.unwrap_err().kind()), (ErrorKind::Disconnected, ErrorKind::Disconnected));
            }));
            rig.assert_every_buffer_is_back();
        }
    }

    fn no_drop_waits_for_a_silent_peer_and_every_buffer_comes_back() {
        let rig = Rig::with(Endpoint::builder().timeout(10 * LONG).ack_timeout(LONG));
        let grant = rig.endpoint.domain("rxe0").unwrap().grant(rig.filled(512 * KIB, 1), Access::Read).unwrap();
        let ([(stalled, far), (sound, _far)], runtime) = ([(); 2].map(|()| rig.pair()), one_thread());
        silence(&far);
        runtime.block_on(async {
            let listener = rig.endpoint.listen((ADDRESS, 0)).unwrap();
            let unanswered = rig.endpoint.start_connect(listener.local_addr(), b"", [rig.filled(1, 0)]).unwrap();
            assert!(timeout(10 * MOMENT, unanswered).await.is_err());
            until(|| rig.pool.stats().in_use == 512 * KIB).await;

            // The stalled peer takes the whole window while it is alone.
            let reader = AsyncReader::new().unwrap();
            let stalled = reader.add(stalled);
            assert!(timeout(MOMENT, stalled.read(rig.filled(512 * KIB, 0), grant.descriptor())).await.is_err());
            let done = soon(reader.add(sound).read(rig.filled(512 * KIB, 0), grant.descriptor())).await;
            assert!(done.buffers.into_one().unwrap().iter().all(|&byte| byte == 1));
            assert_eq!(rig.pool.stats().in_use, 1024 * KIB);
            tokio::spawn(stalled.run(Request::receive(rig.filled(1, 0))));
        });
        drop((runtime, grant));
        eventually("every buffer is back", || rig.pool.stats().in_use == 0);
    }

    fn an_event_loop_connects_and_the_result_is_taken_once() {
        let rig = Rig::new();
        let mut listener = rig.endpoint.listen((ADDRESS, 0)).unwrap();
        let mut connecting = rig.endpoint.start_connect(listener.local_addr(), b"", []).unwrap();
        let incoming = listener.incoming(LONG).unwrap().unwrap();
        assert!(connecting.poll().is_none() && !is_readable(&connecting, 0));
        let accepting = incoming.start_accept(b"", [rig.filled(1, 0)]).unwrap();
        assert!(is_readable(&connecting, 60_000) && is_readable(&accepting, 60_000));
        let _near = connecting.poll().unwrap().unwrap();
        assert!(connecting.poll().is_none() && !is_readable(&connecting, 0));
        assert_eq!(one_thread().block_on(soon(connecting)).unwrap_err().kind(), ErrorKind::InvalidInput);
        drop(accepting);
        eventually("the untaken connection has ended", || rig.pool.stats().in_use == 0);
    }

    fn an_idle_connection_in_a_task_finds_that_its_peer_has_crashed() {
        let rig = Rig::with(Endpoint::builder().timeout(Duration::from_secs(1)).keepalive(Some(10 * MOMENT)));
        let (near, far) = rig.pair();
        silence(&far);
        let end = one_thread().block_on(async { soon(AsyncConnection::new(near).unwrap().closed()).await });
        assert_eq!(end.kind(), ErrorKind::TimedOut);
    }
}
