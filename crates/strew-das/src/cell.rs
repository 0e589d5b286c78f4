//! Cells as samples. No I/O.

use std::{fmt, str::FromStr};

use strew::{Bytes, Key, Kind, wire::normalize_input};

/// The kind of the samples that are cells.
pub const CELL: Kind = Kind(1);

/// The number of cells per blob.
pub const CELLS: u8 = c_kzg::CELLS_PER_EXT_BLOB as u8;

/// The number of cells that recover a blob. The first `RECOVERY_THRESHOLD` cells are the blob
/// itself.
pub const RECOVERY_THRESHOLD: usize = CELLS as usize / 2;

/// The size of a cell's data.
pub const CELL_BYTES: usize = c_kzg::BYTES_PER_CELL;

/// The size of a commitment or a proof.
const POINT_BYTES: usize = 48;

/// The size of a name: commitment and index.
pub(crate) const NAME_BYTES: usize = POINT_BYTES + 1;

/// The size of a cell as a sample: commitment, index, proof and data.
pub const CELL_VALUE_BYTES: usize = NAME_BYTES + POINT_BYTES + CELL_BYTES;

/// The KZG commitment of a blob.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Commitment(pub [u8; POINT_BYTES]);

/// Text that is not 48 bytes in hex.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("a commitment has 96 hex digits: {0}")]
pub struct ParseCommitmentError(#[from] const_hex::FromHexError);

/// A cell with its commitment, index and proof. Constructing one does not verify the proof.
#[derive(Clone, PartialEq, Eq)]
pub struct Cell(Bytes);

/// Why a cell cannot be constructed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CellError {
    /// The index is too high.
    #[error("the cells of a blob are 0 to 127, not {0}")]
    Index(u64),
    /// The data has this length.
    #[error("a cell has {CELL_BYTES} bytes, not {0}")]
    Data(usize),
    /// The proof has this length.
    #[error("a proof has {POINT_BYTES} bytes, not {0}")]
    Proof(usize),
}

impl Commitment {
    /// The key under which the blob's providers announce it.
    pub fn compute_key(&self) -> Key {
        Key::new(CELL, &self.0)
    }

    /// The key of one of its cells.
    pub fn compute_cell_key(&self, index: u8) -> Key {
        Key::new(CELL, &[&self.0[..], &[index]].concat())
    }
}

impl Cell {
    /// Constructs a cell from the fields that a block builder has.
    pub fn new(
        commitment: Commitment,
        index: u64,
        data: &[u8],
        proof: &[u8],
    ) -> Result<Self, CellError> {
        match (index, data.len(), proof.len()) {
            (128.., ..) => Err(CellError::Index(index)),
            (_, CELL_BYTES, POINT_BYTES) => {
                Ok(Self([&commitment.0[..], &[index as u8], proof, data].concat().into()))
            }
            (_, CELL_BYTES, len) => Err(CellError::Proof(len)),
            (_, len, _) => Err(CellError::Data(len)),
        }
    }

    /// Reads the value of a sample.
    pub fn from_value(value: Bytes) -> Option<Self> {
        Self::is_value(&value).then_some(Self(value))
    }

    pub(crate) fn is_value(value: &[u8]) -> bool {
        value.len() == CELL_VALUE_BYTES && value[POINT_BYTES] < CELLS
    }

    /// The commitment that it claims to belong to.
    pub fn commitment(&self) -> Commitment {
        Commitment(*self.get_field(0))
    }

    /// Its index in the extended blob.
    pub fn get_index(&self) -> u8 {
        self.0[POINT_BYTES]
    }

    /// Its proof.
    pub fn get_proof(&self) -> &[u8; POINT_BYTES] {
        self.get_field(NAME_BYTES)
    }

    /// Its data.
    pub fn get_data(&self) -> &[u8; CELL_BYTES] {
        self.get_field(NAME_BYTES + POINT_BYTES)
    }

    fn get_field<const N: usize>(&self, start: usize) -> &[u8; N] {
        self.0[start..].first_chunk().expect("the length is checked")
    }
}

impl From<Cell> for Bytes {
    fn from(cell: Cell) -> Self {
        cell.0
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cell({} of {:?})", self.get_index(), self.commitment())
    }
}

impl fmt::Display for Commitment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&const_hex::encode_prefixed(self.0))
    }
}

impl fmt::Debug for Commitment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{}..", const_hex::encode(&self.0[..4]))
    }
}

/// Takes hex in either case, with or without `0x`, quotes and spaces.
impl FromStr for Commitment {
    type Err = ParseCommitmentError;

    fn from_str(text: &str) -> Result<Self, ParseCommitmentError> {
        Ok(Self(const_hex::decode_to_array(normalize_input(text).to_ascii_lowercase())?))
    }
}
