//! Accepted SENDs and WRITEs arrive, or somebody hears why not. No message is lost to a dropped receive.

use std::time::Duration;

use megablock::rdma::{Connection, Endpoint, ErrorKind, Request};

use super::{ADDRESS, Rig, run, silence};
use crate::support::child::{is_isolated, isolated};

/// More than the device holds at once.
const MESSAGES: u8 = 200;
const LOSS: &str = "megablock: a write has failed";

/// What a program does with its connection and its peer's, once it has pushed its messages.
type Ending = fn(&Rig, Connection, Connection);

fn messages(rig: &Rig) -> impl Iterator<Item = Request> {
    (0..MESSAGES).map(|number| Request::send(rig.filled(100, number)))
}

fn assert_all_arrive(rig: &Rig, connection: &mut Connection) {
    for number in 0..MESSAGES {
        assert_eq!(*run(connection, Request::receive(rig.filled(100, 0))).unwrap(), [number; 100]);
    }
}

/// Runs `send` in a process that exits after it, and expects every message.
fn assert_exit_finishes(send: impl FnOnce(&Rig, Connection)) {
    let rig = Rig::new();
    let mut listener = (!is_isolated()).then(|| rig.endpoint.listen((ADDRESS, 0)).unwrap());
    let address = listener.as_ref().map(|listener| listener.local_addr().to_string());
    let child = isolated().env("PEER", address.unwrap_or_default());
    // A message arrives before it is acknowledged. So this side must outlast the sender, whose last SEND could otherwise fail.
    let mut accepted = None;
    std::thread::scope(|scope| {
        if let Some(listener) = &mut listener {
            scope.spawn(|| assert_all_arrive(&rig, accepted.insert(listener.accept(|_| Ok(())).unwrap())));
        }
        child.run(|| send(&rig, rig.endpoint.connect(std::env::var("PEER").unwrap(), b"").unwrap()));
    });
}

fn impatient() -> Rig {
    Rig::with(Endpoint::builder().timeout(Duration::from_secs(1)))
}

guest_tests! {
    fn a_drop_finishes_the_sends() {
        let rig = Rig::new();
        let (mut near, mut far) = rig.pair();
        messages(&rig).for_each(|message| near.push(message));
        std::thread::scope(|scope| {
            scope.spawn(|| drop(near));
            assert_all_arrive(&rig, &mut far);
        });
        rig.assert_every_buffer_is_back();
    }

    fn the_exit_finishes_the_sends_of_a_connection_that_is_never_dropped() {
        assert_exit_finishes(|rig, mut connection| {
            messages(rig).for_each(|message| connection.push(message));
            std::mem::forget(connection);
        });
    }

    fn a_send_that_fails_is_printed_unless_the_program_has_heard_of_that_or_given_it_up() {
        let endings: [(Ending, usize); 5] = [
            (|_, near, far| drop((far, near)), 1),
            (|_, near, far| drop((std::mem::ManuallyDrop::new(near), far)), 1),
            (|_, mut near, _far| near.disconnect(), 0),
            (|_, mut near, far| {
                drop(far);
                assert!(near.wait().unwrap().result.is_err());
            }, 0),
            // This one is invalid, and has failed before the drop.
            (|rig, mut near, mut far| {
                near.submit();
                assert_all_arrive(rig, &mut far);
                near.push(Request::send(crate::support::files::pool(1 << 20).get(1).unwrap()));
            }, 1),
        ];
        for (number, (end, lines)) in endings.into_iter().enumerate() {
            let body = || {
                let rig = Rig::with(Endpoint::builder().depth(MESSAGES.into()));
                let (mut near, far) = rig.pair();
                messages(&rig).for_each(|message| near.push(message));
                end(&rig, near, far);
            };
            isolated().run_and_check(body, |stderr| assert_eq!(stderr.matches(LOSS).count(), lines, "{number}: {stderr}"));
        }
    }

    fn close_reports_a_silent_peer_but_not_a_receive_that_the_peers_leaving_has_ended() {
        let rig = impatient();
        let (mut near, far) = rig.pair();
        silence(&far);
        near.push(Request::send(rig.filled(1, 0)));
        assert_eq!(near.close().unwrap_err().kind(), ErrorKind::TimedOut);

        let (mut near, far) = rig.pair();
        (0..2).for_each(|_| near.push(Request::receive(rig.filled(1, 0))));
        far.close().unwrap();
        assert_eq!(near.wait().unwrap().result.unwrap_err().kind(), ErrorKind::Disconnected);
        near.close().unwrap();
        rig.assert_every_buffer_is_back();
    }
}

#[cfg(feature = "tokio")]
mod tasks {
    use megablock::rdma::AsyncConnection;

    use super::*;
    use crate::support::runtimes::{is_pending, one_thread, soon};

    guest_tests! {
        fn the_exit_finishes_sends_whose_futures_were_dropped() {
            for keeps_runtime in [false, true] {
                assert_exit_finishes(|rig, connection| {
                    let runtime = one_thread();
                    let connection = runtime.block_on(async {
                        let connection = AsyncConnection::new(connection).unwrap();
                        messages(rig).for_each(|message| drop(connection.run(message)));
                        connection
                    });
                    if keeps_runtime {
                        std::mem::forget((runtime, connection));
                    }
                });
            }
        }

        fn a_send_whose_peer_leaves_is_printed_unless_it_was_given_up() {
            for is_given_up in [false, true] {
                let body = || one_thread().block_on(async {
                    let rig = Rig::new();
                    let (near, far) = rig.pair();
                    let near = AsyncConnection::new(near).unwrap();
                    messages(&rig).for_each(|message| drop(near.run(message)));
                    if is_given_up {
                        near.disconnect();
                    }
                    drop(far);
                });
                isolated().run_and_check(body, |stderr| assert_eq!(stderr.contains(LOSS), !is_given_up, "{stderr}"));
            }
        }

        fn a_dropped_receive_leaves_its_message_to_the_next() {
            let rig = Rig::new();
            let (near, far) = rig.pair();
            one_thread().block_on(soon(async {
                let [near, far] = [near, far].map(|connection| AsyncConnection::new(connection).unwrap());
                let receive = |len, tag| near.run(Request::receive(rig.filled(len, 0)).tag(tag));
                let send = async |byte| _ = far.run(Request::send(rig.filled(10, byte))).await.result.unwrap();

                // Dropped before the message, and so often that the pool could not hold a buffer for each.
                for _ in 0..3000 {
                    assert!(is_pending(&mut receive(4096, 0)).await);
                }
                send(1).await;
                let done = receive(64, 5).await;
                assert_eq!((done.tag, done.result.unwrap()), (5, 10));
                assert_eq!(*done.buffers.into_one().unwrap(), [&[1; 10][..], &[0; 54]].concat());

                // Dropped after its message has come, while a later one waits.
                let (first, second) = (receive(64, 0), receive(64, 6));
                send(2).await;
                send(3).await;
                drop(first);
                let invalid = near.run(Request::receive(crate::support::files::pool(1 << 20).get(1).unwrap()));
                assert_eq!(invalid.await.result.unwrap_err().kind(), ErrorKind::InvalidInput);
                assert_eq!(*second.await.into_buffer().unwrap(), [2; 10]);
                assert_eq!(*receive(64, 0).await.into_buffer().unwrap(), [3; 10]);
                rig.assert_every_buffer_is_back();
            }));
        }

        fn a_dropped_claim_leaves_an_earlier_message_to_the_next() {
            let rig = Rig::new();
            let (mut near, mut far) = rig.pair();
            near.push(Request::receive(rig.filled(10, 0)));
            near.push(Request::receive(rig.filled(10, 0)));
            near.submit();
            for byte in [1, 2] {
                run(&mut far, Request::send(rig.filled(10, byte))).unwrap();
            }
            one_thread().block_on(soon(async {
                let near = AsyncConnection::new(near).unwrap();
                let (first, second) = (near.earlier(), near.earlier());
                assert_eq!(*second.await.unwrap().into_buffer().unwrap(), [2; 10]);
                drop(first);
                assert_eq!(*near.earlier().await.unwrap().into_buffer().unwrap(), [1; 10]);
                assert!(near.earlier().await.is_none());
            }));
        }

        fn close_waits_for_the_sends_and_reports_an_error_that_nobody_has_taken() {
            let rig = Rig::new();
            let (near, mut far) = rig.pair();
            std::thread::scope(|scope| {
                scope.spawn(|| assert_all_arrive(&rig, &mut far));
                one_thread().block_on(async {
                    let near = AsyncConnection::new(near).unwrap();
                    messages(&rig).for_each(|message| drop(near.run(message)));
                    let end = near.closed();
                    soon(near.close()).await.unwrap();
                    assert_eq!(soon(end).await.kind(), ErrorKind::Disconnected);
                });
            });
            let (near, far) = impatient().pair();
            silence(&far);
            let message = near.domain().pool().get(1).unwrap();
            one_thread().block_on(async {
                let near = AsyncConnection::new(near).unwrap();
                drop(near.run(Request::send(message)));
                assert_eq!(soon(near.close()).await.unwrap_err().kind(), ErrorKind::TimedOut);
            });
        }
    }
}
