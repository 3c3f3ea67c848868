//! Peers that speak another version of the protocol.

use std::sync::mpsc::channel;

use megablock::pmem::{Client, ErrorKind, Server};

use super::{ordinary_file, serve};
use crate::rdma::{ADDRESS, LONG, Rig};

#[track_caller]
fn assert_names_both(message: &str, other: u8) {
    assert!(message.contains("version 2") && message.contains(&format!("version {other}")), "{message}");
}

guest_tests! {
    fn a_server_refuses_a_client_of_another_version() {
        let (file, rig) = (ordinary_file(), Rig::new());
        let (sender, reports) = channel();
        let server = serve(Server::builder().on_error(move |_, error| sender.send(error.to_string()).unwrap()), file.0);
        for version in [1, 3] {
            let greeting = [b"MBPM", &[version, b'R'][..]].concat();
            let refusal = rig.endpoint.connect(server.local_addr(), &greeting).unwrap_err();
            assert_names_both(&refusal.to_string(), version);
            assert_names_both(&reports.recv_timeout(LONG).unwrap(), version);
        }
    }

    fn a_client_refuses_a_server_of_another_version_that_accepts_it() {
        let rig = Rig::new();
        let mut listener = rig.endpoint.listen((ADDRESS, 0)).unwrap();
        let address = listener.local_addr();
        for version in [1, 3] {
            let reply = [b"MBPM", &[version, b'D'][..], &4096u64.to_le_bytes(), &[0; 20]].concat();
            let error = std::thread::scope(|scope| {
                let server = scope.spawn(|| listener.incoming(LONG).unwrap().unwrap().accept(&reply, []).unwrap());
                let connected = Client::connect(address);
                drop(server.join());
                connected.unwrap_err()
            });
            assert_eq!(error.kind(), ErrorKind::Protocol);
            assert_names_both(&error.to_string(), version);
        }
    }
}
