//! The read-only inputs of routing.

use std::time::{Duration, Instant};

use super::handler::QueryHandler;
use crate::{
    protocol::view::{CrowdTest, View},
    types::put::Grouping,
};

/// The number of closest nodes that a get queries before it reports a miss. A put stores no replica
/// beyond them.
pub(crate) const SEARCH_WIDTH: usize = 20;

/// Random loss does not take all packets of a first replica of this size.
const MIN_LARGE_VALUE_BYTES: usize = 6000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QueryKind {
    /// Stores each key on this number of closest nodes.
    Put(u16, Grouping),
    /// Queries a growing number of closest nodes, up to this number, until one returns the value.
    Get(usize),
    /// Obtains a response from this number of closest nodes.
    FindPeers(u16),
    /// Verifies that the view contains this number of closest nodes, using recent responses from
    /// the nearest and the farthest of them.
    VerifyClosest(u16),
}

impl QueryKind {
    pub(crate) fn is_put(self) -> bool {
        matches!(self, Self::Put(..))
    }
}

pub(super) struct Context<'a> {
    pub(super) view: &'a View,
    pub(super) handler: &'a dyn QueryHandler,
    pub(super) kind: QueryKind,
    /// When the operation started. A peer that was marked dead earlier may be alive again.
    pub(super) start: Instant,
    pub(super) now: Instant,
    /// A peer that shares this number of prefix bits with a key is about as close as the key's
    /// expected owner.
    pub(super) near_prefix_bits: usize,
    /// The number of closest nodes that the query needs for each key.
    pub(super) peer_count: usize,
    /// Whether a put sends only the first replica of each key, and has its holder forward it.
    pub(super) forwards_replicas: bool,
    /// With `forwards_replicas`: the mean size of a value, and the packets that the mean holder gets.
    pub(super) mean_value_size: usize,
    pub(super) packets_per_holder: usize,
    /// With `forwards_replicas`: the share of the first replicas that the link carries before any
    /// response could arrive. An offer by key would save no time for those.
    pub(super) early_share: f32,
    pub(super) crowd_test: Option<CrowdTest>,
    /// The round-trip time of the link, without queueing.
    pub(super) rtt: Duration,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        view: &'a View,
        handler: &'a dyn QueryHandler,
        kind: QueryKind,
        start: Instant,
        now: Instant,
    ) -> Self {
        let peer_count = match kind {
            QueryKind::Put(count, _)
            | QueryKind::FindPeers(count)
            | QueryKind::VerifyClosest(count) => count.into(),
            // If few of a holder's neighbours know it, more of them must be queried to discover it.
            QueryKind::Get(width) if view.has_sparse_tables() => 2 * width,
            QueryKind::Get(width) => width,
        };
        // About 20 nodes share `depth` bits with any key, so the closest shares about 4 more.
        let near_prefix_bits = view.compute_depth() + 2;
        Self {
            view,
            handler,
            kind,
            start,
            now,
            near_prefix_bits,
            peer_count,
            forwards_replicas: false,
            mean_value_size: 0,
            packets_per_holder: 0,
            early_share: 0.0,
            crowd_test: view.build_crowd_test(),
            rtt: Duration::ZERO,
        }
    }

    /// Whether a put forwards replicas of values that take several packets.
    pub(super) fn has_large_values(&self) -> bool {
        self.mean_value_size >= MIN_LARGE_VALUE_BYTES
    }
}
