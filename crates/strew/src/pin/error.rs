//! The errors of pins.

use crate::{
    file::FileError,
    store::interface::StoreError,
    types::{provider::ProvideError, report::PutError},
};

/// Why a pin failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PinError {
    /// A sample could not be fetched or put, or the local store has no capacity for it. Nothing is
    /// pinned.
    #[error(transparent)]
    Fetch(#[from] FileError),
    /// The key cannot be announced. Nothing is pinned.
    #[error(transparent)]
    Provide(#[from] ProvideError),
    /// The local store has failed.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// [`PinOptions::until`](crate::PinOptions::until) has passed. Nothing is pinned.
    #[error("the pin would have ended already")]
    Ended,
    /// The pin was created, but some samples have too few replicas until a later cycle restores
    /// them.
    #[error("pinned, but {0}")]
    Copies(PutError),
}

pub(super) fn log_pin_error(error: impl std::fmt::Display) {
    tracing::warn!(%error, "pin maintenance failed");
}
