//! The requests of a search for providers, and the merging of their lists.

use std::net::IpAddr;

use bytes::Bytes;
use foldhash::HashMap;
use strew_republish::Provider;
use strew_wire::{
    AddressScope, Family, Key, NodeId, Peer,
    message::{
        Answer, Hints, Request, list,
        provider::{GetProviders, MAX_LISTINGS_PER_KEY, MAX_PROVIDER_KEYS, Providers},
    },
};

use crate::protocol::{
    job::{Job, JobResult, PeerJob},
    query::{
        KeyIndex, KeyTable, Outcome, ParsedResponse, PendingRequest, QueryHandler, RequestKind,
    },
    view::may_report,
};

/// The number of receivers whose provider lists are merged. A single receiver may have joined
/// recently or may omit holders.
const PROVIDER_QUORUM: usize = 3;

/// The maximum number of providers in one public subnet that one receiver can list in one search.
const MAX_PROVIDERS_PER_SUBNET: usize = 4;

/// The maximum number of providers that are returned for one key.
const MAX_PROVIDERS: usize = 64;

pub(super) struct ProviderHandler {
    /// The providers of each key.
    pub(super) providers: Vec<Vec<Provider>>,
    /// For each key, the receivers that have listed a provider.
    responders: Vec<Vec<NodeId>>,
    /// The peer of each listed record, if it is authentic. A holder of many keys is listed many
    /// times, and verified once.
    records: HashMap<Bytes, Option<Peer>>,
    unverified_records: Vec<Bytes>,
    by_subnet: HashMap<(NodeId, IpAddr), Vec<NodeId>>,
    /// The family at which providers are dialled first.
    family: Family,
}

impl ProviderHandler {
    /// `providers` has one list per key, of the providers that are already known.
    pub(super) fn new(providers: Vec<Vec<Provider>>, family: Family) -> Self {
        let (records, unverified_records, by_subnet) = Default::default();
        let responders = vec![Vec::new(); providers.len()];
        Self { providers, responders, records, unverified_records, by_subnet, family }
    }

    fn add_provider(&mut self, key_index: usize, provider: Provider) {
        let (count, providers) = (self.providers[key_index].len(), &mut self.providers[key_index]);
        match providers.iter_mut().find(|known| known.peer.id() == provider.peer.id()) {
            Some(known) if known.peer.seq() < provider.peer.seq() => *known = provider,
            None if count < MAX_PROVIDERS => providers.push(provider),
            _ => {}
        }
    }

    /// Providers are dialled without entering the view, so the view's limits on unverified records
    /// are applied here.
    fn may_dial(&mut self, source: &Peer, provider: &Peer) -> bool {
        may_report(source, provider, self.family)
            && provider.public_ips().all(|ip| {
                let subnet_providers =
                    self.by_subnet.entry((*source.id(), AddressScope::subnet(ip))).or_default();
                if subnet_providers.len() < MAX_PROVIDERS_PER_SUBNET
                    && !subnet_providers.contains(provider.id())
                {
                    subnet_providers.push(*provider.id());
                }
                subnet_providers.contains(provider.id())
            })
    }
}

impl QueryHandler for ProviderHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        true
    }

    fn pack_request(&self, _: RequestKind, key_indices: &[KeyIndex], _: usize) -> (usize, usize) {
        // A receiver charges by the request, so a large one is better than many.
        let count = key_indices.len().min(MAX_PROVIDER_KEYS);
        (count, GetProviders::BASE + count * size_of::<Key>())
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        let keys = list(keys.iter_request_keys(request));
        Request::GetProviders(GetProviders { among: request.among, hints, keys })
    }

    fn inspect_response(&mut self, request: &PendingRequest, _: &KeyTable, answer: &Answer) {
        let Answer::Providers(Providers { listings, .. }) = answer else { return };
        for listing in listings.iter().take(request.key_indices.len() * MAX_LISTINGS_PER_KEY) {
            self.records.entry(Bytes::clone(&listing.record)).or_insert_with_key(|record| {
                self.unverified_records.push(record.clone());
                None
            });
        }
    }

    fn poll_job(&mut self) -> Option<Job> {
        let records = std::mem::take(&mut self.unverified_records);
        (!records.is_empty()).then(|| PeerJob::VerifyRecords(records).into())
    }

    fn handle_job_result(&mut self, result: JobResult) {
        if let JobResult::Records(records) = result {
            self.records.extend(records);
        }
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let Answer::Providers(Providers { listings, closer }) = answer else { return None };
        let mut listing_counts = vec![0; request.key_indices.len()];
        for listing in listings {
            let index = usize::from(listing.position);
            let key_index = *request.key_indices.get(index)? as usize;
            // One receiver must not be able to displace the providers that other receivers list.
            listing_counts[index] += 1;
            if listing_counts[index] > MAX_LISTINGS_PER_KEY {
                return None;
            }
            let peer = self.records.get(&*listing.record)?.clone()?;
            if self.may_dial(&request.peer, &peer) {
                self.add_provider(key_index, Provider { peer, coverage: listing.coverage });
            }
        }
        let mut outcomes = Vec::new();
        for index in (0..listing_counts.len()).filter(|index| listing_counts[*index] > 0) {
            let responders = &mut self.responders[request.key_indices[index] as usize];
            if !responders.contains(request.peer.id()) {
                responders.push(*request.peer.id());
            }
            let has_quorum = responders.len() >= PROVIDER_QUORUM;
            outcomes.extend(has_quorum.then_some((index, Outcome::Finished)));
        }
        Some(ParsedResponse { outcomes, default_outcome: Outcome::Settled, closer })
    }
}
