//! The wire layer of strew: message encoding and reliable delivery.
//!
//! - [`message`] defines the requests and responses, and [`packet`] the frames that carry them.
//! - A [`Transport`] sends one TALK_REQ and waits for its TALK_RESP.
//! - A [`Link`] builds on it to exchange messages of up to [`MAX_MESSAGE`](budget::MAX_MESSAGE)
//!   bytes reliably, and passes inbound requests to a [`Service`].

#![warn(missing_debug_implementations)]

pub mod budget;
pub mod clock;
pub mod message;
pub mod packet;
mod parity;
pub mod rate;

mod adapter;
mod address;
mod dialer;
mod id;
mod link;
mod octets;
mod peer;
mod probe;
mod server;
mod transport;
mod utp;

pub use adapter::{
    Discv5Driver, Discv5Event, Discv5Service, Discv5State, Discv5Transport, Session,
};
pub use address::{AddressScope, Family};
pub use id::{Key, Kind, NodeId, ParseIdError, normalize_input};
pub use link::{Event, Flow, Link, LinkConfig, LinkError, LinkEstimate, WeakLink};
pub use packet::Refusal;
pub use peer::{Entry, ParseEnrError, Peer, PeerCache, RecordError};
pub use probe::{PROBE_ATTEMPTS, PROBE_TIMEOUT, send_probe};
pub use server::{Response, Service};
pub use transport::{AdvertiseError, Inbound, Protocol, Transport, TransportError};
