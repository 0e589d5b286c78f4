//! The crawl that opens connections before a put.

use std::time::Instant;

use foldhash::HashSet;
use strew_wire::{Key, NodeId};

use super::{
    find_peers::PeerSearch,
    interface::{Context, Operation, Step},
};
use crate::protocol::{
    job::JobResult,
    query::{Query, QueryKind},
    view::{BUCKET_SIZE, PeerStatus},
};

pub(crate) struct WarmUpOperation {
    search: PeerSearch,
    start: Instant,
    contacted: HashSet<NodeId>,
    stage: Stage,
}

enum Stage {
    New,
    PreparingView,
    Crawling,
    RetryingTimeouts,
}

impl WarmUpOperation {
    pub(crate) fn new(deadline: Option<Instant>, start: Instant) -> Self {
        let (search, contacted) = (PeerSearch::new(deadline), HashSet::default());
        Self { search, start, contacted, stage: Stage::New }
    }

    /// Selects usable peers that have not been contacted, up to the connection limit.
    fn select_next_peers(&mut self, context: &Context) -> Vec<NodeId> {
        let usable = context.view.iter_peers().filter(|c| c.status != PeerStatus::Dead);
        let mut ids =
            Vec::from_iter(usable.map(|c| c.id).filter(|id| !self.contacted.contains(id)));
        // The last byte of an id is independent of its region, so truncation selects peers
        // uniformly.
        ids.sort_by_key(|id| id.0[31]);
        ids.truncate(context.settings.connections - self.contacted.len());
        self.contacted.extend(&ids);
        ids
    }
}

impl Operation for WarmUpOperation {
    fn advance(&mut self, context: &mut Context, _: Option<JobResult>) -> Step {
        let (now, deadline) = (context.now.monotonic, self.search.deadline);
        match self.stage {
            Stage::New => {
                self.stage = Stage::PreparingView;
                Step::PrepareView(deadline)
            }
            Stage::PreparingView => {
                self.stage = Stage::Crawling;
                self.search.find_peers(context, build_key_grid(context), QueryKind::FindPeers(1))
            }
            Stage::Crawling => {
                let mut ids = self.select_next_peers(context);
                if ids.is_empty() || deadline.is_some_and(|deadline| deadline <= now) {
                    // A burst of handshakes can make all attempts to a live peer time out, and a
                    // put would skip that peer.
                    ids = context.view.reset_dead_peers(now, |contact| contact.since > self.start);
                    self.stage = Stage::RetryingTimeouts;
                }
                self.search.contact_peers(context, &ids)
            }
            Stage::RetryingTimeouts => Step::Done,
        }
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        self.search.get_query()
    }
}

/// Returns evenly spaced keys, which cover the regions of the keyspace without a known peer.
fn build_key_grid(context: &Context) -> Vec<Key> {
    let max_bits = context.settings.connections.div_ceil(BUCKET_SIZE).ilog2();
    let bits = max_bits.min(context.view.compute_depth() as u32 + 1);
    let build_key = |cell: u64| {
        let mut key = [0; 32];
        key[..8].copy_from_slice(&cell.unbounded_shl(64 - bits).to_be_bytes());
        Key(key)
    };
    (0..1 << bits).map(build_key).collect()
}
