//! `strew node`.

use std::{
    io::{self, Write},
    pin::pin,
    process::ExitCode,
};

use clap::Args;
use serde_json::json;
use strew_node::{Daemon, Settings, rpc};
use tokio::{
    runtime::{Handle, Runtime},
    task::spawn_blocking,
};

use crate::{
    signals::listen_for_shutdown,
    status::{Exit, Status, build_interrupt_error},
};

#[derive(Args)]
pub(crate) struct Command {
    #[command(flatten)]
    settings: Settings,
    /// Print the ENR and the RPC address as one JSON object
    #[arg(long)]
    json: bool,
}

impl Command {
    pub(crate) fn run_command(self) -> anyhow::Result<ExitCode> {
        let runtime = Runtime::new()?;
        let result = runtime.block_on(self.run_daemon());
        // The database check of an interrupted start cannot be cancelled.
        runtime.shutdown_background();
        result
    }

    async fn run_daemon(self) -> anyhow::Result<ExitCode> {
        rpc::record_metrics();
        let mut stop = pin!(listen_for_shutdown()?);
        // `Daemon::start` blocks its thread while it checks the database.
        let start = spawn_blocking(|| Handle::current().block_on(Daemon::start(self.settings)));
        let daemon = tokio::select! {
            biased;
            daemon = start => daemon??,
            () = &mut stop => return Err(build_interrupt_error()),
        };
        let (local, url) = (daemon.node().local(), format!("http://{}", daemon.get_rpc_address()));
        if self.json {
            writeln!(io::stdout(), "{}", json!({ "enr": local.to_string(), "rpc": url }))?;
        } else {
            writeln!(io::stdout(), "{local}\n{url}")?;
        }
        let to_exit = |error| Exit(Status::Failed, format!("{:#}", anyhow::Error::new(error)));
        daemon.run_until_shutdown(stop).await.map_err(to_exit)?;
        Ok(ExitCode::SUCCESS)
    }
}
