//! Whole blocks, with real proofs.

use std::{
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::TryStreamExt;
use strew::{Config, PutError, PutOptions, Shortfall};
use strew_das::{
    BLOB_BYTES, Blob, BlockCommitments, BlockError, BlockSampleOptions, BlockVerdict, Cell,
    CellValidator, Column, Das, ProvenBlob, SamplingEvent, SegmentValidator, VersionedHash,
};
use strew_testnet::{Spec, Testnet};
use tokio::time::sleep;

/// Two blobs, each with its cells.
static BLOBS: LazyLock<[(ProvenBlob, Vec<Cell>); 2]> = LazyLock::new(|| {
    [3, 5].map(|step| {
        let blob =
            Blob::new(Vec::from_iter((0..BLOB_BYTES).map(|i| (i * step % 61) as u8))).unwrap();
        let cells = blob.cells();
        let proofs = cells.iter().map(|cell| *cell.get_proof()).collect();
        (ProvenBlob { blob, commitment: cells[0].commitment(), proofs }, cells)
    })
});

fn build_column(index: u8) -> Column {
    Column {
        index,
        cells: BLOBS.iter().map(|(_, cells)| cells[usize::from(index)].clone()).collect(),
    }
}

fn build_commitments() -> BlockCommitments {
    BLOBS.iter().map(|(blob, _)| blob.commitment).collect()
}

async fn start_network(has_block: Arc<AtomicBool>) -> (Testnet, [Das; 2]) {
    let configure = move |_, config: &mut Config| {
        let has_block = has_block.clone();
        let cells = CellValidator::restricted(move |_| has_block.load(Relaxed));
        config.validators.push(Arc::new(SegmentValidator(Arc::new(cells))));
    };
    let net =
        Testnet::start_with(&Spec::simulated(8, 1), configure, &AtomicU64::new(0)).await.unwrap();
    let nodes = [0, 1].map(|index| Das::new(net.node(index)));
    (net, nodes)
}

#[tokio::test(start_paused = true)]
async fn block_that_is_published_before_its_header_is_sampled_and_read() {
    let has_block = Arc::new(AtomicBool::new(false));
    let (_net, [builder, sampler]) = start_network(has_block.clone()).await;
    let (blobs, block) = (BLOBS.each_ref().map(|(blob, _)| blob.clone()), build_commitments());
    let sample = async {
        sleep(Duration::from_millis(500)).await;
        has_block.store(true, Relaxed);
        sampler.sample_block(&block, &BlockSampleOptions::default()).try_collect::<Vec<_>>().await
    };
    let options = PutOptions::default();
    let (published, events) = tokio::join!(builder.publish_block(&blobs, &options), sample);
    assert_eq!(published.unwrap(), block);
    let events = events.unwrap();
    let [columns @ .., SamplingEvent::Verdict(BlockVerdict::Available { doubt })] = &events[..]
    else {
        panic!("{events:?}")
    };
    let is_expected = |event: &SamplingEvent| matches!(event, SamplingEvent::Column(column) if *column == build_column(column.index));
    assert!(columns.len() == 8 && columns.iter().all(is_expected));
    assert!((0.0027..0.0028).contains(doubt));

    let read_blob = async |hash| sampler.get_block_blob(&block, hash, None).await.unwrap();
    assert_eq!(read_blob(blobs[1].commitment.into()).await.as_ref(), Some(&blobs[1].blob));
    assert_eq!(read_blob(VersionedHash([1; 32])).await, None);
}

#[tokio::test(start_paused = true)]
async fn half_of_the_columns_recover_blob_and_fail_sampling() {
    let (_net, [builder, reader]) = start_network(Arc::new(true.into())).await;
    let (block, columns) = (build_commitments(), Vec::from_iter((64..128).map(build_column)));
    builder.publish_columns(&block, &columns, &PutOptions::default()).await.unwrap();
    let blob = reader.get_block_blob(&block, BLOBS[0].0.commitment.into(), None).await.unwrap();
    assert_eq!(blob.as_ref(), Some(&BLOBS[0].0.blob));

    let options = BlockSampleOptions { column_count: 128, ..BlockSampleOptions::default() };
    let events: Vec<_> = reader.sample_block(&block, &options).try_collect().await.unwrap();
    assert_eq!(events[64..], [SamplingEvent::Verdict(BlockVerdict::Missing((0..64).collect()))]);
}

#[tokio::test(start_paused = true)]
async fn invalid_or_malformed_columns_are_rejected() {
    let (_net, [builder, _]) = start_network(Arc::new(true.into())).await;
    let (block, options, mut column) =
        (build_commitments(), PutOptions::default(), build_column(0));
    let (cell, other) = (&BLOBS[1].1[0], &BLOBS[1].1[1]);
    column.cells[1] = Cell::new(cell.commitment(), 0, cell.get_data(), other.get_proof()).unwrap();
    let result = builder.publish_columns(&block, &[column], &options).await;
    let Err(BlockError::Put(PutError::Incomplete(report))) = result else { panic!("{result:?}") };
    assert_eq!(
        (report.copies(), Vec::from_iter(report.shortfalls())),
        (0, vec![(0, Shortfall::Invalid)])
    );

    let columns = [build_column(0), Column { index: 2, ..build_column(1) }];
    let result = builder.publish_columns(&block, &columns, &options).await;
    assert!(matches!(result, Err(BlockError::MalformedColumn(1))));
    let blob = ProvenBlob { proofs: vec![[0; 48]], ..BLOBS[0].0.clone() };
    assert!(matches!(
        builder.publish_block(&[blob], &options).await,
        Err(BlockError::ProofCount(1))
    ));
}
