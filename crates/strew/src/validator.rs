//! Validation of sample values.

use std::{borrow::Cow, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use strew_wire::{Key, Kind, NodeId};

/// A validator's result for one value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Validity {
    /// The value is valid for its name.
    Valid,
    /// The value is permanently invalid.
    Invalid,
    /// The value cannot be verified yet, for example before its block has been received. It is
    /// neither stored nor returned.
    Unknown,
}

/// Defines a kind of sample.
///
/// A value determines its own key: the key is the hash of the kind and of a name that the value
/// contains. Therefore only a valid value for a key can be stored under it.
#[async_trait]
pub trait Validator: Send + Sync + 'static {
    /// The kind that this validator is for.
    fn kind(&self) -> Kind;

    /// The name that `value` claims, or `None` if it is malformed. Must be cheap.
    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>>;

    /// Verifies each of `values`, all of which have a name. Run CPU-intensive work on another
    /// thread.
    async fn verify(&self, values: &[Bytes]) -> Vec<Validity>;

    /// Like [`verify`](Self::verify), with the sender of each value, for a validator that schedules
    /// its work fairly among senders. A node calls this method.
    async fn verify_from(&self, values: &[Bytes], _senders: &[NodeId]) -> Vec<Validity> {
        self.verify(values).await
    }

    /// The key of `value`, or `None` if it is malformed.
    fn key(&self, value: &[u8]) -> Option<Key> {
        Some(Key::new(self.kind(), &self.name(value)?))
    }
}

/// The validator of [`Kind::CONTENT`]: any value, addressed by its hash.
#[derive(Clone, Copy, Debug, Default)]
pub struct ContentHash;

#[async_trait]
impl Validator for ContentHash {
    fn kind(&self) -> Kind {
        Kind::CONTENT
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        Some(value.into())
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        vec![Validity::Valid; values.len()]
    }
}

/// Returns one `Validity` per value. Those that no validator returns are `Unknown`.
pub(crate) async fn verify_values(
    validator: Option<&Arc<dyn Validator>>,
    values: &[Bytes],
    senders: &[NodeId],
) -> impl Iterator<Item = Validity> + use<> {
    let validities = match validator {
        Some(validator) if !values.is_empty() => validator.verify_from(values, senders).await,
        _ => Vec::new(),
    };
    validities.into_iter().chain(std::iter::repeat(Validity::Unknown)).take(values.len())
}
