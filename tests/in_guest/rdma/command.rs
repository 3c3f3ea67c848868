//! `megablock rdma-fc`, against itself and against peers that misbehave.

use megablock::rdma::{Access, ErrorKind, Request};

use super::{ADDRESS, LONG, Rig};
use crate::support::MIB;
use crate::support::command::{Running, column, megablock, megablock_json};

const GREETING: &[u8] = b"MBFC\x01R";

fn server(flags: &str) -> Running {
    let mut server = Running::start(&format!("rdma-fc {flags}"));
    server.await_line("listening");
    server
}

fn client(flags: &str) -> Running {
    Running::start(&format!("rdma-fc {flags} {ADDRESS}"))
}

guest_tests! {
    fn the_flags_and_the_line_of_rdma_fc() {
        let (serving, client) = (server("-n 1 -r 32768 -o 8 -i 5"), client("-n 1 -x RC -t 500 -G 1 -T 0 -S 0 -H 64"));
        let (status, stdout, _) = serving.finish();
        let rate = stdout.lines().last().unwrap().strip_prefix("Total read bandwidth: ").unwrap().strip_suffix(" MB/s").unwrap();
        assert!(status == 0 && client.finish().0 == 0 && rate.parse::<f64>().unwrap() > 0.0 && rate.rfind('.') == Some(rate.len() - 3));

        let serving = server("-n 3 -i 2 -r 5k -o 100000 -p 7 --bind 2001:db8::1 --verify --json");
        let clients = ["-n 2 -p 7 2001:db8::1", "[2001:db8::1]:7"].map(|flags| Running::start(&format!("rdma-fc {flags}")));
        let report: serde_json::Value = serde_json::from_str(&serving.finish().1).unwrap();
        assert!(report["verified"] == true && column(&report["connections"], "bytes") == [2 * MIB; 3], "{report}");
        assert_eq!(clients.map(|client| client.finish().0), [0; 2]);

        let (status, _, stderr) = megablock(&["rdma-fc", "-x", "dc"]);
        assert!(status == 1 && stderr.contains("only mlx5"), "{stderr}");
        assert_eq!(megablock_json(&["doctor"])["rdma"]["devices"][0]["name"], "rxe0");
    }

    fn bad_and_surplus_peers_are_rejected_and_the_rest_go_on() {
        let (rig, mut serving) = (Rig::new(), server("-n 2 -i 10 --verify --peer-timeout 2s"));
        let connect = |greeting| rig.endpoint.connect((ADDRESS, 20000), greeting);
        for (greeting, reason) in [(&b""[..], "greeting"), (b"MBFC", "greeting"), (b"GET / HTTP", "greeting"), (b"MBFC\x02R", "version"), (b"MBFC\x01D", "-x rc")] {
            let error = connect(greeting).unwrap_err();
            assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains(reason), "{error}");
        }
        for (len, complaint) in [(Some(5), "malformed"), (Some(5000), "longer"), (None, "no offer")] {
            let mut connection = connect(GREETING).unwrap();
            len.into_iter().for_each(|len| connection.push(Request::send(rig.filled(len, 1))));
            connection.submit();
            serving.await_line(complaint);
        }
        let (status, stdout, stderr) = client("-n 3").finish();
        assert!(status == 1 && stdout.matches("10 MiB").count() == 2 && stderr.contains("raise -n"), "{stdout}{stderr}");
        assert_eq!(serving.finish().0, 0);
    }

    fn a_client_keeps_its_results_if_the_server_ends_without_answering_one_connection_too_many() {
        let rig = Rig::new();
        let done = [&b"D"[..], &(3 * MIB as u64).to_le_bytes()].concat();
        for (notice, closes) in [(&done[..], true), (&done, false), (b"A", false)] {
            let mut listener = rig.endpoint.listen((ADDRESS, 0)).unwrap();
            let client = client(&format!("-n 3 --peer-timeout 2s -p {}", listener.local_addr().port()));
            let mut first = listener.incoming(LONG).unwrap().unwrap().accept(&[], [rig.filled(512, 0)]).unwrap();
            first.wait().unwrap().result.unwrap();
            let mut message = rig.filled(notice.len(), 0);
            message.copy_from_slice(notice);
            super::run(&mut first, Request::send(message)).unwrap();
            if closes {
                super::close_on_a_request(listener);
            }
            let (status, stdout, stderr) = client.finish();
            if notice == done {
                assert!(status == 1 && stdout.contains("3 MiB") && stderr.matches("raise -n").count() == 2, "{stdout}{stderr}");
            } else {
                // This server would wait for the other connections for ever.
                assert!(status == 1 && stdout.is_empty() && stderr.contains("no answer came"), "{stdout}{stderr}");
            }
        }
    }

    fn verify_finds_a_wrong_byte() {
        let (rig, serving) = (Rig::new(), server("--verify -i 2"));
        let mut connection = rig.endpoint.connect((ADDRESS, 20000), GREETING).unwrap();
        let mut buf = rig.filled(MIB, 0);
        crate::pattern::fill(&mut buf, 0);
        buf[777_777] ^= 1;
        let (grant, mut offer) = (connection.grant(buf, Access::Read).unwrap(), rig.filled(24, 0));
        offer[..20].copy_from_slice(&grant.descriptor().to_bytes());
        (0..100).for_each(|_| connection.push(Request::receive(rig.filled(512, 0))));
        super::run(&mut connection, Request::send(offer)).unwrap();
        let (status, _, stderr) = serving.finish();
        assert!(status == 1 && stderr.contains("byte 777777 of iteration 0"), "{stderr}");
    }

    fn a_peer_that_is_killed_stopped_or_absent_ends_the_other_side_with_status_1() {
        for (signal, hits_server) in [(libc::SIGKILL, true), (libc::SIGKILL, false), (libc::SIGSTOP, true), (libc::SIGSTOP, false)] {
            let (mut serving, client) = (server("-i 1000000 -v --peer-timeout 1500ms"), client("--peer-timeout 1500ms"));
            serving.await_line("connection 0 is from");
            let (victim, survivor) = if hits_server { (serving, client) } else { (client, serving) };
            victim.signal(signal);
            let (status, _, stderr) = survivor.finish();
            assert!(status == 1 && stderr.contains("connection 0: "), "{stderr}");
        }
        assert_eq!((client("").finish().0, server("--wait 100ms").finish().0), (1, 1));
    }
}
