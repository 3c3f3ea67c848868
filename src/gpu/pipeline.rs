//! The pinned memory that transfers are staged through, and how threads share it.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::order::{Event, RawStream};
use super::runtime::Context;
use super::{Error, GpuBuilder, PinnedPool};
use crate::dma::{self, DmaPool};
use crate::storage::Queue;

/// The most chunks that a pipeline has under way, however short they are.
pub(super) const MAX_CHUNKS: usize = 256;

/// The disk queue, GPU stream and pinned memory that one blocking call stages through.
pub(super) struct StagingPipeline {
    pub queue: Queue,
    pub stream: RawStream,
    pub spare_events: Vec<Event>,
    pub pinned: PinnedPool,
}

#[derive(Default)]
struct PoolState {
    idle: Vec<StagingPipeline>,
    busy: usize,
}

pub(super) struct PipelinePool {
    context: Arc<Context>,
    settings: GpuBuilder,
    state: Mutex<PoolState>,
    freed: Condvar,
}

/// Counts one pipeline as busy. Dropping it lowers the count, so a panic cannot leak a place.
struct Checkout<'a> {
    pool: &'a PipelinePool,
    /// The pipeline to put back. It stays `None` unless the work succeeds.
    reusable: Option<StagingPipeline>,
}

impl Drop for Checkout<'_> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.idle.extend(self.reusable.take());
        state.busy -= 1;
        self.pool.freed.notify_one();
    }
}

impl PipelinePool {
    pub fn new(context: &Arc<Context>, settings: GpuBuilder) -> Self {
        Self { context: Arc::clone(context), settings, state: Mutex::default(), freed: Condvar::new() }
    }

    pub fn chunk_size(&self) -> usize {
        self.settings.chunk_size
    }

    pub fn depth(&self) -> usize {
        self.settings.depth
    }

    /// Makes a pipeline's pinned memory and disk queue. The GPU's pin keeps the memory resident, so
    /// neither `mlock` nor io_uring pins it again.
    pub fn new_staging(&self) -> Result<(PinnedPool, Queue), Error> {
        let builder = DmaPool::builder().capacity(self.chunk_size() * self.depth()).lock(false);
        let pool = match builder.clone().node_of(&self.context.info.pci_address).build() {
            Err(
                dma::Error::NoSuchDevice { .. } | dma::Error::NoSuchNode { .. } | dma::Error::NoPages { .. },
            ) => builder.build(),
            built => built,
        }?;
        let queue = Queue::builder().depth(MAX_CHUNKS).fixed_buffers(false).build(&pool)?;
        Ok((PinnedPool::new(&self.context, &pool)?, queue))
    }

    fn new_pipeline(&self) -> Result<StagingPipeline, Error> {
        let (pinned, queue) = self.new_staging()?;
        Ok(StagingPipeline {
            queue,
            stream: RawStream::new(&self.context)?,
            spare_events: Vec::new(),
            pinned,
        })
    }

    /// Waits for a free pipeline and runs `work` on it. If `work` fails, the pipeline is dropped.
    pub fn with_one(
        &self,
        work: impl FnOnce(&mut StagingPipeline) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut state = self.state.lock();
        self.freed.wait_while(&mut state, |state| state.busy >= self.settings.staging_pipelines);
        state.busy += 1;
        let idle = state.idle.pop();
        drop(state);
        let mut checkout = Checkout { pool: self, reusable: None };
        let mut pipeline = idle.map_or_else(|| self.new_pipeline(), Ok)?;
        work(&mut pipeline).map(|()| checkout.reusable = Some(pipeline))
    }
}
