//! Publishing, sampling, recovery and pins.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock, atomic::AtomicU64},
    time::Duration,
};

use strew::{
    Bytes, Config, FileError, GetOptions, Kind, MemoryStore, PinError, PinOptions, PutError,
    PutOptions, Retrieval, SampleStore, Shortfall, Validator, Validity, async_trait,
};
use strew_das::{
    Availability, BLOB_BYTES, Blob, CELL, Cell, CellValidator, Commitment, Das, RecoverError,
    SampleOptions,
};
use strew_testnet::{Spec, StoreSnapshot, Testnet, samples};
use tokio::time::{Instant, sleep};

static BLOB: LazyLock<(Blob, Vec<Cell>)> = LazyLock::new(|| {
    let mut bytes = samples(1, BLOB_BYTES, 1)[0].to_vec();
    bytes.iter_mut().step_by(32).for_each(|first| *first &= 0x3f);
    let blob = Blob::new(bytes).unwrap();
    (blob.clone(), blob.cells())
});

fn commitment() -> Commitment {
    BLOB.1[0].commitment()
}

fn build_single_replica_options() -> PutOptions {
    PutOptions { replicas: 1.try_into().unwrap(), ..PutOptions::default() }
}

async fn start_network_with(
    nodes: usize,
    configure: impl Fn(usize, &mut Config) + Send + Sync + 'static,
) -> (Testnet, [Das; 3]) {
    let spec = Spec { latency_ms: 20, ..Spec::simulated(nodes, 1) };
    let net = Testnet::start_with(&spec, configure, &AtomicU64::new(0)).await.unwrap();
    let nodes = [0, 1, 2].map(|index| Das::new(net.node(index)));
    (net, nodes)
}

async fn start_network() -> (Testnet, [Das; 3]) {
    start_network_with(30, |_, config| config.validators.push(Arc::new(CellValidator::default())))
        .await
}

/// Accepts any cell without verification, like a dishonest node.
struct AcceptAllValidator;

#[async_trait]
impl Validator for AcceptAllValidator {
    fn kind(&self) -> Kind {
        CELL
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        CellValidator::default().name(value)
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        vec![Validity::Valid; values.len()]
    }
}

fn build_cell_with_wrong_proof(index: usize) -> Cell {
    Cell::new(commitment(), index as u64, BLOB.1[index].get_data(), BLOB.1[index + 1].get_proof())
        .unwrap()
}

#[tokio::test(start_paused = true)]
async fn sample_waits_for_later_publish() {
    let ((net, [builder, sampler, reader]), start) = (start_network().await, Instant::now());
    let publish = async {
        sleep(Duration::from_secs(1)).await;
        builder.publish(vec![BLOB.0.clone()], &build_single_replica_options()).await.unwrap()
    };
    let options = SampleOptions::default();
    let (published, sampled) = tokio::join!(publish, sampler.sample(commitment(), &options));
    assert!(matches!(sampled, Ok(Availability::Available { doubt: 1e-7..1e-6 })), "{sampled:?}");
    assert!(published == [commitment()] && start.elapsed() < Duration::from_millis(2500));
    assert_eq!(reader.get(commitment(), None).await.unwrap(), BLOB.0);
    // Nodes that only store cells announce no provider record.
    let keys = [commitment().compute_key(), commitment().compute_cell_key(0)];
    assert_eq!(net.node(1).find_providers(keys, None).await, [[], []]);
}

#[tokio::test(start_paused = true)]
async fn recovery_requires_64_cells() {
    let (net, [builder, sampler, reader]) = start_network().await;
    let odd: Vec<_> = BLOB.1.iter().skip(1).step_by(2).cloned().collect();
    builder.publish_cells(odd[1..].to_vec(), &build_single_replica_options()).await.unwrap();
    assert!(matches!(
        reader.get(commitment(), None).await,
        Err(RecoverError::Unavailable { found: 63 })
    ));
    assert_eq!(
        sampler.sample(commitment(), &SampleOptions::default()).await.unwrap(),
        Availability::Unavailable
    );

    builder.publish_cells(odd[..1].to_vec(), &build_single_replica_options()).await.unwrap();
    assert_eq!(reader.get(commitment(), None).await.unwrap(), BLOB.0);
    assert_eq!(
        sampler.sample(commitment(), &SampleOptions::default()).await.unwrap(),
        Availability::Available { doubt: 0.0 }
    );
    assert_eq!(
        reader.repair(commitment(), &build_single_replica_options()).await.unwrap(),
        (BLOB.0.clone(), 64)
    );
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), 128);

    (0..30).filter(|host| *host != 1).for_each(|host| net.stop_host(host));
    assert_eq!(
        sampler.sample(commitment(), &SampleOptions::default()).await.unwrap(),
        Availability::Inconclusive
    );
}

#[tokio::test(start_paused = true)]
async fn cell_with_wrong_proof_is_identified_and_not_stored() {
    let (net, [builder, ..]) = start_network().await;
    let mut cells = BLOB.1[..20].to_vec();
    (cells[7], cells[8]) = (build_cell_with_wrong_proof(7), build_cell_with_wrong_proof(8));
    let validities = CellValidator::default()
        .verify(&Vec::from_iter(cells.iter().cloned().map(Bytes::from)))
        .await;
    assert!((0..20).all(|index| validities[index]
        == if index == 7 || index == 8 { Validity::Invalid } else { Validity::Valid }));

    let Err(PutError::Incomplete(report)) =
        builder.publish_cells(cells, &build_single_replica_options()).await
    else {
        panic!("accepted")
    };
    assert_eq!(
        Vec::from_iter(report.shortfalls()),
        [(7, Shortfall::Invalid), (8, Shortfall::Invalid)]
    );
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), 18);
}

#[tokio::test(start_paused = true)]
async fn get_rejects_invalid_cell_from_peer() {
    let verify_only_at_reader = |index, config: &mut Config| {
        config.validators.push(if index == 1 {
            Arc::new(CellValidator::default())
        } else {
            Arc::new(AcceptAllValidator)
        });
    };
    let (net, [builder, ..]) = start_network_with(30, verify_only_at_reader).await;
    builder
        .publish_cells(
            vec![build_cell_with_wrong_proof(0), BLOB.1[1].clone()],
            &PutOptions::default(),
        )
        .await
        .unwrap();
    let options = GetOptions { kind: CELL, ..GetOptions::default() };
    let retrievals = net
        .node(1)
        .get([0, 1].map(|index| commitment().compute_cell_key(index)), &options)
        .await
        .unwrap();
    assert_eq!(retrievals, [Retrieval::NotThere, Retrieval::Found(BLOB.1[1].clone().into())]);
}

#[tokio::test(start_paused = true)]
async fn restricted_validator_accepts_only_known_commitments() {
    let verify_cell = async |seen: bool| {
        CellValidator::restricted(move |c| seen && *c == commitment())
            .verify(&[BLOB.1[0].clone().into()])
            .await
    };
    assert_eq!(
        [verify_cell(false).await, verify_cell(true).await],
        [[Validity::Unknown], [Validity::Valid]]
    );
}

#[tokio::test(start_paused = true)]
async fn blob_is_recovered_from_providers_only() {
    let verify_only_at_reader = |index, config: &mut Config| {
        config.validators.push(if index == 1 {
            Arc::new(CellValidator::default())
        } else {
            Arc::new(AcceptAllValidator)
        });
        config.max_lease = Duration::from_secs(60);
    };
    let (net, [builder, reader, _]) = start_network_with(60, verify_only_at_reader).await;
    let put = PutOptions { lease: Duration::from_secs(60), ..build_single_replica_options() };
    builder.publish_cells(BLOB.1.clone(), &put).await.unwrap();
    let options = PinOptions { put, ..PinOptions::default() };
    for (host, cells) in (2..).zip(Vec::from_iter(64..128).chunks(16)) {
        Das::new(net.node(host)).pin(commitment(), Some(cells), &options).await.unwrap();
    }
    sleep(Duration::from_secs(120)).await;
    // Leases use virtual time, which `StoreSnapshot` does not account for.
    let later = std::time::SystemTime::now() + Duration::from_secs(120);
    assert_eq!(
        net.hosts().iter().map(|host| host.get_store().keys(later).len()).sum::<usize>(),
        64
    );

    let providers = net.node(1).find_providers([commitment().compute_key()], None).await.remove(0);
    let count_providers =
        |cell| providers.iter().filter(|provider| provider.coverage.contains(cell)).count();
    assert!(
        providers.len() == 4
            && (0..128).all(|cell| count_providers(cell) == usize::from(cell >= 64))
    );
    assert_eq!(reader.get(commitment(), None).await.unwrap(), BLOB.0);
}

#[tokio::test(start_paused = true)]
async fn pin_recovers_missing_cells() {
    let (net, [builder, pinner, _]) = start_network().await;
    let options = PinOptions { put: build_single_replica_options(), ..PinOptions::default() };
    builder.publish_cells(BLOB.1[65..].to_vec(), &options.put).await.unwrap();
    let result = pinner.pin(commitment(), None, &options).await;
    assert!(matches!(result, Err(PinError::Fetch(FileError::NotThere(_)))), "{result:?}");

    builder.publish_cells(BLOB.1[64..65].to_vec(), &options.put).await.unwrap();
    for (indices, expected_count) in [(Some(&[0, 100][..]), 2), (None, 128)] {
        pinner.pin(commitment(), indices, &options).await.unwrap();
        assert_eq!(net.node(1).pins().await[0].samples, expected_count);
    }
    let options = GetOptions { kind: CELL, ..GetOptions::default() };
    let retrievals = net.node(2).get([commitment().compute_cell_key(5)], &options).await.unwrap();
    assert_eq!(retrievals, [Retrieval::Found(BLOB.1[5].clone().into())]);
}

#[tokio::test(start_paused = true)]
async fn damaged_local_cell_is_never_part_of_blob() {
    let (net, [builder, _, reader]) = start_network().await;
    let mut damaged = Bytes::from(BLOB.1[3].clone()).to_vec();
    damaged[1000] ^= 1;
    let (key, now) = (commitment().compute_cell_key(3), std::time::SystemTime::now());
    let until = now + Duration::from_secs(3600);
    net.hosts()[2].get_store().put(vec![(key, damaged.into())], until, now).await.unwrap();
    builder.publish_cells(BLOB.1.clone(), &PutOptions::default()).await.unwrap();
    assert!(reader.get(commitment(), None).await.unwrap() == BLOB.0);
    assert!(reader.repair(commitment(), &PutOptions::default()).await.unwrap().0 == BLOB.0);
}

/// A day has 7,200 slots. Every 600th is simulated, with stores of 1/600 of the default capacity.
#[tokio::test(start_paused = true)]
async fn a_day_of_21_blob_slots_fills_no_node_of_1000() {
    const SCALE: u64 = 600;
    let capacity = MemoryStore::default().usage().capacity / SCALE;
    let (net, [builder, ..]) = start_network_with(1000, move |_, config| {
        config.validators.push(Arc::new(AcceptAllValidator));
        config.store = Arc::new(MemoryStore::new(capacity as usize));
    })
    .await;
    for slot in 0..7200 / SCALE {
        let blobs = samples(21, 48, slot)
            .into_iter()
            .map(|bytes| Commitment(bytes[..].try_into().unwrap()));
        let cells = blobs.flat_map(|blob| {
            (0..128).map(move |index| Cell::new(blob, index, &[0; 2048], &[0; 48]).unwrap())
        });
        builder.publish_cells(cells.collect(), &PutOptions::default()).await.unwrap();
        sleep(Duration::from_secs(12 * SCALE - 60)).await;
    }
    let used = Vec::from_iter((0..1000).map(|host| net.node(host).usage().bytes));
    let max_utilization = *used.iter().max().unwrap() as f64 / capacity as f64;
    println!("the fullest node is at {:.0}%", 100.0 * max_utilization);
    assert_eq!(used.iter().sum::<u64>(), 12 * 21 * 128 * 3 * (2145 + 128));
    // One sender may use at most 80% of a store.
    assert!(max_utilization < 0.8, "{max_utilization}");
}
