//! Creates and opens the directory of the database.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use tempfile::TempDir;
use xxhash_rust::xxh3::xxh3_128;

use super::{
    error::{DiskError, FORMAT},
    schema::Keyspaces,
};

/// Holds the format number as text, so that a newer format is refused without being modified.
const FORMAT_FILE: &str = "format";

pub(super) fn open_database(path: &Path) -> Result<Keyspaces, DiskError> {
    if !path.try_exists()? || fs::read_dir(path)?.next().is_none() {
        // The directory appears atomically, so one that lacks a part is damaged rather than new.
        let directory = TempDir::new_in(get_parent(path))?;
        drop(create_database(directory.path())?);
        match rename_durably(directory.path(), path) {
            // If another node has created it first, opening it fails on the lock.
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            result => result?,
        }
    }
    let text = read_if_exists(&path.join(FORMAT_FILE))?.unwrap_or_default();
    let format = String::from_utf8_lossy(&text).trim().parse().ok();
    match format {
        Some(FORMAT) => check_manifests(path).and_then(|()| Keyspaces::open(path, false)),
        Some(newer) if newer > FORMAT => Err(DiskError::Newer(newer)),
        _ => Err(DiskError::Damaged("it has no format number".into())),
    }
}

/// fjall does not verify the manifest of a keyspace, which lists its files. With a damaged one it may
/// abort the process or delete files, and it deletes a keyspace that has none.
fn check_manifests(path: &Path) -> Result<(), DiskError> {
    let entries = fs::read_dir(path.join("keyspaces"))?.collect::<io::Result<Vec<_>>>()?;
    let mut directories = entries.iter().map(fs::DirEntry::path).filter(|path| path.is_dir());
    directories.try_for_each(|directory| match has_valid_manifest(&directory)? {
        true => Ok(()),
        false => Err(DiskError::Damaged(format!("{directory:?} has no valid manifest"))),
    })
}

/// The file `current` begins with the number of the manifest and its checksum.
fn has_valid_manifest(keyspace: &Path) -> io::Result<bool> {
    let current = read_if_exists(&keyspace.join("current"))?.unwrap_or_default();
    let Some((number, checksum)) = current.split_first_chunk() else { return Ok(false) };
    let manifest = read_if_exists(&keyspace.join(format!("v{}", u64::from_le_bytes(*number))))?;
    // A running node may have just replaced it. fjall then reports the lock, or else the missing file.
    Ok(manifest.is_none_or(|manifest| checksum.starts_with(&xxh3_128(&manifest).to_le_bytes())))
}

fn read_if_exists(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn create_database(path: &Path) -> Result<Keyspaces, DiskError> {
    let keyspaces = Keyspaces::open(path, true)?;
    let mut file = File::create(path.join(FORMAT_FILE))?;
    writeln!(file, "{FORMAT}")?;
    file.sync_all()?;
    sync_directory(path)?;
    Ok(keyspaces)
}

pub(super) fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_directory(get_parent(to))
}

pub(super) fn get_parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.is_empty()).unwrap_or(".".as_ref())
}

/// Makes the names of new files durable.
pub(crate) fn sync_directory(directory: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
}
