//! Walks the calling thread's stack by its unwind tables, so that no frame pointers are needed.
#![allow(unsafe_code, reason = "reads registers and the stack")]

use std::arch::asm;
use std::ops::Range;
use std::sync::Mutex;

use framehop::{AllocationPolicy, CacheNative, FrameAddress, UnwindRegsNative, Unwinder, UnwinderNative};

use super::chain::Chain;
use super::sites::Site;
use super::{fallible, modules, stack_bounds};
use crate::meta::ADDRESS_BITS;
use crate::sys::thread;

/// Of a deeper stack, the outermost frames are left out.
const MAX_FRAMES: usize = 128;
/// How many recent walks each walker remembers.
const TRAILS: usize = 32;
/// On aarch64, the other bits of a return address may hold its signature.
const ADDRESS_MASK: u64 = (1 << ADDRESS_BITS) - 1;

/// Picked by CPU. A thread that finds one taken goes on to the next, or makes one.
static WALKERS: [Chain<Mutex<Walker>>; 64] = [const { Chain::new() }; _];

/// Room for the rules of 48 registers, which is more than a function saves. gimli copies such rows over the stack,
/// and its own have 6 KiB each.
struct ShortRows;

impl<T: gimli::ReaderOffset> gimli::UnwindContextStorage<T> for ShortRows {
    type Rules = [(gimli::Register, gimli::RegisterRule<T>); 48];
    type Stack = Box<[gimli::UnwindTableRow<T, Self>; 4]>;
}

impl AllocationPolicy for ShortRows {
    type GimliUnwindContextStorage<T: gimli::ReaderOffset> = Self;
    type GimliEvaluationStorage<R: gimli::Reader> = gimli::StoreOnHeap;
}

#[repr(align(128))]
struct Walker {
    unwinder: UnwinderNative<&'static [u8], ShortRows>,
    cache: CacheNative<ShortRows>,
    /// The code of the modules that the unwinder has.
    known: Vec<Range<u64>>,
    frames: Vec<u64>,
    /// Picked by the stack pointer.
    recent: Vec<Trail>,
}

impl Default for Walker {
    fn default() -> Self {
        let (unwinder, cache, known, frames) = Default::default();
        Self {
            unwinder,
            cache,
            known,
            frames,
            recent: std::iter::repeat_with(Trail::default).take(TRAILS).collect(),
        }
    }
}

/// A walk that need not be repeated while the same return addresses lie in the same places. Checking that is
/// far cheaper, which matters where nearly every large buffer is a sample.
#[derive(Default)]
struct Trail {
    stack_pointer: u64,
    words: Vec<Word>,
    site: Option<&'static Site>,
}

#[derive(Clone, Copy, Default)]
struct Word {
    address: u64,
    value: u64,
}

/// The part of the calling thread's stack that lies above the stack pointer.
#[derive(Clone, Copy)]
struct Stack {
    start: u64,
    len: u64,
}

impl Stack {
    /// Code with no tables, or with wrong ones, may lead anywhere.
    #[inline]
    fn read(self, address: u64) -> Option<u64> {
        let is_inside = address.wrapping_sub(self.start) < self.len && address.is_multiple_of(8);
        // SAFETY: the word lies in this thread's stack, which is mapped up to its end.
        is_inside.then(|| unsafe { (address as *const u64).read_volatile() })
    }
}

/// The site of the calling thread's stack, unless memory has run out.
#[inline]
pub(super) fn current_site() -> Option<&'static Site> {
    let walkers = &WALKERS[thread::current_cpu().unwrap_or(0) % WALKERS.len()];
    let mut walker = walkers
        .find_or_add(|walker| walker.try_lock().ok(), || fallible::if_there_is_room(Mutex::default))?;
    let (pc, registers) = registers();
    let stack =
        Stack { start: registers.sp(), len: stack_bounds::readable_end(registers.sp()) - registers.sp() };
    let index = (stack.start.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize % TRAILS;
    let trail = &walker.recent[index];
    let is_same = trail.stack_pointer == stack.start
        && trail.words.iter().all(|word| stack.read(word.address) == Some(word.value));
    trail.site.filter(|_| is_same).or_else(|| {
        let mut words = std::mem::take(&mut walker.recent[index].words);
        let is_repeatable = walker.walk(stack, pc, registers, &mut words)?;
        let site = Site::of(&walker.frames);
        walker.recent[index] =
            Trail { stack_pointer: stack.start, words, site: site.filter(|_| is_repeatable) };
        site
    })
}

impl Walker {
    /// Fills `frames` with an address inside each call, innermost first, and `words` with where those lie.
    /// Says whether the words decide the result.
    #[inline(never)]
    fn walk(
        &mut self,
        stack: Stack,
        pc: u64,
        mut registers: UnwindRegsNative,
        words: &mut Vec<Word>,
    ) -> Option<bool> {
        let mut frame = FrameAddress::from_instruction_pointer(pc);
        self.frames.clear();
        words.clear();
        self.frames.try_reserve(MAX_FRAMES).and(words.try_reserve(MAX_FRAMES)).ok()?;
        while self.frames.len() < MAX_FRAMES {
            if !self.knows(frame.address_for_lookup()) {
                return Some(false);
            }
            // A step reads the return address and the frame pointer, in either order.
            let mut last = [Word::default(); 2];
            let mut read = |address| {
                stack.read(address).inspect(|&value| last = [Word { address, value }, last[0]]).ok_or(())
            };
            let next = self.unwinder.unwind_frame(frame, &mut registers, &mut self.cache, &mut read);
            let Some(next) = next.ok().flatten().and_then(FrameAddress::from_return_address) else { break };
            words.extend(last.into_iter().find(|word| word.value & ADDRESS_MASK == next.address()));
            frame = next;
            self.frames.push(frame.address_for_lookup());
        }
        Some(words.len() == self.frames.len())
    }

    #[inline]
    fn knows(&mut self, address: u64) -> bool {
        self.known.iter().any(|code| code.contains(&address)) || self.learn(address)
    }

    #[cold]
    fn learn(&mut self, address: u64) -> bool {
        let add = |module: &modules::Module| {
            self.unwinder.add_module(module.tables.clone());
            self.known.push(module.code.clone());
        };
        fallible::if_there_is_room(|| modules::containing(address).map(add)).flatten().is_some()
    }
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
    (pc, UnwindRegsNative::new_with_ptr_auth_mask(PtrAuthMask(ADDRESS_MASK), lr, sp, fp))
}
