//! Disks that fail, files that change, and clients that vanish. Nothing that is lost is called durable.

use std::time::Duration;

use megablock::pmem::{Client, ErrorKind, Method, Server, Target};

use super::{connect, ordinary_file, read, serve};
use crate::flaky::{DISK, FILE, Flaky};
use crate::guest::shell;
use crate::support::eventually;

fn start(path: &str) -> (Client, Server) {
    let server = serve(Server::builder(), path);
    (connect(&server, Method::Rpc), server)
}

/// Fails a write to a page that is in the cache.
fn lose_a_record(disk: &Flaky, client: &mut Client) {
    client.write(4096, &[0; 6]).unwrap();
    let error = disk.failing(|| client.write(4096, b"record")).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Storage && error.to_string().contains("restart the server"),
        "{error}"
    );
}

/// Each change to the file of a running server, with what the error must say.
pub fn changes_are_noticed(path: &str) {
    for (change, complaint) in [
        ("truncate -s 100 $file", "cut from"),
        ("head -c 1M /dev/zero > $file", "filled again"),
        ("fallocate --punch-hole -o 8192 -l 64K $file", "holes"),
        ("rm $file", "deleted"),
        ("cp $file $file.new; mv $file.new $file", "taken its name"),
        ("mv $file $file.old; touch $file", "taken its name"),
    ] {
        shell(&format!("rm -f {path}*; truncate -s 1M {path}"));
        let (mut client, server) = start(path);
        client.write(0, b"before").unwrap();
        shell(&format!("file={path}; {change}"));
        let error = client.write(200, b"record").unwrap_err();
        assert!(
            error.kind() == ErrorKind::Storage && error.to_string().contains(complaint),
            "{change}: {error}"
        );
        shell(&format!("fallocate -l 1M {path}"));
        assert!(connect(&server, Method::Rpc).read(0, &mut [0]).is_err(), "{change}");
    }
    let (mut client, _server) = start(path);
    shell(&format!("mv {path} {path}.moved; echo more >> {path}.moved"));
    client.write(0, b"harmless").unwrap();
}

guest_tests! {
    fn a_failed_msync_is_never_acknowledged_and_no_later_one_is_believed() {
        let disk = Flaky::new();
        for is_cached in [true, false] {
            let (mut client, server) = start(DISK);
            let first = client.push_write(0, b"first").unwrap();
            client.flush().unwrap();
            let at = if is_cached { 8 } else { 90 << 20 };
            let (second, error) = disk.failing(|| (client.push_write(at, b"second").unwrap(), client.flush().unwrap_err()));
            assert!(error.kind() == ErrorKind::Storage && error.to_string().contains("msync") == is_cached, "{error}");
            assert!(client.is_acknowledged(first) && !client.is_acknowledged(second) && client.acknowledged_bytes() == 5);
            let mut next = connect(&server, Method::Rpc);
            assert_eq!((0..3).all(|_| next.write(4096, b"third").is_ok()), !is_cached);
            for ticket in [first, second] {
                assert!(!next.is_acknowledged(ticket) && next.wait(ticket).unwrap_err().kind() == ErrorKind::InvalidInput);
            }
        }
    }

    fn a_commit_waits_for_its_page_to_be_clean_and_keeps_the_error_of_that() {
        use std::os::unix::fs::FileExt;
        let disk = Flaky::new();
        let (mut client, server) = start(DISK);
        let neighbour = std::fs::File::options().write(true).open(DISK).unwrap();
        client.commit(0, 1).unwrap();
        let error = disk.failing(|| {
            neighbour.write_all_at(b"dirty", 100).unwrap();
            client.commit(0, 2).unwrap_err()
        });
        assert!(error.to_string().contains("a write-back failed"), "{error}");
        assert!(connect(&server, Method::Rpc).read(100, &mut [0; 5]).is_err());
    }

    fn a_restart_shows_only_what_the_disk_got() {
        for path in [FILE, DISK] {
            let disk = if path == FILE { Flaky::with_file() } else { Flaky::new() };
            // Or closing a bare disk would empty its cache.
            let _holder = std::fs::File::open(path).unwrap();
            lose_a_record(&disk, &mut start(path).0);
            assert_eq!(read(&mut start(path).0, 4096, 6), [0; 6], "{path}");
        }
    }

    fn a_restart_is_refused_while_another_mapping_keeps_lost_bytes() {
        use std::os::fd::AsRawFd;
        let disk = Flaky::with_file();
        let (file, flags) = (std::fs::File::open(FILE).unwrap(), libc::MAP_SHARED | libc::MAP_POPULATE);
        // SAFETY: the kernel picks the addresses, and nothing looks into them.
        let mapped = unsafe { libc::mmap(std::ptr::null_mut(), 8192, libc::PROT_READ, flags, file.as_raw_fd(), 0) };
        lose_a_record(&disk, &mut start(FILE).0);
        let refused = Target::open(FILE).map(drop);
        // SAFETY: it is ours.
        assert_eq!(unsafe { libc::munmap(mapped, 8192) }, 0);
        assert!(refused.unwrap_err().to_string().contains("another process maps it"));
        assert_eq!(read(&mut start(FILE).0, 4096, 6), [0; 6]);
    }

    fn a_client_that_is_gone_cannot_overwrite_its_successor() {
        let disk = Flaky::new();
        for says_goodbye in [true, false] {
            let server = serve(Server::builder(), DISK);
            // Its drop waits this long for the stalled disk.
            let mut gone = Client::builder().timeout(Duration::from_secs(3)).connect(server.local_addr()).unwrap();
            gone.write(0, &[0; 16]).unwrap();
            let (silent, mut successor) = disk.stalled(|| {
                (1..=8).for_each(|value| _ = [gone.push_write(8, &[1]).unwrap(), gone.push_commit(0, value).unwrap()]);
                std::thread::sleep(Duration::from_millis(200));
                let silent = (!says_goodbye).then_some(gone);
                let mut successor = connect(&server, Method::Rpc);
                successor.push_commit(0, 100).unwrap();
                std::thread::sleep(Duration::from_millis(200));
                (silent, successor)
            });
            successor.flush().unwrap();
            if let Some(mut silent) = silent {
                // Only now is it certain that all of its requests have run.
                silent.flush().unwrap();
            }
            eventually("the first session is over", || server.clients() == 1);
            assert_eq!(read(&mut successor, 0, 8), 100u64.to_le_bytes());
        }
    }

    fn a_file_that_is_cut_deleted_or_replaced_acknowledges_nothing() {
        changes_are_noticed(ordinary_file().0);
    }

    fn a_disk_that_shrinks_acknowledges_nothing() {
        let _disk = Flaky::new();
        let (mut client, _server) = start(DISK);
        client.write(8192, b"before").unwrap();
        shell("dmsetup reload flaky --table '0 8 linear /dev/nvme0n1 0'; dmsetup resume --nolockfs flaky");
        assert_eq!(client.write(8192, b"record").unwrap_err().kind(), ErrorKind::Storage);
    }
}
