//! Counts the program's own threads, as the kernel sees them.
//!
//! The kernel's total also has threads that have exited, such as a main thread that has left others running, and the
//! helpers of other copies of this crate. Two helpers that each counted the other would never end.

use core::ffi::CStr;

use super::file::{self, Files};
use super::{Errno, thread};

/// The name by which a helper is known.
pub(crate) const HELPER_NAME: &CStr = c"megablock";
/// A count stops at this many threads.
pub(crate) const MANY: usize = 3;

const PF_EXITING: u64 = 4;
/// A helper blocks all of the first 31 signals but SIGKILL and SIGSTOP, and at times SIGSYS.
const BLOCKED_BY_A_HELPER: u32 = 28;

/// Whether the main thread has exited and left others running. Without `/proc` that is unknown.
pub(crate) fn has_main_thread_exited() -> Option<bool> {
    // The link follows the main thread, which lets go of the program as it exits.
    match file::status(libc::AT_FDCWD, c"/proc/self/exe") {
        Ok(_) => Some(false),
        Err(Errno(libc::ENOENT)) => file::thread_count().map(|_| true),
        Err(_) => None,
    }
}

/// The threads other than an exited main thread. That takes two system calls and no descriptor.
pub(crate) fn upper_bound() -> Option<usize> {
    let has_main_exited = has_main_thread_exited()?;
    Some(file::thread_count()?.saturating_sub(has_main_exited.into()))
}

/// The threads that are no helpers and have not begun to exit, up to `MANY`. That takes a thread for the occasion.
pub(crate) fn count() -> Option<usize> {
    let caller = thread::id();
    file::privately(|files| {
        let (reader, mut count) = (thread::id(), 0);
        files.open(c"/proc/self/task").ok()?.for_each_name(|name| {
            let id = name.to_str().ok().and_then(|name| name.parse::<u32>().ok());
            if id.is_some_and(|id| (id != reader || id == caller) && is_the_programs(files, id)) {
                count += 1;
            }
            count < MANY
        })?;
        Some(count)
    })
}

fn is_the_programs(files: &Files, id: u32) -> bool {
    let mut buffer = [0; 1024];
    let Ok(stat) = files.read_start(format_args!("/proc/self/task/{id}/stat"), &mut buffer) else {
        return false;
    };
    describes_a_program_thread(stat).unwrap_or(true)
}

/// `stat` is a thread's file of that name. The thread's name may have any bytes.
fn describes_a_program_thread(stat: &[u8]) -> Option<bool> {
    let name_start = stat.iter().position(|&byte| byte == b'(')? + 1;
    let name_end = stat.iter().rposition(|&byte| byte == b')')?;
    let rest = str::from_utf8(stat.get(name_end + 1..)?).ok()?;
    // The fields are numbered as in proc(5).
    let field = |number: usize| rest.split_ascii_whitespace().nth(number - 3)?.parse::<u64>().ok();
    let (flags, blocked) = (field(9)?, field(32)?);
    // The threads of a program that is called `megablock` have that name too.
    let is_helper = stat.get(name_start..name_end)? == HELPER_NAME.to_bytes()
        && blocked.count_ones() >= BLOCKED_BY_A_HELPER;
    Some(flags & PF_EXITING == 0 && !is_helper)
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    fn counts(name: &str, flags: u64, blocked: u64) -> Option<bool> {
        let stat = format!("7 ({name}) S 1 7 7 0 -1 {flags} {}{blocked} 0 0\n", "0 ".repeat(22));
        describes_a_program_thread(stat.as_bytes())
    }

    #[test]
    fn helpers_and_exiting_threads_are_not_the_programs() {
        const ALL: u64 = 0x7ffb_feff;
        assert_eq!([counts("megablock", 64, ALL), counts("worker", 68, 0)], [Some(false); 2]);
        assert_eq!([counts("megablock", 64, 0), counts("a) (b", 64, ALL)], [Some(true); 2]);
    }
}
