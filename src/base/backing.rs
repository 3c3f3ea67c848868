//! The kinds of page that memory can lie on, and the reasons for not getting one.

use core::fmt;

/// The kind of page that memory lies on, in the order in which fallback tries them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Backing {
    /// 1 GiB hugetlb pages, from a pool that an administrator has reserved.
    #[cfg_attr(feature = "serde", serde(rename = "1g"))]
    Huge1G,
    /// 2 MiB hugetlb pages, from a pool that an administrator has reserved.
    #[cfg_attr(feature = "serde", serde(rename = "2m"))]
    Huge2M,
    /// Transparent hugepages. They need no set-up, but the kernel may give small pages instead.
    Thp,
    /// The kernel's base pages, usually 4 KiB.
    Small,
}

impl Backing {
    pub(crate) const COUNT: usize = 4;
    pub(crate) const ALL: [Self; Self::COUNT] = [Self::Huge1G, Self::Huge2M, Self::Thp, Self::Small];

    /// This backing, then each one below it.
    pub(crate) fn and_below(self) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().skip(self as usize)
    }

    pub(crate) fn next_down(self) -> Option<Self> {
        self.and_below().nth(1)
    }

    pub(crate) const fn hugetlb_size(self) -> Option<usize> {
        match self {
            Self::Huge1G => Some(1 << 30),
            Self::Huge2M => Some(2 << 20),
            Self::Thp | Self::Small => None,
        }
    }

    /// The value of `MEGABLOCK_PAGES` that selects this backing.
    #[must_use]
    pub const fn name(self) -> &'static str {
        match self {
            Self::Huge1G => "1g",
            Self::Huge2M => "2m",
            Self::Thp => "thp",
            Self::Small => "small",
        }
    }
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Huge1G => "1 GiB hugetlb",
            Self::Huge2M => "2 MiB hugetlb",
            Self::Thp => "THP",
            Self::Small => "small pages",
        })
    }
}

/// Why a backing could not be had. Its `Display` form also names the fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum FallbackCause {
    /// The hugetlb pool had too few free pages.
    PoolEmpty,
    /// The pool had pages, but a cgroup, a cpuset or an address-space limit kept them from this process.
    LimitReached,
    /// The kernel or the CPU does not offer this kind of page.
    Unsupported,
    /// The kernel is older than 5.14, so a hugetlb page cannot be faulted in without risking SIGBUS.
    KernelTooOld,
    /// THP is set to `never` for the whole system.
    ThpDisabled,
    /// THP is turned off for this process by `prctl`.
    ThpDisabledForProcess,
    /// The kernel refused the mapping for another reason, such as an address-space limit.
    Refused,
    /// The kernel found too few transparent hugepages. Only a DMA pool checks that.
    Fragmented,
    /// The NUMA node that a DMA pool or an explicit heap demands has too few free pages of this kind.
    NodeFull,
    /// An explicit heap's hard limit has no room for more pages of this size.
    OverLimit,
    /// A DMA pool's region is no multiple of the THP size, which is over 2 MiB on some Arm kernels.
    PartialThp,
}

impl FallbackCause {
    pub(crate) const ALL: [Self; 11] = [
        Self::PoolEmpty,
        Self::LimitReached,
        Self::Unsupported,
        Self::KernelTooOld,
        Self::ThpDisabled,
        Self::ThpDisabledForProcess,
        Self::Refused,
        Self::Fragmented,
        Self::NodeFull,
        Self::OverLimit,
        Self::PartialThp,
    ];
}

impl fmt::Display for FallbackCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PoolEmpty => {
                "the hugetlb pool has too few free pages; raise nr_hugepages under /sys/kernel/mm/hugepages"
            }
            Self::LimitReached => {
                "a limit withholds the free pages; raise the cgroup's hugetlb.<size>.max and .rsvd.max, \
                 widen cpuset.mems, or raise `ulimit -v`"
            }
            Self::Unsupported => "the kernel or CPU lacks this kind of page; choose another",
            Self::KernelTooOld => "hugetlb needs Linux 5.14 or later; upgrade the kernel",
            Self::ThpDisabled => {
                "THP is set to never; write madvise to /sys/kernel/mm/transparent_hugepage/enabled"
            }
            Self::ThpDisabledForProcess => {
                "THP is off for this process; remove PR_SET_THP_DISABLE from it or its parent"
            }
            Self::Fragmented => "memory is too fragmented for THP; write 1 to /proc/sys/vm/compact_memory",
            Self::NodeFull => {
                "the node has too few such pages free; raise its nr_hugepages or free memory on it"
            }
            Self::OverLimit => "the heap's limit has no room for more pages of this size; raise the limit",
            Self::PartialThp => {
                "the size would leave a THP partly empty; make it a multiple of \
                 /sys/kernel/mm/transparent_hugepage/hpage_pmd_size"
            }
            Self::Refused => {
                "the kernel refused the mapping; check `ulimit -v`, vm.overcommit_memory and seccomp"
            }
        })
    }
}
