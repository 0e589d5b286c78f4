//! `strew testnet sweep`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use strew_testnet::sweep::Sweep;

use super::{commit::COMMIT, run::run_in_new_process};
use crate::{bars::StageProgress, status::sanitize_text};

pub(super) fn run_sweep(sweep: &Sweep) -> anyhow::Result<ExitCode> {
    let progress = StageProgress::new();
    let summary = sweep.run_sweep(
        COMMIT,
        |options| run_in_new_process(&[&["run".into()], options].concat()),
        &progress.create_watcher(),
    )?;
    drop(progress);
    summary.paths.iter().try_for_each(|path| writeln!(io::stdout(), "{}", path.display()))?;
    if summary.resumed_count > 0 {
        eprintln!("{} runs were taken from an earlier sweep", summary.resumed_count);
    }
    if summary.error_count > 0 {
        eprintln!(
            "error: {} runs have errors; see the last column of sweep.csv",
            summary.error_count
        );
    }
    summary.failures.iter().for_each(|failure| eprintln!("error: {}", sanitize_text(failure)));
    let is_clean = summary.error_count == 0 && summary.failures.is_empty();
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
