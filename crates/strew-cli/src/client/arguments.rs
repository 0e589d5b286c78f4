//! The arguments of the client commands.

use std::{num::NonZeroU32, path::PathBuf};

use clap::Args;
use strew::{Key, Replicas};
use strew_node::{parse::build_path_parser, rpc::Options};

use super::{session::Session, values};

#[derive(Args)]
pub(crate) struct Put {
    /// The file, or - for standard input
    #[arg(value_parser = build_path_parser())]
    pub(super) file: PathBuf,
    /// Do not pin it, so that it expires with its lease
    #[arg(long)]
    pub(super) no_pin: bool,
    #[command(flatten)]
    pub(super) storage: StorageOptions,
}

#[derive(Args)]
pub(crate) struct Get {
    /// The key that `put` printed
    pub(super) key: Key,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE", value_parser = build_path_parser())]
    #[arg(required_if_eq("json", "true"))]
    pub(super) output: Option<PathBuf>,
    /// The first byte to get, such as 4096 or 2MB [default: 0]
    #[arg(long, value_name = "N", value_parser = values::parse_position)]
    pub(super) offset: Option<u64>,
    /// The number of bytes to get [default: up to the end]
    #[arg(long, value_name = "N", value_parser = values::parse_position)]
    pub(super) length: Option<u64>,
    #[command(flatten)]
    pub(super) limit: SizeLimit,
}

#[derive(Args)]
pub(crate) struct Pin {
    /// The key of a file or of a sample
    pub(super) key: Key,
    #[command(flatten)]
    pub(super) limit: SizeLimit,
    #[command(flatten)]
    pub(super) storage: StorageOptions,
}

#[derive(Args)]
pub(crate) struct Check {
    /// The key of a file or of a sample
    pub(super) key: Key,
    /// First renew its leases, and restore what is missing
    #[arg(long)]
    pub(super) repair: bool,
    #[command(flatten)]
    pub(super) limit: SizeLimit,
    #[command(flatten)]
    pub(super) storage: StorageOptions,
}

#[derive(Args)]
pub(crate) struct Unpin {
    /// The keys, as `pins` lists them
    #[arg(required = true, value_parser = values::parse_keys)]
    pub(super) keys: Vec<KeyList>,
}

/// The keys in one argument. The alias keeps clap from interpreting the `Vec`.
type KeyList = Vec<Key>;

#[derive(Args)]
pub(super) struct SizeLimit {
    /// Reject a larger file [default: 16GiB]
    #[arg(long, value_name = "SIZE", value_parser = values::parse_byte_count)]
    pub(super) max_size: Option<u64>,
}

#[derive(Args)]
pub(super) struct StorageOptions {
    /// Replicas of each sample; a file takes about this many times its size [default: 3]
    #[arg(long, value_name = "R", value_parser = values::parse_replicas)]
    replicas: Option<Replicas>,
    /// How long nodes must store it without a renewal [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = values::parse_lease)]
    lease: Option<NonZeroU32>,
}

impl StorageOptions {
    pub(super) fn build_options(&self, session: &Session) -> Options {
        Options { replicas: self.replicas, lease_secs: self.lease, ..session.build_options() }
    }
}
