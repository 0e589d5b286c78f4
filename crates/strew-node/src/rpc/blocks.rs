//! The methods for the blobs of a whole block, which are stored by columns.

use futures::TryStreamExt;
use jsonrpsee::{core::RpcResult, proc_macros::rpc};
use serde::{Deserialize, Serialize};
use strew::async_trait;
use strew_das::{
    Blob, BlockCommitments, BlockError, BlockSampleOptions, BlockVerdict, CELLS, Cell, CellError,
    Column, Commitment, ProvenBlob, SamplingEvent, VersionedHash, prove_blobs,
};

use super::{
    api::Api,
    blobs::{CellParts, parse_items},
    errors::{Code, ToRpcError},
    types::Options,
};
use crate::text::{Hex, Text};

/// The blobs of one block, and the cells of one response. Both fit a message in hex.
const MAX_BLOBS: usize = 128;
const MAX_CELLS: usize = 12_288;

/// A blob of a block.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BlobParts {
    /// Its 131,072 bytes.
    pub blob: Hex,
    /// Its commitment. Unless `proofs` is given too, the node computes both.
    pub commitment: Option<Text<Commitment>>,
    /// The proofs of its 128 cells.
    pub proofs: Option<Vec<Hex>>,
}

/// A verified column.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ColumnParts {
    /// Its index.
    pub index: u8,
    /// One cell of each blob, in order.
    pub cells: Vec<CellParts>,
}

/// The result of sampling a block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "camelCase")]
pub enum BlockResult {
    /// Every drawn column has been verified.
    Available {
        /// The probability of this result for a block that cannot be recovered.
        doubt: f64,
    },
    /// Some drawn columns have not been found in time.
    Missing {
        /// Their indices.
        columns: Vec<u8>,
    },
}

/// The methods for blocks. A block is named by its commitments, in order.
#[rpc(server, client, namespace = "strew")]
pub trait Blocks {
    /// Stores the columns of a block.
    #[method(name = "putBlock")]
    async fn put_block(
        &self,
        blobs: Vec<BlobParts>,
        options: Option<Options>,
    ) -> RpcResult<Vec<Text<Commitment>>>;

    /// Fetches random columns.
    #[method(name = "sampleBlock")]
    async fn sample_block(
        &self,
        block: Vec<Text<Commitment>>,
        column_count: Option<u8>,
        options: Option<Options>,
    ) -> RpcResult<BlockResult>;

    /// Fetches columns, and returns those that are found in time.
    #[method(name = "getColumns")]
    async fn get_columns(
        &self,
        block: Vec<Text<Commitment>>,
        indices: Vec<u8>,
        options: Option<Options>,
    ) -> RpcResult<Vec<ColumnParts>>;

    /// Reads one blob, from any 64 columns.
    #[method(name = "getBlockBlob")]
    async fn get_block_blob(
        &self,
        block: Vec<Text<Commitment>>,
        hash: Text<VersionedHash>,
        options: Option<Options>,
    ) -> RpcResult<Hex>;
}

impl ToRpcError for BlockError {
    fn get_code(&self) -> Code {
        match self {
            Self::Put(error) => error.get_code(),
            _ => Code::InvalidParams,
        }
    }
}

impl Api {
    fn check_block(&self, block: Vec<Text<Commitment>>) -> RpcResult<BlockCommitments> {
        check_count(block.len(), MAX_BLOBS, "blobs")?;
        block.into_iter().map(|commitment| self.check_blob(commitment.0, 0..CELLS)).collect()
    }
}

fn check_count(count: usize, max_count: usize, item_name: &str) -> RpcResult<()> {
    let create_error = || {
        Code::InvalidParams
            .with_message(format!("a call takes at most {max_count} {item_name}, not {count}"))
    };
    (count <= max_count).then_some(()).ok_or_else(create_error)
}

/// Returns the blob, with its commitment and proofs if they are given.
fn parse_blob(parts: BlobParts) -> Result<(Blob, Option<ProvenBlob>), Box<dyn std::error::Error>> {
    let blob = Blob::new(parts.blob.0)?;
    let (commitment, proofs) = match (parts.commitment, parts.proofs) {
        (Some(Text(commitment)), Some(proofs)) => (commitment, proofs),
        (None, None) => return Ok((blob, None)),
        _ => return Err("`commitment` and `proofs` must be given together".into()),
    };
    let parse_proof =
        |Hex(proof): &Hex| proof[..].try_into().or(Err(CellError::Proof(proof.len())));
    let proofs = proofs.iter().map(parse_proof).collect::<Result<_, _>>()?;
    Ok((blob.clone(), Some(ProvenBlob { blob, commitment, proofs })))
}

#[async_trait]
impl BlocksServer for Api {
    async fn put_block(
        &self,
        blobs: Vec<BlobParts>,
        options: Option<Options>,
    ) -> RpcResult<Vec<Text<Commitment>>> {
        check_count(blobs.len(), MAX_BLOBS, "blobs")?;
        if options.is_some_and(|options| options.pin) {
            return Err(Code::InvalidParams.with_message("a block cannot be pinned".to_owned()));
        }
        let blobs = parse_items(blobs, "blob", parse_blob)?;
        let unproven =
            blobs.iter().filter(|(_, proven)| proven.is_none()).map(|(blob, _)| blob.clone());
        let mut computed = prove_blobs(unproven.collect()).await.into_iter();
        let add_proofs = |(blob, proven): (Blob, Option<ProvenBlob>)| {
            proven.or_else(|| {
                let cells = computed.next()?;
                let proofs = cells.iter().map(Cell::get_proof).copied().collect();
                Some(ProvenBlob { blob, commitment: cells[0].commitment(), proofs })
            })
        };
        let blobs = Vec::from_iter(blobs.into_iter().filter_map(add_proofs));
        let commitments = Vec::from_iter(blobs.iter().map(|blob| Text(blob.commitment)));
        self.check_block(commitments.clone())?;
        let options = options.unwrap_or_default().to_put_options();
        self.create_das().publish_block(&blobs, &options).await.map_err(ToRpcError::into_rpc)?;
        Ok(commitments)
    }

    async fn sample_block(
        &self,
        block: Vec<Text<Commitment>>,
        column_count: Option<u8>,
        options: Option<Options>,
    ) -> RpcResult<BlockResult> {
        let defaults = BlockSampleOptions::default();
        let column_count = column_count.unwrap_or(defaults.column_count);
        if !(1..=CELLS).contains(&column_count) {
            return Err(Code::InvalidParams.with_message(format!(
                "a sampler draws 1 to {CELLS} columns, not {column_count}"
            )));
        }
        let timeout = options.unwrap_or_default().get_timeout().unwrap_or(defaults.timeout);
        let options = BlockSampleOptions { column_count, timeout, ..defaults };
        let mut events = self.create_das().sample_block(&self.check_block(block)?, &options);
        loop {
            match events.try_next().await.map_err(ToRpcError::into_rpc)? {
                Some(SamplingEvent::Verdict(BlockVerdict::Available { doubt })) => {
                    return Ok(BlockResult::Available { doubt });
                }
                Some(SamplingEvent::Verdict(BlockVerdict::Missing(columns))) => {
                    return Ok(BlockResult::Missing { columns });
                }
                Some(SamplingEvent::Column(_)) => {}
                None => {
                    return Err(
                        Code::Incomplete.with_message("the sampling has ended without a verdict")
                    );
                }
            }
        }
    }

    async fn get_columns(
        &self,
        block: Vec<Text<Commitment>>,
        indices: Vec<u8>,
        options: Option<Options>,
    ) -> RpcResult<Vec<ColumnParts>> {
        if let Some(index) = indices.iter().find(|index| **index >= CELLS) {
            return Err(Code::InvalidParams.with_message(CellError::Index((*index).into())));
        }
        check_count(block.len() * indices.len(), MAX_CELLS, "cells")?;
        let timeout = options
            .unwrap_or_default()
            .get_timeout()
            .unwrap_or(BlockSampleOptions::default().timeout);
        let columns = self.create_das().fetch_columns(&self.check_block(block)?, indices, timeout);
        let split_column = |Column { index, cells }| ColumnParts {
            index,
            cells: cells.iter().map(CellParts::from).collect(),
        };
        let mut columns: Vec<_> =
            columns.map_ok(split_column).try_collect().await.map_err(ToRpcError::into_rpc)?;
        columns.sort_by_key(|column| column.index);
        Ok(columns)
    }

    async fn get_block_blob(
        &self,
        block: Vec<Text<Commitment>>,
        Text(hash): Text<VersionedHash>,
        options: Option<Options>,
    ) -> RpcResult<Hex> {
        let (block, timeout) =
            (self.check_block(block)?, options.unwrap_or_default().get_timeout());
        let blob = self
            .create_das()
            .get_block_blob(&block, hash, timeout)
            .await
            .map_err(ToRpcError::into_rpc)?;
        let blob = blob.ok_or_else(|| {
            Code::InvalidParams
                .with_message(format!("no commitment of the block has the versioned hash {hash}"))
        })?;
        Ok(Hex(blob.as_bytes().to_vec()))
    }
}
