//! RDMA on Soft-RoCE. Both ends of each connection are in the guest.

#[cfg(feature = "cli")]
mod command;
mod connections;
mod failures;
#[cfg(feature = "gpu")]
mod gpu;
mod grants;
mod losses;
#[cfg(not(megablock_pretend))]
mod missing_hooks;
mod reader;
#[cfg(feature = "tokio")]
mod tasks;

use std::time::Duration;

use megablock::dma::{DmaBuf, DmaPool};
use megablock::rdma::{Connection, Endpoint, EndpointBuilder, Error, Listener, Request};

use crate::support::files::pool;
use crate::support::{MIB, is_readable};

pub const ADDRESS: &str = "192.0.2.1";
pub const LONG: Duration = Duration::from_secs(60);

pub struct Rig {
    pub pool: DmaPool,
    pub endpoint: Endpoint,
}

impl Rig {
    pub fn new() -> Self {
        Self::with(Endpoint::builder())
    }

    pub fn with(settings: EndpointBuilder) -> Self {
        let pool = pool(8 * MIB);
        Self { endpoint: settings.build(&pool).unwrap(), pool }
    }

    /// The side that connected, and the side that accepted.
    pub fn pair(&self) -> (Connection, Connection) {
        let mut listener = self.endpoint.listen((ADDRESS, 0)).unwrap();
        let address = listener.local_addr();
        std::thread::scope(|scope| {
            let accepted = scope.spawn(|| listener.accept(|_| Ok(())).unwrap());
            (self.endpoint.connect(address, b"").unwrap(), accepted.join().unwrap())
        })
    }

    pub fn filled(&self, len: usize, byte: u8) -> DmaBuf {
        let mut buf = self.pool.get(len).unwrap();
        buf.fill(byte);
        buf
    }

    pub fn assert_every_buffer_is_back(&self) {
        assert_eq!(self.pool.stats().in_use, 0);
    }
}

pub fn run(connection: &mut Connection, request: Request) -> Result<DmaBuf, Error> {
    connection.push(request);
    connection.wait().unwrap().into_buffer()
}

/// Waits until a request has reached the listener, and closes that without an answer.
pub fn close_on_a_request(listener: Listener) {
    assert!(is_readable(&listener, LONG.as_millis() as i32));
}

/// Makes a connection drop every packet without a word, as a host that has crashed does.
pub fn silence(connection: &Connection) {
    const STATE: i32 = 1;
    let reset = [0u32; 36];
    // SAFETY: the type is that of verbs.h, the pair is live, and the settings have their full size.
    unsafe {
        let verbs = libloading::Library::new("libibverbs.so.1").unwrap();
        let modify = verbs
            .get::<extern "C" fn(*mut std::ffi::c_void, *const u32, i32) -> i32>("ibv_modify_qp")
            .unwrap();
        assert_eq!(modify(connection.as_raw(), reset.as_ptr(), STATE), 0);
    }
}
