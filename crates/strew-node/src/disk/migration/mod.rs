//! Migrates a database of formats 1 to 3, which is a redb file.
//!
//! The file is copied into `PATH.migrating`. Renaming the file to `PATH.migrated` commits the migration, so one
//! that is interrupted earlier starts again, and one that is interrupted later is completed.

mod source;
#[cfg(test)]
mod tests;

use std::{fs, path::Path};

use self::source::Source;
use super::{
    error::{DiskError, FORMAT},
    opening::{create_database, get_parent, rename_durably},
    space::RESERVED_BYTES,
};

/// Converts the file at `old_path`, if there is one, to a directory at `path`. They may be equal.
pub(super) fn migrate_database(old_path: &Path, path: &Path) -> Result<(), DiskError> {
    let [copy, replaced] =
        ["migrating", "migrated"].map(|extension| path.with_added_extension(extension));
    if old_path.is_file() {
        if path.is_dir() {
            return Err(DiskError::Ambiguous(old_path.into()));
        }
        // Its lock excludes other processes.
        let source = Source::open(old_path)?;
        if copy.try_exists()? {
            fs::remove_dir_all(&copy)?;
        }
        let required_bytes =
            source.count_bytes()? / 10 * 11 + 2 * RESERVED_BYTES.min(source.count_bytes()?);
        if fs4::available_space(get_parent(path))? < required_bytes {
            return Err(DiskError::NoSpaceForMigration(required_bytes));
        }
        tracing::warn!("migrating the database to format {FORMAT}");
        let result = create_database(&copy).and_then(|keyspaces| source.copy_content(&keyspaces));
        result.inspect_err(|_| _ = fs::remove_dir_all(&copy))?;
        rename_durably(old_path, &replaced)?;
    } else if !(replaced.is_file() && (copy.is_dir() || path.is_dir())) {
        return Ok(());
    }
    if !path.try_exists()? {
        rename_durably(&copy, path)?;
    }
    Ok(fs::remove_file(replaced)?)
}
