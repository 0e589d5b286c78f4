//! Serves SUBSCRIBE: registers the keys that this node is responsible for, and delivers those that it
//! already holds. As a relay, it subscribes to the others itself.

use std::time::Duration;

use strew_wire::{
    Key, Peer,
    message::{Answer, Subscribe, Subscribed, bits},
};

use super::context::{Context, Origin, Step};
use crate::protocol::{
    job::{JobResult, SampleJob},
    subscriptions::{MAX_SUBSCRIPTION, Subscription},
};

/// This node may rank this far beyond `among`, since closer peers in its view may be dead.
const MAX_RANK_SLACK: u16 = 4;

pub(super) struct SubscribeRequest {
    message: Subscribe,
    is_accepted: Vec<bool>,
}

impl SubscribeRequest {
    pub(super) fn new(message: Subscribe) -> Self {
        Self { is_accepted: vec![false; message.keys.len()], message }
    }

    /// The keys are registered before the store is read, so that none arrives unnoticed in between.
    pub(super) fn advance(&mut self, context: &mut Context, job_result: Option<JobResult>) -> Step {
        let Some(JobResult::Sizes(sizes)) = job_result else {
            self.register_keys(context);
            return Step::RunJob(SampleJob::ReadSizes(self.list_accepted_keys()).into());
        };
        let accepted_keys = self.list_accepted_keys();
        let held = accepted_keys.iter().zip(sizes).filter_map(|(key, size)| size.map(|_| key));
        context.queue_deliveries(held, Origin::Direct(0));
        let Subscribe { kind, among, rank, ref hints, ref keys, .. } = self.message;
        // The closest node gets every sample without a subscription.
        for key in accepted_keys.into_iter().filter(|key| context.view.compute_rank(key) > 0) {
            context.subscriptions.queue_relay(kind, key, context.now.monotonic);
        }
        let keys = keys
            .iter()
            .zip(&self.is_accepted)
            .filter(|(_, is_accepted)| rank != Subscribe::RELAY || !**is_accepted);
        let closer = context.find_closer_nodes(
            &Vec::from_iter(keys.map(|(key, _)| *key)),
            among,
            hints,
            usize::MAX,
        );
        Answer::Subscribed(Subscribed { accepted: bits(self.is_accepted.iter().copied()), closer })
            .into()
    }

    fn register_keys(&mut self, context: &mut Context) {
        let Subscribe { kind, among, rank, seconds, max_load, ref record, ref keys, .. } =
            self.message;
        let (sender, now) = (context.sender, context.now.monotonic);
        let is_relay = rank == Subscribe::RELAY;
        let can_relay =
            !context.is_link_saturated && context.subscriptions.can_relay(keys.len(), max_load);
        if !context.settings.kinds.contains(&kind) || (is_relay && !can_relay) {
            return;
        }
        // The subscriber selects a relay by distance, which says only roughly what its rank is.
        let among = among.saturating_mul(1 + u16::from(is_relay)).saturating_add(MAX_RANK_SLACK);
        let is_owned = Vec::from_iter(keys.iter().map(context.build_ownership_check(among)));
        let subscriber = is_owned.contains(&true).then(|| identify_subscriber(context, record));
        let Some(subscriber) = subscriber.flatten() else { return };
        let until = now + MAX_SUBSCRIPTION.min(Duration::from_secs(seconds.into()));
        let subscription = Subscription { subscriber, sender, rank, since: now, until };
        for ((key, is_owned), is_accepted) in keys.iter().zip(is_owned).zip(&mut self.is_accepted) {
            *is_accepted =
                is_owned && context.subscriptions.insert_subscription(*key, &subscription, now);
        }
        context.subscriptions.prepare_connection(&subscription);
    }

    fn list_accepted_keys(&self) -> Vec<Key> {
        let keys = self.message.keys.iter().zip(&self.is_accepted);
        keys.filter_map(|(key, is_accepted)| is_accepted.then_some(*key)).collect()
    }
}

/// Returns the sender's ENR if it has the address that the sender's handshake has proven.
fn identify_subscriber(context: &Context, record: &[u8]) -> Option<Peer> {
    let known = context.view.get(&context.sender.id).map(|contact| &contact.peer);
    let peer = known.filter(|peer| peer.record() == record).cloned();
    let peer = peer.or_else(|| Peer::parse(record).ok())?;
    let is_proven = peer.get_address(context.view.get_family())? == context.sender.source?;
    (is_proven && *peer.id() == context.sender.id && context.view.may_dial(&peer)).then_some(peer)
}
