//! The state and the decisions that all request types share.

use std::time::{Duration, SystemTime};

use strew_republish::RepublishState;
use strew_wire::{
    Key, Kind, NodeId, Refusal, Response,
    budget::MAX_RECORD,
    message::{Answer, CloserNodes, Hints, OFFSET},
    packet::Reason,
    rate::{Bucket, Buckets},
};

use super::closer::{CloserQuery, build_closer_nodes};
use crate::{
    protocol::{
        environment::Time,
        job::{Job, Offer},
        maintenance::{ExpiryTimer, Forwards, Introductions},
        quota::{Sender, StorageQuotas},
        settings::Settings,
        subscriptions::{Subscription, Subscriptions},
        view::View,
    },
    store::interface::StoreError,
};

/// The maximum size of the ENRs that are piggybacked on an acknowledgement or on values.
pub(super) const MAX_PIGGYBACK_BYTES: usize = 32 * (OFFSET + MAX_RECORD);

/// Regardless of `among`, a node accepts only keys in the 2³ neighbourhoods around it. These
/// contain over 100 nodes, which allows for many replicas and many dead peers.
const MAX_DEPTH_SLACK: usize = 3;

/// A more recent subscription may have reached the first holder after the value did.
const MAX_FORWARDING_TIME: Duration = Duration::from_millis(400);

/// A failing store fails every request, so it is logged at most this often.
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(600);

/// The next step in serving a request.
pub(crate) enum Step {
    RunJob(Job),
    Respond(Reply),
}

/// A response. One that can be large is encoded after the lock on the state is released.
pub(crate) enum Reply {
    Answer(Box<Answer>),
    Encoded(Response),
}

impl From<Answer> for Step {
    fn from(answer: Answer) -> Self {
        Self::Respond(Reply::Answer(Box::new(answer)))
    }
}

impl Reply {
    pub(crate) fn encode(self) -> Response {
        match self {
            Self::Answer(answer) => Response::Whole(answer.encode().into()),
            Self::Encoded(response) => response,
        }
    }
}

/// How a sample has reached this node, which decides whether it pushes or announces the value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    /// The other holders get it from this node, and so get it later.
    FirstReplica,
    Forwarded,
    /// All holders may have it. The number is that of its replicas, or 0 if it is not known.
    Direct(u16),
}

/// The state that outlives a request.
#[derive(Default)]
pub(crate) struct ResponderState {
    pub(super) storage_quotas: StorageQuotas,
    pub(super) total_probes: Bucket,
    pub(super) sender_probes: Buckets<NodeId>,
    /// When a failure of the store was last logged.
    last_error_log: Option<SystemTime>,
}

pub(crate) struct Context<'a> {
    pub(crate) sender: Sender,
    pub(crate) state: &'a mut ResponderState,
    pub(crate) view: &'a mut View,
    pub(crate) republish: &'a mut RepublishState,
    pub(crate) expiry_timer: &'a mut ExpiryTimer,
    pub(crate) introductions: &'a mut Introductions,
    pub(crate) forwards: &'a mut Forwards,
    pub(crate) subscriptions: &'a mut Subscriptions,
    pub(crate) settings: &'a Settings,
    /// Whether the node may be about to learn that it is not reachable.
    pub(crate) is_testing_address: bool,
    pub(crate) is_link_saturated: bool,
    pub(crate) now: Time,
}

impl Context<'_> {
    /// Returns the terms for samples of `kind`, with the requested lease capped to `max_lease`.
    pub(super) fn accept_offer(&self, kind: Kind, lease_seconds: u32) -> Result<Offer, Refusal> {
        let offer = Offer { sender: self.sender.id, kind, lease: self.grant_lease(lease_seconds) };
        self.settings.kinds.contains(&kind).then_some(offer).ok_or(Reason::UnknownKind.into())
    }

    pub(super) fn grant_lease(&self, seconds: u32) -> Duration {
        Duration::from_secs(self.settings.max_lease.as_secs().min(seconds.into()))
    }

    /// Returns a predicate for whether this node is one of the `among` closest to a key.
    pub(super) fn build_ownership_check(&self, among: u16) -> impl Fn(&Key) -> bool {
        let view = &*self.view;
        let min_shared_bits = view.compute_conservative_depth().saturating_sub(MAX_DEPTH_SLACK);
        move |key| {
            key.shared_bits(view.get_local_id()) >= min_shared_bits
                && (among == 0 || view.compute_rank(key) < among.into())
        }
    }

    /// Queues the deliveries of `keys`, which this node holds.
    pub(super) fn queue_deliveries<'k>(
        &mut self,
        keys: impl Iterator<Item = &'k Key>,
        origin: Origin,
    ) {
        let (view, now) = (&*self.view, self.now.monotonic);
        let is_selected = |key: &Key, subscription: &Subscription| {
            let rank = u16::from(subscription.rank);
            let has_rank = |rank: u16| view.compute_rank(key) == usize::from(rank);
            match origin {
                Origin::FirstReplica => true,
                Origin::Forwarded => {
                    now < subscription.since + MAX_FORWARDING_TIME && has_rank(rank)
                }
                Origin::Direct(replicas) => has_rank(rank.checked_rem(replicas).unwrap_or(rank)),
            }
        };
        self.subscriptions.queue_deliveries(keys, is_selected, now);
    }

    pub(super) fn find_closer_nodes(
        &self,
        keys: &[Key],
        among: u16,
        hints: &Hints,
        max_record_bytes: usize,
    ) -> CloserNodes {
        let from = &self.sender.id;
        build_closer_nodes(self.view, &CloserQuery { from, keys, among, hints, max_record_bytes })
    }

    /// Logs a store error, at most once per `ERROR_LOG_INTERVAL`, and converts it to
    /// `Reason::Full`.
    pub(super) fn convert_store_error(&mut self, error: &StoreError) -> Refusal {
        let now = self.now.wall;
        if self.state.last_error_log.is_none_or(|last| now >= last + ERROR_LOG_INTERVAL) {
            self.state.last_error_log = Some(now);
            tracing::error!(%error, "cannot serve requests");
        }
        Reason::Full.into()
    }
}
