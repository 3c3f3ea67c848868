//! glibc's dynamic loader: keeping this library loaded, and staying clear of the loader's locks.
//!
//! `dlopen` holds a lock that `pthread_create` needs while it waits for the lock of the list of
//! libraries, which `dl_iterate_phdr` holds during its callbacks. A thread that starts another from such a
//! callback can therefore deadlock. No call tells whether that lock is held, so this finds it, by
//! watching which of the loader's mutexes `dl_iterate_phdr` takes, and later only reads it.
//!
//! musl never unloads, and holds no lock during a callback. A static program has no loader.
#![allow(unsafe_code, reason = "calls into the C library, and reads its lock")]

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::elf::find_image;
use crate::tuning::LONG_SPIN;

#[derive(Clone, Copy)]
pub(crate) struct Loader {
    /// The futex word of the lock of the list of libraries.
    list_lock: Option<&'static AtomicU32>,
}

impl Loader {
    /// Only a constructor may call this: elsewhere it could itself deadlock.
    pub fn pin_and_inspect() -> Self {
        #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
        return super::errno::preserving(|| {
            glibc::pin_this_library();
            Self { list_lock: glibc::find_list_lock() }
        })
        .0;
        #[cfg(not(all(target_env = "gnu", not(target_feature = "crt-static"))))]
        Self { list_lock: None }
    }

    /// Whether this thread is in a callback of `dl_iterate_phdr`, or another has been for a while.
    pub fn is_busy(self) -> bool {
        let is_held = |lock: &AtomicU32| {
            core::hint::spin_loop();
            lock.load(Relaxed) != 0
        };
        self.list_lock.is_some_and(|lock| (0..=LONG_SPIN).all(|_| is_held(lock)))
    }
}

/// Where the code of glibc and of its loader lies.
#[cfg(feature = "malloc")]
pub(crate) struct LibcCode([core::ops::Range<usize>; 3]);

#[cfg(feature = "malloc")]
impl LibcCode {
    /// `None` means that the C library is part of the program. Only a constructor may call this.
    pub fn find() -> Option<Self> {
        // Threads had a library of their own before glibc 2.34.
        const NAMES: [&[u8]; 3] = [b"libc.so.", b"libpthread.so.", b"ld-linux"];
        let mut code = [const { 0..0 }; _];
        find_image(|image| {
            let end = image.segments.iter().map(|segment| image.addresses_of(segment).end).max().unwrap_or(0);
            if let Some((range, _)) = code.iter_mut().zip(NAMES).find(|(_, name)| image.is_named(name)) {
                *range = image.bias..end;
            }
            None::<()>
        });
        (!code[0].is_empty()).then_some(Self(code))
    }

    pub fn contains(&self, addr: usize) -> bool {
        self.0.iter().any(|code| code.contains(&addr))
    }
}

/// Whether this crate is part of the program itself, rather than of a shared library.
pub(crate) fn is_in_the_program() -> bool {
    let headers = find_image(|image| image.is_ours().then_some(image.segments.as_ptr().addr()));
    headers == Some(super::process::auxiliary_value(libc::AT_PHDR))
}

#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
mod glibc {
    use core::ffi::c_int;
    use core::mem::zeroed;
    use core::ptr;

    use super::{AtomicU32, Relaxed, find_image};

    const RTLD_DL_SYMENT: c_int = 1;
    /// A `pthread_mutex_t` starts with its futex word, its count and its owner. Programs compile that in.
    const COUNT: usize = 1;
    const OWNER: usize = 2;
    const MOST_LOCKS: usize = 4;

    /// Threads hold exit hooks into this code, the helper runs it, and objects may outlive `dlclose`.
    pub fn pin_this_library() {
        let path =
            find_image(|image| (image.is_ours() && !image.path.is_empty()).then_some(image.path.as_ptr()));
        if let Some(path) = path {
            // SAFETY: the path is a C string that lasts as long as this library.
            unsafe { libc::dlopen(path, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
        }
    }

    /// The loader's global state, which holds its locks.
    fn loader_state() -> Option<&'static [AtomicU32]> {
        // SAFETY: the name is a C string and the outputs are live. The symbol table gives the size of
        // the variable, which lasts as long as the process and is only ever read here.
        unsafe {
            let (start, mut symbol) =
                (libc::dlsym(libc::RTLD_DEFAULT, c"_rtld_global".as_ptr()), ptr::null_mut());
            if start.is_null() {
                libc::dlerror();
                return None;
            }
            libc::dladdr1(start, &mut zeroed(), &raw mut symbol, RTLD_DL_SYMENT);
            let len = symbol.cast::<libc::Elf64_Sym>().as_ref()?.st_size as usize;
            Some(core::slice::from_raw_parts(start.cast(), len / size_of::<AtomicU32>()))
        }
    }

    pub fn find_list_lock() -> Option<&'static AtomicU32> {
        let (state, me) = (loader_state()?, crate::sys::thread::id());
        let depth = |lock: &[AtomicU32]| {
            let is_mine = lock[0].load(Relaxed) != 0 && lock[OWNER].load(Relaxed) == me;
            if is_mine { lock[COUNT].load(Relaxed) } else { 0 }
        };
        // During `dlopen`, this thread holds another of the loader's locks both inside and outside.
        let mut held_inside = [None; MOST_LOCKS];
        find_image(|_| {
            let held = state.windows(OWNER + 1).step_by(2).filter(|lock| depth(lock) > 0);
            held_inside.iter_mut().zip(held).for_each(|(slot, lock)| *slot = Some((lock, depth(lock))));
            Some(())
        });
        held_inside.into_iter().flatten().find(|&(lock, inside)| depth(lock) + 1 == inside)?.0.first()
    }
}
