//! The saved provider records of a node, and the errors of announcing keys.

use std::{net::SocketAddr, time::SystemTime};

use strew_republish::{Coverage, HolderRecords};
use strew_wire::Key;

/// A node's provider records, to persist across a restart. Its pins are in its store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records {
    /// The items passed to [`Node::provide`](crate::Node::provide).
    pub provided: Vec<(Key, Coverage)>,
    /// The time of the next announcement of each provided item and each pin.
    pub due_times: Vec<(Key, SystemTime)>,
    /// The provider records that it stores for other nodes.
    pub holders: Vec<HolderRecords>,
    /// The addresses that it has announced. If they change, all its records are announced again.
    pub addresses: Vec<SocketAddr>,
}

/// The reason why keys cannot be announced. On error, none of the keys is announced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProvideError {
    /// A client-only node serves no requests, so it cannot be a provider.
    #[error("a client-only node cannot pin or provide, only put without a pin")]
    ClientOnly,
    /// The receivers' limits would not admit this many records of one holder.
    #[error(
        "a network of about {nodes} nodes carries {capacity} records of one holder, not {records}"
    )]
    NetworkTooSmall {
        /// The estimated number of participants.
        nodes: usize,
        /// The number of records per holder that they can store.
        capacity: usize,
        /// The number of records that this node would have.
        records: usize,
    },
}
