//! The benchmark cases: each workload under each strategy that it is compared with.

/// The name of a strategy variant, and its options of `strew testnet run`.
pub(super) type Variant = (&'static str, &'static str);

pub(super) const ITERATIVE: Variant = ("iterative", "");
pub(super) const ALWAYS: Variant = ("iterative, KEYS always", "--keys always");
pub(super) const RECURSIVE: Variant = ("recursive", "--strategy recursive");
pub(super) const BUCKET: Variant =
    ("recursive, bucket-wise", "--strategy recursive --grouping bucket");
pub(super) const PER_KEY: Variant = ("per-key", "--strategy per-key");
pub(super) const NARROW: Variant = ("per-key, narrow", "--strategy per-key --narrow");
pub(super) const LIBP2P: Variant = ("libp2p", "--strategy libp2p");

const DISCV5_VARIANTS: &[Variant] = &[ITERATIVE, ALWAYS, RECURSIVE, NARROW];
const ITERATIVE_ALWAYS_RECURSIVE: &[Variant] = &[ITERATIVE, ALWAYS, RECURSIVE];
const ITERATIVE_RECURSIVE: &[Variant] = &[ITERATIVE, RECURSIVE];
const ITERATIVE_ONLY: &[Variant] = &[ITERATIVE];

pub(super) struct Workload {
    pub(super) name: &'static str,
    /// Options that override [`BASE`]. A variant's options override these.
    options: &'static [&'static str],
    pub(super) variants: &'static [Variant],
}

/// Stands for the path of a generated file of `FILE_BYTES`.
pub(super) const FILE: &str = "FILE";
pub(super) const FILE_BYTES: usize = 50_000_000;

const BASE: &str = "--replicas 1";
const BULK: &str = "--nodes 1000 --warm --sample 1000";
const WAN: &str = "--latency-ms 50";
const PEERDAS: &str = "--nodes 1000 --samples 2688 --size 2145 --replicas 3 --warm --sample 75";
const SHAPE: &str = "--nodes 300 --replicas 3 --warm";
const SIMULATED: &str = "--simulate --latency-ms 50";
const WORLD: &str = "--simulate --geography world";
const DEFAULTS: &str = "--replicas 3 --untuned";
const TUNED: &str = "--replicas 3";
const REALISTIC: &str = "--replicas 3 --warm --skip-floor --sample 75";

/// Cases in which the link, not the machine's CPU, limits a real network.
const UPLINK_CASE: &str = "--nodes 200 --replicas 3 --samples 2000 --warm --skip-floor --sample 75 --origin-uplink-mbps 10 --latency-ms 50";
const WORLD_CASE: &str = "--nodes 200 --replicas 3 --samples 64 --skip-floor --geography world";
const DOWNLINK_CASE: &str = "--nodes 10 --replicas 3 --samples 2000 --warm --skip-floor --sample 75 --downlink-mbps 2 --latency-ms 20";

const fn define_workload(
    name: &'static str,
    options: &'static [&'static str],
    variants: &'static [Variant],
) -> Workload {
    Workload { name, options, variants }
}

/// `--only` selects workloads by family, which is the name up to its slash.
pub(super) const WORKLOADS: &[Workload] = &[
    define_workload("defaults/cold", &[DEFAULTS], &[ITERATIVE, RECURSIVE, LIBP2P]),
    define_workload("defaults/warm", &[DEFAULTS, "--warm"], &[ITERATIVE, RECURSIVE, LIBP2P]),
    define_workload("defaults/wan", &[DEFAULTS, WAN, "--warm"], ITERATIVE_RECURSIVE),
    define_workload("defaults/peerdas", &[PEERDAS, DEFAULTS, WAN], ITERATIVE_RECURSIVE),
    define_workload("tuned/cold", &[TUNED], ITERATIVE_RECURSIVE),
    define_workload("tuned/warm", &[TUNED, "--warm"], ITERATIVE_RECURSIVE),
    define_workload("tuned/wan", &[TUNED, WAN, "--warm"], ITERATIVE_RECURSIVE),
    define_workload(
        "realistic/50",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 50"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/25",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 25"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/10000",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 10000"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/100",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 100"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/300",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 300"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/world 50",
        &[WORLD, PEERDAS, REALISTIC, "--uplink-mbps 50"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/world 10000",
        &[WORLD, PEERDAS, REALISTIC, "--uplink-mbps 10000"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/liars",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 50 --liars 0.1"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "realistic/rate-limited",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 50 --rate-limited 0.1"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "realistic/low-mtu",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 50 --low-mtu 0.1"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "realistic/untuned",
        &[SIMULATED, PEERDAS, REALISTIC, "--nodes 10000 --untuned --uplink-mbps 1000"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/block",
        &[SIMULATED, REALISTIC, "--nodes 1000 --samples 262144 --uplink-mbps 10000"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload(
        "realistic/large",
        &[SIMULATED, REALISTIC, "--nodes 300 --samples 30 --size 1048576 --sample 1"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "realistic/small",
        &[SIMULATED, REALISTIC, "--nodes 300 --samples 240 --size 131072 --sample 1"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "realistic/crash",
        &[SIMULATED, "--nodes 1000 --replicas 3 --skip-floor --crash-after 0.4", FILE],
        ITERATIVE_ONLY,
    ),
    // The shards of a 2 MB file, on real nodes.
    define_workload(
        "realistic/1",
        &[
            REALISTIC,
            "--nodes 12 --samples 2870 --size 1089 --replicas 2 --latency-ms 20 --origin-uplink-mbps 1",
        ],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "samplers",
        &[SIMULATED, PEERDAS, REALISTIC, "--uplink-mbps 50 --samplers 998"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload("simulator/uplink", &[UPLINK_CASE, "--simulate"], ITERATIVE_ONLY),
    define_workload("simulator/uplink, real", &[UPLINK_CASE], ITERATIVE_ONLY),
    define_workload("simulator/world", &[WORLD_CASE, "--simulate"], ITERATIVE_ONLY),
    define_workload("simulator/world, real", &[WORLD_CASE], ITERATIVE_ONLY),
    define_workload("simulator/downlink", &[DOWNLINK_CASE, "--simulate"], ITERATIVE_ONLY),
    define_workload("simulator/downlink, real", &[DOWNLINK_CASE], ITERATIVE_ONLY),
    define_workload("cold", &[], &[ITERATIVE, ALWAYS, RECURSIVE, BUCKET, PER_KEY, NARROW, LIBP2P]),
    define_workload("sparse", &["--tables sparse"], ITERATIVE_RECURSIVE),
    define_workload("warm", &["--warm"], &[ITERATIVE, ALWAYS, RECURSIVE, BUCKET, NARROW, LIBP2P]),
    define_workload("block", &[BULK, "--samples 262144"], &[ITERATIVE, ALWAYS, RECURSIVE]),
    // A whole block would take libp2p minutes.
    define_workload("block/4096", &[BULK, "--samples 4096"], &[ITERATIVE, LIBP2P]),
    define_workload("sampling", &["--sample 75"], ITERATIVE_ONLY),
    define_workload("wan/cold", &[WAN], DISCV5_VARIANTS),
    define_workload("wan/warm", &[WAN, "--warm"], DISCV5_VARIANTS),
    define_workload("wan-bulk", &[BULK, "--samples 65536", WAN], ITERATIVE_ALWAYS_RECURSIVE),
    define_workload("wan-bulk/direct", &[BULK, "--samples 65536"], ITERATIVE_RECURSIVE),
    define_workload("peerdas", &[PEERDAS, WAN], ITERATIVE_RECURSIVE),
    define_workload(
        "peerdas/faults",
        &[PEERDAS, WAN, "--loss 0.01 --dead 0.2"],
        ITERATIVE_RECURSIVE,
    ),
    define_workload("untuned", &["--nodes 3000 --untuned", WAN], ITERATIVE_RECURSIVE),
    define_workload(
        "untuned/bulk",
        &[BULK, "--nodes 3000 --untuned --samples 65536", WAN],
        ITERATIVE_RECURSIVE,
    ),
    define_workload("scale", &[SIMULATED, "--nodes 100000"], ITERATIVE_ALWAYS_RECURSIVE),
    define_workload("scale/real", &[WAN], ITERATIVE_ONLY),
    define_workload("scale/10000", &[SIMULATED, "--nodes 10000"], ITERATIVE_RECURSIVE),
    define_workload("scale/800", &[SIMULATED], ITERATIVE_RECURSIVE),
    define_workload("scale/100", &[SIMULATED, "--nodes 100"], ITERATIVE_RECURSIVE),
    define_workload("load", &[BULK, "--samples 8192 --relay"], ITERATIVE_RECURSIVE),
    define_workload("growth/1024", &[BULK, "--samples 1024"], ITERATIVE_RECURSIVE),
    define_workload("growth/8192", &[BULK, "--samples 8192"], ITERATIVE_RECURSIVE),
    define_workload("shapes/one", &["--samples 1 --size 1"], ITERATIVE_ONLY),
    define_workload("shapes/tiny", &[SHAPE, "--samples 100000 --size 16"], ITERATIVE_ONLY),
    define_workload("shapes/million", &[SHAPE, "--samples 1000000 --size 16"], ITERATIVE_ONLY),
    define_workload("shapes/large", &[SHAPE, "--samples 30 --size 1048576"], ITERATIVE_ONLY),
    define_workload(
        "shapes/pair",
        &[SHAPE, "--nodes 2 --replicas 1 --samples 50000 --size 700"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "shapes/wide",
        &["--nodes 3000 --replicas 3 --samples 5000 --size 300"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "shapes/copies",
        &[SHAPE, "--replicas 23 --samples 3000 --size 300"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "shapes/prefix",
        &[SHAPE, "--samples 5000 --size 100 --prefix 10"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "shapes/puts",
        &[SHAPE, "--samples 2000 --size 1000 --batch 1"],
        ITERATIVE_ONLY,
    ),
    define_workload(
        "shapes/more puts",
        &[SHAPE, "--samples 20000 --size 1000 --batch 1"],
        ITERATIVE_ONLY,
    ),
];

/// The provider record benchmark. It runs no put, so it has its own measurement code.
pub(super) const REPUBLISH: &str = "republish";

pub(super) fn get_family(name: &str) -> &str {
    name.split_once('/').map_or(name, |(family, _)| family)
}

impl Workload {
    pub(super) fn build_arguments(&self, (_, variant): Variant) -> String {
        let parts = [&[BASE], self.options, &[variant]].concat().join(" ");
        let mut options: Vec<(&str, &str)> = Vec::new();
        for option in parts.split("--").map(str::trim).filter(|option| !option.is_empty()) {
            let name = option.split(' ').next().unwrap_or(option);
            options.retain(|(other, _)| *other != name);
            options.push((name, option));
        }
        options.iter().map(|(_, option)| format!("--{option}")).collect::<Vec<_>>().join(" ")
    }

    /// Whether it runs on virtual time, where the machine's load does not affect the result.
    pub(super) fn is_simulated(&self) -> bool {
        self.options.iter().any(|options| options.contains("--simulate"))
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    #[test]
    fn every_case_parses_as_valid_run_command() {
        for workload in WORKLOADS {
            for arguments in
                workload.variants.iter().map(|variant| workload.build_arguments(*variant))
            {
                let command =
                    crate::run::Run::augment_args(clap::Command::new("run").no_binary_name(true));
                let matches = command.try_get_matches_from(arguments.split(' ')).expect(&arguments);
                let result = crate::run::Run::from_arg_matches(&matches).unwrap().check_settings();
                assert!(
                    result.is_ok() || arguments.contains("libp2p") || arguments.contains(FILE),
                    "{arguments}: {result:?}"
                );
            }
        }
    }
}
