//! Estimates the rate of each direction from the results of packets.
//!
//! A direction has no rate at first, and sends a window at once. The spacing of that window's
//! responses measures the bottleneck within one round trip. From then on, the rate grows while it
//! limits the sender, and returns to the delivered rate when a queue builds or losses increase.

use std::time::{Duration, Instant};

use super::{Controller, INITIAL_BYTES, LOCAL_RTT, MAX_BURST_RATE, MIN_QUEUE_BYTES};
use crate::link::congestion::{
    detector::Verdict,
    direction::Direction,
    interval::{Acknowledgement, Bytes, Interval, PacketResult, Summary},
    queue_run::QueueRun,
};

/// A sender that does not fill the link by its estimate reacts only to this much delay or loss. Less
/// is more likely caused by other traffic, or by the links of its peers.
const HEAVY_DELAY: f64 = 0.1;
const HEAVY_LOSS: f64 = 0.2;

/// The losses from which a queue is taken to have overflowed.
const MIN_OVERFLOW_LOSSES: usize = 4;

/// Until the first congestion, each response with less delay than this raises the rate.
const MAX_STARTUP_DELAY: f64 = 0.004;

/// The startup ends once all responses for this long have had this much delay.
const STARTUP_QUEUE_DELAY: Duration = Duration::from_millis(25);

/// After the startup, the rate through a queue is measured over this long.
const STANDING_QUEUE_TIME: Duration = Duration::from_millis(100);

/// On a loaded machine, even the shortest round trip to a new peer includes CPU time. So for
/// `LOCAL_TTL` after a round trip below `MAX_IDLE_LOCAL_RTT`, one below `MAX_LOADED_LOCAL_RTT` is
/// attributed to load instead of distance.
const MAX_IDLE_LOCAL_RTT: f64 = 0.003;
const MAX_LOADED_LOCAL_RTT: f64 = 0.05;
const LOCAL_TTL: Duration = Duration::from_secs(1);

/// The mean delay of the first packets from which they count as queued.
const MAX_INITIAL_DELAY: f64 = 0.008;

/// Fewer responses measure the rate of a burst too roughly.
const MIN_BURST_PACKETS: usize = 8;

impl Controller {
    pub(in crate::link) fn handle_result(&mut self, id: u64, result: PacketResult, now: Instant) {
        if let PacketResult::Acknowledged(Acknowledgement { rtt, min_rtt, bytes }) = result {
            for (direction, bytes) in self.directions.iter_mut().zip(bytes) {
                direction.record_delivery(bytes, now);
            }
            if let Some(min_rtt) = min_rtt {
                let delay = rtt.saturating_sub(min_rtt);
                self.queue_delay = (self.queue_delay * 3 + delay) / 4;
                self.follow_startup(bytes, rtt, delay, now);
                self.follow_standing_queue(bytes, rtt, delay, now);
            }
            // A handshake takes two round trips.
            let rtt = rtt.as_secs_f64() / if min_rtt.is_none() { 2.0 } else { 1.0 };
            self.rtt += (rtt - self.rtt) * if self.min_rtt.is_none() { 1.0 } else { 0.0625 };
            self.min_rtt = Some(self.min_rtt.map_or(rtt, |min_rtt| min_rtt.min(rtt)));
        }
        let Some(interval) = &mut self.interval else { return };
        interval.record_result(id, result, now);
        self.follow_train(now);
        let Some(interval) = self.interval.take_if(|interval| interval.is_complete()) else {
            return;
        };
        if let Some(summary) = interval.summarize_packets() {
            self.end_interval(&interval, &summary, now);
        } else if let Some(index) = interval.find_blocked_direction() {
            // One packet measures no rate, so the search starts from a low one.
            self.directions[index].restart_from_low_rate();
            self.last_overload = Some(now);
        }
    }

    /// Doubles in each round trip the rate of a direction that limits the sender and has never been
    /// congested, until the responses show a queue. It does not wait for the end of an interval.
    fn follow_startup(&mut self, bytes: Bytes, rtt: Duration, delay: Duration, now: Instant) {
        let Some(base_rtt) = self.base_rtt.filter(|rtt| *rtt >= LOCAL_RTT) else { return };
        // The nearest peers respond first, and their round trip would make the rate grow too fast.
        let base_rtt = base_rtt.max(self.sent_base_rtt);
        let is_queued = delay > STARTUP_QUEUE_DELAY && !self.detector.has_jitter();
        self.startup_run.record_response(is_queued, bytes, now);
        let run_rate = self.startup_run.measure_rate(STARTUP_QUEUE_DELAY, MIN_QUEUE_BYTES, now);
        for (index, direction) in self.directions.iter_mut().enumerate() {
            if direction.has_congestion
                || direction.last_limited.is_none_or(|time| now > time + rtt)
            {
                continue;
            }
            if delay.as_secs_f64() < MAX_STARTUP_DELAY {
                let rate = direction.estimate.unwrap_or_default().max(INITIAL_BYTES / base_rtt);
                direction.set_estimate(rate + f64::from(bytes[index]) / base_rtt);
            } else if let Some((_, rate)) = run_rate.filter(|(run_index, _)| *run_index == index) {
                direction.end_startup(rate);
            }
        }
    }

    /// Lowers a provisional estimate to the rate that passes a standing queue. The queue could overflow
    /// before the interval ends.
    fn follow_standing_queue(
        &mut self,
        bytes: Bytes,
        rtt: Duration,
        delay: Duration,
        now: Instant,
    ) {
        self.mean_delay += (delay.as_secs_f64() - self.mean_delay) / 32.0;
        let max_delay = STARTUP_QUEUE_DELAY.as_secs_f64() + self.detector.foreign_delay;
        let is_queued = self.mean_delay > max_delay && !self.detector.has_jitter();
        self.standing_run.record_response(is_queued, bytes, now);
        let min_bytes = INITIAL_BYTES as u32;
        let Some((index, rate)) =
            self.standing_run.measure_rate(STANDING_QUEUE_TIME, min_bytes, now)
        else {
            return;
        };
        self.standing_run = QueueRun::default();
        let direction = &mut self.directions[index];
        if direction.is_provisional
            && direction.estimate > Some(rate)
            && direction.last_limited.is_some_and(|time| now <= time + rtt)
        {
            direction.set_provisional_estimate(rate);
        }
    }

    /// During startup, adopts the rate that the responses so far show, if the link has either
    /// queued the packets or carried more than the initial window per round trip.
    fn follow_train(&mut self, now: Instant) {
        let Some(interval) = &self.interval else { return };
        let Some(train) = interval.estimate_train().filter(|train| train.sample_count >= 2) else {
            return;
        };
        if train.base_rtt < MAX_IDLE_LOCAL_RTT {
            self.last_local_train = Some(now);
        }
        let is_load = (LOCAL_RTT..MAX_LOADED_LOCAL_RTT).contains(&train.base_rtt)
            && self.last_local_train.is_some_and(|time| now < time + LOCAL_TTL);
        // The nearest peers respond first, so an incomplete interval underestimates the round trip.
        let is_biased = !interval.is_complete()
            && self.has_complete_interval
            && self.base_rtt > Some(train.base_rtt);
        self.has_complete_interval |= interval.is_complete();
        if !is_load && !is_biased {
            self.base_rtt = Some(train.base_rtt);
            self.base_rtt_deviation = train.base_rtt_deviation;
        }
        let direction = &mut self.directions[train.direction];
        if train.sample_count >= MIN_BURST_PACKETS {
            direction.record_burst_rate(train.rate.min(MAX_BURST_RATE), now);
        }
        let has_queue = train.mean_delay > MAX_INITIAL_DELAY + 4.0 * self.detector.jitter
            && interval.max_in_flight_bytes[train.direction] >= MIN_QUEUE_BYTES;
        let is_own_queue = !interval.has_pauses()
            && (train.mean_delay > HEAVY_DELAY || has_full_window(interval, train.direction));
        let is_fast = train.rate * train.base_rtt > INITIAL_BYTES;
        if interval.has_handshake || !direction.is_in_startup() {
            return;
        }
        // A fast link passes the first packets in a time that jitter distorts, so its earlier rate is more accurate.
        let is_rate_known =
            direction.is_resumed && train.mean_delay < STARTUP_QUEUE_DELAY.as_secs_f64();
        if has_queue && is_own_queue && interval.is_initial[train.direction] && !is_rate_known {
            direction.set_provisional_estimate(train.rate);
        } else if is_fast && !has_queue {
            // Without a queue, the link is faster than the packets have shown.
            direction.set_estimate(direction.estimate.unwrap_or_default().max(1.5 * train.rate));
        }
    }

    fn end_interval(&mut self, interval: &Interval, summary: &Summary, now: Instant) {
        let is_paced = self.get_pacing_rate(&self.directions[summary.direction]).is_some();
        let (direction, is_initial) =
            (&mut self.directions[summary.direction], interval.is_initial[summary.direction]);
        let verdict = self.detector.judge_interval(summary, direction.estimate);
        match verdict {
            Verdict::Congested { is_severe, .. }
                if !has_caused_congestion(direction, interval, summary, is_severe) => {}
            Verdict::Congested { queue_delay, has_loss, is_severe } => {
                self.last_overload = self.last_overload.max(is_severe.then_some(now));
                let is_conclusive = ((has_loss && shows_overflow(summary)) || is_severe)
                    && !interval.has_handshake
                    && !interval.has_pauses();
                direction.has_overflowed |=
                    summary.loss > HEAVY_LOSS && has_full_window(interval, summary.direction);
                let rate = direction.decrease_rate(summary, is_initial, has_loss, is_conclusive);
                // The sender pauses for the part of the queue that is still in flight.
                let excess =
                    f64::from(direction.in_flight_bytes) / rate - self.base_rtt.unwrap_or(self.rtt);
                direction
                    .pacer
                    .add_delay(Duration::from_secs_f64(excess.clamp(0.0, queue_delay)), now);
            }
            // The delay of the first packets was no queue.
            _ if is_initial && self.detector.has_jitter() => direction.discard_estimate(),
            // The whole first burst measures the rate better than its running mean has.
            Verdict::Clear | Verdict::Hold
                if is_initial
                    && summary.mean_delay > MAX_INITIAL_DELAY
                    && let Some(rate) = direction.estimate.filter(|_| direction.has_congestion) =>
            {
                direction.end_startup(summary.delivery_rate.clamp(rate, 1.5 * rate))
            }
            Verdict::Clear
                if is_paced
                    && interval.is_limited.contains(&true)
                    && direction.is_rate_reached(summary) =>
            {
                direction.test_provisional_capacity(summary);
                direction.increase_rate()
            }
            Verdict::Clear if !is_paced => {
                direction.estimate = direction.estimate.map(|rate| rate.max(summary.delivery_rate))
            }
            Verdict::Clear | Verdict::Hold => {}
        }
        tracing::trace!(?summary, ?verdict, rate = direction.estimate, "an interval has ended");
        // A low estimate for the acknowledgements' direction would otherwise limit a transfer indefinitely.
        let reverse_index = 1 - summary.direction;
        if verdict == Verdict::Clear && interval.is_limited[reverse_index] {
            self.directions[reverse_index].increase_rate();
        }
    }
}

/// A low `loss_count` may be random. Without `min_delay` no queue was full, so the peers may be dead.
fn shows_overflow(summary: &Summary) -> bool {
    summary.loss_count >= MIN_OVERFLOW_LOSSES && summary.min_delay > MAX_STARTUP_DELAY
}

fn has_full_window(interval: &Interval, index: usize) -> bool {
    f64::from(interval.max_in_flight_bytes[index]) >= INITIAL_BYTES / 2.0
}

/// The delivered rate of a sender that has little to send says nothing about the link.
fn has_caused_congestion(
    direction: &Direction,
    interval: &Interval,
    summary: &Summary,
    is_severe: bool,
) -> bool {
    if interval.has_pauses() && !is_severe && summary.loss <= HEAVY_LOSS {
        return false;
    }
    let (index, rate) =
        (summary.direction, direction.estimate.filter(|_| direction.has_congestion));
    let min_bytes = if is_severe { MIN_QUEUE_BYTES / 4 } else { MIN_QUEUE_BYTES };
    // Without a queue, a small sample of losses may be those to a few dead peers.
    let has_overflow = summary.loss > HEAVY_LOSS && summary.min_delay > MAX_INITIAL_DELAY;
    let is_heavy = is_severe || summary.min_delay > HEAVY_DELAY || has_overflow;
    has_full_window(interval, index)
        || rate.is_some_and(|rate| summary.send_rate >= 0.8 * rate)
        || (is_heavy
            && (interval.is_limited[index] || interval.max_in_flight_bytes[index] >= min_bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sends a burst whose responses are 1 ms apart, and returns the estimate at the next burst.
    fn estimate_after_burst(is_lost: impl Fn(u64) -> bool) -> Option<f64> {
        const BYTES: Bytes = [1308, 130];
        let (mut controller, start) = (Controller::new([None; 2]), Instant::now());
        (0..200).for_each(|id| controller.handle_send(id, BYTES, None, false, true, start));
        let min_rtt = Duration::from_millis(100);
        for id in 0..200 {
            let rtt = min_rtt + Duration::from_millis(id);
            let response = Acknowledgement { rtt, min_rtt: Some(min_rtt), bytes: BYTES };
            let result = if is_lost(id) {
                PacketResult::Overdue
            } else {
                PacketResult::Acknowledged(response)
            };
            controller.remove_in_flight(BYTES);
            controller.handle_result(id, result, start + rtt);
        }
        assert!(controller.directions[0].estimate.is_some());
        controller.expire_estimates(start + Duration::from_secs(1));
        controller.directions[0].estimate
    }

    #[test]
    fn estimate_from_one_burst_outlasts_idle_time_only_after_loss() {
        assert_eq!(estimate_after_burst(|_| false), None);
        assert!(estimate_after_burst(|id| id >= 130).is_some());
    }

    #[test]
    fn one_loss_in_burst_does_not_make_its_estimate_permanent() {
        assert_eq!(estimate_after_burst(|id| id == 150), None);
    }

    #[test]
    fn only_slow_estimate_outlasts_the_idle_time_between_slots() {
        let is_kept = |rate, idle_seconds| {
            let (mut controller, start) = (Controller::new([None; 2]), Instant::now());
            controller.directions[0].set_estimate(rate);
            controller.directions[0].has_overflowed = true;
            controller.last_send = Some(start);
            controller.expire_estimates(start + Duration::from_secs(idle_seconds));
            controller.directions[0].estimate.is_some()
        };
        assert_eq!([is_kept(5e5, 12), is_kept(5e6, 12), is_kept(5e5, 31)], [true, false, false]);
    }

    #[test]
    fn low_downlink_estimate_recovers_during_upload() {
        const BYTES: Bytes = [1308, 130];
        let (mut controller, start) = (Controller::new([None; 2]), Instant::now());
        controller.directions[1].restart_from_low_rate();
        let (mut now, rtt) = (start, Duration::from_micros(100));
        for id in 0..10_000 {
            now = controller.poll_send_time(now).unwrap();
            controller.handle_send(id, BYTES, None, false, true, now);
            now += rtt;
            controller.remove_in_flight(BYTES);
            let response = Acknowledgement { rtt, min_rtt: Some(rtt), bytes: BYTES };
            controller.handle_result(id, PacketResult::Acknowledged(response), now);
        }
        // The initial estimate would need 40 s, and an unlimited link 1 s.
        assert!(now - start < Duration::from_secs(2), "{:?}", now - start);
    }
}
