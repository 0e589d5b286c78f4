//! Determines from a random sample of cells whether a blob is available.

use std::time::Duration;

use strew::GetError;
use tokio::time::Instant;

use crate::{
    cell::{CELLS, Commitment, RECOVERY_THRESHOLD},
    das::Das,
};

/// If drawn cells are missing, the last quarter of the timeout is used to fetch all cells, up to
/// this limit.
const MAX_FULL_FETCH_TIME: Duration = Duration::from_secs(2);

/// The probability that an unavailable blob is not reported as available.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Confidence(f64);

/// A number that is not a valid [`Confidence`].
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("a confidence is above 0 and at most 1, not {0}")]
pub struct InvalidConfidence(f64);

impl TryFrom<f64> for Confidence {
    type Error = InvalidConfidence;

    fn try_from(probability: f64) -> Result<Self, InvalidConfidence> {
        (probability > 0.0 && probability <= 1.0)
            .then_some(Self(probability))
            .ok_or(InvalidConfidence(probability))
    }
}

impl Confidence {
    /// The fewest distinct cells to draw, and their [`compute_doubt`].
    fn compute_draws(self) -> (usize, f64) {
        let mut draws = (1..RECOVERY_THRESHOLD).map(|count| (count, compute_doubt(count)));
        draws.find(|(_, doubt)| *doubt <= 1.0 - self.0).unwrap_or((RECOVERY_THRESHOLD, 0.0))
    }
}

/// The probability that `draw_count` distinct cells are all among the 63 that an unavailable blob has
/// at most.
pub(crate) fn compute_doubt(draw_count: usize) -> f64 {
    let compute_share = |drawn: usize| {
        (RECOVERY_THRESHOLD - 1).saturating_sub(drawn) as f64 / (usize::from(CELLS) - drawn) as f64
    };
    (0..draw_count).map(compute_share).product()
}

/// The options of [`Das::sample`].
#[derive(Clone, Copy, Debug)]
pub struct SampleOptions {
    /// Default: 0.999999, which takes 18 cells.
    pub confidence: Confidence,
    /// The time limit for the result. Missing cells are requested again until shortly before it.
    /// Default: 4 s.
    pub timeout: Duration,
}

impl Default for SampleOptions {
    fn default() -> Self {
        Self { confidence: Confidence(0.999_999), timeout: Duration::from_secs(4) }
    }
}

/// The result of sampling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Availability {
    /// Every drawn cell, or half of all, has a valid proof.
    Available {
        /// The probability of this result for a blob that cannot be recovered.
        doubt: f64,
    },
    /// The closest nodes lack over half of its cells, and no provider had them.
    Unavailable,
    /// Too few nodes have responded to decide.
    Inconclusive,
}

impl Das {
    /// Draws cells with a secure generator, and fetches and verifies them. It may start before the
    /// builder does. A few missing cells do not make a blob unavailable, so then all are counted.
    pub async fn sample(
        &self,
        commitment: Commitment,
        options: &SampleOptions,
    ) -> Result<Availability, GetError> {
        let mut search = self.start_search(commitment).await;
        let ((draw_count, doubt), start) = (options.confidence.compute_draws(), Instant::now());
        let drawn = rand::seq::index::sample(&mut rand::rng(), CELLS.into(), draw_count);
        let drawn: Vec<_> = drawn.iter().map(|index| index as u8).collect();
        let draw_timeout = options.timeout - MAX_FULL_FETCH_TIME.min(options.timeout / 4);
        search.fetch_cells(drawn.clone(), draw_timeout, Some(draw_timeout)).await?;
        if !drawn.iter().all(|index| search.has_cell(*index)) {
            search
                .fetch_cells(
                    0..CELLS,
                    Duration::ZERO,
                    Some(options.timeout.saturating_sub(start.elapsed())),
                )
                .await?;
        }
        Ok(match () {
            () if search.get_found_cells().len() >= RECOVERY_THRESHOLD => {
                Availability::Available { doubt: 0.0 }
            }
            () if search.is_unrecoverable() => Availability::Unavailable,
            () if drawn.iter().all(|index| search.has_cell(*index)) => {
                Availability::Available { doubt }
            }
            () => Availability::Inconclusive,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draw_count_is_minimal_for_confidence() {
        assert_eq!(Confidence(1e-30).compute_draws(), (1, 63.0 / 128.0));
        assert_eq!(Confidence(0.75).compute_draws(), (2, 63.0 / 128.0 * (62.0 / 127.0)));
        assert_eq!(SampleOptions::default().confidence.compute_draws().0, 18);
        assert_eq!(Confidence(1.0).compute_draws(), (64, 0.0));
    }
}
