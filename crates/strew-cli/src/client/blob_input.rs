//! The blob files and the cell indices that `strew blob` takes.

use std::path::Path;

use anyhow::{Context, ensure};
use strew_das::{BLOB_BYTES, Blob, CELLS};
use strew_node::{
    Hex,
    parse::{ValueError, parse_list},
};

use super::input::Input;

/// Enough to report the blob count of the Beacon API's JSON for a full block.
const MAX_FILE_BYTES: usize = 256 * BLOB_BYTES;

/// The value of one `--cells` or `--columns` flag.
pub(super) type CellIndices = Vec<u8>;

/// Parses a list of indices and inclusive ranges, such as `0-63,100`.
pub(super) fn parse_cell_indices(text: &str) -> anyhow::Result<CellIndices> {
    let parse_range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        match (first.trim().parse::<u8>(), last.trim().parse()) {
            (Ok(first), Ok(last)) if first <= last && last < CELLS => Ok(first..=last),
            _ => Err(format!("{item:?} is not an index or an ascending range within 0-127")),
        }
    };
    let indices: Vec<_> = parse_list(text, parse_range)?.into_iter().flatten().collect();
    ensure!(!indices.is_empty(), ValueError::Empty);
    Ok(indices)
}

pub(super) async fn read_blob(path: &Path) -> anyhow::Result<Hex> {
    let file = Input::open(path).await?.read_chunk(MAX_FILE_BYTES + 1).await?;
    ensure!(
        file.len() <= MAX_FILE_BYTES,
        "{path:?} has over {MAX_FILE_BYTES} bytes, and a blob has {BLOB_BYTES}"
    );
    let blob = Blob::parse(&file).with_context(|| format!("{path:?} is not a blob"))?;
    Ok(Hex(blob.as_bytes().to_vec()))
}
