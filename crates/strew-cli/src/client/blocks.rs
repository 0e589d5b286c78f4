//! The subcommands of `strew blob` for whole blocks.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::json;
use strew_das::{BLOB_BYTES, Commitment, VersionedHash};
use strew_node::{
    Hex, Text,
    parse::{ValueError, build_path_parser, parse_list},
    rpc::{BlobParts, BlockResult, BlocksClient},
};

use super::{
    arguments::StorageOptions,
    blob_input::{CellIndices, parse_cell_indices, read_blob},
    output::Output,
    session::{QUERY_TIMEOUT, Session, WithConnection},
};
use crate::{
    bars,
    status::{Exit, Status},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Publish the blobs of a block by columns, and print their commitments and versioned hashes
    PutBlock(WithConnection<Put>),
    /// Fetch random columns of a block, within 4s or --timeout; exits with 3 if one is missing
    SampleBlock(WithConnection<Sample>),
    /// Fetch columns of a block, within 4s or --timeout; --json prints their cells
    GetColumns(WithConnection<GetColumns>),
    /// Get a blob of a block by its versioned hash
    GetByHash(WithConnection<GetByHash>),
}

#[derive(Args)]
pub(crate) struct Put {
    /// One file for each blob, in order
    #[arg(required = true, value_parser = build_path_parser())]
    files: Vec<PathBuf>,
    #[command(flatten)]
    storage: StorageOptions,
}

#[derive(Args)]
struct Block {
    /// The commitments of all blobs of the block, in order
    #[arg(long = "block", required = true, value_name = "COMMITMENTS", value_parser = parse_commitments)]
    commitments: Vec<CommitmentList>,
}

/// The value of one `--block` flag.
type CommitmentList = Vec<Text<Commitment>>;

fn parse_commitments(text: &str) -> anyhow::Result<CommitmentList> {
    let commitments = parse_list(text, |item| item.parse().map(Text))?;
    anyhow::ensure!(!commitments.is_empty(), ValueError::Empty);
    Ok(commitments)
}

#[derive(Args)]
pub(crate) struct Sample {
    #[command(flatten)]
    block: Block,
    /// The number of columns to draw [default: 8]
    #[arg(long, value_name = "N")]
    count: Option<u8>,
}

#[derive(Args)]
pub(crate) struct GetColumns {
    #[command(flatten)]
    block: Block,
    /// Column indices from 0 to 127, such as 0-3,100
    #[arg(long, required = true, value_name = "INDICES", value_parser = parse_cell_indices)]
    columns: Vec<CellIndices>,
}

#[derive(Args)]
pub(crate) struct GetByHash {
    /// The blob's versioned hash
    hash: VersionedHash,
    #[command(flatten)]
    block: Block,
    /// Where to write it, in binary [default: standard output]
    #[arg(short, long, value_name = "FILE", value_parser = build_path_parser())]
    output: Option<PathBuf>,
}

impl Command {
    pub(super) async fn run_command(self) -> anyhow::Result<()> {
        match self {
            Self::PutBlock(command) => command.run_command(put_block).await,
            Self::SampleBlock(command) => {
                command.run_with_timeout(QUERY_TIMEOUT, sample_block).await
            }
            Self::GetColumns(command) => command.run_with_timeout(QUERY_TIMEOUT, get_columns).await,
            Self::GetByHash(command) => command.run_command(get_by_hash).await,
        }
    }
}

impl Block {
    fn list_commitments(&self) -> CommitmentList {
        self.commitments.concat()
    }
}

fn create_missing_error(columns: &[u8]) -> anyhow::Error {
    Exit(Status::NotFound, format!("the columns {columns:?} have not been found in time")).into()
}

async fn put_block(session: &Session, put: Put) -> anyhow::Result<()> {
    let mut blobs = Vec::new();
    for path in &put.files {
        blobs.push(BlobParts { blob: read_blob(path).await?, commitment: None, proofs: None });
    }
    let bar = bars::create_spinner("publishing");
    let commitments =
        session.client.put_block(blobs, Some(put.storage.build_options(session))).await?;
    drop(bar);
    let hashes = Vec::from_iter(
        commitments.iter().map(|commitment| Text(VersionedHash::from(commitment.0))),
    );
    let lines = commitments
        .iter()
        .zip(&hashes)
        .map(|(commitment, hash)| format!("{}  {}", commitment.0, hash.0));
    session.print_result(&json!({ "commitments": commitments, "versionedHashes": hashes }), lines)
}

async fn sample_block(session: &Session, sample: Sample) -> anyhow::Result<()> {
    let (options, bar) = (Some(session.build_options()), bars::create_spinner("sampling"));
    let result =
        session.client.sample_block(sample.block.list_commitments(), sample.count, options).await?;
    drop(bar);
    match &result {
        BlockResult::Available { doubt } => session
            .print_result(&result, [format!("available (chance of being wrong: {doubt:.1e})")]),
        BlockResult::Missing { columns } => {
            session.print_result(&result, ["missing".into()])?;
            Err(create_missing_error(columns))
        }
    }
}

async fn get_columns(session: &Session, get: GetColumns) -> anyhow::Result<()> {
    let (options, bar) = (Some(session.build_options()), bars::create_spinner("getting"));
    let mut indices = get.columns.concat();
    let columns =
        session.client.get_columns(get.block.list_commitments(), indices.clone(), options).await?;
    drop(bar);
    let lines = columns
        .iter()
        .map(|column| format!("column {}: {} cells verified", column.index, column.cells.len()));
    session.print_result(&columns, lines)?;
    indices.retain(|index| columns.iter().all(|column| column.index != *index));
    if indices.is_empty() { Ok(()) } else { Err(create_missing_error(&indices)) }
}

async fn get_by_hash(session: &Session, get: GetByHash) -> anyhow::Result<()> {
    let mut output = Output::open(get.output.as_deref(), session.json).await?;
    let (hash, options, bar) =
        (Text(get.hash), Some(session.build_options()), bars::create_spinner("getting"));
    let Hex(blob) =
        session.client.get_block_blob(get.block.list_commitments(), hash, options).await?;
    drop(bar);
    output.write_chunk(&blob).await?;
    output.finish_writing().await?;
    session.print_result(&json!({ "versionedHash": hash, "size": BLOB_BYTES }), [])
}
