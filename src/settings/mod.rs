//! The heap's settings. The environment wins over the builder.

pub(crate) mod names;
mod parse;
mod values;

use core::ffi::CStr;

#[cfg(any(test, fuzzing))]
pub(crate) use names::nearest as nearest_name;
use parse::bare;
pub(crate) use parse::{parse_delay, parse_limit, parse_switch};
pub use parse::{parse_pages, parse_size};
pub(crate) use values::{Background, Settings};

use crate::sys::{process, report};

impl Settings {
    /// This also reports each variable that will have no effect.
    pub fn overridden_by_environment(self) -> Self {
        names::report_unknown();
        let switch = |name| read(name, parse_switch, "1 or 0 (or on, off, yes, no, true, false)");
        Self {
            pages: read(names::PAGES, parse_pages, "thp, 2m, 1g or small").unwrap_or(self.pages),
            reserve: read(names::RESERVE, parse_size, "a size such as 512M, 4G or 1.5GiB")
                .unwrap_or(self.reserve),
            print_stats: switch(names::STATS).unwrap_or(self.print_stats),
            background: switch(names::BACKGROUND).map_or(self.background, Background::from_switch),
            split: switch(names::SPLIT).unwrap_or(self.split),
            system: switch(names::SYSTEM).unwrap_or(self.system),
            limit: read(names::LIMIT, parse_limit, "a size of at least 1M, such as 512M or 2G, or none")
                .or(self.limit),
            release_delay: read(
                names::RELEASE_DELAY,
                parse_delay,
                "a time such as 500ms, 10s or 5min, or 0, or never",
            )
            .or(self.release_delay),
        }
    }
}

/// The start of a name or a value, for a message. That is enough to recognise it by, and leaves room
/// for the advice.
fn shown(bytes: &[u8]) -> impl core::fmt::Display {
    bytes.get(..32).unwrap_or(bytes).escape_ascii()
}

/// A variable's value. A bad one is reported, and counts as unset, like an empty one.
pub(crate) fn read<T>(name: &CStr, parse: fn(&str) -> Option<T>, valid: &str) -> Option<T> {
    process::with_env(name, |bytes| {
        let text = str::from_utf8(bytes).ok().map(bare);
        let value = text.filter(|text| !text.is_empty()).and_then(parse);
        if value.is_none() && text != Some("") {
            let (name, shown) = (shown(name.to_bytes()), shown(bytes));
            report::warn(format_args!("ignoring {name}=\"{shown}\": it must be {valid}"));
        }
        value
    })?
}
