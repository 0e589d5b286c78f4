//! The peers whose requests have failed during an operation.

use std::{fmt, ops::Deref};

use strew_wire::{LinkError, NodeId};

const MAX_LISTED_PEERS: usize = 8;
const MAX_DISPLAYED_PEERS: usize = 3;

/// Why a peer did not complete a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PeerFailure {
    /// The request failed.
    #[error(transparent)]
    Request(LinkError),
    /// The request was pending when the operation ended after 60 s without progress.
    #[error("its request made no progress")]
    NoProgress,
}

/// Up to 8 peers whose requests failed, each with its first failure. It displays as a suffix of an
/// error message.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FailedPeers(Vec<(NodeId, PeerFailure)>);

impl FailedPeers {
    /// The peers that have stalled the operation replace those of earlier failures.
    pub(crate) fn record_failure(&mut self, peer: NodeId, failure: PeerFailure) {
        if failure == PeerFailure::NoProgress && !self.has_stall() {
            self.0.clear();
        }
        if self.0.len() < MAX_LISTED_PEERS && self.0.iter().all(|(other, _)| *other != peer) {
            self.0.push((peer, failure));
        }
    }

    pub(crate) fn has_stall(&self) -> bool {
        self.0.first().is_some_and(|(_, failure)| *failure == PeerFailure::NoProgress)
    }
}

impl Deref for FailedPeers {
    type Target = [(NodeId, PeerFailure)];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl fmt::Display for FailedPeers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut peers = self.0.iter().take(MAX_DISPLAYED_PEERS);
        peers.try_for_each(|(id, failure)| write!(f, "; peer {id}: {failure}"))
    }
}
