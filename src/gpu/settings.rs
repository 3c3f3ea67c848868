//! A GPU's settings, from the builder and from the vendors' variables.

use std::env;

use super::abi::flavour;
use super::error::{Error, ErrorKind};
use crate::settings::parse_switch;
use crate::storage::Vendor;

/// The largest block size of any disk.
pub(super) const LARGEST_BLOCK: usize = 64 << 10;
const MAX_STAGING: usize = 1 << 30;
/// The most slots in a pipeline, however short they are.
pub(super) const MAX_DEPTH: usize = 256;
const PREFIXES: [&str; 2] = ["CUFILE", "HIPFILE"];

/// Which routes a transfer may take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// Direct where the checks pass, and else staged. `*_ALLOW_COMPAT_MODE=false` makes it `DirectOnly`.
    #[default]
    Automatic,
    /// Whatever would have to be staged is an error. Storage that is only unverified is tried.
    DirectOnly,
    /// The vendor's file library is not even loaded.
    StagedOnly,
}

/// The values of the vendor's `*_FORCE_COMPAT_MODE` and `*_ALLOW_COMPAT_MODE` variables.
pub(super) struct CompatMode {
    /// The variable that forces the staged route, if it is on.
    pub forced_by: Option<String>,
    pub is_allowed: bool,
}

impl CompatMode {
    pub fn read(vendor: Vendor) -> Result<Self, Error> {
        let [force, allow] =
            ["FORCE", "ALLOW"].map(|verb| format!("{}_{verb}_COMPAT_MODE", PREFIXES[flavour(vendor)]));
        let switch = |name: &str| {
            let parse = |value: std::ffi::OsString| {
                let problem = || {
                    Error::new(
                        ErrorKind::InvalidInput,
                        format_args!("use {name}={value:?}"),
                        "choose true or false",
                    )
                };
                parse_switch(&value.to_string_lossy()).ok_or_else(problem)
            };
            env::var_os(name).filter(|value| !value.is_empty()).map(parse).transpose()
        };
        Ok(Self {
            is_allowed: switch(&allow)? != Some(false),
            forced_by: (switch(&force)? == Some(true)).then_some(force),
        })
    }

    /// Whether hipFile's own fallback is off. hipFile accepts only `false` for that.
    pub fn is_off_for_hipfile() -> bool {
        env::var("HIPFILE_ALLOW_COMPAT_MODE").is_ok_and(|value| value.eq_ignore_ascii_case("false"))
    }
}

/// The settings of a [`Gpu`](super::Gpu).
///
/// A staged transfer takes a *staging pipeline*: `depth` slots of pinned memory, each of `chunk_size`
/// bytes. A pipeline is made on first use. A scatter read's bounce buffer, on the GPU, has the size of one pipeline.
#[derive(Clone, Debug)]
#[must_use]
pub struct GpuBuilder {
    pub(super) vendor: Option<Vendor>,
    pub(super) chunk_size: usize,
    pub(super) depth: usize,
    pub(super) staging_pipelines: usize,
}

impl Default for GpuBuilder {
    fn default() -> Self {
        Self { vendor: None, chunk_size: 4 << 20, depth: 8, staging_pipelines: 4 }
    }
}

impl GpuBuilder {
    /// Whose GPUs to count. By default they are NVIDIA's if there are any, and else AMD's.
    pub fn vendor(self, vendor: Vendor) -> Self {
        Self { vendor: Some(vendor), ..self }
    }

    /// The most bytes in one staged read, write or copy. The default is 4 MiB. It is rounded up to 64 KiB.
    pub fn chunk_size(self, chunk_size: usize) -> Self {
        Self { chunk_size, ..self }
    }

    /// The slots in a staging pipeline, from 2 to 256. The default is 8. A pipeline has at most 1 GiB.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// How many threads may stage at once. The default is 4, and others wait. Each
    /// [`Stream`](super::Stream) has a staging pipeline of its own besides.
    pub fn staging_pipelines(self, staging_pipelines: usize) -> Self {
        Self { staging_pipelines, ..self }
    }

    /// Rounds the sizes, and checks them against their limits.
    pub(super) fn checked(&self) -> Result<Self, &'static str> {
        let chunk_size = self.chunk_size.min(MAX_STAGING).next_multiple_of(LARGEST_BLOCK);
        if !(2..=MAX_DEPTH).contains(&self.depth)
            || !(1..=MAX_STAGING).contains(&(chunk_size * self.depth))
            || self.staging_pipelines == 0
        {
            return Err("choose a depth from 2 to 256, a chunk_size × depth up to 1 GiB, and no zero");
        }
        Ok(Self { chunk_size, ..self.clone() })
    }
}
