//! End-to-end tests of the `strew` command.

mod blobs;
mod client;
#[cfg(unix)]
mod fixtures;
#[cfg(unix)]
mod flags;
mod harness;
#[cfg(unix)]
mod node;
mod results;
#[cfg(unix)]
mod server;
#[cfg(unix)]
mod settings;
#[cfg(target_os = "linux")]
mod signals;
#[cfg(target_os = "linux")]
mod streams;
mod testnet;
#[cfg(unix)]
mod transfers;
