//! Congestion control for the node's access link. No I/O.
//!
//! All peers share that link, so one controller paces all packets. A request uses the uplink and
//! its response the downlink, and each direction has its own rate. The controller measures one
//! `interval` of packets at a time, and judges each packet's delay against the minimum round trip
//! of its own peer.

mod controller;
mod detector;
mod direction;
mod interval;
mod pacer;
mod queue_run;

pub(super) use controller::Controller;
pub(super) use interval::{Acknowledgement, Bytes, PacketResult};
pub(super) use pacer::Pacer;
