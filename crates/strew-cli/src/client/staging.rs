//! A temporary file that becomes the content of a regular file once it is complete.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use tempfile::{Builder, NamedTempFile};

const PREFIX: &str = ".strew-";

pub(super) struct StagedFile {
    temporary_file: NamedTempFile,
    /// The path of the target, whose last component is not a symbolic link.
    target_path: PathBuf,
    /// The target, open for writing, if it exists.
    existing_file: Option<File>,
}

impl StagedFile {
    pub(super) fn create_for_new_file(target_path: PathBuf) -> io::Result<Self> {
        let mut builder = Builder::new();
        // The umask applies to this mode.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let temporary_file = create_sibling(&mut builder, &target_path)?;
        Ok(Self { temporary_file, target_path, existing_file: None })
    }

    pub(super) fn create_for_existing_file(target_path: PathBuf, file: File) -> io::Result<Self> {
        // A writable file can be in a directory that is not writable.
        let temporary_file = create_sibling(&mut Builder::new(), &target_path)
            .or_else(|_| NamedTempFile::with_prefix(PREFIX))?;
        Ok(Self { temporary_file, target_path, existing_file: Some(file) })
    }

    pub(super) fn clone_handle(&self) -> io::Result<File> {
        self.temporary_file.as_file().try_clone()
    }

    /// Renames the temporary file to the target, which is atomic. If that would change more than
    /// the target's content, or fails as it does for a mount point, copies the content instead.
    pub(super) fn commit_content(self) -> io::Result<()> {
        let Self { mut temporary_file, target_path, existing_file } = self;
        let Some(existing_file) = existing_file else {
            return Ok(temporary_file.persist(target_path).map(drop)?);
        };
        if prepare_replacement(temporary_file.as_file(), &existing_file).unwrap_or(false) {
            match temporary_file.persist(target_path) {
                Ok(_) => return Ok(()),
                Err(error) => temporary_file = error.file,
            }
        }
        copy_content(temporary_file.as_file(), &existing_file)
    }
}

fn create_sibling(builder: &mut Builder, path: &Path) -> io::Result<NamedTempFile> {
    builder.prefix(PREFIX).tempfile_in(path.with_file_name(""))
}

/// Gives `new` the owner and mode of `old`. Returns whether it can then replace `old` without
/// breaking a hard link or changing an extended attribute, such as an ACL.
#[cfg(unix)]
fn prepare_replacement(new: &File, old: &File) -> io::Result<bool> {
    use std::{
        collections::BTreeMap,
        os::unix::fs::{MetadataExt, fchown},
    };

    use xattr::FileExt;

    let read_attributes = |file: &File| match file.list_xattr() {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(BTreeMap::new()),
        names => names?.map(|name| file.get_xattr(&name).map(|value| (name, value))).collect(),
    };
    let metadata = old.metadata()?;
    if metadata.nlink() != 1 || read_attributes(new)? != read_attributes(old)? {
        return Ok(false);
    }
    fchown(new, Some(metadata.uid()), Some(metadata.gid()))?;
    new.set_permissions(metadata.permissions())?;
    Ok(true)
}

#[cfg(not(unix))]
fn prepare_replacement(_new: &File, _old: &File) -> io::Result<bool> {
    Ok(true)
}

/// Extends `target` before it overwrites any byte, so a full disk leaves the old content intact.
fn copy_content(mut source: &File, mut target: &File) -> io::Result<()> {
    let (new_size, old_size) = (source.metadata()?.len(), target.metadata()?.len());
    source.seek(SeekFrom::Start(old_size))?;
    target.seek(SeekFrom::Start(old_size))?;
    io::copy(&mut source, &mut target).inspect_err(|_| _ = target.set_len(old_size))?;
    source.rewind()?;
    target.rewind()?;
    io::copy(&mut source.take(old_size), &mut target)?;
    target.set_len(new_size)?;
    target.sync_all()
}
