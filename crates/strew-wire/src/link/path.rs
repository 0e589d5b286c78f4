//! The link's state for one peer.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use super::rtt::{BaseRtt, Rtt};
use crate::{budget::RUN, peer::Peer};

pub(super) type FlowId = u64;
pub(super) type PacketId = u64;
pub(super) type SentPacketId = u64;

const INITIAL_WINDOW: usize = 32;
/// discv5 drops requests once 100 events are queued for its host, so at most this many
/// packets are sent at once.
const BURST_WINDOW: usize = 64;

/// A larger window is paced. It may grow by `BURST_WINDOW` for each such part of the round trip.
const WINDOW_RTT_UNIT: Duration = Duration::from_millis(8);
const MAX_WINDOW: usize = 1024;

/// From this size, a window without queueing delay quadruples in a round trip.
const FAST_GROWTH_WINDOW: usize = 64;

/// The window shrinks while the path has a longer standing queue. It keeps one run, since the queue is
/// often that of the peer's own uploads.
const MAX_QUEUE_DELAY: Duration = Duration::from_millis(50);

/// A smaller delay is noise.
const MIN_QUEUE_DELAY: Duration = Duration::from_millis(4);

/// Random loss rarely takes this many consecutive packets.
const MAX_UNANSWERED_PACKETS: usize = 6;

/// After this long without a response, the peer may have evicted the session.
const SESSION_TTL: Duration = Duration::from_secs(600);

/// The bytes of receive buffer that Linux accounts for a small datagram and for a full one.
pub(super) const RESPONSE_BUFFER_COST: [usize; 2] = [832, 2304];

/// The receive buffer should hold the responses that arrive while its reader is delayed this long.
pub(super) const MAX_READER_DELAY: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(super) struct Path {
    pub(super) peer: Peer,
    /// The queued packets of each flow.
    pub(super) queues: BTreeMap<FlowId, VecDeque<PacketId>>,
    /// Flows that have queued packets and are blocked until the path has capacity.
    pub(super) blocked_flows: VecDeque<FlowId>,
    pub(super) in_flight: usize,
    /// The attempts whose replies are expected in this order.
    pub(super) ordered_attempts: VecDeque<SentPacketId>,
    /// No packet is sent before this time, because of a rate limit or a refusal.
    pub(super) paused_until: Option<Instant>,
    /// Whether flows have been notified that the peer is slow.
    pub(super) is_stalled: bool,
    /// One fault fails every packet in flight, so only the first failure of each epoch is counted.
    pub(super) epoch: u32,
    /// Weighted failures since the last response: 2 per timeout and 1 per session reset.
    pub(super) failure_score: u32,
    /// The number of empty responses since the last successful reply.
    pub(super) empty_response_count: u32,
    /// The start of the current sequence of `Busy` refusals.
    pub(super) busy_since: Option<Instant>,
    /// Whether to dial the other address family. It alternates after each timeout of the session.
    pub(super) prefers_fallback: bool,
    /// Whether a full packet has been acknowledged. A path with a low MTU carries only the others.
    pub(super) carries_full_packets: bool,
    /// When the session was last seen to work.
    session_confirmed_at: Option<Instant>,
    last_response_at: Option<Instant>,
    rtt: Rtt,
    pub(super) base_rtt: BaseRtt,
    /// Whether `rtt` includes a sample other than a handshake, which takes two round trips.
    has_rtt_sample: bool,
    window: usize,
    /// While a timeout has reduced `window` to 1, the window to resume with after a reply.
    resume_window: Option<usize>,
    /// Whether the last loss came with queueing delay.
    has_queue_loss: bool,
    /// The number of successful replies.
    reply_count: usize,
    /// The overdue packets since the last response.
    unanswered_count: usize,
    /// The exponent of the RTO backoff: retransmissions since the last response.
    backoff_count: u32,
}

impl Path {
    pub(super) fn new(peer: Peer) -> Self {
        Self {
            peer,
            queues: BTreeMap::new(),
            blocked_flows: VecDeque::new(),
            in_flight: 0,
            ordered_attempts: VecDeque::new(),
            paused_until: None,
            is_stalled: false,
            epoch: 0,
            failure_score: 0,
            empty_response_count: 0,
            busy_since: None,
            prefers_fallback: false,
            carries_full_packets: false,
            session_confirmed_at: None,
            last_response_at: None,
            rtt: Rtt::default(),
            base_rtt: BaseRtt::default(),
            has_rtt_sample: false,
            window: INITIAL_WINDOW,
            resume_window: None,
            has_queue_loss: false,
            reply_count: 0,
            unanswered_count: 0,
            backoff_count: 0,
        }
    }

    /// Whether a session is established, so that the next packet needs no handshake.
    pub(super) fn is_open(&self, now: Instant) -> bool {
        self.session_confirmed_at.is_some_and(|time| now < time + SESSION_TTL)
    }

    /// Records that a request from the peer's first address has arrived at `time`. A pending handshake
    /// keeps the window at 1, for the reason that [`Self::has_capacity`] gives.
    pub(super) fn record_inbound_session(&mut self, time: Instant) {
        if self.is_open(time) || self.in_flight == 0 {
            (self.session_confirmed_at, self.prefers_fallback) = (Some(time), false);
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.in_flight == 0 && self.queues.is_empty()
    }

    pub(super) fn has_responded(&self) -> bool {
        self.last_response_at.is_some()
    }

    pub(super) fn has_responded_since(&self, time: Instant) -> bool {
        self.last_response_at.is_some_and(|last_response_at| last_response_at > time)
    }

    /// Whether another packet may be sent. The window is 1 until the peer has responded: if two
    /// nodes contact each other simultaneously, discv5 can leave the requests queued behind the
    /// handshake pending indefinitely.
    pub(super) fn has_capacity(&self, now: Instant) -> bool {
        let window = if self.is_open(now) { self.window } else { 1 };
        self.in_flight < window && self.paused_until.is_none_or(|until| now >= until)
    }

    /// The delay after a packet that the peer's advertised rate requires.
    pub(super) fn compute_send_interval(&self, is_handshake: bool) -> Option<Duration> {
        let rate = self.peer.entry()?.rate?;
        // A handshake is two packets, and discv5 may follow it with a PING of its own.
        let packet_count = if is_handshake { 3 } else { 1 };
        Some(Duration::from_millis(1100) * packet_count / u32::from(rate.get()))
    }

    /// The maximum number of consecutive packets. A path that has lost packets may have a short
    /// queue.
    pub(super) fn get_burst_size(&self) -> usize {
        if self.is_paced() { (self.window / 16).clamp(1, RUN) } else { RUN }
    }

    /// The delay after a burst of `packet_count` packets that spreads the window over most of a
    /// round trip.
    pub(super) fn compute_burst_interval(&self, packet_count: usize) -> Option<Duration> {
        let packets_per_rtt = match self.is_paced() {
            true => self.window + self.window / 4,
            false if self.in_flight > BURST_WINDOW => 2 * self.window.max(BURST_WINDOW),
            false => return None,
        };
        Some(self.base_rtt.get_estimate()? * packet_count as u32 / packets_per_rtt as u32)
    }

    fn is_paced(&self) -> bool {
        self.has_queue_loss
            && self.base_rtt.get_estimate().is_some_and(|rtt| rtt >= MAX_READER_DELAY)
    }

    /// The bytes of receive buffer to reserve for one packet in flight, if the socket may not be read
    /// for `reader_delay`. Most packets to a distant peer are in transit during that time.
    pub(super) fn compute_buffer_cost(
        &self,
        has_large_response: bool,
        reader_delay: Duration,
    ) -> usize {
        let rtt = self.base_rtt.get_estimate().unwrap_or_default().max(reader_delay);
        (RESPONSE_BUFFER_COST[usize::from(has_large_response)] as f32
            * reader_delay.div_duration_f32(rtt)) as usize
    }

    /// The retransmission timeout, excluding local queueing delay.
    pub(super) fn compute_rto(&self) -> Duration {
        self.rtt.get_upper_bound().unwrap_or_default() * (1 << self.backoff_count.min(3))
    }

    /// The age at which a packet is lost, given the `rtt` of a later one (RACK, RFC 8985).
    pub(super) fn compute_reordering_timeout(&self, rtt: Duration) -> Duration {
        (rtt + rtt / 4).max(self.rtt.get_upper_bound().unwrap_or_default()) + MAX_READER_DELAY
    }

    /// If `is_delayed`, the peer may have withheld the response, so `rtt` is only an upper bound.
    pub(super) fn record_response(
        &mut self,
        rtt: Duration,
        is_handshake: bool,
        is_delayed: bool,
        now: Instant,
    ) {
        if !is_delayed || self.rtt.get_mean().is_none() {
            if is_handshake || !self.has_rtt_sample {
                self.rtt = Rtt::default();
            }
            self.rtt.record_sample(rtt);
            self.has_rtt_sample = !is_handshake && !is_delayed;
        }
        self.session_confirmed_at = Some(now);
        self.last_response_at = Some(now);
        self.failure_score = 0;
        (self.unanswered_count, self.backoff_count) = (0, 0);
    }

    /// Records a reply that is neither empty nor a `Busy` refusal.
    pub(super) fn record_success(&mut self, is_link_overloaded: bool) {
        let min_rtt = self.base_rtt.get_estimate().unwrap_or_default();
        let max_window = (BURST_WINDOW * min_rtt.div_duration_f32(WINDOW_RTT_UNIT) as usize)
            .clamp(BURST_WINDOW, MAX_WINDOW);
        let resume_window = self.resume_window.take().filter(|_| !is_link_overloaded);
        self.window = self.window.max(resume_window.unwrap_or(0));
        // A step of 1 per response doubles the window in a round trip.
        self.window = if self.rtt.get_lower_bound() > min_rtt + MAX_QUEUE_DELAY {
            (self.window - 1).max(self.in_flight).max(RUN).min(self.window)
        } else {
            // After a loss, a large window grows by a quarter in a round trip.
            self.reply_count += 1;
            let is_due =
                !self.is_paced() || self.window < RUN || self.reply_count.is_multiple_of(4);
            // A path that carries a large window without any delay is far from its limit.
            let has_delay = self.rtt.get_mean() > Some(min_rtt + MIN_QUEUE_DELAY);
            let is_fast = self.window >= FAST_GROWTH_WINDOW && !has_delay && !self.is_paced();
            max_window.min(self.window + if is_fast { 3 } else { usize::from(is_due) })
        };
        self.is_stalled = false;
        self.empty_response_count = 0;
        self.busy_since = None;
    }

    /// Records that a packet sent at `sent_at` is overdue. Returns whether the peer has been
    /// unresponsive for long enough that flows should query other peers.
    pub(super) fn record_overdue(&mut self, sent_at: Instant, is_full: bool) -> bool {
        if self.has_responded_since(sent_at) && (self.carries_full_packets || !is_full) {
            // A loss without any queue is random, and a long queue shrinks the window by itself.
            let delay = self
                .rtt
                .get_mean()
                .zip(self.base_rtt.get_estimate())
                .map(|(mean, base)| mean.saturating_sub(base));
            self.has_queue_loss =
                delay.is_some_and(|delay| (MIN_QUEUE_DELAY..MAX_QUEUE_DELAY).contains(&delay));
            self.window -= self.window / 8;
            return false;
        }
        // With no other packet in flight, this was a single retransmission or the end of a burst.
        if self.in_flight == 0 {
            self.backoff_count += 1;
        }
        self.resume_window.get_or_insert(self.window.min(INITIAL_WINDOW).div_ceil(2));
        self.window = 1;
        self.unanswered_count += 1;
        self.backoff_count > 1 || self.unanswered_count >= MAX_UNANSWERED_PACKETS
    }

    pub(super) fn halve_window(&mut self) {
        self.window = self.window.div_ceil(2);
    }

    /// Marks the session as possibly lost, so the next packet must fit in a handshake.
    pub(super) fn reset_session(&mut self) {
        self.session_confirmed_at = None;
        self.ordered_attempts.clear();
        self.window = INITIAL_WINDOW;
    }
}
