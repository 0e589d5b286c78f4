//! Messages that announce provider records, authenticate their holders and query them.

use ssz_derive::{Decode, Encode};
use ssz_types::{
    VariableList,
    typenum::{U256, U2048, Unsigned},
};

use super::{
    OFFSET, Record,
    list::list,
    routing::{CloserNodes, Hints},
};
use crate::{
    id::{Key, NodeId},
    octets::Octets,
};

/// The maximum number of hashes in one [`BatchStore`].
pub const MAX_BATCH_STORE_HASHES: usize = U256::USIZE;

/// The maximum number of keys in one [`GetProviders`].
pub const MAX_PROVIDER_KEYS: usize = U256::USIZE;

/// The maximum number of holders per key in one response.
pub const MAX_LISTINGS_PER_KEY: usize = 16;

/// The maximum number of listings in one [`Providers`].
pub const MAX_LISTINGS: usize = U2048::USIZE;

/// A secret shared by a holder and one receiver.
pub type Token = [u8; 16];

/// Which blocks of an item are held: all of them, or some of the first 256.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[ssz(struct_behaviour = "transparent")]
pub struct Coverage(Octets<32>);

impl Coverage {
    /// The whole item.
    pub fn whole() -> Self {
        Self::default()
    }

    /// The coverage of `blocks`, or `None` if `blocks` is empty.
    pub fn of(blocks: impl IntoIterator<Item = u8>) -> Option<Self> {
        let mut bitmap = Vec::new();
        for block in blocks {
            let byte = usize::from(block / 8);
            bitmap.resize(bitmap.len().max(byte + 1), 0);
            bitmap[byte] |= 1 << (block % 8);
        }
        Octets::new(bitmap).filter(|bitmap| !bitmap.is_empty()).map(Self)
    }

    /// Whether the whole item is held.
    pub fn is_whole(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `block` is held.
    pub fn contains(&self, block: u8) -> bool {
        self.is_whole()
            || self.0.get(usize::from(block / 8)).is_some_and(|byte| byte >> (block % 8) & 1 == 1)
    }
}

/// Announces one record.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Store {
    /// The holder of the item. Must equal the sender.
    pub holder: NodeId,
    /// The token that the receiver has granted the holder.
    pub token: Token,
    /// The key of the item.
    pub hash: Key,
    /// The blocks of the item that are held.
    pub coverage: Coverage,
}

/// Announces records of one holder.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct BatchStore {
    /// The holder of the items. Must equal the sender.
    pub holder: NodeId,
    /// The token that the receiver has granted the holder.
    pub token: Token,
    /// The keys of the items.
    pub hashes: VariableList<Key, U256>,
    /// The items that are only partially held.
    partial: VariableList<Partial, U256>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
struct Partial {
    position: u8,
    coverage: Coverage,
}

impl BatchStore {
    /// A batch of at most [`MAX_BATCH_STORE_HASHES`] entries.
    pub fn new(holder: NodeId, token: Token, entries: &[(Key, Coverage)]) -> Self {
        let partial = (0..=u8::MAX).zip(entries).filter(|(_, (_, coverage))| !coverage.is_whole());
        Self {
            holder,
            token,
            hashes: list(entries.iter().map(|(key, _)| *key)),
            partial: list(
                partial.map(|(position, (_, coverage))| Partial {
                    position,
                    coverage: coverage.clone(),
                }),
            ),
        }
    }

    /// Each key with its coverage.
    pub fn entries(&self) -> impl Iterator<Item = (Key, Coverage)> {
        (0..=u8::MAX).zip(&self.hashes).map(|(position, key)| {
            let partial = self.partial.iter().find(|partial| partial.position == position);
            (*key, partial.map(|partial| partial.coverage.clone()).unwrap_or_default())
        })
    }
}

impl From<Store> for BatchStore {
    fn from(Store { holder, token, hash, coverage }: Store) -> Self {
        Self::new(holder, token, &[(hash, coverage)])
    }
}

/// Requests a token from a receiver.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Prove {
    /// Echoed in the [`Grant`].
    pub nonce: Token,
    /// The holder's ENR. The grant is sent to its address.
    pub record: Record,
}

/// Delivers a token to a holder. It is sent as a request, so only the owner of the holder's private
/// key can decrypt it.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Grant {
    /// The nonce of the [`Prove`].
    pub nonce: Token,
    /// The token that authenticates the holder's announcements.
    pub token: Token,
}

/// Requests the holders of `keys`.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct GetProviders {
    /// The number of closest nodes to return for each key.
    pub among: u16,
    /// The peers that the originator knows.
    pub hints: Hints,
    /// The keys.
    pub keys: VariableList<Key, U256>,
}

impl GetProviders {
    /// The size of the request without keys or hints.
    pub const BASE: usize = 1 + 2 + Hints::BASE + OFFSET;
}

/// The response to [`GetProviders`].
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Providers {
    /// Holders of the keys.
    pub listings: VariableList<Listing, U2048>,
    /// The closest nodes to the keys.
    pub closer: CloserNodes,
}

/// One holder of one key.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Listing {
    /// The index of the key in the request.
    pub position: u8,
    /// The holder's ENR.
    pub record: Record,
    /// The blocks that the holder has.
    pub coverage: Coverage,
}
