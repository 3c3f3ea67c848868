//! What the kernel's settings say about transparent hugepages.
#![allow(unsafe_code, reason = "calls prctl")]

use core::fmt::Arguments;

use super::file::Files;
use super::syscall::syscall;

const ROOT: &str = "/sys/kernel/mm/transparent_hugepage";

/// Which mappings get transparent hugepages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Always,
    Madvise,
    Never,
}

/// Parses a line such as `always [madvise] never`. `inherit` gives `None`.
pub(crate) fn parse_mode(line: &str) -> Option<Mode> {
    match line.split_once('[')?.1.split_once(']')?.0 {
        "always" => Some(Mode::Always),
        "madvise" => Some(Mode::Madvise),
        "never" => Some(Mode::Never),
        _ => None,
    }
}

/// The mode for hugepages of `size` bytes. Since Linux 6.8 each size can override the global one.
pub(crate) fn mode(files: &Files, size: usize) -> Option<Mode> {
    let read = |path: Arguments<'_>| parse_mode(files.read_line(path, &mut [0; 64])?);
    read(format_args!("{ROOT}/hugepages-{}kB/enabled", size >> 10))
        .or_else(|| read(format_args!("{ROOT}/enabled")))
}

/// The size of a transparent hugepage: what one page of page-table entries maps, unless sysfs says. x86-64 has no other.
pub(crate) fn size(files: &Files) -> usize {
    let page = super::memory::page_size();
    let usual = page * (page / size_of::<u64>());
    if cfg!(target_arch = "x86_64") {
        return usual;
    }
    files
        .read_number(format_args!("{ROOT}/hpage_pmd_size"))
        .filter(|size| size.is_power_of_two())
        .unwrap_or(usual)
}

/// Whether the process has turned THPs off, even for advised mappings.
pub(super) fn is_disabled_for_process() -> bool {
    // An answer of 3 means "except where advised".
    // SAFETY: this request only reads a flag.
    unsafe { syscall!(SYS_prctl, libc::PR_GET_THP_DISABLE) == Ok(1) }
}

/// How often a fault or a collapse anywhere on the machine has had to compact memory itself.
pub(super) fn compaction_stalls(files: &Files) -> Option<u64> {
    const KEY: &str = "\ncompact_stall ";
    let (file, mut buffer, mut len) = (files.open(c"/proc/vmstat").ok()?, [0; 6144], 0);
    while let count @ 1.. = file.read(buffer.get_mut(len..)?).ok()? {
        len += count;
    }
    core::str::from_utf8(buffer.get(..len)?).ok()?.split_once(KEY)?.1.split_once('\n')?.0.parse().ok()
}
