//! `strew testnet up`.

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    path::PathBuf,
    process::ExitCode,
    sync::atomic::AtomicU64,
};

use anyhow::{bail, ensure};
use clap::Arg;
use serde_json::{Value, json};
use strew_node::rpc::{self, Access, Api, Server};
use strew_testnet::{Outputs, Provenance, Spec, Testnet, write_csv};

use super::commit::COMMIT;
use crate::signals::listen_for_shutdown;

/// The number of nodes that serve RPC and are printed as bootnodes.
const RPC_NODE_COUNT: usize = 4;

/// Hides a flag of [`Spec`] that needs the simulator or a put.
pub(super) fn hide_inapplicable_flag(flag: Arg) -> Arg {
    let is_inapplicable = matches!(
        flag.get_id().as_str(),
        "simulate"
            | "cpu_scale"
            | "validator"
            | "sybils"
            | "crash_before"
            | "crash_after"
            | "churn_hours"
            | "session_hours"
            | "grow"
            | "grow_wait_minutes"
    );
    flag.hide(is_inapplicable)
}

#[tokio::main]
pub(super) async fn run_network(
    mut spec: Spec,
    csv: Option<PathBuf>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    ensure!(!spec.simulate, "a simulated network has no sockets to keep up; use `testnet run`");
    if let Some(flag) = spec.find_put_dependent_flag() {
        bail!("{flag} acts before or after a put, and `testnet up` makes none; use `testnet run`");
    }
    Outputs { csv: csv.clone(), ..Outputs::default() }.check_writable()?;
    spec.relay |= csv.is_some();
    rpc::record_metrics();
    strew_das::preload_setup();
    let network =
        Testnet::start_with(&spec, |_, config| rpc::add_validators(config), &AtomicU64::new(0))
            .await?;
    let (stop, mut servers, mut bootnodes) = (listen_for_shutdown()?, Vec::new(), Vec::new());
    for node in network.hosts().iter().filter_map(|host| host.try_get_node()).take(RPC_NODE_COUNT) {
        bootnodes.push(node.local().to_string());
        let access = Access::new((Ipv4Addr::LOCALHOST, 0).into(), None, &[])?;
        servers.push(Server::start(Api::new(node), access).await?);
    }
    let urls: Vec<_> =
        servers.iter().map(|server| format!("http://{}", server.get_address())).collect();
    if json {
        writeln!(io::stdout(), "{}", json!({ "bootnodes": bootnodes, "rpc": urls }))?;
    } else {
        writeln!(io::stdout(), "{} nodes are up; Ctrl-C stops them", spec.nodes)?;
        urls.iter().try_for_each(|url| writeln!(io::stdout(), "rpc       {url}"))?;
        bootnodes.iter().try_for_each(|enr| writeln!(io::stdout(), "bootnode  {enr}"))?;
    }
    stop.await;
    if let Some(path) = csv {
        write_csv(
            &path,
            &network.collect_node_rows(),
            &Provenance::new(COMMIT, &spec, &Value::Null),
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
