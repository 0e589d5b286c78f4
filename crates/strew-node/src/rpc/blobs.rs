//! The methods for Ethereum blobs.

use std::iter;

use jsonrpsee::{core::RpcResult, proc_macros::rpc};
use serde::{Deserialize, Serialize};
use strew::async_trait;
use strew_das::{
    Availability, Blob, CELLS, Cell, CellError, Commitment, Das, RecoverError, SampleOptions,
    prove_blobs,
};

use super::{
    api::Api,
    errors::{Code, ToRpcError},
    types::Options,
};
use crate::text::{Hex, Text};

/// The fields of a cell.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CellParts {
    /// The commitment of its blob.
    pub commitment: Text<Commitment>,
    /// Its index in the extended blob.
    pub index: u64,
    /// Its 2,048 bytes.
    pub cell: Hex,
    /// Its proof.
    pub proof: Hex,
}

impl From<&Cell> for CellParts {
    fn from(cell: &Cell) -> Self {
        Self {
            commitment: Text(cell.commitment()),
            index: cell.get_index().into(),
            cell: Hex(cell.get_data().into()),
            proof: Hex(cell.get_proof().into()),
        }
    }
}

/// The result of sampling.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "camelCase")]
pub enum SamplingResult {
    /// The blob can be recovered.
    Available {
        /// The probability of this result for a blob that cannot.
        doubt: f64,
    },
    /// The blob cannot be recovered.
    Unavailable,
    /// Too few nodes have responded.
    Inconclusive,
}

/// The methods for blobs.
#[rpc(server, client, namespace = "strew")]
pub trait Blobs {
    /// Commits to blobs and stores their cells.
    #[method(name = "putBlobs")]
    async fn put_blobs(
        &self,
        blobs: Vec<Hex>,
        options: Option<Options>,
    ) -> RpcResult<Vec<Text<Commitment>>>;

    /// Stores cells that have their proofs.
    #[method(name = "putCells")]
    async fn put_cells(&self, cells: Vec<CellParts>, options: Option<Options>) -> RpcResult<()>;

    /// Samples a blob.
    #[method(name = "sampleBlob")]
    async fn sample_blob(
        &self,
        blob: Text<Commitment>,
        confidence: Option<f64>,
        options: Option<Options>,
    ) -> RpcResult<SamplingResult>;

    /// Reads a blob, from any 64 of its cells.
    #[method(name = "getBlob")]
    async fn get_blob(&self, blob: Text<Commitment>, options: Option<Options>) -> RpcResult<Hex>;

    /// Reads a blob, and stores the missing cells again.
    #[method(name = "repairBlob")]
    async fn repair_blob(&self, blob: Text<Commitment>, options: Option<Options>)
    -> RpcResult<Hex>;

    /// Pins a blob, or some of its cells.
    #[method(name = "pinBlob")]
    async fn pin_blob(
        &self,
        blob: Text<Commitment>,
        cells: Option<Vec<u8>>,
        options: Option<Options>,
    ) -> RpcResult<()>;
}

impl ToRpcError for RecoverError {
    fn get_code(&self) -> Code {
        match self {
            Self::Unavailable { .. } => Code::NotFound,
            Self::Get(error) => error.get_code(),
            Self::Put(error) => error.get_code(),
            _ => Code::Incomplete,
        }
    }
}

impl Api {
    pub(super) fn create_das(&self) -> Das {
        Das::new(self.node.clone())
    }

    /// Fails if the node denies the key of the blob, or of one of the cells with these `indices`.
    pub(super) fn check_blob(
        &self,
        commitment: Commitment,
        indices: impl IntoIterator<Item = u8>,
    ) -> RpcResult<Commitment> {
        let cell_keys = indices.into_iter().map(|index| commitment.compute_cell_key(index));
        for key in iter::once(commitment.compute_key()).chain(cell_keys) {
            self.denylist.check_key(key)?;
        }
        Ok(commitment)
    }

    /// Fails if `value` is a cell, and the node denies its key or the key of its blob.
    pub(super) fn check_cell_value(&self, value: &[u8]) -> RpcResult<()> {
        Cell::from_value(value.to_vec().into()).map_or(Ok(()), |cell| self.check_cell(&cell))
    }

    fn check_cell(&self, cell: &Cell) -> RpcResult<()> {
        self.check_blob(cell.commitment(), [cell.get_index()]).map(drop)
    }

    /// Fails if `options` request a pin that the node would refuse after the put.
    pub(super) async fn check_pin_options(&self, options: &Options) -> RpcResult<()> {
        if options.pin {
            self.node.pin([], &options.to_pin_options()).await.map_err(ToRpcError::into_rpc)?;
        }
        Ok(())
    }

    /// Publishes no cell if any is denied.
    async fn publish_cells(&self, cells: Vec<Cell>, options: &Options) -> RpcResult<()> {
        cells.iter().try_for_each(|cell| self.check_cell(cell))?;
        self.create_das()
            .publish_cells(cells, &options.to_put_options())
            .await
            .map(drop)
            .map_err(ToRpcError::into_rpc)
    }
}

/// Parses each of `items`. The error has the index of the first invalid one.
pub(super) fn parse_items<T, U, E: std::fmt::Display>(
    items: Vec<T>,
    item_name: &str,
    parse_item: impl Fn(T) -> Result<U, E>,
) -> RpcResult<Vec<U>> {
    let invalid =
        |index, error| Code::InvalidParams.with_message(format!("{item_name} {index}: {error}"));
    items
        .into_iter()
        .enumerate()
        .map(|(index, item)| parse_item(item).map_err(|error| invalid(index, error)))
        .collect()
}

#[async_trait]
impl BlobsServer for Api {
    async fn put_blobs(
        &self,
        blobs: Vec<Hex>,
        options: Option<Options>,
    ) -> RpcResult<Vec<Text<Commitment>>> {
        let (blobs, options) =
            (parse_items(blobs, "blob", |blob| Blob::new(blob.0))?, options.unwrap_or_default());
        self.check_pin_options(&options).await?;
        let cells = prove_blobs(blobs).await;
        let commitments: Vec<_> = cells.iter().map(|cells| cells[0].commitment()).collect();
        self.publish_cells(cells.concat(), &options).await?;
        for commitment in commitments.iter().filter(|_| options.pin) {
            self.pin_blob(Text(*commitment), None, Some(options)).await?;
        }
        Ok(commitments.into_iter().map(Text).collect())
    }

    async fn put_cells(&self, cells: Vec<CellParts>, options: Option<Options>) -> RpcResult<()> {
        let cells = parse_items(cells, "cell", |c| {
            Cell::new(c.commitment.0, c.index, &c.cell.0, &c.proof.0)
        })?;
        self.publish_cells(cells, &options.unwrap_or_default()).await
    }

    async fn sample_blob(
        &self,
        blob: Text<Commitment>,
        confidence: Option<f64>,
        options: Option<Options>,
    ) -> RpcResult<SamplingResult> {
        let defaults = SampleOptions::default();
        let confidence = confidence.map_or(Ok(defaults.confidence), TryInto::try_into);
        let options = SampleOptions {
            confidence: confidence.map_err(|error| Code::InvalidParams.with_message(error))?,
            timeout: options.unwrap_or_default().get_timeout().unwrap_or(defaults.timeout),
        };
        let blob = self.check_blob(blob.0, [])?;
        Ok(match self.create_das().sample(blob, &options).await.map_err(ToRpcError::into_rpc)? {
            Availability::Available { doubt } => SamplingResult::Available { doubt },
            Availability::Unavailable => SamplingResult::Unavailable,
            Availability::Inconclusive => SamplingResult::Inconclusive,
        })
    }

    async fn get_blob(&self, blob: Text<Commitment>, options: Option<Options>) -> RpcResult<Hex> {
        let blob = self
            .create_das()
            .get(self.check_blob(blob.0, [])?, options.unwrap_or_default().get_timeout())
            .await;
        Ok(Hex(blob.map_err(ToRpcError::into_rpc)?.as_bytes().to_vec()))
    }

    async fn repair_blob(
        &self,
        blob: Text<Commitment>,
        options: Option<Options>,
    ) -> RpcResult<Hex> {
        let repaired = self
            .create_das()
            .repair(
                self.check_blob(blob.0, 0..CELLS)?,
                &options.unwrap_or_default().to_put_options(),
            )
            .await;
        Ok(Hex(repaired.map_err(ToRpcError::into_rpc)?.0.as_bytes().to_vec()))
    }

    async fn pin_blob(
        &self,
        blob: Text<Commitment>,
        cells: Option<Vec<u8>>,
        options: Option<Options>,
    ) -> RpcResult<()> {
        if let Some(index) = cells.iter().flatten().find(|index| **index >= CELLS) {
            return Err(Code::InvalidParams.with_message(CellError::Index((*index).into())));
        }
        let options = options.unwrap_or_default().to_pin_options();
        let indices = cells.unwrap_or_else(|| (0..CELLS).collect());
        let commitment = self.check_blob(blob.0, indices.iter().copied())?;
        self.create_das()
            .pin(commitment, Some(&indices), &options)
            .await
            .map_err(ToRpcError::into_rpc)
    }
}
