//! Finds the node's address, and decides whether the node is a holder.
//!
//! A node cannot tell by itself whether it is behind NAT, because its own requests open a path for
//! their responses. So it asks *witnesses* to dial it from a port that it has never contacted.
//! `round` is one such test, `monitor` schedules them, and `family` selects the address family.

mod family;
mod monitor;
mod round;
#[cfg(test)]
mod tests;

pub(crate) use family::{get_network_family, select_family};
pub(crate) use monitor::{AddressMonitor, ProbeId, select_initial_status};
pub(crate) use round::ProbeTarget;
