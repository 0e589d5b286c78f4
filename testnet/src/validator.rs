//! A validator that charges a simulated node for KZG proofs.

use std::{borrow::Cow, sync::Arc};

use strew::{Bytes, ContentHash, Kind, Validator, Validity, async_trait};
use strew_das::CELL_VALUE_BYTES;
use strew_sim::{Endpoint, compute_kzg_cost};

/// Accepts what [`ContentHash`] accepts, after the CPU time of one cell proof for each value,
/// or of as many as the value has whole cells.
pub(crate) struct KzgCostValidator(pub(crate) Arc<Endpoint>);

#[async_trait]
impl Validator for KzgCostValidator {
    fn kind(&self) -> Kind {
        ContentHash.kind()
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        ContentHash.name(value)
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        let cell_counts = values.iter().map(|value| (value.len() / CELL_VALUE_BYTES).max(1));
        self.0.consume_cpu(compute_kzg_cost(cell_counts.sum())).await;
        ContentHash.verify(values).await
    }
}
