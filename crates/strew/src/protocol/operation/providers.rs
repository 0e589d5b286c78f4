//! The search for the providers of keys.

use std::time::Instant;

use rand::seq::SliceRandom;
use strew_republish::Provider;
use strew_wire::Key;

use super::{
    interface::{Context, Operation, Step},
    provider_handler::ProviderHandler,
};
use crate::protocol::{
    job::JobResult,
    query::{KeyIndex, KeyResult, KeyTable, Query, QueryKind, SEARCH_WIDTH},
};

/// The result of the search for one key.
pub(super) struct ProviderList {
    pub(super) providers: Vec<Provider>,
    /// Whether enough of the closest nodes have responded to rule out other providers.
    pub(super) is_complete: bool,
}

pub(super) struct ProviderSearch {
    pub(super) query: Query<ProviderHandler>,
    /// The index in `query` of each requested key.
    key_indices: Vec<KeyIndex>,
}

impl ProviderSearch {
    pub(super) fn new(context: &mut Context, keys: Vec<Key>, start: Instant) -> Self {
        let mut sorted = keys.clone();
        sorted.sort_unstable();
        sorted.dedup();
        let find_index = |key: &Key| sorted.partition_point(|other| other < key) as KeyIndex;
        let key_indices = keys.iter().map(find_index).collect();
        let local =
            sorted.iter().map(|key| context.republish.list_providers(key, context.now.wall));
        let handler = ProviderHandler::new(local.collect(), context.view.get_dial_family());
        let query = Query::new(QueryKind::Get(SEARCH_WIDTH), KeyTable::new(sorted), handler, start);
        Self { query, key_indices }
    }

    /// Returns for each requested key the providers that the view admits, in random order.
    pub(super) fn collect_lists(&self, context: &mut Context) -> Vec<ProviderList> {
        let build_list = |index: &KeyIndex| {
            let mut providers = self.query.handler.providers[*index as usize].clone();
            providers.retain(|provider| context.view.admits_peer(&provider.peer));
            providers.shuffle(context.rng);
            let result = self.query.get_keys()[*index].get_result();
            ProviderList { providers, is_complete: result == Some(KeyResult::Complete) }
        };
        self.key_indices.iter().map(build_list).collect()
    }
}

pub(crate) struct FindProvidersOperation {
    deadline: Option<Instant>,
    stage: Stage,
    /// The result: the providers of each key.
    pub(crate) providers: Vec<Vec<Provider>>,
}

enum Stage {
    New(Vec<Key>),
    PreparingView(Vec<Key>),
    Searching(Box<ProviderSearch>),
}

impl FindProvidersOperation {
    pub(crate) fn new(keys: Vec<Key>, deadline: Option<Instant>) -> Self {
        Self { deadline, stage: Stage::New(keys), providers: Vec::new() }
    }
}

impl Operation for FindProvidersOperation {
    fn advance(&mut self, context: &mut Context, _: Option<JobResult>) -> Step {
        match &mut self.stage {
            Stage::New(keys) => {
                self.stage = Stage::PreparingView(std::mem::take(keys));
                Step::PrepareView(self.deadline)
            }
            Stage::PreparingView(keys) => {
                let search =
                    ProviderSearch::new(context, std::mem::take(keys), context.now.monotonic);
                self.stage = Stage::Searching(Box::new(search));
                Step::RunQuery(self.deadline)
            }
            Stage::Searching(search) => {
                let lists = search.collect_lists(context);
                self.providers = lists.into_iter().map(|list| list.providers).collect();
                Step::Done
            }
        }
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        let Stage::Searching(search) = &mut self.stage else { return None };
        Some(&mut search.query)
    }
}
