//! The republishing settings, and the constraints between them.

use std::time::Duration;

use strew_wire::{message::provider::MAX_BATCH_STORE_HASHES, rate::Rate};

/// Kademlia's K of 20, and three more in case an attacker suppresses K.
pub const REPUBLISH_FANOUT: usize = 23;
/// The minimum of the random interval before the next republish.
pub const STEADY_STATE_MIN: Duration = Duration::from_secs(30 * 60);
/// The maximum of that interval, which leaves time to retry within a record's lifetime.
pub const STEADY_STATE_MAX: Duration = Duration::from_secs(50 * 60);
/// The mean cycle, so that the rate at boot equals the steady rate.
pub const COLD_START_MAX: Duration = Duration::from_secs(40 * 60);
/// How early a record may be sent, to share a packet with one that is due.
pub const REPUBLISH_LOOKAHEAD: Duration = Duration::from_secs(5 * 60);
/// A receiver's burst of 40, less 8 for the publisher's other requests.
pub const LOOKAHEAD_RECEIVER_CAP: usize = 32;
/// The time that a receiver's bucket takes to refill.
pub const LOOKAHEAD_MIN_SPACING: Duration = Duration::from_secs(2);

/// The number of closest nodes that a reader queries.
const K: usize = 20;

/// The unit for which the time of the next republish is drawn.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Each record independently.
    #[default]
    PerRecord,
    /// Each region of the keyspace, so that a receiver gets its keys together. The draws are not
    /// independent: the time of one record reveals that of the others in its region.
    PerRegion,
}

/// How a node publishes, and what it admits as a receiver. Durations have a resolution of 1 s.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// How many of the closest nodes get each record. Default: [`REPUBLISH_FANOUT`].
    pub fanout: usize,
    /// Default: [`STEADY_STATE_MIN`].
    pub steady_state_min: Duration,
    /// Default: [`STEADY_STATE_MAX`].
    pub steady_state_max: Duration,
    /// Records without a due time are spread over this interval. Default: [`COLD_START_MAX`].
    pub cold_start_max: Duration,
    /// The minimum time between two drain cycles. Default: 1 s.
    pub tick: Duration,
    /// Zero turns look-ahead off. Default: [`REPUBLISH_LOOKAHEAD`].
    pub lookahead: Duration,
    /// The record count per receiver at which look-ahead stops, and the maximum burst to one
    /// receiver. Default: [`LOOKAHEAD_RECEIVER_CAP`].
    pub lookahead_receiver_cap: usize,
    /// Default: [`LOOKAHEAD_MIN_SPACING`].
    pub lookahead_min_spacing: Duration,
    /// The maximum number of hashes in one batch. Default: [`MAX_BATCH_STORE_HASHES`].
    pub max_batch: usize,
    /// Default: [`Mode::PerRecord`].
    pub mode: Mode,
    /// The limits that this node applies, and assumes for its receivers.
    pub limits: Limits,
}

/// The admission limits of a receiver.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    /// The lifetime of a record from its receipt. Default: 1 h.
    pub lifetime: Duration,
    /// Hashes from one peer. Default: 20 per second, with a burst of 40.
    pub peer_rate: Rate,
    /// Hashes from one IP address. Default: 100 per second, with a burst of 200.
    pub ip_rate: Rate,
    /// Hashes from all peers. Default: 1,000 per second, with a burst of 2,000.
    pub total_rate: Rate,
    /// Above this count, a key's oldest holder is evicted. Default: 50.
    pub holders_per_key: usize,
    /// Above this count, a holder's new records are refused. Default: 20,000.
    pub records_per_holder: usize,
    /// Above this total, the oldest record of the holder with the most records is evicted. Default:
    /// 1,000,000.
    pub records: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            fanout: REPUBLISH_FANOUT,
            steady_state_min: STEADY_STATE_MIN,
            steady_state_max: STEADY_STATE_MAX,
            cold_start_max: COLD_START_MAX,
            tick: Duration::from_secs(1),
            lookahead: REPUBLISH_LOOKAHEAD,
            lookahead_receiver_cap: LOOKAHEAD_RECEIVER_CAP,
            lookahead_min_spacing: LOOKAHEAD_MIN_SPACING,
            max_batch: MAX_BATCH_STORE_HASHES,
            mode: Mode::default(),
            limits: Limits::default(),
        }
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            lifetime: Duration::from_secs(3600),
            peer_rate: Rate { per_second: 20.0, burst: 40 },
            ip_rate: Rate { per_second: 100.0, burst: 200 },
            total_rate: Rate { per_second: 1000.0, burst: 2000 },
            holders_per_key: 50,
            records_per_holder: 20_000,
            records: 1_000_000,
        }
    }
}

/// A setting that violates a constraint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{setting}` must be {must_be}")]
pub struct SettingsError {
    /// The field of [`Settings`] or [`Limits`].
    pub setting: &'static str,
    /// The constraint, and its reason.
    pub must_be: &'static str,
}

impl Settings {
    /// Checks the constraints between the settings.
    pub fn check(&self) -> Result<(), SettingsError> {
        let Limits { lifetime, peer_rate, ip_rate, total_rate, .. } = self.limits;
        let Limits { holders_per_key, records_per_holder, records, .. } = self.limits;
        let (min, max) = (self.steady_state_min.as_secs(), self.steady_state_max.as_secs());
        let covers = |outer: Rate, inner: Rate| {
            outer.per_second >= inner.per_second && outer.burst >= inner.burst
        };
        let refills_within_spacing = self.lookahead_min_spacing.as_secs_f64()
            * peer_rate.per_second
            >= peer_rate.burst as f64;
        let constraints = [
            (
                (K..=64).contains(&self.fanout),
                "fanout",
                "from 20, which is as many as a reader asks, to 64",
            ),
            (self.tick.as_secs() >= 1, "tick", "at least 1 s"),
            (lifetime.as_secs() <= 365 * 86_400, "lifetime", "at most a year"),
            (min < max, "steady_state_min", "below `steady_state_max`, or the draw is predictable"),
            (
                self.steady_state_max.saturating_add(self.tick) < lifetime,
                "steady_state_max",
                "more than a tick below `lifetime`, or records expire",
            ),
            (
                (min..=max).contains(&self.cold_start_max.as_secs()),
                "cold_start_max",
                "about one cycle, so that the rate at boot is the steady rate",
            ),
            (
                self.lookahead.as_secs() < min,
                "lookahead",
                "below `steady_state_min`, or records never rest",
            ),
            (peer_rate.per_second >= 0.01, "peer_rate", "at least 0.01 a second"),
            (
                (1..=peer_rate.burst).contains(&self.lookahead_receiver_cap),
                "lookahead_receiver_cap",
                "from 1 to the burst that a receiver admits",
            ),
            (
                refills_within_spacing,
                "lookahead_min_spacing",
                "at least the time that a receiver's bucket takes to refill",
            ),
            (
                (1..=MAX_BATCH_STORE_HASHES).contains(&self.max_batch),
                "max_batch",
                "from 1 to the wire cap of 256",
            ),
            (covers(ip_rate, peer_rate), "ip_rate", "at least `peer_rate`"),
            (covers(total_rate, ip_rate), "total_rate", "at least `ip_rate`"),
            (holders_per_key >= 1, "holders_per_key", "at least 1"),
            (
                (1..=records).contains(&records_per_holder),
                "records_per_holder",
                "from 1 to `records`",
            ),
        ];
        match constraints.into_iter().find(|(is_satisfied, ..)| !is_satisfied) {
            Some((_, setting, must_be)) => Err(SettingsError { setting, must_be }),
            None => Ok(()),
        }
    }

    /// Returns how many records one publisher can keep from expiring in a network of `nodes` nodes.
    pub fn capacity(&self, nodes: usize) -> usize {
        let max_paced_records = self.compute_send_rate().per_second
            * (self.steady_state_min - self.lookahead).as_secs_f64();
        let per_receiver = self.limits.records_per_holder.min(max_paced_records as usize);
        // Node ids are unevenly spaced, and the busiest receiver gets about twice the mean.
        per_receiver.max(per_receiver.saturating_mul(nodes) / (2 * self.fanout))
    }

    /// The rate at which a publisher sends to one receiver: `peer_rate`, minus the share reserved
    /// for other requests.
    pub(crate) fn compute_send_rate(&self) -> Rate {
        let (Rate { per_second, burst }, cap) =
            (self.limits.peer_rate, self.lookahead_receiver_cap);
        Rate { per_second: per_second * cap as f64 / burst as f64, burst: cap }
    }

    /// The retry delay: a tenth of the time from `steady_state_max` to `lifetime`, and at least
    /// `tick`.
    pub fn compute_retry_delay(&self) -> Duration {
        ((self.limits.lifetime - self.steady_state_max) / 10).max(self.tick)
    }
}
