//! The requester's side of one exchange: pushes the request and pulls the response. No I/O.

use std::time::Duration;

use bytes::Bytes;

use super::{LinkError, scheduler::ResponseHint};
use crate::{
    Peer, Refusal,
    budget::{MAX_MESSAGE, PARITY_CHUNK, REQUEST_CHUNK, RESPONSE_CHUNK, RUN},
    message::{Octets, Record, join_chunks},
    packet::{Frame, Open, Parity, Part, Pull, Push, Reason, Reply},
    parity::encode_parity,
};

/// The maximum number of parts that are pulled before the response's part count is known.
const MAX_EARLY_PULLS: usize = 32;

/// Identifies one frame within an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FrameId {
    /// A part of the request, or from its part count on a parity part.
    Push(u16),
    Pull(u16),
    /// A pull that is sent immediately after the request, and may arrive before it.
    EarlyPull(u16),
    Open,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Wait,
    /// A message of a series, other than the last.
    Partial(Bytes),
    Done(Result<Bytes, LinkError>),
    /// The response is offered as a uTP stream of this length in bytes.
    Stream(usize),
    /// The responder has lost its state; only a new exchange can succeed.
    Restart,
}

#[derive(Debug)]
pub(super) struct Exchange {
    request: Bytes,
    parity: Vec<Octets<PARITY_CHUNK>>,
    expected_size: usize,
    /// The time for which the responder may deliberately withhold its response.
    pub(super) max_delay: Duration,
    unacknowledged_count: usize,
    /// For each part of the response, whether a pull for it has been sent.
    pull_sent: Vec<bool>,
    /// Whether the response has been offered as a stream.
    is_stream_offered: bool,
    response: Option<PartialResponse>,
}

#[derive(Debug)]
struct PartialResponse {
    is_series: bool,
    parts: Vec<Option<Bytes>>,
    missing_count: usize,
}

impl Exchange {
    /// Starts an exchange whose response is estimated at `expected_size` bytes, and appends its
    /// initial frames to `frame_queue`.
    pub(super) fn new(
        request: Bytes,
        parity_count: usize,
        expected_size: usize,
        max_delay: Duration,
        frame_queue: &mut Vec<FrameId>,
    ) -> Self {
        let push_count = Octets::<REQUEST_CHUNK>::count_chunks(request.len());
        let part_count = Octets::<RESPONSE_CHUNK>::count_chunks(expected_size).min(MAX_EARLY_PULLS);
        frame_queue.extend((0..(push_count + parity_count) as u16).map(FrameId::Push));
        frame_queue.extend((1..part_count as u16).map(FrameId::EarlyPull));
        let pull_sent = (0..part_count).map(|index| index > 0).collect();
        Self {
            parity: encode_parity(&request, parity_count),
            request,
            expected_size,
            max_delay,
            unacknowledged_count: push_count,
            pull_sent,
            is_stream_offered: false,
            response: None,
        }
    }

    pub(super) fn get_response_hint(&self, frame_id: FrameId) -> ResponseHint {
        let push_count = Octets::<REQUEST_CHUNK>::count_chunks(self.request.len());
        // Any parity part may be the one that completes the request.
        let is_last =
            matches!(frame_id, FrameId::Push(index) if usize::from(index) + 1 >= push_count);
        let size = match frame_id {
            FrameId::Push(_) if is_last => self.expected_size.min(RESPONSE_CHUNK),
            FrameId::Push(_) => 0,
            _ => RESPONSE_CHUNK,
        };
        ResponseHint {
            size: size as u16,
            continues_run: matches!(frame_id, FrameId::Push(index) | FrameId::Pull(index) | FrameId::EarlyPull(index) if !usize::from(index).is_multiple_of(RUN)),
            is_immediate: !is_last && !matches!(frame_id, FrameId::EarlyPull(_)),
            is_large: !matches!(frame_id, FrameId::Push(_))
                || self.expected_size > RESPONSE_CHUNK / 4,
            max_delay_ms: if is_last { self.max_delay.as_millis() as u16 } else { 0 },
            ends_burst: is_last && push_count >= RUN / 4,
        }
    }

    pub(super) fn into_request(self) -> Bytes {
        self.request
    }

    pub(super) fn build_frame(
        &self,
        id: u32,
        frame_id: FrameId,
        get_local_peer: impl FnOnce() -> Peer,
    ) -> Frame {
        match frame_id {
            FrameId::Push(index) => {
                let total = Octets::<REQUEST_CHUNK>::count_chunks(self.request.len()) as u16;
                if let Some(index) = index.checked_sub(total) {
                    let (size, chunk) =
                        (self.request.len() as u16, self.parity[usize::from(index)].clone());
                    return Frame::Parity(Parity { id, size, index: index as u8, chunk });
                }
                Frame::Push(Push {
                    id,
                    index,
                    total,
                    chunk: Octets::get_chunk(&self.request, index),
                })
            }
            FrameId::Pull(index) | FrameId::EarlyPull(index) => Frame::Pull(Pull { id, index }),
            FrameId::Open => Frame::Open(Open {
                id,
                record: Record::new(get_local_peer().record().to_vec()).unwrap_or_default(),
            }),
        }
    }

    /// Processes the reply to `frame_id`, and appends the follow-up frames to `frame_queue`.
    pub(super) fn handle_reply(
        &mut self,
        frame_id: FrameId,
        reply: Reply,
        frame_queue: &mut Vec<FrameId>,
    ) -> Step {
        match (frame_id, reply) {
            (_, Reply::Slice(part)) => self.handle_part(frame_id, part, false, frame_queue),
            (_, Reply::Series(part)) => self.handle_part(frame_id, part, true, frame_queue),
            (FrameId::Push(_), Reply::Stream(len)) if len as usize <= MAX_MESSAGE => {
                if std::mem::replace(&mut self.is_stream_offered, true) {
                    Step::Wait
                } else {
                    Step::Stream(len as usize)
                }
            }
            (FrameId::Open, Reply::Received(_)) => Step::Wait,
            (FrameId::Push(_), Reply::Received(_)) => {
                self.unacknowledged_count -= 1;
                // The part that completes a request never gets `Reply::Received`, so the responder
                // has lost an earlier part.
                if self.unacknowledged_count == 0 { Step::Restart } else { Step::Wait }
            }
            (FrameId::EarlyPull(index), Reply::Refused(_)) => {
                self.pull_sent[usize::from(index)] = false;
                self.pull_missing_parts(frame_queue);
                Step::Wait
            }
            (_, Reply::Refused(Refusal::Other(Reason::UnknownExchange))) => Step::Restart,
            (_, Reply::Refused(refusal)) => Step::Done(Err(LinkError::Refused(refusal))),
            (_, Reply::Received(_) | Reply::Stream(_)) => Step::Done(Err(LinkError::Malformed)),
        }
    }

    fn handle_part(
        &mut self,
        frame_id: FrameId,
        part: Part,
        is_series: bool,
        frame_queue: &mut Vec<FrameId>,
    ) -> Step {
        let requested_index = match frame_id {
            FrameId::Push(_) | FrameId::Open => 0,
            FrameId::Pull(index) | FrameId::EarlyPull(index) => index,
        };
        let (index, total) = (usize::from(part.index), usize::from(part.total));
        // Every slice except the last must have `RESPONSE_CHUNK` bytes, so truncation is detected.
        let has_valid_length =
            is_series || index + 1 == total || part.chunk.len() == RESPONSE_CHUNK;
        let in_bounds =
            index < total && total <= Octets::<RESPONSE_CHUNK>::count_chunks(MAX_MESSAGE);
        if part.index != requested_index || !in_bounds || !has_valid_length {
            return Step::Done(Err(LinkError::Malformed));
        }
        let chunk = Bytes::from(part.chunk);
        if total == 1 {
            return Step::Done(Ok(chunk));
        }
        let is_first = self.response.is_none();
        let response = self.response.get_or_insert_with(|| PartialResponse {
            is_series,
            parts: vec![None; total],
            missing_count: total,
        });
        if (response.is_series, response.parts.len()) != (is_series, total) {
            return Step::Done(Err(LinkError::Malformed));
        }
        if response.parts[index].is_some() {
            return Step::Wait;
        }
        response.parts[index] = Some(chunk.clone());
        response.missing_count -= 1;
        let step = match (response.missing_count, is_series) {
            (0, true) => Step::Done(Ok(chunk)),
            (0, false) => Step::Done(Ok(join_chunks(response.parts.iter().flatten()))),
            (_, true) => Step::Partial(chunk),
            (_, false) => Step::Wait,
        };
        if is_first {
            self.pull_missing_parts(frame_queue);
        }
        step
    }

    fn pull_missing_parts(&mut self, frame_queue: &mut Vec<FrameId>) {
        let Some(response) = &self.response else { return };
        self.pull_sent.resize(self.pull_sent.len().max(response.parts.len()), false);
        // Part 0 is the reply to the request, and needs no pull.
        for (index, part) in response.parts.iter().enumerate().skip(1) {
            if part.is_none() && !std::mem::replace(&mut self.pull_sent[index], true) {
                frame_queue.push(FrameId::Pull(index as u16));
            }
        }
    }
}
