//! Keeps samples on their closest nodes while those change, without their originator.
//!
//! `monitor` notices that the nodes around this holder or around a pin have changed, and `pass`
//! restores the replicas that this affects.

mod monitor;
mod pass;

pub(crate) use monitor::{check_neighbours, run_repair};
