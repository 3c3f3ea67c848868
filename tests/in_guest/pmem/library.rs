//! Targets, methods, several clients, and peers and disks that misbehave.

use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::channel;

use megablock::pmem::{Client, ErrorKind, Method, Server, Target, TargetKind};
use megablock::rdma::Request;

use super::log::Log;
use super::{GREETING, RAM_DISKS, connect, devdax, known, mount, one_sided, ordinary_file, read, serve};
use crate::guest::shell;
use crate::rdma::{ADDRESS, LONG, Rig};
use crate::support::child::isolated;
use crate::support::kernel::{mappings, read_number};
use crate::support::limits::refuse;
use crate::support::{KIB, MIB, eventually};

/// Each client has a part of the target, and checks it against a model.
fn clients_agree_with_models(server: &Server, methods: &[Method]) {
    std::thread::scope(|scope| {
        for (part, &method) in (0..).zip(methods) {
            scope.spawn(move || {
                let (mut client, mut random, base) =
                    (connect(server, method), fastrand::Rng::with_seed(part), part * 2 * MIB as u64);
                let mut model = read(&mut client, base, 2 * MIB);
                for round in 0..40 {
                    let most = random.choice([10, 300, 70 * KIB, 1200 * KIB]).unwrap();
                    let (len, at, word) =
                        (random.usize(..most), random.usize(..800 * KIB), random.usize(..KIB) * 8);
                    model[at..][..len].copy_from_slice(&known(random.u32(..).into(), len));
                    let ticket = client.push_write(base + at as u64, &model[at..][..len]).unwrap();
                    if round % 4 == 0 {
                        model[word..][..8].copy_from_slice(&u64::to_le_bytes(round));
                        client.commit(base + word as u64, round).unwrap();
                        assert!(client.is_acknowledged(ticket));
                    }
                }
                assert!(read(&mut client, base + 3, 2 * MIB - 3) == model[3..]);
            });
        }
    });
}

guest_tests! {
    fn devdax_takes_both_methods_and_a_small_write_is_one_round_trip() {
        let server = serve(one_sided(), devdax());
        assert_eq!((server.target().kind(), server.target().persisted_by()), (TargetKind::DevDax, "clwb"));
        clients_agree_with_models(&server, &[Method::Rpc, Method::WriteRead, Method::Rpc]);
        drop(server);
        let quiet = megablock::rdma::Endpoint::builder().keepalive(None);
        let server = serve(one_sided().rdma(quiet.clone()), devdax());
        let counters = || ["rdma_recvs", "sent_pkts"].map(|name| read_number(&format!("/sys/class/infiniband/rxe0/ports/1/hw_counters/{name}")));
        // The device caches its counters for a moment.
        let settled = || (std::thread::sleep(std::time::Duration::from_millis(200)), counters()).1;
        for (method, messages) in [(Method::Rpc, 200), (Method::WriteRead, 0)] {
            // The packets that end the last client's connection must not count.
            crate::support::eventually("the last client has gone", || server.clients() == 0);
            let mut client = Client::builder().method(method).rdma(quiet.clone()).connect(server.local_addr()).unwrap();
            let before = settled();
            (0..100).for_each(|at| client.write(at * 256, &[1; 64]).unwrap());
            let after = settled();
            // Two packets go out and two come back: a SEND each way or a WRITE and a READ, and their answers.
            assert_eq!([after[0] - before[0], after[1] - before[1]], [messages, 400]);
            assert_eq!(client.is_durable(), method == Method::Rpc);
        }
    }

    fn a_file_is_allocated_locked_and_mapped_on_a_hugepage_boundary() {
        let file = ordinary_file();
        let server = serve(Server::builder(), file.0);
        assert_eq!((server.target().kind(), server.target().persisted_by()), (TargetKind::File, "msync"));
        assert!(std::fs::metadata(file.0).unwrap().blocks() * 512 >= 64 * MIB as u64);
        assert!(mappings().iter().any(|mapping| mapping.range.len() == 64 * MIB && mapping.flags.contains("sh") && mapping.range.start % (2 * MIB) == 0));
        clients_agree_with_models(&server, &[Method::Rpc; 2]);
        let error = |options: megablock::pmem::TargetOptions, path| options.open(path).unwrap_err().to_string();
        assert!(error(Target::options(), file.0).contains("another server") && error(Target::options(), "/dev/null").contains("neither"));
        assert!(error(Target::options(), "/dev/nvme0n1").contains("busy"));
        assert!(error(Target::options().size(1 << 30), "/run/disk/big").contains("No space") && !std::fs::exists("/run/disk/big").unwrap());
        shell(&format!("{RAM_DISKS}; modprobe loop; truncate -s 1M /run/looped; losetup /dev/loop7 /run/looped"));
        for path in ["/run/volatile", "/tmp/on-the-overlay", "/dev/ram0", "/dev/loop7"] {
            assert_eq!(Target::options().size(4096).open(path).unwrap_err().kind(), ErrorKind::Volatile, "{path}");
        }
        let volatile = Target::options().size(4096).allow_volatile(true).open("/run/volatile").unwrap();
        assert!(!connect(&Server::builder().start(volatile, (ADDRESS, 0)).unwrap(), Method::Rpc).is_durable());
    }

    fn a_refusal_says_why() {
        let file = ordinary_file();
        for (settings, path, method, reason) in [
            (Server::builder(), devdax(), Method::WriteRead, "DDIO is off"),
            (Server::builder().ddio_off(true), devdax(), Method::WriteRead, "software RDMA device"),
            (one_sided(), file.0, Method::WriteRead, "only a devdax"),
            (Server::builder().allow_peers(|peer| peer.to_string() != ADDRESS), file.0, Method::Rpc, "allowed peers"),
        ] {
            let error = Client::builder().method(method).connect(serve(settings, path).local_addr()).unwrap_err();
            assert!(error.to_string().contains(reason), "{error}");
        }
        let server = serve(Server::builder().max_clients(1), file.0);
        let mut first = connect(&server, Method::Rpc);
        assert!(Client::connect(server.local_addr()).unwrap_err().to_string().contains("most clients"));
        let end = first.size();
        let errors = [first.write(end - 100_000, &[1; 100_001]), first.write(u64::MAX, &[1; 2]), first.commit(4, 1), first.read(end, &mut [0])];
        assert!(errors.into_iter().all(|result| result.unwrap_err().kind() == ErrorKind::InvalidInput));
        assert!(!read(&mut first, end - 100_000, 100_000).contains(&1));
        drop(first);
        eventually("the client slot is free", || server.clients() == 0);
        connect(&server, Method::Rpc).write(0, b"again").unwrap();
    }

    fn a_malformed_message_ends_that_connection_alone() {
        let ((sender, reports), rig) = (channel(), Rig::new());
        let server = serve(Server::builder().on_error(move |_, error| sender.send(error.to_string()).unwrap()), devdax());
        let (mut good, end) = (connect(&server, Method::Rpc), server.target().size());
        good.write(end - 8, &[7; 8]).unwrap();
        let header = |words: [u64; 3], len| [words.map(u64::to_le_bytes).as_flattened(), &vec![1; len]].concat();
        let write = u64::from(b'W');
        for (bytes, complaint) in [(vec![1; 5], "malformed"), (header([write, end - 8, 9], 8), "the target has"), (header([write, 0, MIB as u64], MIB), "longer")] {
            let (mut bad, mut buf) = (rig.endpoint.connect(server.local_addr(), GREETING).unwrap(), rig.filled(bytes.len(), 0));
            buf.copy_from_slice(&bytes);
            [Request::receive(rig.filled(KIB, 0)), Request::receive(rig.filled(KIB, 0)), Request::send(buf)].into_iter().for_each(|request| bad.push(request));
            while bad.wait().is_some() {}
            assert!(bad.failure().is_some() && reports.recv_timeout(LONG).unwrap().contains(complaint));
        }
        assert!(rig.endpoint.connect(server.local_addr(), b"MBPM\x09R").unwrap_err().to_string().contains("version 2"));
        assert_eq!(read(&mut good, end - 8, 8), [7; 8]);
    }

    fn memory_is_known_to_be_volatile_without_proc() {
        isolated().before_start(|| crate::guest::hide(c"/proc")).run(|| {
            for system in ["ramfs", "hugetlbfs", "tmpfs"] {
                shell(&format!("mount -t {system} none /mnt; truncate -s 2M /mnt/target"));
                assert_eq!(megablock::pmem::Target::open("/mnt/target").unwrap_err().kind(), ErrorKind::Volatile, "{system}");
            }
        });
    }

    fn direct_memory_needs_no_msync_and_a_file_does() {
        let file = mount("/dev/nvme0n1", "");
        for (path, is_stored) in [(devdax(), true), (file.0, false)] {
            isolated().run(|| {
                refuse(libc::SYS_msync, libc::EIO);
                assert_eq!(connect(&serve(Server::builder(), path), Method::Rpc).write(0, b"x").is_ok(), is_stored);
            });
        }
    }

    fn the_example_log_recovers_from_a_torn_tail_a_lagging_replica_and_rot() {
        let file = ordinary_file();
        let servers = [devdax(), file.0].map(|path| serve(Server::builder(), path));
        let (addresses, mut raw) = (servers.each_ref().map(|server| server.local_addr().to_string()), connect(&servers[0], Method::Rpc));
        raw.write(0, &[0; 4096]).unwrap();
        let records: Vec<_> = (0..40).map(|number| known(number, number as usize * 7)).collect();
        let append = |addresses: &[String], records: &[Vec<u8>]| {
            let mut log = Log::open(addresses).unwrap();
            assert_eq!(log.doubts().next(), None);
            records.iter().for_each(|record| log.append(record).unwrap());
        };
        append(&addresses, &records[..30]);
        append(&addresses[1..], &records[30..]);
        raw.write(5000, b"rot").unwrap();
        connect(&servers[1], Method::Rpc).write(6000, b"rot").unwrap();
        raw.write(4096 + 30 * 8 + 7 * 435, &[9; 100]).unwrap();
        for addresses in [&addresses[..], &addresses[..1]] {
            assert!(Log::open(addresses).unwrap().records().eq(&records));
        }
        raw.write(5000, b"rot").unwrap();
        assert!(Log::open(&addresses[..1]).is_err());
    }
}
