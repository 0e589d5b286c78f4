//! The share of the responses that needed a retransmission.

/// The last responses of a transfer are mostly those to its retransmissions, so the mean covers many more.
const MAX_SAMPLE_COUNT: u16 = 1024;

/// The weight of earlier transfers.
const PRIOR_SAMPLE_COUNT: u16 = 16;

#[derive(Debug, Default)]
pub(super) struct RetransmissionShare {
    share: f32,
    sample_count: u16,
}

impl RetransmissionShare {
    pub(super) fn get_share(&self) -> f32 {
        self.share
    }

    pub(super) fn record_response(&mut self, was_lost: bool) {
        self.sample_count = (self.sample_count + 1).min(MAX_SAMPLE_COUNT);
        self.share += (f32::from(was_lost) - self.share) / f32::from(self.sample_count);
    }

    pub(super) fn handle_idle_end(&mut self) {
        self.sample_count = PRIOR_SAMPLE_COUNT;
    }
}
