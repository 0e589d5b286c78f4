//! The requests of one operation, which the link schedules as a unit.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use foldhash::HashMap;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::mpsc;

use super::{
    Link, LinkError, Tag,
    exchange::{Exchange, FrameId, Step},
    path::{FlowId, PacketId},
    scheduler::SchedulerEvent,
};
use crate::{
    NodeId, Peer, Refusal, Response,
    budget::{MAX_MESSAGE, REQUEST_CHUNK},
    clock,
    packet::Reason,
};

/// The maximum number of restarts of an exchange whose state the responder has lost.
const MAX_RESTARTS: u8 = 8;

/// An event on the requests of a [`Flow`].
#[derive(Debug, PartialEq, Eq)]
pub enum Event<T> {
    /// A reply from this peer is overdue. The link keeps retransmitting, but the caller may want to
    /// query another peer in parallel.
    Slow(NodeId),
    /// A message of a series, other than the last.
    Partial(T, Bytes),
    /// The response, or the last message of a series. Every request ends with exactly one `Done`.
    Done(T, Result<Bytes, LinkError>),
}

/// Sends requests labelled with a `T`, and reports their results as [`Event`]s.
///
/// Flows share the link's capacity equally. Dropping a flow cancels its requests.
pub struct Flow<T> {
    link: Link,
    id: FlowId,
    scheduler_events: mpsc::UnboundedReceiver<SchedulerEvent<Tag>>,
    calls: HashMap<u32, Call<T>>,
    /// Responses that bypass the scheduler: local ones and uTP streams.
    out_of_band_responses: FuturesUnordered<BoxFuture<'static, (u32, OutOfBandResponse)>>,
    events: VecDeque<Event<T>>,
    frame_queue: Vec<FrameId>,
    undelivered: usize,
    uses_parity: bool,
}

impl<T> fmt::Debug for Flow<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Flow").field("request_count", &self.calls.len()).finish_non_exhaustive()
    }
}

enum OutOfBandResponse {
    /// From the local service.
    Local(Result<Response, Refusal>),
    Streamed(Option<Bytes>),
}

struct Call<T> {
    label: T,
    to: Peer,
    exchange: Exchange,
    packets: Vec<PacketId>,
    reply_count: usize,
    restart_count: u8,
}

impl<T: Clone> Flow<T> {
    pub(super) fn new(link: Link) -> Self {
        let (id, scheduler_events) = link.0.state.lock().open_flow();
        Self {
            link,
            id,
            scheduler_events,
            calls: HashMap::default(),
            out_of_band_responses: FuturesUnordered::new(),
            events: VecDeque::new(),
            frame_queue: Vec::new(),
            undelivered: 0,
            uses_parity: false,
        }
    }

    /// Adds parity packets to requests while the link loses packets, so that their receivers need not
    /// wait for a retransmission. Every peer of this flow must support [`Parity::VERSION`](crate::packet::Parity::VERSION).
    pub fn with_parity(mut self) -> Self {
        self.uses_parity = true;
        self
    }

    /// Queues a request. `expected_size` is the estimated size of the response in bytes: that many
    /// parts are pulled immediately, which saves a round trip. Requests to the local node bypass
    /// the network.
    pub fn send(&mut self, label: T, to: &Peer, request: impl Into<Bytes>, expected_size: usize) {
        self.send_long_poll(label, to, request.into(), expected_size, Duration::ZERO);
    }

    /// As [`Self::send`], for a request whose responder may wait up to `max_delay` before it
    /// responds. That time counts as neither loss nor congestion.
    pub fn send_long_poll(
        &mut self,
        label: T,
        to: &Peer,
        request: Bytes,
        expected_size: usize,
        max_delay: Duration,
    ) {
        if request.len() > MAX_MESSAGE {
            let refusal = LinkError::Refused(Reason::TooLarge.into());
            self.events.push_back(Event::Done(label, Err(refusal)));
        } else if !to.verify() {
            self.events.push_back(Event::Done(label, Err(LinkError::Forged)));
        } else {
            self.start_call(label, to.clone(), request, expected_size, max_delay, 0);
        }
    }

    /// Schedules the next run of this flow's packets to `peer` before all other queued packets.
    pub fn prioritize_peer(&self, peer: &NodeId) {
        self.link.0.state.lock().scheduler.prioritize_queue(self.id, *peer);
    }

    /// The number of this flow's packets that have no reply yet.
    pub fn count_undelivered(&self) -> usize {
        self.undelivered
    }

    /// Waits for the next event. Never resolves while no request is pending. Cancel-safe.
    pub async fn next(&mut self) -> Event<T> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    /// Returns the next event if one is ready.
    pub fn try_next(&mut self) -> Option<Event<T>> {
        while self.events.is_empty() {
            let scheduler_event = self.scheduler_events.try_recv().ok()?;
            self.handle_scheduler_event(scheduler_event);
        }
        self.events.pop_front()
    }

    /// Polls for the next event, as [`Self::next`] does.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Event<T>> {
        loop {
            if let Some(event) = self.events.pop_front() {
                return Poll::Ready(event);
            }
            if let Poll::Ready(Some((id, response))) =
                self.out_of_band_responses.poll_next_unpin(cx)
            {
                match response {
                    OutOfBandResponse::Local(result) => {
                        self.handle_local_response(id, result.map_err(LinkError::Refused))
                    }
                    OutOfBandResponse::Streamed(Some(message)) => {
                        self.apply_step(id, Step::Done(Ok(message)))
                    }
                    // Fall back to pulls, which need no requests from the responder to this node.
                    OutOfBandResponse::Streamed(None) => self.send_frame(id, FrameId::Pull(0)),
                }
                continue;
            }
            match std::task::ready!(self.scheduler_events.poll_recv(cx)) {
                Some(scheduler_event) => self.handle_scheduler_event(scheduler_event),
                None => match self.calls.keys().next() {
                    Some(&id) => self.apply_step(id, Step::Done(Err(LinkError::Stopped))),
                    None => return Poll::Pending,
                },
            }
        }
    }

    fn start_call(
        &mut self,
        label: T,
        to: Peer,
        request: Bytes,
        expected_size: usize,
        max_delay: Duration,
        restart_count: u8,
    ) {
        let shared = &self.link.0;
        let id = shared.allocate_exchange_id();
        let parity_count = match self.uses_parity {
            true => shared
                .state
                .lock()
                .scheduler
                .count_parity_packets(request.len().div_ceil(REQUEST_CHUNK), clock::now()),
            false => 0,
        };
        let exchange = Exchange::new(
            request.clone(),
            parity_count,
            expected_size,
            max_delay,
            &mut self.frame_queue,
        );
        if *to.id() == shared.local_id {
            self.frame_queue.clear();
            let response_future = shared.service.clone().serve(shared.local_id, request);
            self.out_of_band_responses
                .push(response_future.map(move |r| (id, OutOfBandResponse::Local(r))).boxed());
        }
        self.calls.insert(
            id,
            Call { label, to, exchange, packets: Vec::new(), reply_count: 0, restart_count },
        );
        self.send_queued_frames(id);
    }

    fn send_frame(&mut self, id: u32, frame_id: FrameId) {
        if self.calls.contains_key(&id) {
            self.frame_queue.push(frame_id);
            self.send_queued_frames(id);
        }
    }

    fn send_queued_frames(&mut self, id: u32) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        if self.frame_queue.is_empty() {
            return;
        }
        let encode_frame = |frame_id| {
            (
                frame_id,
                call.exchange
                    .build_frame(id, frame_id, || self.link.0.dialer.transport.local())
                    .encode(),
            )
        };
        let bodies: Vec<_> = self.frame_queue.drain(..).map(encode_frame).collect();
        self.undelivered += bodies.len();
        let mut state = self.link.0.state.lock();
        for (frame_id, body) in bodies {
            let response_hint = call.exchange.get_response_hint(frame_id);
            call.packets.push(state.scheduler.enqueue_packet(
                self.id,
                &call.to,
                (id, frame_id),
                body,
                response_hint,
            ));
        }
        drop(state);
        self.link.0.wake.notify_one();
    }

    fn handle_scheduler_event(&mut self, scheduler_event: SchedulerEvent<Tag>) {
        match scheduler_event {
            SchedulerEvent::Slow(peer) => self.events.push_back(Event::Slow(peer)),
            SchedulerEvent::Done((id, frame_id), result) => {
                let Some(call) = self.calls.get_mut(&id) else { return };
                call.reply_count += 1;
                self.undelivered -= 1;
                let step = match result {
                    Ok(reply) => call.exchange.handle_reply(frame_id, reply, &mut self.frame_queue),
                    Err(error) => Step::Done(Err(error)),
                };
                self.send_queued_frames(id);
                self.apply_step(id, step);
            }
        }
    }

    fn handle_local_response(&mut self, id: u32, result: Result<Response, LinkError>) {
        let last = result.map(|response| {
            let mut parts = response.into_messages();
            let last = parts.pop().unwrap_or_default();
            parts.into_iter().for_each(|part| self.apply_step(id, Step::Partial(part)));
            last
        });
        self.apply_step(id, Step::Done(last));
    }

    fn apply_step(&mut self, id: u32, step: Step) {
        match step {
            Step::Wait => {}
            Step::Partial(part) => {
                let label = self.calls.get(&id).map(|call| call.label.clone());
                self.events.extend(label.map(|label| Event::Partial(label, part)));
            }
            Step::Done(result) => {
                let label = self.remove_call(id).map(|call| call.label);
                self.events.extend(label.map(|label| Event::Done(label, result)));
            }
            Step::Stream(len) => {
                let Some(call) = self.calls.get(&id) else { return };
                let Some(stream) = self.link.0.tunnel.receive_stream(&call.to, id, len) else {
                    return self.send_frame(id, FrameId::Pull(0));
                };
                self.out_of_band_responses.push(
                    stream.map(move |message| (id, OutOfBandResponse::Streamed(message))).boxed(),
                );
                self.send_frame(id, FrameId::Open);
            }
            Step::Restart => match self.remove_call(id) {
                Some(Call { label, to, exchange, restart_count, .. })
                    if restart_count < MAX_RESTARTS =>
                {
                    let (max_delay, request) = (exchange.max_delay, exchange.into_request());
                    self.start_call(label, to, request, 0, max_delay, restart_count + 1);
                }
                Some(Call { label, .. }) => {
                    let error = LinkError::Refused(Reason::UnknownExchange.into());
                    self.events.push_back(Event::Done(label, Err(error)));
                }
                None => {}
            },
        }
    }

    fn remove_call(&mut self, id: u32) -> Option<Call<T>> {
        let mut call = self.calls.remove(&id)?;
        if call.packets.len() > call.reply_count {
            self.undelivered -= call.packets.len() - call.reply_count;
            self.link.0.state.lock().scheduler.cancel_packets(call.packets.drain(..));
        }
        Some(call)
    }
}

impl Flow<()> {
    /// Waits for the response to the only request, or for the last message of its series.
    pub async fn wait_for_response(mut self) -> Result<Bytes, LinkError> {
        loop {
            if let Event::Done((), result) = self.next().await {
                return result;
            }
        }
    }
}

impl<T> Drop for Flow<T> {
    fn drop(&mut self) {
        let mut state = self.link.0.state.lock();
        state.flows.remove(&self.id);
        state.scheduler.cancel_packets(self.calls.drain().flat_map(|(_, call)| call.packets));
    }
}
