//! The source version that reports record.

/// The commit that this program was built from.
pub(super) const COMMIT: &str = env!("STREW_COMMIT");
