//! The scheduler's selection of the packets to send.

use std::{
    cmp::Reverse,
    time::{Duration, Instant},
};

use super::{
    HANDSHAKE_SPACING, MAX_HANDSHAKES, ResponseHint, Scheduler, SentPacket, TIMER_MARGIN, Timer,
    Transmit, pause_path,
};
use crate::{
    NodeId, budget,
    link::{
        congestion::Bytes,
        path::{FlowId, MAX_READER_DELAY, PacketId, Path, RESPONSE_BUFFER_COST},
    },
    packet::{Frame, Push},
};

/// The expected duration of a handshake until one has been measured.
const INITIAL_HANDSHAKE_RTT: Duration = Duration::from_millis(500);

/// What the random packet, WHOAREYOU, the key agreement and an ENR add to an exchange.
const HANDSHAKE_BYTES: Bytes = [390, 90];

impl<T> Scheduler<T> {
    /// Appends the packets that may be sent at `now` to `transmits`. `get_handshake_limit` returns
    /// the maximum body size of a handshake packet.
    pub(in crate::link) fn poll_transmit(
        &mut self,
        now: Instant,
        mut get_handshake_limit: impl FnMut() -> usize,
        transmits: &mut Vec<Transmit>,
    ) {
        self.pacing_timeout = None;
        if std::mem::take(&mut self.was_idle) {
            self.controller.expire_estimates(now);
            self.retransmissions.handle_idle_end();
        }
        if std::mem::take(&mut self.is_keepalive_due) {
            transmits.extend(self.send_keepalive(now));
        }
        while self.handshakes.len() < MAX_HANDSHAKES
            && !self.handshake_queue.is_empty()
            && self.check_pacing(now)
            && let Some((flow, peer)) = self.handshake_queue.pop_front()
        {
            self.send_burst(flow, peer, now, &mut get_handshake_limit, transmits);
        }
        let handshake_bytes =
            (self.handshakes.len() * RESPONSE_BUFFER_COST[1]).min(self.buffer_capacity / 2);
        while !self.ready_flows.is_empty()
            && self.reserved_buffer_bytes + handshake_bytes <= self.buffer_capacity
            && (self.controller.is_rate_based() || self.window.can_send(self.window_usage, now))
            && self.check_pacing(now)
        {
            let Some(flow) = self.ready_flows.pop_front() else { break };
            let Some(peers) = self.ready_peers.get_mut(&flow) else { continue };
            let Some(peer) = peers.pop_front() else { continue };
            if peers.is_empty() {
                self.ready_peers.remove(&flow);
            } else {
                self.ready_flows.push_back(flow);
            }
            self.send_burst(flow, peer, now, &mut get_handshake_limit, transmits);
        }
    }

    /// Whether the controller allows a packet now. If not, sets the time to try again.
    fn check_pacing(&mut self, now: Instant) -> bool {
        let send_time = self.controller.poll_send_time(now);
        self.pacing_timeout = send_time.filter(|time| *time > now);
        send_time == Some(now)
    }

    /// Sends an empty request to the most recently used peer that is connected and idle.
    fn send_keepalive(&mut self, now: Instant) -> Option<Transmit> {
        let is_usable = |path: &Path| {
            path.is_open(now) && !path.is_stalled && path.is_idle() && path.has_capacity(now)
        };
        let peer = *self
            .recent_peers
            .iter()
            .rfind(|peer| self.paths.get(peer).is_some_and(|path| is_usable(path)))?;
        let mut path = self.paths.remove(&peer)?;
        let transmit = self.send_packet(&mut path, None, false, now);
        let deadline = now + self.compute_timeout(&path, false);
        self.timers.push(Reverse((deadline, Timer::Overdue(transmit.sent_packet.id, 1))));
        self.paths.insert(peer, path);
        Some(transmit)
    }

    fn send_burst(
        &mut self,
        flow: FlowId,
        peer: NodeId,
        now: Instant,
        get_handshake_limit: &mut impl FnMut() -> usize,
        transmits: &mut Vec<Transmit>,
    ) {
        let Some(mut path) = self.paths.remove(&peer) else { return };
        let mut queue = path.queues.remove(&flow).unwrap_or_default();
        let is_handshake = !path.is_open(now);
        let is_handshake_limited = is_handshake && self.handshakes.len() >= MAX_HANDSHAKES;
        let (first_id, mut burst_size, mut is_paced) = (self.last_id + 1, 0, false);
        while let Some(&id) = queue.front() {
            // The packet was cancelled, or got a late reply while queued for retransmission.
            let Some(size) = self.packets.get(&id).map(|packet| packet.body.len()) else {
                queue.pop_front();
                continue;
            };
            if is_handshake_limited
                || burst_size >= path.get_burst_size()
                || !path.has_capacity(now)
            {
                break;
            }
            is_paced = !self.check_pacing(now);
            if is_paced {
                break;
            }
            let fits = !is_handshake || size <= get_handshake_limit();
            let packet = queue.pop_front_if(|_| fits);
            transmits.push(self.send_packet(&mut path, packet, is_handshake, now));
            burst_size += 1;
        }
        if burst_size > 0 {
            let deadline = now + self.compute_timeout(&path, is_handshake);
            self.timers.push(Reverse((deadline, Timer::Overdue(first_id, burst_size as u8))));
            if let Some(interval) = path.compute_burst_interval(burst_size) {
                pause_path(&mut path, &mut self.timers, now + interval);
            }
        }
        let next_packet = queue.front().and_then(|id| self.packets.get(id));
        let continues_run = next_packet.is_some_and(|packet| packet.response_hint.continues_run);
        if queue.is_empty() && path.queues.is_empty() {
            // An empty map keeps its root node, which is larger than the rest of the path.
            path.queues.clear();
        }
        if !queue.is_empty() {
            path.queues.insert(flow, queue);
            if !path.has_capacity(now) {
                path.blocked_flows.push_back(flow);
            } else if is_handshake_limited {
                self.handshake_queue.push_back((flow, peer));
            } else {
                self.mark_ready(flow, peer);
                // The peer continues its run, so that requests complete one after another.
                if is_paced
                    && continues_run
                    && let Some(peers) = self.ready_peers.get_mut(&flow)
                {
                    peers.rotate_right(1);
                    if let Some(flow) = self.ready_flows.pop_back_if(|last| *last == flow) {
                        self.ready_flows.push_front(flow);
                    }
                }
            }
        }
        self.paths.insert(peer, path);
        if burst_size > 0 {
            self.mark_recently_used(peer);
        }
        self.resume_path(peer, now);
    }

    /// The duration after which an attempt on `path` is overdue.
    pub(super) fn compute_timeout(&self, path: &Path, is_handshake: bool) -> Duration {
        let expected_rtt = if is_handshake || !path.has_responded() {
            self.handshake_rtt.get_upper_bound().unwrap_or(INITIAL_HANDSHAKE_RTT)
        } else {
            let delay = self.overall_delay.get_upper_bound().unwrap_or_default();
            path.compute_rto().max(path.base_rtt.get_estimate().unwrap_or_default() + delay)
        };
        expected_rtt + expected_rtt / 4 + TIMER_MARGIN
    }

    fn send_packet(
        &mut self,
        path: &mut Path,
        packet: Option<PacketId>,
        is_handshake: bool,
        now: Instant,
    ) -> Transmit {
        let (id, peer) = (self.allocate_id(), *path.peer.id());
        let (body, response_hint, is_retransmission) =
            match packet.and_then(|packet| self.packets.get_mut(&packet)) {
                Some(packet) => {
                    packet.latest_attempt = Some(id);
                    (packet.body.clone(), packet.response_hint, packet.loss_count > 0)
                }
                None => {
                    let empty = Push { id: 0, index: 0, total: 1, chunk: Default::default() };
                    (Frame::Push(empty).encode(), ResponseHint::default(), false)
                }
            };
        if is_handshake {
            self.handshakes.push(id);
            self.timers.push(Reverse((now + HANDSHAKE_SPACING, Timer::HandshakeSlotExpired(id))));
        }
        let has_prompt_reply = !response_hint.ends_burst && response_hint.max_delay_ms == 0;
        let in_window = !is_handshake && has_prompt_reply;
        self.window_usage += usize::from(in_window);
        if let Some(interval) = path.compute_send_interval(is_handshake) {
            pause_path(path, &mut self.timers, now + interval);
        }
        path.in_flight += 1;
        path.ordered_attempts.extend((response_hint.is_immediate && !is_handshake).then_some(id));
        let has_recent_handshake =
            self.last_handshake_at.is_some_and(|last| now < last + TIMER_MARGIN);
        let reader_delay = match (has_recent_handshake, self.has_local_handshakes) {
            (false, _) => MAX_READER_DELAY,
            (true, false) => MAX_READER_DELAY + HANDSHAKE_SPACING / 2,
            // On a shared CPU, handshakes also inflate every peer's round trip.
            (true, true) => Duration::MAX,
        };
        let buffer_cost = if is_handshake {
            0
        } else {
            path.compute_buffer_cost(response_hint.is_large, reader_delay)
        };
        self.reserved_buffer_bytes += buffer_cost;
        let mut bytes = budget::compute_link_bytes(body.len(), response_hint.size.into());
        if is_handshake {
            bytes = [0, 1].map(|direction| bytes[direction] + HANDSHAKE_BYTES[direction]);
        }
        // A peer that has failed is likely to fail again, whatever the rate.
        let is_measured = has_prompt_reply && !path.is_stalled;
        let is_early = self.rtt_offset.record_send(self.controller.is_idle());
        let base_rtt = path.base_rtt.get_estimate();
        self.controller.handle_send(id, bytes, base_rtt, is_handshake, is_measured, now);
        let sent_packet = SentPacket {
            id,
            peer,
            packet,
            sent_at: now,
            epoch: path.epoch,
            is_handshake,
            is_retransmission,
            in_window,
            buffer_cost,
            max_delay_ms: response_hint.max_delay_ms,
            is_early: (is_measured && !is_handshake).then_some(is_early),
            bytes,
        };
        self.sent_packets.insert(id, sent_packet);
        Transmit {
            sent_packet,
            to: path.peer.clone(),
            prefers_fallback: path.prefers_fallback,
            body,
        }
    }
}
