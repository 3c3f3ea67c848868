//! What must happen as the program or library is loaded, before any thread can be inside the heap.
#![allow(unsafe_code, reason = "registers a constructor")]

use super::state::{AT_LOAD, AtLoad};
use super::{fork, helper, locals};
use crate::sys::scheduling::Scheduling;
use crate::sys::{libc_own, loader};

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
    let is_in_the_program = loader::is_in_the_program();
    if is_in_the_program {
        // SAFETY: the ABI gives the program's own thread-local data a fixed offset.
        unsafe { locals::fix_thread_words() };
    }
    libc_own::find_functions();
    fork::register();
    loader::pin_this_library();
    AT_LOAD.get_or_init(|| AtLoad { scheduling: Scheduling::of_process(), is_in_the_program });
    // An earlier constructor may have started the heap, and threads.
    helper::start_if_wanted();
}
