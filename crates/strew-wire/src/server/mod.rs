//! The responder's side of the link: receives frames, runs the [`Service`] and sends the responses.
//!
//! Most frames only push a request part or pull a response part, and are handled inline by the
//! caller. Complete requests and other slow work are queued for the server's task.

mod assembly;
mod response;
mod table;

use std::sync::Arc;

use assembly::RequestPart;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
pub use response::Response;
use smallvec::SmallVec;
use table::{BUSY_RETRY_DELAY, ExchangeId, Job, Table};
use tokio::{
    sync::{Notify, mpsc},
    time::sleep_until,
};

use crate::{
    clock::now,
    id::NodeId,
    packet::{Frame, Open, Pull, Reason, Refusal, Reply},
    peer::Peer,
    transport::{Inbound, Responder},
    utp::Tunnel,
};

/// The maximum number of frames and requests queued for the server's task.
const BACKLOG_CAPACITY: usize = 1024;

/// Serves requests. A request can arrive twice, so serving it must be idempotent.
pub trait Service: Send + Sync + 'static {
    /// Decides whether to accept a request of up to `bytes` bytes, when its first part arrives.
    /// Runs in the host's event loop, and must not block or call the link.
    fn admit(&self, _from: &NodeId, _bytes: usize) -> Result<(), Refusal> {
        Ok(())
    }

    /// Whether the link may send to the address in an ENR that a requester supplied as its own.
    fn may_dial(&self, _peer: &Peer) -> bool {
        true
    }

    /// Serves one complete request. `from` is the id that the sender claims, and is unverified.
    fn serve(
        self: Arc<Self>,
        from: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>>;
}

pub(crate) struct Server {
    service: Arc<dyn Service>,
    tunnel: Tunnel,
    table: Mutex<Table<Responder>>,
    backlog: mpsc::Sender<Work>,
    /// Signals that there may be exchanges to expire.
    has_exchanges: Notify,
}

enum Work {
    Serve(Job),
    Frame(NodeId, Frame, Responder),
}

impl Server {
    /// Returns a server and the future of its task.
    pub(crate) fn new(
        service: Arc<dyn Service>,
        tunnel: Tunnel,
    ) -> (Arc<Self>, impl Future<Output = ()>) {
        let ((backlog, work), table) = (mpsc::channel(BACKLOG_CAPACITY), Mutex::default());
        let server =
            Arc::new(Self { service, tunnel, table, backlog, has_exchanges: Notify::new() });
        (server.clone(), async move {
            tokio::join!(server.process_backlog(work), server.expire_exchanges());
        })
    }

    pub(crate) fn handle_frame(&self, Inbound { from, body, respond, .. }: Inbound) {
        if self.backlog.is_closed() {
            return;
        }
        let frame = match Frame::decode(&body) {
            Ok(frame) => frame,
            Err(refusal) => return respond(Reply::Refused(refusal).encode()),
        };
        // Handle inline only if the backlog is empty, so that a pull is not processed before its
        // request.
        let can_handle_inline = self.backlog.capacity() == BACKLOG_CAPACITY
            && self.table.try_lock().is_some_and(|table| table.has_capacity_for(&from));
        let work = match frame {
            Frame::Push(push) if can_handle_inline => {
                self.handle_part(from, push.try_into(), respond).map(Work::Serve)
            }
            Frame::Pull(pull) if can_handle_inline => return self.handle_pull(from, pull, respond),
            frame => Some(Work::Frame(from, frame, respond)),
        };
        if let Some(Err(send_error)) = work.map(|work| self.backlog.try_send(work)) {
            match send_error.into_inner() {
                Work::Serve(job) => {
                    self.handle_served(job.exchange, Err(Refusal::busy(BUSY_RETRY_DELAY)))
                }
                Work::Frame(.., respond) => {
                    respond(Reply::Refused(Refusal::busy(BUSY_RETRY_DELAY)).encode())
                }
            }
        }
    }

    async fn process_backlog(&self, mut backlog: mpsc::Receiver<Work>) {
        let (mut jobs, mut streams) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            let mut job = None;
            tokio::select! {
                biased;
                Some((exchange, result)) = jobs.next() => self.handle_served(exchange, result),
                Some(()) = streams.next() => {}
                Some(work) = backlog.recv() => match work {
                    Work::Serve(whole) => job = Some(whole),
                    Work::Frame(from, Frame::Push(push), respond) => job = self.handle_part(from, push.try_into(), respond),
                    Work::Frame(from, Frame::Parity(parity), respond) => job = self.handle_part(from, parity.try_into(), respond),
                    Work::Frame(from, Frame::Pull(pull), respond) => self.handle_pull(from, pull, respond),
                    Work::Frame(from, Frame::Open(open), respond) => {
                        streams.extend(self.handle_open(from, open, respond));
                    }
                },
            }
            if let Some(Job { exchange, request }) = job {
                // Most requests complete on the first poll, and need no entry in `jobs`.
                let mut response_future = self.service.clone().serve(exchange.0, request);
                match (&mut response_future).now_or_never() {
                    Some(result) => self.handle_served(exchange, result),
                    None => jobs.push(response_future.map(move |result| (exchange, result))),
                }
            }
        }
    }

    async fn expire_exchanges(&self) {
        loop {
            self.has_exchanges.notified().await;
            // The table is checked only after a sleep, which limits the wakeups of a busy server.
            let mut expiry = Some(now() + table::IDLE_TIMEOUT);
            while let Some(time) = expiry {
                sleep_until(time.into()).await;
                expiry = self.with_table(|table| {
                    table.handle_timeout(now());
                    table.poll_timeout()
                });
            }
        }
    }

    /// Returns the request if `part` completes it.
    fn handle_part(
        &self,
        from: NodeId,
        part: Result<RequestPart, Reason>,
        respond: Responder,
    ) -> Option<Job> {
        let part = match part {
            Ok(part) => part,
            Err(reason) => {
                respond(Reply::Refused(reason.into()).encode());
                return None;
            }
        };
        let admit = |bytes| {
            self.has_exchanges.notify_one();
            self.service.admit(&from, bytes)
        };
        self.with_table(|table| {
            table.handle_part(from, part, respond, admit, now());
            table.poll_job()
        })
    }

    fn handle_pull(&self, from: NodeId, Pull { id, index }: Pull, respond: Responder) {
        self.with_table(|table| table.reply_with_part((from, id), Some(index), respond, now()));
    }

    /// Starts the offered stream, or else replies with the first slice of the response.
    fn handle_open(
        &self,
        from: NodeId,
        Open { id, record }: Open,
        respond: Responder,
    ) -> Option<BoxFuture<'static, ()>> {
        let to = Peer::parse(&record).ok();
        let to = to.filter(|peer| *peer.id() == from && self.service.may_dial(peer));
        let offer = self.with_table(|table| table.get_stream_response(&(from, id), now())).zip(to);
        let stream = offer.and_then(|(message, to)| self.tunnel.send_stream(to, id, message));
        match stream {
            Some(_) => respond(Reply::Received(0).encode()),
            None => self.handle_pull(from, Pull { id, index: 0 }, respond),
        }
        stream
    }

    fn handle_served(&self, exchange: ExchangeId, result: Result<Response, Refusal>) {
        self.with_table(|table| table.handle_served(exchange, result, now()));
    }

    /// Applies `update` to the table, and sends the resulting replies after releasing the lock.
    fn with_table<T>(&self, update: impl FnOnce(&mut Table<Responder>) -> T) -> T {
        let mut table = self.table.lock();
        let result = update(&mut table);
        let replies: SmallVec<_, 1> = std::iter::from_fn(|| table.poll_reply()).collect();
        drop(table);
        replies.into_iter().for_each(|(respond, reply)| respond(reply.encode()));
        result
    }
}
