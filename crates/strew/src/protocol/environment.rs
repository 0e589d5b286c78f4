//! What the state machine is told about the time and the link.

use std::time::{Duration, Instant, SystemTime};

use strew_wire::{LinkEstimate, NodeId, Peer};

/// Timers stop during a system suspend, so a timeout on the wall clock is checked at this interval.
const MAX_WALL_TIMEOUT: Duration = Duration::from_secs(60);

/// The current time on both clocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Time {
    /// For timeouts and the status of peers.
    pub(crate) monotonic: Instant,
    /// For leases, records and pins, which outlive the process.
    pub(crate) wall: SystemTime,
}

impl Time {
    /// Returns the instant at which to check whether the wall clock has reached `timeout`.
    pub(super) fn convert_timeout(self, timeout: SystemTime) -> Instant {
        self.monotonic + timeout.duration_since(self.wall).unwrap_or_default().min(MAX_WALL_TIMEOUT)
    }
}

/// Identifies an operation, and the flow of the link that carries its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OperationId(pub(super) u64);

/// Read-only access to the link.
pub(crate) trait LinkStatus {
    /// This node's current record.
    fn get_local_peer(&self) -> Peer;

    /// Whether a session with `peer` is established.
    fn is_open(&self, peer: &NodeId) -> bool;

    /// The round-trip time to `peer` without queueing, if a session is established.
    fn get_base_rtt(&self, peer: &NodeId) -> Option<Duration>;

    /// The maximum size of a request that fits a handshake packet.
    fn get_handshake_payload_limit(&self) -> usize;

    fn estimate_capacity(&self) -> LinkEstimate;

    /// The number of the operation's packets that have no reply yet.
    fn count_undelivered(&self, operation: OperationId) -> usize;
}
