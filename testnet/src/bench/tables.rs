//! Formats the results as tables, for a terminal and for the HTML page.

use super::{
    cases::ITERATIVE,
    results::{Case, Results},
    slots::{compute_complete_percent, get_p99},
    verdict::Bound,
};
use crate::{report::WarmUpMetrics, slot::SlotReport, statistics::MedianRange};

pub(super) struct Table {
    pub(super) title: &'static str,
    pub(super) header: &'static [&'static str],
    pub(super) rows: Vec<Vec<String>>,
}

pub(super) const MISSED: &str = "MISSED";

fn format_cell(metric: Option<MedianRange>) -> String {
    metric.map(|metric| metric.to_string()).unwrap_or_default()
}

impl Results {
    pub(super) fn build_tables(&self) -> impl Iterator<Item = Table> {
        let tables = [
            self.build_target_table(),
            self.build_slot_table(),
            self.build_metric_table(),
            self.build_packet_table(),
            self.build_error_table(),
        ];
        tables.into_iter().filter(|table| !table.rows.is_empty())
    }

    /// Formats the tables as Markdown, with aligned columns.
    pub fn render_text(&self) -> String {
        let mut text = format!("{}\n", self.describe_method());
        for Table { title, header, rows } in self.build_tables() {
            let header: Vec<_> = header.iter().map(ToString::to_string).collect();
            let width = |column: usize| {
                rows.iter().chain([&header]).map(|row| row[column].chars().count()).max()
            };
            let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
            let separator = widths.iter().map(|width| "-".repeat(*width)).collect();
            text += &format!("\n## {title}\n\n");
            for row in [&header, &separator].into_iter().chain(&rows) {
                text.extend(
                    row.iter().zip(&widths).map(|(cell, width)| format!("| {cell:width$} ")),
                );
                text += "|\n";
            }
        }
        text
    }

    pub(super) fn describe_method(&self) -> String {
        format!(
            "Medians over seeds 1 to {}, with the range in brackets. {}. Commit {}.",
            self.seeds, self.machine, self.commit
        )
    }

    fn build_target_table(&self) -> Table {
        let rows = self.targets.iter().map(|target| {
            let bound = match target.bound {
                Bound::AtMost(max_value) => format!("≤ {max_value}"),
                Bound::AtLeast(min_value) => format!("≥ {min_value}"),
                Bound::Always(expected) => format!("{expected}"),
            };
            let verdict = target.met.map_or("not measured", |met| if met { "met" } else { MISSED });
            vec![
                target.workload.into(),
                target.what.into(),
                bound,
                format_cell(target.figure),
                verdict.into(),
                format!("{} of {}", target.met_seeds, self.seeds),
            ]
        });
        Table {
            title: "Targets",
            header: &["Workload", "Figure", "Target", "Measured", "Verdict", "Seeds met"],
            rows: rows.collect(),
        }
    }

    fn build_slot_table(&self) -> Table {
        let metrics: [fn(&SlotReport) -> f64; 7] = [
            compute_complete_percent,
            |run| run.sampling.p50_ms.unwrap_or(f64::INFINITY),
            get_p99,
            |run| run.bytes.node_received_mean as f64 / 1e3,
            |run| run.bytes.node_sent_max as f64 / 1e6,
            |run| run.bytes.builder_sent as f64 / 1e6,
            |run| run.gossip.map_or(0.0, |gossip| gossip.max_clock_lag_ms),
        ];
        let build_row = |case: &Case<SlotReport>| {
            let cells = metrics.map(|metric| {
                format_cell(MedianRange::from_values(case.runs.iter().map(metric).collect()))
            });
            [case.workload, case.strategy].map(String::from).into_iter().chain(cells).collect()
        };
        let header = &[
            "Workload",
            "Strategy",
            "% complete",
            "p50, ms",
            "p99, ms",
            "Received per node, kB",
            "Busiest node, MB",
            "Builder, MB",
            "Clock lag, ms",
        ];
        Table { title: "Slots", header, rows: self.slots.iter().map(build_row).collect() }
    }

    fn build_metric_table(&self) -> Table {
        let row = |case: &Case| {
            let get_time = |case: &Case| case.summarize_metric(|s| Some(s.put.cost.ms));
            let iterative_ms = self.find_case(case.workload, ITERATIVE).and_then(get_time);
            let slowdown = get_time(case)
                .zip(iterative_ms)
                .map(|(case_ms, iterative_ms)| case_ms.median / iterative_ms.median);
            let get_warm = |metric: fn(WarmUpMetrics) -> Option<f64>| {
                MedianRange::from_values(
                    case.runs.iter().map(|run| metric(run.warm?)).collect::<Option<_>>()?,
                )
            };
            let metrics = [
                case.summarize_metric(|s| Some(s.put.cost.ms)),
                MedianRange::from_values(slowdown.into_iter().collect()),
                case.summarize_metric(|s| Some(s.put.cost.ms / s.put.floor_ms?)),
                case.summarize_metric(|s| {
                    case.has_request_counts().then_some(s.put.cost.requests as f64)
                }),
                case.summarize_metric(|s| {
                    case.has_request_counts().then_some(s.put.cost.datagrams as f64)
                }),
                case.summarize_metric(|s| {
                    case.has_request_counts().then_some(s.put.cost.bytes as f64 / 1e6)
                }),
                case.summarize_metric(|s| Some(100.0 * s.put.on_closest)),
                case.summarize_metric(|s| Some(s.get.cost.ms)),
                case.summarize_metric(|s| s.samplers.as_ref()?.p99_ms),
                get_warm(|warm| Some(warm.cost.ms)),
                get_warm(|warm| Some(warm.cost.bytes as f64 / 1e6)),
                get_warm(|warm| Some(warm.maintenance_bytes_per_node_hour? as f64 / 1e3)),
            ];
            [case.workload, case.strategy]
                .map(String::from)
                .into_iter()
                .chain(metrics.map(format_cell))
                .collect()
        };
        let header = &[
            "Workload",
            "Strategy",
            "Put, ms",
            "× iterative",
            "× floor",
            "Requests",
            "Datagrams",
            "MB",
            "% on closest",
            "Get, ms",
            "Sampling p99, ms",
            "Warm-up, ms",
            "Warm-up, MB",
            "Maintenance, kB per node and hour",
        ];
        Table { title: "Figures", header, rows: self.cases.iter().map(row).collect() }
    }

    fn build_packet_table(&self) -> Table {
        let rows = self.republish.iter().map(|case| {
            let counts = case.runs.iter().map(|run| [run.unbatched, run.announcements, run.other]);
            let column = |index: usize| {
                format_cell(MedianRange::from_values(
                    counts.clone().map(|c| c[index] as f64).collect(),
                ))
            };
            let mode = if case.per_region { "per region" } else { "per record" };
            vec![case.nodes.to_string(), mode.into(), column(0), column(1), column(2)]
        });
        let header = &["Nodes", "Mode", "Unbatched", "Store and BatchStore", "Other"];
        Table {
            title: "Packets for 10,000 provider records, each hour",
            header,
            rows: rows.collect(),
        }
    }

    fn build_error_table(&self) -> Table {
        let errors = self.cases.iter().flat_map(|case| {
            let errors = case.runs.iter().flat_map(|run| &run.errors);
            errors.map(|error| [case.workload, case.strategy, error])
        });
        let rows = self
            .list_failures()
            .chain(errors)
            .map(|row| row.map(|cell| cell.replace('\n', " ")).into());
        Table { title: "Errors", header: &["Workload", "Strategy", "Error"], rows: rows.collect() }
    }
}
