//! What must happen as the program or library is loaded, before any thread can be inside the heap.
#![allow(unsafe_code, reason = "registers a constructor")]

use std::sync::OnceLock;

use crate::sys::libc_own;
use crate::sys::loader::{self, Loader};
use crate::sys::scheduling::Scheduling;

/// The process as it was before the program changed anything.
pub(super) struct Origin {
    pub loader: Loader,
    pub scheduling: Scheduling,
}

static ORIGIN: OnceLock<Origin> = OnceLock::new();

/// Fork hooks that are registered early take their locks last and drop them first, so the program's own
/// hooks may allocate. Registering at the first allocation could also deadlock inside such a hook.
#[used]
#[unsafe(link_section = ".init_array.00200")]
static CONSTRUCTOR: extern "C" fn() = on_load;

/// A linker drops an object file that nothing refers to, with its constructors.
pub(super) fn keep_linked() {
    core::hint::black_box(&CONSTRUCTOR);
}

extern "C" fn on_load() {
    if loader::is_in_the_program() {
        // SAFETY: the ABI gives the program's own thread-local data a fixed offset.
        unsafe { super::fix_thread_words() };
    }
    libc_own::find_functions();
    super::fork::register();
    #[cfg(feature = "malloc")]
    super::c_caller::on_load();
    ORIGIN.get_or_init(|| Origin { loader: Loader::pin_and_inspect(), scheduling: Scheduling::of_process() });
}

/// `None` only while earlier constructors run.
pub(super) fn origin() -> Option<&'static Origin> {
    ORIGIN.get()
}
