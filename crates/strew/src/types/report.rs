//! The results and errors of a put.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use humantime::format_duration;
use strew_wire::{Key, Kind, NodeId, budget::MAX_VALUE};

use super::failure::{FailedPeers, PeerFailure};

/// A node's commitment to store a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    /// The node that acknowledged the sample.
    pub node: NodeId,
    /// The node stores the sample at least until this time, by the local clock.
    pub until: SystemTime,
}

/// The reason why a sample has fewer replicas than requested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Shortfall {
    /// The value has more than [`MAX_VALUE`] bytes.
    #[error("the value is larger than the limit of {MAX_VALUE} bytes")]
    TooLarge,
    /// The local validator finds no name in the value, or receivers found it invalid.
    #[error("the value is not valid for its kind")]
    Invalid,
    /// Receivers could not verify it yet.
    #[error("the closest nodes cannot verify the value yet")]
    Unverified,
    /// The closest nodes have no free capacity.
    #[error("the closest nodes are full")]
    Full,
    /// The closest nodes do not admit the sample, or do not know its kind.
    #[error("the closest nodes refuse it")]
    Refused,
    /// The closest nodes grant a shorter lease than [`PutOptions::lease`](crate::PutOptions::lease).
    #[error(
        "the closest nodes grant a lease of {}, and {} was requested",
        format_seconds(*.granted_seconds),
        format_seconds(*.requested_seconds)
    )]
    ShortLease {
        /// The lease that the put requested.
        requested_seconds: u32,
        /// The longest lease that one of those nodes granted.
        granted_seconds: u32,
    },
    /// Too few participants responded.
    #[error("too few participants answer for the requested number of replicas")]
    TooFewNodes,
    /// The deadline passed. Replicas that were in flight may have been stored.
    #[error("time ran out")]
    Deadline,
    /// No packet of the put was answered for 60 s. Replicas that were in flight may have been
    /// stored.
    #[error("the put made no progress for 60 s")]
    NoProgress,
}

fn format_seconds(seconds: u32) -> impl std::fmt::Display {
    format_duration(Duration::from_secs(seconds.into()))
}

/// The result of a put for one sample.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub(crate) key: Option<Key>,
    /// Samples that were sent in the same requests share this list.
    pub(crate) copies: Arc<[Lease]>,
    pub(crate) shortfall: Option<Shortfall>,
    /// Whether the shortfall is caused by peers that may respond to a later put.
    pub(crate) is_retryable: bool,
    pub(crate) redirect_count: u8,
}

impl Placement {
    /// The sample's key, unless its value is too large or malformed.
    pub fn key(&self) -> Option<Key> {
        self.key
    }

    /// The acknowledged replicas.
    pub fn copies(&self) -> &[Lease] {
        &self.copies
    }

    /// How many peers were sent the key or the value, and returned closer nodes instead of storing
    /// it.
    pub fn count_redirects(&self) -> u8 {
        self.redirect_count
    }

    /// The reason for having too few replicas, or `None` if the sample has all of them.
    pub fn shortfall(&self) -> Option<Shortfall> {
        self.shortfall
    }
}

/// The result of a put for each sample.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PutReport {
    /// In the order in which the values were given.
    pub samples: Vec<Placement>,
    pub(crate) copies: usize,
    pub(crate) failed_peers: FailedPeers,
}

impl PutReport {
    /// The keys of the samples that have one, which after a successful put is all of them.
    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.samples.iter().filter_map(Placement::key)
    }

    /// The index and the shortfall of each sample that has too few replicas.
    pub fn shortfalls(&self) -> impl Iterator<Item = (usize, Shortfall)> {
        self.samples.iter().enumerate().filter_map(|(i, sample)| Some((i, sample.shortfall?)))
    }

    /// The number of acknowledged replicas. Duplicate samples count once.
    pub fn copies(&self) -> usize {
        self.copies
    }

    /// Up to 8 peers whose requests failed, each with its first failure.
    pub fn get_failed_peers(&self) -> &[(NodeId, PeerFailure)] {
        &self.failed_peers
    }

    pub(crate) fn find_first_lease_end(&self) -> Option<SystemTime> {
        self.samples.iter().flat_map(Placement::copies).map(|lease| lease.until).min()
    }

    /// The report of the values with these indices.
    pub(crate) fn select_values(&self, indices: Range<usize>) -> Self {
        let samples = self.samples[indices].to_vec();
        let replica_counts =
            BTreeMap::from_iter(samples.iter().map(|sample| (sample.key, sample.copies.len())));
        Self {
            samples,
            copies: replica_counts.values().sum(),
            failed_peers: self.failed_peers.clone(),
        }
    }

    /// Replaces the placements at `indices` with those of a later put of the same samples.
    pub(crate) fn merge_retry(&mut self, indices: &[usize], retry: PutReport) {
        let replaced: foldhash::HashMap<_, _> =
            indices.iter().map(|i| (self.samples[*i].key, self.samples[*i].copies.len())).collect();
        self.copies = self.copies + retry.copies - replaced.values().sum::<usize>();
        self.failed_peers = retry.failed_peers;
        indices.iter().zip(retry.samples).for_each(|(index, sample)| self.samples[*index] = sample);
    }

    fn format_summary(&self) -> String {
        let first = self.shortfalls().next().map(|(i, why)| format!("; sample {i}: {why}"));
        let (shortfall_count, sample_count) = (self.shortfalls().count(), self.samples.len());
        format!(
            "{shortfall_count} of {sample_count} samples have too few copies{}{}",
            first.unwrap_or_default(),
            self.failed_peers
        )
    }
}

/// The reason why a put did not store all replicas of every sample.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PutError {
    /// The node has no validator for the kind. Nothing was sent.
    #[error("there is no validator for kind {}", .0.0)]
    UnknownKind(Kind),
    /// The lease is shorter than a second. Nothing was sent.
    #[error("the lease must be at least 1 s")]
    NoLease,
    /// The node knows no other participant. Nothing was sent.
    #[error("no other participant is known")]
    NoPeers,
    /// Some samples have too few replicas. The others are stored, and the report covers all
    /// samples.
    #[error("{}", .0.format_summary())]
    Incomplete(PutReport),
}

impl PutError {
    /// The number of replicas that were acknowledged despite the error.
    pub fn copies(&self) -> usize {
        if let Self::Incomplete(report) = self { report.copies } else { 0 }
    }
}

/// Omits the report, which can have a million samples and would flood a panic message.
impl std::fmt::Debug for PutError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "PutError({self})")
    }
}
