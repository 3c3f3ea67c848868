//! What the running kernel offers for direct routes.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;

use super::rules::{Judgement, Vendor};
use crate::dma::sysfs;

const SYMBOLS: &str = "proc/kallsyms";
/// The bit of a KFD node's `capability` that `amdgpu` sets once it has set the direct route up.
const KFD_DIRECT_ROUTE: u64 = 0x40;

/// The kernel's part of a direct route. `None` means that it could not be found out.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct KernelSupport {
    /// Whether it was built with `CONFIG_PCI_P2PDMA=y`.
    pub p2pdma: Option<bool>,
    /// The file that says so.
    pub p2pdma_source: Option<PathBuf>,
    /// Whether NVIDIA's `nvidia-fs` module is loaded.
    pub nvidia_fs: bool,
    /// Whether the `amdgpu` driver has its call for files, `kfd_ais_rw_file`.
    pub amdgpu_files: Option<bool>,
    /// Whether `amdgpu` has turned the direct route on for any GPU.
    pub amdgpu_enabled: Option<bool>,
    /// Whether direct I/O takes a program's P2PDMA pages, as from Linux 6.2 or with a backport.
    pub p2pdma_direct_io: bool,
    /// Whether NVIDIA's driver was loaded with the two registry keys that P2PDMA needs on x86.
    pub nvidia_static_bar: Option<bool>,
    /// Whether the `nvme` driver has the patch that `nvidia-fs` needs.
    pub nvme_patched: Option<bool>,
    /// The same of the `nvme-rdma` driver.
    pub nvme_rdma_patched: Option<bool>,
}

/// Whether any line matches, or `None` if the file is empty or cannot be read to its end.
fn has_line(file: impl Read, matches: impl Fn(&[u8]) -> bool) -> Option<bool> {
    let mut answer = None;
    for line in BufReader::new(file).split(b'\n') {
        if matches(&line.ok()?) {
            return Some(true);
        }
        answer = Some(false);
    }
    answer
}

/// Whether each of these symbols is there. One pass finds all, since the kernel is slow to list them.
fn has_symbols<const N: usize>(root: &Path, wanted: [&str; N]) -> [Option<bool>; N] {
    let mut found = [None; N];
    for line in fs::read(root.join(SYMBOLS)).unwrap_or_default().split(|&byte| byte == b'\n') {
        let Some(name) = line.split(u8::is_ascii_whitespace).nth(2) else { continue };
        for (found, wanted) in found.iter_mut().zip(wanted) {
            *found = (*found).max(Some(name == wanted.as_bytes()));
        }
    }
    found
}

fn amdgpu_enabled(root: &Path) -> Option<bool> {
    let of_node = |node: &PathBuf| {
        let text = sysfs::text(node, "properties")?;
        let number = |key| text.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok());
        // A node without SIMD units is a CPU.
        (number("simd_count ")? > 0).then_some(number("capability ")? & KFD_DIRECT_ROUTE != 0)
    };
    sysfs::entries(&root.join("sys/class/kfd/kfd/topology/nodes")).iter().filter_map(of_node).max()
}

fn nvidia_static_bar(root: &Path) -> Option<bool> {
    let text = fs::read_to_string(root.join("proc/driver/nvidia/params")).ok()?.to_ascii_lowercase();
    let is_on = |key| {
        let mut values = text.split(['"', ';']).filter_map(|pair| pair.trim().strip_prefix(key));
        values.any(|value| !value.trim_start_matches(['0', 'x']).is_empty())
    };
    Some(is_on("rmforcestaticbar1=") && is_on("rmforcedisableiomapwc="))
}

impl KernelSupport {
    /// Reads the kernel's configuration, or its symbols where that is not at hand.
    #[must_use]
    pub fn read() -> Self {
        let system = nix::sys::utsname::uname().map(|name| name.release().to_string_lossy().into_owned());
        Self::under("/".as_ref(), &system.unwrap_or_default())
    }

    pub(super) fn under(root: &Path, release: &str) -> Self {
        let [p2pdma_symbol, user_pages, amdgpu_files, nvme_v1, nvme_v2, nvme_rdma_patched] = has_symbols(
            root,
            [
                "pci_p2pdma_add_resource",
                "p2pdma_pgmap_ops",
                "kfd_ais_rw_file",
                "nvme_v1_register_nvfs_dma_ops",
                "nvme_v2_register_nvfs_dma_ops",
                "nvme_rdma_v1_register_nvfs_dma_ops",
            ],
        );
        let is_set = |line: &[u8]| line == b"CONFIG_PCI_P2PDMA=y";
        let ask = |name: &str| match name {
            SYMBOLS => p2pdma_symbol,
            _ if name.ends_with(".gz") => has_line(GzDecoder::new(File::open(root.join(name)).ok()?), is_set),
            _ => has_line(File::open(root.join(name)).ok()?, is_set),
        };
        let (boot, build) =
            (format!("boot/config-{release}"), format!("lib/modules/{release}/build/.config"));
        let sources = [&boot, &build, "proc/config.gz", SYMBOLS];
        let (p2pdma, p2pdma_source) =
            sources.into_iter().find_map(|name| Some((ask(name)?, root.join(name)))).unzip();
        let version = release.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
        Self {
            p2pdma,
            p2pdma_source,
            nvidia_fs: root.join("proc/driver/nvidia-fs").exists(),
            amdgpu_files,
            amdgpu_enabled: amdgpu_enabled(root),
            p2pdma_direct_io: version.ge([6, 2]) || user_pages == Some(true),
            nvidia_static_bar: nvidia_static_bar(root),
            nvme_patched: nvme_v1.max(nvme_v2),
            nvme_rdma_patched,
        }
    }

    pub(crate) fn nvidia_fs_serves_nvme(&self) -> bool {
        self.nvidia_fs && self.nvme_patched != Some(false)
    }

    pub(crate) fn nvidia_fs_serves(&self, storage: &Judgement) -> bool {
        self.nvidia_fs
            && (!storage.has_local_nvme || self.nvidia_fs_serves_nvme())
            && (!storage.has_nvme_over_rdma || self.nvme_rdma_patched != Some(false))
    }

    /// Why this kernel gives the vendor no direct route to the storage that was judged, if so.
    #[must_use]
    pub fn obstacle(&self, vendor: Vendor, storage: &Judgement) -> Option<&'static str> {
        Some(match (vendor, self.p2pdma) {
            (Vendor::Nvidia, _) if self.nvidia_fs_serves(storage) => return None,
            (Vendor::Nvidia, p2pdma)
                if self.nvidia_fs && (storage.needs_nvidia_fs || p2pdma == Some(false)) =>
            {
                "nvidia-fs is loaded, but the NVMe driver lacks its patch; install that of DOCA or MLNX_OFED"
            }
            (Vendor::Nvidia, _) if storage.needs_nvidia_fs => {
                "this storage needs the nvidia-fs module; load it"
            }
            (Vendor::Nvidia, Some(false)) => {
                "the kernel has neither CONFIG_PCI_P2PDMA nor nvidia-fs; load that module"
            }
            (_, Some(false)) => "the kernel lacks CONFIG_PCI_P2PDMA; boot one that has it",
            (_, None) => "the kernel's configuration cannot be read; mount /proc or /boot",
            (Vendor::Amd, _) if self.amdgpu_files == Some(false) => {
                "the kernel lacks kfd_ais_rw_file; install the amdgpu driver of a ROCm that has hipFile"
            }
            (Vendor::Amd, _) if self.amdgpu_enabled == Some(false) => {
                "amdgpu has the route off, as in a virtual machine, on SR-IOV and on an APU; else enable a large BAR, \
                 or upgrade a driver that is too old to say that the route is on"
            }
            (Vendor::Nvidia, _) if !self.p2pdma_direct_io => {
                "P2PDMA needs Linux 6.2; upgrade, or use nvidia-fs with a patched NVMe driver"
            }
            (Vendor::Nvidia, _) if cfg!(target_arch = "x86_64") && self.nvidia_static_bar == Some(false) => {
                "P2PDMA needs a static BAR; load nvidia with NVreg_RegistryDwords=RMForceStaticBar1=1;RmForceDisableIomapWC=1"
            }
            _ => return None,
        })
    }
}
