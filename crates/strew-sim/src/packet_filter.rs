//! discv5's packet filter with Lighthouse's limits, modelled on datagram sizes alone.
//!
//! The real filter cannot run on some nodes of one process, because its ban list is process-wide.
//! The relay cannot decrypt datagrams either. So requests and responses are told apart by counting:
//! a datagram is a response if its sender has an unanswered request.

use std::time::{Duration, Instant};

use foldhash::HashMap;

/// Unsolicited packets per second from one node id. A peer that exceeds it is banned.
pub const PACKETS_PER_PEER: u16 = 8;

/// The same from one IP address, and from all peers. Exceeding the total only drops the packet.
const PACKETS_PER_ADDRESS: u16 = 9;
const PACKETS_IN_TOTAL: u16 = 10;

const BAN_DURATION: Duration = Duration::from_secs(3600);

/// discv5 stops expecting a response after this long.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// The size of a WHOAREYOU packet, which no other packet has.
pub(crate) const CHALLENGE_SIZE: usize = 63;

#[derive(Debug, Default)]
pub(crate) struct PacketFilter {
    peers: HashMap<usize, PeerState>,
    total_limiter: RateLimiter,
}

#[derive(Debug, Default)]
struct PeerState {
    id_limiter: RateLimiter,
    address_limiter: RateLimiter,
    banned_until: Option<Instant>,
    /// The peer's requests that this node has not answered.
    unanswered_count: u32,
    /// Responses that this node expects from the peer, and the time of the last request.
    expected: Option<(u32, Instant)>,
    is_challenged: bool,
}

/// The generic cell rate algorithm, with a burst of one second's packets.
#[derive(Debug, Default)]
struct RateLimiter {
    arrival_time: Option<Instant>,
}

impl RateLimiter {
    fn try_acquire(&mut self, packets_per_second: u16, now: Instant) -> bool {
        let second = Duration::from_secs(1);
        let next = self.arrival_time.map_or(now, |time| time.max(now))
            + second / u32::from(packets_per_second);
        if next <= now + second {
            self.arrival_time = Some(next);
        }
        next <= now + second
    }
}

impl PeerState {
    fn count_expected(&self, now: Instant) -> u32 {
        self.expected
            .filter(|(_, sent)| now < *sent + REQUEST_TIMEOUT)
            .map_or(0, |(count, _)| count)
    }
}

impl PacketFilter {
    pub(crate) fn record_outgoing(&mut self, peer: usize, size: usize, now: Instant) {
        let state = self.peers.entry(peer).or_default();
        state.is_challenged |= size == CHALLENGE_SIZE;
        match state.unanswered_count.checked_sub(1) {
            Some(count) => state.unanswered_count = count,
            None => state.expected = Some((state.count_expected(now) + 1, now)),
        }
    }

    /// Returns whether the packet passes.
    pub(crate) fn check_incoming(&mut self, peer: usize, now: Instant) -> bool {
        let state = self.peers.entry(peer).or_default();
        if state.count_expected(now) > 0 {
            state.expected = state.expected.map(|(count, sent)| (count - 1, sent));
            return true;
        }
        // The handshake that follows a challenge is expected, and carries a request.
        if !std::mem::take(&mut state.is_challenged) {
            if state.banned_until.is_some_and(|until| now < until) {
                return false;
            }
            let is_address_allowed = state.address_limiter.try_acquire(PACKETS_PER_ADDRESS, now);
            if is_address_allowed && !self.total_limiter.try_acquire(PACKETS_IN_TOTAL, now) {
                return false;
            }
            if !is_address_allowed || !state.id_limiter.try_acquire(PACKETS_PER_PEER, now) {
                state.banned_until = Some(now + BAN_DURATION);
                return false;
            }
        }
        state.unanswered_count += 1;
        true
    }
}
