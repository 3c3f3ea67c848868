//! The registration of a GPU allocation's whole pages, by dma-buf.
//!
//! The allocation itself owns it, and closes it before it is freed. So it is made once for each domain, and
//! cannot go stale.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use crate::gpu::DeviceBuf;
use crate::rdma::mr::{Mr, Pd};
use crate::rdma::{Domain, Error, ErrorKind, abi};
use crate::sys::memory::page_size;

/// What an allocation keeps for one domain. A refusal for good is kept too, so that it is not asked for again.
struct Registration {
    pd: Arc<Pd>,
    mr: Result<Mr, Error>,
}

/// The part of a buffer that the card can write.
pub(super) struct Reach {
    /// Within the buffer. It is not empty.
    pub range: Range<usize>,
    /// The card's address of its start, and the `lkey`.
    pub address: u64,
    pub key: u32,
}

/// Why a read stages the bytes that lie outside its `Reach`.
pub(super) fn outside_whole_pages() -> Error {
    let problem = format_args!(
        "a dma-buf has only an allocation's whole pages; allocate a multiple of {} bytes",
        page_size()
    );
    Error::new(ErrorKind::Unsupported, "reach the ends of a GPU buffer", problem)
}

fn register(domain: &Domain, pages: &DeviceBuf) -> Result<Mr, Error> {
    let export = crate::rdma::foreign::export(pages)?;
    Mr::of_dma_buf(domain.pd(), export.fd.as_fd(), export.offset, pages.len(), abi::IBV_ACCESS_LOCAL_WRITE)
}

/// The error says why the card can write none of the buffer.
pub(super) fn reach(domain: &Domain, buf: &DeviceBuf) -> Result<Reach, Error> {
    if domain.device().is_iwarp {
        let problem =
            "on iWARP each READ would need a registration of its own; to pay that, use push_foreign";
        return Err(Error::new(ErrorKind::Unsupported, "read into GPU memory by dma-buf", problem));
    }
    let (whole, page) = (buf.allocation(), page_size() as u64);
    let pages = whole.address().next_multiple_of(page)..(whole.address() + whole.len() as u64) / page * page;
    let (start, end) = (buf.address().max(pages.start), (buf.address() + buf.len() as u64).min(pages.end));
    if start >= end {
        return Err(outside_whole_pages());
    }
    let reach_by = |mr: &Result<Mr, Error>| {
        let mr = mr.as_ref().map_err(Error::clone)?;
        let range = (start - buf.address()) as usize..(end - buf.address()) as usize;
        Ok(Reach { range, address: mr.remote.address() + (start - pages.start), key: mr.local_key })
    };
    let mut attachments = buf.attachments();
    let mut registrations =
        attachments.iter().filter_map(|attachment| attachment.downcast_ref::<Registration>());
    if let Some(known) = registrations.find(|known| Arc::ptr_eq(&known.pd, domain.pd())) {
        return reach_by(&known.mr);
    }
    let mr = register(
        domain,
        &whole.slice((pages.start - whole.address()) as usize..(pages.end - whole.address()) as usize)?,
    );
    let reach = reach_by(&mr);
    if mr.as_ref().err().is_none_or(|error| error.kind() != ErrorKind::Limit) {
        attachments.push(Box::new(Registration { pd: Arc::clone(domain.pd()), mr }));
    }
    reach
}
