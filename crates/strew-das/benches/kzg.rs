//! Benchmarks of KZG verification, proving and recovery.

use criterion::{Criterion, criterion_group, criterion_main};
use strew_das::{BLOB_BYTES, Blob, recover_cells, verify_cells};

fn benchmark_kzg(criterion: &mut Criterion) {
    let start = std::time::Instant::now();
    strew_das::load_setup();
    println!("loading the setup: {:.2?}", start.elapsed());
    let generate_blob = |seed| {
        let mut bytes = strew_testnet::samples(1, BLOB_BYTES, seed)[0].to_vec();
        bytes.iter_mut().step_by(32).for_each(|first| *first &= 0x3f);
        Blob::new(bytes).expect("below the modulus")
    };
    let blobs: Vec<_> = (0..21).map(|seed| generate_blob(seed).cells()).collect();
    let block_cells: Vec<_> = (0..128).map(|index| blobs[index % 21][index].clone()).collect();
    for count in [1, 8, 75, 128] {
        criterion.bench_function(&format!("verify {count}"), |b| {
            b.iter(|| assert!(verify_cells(&block_cells[..count])))
        });
    }
    criterion.bench_function("prove", |b| b.iter(|| generate_blob(0).cells()));
    criterion.bench_function("recover", |b| b.iter(|| recover_cells(&blobs[0][64..])));
}

criterion_group!(name = benches; config = Criterion::default().sample_size(10); targets = benchmark_kzg);
criterion_main!(benches);
