//! The options of a put.

use std::{num::NonZeroU16, time::Duration};

use strew_wire::{Kind, message::Style};

use super::progress::Progress;

/// Selects the peer to query for a key whose owner is not known yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Grouping {
    /// The known peer that is nearest to the key.
    #[default]
    Distance,
    /// One peer for all keys of a k-bucket: first a bucket of the local node, then a bucket of the
    /// peer that responded.
    Bucket,
}

/// How many nodes should hold each sample.
pub type Replicas = NonZeroU16;

/// When a put offers keys before it sends values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeysMode {
    /// Only if the owner is not known, and for large values.
    #[default]
    Auto,
    /// For every peer. This costs one round trip, and avoids sending values that a peer already
    /// holds.
    Always,
}

/// Options for [`Node::put`](crate::Node::put).
#[derive(Clone, Debug)]
pub struct PutOptions {
    /// The kind of the samples. Default: [`Kind::CONTENT`].
    pub kind: Kind,
    /// Default: 3.
    pub replicas: Replicas,
    /// The lease to request for the samples. A node that grants less does not count as a replica.
    /// Default: 24 h.
    pub lease: Duration,
    /// The timeout, after which the put returns its partial result. Default: none, so it returns
    /// when no candidate peer remains.
    pub timeout: Option<Duration>,
    /// Default: [`Grouping::Distance`].
    pub grouping: Grouping,
    /// Default: [`KeysMode::Auto`].
    pub keys: KeysMode,
    /// The style of the responses to KEYS. Default: [`Style::Series`].
    pub answers: Style,
    /// Counts the samples as they are stored.
    pub progress: Progress,
}

impl Default for PutOptions {
    fn default() -> Self {
        Self {
            kind: Kind::CONTENT,
            replicas: const { Replicas::new(3).unwrap() },
            lease: Duration::from_secs(24 * 3600),
            timeout: None,
            grouping: Grouping::default(),
            keys: KeysMode::default(),
            answers: Style::default(),
            progress: Progress::default(),
        }
    }
}
