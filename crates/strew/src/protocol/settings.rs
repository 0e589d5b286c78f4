//! The part of a [`Config`] that protocol logic reads.

use std::time::Duration;

use strew_wire::{Entry, Family, Kind};

use crate::config::Config;

pub(crate) struct Settings {
    pub(crate) client_only: bool,
    /// The ENR entry of the node while it is a holder.
    pub(crate) entry: Entry,
    pub(crate) discovery: bool,
    pub(crate) connections: usize,
    pub(crate) max_lease: Duration,
    /// The kinds that have a validator.
    pub(crate) kinds: Vec<Kind>,
    pub(crate) republish: strew_republish::Settings,
}

impl Settings {
    pub(crate) fn new(config: &Config, family: Family) -> Self {
        let Config { client_only, discovery, connections, max_lease, .. } = *config;
        let kinds = config.validators.iter().map(|validator| validator.kind()).collect();
        let republish = config.republish.clone();
        Self {
            client_only,
            entry: config.build_entry(family),
            discovery,
            connections,
            max_lease,
            kinds,
            republish,
        }
    }
}
