//! Estimates how many of their neighbours the peers know.

/// For each listed peer that is not marked dead, the number of prefix bits that it shares with the
/// responder.
#[derive(Debug, Default)]
pub(crate) struct ListedPeers(pub(super) Vec<u8>);

/// Exponentially decaying counts of the listed peers that responders should know, and of those that
/// they reported as known.
#[derive(Debug, Default)]
pub(super) struct NeighbourStats {
    listed: f32,
    familiar: f32,
}

impl NeighbourStats {
    /// Records that a responder knows `familiar_count` of the `listed` peers within `depth`.
    pub(super) fn record_response(&mut self, listed: &ListedPeers, depth: u8, familiar_count: u8) {
        const DECAY: f32 = 0.97;
        let expected = listed.0.iter().filter(|shared| **shared >= depth).count() as f32;
        self.listed = self.listed * DECAY + expected;
        self.familiar = self.familiar * DECAY + expected.min(familiar_count.into());
    }

    pub(super) fn is_sparse(&self) -> bool {
        self.familiar + 1.5 < 0.6 * self.listed
    }
}
