//! Round-trip times: smoothed as in RFC 6298, and without queueing.

use std::time::Duration;

use crate::id::NodeId;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rtt(Option<Estimate>);

#[derive(Clone, Copy, Debug)]
struct Estimate {
    mean: Duration,
    deviation: Duration,
}

impl Rtt {
    pub(super) fn record_sample(&mut self, sample: Duration) {
        self.0 = Some(match self.0 {
            None => Estimate { mean: sample, deviation: sample / 8 },
            Some(Estimate { mean, deviation }) => Estimate {
                mean: (mean * 7 + sample) / 8,
                deviation: (deviation * 3 + mean.abs_diff(sample)) / 4,
            },
        });
    }

    pub(super) fn get_mean(&self) -> Option<Duration> {
        self.0.map(|estimate| estimate.mean)
    }

    /// The mean minus four deviations, which jitter alone does not raise.
    pub(super) fn get_lower_bound(&self) -> Duration {
        self.0
            .map_or(Duration::ZERO, |estimate| estimate.mean.saturating_sub(estimate.deviation * 4))
    }

    /// The mean plus four deviations, or `None` before the first sample.
    pub(super) fn get_upper_bound(&self) -> Option<Duration> {
        self.0.map(|estimate| estimate.mean + estimate.deviation * 4)
    }
}

/// After this many samples, their minimum is a better estimate than a handshake.
const MIN_BASE_SAMPLES: u8 = 32;

/// A time that follows the [`RttOffset`].
#[derive(Clone, Copy, Debug)]
struct ShiftedTime {
    value: Duration,
    /// An offset that is withdrawn must not take `value` below this.
    measured: Duration,
}

impl ShiftedTime {
    fn new(measured: Duration) -> Self {
        Self { value: measured, measured }
    }

    fn replace_offset(&mut self, previous: Duration, offset: Duration) {
        self.value = (self.value + offset).saturating_sub(previous).max(self.measured);
    }
}

/// The round-trip time of a path without queueing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct BaseRtt {
    handshake: Option<ShiftedTime>,
    min_sample: Option<ShiftedTime>,
    sample_count: u8,
    /// Whether the handshake took one round trip instead of two, because discv5 had a session.
    had_session: bool,
    /// The total of [`RttOffset`] that the times above include.
    offset: Duration,
}

impl BaseRtt {
    fn apply_offset(&mut self, offset: Duration) {
        let previous = std::mem::replace(&mut self.offset, offset);
        if let Some(time) = &mut self.min_sample {
            time.replace_offset(previous, offset);
        }
        if let Some(time) = &mut self.handshake {
            let round_trips = 2 - u32::from(self.had_session);
            time.replace_offset(previous * round_trips, offset * round_trips);
        }
    }

    /// Only the first counts. After a timeout, discv5 usually still has the session.
    pub(super) fn record_handshake(&mut self, duration: Duration) {
        self.handshake.get_or_insert(ShiftedTime::new(duration));
    }

    /// `queue_delay` is that of other peers. With it, the first sample shows how many round trips
    /// the handshake took. Returns the estimate that does not yet include `sample`.
    pub(super) fn record_sample(&mut self, sample: Duration, queue_delay: Duration) -> Duration {
        if let (None, Some(handshake)) = (self.min_sample, self.handshake) {
            self.had_session = sample.saturating_sub(queue_delay) > handshake.value * 7 / 8;
        }
        let previous_estimate = self.get_estimate().unwrap_or(sample);
        let min = self.min_sample.get_or_insert(ShiftedTime::new(sample));
        (min.value, min.measured) = (min.value.min(sample), min.measured.min(sample));
        self.sample_count = self.sample_count.saturating_add(1);
        previous_estimate
    }

    pub(super) fn get_estimate(&self) -> Option<Duration> {
        let is_halved = !self.had_session && self.sample_count < MIN_BASE_SAMPLES;
        let by_handshake = self.handshake.map(|time| time.value / if is_halved { 2 } else { 1 });
        by_handshake.into_iter().chain(self.min_sample.map(|time| time.value)).min()
    }
}

/// A smaller increase of a round trip is jitter or CPU time.
const MIN_INCREASE: Duration = Duration::from_millis(20);

/// This many packets after an idle time cannot have queued behind others for long.
const EARLY_PACKET_COUNT: u8 = 4;

/// The delay that has been added to all paths, as by a change of the access network. Without it,
/// their old minimum round trips would make that delay count as this node's own queue.
#[derive(Debug, Default)]
pub(super) struct RttOffset {
    total: Duration,
    burst: Burst,
}

/// The packets since the link was last idle.
#[derive(Debug, Default)]
struct Burst {
    packet_count: u8,
    /// The part of the total that this burst has added.
    increase: Duration,
    /// The smallest excess over a path's earlier minimum, of the early packets and of the first
    /// responses of two peers.
    min_excess: Option<Duration>,
    has_early_sample: bool,
    first_peer: Option<NodeId>,
    has_second_peer: bool,
}

impl RttOffset {
    /// Returns whether the packet is one of the first since the link was idle.
    pub(super) fn record_send(&mut self, is_link_idle: bool) -> bool {
        if is_link_idle {
            self.burst = Burst::default();
        }
        self.burst.packet_count = self.burst.packet_count.saturating_add(1);
        self.burst.packet_count <= EARLY_PACKET_COUNT
    }

    /// Brings `base`, which is that of `peer`, up to date. `sample` is a round trip without a
    /// handshake, with the result of [`Self::record_send`].
    pub(super) fn update_path(
        &mut self,
        peer: NodeId,
        base: &mut BaseRtt,
        sample: Option<(Duration, bool)>,
    ) {
        base.apply_offset(self.total);
        let burst = &mut self.burst;
        let sample = sample.filter(|(_, is_early)| *is_early || !burst.has_second_peer);
        let (Some((rtt, is_early)), Some(estimate)) = (sample, base.get_estimate()) else { return };
        let excess = (rtt + burst.increase).saturating_sub(estimate);
        let min_excess = *burst.min_excess.insert(burst.min_excess.unwrap_or(excess).min(excess));
        burst.has_early_sample |= is_early;
        burst.has_second_peer |= *burst.first_peer.get_or_insert(peer) != peer;
        let is_confirmed =
            burst.has_early_sample && burst.has_second_peer && min_excess >= MIN_INCREASE;
        let increase = if is_confirmed { min_excess } else { Duration::ZERO };
        self.total = self.total - std::mem::replace(&mut burst.increase, increase) + increase;
        base.apply_offset(self.total);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the estimate of another path, after these responses. All paths had 10 ms before.
    fn estimate_rtt_after_burst(responses: &[(u8, u64)]) -> Option<Duration> {
        let (mut offset, mut base) = (RttOffset::default(), BaseRtt::default());
        base.record_sample(Duration::from_millis(10), Duration::ZERO);
        for &(peer, milliseconds) in responses {
            let sample = Some((Duration::from_millis(milliseconds), true));
            offset.update_path(NodeId([peer; 32]), &mut base.clone(), sample);
        }
        offset.update_path(NodeId([9; 32]), &mut base, None);
        base.get_estimate()
    }

    #[test]
    fn increase_applies_to_other_paths_only_if_all_early_responses_of_two_peers_show_it() {
        let cases: [(&[_], _); 5] = [
            (&[(0, 110), (1, 115)], 110),
            (&[(0, 110), (0, 115)], 10),
            (&[(0, 10), (1, 110)], 10),
            (&[(0, 110), (1, 115), (2, 10)], 10),
            (&[(0, 25), (1, 25)], 10),
        ];
        for (responses, expected) in cases {
            assert_eq!(estimate_rtt_after_burst(responses), Some(Duration::from_millis(expected)));
        }
    }

    #[test]
    fn withdrawn_offset_does_not_lower_estimate_below_samples() {
        let (mut base, rtt) = (BaseRtt::default(), Duration::from_millis(200));
        base.record_sample(rtt, Duration::ZERO);
        base.apply_offset(rtt / 2);
        base.record_sample(rtt, Duration::ZERO);
        base.apply_offset(Duration::ZERO);
        assert_eq!(base.get_estimate(), Some(rtt));
    }
}
