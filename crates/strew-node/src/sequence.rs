//! Keeps the ENR sequence number increasing across restarts.
//!
//! Peers ignore a record whose sequence number is not above the one that they have. The file
//! `enr.seq` holds a limit above every number that the node has used, and the next run starts
//! there. The limit is saved in advance, because discv5 publishes an increment immediately.

use std::{
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use crate::{disk::sync_directory, error::Error, settings::read_text};

/// How far the limit is set above the current number. discv5 increments once per address change.
const RESERVED_COUNT: u64 = 10_000;

pub(crate) struct SequenceFile {
    path: PathBuf,
    limit: u64,
}

impl SequenceFile {
    /// Opens the file in `directory`, and returns the sequence number to start with. That is at
    /// least `now` in Unix milliseconds, so that a key restored without this file works too.
    pub(crate) fn open(directory: &Path, now: SystemTime) -> Result<(Self, u64), Error> {
        let path = directory.join("enr.seq");
        let created = File::options().create(true).append(true).open(&path);
        created
            .and_then(|_| sync_directory(directory))
            .map_err(|error| Error::File(path.clone(), error))?;
        let limit = match read_text(&path)?.trim() {
            "" => Some(0),
            text => text.parse().ok().filter(|limit| *limit < u64::MAX / 2),
        };
        let invalid = || Error::Content(path.clone(), "not an ENR sequence number".into());
        let mut file = Self { limit: limit.ok_or_else(invalid)?, path };
        let unix_millis =
            now.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |time| time.as_millis());
        let first_number = file.limit.max(unix_millis as u64).max(1);
        file.reserve_above(first_number).map(|()| (file, first_number))
    }

    /// Raises the saved limit if `current_number` has used half of the reserved range.
    pub(crate) fn reserve_above(&mut self, current_number: u64) -> Result<(), Error> {
        if current_number + RESERVED_COUNT / 2 >= self.limit {
            let limit = current_number + RESERVED_COUNT;
            self.write_limit(limit).map_err(|error| Error::File(self.path.clone(), error))?;
            self.limit = limit;
        }
        Ok(())
    }

    /// One fixed-width write within a sector is atomic, and needs no free space on a full disk.
    fn write_limit(&self, limit: u64) -> io::Result<()> {
        let (mut file, line) =
            (File::options().write(true).open(&self.path)?, format!("{limit:020}\n"));
        file.write_all(line.as_bytes())?;
        file.set_len(line.len() as u64)?;
        file.sync_all()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn sequence_number_increases_when_clock_is_set_back() {
        let (directory, mut now) = (tempfile::tempdir().unwrap(), SystemTime::now());
        let mut highest_number = 0;
        for increment_count in [0, 3, 3 * RESERVED_COUNT, 0] {
            let (mut file, first_number) = SequenceFile::open(directory.path(), now).unwrap();
            assert!(first_number > highest_number);
            for number in first_number..first_number + increment_count {
                file.reserve_above(number).unwrap();
            }
            // The process is killed before it sees discv5's last 100 increments.
            highest_number = first_number + increment_count + 100;
            now -= Duration::from_secs(3600);
        }
    }
}
