//! Judges the durability of all that lies under a target. Only what is known to be sound passes.

use std::path::Path;

use super::durability::Doubt;
use crate::dma::sysfs::{entries, text};
use crate::storage::{self, FileSystem, Layer, LayerKind, PathCheck};

/// Loop devices can lie on files on loop devices, and a mount can make that look endless.
const MAX_NESTED_LOOPS: usize = 8;
/// MD levels and device-mapper targets that pass flushes on and keep their own records on their members.
/// Variants such as `raid5_ls` count as their level. `plain` and `raid` stand for LVM tables that only root can read.
const SOUND_VOLUMES: &str = "linear striped plain raid raid0 raid1 raid4 raid5 raid6 raid10 mirror multipath crypt \
    integrity thin thin-pool cache writecache snapshot-origin era delay log-writes";

/// Judges a device of the NVDIMM or the DAX bus, given its folder in /sys.
pub(super) fn judge_nvdimm(device: &Path) -> Option<Doubt> {
    let device = device.canonicalize().unwrap_or_default();
    let Some(region) =
        device.ancestors().find(|folder| text(folder, "devtype").as_deref() == Some("nd_pmem"))
    else {
        return Doubt::volatile("it lies in ordinary memory");
    };
    match text(region, "persistence_domain").as_deref() {
        Some("cpu_cache" | "memory_controller") => None,
        _ => {
            Doubt::unknown("the platform states no persistence domain for its memory, which may be emulated")
        }
    }
}

/// Judges a file, a folder or a block device.
pub(super) fn judge(found: &PathCheck) -> Option<Doubt> {
    Stack { root: "/".as_ref(), nested_loops: 0 }.path(found)
}

#[derive(Clone, Copy)]
struct Stack<'a> {
    root: &'a Path,
    nested_loops: usize,
}

impl Stack<'_> {
    fn path(self, found: &PathCheck) -> Option<Doubt> {
        let disk = found.stack.as_ref();
        Doubt::worst([
            found.file_system.as_ref().and_then(|system| self.file_system(system, disk)),
            disk.map_or_else(|| Doubt::unknown("it lies on no block device"), |disk| self.layers(disk)),
        ])
    }

    fn file_system(self, system: &FileSystem, disk: Option<&Layer>) -> Option<Doubt> {
        let (name, disk) = (&*system.name, disk.map_or("", |disk| &disk.name));
        let has = |option: &&str| system.options.iter().any(|own| own == option);
        let unseen =
            || Doubt::unknown(format_args!("its {name} also uses other devices, which were not examined"));
        match name {
            "tmpfs" | "devtmpfs" | "ramfs" | "rootfs" | "hugetlbfs" => {
                Doubt::volatile(format_args!("it lies on {name}"))
            }
            "overlay" => Doubt::volatile("it lies on an overlay, which may be in memory or ignore syncs"),
            _ if !matches!(name, "ext2" | "ext3" | "ext4" | "xfs" | "btrfs") => {
                Doubt::unknown(format_args!("what {name} does with a sync cannot be seen from here"))
            }
            _ if system.mount_point.is_none() => {
                Doubt::unknown("its mount options cannot be read; mount /proc")
            }
            _ if ["nobarrier", "barrier=0"].iter().any(has) => Doubt::unknown(format_args!(
                "its {name} does not flush the disk's cache; mount it without nobarrier"
            )),
            "xfs" if system.option("logdev").or(system.option("rtdev")).is_some() => unseen(),
            "ext3" | "ext4" if system.option("data").is_some() && !self.has_internal_journal(disk) => {
                unseen()
            }
            "btrfs" if !self.is_sole_disk_of_btrfs(disk) => unseen(),
            _ => None,
        }
    }

    /// An internal journal is named after its disk and its inode, and an external one after its own disk.
    fn has_internal_journal(self, disk: &str) -> bool {
        let is_own = |name: &str| name.rsplit_once('-').is_some_and(|(owner, _)| owner == disk);
        let journals = entries(&self.root.join("proc/fs/jbd2"));
        journals.iter().filter_map(|journal| journal.file_name()?.to_str()).any(is_own)
    }

    fn is_sole_disk_of_btrfs(self, disk: &str) -> bool {
        let systems = entries(&self.root.join("sys/fs/btrfs"));
        systems
            .iter()
            .any(|system| matches!(&entries(&system.join("devices"))[..], [one] if one.ends_with(disk)))
    }

    fn layers(self, top: &Layer) -> Option<Doubt> {
        Doubt::worst(
            [self.layer(top)].into_iter().chain(top.members.iter().map(|member| self.layers(member))),
        )
    }

    fn layer(self, layer: &Layer) -> Option<Doubt> {
        let folder = self.root.join("sys/class/block").join(&layer.name);
        let in_memory = || Doubt::volatile(format_args!("it lies on {layer}, which has no disk behind it"));
        let unknown = || Doubt::unknown(format_args!("nothing is known of what {layer} does with a flush"));
        let volume = |kinds: &[String]| {
            let is_sound =
                |kind: &String| SOUND_VOLUMES.split(' ').any(|sound| kind.split('_').next() == Some(sound));
            match kinds {
                _ if kinds.iter().any(|kind| kind == "zero") => in_memory(),
                [] => Doubt::unknown(format_args!("only root can read the table of {layer}")),
                _ if layer.members.is_empty() || !kinds.iter().all(is_sound) => unknown(),
                _ => None,
            }
        };
        let nvme = |transports: &[String]| {
            // The target of the loop transport is any file or device of this machine.
            if transports.is_empty() || transports.iter().any(|name| name == "loop") {
                unknown()
            } else {
                None
            }
        };
        match &layer.kind {
            LayerKind::Partition => None,
            LayerKind::Unreadable { problem } => Doubt::unknown(format_args!("{}: {problem}", layer.name)),
            LayerKind::Nvme { transport } => nvme(std::slice::from_ref(transport)),
            LayerKind::NvmeMultipath { transports } => nvme(transports),
            LayerKind::Md { level } => volume(std::slice::from_ref(level)),
            LayerKind::Lvm { segments: kinds } | LayerKind::Mapper { targets: kinds } => volume(kinds),
            LayerKind::Other { class } => match &**class {
                "ram" | "zram" | "nullb" => in_memory(),
                "SCSI" if text(&folder, "device/model").as_deref() == Some("scsi_debug") => in_memory(),
                "SCSI" | "virtio" | "mmcblk" => None,
                "loop" => self.loop_device(&folder),
                _ if class.starts_with("xvd") => None,
                _ if class.starts_with("pmem") => judge_nvdimm(&folder),
                _ => unknown(),
            },
        }
    }

    fn loop_device(self, folder: &Path) -> Option<Doubt> {
        let file = text(folder, "loop/backing_file").filter(|_| self.nested_loops < MAX_NESTED_LOOPS);
        match file.and_then(|file| storage::check(file).ok()) {
            Some(found) => Self { nested_loops: self.nested_loops + 1, ..self }.path(&found),
            None => Doubt::volatile("it lies on a loop device whose file is deleted or out of reach"),
        }
    }
}

/// Stacks that the guest cannot make. `tests/in_guest/pmem/durability.rs` has the real ones.
#[cfg(test)]
mod tests {
    use super::super::durability::{Durability::*, durability};
    use super::*;

    fn layer(name: &str, kind: LayerKind, members: &[&Layer]) -> Layer {
        Layer { name: name.into(), alias: None, kind, members: members.iter().copied().cloned().collect() }
    }

    #[test]
    fn the_worst_part_of_a_stack_decides() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("sys/class/block/sdb/device/model", "scsi_debug  \n"),
            ("sys/class/block/pmem0/devtype", "nd_pmem\n"),
            ("sys/class/block/pmem0/persistence_domain", "\n"),
            ("sys/class/block/pmem1/devtype", "nd_volatile\n"),
            ("sys/fs/btrfs/one/devices/sda", ""),
            ("sys/fs/btrfs/two/devices/sdc", ""),
            ("sys/fs/btrfs/two/devices/sdd", ""),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let stack = Stack { root: root.path(), nested_loops: 0 };
        let disk = |name, class: &str| layer(name, LayerKind::Other { class: class.into() }, &[]);
        let (sda, sdc, nbd) = (disk("sda", "SCSI"), disk("sdc", "SCSI"), disk("nbd0", "nbd"));
        let lvm = |segment: &str, members| {
            layer("dm-0", LayerKind::Lvm { segments: vec![segment.into()] }, members)
        };
        let (sound, doubtful, worse) = ([&sda, &sdc], [&sda, &nbd], [&nbd, &disk("sdb", "SCSI")]);
        for (top, expected) in [
            (lvm("raid5_ls", &sound), Durable),
            (lvm("raid1", &doubtful), Unknown),
            (lvm("raid1", &worse), Volatile),
            (lvm("snapshot", &sound), Unknown),
            (lvm("linear", &[]), Unknown),
            (layer("dm-0", LayerKind::Mapper { targets: vec![] }, &sound), Unknown),
            (layer("nvme0n1", LayerKind::Nvme { transport: "loop".into() }, &[]), Unknown),
            (disk("pmem0", "pmem"), Unknown),
            (disk("pmem1", "pmem"), Volatile),
        ] {
            assert_eq!(durability(stack.layers(&top).as_ref()), expected, "{top:?}");
        }
        for (name, option, disk, expected) in [
            ("btrfs", "rw", &sda, Durable),
            ("btrfs", "rw", &sdc, Unknown),
            ("xfs", "logdev=/dev/ram0", &sda, Unknown),
            ("fuseblk", "rw", &sda, Unknown),
        ] {
            let system = FileSystem {
                name: name.into(),
                mount_point: Some("/".into()),
                options: vec![option.into()],
                lists_ordered: false,
            };
            assert_eq!(durability(stack.file_system(&system, Some(disk)).as_ref()), expected, "{system:?}");
        }
    }
}
