//! Queues strew's calls to a `Discv5`, for a host that runs them from its own loop.

use std::{
    future::poll_fn,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll, ready},
};

use futures::{FutureExt, future::BoxFuture};
use tokio::sync::{mpsc, oneshot};

use super::{
    interface::{Discv5Service, Discv5State, TalkResponse},
    transport::Discv5Transport,
};
use crate::{
    id::Key,
    peer::Peer,
    transport::{AdvertiseError, Protocol, TransportError},
};

type Call = Box<dyn FnOnce(&dyn Discv5Service) -> Result<(), AdvertiseError> + Send>;

/// Runs a node's calls on a `Discv5` that the host passes by reference. A call only starts a request, so none
/// blocks the host's loop.
#[derive(Debug)]
#[must_use = "the node sends nothing unless its driver is polled"]
pub struct Discv5Driver {
    /// Bounded by the link's window.
    calls: mpsc::UnboundedReceiver<Call>,
}

impl Discv5Driver {
    /// Creates a driver, and the transport whose calls it runs.
    pub fn new(discv5: &impl Discv5Service) -> (Self, Discv5Transport) {
        let (sender, calls) = mpsc::unbounded_channel();
        let proxy = Proxy { calls: sender, state: discv5.share_state() };
        (Self { calls }, Discv5Transport::new(Arc::new(proxy)))
    }

    /// Runs the queued calls, and wakes the task for the next one. Returns `Ready` once the node has
    /// been shut down or dropped, and may be called again after that.
    pub fn poll(&mut self, cx: &mut Context<'_>, discv5: &impl Discv5Service) -> Poll<()> {
        while let Some(call) = ready!(self.calls.poll_recv(cx)) {
            call(discv5).unwrap_or_else(|error| tracing::error!(%error, "cannot update the ENR"));
        }
        Poll::Ready(())
    }

    /// As [`Self::poll`], for a branch of `select!`. It is cancel safe.
    pub async fn run_calls(&mut self, discv5: &impl Discv5Service) {
        poll_fn(|cx| self.poll(cx, discv5)).await;
    }

    /// Runs the queued calls, up to the first update of the ENR that fails.
    pub fn run_queued_calls(&mut self, discv5: &impl Discv5Service) -> Result<(), AdvertiseError> {
        std::iter::from_fn(|| self.calls.try_recv().ok()).try_for_each(|call| call(discv5))
    }
}

/// The node's side of the queue.
struct Proxy {
    calls: mpsc::UnboundedSender<Call>,
    state: Discv5State,
}

impl Proxy {
    /// Queues `call` at once. The future yields its result, or `None` if the driver is dropped.
    fn queue_call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Discv5Service) -> T + Send + 'static,
    ) -> BoxFuture<'static, Option<T>> {
        let (sender, receiver) = oneshot::channel();
        _ = self.calls.send(Box::new(|discv5| {
            _ = sender.send(call(discv5));
            Ok(())
        }));
        receiver.map(Result::ok).boxed()
    }
}

impl Discv5Service for Proxy {
    fn share_state(&self) -> Discv5State {
        self.state.clone()
    }

    fn insert_entry(&self, value: &[u8]) -> Result<(), AdvertiseError> {
        let value = value.to_vec();
        _ = self.calls.send(Box::new(move |discv5| discv5.insert_entry(&value)));
        Ok(())
    }

    fn set_address(&self, address: SocketAddr) {
        drop(self.queue_call(move |discv5| discv5.set_address(address)));
    }

    fn add_bootnode(&self, peer: &Peer) {
        let peer = peer.clone();
        drop(self.queue_call(move |discv5| discv5.add_bootnode(&peer)));
    }

    fn flush_calls(&self) -> BoxFuture<'static, ()> {
        self.queue_call(|_| ()).map(drop).boxed()
    }

    fn send_talk_request(
        &self,
        to: &Peer,
        address: SocketAddr,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> TalkResponse {
        let to = to.clone();
        let request =
            self.queue_call(move |discv5| discv5.send_talk_request(&to, address, protocol, body));
        async { request.await.ok_or(TransportError::Stopped)?.await }.boxed()
    }

    fn find_participants(&self, target: Key, network: u32) -> BoxFuture<'static, Vec<Peer>> {
        let lookup = self.queue_call(move |discv5| discv5.find_participants(target, network));
        async { Some(lookup.await?.await) }.map(Option::unwrap_or_default).boxed()
    }
}
