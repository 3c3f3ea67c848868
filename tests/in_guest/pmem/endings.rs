//! What becomes of the writes that a client has pushed when it ends without a flush.

use megablock::pmem::{Client, Method, Server};
use megablock::rdma::Request;

use super::{GREETING, connect, devdax, known, one_sided, ordinary_file, read, serve};
use crate::flaky::{DISK, Flaky};
use crate::rdma::{Rig, run};
use crate::support::child::{forked, is_isolated, isolated};
use crate::support::{MIB, eventually};

guest_tests! {
    fn dropping_a_client_finishes_what_it_has_pushed() {
        let file = ordinary_file();
        for (seed, path, method) in [(1, file.0, Method::Rpc), (2, devdax(), Method::Rpc), (3, devdax(), Method::WriteRead)] {
            let bytes = known(seed << 40, 2 * MIB);
            let server = serve(one_sided(), path);
            let mut client = connect(&server, method);
            client.push_write(8, &bytes).unwrap();
            client.push_commit(0, seed).unwrap();
            drop(client);
            drop(server);
            let server = serve(Server::builder(), path);
            let found = read(&mut connect(&server, Method::Rpc), 0, 8 + bytes.len());
            assert!(found[..8] == seed.to_le_bytes() && found[8..] == bytes, "{path}, {method:?}");
        }
    }

    fn a_write_that_fails_in_a_drop_or_in_the_exit_is_printed() {
        for is_dropped in [false, true] {
            let served = (!is_isolated()).then(ordinary_file).map(|file| (serve(Server::builder(), file.0), file));
            let mut address = String::new();
            if let Some((server, file)) = &served {
                address = server.local_addr().to_string();
                std::fs::write(file.0, b"").unwrap();
            }
            let body = || {
                let mut client = Client::connect(std::env::var("SERVER").unwrap()).unwrap();
                client.push_write(0, b"record").unwrap();
                if !is_dropped {
                    std::mem::forget(client);
                }
            };
            isolated().env("SERVER", address).run_and_check(body, |stderr| {
                assert!(stderr.contains("a write has failed") && stderr.contains("cut"), "{stderr}");
            });
        }
    }

    fn requests_that_have_arrived_are_stored_after_their_client_has_gone() {
        let (disk, rig) = (Flaky::new(), Rig::new());
        let server = serve(Server::builder(), DISK);
        connect(&server, Method::Rpc).write(0, &[0; 128]).unwrap();
        let mut leaving = rig.endpoint.connect(server.local_addr(), GREETING).unwrap();
        disk.stalled(|| {
            for slot in 0..16 {
                let commit = [u64::from(b'C'), slot * 8, u64::MAX].map(u64::to_le_bytes);
                let mut buf = rig.filled(size_of_val(&commit), 0);
                buf.copy_from_slice(commit.as_flattened());
                run(&mut leaving, Request::send(buf)).unwrap();
            }
            drop(leaving);
        });
        eventually("the session is over", || server.clients() == 0);
        assert_eq!(read(&mut connect(&server, Method::Rpc), 0, 128), [u8::MAX; 128]);
    }

    fn a_forked_child_can_drop_a_client_and_cannot_use_it() {
        let file = ordinary_file();
        let server = serve(Server::builder(), file.0);
        let mut client = Some(connect(&server, Method::Rpc));
        client.as_mut().unwrap().push_write(0, &known(4, 2 * MIB)).unwrap();
        assert!(forked(|| drop(client.take())).success());
        let mut client = client.unwrap();
        let status = forked(|| assert!(client.write(0, b"child").is_err()));
        assert!(status.success(), "{status}");
        assert!(read(&mut client, 0, 2 * MIB) == known(4, 2 * MIB));
    }
}
