//! The keys that calls may not name or put.

use std::{collections::HashSet, sync::Arc};

use jsonrpsee::core::RpcResult;
use strew::Key;

use super::errors::Code;

#[derive(Clone, Default)]
pub(super) struct Denylist(pub(super) Arc<HashSet<Key>>);

impl Denylist {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns `key`, or an error if it is denied.
    pub(super) fn check_key(&self, key: Key) -> RpcResult<Key> {
        match self.0.contains(&key) {
            true => Err(Code::Refused.with_message(format!("this node denies {key}"))),
            false => Ok(key),
        }
    }
}
