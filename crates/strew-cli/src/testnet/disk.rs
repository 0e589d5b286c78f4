//! `strew testnet disk`.

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, ExitCode, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use clap::Args;
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::Value;
use strew::MemoryStore;
use strew_node::{
    Hex,
    rpc::{Client, NodeInfo, StrewClient, connect},
};
use strew_testnet::{Report, bench::DiskReport, count_written_bytes, samples};

use super::run::run_in_new_process;

const NODE_COUNT: usize = 5;
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

const SINGLE_PUT_COUNT: usize = 2000;
const SINGLE_PUT_BYTES: usize = 1000;
const CONCURRENT_PUTS: usize = 64;

#[derive(Args)]
pub(crate) struct DiskCommand {
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    /// The size of the generated file. The data directories are in the temporary directory
    #[arg(long, default_value = "200MB", value_name = "SIZE", value_parser = parse_file_size)]
    file_size: usize,
    /// The seed of the data
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

/// A child that serves RPC, and is killed when dropped.
struct Process {
    child: Child,
    startup_json: Value,
}

fn parse_file_size(text: &str) -> Result<usize, String> {
    let ByteSize(size) = text.parse()?;
    (size <= 4 << 30).then_some(size as usize).ok_or("the limit is 4 GiB".into())
}

#[tokio::main]
pub(super) async fn run_disk_benchmark(command: DiskCommand) -> anyhow::Result<ExitCode> {
    let directory = tempfile::tempdir()?;
    let report = measure_nodes(&command, directory.path()).await?;
    if command.json {
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)?;
    } else {
        let DiskReport { memory_put_ms, disk_put_ms, unpin_ms, single_puts_ms, floor_ms, .. } =
            report;
        let [written, stored] = [report.written_bytes, report.stored_bytes].map(ByteSize);
        writeln!(
            io::stdout(),
            "put          {disk_put_ms:.0} ms on disk, {memory_put_ms:.0} ms in memory\n\
             written      {written} for {stored} stored\n\
             unpin        {unpin_ms:.0} ms\n\
             single puts  {single_puts_ms:.0} ms, floor {floor_ms:.0} ms"
        )?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn measure_nodes(command: &DiskCommand, directory: &Path) -> anyhow::Result<DiskReport> {
    let path = directory.join("input");
    fs::write(&path, samples(1, command.file_size, command.seed).remove(0))?;
    let put = ["put", path.to_str().context("the temporary directory is not UTF-8")?];
    let testnet =
        Process::start(build_command(&format!("testnet up --json --nodes {NODE_COUNT}"))?)?;
    // This waits for the KZG setup, which would otherwise load during the put.
    let blob = directory.join("blob");
    fs::write(&blob, vec![0; strew_das::BLOB_BYTES])?;
    time_command(&["blob", "put", &blob.to_string_lossy()], testnet.get_field("/rpc/0")?)?;
    let (_, memory_put_ms) = time_command(&put, testnet.get_field("/rpc/0")?)?;
    drop(testnet);

    let nodes = start_nodes(directory)?;
    let urls: Vec<_> = nodes.iter().map(|node| node.get_field("/rpc")).collect::<Result<_, _>>()?;
    let clients: Vec<_> = urls.iter().map(|url| connect(url, None)).collect::<Result<_, _>>()?;
    let deadline = Instant::now() + JOIN_TIMEOUT;
    let has_joined = |info: &NodeInfo| info.peers == NODE_COUNT - 1 && info.reachability.stores;
    while !read_infos(&clients).await?.iter().all(has_joined) {
        ensure!(Instant::now() < deadline, "the nodes have not joined within {JOIN_TIMEOUT:?}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }

    let (values, start) =
        (samples(SINGLE_PUT_COUNT, SINGLE_PUT_BYTES, command.seed), Instant::now());
    let puts = stream::iter(values).map(|value| clients[0].put(vec![Hex(value.into())], None));
    puts.buffer_unordered(CONCURRENT_PUTS).try_for_each(async |_| Ok(())).await?;
    let single_puts_ms = start.elapsed().as_secs_f64() * 1e3;

    let (key, disk_put_ms) = time_command(&put, urls[0])?;
    let written_bytes = count_written_bytes(nodes.iter().map(|node| node.child.id()))
        .context("the written bytes are not known")?;
    let count_value_bytes =
        |info: &NodeInfo| info.bytes - info.samples * MemoryStore::OVERHEAD as u64;
    let stored_bytes = read_infos(&clients).await?.iter().map(count_value_bytes).sum();
    let (_, unpin_ms) = time_command(&["unpin", key.trim()], urls[0])?;
    drop(nodes);

    let run = format!(
        "run --warm --sample 1 --nodes {NODE_COUNT} --samples {SINGLE_PUT_COUNT} --size {SINGLE_PUT_BYTES}"
    );
    let baseline: Report = run_in_new_process(&Vec::from_iter(run.split(' ').map(String::from)))
        .map_err(|error| anyhow!(error))?;
    let floor_ms = baseline.first.put.floor_ms.context("the run has measured no floor")?;
    Ok(DiskReport {
        memory_put_ms,
        disk_put_ms,
        written_bytes,
        stored_bytes,
        unpin_ms,
        single_puts_ms,
        floor_ms,
    })
}

fn start_nodes(directory: &Path) -> anyhow::Result<Vec<Process>> {
    let mut nodes: Vec<Process> = Vec::new();
    for index in 0..NODE_COUNT {
        let mut command = build_command(
            "node --json --listen 127.0.0.1:0 --rpc 127.0.0.1:0 --accept content --storage 16GB --data-dir",
        )?;
        command.arg(directory.join(index.to_string()));
        if let Some(first) = nodes.first() {
            command.args(["--bootnode", first.get_field("/enr")?]);
        }
        nodes.push(Process::start(command)?);
    }
    Ok(nodes)
}

async fn read_infos(clients: &[Client]) -> anyhow::Result<Vec<NodeInfo>> {
    Ok(try_join_all(clients.iter().map(StrewClient::node_info)).await?)
}

fn build_command(arguments: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    // The user's settings would add bootnodes or tokens.
    let settings = env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_encoded_bytes().starts_with(b"STREW_"));
    settings.for_each(|name| _ = command.env_remove(name));
    command.args(arguments.split_whitespace());
    Ok(command)
}

/// Returns the standard output of a client command, and its time in ms.
fn time_command(arguments: &[&str], url: &str) -> anyhow::Result<(String, f64)> {
    let start = Instant::now();
    let output = build_command("")?.args(arguments).args(["--rpc", url]).output()?;
    ensure!(
        output.status.success(),
        "strew {}: {}",
        arguments[0],
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok((String::from_utf8(output.stdout)?, start.elapsed().as_secs_f64() * 1e3))
}

impl Process {
    fn start(mut command: Command) -> anyhow::Result<Self> {
        let child = command.env("RUST_LOG", "error").stdout(Stdio::piped()).spawn()?;
        let mut process = Self { child, startup_json: Value::Null };
        let line =
            process.child.stdout.take().and_then(|stdout| BufReader::new(stdout).lines().next());
        process.startup_json = serde_json::from_str(&line.context("a node has failed to start")??)?;
        Ok(process)
    }

    fn get_field(&self, pointer: &str) -> anyhow::Result<&str> {
        let field = self.startup_json.pointer(pointer).and_then(Value::as_str);
        field.with_context(|| format!("a node has printed no {pointer}"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
