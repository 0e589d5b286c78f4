//! Scores each node by whether the peers that it reports respond.

use std::time::{Duration, Instant};

use hashlink::LruCache;
use strew_wire::NodeId;

/// A source is banned at `BAN_MIN_FAILURES` failures, if it also has at least `BAN_FAILURE_RATIO`
/// failures per success.
const BAN_MIN_FAILURES: u16 = 8;
const BAN_FAILURE_RATIO: u16 = 4;

/// The number of source scores that are cached, and their TTL. Scores expire because an honest
/// source can also report dead peers.
const MAX_SCORED_SOURCES: usize = 4096;
const SOURCE_SCORE_TTL: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
struct Score {
    success_count: u16,
    failure_count: u16,
    /// When counting started.
    since: Instant,
}

pub(super) struct SourceScores(LruCache<NodeId, Score>);

impl Default for SourceScores {
    fn default() -> Self {
        Self(LruCache::new(MAX_SCORED_SOURCES))
    }
}

impl SourceScores {
    pub(super) fn is_banned(&self, source: &NodeId, now: Instant) -> bool {
        let Score { success_count, failure_count, .. } = self.get_score(source, now);
        failure_count >= BAN_MIN_FAILURES && failure_count / BAN_FAILURE_RATIO >= success_count
    }

    /// Records that a peer which `source` reported has first responded or first failed.
    pub(super) fn record_result(&mut self, source: NodeId, is_alive: bool, now: Instant) {
        let mut score = self.get_score(&source, now);
        let count = if is_alive { &mut score.success_count } else { &mut score.failure_count };
        *count = count.saturating_add(1);
        self.0.insert(source, score);
    }

    pub(super) fn ban_source(&mut self, source: NodeId, now: Instant) {
        self.0.insert(source, Score { success_count: 0, failure_count: u16::MAX, since: now });
    }

    fn get_score(&self, source: &NodeId, now: Instant) -> Score {
        let score = self.0.peek(source).filter(|score| now < score.since + SOURCE_SCORE_TTL);
        score.copied().unwrap_or(Score { success_count: 0, failure_count: 0, since: now })
    }
}
