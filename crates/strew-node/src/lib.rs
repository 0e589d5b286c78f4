//! A standalone strew node.
//!
//! A [`Daemon`] runs its own discv5 with the given [`Settings`], keeps everything in a [`DiskStore`], and
//! serves [`rpc`]. A host that embeds strew can use the store or the RPC server on their own.

#![warn(missing_debug_implementations)]

pub mod parse;
pub mod rpc;

mod daemon;
mod disk;
mod error;
mod identity;
mod kind_name;
mod saved;
mod sequence;
mod settings;
mod sockets;
mod text;

pub use daemon::Daemon;
pub use disk::{DiskError, DiskStore};
pub use error::Error;
pub use kind_name::KindName;
pub use settings::{Settings, read_token};
pub use text::{Hex, Text};
