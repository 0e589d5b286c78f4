//! The names of the sample kinds, in the settings and in the RPC.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use strew::Kind;

/// A kind of sample that a node supports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KindName {
    /// Any value, addressed by its hash. Files consist of these
    #[default]
    Content,
    /// The KZG cells of Ethereum blobs, alone or in the columns of a block
    Cell,
}

impl From<KindName> for Kind {
    fn from(name: KindName) -> Self {
        match name {
            KindName::Content => Self::CONTENT,
            KindName::Cell => strew_das::CELL,
        }
    }
}
