//! Bounded lists.

use ssz::BitList;
use ssz_types::{
    VariableList,
    typenum::{U16384, Unsigned},
};

pub use crate::octets::Octets;
pub(crate) use crate::octets::join_chunks;

/// One bit for each key of a batch.
pub type Bits = BitList<U16384>;

/// Collects the first `N` of `items`.
pub fn list<T, N: Unsigned>(items: impl IntoIterator<Item = T>) -> VariableList<T, N> {
    VariableList::new(items.into_iter().take(N::USIZE).collect())
        .expect("the length is truncated to the list's limit")
}

/// Collects `flags`, truncated to the maximum number of keys in a batch.
pub fn bits(flags: impl ExactSizeIterator<Item = bool>) -> Bits {
    let len = flags.len().min(Bits::max_len());
    let mut bits = Bits::with_capacity(len).expect("the length is truncated to the list's limit");
    for (index, flag) in flags.take(len).enumerate() {
        bits.set(index, flag).expect("index is less than len");
    }
    bits
}

/// The indices of the set bits.
pub fn positions(bits: &Bits) -> impl Iterator<Item = usize> {
    bits.iter().enumerate().filter_map(|(index, is_set)| is_set.then_some(index))
}
