//! The Prometheus recorder behind `/metrics`.

use std::{sync::OnceLock, time::Duration};

use metrics::gauge;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use strew::Node;

/// A histogram keeps every observation until it is drained.
const DRAIN_INTERVAL: Duration = Duration::from_secs(5);

static RECORDER: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

/// Installs the process's metrics recorder, which servers then expose at `/metrics`.
pub fn record_metrics() {
    RECORDER.get_or_init(|| PrometheusBuilder::new().install_recorder().ok());
}

pub(super) async fn drain_histograms() {
    while let Some(Some(recorder)) = RECORDER.get() {
        tokio::time::sleep(DRAIN_INTERVAL).await;
        recorder.run_upkeep();
    }
}

/// Returns `None` if no recorder is installed.
pub(super) fn render_metrics(node: &Node) -> Option<String> {
    let recorder = RECORDER.get()?.as_ref()?;
    // The node has passed its counters to the recorder itself.
    for metric in node.get_metrics().into_iter().filter(|metric| !metric.is_counter) {
        gauge!(metric.name).set(metric.value);
    }
    let status = node.get_reachability();
    // The recorder cannot remove a series, so the one whose labels change is written here.
    let (name, address) =
        (status.get_name(), status.get_address().map(|address| address.to_string()));
    Some(format!(
        "{}# TYPE strew_reachability_info gauge\nstrew_reachability_info{{status=\"{name}\",address=\"{}\",message=\"{status}\"}} 1\n",
        recorder.render(),
        address.unwrap_or_default()
    ))
}
