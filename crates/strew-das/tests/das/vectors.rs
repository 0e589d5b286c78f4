//! The public test vectors of ethereum/c-kzg-4844.

use std::{env, fs};

use serde_norway::Value;
use strew::{Validator, Validity};
use strew_das::{Blob, Cell, CellValidator, Commitment};

fn decode_hex(value: &Value) -> Vec<u8> {
    const_hex::decode(value.as_str().unwrap()).unwrap()
}

fn decode_hex_list(value: &Value) -> Vec<Vec<u8>> {
    value.as_sequence().unwrap().iter().map(decode_hex).collect()
}

/// `None` if a field is invalid.
fn parse_cells(input: &Value) -> Option<Vec<Cell>> {
    let [commitments, data, proofs] =
        ["commitments", "cells", "proofs"].map(|name| decode_hex_list(&input[name]));
    let cell = |index: usize| {
        let commitment = Commitment(commitments[index][..].try_into().ok()?);
        Cell::new(commitment, input["cell_indices"][index].as_u64()?, &data[index], &proofs[index])
            .ok()
    };
    (0..data.len()).map(cell).collect()
}

#[tokio::test]
#[ignore = "needs KZG_VECTORS, a directory with one YAML file for each case, named after it"]
async fn commitments_cells_proofs_and_refusals_match() {
    let mut counts = [0; 3];
    for entry in fs::read_dir(env::var("KZG_VECTORS").unwrap()).unwrap() {
        let path = entry.unwrap().path();
        let Some((function, _)) = path.file_name().unwrap().to_str().unwrap().split_once("_case_")
        else {
            continue;
        };
        let case: Value = serde_norway::from_slice(&fs::read(&path).unwrap()).unwrap();
        let (input, output) =
            (&case["input"], Some(&case["output"]).filter(|output| !output.is_null()));
        let blob = || Blob::new(decode_hex(&input["blob"])).ok();
        let (kind, is_match) = match function {
            "blob_to_kzg_commitment" => (
                0,
                blob().map(|blob| blob.compute_commitment().0.to_vec()) == output.map(decode_hex),
            ),
            "compute_cells_and_kzg_proofs" => {
                let actual = blob().map(|blob| {
                    blob.cells()
                        .iter()
                        .map(|c| (c.get_data().to_vec(), c.get_proof().to_vec()))
                        .unzip()
                });
                (
                    1,
                    actual
                        == output.map(|output| {
                            (decode_hex_list(&output[0]), decode_hex_list(&output[1]))
                        }),
                )
            }
            "verify_cell_kzg_proof_batch" => {
                let values: Option<Vec<_>> =
                    parse_cells(input).map(|cells| cells.into_iter().map(Into::into).collect());
                let validities = match values {
                    Some(values) => CellValidator::default().verify(&values).await,
                    None => vec![Validity::Invalid],
                };
                let is_refused = validities.contains(&Validity::Invalid);
                (
                    2,
                    !validities.contains(&Validity::Unknown)
                        && is_refused != (output == Some(&true.into())),
                )
            }
            other => panic!("no check for {other}"),
        };
        assert!(is_match, "{path:?}");
        counts[kind] += 1;
    }
    assert!(!counts.contains(&0), "{counts:?}");
}
