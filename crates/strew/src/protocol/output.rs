//! The outputs of the state machine.

use strew_wire::{NodeId, Peer};

use super::{
    environment::OperationId, job::Job, operation::Operation, query::Transmit,
    reachability::ProbeId, subscriptions::Relay,
};
use crate::types::reachability::Reachability;

pub(crate) enum Output {
    /// Send a request on the operation's flow, and report its events to
    /// [`NodeState::handle_query_event`](super::state::NodeState::handle_query_event).
    Transmit(OperationId, Transmit),
    /// Cancel the requests on the operation's flow. None of its events may be reported afterwards.
    CloseFlow(OperationId),
    /// Run a job, and report its result to
    /// [`NodeState::handle_job_result`](super::state::NodeState::handle_job_result).
    RunJob(JobOwner, Job),
    /// An operation has ended, and holds its result.
    Finished(OperationId, Box<dyn Operation>),
    /// Subscribe to samples for other nodes.
    Relay(Relay),
    /// The node has made its first attempt to join.
    Joined,
    /// Some pins may be due for renewal.
    PinsDue,
    /// The node's reachability has changed.
    Reachability(Reachability),
}

/// The part of the state that waits for a job.
pub(crate) enum JobOwner {
    /// An operation, at the step with this index.
    Operation(OperationId, u32),
    Expiry,
    Introduction(Peer),
    /// The forwarding of values to this peer, with its charge in bytes.
    Forward(Peer, usize),
    /// A delivery to this subscriber, with its charge.
    Delivery(NodeId, usize),
    /// The announcement of provider records to this peer.
    Announcement(Peer),
    /// A test of this node's address, with its witness.
    Probe(ProbeId, Option<Peer>),
    /// An update of the local ENR, with the sequence number before it.
    Record(u64),
}
