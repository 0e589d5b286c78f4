//! The rate of one direction of the access link, in bytes per second.

use std::time::{Duration, Instant};

use super::{interval::Summary, pacer::Pacer};

/// The limits of an estimate.
const MIN_RATE: f64 = 8e3;
const MAX_RATE: f64 = 2.5e9;

/// After congestion, the rate is this share of the delivered one. Losses make that less accurate.
const DECREASE_FACTOR: f64 = 0.97;
const LOSS_DECREASE_FACTOR: f64 = 0.92;

/// At step `n`, the rate grows by `FIRST_GAIN × GAIN_FACTOR ^ n`, and at most doubles. It thus stays
/// near the rate of the last congestion for some intervals, and then finds a much higher one quickly.
const FIRST_GAIN: f64 = 0.004;
const GAIN_FACTOR: f64 = 1.4;

/// The first step after a loss, after a confirmed queue, after an unconfirmed one, and without any
/// congestion. A short queue drops packets before its delay shows, so it is probed most slowly.
const STEP_AFTER_LOSS: u8 = 0;
const STEP_AFTER_QUEUE: u8 = 4;
const STEP_AFTER_DELAY: u8 = 11;
const STEP_AFTER_STARTUP: u8 = 17;

/// Two measurements of one bottleneck differ by less than this factor.
const MAX_CAPACITY_RATIO: f64 = 1.15;

/// A rate this far above a measured capacity would cause more than this delay, in seconds, even if that
/// measurement was too low by `MAX_CAPACITY_RATIO`.
const MIN_EXCESS_RATIO: f64 = 1.1 * MAX_CAPACITY_RATIO;
const MAX_IDLE_DELAY: f64 = 0.001;

/// The delivered bytes are counted in periods of this length, and the highest rate is kept this long.
const PEAK_PERIOD: Duration = Duration::from_millis(500);
const PEAK_TTL: Duration = Duration::from_secs(5);

/// Delay alone may come from the links of the peers, so it lowers the rate only to this share of what a
/// burst has reached within `BURST_RATE_TTL`. Loss, or the same measurement twice, overrides that.
const MIN_BURST_RATE_SHARE: f64 = 0.85;
const BURST_RATE_TTL: Duration = Duration::from_secs(30);

/// The bytes that are delivered in this long also count as a burst.
const BURST_PERIOD: Duration = Duration::from_millis(150);

#[derive(Debug, Default)]
pub(super) struct Direction {
    /// The operator's limit.
    pub(super) max_rate: Option<f64>,
    pub(super) estimate: Option<f64>,
    /// Whether a queue has been observed. Until then, `estimate` is a lower bound.
    pub(super) has_congestion: bool,
    /// Whether the delay that reduced `estimate` may have been CPU time. A link differs in that it
    /// drops packets, or queues them at the same rate again.
    pub(super) is_provisional: bool,
    /// Whether a full queue has dropped a large share of a full initial window.
    pub(super) has_overflowed: bool,
    /// Whether the startup has begun at the rate of an earlier transfer.
    pub(super) is_resumed: bool,
    /// The latest estimate that only delay has supported.
    provisional_rate: f64,
    /// The delivered rate at the last congestion.
    capacity: Option<f64>,
    /// `None` during startup, when the estimate follows each response.
    growth_step: Option<u8>,
    pub(super) pacer: Pacer,
    pub(super) in_flight_bytes: u32,
    /// When a packet last had to wait for this direction.
    pub(super) last_limited: Option<Instant>,
    long_period: Period,
    short_period: Period,
    peak_rate: RecentMax,
    /// The highest recent lower bound on the rate, from the spacing of responses.
    burst_rate: RecentMax,
}

/// The start of the current period, and the bytes delivered since.
#[derive(Debug, Default)]
struct Period(Option<(Instant, f64)>);

impl Period {
    /// Returns the rate of the previous period, if that has ended.
    fn add_bytes(&mut self, bytes: u32, duration: Duration, now: Instant) -> Option<f64> {
        let previous = self.0.take_if(|(start, _)| now >= *start + duration);
        self.0.get_or_insert((now, 0.0)).1 += f64::from(bytes);
        previous.map(|(_, total)| total / duration.as_secs_f64())
    }
}

/// The highest rate that has not expired, and its time.
#[derive(Clone, Copy, Debug, Default)]
struct RecentMax(Option<(Instant, f64)>);

impl RecentMax {
    fn record_rate(&mut self, rate: f64, ttl: Duration, now: Instant) {
        self.0.take_if(|(time, max_rate)| *max_rate < rate || now > *time + ttl);
        self.0.get_or_insert((now, rate));
    }

    fn get_rate(self) -> f64 {
        self.0.map_or(0.0, |(_, rate)| rate)
    }
}

impl Direction {
    pub(super) fn new(max_rate: Option<f64>) -> Self {
        Self { max_rate, ..Self::default() }
    }

    pub(super) fn get_rate(&self) -> Option<f64> {
        self.estimate.into_iter().chain(self.max_rate).reduce(f64::min)
    }

    pub(super) fn is_in_startup(&self) -> bool {
        self.growth_step.is_none() || !self.has_congestion
    }

    pub(super) fn set_estimate(&mut self, rate: f64) {
        self.estimate = Some(rate.clamp(MIN_RATE, MAX_RATE));
    }

    pub(super) fn record_burst_rate(&mut self, rate: f64, now: Instant) {
        self.burst_rate.record_rate(rate, BURST_RATE_TTL, now);
    }

    /// Sets an estimate that only delay supports.
    pub(super) fn set_provisional_estimate(&mut self, rate: f64) {
        (self.has_congestion, self.is_provisional, self.provisional_rate) = (true, true, rate);
        self.set_estimate(rate.max(MIN_BURST_RATE_SHARE * self.burst_rate.get_rate()));
    }

    pub(super) fn record_delivery(&mut self, bytes: u32, now: Instant) {
        if let Some(rate) = self.long_period.add_bytes(bytes, PEAK_PERIOD, now) {
            self.peak_rate.record_rate(rate, PEAK_TTL, now);
        }
        if let Some(rate) = self.short_period.add_bytes(bytes, BURST_PERIOD, now) {
            self.record_burst_rate(rate, now);
        }
    }

    pub(super) fn discard_estimate(&mut self) {
        *self = Self {
            in_flight_bytes: self.in_flight_bytes,
            burst_rate: self.burst_rate,
            ..Self::new(self.max_rate)
        };
    }

    /// Discards the estimate, and resumes the startup if the rate of a recent burst exceeds `min_rate`. A transfer
    /// that ends before the link is full has an estimate above that rate, of which up to twice the rate is kept.
    pub(super) fn restart_from_burst_rate(&mut self, min_rate: f64, now: Instant) {
        let last_rate = self.estimate.unwrap_or_default();
        self.discard_estimate();
        let recent = self.burst_rate.0.filter(|(time, _)| now < *time + BURST_RATE_TTL);
        let recent_rate = recent.map(|(_, rate)| rate).filter(|rate| *rate > min_rate);
        self.estimate = recent_rate.map(|rate| last_rate.clamp(rate, 2.0 * rate));
        self.is_resumed = self.estimate.is_some();
    }

    /// Called when a queue has built up, through which `rate` is delivered.
    pub(super) fn end_startup(&mut self, rate: f64) {
        self.growth_step = Some(STEP_AFTER_DELAY);
        self.set_provisional_estimate(rate);
    }

    pub(super) fn restart_from_low_rate(&mut self) {
        (self.growth_step, self.has_congestion) = (Some(STEP_AFTER_STARTUP), true);
        self.set_estimate(4.0 * MIN_RATE);
    }

    /// Sets the rate slightly below the delivered one, and returns the latter. Unless `is_initial`,
    /// one interval can only halve it. `is_conclusive` rules out CPU time as the cause.
    pub(super) fn decrease_rate(
        &mut self,
        summary: &Summary,
        is_initial: bool,
        has_loss: bool,
        is_conclusive: bool,
    ) -> f64 {
        let capacity = match self.estimate {
            Some(rate) if !is_initial => summary.delivery_rate.clamp(rate / 2.0, rate),
            // Responses that come after discv5's timeout are not seen, which lowers `delivery_rate`.
            _ => summary.delivery_rate.max(self.peak_rate.get_rate() / 2.0).max(MIN_RATE),
        };
        let previous = self.capacity.replace(capacity);
        let is_repeated = previous
            .is_some_and(|rate| rate.max(capacity) < MAX_CAPACITY_RATIO * rate.min(capacity));
        self.is_provisional = !is_conclusive && !is_repeated;
        self.growth_step = Some(match (has_loss, self.is_provisional) {
            (true, _) => STEP_AFTER_LOSS,
            (false, false) => STEP_AFTER_QUEUE,
            (false, true) => STEP_AFTER_DELAY,
        });
        let rate = capacity * if has_loss { LOSS_DECREASE_FACTOR } else { DECREASE_FACTOR };
        if self.is_provisional {
            self.set_provisional_estimate(rate);
        } else {
            (self.has_congestion, self.burst_rate) = (true, RecentMax::default());
            self.set_estimate(rate);
        }
        capacity
    }

    /// A rate that was not reached says nothing about a higher one.
    pub(super) fn is_rate_reached(&self, summary: &Summary) -> bool {
        self.get_rate()
            .is_some_and(|rate| summary.delivery_rate > 0.8 * rate * (1.0 - summary.loss))
    }

    /// Resumes doubling if the link has carried, without any delay, the rate that only delay had
    /// suggested as its capacity. That delay was CPU time, or the queues of peers.
    pub(super) fn test_provisional_capacity(&mut self, summary: &Summary) {
        let is_exceeded =
            summary.delivery_rate.min(summary.send_rate) > MIN_EXCESS_RATIO * self.provisional_rate;
        if self.is_provisional && is_exceeded && summary.min_delay < MAX_IDLE_DELAY {
            self.growth_step = self.growth_step.max(Some(STEP_AFTER_STARTUP));
        }
    }

    /// Called after an interval without congestion in which packets waited for the controller.
    pub(super) fn increase_rate(&mut self) {
        let Some(rate) = self.estimate.and(self.get_rate()) else { return };
        let step = self.growth_step.unwrap_or(STEP_AFTER_STARTUP);
        self.growth_step = Some(step.saturating_add(1));
        self.set_estimate(rate * (1.0 + (FIRST_GAIN * GAIN_FACTOR.powi(step.into())).min(1.0)));
    }
}
