//! The refresh of the view, which also joins the network.

use std::time::{Duration, Instant};

use rand::{Rng, RngExt};
use strew_wire::{Key, NodeId};

use super::{
    find_peers::PeerSearch,
    interface::{Context, Operation, Step},
};
use crate::protocol::{
    job::{JobResult, PeerJob},
    query::{Query, QueryKind, SEARCH_WIDTH},
    view::{BUCKET_SIZE, Contact, DEAD_PEER_RETRY_DELAY, PeerStatus, View},
};

/// The number of closest peers that each refresh contacts. Each of them then knows this node, and
/// the buckets that this node reports as complete are complete.
const NEIGHBOUR_COUNT: u16 = 3 * BUCKET_SIZE as u16;

/// The number of peers that a refresh contacts in each farther bucket.
const CHECKS_PER_BUCKET: usize = 4;

/// The maximum number of times that refreshes retry a dead peer.
const MAX_DEAD_PEER_RETRIES: u8 = 3;

/// The timeout of one refresh.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct RefreshOperation {
    search: PeerSearch,
    discovery: Discovery,
    stage: Stage,
}

/// When a refresh runs a discv5 lookup, whose requests count against the packet filters of hosts.
#[derive(Clone, Copy)]
pub(crate) enum Discovery {
    Never,
    /// With few peers, around the node's own id.
    Joining,
    WithFewPeers,
    Always,
}

enum Stage {
    New,
    PreparingView,
    FindingNeighbours,
    Discovering { has_few_peers: bool },
    FindingNeighboursAgain,
    CheckingBuckets,
    RetryingDeadPeers,
}

impl RefreshOperation {
    pub(crate) fn new(discovery: Discovery, now: Instant) -> Self {
        Self { search: PeerSearch::new(Some(now + REFRESH_TIMEOUT)), discovery, stage: Stage::New }
    }

    fn find_neighbours(&mut self, context: &Context) -> Step {
        let keys = vec![context.view.get_local_id().key()];
        self.search.find_peers(context, keys, QueryKind::FindPeers(NEIGHBOUR_COUNT))
    }

    /// If few nodes participate, only a discv5 lookup can find them. It also repairs a partition.
    fn discover_peers(&mut self, context: &mut Context) -> (Stage, Step) {
        let has_few_peers = context.view.count_live_peers() < SEARCH_WIDTH;
        let is_due = match self.discovery {
            Discovery::Never => false,
            Discovery::Joining | Discovery::WithFewPeers => has_few_peers,
            Discovery::Always => true,
        };
        if !context.settings.discovery || !is_due {
            return self.check_buckets(context);
        }
        let local = context.view.get_local_id().key();
        // A peer returns only the buckets next to the target, so later lookups vary it.
        let target = if matches!(self.discovery, Discovery::Joining) {
            local
        } else {
            Key(context.rng.random())
        };
        (Stage::Discovering { has_few_peers }, Step::RunJob(PeerJob::Discover(target).into()))
    }

    fn check_buckets(&mut self, context: &mut Context) -> (Stage, Step) {
        let keys = select_refresh_targets(context.view, context.rng, context.now.monotonic);
        let step = self.search.find_peers(context, keys, QueryKind::FindPeers(1));
        (Stage::CheckingBuckets, step)
    }
}

impl Operation for RefreshOperation {
    fn advance(&mut self, context: &mut Context, job_result: Option<JobResult>) -> Step {
        let now = context.now.monotonic;
        let step;
        (self.stage, step) = match &self.stage {
            // The first refresh is the join, so it must not wait for one.
            Stage::New => (Stage::PreparingView, Step::PrepareView(Some(now))),
            Stage::PreparingView => (Stage::FindingNeighbours, self.find_neighbours(context)),
            Stage::FindingNeighbours => self.discover_peers(context),
            &Stage::Discovering { has_few_peers } => {
                let Some(JobResult::HostPeers(peers)) = job_result else { return Step::Done };
                // The lookup also opens sessions, which may already have added the same peers.
                if context.view.add_host_peers(peers, now) > 0 || has_few_peers {
                    (Stage::FindingNeighboursAgain, self.find_neighbours(context))
                } else {
                    self.check_buckets(context)
                }
            }
            Stage::FindingNeighboursAgain => self.check_buckets(context),
            // If a dead peer responded, a partition may have ended, so the others are retried too.
            Stage::CheckingBuckets if context.view.take_recovery() => {
                let ids = context.view.reset_dead_peers(now, |contact| {
                    contact.is_confirmed() || contact.failure_count <= MAX_DEAD_PEER_RETRIES
                });
                (Stage::RetryingDeadPeers, self.search.contact_peers(context, &ids))
            }
            Stage::CheckingBuckets | Stage::RetryingDeadPeers => return Step::Done,
        };
        step
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        self.search.get_query()
    }
}

/// Selects for each bucket the peers whose status is least certain, and a random key if the
/// bucket is underfull.
fn select_refresh_targets(view: &mut View, rng: &mut impl Rng, now: Instant) -> Vec<Key> {
    let local = view.get_local_id().key();
    let mut buckets: Vec<Vec<&Contact>> = vec![Vec::new(); 256];
    view.iter_peers().for_each(|contact| buckets[local.shared_bits(&contact.id)].push(contact));
    let mut keys = Vec::new();
    for (index, mut bucket) in (0..=u8::MAX).zip(buckets) {
        let is_far = usize::from(index) < view.compute_depth();
        let is_underfull = bucket.iter().filter(|contact| contact.is_alive()).count() < BUCKET_SIZE;
        bucket.retain(|contact| match contact.status {
            PeerStatus::Dead => {
                contact.is_confirmed()
                    && contact.failure_count <= MAX_DEAD_PEER_RETRIES
                    && now >= contact.since + DEAD_PEER_RETRY_DELAY
            }
            PeerStatus::Unverified => is_underfull,
            PeerStatus::Alive => is_far,
        });
        bucket.sort_by_key(|contact| (contact.status != PeerStatus::Unverified, contact.since));
        bucket.truncate(CHECKS_PER_BUCKET);
        keys.extend(bucket.iter().map(|contact| contact.id.key()));
        if is_far && is_underfull {
            let inside = (index..=u8::MAX).skip(1).filter(|_| rng.random());
            keys.push(inside.fold(local.flip(index), Key::flip));
        }
    }
    keys.iter().for_each(|key| view.reset_dead_peer(&NodeId(key.0), now));
    keys
}
