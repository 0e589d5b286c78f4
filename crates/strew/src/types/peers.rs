//! What a node reports about its peers.

use std::sync::Arc;

use strew_wire::Peer;

pub(crate) type PeerFilter = Arc<dyn Fn(&Peer) -> bool + Send + Sync>;

/// A participant that a node knows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its record.
    pub peer: Peer,
    /// Whether it is known to be alive, rather than only reported by another node.
    pub alive: bool,
    /// Whether a connection to it is open.
    pub open: bool,
}

/// The result of [`Node::warm_up`](crate::Node::warm_up).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WarmUp {
    /// The number of known participants that are not marked dead.
    pub known: usize,
    /// The number of known participants with an open connection.
    pub open: usize,
}
