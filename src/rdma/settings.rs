//! An endpoint's settings, and their limits.

use std::net::IpAddr;
use std::time::Duration;

/// The settings of an [`Endpoint`](super::Endpoint), which hold for all of its connections.
#[derive(Clone, Debug)]
#[must_use]
pub struct EndpointBuilder {
    pub(super) depth: usize,
    pub(super) timeout: Duration,
    pub(super) keepalive: Option<Duration>,
    pub(super) resolve_timeout: Duration,
    pub(super) ack_timeout: Option<Duration>,
    pub(super) retries: u8,
    pub(super) receive_retries: u8,
    pub(super) traffic_class: Option<u8>,
    pub(super) source: Option<IpAddr>,
    pub(super) relaxed_ordering: Option<bool>,
    #[cfg(megablock_pretend)]
    pub(super) overrides: Overrides,
}

/// What a test substitutes for the device's own capabilities and calls.
#[cfg(megablock_pretend)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Overrides {
    pub has_windows: Option<bool>,
    pub is_iwarp: Option<bool>,
    pub register_dma_buf: Option<super::abi::RegisterDmaBuf>,
}

impl Default for EndpointBuilder {
    fn default() -> Self {
        Self {
            depth: 128,
            timeout: Duration::from_secs(10),
            keepalive: Some(Duration::from_secs(2)),
            resolve_timeout: Duration::from_secs(2),
            ack_timeout: None,
            retries: 7,
            receive_retries: 7,
            traffic_class: None,
            source: None,
            relaxed_ordering: None,
            #[cfg(megablock_pretend)]
            overrides: Overrides::default(),
        }
    }
}

impl EndpointBuilder {
    /// How many operations, and how many receives, the device holds for a connection. The default is
    /// 128, and it is lowered to the device's limit. More may be pushed, and wait.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// How long a peer may take to accept, and operations to make no progress, before the connection
    /// fails. The default is 10 s. A batch shows progress only where it signals. A receive may wait for ever.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long a connection may be idle before an empty WRITE looks for a crashed host. The default
    /// is 2 s. It happens only during a call that polls or waits. On iWARP, TCP's own timeout applies.
    pub fn keepalive(self, keepalive: Option<Duration>) -> Self {
        Self { keepalive, ..self }
    }

    /// The time for finding a peer's address, and again for its route. The default is 2 s.
    pub fn resolve_timeout(self, resolve_timeout: Duration) -> Self {
        Self { resolve_timeout, ..self }
    }

    /// How long the device waits before it sends a packet again. It is rounded up to 4 µs times a
    /// power of two. By default the route decides.
    pub fn ack_timeout(self, timeout: Duration) -> Self {
        Self { ack_timeout: Some(timeout), ..self }
    }

    /// How often the device sends a packet again, from 0 to 7, the default.
    pub fn retries(self, retries: u8) -> Self {
        Self { retries, ..self }
    }

    /// How often a peer's message is tried again while this side has no receive, from 0 to 6. The
    /// default, 7, means until that peer's `timeout`. iWARP never tries again.
    pub fn receive_retries(self, receive_retries: u8) -> Self {
        Self { receive_retries, ..self }
    }

    /// The type-of-service byte, whose upper six bits are the DSCP.
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class), ..self }
    }

    /// The address that `connect` starts from, which picks the device. By default the route does.
    pub fn source(self, address: IpAddr) -> Self {
        Self { source: Some(address), ..self }
    }

    /// Whether the card may reorder its writes to memory. That is faster on some CPUs, and some firmware
    /// allows nothing else. Completions still follow their data, but a peer's WRITEs may land in any order.
    ///
    /// By default it is on for AMD EPYC, except for what a peer may WRITE; a card with memory windows also needs
    /// unlimited locked memory for that. It is never on for a durable target, nor before rdma-core 28.
    /// [`Domain::has_relaxed_ordering`](super::Domain::has_relaxed_ordering) tells.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub fn relaxed_ordering(self, is_relaxed: bool) -> Self {
        Self { relaxed_ordering: Some(is_relaxed), ..self }
    }

    /// How often a connection checks its timeout and its keepalive.
    pub(super) fn tick(&self) -> Duration {
        (self.timeout.min(self.keepalive.unwrap_or(Duration::MAX)) / 4)
            .clamp(Duration::from_millis(1), Duration::from_secs(1))
    }
}
