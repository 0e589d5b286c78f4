//! What all client commands share: the connection, `--timeout`, signals and the printed result.

use std::{
    cell::{Cell, RefCell},
    path::PathBuf,
    pin::pin,
    time::Duration,
};

use anyhow::Context;
use clap::Args;
use serde::Serialize;
use strew_node::{
    parse::build_path_parser,
    rpc::{self, Client, Options, StrewClient, Transfer},
};
use tokio::{
    io::{AsyncWriteExt, stdout},
    time::{sleep, timeout},
};

use super::values;
use crate::{
    signals::listen_for_shutdown,
    status::{Exit, Status, build_interrupt_error, sanitize_text},
};

/// The timeout, without `--timeout`, of a command whose duration does not depend on a transfer.
pub(super) const QUERY_TIMEOUT: Option<Duration> = Some(Duration::from_secs(60));

/// The node applies `--timeout` too, and its error is more specific. This is the time it has to
/// deliver that error.
const TIMEOUT_GRACE_PERIOD: Duration = Duration::from_secs(2);

const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);
const HOLD_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(Args)]
#[group(skip)]
pub(crate) struct WithConnection<T: Args> {
    #[command(flatten)]
    arguments: T,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args)]
#[command(next_help_heading = "Node")]
pub(crate) struct Connection {
    /// The node's RPC address
    #[arg(long, env = "STREW_RPC", value_name = "URL", value_parser = values::parse_url)]
    #[arg(default_value_t = format!("http://{}", rpc::DEFAULT_ADDRESS))]
    rpc: String,
    /// A file with the node's RPC token
    #[arg(long, env = "STREW_TOKEN_FILE", value_name = "FILE", value_parser = build_path_parser())]
    token_file: Option<PathBuf>,
    /// Fail after this time, such as 90s, even if the node does not respond
    #[arg(long, value_name = "TIME", value_parser = values::parse_timeout)]
    timeout: Option<Duration>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub(super) struct Session {
    pub(super) client: Client,
    pub(super) json: bool,
    /// Has its own connection pool, so `holdFile` never occupies the connection of `client`.
    hold_client: Client,
    timeout: Option<Duration>,
    /// The transfer to cancel if the command fails.
    transfer: Cell<Option<Transfer>>,
    /// Standard output, which is written after the command, outside its timeout.
    output: RefCell<String>,
}

impl<T: Args> WithConnection<T> {
    pub(super) async fn run_command(
        self,
        command: impl AsyncFnOnce(&Session, T) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.run_with_timeout(None, command).await
    }

    pub(super) async fn run_with_timeout(
        self,
        default_timeout: Option<Duration>,
        command: impl AsyncFnOnce(&Session, T) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let Self { arguments, connection } = self;
        connection
            .run_command(default_timeout, async |session| command(session, arguments).await)
            .await
    }
}

impl Connection {
    /// Runs `command` until it returns, a signal arrives or the timeout expires. Without
    /// `--timeout`, the command but not the node applies `default_timeout`.
    pub(super) async fn run_command(
        self,
        default_timeout: Option<Duration>,
        command: impl AsyncFnOnce(&Session) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let session = self.open_session()?;
        let mut shutdown = pin!(listen_for_shutdown()?);
        let run = async {
            let result = apply_timeout(self.timeout.or(default_timeout), command(&session)).await;
            let written = write_stdout(session.output.take()).await;
            result.and(written)
        };
        let result = tokio::select! {
            biased;
            result = run => result,
            () = &mut shutdown => Err(build_interrupt_error()),
        };
        if let (Err(_), Some(id)) = (&result, session.transfer.get()) {
            _ = timeout(CANCEL_TIMEOUT, session.client.cancel_file(id)).await;
        }
        result
    }

    fn open_session(&self) -> anyhow::Result<Session> {
        let token = self.token_file.as_deref().map(strew_node::read_token).transpose()?;
        let connect = || {
            rpc::connect(&self.rpc, token.as_deref())
                .map_err(|error| Exit(Status::BadInput, format!("--rpc {:?}: {error}", self.rpc)))
        };
        Ok(Session {
            client: connect()?,
            json: self.json,
            hold_client: connect()?,
            timeout: self.timeout,
            transfer: Cell::default(),
            output: RefCell::default(),
        })
    }
}

impl Session {
    /// The default options, with `--timeout`.
    pub(super) fn build_options(&self) -> Options {
        let to_millis = |timeout: Duration| timeout.as_millis().try_into().unwrap_or(u64::MAX);
        Options { timeout_ms: self.timeout.map(to_millis), ..Options::default() }
    }

    /// Prints `result` with `--json`, and `lines` without it.
    pub(super) fn print_result(
        &self,
        result: &impl Serialize,
        lines: impl IntoIterator<Item = String>,
    ) -> anyhow::Result<()> {
        let mut output = self.output.borrow_mut();
        match self.json {
            true => output.extend([serde_json::to_string(result)? + "\n"]),
            false => output.extend(lines.into_iter().map(|line| sanitize_text(&line) + "\n")),
        }
        Ok(())
    }

    /// Runs `work` with a `holdFile` call pending, so transfer `id` does not expire while this
    /// process is blocked or suspended.
    pub(super) async fn run_transfer<T>(&self, id: Transfer, work: impl Future<Output = T>) -> T {
        self.transfer.set(Some(id));
        let hold = async {
            loop {
                // A proxy may time the call out. If the transfer has ended, `work` reports that.
                _ = self.hold_client.hold_file(id).await;
                sleep(HOLD_RETRY_DELAY).await;
            }
        };
        tokio::select! {
            biased;
            never = hold => never,
            result = work => result,
        }
    }
}

async fn apply_timeout(
    limit: Option<Duration>,
    command: impl Future<Output = anyhow::Result<()>>,
) -> anyhow::Result<()> {
    let Some(limit) = limit else { return command.await };
    timeout(limit.saturating_add(TIMEOUT_GRACE_PERIOD), command).await.unwrap_or_else(|_| {
        let message =
            format!("timed out after {} (see --timeout)", humantime::format_duration(limit));
        Err(Exit(Status::Failed, message).into())
    })
}

async fn write_stdout(text: String) -> anyhow::Result<()> {
    let mut stdout = stdout();
    let written = stdout.write_all(text.as_bytes()).await.and(stdout.flush().await);
    written.context("cannot write to standard output")
}
