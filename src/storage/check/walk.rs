//! Follows a block device down through sysfs.

use std::path::{Path, PathBuf};

use super::layer::{PLAIN, SOME_RAID};
use super::{Layer, LayerKind};
use crate::dma::sysfs::{self, name_of, text};

/// These limits are far beyond any real stack. They bound the work that a damaged sysfs can cause.
const MAX_DEPTH: usize = 128;
const MAX_LAYERS: usize = 16_384;

/// LVM marks its hidden volumes in their names or UUIDs. Each entry pairs a mark with the segment type
/// that it implies for the volume above. LVM forbids these marks in the names that users choose.
const NAME_MARKS: [(&str, &str); 12] = [
    ("_imeta", "integrity"),
    ("_iorig", "integrity"),
    ("_tdata", "thin-pool"),
    ("_tmeta", "thin-pool"),
    ("_corig", "cache"),
    ("_cdata", "cache"),
    ("_cmeta", "cache"),
    ("_wcorig", "writecache"),
    ("_vdata", "vdo"),
    ("_mimage_", "mirror"),
    ("_rimage_", SOME_RAID),
    ("_rmeta_", SOME_RAID),
];
const UUID_MARKS: [(&str, &str); 6] = [
    ("-tpool", "thin"),
    ("-pool", "thin"),
    ("-vpool", "vdo"),
    ("-cvol", "cache"),
    ("-cow", "snapshot"),
    ("-real", "snapshot"),
];

/// Gives a device-mapper device's targets, or `None` without the privilege.
pub(super) type Tables<'a> = &'a dyn Fn(u64) -> Option<Vec<String>>;

struct Walk<'a> {
    tables: Tables<'a>,
    above: Vec<PathBuf>,
    layers: usize,
}

pub(super) fn walk(sys: &Path, tables: Tables<'_>, device: u64) -> Layer {
    Walk { tables, above: Vec::new(), layers: 0 }.layer(&sysfs::by_number(sys, "block", device))
}

fn unreadable(problem: impl Into<String>) -> LayerKind {
    LayerKind::Unreadable { problem: problem.into() }
}

impl Walk<'_> {
    fn layer(&mut self, link: &Path) -> Layer {
        self.layers += 1;
        let leaf = |kind| Layer { name: name_of(link), alias: None, kind, members: Vec::new() };
        let Ok(folder) = link.canonicalize() else {
            return leaf(unreadable("it is not in /sys; mount sysfs, or check from outside the container"));
        };
        if self.above.contains(&folder) {
            return leaf(unreadable("/sys says that it lies on itself"));
        } else if self.above.len() >= MAX_DEPTH || self.layers > MAX_LAYERS {
            return leaf(unreadable(format!(
                "the stack is over {MAX_DEPTH} deep or has over {MAX_LAYERS} layers"
            )));
        }
        let below = sysfs::members(&folder);
        let kind =
            if sysfs::is_partition(&folder) { LayerKind::Partition } else { self.kind(&folder, &below) };
        let (name, alias) = (name_of(&folder), text(&folder, "dm/name"));
        self.above.push(folder);
        let members = below.iter().map(|member| self.layer(member)).collect();
        self.above.pop();
        Layer { name, alias, kind, members }
    }

    fn kind(&self, folder: &Path, members: &[PathBuf]) -> LayerKind {
        let name = name_of(folder);
        if folder.join("dm").exists() {
            self.mapper(folder, members)
        } else if folder.join("md").exists() {
            let level = text(folder, "md/level").filter(|level| !level.is_empty());
            level.map_or_else(
                || unreadable("the array has no level; start it"),
                |level| LayerKind::Md { level },
            )
        } else if name.starts_with("nvme") {
            nvme(folder)
        } else {
            let class = match name.trim_end_matches(|letter: char| letter.is_ascii_digit()) {
                stem if stem.starts_with("vd") => "virtio",
                stem if stem.starts_with("sd") => "SCSI",
                stem => stem,
            };
            LayerKind::Other { class: class.into() }
        }
    }

    fn mapper(&self, folder: &Path, members: &[PathBuf]) -> LayerKind {
        let Some(uuid) = text(folder, "dm/uuid") else { return unreadable("its dm/uuid cannot be read") };
        let table =
            text(folder, "dev").and_then(|number| (self.tables)(super::mounts::device_number(&number)?));
        if uuid.starts_with("LVM-") {
            return LayerKind::Lvm {
                segments: table.unwrap_or_else(|| vec![infer_segment(folder, members).into()]),
            };
        }
        let by_uuid = [("CRYPT-", "crypt"), ("mpath-", "multipath")].into_iter();
        let inferred =
            by_uuid.filter(|(prefix, _)| uuid.starts_with(prefix)).map(|(_, target)| target.into());
        LayerKind::Mapper { targets: table.unwrap_or_else(|| inferred.collect()) }
    }
}

fn nvme(folder: &Path) -> LayerKind {
    let transport = |controller: &Path| text(controller, "transport").filter(|name| !name.is_empty());
    if folder.components().any(|part| part.as_os_str() == "nvme-subsystem") {
        let transports =
            sysfs::nvme_controllers(folder).iter().filter_map(|controller| transport(controller)).collect();
        return LayerKind::NvmeMultipath { transports };
    }
    transport(&folder.join("device"))
        .map_or_else(|| unreadable("its transport cannot be read"), |transport| LayerKind::Nvme { transport })
}

/// The volume's own name in `group-volume`, where a hyphen within either is doubled.
fn volume_name(folder: &Path) -> String {
    let name = text(folder, "dm/name").unwrap_or_default().replace("--", "+");
    name.split('-').nth(1).unwrap_or_default().into()
}

/// Every volume but a linear or striped one is built from hidden volumes.
fn infer_segment(folder: &Path, members: &[PathBuf]) -> &'static str {
    let implied_by = |member: &PathBuf| {
        let (uuid, name) =
            (text(member, "dm/uuid").filter(|uuid| uuid.starts_with("LVM-"))?, volume_name(member));
        // A name such as `data_tdata_rimage_0` has a mark for each level, and the last is this
        // volume's.
        let by_name =
            NAME_MARKS.iter().filter_map(|&(mark, segment)| Some((name.rfind(mark)?, segment))).max();
        let by_uuid =
            UUID_MARKS.iter().find(|(suffix, _)| uuid.ends_with(suffix)).map(|&(_, segment)| segment);
        by_name.map(|(_, segment)| segment).or(by_uuid)
    };
    let own = volume_name(folder).starts_with("pvmove").then_some("mirror");
    own.or_else(|| members.iter().filter_map(implied_by).min_by_key(|&segment| segment == SOME_RAID))
        .unwrap_or(PLAIN)
}
