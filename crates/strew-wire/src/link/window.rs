//! The congestion window: the limit on packets in flight to all peers together.
//!
//! All peers of a put share its bottleneck, which is the local discv5 task or the uplink. Both
//! queue before they drop, so the congestion signal is delay. The window grows while the mean RTT
//! stays constant, that is, while growth increases throughput. Only a high loss rate counts as
//! congestion, because random loss on a path is unrelated to the bottleneck.

use std::time::{Duration, Instant};

/// Sufficient for several peers with different RTTs. `LOW_RTT_MIN_SIZE` is two bursts.
const MIN_SIZE: usize = 96;
const LOW_RTT_MIN_SIZE: usize = 32;

/// An RTT below this consists mostly of local processing time.
const LOW_RTT: Duration = Duration::from_millis(10);

/// From this RTT, the mean of a round depends more on the distance of its peers than on any queue. So only
/// loss shrinks the window below its initial size.
const HIGH_RTT: Duration = Duration::from_millis(50);

/// Below this RTT it is cheap to reduce the window to its minimum once, to measure the RTT without
/// queueing delay.
const MAX_PROBE_RTT: Duration = Duration::from_millis(25);

/// Allows one packet to each of the peers that store a block's samples in the first round trip.
const INITIAL_SIZE: usize = 256;
const MAX_SIZE: usize = 8192;

/// After this long without a response, the window and its measurements are reset.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Window {
    size: usize,
    /// Whether the window doubles each round. Ends at the first congested round.
    is_slow_start: bool,
    /// Whether the window has been at its minimum. Until then, `base` may include queueing delay.
    has_probed: bool,
    /// The lowest mean RTT of any round.
    base: Option<Duration>,
    round: Round,
    /// `is_limited` of the previous round. Responses arrive in bursts, and a round can end within
    /// one.
    was_limited: bool,
    last_response_at: Option<Instant>,
}

/// Statistics over one window of packets.
#[derive(Debug, Default)]
struct Round {
    packet_count: u32,
    response_count: u32,
    loss_count: u32,
    total_rtt: Duration,
    min_rtt: Option<Duration>,
    /// Whether the window blocked a send. If not, the round does not show that it can grow.
    is_limited: bool,
}

impl Window {
    pub(super) fn new() -> Self {
        let round = Round { packet_count: INITIAL_SIZE as u32, ..Round::default() };
        Self {
            size: INITIAL_SIZE,
            is_slow_start: true,
            has_probed: false,
            base: None,
            round,
            was_limited: false,
            last_response_at: None,
        }
    }

    pub(super) fn get_size(&self) -> usize {
        self.size
    }

    /// Whether another packet may be sent with `in_flight` packets outstanding.
    pub(super) fn can_send(&mut self, in_flight: usize, now: Instant) -> bool {
        if in_flight == 0 && self.last_response_at.is_some_and(|last| now > last + IDLE_TIMEOUT) {
            *self = Self::new();
        }
        self.round.is_limited |= in_flight >= self.size;
        in_flight < self.size
    }

    pub(super) fn record_response(&mut self, rtt: Duration, now: Instant) {
        self.last_response_at = Some(now);
        self.round.response_count += 1;
        self.round.total_rtt += rtt;
        self.round.min_rtt = self.round.min_rtt.into_iter().chain([rtt]).min();
        if self.is_slow_start
            && (self.round.is_limited || self.was_limited)
            && self.base.is_none_or(|base| !has_queueing_delay(rtt, base))
        {
            self.size = MAX_SIZE.min(self.size + 1);
        }
        if self.round.response_count + self.round.loss_count >= self.round.packet_count {
            self.end_round();
        }
    }

    /// Records a lost packet to a peer that responds to other packets.
    pub(super) fn record_loss(&mut self) {
        self.round.loss_count += 1;
    }

    fn end_round(&mut self) {
        let Round { response_count, loss_count, total_rtt, min_rtt, is_limited, .. } = self.round;
        let mean = total_rtt / response_count;
        let base = self.base.map_or(mean, |base| base.min(mean));
        // At a low RTT most delay is CPU scheduling latency, which a smaller window makes worse. So
        // use the minimum RTT of the round, which only a queue increases.
        let delay = min_rtt.filter(|_| base < LOW_RTT).unwrap_or(mean);
        let has_high_loss = loss_count > response_count / 8;
        let is_congested = has_queueing_delay(delay, base) || has_high_loss;
        let min_size = match base {
            _ if base < LOW_RTT => LOW_RTT_MIN_SIZE,
            _ if base < HIGH_RTT || has_high_loss => MIN_SIZE,
            _ => INITIAL_SIZE,
        };
        let previous_size = self.size;
        // At the minimum size the link causes no queueing, so a higher mean is the peers' base RTT.
        self.base = Some(if previous_size <= min_size { mean } else { base });
        if is_congested {
            let should_probe =
                mean < MAX_PROBE_RTT && !std::mem::replace(&mut self.has_probed, true);
            self.size = if should_probe {
                LOW_RTT_MIN_SIZE
            } else {
                min_size.max(previous_size * 3 / 4).min(previous_size)
            };
            self.is_slow_start = false;
        } else if is_limited && !self.is_slow_start {
            self.size = MAX_SIZE.min(previous_size * 5 / 4);
        }
        tracing::trace!(?mean, ?base, size = self.size, "round");
        self.was_limited = is_limited;
        let packet_count = self.size.max(previous_size).max(MIN_SIZE) as u32;
        self.round = Round { packet_count, ..Round::default() };
    }
}

fn has_queueing_delay(rtt: Duration, base: Duration) -> bool {
    rtt > base + base / 2 + Duration::from_micros(250)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Saturates the window on a path with RTT `delay` and `rate` packets per second, and returns
    /// its final size.
    fn simulate_window_size(delay: Duration, rate: f64, losses_per_ten: usize) -> usize {
        let (mut window, now) = (Window::new(), Instant::now());
        for packet in 0..200_000 {
            assert!(!window.can_send(window.get_size(), now));
            if packet % 10 < losses_per_ten {
                window.record_loss();
            } else {
                let transmission_time = Duration::from_secs_f64(window.get_size() as f64 / rate);
                window.record_response(delay.max(transmission_time), now);
            }
        }
        window.get_size()
    }

    #[test]
    fn window_converges_near_bandwidth_delay_product() {
        assert!((3000..7000).contains(&simulate_window_size(
            Duration::from_millis(100),
            30_000.0,
            0
        )));
        assert!(simulate_window_size(Duration::from_micros(100), 60_000.0, 0) < 100);
    }

    #[test]
    fn jitter_at_low_rtt_does_not_shrink_window() {
        let (mut window, now) = (Window::new(), Instant::now());
        for packet in 0..20_000 {
            window.can_send(window.get_size(), now);
            let is_delayed = packet > 1000 && packet % 2 == 0;
            window.record_response(Duration::from_millis(if is_delayed { 8 } else { 1 }), now);
        }
        assert!(window.get_size() > INITIAL_SIZE);
    }

    #[test]
    fn only_high_loss_rate_shrinks_window() {
        assert!(simulate_window_size(Duration::from_millis(100), 30_000.0, 1) > 3000);
        assert!(simulate_window_size(Duration::from_millis(100), 30_000.0, 3) < INITIAL_SIZE);
    }

    #[test]
    fn underutilized_window_does_not_grow() {
        let (mut window, now) = (Window::new(), Instant::now());
        for _ in 0..10_000 {
            assert!(window.can_send(10, now));
            window.record_response(Duration::from_millis(100), now);
        }
        assert_eq!(window.get_size(), INITIAL_SIZE);
    }
}
