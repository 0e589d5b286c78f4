//! Runs slots of 12 s on real discv5 nodes. In each slot a builder publishes blobs, while samplers
//! that know only the block decide within 4 s whether the blobs are available. In the last slot,
//! the builder withholds just over half of one blob.
//!
//!     cargo run --release --example slots

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use parking_lot::RwLock;
use strew::{Config, PutOptions};
use strew_das::{
    Availability, BLOB_BYTES, Blob, Cell, CellValidator, Commitment, Das, SampleOptions,
};
use strew_testnet::{Spec, Testnet, samples};
use tokio::time::{Instant, interval};

const NODE_COUNT: usize = 24;
const SAMPLER_COUNT: usize = 4;
const BLOB_COUNT: u64 = 2;

/// Generates the cells of each blob, which a builder has before its slot begins.
fn build_blobs(slot: u64) -> Result<Vec<Vec<Cell>>> {
    let blob = |number| {
        let mut bytes = samples(1, BLOB_BYTES, slot * BLOB_COUNT + number)[0].to_vec();
        bytes.iter_mut().step_by(32).for_each(|first| *first = 0);
        Ok(Blob::new(bytes)?.cells())
    };
    (0..BLOB_COUNT).map(blob).collect()
}

#[tokio::main]
async fn run_slots(slots: u64, slot_time: Duration, options: SampleOptions) -> Result<()> {
    let blocks: Vec<_> = (0..slots).map(build_blobs).collect::<Result<_>>()?;
    // A stub for each node's view of the chain.
    let chain = Arc::new(RwLock::new(HashSet::<Commitment>::new()));
    let known_commitments = chain.clone();
    let configure = move |_, config: &mut Config| {
        let known_commitments = known_commitments.clone();
        config.validators.push(Arc::new(CellValidator::restricted(move |blob| {
            known_commitments.read().contains(blob)
        })));
    };
    let net =
        Testnet::start_with(&Spec::real(NODE_COUNT, 1), configure, &AtomicU64::new(0)).await?;
    net.node(0).warm_up(None).await;
    let (builder, put) = (Das::new(net.node(0)), PutOptions::default());

    let mut clock = interval(slot_time);
    for (slot, blobs) in (1..).zip(blocks) {
        clock.tick().await;
        let (start, block) =
            (Instant::now(), Vec::from_iter(blobs.iter().map(|cells| cells[0].commitment())));
        chain.write().extend(&block);
        let withheld = if slot == slots { 65 } else { 0 };
        let publish = async {
            builder.publish_cells(blobs.concat().split_off(withheld), &put).await?;
            anyhow::Ok(start.elapsed())
        };
        let sampler = async |index| {
            let das = Das::new(net.node(index));
            let results =
                try_join_all(block.iter().map(|blob| das.sample(*blob, &options))).await?;
            let is_available =
                results.iter().all(|result| matches!(result, Availability::Available { .. }));
            ensure!(is_available == (withheld == 0), "slot {slot}: {results:?}");
            Ok(results[0])
        };
        let (published, results) =
            tokio::try_join!(publish, try_join_all((1..=SAMPLER_COUNT).map(sampler)))?;
        println!(
            "slot {slot}: published in {published:.2?}; {SAMPLER_COUNT} samplers done after {:.2?}: {:?}",
            start.elapsed(),
            results[0]
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    run_slots(4, Duration::from_secs(12), SampleOptions::default())
}

/// Runs the slots without a pause, with a long timeout for a loaded machine.
#[test]
fn example_succeeds() -> Result<()> {
    run_slots(
        2,
        Duration::from_millis(1),
        SampleOptions { timeout: Duration::from_secs(10), ..SampleOptions::default() },
    )
}
