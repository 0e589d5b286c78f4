//! The blob type and its errors. No I/O.

use strew::Bytes;

/// The size of a blob.
pub const BLOB_BYTES: usize = c_kzg::BYTES_PER_BLOB;

/// The order of BLS12-381's scalar field.
const MODULUS: [u8; 32] = match const_hex::const_decode_to_array(
    b"73eda753299d7d483339d80809a1d80553bda402fffe5bfeffffffff00000001",
) {
    Ok(modulus) => modulus,
    Err(_) => panic!("not hex"),
};

/// 4,096 field elements of 32 big-endian bytes each. Cheap to clone.
#[derive(Clone, PartialEq, Eq)]
pub struct Blob(pub(crate) Bytes);

/// Why bytes are not a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BlobError {
    /// The input has this length.
    #[error("a blob has {BLOB_BYTES} bytes, not {0}")]
    Length(usize),
    /// The text has this many hex digits.
    #[error("a blob in hex has {expected} digits, not {0}", expected = 2 * BLOB_BYTES)]
    Digits(usize),
    /// The text contains a character that is not a hex digit.
    #[error("{found:?} after {digits} hex digits is not a hex digit")]
    NotHex {
        /// The character.
        found: char,
        /// How many digits come before it.
        digits: usize,
    },
    /// The element with this index, from 0, is not below the field's modulus.
    #[error("field element {0}, at byte {byte}, is not below the BLS12-381 modulus", byte = .0 * 32)]
    OutOfRange(usize),
    /// The JSON has a syntax error.
    #[error("the JSON is invalid at line {line}, column {column}")]
    JsonSyntax {
        /// The line, from 1.
        line: usize,
        /// The column, from 1.
        column: usize,
    },
    /// The JSON ends before its last value does.
    #[error("the JSON is truncated")]
    JsonTruncated,
    /// The JSON has this many blobs instead of one.
    #[error("the JSON has {0} blobs in `data`, `blobs` or `blob`, and exactly one is required")]
    JsonBlobCount(usize),
}

impl Blob {
    /// Checks the length and every field element.
    pub fn new(bytes: impl Into<Bytes>) -> Result<Self, BlobError> {
        let bytes = bytes.into();
        if bytes.len() != BLOB_BYTES {
            return Err(BlobError::Length(bytes.len()));
        }
        match bytes.as_chunks().0.iter().position(|element| *element >= MODULUS) {
            Some(index) => Err(BlobError::OutOfRange(index)),
            None => Ok(Self(bytes)),
        }
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &Bytes {
        &self.0
    }
}

impl std::fmt::Debug for Blob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Blob(0x{}..)", const_hex::encode(&self.0[..8]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn field_element_must_be_below_modulus() {
        let mut bytes = vec![0; BLOB_BYTES];
        bytes[64..96].copy_from_slice(&MODULUS);
        assert_eq!(Blob::parse(&bytes), Err(BlobError::OutOfRange(2)));
        bytes[95] -= 1;
        assert!(Blob::parse(&bytes).is_ok());
    }
}
