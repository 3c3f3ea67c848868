//! The instructions that move stores out of the CPU's caches.
#![allow(unsafe_code, reason = "is assembly")]

pub(super) use arch::*;

/// The unit of non-temporal stores.
pub(super) const LINE: usize = 64;

/// A `memcpy` that the compiler cannot see into, since other threads and devices share the memory.
///
/// # Safety
///
/// Both ranges are mapped, and apart.
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the caller passes two mapped ranges that do not overlap.
    unsafe {
        std::hint::black_box(libc::memcpy as unsafe extern "C" fn(_, _, _) -> _)(to.cast(), from.cast(), len)
    };
}

#[cfg(target_arch = "x86_64")]
mod arch {
    use std::arch::asm;
    use std::arch::x86_64::{__cpuid, __cpuid_count};

    use super::LINE;

    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
    pub enum Flush {
        Clflush,
        Clflushopt,
        Clwb,
    }

    impl Flush {
        #[allow(unused_unsafe, reason = "`cpuid` is safe only in newer Rust")]
        pub fn best() -> Option<Self> {
            // SAFETY: every x86-64 has the instruction.
            let features = unsafe { if __cpuid(0).eax >= 7 { __cpuid_count(7, 0).ebx } else { 0 } };
            let known = [(24, Self::Clwb), (23, Self::Clflushopt)]
                .into_iter()
                .find(|(bit, _)| features >> bit & 1 != 0);
            Some(known.map_or(Self::Clflush, |(_, flush)| flush))
        }

        pub fn name(self) -> &'static str {
            ["clflush", "clflushopt", "clwb"][self as usize]
        }

        /// # Safety
        ///
        /// The range is mapped, and the CPU has this instruction.
        pub unsafe fn lines(self, start: *mut u8, len: usize) {
            for line in (start.addr() & !(LINE - 1)..start.addr() + len).step_by(LINE) {
                // SAFETY: the caller passes a mapped range, and runs on a CPU that has this instruction.
                unsafe {
                    match self {
                        Self::Clwb => asm!("clwb [{}]", in(reg) line, options(nostack)),
                        Self::Clflushopt => asm!("clflushopt [{}]", in(reg) line, options(nostack)),
                        Self::Clflush => asm!("clflush [{}]", in(reg) line, options(nostack)),
                    }
                }
            }
        }

        /// Stores whole lines, in order, past the cache.
        ///
        /// # Safety
        ///
        /// The target is mapped and aligned to a line.
        pub unsafe fn stream(self, to: *mut u8, lines: &[[u8; LINE]]) {
            for (index, line) in lines.iter().enumerate() {
                // SAFETY: the caller passes a target that is mapped and aligned to a line.
                unsafe {
                    asm!(
                        "movdqu {a}, [{from}]", "movdqu {b}, [{from} + 16]", "movdqu {c}, [{from} + 32]", "movdqu {d}, [{from} + 48]",
                        "movntdq [{to}], {a}", "movntdq [{to} + 16], {b}", "movntdq [{to} + 32], {c}", "movntdq [{to} + 48], {d}",
                        from = in(reg) line.as_ptr(), to = in(reg) to.add(index * LINE),
                        a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                        options(nostack, preserves_flags),
                    );
                }
            }
        }
    }

    pub fn fence() {
        // SAFETY: it only orders stores.
        unsafe { asm!("sfence", options(nostack, preserves_flags)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use std::arch::asm;

    use super::LINE;

    /// `dc cvap`, which cleans a line to the point of persistence.
    #[derive(Clone, Copy, Debug)]
    pub struct Flush {
        line: usize,
    }

    impl Flush {
        pub fn best() -> Option<Self> {
            let cache_type: usize;
            // SAFETY: Linux lets programs read this register.
            unsafe { asm!("mrs {}, ctr_el0", out(reg) cache_type, options(nomem, nostack)) };
            std::arch::is_aarch64_feature_detected!("dpb")
                .then_some(Self { line: 4 << (cache_type >> 16 & 15) })
        }

        pub fn name(self) -> &'static str {
            "dc cvap"
        }

        /// # Safety
        ///
        /// The range is mapped.
        pub unsafe fn lines(self, start: *mut u8, len: usize) {
            for line in (start.addr() & !(self.line - 1)..start.addr() + len).step_by(self.line) {
                // SAFETY: the caller passes a mapped range, and `best` has found the instruction.
                unsafe { asm!("sys #3, c7, c12, #1, {}", in(reg) line, options(nostack)) };
            }
        }

        /// Arm's non-temporal stores are only hints, so these are flushed like any others.
        ///
        /// # Safety
        ///
        /// The target is writable, and does not overlap `lines`.
        pub unsafe fn stream(self, to: *mut u8, lines: &[[u8; LINE]]) {
            // SAFETY: the caller passes a writable target that lies apart from the lines.
            unsafe {
                super::copy(to, lines.as_ptr().cast(), size_of_val(lines));
                self.lines(to, size_of_val(lines));
            }
        }
    }

    pub fn fence() {
        // SAFETY: it only orders accesses.
        unsafe { asm!("dsb sy", options(nostack, preserves_flags)) };
    }
}

/// Other architectures have no flush instruction here, so they use only `msync`.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod arch {
    #[derive(Clone, Copy, Debug)]
    pub enum Flush {}

    impl Flush {
        pub fn best() -> Option<Self> {
            None
        }

        pub fn name(self) -> &'static str {
            match self {}
        }

        pub unsafe fn lines(self, _: *mut u8, _: usize) {}

        pub unsafe fn stream(self, _: *mut u8, _: &[[u8; super::LINE]]) {}
    }

    pub fn fence() {}
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_that_the_cpu_has_leaves_the_bytes_as_stored() {
        #[repr(align(64))]
        struct Lines([[u8; LINE]; 4]);
        for flush in [Flush::Clflush, Flush::Clflushopt, Flush::Clwb]
            .into_iter()
            .filter(|&flush| Some(flush) <= Flush::best())
        {
            let (mut to, from) = (
                Lines([[0; LINE]; 4]),
                std::array::from_fn::<_, 2, _>(|line| std::array::from_fn(|at| (line * 64 + at) as u8)),
            );
            // SAFETY: the ranges are live and aligned, and the CPU has the instruction.
            unsafe {
                flush.stream(to.0[1..].as_mut_ptr().cast(), &from);
                flush.lines(to.0.as_mut_ptr().cast::<u8>().add(63), 130);
            }
            fence();
            assert_eq!(to.0, [[0; LINE], from[0], from[1], [0; LINE]]);
        }
    }
}
