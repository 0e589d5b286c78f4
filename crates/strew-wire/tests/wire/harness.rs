//! Links on a simulated network, with a scripted service.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use strew_sim::{Conditions, Endpoint, Network};
use strew_wire::{
    Event, Flow, Link, LinkConfig, LinkError, NodeId, Peer, Refusal, Response, Service, Transport,
};

pub(crate) const RTT: Duration = Duration::from_millis(100);

pub(crate) fn create_wan_conditions() -> Conditions {
    Conditions { latency: RTT / 2, ..Conditions::default() }
}

type Script = Box<dyn Fn(usize, Bytes) -> Result<Response, Refusal> + Send + Sync>;

/// Counts its calls, and passes the call index and the request to `script`.
pub(crate) struct ScriptedService {
    script: Script,
    pub(crate) call_count: AtomicUsize,
}

impl Service for ScriptedService {
    fn serve(
        self: Arc<Self>,
        _: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        async move { (self.script)(self.call_count.fetch_add(1, Relaxed), request) }.boxed()
    }
}

pub(crate) struct TestNode {
    pub(crate) link: Link,
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) service: Arc<ScriptedService>,
}

impl TestNode {
    pub(crate) fn new(
        network: &Network,
        script: impl Fn(usize, Bytes) -> Result<Response, Refusal> + Send + Sync + 'static,
    ) -> Self {
        Self::with_config(network, LinkConfig::default(), script)
    }

    pub(crate) fn with_config(
        network: &Network,
        config: LinkConfig,
        script: impl Fn(usize, Bytes) -> Result<Response, Refusal> + Send + Sync + 'static,
    ) -> Self {
        let endpoint = network.add_endpoint();
        let service =
            Arc::new(ScriptedService { script: Box::new(script), call_count: AtomicUsize::new(0) });
        let config =
            LinkConfig { first_exchange_id: u32::MAX - 3, receive_buffer: 8 << 20, ..config };
        let link = Link::new(endpoint.clone(), service.clone(), &config);
        let receiver = link.clone();
        endpoint.listen(move |inbound| receiver.receive(inbound));
        Self { link, endpoint, service }
    }

    pub(crate) fn new_echo(network: &Network) -> Self {
        Self::new(network, |_, request| Ok(Response::Whole(request)))
    }

    pub(crate) fn get_peer(&self) -> Peer {
        self.endpoint.local()
    }

    pub(crate) async fn send_request(
        &self,
        other: &Self,
        request: impl Into<Bytes>,
    ) -> Result<Bytes, LinkError> {
        self.link.request(&other.get_peer(), request).await
    }
}

/// Creates two echo nodes, the first with an established session to the second.
pub(crate) async fn create_connected_pair(network: &Network) -> (TestNode, TestNode) {
    let (a, b) = (TestNode::new_echo(network), TestNode::new_echo(network));
    a.send_request(&b, "").await.unwrap();
    a.send_request(&b, "").await.unwrap();
    (a, b)
}

/// Generates `len` bytes that depend on their offset, so that a misordered part is detected.
pub(crate) fn generate_bytes(len: usize) -> Bytes {
    (0..len).map(|i| (i ^ (i / 251) ^ len) as u8).collect()
}

/// Waits for the results of `count` requests, and returns them sorted by label.
pub(crate) async fn collect_results(
    flow: &mut Flow<usize>,
    count: usize,
) -> Vec<Result<Bytes, LinkError>> {
    let mut completed = Vec::new();
    while completed.len() < count {
        if let Event::Done(label, result) = flow.next().await {
            completed.push((label, result));
        }
    }
    completed.sort_by_key(|(label, _)| *label);
    completed.into_iter().map(|(_, result)| result).collect()
}

/// Sends `count` full packets to the echo node `to`, and asserts that each response matches.
pub(crate) async fn assert_echoes(from: &TestNode, to: &Peer, count: usize) {
    let mut flow = from.link.open_flow();
    let request = |i: usize| generate_bytes(1100 + i % 50);
    (0..count).for_each(|i| flow.send(i, to, request(i), 0));
    let expected: Vec<_> = (0..count).map(|i| Ok(request(i))).collect();
    assert!(collect_results(&mut flow, count).await == expected);
}
