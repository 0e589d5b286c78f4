//! Medians, ranges and percentiles.

use std::fmt;

use serde::Serialize;

/// The median and the range of a metric over several seeds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MedianRange {
    /// The median, which for an even number is the mean of the middle two.
    pub median: f64,
    /// The minimum.
    pub min: f64,
    /// The maximum.
    pub max: f64,
}

impl MedianRange {
    pub(crate) fn from_values(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let (min, max, count) = (*values.first()?, *values.last()?, values.len());
        Some(Self { median: values[(count - 1) / 2].midpoint(values[count / 2]), min, max })
    }
}

impl From<f64> for MedianRange {
    fn from(value: f64) -> Self {
        Self { median: value, min: value, max: value }
    }
}

impl fmt::Display for MedianRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, min, max] = [self.median, self.min, self.max].map(format_number);
        if min == max { f.write_str(&median) } else { write!(f, "{median} ({min}–{max})") }
    }
}

/// Formats `value` with three significant digits, or more if its integer part is longer.
pub(crate) fn format_number(value: f64) -> String {
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}")
}

/// Percentiles 0 to 100 of a population of `total_count`, by nearest rank. Members beyond `values`
/// count as the largest, and the list ends before the first percentile that falls on one.
pub(crate) fn compute_percentiles(mut values: Vec<f64>, total_count: usize) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    let rank = |percent: usize| (percent * total_count).div_ceil(100).max(1);
    (0..=100).map_while(|percent| values.get(rank(percent) - 1).copied()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_rank_missing_values_as_largest() {
        let percentiles = compute_percentiles(vec![30.0, 10.0, 20.0], 4);
        assert_eq!(percentiles.len(), 76);
        assert_eq!([0, 25, 26, 50, 75].map(|p| percentiles[p]), [10.0, 10.0, 20.0, 20.0, 30.0]);
    }
}
