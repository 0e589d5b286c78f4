//! A performance target and whether it is met.

use serde::Serialize;

use crate::statistics::MedianRange;

/// One target and its measured value.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    /// The workload that it belongs to.
    pub workload: &'static str,
    /// The name of the metric.
    pub what: &'static str,
    pub(super) bound: Bound,
    /// The measured value. `None` if a run failed or a baseline was not built.
    pub figure: Option<MedianRange>,
    /// Whether it meets the target.
    pub met: Option<bool>,
    /// The number of seeds whose own value meets the target.
    pub met_seeds: usize,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Bound {
    AtMost(f64),
    AtLeast(f64),
    /// Every seed must give exactly this value.
    Always(f64),
}

impl Verdict {
    /// `values` has one item per seed. A run that `has_failed` misses the target.
    pub(super) fn new(
        workload: &'static str,
        what: &'static str,
        bound: Bound,
        values: Option<Vec<f64>>,
        has_failed: bool,
    ) -> Self {
        let met_seeds =
            values.iter().flatten().filter(|value| bound.is_met_by((**value).into())).count();
        let figure = values.and_then(MedianRange::from_values);
        let met = if has_failed { Some(false) } else { figure.map(|value| bound.is_met_by(value)) };
        Self { workload, what, bound, figure, met, met_seeds }
    }
}

impl Bound {
    pub(super) fn is_met_by(self, value: MedianRange) -> bool {
        match self {
            Self::AtMost(max_value) => value.median <= max_value,
            Self::AtLeast(min_value) => value.median >= min_value,
            Self::Always(expected) => value.min == expected && value.max == expected,
        }
    }
}
