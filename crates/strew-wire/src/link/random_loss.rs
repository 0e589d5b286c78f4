//! The share of packets that paths to responsive peers lose, and the parity that covers it.

use crate::parity::{MAX_DATA_PARTS, MAX_PARITY_PARTS};

const MAX_SAMPLE_COUNT: u16 = 512;

/// A new link assumes this many packets without a loss.
const PRIOR_SAMPLE_COUNT: u16 = 64;

/// Below this share of the round trips, a request rarely needs a retransmission.
const MIN_LOSS_RATE: f32 = 0.015;

#[derive(Debug, Default)]
pub(super) struct RandomLoss {
    loss_rate: f32,
    sample_count: u16,
}

impl RandomLoss {
    pub(super) fn record_packet(&mut self, is_lost: bool) {
        self.sample_count = (self.sample_count + 1).clamp(PRIOR_SAMPLE_COUNT, MAX_SAMPLE_COUNT);
        self.loss_rate += (f32::from(is_lost) - self.loss_rate) / f32::from(self.sample_count);
    }

    /// The mean number of lost packets among `packet_count`, plus three standard deviations.
    pub(super) fn count_parity_packets(&self, packet_count: usize) -> usize {
        if self.loss_rate < MIN_LOSS_RATE || !(2..=MAX_DATA_PARTS).contains(&packet_count) {
            return 0;
        }
        // Half of the losses are those of responses.
        let mean = packet_count as f32 * self.loss_rate / 2.0;
        ((mean + 3.0 * mean.sqrt()).ceil() as usize).min(MAX_PARITY_PARTS)
    }
}
