//! The task that announces records when they are due.

use std::pin::pin;

use async_trait::async_trait;
use futures::{StreamExt, stream::FuturesUnordered};
use strew_wire::{Key, Link, Peer, message::provider::Coverage};
use tokio::{
    sync::broadcast::{self, error::RecvError},
    time::timeout,
};

use crate::{
    publisher::{Action, Holder},
    republisher::Republisher,
};

/// The interface to the node that a publisher runs in. It must not call back into the
/// [`Republisher`].
#[async_trait]
pub trait Host: Send + Sync {
    /// Every advertisable key.
    fn held(&self) -> Vec<Key>;

    /// The current coverage of `key`, or `None` if it is not advertisable.
    fn coverage(&self, key: &Key) -> Option<Coverage>;

    /// The `count` closest known nodes to `key`. It sends no request.
    fn receivers(&self, key: &Key, count: usize) -> Vec<Peer>;

    /// Looks up closer nodes than the known ones, before the keys are announced.
    async fn locate(&self, _keys: &[Key], _count: usize) {}

    /// Called with the keys that a drain cycle has selected.
    fn on_cycle(&self, _keys: &[Key]) {}

    /// Called when a receiver has not responded. If [`Self::receivers`] then omits it, it is
    /// replaced by another node.
    fn on_unresponsive_peer(&self, _peer: &Peer) {}
}

struct HostAdapter<'a> {
    host: &'a dyn Host,
    link: &'a Link,
}

impl Holder for HostAdapter<'_> {
    fn get_local_peer(&self) -> Peer {
        self.link.transport().local()
    }

    fn get_coverage(&self, key: &Key) -> Option<Coverage> {
        self.host.coverage(key)
    }

    fn select_receivers(&self, key: &Key, count: usize) -> Vec<Peer> {
        self.host.receivers(key, count)
    }
}

/// Announces the host's records until `stop` resolves or `inserts` closes.
///
/// `inserts` carries the keys that become advertisable. A host that calls [`Republisher::insert`]
/// instead passes `None`.
pub async fn run_republish(
    republisher: &Republisher,
    link: &Link,
    host: &dyn Host,
    mut inserts: Option<broadcast::Receiver<Key>>,
    stop: impl Future<Output = ()>,
) {
    let (Republisher { settings, clock, state, wake, .. }, holder) =
        (republisher, &HostAdapter { host, link });
    let seed = || {
        let held = host.held();
        state.lock().publisher.seed_keys(held, holder, clock.now());
    };
    // Lookups and requests run concurrently with the loop, so they do not delay the schedule.
    let locate = |keys: Vec<Key>| async move {
        _ = timeout(settings.compute_retry_delay(), host.locate(&keys, settings.fanout)).await;
        keys
    };
    let send = |to: Peer, request| async move { (link.request(&to, request).await, to) };
    let (mut lookups, mut requests, mut stop) =
        (FuturesUnordered::new(), FuturesUnordered::new(), pin!(stop));
    seed();
    loop {
        // Keys that arrive together share one lookup, so queued inserts are received first.
        if inserts.as_ref().is_none_or(broadcast::Receiver::is_empty) {
            let actions = state.lock().publisher.poll_actions(holder, clock.now());
            for action in actions {
                match action {
                    Action::Locate(keys) => lookups.push(locate(keys)),
                    Action::Send(to, request) => requests.push(send(to, request.encode())),
                    Action::Cycle(keys) => host.on_cycle(&keys),
                }
            }
        }
        let wake_time = state.lock().publisher.poll_timeout();
        tokio::task::consume_budget().await;
        tokio::select! {
            biased;
            () = &mut stop => return,
            Some((response, to)) = requests.next() => {
                if response.as_ref().is_err_and(|error| error.is_peer_unavailable()) {
                    host.on_unresponsive_peer(&to);
                }
                state.lock().publisher.handle_response(to.id(), response, holder, clock.now());
            }
            Some(keys) = lookups.next() => {
                state.lock().publisher.handle_located(keys, holder, clock.now());
            }
            Some(event) = async { Some(inserts.as_mut()?.recv().await) } => match event {
                Ok(key) => republisher.insert([key]),
                Err(RecvError::Lagged(_)) => seed(),
                Err(RecvError::Closed) => return,
            },
            () = wake.notified() => {}
            () = clock.sleep_until(wake_time) => {}
        }
    }
}
