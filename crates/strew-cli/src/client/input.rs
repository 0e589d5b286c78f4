//! The file that a command reads.

use std::{
    fs::Metadata,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use tokio::{fs::File, io::AsyncReadExt};

/// A file or standard input. Reading fails if a regular file changes after it was opened.
pub(super) struct Input {
    path: PathBuf,
    file: File,
    initial_metadata: Metadata,
}

impl Input {
    /// Opens `path`, or standard input for `-`.
    pub(super) async fn open(path: &Path) -> anyhow::Result<Self> {
        let open = async {
            let file = if path == "-" { duplicate_stdin()? } else { File::open(path).await? };
            io::Result::Ok(Self {
                path: path.into(),
                initial_metadata: file.metadata().await?,
                file,
            })
        };
        open.await.with_context(|| format!("cannot read {path:?}"))
    }

    /// The size, if it is a regular file.
    pub(super) fn get_size(&self) -> Option<u64> {
        self.initial_metadata.is_file().then_some(self.initial_metadata.len())
    }

    /// Reads `count` bytes, or fewer at the end of the file.
    pub(super) async fn read_chunk(&mut self, count: usize) -> anyhow::Result<Vec<u8>> {
        let mut chunk = Vec::with_capacity(count);
        let read = async {
            (&mut self.file).take(count as u64).read_to_end(&mut chunk).await?;
            self.file.metadata().await
        };
        let metadata = read.await.with_context(|| format!("cannot read {:?}", self.path))?;
        ensure!(
            !(metadata.is_file() && has_changed(&self.initial_metadata, &metadata)),
            "{:?} changed while it was being read",
            self.path
        );
        Ok(chunk)
    }
}

fn has_changed(before: &Metadata, after: &Metadata) -> bool {
    // A writer can restore mtime, but not ctime. Unlinking changes ctime and not the content.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let get_ctime = |metadata: &Metadata| (metadata.ctime(), metadata.ctime_nsec());
        if before.nlink() == after.nlink() && get_ctime(before) != get_ctime(after) {
            return true;
        }
    }
    before.len() != after.len() || before.modified().ok() != after.modified().ok()
}

fn duplicate_stdin() -> io::Result<File> {
    #[cfg(unix)]
    let duplicate = std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned()?;
    #[cfg(windows)]
    let duplicate = std::os::windows::io::AsHandle::as_handle(&io::stdin()).try_clone_to_owned()?;
    Ok(File::from_std(duplicate.into()))
}
