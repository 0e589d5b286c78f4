//! Reliable byte streams over the link model. No I/O.
//!
//! They are an ideal TCP: a host sends the segments of its streams in turn at exactly its uplink's
//! rate, without slow start, acknowledgements or a send buffer. No queue overflows, and a lost segment
//! is sent again after one round trip.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    task::Waker,
    time::{Duration, Instant},
};

use strew::{Bytes, NodeId};
use strew_sim::{AccessLink, Conditions, InFlight, LinkModel, NodeTraffic};

const MAX_SEGMENT_SIZE: usize = 1448;

/// The IP and TCP headers, and the part of them that the link model adds by itself.
const HEADER_SIZE: usize = 52;
const MODEL_HEADER_SIZE: usize = 28;

pub(super) type PipeId = usize;
type Segment = (PipeId, Range<usize>);

/// One direction of a stream. Its fields are offsets in the stream.
#[derive(Default)]
struct Pipe {
    path: (usize, usize),
    written: usize,
    sent: usize,
    received: usize,
    /// The ends of the segments that have overtaken a lost one, by their starts.
    reordered: BTreeMap<usize, usize>,
    /// The writes that have not been read, each with its end.
    writes: VecDeque<(usize, Bytes)>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Default)]
struct Uplink {
    bits_per_second: Option<f64>,
    busy_until: Option<Instant>,
    ready_pipes: VecDeque<PipeId>,
    retransmissions: VecDeque<Segment>,
    is_down: bool,
}

pub(super) struct StreamNetwork {
    links: LinkModel,
    in_flight: InFlight<Segment>,
    pipes: Vec<Pipe>,
    uplinks: Vec<Uplink>,
    /// The lost segments, by the time at which their sender notices.
    losses: BTreeMap<Instant, Vec<Segment>>,
}

/// The time that `byte_count` bytes of a stream occupy an uplink.
pub(super) fn compute_transmission_time(
    byte_count: usize,
    bits_per_second: Option<f64>,
) -> Duration {
    let bit_count = 8 * (byte_count + HEADER_SIZE * byte_count.div_ceil(MAX_SEGMENT_SIZE));
    bits_per_second.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(bit_count as f64 / rate))
}

pub(super) fn derive_host_id(index: usize) -> NodeId {
    NodeId(strew::Key::new(strew::Kind::CONTENT, &index.to_le_bytes()).0)
}

impl StreamNetwork {
    /// The links are ideal until [`Self::set_links`].
    pub(super) fn new(host_count: usize, seed: u64) -> Self {
        let mut links = LinkModel::new(seed, Conditions::default());
        (0..host_count).for_each(|index| _ = links.add_node(derive_host_id(index)));
        let uplinks = Vec::from_iter((0..host_count).map(|_| Uplink::default()));
        let (in_flight, pipes, losses) = Default::default();
        Self { links, in_flight, pipes, uplinks, losses }
    }

    pub(super) fn set_links(&mut self, conditions: Conditions, access_links: &[AccessLink]) {
        self.links.conditions = conditions;
        for (index, link) in access_links.iter().enumerate() {
            let link = AccessLink { max_queue_delay: Duration::from_hours(1), ..*link };
            self.links.set_access_link(&derive_host_id(index), link);
            self.uplinks[index].bits_per_second = link.uplink_bps;
        }
    }

    /// Streams to and from the host stall.
    pub(super) fn stop_host(&mut self, index: usize) {
        self.uplinks[index].is_down = true;
    }

    pub(super) fn list_traffic(&self) -> Vec<NodeTraffic> {
        (0..self.uplinks.len())
            .map(|index| self.links.get_node_traffic(&derive_host_id(index)))
            .collect()
    }

    /// Whether no host has anything to send.
    pub(super) fn is_idle(&self) -> bool {
        self.losses.is_empty() && self.uplinks.iter().all(|uplink| uplink.ready_pipes.is_empty())
    }

    pub(super) fn open_pipe(&mut self, path: (usize, usize)) -> PipeId {
        self.pipes.push(Pipe { path, ..Pipe::default() });
        self.pipes.len() - 1
    }

    pub(super) fn write_bytes(&mut self, id: PipeId, bytes: &[u8]) {
        let pipe = &mut self.pipes[id];
        if pipe.sent == pipe.written && !bytes.is_empty() {
            self.uplinks[pipe.path.0].ready_pipes.push_back(id);
        }
        pipe.written += bytes.len();
        pipe.writes.push_back((pipe.written, Bytes::copy_from_slice(bytes)));
    }

    /// Returns whether all bytes have been sent. If not, `waker` is woken when they have.
    pub(super) fn poll_flush(&mut self, id: PipeId, waker: &Waker) -> bool {
        let pipe = &mut self.pipes[id];
        pipe.writer = (pipe.sent < pipe.written).then(|| waker.clone());
        pipe.writer.is_none()
    }

    /// Reads from the writes that have arrived whole. If there is none, `waker` is woken when there is.
    pub(super) fn poll_read(
        &mut self,
        id: PipeId,
        buffer: &mut [u8],
        waker: &Waker,
    ) -> Option<usize> {
        let pipe = &mut self.pipes[id];
        let Some((_, bytes)) = pipe.writes.front_mut().filter(|(end, _)| *end <= pipe.received)
        else {
            pipe.reader = Some(waker.clone());
            return None;
        };
        let chunk = bytes.split_to(buffer.len().min(bytes.len()));
        buffer[..chunk.len()].copy_from_slice(&chunk);
        pipe.writes.pop_front_if(|(_, bytes)| bytes.is_empty());
        Some(chunk.len())
    }

    /// Sends what the uplinks can start from `now` until `horizon`, and receives what has arrived.
    pub(super) fn advance_time(&mut self, now: Instant, horizon: Instant) {
        while let Some(entry) = self.losses.first_entry().filter(|entry| *entry.key() <= now) {
            for segment in entry.remove() {
                self.uplinks[self.pipes[segment.0].path.0].retransmissions.push_back(segment);
            }
        }
        for host in 0..self.uplinks.len() {
            while let start = self.uplinks[host].busy_until.map_or(now, |time| time.max(now))
                && start < horizon
                && let Some(segment) = self.take_next_segment(host)
            {
                self.send_segment(segment, start);
            }
        }
        while self.in_flight.poll_timeout().is_some_and(|time| time <= now) {
            if let Some((id, range)) = self.in_flight.handle_next_event(&mut self.links) {
                self.pipes[id].receive_segment(range);
            }
        }
    }

    fn take_next_segment(&mut self, host: usize) -> Option<Segment> {
        let uplink = &mut self.uplinks[host];
        uplink.retransmissions.pop_front().or_else(|| {
            let id = uplink.ready_pipes.pop_front()?;
            let pipe = &mut self.pipes[id];
            let range = pipe.sent..pipe.written.min(pipe.sent + MAX_SEGMENT_SIZE);
            pipe.sent = range.end;
            if pipe.sent < pipe.written {
                uplink.ready_pipes.push_back(id);
            } else if let Some(writer) = pipe.writer.take() {
                writer.wake();
            }
            Some((id, range))
        })
    }

    fn send_segment(&mut self, segment: Segment, now: Instant) {
        let (path @ (from, to), len) = (self.pipes[segment.0].path, segment.1.len());
        if self.uplinks[from].is_down || self.uplinks[to].is_down {
            return;
        }
        let uplink = &mut self.uplinks[from];
        uplink.busy_until = Some(now + compute_transmission_time(len, uplink.bits_per_second));
        let size = len + HEADER_SIZE - MODEL_HEADER_SIZE;
        if !self.in_flight.send_datagram(&mut self.links, path, size, segment.clone(), now) {
            let rtt = self.links.get_delay(from, to) + self.links.get_delay(to, from);
            self.losses.entry(now + rtt).or_default().push(segment);
        }
    }
}

impl Pipe {
    fn receive_segment(&mut self, range: Range<usize>) {
        if range.start != self.received {
            self.reordered.insert(range.start, range.end);
            return;
        }
        self.received = range.end;
        while let Some(end) = self.reordered.remove(&self.received) {
            self.received = end;
        }
        if self.writes.front().is_some_and(|(end, _)| *end <= self.received) {
            self.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes 1 MB from host 0 to each of two others, and returns the milliseconds until both have it.
    fn measure_transfers(loss: f64) -> usize {
        let (mut network, start) = (StreamNetwork::new(3, 1), Instant::now());
        let conditions =
            Conditions { latency: Duration::from_millis(50), loss, ..Conditions::default() };
        network.set_links(
            conditions,
            &[AccessLink { uplink_bps: Some(16e6), ..AccessLink::default() }; 3],
        );
        let (bytes, mut buffer) =
            (Vec::from_iter((0..1_000_000).map(|n| n as u8)), vec![0; 1_000_000]);
        let mut pipes = Vec::from([1, 2].map(|to| network.open_pipe((0, to))));
        pipes.iter().for_each(|id| network.write_bytes(*id, &bytes));
        let has_ended = |ms: u64| {
            let [now, horizon] = [ms, ms + 1].map(|ms| start + Duration::from_millis(ms));
            network.advance_time(now, horizon);
            pipes.retain(|id| network.poll_read(*id, &mut buffer, Waker::noop()).is_none());
            pipes.is_empty()
        };
        let duration = (0..5000).position(has_ended).unwrap();
        assert_eq!(buffer, bytes);
        duration
    }

    #[test]
    fn streams_share_the_uplink_and_recover_from_loss() {
        assert!((1085..=1088).contains(&measure_transfers(0.0)));
        assert!((1150..1600).contains(&measure_transfers(0.1)));
    }
}
