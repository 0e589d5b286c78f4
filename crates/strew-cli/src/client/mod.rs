//! The commands that call a running node.

mod arguments;
mod blob_input;
mod blobs;
mod blocks;
mod check;
mod files;
mod input;
mod listings;
mod output;
mod session;
mod staging;
mod values;

use std::process::ExitCode;

use arguments::{Check, Get, Pin, Put, Unpin};
use clap::Subcommand;
use session::{Connection, QUERY_TIMEOUT, WithConnection};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Put a file, pin it, and print its key
    Put(WithConnection<Put>),
    /// Get a file by its key
    Get(WithConnection<Get>),
    /// Count the replicas and shards of a file, without getting it
    Check(WithConnection<Check>),
    /// Have the node store a file or a sample, and renew its leases
    Pin(WithConnection<Pin>),
    /// Remove pins; their samples stay until their leases expire
    Unpin(WithConnection<Unpin>),
    /// List the node's pins
    Pins(Connection),
    /// List the peers that the node knows
    Peers(Connection),
    /// Show the node's ENR, peers and storage
    Status(Connection),
    /// Publish, sample and get Ethereum blobs
    #[command(subcommand)]
    Blob(blobs::Command),
}

impl Command {
    pub(crate) fn run_command(self) -> anyhow::Result<ExitCode> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(async {
            match self {
                Self::Put(command) => command.run_command(files::put_file).await,
                Self::Get(command) => command.run_command(files::get_file).await,
                Self::Check(command) => command.run_command(check::check_key).await,
                Self::Pin(command) => command.run_command(files::pin_key).await,
                Self::Unpin(command) => command.run_command(files::unpin_keys).await,
                Self::Blob(command) => command.run_command().await,
                Self::Pins(node) => node.run_command(QUERY_TIMEOUT, listings::list_pins).await,
                Self::Peers(node) => node.run_command(QUERY_TIMEOUT, listings::list_peers).await,
                Self::Status(node) => node.run_command(QUERY_TIMEOUT, listings::print_status).await,
            }
        });
        // A blocking read or write cannot be cancelled.
        runtime.shutdown_background();
        result.map(|()| ExitCode::SUCCESS)
    }
}
