//! Rust's runtime ignores SIGPIPE, and `exec` sets it to the default. But systemd starts a service with it ignored,
//! and the service may count on that.
#![allow(unsafe_code, reason = "looks at a signal before the runtime does")]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    // SAFETY: the record may be zeroed, and the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &raw mut action);
        WAS_IGNORED.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    }
}

pub fn keep_sigpipe(command: &mut Command) {
    if WAS_IGNORED.load(Relaxed) {
        // SAFETY: the call installs no handler, and is safe just before `exec`.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
}
