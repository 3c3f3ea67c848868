//! What the builder of the global allocator collects, on any platform.

use core::time::Duration;

use crate::base::backing::Backing;

/// When the process has a helper thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Background {
    /// While the program has several threads of its own.
    WithThreads,
    Always,
    Never,
}

impl Background {
    pub const fn from_switch(is_on: bool) -> Self {
        if is_on { Self::Always } else { Self::Never }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Settings {
    pub pages: Backing,
    pub reserve: usize,
    pub print_stats: bool,
    pub background: Background,
    pub split: bool,
    pub system: bool,
    /// `None` follows the cgroup, and `usize::MAX` is no limit.
    pub limit: Option<usize>,
    /// `None` adapts to the program.
    pub release_delay: Option<Duration>,
}

impl Settings {
    pub const DEFAULT: Self = Self {
        pages: Backing::Thp,
        reserve: 0,
        print_stats: false,
        background: Background::WithThreads,
        split: true,
        system: false,
        limit: None,
        release_delay: None,
    };
}
