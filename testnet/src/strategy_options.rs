//! The flags that select a dissemination strategy and its variant.

use std::num::NonZeroU8;

use clap::{Args, ValueEnum};
use serde::Serialize;

use crate::tables::BUCKET_SIZE;

/// How samples get to their nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Strategy {
    /// The originator runs the lookups itself, as the library does
    Iterative,
    /// Each hop splits its batch and forwards it
    Recursive,
    /// discv5's own lookup and then a store, for each key
    PerKey,
    /// rust-libp2p Kademlia over TCP, in a build with `--features libp2p`
    Libp2p,
}

/// Which nodes send a sample along several paths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Replication {
    /// The originator, to `--fanout` peers of the bucket
    #[default]
    Origin,
    /// Every hop, to `--fanout` peers of the bucket
    Some,
    /// Every hop, to all peers of the bucket
    All,
}

/// How a hop handles a duplicate sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Forwarding {
    /// Only the first copy is forwarded
    #[default]
    First,
    /// Every copy is forwarded
    Every,
}

/// The variants of [`Strategy::Recursive`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Args, Serialize)]
#[command(next_help_heading = "Recursive strategy")]
pub struct Recursion {
    /// Which nodes send a sample along several paths
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub replication: Replication,
    /// The number of peers per sample [default: 1 for `origin`, 2 for `some`]
    #[arg(long, value_name = "N")]
    pub fanout: Option<NonZeroU8>,
    /// Which copies of a sample a hop forwards
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub forward: Forwarding,
}

impl Recursion {
    /// An upper bound on the paths of one sample with `--forward every`. Each hop halves the number
    /// of candidate nodes.
    pub(crate) fn count_max_paths(&self, nodes: usize) -> usize {
        let hops = (1..=nodes.ilog2()).filter(|_| self.forward == Forwarding::Every);
        hops.map(|hop| self.get_fanout(hop == 1).min(BUCKET_SIZE).min(nodes >> hop))
            .fold(1, usize::saturating_mul)
    }

    /// The number of peers that a node sends each sample to.
    pub(crate) fn get_fanout(&self, is_originator: bool) -> usize {
        let fanout = |default| self.fanout.map_or(default, NonZeroU8::get).into();
        match self.replication {
            Replication::Origin if is_originator => fanout(1),
            Replication::Origin => 1,
            Replication::Some => fanout(2),
            Replication::All => usize::MAX,
        }
    }
}
