//! The CSV files and the charts of one run.

use std::{
    collections::BTreeSet,
    fmt, fs, io,
    path::{Path, PathBuf},
};

use clap::Args;
use serde::Serialize;
use serde_json::Value;

use crate::{charts, error::Error, report::Report, spec::Spec, workload::Workload};

/// The files to write besides the report.
#[derive(Clone, Debug, Default, PartialEq, Eq, Args)]
#[command(next_help_heading = "Output")]
pub struct Outputs {
    /// Write a row for each node; real datagrams then go through the relay
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// Write a row for each sample: first copy, all copies and hops
    #[arg(long, value_name = "FILE")]
    pub samples_csv: Option<PathBuf>,
    /// Write a row for each sampler
    #[arg(long, value_name = "FILE")]
    pub samplers_csv: Option<PathBuf>,
    /// Draw load-cdf.svg, and sampling-cdf.svg if there are samplers, into this directory
    #[arg(long, value_name = "DIR")]
    pub charts: Option<PathBuf>,
}

/// The commit, seed and settings of a result. Every CSV row ends with these columns.
#[derive(Clone, Debug, Serialize)]
pub struct Provenance {
    commit: String,
    seed: u64,
    /// `name=value` for each setting that is not at that commit's default.
    settings: String,
}

impl Provenance {
    /// `workload` is as in [`Report::workload`], or null if nothing was put.
    pub fn new(commit: &str, network: &Spec, workload: &Value) -> Self {
        let network_defaults = serde_json::json!(Spec::real(800, network.seed));
        let replicas = strew::PutOptions::default().replicas;
        let workload_defaults =
            Workload { replicas, ..Workload::new_generated(256, 560) }.convert_to_json();
        let network_settings = serde_json::json!(network);
        let groups = [(&network_settings, &network_defaults), (workload, &workload_defaults)];
        let changed = groups.into_iter().flat_map(|(settings, defaults)| {
            let settings = settings.as_object().into_iter().flatten();
            settings.filter(|(name, value)| defaults[name] != **value)
        });
        let settings =
            Vec::from_iter(changed.map(|(name, value)| format!("{name}={value}"))).join(" ");
        Self { commit: commit.into(), seed: network.seed, settings }
    }

    pub(crate) fn from_report(report: &Report) -> Self {
        Self::new(&report.commit, &report.network, &report.workload)
    }
}

impl fmt::Display for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "commit {}, seed {}: {}", self.commit, self.seed, self.settings)
    }
}

impl Outputs {
    pub(crate) fn needs_node_traffic(&self) -> bool {
        self.csv.is_some() || self.charts.is_some()
    }

    /// Checks before the run that every output file can be written. Does not change their content.
    pub fn check_writable(&self) -> Result<(), Error> {
        let paths = Vec::from_iter(
            [&self.csv, &self.samples_csv, &self.samplers_csv].into_iter().flatten(),
        );
        self.charts
            .iter()
            .try_for_each(|path| fs::create_dir_all(path).map_err(map_output_error(path)))?;
        let resolve = |path: &&PathBuf| {
            let file = fs::OpenOptions::new().append(true).create(true).open(path);
            // A pipe has no canonical path.
            file.map(|_| path.canonicalize().unwrap_or_else(|_| path.into()))
                .map_err(map_output_error(path))
        };
        let files: BTreeSet<PathBuf> = paths.iter().map(resolve).collect::<Result<_, _>>()?;
        Error::check_conflicts(&[(
            files.len() < paths.len(),
            "each CSV flag needs a file of its own",
        )])
    }

    /// Writes the files that were requested.
    pub fn write_files(&self, report: &Report) -> Result<(), Error> {
        let (rows, provenance) = (&report.rows, Provenance::from_report(report));
        self.csv.iter().try_for_each(|path| write_csv(path, &rows.nodes, &provenance))?;
        self.samples_csv.iter().try_for_each(|path| write_csv(path, &rows.samples, &provenance))?;
        self.samplers_csv
            .iter()
            .try_for_each(|path| write_csv(path, &rows.samplers, &provenance))?;
        let Some(directory) = &self.charts else { return Ok(()) };
        let strategy = report.workload["strategy"].as_str().unwrap_or_default();
        for (name, svg) in
            charts::draw_distributions("", &[(strategy, std::slice::from_ref(report))])
        {
            write_file(
                &directory.join(format!("{name}.svg")),
                &charts::add_description(&svg, &provenance),
            )?;
        }
        Ok(())
    }
}

/// Writes rows, each followed by the columns of `provenance`.
pub fn write_csv(
    path: &Path,
    rows: &[impl Serialize],
    provenance: &Provenance,
) -> Result<(), Error> {
    let write = || -> io::Result<()> {
        let mut writer = csv::Writer::from_path(path)?;
        rows.iter().try_for_each(|row| writer.serialize((row, provenance)))?;
        writer.flush()
    };
    write().map_err(map_output_error(path))
}

pub(crate) fn write_file(path: &Path, content: &str) -> Result<(), Error> {
    fs::write(path, content).map_err(map_output_error(path))
}

pub(crate) fn map_output_error(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::Output(path.into(), error)
}
