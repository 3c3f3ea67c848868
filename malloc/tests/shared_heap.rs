//! A Rust program that depends on this crate has one heap, with the settings of its builder.
#![cfg(all(target_os = "linux", target_env = "gnu", target_pointer_width = "64"))]

use std::hint::black_box;

use megablock_malloc as _;

const MIB: usize = 1 << 20;

#[global_allocator]
static ALLOC: megablock::Megablock = megablock::Megablock::new().limit(700 * MIB);

#[test]
fn the_c_library_and_rust_share_the_heap() {
    // The C library has allocated before Rust first did.
    assert_eq!(megablock::counters().limit, Some(700 * MIB));
    let text = std::ffi::CString::new(vec![b'x'; 32 * MIB]).unwrap();
    let before = megablock::counters().in_use;
    // SAFETY: the text is a C string, and the copy is freed once.
    unsafe {
        // The copy is made inside the shared C library.
        let copy = black_box(libc::strdup(text.as_ptr()));
        assert!(megablock::counters().in_use >= before + 31 * MIB);
        libc::free(copy.cast());
        assert!(megablock::counters().in_use < before + MIB);
        assert_eq!(
            libc::malloc_usable_size(black_box(Vec::<u8>::with_capacity(100)).as_mut_ptr().cast()),
            104
        );
    }
}
