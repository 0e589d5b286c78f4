//! Runs strew on a stock `Discv5` of any supported release.
//!
//! `releases` implements the two traits of `interface` for each release. `transport` builds the
//! [`Transport`](crate::Transport) on them, and `driver` serves a host that has no `Arc` of it.

mod driver;
mod interface;
#[cfg(feature = "releases")]
mod releases;
mod transport;

pub use driver::Discv5Driver;
pub use interface::{Discv5Event, Discv5Service, Discv5State, Session};
pub use transport::Discv5Transport;
