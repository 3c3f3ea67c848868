//! A key-value cache on tokio, which the `serve-*` binaries run and the `service` command drives.

pub mod protocol;
mod server;
mod store;

pub use server::serve;
