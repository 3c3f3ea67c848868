//! The fast paths once more, in x86-64 assembly, for a user's debug build.
//!
//! Cargo compiles a dependency with no optimisation there, and a crate cannot ask for any. An allocation and its checked free
//! are then 800 instructions, and ten times as slow as the C library's. These take about 90.
//!
//! Each function does just what the Rust that it names does. In any case but the commonest it leaves the object and its bin as
//! they were, and the caller goes on to that Rust. So all refusals, messages and slow paths exist once.
//!
//! A build with `--cfg megablock_invariants` has no shortcuts, so that its tests run the code that a release does.
#![allow(unsafe_code, reason = "reads records and changes bins in assembly")]

use core::alloc::Layout;
use core::arch::naked_asm;
use core::mem::offset_of;
use core::sync::atomic::AtomicUsize;

use super::Heap;
use super::blocks::{BLOCK, BLOCKS_PER_MBLOCK};
use super::cache::BINS_LAYOUT as BINS;
use super::chunk::Chunk;
use super::class::{Class, MAX_SMALL, Shape};
use super::marks::{MARK_FACTOR, MARK_MASK};
use super::span::Span;
use crate::mblock::Placement;
use crate::meta::{LEAF_LEN, MBLOCK_SHIFT, ROOT_LEN};
use crate::sys::Plain;

// `lent_class` tells a chunk of spans by the lowest bit of its placement.
const _: () = {
    let mut index = 0;
    while index < Placement::COUNT as u8 {
        assert!(Placement::from_index(index).holds_spans() == (index % 2 == 1));
        index += 1;
    }
};

/// What `lent_class` gives in place of a class's index.
const NO_CLASS: usize = usize::MAX;

/// All that the assembly needs for one heap.
#[repr(C)]
pub(crate) struct Shortcuts {
    /// Where each thread has the address of its bins, from its thread pointer. Until `open` it is zero.
    thread_offset: AtomicUsize,
    page_map: AtomicUsize,
    /// By a layout's last byte, over eight.
    classes: [Class; MAX_SMALL / 8],
    shapes: [Shape; Class::COUNT],
}

/// Assembles a function whose first argument is a `Shortcuts`. The clause `find_class` is `Class::of`, for a size and an alignment that
/// it overwrites. It puts the index in `rax`, or jumps to the label 9.
macro_rules! shortcut {
    ($(find_class($size:literal, $align:literal),)? [$($line:literal),* $(,)?], $($operands:tt)*) => {
        naked_asm!(
            ".cfi_startproc",
            $(
                concat!("lea rax, [", $size, " - 1]"),
                concat!("dec ", $align),
                concat!("or rax, ", $align),
                "cmp rax, {max_small}",
                "jae 9f",
                concat!("cmp ", $align, ", {block}"),
                "jae 9f",
                "shr rax, 3",
                "movzx eax, byte ptr [rdi + rax + {classes}]",
            )?
            $($line,)*
            ".cfi_endproc",
            // This comment in the assembly uses the operands that not every function needs.
            "/* {max_small} {block} {classes} {thread_offset} */",
            max_small = const MAX_SMALL,
            block = const BLOCK,
            classes = const offset_of!(Shortcuts, classes),
            thread_offset = const offset_of!(Shortcuts, thread_offset),
            $($operands)*
        )
    };
}

impl Shortcuts {
    pub const fn closed() -> Self {
        Self {
            thread_offset: AtomicUsize::new(0),
            page_map: AtomicUsize::new(0),
            classes: Class::table(8),
            shapes: *Class::SHAPES,
        }
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.thread_offset.read() == 0
    }

    /// # Safety
    ///
    /// The heap lasts. At this offset from its thread pointer, every thread has the address of its bins in that heap, or of
    /// bins that are never opened.
    pub unsafe fn open(&self, heap: &Heap, thread_offset: usize) {
        self.page_map.publish(heap.shared.page_map.root_address());
        self.thread_offset.publish(thread_offset);
    }

    /// `Bins::pop` and `marks::unmark`, for a layout. It gives null if it has done nothing.
    #[unsafe(naked)]
    pub extern "C" fn alloc(&self, size: usize, align: usize) -> *mut u8 {
        shortcut!(
            find_class("rsi", "rdx"),
            [
                "mov rcx, [rdi + {thread_offset}]",
                "test rcx, rcx",
                "jz 9f",
                "imul rax, rax, {bin_size}",
                "add rax, fs:[rcx]",
                // The top is lowered before the floor is read, as the protocol of a bin demands.
                "mov rcx, [rax + {top}]",
                "lea rdx, [rcx - 8]",
                "mov [rax + {top}], rdx",
                "cmp rcx, [rax + {floor}]",
                "jbe 8f",
                "mov rax, [rdx]",
                "mov qword ptr [rax], 0",
                "ret",
                "8: mov [rax + {top}], rcx",
                "9: xor eax, eax",
                "ret",
            ],
            bin_size = const BINS.bin_size,
            top = const BINS.first_top,
            floor = const BINS.first_floor,
        )
    }

    /// The quick part of `checks::check_lent`. It gives the index of the layout's class, or `NO_CLASS` for any doubt.
    #[unsafe(naked)]
    extern "C" fn lent_class(&self, object: *mut u8, size: usize, align: usize) -> usize {
        shortcut!(
            find_class("rdx", "rcx"),
            [
                "cmp qword ptr [rdi + {thread_offset}], 0",
                "je 9f",
                // rdx: the chunk.
                "mov rcx, rsi",
                "shr rcx, {mblock_shift} + {leaf_shift}",
                "cmp rcx, {root_len}",
                "jae 9f",
                "mov rdx, [rdi + {page_map}]",
                "mov rdx, [rdx + 8 * rcx]",
                "test rdx, rdx",
                "jz 9f",
                "mov rcx, rsi",
                "shr rcx, {mblock_shift}",
                "and ecx, (1 << {leaf_shift}) - 1",
                "imul rcx, rcx, {chunk_size}",
                "add rdx, rcx",
                "cmp word ptr [rdx + {arena}], 0",
                "je 9f",
                "test byte ptr [rdx + {placement}], 1",
                "jz 9f",
                // rdx: the span.
                "mov rcx, rsi",
                "shr rcx, {block_shift}",
                "and ecx, {blocks} - 1",
                "movzx ecx, byte ptr [rdx + rcx + {entries}]",
                "imul rcx, rcx, {span_size}",
                "mov rdx, [rdx + {spans}]",
                "add rdx, rcx",
                "cmp al, [rdx + {class}]",
                "jne 9f",
                // r8: the shape. rcx: the offset in the span, and then the object's index.
                "imul r8, rax, {shape_size}",
                "lea r8, [rdi + r8 + {shapes}]",
                "mov rcx, rsi",
                "sub rcx, [rdx + {addr}]",
                "movzx r9d, word ptr [r8 + {span_blocks}]",
                "shl r9, {block_shift}",
                "cmp rcx, r9",
                "jae 9f",
                "mov r9d, [r8 + {reciprocal}]",
                "imul rcx, r9",
                "cmp ecx, r9d",
                "jae 9f",
                "shr rcx, 32",
                // Neither the bitmap nor a mark may call it free.
                "mov r9, rcx",
                "shr r9, 6",
                "mov r9, [rdx + 8 * r9 + {free}]",
                "bt r9, rcx",
                "jc 9f",
                "mov rcx, {mark_factor}",
                "imul rcx, rsi",
                "mov rdx, {mark_mask}",
                "xor rcx, rdx",
                "cmp rcx, [rsi]",
                "je 9f",
                "ret",
                "9: mov rax, {no_class}",
                "ret",
            ],
            page_map = const offset_of!(Shortcuts, page_map),
            mblock_shift = const MBLOCK_SHIFT,
            leaf_shift = const LEAF_LEN.ilog2(),
            root_len = const ROOT_LEN,
            chunk_size = const size_of::<Chunk>(),
            arena = const offset_of!(Chunk, arena),
            placement = const offset_of!(Chunk, placement),
            spans = const offset_of!(Chunk, spans),
            entries = const offset_of!(Chunk, entries),
            block_shift = const BLOCK.ilog2(),
            blocks = const BLOCKS_PER_MBLOCK,
            span_size = const size_of::<Span>(),
            class = const offset_of!(Span, class),
            addr = const offset_of!(Span, addr),
            free = const offset_of!(Span, free),
            shapes = const offset_of!(Shortcuts, shapes),
            shape_size = const size_of::<Shape>(),
            span_blocks = const offset_of!(Shape, blocks),
            reciprocal = const offset_of!(Shape, reciprocal),
            mark_factor = const MARK_FACTOR,
            mark_mask = const MARK_MASK,
            no_class = const NO_CLASS as isize,
        )
    }

    /// `marks::mark_free` and `Bins::push`. It says whether it has done them.
    ///
    /// # Safety
    ///
    /// `lent_class` has given this index for the object, which the caller gives up.
    #[unsafe(naked)]
    unsafe extern "C" fn push(&self, object: *mut u8, class: usize) -> bool {
        shortcut!(
            [
                "mov r8, [rdi + {thread_offset}]",
                "mov r8, fs:[r8]",
                "mov rax, rsi",
                "sub rax, [r8 + {start}]",
                "cmp rax, [r8 + {len}]",
                "jae 9f",
                "imul rdx, rdx, {bin_size}",
                "add rdx, r8",
                "mov rcx, [rdx + {top}]",
                "cmp rcx, [rdx + {ceiling}]",
                "jae 9f",
                "dec qword ptr [r8 + {until_poll}]",
                "js 9f",
                "mov rax, {mark_factor}",
                "imul rax, rsi",
                "mov r8, {mark_mask}",
                "xor rax, r8",
                "mov [rsi], rax",
                "mov [rcx], rsi",
                "add rcx, 8",
                "mov [rdx + {top}], rcx",
                "mov eax, 1",
                "ret",
                "9: xor eax, eax",
                "ret",
            ],
            start = const BINS.start,
            len = const BINS.len,
            until_poll = const BINS.until_poll,
            bin_size = const BINS.bin_size,
            top = const BINS.first_top,
            ceiling = const BINS.first_ceiling,
            mark_factor = const MARK_FACTOR,
            mark_mask = const MARK_MASK,
        )
    }

    /// Says whether it has freed the object.
    ///
    /// # Safety
    ///
    /// As for `GlobalAlloc::dealloc`.
    #[inline(always)]
    pub unsafe fn dealloc(&self, object: *mut u8, size: usize, align: usize) -> bool {
        let class = self.lent_class(object, size, align);
        // SAFETY: the caller gives up the object.
        class != NO_CLASS && unsafe { self.push(object, class) }
    }

    /// `Class::of`, for a size and an alignment. It gives an index or `NO_CLASS`.
    #[unsafe(naked)]
    extern "C" fn class_of(&self, size: usize, align: usize) -> usize {
        shortcut!(find_class("rsi", "rdx"), ["ret", "9: mov rax, {no_class}", "ret"], no_class = const NO_CLASS as isize,)
    }

    /// `realloc`, which gives null if it has done nothing. If the old object's bin has no room, `free` must free that.
    ///
    /// # Safety
    ///
    /// As for `GlobalAlloc::realloc`.
    #[inline(always)]
    pub unsafe fn realloc(&self, object: *mut u8, old: Layout, size: usize, free: impl FnOnce()) -> *mut u8 {
        let old_size = old.size();
        let align = old.align();
        let class = self.lent_class(object, old_size, align);
        if class == NO_CLASS {
            return core::ptr::null_mut();
        }
        if self.class_of(size, align) == class {
            return object;
        }
        let moved = self.alloc(size, align);
        if moved as usize != 0 {
            // SAFETY: both objects are the caller's, apart, and at least this long. The old one is then given up.
            unsafe {
                libc::memcpy(moved as _, object as _, if size < old_size { size } else { old_size });
                if !self.push(object, class) {
                    free();
                }
            }
        }
        moved
    }
}
