//! Tells congestion that this node causes from random loss, jitter and the queues of other traffic.
//!
//! Times are in seconds.

use super::interval::Summary;

/// The standing queue that counts as congestion.
const MAX_QUEUE_DELAY: f64 = 0.003;

/// If any packet has less delay, the delay of the others is caused by their peers.
const MIN_QUEUE_DELAY: f64 = 0.0005;

/// The delay of a full queue changes by less than this between packets, or than one packet takes.
const MAX_QUEUE_JITTER: f64 = 0.012;

/// The most delay that is attributed to other traffic.
const MAX_FOREIGN_DELAY: f64 = 0.3;

/// No distance on Earth adds this much to a round trip.
const MAX_DISTANCE_DELAY: f64 = 0.45;

/// If a long delay outlasts this many intervals, it is that of the paths, as over a satellite.
const MAX_LONG_DELAY_INTERVALS: u8 = 3;

/// A queue would raise the minimum delay too, so a high mean delay holds the rate only this often.
const MAX_HOLD_INTERVALS: u8 = 2;

/// A higher share of losses counts as congestion even without delay, as behind a policer.
const MAX_RANDOM_LOSS: f64 = 0.35;

/// Up to this share of losses, one packet without delay shows that the queues are those of peers.
/// On a slow link it does not, since a queue of one packet is often empty.
const MAX_LIGHT_LOSS: f64 = 0.12;

/// Handshakes with dead peers are lost too, so only this share of losses shows congestion.
const MAX_HANDSHAKE_LOSS: f64 = 0.75;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// The rate may grow.
    Clear,
    /// A queue is starting to build, or packets were lost, but neither shows congestion yet.
    Hold,
    Congested {
        /// The queue that this node should drain.
        queue_delay: f64,
        has_loss: bool,
        /// Whether requests to live peers may have timed out.
        is_severe: bool,
    },
}

#[derive(Debug, Default)]
pub(super) struct Detector {
    /// The share of packets that are lost without congestion.
    random_loss: f64,
    /// Queueing delay that does not go away when this node slows down.
    pub(super) foreign_delay: f64,
    /// The jitter of the last interval.
    pub(super) jitter: f64,
    /// The time that a packet of the last interval took at the estimated rate.
    transmission_time: f64,
    /// The minimum delay of the last interval, if it was congested.
    congested_delay: Option<f64>,
    /// The shortest round trip to any peer, and the successive intervals that were far above it.
    min_rtt: Option<f64>,
    long_delay_count: u8,
    /// The successive intervals in which only the mean delay was high.
    hold_count: u8,
}

impl Detector {
    /// `rate` is the estimate for the interval's direction, in bytes per second.
    pub(super) fn judge_interval(&mut self, summary: &Summary, rate: Option<f64>) -> Verdict {
        let long_delay = self.detect_long_delay(summary);
        let is_severe = long_delay.is_some() || summary.loss > MAX_HANDSHAKE_LOSS;
        let verdict = match summary.are_handshakes {
            true => Verdict::Clear,
            false => self.judge_packets(summary, rate.unwrap_or(summary.delivery_rate)),
        };
        let verdict = match (verdict, long_delay.unwrap_or_default()) {
            (_, queue_delay) if is_severe => {
                Verdict::Congested { queue_delay, has_loss: summary.loss > 0.0, is_severe }
            }
            (verdict, _) => verdict,
        };
        self.congested_delay =
            matches!(verdict, Verdict::Congested { .. }).then_some(summary.min_delay);
        verdict
    }

    /// Discards all but the random loss, which takes many intervals to measure.
    pub(super) fn reset_delays(&mut self) {
        *self = Self { random_loss: self.random_loss, ..Self::default() };
    }

    /// Whether the last interval had so much jitter that its mean delay does not show a queue.
    pub(super) fn has_jitter(&self) -> bool {
        self.jitter >= MAX_QUEUE_JITTER.max(self.transmission_time)
    }

    /// A peer that was first contacted through a full queue shows no delay, so the round trip is
    /// also compared with that of all earlier peers.
    fn detect_long_delay(&mut self, summary: &Summary) -> Option<f64> {
        let min_rtt = self.min_rtt.filter(|_| self.long_delay_count < MAX_LONG_DELAY_INTERVALS);
        let min_rtt = *self.min_rtt.insert(min_rtt.unwrap_or(f64::MAX).min(summary.min_rtt));
        let has_queue = summary.loss > MAX_RANDOM_LOSS || summary.mean_delay > MAX_FOREIGN_DELAY;
        let max_delay = if has_queue { MAX_FOREIGN_DELAY } else { MAX_DISTANCE_DELAY };
        let delay = Some(summary.min_rtt - min_rtt).filter(|delay| *delay > max_delay);
        self.long_delay_count = if delay.is_some() { self.long_delay_count + 1 } else { 0 };
        delay
    }

    fn judge_packets(&mut self, summary: &Summary, rate: f64) -> Verdict {
        let Summary { min_delay, mean_delay, loss, .. } = *summary;
        let transmission_time = summary.max_packet_bytes / rate;
        (self.jitter, self.transmission_time) = (summary.jitter, transmission_time);
        self.foreign_delay = match self.congested_delay {
            Some(previous) if min_delay > 0.75 * previous => {
                previous.min(min_delay).min(MAX_FOREIGN_DELAY)
            }
            _ => self.foreign_delay.min(min_delay),
        };
        // Without a queue, or below a rate that was delivered before, all losses are random.
        let is_peer_delay = loss <= MAX_LIGHT_LOSS
            && transmission_time < MIN_QUEUE_DELAY
            && min_delay < MIN_QUEUE_DELAY;
        if self.congested_delay.is_some()
            || mean_delay < MAX_QUEUE_DELAY / 2.0
            || is_peer_delay
            || self.has_jitter()
        {
            self.random_loss += (loss.min(MAX_RANDOM_LOSS) - self.random_loss) / 4.0;
        } else if loss < self.random_loss {
            self.random_loss += (loss - self.random_loss) / 8.0;
        }

        let max_delay =
            self.foreign_delay + transmission_time + MAX_QUEUE_DELAY + 2.0 * self.jitter;
        let has_excess_loss = loss > 0.05 + 2.0 * self.random_loss;
        // A full queue delays the packets that it does not drop.
        let delay = if loss > MAX_LIGHT_LOSS || transmission_time > MAX_QUEUE_DELAY {
            mean_delay
        } else {
            min_delay
        };
        let has_loss = has_excess_loss
            && (summary.loss_count >= 2 || self.random_loss < 0.01)
            && ((delay > MAX_QUEUE_DELAY && !self.has_jitter()) || loss > MAX_RANDOM_LOSS);
        let has_mean_delay = mean_delay > max_delay
            && (MIN_QUEUE_DELAY..=max_delay).contains(&min_delay)
            && !self.has_jitter();
        self.hold_count = if has_mean_delay { self.hold_count.saturating_add(1) } else { 0 };
        if min_delay > max_delay || has_loss {
            let queue_delay = (min_delay - self.foreign_delay - transmission_time).max(0.0);
            Verdict::Congested { queue_delay, has_loss: has_excess_loss, is_severe: false }
        } else if has_excess_loss || (1..=MAX_HOLD_INTERVALS).contains(&self.hold_count) {
            Verdict::Hold
        } else {
            Verdict::Clear
        }
    }
}
