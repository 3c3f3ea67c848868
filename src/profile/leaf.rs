//! Chooses the frame that a sample is charged to: the innermost that is the program's own.
//!
//! Otherwise every profile would have the allocator at its top, or `RawVec::grow`.

use super::symbols::Frame;

/// For pprof, which drops these frames itself when it has had to name a stripped program's.
pub(super) const ALLOCATOR_PATTERN: &str = r".*__rust_(alloc|alloc_zeroed|realloc)|<?megablock(_malloc|::(global::(allocator::Megablock|malloc)|heap|process::debug_caller|profile))\b.*";

const ALLOCATOR: [&str; 6] = [
    "megablock::heap::",
    "megablock::process::debug_caller::",
    "megablock::profile::",
    "megablock::global::allocator::Megablock",
    "megablock::global::malloc::",
    "megablock_malloc::",
];
/// The entry points of C and C++ that have frames of their own.
const FOR_C: [&str; 10] = [
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "aligned_alloc",
    "posix_memalign",
    "memalign",
    "valloc",
    "pvalloc",
    "operator new",
];
const SHIMS: [&str; 3] = ["__rust_alloc", "__rust_alloc_zeroed", "__rust_realloc"];
const LIBRARY_CRATES: [&str; 4] = ["alloc::", "core::", "hashbrown::", "std::"];
const LIBRARY_FOLDERS: [&str; 5] =
    ["/library/alloc/src/", "/library/core/src/", "/library/std/src/", "/rust/deps/", "/hashbrown-"];
/// The program's closures are inlined into these, and their callers say nothing.
const CALLERS_OF_CLOSURES: [&str; 5] =
    ["::call_once", "std::panic", "std::rt::", "std::sys::backtrace::", "std::thread::"];

/// How many of a stack's frames, innermost first, to leave out. `None` is an address with no name.
pub(super) fn frames_to_skip(stack: &[Option<&Frame>]) -> usize {
    let of_allocator =
        stack.iter().rposition(|frame| frame.is_some_and(is_allocator)).map_or(0, |last| last + 1);
    let own = stack.iter().skip(of_allocator).position(|frame| !frame.is_some_and(is_library));
    of_allocator + own.unwrap_or(0)
}

/// The path that says whose a function is: its type's, or for a type such as `T` or `str`, its trait's.
fn owner(name: &str) -> &str {
    let name = name.trim_start_matches(['<', '&']).trim_start_matches("mut ").trim_start_matches("dyn ");
    match name.split_once(" as ") {
        Some((of_type, of_trait)) if !of_type.contains("::") => of_trait,
        _ => name,
    }
}

fn is_allocator(frame: &Frame) -> bool {
    SHIMS.iter().any(|shim| frame.name.ends_with(shim))
        || frame.name.split(['(', '[']).next().is_some_and(|name| FOR_C.contains(&name))
        || ALLOCATOR.iter().any(|path| owner(&frame.name).starts_with(path))
}

fn is_library(frame: &Frame) -> bool {
    let is_library = LIBRARY_CRATES.iter().any(|name| owner(&frame.name).starts_with(name))
        || LIBRARY_FOLDERS.iter().any(|folder| frame.file.contains(folder));
    is_library && (frame.is_inlined || !CALLERS_OF_CLOSURES.iter().any(|part| frame.name.contains(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leaf_of(names: &[&'static str]) -> &'static str {
        let frames: Vec<_> =
            names.iter().map(|&name| Frame { name: name.into(), ..Frame::default() }).collect();
        let stack: Vec<_> =
            frames.iter().map(|frame| Some(frame).filter(|frame| frame.name != "?")).collect();
        names[frames_to_skip(&stack)]
    }

    #[test]
    fn the_allocator_and_collections_are_left_out_and_nothing_else() {
        let below = [
            "megablock::profile::sites::record",
            "?",
            "megablock_malloc::cxx::new_slowly",
            "operator new[](unsigned long, std::nothrow_t const&)",
            "__rustc::__rust_alloc",
            "<alloc::vec::Vec<T,A> as core::clone::Clone>::clone",
            "<T as alloc::string::ToString>::to_string",
            "hashbrown::raw::RawTable<T,A>::reserve_rehash",
        ];
        let leaves = [
            "app::remember",
            "<app::Row as core::clone::Clone>::clone",
            "<T as app::Encode>::encode",
            "allocations::main",
            "malloc_rows",
            "std::sys::backtrace::__rust_begin_short_backtrace",
            "megablock::dma::builder::build",
            "?",
        ];
        for leaf in leaves {
            assert_eq!(leaf_of(&[&below[..], &[leaf, "core::iter::Iterator::fold", "main"]].concat()), leaf);
        }
        assert_eq!(leaf_of(&below), below[5]);
    }
}
