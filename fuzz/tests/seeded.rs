//! Runs the fuzz targets on deterministic mutations of their seed inputs.

use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};

fn run_seeded_target(name: &str, cases: u32) {
    let (_, target, seeds) =
        strew_fuzz::TARGETS.into_iter().find(|(target_name, ..)| *target_name == name).unwrap();
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let inputs = (select(seeds()), vec((any::<Index>(), any::<u8>(), 0..8), 0..6));
    let check = |(mut input, mutations): (Vec<u8>, Vec<(Index, u8, i32)>)| {
        for (index, byte, mutation_kind) in mutations {
            let offset = index.index(input.len());
            match mutation_kind {
                0 => input.insert(offset, byte),
                1 => input.truncate(offset + 1),
                2 | 3 => input[offset] = byte % 4,
                _ => input[offset] = byte,
            }
        }
        target(&input);
        Ok(())
    };
    TestRunner::new(config).run(&inputs, check).unwrap();
}

#[test]
fn decodable_messages_have_one_encoding() {
    run_seeded_target("decoder", 20_000);
}

#[test]
fn arbitrary_parts_get_replies_and_terminate() {
    run_seeded_target("parts", 3000);
}

#[test]
fn streams_terminate_on_arbitrary_packets() {
    run_seeded_target("utp", 2000);
}

#[test]
fn node_stores_and_returns_only_valid_values() {
    run_seeded_target("responder", 1000);
}

#[test]
fn manifest_yields_matching_file_or_error() {
    run_seeded_target("manifest", 3000);
}

#[test]
fn damaged_database_returns_no_wrong_value() {
    run_seeded_target("database", 150);
}
