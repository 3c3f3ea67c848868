//! Places the fast paths, so that each has a cache line to start on and an address that nothing can replace.

/// Puts a fast path in a section of its own, at the start of a cache line.
macro_rules! fast_path {
    ($section:literal, $function:item) => {
        core::arch::global_asm!(
            concat!(".pushsection ", $section, ",\"ax\",@progbits"),
            ".balign 64",
            ".popsection"
        );
        #[unsafe(link_section = $section)]
        $function
    };
}

pub(crate) use fast_path;

unsafe extern "C" {
    // The linker defines these.
    pub(crate) static __start_megablock_malloc: u8;
    #[cfg(all(feature = "cxx", panic = "unwind"))]
    pub(crate) static __start_megablock_free: u8;
}
