//! A GPU, a file of random bytes, and ways to look at both.

use std::path::PathBuf;

use megablock::gpu::{DeviceBuf, FileOptions, Gpu, GpuFile, PinnedPool, Policy};
use megablock::storage::DirectFile;

use crate::support::files::pool;
pub use crate::support::files::random_bytes;
use crate::support::{KIB, MIB};

pub const LEN: usize = MIB + 1234;

pub struct Rig {
    pub gpu: Gpu,
    pub pinned: PinnedPool,
    pub path: PathBuf,
    pub contents: Vec<u8>,
    _folder: tempfile::TempDir,
}

/// Skips the storage checks, which a build machine's disk seldom passes. The guest's tests cover them.
pub fn direct() -> FileOptions {
    GpuFile::options().skip_checks(true)
}

pub fn staged() -> FileOptions {
    GpuFile::options().policy(Policy::StagedOnly)
}

impl Rig {
    /// The GPU has short chunks, so that every transfer reuses its pipeline's slots.
    pub fn new() -> Self {
        Self::on(Gpu::builder().chunk_size(64 * KIB).depth(3).staging_pipelines(2).open(0).unwrap())
    }

    pub fn on(gpu: Gpu) -> Self {
        let parent = std::env::var_os("GPU_TEST_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").into());
        let (folder, contents) = (tempfile::tempdir_in(parent).unwrap(), random_bytes(1, LEN));
        let path = folder.path().join("file");
        std::fs::write(&path, &contents).unwrap();
        Self { pinned: gpu.pin(&pool(16 * MIB)).unwrap(), gpu, path, contents, _folder: folder }
    }

    pub fn open(&self) -> DirectFile {
        DirectFile::options().write(true).open(&self.path).unwrap()
    }

    pub fn file(&self, options: FileOptions) -> GpuFile {
        options.register(&self.gpu, &self.open()).unwrap()
    }

    pub fn upload(&self, bytes: &[u8]) -> DeviceBuf {
        let (device, mut host) =
            (self.gpu.alloc(bytes.len()).unwrap(), self.pinned.pool().get(bytes.len()).unwrap());
        host.copy_from_slice(bytes);
        self.pinned.upload(&host, &device).unwrap();
        device
    }

    pub fn download(&self, device: &DeviceBuf) -> Vec<u8> {
        let mut host = self.pinned.pool().get(device.len()).unwrap();
        self.pinned.download(device, &mut host).unwrap();
        host.to_vec()
    }

    pub fn on_disk(&self) -> Vec<u8> {
        std::fs::read(&self.path).unwrap()
    }
}
