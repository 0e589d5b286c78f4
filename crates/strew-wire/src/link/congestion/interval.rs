//! The measurements of a sequence of packets, which spans about one round trip.
//!
//! Times are in seconds. A packet's *bottleneck time* is its send time plus its queueing delay. It
//! does not depend on the distance of its peer, so packets to different peers can be compared.

use std::time::{Duration, Instant};

/// An interval has at least this many packets.
const MIN_PACKETS: usize = 16;

/// The largest assumed error of a peer's minimum round trip.
const MAX_EXCESS: f64 = 0.03;

/// The largest share of a burst that is assumed to be lost beyond the uplink.
const MAX_REMOTE_LOSS: f64 = 0.3;

/// The rate of a burst exceeds what its queueing delay shows by at most this factor.
const MAX_BURST_RATIO: f64 = 1.2;

/// The resolution of the measured times.
const TIME_RESOLUTION: f64 = 0.001;

/// A longer time between two packets is a pause, unless the second had to wait.
pub(super) const MIN_PAUSE: f64 = 0.015;

/// Bytes on the uplink and on the downlink.
pub(in crate::link) type Bytes = [u32; 2];

/// What became of a packet.
#[derive(Clone, Copy, Debug)]
pub(in crate::link) enum PacketResult {
    Acknowledged(Acknowledgement),
    Overdue,
    /// It has failed for a reason that says nothing about the link.
    Aborted,
}

/// The response to a packet.
#[derive(Clone, Copy, Debug)]
pub(in crate::link) struct Acknowledgement {
    pub(in crate::link) rtt: Duration,
    /// The shortest round trip to the peer before this one, unless the packet is a handshake.
    pub(in crate::link) min_rtt: Option<Duration>,
    /// The sizes of the packet and of its response.
    pub(in crate::link) bytes: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Status {
    Pending,
    /// Its delay and its loss say nothing about the link.
    Unmeasured,
    Lost,
    Acknowledged {
        delay: f64,
    },
}

#[derive(Debug)]
struct Packet {
    id: u64,
    send_time: f64,
    bytes: Bytes,
    /// The bytes of this packet and of all earlier ones in the interval.
    total_bytes: [u64; 2],
    is_handshake: bool,
    status: Status,
}

#[derive(Debug)]
pub(super) struct Interval {
    start: Instant,
    /// Without it, the response of a near peer would close an interval that has few peers.
    min_end: Instant,
    packets: Vec<Packet>,
    pending_count: usize,
    is_closed: bool,
    min_rtt: f64,
    /// The most by which a round trip was shorter than the earlier minimum of its peer.
    max_excess: f64,
    /// Sums over the acknowledged packets that are no handshakes.
    sums: Sums,
    /// For each direction, whether a packet had to wait for it longer than for the other.
    pub(super) is_limited: [bool; 2],
    pause_time: f64,
    pub(super) has_handshake: bool,
    /// For each direction, whether the interval is its first measurement from an idle link.
    pub(super) is_initial: [bool; 2],
    pub(super) max_in_flight_bytes: Bytes,
}

#[derive(Debug, Default)]
struct Sums {
    count: f64,
    delay: f64,
    base_rtt: f64,
    squared_base_rtt: f64,
    bottleneck_time: f64,
    bytes: [f64; 2],
    total_bytes: [f64; 2],
}

/// What the acknowledgements so far show, if the bottleneck was idle at the start.
pub(super) struct TrainEstimate {
    /// 0 for the uplink and 1 for the downlink, whichever carries more.
    pub(super) direction: usize,
    /// A lower bound on the bottleneck's bytes per second.
    pub(super) rate: f64,
    pub(super) mean_delay: f64,
    /// The mean and the standard deviation of the peers' round trips without queueing.
    pub(super) base_rtt: f64,
    pub(super) base_rtt_deviation: f64,
    pub(super) sample_count: usize,
}

/// The result of an interval whose packets are all acknowledged or overdue.
#[derive(Debug)]
pub(super) struct Summary {
    /// Whether it describes handshakes, whose queueing delay is not known.
    pub(super) are_handshakes: bool,
    pub(super) min_rtt: f64,
    pub(super) direction: usize,
    /// The bytes per second that were sent, and that passed the bottleneck.
    pub(super) send_rate: f64,
    pub(super) delivery_rate: f64,
    /// The minimum and the mean queueing delay in the second half of the interval.
    pub(super) min_delay: f64,
    pub(super) mean_delay: f64,
    /// The mean change of the delay from one packet to the next, which a queue alone keeps small.
    pub(super) jitter: f64,
    /// The share of the packets that were lost, and their number.
    pub(super) loss: f64,
    pub(super) loss_count: usize,
    pub(super) max_packet_bytes: f64,
}

impl Interval {
    pub(super) fn new(start: Instant, min_duration: Duration, is_initial: [bool; 2]) -> Self {
        Self {
            start,
            min_end: start + min_duration,
            packets: Vec::new(),
            pending_count: 0,
            is_closed: false,
            min_rtt: f64::MAX,
            max_excess: 0.0,
            sums: Sums::default(),
            is_limited: [false; 2],
            pause_time: 0.0,
            has_handshake: false,
            is_initial,
            max_in_flight_bytes: [0; 2],
        }
    }

    /// Adds a packet, unless the interval is closed. Ids must increase.
    pub(super) fn record_send(
        &mut self,
        id: u64,
        bytes: Bytes,
        is_handshake: bool,
        is_measured: bool,
        now: Instant,
    ) {
        if self.is_closed {
            return;
        }
        let send_time = (now - self.start).as_secs_f64();
        let gap = send_time - self.packets.last().map_or(0.0, |packet| packet.send_time);
        if gap > MIN_PAUSE && !self.is_limited.contains(&true) {
            self.pause_time += gap;
        }
        let before = self.packets.last().map_or([0; 2], |packet| packet.total_bytes);
        self.packets.push(Packet {
            id,
            send_time,
            bytes,
            total_bytes: [0, 1].map(|direction| before[direction] + u64::from(bytes[direction])),
            is_handshake,
            status: if is_measured { Status::Pending } else { Status::Unmeasured },
        });
        self.pending_count += usize::from(is_measured);
        self.has_handshake |= is_handshake;
    }

    /// Only the first result of a packet counts.
    pub(super) fn record_result(&mut self, id: u64, result: PacketResult, now: Instant) {
        let Ok(index) = self.packets.binary_search_by_key(&id, |packet| packet.id) else { return };
        self.is_closed |= self.packets.len() >= MIN_PACKETS && now >= self.min_end;
        let packet = &mut self.packets[index];
        if packet.status != Status::Pending {
            return;
        }
        self.pending_count -= 1;
        let Acknowledgement { rtt, min_rtt, bytes } = match result {
            PacketResult::Acknowledged(acknowledgement) => acknowledgement,
            PacketResult::Overdue => return packet.status = Status::Lost,
            PacketResult::Aborted => return packet.status = Status::Unmeasured,
        };
        let rtt = rtt.as_secs_f64();
        self.min_rtt = self.min_rtt.min(rtt);
        packet.bytes = bytes;
        let base_rtt = min_rtt.map_or(self.min_rtt, |min_rtt| min_rtt.as_secs_f64().min(rtt));
        let delay = rtt - base_rtt;
        // A peer's minimum may include the queue of an earlier burst. Other peers show by how much.
        let excess = min_rtt.map_or(0.0, |min_rtt| min_rtt.as_secs_f64() - rtt);
        self.max_excess = self.max_excess.max(excess).min(MAX_EXCESS);
        let train_delay = (self.max_excess - excess).min(rtt - self.min_rtt).max(delay);
        packet.status = Status::Acknowledged { delay };
        if !packet.is_handshake {
            let sums = &mut self.sums;
            sums.count += 1.0;
            sums.delay += train_delay;
            sums.base_rtt += base_rtt;
            sums.squared_base_rtt += base_rtt * base_rtt;
            sums.bottleneck_time += packet.send_time + train_delay + TIME_RESOLUTION;
            for direction in 0..2 {
                sums.bytes[direction] += f64::from(packet.bytes[direction]);
                sums.total_bytes[direction] += packet.total_bytes[direction] as f64;
            }
        }
    }

    /// The direction of an interval in which a single packet of many got through.
    pub(super) fn find_blocked_direction(&self) -> Option<usize> {
        let lost = self
            .packets
            .iter()
            .filter(|packet| packet.status == Status::Lost && !packet.is_handshake);
        let is_blocked = self.sums.count == 1.0 && lost.count() >= MIN_PACKETS;
        is_blocked.then(|| usize::from(self.sums.bytes[1] > self.sums.bytes[0]))
    }

    /// Whether the sender had nothing to send for much of the time, which lowers the measured rates.
    pub(super) fn has_pauses(&self) -> bool {
        self.packets.last().is_some_and(|packet| self.pause_time > 0.3 * packet.send_time)
    }

    pub(super) fn is_complete(&self) -> bool {
        self.is_closed && self.pending_count == 0
    }

    /// Each packet passed the bottleneck after all earlier ones, which bounds the rate from below.
    pub(super) fn estimate_train(&self) -> Option<TrainEstimate> {
        let sums = &self.sums;
        let direction = usize::from(sums.bytes[1] > sums.bytes[0]);
        (sums.count > 0.0).then(|| TrainEstimate {
            direction,
            rate: sums.total_bytes[direction] / sums.bottleneck_time,
            mean_delay: sums.delay / sums.count,
            base_rtt: sums.base_rtt / sums.count,
            base_rtt_deviation: (sums.squared_base_rtt / sums.count
                - (sums.base_rtt / sums.count).powi(2))
            .max(0.0)
            .sqrt(),
            sample_count: sums.count as usize,
        })
    }

    /// The share of a burst that has passed the uplink and was lost later, as to dead peers. The uplink
    /// drops only the end of a burst, so this is the loss before `acknowledged_count` packets got through.
    fn estimate_remote_loss(&self, acknowledged_count: usize) -> f64 {
        let is_lost = self.packets.iter().filter_map(|packet| match packet.status {
            Status::Lost => Some(true),
            Status::Acknowledged { .. } => Some(false),
            _ => None,
        });
        let indices = is_lost.enumerate().filter(|(_, is_lost)| !is_lost);
        let sent_count = indices.map(|(index, _)| index).nth(acknowledged_count).unwrap_or(0);
        match acknowledged_count {
            ..MIN_PACKETS => 0.0,
            _ => (1.0 - acknowledged_count as f64 / sent_count as f64).clamp(0.0, MAX_REMOTE_LOSS),
        }
    }

    /// Summarizes the handshakes if they are the majority, and otherwise the other packets. Returns
    /// `None` if fewer than two of them were acknowledged.
    pub(super) fn summarize_packets(&self) -> Option<Summary> {
        let handshake_count = self.packets.iter().filter(|packet| packet.is_handshake).count();
        let are_handshakes = 2 * handshake_count > self.packets.len();
        let delivered = || self.packets.iter().filter(|packet| packet.status != Status::Lost);
        let sum_bytes =
            |direction: usize| delivered().map(|p| f64::from(p.bytes[direction])).sum::<f64>();
        let direction = usize::from(sum_bytes(1) > sum_bytes(0));
        // For each acknowledged packet: the bytes delivered so far, its bottleneck time, its delay.
        let (mut samples, mut bytes) = (Vec::new(), 0.0);
        for packet in delivered() {
            bytes += f64::from(packet.bytes[direction]);
            if let Status::Acknowledged { delay } = packet.status
                && packet.is_handshake == are_handshakes
            {
                samples.push([bytes, packet.send_time + delay, delay]);
            }
        }
        let (first, second) = samples.split_at(samples.len() / 2);
        let ([first_bytes, first_time, _], [second_bytes, second_time, mean_delay]) =
            (compute_means(first)?, compute_means(second)?);
        let is_lost = |packet: &&Packet| {
            packet.status == Status::Lost && packet.is_handshake == are_handshakes
        };
        let loss_count = self.packets.iter().filter(is_lost).count();
        // Busy peers add delay to the means, but not to the least delayed packet.
        let [least_bytes, least_time, min_delay] =
            *second.iter().min_by(|a, b| a[2].total_cmp(&b[2]))?;
        let min_rate = (least_bytes - samples[0][0]) / (least_time + MAX_EXCESS);
        let rate =
            (second_bytes - first_bytes) / (second_time - first_time).max(TIME_RESOLUTION / 2.0);
        // Errors in the minimum round trips of a few peers can make the halves of a burst seem close.
        let max_rate = match self.is_initial[direction] && !are_handshakes {
            true => MAX_BURST_RATIO * second_bytes / second_time,
            false => f64::MAX,
        };
        let loss = loss_count as f64 / (loss_count + samples.len()) as f64;
        let remote_loss = if direction == 0 && self.is_initial[0] && !are_handshakes {
            self.estimate_remote_loss(first.len())
        } else {
            0.0
        };
        Some(Summary {
            are_handshakes,
            min_rtt: self.min_rtt / if are_handshakes { 2.0 } else { 1.0 },
            direction,
            send_rate: self.packets.last().map(|last| {
                last.total_bytes[direction] as f64 / last.send_time.max(TIME_RESOLUTION)
            })?,
            delivery_rate: min_rate.max(rate.min(max_rate)) / (1.0 - remote_loss),
            min_delay,
            mean_delay,
            jitter: samples.array_windows().map(|[a, b]| (a[2] - b[2]).abs()).sum::<f64>()
                / samples.len() as f64,
            loss: (loss - remote_loss).max(0.0) / (1.0 - remote_loss),
            loss_count,
            max_packet_bytes: delivered().map(|packet| packet.bytes[direction]).max()?.into(),
        })
    }
}

fn compute_means(samples: &[[f64; 3]]) -> Option<[f64; 3]> {
    let compute_mean = |field: usize| {
        samples.iter().map(|sample| sample[field]).sum::<f64>() / samples.len() as f64
    };
    (!samples.is_empty()).then(|| [0, 1, 2].map(compute_mean))
}
