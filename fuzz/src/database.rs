//! The fuzz target for the files of the disk store.

use std::{fs, path::PathBuf, sync::LazyLock};

use strew::{Bytes, Hold, Key, Kind, SampleStore};
use strew_node::DiskStore;
use strew_wire::clock::from_unix;
use tokio::runtime::{Builder, Runtime};
use walkdir::WalkDir;

const DATABASE_NAME: &str = "store";

/// The directories and the files of a database of [`generate_samples`], by relative path.
static ENTRIES: LazyLock<Vec<(PathBuf, Option<Vec<u8>>)>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let (path, now) = (directory.path().join(DATABASE_NAME), from_unix(0));
    create_runtime().block_on(async {
        let store = DiskStore::open(&path, u64::MAX).unwrap();
        let pinned = generate_samples().into_iter().step_by(2);
        store.put(generate_samples(), from_unix(9), now).await.unwrap();
        store.pin(pinned.map(|(key, value)| (Hold(0), key, value)).collect(), now).await.unwrap();
        store.close().await.unwrap();
        // This truncates the preallocated journal.
        DiskStore::open(&path, u64::MAX).unwrap().close().await.unwrap();
    });
    let entries = WalkDir::new(&path).sort_by_file_name().into_iter().map(Result::unwrap);
    let read_entry = |entry: walkdir::DirEntry| {
        let content = entry.file_type().is_file().then(|| fs::read(entry.path()).unwrap());
        (entry.path().strip_prefix(directory.path()).unwrap().to_owned(), content)
    };
    entries.map(read_entry).collect()
});

fn create_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

/// Values below and above the size from which they are stored apart from their keys.
fn generate_samples() -> Vec<(Key, Bytes)> {
    let values = (1..=20).map(|index| Bytes::from(vec![index; 25 * usize::from(index)]));
    values.map(|value| (Key::new(Kind::CONTENT, &value), value)).collect()
}

/// Damages a database, and checks that it returns no wrong value. Each four bytes of `input` are the
/// index of a file, an offset in it, and the bits to invert there.
pub fn fuzz_database(input: &[u8]) {
    let mut entries = ENTRIES.clone();
    let contents = entries.iter_mut().filter_map(|(_, content)| content.as_mut());
    let mut contents = Vec::from_iter(contents.filter(|content| !content.is_empty()));
    let file_count = contents.len();
    for &[file_index, low, high, mask] in input.as_chunks().0 {
        let content = &mut contents[usize::from(file_index) % file_count];
        let offset = usize::from(u16::from_le_bytes([low, high])) % content.len();
        content[offset] ^= mask;
    }
    let directory = tempfile::tempdir().unwrap();
    for (path, content) in entries {
        let path = directory.path().join(path);
        content.map_or_else(|| fs::create_dir(&path), |content| fs::write(&path, content)).unwrap();
    }
    create_runtime().block_on(async {
        let Ok(store) = DiskStore::open(&directory.path().join(DATABASE_NAME), u64::MAX) else {
            return;
        };
        let (keys, values): (Vec<_>, Vec<_>) = generate_samples().into_iter().unzip();
        let results = store.get(&keys, from_unix(0)).await.unwrap_or_default();
        for (result, expected) in results.into_iter().zip(values) {
            assert!(result.is_none_or(|value| value == expected));
        }
        _ = store.unpin(&[Hold(0)]).await;
        _ = store.remove_expired(from_unix(10)).await;
        _ = store.close().await;
    });
}
