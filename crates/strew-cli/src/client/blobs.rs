//! `strew blob`.

use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Subcommand};
use serde_json::json;
use strew_das::{BLOB_BYTES, Commitment};
use strew_node::{
    Hex, Text,
    parse::{build_path_parser, trim_value},
    rpc::{BlobsClient, Options, SamplingResult},
};

use super::{
    arguments::{Put, StorageOptions},
    blob_input::{CellIndices, parse_cell_indices, read_blob},
    blocks,
    output::Output,
    session::{QUERY_TIMEOUT, Session, WithConnection},
};
use crate::{
    bars,
    status::{Exit, Status},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Publish a blob, in binary, hex or Beacon API JSON, pin it, and print its commitment
    Put(WithConnection<Put>),
    /// Tell from a few cells whether a blob is available, within 4s or --timeout; exits with 3 if it is not
    Sample(WithConnection<Sample>),
    /// Get a blob, from any 64 of its cells
    Get(WithConnection<Get>),
    /// Have the node keep a blob alive, or some of its cells
    Pin(WithConnection<Pin>),
    #[command(flatten)]
    Block(blocks::Command),
}

#[derive(Args)]
pub(crate) struct Sample {
    /// The blob's commitment
    commitment: Commitment,
    /// The probability that an unavailable blob is detected [default: 0.999999]
    #[arg(long, value_name = "P", value_parser = parse_confidence)]
    confidence: Option<f64>,
}

/// Parses a probability such as `0.999` or `99.9%`.
fn parse_confidence(text: &str) -> anyhow::Result<f64> {
    let text = trim_value(text);
    let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let number: f64 =
        number.trim().parse().ok().context("expected a probability such as 0.999 or 99.9%")?;
    Ok(strew_das::Confidence::try_from(number / scale).map(|_| number / scale)?)
}

#[derive(Args)]
pub(crate) struct Get {
    /// The blob's commitment
    commitment: Commitment,
    /// Where to write it, in binary [default: standard output]
    #[arg(short, long, value_name = "FILE", value_parser = build_path_parser())]
    output: Option<PathBuf>,
    /// Put the missing cells back, with these --replicas and this --lease
    #[arg(long)]
    repair: bool,
    #[command(flatten)]
    storage: StorageOptions,
}

#[derive(Args)]
pub(crate) struct Pin {
    /// The blob's commitment
    commitment: Commitment,
    /// Cell indices from 0 to 127, such as 0-63,100 [default: all]
    #[arg(long, value_name = "INDICES", value_parser = parse_cell_indices)]
    cells: Option<Vec<CellIndices>>,
    #[command(flatten)]
    storage: StorageOptions,
}

impl Command {
    pub(super) async fn run_command(self) -> anyhow::Result<()> {
        match self {
            Self::Put(command) => command.run_command(put_blob).await,
            Self::Sample(command) => command.run_with_timeout(QUERY_TIMEOUT, sample_blob).await,
            Self::Get(command) => command.run_command(get_blob).await,
            Self::Pin(command) => command.run_command(pin_blob).await,
            Self::Block(command) => command.run_command().await,
        }
    }
}

async fn put_blob(session: &Session, put: Put) -> anyhow::Result<()> {
    let blob = read_blob(&put.file).await?;
    let (options, bar) = (
        Options { pin: !put.no_pin, ..put.storage.build_options(session) },
        bars::create_spinner("publishing"),
    );
    let commitments = session.client.put_blobs(vec![blob], Some(options)).await?;
    let commitment = commitments.first().context("the node returned no commitment")?;
    drop(bar);
    session.print_result(
        &json!({ "commitment": commitment, "key": Text(commitment.0.compute_key()) }),
        [commitment.0.to_string()],
    )
}

async fn sample_blob(session: &Session, sample: Sample) -> anyhow::Result<()> {
    let (options, bar) = (session.build_options(), bars::create_spinner("sampling"));
    let result = session
        .client
        .sample_blob(Text(sample.commitment), sample.confidence, Some(options))
        .await?;
    drop(bar);
    let (line, failure) = match result {
        SamplingResult::Available { doubt } => {
            (format!("available (chance of being wrong: {doubt:.1e})"), None)
        }
        SamplingResult::Unavailable => {
            ("unavailable".into(), Some((Status::NotFound, "over half of the cells are missing")))
        }
        SamplingResult::Inconclusive => {
            ("inconclusive".into(), Some((Status::Failed, "too few nodes have answered in time")))
        }
    };
    session.print_result(&result, [line])?;
    failure.map_or(Ok(()), |(status, reason)| Err(Exit(status, reason.into()).into()))
}

async fn get_blob(session: &Session, get: Get) -> anyhow::Result<()> {
    let (commitment, options) = (Text(get.commitment), Some(get.storage.build_options(session)));
    let mut output = Output::open(get.output.as_deref(), session.json).await?;
    let bar = bars::create_spinner("getting");
    let Hex(blob) = match get.repair {
        true => session.client.repair_blob(commitment, options).await?,
        false => session.client.get_blob(commitment, options).await?,
    };
    drop(bar);
    output.write_chunk(&blob).await?;
    output.finish_writing().await?;
    session.print_result(&json!({ "commitment": commitment, "size": BLOB_BYTES }), [])
}

async fn pin_blob(session: &Session, pin: Pin) -> anyhow::Result<()> {
    let bar = bars::create_spinner("pinning");
    session
        .client
        .pin_blob(
            Text(pin.commitment),
            pin.cells.map(|lists| lists.concat()),
            Some(pin.storage.build_options(session)),
        )
        .await?;
    drop(bar);
    let key = pin.commitment.compute_key();
    session.print_result(&json!({ "pinned": Text(key) }), [key.to_string()])
}
