//! The options and the description of a pin.

use std::time::SystemTime;

use strew_wire::Key;

use super::{get::GetOptions, put::PutOptions};

/// Options for [`Node::pin`](crate::Node::pin) and the other pin methods.
#[derive(Clone, Debug)]
pub struct PinOptions {
    /// When the pin expires. Default: never.
    pub until: Option<SystemTime>,
    /// The kind of the samples, and the replica count and the lease that each cycle restores. Its
    /// `timeout` and `progress` apply only to the initial call.
    pub put: PutOptions,
    /// The largest file that [`Node::pin_file`](crate::Node::pin_file) fetches. Default: as [`GetOptions::max_file`].
    pub max_file: u64,
}

impl Default for PinOptions {
    fn default() -> Self {
        Self { until: None, put: PutOptions::default(), max_file: GetOptions::default().max_file }
    }
}

/// A pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PinInfo {
    /// The key that it announces.
    pub key: Key,
    /// The number of samples that it holds.
    pub samples: u64,
    /// When it expires, if ever.
    pub until: Option<SystemTime>,
}
