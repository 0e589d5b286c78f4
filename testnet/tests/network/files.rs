use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use strew::{
    Bytes, FILE_CHUNK, FileError, FileFormat, FileHasher, GetOptions, Key, Kind, PinOptions,
    PutOptions, cut_file, file_samples,
};
use strew_testnet::{Spec, StoreSnapshot, Testnet, samples};
use tokio::io::sink;
use tokio_util::io::InspectReader;

use crate::harness::*;

const STRIPE_SIZE: usize = 128 * FILE_CHUNK;

#[tokio::test(start_paused = true)]
async fn files_of_boundary_sizes_round_trip_by_key() {
    let net = Testnet::start(&Spec { loss: 0.02, ..Spec::simulated(30, 1) }).await.unwrap();
    for len in [
        0,
        1,
        FILE_CHUNK,
        FILE_CHUNK + 1,
        15 * FILE_CHUNK,
        STRIPE_SIZE,
        STRIPE_SIZE + 1,
        64 * STRIPE_SIZE,
        20_000_000,
    ] {
        let content = samples(1, len, len as u64).remove(0);
        let (put, get) = (create_put_options(3), GetOptions::default());
        let file = net.node(0).put_file(&content[..], &put).await.unwrap();
        let mut read = Vec::new();
        assert_eq!(net.node(1).get_file(file.key, &mut read, &get).await.unwrap(), len as u64);
        assert!(read == content, "{len} bytes");
        assert_eq!([put.progress.done(), put.progress.total()], [file_samples(len as u64); 2]);
        assert_eq!(get.progress.done(), get.progress.total());
        assert!(file.copies >= 2 * file_samples(len as u64) + 14);
    }
}

#[tokio::test(start_paused = true)]
async fn put_file_bounds_read_ahead() {
    let (net, options) = (start_simulated(10, 1).await, create_put_options(1));
    let (read, max_read_ahead) = (AtomicU64::new(0), AtomicU64::new(0));
    let content = samples(1, 60_000_000, 1).remove(0);
    let source = InspectReader::new(&content[..], |bytes| {
        let read = read.fetch_add(bytes.len() as u64, Relaxed);
        let stored = options.progress.done() * 60_000_000 / file_samples(60_000_000);
        max_read_ahead.fetch_max(read.saturating_sub(stored), Relaxed);
    });
    assert_eq!(net.node(0).put_file(source, &options).await.unwrap().len, 60_000_000);
    assert!(max_read_ahead.load(Relaxed) < 20_000_000);
}

#[tokio::test(start_paused = true)]
async fn get_file_error_contains_missing_or_malformed_key() {
    let net = start_simulated(30, 1).await;
    let (writer, reader) = (net.node(0), net.node(1));
    let options = GetOptions::default();
    let get = async |key| reader.get_file(key, sink(), &options).await.unwrap_err();
    let put = async |value: Vec<u8>| {
        writer.put([value], &create_put_options(1)).await.unwrap().keys().next().unwrap()
    };
    let encode_root = |len: u64, keys: &[Key]| {
        let index: Vec<_> = keys.iter().flat_map(|key| key.0).collect();
        [b"stf\x01", &len.to_le_bytes()[..], &index].concat()
    };

    let (absent, short) = (Key::new(Kind::CONTENT, b"absent"), put(b"short".to_vec()).await);
    assert!(matches!(get(absent).await, FileError::NotThere(key) if key == absent));
    assert!(matches!(get(short).await, FileError::Malformed(key) if key == short));
    assert!(
        matches!(get(put(encode_root(5, &[absent])).await).await, FileError::NotThere(key) if key == absent)
    );
    assert!(
        matches!(get(put(encode_root(6, &[short])).await).await, FileError::Malformed(key) if key == short)
    );
    let huge = put(encode_root(1120 * 35u64.pow(9), &[short; 35])).await;
    assert!(matches!(get(huge).await, FileError::TooLarge { .. }));
    assert!(matches!(get(put(encode_root(u64::MAX, &[])).await).await, FileError::Malformed(_)));
    assert_eq!(
        reader.get_file(put(encode_root(5, &[short])).await, sink(), &options).await.unwrap(),
        5
    );
}

#[tokio::test(start_paused = true)]
async fn put_file_times_out_on_stalled_source_without_storing_root() {
    let net = start_simulated(10, 1).await;
    let (source, _never_written) = tokio::io::duplex(1);
    let options = PutOptions { timeout: Some(Duration::from_secs(5)), ..create_put_options(1) };
    assert!(matches!(net.node(0).put_file(source, &options).await, Err(FileError::Io(_))));
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), 0);
}

#[tokio::test(start_paused = true)]
async fn multi_batch_file_round_trips_with_dead_nodes_or_heavy_loss() {
    let content = samples(1, 10_000_000, 1).remove(0);
    for spec in
        [Spec { dead: 0.2, ..Spec::simulated(200, 1) }, Spec { loss: 0.1, ..Spec::simulated(3, 3) }]
    {
        let (net, mut output) = (Testnet::start(&spec).await.unwrap(), Vec::new());
        let file = net.node(0).put_file(&content[..], &create_put_options(3)).await.unwrap();
        net.node(1).get_file(file.key, &mut output, &GetOptions::default()).await.unwrap();
        assert!(output == content, "{spec:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn range_read_returns_its_bytes_and_fetches_little_else() {
    let (net, content) = (start_simulated(100, 1).await, samples(1, 10_000_000, 1).remove(0));
    let key = net.node(0).put_file(&content[..], &PutOptions::default()).await.unwrap().key;
    let (reader, options) = (net.node(1), GetOptions::default());
    reader.warm_up(None).await;
    let read_range = async |start: usize, end: usize| {
        let mut output = Vec::new();
        let read = reader.get_file_range(key, start as u64..end as u64, &mut output, &options);
        let (result, cost) = net.measure_cost(read).await;
        assert_eq!(result.unwrap(), output.len() as u64);
        assert!(output == content[start..end.min(content.len())], "{start}..{end}");
        cost.bytes
    };
    let ranges = [
        (0, 1),
        (5, 5),
        (STRIPE_SIZE - 1, STRIPE_SIZE + 1),
        (7_777_777, 7_787_777),
        (9_999_999, usize::MAX),
        (10_000_000, usize::MAX),
    ];
    for (start, end) in ranges {
        assert!(read_range(start, end).await < 60_000, "{start}..{end}");
    }
    let beyond_end = reader.get_file_range(key, 10_000_001..u64::MAX, sink(), &options).await;
    assert!(matches!(
        beyond_end,
        Err(FileError::OutOfRange { offset: 10_000_001, len: 10_000_000 })
    ));
    (2..40).for_each(|host| net.stop_host(host));
    read_range(3_000_000, 3_300_000).await;
}

#[tokio::test(start_paused = true)]
async fn forged_parity_never_yields_wrong_bytes() {
    let (net, content) = (start_simulated(30, 1).await, samples(2, 3000, 1));
    // Three data shards of which one is not put, and the parity of another file.
    let (own, other) = (cut_file(&content[0]), cut_file(&content[1]));
    let shards = [&own[..3], &other[3..other.len() - 1]].concat();
    let keys = shards.iter().flat_map(|shard| Key::new(Kind::CONTENT, shard).0);
    let root = Bytes::from_iter(own[own.len() - 1][..12].iter().copied().chain(keys));
    let values = [&shards[1..], std::slice::from_ref(&root)].concat();
    net.node(0).put(values, &PutOptions::default()).await.unwrap();
    let result =
        net.node(1).get_file(Key::new(Kind::CONTENT, &root), sink(), &GetOptions::default()).await;
    assert!(matches!(result, Err(FileError::Malformed(_))), "{result:?}");
}

/// Encodes a file in format 1, as the protocol document defines it. The root is the last sample.
fn cut_plain_file(content: &[u8]) -> Vec<Vec<u8>> {
    let (mut layer, mut samples) = (content.to_vec(), Vec::new());
    loop {
        samples.extend(layer.chunks(1120).map(<[u8]>::to_vec));
        layer = layer.chunks(1120).flat_map(|chunk| Key::new(Kind::CONTENT, chunk).0).collect();
        if layer.len() <= 1120 {
            samples.push([b"stf\x01", &(content.len() as u64).to_le_bytes()[..], &layer].concat());
            return samples;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn file_of_format_1_is_read_checked_and_renewed() {
    let (net, get) = (start_simulated(10, 1).await, GetOptions::default());
    for len in [0, 1, 1120, 39_201, 1_400_000] {
        let content = samples(1, len, 1).remove(0);
        let put = PutOptions { lease: Duration::from_mins(10), ..PutOptions::default() };
        let report = net.node(0).put(cut_plain_file(&content), &put).await.unwrap();
        let (key, mut hasher) = (report.keys().last().unwrap(), FileHasher::new(FileFormat::Plain));
        hasher.update(&content);
        assert_eq!(hasher.finish(), key);

        net.node(2).pin_file(key, &PinOptions::default()).await.unwrap();
        net.node(2).unpin([key]).await.unwrap();
        tokio::time::sleep(Duration::from_mins(11)).await;
        let (check, mut output) = (net.node(1).check_file(key, &get).await.unwrap(), Vec::new());
        assert_eq!([check.samples, check.present_samples], [report.samples.len() as u64; 2]);
        net.node(1).get_file(key, &mut output, &get).await.unwrap();
        net.node(1).get_file_range(key, len as u64 / 2..u64::MAX, &mut output, &get).await.unwrap();
        assert!(output == [&content[..], &content[len / 2..]].concat(), "{len}");
    }
}

/// A change of the erasure code's output would change the keys of files.
#[test]
fn file_key_matches_protocol_document_vector() {
    let mut hasher = strew::FileHasher::default();
    hasher.update(&Vec::from_iter((0..200_000).map(|index| (index % 251) as u8)));
    let vector = format!("file = {}", hasher.finish()).replace("0x", "");
    assert!(include_str!("../../../docs/protocol.md").contains(&vector), "{vector}");
}
