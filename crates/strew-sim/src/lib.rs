//! Network emulation for strew's tests and benchmarks.
//!
//! - A [`LinkModel`] decides when each datagram arrives: propagation delay, loss, and each node's
//!   [`AccessLink`]. The testnet's UDP relay and the simulator share it.
//! - A [`Network`] simulates discv5 hosts on that model: handshakes, the session cache, timeouts,
//!   the socket buffer, the event queue and one CPU core each. Run it on a paused tokio clock.

mod access_link;
mod cpu;
mod discv5;
mod event_queue;
mod geography;
mod link_model;
mod network;
mod packet_filter;

pub use access_link::AccessLink;
pub use cpu::{HostModel, compute_hash_cost, compute_kzg_cost};
pub use discv5::{HANDSHAKE_PREAMBLE_SIZES, Packet};
pub use geography::Region;
pub use link_model::{Conditions, InFlight, LinkModel, NodeTraffic, Traffic};
pub use network::{Endpoint, Network, generate_key};
pub use packet_filter::PACKETS_PER_PEER;
