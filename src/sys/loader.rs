//! The dynamic loader: where this crate has been loaded, and keeping it there.
#![allow(unsafe_code, reason = "calls into the C library")]

use super::elf::find_image;

/// Whether this crate is part of the program itself, rather than of a shared library.
pub(crate) fn is_in_the_program() -> bool {
    let headers = find_image(|image| image.is_ours().then_some(image.segments.as_ptr().addr()));
    headers == Some(super::process::auxiliary_value(libc::AT_PHDR))
}

/// Threads hold exit hooks into this code, the helper runs it, and objects may outlive `dlclose`.
///
/// Only a constructor may call this: elsewhere it could deadlock. musl never unloads, and a static program has no loader.
pub(crate) fn pin_this_library() {
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    if let Some(path) =
        find_image(|image| (image.is_ours() && !image.path.is_empty()).then_some(image.path.as_ptr()))
    {
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        // SAFETY: the path is a C string that lasts as long as this library.
        super::errno::preserving(|| unsafe { libc::dlopen(path, flags) });
    }
}
