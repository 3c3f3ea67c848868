//! Each vendor's rules for a direct route. They look at nothing but the facts that they are given.

use std::fmt::{self, Display, Formatter};

use super::layer::{Layer, LayerKind, PLAIN, SOME_RAID};
use super::mounts::FileSystem;
use super::{PathCheck, PathKind};

/// `amdgpu` follows a device-mapper volume to this many members, and through this many more below it.
const MAX_MAPPER_MEMBERS: usize = 16;
const MAX_MAPPER_NESTING: usize = 4;

/// A maker of GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// CUDA and cuFile.
    Nvidia,
    /// HIP and hipFile.
    Amd,
}

impl Vendor {
    /// Every vendor, in the order in which they are tried.
    pub const ALL: &[Self] = &[Self::Nvidia, Self::Amd];
}

impl Display for Vendor {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Nvidia { "NVIDIA" } else { "AMD" })
    }
}

/// Whether storage has a direct route to a GPU. The worse verdict is the greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// The storage has a direct route.
    Direct,
    /// Nothing rules it out, but something could not be examined.
    Unverified,
    /// Data must pass through host memory.
    Fallback,
}

impl Display for Verdict {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Direct => "direct",
            Self::Unverified => "unverified",
            Self::Fallback => "fallback",
        })
    }
}

/// What one layer, or a file system, means for the route.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Finding {
    /// The best verdict that it allows.
    pub verdict: Verdict,
    /// Why, and what to change.
    pub reason: String,
}

/// A vendor's verdict on a stack and its file system. The kernel and the GPU are judged apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Judgement {
    /// The worst verdict of any part.
    pub verdict: Verdict,
    /// What stands in the way, the worst first. It is empty for a direct route.
    pub reasons: Vec<String>,
    /// Whether only the `nvidia-fs` module serves this storage, and P2PDMA does not.
    pub needs_nvidia_fs: bool,
    /// The major and minor version of the first hipFile that serves this storage, unless any does.
    pub needs_hipfile: Option<(u32, u32)>,
    pub(super) has_local_nvme: bool,
    pub(super) has_nvme_over_rdma: bool,
}

fn fallback(reason: impl Into<String>) -> Option<Finding> {
    Some(Finding { verdict: Verdict::Fallback, reason: reason.into() })
}

fn unverified(reason: impl Into<String>) -> Option<Finding> {
    Some(Finding { verdict: Verdict::Unverified, reason: reason.into() })
}

/// Variants such as `raid10_near` and `raid0_meta` count as their level.
fn judge_level(level: &str) -> Option<Finding> {
    match level.split('_').next().unwrap_or(level) {
        "linear" | "striped" | "raid0" | "raid1" | "raid10" | PLAIN => None,
        SOME_RAID => unverified("only root can read its RAID level; check as root"),
        "raid4" | "raid5" | "raid6" => fallback("the CPU must compute its parity; use RAID 0, 1 or 10"),
        _ => fallback("only linear, striped and RAID 0, 1 or 10 volumes pass the route on"),
    }
}

impl Layer {
    /// What this layer itself does to the route, whatever its members do. `None` means no harm.
    #[must_use]
    pub fn finding(&self, vendor: Vendor) -> Option<Finding> {
        let is_nvidia = vendor == Vendor::Nvidia;
        let serves = |transport: &String| transport == "pcie" || (is_nvidia && transport == "rdma");
        let fabrics = if is_nvidia { "cuFile needs PCIe or RDMA" } else { "hipFile needs a local NVMe disk" };
        match &self.kind {
            LayerKind::Unreadable { problem } => unverified(problem),
            LayerKind::Nvme { transport } if serves(transport) => None,
            LayerKind::Nvme { .. } => fallback(fabrics),
            LayerKind::NvmeMultipath { transports } if !transports.iter().all(serves) => fallback(fabrics),
            LayerKind::NvmeMultipath { transports } if is_nvidia && !transports.is_empty() => None,
            LayerKind::NvmeMultipath { .. } => {
                fallback("multipath hides the disk; boot with nvme_core.multipath=N")
            }
            LayerKind::Other { .. } => fallback("it is not an NVMe disk"),
            LayerKind::Mapper { targets } if targets.iter().any(|target| target == "crypt") => {
                fallback("the CPU must encrypt the data")
            }
            LayerKind::Mapper { .. } | LayerKind::Lvm { .. } if is_nvidia => {
                fallback("cuFile takes no device-mapper volume; use the disk itself, or MD RAID 0")
            }
            LayerKind::Mapper { .. } => fallback("of device-mapper's volumes, only LVM's pass the route on"),
            LayerKind::Md { level } if is_nvidia && matches!(&**level, "raid1" | "raid10") => {
                unverified("only recent releases of cuFile take this level; ask gdscheck")
            }
            LayerKind::Md { level } if is_nvidia && level == "linear" => {
                fallback("cuFile takes RAID 0 instead")
            }
            _ if self.members.is_empty() => fallback("it has no disk below it"),
            LayerKind::Md { level } => judge_level(level),
            LayerKind::Lvm { .. } if self.members.len() > MAX_MAPPER_MEMBERS => {
                fallback(format!("amdgpu takes a volume of at most {MAX_MAPPER_MEMBERS} members; use fewer"))
            }
            LayerKind::Lvm { .. } if self.mapper_nesting() > MAX_MAPPER_NESTING => {
                fallback(format!("amdgpu follows at most {MAX_MAPPER_NESTING} nested volumes; stack fewer"))
            }
            LayerKind::Lvm { segments } => segments
                .iter()
                .filter_map(|segment| judge_level(segment))
                .max_by_key(|finding| finding.verdict),
            LayerKind::Partition => None,
        }
    }

    fn and_below(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.members.iter().flat_map(Self::and_below)).collect()
    }

    /// The longest unbroken chain of device-mapper devices below this one.
    fn mapper_nesting(&self) -> usize {
        let is_mapper =
            |layer: &&Self| matches!(layer.kind, LayerKind::Lvm { .. } | LayerKind::Mapper { .. });
        self.members.iter().filter(is_mapper).map(|member| 1 + member.mapper_nesting()).max().unwrap_or(0)
    }

    fn needs_hipfile(&self) -> Option<(u32, u32)> {
        match &self.kind {
            LayerKind::Lvm { segments } if !segments.iter().any(|segment| segment.starts_with("raid")) => {
                Some((0, 4))
            }
            LayerKind::Lvm { .. } | LayerKind::Md { .. } => Some((0, 7)),
            _ => None,
        }
    }

    fn is_nvme_over(&self, wanted: &str) -> bool {
        match &self.kind {
            LayerKind::Nvme { transport } => transport == wanted,
            LayerKind::NvmeMultipath { transports } => transports.iter().any(|transport| transport == wanted),
            _ => false,
        }
    }

    fn suits_nvidias_p2pdma(&self) -> bool {
        matches!(&self.kind, LayerKind::Nvme { transport } if transport == "pcie")
            || self.kind == LayerKind::Partition
    }
}

impl FileSystem {
    fn is_served_by_nvidia_fs(&self) -> bool {
        match &*self.name {
            "nfs" | "nfs4" => self.option("proto").is_some_and(|transport| transport.starts_with("rdma")),
            name => matches!(name, "lustre" | "wekafs" | "gpfs" | "beegfs"),
        }
    }

    /// What this file system does to the route, whatever its disks do. `None` means no harm.
    #[must_use]
    pub fn finding(&self, vendor: Vendor) -> Option<Finding> {
        match (&*self.name, self.option("data")) {
            ("xfs", _) if self.option("rtdev").is_some() => {
                unverified("files may lie on its realtime device")
            }
            ("xfs", _) => None,
            ("ext4", _) if self.mount_point.is_none() => {
                unverified("its journal mode is unknown; mount /proc")
            }
            ("ext4", None | Some("ordered")) if vendor == Vendor::Nvidia && !self.lists_ordered => {
                fallback("cuFile looks for data=ordered in the mount table; spell it out when mounting")
            }
            ("ext4", None | Some("ordered")) => None,
            ("ext4", Some(mode)) => fallback(format!("it has data={mode}; mount it with data=ordered")),
            _ if vendor == Vendor::Nvidia && self.is_served_by_nvidia_fs() => None,
            ("overlay", _) => fallback("use xfs or ext4; in a container, mount a volume"),
            _ => fallback("use xfs, ext4 or a block device"),
        }
    }
}

impl PathCheck {
    /// Applies a vendor's rules: those of hipFile for AMD, and of cuFile for NVIDIA.
    #[must_use]
    pub fn judge(&self, vendor: Vendor) -> Judgement {
        let about = |subject: &dyn Display, finding: Option<Finding>| {
            finding.map(|finding| (finding.verdict, format!("{subject}: {}", finding.reason)))
        };
        let is_remote = self.file_system.as_ref().is_some_and(FileSystem::is_served_by_nvidia_fs);
        let of_system =
            self.file_system.as_ref().and_then(|system| about(&system.name, system.finding(vendor)));
        let of_path = if self.kind == PathKind::Other {
            fallback("it is neither a regular file, a directory nor a block device")
        } else if self.direct_io == Some(false) {
            fallback("it has no direct I/O")
        } else if self.stack.is_none() && of_system.is_none() && !is_remote {
            fallback("it lies on no block device")
        } else {
            None
        };
        let layers = self.stack.as_ref().map(Layer::and_below).unwrap_or_default();
        let of_layers = layers.iter().filter_map(|layer| about(layer, layer.finding(vendor)));
        let mut found: Vec<_> =
            of_system.into_iter().chain(about(&self.path.display(), of_path)).chain(of_layers).collect();
        found.sort_by_key(|(verdict, _)| std::cmp::Reverse(*verdict));
        let verdict = found.first().map_or(Verdict::Direct, |(verdict, _)| *verdict);
        // A disk shows once for each volume that lies on it.
        let mut seen = std::collections::HashSet::new();
        let reasons = found
            .into_iter()
            .map(|(_, reason)| reason)
            .filter(|reason| seen.insert(reason.clone()))
            .collect();
        let needs_module = is_remote || !layers.iter().all(|layer| layer.suits_nvidias_p2pdma());
        Judgement {
            verdict,
            reasons,
            needs_nvidia_fs: vendor == Vendor::Nvidia && verdict != Verdict::Fallback && needs_module,
            needs_hipfile: layers
                .iter()
                .filter_map(|layer| layer.needs_hipfile())
                .max()
                .filter(|_| vendor == Vendor::Amd && verdict != Verdict::Fallback),
            has_local_nvme: layers.iter().any(|layer| layer.is_nvme_over("pcie")),
            has_nvme_over_rdma: layers.iter().any(|layer| layer.is_nvme_over("rdma")),
        }
    }
}
