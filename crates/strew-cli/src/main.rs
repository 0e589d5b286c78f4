//! The `strew` command.

mod bars;
mod client;
mod node;
mod signals;
mod status;
mod testnet;

use std::{fmt, io::IsTerminal, process::ExitCode, time::SystemTime};

use clap::{Parser, Subcommand};
use strew::wire::clock::Clock;
use tracing_subscriber::{
    EnvFilter,
    fmt::{format::Writer, time::FormatTime},
};

/// discv5 allocates a dozen times per packet and frees on other threads, which costs the system
/// allocator a fifth of a large put.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Places batches of data-availability samples on the closest nodes of a discv5 network
#[derive(Parser)]
#[command(name = "strew", version, after_help = status::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node until it is sent SIGINT, SIGTERM or SIGHUP
    Node(Box<node::Command>),
    #[command(flatten)]
    Client(client::Command),
    /// Run networks of nodes on this machine
    #[command(subcommand)]
    Testnet(testnet::Command),
}

/// With a clock, the logs of a simulation have its virtual time.
struct LogTimer(Option<Clock>);

impl FormatTime for LogTimer {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        let time = self.0.map_or_else(SystemTime::now, |clock| clock.now());
        write!(writer, "{}", humantime::format_rfc3339_micros(time))
    }
}

fn main() -> ExitCode {
    let command = Cli::parse().command;
    let default_filter = if matches!(command, Command::Node(_)) {
        "off,strew=warn,strew::reachability=info,strew_node=warn"
    } else {
        "off"
    };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default_filter.into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(std::io::stderr);
    let logs = logs.with_timer(LogTimer(matches!(command, Command::Testnet(_)).then(Clock::start)));
    // Reporting a failed write would panic once the terminal has closed.
    logs.log_internal_errors(false).with_ansi(std::io::stderr().is_terminal()).init();
    let result = match command {
        Command::Node(command) => command.run_command(),
        Command::Client(command) => command.run_command(),
        Command::Testnet(command) => command.run_command(),
    };
    result.unwrap_or_else(|error| status::report_error(&error))
}

#[test]
fn command_line_definition_is_valid() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
