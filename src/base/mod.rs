//! What every layer may use, on every platform. Nothing here allocates or calls the kernel.

pub(crate) mod backing;
pub(crate) mod text;
