//! `tests/guest/test` kills the whole guest during `before`, and runs `after` on the same memory file.

use megablock::pmem::{Method, Server};

use super::{DEVDAX, connect, devdax, known, read, serve};
use crate::support::eventually;

const START: u64 = 4096;
const RECORD: usize = 10_007;
/// No other test leaves this part of the pattern there.
const SEED: u64 = 0xC07 << 40;

guest_tests! {
    fn before() {
        let server = serve(Server::builder(), devdax());
        let mut client = connect(&server, Method::Rpc);
        for at in (0..client.size() / 2).step_by(RECORD) {
            client.push_write(START + at, &known(SEED + at, RECORD)).unwrap();
            client.commit(0, at + RECORD as u64).unwrap();
            println!("\nacknowledged {} bytes", at + RECORD as u64);
        }
        panic!("the power was never cut; run tests/guest/test with no filter");
    }

    fn after() {
        let acknowledged: usize = std::env::var("ACKNOWLEDGED").expect("run tests/guest/test with no filter").parse().unwrap();
        eventually("the device is back", || std::fs::exists(DEVDAX).unwrap());
        let server = serve(Server::builder(), DEVDAX);
        let mut client = connect(&server, Method::Rpc);
        let committed = usize::from_le_bytes(read(&mut client, 0, 8).try_into().unwrap());
        assert!(acknowledged > 0 && committed >= acknowledged && committed % RECORD == 0, "{committed} after {acknowledged}");
        assert!(read(&mut client, START, committed) == known(SEED, committed));
    }
}
