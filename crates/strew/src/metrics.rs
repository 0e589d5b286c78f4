//! The metrics of one node. Counters and durations also go to the `metrics` facade.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// One series of [`Node::get_metrics`](crate::Node::get_metrics). It displays as a line of
/// Prometheus's text format.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Metric {
    /// The name, which starts with `strew_`.
    pub name: &'static str,
    /// The value of the label `result`, if the series has it.
    pub result: Option<&'static str>,
    /// Whether the value only increases. Otherwise it is a gauge.
    pub is_counter: bool,
    /// The current value.
    pub value: f64,
}

impl Metric {
    pub(crate) fn new_gauge(name: &'static str, value: f64) -> Self {
        Self { name, result: None, is_counter: false, value }
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.result {
            Some(result) => write!(f, "{}{{result=\"{result}\"}} {}", self.name, self.value),
            None => write!(f, "{} {}", self.name, self.value),
        }
    }
}

/// An index into [`COUNTER_NAMES`].
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    PlacedSamples,
    ShortSamples,
    FoundSamples,
    MissingSamples,
    ServedRequests,
    BusyResponses,
    RepairedSamples,
}

const COUNTER_NAMES: [(&str, Option<&str>); 7] = [
    ("strew_put_samples_total", Some("placed")),
    ("strew_put_samples_total", Some("short")),
    ("strew_get_samples_total", Some("found")),
    ("strew_get_samples_total", Some("missing")),
    ("strew_served_requests_total", None),
    ("strew_busy_total", None),
    ("strew_repaired_samples_total", None),
];

fn get_series(index: usize) -> ::metrics::Counter {
    match COUNTER_NAMES[index] {
        (name, Some(result)) => ::metrics::counter!(name, "result" => result),
        (name, None) => ::metrics::counter!(name),
    }
}

/// An index into [`TIMER_NAMES`].
#[derive(Clone, Copy)]
pub(crate) enum Timer {
    Put,
    Get,
}

const TIMER_NAMES: [[&str; 3]; 2] = [
    ["strew_put_seconds", "strew_put_seconds_count", "strew_put_seconds_sum"],
    ["strew_get_seconds", "strew_get_seconds_count", "strew_get_seconds_sum"],
];

pub(crate) struct Recorder {
    counters: [AtomicU64; COUNTER_NAMES.len()],
    /// The count of each timer, and its sum in microseconds.
    timers: [[AtomicU64; 2]; TIMER_NAMES.len()],
}

impl Recorder {
    /// Registers the counters with the facade, so that they are exported before their first event.
    pub(crate) fn new() -> Self {
        (0..COUNTER_NAMES.len()).for_each(|index| get_series(index).increment(0));
        Self { counters: Default::default(), timers: Default::default() }
    }

    pub(crate) fn add_count(&self, counter: Counter, count: usize) {
        self.counters[counter as usize].fetch_add(count as u64, Relaxed);
        get_series(counter as usize).increment(count as u64);
    }

    pub(crate) fn record_duration(&self, timer: Timer, duration: Duration) {
        let [count, sum] = &self.timers[timer as usize];
        count.fetch_add(1, Relaxed);
        sum.fetch_add(duration.as_micros() as u64, Relaxed);
        ::metrics::histogram!(TIMER_NAMES[timer as usize][0]).record(duration);
    }

    pub(crate) fn list_counters(&self) -> impl Iterator<Item = Metric> {
        let read_counter = |name, result, value: &AtomicU64, scale: f64| Metric {
            name,
            result,
            is_counter: true,
            value: value.load(Relaxed) as f64 / scale,
        };
        let counters = COUNTER_NAMES.into_iter().zip(&self.counters);
        let timers =
            TIMER_NAMES.into_iter().zip(&self.timers).flat_map(move |(names, [count, sum])| {
                [read_counter(names[1], None, count, 1.0), read_counter(names[2], None, sum, 1e6)]
            });
        counters
            .map(move |((name, result), value)| read_counter(name, result, value, 1.0))
            .chain(timers)
    }
}
