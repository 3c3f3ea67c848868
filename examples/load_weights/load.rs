//! Loads a model's tensors with scatter reads: each into GPU memory of its own, or all into a pool.

use std::collections::BTreeMap;

use megablock::dma::{DmaPool, FrozenBuf};
use megablock::gpu::{self, DeviceBuf, FileOptions, Gpu};
use megablock::storage;

use super::checkpoint::{Result, Shard, Tensor};

/// What kernels expect of a tensor's address. Both vendors' allocations have it.
pub const TENSOR_ALIGNMENT: u64 = 256;
/// One call reads about this much, so that there is progress to show.
const STEP: u64 = 256 << 20;
/// A pool's buffer has at most 1 GiB, so a longer tensor comes to the host in parts.
const MAX_PART: usize = 512 << 20;

pub struct Loaded<Memory, Transfer> {
    pub tensors: BTreeMap<String, Memory>,
    pub transfer: Transfer,
    pub disk_bytes: u64,
}

fn steps(shard: &Shard) -> impl Iterator<Item = &[Tensor]> {
    shard.tensors.chunk_by(|one, next| one.range.start / STEP == next.range.start / STEP)
}

/// A read is short only if the file has been cut since its header was checked.
fn check_whole(tensor: &Tensor, bytes: usize) -> Result<()> {
    if bytes == tensor.len() {
        Ok(())
    } else {
        Err(format!("cannot load {}: its file has been cut", tensor.name).into())
    }
}

pub fn to_gpu(
    shards: &[Shard],
    gpu: &Gpu,
    options: &FileOptions,
    mut progress: impl FnMut(u64),
) -> Result<Loaded<DeviceBuf, gpu::Transfer>> {
    let mut loaded = Loaded { tensors: BTreeMap::new(), transfer: gpu::Transfer::default(), disk_bytes: 0 };
    for shard in shards {
        let file = options.register(gpu, &shard.file)?;
        for step in steps(shard) {
            let parts = step.iter().map(|tensor| Ok((tensor.range.start, gpu.alloc(tensor.len())?)));
            let parts = parts.collect::<Result<Vec<_>>>()?;
            let read = file.read_scatter(&parts)?;
            for ((tensor, (_, buf)), transfer) in step.iter().zip(parts).zip(read.transfers) {
                check_whole(tensor, transfer.bytes)?;
                assert!(buf.address().is_multiple_of(TENSOR_ALIGNMENT), "{buf:?} is not aligned");
                progress(transfer.bytes as u64);
                loaded.transfer += transfer;
                loaded.tensors.insert(tensor.name.clone(), buf);
            }
            loaded.disk_bytes += read.disk_bytes;
        }
    }
    Ok(loaded)
}

/// A pool for the model. It grows if the ends of its regions go unused.
pub fn pool_for(shards: &[Shard]) -> Result<DmaPool> {
    let bytes: usize = shards.iter().flat_map(|shard| &shard.tensors).map(Tensor::len).sum();
    Ok(DmaPool::builder()
        .capacity(bytes + bytes / 256 + (1 << 20))
        .max_capacity(usize::MAX)
        .lock(false)
        .build()?)
}

/// The tensors are slices of what was read, so their addresses are aligned only as their offsets are.
pub fn to_host(
    shards: &[Shard],
    pool: &DmaPool,
    mut progress: impl FnMut(u64),
) -> Result<Loaded<Vec<FrozenBuf>, storage::Transfer>> {
    let mut loaded =
        Loaded { tensors: BTreeMap::new(), transfer: storage::Transfer::default(), disk_bytes: 0 };
    for (shard, step) in shards.iter().flat_map(|shard| steps(shard).map(move |step| (shard, step))) {
        let parts = step.iter().flat_map(|Tensor { range, .. }| {
            range.clone().step_by(MAX_PART).map(|start| start..range.end.min(start + MAX_PART as u64))
        });
        let read = shard.file.read_scatter(pool, &Vec::from_iter(parts))?;
        loaded.transfer += read.total();
        loaded.disk_bytes += read.disk_bytes;
        let mut bufs = read.bufs.into_iter();
        for tensor in step {
            let parts = Vec::from_iter(bufs.by_ref().take(tensor.len().div_ceil(MAX_PART)));
            check_whole(tensor, parts.iter().map(|part| part.len()).sum())?;
            progress(tensor.len() as u64);
            loaded.tensors.insert(tensor.name.clone(), parts);
        }
    }
    Ok(loaded)
}
