//! The operation that requests values from other nodes.

use std::time::Instant;

use bytes::Bytes;
use strew_wire::Key;

use super::{
    get_handler::GetHandler,
    interface::{Context, Operation, Step},
    providers::{ProviderList, ProviderSearch},
    search_limits::SearchLimits,
};
use crate::{
    protocol::{
        job::JobResult,
        query::{
            KeyIndex, KeyResult, KeyTable, Outcome, Query, QueryHandler, QueryKind, SEARCH_WIDTH,
        },
        view::Contact,
    },
    types::get::{GetOptions, GetReport, Retrieval},
};

/// Queries up to `width` closest nodes for each key. If `width` is [`SEARCH_WIDTH`], it then queries
/// the providers of the keys that are still missing.
pub(crate) struct GetOperation {
    closest: Query<GetHandler>,
    width: usize,
    options: GetOptions,
    start: Instant,
    deadline: Option<Instant>,
    /// The keys that the closest nodes did not return, as indices into those of `closest`.
    missing: Vec<KeyIndex>,
    stage: Stage,
}

enum Stage {
    New,
    PreparingView,
    QueryingClosest,
    FindingProviders(Box<ProviderSearch>),
    QueryingProviders(Box<ProviderQuery>),
}

struct ProviderQuery {
    query: Query<GetHandler>,
    /// For each key, the number of its providers, or `None` if their search is incomplete.
    provider_counts: Vec<Option<usize>>,
}

impl GetOperation {
    /// `keys` must be sorted and distinct. `start` is the start of the caller's get.
    pub(crate) fn new(
        keys: &[Key],
        SearchLimits { width, skips_tail, quorums }: SearchLimits,
        options: &GetOptions,
        start: Instant,
        deadline: Option<Instant>,
    ) -> Self {
        let mut handler = GetHandler::new(options, keys.len(), Vec::new());
        handler.quorums = quorums;
        let closest =
            Query::new(QueryKind::Get(width), KeyTable::new(keys.iter().copied()), handler, start)
                .with_progress(options.progress.clone())
                .with_tail_skipped(skips_tail);
        let (options, missing) = (options.clone(), Vec::new());
        Self { closest, width, options, start, deadline, missing, stage: Stage::New }
    }

    /// Returns one result per key. A result is `NotThere` only if the search for providers has
    /// completed and every provider has responded.
    pub(crate) fn into_report(self) -> GetReport {
        let (keys, handler) = self.closest.into_parts();
        let mut is_absent = Vec::from_iter(
            keys.iter_indices().map(|index| keys[index].get_result() == Some(KeyResult::Complete)),
        );
        let (mut values, mut failed_peers) = (handler.values, handler.failed_peers);
        if let Stage::QueryingProviders(providers) = self.stage {
            let (keys, handler) = providers.query.into_parts();
            handler
                .failed_peers
                .iter()
                .for_each(|(id, why)| failed_peers.record_failure(*id, *why));
            let results = handler.values.into_iter().zip(providers.provider_counts);
            for ((index, (value, count)), own_index) in self.missing.iter().zip(results).zip(0..) {
                values[*index as usize] = value;
                is_absent[*index as usize] &=
                    count == Some(keys[own_index].count_outcomes(Outcome::Settled));
            }
        } else {
            self.missing.iter().for_each(|index| is_absent[*index as usize] = false);
        }
        let convert = |(value, is_absent): (Option<Bytes>, _)| match value {
            Some(value) => Retrieval::Found(value),
            None if is_absent => Retrieval::NotThere,
            None => Retrieval::CouldNotAsk,
        };
        GetReport {
            retrievals: values.into_iter().zip(is_absent).map(convert).collect(),
            failed_peers,
        }
    }

    fn find_providers(&mut self, context: &mut Context) -> Step {
        let handler = &self.closest.handler;
        if self.width != SEARCH_WIDTH || handler.should_stop() {
            return Step::Done;
        }
        let indices = self.closest.get_keys().iter_indices();
        self.missing = indices.filter(|index| handler.values[*index as usize].is_none()).collect();
        let is_late = self.deadline.is_some_and(|deadline| deadline <= context.now.monotonic);
        if self.missing.is_empty() || context.view.is_offline() || is_late {
            return Step::Done;
        }
        let keys = self.options.part_of.map_or_else(|| self.list_missing_keys(), |key| vec![key]);
        let search = ProviderSearch::new(context, keys, self.start);
        self.stage = Stage::FindingProviders(Box::new(search));
        Step::RunQuery(self.deadline)
    }

    /// `lists` has one item per missing key, or one for all of them.
    fn query_providers(&mut self, context: &Context, lists: &[ProviderList]) -> Step {
        let (keys, blocks) = (self.list_missing_keys(), &self.options.blocks);
        let select_sources = |(list, key): (&ProviderList, &Key)| {
            let providers = list.providers.iter().filter(|provider| {
                provider.peer.id() != context.view.get_local_id()
                    && blocks.get(key).is_none_or(|block| provider.coverage.contains(*block))
            });
            let now = context.now.monotonic;
            Vec::from_iter(
                providers.map(|provider| Contact::from_source(provider.peer.clone(), now)),
            )
        };
        // If all keys have the same providers, they share one list.
        let list_count = if blocks.is_empty() { lists.len() } else { keys.len() };
        let sources =
            Vec::from_iter(lists.iter().cycle().zip(&keys).take(list_count).map(select_sources));
        let searches = lists.iter().cycle().zip(sources.iter().cycle()).take(keys.len());
        let provider_counts =
            searches.map(|(list, sources)| list.is_complete.then_some(sources.len())).collect();
        let query = create_source_query(keys, sources, &self.options, self.start);
        self.stage = Stage::QueryingProviders(Box::new(ProviderQuery { query, provider_counts }));
        Step::RunQuery(self.deadline)
    }

    fn list_missing_keys(&self) -> Vec<Key> {
        self.missing.iter().map(|index| self.closest.get_keys()[*index].key).collect()
    }
}

impl Operation for GetOperation {
    fn advance(&mut self, context: &mut Context, _: Option<JobResult>) -> Step {
        match &self.stage {
            Stage::New => {
                self.stage = Stage::PreparingView;
                Step::PrepareView(self.deadline)
            }
            Stage::PreparingView if context.view.has_usable_peer() => {
                self.stage = Stage::QueryingClosest;
                Step::RunQuery(self.deadline)
            }
            Stage::PreparingView | Stage::QueryingClosest => self.find_providers(context),
            Stage::FindingProviders(search) => {
                let lists = search.collect_lists(context);
                self.query_providers(context, &lists)
            }
            Stage::QueryingProviders(_) => Step::Done,
        }
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        Some(match &mut self.stage {
            Stage::FindingProviders(search) => &mut search.query,
            Stage::QueryingProviders(providers) => &mut providers.query,
            _ => &mut self.closest,
        })
    }
}

fn create_source_query(
    keys: Vec<Key>,
    sources: Vec<Vec<Contact>>,
    options: &GetOptions,
    start: Instant,
) -> Query<GetHandler> {
    let handler = GetHandler::new(options, keys.len(), sources);
    Query::new(QueryKind::Get(SEARCH_WIDTH), KeyTable::new(keys), handler, start)
}
