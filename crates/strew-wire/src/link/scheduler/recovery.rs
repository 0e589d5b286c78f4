//! The scheduler's handling of responses, timeouts and transport errors.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    HANDSHAKE_SPACING, MAX_HANDSHAKE_SPACING, MAX_HANDSHAKES, MAX_LOCAL_HANDSHAKE_RTT, Scheduler,
    SchedulerEvent, SentPacket, SentPacketId, TIMER_MARGIN, Timer, move_to_front, pause_path,
};
use crate::{
    LinkError, Refusal, TransportError, budget,
    link::{
        congestion::{Acknowledgement, PacketResult},
        connectivity::KEEPALIVE_INTERVAL,
        path::RESPONSE_BUFFER_COST,
    },
    packet::Reply,
};

/// A packet fails after this many losses, even if other packets to the peer are delivered.
const MAX_LOSSES: u8 = 16;
/// One empty response may indicate overload. This many consecutive ones show that the peer does not
/// support the protocol.
const MAX_EMPTY_RESPONSES: u32 = 6;
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

/// A peer's challenge expires about when the request that caused it times out. Until then, discv5
/// answers a new attempt with the old challenge, which the new attempt cannot use.
const CHALLENGE_MARGIN: Duration = Duration::from_millis(100);

impl<T> Scheduler<T> {
    pub(in crate::link) fn handle_timeout(&mut self, now: Instant) {
        while self.timers.peek().is_some_and(|Reverse((deadline, _))| *deadline <= now) {
            match self.timers.pop() {
                Some(Reverse((_, Timer::Overdue(first_id, burst_size)))) => {
                    (first_id..)
                        .take(burst_size.into())
                        .for_each(|id| self.handle_overdue(id, now));
                }
                Some(Reverse((_, Timer::Overtaken(id)))) => {
                    if let Some(&sent_packet) = self.sent_packets.get(&id) {
                        self.declare_loss(sent_packet, now);
                    }
                }
                Some(Reverse((_, Timer::HandshakeSlotExpired(id)))) => {
                    self.handle_slot_timer(id, now)
                }
                Some(Reverse((_, Timer::Resume(peer)))) => _ = self.resume_path(*peer, now),
                Some(Reverse((_, Timer::Keepalive))) => self.handle_keepalive_timer(now),
                None => break,
            }
        }
    }

    fn handle_slot_timer(&mut self, id: SentPacketId, now: Instant) {
        let may_overflow = self.has_local_handshakes
            && self.buffer_capacity < 4 * MAX_HANDSHAKES * RESPONSE_BUFFER_COST[1];
        match self.sent_packets.get(&id) {
            Some(sent) if may_overflow && now < sent.sent_at + MAX_HANDSHAKE_SPACING => {
                self.timers
                    .push(Reverse((now + HANDSHAKE_SPACING, Timer::HandshakeSlotExpired(id))));
            }
            _ => self.handshakes.retain(|other| *other != id),
        }
    }

    fn handle_overdue(&mut self, id: SentPacketId, now: Instant) {
        let Some(&sent_packet) = self.sent_packets.get(&id) else { return };
        if let Some(deadline) = self.extend_timeout(&sent_packet).filter(|deadline| *deadline > now)
        {
            return self.timers.push(Reverse((deadline, Timer::Overdue(id, 1))));
        }
        self.declare_loss(sent_packet, now);
    }

    fn declare_loss(&mut self, sent_packet: SentPacket, now: Instant) {
        // A packet that has been lost before may be too large for its path.
        let result = if sent_packet.is_retransmission {
            PacketResult::Aborted
        } else {
            PacketResult::Overdue
        };
        self.controller.handle_result(sent_packet.id, result, now);
        if sent_packet.is_handshake {
            // discv5 would only queue a retransmission behind the handshake.
            return self.mark_stalled(&sent_packet, now);
        }
        self.remove_in_flight(&sent_packet);
        let Some(path) = self.paths.get_mut(&sent_packet.peer) else { return };
        let is_lost = path.has_responded_since(sent_packet.sent_at);
        if path.record_overdue(sent_packet.sent_at, sent_packet.is_full())
            || sent_packet.is_retransmission
        {
            self.mark_stalled(&sent_packet, now);
        }
        if is_lost {
            self.random_loss.record_packet(true);
        }
        if is_lost && sent_packet.in_window {
            self.window.record_loss();
        }
        self.record_loss(&sent_packet, now);
        self.requeue_packet(&sent_packet, VecDeque::push_front);
        self.resume_path(sent_packet.peer, now);
    }

    /// Returns the timeout of `sent_packet` by the current estimates, which include the queue that
    /// has built up since it was sent.
    fn extend_timeout(&self, sent_packet: &SentPacket) -> Option<Instant> {
        let SentPacket { is_handshake, max_delay_ms, sent_at, .. } = *sent_packet;
        let path =
            self.paths.get(&sent_packet.peer).filter(|_| !is_handshake || max_delay_ms > 0)?;
        // What the peer waits for has probably happened by the time of a retransmission.
        let max_delay_ms = if sent_packet.is_retransmission { 0 } else { max_delay_ms };
        let max_delay = Duration::from_millis(max_delay_ms.into());
        let timeout = sent_at + max_delay + self.compute_timeout(path, is_handshake);
        // While only earlier packets are acknowledged, this one may be queued behind them.
        let queued = self.last_acknowledged.filter(|(id, _)| *id < sent_packet.id);
        Some(queued.map_or(timeout, |(_, time)| timeout.max(time + TIMER_MARGIN)))
    }

    /// Fails a packet whose attempts keep getting lost, as on a path that drops full packets.
    fn record_loss(&mut self, sent_packet: &SentPacket, now: Instant) {
        let Some(packet) = sent_packet.packet.and_then(|id| self.packets.get_mut(&id)) else {
            return;
        };
        packet.loss_count += u8::from(packet.latest_attempt == Some(sent_packet.id));
        if packet.loss_count > MAX_LOSSES {
            self.complete_packet(sent_packet.packet, Err(self.classify_timeout(now)));
        }
    }

    /// Processes the result of an attempt. An overdue attempt may still deliver the reply.
    pub(in crate::link) fn handle_result(
        &mut self,
        sent_packet: SentPacket,
        result: Result<Vec<u8>, TransportError>,
        now: Instant,
    ) {
        self.remove_in_flight(&sent_packet);
        match result {
            Ok(body) => {
                self.handle_response(&sent_packet, &body, now);
                // discv5 creates the session late in the handshake.
                if sent_packet.is_handshake && self.recent_peers.contains(&sent_packet.peer) {
                    self.mark_recently_used(sent_packet.peer);
                }
            }
            Err(error) => self.handle_failure(&sent_packet, error, now),
        }
        // Packets that a handshake has blocked are scheduled before those to other peers.
        if let Some(flow) = self.resume_path(sent_packet.peer, now)
            && sent_packet.is_handshake
            && let Some(peers) = self.ready_peers.get_mut(&flow)
        {
            move_to_front(peers, sent_packet.peer);
        }
    }

    fn handle_response(&mut self, sent_packet: &SentPacket, body: &[u8], now: Instant) {
        let rtt = now.saturating_duration_since(sent_packet.sent_at);
        let reply = Reply::decode(body);
        self.connectivity.record_response(now);
        let [_, response_bytes] = budget::compute_link_bytes(0, body.len());
        if sent_packet.max_delay_ms == 0 {
            self.record_rtt(sent_packet, rtt, response_bytes, now);
        }
        self.controller
            .refund_response_bytes(sent_packet.bytes[1].saturating_sub(response_bytes), now);
        let last_id = self.last_acknowledged.map_or(0, |(id, _)| id);
        self.last_acknowledged = Some((last_id.max(sent_packet.id), now));
        let Some(path) = self.paths.get_mut(&sent_packet.peer) else {
            return self.complete_packet(sent_packet.packet, reply.ok_or(LinkError::Malformed));
        };
        if sent_packet.is_handshake {
            self.last_handshake_at = Some(now);
            self.retry_policy.record_handshake(path.failure_score / 2);
        } else if path.busy_since.is_none() {
            // If an earlier attempt has been answered, the peer was only slow.
            let was_lost = sent_packet.is_retransmission
                && sent_packet.max_delay_ms == 0
                && sent_packet.packet.is_some_and(|id| self.packets.contains_key(&id));
            self.retransmissions.record_response(was_lost);
            self.random_loss.record_packet(false);
        }
        path.record_response(rtt, sent_packet.is_handshake, sent_packet.max_delay_ms > 0, now);
        path.carries_full_packets |= sent_packet.is_full();
        while let Some(id) = path.ordered_attempts.pop_front_if(|id| *id <= sent_packet.id) {
            if let Some(earlier) = self.sent_packets.get(&id) {
                let deadline = earlier.sent_at + path.compute_reordering_timeout(rtt);
                self.timers.push(Reverse((deadline, Timer::Overtaken(id))));
            }
        }
        match reply {
            None if body.is_empty() => {
                path.empty_response_count += u32::from(sent_packet.epoch == path.epoch);
                if path.empty_response_count >= MAX_EMPTY_RESPONSES {
                    return self.fail_peer_packets(sent_packet, LinkError::ProtocolUnsupported);
                }
                let delay = Duration::from_millis(10 << path.empty_response_count);
                self.apply_backoff(sent_packet, delay, now);
            }
            Some(Reply::Refused(refusal @ Refusal::Busy(millis))) => {
                let delay = Duration::from_millis(millis.into()).max(TIMER_MARGIN / 4);
                if now + delay > *path.busy_since.get_or_insert(now) + BUSY_TIMEOUT {
                    path.busy_since = None;
                    return self.fail_peer_packets(sent_packet, LinkError::Refused(refusal));
                }
                self.apply_backoff(sent_packet, delay, now);
            }
            reply => {
                path.record_success(self.controller.is_overloaded(now));
                self.complete_packet(sent_packet.packet, reply.ok_or(LinkError::Malformed));
            }
        }
    }

    fn record_rtt(
        &mut self,
        sent_packet: &SentPacket,
        rtt: Duration,
        response_bytes: u32,
        now: Instant,
    ) {
        let mut min_rtt = None;
        if let Some(base_rtt) = self.paths.get_mut(&sent_packet.peer).map(|path| &mut path.base_rtt)
        {
            let sample = sent_packet.is_early.map(|is_early| (rtt, is_early));
            self.rtt_offset.update_path(sent_packet.peer, base_rtt, sample);
            if sent_packet.is_handshake {
                base_rtt.record_handshake(rtt);
                self.handshake_rtt.record_sample(rtt);
                let is_local = rtt < MAX_LOCAL_HANDSHAKE_RTT
                    || (self.has_local_handshakes && !self.handshakes.is_empty());
                self.has_local_handshakes =
                    is_local && !self.controller.has_paths_longer_than(MAX_LOCAL_HANDSHAKE_RTT);
            } else {
                let base = base_rtt.record_sample(rtt, self.controller.get_queue_delay());
                self.overall_delay.record_sample(rtt.saturating_sub(*min_rtt.insert(base)));
            }
            if sent_packet.in_window {
                self.window.record_response(rtt, now);
            }
        }
        let acknowledgement =
            Acknowledgement { rtt, min_rtt, bytes: [sent_packet.bytes[0], response_bytes] };
        self.controller.handle_result(
            sent_packet.id,
            PacketResult::Acknowledged(acknowledgement),
            now,
        );
    }

    fn apply_backoff(&mut self, sent_packet: &SentPacket, delay: Duration, now: Instant) {
        // Requeue at the back: the other packets may be pulls that free the peer's capacity.
        self.requeue_packet(sent_packet, VecDeque::push_back);
        let Some(path) = self.paths.get_mut(&sent_packet.peer) else { return };
        if sent_packet.epoch == path.epoch {
            path.epoch += 1;
            path.halve_window();
            pause_path(path, &mut self.timers, now + delay);
            if now + delay > path.busy_since.unwrap_or(now) + TIMER_MARGIN {
                self.mark_stalled(sent_packet, now);
            }
        }
    }

    fn handle_failure(&mut self, sent_packet: &SentPacket, error: TransportError, now: Instant) {
        tracing::trace!(peer = %sent_packet.peer, sent_packet.is_handshake, ?error, "an attempt has failed");
        self.controller.handle_result(sent_packet.id, PacketResult::Aborted, now);
        let failure_weight = match error {
            TransportError::Stopped => {
                return self.fail_peer_packets(sent_packet, LinkError::Stopped);
            }
            TransportError::Unreachable => {
                return self.fail_peer_packets(sent_packet, LinkError::Unreachable);
            }
            TransportError::Timeout => 2,
            // A session reset shows that the peer is reachable, so it adds 1 to `failure_score`; a
            // timeout adds 2.
            TransportError::Reset => 1,
        };
        self.record_loss(sent_packet, now);
        self.requeue_packet(sent_packet, VecDeque::push_front);
        let Some(path) = self.paths.get_mut(&sent_packet.peer) else { return };
        if sent_packet.epoch != path.epoch {
            return;
        }
        path.epoch += 1;
        // The timeout of one lost packet fails all pending requests, but the session is still
        // valid.
        if error == TransportError::Timeout && path.has_responded_since(sent_packet.sent_at) {
            return;
        }
        path.reset_session();
        path.failure_score += failure_weight;
        path.prefers_fallback ^= error == TransportError::Timeout;
        // Re-establishing the session with a restarted peer takes one additional attempt.
        let max_attempts = self.retry_policy.compute_max_attempts()
            + u32::from(path.has_responded())
            + u32::from(path.peer.addresses().count() > 1)
            + 2 * u32::from(self.controller.is_overloaded(now));
        if path.failure_score >= 2 * max_attempts {
            path.failure_score = 0;
            path.is_stalled = true;
            self.fail_peer_packets(sent_packet, self.classify_timeout(now));
        } else {
            if sent_packet.is_handshake && error == TransportError::Timeout {
                pause_path(path, &mut self.timers, now + CHALLENGE_MARGIN);
            }
            self.mark_stalled(sent_packet, now);
        }
    }

    fn classify_timeout(&self, now: Instant) -> LinkError {
        if self.connectivity.confirms_timeout(now) {
            LinkError::Timeout
        } else {
            LinkError::Offline
        }
    }

    /// Requests keepalives for as long as a packet waits for a stalled peer.
    fn handle_keepalive_timer(&mut self, now: Instant) {
        let is_awaited = |sent_packet: &SentPacket| {
            let has_packet = sent_packet.packet.is_some_and(|id| self.packets.contains_key(&id));
            let path = self.paths.get(&sent_packet.peer);
            path.is_some_and(|path| path.is_stalled && (has_packet || !path.queues.is_empty()))
        };
        self.has_keepalive_timer = self.sent_packets.values().any(is_awaited);
        if self.has_keepalive_timer {
            self.is_keepalive_due = self.connectivity.needs_keepalive(now);
            self.timers.push(Reverse((now + KEEPALIVE_INTERVAL, Timer::Keepalive)));
        }
    }

    fn mark_stalled(&mut self, sent_packet: &SentPacket, now: Instant) {
        if !std::mem::replace(&mut self.has_keepalive_timer, true) {
            // The retransmission is in flight by then.
            self.timers.push(Reverse((now + Duration::from_millis(1), Timer::Keepalive)));
        }
        let Some(path) = self.paths.get_mut(&sent_packet.peer) else { return };
        if !std::mem::replace(&mut path.is_stalled, true) {
            let sender_flow =
                sent_packet.packet.and_then(|id| self.packets.get(&id)).map(|p| p.flow);
            let flows = path.queues.keys().copied().chain(sender_flow);
            self.scheduler_events
                .extend(flows.map(|flow| (flow, SchedulerEvent::Slow(sent_packet.peer))));
        }
    }

    /// Fails the packet of `sent_packet` and all packets queued for its peer with `error`.
    fn fail_peer_packets(&mut self, sent_packet: &SentPacket, error: LinkError) {
        self.complete_packet(sent_packet.packet, Err(error));
        let Some(path) = self.paths.get_mut(&sent_packet.peer) else { return };
        // The empty queues are removed when they are next scheduled.
        let queued_ids: Vec<_> =
            path.queues.values_mut().flat_map(|queue| queue.drain(..)).collect();
        for id in queued_ids {
            self.complete_packet(Some(id), Err(error));
        }
    }
}

impl SentPacket {
    /// Whether it exceeds the UDP payload of 1,200 B that every path carries, with its headers.
    fn is_full(&self) -> bool {
        self.bytes[0] > 1228
    }
}
