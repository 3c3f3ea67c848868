//! What `include/megablock.h` declares.

#[unsafe(no_mangle)]
pub unsafe extern "C" fn megablock_get_counters(result: *mut u8, size: usize) -> usize {
    let all = megablock::counters();
    // New fields go at the end.
    let counters = [
        all.in_use,
        all.resident,
        all.untouched,
        all.peak_resident,
        all.cached,
        all.released,
        all.huge_1g,
        all.huge_2m,
        all.thp,
        all.small,
        all.metadata,
        all.splits,
        all.collapses,
        all.fallbacks,
        all.limit.unwrap_or(0),
    ];
    let size = if result.is_null() { 0 } else { size };
    let known = size.min(size_of_val(&counters));
    // SAFETY: the caller passes room for `size` bytes.
    unsafe {
        result.write_bytes(0, size);
        result.copy_from_nonoverlapping(counters.as_ptr().cast(), known);
    }
    known
}

#[unsafe(no_mangle)]
pub extern "C" fn megablock_trim() -> usize {
    megablock::trim()
}

#[unsafe(no_mangle)]
pub extern "C" fn megablock_flush_thread_cache() {
    megablock::flush_thread_cache();
}

#[unsafe(no_mangle)]
pub extern "C" fn megablock_set_limit(bytes: usize) {
    megablock::set_limit(bytes);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn megablock_dump_profile(path: *const core::ffi::c_char) -> core::ffi::c_int {
    #[cfg(feature = "profile")]
    {
        use std::os::unix::ffi::OsStrExt;
        if path.is_null() {
            return libc::EINVAL;
        }
        // SAFETY: the caller passes a C string.
        let path = std::ffi::OsStr::from_bytes(unsafe { core::ffi::CStr::from_ptr(path) }.to_bytes());
        let mut profile = Vec::new();
        let written = megablock::profile::dump(&mut profile).and_then(|()| std::fs::write(path, profile));
        written.map_or_else(|error| error.raw_os_error().unwrap_or(libc::ENODATA), |()| 0)
    }
    #[cfg(not(feature = "profile"))]
    {
        let _ = path;
        libc::ENOSYS
    }
}
