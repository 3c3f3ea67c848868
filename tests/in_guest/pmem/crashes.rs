//! Kills the server under load, and finds every acknowledged byte afterwards.

use std::time::Duration;

use megablock::pmem::{Client, Target, TargetKind};

use super::faults::changes_are_noticed;
use super::{devdax, fsdax, is_long_run, known, ordinary_file, read};
use crate::rdma::ADDRESS;
use crate::support::command::Running;
use crate::support::kernel::mappings;
use crate::support::{KIB, MIB};

const START: u64 = 4096;

pub fn start(path: &str, flags: &str) -> (Running, String) {
    let mut server = Running::start(&format!("pmem serve {path} --listen {ADDRESS}:0 {flags}"));
    let address = server.first_line().split_whitespace().last().unwrap().into();
    (server, address)
}

/// Each round has bytes of its own, and commits how far they reach.
fn survives_kills(path: &str, kind: TargetKind) {
    assert_eq!(Target::open(path).unwrap().kind(), kind);
    let (mut random, mut acknowledged, mut cut_short) = (fastrand::Rng::with_seed(kind as u64), 0, 0);
    let kills = if is_long_run() { 100 } else { 15 };
    for round in 0..=100u64 {
        let (server, address) = start(path, "");
        let mut client = Client::connect(address).unwrap();
        if round > 0 {
            let word = u64::from_le_bytes(read(&mut client, 0, 8).try_into().unwrap());
            let (last, len) = ((round - 1) << 32, word as u32 as usize);
            assert!(
                word >> 32 == round - 1 && len >= acknowledged,
                "round {round}: {word:x} after {acknowledged:x}"
            );
            assert!(read(&mut client, START, len) == known(last, len), "round {round}");
        }
        if round >= kills && cut_short >= kills.div_ceil(10) {
            return;
        }
        client.commit(0, round << 32).unwrap();
        let (pause, mut ends) = (Duration::from_micros(random.u64(..20_000)), Vec::new());
        std::thread::scope(|scope| {
            scope.spawn(|| (std::thread::sleep(pause), server.signal(libc::SIGKILL)));
            let mut end = 0;
            while end < 48 * MIB {
                let most = random.choice([100, 5 * KIB, 100 * KIB]).unwrap();
                let len = random.usize(1..most);
                let pushed = client.push_write(START + end as u64, &known((round << 32) + end as u64, len));
                end += len;
                let Ok(ticket) = pushed.and_then(|_| client.push_commit(0, (round << 32) + end as u64))
                else {
                    break;
                };
                ends.push((ticket, end));
            }
        });
        while client.write(60 * MIB as u64, b"late").is_ok() {}
        acknowledged =
            ends.iter().rfind(|(ticket, _)| client.is_acknowledged(*ticket)).map_or(0, |&(_, end)| end);
        cut_short += u64::from(acknowledged > 0 && acknowledged < ends.last().unwrap().1);
    }
    panic!("only {cut_short} kills came in the middle of the work");
}

guest_tests! {
    fn devdax_survives_kills() {
        survives_kills(devdax(), TargetKind::DevDax);
    }

    fn a_dax_file_survives_kills() {
        survives_kills(fsdax().0, TargetKind::FsDax);
    }

    // Changing the namespace's mode takes seconds, so this test sorts next to the other of a DAX file.
    fn a_dax_file_is_mapped_synchronously_and_watched() {
        let file = fsdax();
        let target = Target::open(file.0).unwrap();
        let mappings = mappings();
        let own = mappings.iter().find(|mapping| mapping.range.len() as u64 == target.size() && mapping.flags.contains("sh"));
        assert!(own.unwrap().flags.contains("sf"), "the kernel shows no MAP_SYNC");
        assert!(target.is_durable(), "{:?}", target.durability_reason());
        drop(target);
        changes_are_noticed(file.0);
    }

    fn an_ordinary_file_survives_kills() {
        survives_kills(ordinary_file().0, TargetKind::File);
    }
}
