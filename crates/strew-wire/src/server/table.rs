//! The state of inbound exchanges. No I/O.
//!
//! The declared size of an exchange is reserved when its first part arrives, so an admitted
//! exchange can complete. A multi-part response is retained after it has been pulled, in case a
//! reply was lost, but can be evicted for new exchanges.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashMap;
use hashlink::LinkedHashMap;

use super::{
    assembly::{Assembly, RequestPart},
    response::Response,
};
use crate::{
    budget::{MAX_MESSAGE, REQUEST_CHUNK, RESPONSE_CHUNK},
    id::NodeId,
    octets::Octets,
    packet::{Part, Reason, Refusal, Reply},
};

/// The retry delay in a `Busy` refusal when the backlog or the table is full.
pub(super) const BUSY_RETRY_DELAY: Duration = Duration::from_millis(50);

const MAX_BYTES: usize = 64 << 20;
const MAX_BYTES_PER_PEER: usize = 8 << 20;

/// Bytes reserved per exchange in addition to its size. This also bounds the number of exchanges.
const EXCHANGE_OVERHEAD: usize = 2048;

/// An exchange that receives no frame for this long is removed.
pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// An exchange that receives no frame for this long is evictable even if it is incomplete.
const EVICTION_TIMEOUT: Duration = Duration::from_secs(2);

/// discv5 may time out a frame whose reply takes longer than this. Later frames therefore get a
/// `Busy` refusal, which shows that this node is alive, and the response is retained for the retry.
const MAX_REPLY_DELAY: Duration = Duration::from_millis(400);

/// The maximum number of frames that wait for one response.
const MAX_WAITING_FRAMES: usize = 64;

/// One-packet responses to multi-part requests that are kept for retransmission.
const MAX_COMPLETED: usize = 8192;

pub(super) type ExchangeId = (NodeId, u32);

/// A reassembled request for the service.
pub(super) struct Job {
    pub(super) exchange: ExchangeId,
    pub(super) request: Bytes,
}

/// `R` is the handle that sends the reply to one frame.
pub(super) struct Table<R> {
    /// Least recently used first.
    exchanges: LinkedHashMap<ExchangeId, Exchange<R>>,
    /// The single reply to each recent multi-part request, and its creation time. Oldest first.
    completed: LinkedHashMap<ExchangeId, (Reply, Instant)>,
    bytes: usize,
    bytes_by_peer: HashMap<NodeId, usize>,
    job: Option<Job>,
    replies: VecDeque<(R, Reply)>,
}

struct Exchange<R> {
    stage: Stage<R>,
    reserved_bytes: usize,
    last_used_at: Instant,
}

enum Stage<R> {
    Receiving(Assembly),
    /// The service is running. `waiting_frames` has each frame's handle and requested part index.
    Serving {
        started_at: Instant,
        is_multi_part: bool,
        waiting_frames: Vec<(R, Option<u16>)>,
    },
    Responded {
        response: Response,
        unsent: Vec<bool>,
    },
}

impl<R> Default for Table<R> {
    fn default() -> Self {
        Self {
            exchanges: LinkedHashMap::new(),
            completed: LinkedHashMap::new(),
            bytes: 0,
            bytes_by_peer: HashMap::default(),
            job: None,
            replies: VecDeque::new(),
        }
    }
}

impl<R> Table<R> {
    /// The request that the last frame completed.
    pub(super) fn poll_job(&mut self) -> Option<Job> {
        self.job.take()
    }

    pub(super) fn poll_reply(&mut self) -> Option<(R, Reply)> {
        self.replies.pop_front()
    }

    /// Whether a request of the maximum size from `peer` fits without an eviction.
    pub(super) fn has_capacity_for(&self, peer: &NodeId) -> bool {
        let (peer_bytes, max_reserved_bytes) =
            (self.bytes_by_peer.get(peer).unwrap_or(&0), MAX_MESSAGE + EXCHANGE_OVERHEAD);
        peer_bytes + max_reserved_bytes <= MAX_BYTES_PER_PEER
            && self.bytes + max_reserved_bytes <= MAX_BYTES
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let oldest_exchange = self.exchanges.front().map(|(_, exchange)| exchange.last_used_at);
        let oldest_reply = self.completed.front().map(|(_, (_, time))| *time);
        oldest_exchange.into_iter().chain(oldest_reply).min().map(|time| time + IDLE_TIMEOUT)
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        while self.completed.front().is_some_and(|(_, (_, time))| *time + IDLE_TIMEOUT <= now) {
            self.completed.pop_front();
        }
        if self.completed.is_empty() {
            self.completed = LinkedHashMap::new();
        }
        while let Some((&id, exchange)) = self.exchanges.front()
            && exchange.last_used_at + IDLE_TIMEOUT <= now
        {
            if matches!(exchange.stage, Stage::Serving { .. }) {
                // The service still holds the request, so its bytes remain reserved.
                self.touch_exchange(&id, now);
            } else {
                self.remove_exchange(&id);
            }
        }
    }

    pub(super) fn handle_part(
        &mut self,
        from: NodeId,
        part: RequestPart,
        responder: R,
        admit: impl FnOnce(usize) -> Result<(), Refusal>,
        now: Instant,
    ) {
        let RequestPart { id, index, total, ref chunk, .. } = part;
        let id = (from, id);
        if total == 1 && chunk.is_empty() {
            let empty = Part { index: 0, total: 1, chunk: Octets::default() };
            return self.replies.push_back((responder, Reply::Slice(empty)));
        }
        if total > 1
            && let Some((reply, _)) = self.completed.get(&id)
        {
            return self.replies.push_back((responder, reply.clone()));
        }
        if !self.exchanges.contains_key(&id) {
            let stage = Stage::Receiving(Assembly::new(total));
            let size = if total == 1 { chunk.len() } else { usize::from(total) * REQUEST_CHUNK };
            if let Err(refusal) = admit(size) {
                return self.queue_refusal(responder, refusal);
            }
            if !self.try_insert_exchange(id, stage, size, now) {
                return self.queue_refusal(responder, Refusal::busy(BUSY_RETRY_DELAY));
            }
        }
        let Some(stage) = self.touch_exchange(&id, now) else { return };
        let Stage::Receiving(assembly) = stage else {
            return self.reply_with_part(id, None, responder, now);
        };
        let request = match assembly.insert_part(part) {
            Ok(Some(request)) => request,
            Ok(None) => return self.replies.push_back((responder, Reply::Received(index))),
            Err(reason) => return self.queue_refusal(responder, reason),
        };
        *stage = Stage::Serving {
            started_at: now,
            is_multi_part: total > 1,
            waiting_frames: vec![(responder, None)],
        };
        self.job = Some(Job { exchange: id, request });
    }

    /// Returns the response if it was offered as a stream.
    pub(super) fn get_stream_response(&mut self, id: &ExchangeId, now: Instant) -> Option<Bytes> {
        match self.touch_exchange(id, now)? {
            Stage::Responded { response: Response::Stream(message), .. } => Some(message.clone()),
            _ => None,
        }
    }

    /// Replies with part `index` of the response once it is available. `None` requests the initial
    /// reply: part 0 or a stream offer.
    pub(super) fn reply_with_part(
        &mut self,
        id: ExchangeId,
        index: Option<u16>,
        responder: R,
        now: Instant,
    ) {
        let reply = match self.touch_exchange(&id, now) {
            None | Some(Stage::Receiving(_)) => Reply::Refused(Reason::UnknownExchange.into()),
            Some(Stage::Serving { started_at, waiting_frames, .. })
                if waiting_frames.len() < MAX_WAITING_FRAMES
                    && now < *started_at + MAX_REPLY_DELAY =>
            {
                return waiting_frames.push((responder, index));
            }
            Some(Stage::Serving { .. }) => Reply::Refused(Refusal::busy(MAX_REPLY_DELAY / 2)),
            Some(Stage::Responded { response, unsent }) => {
                unsent
                    .get_mut(usize::from(index.unwrap_or(0)))
                    .into_iter()
                    .for_each(|unsent| *unsent = false);
                build_reply(response, index)
            }
        };
        self.replies.push_back((responder, reply));
    }

    pub(super) fn handle_served(
        &mut self,
        id: ExchangeId,
        result: Result<Response, Refusal>,
        now: Instant,
    ) {
        let Some(Stage::Serving { started_at, is_multi_part, waiting_frames }) =
            self.remove_exchange(&id)
        else {
            return;
        };
        let refusal = match result.and_then(measure_response) {
            Ok((response, 1, _)) if now < started_at + MAX_REPLY_DELAY => {
                if is_multi_part {
                    self.cache_reply(id, build_reply(&response, None), now);
                }
                let replies = waiting_frames
                    .into_iter()
                    .map(|(responder, index)| (responder, build_reply(&response, index)));
                return self.replies.extend(replies);
            }
            Ok((response, part_count, size)) => {
                if self.try_insert_exchange(
                    id,
                    Stage::Responded { response, unsent: vec![true; part_count] },
                    size,
                    now,
                ) {
                    return waiting_frames.into_iter().for_each(|(responder, index)| {
                        self.reply_with_part(id, index, responder, now)
                    });
                }
                Refusal::busy(BUSY_RETRY_DELAY)
            }
            Err(refusal) => refusal,
        };
        if is_multi_part && !matches!(refusal, Refusal::Busy(_)) {
            self.cache_reply(id, Reply::Refused(refusal), now);
        }
        waiting_frames
            .into_iter()
            .for_each(|(responder, _)| self.queue_refusal(responder, refusal));
    }

    /// If the reply is lost, the requester retransmits one part. Without the reply, that part would
    /// start a new exchange, and the whole request would have to be sent again.
    fn cache_reply(&mut self, id: ExchangeId, reply: Reply, now: Instant) {
        if self.completed.len() >= MAX_COMPLETED {
            self.completed.pop_front();
        }
        self.completed.insert(id, (reply, now));
    }

    fn queue_refusal(&mut self, responder: R, refusal: impl Into<Refusal>) {
        self.replies.push_back((responder, Reply::Refused(refusal.into())));
    }

    fn touch_exchange(&mut self, id: &ExchangeId, now: Instant) -> Option<&mut Stage<R>> {
        let exchange = self.exchanges.to_back(id)?;
        exchange.last_used_at = now;
        Some(&mut exchange.stage)
    }

    fn try_insert_exchange(
        &mut self,
        id: ExchangeId,
        stage: Stage<R>,
        size: usize,
        now: Instant,
    ) -> bool {
        let (peer, reserved_bytes) = (id.0, size + EXCHANGE_OVERHEAD);
        loop {
            let peer_bytes = self.bytes_by_peer.get(&peer).copied().unwrap_or(0);
            let peer_is_full = peer_bytes + reserved_bytes > MAX_BYTES_PER_PEER;
            if !peer_is_full && self.bytes + reserved_bytes <= MAX_BYTES {
                break;
            }
            let eviction_candidate = self.exchanges.iter().find(|((owner, _), exchange)| {
                (!peer_is_full || *owner == peer) && exchange.is_evictable(now)
            });
            let Some(eviction_candidate) = eviction_candidate.map(|(id, _)| *id).or_else(|| {
                self.find_eviction_candidate(peer_bytes + reserved_bytes).filter(|_| !peer_is_full)
            }) else {
                return false;
            };
            self.remove_exchange(&eviction_candidate);
        }
        self.bytes += reserved_bytes;
        *self.bytes_by_peer.entry(peer).or_default() += reserved_bytes;
        self.exchanges.insert(id, Exchange { stage, reserved_bytes, last_used_at: now });
        true
    }

    /// Returns an exchange of the peer with the most reserved bytes, if that peer has more than
    /// twice `requester_bytes`. So peers that start large messages and never complete them cannot
    /// starve other peers.
    fn find_eviction_candidate(&self, requester_bytes: usize) -> Option<ExchangeId> {
        let (largest_peer, _) = self
            .bytes_by_peer
            .iter()
            .max_by_key(|(_, bytes)| **bytes)
            .filter(|(_, bytes)| **bytes > 2 * requester_bytes)?;
        let is_idle = |exchange: &Exchange<R>| !matches!(exchange.stage, Stage::Serving { .. });
        self.exchanges
            .iter()
            .find(|((owner, _), exchange)| owner == largest_peer && is_idle(exchange))
            .map(|(id, _)| *id)
    }

    fn remove_exchange(&mut self, id: &ExchangeId) -> Option<Stage<R>> {
        let Exchange { stage, reserved_bytes, .. } = self.exchanges.remove(id)?;
        self.bytes -= reserved_bytes;
        let peer_bytes = self.bytes_by_peer.get_mut(&id.0)?;
        *peer_bytes -= reserved_bytes;
        if *peer_bytes == 0 {
            self.bytes_by_peer.remove(&id.0);
        }
        Some(stage)
    }
}

impl<R> Exchange<R> {
    fn is_evictable(&self, now: Instant) -> bool {
        let is_inactive = self.last_used_at + EVICTION_TIMEOUT <= now;
        match &self.stage {
            Stage::Receiving(_) => is_inactive,
            Stage::Serving { .. } => false,
            Stage::Responded { unsent, .. } => is_inactive || !unsent.contains(&true),
        }
    }
}

/// Returns `response` with its part count and size, or `TooLarge` if it exceeds `MAX_MESSAGE`.
fn measure_response(response: Response) -> Result<(Response, usize, usize), Refusal> {
    let (part_count, size) = match &response {
        Response::Whole(message) | Response::Stream(message) => {
            (Octets::<RESPONSE_CHUNK>::count_chunks(message.len()), message.len())
        }
        Response::Series(series) => (series.len(), series.len() * RESPONSE_CHUNK),
    };
    if size > MAX_MESSAGE { Err(Reason::TooLarge.into()) } else { Ok((response, part_count, size)) }
}

fn build_reply(response: &Response, requested_index: Option<u16>) -> Reply {
    let index = requested_index.unwrap_or(0);
    let reply = match response {
        Response::Stream(message)
            if requested_index.is_none() && message.len() > RESPONSE_CHUNK =>
        {
            Some(Reply::Stream(message.len() as u32))
        }
        Response::Whole(message) | Response::Stream(message) => {
            let total = Octets::<RESPONSE_CHUNK>::count_chunks(message.len()) as u16;
            let chunk = Octets::get_chunk(message, index);
            (index < total).then_some(Reply::Slice(Part { index, total, chunk }))
        }
        Response::Series(series) => series
            .get(usize::from(index))
            .and_then(|message| Octets::new(message.clone()))
            .map(|chunk| Reply::Series(Part { index, total: series.len() as u16, chunk })),
    };
    reply.unwrap_or(Reply::Refused(Reason::Invalid.into()))
}
