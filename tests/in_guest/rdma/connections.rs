//! Connecting, and each kind of operation.

use std::os::fd::AsRawFd;
use std::time::Duration;

use megablock::dma::DmaPool;
use megablock::rdma::{Access, Endpoint, ErrorKind, RemoteBuf, Request, devices};

use super::{ADDRESS, LONG, Rig, run};
use crate::guest::shell;
use crate::support::child::forked;
use crate::support::files::pool;
use crate::support::limits::allow_only;
use crate::support::{KIB, MIB};

fn registrations() -> usize {
    shell("rdma resource show mr").lines().filter(|line| line.contains("pid")).count()
}

guest_tests! {
    fn each_region_is_registered_once_and_a_key_costs_no_system_call() {
        let device = devices().unwrap().remove(0);
        assert!(device.name == "rxe0" && device.is_software && device.ports[0].is_active, "{device:?}");
        let pool = DmaPool::builder().capacity(2 * MIB).max_capacity(6 * MIB).build().unwrap();
        let endpoint = Endpoint::new(&pool).unwrap();
        let domain = endpoint.domain("rxe0").unwrap();
        let bufs = [MIB, MIB, 2 * MIB].map(|len| pool.get(len).unwrap());
        let keys = bufs.each_ref().map(|buf| endpoint.domain("rxe0").unwrap().local_key(buf).unwrap());
        assert!(keys[0] == keys[1] && keys[1] != keys[2] && registrations() == 2);
        let quiet = forked(|| {
            allow_only(libc::SYS_exit_group);
            assert_eq!(domain.local_key(&bufs[2]), Some(keys[2]));
        });
        assert!(quiet.success() && endpoint.domain("mlx5_9").unwrap_err().to_string().contains("rxe0"));
        drop((domain, endpoint));
        assert_eq!(registrations(), 0);
    }

    fn both_families_connect_and_a_hook_can_reject() {
        let settings = Endpoint::builder().traffic_class(106).retries(3).ack_timeout(Duration::from_millis(500));
        let rig = Rig::with(settings);
        for (local, remote) in [(ADDRESS, ADDRESS), ("2001:db8::1", "2001:db8::1"), ("::", ADDRESS)] {
            let mut listener = rig.endpoint.listen((local, 0)).unwrap();
            let address = (remote, listener.local_addr().port());
            std::thread::scope(|scope| {
                let server = scope.spawn(|| {
                    let first = listener.accept(|peer| if peer.greeting().starts_with(b"friend") { Ok(()) } else { Err("who?".into()) });
                    (first.unwrap(), listener.incoming(LONG).unwrap().unwrap().accept(&[7; 196], []).unwrap())
                });
                let error = rig.endpoint.connect(address, b"stranger").unwrap_err();
                assert!(error.kind() == ErrorKind::Rejected && error.to_string().ends_with("who?"), "{error}");
                let [first, second] = [&b"friend"[..], &[1; 56]].map(|greeting| rig.endpoint.connect_receiving(address, greeting, [rig.filled(1, 0)]).unwrap());
                assert_eq!(first.pending(), 1);
                let accepted = server.join().unwrap();
                assert_eq!((second.greeting(), accepted.1.greeting()), (&[7; 196][..], &[1; 56][..]));
                assert_eq!((accepted.0.peer_addr(), first.peer_addr().ip().to_string()), (first.local_addr(), remote.into()));
            });
        }
    }

    fn scatter_gather_and_immediate_data() {
        let rig = Rig::new();
        let (mut near, mut far) = rig.pair();
        let grant = far.grant(rig.filled(10_000, 0), Access::ReadWrite).unwrap();
        far.push(Request::receive_vectored(vec![rig.filled(3, 0), rig.filled(100, 0)]).tag(1));
        far.push(Request::receive(rig.filled(1, 0)).tag(2));
        far.submit();
        near.push(Request::send(vec![rig.filled(2, 1), rig.filled(5, 2)]).immediate(0x0102_0304));
        let parts = vec![rig.filled(6000, 3).freeze().slice(1..).unwrap(), rig.filled(4001, 4).freeze()];
        near.push(Request::write(parts, grant.descriptor()).immediate(9));
        near.push(Request::read_vectored(vec![rig.filled(2, 0), rig.filled(2, 0)], grant.descriptor().slice(5997..6001).unwrap()));
        let done: Vec<_> = std::iter::from_fn(|| near.wait()).collect();
        assert!(done.iter().map(|done| done.result.clone().unwrap()).eq([7, 10_000, 4]));
        let joined = |done: megablock::rdma::Completion| done.buffers.try_into_vec().unwrap().iter().flat_map(|buf| buf.to_vec()).collect::<Vec<_>>();
        assert_eq!(joined(done.into_iter().last().unwrap()), [3, 3, 4, 4]);
        let [message, write] = [(); 2].map(|()| far.wait().unwrap());
        assert_eq!((message.tag, message.immediate, message.is_write), (1, Some(0x0102_0304), false));
        assert_eq!((write.tag, write.immediate, write.is_write, write.result.unwrap()), (2, Some(9), true, 10_000));
        assert_eq!(joined(message)[..8], [1, 1, 2, 2, 2, 2, 2, 0]);
    }

    fn a_batch_beyond_the_depth_is_queued_in_order_and_an_event_loop_sees_it() {
        let rig = Rig::with(Endpoint::builder().depth(4).keepalive(None).timeout(LONG));
        let (mut near, mut far) = rig.pair();
        for number in 0..50 {
            far.push(Request::receive(rig.filled(1, 0)));
            near.push(Request::send(rig.filled(1, number)).tag(number.into()));
        }
        let mut watched = [&mut near, &mut far].map(|side| libc::pollfd { fd: side.completion_fd().unwrap().as_raw_fd(), events: libc::POLLIN, revents: 0 });
        // SAFETY: the array is live.
        let mut ready = |timeout| unsafe { libc::poll(watched.as_mut_ptr(), 2, timeout) };
        let (mut sent, mut received, mut wakes) = (Vec::new(), Vec::new(), 0);
        while sent.len() + received.len() < 100 {
            assert!(ready(60_000) > 0);
            sent.extend(std::iter::from_fn(|| near.poll()).map(|done| done.tag));
            received.extend(std::iter::from_fn(|| far.poll()).map(|done| u64::from(done.into_buffer().unwrap()[0])));
            wakes += 1;
        }
        assert!(sent == received && sent.into_iter().eq(0..50) && wakes < 500);
        // The connections' timers make the descriptors readable now and then.
        crate::support::eventually("the descriptors rest", || {
            assert!(near.poll().is_none() && far.poll().is_none());
            ready(0) == 0
        });
    }

    fn a_mistake_fails_its_request_and_spares_the_connection() {
        let rig = Rig::with(Endpoint::builder().depth(usize::MAX));
        let (mut near, mut far) = rig.pair();
        let grant = far.grant(rig.filled(100, 5), Access::Read).unwrap();
        for request in [
            Request::read(pool(MIB).get(100).unwrap(), grant.descriptor()),
            Request::read(rig.filled(101, 0), grant.descriptor()),
            Request::read(rig.filled(100, 0), grant.descriptor()).immediate(1),
            Request::send((0..9).map(|_| rig.filled(1, 0)).collect::<Vec<_>>()),
        ] {
            near.push(request);
            let done = near.wait().unwrap();
            assert!(done.result.unwrap_err().kind() == ErrorKind::InvalidInput && !done.buffers.try_into_vec().unwrap().is_empty());
        }
        assert_eq!(run(&mut near, Request::read(rig.filled(100, 0), grant.descriptor())).unwrap()[..], [5; 100]);
        assert!(RemoteBuf::from_bytes(&RemoteBuf::new(u64::MAX, 2, 0).to_bytes()).is_err());
        assert_eq!(rig.endpoint.connect((ADDRESS, 1), &[0; 57]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    fn a_forked_child_gets_errors_and_leaves_the_parents_connection_alone() {
        let rig = Rig::new();
        let (near, mut far) = rig.pair();
        let grant = far.grant(rig.filled(KIB, 5), Access::Read).unwrap();
        let mut held = Some((near, far, grant, rig.filled(KIB, 0)));
        let child = forked(|| {
            let (mut near, _far, grant, buf) = held.take().unwrap();
            assert_eq!(run(&mut near, Request::read(buf, grant.descriptor())).unwrap_err().kind(), ErrorKind::Forked);
            assert_eq!(rig.endpoint.listen((ADDRESS, 0)).unwrap_err().kind(), ErrorKind::Forked);
        });
        let (mut near, _far, grant, buf) = held.unwrap();
        assert!(child.success() && run(&mut near, Request::read(buf, grant.descriptor())).unwrap()[..] == [5; KIB]);
    }

    #[cfg(feature = "gpu")]
    fn gpu_memory_that_cannot_be_registered_is_refused_and_not_kept() {
        use crate::support::stand_in;
        stand_in::with(megablock::gpu::Vendor::Nvidia).run(|| {
            let (near, _far) = Rig::new().pair();
            let buf = megablock::gpu::Gpu::open(0).unwrap().alloc(8192).unwrap();
            let refusal = |buf| near.domain().register_gpu(&buf).unwrap_err().kind();
            assert_eq!([buf.slice(1..).unwrap(), buf].map(refusal), [ErrorKind::InvalidInput, ErrorKind::Unsupported]);
            assert_eq!(stand_in::count("live"), 0);
        });
    }

    fn what_soft_roce_lacks_is_refused_clearly() {
        let rig = Rig::new();
        let (near, _far) = rig.pair();
        let dma_buf = near.domain().register_dma_buf(std::fs::File::open("/dev/null").unwrap().into(), 4096, ());
        let dc = megablock::rdma::DcTarget::new(&near, Default::default());
        for error in [dma_buf.unwrap_err(), dc.unwrap_err()] {
            assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("mlx5"), "{error}");
        }
        let address = megablock::rdma::DcAddress::from_bytes(&[0; 30]).unwrap();
        let refused = megablock::rdma::Reader::builder().build().unwrap().add_dc(near, address, Default::default()).unwrap_err();
        assert!(refused.error.kind() == ErrorKind::Unsupported && refused.buffer.is_some());
    }
}
