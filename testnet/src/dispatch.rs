//! Dispatches a host's inbound requests to the floor responder, its interceptor or its node.

use std::sync::{Arc, OnceLock, Weak};

use discv5::Event;
use strew::{Inbound, Node};
use strew_sim::Endpoint;
use strew_wire::Discv5Transport;
use tokio::sync::mpsc;

use crate::bare_request::{BARE_RESPONSE, is_bare_request};

/// Consumes a request, or returns it to be passed to the node.
pub(crate) type Interceptor = OnceLock<Box<dyn Fn(Inbound) -> Option<Inbound> + Send + Sync>>;

/// The event loop of a real host.
pub(crate) async fn run_event_loop(
    mut events: mpsc::Receiver<Event>,
    node: Node,
    interceptor: Arc<Interceptor>,
) {
    while let Some(event) = events.recv().await {
        match (event, interceptor.get()) {
            (Event::TalkRequest(request), _) if is_bare_request(request.body()) => {
                _ = request.respond(BARE_RESPONSE.to_vec());
            }
            (Event::TalkRequest(request), Some(intercept)) => {
                let unhandled = Discv5Transport::claim(request).ok().and_then(intercept);
                unhandled.into_iter().for_each(|inbound| node.receive(inbound));
            }
            (event, _) => _ = node.handle_event(event),
        }
    }
}

/// Dispatches the requests of a simulated host. In a large network most nodes are never contacted,
/// so a node starts on its first request.
pub(crate) fn install_listener(
    endpoint: &Endpoint,
    node: impl Fn() -> Option<Node> + Send + Sync + 'static,
    interceptor: Weak<Interceptor>,
) {
    endpoint.listen_with_source(move |inbound, source| {
        if is_bare_request(&inbound.body) {
            return inbound.respond(BARE_RESPONSE.to_vec());
        }
        let unhandled = match interceptor.upgrade().as_deref().and_then(OnceLock::get) {
            Some(intercept) => intercept(inbound),
            None => Some(inbound),
        };
        if let Some((inbound, node)) = unhandled.zip(node()) {
            source.inspect(|source| node.note_socket_address(inbound.from, *source));
            node.receive(inbound);
        }
    });
}
