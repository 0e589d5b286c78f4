//! The link's flows, one per running query, as one source of events.

use std::{
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use foldhash::HashMap;
use strew_wire::{Flow, Link, LinkEstimate, NodeId, Peer};
use tokio::sync::mpsc;

use crate::protocol::{
    environment::{LinkStatus, OperationId},
    query::{QueryEvent, RequestId, Transmit},
};

/// The maximum number of events that are collected before they are passed to the state.
const MAX_EVENTS: usize = 256;

pub(super) struct Flows {
    link: Link,
    flows: HashMap<OperationId, OpenFlow>,
    /// The flows that may have an event. Only these are polled, since thousands can be open.
    woken: (mpsc::UnboundedSender<OperationId>, mpsc::UnboundedReceiver<OperationId>),
}

struct OpenFlow {
    flow: Flow<RequestId>,
    waker: Waker,
    /// Whether a request has been sent since the flow was last polled.
    has_new_requests: bool,
}

struct FlowWaker(OperationId, mpsc::UnboundedSender<OperationId>);

impl Wake for FlowWaker {
    fn wake(self: Arc<Self>) {
        // The send fails only if the driver task has ended.
        _ = self.1.send(self.0);
    }
}

impl Flows {
    pub(super) fn new(link: Link) -> Self {
        Self { link, flows: HashMap::default(), woken: mpsc::unbounded_channel() }
    }

    pub(super) fn send_request(&mut self, id: OperationId, transmit: Transmit) {
        let open = self.flows.entry(id).or_insert_with(|| OpenFlow {
            flow: self.link.open_flow(),
            waker: Waker::from(Arc::new(FlowWaker(id, self.woken.0.clone()))),
            has_new_requests: false,
        });
        // A request can end without a packet, so the flow must be polled after a send.
        if !std::mem::replace(&mut open.has_new_requests, true) {
            open.waker.wake_by_ref();
        }
        let Transmit { id, to, request, expected_size, max_delay, has_priority } = transmit;
        open.flow.send_long_poll(id, &to, request.encode().into(), expected_size, max_delay);
        if has_priority {
            open.flow.prioritize_peer(to.id());
        }
    }

    pub(super) fn close_flow(&mut self, id: OperationId) {
        self.flows.remove(&id);
    }

    /// Appends the events that are ready, and returns `Poll::Pending` if there are none.
    pub(super) fn poll_events(
        &mut self,
        cx: &mut Context,
        events: &mut Vec<(OperationId, QueryEvent)>,
    ) -> Poll<()> {
        while events.len() < MAX_EVENTS
            && let Poll::Ready(Some(id)) = self.woken.1.poll_recv(cx)
        {
            let Some(OpenFlow { flow, waker, has_new_requests }) = self.flows.get_mut(&id) else {
                continue;
            };
            *has_new_requests = false;
            while let Poll::Ready(event) = flow.poll_next(&mut Context::from_waker(waker)) {
                events.push((id, QueryEvent::decode(event)));
                if events.len() == MAX_EVENTS {
                    waker.wake_by_ref();
                    break;
                }
            }
        }
        if events.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl LinkStatus for Flows {
    fn get_local_peer(&self) -> Peer {
        self.link.transport().local()
    }

    fn is_open(&self, peer: &NodeId) -> bool {
        self.link.is_open(peer)
    }

    fn get_base_rtt(&self, peer: &NodeId) -> Option<Duration> {
        self.link.get_base_rtt(peer)
    }

    fn get_handshake_payload_limit(&self) -> usize {
        self.link.get_handshake_payload_limit()
    }

    fn estimate_capacity(&self) -> LinkEstimate {
        self.link.estimate_capacity()
    }

    fn count_undelivered(&self, operation: OperationId) -> usize {
        self.flows.get(&operation).map_or(0, |open| open.flow.count_undelivered())
    }
}
