//! Fixture trees, for what the guest cannot make. `tests/in_guest/stacks.rs` has the real stacks.

use std::io::Write;
use std::os::unix::fs::symlink;

use Verdict::{Direct, Fallback, Unverified};

use super::*;

struct Sysfs(tempfile::TempDir);

impl Sysfs {
    fn new() -> Self {
        let sysfs = Self(tempfile::tempdir().unwrap());
        sysfs.device("nvme0n1", &[("device/transport", "pcie\n")], &[]);
        sysfs
    }

    fn write(&self, file: &str, bytes: impl AsRef<[u8]>) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }

    fn device(&self, name: &str, files: &[(&str, &str)], members: &[&str]) {
        files.iter().for_each(|(file, text)| self.write(&format!("block/{name}/{file}"), text));
        let slaves = self.0.path().join(format!("block/{name}/slaves"));
        fs::create_dir_all(&slaves).unwrap();
        members.iter().for_each(|member| symlink(format!("../../{member}"), slaves.join(member)).unwrap());
    }

    fn check(&self, name: &str) -> PathCheck {
        let link = self.0.path().join("dev/block/9:0");
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&link);
        symlink(format!("../../block/{name}"), link).unwrap();
        let stack = Some(walk::walk(self.0.path(), &|_| None, libc::makedev(9, 0)));
        PathCheck {
            path: name.into(),
            kind: PathKind::BlockDevice,
            file_system: None,
            direct_io: Some(true),
            stack,
        }
    }

    /// Asserts that the kernel's obstacle has this word, or for an empty word that there is none.
    #[track_caller]
    fn assert_obstacle(&self, release: &str, vendor: Vendor, name: &str, word: &str) {
        self.write(&format!("boot/config-{release}"), "CONFIG_PCI_P2PDMA=y");
        let found =
            KernelSupport::under(self.0.path(), release).obstacle(vendor, &self.check(name).judge(vendor));
        assert!(found.map_or(word.is_empty(), |found| !word.is_empty() && found.contains(word)), "{found:?}");
    }

    fn volume(&self, name: &str, members: &[&str]) {
        self.device(name, &[("dm/uuid", "LVM-a"), ("dm/name", &format!("group-{name}"))], members);
    }

    fn verdicts(&self, name: &str) -> [Verdict; 2] {
        let check = self.check(name);
        [Vendor::Amd, Vendor::Nvidia].map(|vendor| check.judge(vendor).verdict)
    }
}

#[test]
fn md_levels_that_the_guest_lacks() {
    let sysfs = Sysfs::new();
    for (level, expected) in
        [("linear", Direct), ("multipath", Fallback), ("faulty", Fallback), ("", Unverified)]
    {
        let name = format!("md{level}");
        sysfs.device(&name, &[("md/level", level)], &["nvme0n1"]);
        assert_eq!(sysfs.verdicts(&name)[0], expected, "{level}");
    }
}

#[test]
fn nvme_over_rdma_suits_only_nvidia_and_only_with_its_module() {
    let sysfs = Sysfs::new();
    sysfs.device("nvme1n1", &[("device/transport", "rdma")], &[]);
    sysfs.device("nvme2n1", &[("device/transport", "tcp")], &[]);
    sysfs.device("sda", &[], &[]);
    assert_eq!(
        ["nvme1n1", "nvme2n1", "sda"].map(|name| sysfs.verdicts(name)),
        [[Fallback, Direct], [Fallback; 2], [Fallback; 2]]
    );
    sysfs.write("boot/config-6.2", "CONFIG_PCI_P2PDMA=y");
    let kernel = KernelSupport::under(sysfs.0.path(), "6.2");
    let obstacle = |name| kernel.obstacle(Vendor::Nvidia, &sysfs.check(name).judge(Vendor::Nvidia));
    assert!(obstacle("nvme0n1").is_none() && obstacle("nvme1n1").unwrap().contains("nvidia-fs"));
}

#[test]
fn network_file_systems_suit_only_nvidia() {
    for (line, expected) in
        [("nfs4 a:/ proto=rdma", Direct), ("nfs4 a:/ proto=tcp", Fallback), ("lustre a:/ rw", Direct)]
    {
        let mount = &mounts::parse(format!("1 0 0:40 / /net rw - {line}").as_bytes())[0];
        let (file_system, stack) = describe(mount, mount.device);
        let check = PathCheck {
            path: "/net".into(),
            kind: PathKind::File,
            file_system: Some(file_system),
            direct_io: Some(true),
            stack,
        };
        assert_eq!(
            [Vendor::Amd, Vendor::Nvidia].map(|vendor| check.judge(vendor).verdict),
            [Fallback, expected]
        );
    }
}

#[test]
fn cycles_missing_files_and_endless_stacks_are_unverified() {
    let (sysfs, raid0) = (Sysfs::new(), [("md/level", "raid0")]);
    sysfs.device("md0", &raid0, &["md1", "nvme0n1"]);
    sysfs.device("md1", &raid0, &["md0"]);
    sysfs.device("md2", &raid0, &["gone"]);
    sysfs.device("nvme1n1", &[("device/transport", "")], &[]);
    sysfs.device("dm-0", &[("dm/name", "a-b")], &["nvme0n1"]);
    // Each pair lies on the next, so the tree would have 2^40 leaves.
    for (depth, side) in (0..40).flat_map(|depth| [(depth, 'a'), (depth, 'b')]) {
        sysfs.device(
            &format!("{side}{depth}"),
            &raid0,
            &[&format!("a{}", depth + 1), &format!("b{}", depth + 1)],
        );
    }
    for name in ["md0", "md2", "nvme1n1", "dm-0", "a0", "gone"] {
        assert_eq!(sysfs.verdicts(name), [Unverified; 2], "{name}");
    }
}

#[test]
fn a_group_may_have_a_name_that_is_reserved_for_volumes() {
    let sysfs = Sysfs::new();
    sysfs.device("dm-0", &[("dm/uuid", "LVM-a"), ("dm/name", "my--group_tdata-lower")], &["nvme0n1"]);
    sysfs.device("dm-1", &[("dm/uuid", "LVM-b"), ("dm/name", "top-upper")], &["dm-0"]);
    assert_eq!(sysfs.verdicts("dm-1")[0], Direct);
}

#[test]
fn mount_tables_with_odd_and_cut_lines() {
    let table = b"1 1 8:1 / / rw - ext4 /dev/a rw\n2 1 8:2 / /a\\040b\\134\\012\xff\\9 rw shared:1 master:2 - xfs  rw\n\
                  3 1 8:3 / /cut rw - ext4\n4 1 0:5 / /proc rw - proc proc rw\n5 1 8:5 / /m rw - xfs a rw\n6 5 0:6 / /m rw - tmpfs a rw";
    let points: Vec<_> = mounts::real(&mounts::parse(table)).map(|mount| mount.point.clone()).collect();
    assert_eq!(
        points.iter().map(|point| point.as_os_str().as_encoded_bytes()).collect::<Vec<_>>(),
        [&b"/"[..], b"/a b\\\n\xff\\9"]
    );
    (0..table.len()).for_each(|len| crate::testing::drive_block_stack(&table[..len]));
}

#[test]
fn a_mapper_table_that_is_cut_or_cyclic_is_not_believed() {
    let mut message = vec![0; 312 + 128];
    for (at, value) in [(16, 312u32), (20, 2), (312 + 20, 64), (376 + 20, 128)] {
        message[at..at + 4].copy_from_slice(&value.to_ne_bytes());
    }
    for (at, text) in [(312 + 24, "linear"), (376 + 24, "raid"), (376 + 40, "raid5_ls 3")] {
        message[at..at + text.len()].copy_from_slice(text.as_bytes());
    }
    assert_eq!(mapper::parse(&message).unwrap(), ["linear", "raid5_ls"]);
    assert!((0..376 + 49).all(|len| mapper::parse(&message[..len]).is_none()));
    message[376 + 20] = 0;
    assert_eq!(mapper::parse(&message), None);
}

#[test]
fn p2pdma_is_read_from_the_first_source_that_is_whole() {
    let root = Sysfs::new();
    let read = || KernelSupport::under(root.0.path(), "6.1");
    assert_eq!((read().p2pdma, read().amdgpu_files), (None, None));
    root.write("proc/kallsyms", "0 T pci_p2pdma_add_resource\n0 t kfd_ais_rw_file\t[amdgpu]\n");
    assert_eq!((read().p2pdma, read().amdgpu_files), (Some(true), Some(true)));
    let mut zipper = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    zipper.write_all(b"# CONFIG_PCI_P2PDMA is not set\nCONFIG_PCI=y\n").unwrap();
    let zipped = zipper.finish().unwrap();
    root.write("proc/config.gz", &zipped[..zipped.len() - 12]);
    assert_eq!(read().p2pdma, Some(true));
    root.write("proc/config.gz", &zipped);
    assert_eq!(read().p2pdma, Some(false));
    root.write("lib/modules/6.1/build/.config", "CONFIG_PCI_P2PDMA=y\n");
    assert_eq!((read().p2pdma, read().p2pdma_source.unwrap().ends_with(".config")), (Some(true), true));
}

#[test]
fn amdgpu_must_have_turned_the_route_on_for_a_gpu() {
    let root = Sysfs::new();
    root.write("proc/kallsyms", "0 t kfd_ais_rw_file\t[amdgpu]\n");
    for (node, simds, capability, word) in
        [(0, 0, 0x40, ""), (1, 8, 0x80, "virtual machine"), (2, 8, 0xc0, "")]
    {
        let properties = format!("simd_count {simds}\ncapability2 64\ncapability {capability}\n");
        root.write(&format!("sys/class/kfd/kfd/topology/nodes/{node}/properties"), properties);
        root.assert_obstacle("6.8", Vendor::Amd, "nvme0n1", word);
    }
}

#[test]
fn amdgpu_follows_a_volume_to_16_members_and_through_4_more() {
    let sysfs = Sysfs::new();
    let disks: Vec<_> = (1..=17).map(|number| format!("nvme{number}n1")).collect();
    disks.iter().for_each(|disk| sysfs.device(disk, &[("device/transport", "pcie")], &[]));
    let disks: Vec<_> = disks.iter().map(String::as_str).collect();
    sysfs.volume("wide", &disks);
    sysfs.volume("v0", &disks[..16]);
    (1..=5).for_each(|level| sysfs.volume(&format!("v{level}"), &[&format!("v{}", level - 1)]));
    assert_eq!(
        ["v0", "wide", "v4", "v5"].map(|name| sysfs.verdicts(name)[0]),
        [Direct, Fallback, Direct, Fallback]
    );
}

#[test]
fn volumes_and_arrays_need_later_releases_of_hipfile() {
    let sysfs = Sysfs::new();
    sysfs.volume("linear", &["nvme0n1"]);
    sysfs.volume("mirror_rimage_0", &["nvme0n1"]);
    sysfs.volume("mirror", &["mirror_rimage_0"]);
    sysfs.device("md0", &[("md/level", "raid0")], &["nvme0n1"]);
    sysfs.volume("upper", &["md0"]);
    assert_eq!(
        ["nvme0n1", "linear", "mirror", "md0", "upper"]
            .map(|name| sysfs.check(name).judge(Vendor::Amd).needs_hipfile),
        [None, Some((0, 4)), Some((0, 7)), Some((0, 7)), Some((0, 7))]
    );
}

#[test]
fn nvidia_fs_needs_a_patched_nvme_driver_for_each_transport() {
    let root = Sysfs::new();
    root.device("nvme1n1", &[("device/transport", "rdma")], &[]);
    root.device("md0", &[("md/level", "raid0")], &["nvme0n1"]);
    root.write("proc/driver/nvidia-fs/version", "");
    for (symbol, words) in [
        ("other", ["6.2", "patch", "patch"]),
        ("nvme_v1_register_nvfs_dma_ops", ["", "", "patch"]),
        ("nvme_v2_register_nvfs_dma_ops", ["", "", "patch"]),
        ("nvme_rdma_v1_register_nvfs_dma_ops", ["6.2", "patch", ""]),
    ] {
        root.write("proc/kallsyms", format!("0 T {symbol}\t[module]\n"));
        for (name, word) in ["nvme0n1", "md0", "nvme1n1"].into_iter().zip(words) {
            root.assert_obstacle("5.15", Vendor::Nvidia, name, word);
        }
    }
}

#[test]
fn nvidias_p2pdma_needs_linux_6_2_or_a_backport_and_a_static_bar() {
    let root = Sysfs::new();
    for (release, word) in
        [("6.1.0-9-amd64", "6.2"), ("5.14.0", "6.2"), ("6.2-rc1", ""), ("6.12.3", ""), ("7.0.0", "")]
    {
        root.assert_obstacle(release, Vendor::Nvidia, "nvme0n1", word);
    }
    root.write("proc/kallsyms", "0 d p2pdma_pgmap_ops\n");
    let missing = if cfg!(target_arch = "x86_64") { "RMForceStaticBar1" } else { "" };
    for (keys, word) in [
        ("", missing),
        ("RMForceStaticBar1=1", missing),
        ("RMForceStaticBar1=0x0;RmForceDisableIomapWC=1", missing),
        ("RMForceStaticBar1=1;ForceP2P=0;RmForceDisableIomapWC=0x1;", ""),
    ] {
        root.write(
            "proc/driver/nvidia/params",
            format!("ModifyDeviceFiles: 1\nRegistryDwords: \"{keys}\"\n"),
        );
        root.assert_obstacle("5.14.0", Vendor::Nvidia, "nvme0n1", word);
    }
}
