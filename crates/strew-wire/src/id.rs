//! Identifiers in the 256-bit keyspace: node ids and sample keys.

use std::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    str::FromStr,
};

use sha2::{Digest, Sha256};
use ssz_derive::{Decode, Encode};

/// Selects how a sample's key is derived from its value, and how the value is verified.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Encode, Decode)]
#[ssz(struct_behaviour = "transparent")]
pub struct Kind(pub u8);

impl Kind {
    /// Samples whose name is the value itself.
    pub const CONTENT: Self = Self(0);
}

/// Text that is not 32 bytes in hex.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("expected 64 hex digits: {0}")]
pub struct ParseIdError(#[from] const_hex::FromHexError);

/// Removes all whitespace and the surrounding quotes from `text`.
pub fn normalize_input(text: &str) -> String {
    let text: String = text.split_whitespace().collect();
    text.trim_matches(['"', '\'', '`', '“', '”', '‘', '’']).into()
}

/// Splits `id` into two integers, which hash and compare several times faster than bytes.
#[inline]
fn split_u128(id: &[u8; 32]) -> [u128; 2] {
    std::array::from_fn(|half| u128::from_be_bytes(id.as_chunks().0[half]))
}

macro_rules! define_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Encode, Decode)]
        #[ssz(struct_behaviour = "transparent")]
        pub struct $name(pub [u8; 32]);

        impl Hash for $name {
            #[inline]
            fn hash<H: Hasher>(&self, state: &mut H) {
                split_u128(&self.0).into_iter().for_each(|half| state.write_u128(half));
            }
        }

        impl Ord for $name {
            #[inline]
            fn cmp(&self, other: &Self) -> Ordering {
                split_u128(&self.0).cmp(&split_u128(&other.0))
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(const_hex::Buffer::<32, true>::new().format(&self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "0x{}..", const_hex::encode(&self.0[..4]))
            }
        }

        /// Parses hex in either case, with or without `0x`, quotes and surrounding whitespace.
        impl FromStr for $name {
            type Err = ParseIdError;

            fn from_str(text: &str) -> Result<Self, ParseIdError> {
                Ok(Self(const_hex::decode_to_array(normalize_input(text).to_ascii_lowercase())?))
            }
        }
    };
}

define_id! {
    /// A node's discv5 id.
    NodeId
}

define_id! {
    /// The key of a sample. The nodes with the smallest XOR distance to it store the sample.
    Key
}

impl Key {
    /// Derives the key of the sample `name`. The hash includes `kind` for domain separation.
    pub fn new(kind: Kind, name: &[u8]) -> Self {
        Self(Sha256::new().chain_update([kind.0]).chain_update(name).finalize().into())
    }

    /// The XOR distance to a node, which orders as a big-endian number.
    #[inline]
    pub fn distance(&self, node: &NodeId) -> [u8; 32] {
        std::array::from_fn(|i| self.0[i] ^ node.0[i])
    }

    /// The length of the common prefix of this key and `node` in bits, from 0 to 256.
    #[inline]
    pub fn shared_bits(&self, node: &NodeId) -> usize {
        let words = self.0.as_chunks::<8>().0.iter().zip(node.0.as_chunks::<8>().0);
        for (i, (a, b)) in words.enumerate() {
            let difference = u64::from_be_bytes(*a) ^ u64::from_be_bytes(*b);
            if difference != 0 {
                return i * 64 + difference.leading_zeros() as usize;
            }
        }
        256
    }

    /// Bit `index`, counted from the most significant.
    #[inline]
    pub fn bit(&self, index: u8) -> bool {
        self.0[usize::from(index / 8)] & (0x80 >> (index % 8)) != 0
    }

    /// This key with bit `index` inverted.
    #[must_use]
    pub fn flip(mut self, index: u8) -> Self {
        self.0[usize::from(index / 8)] ^= 0x80 >> (index % 8);
        self
    }
}

impl NodeId {
    /// The key at distance 0 from this node id.
    #[inline]
    pub fn key(&self) -> Key {
        Key(self.0)
    }

    /// The last 4 bytes, which tell apart the nodes that are close to one key.
    #[inline]
    pub fn get_suffix(&self) -> u32 {
        let [.., a, b, c, d] = self.0;
        u32::from_le_bytes([a, b, c, d])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_bits_ends_at_first_flipped_bit() {
        let node = NodeId([0xa5; 32]);
        assert_eq!(node.key().shared_bits(&node), 256);
        for bit in 0..=255 {
            let key = node.key().flip(bit);
            assert_eq!(key.shared_bits(&node), usize::from(bit));
            assert_ne!(key.bit(bit), node.key().bit(bit));
        }
    }

    #[test]
    fn key_parsing_accepts_prefix_case_quotes_and_whitespace() {
        let key = Key::new(Kind::CONTENT, b"sample");
        let text = key.to_string();
        for input in [&text, &text[2..], &text.to_uppercase(), &format!(" \"{text}\"\r\n")] {
            assert_eq!(input.parse(), Ok(key));
        }
        assert!(text[..60].parse::<Key>().is_err());
    }
}
