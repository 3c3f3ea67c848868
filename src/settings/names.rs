//! The names of the environment variables, and the one that a wrong name is nearest to.

use core::ffi::CStr;

use super::{read, shown};
use crate::sys::{process, report};

pub const PAGES: &CStr = c"MEGABLOCK_PAGES";
pub const RESERVE: &CStr = c"MEGABLOCK_RESERVE";
pub const STATS: &CStr = c"MEGABLOCK_STATS";
pub const BACKGROUND: &CStr = c"MEGABLOCK_BACKGROUND";
pub const SPLIT: &CStr = c"MEGABLOCK_SPLIT";
pub const SYSTEM: &CStr = c"MEGABLOCK_SYSTEM";
pub const LIMIT: &CStr = c"MEGABLOCK_LIMIT";
pub const RELEASE_DELAY: &CStr = c"MEGABLOCK_RELEASE_DELAY";
pub const PROFILE: &CStr = c"MEGABLOCK_PROFILE";
pub const PROFILE_INTERVAL: &CStr = c"MEGABLOCK_PROFILE_INTERVAL";
pub const MAIN_PID: &CStr = c"MEGABLOCK_MAIN_PID";

const ALL: [&CStr; 11] = [
    PAGES,
    RESERVE,
    STATS,
    BACKGROUND,
    SPLIT,
    SYSTEM,
    LIMIT,
    RELEASE_DELAY,
    PROFILE,
    PROFILE_INTERVAL,
    MAIN_PID,
];
const PREFIX: &[u8] = b"MEGABLOCK_";
/// No real name is longer, and of a wrong one no more is compared.
const LONGEST: usize = 40;

/// Prints a line for each variable that looks like ours and that this build does not read.
pub(super) fn report_unknown() {
    process::for_each_env_name(|name| {
        let is_meant = name.get(..PREFIX.len()).is_some_and(|start| start.eq_ignore_ascii_case(PREFIX));
        if is_meant && !ALL.iter().any(|real| real.to_bytes() == name) {
            let (nearest, name) = (nearest(name), shown(name));
            report::warn(format_args!("ignoring {name}: there is no such setting; did you mean {nearest}?"));
        }
    });
    if !cfg!(feature = "profile") {
        for name in [PROFILE, PROFILE_INTERVAL] {
            read(name, |_| None::<()>, "unset, or the program built with megablock's feature `profile`");
        }
    }
}

/// The real name that shares the longest sequence of letters with this one, for their lengths. Unlike
/// the edit distance, that also finds a name to which a word was added, or from which one is missing.
pub(crate) fn nearest(name: &[u8]) -> &'static str {
    fn ending(name: &[u8]) -> &[u8] {
        name.get(PREFIX.len()..name.len().min(LONGEST)).unwrap_or_default()
    }
    let likeness = |real: &&CStr| {
        let (wrong, real) = (ending(name), ending(real.to_bytes()));
        common_letters(wrong, real) * 1000 / (wrong.len() + real.len())
    };
    ALL.into_iter().rev().max_by_key(likeness).and_then(|real| real.to_str().ok()).unwrap_or_default()
}

/// The length of the longest common subsequence, whatever the case.
fn common_letters(wrong: &[u8], real: &[u8]) -> usize {
    let (mut row, mut longest) = ([0; LONGEST], 0);
    for letter in wrong {
        let mut diagonal = 0;
        longest = 0;
        for (cell, other) in row.iter_mut().zip(real) {
            longest = longest.max(*cell).max(diagonal + usize::from(letter.eq_ignore_ascii_case(other)));
            diagonal = core::mem::replace(cell, longest);
        }
    }
    longest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_and_guesses_find_the_name_that_was_meant() {
        let cases = [
            ("LIMT", LIMIT),
            ("LIMIT ", LIMIT),
            ("MEMORY_LIMIT", LIMIT),
            ("limit", LIMIT),
            ("PAGE", PAGES),
            ("HUGEPAGES", PAGES),
            ("PAGE_SIZE", PAGES),
            ("PRINT_STATS", STATS),
            ("SYTSEM", SYSTEM),
            ("DELAY", RELEASE_DELAY),
            ("RELEASE", RELEASE_DELAY),
            ("PROF", PROFILE),
            ("PROFILER", PROFILE),
            ("PROFILE_FILE", PROFILE),
            ("INTERVAL", PROFILE_INTERVAL),
            ("BACKGROUND_THREAD", BACKGROUND),
        ];
        for (wrong, meant) in cases {
            assert_eq!(Ok(nearest(format!("MEGABLOCK_{wrong}").as_bytes())), meant.to_str(), "{wrong}");
        }
        assert!(ALL.iter().all(|real| Ok(nearest(real.to_bytes())) == real.to_str()));
    }
}
