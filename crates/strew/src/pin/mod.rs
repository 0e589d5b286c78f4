//! Pins: samples that this node stores locally, announces, and renews in the network.
//!
//! The store persists the whole pin: its samples under a [`Hold`](crate::Hold), and its metadata as that hold's
//! label. The label is written last, so creating a pin is atomic across a crash.

mod error;
mod manager;
mod renewal;
mod transaction;

pub use error::PinError;
pub(crate) use manager::PinManager;
pub(crate) use transaction::PinTransaction;
