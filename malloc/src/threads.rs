//! Gives the heap the two moments at which a C program's helper thread can start: in a constructor, and just after the
//! program has made a thread itself. Inside `malloc` the C library may hold the locks that a new thread needs.

use core::ffi::{c_int, c_void};
use core::mem::transmute;
use core::ptr::null_mut;
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use megablock::__malloc as heap;

use crate::linked::{self, address};

type Body = extern "C" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut libc::pthread_t, *const libc::pthread_attr_t, Body, *mut c_void) -> c_int;

/// It runs after the heap's own constructor.
#[used]
#[unsafe(link_section = ".init_array.00205")]
static CONSTRUCTOR: extern "C" fn() = on_load;

/// A linker takes from a static library only what something refers to.
pub(crate) fn keep_linked() {
    core::hint::black_box(&CONSTRUCTOR);
}

extern "C" fn on_load() {
    next_create();
    // The heap reads its settings at the first allocation.
    // SAFETY: the object is freed once, by the allocator that has made it.
    unsafe { linked::free(linked::malloc(1)) };
    heap::note_loaded();
}

/// The `pthread_create` that ours has replaced. The first call looks it up, at the latest in our constructor. Later the
/// loader's lock could deadlock.
fn next_create() -> Option<Create> {
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    if NEXT.load(Relaxed).is_null() {
        // SAFETY: the name is a C string.
        let by_loader = || unsafe { libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr()) };
        NEXT.store(create_in_static_libc().unwrap_or_else(by_loader), Relaxed);
    }
    // SAFETY: the address is null, or that of a function of this type.
    unsafe { transmute::<*mut c_void, Option<Create>>(NEXT.load(Relaxed)) }
}

/// A static program has no next definition, but glibc's archive has another name for its own.
fn create_in_static_libc() -> Option<*mut c_void> {
    // A weak reference takes nothing from an archive. This function is public, and brings the other with it.
    core::hint::black_box(address!("thrd_create"));
    // Not `__pthread_create`, which glibc 2.28 requires and does not define, so that even a weak reference fails to link.
    let create = address!(weak "__pthread_create_2_1");
    (!create.is_null()).then(|| create.cast_mut().cast())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pthread_create(
    thread: *mut libc::pthread_t,
    attributes: *const libc::pthread_attr_t,
    body: Body,
    argument: *mut c_void,
) -> c_int {
    let Some(create) = next_create() else { return libc::ENOSYS };
    // SAFETY: the arguments are those of a caller of `pthread_create`.
    let error = unsafe { create(thread, attributes, body, argument) };
    if error == 0 {
        heap::note_new_thread();
    }
    error
}
