//! The target of `-o`, which is resolved as a shell resolves a redirection.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    task::spawn_blocking,
};

use super::staging::StagedFile;

/// The limit of Linux on the symbolic links in one path.
const MAX_SYMLINKS: usize = 40;

/// A stream, or a regular file whose content changes only in [`Output::finish_writing`].
pub(super) struct Output {
    writer: Box<dyn AsyncWrite + Unpin>,
    description: String,
    staged_file: Option<StagedFile>,
}

enum Target {
    Stdout,
    Stderr,
    Stream(File),
    Staged(StagedFile),
}

impl Output {
    /// Opens `path`, or standard output if it is `None` or `-`.
    pub(super) async fn open(path: Option<&Path>, json: bool) -> anyhow::Result<Self> {
        let (description, target) = match path.filter(|path| *path != "-").map(PathBuf::from) {
            // Opening a FIFO blocks until it has a reader.
            Some(path) => (format!("{path:?}"), spawn_blocking(move || open_target(&path)).await?),
            None => ("to standard output".into(), Ok(Target::Stdout)),
        };
        let wrap_file = |file| Box::new(tokio::fs::File::from_std(file));
        let (writer, staged_file): (Box<dyn AsyncWrite + Unpin>, _) =
            match target.with_context(|| format!("cannot write {description}"))? {
                Target::Stdout => {
                    ensure!(!json, "--json writes to standard output, so it requires -o FILE");
                    (Box::new(tokio::io::stdout()), None)
                }
                Target::Stderr => (Box::new(tokio::io::stderr()), None),
                Target::Stream(file) => (wrap_file(file), None),
                Target::Staged(staged) => (wrap_file(staged.clone_handle()?), Some(staged)),
            };
        Ok(Self { writer, description, staged_file })
    }

    pub(super) async fn write_chunk(&mut self, chunk: &[u8]) -> anyhow::Result<()> {
        let written = self.writer.write_all(chunk).await;
        written.with_context(|| format!("cannot write {}", self.description))
    }

    pub(super) async fn finish_writing(mut self) -> anyhow::Result<()> {
        let finish = async {
            self.writer.flush().await?;
            let Some(staged) = self.staged_file else { return Ok(()) };
            tokio::fs::File::from_std(staged.clone_handle()?).sync_all().await?;
            // This blocks the runtime, so neither a signal nor the timeout interrupts it.
            staged.commit_content()
        };
        finish.await.with_context(|| format!("cannot write {}", self.description))
    }
}

fn open_target(path: &Path) -> io::Result<Target> {
    let mut resolved = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINKS {
        if is_descriptor_path(&resolved) {
            return Ok(match resolved.file_name().and_then(|name| name.to_str()) {
                Some("1") => Target::Stdout,
                Some("2") => Target::Stderr,
                // The redirection that opened the descriptor has truncated the file, if at all.
                _ => Target::Stream(File::options().append(true).open(path)?),
            });
        }
        let Ok(link) = fs::read_link(&resolved) else { break };
        resolved = resolved.with_file_name(link);
    }
    // Opening the target checks its permissions, and does not truncate it.
    match File::options().write(true).open(path) {
        Ok(file) if !file.metadata()?.is_file() => Ok(Target::Stream(file)),
        Ok(file) => StagedFile::create_for_existing_file(resolved, file).map(Target::Staged),
        Err(error) if error.kind() == io::ErrorKind::NotFound && ends_with_file_name(path) => {
            StagedFile::create_for_new_file(resolved).map(Target::Staged)
        }
        Err(error) => Err(error),
    }
}

/// Whether `path` is an entry of this process's `/dev/fd`, under any name of that directory.
fn is_descriptor_path(path: &Path) -> bool {
    let directory = path.parent().and_then(|parent| parent.canonicalize().ok());
    directory.is_some() && directory == fs::canonicalize("/dev/fd").ok()
}

/// False for `name/` and `name/.`, which can only be directories.
fn ends_with_file_name(path: &Path) -> bool {
    let text = path.as_os_str().as_encoded_bytes();
    path.file_name().is_some_and(|name| text.ends_with(name.as_encoded_bytes()))
}
