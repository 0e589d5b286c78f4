//! Where Ethereum's nodes are, and the delays between those regions.
//!
//! The weights and delays are those of the gossipsub interop tests in libp2p/test-plans.

use std::time::Duration;

use rand::{Rng, seq::IndexedRandom};

/// Added in each direction for the two access networks, so 10 ms per round trip.
const ACCESS_DELAY_MS: u8 = 5;

/// The name, the weight, and the one-way delay in milliseconds to each region.
const REGIONS: [(&str, u16, [u8; 8]); 8] = [
    ("australia", 290, [2, 110, 165, 150, 110, 190, 220, 180]),
    ("east_asia", 1059, [110, 4, 125, 140, 100, 175, 175, 110]),
    ("europe", 5599, [165, 125, 2, 70, 110, 140, 95, 60]),
    ("na_east", 2894, [150, 140, 70, 2, 60, 100, 130, 110]),
    ("na_west", 1240, [110, 100, 110, 60, 2, 100, 160, 150]),
    ("south_america", 36, [190, 175, 140, 100, 100, 7, 195, 145]),
    ("south_africa", 47, [220, 175, 95, 130, 160, 190, 7, 110]),
    ("west_asia", 161, [180, 110, 60, 110, 150, 145, 110, 5]),
];

/// A region of the world.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region(usize);

impl Region {
    /// The mean one-way delay between two random nodes.
    pub const MEAN_DELAY: Duration = Duration::from_millis(71);

    /// Draws the region of a node.
    pub fn select_random(rng: &mut impl Rng) -> Self {
        let regions: [_; REGIONS.len()] = std::array::from_fn(Self);
        *regions.choose_weighted(rng, |region| REGIONS[region.0].1).expect("positive weights")
    }

    /// Its name, such as `europe`.
    pub fn get_name(self) -> &'static str {
        REGIONS[self.0].0
    }

    pub(crate) fn get_delay(self, destination: Self) -> Duration {
        Duration::from_millis((REGIONS[self.0].2[destination.0] + ACCESS_DELAY_MS).into())
    }
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn random_pairs_have_the_mean_delay() {
        let rng = &mut StdRng::seed_from_u64(1);
        let total: Duration = (0..100_000)
            .map(|_| Region::select_random(rng).get_delay(Region::select_random(rng)))
            .sum();
        assert!((total / 100_000).abs_diff(Region::MEAN_DELAY) < Duration::from_millis(1));
    }
}
