//! Renders the results as one self-contained HTML page.

use html_escape::encode_text;

use super::{
    cases::{ITERATIVE, RECURSIVE, Variant},
    results::{Case, Results},
    tables::{MISSED, Table},
};
use crate::{
    charts::{self, Axis, Series},
    report::{Load, Report, Slot},
    statistics::MedianRange,
};

const STYLE: &str = "body{font:15px/1.45 system-ui,sans-serif;color:#222;max-width:1640px;margin:2em auto;padding:0 1em}\
svg{max-width:100%;height:auto;vertical-align:top;margin:0 8px 16px 0}\
div{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\
td,th{padding:2px 18px 2px 0;text-align:left;border-bottom:1px solid #ddd}.missed{color:#b00020;font-weight:600}";

const SLOT_NOTE: &str = "Iterative is strew. Gossipsub runs on an ideal TCP, and in its best case the builder sends each \
column once before any twice. Gossipsub does not tell a column's holders who samples it and when, and keeps working without a lookup \
by key. strew gives no anonymous sampling.";

const COMPARED_WORKLOADS: [&str; 9] = [
    "defaults/cold",
    "defaults/warm",
    "defaults/peerdas",
    "cold",
    "warm",
    "block",
    "wan/cold",
    "wan/warm",
    "wan-bulk",
];

type SizeGetter = fn(&Report) -> f64;
type MetricGetter = fn(&Slot) -> Option<f64>;
const TIME: (&str, MetricGetter) = ("time, ms", |s| Some(s.put.cost.ms));
const REQUESTS: (&str, MetricGetter) = ("requests", |s| Some(s.put.cost.requests as f64));
const BYTES: (&str, MetricGetter) = ("MB", |s| Some(s.put.cost.bytes as f64 / 1e6));

impl Results {
    /// Renders the HTML page.
    pub fn render_html(&self) -> String {
        let mut tables = self.build_tables().map(|table| render_table(&table));
        let mut page = format!(
            "<!doctype html><html lang=en><meta charset=utf-8><title>strew benchmark</title>\
             <meta name=viewport content=\"width=device-width\"><style>{STYLE}</style>\
             <h1>strew benchmark</h1><p>{}</p>{}{}",
            encode_text(&self.describe_method()),
            self.render_slot_chart()
                .map(|svg| format!("<h2>An Ethereum slot</h2>{svg}<p>{SLOT_NOTE}</p>"))
                .unwrap_or_default(),
            tables.next().unwrap_or_default(),
        );
        let compared = COMPARED_WORKLOADS
            .iter()
            .flat_map(|name| [TIME, REQUESTS, BYTES].map(|f| self.draw_comparison(name, f)));
        let sections: [(_, _, Vec<_>); 5] = [
            (
                "Time, requests and bytes",
                "Per-key has no count of requests or bytes, since its FINDNODEs are not TALK requests.",
                compared.collect(),
            ),
            (
                "Samples placed over time",
                "From the stores, in the run with the median time.",
                COMPARED_WORKLOADS.map(|name| self.draw_placement(name)).into(),
            ),
            (
                "Distributions",
                "The line is the median over the seeds, and the band their range.",
                ["samplers", "load"]
                    .into_iter()
                    .flat_map(|name| self.draw_distributions(name))
                    .collect(),
            ),
            (
                "Load",
                "Sent and received. The other nodes are shown by their median and the busiest.",
                ["load", "wan/cold"].into_iter().flat_map(|name| self.draw_loads(name)).collect(),
            ),
            (
                "Growth",
                "Networks are simulated, with 50 ms each way. Batches go to 1,000 warm discv5 nodes.",
                self.draw_growth(),
            ),
        ];
        for (title, note, charts) in sections {
            let charts: String = charts.into_iter().flatten().collect();
            if !charts.is_empty() {
                page += &format!("<h2>{title}</h2><p>{note}</p>{charts}");
            }
        }
        let slots =
            self.slots.iter().map(|case| (case.workload, case.strategy, "slot", &case.options));
        let puts =
            self.cases.iter().map(|case| (case.workload, case.strategy, "run", &case.options));
        let commands = slots.chain(puts).map(|(workload, strategy, command, options)| {
            vec![
                workload.into(),
                strategy.into(),
                format!("strew testnet {command} {options} --seed S"),
            ]
        });
        let commands = Table {
            title: "Commands",
            header: &["Workload", "Strategy", "Command"],
            rows: commands.collect(),
        };
        page.extend(tables.chain([render_table(&commands)]));
        page
    }

    /// Renders the times of a cold put as an SVG file.
    pub fn render_headline_chart(&self) -> Option<String> {
        let bars = self.collect_medians("defaults/cold", TIME.1);
        let svg = charts::draw_bars("256 samples × 3 on 800 nodes, no open connection: ms", &bars)?;
        Some(charts::add_description(&svg, &self.describe_method()))
    }

    fn draw_distributions(&self, workload: &str) -> Vec<Option<String>> {
        let strategies =
            Vec::from_iter(self.list_cases(workload).map(|case| (case.strategy, &*case.runs)));
        let charts = charts::draw_distributions(&format!("{workload}: "), &strategies);
        charts.into_iter().map(|(_, svg)| Some(svg)).collect()
    }

    fn collect_medians(
        &self,
        workload: &str,
        get_metric: impl Fn(&Slot) -> Option<f64>,
    ) -> Vec<(String, MedianRange)> {
        self.list_cases(workload)
            .filter_map(|case| Some((case.strategy.into(), case.summarize_metric(&get_metric)?)))
            .collect()
    }

    fn draw_comparison(
        &self,
        workload: &str,
        (name, get_metric): (&str, MetricGetter),
    ) -> Option<String> {
        let mut bars = self.collect_medians(workload, get_metric);
        let is_comparable = |case: &&Case| case.has_request_counts() || name == TIME.0;
        bars.retain(|(strategy, _)| {
            self.list_cases(workload).filter(is_comparable).any(|c| c.strategy == strategy)
        });
        charts::draw_bars(&format!("{workload}: {name}"), &bars)
    }

    fn draw_placement(&self, workload: &str) -> Option<String> {
        let create_series = |case: &Case| {
            let put = &case.find_median_slot()?.put;
            let share = |(ms, copies): &(f64, u64)| {
                (*ms, (100.0 * *copies as f64 / put.stored_copies.max(1) as f64).into())
            };
            Some(Series {
                name: case.strategy.into(),
                points: put.timeline.iter().map(share).collect(),
            })
        };
        charts::draw_lines(
            workload,
            ["time, ms", "% of copies stored"],
            &Axis::Logarithmic,
            &Vec::from_iter(self.list_cases(workload).filter_map(create_series)),
        )
    }

    fn draw_loads(&self, workload: &str) -> [Option<String>; 3] {
        let draw_chart = |node_label, bytes: fn(&Load) -> u64| {
            let medians = self.collect_medians(workload, |slot| {
                Some(bytes(slot.put.load.as_ref()?) as f64 / 1e3)
            });
            charts::draw_bars(&format!("{workload}: {node_label}, kB"), &medians)
        };
        [
            draw_chart("originator", |l| l.originator),
            draw_chart("median node", |l| l.median),
            draw_chart("busiest node", |l| l.busiest),
        ]
    }

    fn draw_growth(&self) -> Vec<Option<String>> {
        let networks = ["scale/100", "scale/800", "scale/10000", "scale"];
        let batches = ["growth/1024", "growth/8192", "wan-bulk/direct", "block"];
        let nodes: SizeGetter = |run| run.network.nodes as f64;
        let samples: SizeGetter = |run| run.first.put.samples as f64;
        let per_sample: (_, MetricGetter) =
            ("µs per sample", |s| Some(1e3 * s.put.cost.ms / s.put.samples as f64));
        let plots = [
            (networks, ("nodes", nodes), REQUESTS),
            (networks, ("nodes", nodes), TIME),
            (batches, ("samples", samples), per_sample),
        ];
        let draw_chart = |(workloads, (x_name, x), (y_name, y)): (
            [&str; 4],
            (_, SizeGetter),
            (_, MetricGetter),
        )| {
            let create_series = |variant: Variant| {
                let cases =
                    workloads.iter().filter_map(|workload| self.find_case(workload, variant));
                let points = cases
                    .filter_map(|case| Some((x(case.runs.first()?), case.summarize_metric(y)?)));
                Series { name: variant.0.into(), points: points.collect() }
            };
            charts::draw_lines(
                &format!("{y_name}, by {x_name}"),
                [x_name, y_name],
                &Axis::Logarithmic,
                &[ITERATIVE, RECURSIVE].map(create_series),
            )
        };
        plots.map(draw_chart).into()
    }
}

fn render_table(Table { title, header, rows }: &Table) -> String {
    let mut html = format!("<h2>{title}</h2><div><table><tr>");
    html.extend(header.iter().map(|name| format!("<th>{name}")));
    for row in rows {
        html += if row.iter().any(|cell| cell == MISSED) { "<tr class=missed>" } else { "<tr>" };
        html.extend(row.iter().map(|cell| format!("<td>{}", encode_text(cell))));
    }
    html + "</table></div>"
}
