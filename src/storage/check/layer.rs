//! The layers of a block stack.

use std::fmt::{self, Display, Formatter};

/// A block device, and those that it is built from.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Layer {
    /// The kernel's name, such as `dm-3`, or the device number if that is all that is known.
    pub name: String,
    /// The name under `/dev/mapper`.
    pub alias: Option<String>,
    /// The kind of device.
    pub kind: LayerKind,
    /// The devices right below it.
    pub members: Vec<Layer>,
}

/// What a block device is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text covers its fields")]
pub enum LayerKind {
    /// An NVMe namespace. The transport is `pcie` for a local one.
    #[non_exhaustive]
    Nvme { transport: String },
    /// The head of the kernel's own NVMe multipath, with the transports of its paths.
    #[non_exhaustive]
    NvmeMultipath { transports: Vec<String> },
    /// A partition of its one member.
    Partition,
    /// An MD array at a level such as `raid1`.
    #[non_exhaustive]
    Md { level: String },
    /// A logical volume. Its segments are such as `linear`, `raid5_ls` or `thin`. Without the right
    /// to read its table they are inferred, and may be just `plain` or `raid`.
    #[non_exhaustive]
    Lvm { segments: Vec<String> },
    /// A device-mapper device that is not LVM's, with its targets, such as `crypt`, where known.
    #[non_exhaustive]
    Mapper { targets: Vec<String> },
    /// Any other device, with a word for it, such as `loop`, `virtio` or `SCSI`.
    #[non_exhaustive]
    Other { class: String },
    /// A device that could not be examined, and why.
    #[non_exhaustive]
    Unreadable { problem: String },
}

/// The segments of a volume whose table cannot be read.
pub(super) const PLAIN: &str = "plain";
pub(super) const SOME_RAID: &str = "raid";

impl Display for LayerKind {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Nvme { transport } if transport == "pcie" => f.write_str("local NVMe"),
            Self::Nvme { transport } => write!(f, "NVMe over fabrics ({transport})"),
            Self::NvmeMultipath { transports } => write!(f, "NVMe multipath ({})", transports.join(", ")),
            Self::Partition => f.write_str("partition"),
            Self::Md { level } => write!(f, "MD {level}"),
            Self::Lvm { segments } => write!(f, "LVM {}", segments.join(", ")),
            Self::Mapper { targets } if targets.is_empty() => f.write_str("device-mapper"),
            Self::Mapper { targets } => write!(f, "dm-{}", targets.join(", dm-")),
            Self::Other { class } => write!(f, "{class} device"),
            Self::Unreadable { .. } => f.write_str("unknown device"),
        }
    }
}

impl Display for Layer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.alias.as_ref().unwrap_or(&self.name), self.kind)
    }
}
