//! Auto traits are part of the API, and a new private field can take one away.

use megablock::{dma, gpu, pmem, rdma, storage};

#[test]
fn the_types_cross_threads() {
    fn shareable<T: Send + Sync + 'static>() {}
    fn sendable<T: Send + 'static>() {}
    shareable::<(megablock::Megablock, megablock::Stats, megablock::Counters, dma::Buffers)>();
    shareable::<(
        storage::DirectFile,
        storage::Request,
        storage::Completion,
        storage::PathCheck,
        storage::Error,
    )>();
    shareable::<(
        gpu::Gpu,
        gpu::GpuFile,
        gpu::DeviceBuf,
        gpu::PinnedPool,
        gpu::Request,
        gpu::Completion,
        gpu::Error,
    )>();
    shareable::<(rdma::Endpoint, rdma::Domain, rdma::Grant, rdma::ForeignBuf, rdma::Refused, rdma::Error)>();
    shareable::<(pmem::Target, pmem::Server, pmem::Error)>();
    sendable::<(storage::Queue, gpu::Stream, pmem::Client)>();
    sendable::<(rdma::Connection, rdma::Listener, rdma::Reader, rdma::Request, rdma::Completion)>();
}
