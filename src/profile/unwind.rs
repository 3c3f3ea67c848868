//! Walks the calling thread's stack by its unwind tables, so that no frame pointers are needed.
#![allow(unsafe_code, reason = "reads registers and the stack")]

use std::arch::asm;
use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;

use framehop::{
    CacheNative, FrameAddress, MayAllocateDuringUnwind, UnwindRegsNative, Unwinder, UnwinderNative,
};

use super::chain::Chain;
use super::modules;
use crate::sys::{memory, thread};

/// Of a deeper stack, the outermost frames are left out.
const MAX_FRAMES: usize = 128;

/// Picked by CPU. A thread that finds one taken goes on to the next, or makes one.
static WALKERS: [Chain<Mutex<Walker>>; 64] = [const { Chain::new() }; _];

#[derive(Default)]
#[repr(align(128))]
struct Walker {
    unwinder: UnwinderNative<&'static [u8], MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    /// The code of the modules that the unwinder has.
    known: Vec<Range<u64>>,
    frames: Vec<u64>,
}

/// Calls `use_stack` with an address inside each call on the stack, innermost first.
#[inline]
pub(super) fn with_stack<R>(use_stack: impl FnOnce(&[u64]) -> R) -> R {
    let walkers = &WALKERS[thread::current_cpu().unwrap_or(0) % WALKERS.len()];
    let mut walker = walkers.find_or_add(|walker| walker.try_lock().ok(), Mutex::default);
    walker.walk();
    use_stack(&walker.frames)
}

impl Walker {
    #[inline(always)]
    fn walk(&mut self) {
        let (pc, mut registers) = registers();
        let (start, mut frame) = (registers.sp(), FrameAddress::from_instruction_pointer(pc));
        let len = readable_end(start) - start;
        // Code with no tables, or with wrong ones, may lead anywhere.
        let mut read = |address: u64| match address.wrapping_sub(start) < len && address.is_multiple_of(8) {
            // SAFETY: the word lies in this thread's stack, above the stack pointer.
            true => Ok(unsafe { (address as *const u64).read_volatile() }),
            false => Err(()),
        };
        self.frames.clear();
        while self.frames.len() < MAX_FRAMES
            && self.knows(frame.address_for_lookup())
            && let Ok(Some(next)) =
                self.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read)
            && let Some(next) = FrameAddress::from_return_address(next)
        {
            frame = next;
            self.frames.push(frame.address_for_lookup());
        }
    }

    #[inline]
    fn knows(&mut self, address: u64) -> bool {
        self.known.iter().any(|code| code.contains(&address)) || self.learn(address)
    }

    #[cold]
    fn learn(&mut self, address: u64) -> bool {
        let Some(module) = modules::containing(address) else { return false };
        self.unwinder.add_module(module.tables.clone());
        self.known.push(module.code.clone());
        true
    }
}

/// The end of the thread's stack. Of another stack, such as a fiber's, only one page is known to be there.
#[inline]
fn readable_end(stack_pointer: u64) -> u64 {
    thread_local!(static STACK: Cell<Option<(u64, u64)>> = const { Cell::new(None) });
    let (start, end) = STACK.get().unwrap_or_else(|| own_stack().unwrap_or_default());
    STACK.set(Some((start, end)));
    if (start..end).contains(&stack_pointer) {
        end
    } else {
        stack_pointer.next_multiple_of(memory::page_size() as u64)
    }
}

#[cold]
fn own_stack() -> Option<(u64, u64)> {
    let (mut start, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: the outputs are live, and the attributes are used only once they have been filled in.
    unsafe {
        let mut attributes = std::mem::zeroed();
        (libc::pthread_getattr_np(libc::pthread_self(), &raw mut attributes) == 0).then_some(())?;
        libc::pthread_attr_getstack(&raw const attributes, &raw mut start, &raw mut len);
        libc::pthread_attr_destroy(&raw mut attributes);
    }
    Some((start as u64, start as u64 + len as u64))
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn registers() -> (u64, UnwindRegsNative) {
    let (pc, sp, bp);
    // SAFETY: it only copies registers. The outputs are named, so that none of them is `rbp`.
    unsafe {
        asm!("lea rax, [rip]", "mov rcx, rsp", "mov rdx, rbp", out("rax") pc, out("rcx") sp, out("rdx") bp, options(nomem, preserves_flags));
    }
    (pc, UnwindRegsNative::new(pc, sp, bp))
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn registers() -> (u64, UnwindRegsNative) {
    use framehop::aarch64::PtrAuthMask;
    let (pc, sp, fp, lr);
    // SAFETY: it only copies registers. The outputs are named, so that none of them is an input.
    unsafe {
        asm!("adr x0, .", "mov x1, sp", "mov x2, x29", "mov x3, x30", out("x0") pc, out("x1") sp, out("x2") fp, out("x3") lr, options(nomem, preserves_flags));
    }
    let mask = PtrAuthMask(u64::MAX >> (u64::BITS - crate::meta::ADDRESS_BITS));
    (pc, UnwindRegsNative::new_with_ptr_auth_mask(mask, lr, sp, fp))
}
