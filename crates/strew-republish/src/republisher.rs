//! Connects a [`RepublishState`] to a clock and a link, for a host that has no `strew::Node`.

use std::{
    fmt,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use strew_wire::{
    Key, Link, NodeId, Peer, Refusal, Response, Service, WeakLink,
    clock::Clock,
    message::{CloserNodes, Request, provider::GetProviders},
    packet::Reason,
};
use tokio::sync::Notify;

use crate::{
    handler::MayPublish,
    records::{HolderRecords, Provider},
    settings::{Settings, SettingsError},
    state::{RepublishState, ServeStep},
};

/// The schedule of the records that a node publishes, and the records that it holds for others.
///
/// Route the requests that it [serves](Self::serves) from a [`Link`] to it, [attach](Self::attach)
/// that link, and run [`run_republish`](crate::run_republish) to publish.
pub struct Republisher {
    pub(crate) settings: Settings,
    pub(crate) clock: Clock,
    pub(crate) state: Mutex<RepublishState>,
    pub(crate) wake: Notify,
    link: OnceLock<WeakLink>,
}

impl fmt::Debug for Republisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Republisher").field("settings", &self.settings).finish_non_exhaustive()
    }
}

impl Republisher {
    /// `rng` generates tokens, so outside simulations it must be seeded by the operating system.
    pub fn new(
        settings: Settings,
        may_publish: Option<MayPublish>,
        clock: Clock,
        rng: StdRng,
    ) -> Result<Self, SettingsError> {
        let state = Mutex::new(RepublishState::new(&settings, may_publish, rng)?);
        Ok(Self { settings, clock, state, wake: Notify::new(), link: OnceLock::new() })
    }

    /// Sets the link over which tokens are sent to holders. No holder is admitted before this call.
    pub fn attach(&self, link: &Link) {
        self.link.get_or_init(|| link.downgrade());
    }

    /// Whether `request` is a provider request.
    pub fn serves(request: &[u8]) -> bool {
        Request::is_provider_request(request)
    }

    /// Equivalent to an insert event for each of `keys`, without a channel that can lag.
    pub fn insert(&self, keys: impl IntoIterator<Item = Key>) {
        self.state.lock().publisher.insert_keys(keys);
        self.wake.notify_one();
    }

    /// Whether a receiver has accepted the key.
    pub fn is_announced(&self, key: &Key) -> bool {
        self.state.lock().publisher.is_announced(key)
    }

    /// Returns the due times to save. A record whose announcement is not yet accepted is due now.
    pub fn due_times(&self) -> Vec<(Key, SystemTime)> {
        self.state.lock().publisher.save_due_times(self.clock.now())
    }

    /// Restores saved due times. Call it before [`run_republish`](crate::run_republish) draws new
    /// ones.
    pub fn restore(&self, due_times: Vec<(Key, SystemTime)>) {
        self.state.lock().publisher.restore_due_times(due_times, self.clock.now());
        self.wake.notify_one();
    }

    /// The local addresses that its records name, to save with the due times.
    pub fn get_announced_addresses(&self) -> Vec<SocketAddr> {
        self.state.lock().publisher.get_announced_addresses().to_vec()
    }

    /// Restores the announced addresses. If the ENR now has different ones, every record is
    /// announced again.
    pub fn restore_announced_addresses(&self, addresses: Vec<SocketAddr>) {
        self.state.lock().publisher.restore_announced_addresses(addresses);
    }

    /// The records that this node holds for others, to save.
    pub fn holders(&self) -> Vec<HolderRecords> {
        self.state.lock().handler.save_records()
    }

    /// Restores the records that [`Self::holders`] returned.
    pub fn restore_holders(&self, holders: Vec<HolderRecords>) {
        self.state.lock().handler.restore_records(holders, self.clock.now());
    }

    /// The records of a key that this node holds for others, in random order.
    pub fn providers(&self, key: &Key) -> Vec<Provider> {
        self.state.lock().list_providers(key, self.clock.now())
    }

    /// Responds to a request. `closer` returns the closest nodes for a `GetProviders` request,
    /// and must not call the `Republisher`.
    pub async fn answer(
        &self,
        from: NodeId,
        request: &[u8],
        closer: impl FnOnce(&GetProviders) -> CloserNodes,
    ) -> Result<Response, Refusal> {
        let link = self.link.get().and_then(WeakLink::upgrade);
        let may_dial = |holder: &Peer| link.as_ref().is_some_and(|link| link.may_dial(holder));
        let now = self.clock.now();
        let step = self.state.lock().handle_request(&from, request, may_dial, closer, now)?;
        let answer = match step {
            ServeStep::Respond(answer) => answer,
            ServeStep::SendGrant(grant, proof) => {
                let link = link.ok_or(Reason::Unsupported)?;
                let response = link.request(&proof.holder, grant.encode()).await;
                self.state.lock().handle_grant_response(proof, response, self.clock.now())?
            }
        };
        Ok(Response::Whole(answer.encode().into()))
    }
}

/// For a host that has no other service. Its responses contain no closer nodes.
impl Service for Republisher {
    fn serve(
        self: Arc<Self>,
        from: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        async move { self.answer(from, &request, |_| CloserNodes::default()).await }.boxed()
    }
}
