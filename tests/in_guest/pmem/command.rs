//! `megablock pmem`.

use std::time::Duration;

use megablock::pmem::{Client, Durability, ErrorKind, Method, Server, Target};
use megablock::rdma;

use super::crashes::start;
use super::{devdax, known, mount, ordinary_file, read, serve};
use crate::guest::shell;
use crate::rdma::ADDRESS;
use crate::support::command::{Running, column, command, megablock, megablock_json, run};
use crate::support::{MIB, eventually};

guest_tests! {
    fn put_get_bench_and_doctor() {
        let (_server, address) = start(devdax(), &format!("--ddio-off --allow-software-write-read --allow 10.0.0.0/8,{ADDRESS}"));
        let get = |offset: &str, len: &str| command().args(["pmem", "get", &address, "--offset", offset, "--len", len]).output().unwrap();
        for (seed, method) in [(1, "rpc"), (2, "write-read")] {
            std::fs::write("/run/data", known(seed, 5_000_001)).unwrap();
            let stored = megablock_json(&["pmem", "put", &address, "/run/data", "--offset", "0x1001", "--method", method]);
            assert!(stored["durable"] == (method == "rpc") && get("4097", "5000001").stdout == known(seed, 5_000_001));
        }
        let program = command().get_program().to_owned();
        shell(&format!("printf hi | {program:?} pmem put {address} - --offset 1k"));
        assert_eq!(megablock_json(&["pmem", "get", &address, "--offset", "1024", "--len", "2"])["hex"], "6869");

        let last = (Client::connect(&address).unwrap().size() - 5_000_000).to_string();
        let (before, (status, _, stderr)) = (get(&last, "4M"), megablock(&["pmem", "put", &address, "/run/data", "--offset", &last]));
        assert!(status == 1 && stderr.contains("the target has") && get(&last, "4M") == before, "{stderr}");
        assert!(Some(get(&last, "5000001")).is_some_and(|output| output.status.code() == Some(1) && output.stdout.is_empty()));

        let report = megablock_json(&["pmem", "bench", &address, "--overwrite", "--time", "50ms", "--sizes", "1k,1M"]);
        assert_eq!(column(&report["methods"], "method"), ["rpc", "write-read", "plain-write"]);
        assert_eq!(column(&report["methods"], "durable"), [true, false, false]);
        assert_eq!(column(&report["methods"][2]["bandwidth"], "size"), [1024, MIB]);
        let region = &megablock_json(&["doctor"])["pmem"][0];
        assert!(region["devices"][0] == devdax() && region["persistence_domain"] == "memory_controller", "{region}");
    }

    fn a_command_that_fails_changes_no_file_and_io_keeps_off_what_is_in_use() {
        let file = ordinary_file();
        let state = || shell("stat -c '%n %s %b %y' /run/disk/*; ls /dev/nvme* /dev/dax* || true");
        let fails = |arguments: &str, complaint| {
            let (before, (status, _, stderr)) = (state(), megablock(&arguments.split(' ').collect::<Vec<_>>()));
            assert!(status == 1 && stderr.contains(complaint) && state() == before, "{arguments}: {stderr}");
        };
        fails("pmem serve /run/disk/new --size 1M --listen 192.0.2.9:1", "rdma link");
        fails("pmem serve /run/disk/target --size 70M --listen 192.0.2.9:1", "rdma link");
        fails(&format!("pmem serve /run/disk/target --size 1G --listen {ADDRESS}:0"), "No space");
        fails(&format!("pmem serve /dev/dax0.7 --size 1M --allow-volatile --listen {ADDRESS}:0"), "no such device");
        fails("io /run/disk/target --write --overwrite --size 1G", "no space");
        fails("io /dev/nvme0n11 --write", "no such device");
        fails("io /dev/nvme0n1 --write --overwrite", "mounted");
        for path in [file.0, "/dev/nvme1n1"] {
            let _target = Target::open(path).unwrap();
            fails(&format!("io {path} --write --overwrite"), "server");
        }
        shell(&format!("modprobe loop; losetup /dev/loop6 {}", file.0));
        fails("io /run/disk/target --write --overwrite", "loop6");
        let held = Target::open(file.0).unwrap();
        fails("io /dev/loop6 --write --overwrite", "has locked");
        drop(held);
        shell("losetup -d /dev/loop6; losetup /dev/loop5 /dev/nvme1n1");
        fails("io /dev/nvme1n1 --write --overwrite", "loop5");
        shell("losetup -d /dev/loop5; truncate -s 1M /run/disk/target");
        for (path, len) in [("/run/disk/new", None), (file.0, Some(MIB as u64))] {
            let full = std::fs::File::create("/dev/full").unwrap();
            let (status, _, stderr) = run(command().args(["pmem", "serve", path, "--size", "2M", "--listen", &format!("{ADDRESS}:0")]).stdout(full));
            assert!(status == 1 && stderr.contains("cannot write the output"), "{stderr}");
            assert_eq!(std::fs::metadata(path).ok().map(|known| known.len()), len);
        }
    }

    fn a_write_read_client_reads_through_the_server_which_flushes_first() {
        let (server, address) = start(devdax(), "--ddio-off --allow-software-write-read");
        let mut client = Client::builder().method(Method::WriteRead).timeout(Duration::from_secs(3)).connect(address).unwrap();
        client.write(0, b"one").unwrap();
        assert_eq!(read(&mut client, 0, 3), b"one");
        server.signal(libc::SIGSTOP);
        let is_stopped = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("stat")).unwrap().contains(") T ");
        eventually("the server has stopped", || std::fs::read_dir(format!("/proc/{}/task", server.id())).unwrap().flatten().all(is_stopped));
        client.write(0, b"two").unwrap();
        assert_eq!(client.read(0, &mut [0; 3]).unwrap_err().kind(), ErrorKind::Rdma(rdma::ErrorKind::TimedOut));
    }

    fn a_target_of_unknown_durability_is_served_only_with_a_flag() {
        let file = mount("/dev/nvme0n1", "-o nobarrier");
        let (status, _, stderr) = megablock(&["pmem", "serve", "/run/disk/new", "--size=1M", "--listen=192.0.2.9:1"]);
        assert!(status == 1 && stderr.contains("nobarrier") && stderr.contains("--allow-unknown-durability"), "{stderr}");
        for flag in ["--allow-unknown-durability", "--allow-volatile"] {
            let (_server, address) = start(file.0, flag);
            assert_eq!(Client::connect(address).unwrap().durability(), Durability::Unknown);
        }
        let (status, _, stderr) = megablock(&["pmem", "serve", "/run/new", "--size=1M", "--listen=192.0.2.9:1", "--allow-unknown-durability"]);
        assert!(status == 1 && stderr.contains("tmpfs") && stderr.contains("--allow-volatile"), "{stderr}");
    }

    fn a_server_that_stops_is_found_out_and_a_client_that_dies_is_cleaned_up() {
        let (process, address) = start(devdax(), "");
        let mut client = Client::builder().timeout(Duration::from_secs(2)).connect(address).unwrap();
        client.write(0, b"one").unwrap();
        process.signal(libc::SIGSTOP);
        let error = std::iter::repeat_with(|| client.write(0, b"two")).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::Rdma(rdma::ErrorKind::TimedOut));
        drop(process);

        let (server, count) = (serve(Server::builder(), devdax()), |folder| std::fs::read_dir(folder).unwrap().count());
        let resources = || [count("/proc/self/fd"), count("/proc/self/task"), server.clients()];
        let idle = resources();
        for _ in 0..3 {
            let victim = Running::start(&format!("pmem bench {} --overwrite", server.local_addr()));
            eventually("it has connected", || server.clients() == 1);
            drop(victim);
            eventually("all is freed", || resources() == idle);
        }
        Client::connect(server.local_addr()).unwrap().write(0, b"on").unwrap();
    }
}
