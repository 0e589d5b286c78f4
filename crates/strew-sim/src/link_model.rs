//! When each datagram arrives, if it does. No I/O.
//!
//! A datagram passes the sender's uplink queue, the path, and the receiver's downlink queue, NAT
//! and packet filter, in that order.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew_wire::NodeId;

use crate::{
    access_link::{AccessLink, DropTailQueue},
    event_queue::EventQueue,
    packet_filter::{CHALLENGE_SIZE, PacketFilter},
};

/// How long a NAT admits datagrams from an address after the last one sent to it.
const NAT_TIMEOUT: Duration = Duration::from_secs(30);

/// The size of the packet that tests an address.
const PROBE_SIZE: usize = 103;

/// What every path does to datagrams.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    /// The delay in one direction.
    pub latency: Duration,
    /// Up to this much is added to each delay, which reorders datagrams.
    pub jitter: Duration,
    /// The share of datagrams that are lost.
    pub loss: f64,
    /// The share of requests that the simulator delivers twice.
    pub duplication: f64,
}

/// What has been sent, including what was then lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// TALK_REQs.
    pub requests: u64,
    /// Datagrams, with those of handshakes.
    pub datagrams: u64,
    /// Their UDP payload.
    pub bytes: u64,
    /// The size of the largest datagram.
    pub largest: usize,
}

impl Traffic {
    /// Counts one datagram.
    pub fn add_datagram(&mut self, size: usize) {
        self.datagrams += 1;
        self.bytes += size as u64;
        self.largest = self.largest.max(size);
    }
}

/// The UDP payload that one node has sent, and that has reached it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodeTraffic {
    /// Counted after the uplink's queue.
    pub sent_bytes: u64,
    /// Counted after the downlink, the NAT and the packet filter.
    pub received_bytes: u64,
    /// What the full queues of its uplink and its downlink have dropped.
    pub dropped_bytes: u64,
}

impl NodeTraffic {
    /// Adds each counter of `other`.
    pub fn add_traffic(&mut self, other: Self) {
        self.sent_bytes += other.sent_bytes;
        self.received_bytes += other.received_bytes;
        self.dropped_bytes += other.dropped_bytes;
    }

    /// Subtracts each counter of `other`, down to 0.
    pub fn subtract_traffic(self, other: Self) -> Self {
        Self {
            sent_bytes: self.sent_bytes.saturating_sub(other.sent_bytes),
            received_bytes: self.received_bytes.saturating_sub(other.received_bytes),
            dropped_bytes: self.dropped_bytes.saturating_sub(other.dropped_bytes),
        }
    }
}

/// The links of all nodes, and their traffic counters.
#[derive(Debug)]
pub struct LinkModel {
    /// What paths do to datagrams from now on.
    pub conditions: Conditions,
    /// All that has been sent.
    pub traffic: Traffic,
    nodes: Vec<NodeLink>,
    indices: HashMap<NodeId, usize>,
    pub(crate) rng: StdRng,
}

#[derive(Debug, Default)]
struct NodeLink {
    access: AccessLink,
    is_down: bool,
    is_probe: bool,
    uplink: DropTailQueue,
    downlink: DropTailQueue,
    /// When it last sent to each peer, if it is behind NAT.
    nat_mappings: HashMap<usize, Instant>,
    filter: PacketFilter,
    traffic: NodeTraffic,
}

/// Datagrams between their sender and their receiver, each with a payload of type `T`.
pub struct InFlight<T>(EventQueue<Datagram<T>>);

struct Datagram<T> {
    from: usize,
    to: usize,
    size: usize,
    is_past_downlink: bool,
    payload: T,
}

impl LinkModel {
    /// A model without nodes, whose jitter and losses follow from `seed`.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        let (nodes, indices, traffic) = Default::default();
        Self { conditions, traffic, nodes, indices, rng: StdRng::seed_from_u64(seed) }
    }

    /// Adds a node with an unlimited link, and returns its index.
    pub fn add_node(&mut self, id: NodeId) -> usize {
        self.indices.insert(id, self.nodes.len());
        self.nodes.push(NodeLink::default());
        self.nodes.len() - 1
    }

    /// Replaces the access link of a node.
    pub fn set_access_link(&mut self, id: &NodeId, access: AccessLink) {
        self.update_node(id, |node| node.access = access);
    }

    /// Disconnects a node, or reconnects it.
    pub fn set_down(&mut self, id: &NodeId, is_down: bool) {
        self.update_node(id, |node| node.is_down = is_down);
    }

    /// Marks a node as a measuring probe. Its datagrams count in no node's traffic.
    pub fn set_probe(&mut self, id: &NodeId) {
        self.update_node(id, |node| node.is_probe = true);
    }

    /// The traffic of a node so far.
    pub fn get_node_traffic(&self, id: &NodeId) -> NodeTraffic {
        self.find_index(id).map(|index| self.nodes[index].traffic).unwrap_or_default()
    }

    /// The propagation delay between two nodes, named by their indices.
    pub fn get_delay(&self, from: usize, to: usize) -> Duration {
        let regions = self.nodes[from].access.region.zip(self.nodes[to].access.region);
        regions.map_or(self.conditions.latency, |(from, to)| from.get_delay(to))
    }

    /// Whether a node receives a datagram from a new port of node `from`, or of an unknown host.
    pub fn admits_new_port(&self, from: Option<usize>, to: usize, now: Instant) -> bool {
        let NodeLink { access, is_down, .. } = &self.nodes[to];
        let is_mapped = from.is_some_and(|from| self.nodes[to].has_mapping(from, now));
        !is_down && (!access.has_nat || (access.nat_ignores_port && is_mapped))
    }

    /// Returns the round-trip time of a datagram from a new port of node `from` and of its response,
    /// unless one is lost.
    pub(crate) fn simulate_probe(
        &mut self,
        from: usize,
        to: usize,
        now: Instant,
    ) -> Option<Duration> {
        let arrival = self.simulate_departure(from, to, PROBE_SIZE, now)?;
        self.admits_new_port(Some(from), to, arrival).then_some(())?;
        Some(arrival - now + (self.simulate_departure(to, from, CHALLENGE_SIZE, now)? - now))
    }

    pub(crate) fn find_index(&self, id: &NodeId) -> Option<usize> {
        self.indices.get(id).copied()
    }

    fn update_node(&mut self, id: &NodeId, update: impl FnOnce(&mut NodeLink)) {
        if let Some(index) = self.find_index(id) {
            update(&mut self.nodes[index]);
        }
    }

    /// Returns when the datagram reaches the receiver's downlink, or `None` if it is lost.
    fn simulate_departure(
        &mut self,
        from: usize,
        to: usize,
        size: usize,
        now: Instant,
    ) -> Option<Instant> {
        self.traffic.add_datagram(size);
        let &NodeLink { access: remote, is_down, is_probe, .. } = &self.nodes[to];
        let sender = &mut self.nodes[from];
        let local = sender.access;
        let counted_bytes = if is_probe { 0 } else { size as u64 };
        if local.has_packet_filter {
            sender.filter.record_outgoing(to, size, now);
        }
        let Some(sent) =
            sender.uplink.enqueue_datagram(size, local.uplink_bps, local.max_queue_delay, now)
        else {
            sender.traffic.dropped_bytes += counted_bytes;
            return None;
        };
        sender.traffic.sent_bytes += counted_bytes;
        if local.has_nat {
            sender.nat_mappings.insert(to, sent);
        }
        let is_oversized =
            [local, remote].iter().any(|link| link.max_payload_size.is_some_and(|max| size > max));
        let Conditions { jitter, loss, .. } = self.conditions;
        if sender.is_down || is_down || is_oversized || self.rng.random_bool(loss) {
            return None;
        }
        Some(sent + self.get_delay(from, to) + jitter.mul_f64(self.rng.random()))
    }

    /// Returns whether a datagram that has passed the downlink reaches the receiver's socket.
    fn simulate_arrival(&mut self, from: usize, to: usize, size: usize, now: Instant) -> bool {
        let is_probe = self.nodes[from].is_probe;
        let receiver = &mut self.nodes[to];
        let is_admitted = !receiver.is_down
            && (!receiver.access.has_nat || receiver.has_mapping(from, now))
            && (!receiver.access.has_packet_filter || receiver.filter.check_incoming(from, now));
        receiver.traffic.received_bytes += if is_admitted && !is_probe { size as u64 } else { 0 };
        is_admitted
    }
}

impl NodeLink {
    fn has_mapping(&self, peer: usize, now: Instant) -> bool {
        self.nat_mappings.get(&peer).is_some_and(|sent| now < *sent + NAT_TIMEOUT)
    }
}

impl<T> Default for InFlight<T> {
    fn default() -> Self {
        Self(EventQueue::default())
    }
}

impl<T> InFlight<T> {
    /// Sends a datagram of `size` bytes between two nodes, named by their indices in `model`. Returns
    /// whether it will reach the receiver's downlink.
    pub fn send_datagram(
        &mut self,
        model: &mut LinkModel,
        (from, to): (usize, usize),
        size: usize,
        payload: T,
        now: Instant,
    ) -> bool {
        let datagram = Datagram { from, to, size, is_past_downlink: false, payload };
        model
            .simulate_departure(from, to, size, now)
            .map(|time| self.0.push(time, datagram))
            .is_some()
    }

    /// The time of the next event, or `None` if nothing is in flight.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.0.peek_time()
    }

    /// Processes the next event, and returns the payload that it delivers, if any.
    pub fn handle_next_event(&mut self, model: &mut LinkModel) -> Option<T> {
        let (now, datagram) = self.0.pop()?;
        let is_probe = model.nodes[datagram.from].is_probe;
        let NodeLink { access, downlink, traffic, .. } = &mut model.nodes[datagram.to];
        if !datagram.is_past_downlink && access.downlink_bps.is_some() {
            match downlink.enqueue_datagram(
                datagram.size,
                access.downlink_bps,
                access.max_queue_delay,
                now,
            ) {
                Some(time) => self.0.push(time, Datagram { is_past_downlink: true, ..datagram }),
                None => traffic.dropped_bytes += if is_probe { 0 } else { datagram.size as u64 },
            }
            return None;
        }
        model
            .simulate_arrival(datagram.from, datagram.to, datagram.size, now)
            .then_some(datagram.payload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends `(milliseconds, from, to, size)` among three nodes, of which the first has `access`.
    /// Returns the index and the arrival time in milliseconds of each datagram that arrives.
    fn deliver_datagrams(
        access: AccessLink,
        sends: &[(u64, usize, usize, usize)],
    ) -> Vec<(usize, u128)> {
        let (mut model, mut in_flight) =
            (LinkModel::new(1, Conditions::default()), InFlight::default());
        (0..3).for_each(|byte| _ = model.add_node(NodeId([byte; 32])));
        model.set_access_link(&NodeId([0; 32]), access);
        let (start, mut arrivals) = (Instant::now(), Vec::new());
        for index in 0..=sends.len() {
            let now =
                start + Duration::from_millis(sends.get(index).map_or(u32::MAX.into(), |s| s.0));
            while let Some(time) = in_flight.poll_timeout().filter(|time| *time <= now) {
                let delivered = in_flight.handle_next_event(&mut model);
                arrivals.extend(delivered.map(|index| (index, (time - start).as_millis())));
            }
            if let Some(&(_, from, to, size)) = sends.get(index) {
                in_flight.send_datagram(&mut model, (from, to), size, index, now);
            }
        }
        arrivals
    }

    fn list_delivered(access: AccessLink, sends: &[(u64, usize, usize, usize)]) -> Vec<usize> {
        deliver_datagrams(access, sends).into_iter().map(|(index, _)| index).collect()
    }

    #[test]
    fn each_direction_serializes_at_its_rate_with_headers_and_drops_beyond_its_queue() {
        let access = AccessLink {
            uplink_bps: Some(8e6),
            downlink_bps: Some(4e6),
            max_queue_delay: Duration::from_millis(20),
            ..AccessLink::default()
        };
        assert!(deliver_datagrams(access, &[(0, 0, 1, 972); 30]).into_iter().eq((0..21).zip(1..)));
        let two_senders = [(0, 1, 0, 972), (0, 2, 0, 972)].repeat(15);
        assert!(
            deliver_datagrams(access, &two_senders).into_iter().eq((0..11).zip((2..).step_by(2)))
        );
    }

    #[test]
    fn a_nat_admits_only_addresses_that_were_sent_to_in_the_last_30_seconds() {
        let sends = [(0, 1, 0), (1, 0, 1), (2, 2, 0), (30_000, 1, 0), (30_001, 1, 0)];
        let access = AccessLink { has_nat: true, ..AccessLink::default() };
        assert_eq!(
            list_delivered(access, &sends.map(|(ms, from, to)| (ms, from, to, 100))),
            [1, 3]
        );
    }

    #[test]
    fn a_low_mtu_drops_large_datagrams_in_both_directions() {
        let access = AccessLink { max_payload_size: Some(1200), ..AccessLink::default() };
        let sends = [(0, 0, 1, 1200), (0, 0, 1, 1201), (0, 1, 0, 1201), (0, 1, 2, 1280)];
        assert_eq!(list_delivered(access, &sends), [0, 3]);
    }

    #[test]
    fn the_packet_filter_bans_for_an_hour_limits_the_total_and_passes_responses() {
        let access = AccessLink { has_packet_filter: true, ..AccessLink::default() };
        let mut flood = vec![(0, 1, 0, 100); 9];
        flood.extend([(3_599_000, 1, 0, 100), (3_601_000, 1, 0, 100)]);
        assert_eq!(list_delivered(access, &flood), [0, 1, 2, 3, 4, 5, 6, 7, 10]);

        let mut two_peers = [(0, 1, 0, 100), (0, 2, 0, 100)].repeat(6);
        two_peers.push((2000, 2, 0, 100));
        assert_eq!(list_delivered(access, &two_peers), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12]);

        let exchanges = [[(0, 0, 1, 100); 50], [(1, 1, 0, 100); 50]].concat();
        assert_eq!(list_delivered(access, &exchanges).len(), 100);
    }
}
