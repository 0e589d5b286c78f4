//! Rejects settings that are out of range or in conflict.

use super::{Geography, Spec, Tables, ValidatorCost};
use crate::error::Error;

const MAX_REAL_NODES: usize = 20_000;
const MAX_SIMULATED_NODES: usize = 200_000;
const MAX_SYBILS: usize = 1000;
const MAX_CHURN_HOURS: f64 = 720.0;

/// The minimum link rate, at which a full datagram takes one second.
const MIN_MBPS: f64 = 0.01;

impl Spec {
    pub(crate) fn check_settings(&self) -> Result<(), Error> {
        self.check_ranges()?;
        let is_joined = self.tables == Tables::Joined;
        Error::check_conflicts(&[
            (
                self.count_honest().saturating_sub(self.count_share(self.crash_before)) < 2,
                "--dead, --plain, --liars and --crash-before must leave two nodes, to put and to read",
            ),
            (
                self.simulate && self.plain > 0.0 && is_joined,
                "joining among --plain nodes takes discv5, so not --simulate",
            ),
            (
                self.geography == Geography::World && self.latency_ms > 0,
                "--geography world sets every delay, so it takes no --latency-ms",
            ),
            (
                self.queue_ms.is_some() && !self.has_link_rate(),
                "--queue-ms needs an uplink or a downlink rate",
            ),
            (self.lie.is_some() && self.liars == 0.0, "--lie needs --liars"),
            (self.cpu_scale.is_some() && !self.simulate, "--cpu-scale needs --simulate"),
            (
                self.validator == ValidatorCost::Kzg && self.get_cpu_scale() == 0.0,
                "--validator kzg is a CPU cost, so it needs --simulate and a --cpu-scale above 0",
            ),
            (
                self.churn_hours.is_some() && !self.simulate,
                "--churn-hours takes hours of network time, so it needs --simulate",
            ),
        ])
    }

    fn check_ranges(&self) -> Result<(), Error> {
        let max_nodes = if self.simulate { MAX_SIMULATED_NODES } else { MAX_REAL_NODES };
        if !(2..=max_nodes).contains(&self.nodes) {
            let message =
                format!("--nodes must be from 2 (one puts, another reads) to {max_nodes}");
            return Err(Error::Settings(message));
        }
        let shares = [
            ("dead", self.dead),
            ("plain", self.plain),
            ("liars", self.liars),
            ("loss", self.loss),
            ("nat", self.nat),
            ("low-mtu", self.low_mtu),
            ("rate-limited", self.rate_limited),
            ("crash-before", self.crash_before),
            ("crash-after", self.crash_after.unwrap_or(0.0)),
        ];
        // Each node that joins under churn stays in the testnet's list of hosts.
        let min_session_hours =
            self.churn_hours.unwrap_or(0.0) * self.nodes as f64 / MAX_SIMULATED_NODES as f64;
        let ranges = [
            ("uplink-mbps", self.uplink_mbps, MIN_MBPS, 1e6),
            ("downlink-mbps", self.downlink_mbps, MIN_MBPS, 1e6),
            ("origin-uplink-mbps", self.origin_uplink_mbps, MIN_MBPS, 1e6),
            ("origin-downlink-mbps", self.origin_downlink_mbps, MIN_MBPS, 1e6),
            ("queue-ms", self.queue_ms.map(f64::from), 0.0, 60_000.0),
            ("cpu-scale", self.cpu_scale, 0.0, 1000.0),
            ("sybils", Some(self.sybils as f64), 0.0, MAX_SYBILS as f64),
            ("churn-hours", self.churn_hours, 0.0, MAX_CHURN_HOURS),
            ("session-hours", self.session_hours, min_session_hours.max(0.01), 1e6),
            (
                "grow",
                self.grow,
                1.0 + 1.0 / self.nodes as f64,
                max_nodes as f64 / self.nodes as f64,
            ),
        ];
        let shares = shares.map(|(flag, share)| (flag, Some(share), 0.0, 1.0));
        for (flag, value, min, max) in shares.into_iter().chain(ranges) {
            if let Some(value) = value.filter(|value| !(min..=max).contains(value)) {
                let message = format!("--{flag} must be from {min} to {max}, not {value}");
                return Err(Error::Settings(message));
            }
        }
        Ok(())
    }
}
