//! Selects the *candidates* for a key: its closest usable peers.

use smallvec::SmallVec;

use super::{
    context::{Context, QueryKind, SEARCH_WIDTH},
    key_table::{KeyPeerState, KeyState},
    peer_queue::Health,
    peer_table::PeerTable,
    request::{KeyIndex, Outcome},
};
use crate::protocol::view::{Contact, MAX_OUTAGE, PeerStatus};

/// The maximum number of dead peers that are skipped for one key.
const MAX_DEAD_SKIPPED: usize = 1024;

/// A put skips up to this many peers that an earlier operation has marked dead. If they are alive
/// again, its replicas are still among the [`SEARCH_WIDTH`] closest nodes.
const MAX_STALE_SKIPPED: usize = 12;

/// A put passes over up to this many lagging peers for one key.
const MAX_LAGGING_SKIPPED: usize = 12;

/// Which doubtful peers a scan includes.
#[derive(Clone, Copy)]
struct ScanMode {
    /// Whether a peer that was marked dead before this operation counts as slow.
    probes_stale: bool,
    /// Whether a lagging peer counts as refusing.
    skips_lagging: bool,
}

pub(super) struct Candidate<'a> {
    pub(super) contact: &'a Contact,
    pub(super) peer_state: Option<KeyPeerState>,
    /// The number of closer peers that are dead or have refused.
    pub(super) skipped_count: usize,
    pub(super) is_slow: bool,
    /// Whether the peer has responded to any request of this query.
    pub(super) has_responded: bool,
}

impl Candidate<'_> {
    pub(super) fn get_outcome(&self) -> Option<Outcome> {
        self.peer_state.and_then(|peer_state| peer_state.outcome)
    }

    pub(super) fn is_settled(&self) -> bool {
        self.get_outcome() == Some(Outcome::Settled)
    }
}

#[derive(Default)]
pub(super) struct CandidateSet<'a> {
    pub(super) candidates: SmallVec<Candidate<'a>, 4>,
    /// The number of skipped peers that are alive but unusable.
    pub(super) refusing_count: usize,
    pub(super) dead_count: usize,
    /// The number of dead peers that were confirmed participants and did not become clients.
    pub(super) failed_count: usize,
    /// The number of dead peers that have not been tried in this operation.
    stale_count: usize,
    /// The number of dead peers that a put regards as having left the network.
    departed_count: usize,
    /// The number of refusing peers that only lag.
    lagging_count: usize,
    /// Whether lagging peers are waited for, since too few others are near enough.
    pub(super) awaits_lagging: bool,
    /// Whether a skipped peer may respond to a later query.
    pub(super) has_transient_failure: bool,
}

impl CandidateSet<'_> {
    fn count_skipped(&self) -> usize {
        self.dead_count + self.refusing_count
    }
}

/// Everything that a policy reads to route one key.
pub(super) struct KeyContext<'a, 'q> {
    pub(super) query: &'a Context<'q>,
    pub(super) peers: &'a PeerTable,
    pub(super) index: KeyIndex,
    pub(super) state: &'a KeyState,
}

impl<'q> KeyContext<'_, 'q> {
    /// Selects the `target_count` closest responsive peers, and the slow peers ranked between them.
    pub(super) fn select_candidates(&self, target_count: usize) -> CandidateSet<'q> {
        // A get reports a miss only on the basis of its own requests.
        let has_miss = self.query.kind == QueryKind::Get(SEARCH_WIDTH)
            && self.state.count_outcomes(Outcome::Settled) > 0;
        let mut mode = ScanMode { probes_stale: has_miss, skips_lagging: true };
        let mut set = self.scan_candidates(target_count, mode);
        let is_short = |set: &CandidateSet| set.candidates.len() < target_count;
        if self.query.kind.is_put()
            && set.stale_count > 0
            && (set.count_skipped() - set.departed_count > MAX_STALE_SKIPPED || is_short(&set))
        {
            mode.probes_stale = true;
            set = self.scan_candidates(target_count, mode);
        }
        if set.lagging_count > 0 && (set.lagging_count > MAX_LAGGING_SKIPPED || is_short(&set)) {
            mode.skips_lagging = false;
            set = CandidateSet { awaits_lagging: true, ..self.scan_candidates(target_count, mode) };
        }
        set
    }

    fn scan_candidates(&self, target_count: usize, mode: ScanMode) -> CandidateSet<'q> {
        let Context { view, handler, peer_count, .. } = *self.query;
        let (sources, is_put) = (handler.get_sources(self.index), self.query.kind.is_put());
        let closest = sources.is_none().then(|| view.iter_closest(&self.state.key));
        let search_width = peer_count.max(SEARCH_WIDTH);
        let (mut set, mut responsive_count) = (CandidateSet::default(), 0);
        for contact in closest.into_iter().flatten().chain(sources.unwrap_or_default()) {
            let is_local = contact.id == *view.get_local_id();
            if is_local && !is_put {
                continue;
            }
            let is_responsive = self.classify_peer(contact, mode, &mut set);
            // The local node cannot confirm its own rank, so a remote candidate is also required.
            responsive_count += usize::from(is_responsive && !(is_local && target_count == 1));
            // If the failed peers are unreachable only from this node, no get would search beyond
            // them.
            let is_beyond_search_width = is_put
                && set.candidates.is_empty()
                && set.failed_count + set.refusing_count >= search_width;
            if responsive_count >= target_count
                || is_beyond_search_width
                || responsive_count + set.refusing_count >= search_width
                || set.dead_count >= MAX_DEAD_SKIPPED
            {
                break;
            }
        }
        set
    }

    /// Adds `contact` to `set` as dead, as refusing or as a candidate. Returns whether it is a
    /// candidate that is not slow.
    #[inline]
    fn classify_peer(
        &self,
        contact: &'q Contact,
        mode: ScanMode,
        set: &mut CandidateSet<'q>,
    ) -> bool {
        let index = self.peers.find_queue(&contact.id);
        let queue = index.map(|index| &self.peers[index]);
        let peer_state = index.and_then(|index| self.state.find_peer_state(index)).copied();
        let health = queue.map_or(Health::Responsive, |queue| queue.health);
        let outcome = peer_state.and_then(|peer_state| peer_state.outcome);
        let is_dead = contact.status == PeerStatus::Dead;
        let is_stale = is_dead && contact.since <= self.query.start && !health.is_failed();
        let is_settled = outcome == Some(Outcome::Settled);
        let is_slow = health == Health::Slow || is_stale;
        let is_unreachable =
            (is_dead && !(is_stale && mode.probes_stale)) || health == Health::Unreachable;
        let is_unusable = health.is_failed() || (is_slow && self.peers.skips_slow_peers);
        let is_lagging = || {
            // Its packet limit may show in advance that it would take over a second.
            let rate = contact.peer.entry().and_then(|entry| entry.rate);
            queue.is_some_and(|queue| queue.is_lagging)
                || rate.is_some_and(|rate| usize::from(rate.get()) < self.query.packets_per_holder)
        };
        if is_dead
            && !is_settled
            && self.query.kind.is_put()
            && self.query.view.has_departed(contact)
        {
            (set.dead_count, set.departed_count) = (set.dead_count + 1, set.departed_count + 1);
            false
        } else if is_unreachable && !is_settled {
            let has_failed = contact.is_confirmed() && !(is_dead && contact.is_client);
            set.dead_count += 1;
            set.stale_count += usize::from(is_stale);
            set.failed_count += usize::from(has_failed);
            set.has_transient_failure |= has_failed
                && contact.first_failure.is_none_or(|first| self.query.now < first + MAX_OUTAGE);
            false
        } else if outcome == Some(Outcome::Refused) || (is_unusable && !is_settled) {
            set.refusing_count += 1;
            set.has_transient_failure |= health == Health::Unavailable || is_slow;
            false
        } else if mode.skips_lagging && !is_settled && is_lagging() {
            (set.refusing_count, set.lagging_count) =
                (set.refusing_count + 1, set.lagging_count + 1);
            set.has_transient_failure = true;
            false
        } else {
            let (skipped_count, is_slow) = (set.count_skipped(), is_slow && !is_settled);
            let has_responded = queue.is_some_and(|queue| queue.has_responded());
            let candidate =
                Candidate { contact, peer_state, skipped_count, is_slow, has_responded };
            set.candidates.push(candidate);
            !is_slow
        }
    }
}
