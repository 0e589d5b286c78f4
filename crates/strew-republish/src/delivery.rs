//! Delivers a batch of records to one receiver, after obtaining its token if necessary. No I/O.

use bytes::Bytes;
use foldhash::HashMap;
use hashlink::LruCache;
use rand::{RngExt, rngs::StdRng};
use strew_wire::{
    Key, LinkError, NodeId, Peer, Refusal,
    message::{
        Answer, Record, Request, positions,
        provider::{BatchStore, Coverage, Grant, Prove, Store, Token},
    },
    packet::Reason,
};

use crate::outbox::Item;

/// The maximum number of cached receiver tokens. An evicted token is requested again.
const MAX_CACHED_TOKENS: usize = 65_536;

pub(crate) struct Batch {
    pub(crate) to: Peer,
    pub(crate) items: Vec<Item>,
    /// One entry per item.
    pub(crate) entries: Vec<(Key, Coverage)>,
}

pub(crate) enum DeliveryStep {
    Send(Peer, Request),
    /// The indices of the accepted items, or the error.
    Done(Batch, Result<Vec<usize>, LinkError>),
}

/// The batches that are in flight, at most one per receiver.
pub(crate) struct Deliveries {
    by_receiver: HashMap<NodeId, Delivery>,
    /// Each receiver's token, and the sequence number of the local ENR that was proven to it.
    tokens: LruCache<NodeId, (Token, u64)>,
    rng: StdRng,
}

struct Delivery {
    batch: Batch,
    local: Peer,
    stage: Stage,
}

enum Stage {
    /// `Prove` is in flight. The receiver sends `Grant` before it responds.
    Proving {
        nonce: Token,
        granted: Option<Token>,
    },
    Storing {
        is_token_cached: bool,
    },
}

impl Deliveries {
    pub(crate) fn new(rng: StdRng) -> Self {
        Self { by_receiver: HashMap::default(), tokens: LruCache::new(MAX_CACHED_TOKENS), rng }
    }

    /// Returns the first request of the delivery.
    pub(crate) fn begin_delivery(&mut self, batch: Batch, local: Peer) -> Request {
        match self.tokens.get(batch.to.id()).copied() {
            Some((token, seq)) if seq == local.seq() => {
                self.send_records(batch, local, token, true)
            }
            _ => self.request_token(batch, local),
        }
    }

    /// Only the receiver of the `Prove` request knows the nonce, so no other peer can inject a
    /// token.
    pub(crate) fn handle_grant(&mut self, from: &NodeId, grant: &Grant) -> Result<(), Refusal> {
        match self.by_receiver.get_mut(from).map(|delivery| &mut delivery.stage) {
            Some(Stage::Proving { nonce, granted }) if *nonce == grant.nonce => {
                *granted = Some(grant.token);
                Ok(())
            }
            _ => Err(Reason::Invalid.into()),
        }
    }

    /// Returns `None` if no batch is in flight to `from`.
    pub(crate) fn handle_response(
        &mut self,
        from: &NodeId,
        response: Result<Bytes, LinkError>,
    ) -> Option<DeliveryStep> {
        let Delivery { batch, local, stage } = self.by_receiver.remove(from)?;
        let to = batch.to.clone();
        Some(match (stage, response) {
            // The receiver has restarted, or has removed this holder.
            (
                Stage::Storing { is_token_cached: true },
                Err(LinkError::Refused(Refusal::Other(Reason::Unproven))),
            ) => DeliveryStep::Send(to, self.request_token(batch, local)),
            (_, Err(error)) => DeliveryStep::Done(batch, Err(error)),
            (Stage::Proving { granted: None, .. }, Ok(_)) => {
                DeliveryStep::Done(batch, Err(LinkError::Malformed))
            }
            (Stage::Proving { granted: Some(token), .. }, Ok(_)) => {
                self.tokens.insert(*from, (token, local.seq()));
                DeliveryStep::Send(to, self.send_records(batch, local, token, false))
            }
            (Stage::Storing { .. }, Ok(response)) => {
                let accepted = match Answer::decode(&response) {
                    Some(Answer::Accepted(bits)) if bits.len() == batch.entries.len() => {
                        Ok(positions(&bits).collect())
                    }
                    _ => Err(LinkError::Malformed),
                };
                DeliveryStep::Done(batch, accepted)
            }
        })
    }

    fn request_token(&mut self, batch: Batch, local: Peer) -> Request {
        let nonce = self.rng.random();
        let record = Record::new(local.record().to_vec()).unwrap_or_default();
        let stage = Stage::Proving { nonce, granted: None };
        self.by_receiver.insert(*batch.to.id(), Delivery { batch, local, stage });
        Request::Prove(Prove { nonce, record })
    }

    fn send_records(
        &mut self,
        batch: Batch,
        local: Peer,
        token: Token,
        is_token_cached: bool,
    ) -> Request {
        let holder = *local.id();
        let request = match &batch.entries[..] {
            [(hash, coverage)] => {
                Request::Store(Store { holder, token, hash: *hash, coverage: coverage.clone() })
            }
            entries => Request::BatchStore(BatchStore::new(holder, token, entries)),
        };
        let stage = Stage::Storing { is_token_cached };
        self.by_receiver.insert(*batch.to.id(), Delivery { batch, local, stage });
        request
    }
}
