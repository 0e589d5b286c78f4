//! Paces packets to the rate of each direction of the access link.

mod estimation;

use std::time::{Duration, Instant};

use super::{
    detector::Detector,
    direction::Direction,
    interval::{Bytes, Interval, MIN_PAUSE},
    queue_run::QueueRun,
};

/// A full datagram with its IP and UDP headers.
const PACKET_BYTES: f64 = 1308.0;

/// The bytes that are sent before any rate is known.
const INITIAL_BYTES: f64 = 256.0 * PACKET_BYTES;

/// Fewer bytes in flight are not taken for the cause of a queue, unless they reach the estimate.
const MIN_QUEUE_BYTES: u32 = 16 * PACKET_BYTES as u32;

/// A path with a shorter round trip and a higher rate is limited by the CPU. A window handles that
/// better than timers do.
const LOCAL_RTT: f64 = 0.01;
const LOCAL_RATE: f64 = 4e6;

/// A burst overestimates the rate if the minimum round trips of its peers include a queue. So it counts
/// only up to the initial window per 100 ms.
const MAX_BURST_RATE: f64 = 10.0 * INITIAL_BYTES;

/// The retries after an overload take about this long.
const OVERLOAD_TTL: Duration = Duration::from_secs(5);

/// After this long without a packet, the estimates are discarded.
const ESTIMATE_TTL: Duration = Duration::from_secs(5);

/// The same for a link that has overflowed and needs over 250 ms for the initial window, of which it would
/// drop much in each slot.
const SLOW_ESTIMATE_TTL: Duration = Duration::from_secs(30);
const MAX_SLOW_RATE: f64 = 4.0 * INITIAL_BYTES;

/// After this long without a packet, an incomplete interval is discarded.
const INTERVAL_TTL: Duration = Duration::from_millis(100);

fn has_slow_overflow(direction: &Direction) -> bool {
    direction.has_overflowed && direction.estimate < Some(MAX_SLOW_RATE)
}

#[derive(Debug)]
pub(in crate::link) struct Controller {
    /// The uplink and the downlink.
    directions: [Direction; 2],
    interval: Option<Interval>,
    in_flight_count: usize,
    /// The smoothed round trip, and the mean of the minimum round trips of the peers in use.
    rtt: f64,
    base_rtt: Option<f64>,
    base_rtt_deviation: f64,
    /// The smoothed minimum round trip of the peers that the latest packets were sent to.
    sent_base_rtt: f64,
    /// Whether `base_rtt` has been measured over a whole interval.
    has_complete_interval: bool,
    queue_delay: Duration,
    /// The shortest round trip to any peer.
    min_rtt: Option<f64>,
    detector: Detector,
    /// The run in which every response shows a queue, and the one in which `mean_delay` does.
    startup_run: QueueRun,
    standing_run: QueueRun,
    /// The queueing delay, smoothed over the responses of several peers.
    mean_delay: f64,
    last_send: Option<Instant>,
    last_overload: Option<Instant>,
    last_local_train: Option<Instant>,
}

impl Controller {
    /// `max_rates` limits the uplink and the downlink, in bytes per second.
    pub(in crate::link) fn new(max_rates: [Option<f64>; 2]) -> Self {
        Self {
            directions: max_rates.map(Direction::new),
            interval: None,
            in_flight_count: 0,
            rtt: 0.1,
            base_rtt: None,
            base_rtt_deviation: 0.0,
            sent_base_rtt: 0.0,
            has_complete_interval: false,
            queue_delay: Duration::ZERO,
            min_rtt: None,
            detector: Detector::default(),
            startup_run: QueueRun::default(),
            standing_run: QueueRun::default(),
            mean_delay: 0.0,
            last_send: None,
            last_overload: None,
            last_local_train: None,
        }
    }

    /// Whether the rate of a long path is known, so that it replaces the window.
    pub(in crate::link) fn is_rate_based(&self) -> bool {
        self.base_rtt.is_some_and(|rtt| rtt >= LOCAL_RTT)
            && self.directions.iter().any(|d| d.estimate.is_some())
    }

    /// The mean round trip to the peers in use, without queueing.
    pub(in crate::link) fn estimate_mean_rtt(&self) -> Duration {
        Duration::from_secs_f64(self.base_rtt.unwrap_or(self.rtt))
    }

    /// The round trip to the more distant peers in use, without queueing.
    pub(in crate::link) fn estimate_long_rtt(&self) -> Duration {
        self.estimate_mean_rtt() + Duration::from_secs_f64(1.5 * self.base_rtt_deviation)
    }

    /// Whether the more distant peers in use have a measured round trip over `rtt`.
    pub(in crate::link) fn has_paths_longer_than(&self, rtt: Duration) -> bool {
        self.base_rtt.is_some() && self.estimate_long_rtt() > rtt
    }

    /// Whether this node has recently sent so much that live peers may have timed out.
    pub(in crate::link) fn is_overloaded(&self, now: Instant) -> bool {
        self.last_overload.is_some_and(|time| now < time + OVERLOAD_TTL)
    }

    /// Whether the uplink is slow and has recently dropped much of a burst.
    pub(in crate::link) fn has_slow_uplink_overflow(&self) -> bool {
        has_slow_overflow(&self.directions[0])
    }

    pub(in crate::link) fn is_idle(&self) -> bool {
        self.in_flight_count == 0
    }

    /// The smoothed queueing delay of the latest responses.
    pub(in crate::link) fn get_queue_delay(&self) -> Duration {
        self.queue_delay
    }

    /// The packets that the faster direction carries per round trip, if a rate is known.
    pub(in crate::link) fn estimate_window_size(&self) -> Option<usize> {
        let rate = self.directions.iter().filter_map(Direction::get_rate).reduce(f64::max)?;
        Some((rate * self.get_bounded_rtt() / PACKET_BYTES) as usize)
    }

    /// The packets that the uplink carries per round trip, or `None` if the peers are so close that
    /// only the CPU limits it.
    pub(in crate::link) fn estimate_upload_window(&self) -> Option<usize> {
        let uplink = &self.directions[0];
        match (self.get_pacing_rate(uplink), self.base_rtt.or(self.min_rtt)) {
            (Some(rate), rtt) => Some((rate * rtt.unwrap_or(self.rtt) / PACKET_BYTES) as usize),
            (None, Some(rtt)) if rtt >= LOCAL_RTT => Some((INITIAL_BYTES / PACKET_BYTES) as usize),
            (None, _) => None,
        }
    }

    /// The time from which the next packet may be sent, or `None` if it must wait for a response.
    pub(in crate::link) fn poll_send_time(&mut self, now: Instant) -> Option<Instant> {
        let mut send_time = Some(now);
        let max_in_flight =
            self.directions[0].in_flight_bytes.max(self.directions[1].in_flight_bytes);
        let mut limiting_index = None;
        for (index, direction) in self.directions.iter().enumerate() {
            let is_unconstrained = !direction.has_congestion && direction.max_rate.is_none();
            if is_unconstrained && f64::from(direction.in_flight_bytes) < INITIAL_BYTES {
                continue;
            }
            let max_bytes = match self.get_pacing_rate(direction) {
                Some(rate) => (2.0 * rate * self.get_bounded_rtt()).max(4.0 * PACKET_BYTES),
                None if self.is_rate_based() && direction.in_flight_bytes == max_in_flight => {
                    INITIAL_BYTES
                }
                None => continue,
            };
            let later_time = send_time
                .filter(|_| f64::from(direction.in_flight_bytes) < max_bytes)
                .map(|time| time.max(direction.pacer.get_send_time(now)));
            if later_time != send_time {
                (send_time, limiting_index) = (later_time, Some(index));
            }
        }
        if let Some(index) = limiting_index {
            self.directions[index].last_limited = Some(now);
            self.interval.iter_mut().for_each(|interval| interval.is_limited[index] = true);
        }
        send_time
    }

    /// Called before new packets, if none is queued or in flight.
    pub(in crate::link) fn expire_estimates(&mut self, now: Instant) {
        (self.startup_run, self.standing_run, self.mean_delay) = Default::default();
        let idle_time = self.last_send.map_or(Duration::ZERO, |last| now - last);
        for direction in &mut self.directions {
            let ttl = if has_slow_overflow(direction) { SLOW_ESTIMATE_TTL } else { ESTIMATE_TTL };
            if direction.is_provisional || idle_time > ttl {
                direction.restart_from_burst_rate(MAX_BURST_RATE, now);
                self.detector.reset_delays();
            }
        }
        let has_estimate = self.directions.iter().any(|direction| direction.estimate.is_some());
        self.interval.take_if(|_| {
            !has_estimate || idle_time > INTERVAL_TTL + Duration::from_secs_f64(self.rtt)
        });
    }

    /// `bytes` has the size of the request and the expected size of its response, and `base_rtt` is the
    /// peer's round trip without queueing. The delay and the loss are ignored unless `is_measured`.
    pub(in crate::link) fn handle_send(
        &mut self,
        id: u64,
        bytes: Bytes,
        base_rtt: Option<Duration>,
        is_handshake: bool,
        is_measured: bool,
        now: Instant,
    ) {
        if let Some(base_rtt) = base_rtt {
            self.sent_base_rtt += (base_rtt.as_secs_f64() - self.sent_base_rtt) / 64.0;
        }
        let starts_burst = self.is_quiet(now);
        self.interval.take_if(|_| starts_burst);
        let starts_burst = starts_burst || self.is_idle();
        for (index, bytes) in bytes.into_iter().enumerate() {
            let rate = self.get_pacing_rate(&self.directions[index]);
            let direction = &mut self.directions[index];
            direction.in_flight_bytes += bytes;
            rate.inspect(|rate| direction.pacer.charge_bytes(bytes.into(), *rate, now));
        }
        (self.in_flight_count, self.last_send) = (self.in_flight_count + 1, Some(now));
        let interval = self.interval.get_or_insert_with(|| {
            let base_rtt = self.base_rtt.filter(|_| !starts_burst);
            Interval::new(
                now,
                Duration::from_secs_f64(base_rtt.unwrap_or_default() / 2.0),
                self.directions
                    .each_ref()
                    .map(|d| d.estimate.is_none() || (d.is_in_startup() && starts_burst)),
            )
        });
        for (max_bytes, direction) in interval.max_in_flight_bytes.iter_mut().zip(&self.directions)
        {
            *max_bytes = direction.in_flight_bytes.max(*max_bytes);
        }
        interval.record_send(id, bytes, is_handshake, is_measured, now);
    }

    /// Called once for each packet, with the `bytes` of [`Self::handle_send`].
    pub(in crate::link) fn remove_in_flight(&mut self, bytes: Bytes) {
        self.in_flight_count -= 1;
        for (direction, bytes) in self.directions.iter_mut().zip(bytes) {
            direction.in_flight_bytes -= bytes;
        }
    }

    /// Called when a response has `bytes` fewer than expected.
    pub(in crate::link) fn refund_response_bytes(&mut self, bytes: u32, now: Instant) {
        if let Some(rate) = self.get_pacing_rate(&self.directions[1]) {
            self.directions[1].pacer.refund_bytes(bytes.into(), rate, now);
        }
    }

    /// Whether the sender has paused by itself, with too little in flight to fill any queue. The packets
    /// before such a pause would distort the measurement of a burst after it.
    fn is_quiet(&self, now: Instant) -> bool {
        let rtt = Duration::from_secs_f64(self.rtt);
        self.last_send.is_some_and(|time| now > time + Duration::from_secs_f64(MIN_PAUSE))
            && self.directions.iter().all(|direction| {
                direction.in_flight_bytes < MIN_QUEUE_BYTES / 2
                    && direction.last_limited.is_none_or(|time| now > time + 2 * rtt)
            })
    }

    /// The smoothed round trip, without a long queue that this node may have caused.
    fn get_bounded_rtt(&self) -> f64 {
        self.base_rtt.map_or(self.rtt, |base_rtt| {
            self.rtt.min(base_rtt + 0.05 + self.detector.foreign_delay)
        })
    }

    fn get_pacing_rate(&self, direction: &Direction) -> Option<f64> {
        let is_local = self.base_rtt.is_some_and(|rtt| rtt < LOCAL_RTT)
            && direction.estimate.is_some_and(|rate| rate > LOCAL_RATE);
        if is_local { direction.max_rate } else { direction.get_rate() }
    }
}
