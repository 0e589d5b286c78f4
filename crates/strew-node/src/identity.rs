//! The node's key, from which its id is derived.

use std::{
    io::{self, Write},
    path::Path,
};

use enr::CombinedKey;
use tempfile::NamedTempFile;

use crate::{disk::sync_directory, error::Error, settings::read_text};

/// Reads `node.key` in `directory`, or creates it.
pub(crate) fn load_key(directory: &Path) -> Result<[u8; 32], Error> {
    let path = directory.join("node.key");
    let wrap_error = |error| Error::File(path.clone(), error);
    if !path.try_exists().map_err(wrap_error)? {
        create_key_file(directory, &path).map_err(wrap_error)?;
    }
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::mode(&path.metadata().map_err(wrap_error)?) & 0o077 != 0 {
        return Err(Error::Content(path, "others can read this key; run `chmod 600` on it".into()));
    }
    let secret = const_hex::decode_to_array::<_, 32>(read_text(&path)?.trim()).ok();
    let key = secret.filter(|&(mut secret)| CombinedKey::secp256k1_from_bytes(&mut secret).is_ok());
    key.ok_or_else(|| Error::Content(path, "not a secp256k1 key of 64 hex digits".into()))
}

/// A temporary file has mode 0600 from the start, and is renamed only when complete.
fn create_key_file(directory: &Path, path: &Path) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(directory)?;
    writeln!(file, "{}", const_hex::encode(CombinedKey::generate_secp256k1().encode()))?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    sync_directory(directory)
}
