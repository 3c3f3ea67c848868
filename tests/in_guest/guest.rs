//! Changes the guest's settings for the length of a test.

use std::fs;
use std::ops::Deref;
use std::process::Command;

use crate::support::child::{Isolated, is_isolated};
use crate::support::kernel::{node_at, read_number};
use crate::support::{KIB, MIB, addr, objects};

pub const THP_ENABLED: &str = "/sys/kernel/mm/transparent_hugepage/enabled";

pub fn shell(command: &str) -> String {
    let output = Command::new("bash").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A file under `/sys` or `/proc` that gets its old value back on drop.
pub struct Setting(Option<(String, String)>);

/// An isolated process runs its test from the top again, and must leave settings to its parent.
pub fn set(path: &str, value: impl ToString) -> Setting {
    Setting((!is_isolated()).then(|| {
        let old = fs::read_to_string(path).unwrap();
        fs::write(path, value.to_string()).unwrap();
        let chosen =
            old.split_once('[').and_then(|(_, rest)| rest.split_once(']')).map_or(&*old, |(mode, _)| mode);
        (path.into(), chosen.into())
    }))
}

impl Drop for Setting {
    fn drop(&mut self) {
        self.0.iter().for_each(|(path, old)| fs::write(path, old).unwrap());
    }
}

/// The number after `key` in a file of the kernel's.
pub fn figure(path: &str, key: &str) -> usize {
    let text = fs::read_to_string(path).unwrap();
    text.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn pool_file(node: u32, page: usize, name: &str) -> String {
    format!("/sys/devices/system/node/node{node}/hugepages/hugepages-{}kB/{name}", page / KIB)
}

/// Gives each node's pool this many free pages. Those that earlier tests leaked on purpose stay in it: as surplus
/// pages, they would make the kernel keep as many free ones on the other node.
pub fn set_pools(page: usize, pages: usize) -> [Setting; 2] {
    let taken = pages_taken(page);
    [0, 1].map(|node| set(&pool_file(node, page, "nr_hugepages"), taken[node as usize] + pages))
}

/// Counts the pages that are taken from each node's pool, without allocating.
pub fn page_counter(page: usize) -> impl Fn() -> [usize; 2] {
    let files = [0, 1].map(|node| ["nr_hugepages", "free_hugepages"].map(|name| pool_file(node, page, name)));
    move || files.each_ref().map(|[all, free]| read_number(all) - read_number(free))
}

pub fn pages_taken(page: usize) -> [usize; 2] {
    page_counter(page)()
}

/// Makes a cgroup with one limit, and returns its folder.
pub fn cgroup(file: &str, value: &str) -> String {
    let folder = format!("/sys/fs/cgroup/{file}-{value}");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+hugetlb +cpuset +memory").unwrap();
    fs::create_dir_all(&folder).unwrap();
    fs::write(format!("{folder}/{file}"), value).unwrap();
    folder
}

impl Isolated {
    pub fn in_cgroup(self, file: &str, value: &str) -> Self {
        let members = cgroup(file, value) + "/cgroup.procs";
        self.before_start(move || fs::write(&members, "0").unwrap())
    }
}

/// Covers `path` with an empty folder, for this process and its children.
pub fn hide(path: &std::ffi::CStr) {
    let none = std::ptr::null();
    // SAFETY: the paths are C strings, and the other arguments may be null.
    unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        assert_eq!(libc::mount(none, c"/".as_ptr(), none, libc::MS_REC | libc::MS_PRIVATE, none.cast()), 0);
        assert_eq!(libc::mount(none, path.as_ptr(), c"tmpfs".as_ptr(), 0, none.cast()), 0);
    }
}

/// Small, medium and large objects: 16 MiB of each.
pub fn assortment() -> Vec<Box<[u8]>> {
    [400, 100 * KIB, 4 * MIB].into_iter().flat_map(|size| objects(size, 16 * MIB)).collect()
}

/// How many of the objects the kernel has on another node than this.
pub fn strays(objects: &[impl Deref<Target = [u8]>], node: u32) -> usize {
    objects.iter().filter(|object| node_at(addr(&***object)) != node).count()
}

/// A device-mapper device. A drop removes it, after unmounting `/run/m/NAME`.
pub struct Mapped(&'static str);

pub fn map(name: &'static str, table: &str) -> Mapped {
    shell(&format!("modprobe -a dm_mod dm_log_writes ext4; dmsetup create {name} --table '{table}'"));
    Mapped(name)
}

impl Drop for Mapped {
    fn drop(&mut self) {
        shell(&format!("umount -q /run/m/{0} || true; dmsetup remove --retry {0}", self.0));
    }
}
