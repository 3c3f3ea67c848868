//! Makes glibc's own symbols, such as `malloc`, lead to this library's functions.
//!
//! Replacing a function normally rests on the order of the search. But a library that is loaded with `RTLD_DEEPBIND`
//! searches its own dependencies first, and `dlsym` on glibc's handle searches nothing else. Both would get glibc's
//! `free`, and pass it our objects. The loader computes a symbol's address from glibc's table of symbols in memory,
//! so this changes the values in that table. No code changes, and every other name is found as before.
#![allow(unsafe_code, reason = "writes to the C library's table of symbols")]

use core::ffi::CStr;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::Elf64_Sym;

use super::elf::{Image, find_image};
use super::memory::page_size;
use super::syscall::syscall;

/// Does nothing unless this library was loaded before glibc, and so has replaced it for the whole process.
///
/// # Safety
///
/// This library's functions of these names can stand in for glibc's.
pub(crate) unsafe fn redirect_libc(names: &[&CStr]) {
    let mut ours = None;
    find_image(|image| {
        if image.is_glibc() {
            // SAFETY: the caller vouches for the functions.
            return Some(ours.map(|ours| unsafe { redirect(image, ours, names) }));
        }
        if image.is_ours() {
            // SAFETY: this code is running, so its file stays loaded.
            ours = Some(unsafe { core::mem::transmute::<Image<'_>, Image<'static>>(image) });
        }
        None
    });
}

/// # Safety
///
/// The functions of these names in `to` can stand in for those in `from`.
unsafe fn redirect(from: Image<'_>, to: Image<'_>, names: &[&CStr]) -> Option<()> {
    let (mut start, mut end) = (usize::MAX, 0);
    for name in names {
        from.for_each_definition(name, |symbol| {
            (start, end) = (start.min(symbol.addr()), end.max(symbol.addr() + size_of::<Elf64_Sym>()));
        });
    }
    // Older linkers put the table in one segment with the code, and so perhaps on one page.
    let flags = from.segment_at(start)?.p_flags;
    let if_set = |flag, protection| if flags & flag == 0 { 0 } else { protection };
    let usual = libc::PROT_READ | if_set(libc::PF_W, libc::PROT_WRITE) | if_set(libc::PF_X, libc::PROT_EXEC);
    let start = start / page_size() * page_size();
    // SAFETY: the pages keep every right that they have.
    let protect = |protection| unsafe { syscall!(SYS_mprotect, start, end - start, protection) };
    protect(usual | libc::PROT_WRITE).ok()?;
    for (name, target) in names.iter().filter_map(|name| Some((name, to.address_of(name)?))) {
        from.for_each_definition(name, |symbol| {
            // SAFETY: the entry is writable now. The store is atomic, since another thread may be looking it up.
            let value = unsafe { AtomicU64::from_ptr((&raw const (*symbol).st_value).cast_mut()) };
            value.store(target.wrapping_sub(from.bias) as u64, Relaxed);
        });
    }
    let _ = protect(usual);
    Some(())
}
