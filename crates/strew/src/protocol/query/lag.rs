//! Finds the peers that a query should not wait for.
//!
//! A peer can be alive and still take much longer than the others: it may be busy, limit its packet
//! rate, or lose full packets. It *lags* if its oldest request is overdue although a later one has
//! been answered, and it is not working through a backlog of large requests.

use std::time::{Duration, Instant};

use super::{
    batcher::Capacity,
    context::Context,
    peer_queue::PeerQueue,
    request::{PendingRequest, RequestKind},
};
use crate::protocol::view::Contact;

/// The minimum time without a response after which a peer lags. It allows for one retransmission.
const MIN_LAG: Duration = Duration::from_millis(800);

/// The same for a put that forwards replicas, which measures the latency of many peers.
const MIN_BULK_LAG: Duration = Duration::from_millis(350);

/// The same for a peer that limits its packet rate, or that the link has reported as slow.
const MIN_SUSPECT_LAG: Duration = Duration::from_millis(400);

/// The same for a single replica, which is found fastest on the closest node. A live peer can take over
/// 4 s if a put to more peers than discv5 has sessions evicts its session repeatedly.
const MIN_SINGLE_REPLICA_LAG: Duration = Duration::from_secs(8);

/// The same on a link that retransmits more than `MAX_RETRANSMISSION_SHARE` of its packets or has overflowed. Repeated
/// losses delay random peers there, so another peer would be no faster.
const MIN_LOSSY_LINK_LAG: Duration = Duration::from_secs(8);
const MAX_RETRANSMISSION_SHARE: f32 = 0.08;

/// The same on such a link, for a peer that has answered nothing in a put that forwards replicas. A
/// sample whose closest peers are all dead has no replica until then.
const MIN_SILENT_LAG: Duration = Duration::from_millis(1200);

/// A lost handshake packet is sent again after discv5's timeout of 1 s.
const HANDSHAKE_ALLOWANCE: Duration = Duration::from_millis(1300);

/// If more than 1 in this many responses has opened a connection, a peer without one is no exception.
const COLD_RESPONSE_RATIO: usize = 4;

/// After this long, a peer lags even if no later request has been answered.
const UNCONFIRMED_LAG: Duration = Duration::from_secs(1);

/// The allowance of a request is multiplied for each such number of its packets.
const PACKETS_PER_ALLOWANCE: usize = 64;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct LagDetector {
    /// For requests with keys, and for those with values, which wait for a validator and a disk.
    latencies: [Option<Latency>; 2],
    /// The number of responses, and of those that have opened a connection.
    response_count: usize,
    handshake_count: usize,
    next_check: Option<Instant>,
    /// Until this time, a response may be late because its request waited for this node's own link.
    queued_until: Option<Instant>,
    /// The longest time that the saturated link has needed to send the query's queued packets.
    max_backlog: Duration,
    is_link_lossy: bool,
    /// The link's latest period without an outage.
    online_period: Option<(Instant, Instant)>,
}

/// The smoothed time from a request to its response.
#[derive(Clone, Copy)]
struct Latency {
    mean: Duration,
    deviation: Duration,
    /// The latest send time of a request that has been answered.
    last_answered_send: Instant,
}

impl LagDetector {
    pub(super) fn record_response(&mut self, request: &PendingRequest, now: Instant) {
        let (sample, deviation) =
            ((now - request.sent).saturating_sub(request.max_delay), Duration::ZERO);
        self.response_count += 1;
        self.handshake_count += usize::from(request.opens_connection);
        let first = Latency { mean: sample, deviation, last_answered_send: request.sent };
        let latency = self.latencies[get_class(request)].get_or_insert(first);
        // An outlier must not raise the allowance for the peers that cause it.
        let sample = sample.min(3 * latency.mean + MIN_LAG / 8);
        latency.deviation = (latency.deviation * 15 + sample.abs_diff(latency.mean)) / 16;
        latency.mean = (latency.mean * 15 + sample) / 16;
        latency.last_answered_send = latency.last_answered_send.max(request.sent);
    }

    /// Whether a confirmation has taken so long that the next closest peer would store a value sooner.
    pub(super) fn is_late_confirmation(&self, request: &PendingRequest, now: Instant) -> bool {
        let delay = (now - request.sent).saturating_sub(request.max_delay);
        let is_outlier = |latency: Latency| delay > MIN_LAG.max(3 * latency.mean);
        request.is_confirmation
            && !request.opens_connection
            && !self.is_link_lossy
            && self.latencies[get_class(request)].is_some_and(is_outlier)
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.next_check
    }

    /// Returns whether to apply [`Self::is_lagging`] to the query's `peer_count` peers now.
    pub(super) fn begin_check(
        &mut self,
        capacity: &Capacity,
        peer_count: usize,
        now: Instant,
    ) -> bool {
        let link = &capacity.link;
        self.online_period = link.online_period;
        self.is_link_lossy =
            link.has_overflowed || link.retransmission_share > MAX_RETRANSMISSION_SHARE;
        if link.is_saturated {
            let window_size = link.upload_window_size.unwrap_or(usize::MAX).max(1);
            let backlog = link.rtt.mul_f32(capacity.undelivered as f32 / window_size as f32);
            (self.queued_until, self.max_backlog) =
                (Some(now + 2 * link.rtt), self.max_backlog.max(backlog));
        } else if self.queued_until < Some(now) {
            self.max_backlog = Duration::ZERO;
        }
        let is_due = now >= *self.next_check.get_or_insert(now + MIN_SUSPECT_LAG);
        if is_due {
            // Thousands of small queries can wait for the link, and must not be polled often.
            let is_waiting = link.is_saturated && peer_count < 32;
            self.next_check = Some(now + if is_waiting { MIN_LAG } else { CHECK_INTERVAL });
        }
        is_due
    }

    /// `request` is the oldest pending one of `queue`.
    pub(super) fn is_lagging(
        &self,
        queue: &PeerQueue,
        request: &PendingRequest,
        is_suspect: bool,
        context: &Context,
    ) -> bool {
        let (Some(latency), Some((online_start, online_end))) =
            (self.latencies[get_class(request)], self.online_period)
        else {
            return false;
        };
        let min_lag = match context.peer_count {
            _ if self.is_link_lossy && context.forwards_replicas && !queue.has_responded() => {
                MIN_SILENT_LAG.max(2 * self.max_backlog)
            }
            _ if self.is_link_lossy => MIN_LOSSY_LINK_LAG.max(2 * self.max_backlog),
            1 => MIN_SINGLE_REPLICA_LAG.max(2 * self.max_backlog),
            _ if is_suspect && !context.forwards_replicas => MIN_SUSPECT_LAG.max(self.max_backlog),
            _ if context.forwards_replicas => {
                MIN_BULK_LAG.max(3 * context.rtt).max(self.max_backlog)
            }
            _ => MIN_LAG.max(self.max_backlog),
        };
        // A peer that has never responded or has failed since may not exist, and a large put meets many.
        let is_trusted = |contact: &Contact| contact.is_confirmed() && contact.failure_count == 0;
        let is_cold = self.handshake_count * COLD_RESPONSE_RATIO > self.response_count;
        let is_expected = !context.forwards_replicas
            || is_cold
            || context.view.get(request.peer.id()).is_some_and(is_trusted);
        // The latencies include time in the link's queue, which a suspect's request has left.
        let may_be_verifying = is_expected && get_class(request) == 1;
        let max_latency = match is_suspect {
            true if request.opens_connection && !may_be_verifying => Duration::ZERO,
            _ if request.is_confirmation || !is_expected => latency.mean + 3 * latency.deviation,
            _ => 2 * latency.mean + 6 * latency.deviation,
        };
        let mut allowance =
            min_lag.max(max_latency) * request.packets.div_ceil(PACKETS_PER_ALLOWANCE) as u32;
        allowance = allowance.max(request.max_delay + 2 * context.rtt);
        if (request.opens_connection && is_expected) || online_start > request.sent {
            allowance += HANDSHAKE_ALLOWANCE;
        }
        let since = queue.last_bulk_response.map_or(request.sent, |time| time.max(request.sent));
        let since = since.max(online_start);
        if online_end < since + allowance / 2 {
            // No peer has responded lately, so this node may be offline.
            false
        } else if self.queued_until > Some(context.now) {
            // Only a request that was sent much later shows that this one has left the link.
            latency.last_answered_send >= since + allowance / 2 && context.now >= since + allowance
        } else if latency.last_answered_send >= request.sent || is_suspect || !is_expected {
            context.now >= since + allowance
        } else {
            context.now >= since + allowance.max(UNCONFIRMED_LAG)
        }
    }
}

fn get_class(request: &PendingRequest) -> usize {
    matches!(request.kind, RequestKind::Values | RequestKind::ForcedValues).into()
}
