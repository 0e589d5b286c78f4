//! The number of timed-out handshakes after which a peer is considered dead.
//!
//! A lost handshake packet costs a full discv5 timeout, and is indistinguishable from a dead peer.
//! Two attempts suffice on a lossless network; a lossy one needs more. The loss rate is estimated
//! from the retries that live peers needed.

/// The accepted probability of classifying a live peer as dead.
const MAX_FALSE_POSITIVE_RATE: f64 = 0.0005;

const MIN_ATTEMPTS: u32 = 2;
const MAX_ATTEMPTS: u32 = 8;

/// Exponentially decaying counts of the handshake attempts with peers that proved to be alive.
#[derive(Debug, Default)]
pub(super) struct HandshakeRetryPolicy {
    attempt_count: f64,
    failure_count: f64,
}

impl HandshakeRetryPolicy {
    /// Records a handshake that succeeded after `failure_count` failed attempts.
    pub(super) fn record_handshake(&mut self, failure_count: u32) {
        const DECAY: f64 = 0.99;
        self.attempt_count = self.attempt_count * DECAY + f64::from(failure_count + 1);
        self.failure_count = self.failure_count * DECAY + f64::from(failure_count);
    }

    pub(super) fn compute_max_attempts(&self) -> u32 {
        // A prior of 1 failure in 20 attempts keeps the estimate conservative with few samples.
        let failure_rate = (self.failure_count + 1.0) / (self.attempt_count + 20.0);
        ((MAX_FALSE_POSITIVE_RATE.ln() / failure_rate.ln()).ceil() as u32)
            .clamp(MIN_ATTEMPTS, MAX_ATTEMPTS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packet_loss_increases_max_attempts() {
        let (mut lossless, mut lossy) =
            (HandshakeRetryPolicy::default(), HandshakeRetryPolicy::default());
        for peer in 0..100 {
            lossless.record_handshake(0);
            lossy.record_handshake(peer % 2);
        }
        assert_eq!(lossless.compute_max_attempts(), MIN_ATTEMPTS);
        assert!(lossy.compute_max_attempts() >= 6);
    }
}
