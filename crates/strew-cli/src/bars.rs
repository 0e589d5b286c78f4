//! Progress bars on stderr, which show only on a terminal.

use std::{sync::Arc, time::Duration};

use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use strew_testnet::{Gauge, Watcher};

const WIDTH: u64 = 32;

/// Creates a spinner, which is cleared when dropped.
pub(crate) fn create_spinner(message: &'static str) -> ProgressBar {
    let bar =
        ProgressBar::new_spinner().with_message(message).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(50));
    bar
}

/// Creates a bar for a transfer of `len` bytes, or of unknown size for `None`.
pub(crate) fn create_transfer_bar(message: &'static str, len: Option<u64>) -> ProgressBar {
    let template = match len {
        Some(_) => {
            "{spinner} {msg} {bar:32} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec}"
        }
        None => "{spinner} {msg} {decimal_bytes} {decimal_bytes_per_sec}",
    };
    let bar = create_spinner(message)
        .with_style(ProgressStyle::with_template(template).expect("a valid template"));
    bar.set_length(len.unwrap_or(0));
    bar
}

/// A progress bar that shows the current stage of a run, and is cleared when dropped.
pub(crate) struct StageProgress(ProgressBar);

impl StageProgress {
    pub(crate) fn new() -> Self {
        Self(create_spinner(""))
    }

    pub(crate) fn create_watcher(&self) -> Watcher {
        let bar = self.0.clone();
        Arc::new(move |stage, gauge| {
            bar.set_style(build_style(gauge));
            bar.reset_elapsed();
            bar.set_message(stage);
        })
    }
}

impl Drop for StageProgress {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

/// The bar polls `gauge` when it is drawn, so the measured work never updates the bar.
fn build_style(gauge: Gauge) -> ProgressStyle {
    let draw = move |_: &ProgressState, out: &mut dyn std::fmt::Write| {
        let (done, total) = gauge();
        if let Some(filled) = (WIDTH * done.min(total)).checked_div(total) {
            let (filled, empty) =
                ("█".repeat(filled as usize), "░".repeat((WIDTH - filled) as usize));
            _ = write!(out, "{filled}{empty} {done}/{total}");
        }
    };
    let style = ProgressStyle::with_template("{spinner} {msg:20} {gauge} {elapsed}");
    style.expect("a valid template").with_key("gauge", draw)
}
