//! Limits the store while the disk is full. No I/O.

/// The free space that commits and flushes need.
pub(super) const RESERVED_BYTES: u64 = 128 << 20;

/// With less free space than this, new samples only replace removed ones. Reclaiming space rewrites up to a
/// quarter of the files before it deletes any.
pub(super) fn compute_reserve(charged_bytes: u64) -> u64 {
    RESERVED_BYTES + charged_bytes / 4
}

#[derive(Default)]
pub(super) struct SpaceLimit {
    /// The bytes that the samples were charged when the disk became full, while it is.
    ceiling: Option<u64>,
    is_reported: bool,
}

impl SpaceLimit {
    pub(super) fn get_ceiling(&self) -> Option<u64> {
        self.ceiling
    }

    /// Returns whether to log that the disk is full. The store's own writes move `free_bytes` back
    /// and forth across the reserve, so a second report requires twice that to be free first.
    pub(super) fn update_ceiling(&mut self, free_bytes: u64, charged_bytes: u64) -> bool {
        let reserve = compute_reserve(charged_bytes);
        let is_full = free_bytes < reserve;
        self.ceiling = is_full.then(|| self.ceiling.unwrap_or(charged_bytes));
        let should_report = is_full && !self.is_reported;
        self.is_reported = (is_full || self.is_reported) && free_bytes < 2 * reserve;
        should_report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_store_stops_growing_while_it_can_still_be_compacted() {
        let mut limit = SpaceLimit::default();
        assert!(!limit.update_ceiling(3 << 30, 10 << 30));
        assert!(limit.update_ceiling(2 << 30, 10 << 30));
    }

    #[test]
    fn full_disk_is_reported_once_while_free_space_oscillates() {
        let mut limit = SpaceLimit::default();
        for charged_bytes in 0..100 {
            let reserve = compute_reserve(charged_bytes);
            assert!(!limit.update_ceiling(reserve, charged_bytes));
            assert_eq!(limit.get_ceiling(), None);
            assert_eq!(limit.update_ceiling(reserve - 1, charged_bytes), charged_bytes == 0);
            assert!(!limit.update_ceiling(0, 0));
            assert_eq!(limit.get_ceiling(), Some(charged_bytes));
        }
        assert!(!limit.update_ceiling(2 * RESERVED_BYTES, 0));
        assert!(limit.update_ceiling(0, 0));
    }
}
