//! The provider record state of one node, and its responses to peers. No I/O.

use std::{fmt, time::SystemTime};

use bytes::Bytes;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use strew_wire::{
    Key, LinkError, NodeId, Peer, Refusal,
    message::{
        Answer, CloserNodes, Record, Request, bits, list,
        provider::{
            GetProviders, Grant, Listing, MAX_LISTINGS, MAX_LISTINGS_PER_KEY, Prove, Providers,
            Token,
        },
    },
    packet::Reason,
};

use crate::{
    handler::{Handler, MayPublish},
    publisher::Publisher,
    records::Provider,
    settings::{Settings, SettingsError},
};

/// The records that a node publishes, and those that it holds for others.
pub struct RepublishState {
    /// Announces the node's own records.
    pub publisher: Publisher,
    /// Holds the records of other nodes.
    pub handler: Handler,
    rng: StdRng,
}

impl fmt::Debug for RepublishState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RepublishState")
            .field("publisher", &self.publisher)
            .field("handler", &self.handler)
            .finish_non_exhaustive()
    }
}

/// The next step in serving a request.
#[derive(Debug)]
pub enum ServeStep {
    /// Send this response.
    Respond(Answer),
    /// Send this request to [`PendingProof::holder`], and pass its result to
    /// [`RepublishState::handle_grant_response`].
    SendGrant(Request, PendingProof),
}

/// A token that is being sent to the address in a holder's ENR.
pub struct PendingProof {
    /// The node that has requested the token.
    pub holder: Peer,
    token: Token,
}

impl fmt::Debug for PendingProof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingProof").field("holder", &self.holder).finish_non_exhaustive()
    }
}

impl RepublishState {
    /// `rng` generates tokens, so outside simulations it must be seeded by the operating system.
    pub fn new(
        settings: &Settings,
        may_publish: Option<MayPublish>,
        mut rng: StdRng,
    ) -> Result<Self, SettingsError> {
        Ok(Self {
            publisher: Publisher::new(settings, &mut rng)?,
            handler: Handler::new(settings.limits.clone(), may_publish),
            rng: StdRng::from_rng(&mut rng),
        })
    }

    /// The records of a key that this node holds for others, in random order.
    pub fn list_providers(&mut self, key: &Key, now: SystemTime) -> Vec<Provider> {
        let mut providers = self.handler.get_providers(key, now);
        providers.shuffle(&mut self.rng);
        providers
    }

    /// Serves a provider request. `may_dial` decides whether a token may be sent to a holder, and
    /// `find_closer_nodes` returns the closest nodes for a `GetProviders` request.
    pub fn handle_request(
        &mut self,
        from: &NodeId,
        request: &[u8],
        may_dial: impl FnOnce(&Peer) -> bool,
        find_closer_nodes: impl FnOnce(&GetProviders) -> CloserNodes,
        now: SystemTime,
    ) -> Result<ServeStep, Refusal> {
        self.handler.admit_request(from, now)?;
        let accepted = match Request::decode(request)? {
            Request::Store(single) => self.handler.store_batch(from, &single.into(), now)?,
            Request::BatchStore(batch) => self.handler.store_batch(from, &batch, now)?,
            Request::Prove(prove) => return self.handle_prove(from, prove, may_dial, now),
            Request::Grant(grant) => self.publisher.handle_grant(from, &grant).map(|()| vec![])?,
            Request::GetProviders(get) => {
                let listings = list(self.build_listings(&get.keys, now));
                let providers = Providers { listings, closer: find_closer_nodes(&get) };
                return Ok(ServeStep::Respond(Answer::Providers(providers)));
            }
            _ => return Err(Reason::Unsupported.into()),
        };
        Ok(ServeStep::Respond(Answer::Accepted(bits(accepted.into_iter()))))
    }

    /// Processes the result of [`ServeStep::SendGrant`], and returns the response to `Prove`.
    pub fn handle_grant_response(
        &mut self,
        proof: PendingProof,
        response: Result<Bytes, LinkError>,
        now: SystemTime,
    ) -> Result<Answer, Refusal> {
        response.or(Err(Reason::Unproven))?;
        self.handler.on_proven(proof.holder, proof.token, now);
        Ok(Answer::Accepted(bits(std::iter::empty())))
    }

    fn handle_prove(
        &mut self,
        from: &NodeId,
        Prove { nonce, record }: Prove,
        may_dial: impl FnOnce(&Peer) -> bool,
        now: SystemTime,
    ) -> Result<ServeStep, Refusal> {
        let holder = Peer::parse(&record).ok().filter(|peer| peer.id() == from && peer.verify());
        let holder = holder.ok_or(Reason::Invalid)?;
        if !may_dial(&holder) {
            return Err(Reason::Unproven.into());
        }
        let token = self.handler.issue_token(&holder, now, &mut self.rng)?;
        let grant = Request::Grant(Grant { nonce, token });
        Ok(ServeStep::SendGrant(grant, PendingProof { holder, token }))
    }

    fn build_listings(&mut self, keys: &[Key], now: SystemTime) -> Vec<Listing> {
        let max_per_key = MAX_LISTINGS_PER_KEY.min(MAX_LISTINGS / keys.len().max(1));
        let list_key = |(position, key)| {
            self.list_providers(key, now).into_iter().take(max_per_key).filter_map(
                move |provider| {
                    let record = Record::new(provider.peer.record().to_vec())?;
                    Some(Listing { position, record, coverage: provider.coverage })
                },
            )
        };
        (0..=u8::MAX).zip(keys).flat_map(list_key).collect()
    }
}
