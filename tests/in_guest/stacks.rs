//! `megablock check` on real stacks, as root and as another user.

use std::os::unix::process::CommandExt;

use serde_json::Value;

use crate::guest::{hide, shell};
use crate::support::command::{column, command, run};

const PREAMBLE: &str = r#"
    modprobe -a raid0 raid1 raid10 raid456 dm_mod dm_raid dm_crypt dm_multipath dm_round_robin loop ext4 xfs xts \
        dm_thin_pool dm_snapshot dm_cache dm_cache_smq dm_integrity
    export LVM_SYSTEM_DIR=/run/lvm-settings && mkdir -p $LVM_SYSTEM_DIR
    echo 'activation { udev_sync=0 udev_rules=0 monitoring=0 } backup { backup=0 archive=0 }
          global { thin_check_executable="" cache_check_executable="" }
          devices { obtain_device_list_from_udev=0 scan_lvs=1 }' > $LVM_SYSTEM_DIR/lvm.conf
    # Eight partitions of 60 MiB, known to the kernel alone.
    split() { for n in 1 2 3 4 5 6 7 8; do addpart /dev/$1 $n $((n * 122880 - 120832)) 122880; done; }
    md() { name=$1 level=$2; shift 2; mdadm -qC /dev/$name -R --assume-clean -e 1.2 -l $level -n $# "$@"; }
"#;

/// Whatever `build` makes is taken down on drop.
pub struct Stacks;

pub fn build(script: &str) -> Stacks {
    let stacks = Stacks;
    shell(&format!("{PREAMBLE}\n{script}"));
    stacks
}

impl Drop for Stacks {
    fn drop(&mut self) {
        shell(
            "set +e; for round in 1 2 3; do umount /run/m/*; done 2>/dev/null; rm -rf /run/m
             for round in 1 2 3; do dmsetup remove_all; for md in /dev/md?*; do mdadm -qS $md; done; done 2>/dev/null
             losetup -D; wipefs -qa /dev/nvme?n1p* /dev/vda 2>/dev/null
             for disk in /dev/nvme[0-3]n1; do for n in 1 2 3 4 5 6 7 8; do delpart $disk $n 2>/dev/null; done; done; true",
        );
    }
}

fn check(paths: &[&str], user: u32, hidden: &'static [&'static std::ffi::CStr]) -> Value {
    // The build may lie where another user cannot reach it.
    std::fs::copy(command().get_program(), "/dev/shm/megablock").unwrap();
    let mut command = std::process::Command::new("/dev/shm/megablock");
    let prepare = move || {
        hidden.iter().for_each(|path| hide(path));
        Ok(())
    };
    // SAFETY: it only makes system calls.
    unsafe { command.pre_exec(prepare) };
    let (status, stdout, stderr) =
        run(command.uid(user).current_dir("/").args(["check", "--json"]).args(paths));
    assert_eq!((status, &*stderr), (1, ""), "the guest has no GPU");
    serde_json::from_str::<Value>(&stdout).unwrap()["paths"].take()
}

/// Each row is a path, its verdicts for root, for another user and by NVIDIA's rules, and a word of the reason.
fn assert_verdicts(table: &str) {
    let rows: Vec<Vec<_>> = table.trim().lines().map(|row| row.split_whitespace().collect()).collect();
    let paths: Vec<_> = rows.iter().map(|row| row[0]).collect();
    let (as_root, as_user) = (check(&paths, 0, &[]), check(&paths, 65534, &[]));
    for (index, row) in rows.iter().enumerate() {
        let (root, user) = (&as_root[index], &as_user[index]);
        assert_eq!(
            [&root["storage"], &user["storage"], &root["nvidia"]["storage"]],
            row[1..4],
            "{root:#}\n{user:#}"
        );
        assert!(root["reasons"].to_string().contains(row.get(4).unwrap_or(&"[]")), "{root:#}");
    }
}

guest_tests! {
    fn disks_arrays_and_mappings() {
        let _stacks = build(r#"
            split nvme0n1; split nvme1n1; split nvme2n1
            md md0 0 /dev/nvme[01]n1p1; md md1 1 /dev/nvme[01]n1p2; md md2 10 /dev/nvme[01]n1p3
            md md3 5 /dev/nvme[012]n1p4; md md4 1 /dev/nvme0n1p5 /dev/vda
            md md5 1 /dev/nvme[01]n1p6; md md6 0 /dev/md5 /dev/nvme2n1p6; addpart /dev/md6 1 2048 8192
            dmsetup create secret --table "0 8192 crypt aes-xts-plain64 $(printf '01%.0s' {1..16})$(printf '02%.0s' {1..16}) 0 /dev/nvme0n1p7 0"
            dmsetup create paths --table "0 8192 multipath 0 0 1 1 round-robin 0 1 1 /dev/nvme3n1 1"
            dmsetup create zeroes --table "0 8192 error"
            losetup /dev/loop0 /dev/nvme0n1p8
            modprobe -a nvmet nvme_loop; mount -t configfs none /sys/kernel/config; cd /sys/kernel/config/nvmet
            mkdir subsystems/far subsystems/far/namespaces/1 ports/1; echo 1 > subsystems/far/attr_allow_any_host
            truncate -s 8M /run/far; echo 1 > subsystems/far/namespaces/1/buffered_io
            echo -n /run/far > subsystems/far/namespaces/1/device_path; echo 1 > subsystems/far/namespaces/1/enable
            echo loop > ports/1/addr_trtype; ln -s $PWD/subsystems/far ports/1/subsystems/
            echo transport=loop,nqn=far > /dev/nvme-fabrics
            for try in $(seq 100); do [ -b /dev/nvme5n1 ] || sleep 0.1; done
        "#);
        assert_verdicts("
            /dev/nvme3n1        direct   direct   direct
            /dev/nvme0n1p1      direct   direct   direct
            /dev/vda            fallback fallback fallback   virtio
            /dev/pmem0          fallback fallback fallback   pmem
            /dev/nvme4n1        fallback fallback direct     nvme_core.multipath=N
            /dev/nvme5n1        fallback fallback fallback   local
            /dev/md0            direct   direct   direct
            /dev/md1            direct   direct   unverified
            /dev/md2            direct   direct   unverified
            /dev/md3            fallback fallback fallback   parity
            /dev/md4            fallback fallback fallback   vda
            /dev/md6p1          direct   direct   unverified
            /dev/mapper/secret  fallback fallback fallback   dm-crypt
            /dev/mapper/paths   fallback fallback fallback   dm-multipath
            /dev/mapper/zeroes  fallback fallback fallback   dm-error
            /dev/loop0          fallback fallback fallback   loop
        ");
        let text = run(command().args(["check", "/dev/md4"])).1;
        let tree = "  └─ md4 (MD raid1)\n     ├─ nvme0n1p5 (partition)\n     │  └─ nvme0n1 (local NVMe)\n     └─ vda (virtio device)  <-- it is not";
        assert!(text.starts_with("/dev/md4: fallback\n") && text.contains(tree), "{text}");
    }

    fn logical_volumes_above_and_below_arrays() {
        let _stacks = build(r#"
            split nvme0n1; split nvme1n1; split nvme2n1
            md md0 0 /dev/nvme[01]n1p7; md md1 5 /dev/nvme[012]n1p8
            lvm <<< "vgcreate -qq -s 1m a /dev/nvme0n1p1 /dev/nvme0n1p2 /dev/nvme1n1p1 /dev/nvme1n1p2 /dev/nvme2n1p1 /dev/nvme2n1p2
                vgcreate -qq on-md /dev/md0
                vgcreate -qq parity /dev/md1
                $(for volume in 'linear a' 'striped -i2 a' 'r0 --type raid0 -i2 a' 'r1 --type raid1 -m1 --nosync a' \
                    'r10 --type raid10 -i2 -m1 --nosync a' 'r5 --type raid5 -i2 --nosync a' 'origin a' \
                    'pool -T a' 'cached a' 'left a' 'right a' 'top on-md' 'top parity' 'checked --type raid1 -m1 --raidintegrity y a'
                  do echo "lvcreate -qq -y -Wn -L 8m -n $volume"; done)
                lvcreate -qq -s -L 8m -n copy a/origin
                lvcreate -qq -V 8m -n thin a/pool
                lvcreate -qq -y -H -L 8m a/cached"
            md md2 1 /dev/mapper/a-left /dev/mapper/a-right
        "#);
        assert_verdicts("
            /dev/mapper/a-linear    direct   direct     fallback
            /dev/mapper/a-striped   direct   direct     fallback
            /dev/mapper/a-r0        direct   unverified fallback
            /dev/mapper/a-r1        direct   unverified fallback
            /dev/mapper/a-r10       direct   unverified fallback
            /dev/mapper/a-r5        fallback unverified fallback  raid5_ls
            /dev/mapper/a-origin    fallback fallback   fallback  snapshot-origin
            /dev/mapper/a-copy      fallback fallback   fallback  snapshot
            /dev/mapper/a-thin      fallback fallback   fallback  thin
            /dev/mapper/a-cached    fallback fallback   fallback  cache
            /dev/mapper/a-checked   fallback fallback   fallback  integrity
            /dev/mapper/on--md-top  direct   direct     fallback
            /dev/mapper/parity-top  fallback fallback   fallback  md1
            /dev/md2                direct   direct     fallback
        ");
    }

    fn file_systems_odd_mounts_and_containers() {
        let _stacks = build(r#"
            split nvme0n1; mkdir /run/m; cd /run/m
            ext4() { mkdir "$1"; mkfs.ext4 -qF /dev/nvme0n1p$2; [ -z "$4" ] || tune2fs -o $4 /dev/nvme0n1p$2; mount -o ${3:-rw} /dev/nvme0n1p$2 "$1"; }
            ext4 ordered 1 nodelalloc,data=ordered; ext4 implied 7; ext4 journal 2 data=journal; ext4 writeback 3 data=writeback; ext4 default 4 rw journal_data_writeback
            ext4 $'odd \\ \n\xff' 5; ext4 covered 6; mount -t tmpfs none covered
            mkdir xfs; mkfs.xfs -qf /dev/nvme1n1; mount /dev/nvme1n1 xfs
            mkdir bound overlay ordered/{low,up,work}; touch bound-file ordered/{file,journalled,low/file}; chattr +j ordered/journalled
            mkfifo ordered/pipe; chmod 0 ordered/file; ln -s ../ordered/file journal/link
            mount --bind ordered/low bound; mount --bind ordered/file bound-file
            mount -t overlay -o lowerdir=ordered/low,upperdir=ordered/up,workdir=ordered/work none overlay
            sync; mount -o remount,ro xfs
        "#);
        assert_verdicts("
            /run/m/ordered             direct   direct   direct
            /run/m/ordered/file        direct   direct   direct
            /run/m/implied             direct   direct   fallback
            /run/m/xfs                 direct   direct   direct
            /run/m/bound               direct   direct   direct
            /run/m/bound-file          direct   direct   direct
            /run/m/journal/link        direct   direct   direct
            /run/m/ordered/journalled  fallback fallback fallback  direct
            /run/m/ordered/pipe        fallback fallback fallback  neither
            /run/m/journal             fallback fallback fallback  data=journal
            /run/m/writeback           fallback fallback fallback  data=writeback
            /run/m/default             fallback fallback fallback  data=writeback
            /run/m/covered             fallback fallback fallback  tmpfs
            /run/m/overlay/file        fallback fallback fallback  overlay
        ");
        let mounts = check(&[], 65534, &[]);
        let verdict_of = |path: &str| mounts.as_array().unwrap().iter().find(|mount| mount["path"] == path).map(|mount| mount["storage"].as_str().unwrap());
        assert_eq!(["/run/m/odd \\ \n\u{fffd}", "/run/m/covered", "/proc"].map(verdict_of), [Some("direct"), None, None]);
        let paths = ["/run/m/ordered", "/run/m/xfs", "/run/m/overlay", "/dev/nvme0n1"];
        assert_eq!(column(&check(&paths, 0, &[c"/sys"]), "storage"), ["unverified", "unverified", "fallback", "unverified"]);
        assert_eq!(column(&check(&paths, 0, &[c"/proc"]), "storage"), ["unverified", "direct", "fallback", "direct"]);
    }
}
