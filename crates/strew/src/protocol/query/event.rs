//! The link's events, as inputs of a query.

use strew_wire::{Event, LinkError, NodeId, Peer, message::Answer};

use super::request::RequestId;

pub(crate) enum QueryEvent {
    /// A response from this peer is overdue.
    Slow(NodeId),
    Response {
        id: RequestId,
        answer: Box<Answer>,
        /// The closer nodes that `answer` names.
        peers: Vec<Peer>,
        /// Whether it is the whole response, or the last part of a series.
        is_last: bool,
    },
    Error(RequestId, LinkError),
}

impl QueryEvent {
    /// Decoding copies values and parses ENRs, so it is separate from the handling of the event.
    pub(crate) fn decode(event: Event<RequestId>) -> Self {
        let (id, result, is_last) = match event {
            Event::Slow(peer) => return Self::Slow(peer),
            Event::Partial(id, part) => (id, Ok(part), false),
            Event::Done(id, result) => (id, result, true),
        };
        match result.and_then(|bytes| Answer::decode(&bytes).ok_or(LinkError::Malformed)) {
            Ok(answer) => {
                let records = answer.get_closer_nodes().into_iter().flat_map(|c| &c.records);
                let peers = records.filter_map(|record| Peer::parse(record).ok()).collect();
                Self::Response { id, answer: Box::new(answer), peers, is_last }
            }
            Err(error) => Self::Error(id, error),
        }
    }
}
