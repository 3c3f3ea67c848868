//! An endpoint's settings, and their limits.

use std::net::IpAddr;
use std::time::Duration;

use super::{Endpoint, Error};
use crate::dma::DmaPool;

/// The settings of an [`Endpoint`], which hold for all of its connections.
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
    pub(super) device_override: Option<DeviceOverride>,
}

/// The capabilities that a test substitutes for those that the device reports.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceOverride {
    pub has_windows: bool,
    pub is_iwarp: bool,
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
            device_override: None,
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

    /// For the crate's own tests: treats the device as if it had windows, or spoke iWARP.
    ///
    /// # Safety
    ///
    /// With windows on Soft-RoCE, no peer reaches past its grant.
    #[doc(hidden)]
    #[allow(unsafe_code, reason = "passes a duty on to the caller")]
    pub unsafe fn __pretend(self, has_windows: bool, is_iwarp: bool) -> Self {
        Self { device_override: Some(DeviceOverride { has_windows, is_iwarp }), ..self }
    }

    /// Makes an endpoint for this pool's buffers. A device gets to know the pool on its first use.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, the libraries are missing, or there is no device.
    pub fn build(&self, pool: &DmaPool) -> Result<Endpoint, Error> {
        const LONGEST: Duration = Duration::from_secs(365 * 86_400);
        let times = [self.timeout, self.resolve_timeout, self.keepalive.unwrap_or(LONGEST)];
        if self.depth == 0
            || self.retries.max(self.receive_retries) > 7
            || times.iter().any(Duration::is_zero)
        {
            return Err(Error::invalid(
                "make an endpoint",
                "choose a depth and times above 0, and retries up to 7",
            ));
        }
        super::devices()?;
        let (timeout, resolve_timeout) = (self.timeout.min(LONGEST), self.resolve_timeout.min(LONGEST));
        Ok(Endpoint::with(Self { timeout, resolve_timeout, ..self.clone() }, pool))
    }

    /// How often a connection checks its timeout and its keepalive.
    pub(super) fn tick(&self) -> Duration {
        (self.timeout.min(self.keepalive.unwrap_or(Duration::MAX)) / 4)
            .clamp(Duration::from_millis(1), Duration::from_secs(1))
    }
}
