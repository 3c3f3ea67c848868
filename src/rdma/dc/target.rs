//! A DC target, and its address.
#![allow(unsafe_code, reason = "calls verbs")]

use std::fmt;
use std::hash::{BuildHasher, RandomState};

use super::port::{DcPath, DcQp, Port};
use crate::rdma::abi::{self, DcInitAttr, QpInitAttrEx, SrqInitAttr};
use crate::rdma::cq::Cq;
use crate::rdma::error::made;
use crate::rdma::raw::Raw;
use crate::rdma::{Connection, Error};

/// Where a [`DcTarget`] is, and its access key. Send it to the reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct DcAddress {
    pub(super) gid: [u64; 2],
    pub(super) key: u64,
    pub(super) number: u32,
    pub(super) lid: u16,
}

impl DcAddress {
    /// The GID, and then the key, the number and the LID, each little-endian.
    #[must_use]
    pub fn to_bytes(&self) -> Vec<u8> {
        let [high, low] = self.gid.map(u64::to_ne_bytes);
        let parts =
            [&high[..], &low, &self.key.to_le_bytes(), &self.number.to_le_bytes(), &self.lid.to_le_bytes()];
        parts.concat()
    }

    /// Reads what `to_bytes` wrote.
    ///
    /// # Errors
    ///
    /// If the bytes are not of that form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let (&[high, low, key], &[a, b, c, d, e, f]) = bytes.as_chunks::<8>() else {
            return Err(Error::invalid(
                "read a peer's DC address",
                format_args!("these {} bytes are not one", bytes.len()),
            ));
        };
        let gid = [high, low].map(u64::from_ne_bytes);
        Ok(Self {
            gid,
            key: u64::from_le_bytes(key),
            number: u32::from_le_bytes([a, b, c, d]),
            lid: u16::from_le_bytes([e, f]),
        })
    }
}

/// A target must have a receive queue, though READs never use it.
struct Srq(Raw<std::ffi::c_void>, Cq);

impl Drop for Srq {
    fn drop(&mut self) {
        let libraries = self.1.domain.pd().device.libraries;
        // SAFETY: the queue is ours, and its target has gone.
        (!libraries.is_forked()).then(|| unsafe { (libraries.verbs.destroy_srq)(self.0.0) });
    }
}

/// Lets DC initiators READ what [`Domain::grant`](crate::rdma::Domain::grant) has opened. One serves
/// any number of them. **It has not run on real hardware.**
pub struct DcTarget {
    address: DcAddress,
    _qp: DcQp,
    _srq: Srq,
}

impl DcTarget {
    /// Makes a target on a connection's port and domain.
    ///
    /// # Errors
    ///
    /// Unless that is an mlx5 device, with an address at the path's GID index.
    pub fn new(connection: &Connection, path: DcPath) -> Result<Self, Error> {
        let port = Port::of(connection, path)?;
        let (cq, mut sizes) =
            (Cq::new(&port.domain, 1)?, SrqInitAttr { max_wr: 1, max_sge: 1, ..SrqInitAttr::default() });
        // SAFETY: the domain and the sizes are live.
        let raw = unsafe {
            (port.domain.pd().device.libraries.verbs.create_srq)(port.domain.as_raw(), &raw mut sizes)
        };
        let (srq, key) =
            (Srq(made(raw, "create a shared receive queue")?, cq), RandomState::new().hash_one(0));
        let dc = DcInitAttr { dc_type: abi::MLX5DV_DCTYPE_DCT, access_key: key, ..DcInitAttr::default() };
        let (ready, mask) = port.ready_step()?;
        let basics = QpInitAttrEx { srq: srq.0.0, ..QpInitAttrEx::default() };
        // SAFETY: the target drops the pair before its queues. The number is set once the pair is ready.
        let (number, qp) = unsafe {
            let qp = port.create_qp(&srq.1, basics, dc, &[(ready, mask | abi::IBV_QP_MIN_RNR_TIMER)])?;
            (qp.raw.map_or(0, |raw| (*raw.0).qp_num), qp)
        };
        Ok(Self {
            address: DcAddress { gid: port.gid()?, key, number, lid: port.state.lid },
            _qp: qp,
            _srq: srq,
        })
    }

    /// What the reader needs for [`Reader::add_dc`](crate::rdma::Reader::add_dc).
    #[must_use]
    pub fn address(&self) -> DcAddress {
        self.address
    }
}

impl fmt::Debug for DcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DcTarget").field(&self.address.number).finish()
    }
}
