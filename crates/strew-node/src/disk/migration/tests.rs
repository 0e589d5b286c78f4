//! Migrates databases that are built with the table definitions of formats 1 to 3.

use std::{fs, path::Path};

use redb::{Database, TableDefinition};
use ssz::Encode;
use strew::{Bytes, Coverage, Hold, Key, Kind, SampleStore, wire::clock::from_unix};

use super::source::{
    FORMAT_1_INDEX, HOLDS, INDEX, MEMBERS, META, NOTES, PROVIDED, VALUES, compute_checksum,
};
use crate::disk::{DiskError, DiskStore};

const EXPIRY: TableDefinition<(u64, u64), &[u8; 32]> = TableDefinition::new("expiry");

const SAMPLE_COUNT: u64 = 5000;
const PINNED_COUNT: u64 = 4200;
const SAMPLE_CHARGE: u64 = 80 + 128;

fn generate_sample(id: u64) -> (Key, Bytes) {
    let value = Bytes::from(id.to_le_bytes().repeat(10));
    (Key::new(Kind::CONTENT, &value), value)
}

/// The lease of sample `id` ends at second `id`. The first `PINNED_COUNT` are pinned.
/// The rows before `old_row_count` have format 1, as after an interrupted migration.
fn create_database(path: &Path, format: u64, old_row_count: u64) -> Result<(), redb::Error> {
    let database = Database::create(path)?;
    let tx = database.begin_write()?;
    tx.open_table(META)?.insert("format", format)?;
    tx.open_table(META)?.insert("bytes", SAMPLE_COUNT * SAMPLE_CHARGE)?;
    tx.open_table(HOLDS)?.insert(7, &b"label"[..])?;
    tx.open_table(NOTES)?.insert("peers", &b"note"[..])?;
    tx.open_table(PROVIDED)?.insert(&[9; 32], &Coverage::whole().as_ssz_bytes()[..])?;
    for id in 0..SAMPLE_COUNT {
        let (key, value) = generate_sample(id);
        let pin_count = u32::from(id < PINNED_COUNT);
        if id < old_row_count {
            tx.open_table(FORMAT_1_INDEX)?.insert(&key.0, (id, id, 80, pin_count))?;
        } else {
            let size = 80 | u32::from(format == 3) << 24;
            tx.open_table(INDEX)?
                .insert(&key.0, (id, id, size, pin_count, compute_checksum(&key, &value)))?;
        }
        tx.open_table(VALUES)?.insert(id, &value[..])?;
        tx.open_table(if id < PINNED_COUNT { MEMBERS } else { EXPIRY })?
            .insert((if id < PINNED_COUNT { 7 } else { id }, id), &key.0)?;
    }
    Ok(tx.commit()?)
}

async fn assert_content_is_preserved(path: &Path) {
    let store = DiskStore::open(path, u64::MAX).unwrap();
    let (keys, values): (Vec<_>, Vec<_>) = (0..SAMPLE_COUNT).map(generate_sample).unzip();
    for now in [0, 4500] {
        let is_held = |id| id < PINNED_COUNT || id >= now;
        let expected = Vec::from_iter(
            (0..).zip(&values).map(|(id, value)| is_held(id).then(|| value.clone())),
        );
        assert_eq!(store.get(&keys, from_unix(now)).await.unwrap(), expected);
    }
    assert_eq!(store.holds().await.unwrap(), [(Hold(7), b"label".to_vec())]);
    assert_eq!(store.pinned(Hold(7), 9, 9999).await.unwrap(), keys[9..PINNED_COUNT as usize]);
    assert_eq!(store.read_note("peers").unwrap().unwrap(), b"note");
    assert_eq!(store.read_provided().unwrap(), [(Key([9; 32]), Coverage::whole())]);
    assert_eq!(store.remove_expired(from_unix(SAMPLE_COUNT)).await.unwrap(), None);
    assert_eq!(
        (store.usage().samples, store.usage().bytes),
        (PINNED_COUNT, PINNED_COUNT * SAMPLE_CHARGE)
    );
    store.close().await.unwrap();
}

#[tokio::test]
async fn every_older_format_keeps_its_content() {
    for (format, old_row_count) in [(1, SAMPLE_COUNT), (2, 0), (3, 0), (3, 2000)] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("db");
        create_database(&path, format, old_row_count).unwrap();
        let store = DiskStore::open(&path, u64::MAX).unwrap();
        let leases = store.list_leases(None, 9, from_unix(4500)).await.unwrap();
        assert!(leases.iter().map(|lease| lease.replicas).eq([u8::from(format == 3); 9]));
        store.close().await.unwrap();
        assert_content_is_preserved(&path).await;
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn migration_completes_after_an_interruption_at_any_step() {
    for step in 0..3 {
        let directory = tempfile::tempdir().unwrap();
        let [path, copy, replaced] =
            ["db", "db.migrating", "db.migrated"].map(|name| directory.path().join(name));
        create_database(&path, 1, SAMPLE_COUNT).unwrap();
        if step == 0 {
            DiskStore::open(&copy, u64::MAX).unwrap().close().await.unwrap();
        } else {
            let original = fs::read(&path).unwrap();
            DiskStore::open(&path, u64::MAX).unwrap().close().await.unwrap();
            fs::write(&replaced, original).unwrap();
        }
        if step == 1 {
            fs::rename(&path, &copy).unwrap();
        }
        assert_content_is_preserved(&path).await;
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn refused_file_is_kept() {
    let directory = tempfile::tempdir().unwrap();
    let [path, new_path] = ["db", "new"].map(|name| directory.path().join(name));
    create_database(&path, 1, SAMPLE_COUNT).unwrap();
    let (original, open) =
        (fs::read(&path).unwrap(), || DiskStore::migrate_and_open(&path, &new_path, 0));

    let mut damaged = original.clone();
    damaged[original.windows(80).position(|bytes| bytes == generate_sample(77).1).unwrap()] ^= 1;
    fs::write(&path, &damaged).unwrap();
    assert!(matches!(open(), Err(DiskError::Damaged(_))) && fs::read(&path).unwrap() == damaged);

    fs::write(&path, &original).unwrap();
    let database = Database::open(&path).unwrap();
    assert_eq!(open().err(), Some(DiskError::InUse));
    let tx = database.begin_write().unwrap();
    tx.open_table(META).unwrap().insert("bytes", 1 << 60).unwrap();
    tx.commit().unwrap();
    drop(database);
    assert!(matches!(open(), Err(DiskError::NoSpaceForMigration(_))) && !new_path.exists());

    fs::create_dir(&new_path).unwrap();
    assert_eq!(open().err(), Some(DiskError::Ambiguous(path.clone())));
    assert!(path.is_file());
}
