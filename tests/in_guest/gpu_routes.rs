//! Each vendor's transfers follow that vendor's verdict on real stacks. The GPU is the stand-in.

use megablock::gpu::Vendor;

use crate::stacks::build;
use crate::support::command::command;
use crate::support::stand_in::folder_of;

/// The guest's kernel lacks what the vendors need, so files that say otherwise cover the true ones.
const PREAMBLE: &str = r#"
    capable() {
        echo CONFIG_PCI_P2PDMA=y > /run/config; printf '0 t %s\n' kfd_ais_rw_file p2pdma_pgmap_ops > /run/symbols
        mount --bind /run/config /boot/config-*; mount --bind /run/symbols /proc/kallsyms
    }
    nvidia_fs() { mount -t tmpfs none /proc/driver; mkdir /proc/driver/nvidia-fs; echo "0 t $1" >> /run/symbols; }
    ext4_as() { sed "s/ - ext4 / - $1 /" /proc/$$/mountinfo > /run/mounts; mount --bind /run/mounts /proc/$$/task/$$/mountinfo; }
"#;

fn run(kernel: &str, vendor: Vendor, arguments: &str) -> (i32, String, String) {
    let script = format!("{PREAMBLE}\n{kernel}\nexec {:?} {arguments}", command().get_program());
    let mut shell = std::process::Command::new("unshare");
    crate::support::command::run(
        shell.args(["-m", "sh", "-ec", &script]).env("LD_LIBRARY_PATH", folder_of(vendor)),
    )
}

fn assert_route(kernel: &str, vendor: Vendor, arguments: &str, route: &str, reason: &str) {
    let (_, stdout, stderr) =
        run(kernel, vendor, &format!("io {arguments} --gpu 0 -s 256k --bs 256k --json"));
    let phase = &serde_json::from_str::<serde_json::Value>(&stdout).expect(&stderr)["phases"][0];
    let found = phase["gpu_routes"]["staged_reason"].to_string();
    assert!(phase["route"] == route && found.contains(reason), "{kernel}: {stdout}");
}

guest_tests! {
    fn the_route_and_the_exit_status_follow_the_checks() {
        let _stacks = build("split nvme0n1; vgcreate -qq g /dev/nvme0n1p1; lvcreate -qq -y -L 8m -n v g
            mkdir -p /run/m/fs; mkfs.ext4 -qF /dev/nvme0n1p2; mount /dev/nvme0n1p2 /run/m/fs");
        for (kernel, vendor, path, route, reason) in [
            ("capable", Vendor::Nvidia, "/dev/nvme1n1", "direct", "null"),
            ("capable; export STAND_IN_COMPUTE_CAPABILITY=7", Vendor::Nvidia, "/dev/nvme1n1", "staged", "Ampere"),
            ("capable; export STAND_IN_HIPFILE=4", Vendor::Amd, "/dev/mapper/g-v", "unconfirmed", "null"),
            ("capable; export STAND_IN_HIPFILE=3", Vendor::Amd, "/dev/mapper/g-v", "staged", "hipFile 0.4"),
            ("capable", Vendor::Nvidia, "/dev/mapper/g-v", "staged", "device-mapper"),
            ("capable", Vendor::Nvidia, "/dev/nvme4n1", "staged", "nvidia-fs"),
            ("capable", Vendor::Amd, "/dev/vda", "staged", "virtio"),
            ("", Vendor::Amd, "/dev/nvme1n1", "staged", "CONFIG_PCI_P2PDMA"),
        ] {
            assert_route(kernel, vendor, path, route, reason);
            assert_eq!(run(kernel, vendor, &format!("check {path}")).0, i32::from(route == "staged"));
        }
        // P2PDMA stands in for a patched NVMe driver.
        assert_route("capable; nvidia_fs", Vendor::Nvidia, "/dev/nvme1n1", "direct", "null");
        assert_route("capable; nvidia_fs nvme_v1_register_nvfs_dma_ops; ext4_as wekafs", Vendor::Nvidia, "/run/m/fs/file -w", "unconfirmed", "null");
    }
}
