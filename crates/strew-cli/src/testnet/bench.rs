//! `strew testnet bench`.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Context;
use strew_testnet::bench::Bench;

use super::{commit::COMMIT, run::run_in_new_process};
use crate::bars::StageProgress;

pub(super) fn run_benchmarks(
    bench: &Bench,
    output_directory: &Path,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let describe_write_error = || format!("cannot write to {output_directory:?}");
    // Check that `output_directory` is writable before the runs start.
    fs::create_dir_all(output_directory)
        .and_then(|()| tempfile::tempfile_in(output_directory))
        .with_context(describe_write_error)?;
    let progress = StageProgress::new();
    let results = bench.run_benchmarks(COMMIT, &run_in_new_process, &progress.create_watcher())?;
    drop(progress);

    let json_text = serde_json::to_string(&results)? + "\n";
    let files = [
        ("results.json", Some(&json_text)),
        ("report.html", Some(&results.render_html())),
        ("slot.svg", results.render_slot_chart().as_ref()),
        ("cold.svg", results.render_headline_chart().as_ref()),
    ]
    .map(|(name, content)| {
        content.map_or(Ok(()), |content| fs::write(output_directory.join(name), content))
    });
    io::stdout().write_all(if json { json_text } else { results.render_text() }.as_bytes())?;
    files.into_iter().collect::<io::Result<()>>().with_context(describe_write_error)?;
    eprintln!("the charts are in {:?}", output_directory.join("report.html"));
    let has_missed_target = results.targets.iter().any(|target| target.met == Some(false));
    let has_failed_case = results.list_failures().next().is_some();
    Ok(if has_missed_target || has_failed_case { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
