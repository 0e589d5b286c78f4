//! Runs one flag over a list of values, times strategies, times seeds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::{self, File},
    io::{self, Read, Write},
    num::NonZeroU8,
    path::{Path, PathBuf},
};

use clap::{Args, Command, FromArgMatches, ValueEnum};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    charts::{self, Axis, Series},
    error::Error,
    jobs::{Watcher, count_parallel_puts, run_jobs},
    outputs::{Outputs, Provenance, map_output_error, write_file},
    report::Report,
    run::Run,
    statistics::MedianRange,
    strategy_options::Strategy,
};

/// A sweep over one flag of `strew testnet run`.
#[derive(Clone, Debug, Args)]
#[group(skip)]
pub struct Sweep {
    /// The flag to vary, without its dashes, such as uplink-mbps
    pub flag: String,
    /// Its values, separated by commas; true and false for a flag without a value
    #[arg(required = true, value_delimiter = ',', num_args = 1)]
    pub values: Vec<String>,
    /// The strategies to run with each value
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        value_delimiter = ',',
        default_value = "iterative"
    )]
    pub strategies: Vec<Strategy>,
    /// Run each case with the seeds from 1 to this
    #[arg(long, default_value = "5", value_name = "N")]
    pub seeds: NonZeroU8,
    /// The columns of sweep.csv to draw against the flag
    #[arg(long, value_delimiter = ',', default_value = "put.ms", value_name = "COLUMNS")]
    pub figures: Vec<String>,
    /// Where to write sweep.csv and the charts. Runs that it already has are not repeated
    #[arg(long, default_value = "strew-sweep", value_name = "DIR")]
    pub out: PathBuf,
    /// Options of `strew testnet run` for every run
    #[arg(last = true, value_name = "RUN_OPTIONS")]
    pub run_options: Vec<String>,
}

/// One value under one strategy.
struct Case {
    value: String,
    strategy: String,
    /// The arguments of `strew testnet run` for each seed.
    arguments: Vec<Vec<String>>,
    is_simulated: bool,
    reports: Vec<Report>,
}

/// A line of `runs.jsonl`, which is appended as soon as a run has ended.
#[derive(Serialize, Deserialize)]
struct JournalEntry {
    arguments: Vec<String>,
    /// The size and the modification time of this program, and of the file that was put.
    input_stamp: String,
    report: Report,
}

/// The summary of a sweep.
#[derive(Debug)]
pub struct Summary {
    /// The number of runs that an earlier sweep had completed.
    pub resumed_count: usize,
    /// The number of runs whose reports have errors. They are included in the CSV.
    pub error_count: usize,
    /// The error messages of charts that were not drawn and of runs without a report. The next
    /// sweep repeats those runs.
    pub failures: Vec<String>,
    /// The files that it has written.
    pub paths: Vec<PathBuf>,
}

impl Sweep {
    /// Calls `run` with the `strew testnet run` arguments of each run that `out` lacks for
    /// `commit`, and writes the results.
    pub fn run_sweep(
        &self,
        commit: &str,
        run: impl Fn(&[String]) -> Result<Report, String> + Sync,
        watcher: &Watcher,
    ) -> Result<Summary, Error> {
        let mut cases = self.list_cases()?;
        let journal_path = self.out.join("runs.jsonl");
        let (journal, entries) =
            open_journal(&journal_path).map_err(map_output_error(&journal_path))?;
        let is_current = |entry: &JournalEntry| {
            entry.report.commit == commit && entry.input_stamp == compute_input_stamp(&entry.report)
        };
        let mut reports: HashMap<_, _> = entries
            .into_iter()
            .filter(is_current)
            .map(|entry| (entry.arguments, entry.report))
            .collect();
        // Seeds are the outer loop, so that a drift of the machine's speed affects all cases.
        let all_runs = (0..self.seeds.get().into())
            .flat_map(|seed| cases.iter().map(move |case| &case.arguments[seed]));
        let (resumed, pending): (Vec<&Vec<String>>, Vec<_>) =
            all_runs.partition(|run| reports.contains_key(*run));

        let journal = Mutex::new(journal);
        let thread_count = count_parallel_puts(cases.iter().all(|case| case.is_simulated));
        let results = run_jobs(&pending, "sweeping", thread_count, watcher, |arguments| {
            let describe = |error: String| format!("{}: {error}", arguments.join(" "));
            let report = run(arguments).map_err(describe)?;
            let entry = JournalEntry {
                arguments: arguments.to_vec(),
                input_stamp: compute_input_stamp(&report),
                report,
            };
            let line = serde_json::json!(entry).to_string() + "\n";
            journal
                .lock()
                .write_all(line.as_bytes())
                .map_err(|error| describe(error.to_string()))?;
            Ok((entry.arguments, entry.report))
        });
        let (resumed_count, mut failures) = (resumed.len(), Vec::new());
        for result in results {
            reports.extend(result.map_err(|failure| failures.push(failure)).ok());
        }
        for case in &mut cases {
            case.reports = case.arguments.iter().filter_map(|run| reports.remove(run)).collect();
        }
        let error_count =
            cases.iter().flat_map(|case| &case.reports).filter(|r| !r.errors.is_empty()).count();
        let csv_path = self.out.join("sweep.csv");
        self.write_table(&csv_path, &cases).map_err(map_output_error(&csv_path))?;
        let paths = [vec![csv_path], self.write_charts(&cases, &mut failures)?].concat();
        Ok(Summary { resumed_count, error_count, failures, paths })
    }

    /// Builds every command, and checks it before any is run.
    fn list_cases(&self) -> Result<Vec<Case>, Error> {
        let command = Run::augment_args(Command::new("strew testnet run").no_binary_name(true));
        let flag = self.normalize_flag();
        let argument = command.get_arguments().find(|argument| argument.get_long() == Some(&flag));
        let argument = argument.filter(|_| !["seed", "strategy"].contains(&&*flag)).ok_or_else(|| {
            Error::Settings(format!(
                "{flag:?} is no flag of `strew testnet run` that can be swept; seeds and strategies have --seeds and --strategies"
            ))
        })?;
        let values =
            Vec::from_iter(self.values.iter().map(|value| value.trim()).filter(|v| !v.is_empty()));
        Error::check_conflicts(&[
            (values.is_empty(), "the list of values is empty"),
            (
                BTreeSet::from_iter(&values).len() < values.len(),
                "the list of values has a duplicate",
            ),
        ])?;
        let mut cases = Vec::new();
        for value in values {
            let flag_arguments =
                match (argument.get_action().takes_values(), &*value.to_lowercase()) {
                    (true, _) => vec![format!("--{flag}={value}")],
                    (false, "true") => vec![format!("--{flag}")],
                    (false, "false") => Vec::new(),
                    _ => {
                        return Err(Error::Settings(format!(
                            "--{flag} is swept over true and false, not {value:?}"
                        )));
                    }
                };
            for strategy in
                Strategy::value_variants().iter().filter(|each| self.strategies.contains(each))
            {
                let strategy = serde_json::json!(strategy).as_str().unwrap_or_default().to_owned();
                let create_arguments = |seed: u8| {
                    let case_arguments =
                        vec![format!("--strategy={strategy}"), format!("--seed={seed}")];
                    [flag_arguments.clone(), case_arguments, self.run_options.clone()].concat()
                };
                let arguments = Vec::from_iter((1..=self.seeds.get()).map(create_arguments));
                let matches = command.clone().try_get_matches_from(&arguments[0]);
                let run = matches.and_then(|matches| Run::from_arg_matches(&matches));
                let run = run.map_err(|error| {
                    Error::Settings(error.to_string().replacen("error: ", "", 1))
                })?;
                run.check_settings()?;
                Error::check_conflicts(&[(
                    run.outputs != Outputs::default(),
                    "a sweep writes its own files; for a run's CSV files use `strew testnet run`",
                )])?;
                let is_simulated = run.network.simulate;
                cases.push(Case {
                    value: value.into(),
                    strategy,
                    arguments,
                    is_simulated,
                    reports: Vec::new(),
                });
            }
        }
        Ok(cases)
    }

    fn normalize_flag(&self) -> String {
        self.flag.trim().trim_start_matches('-').replace('_', "-").to_lowercase()
    }

    /// One row for each run, and one column for each setting and metric of its report.
    fn write_table(&self, path: &Path, cases: &[Case]) -> io::Result<()> {
        let runs =
            cases.iter().flat_map(|case| case.reports.iter().map(move |report| (case, report)));
        let rows =
            Vec::from_iter(runs.map(|(case, report)| (case, report, flatten_report(report))));
        let columns: BTreeSet<_> = rows.iter().flat_map(|(.., fields)| fields.keys()).collect();
        let (mut writer, flag) = (csv::Writer::from_path(path)?, self.normalize_flag());
        let header = ["flag", "value", "strategy", "seed"]
            .into_iter()
            .chain(columns.iter().map(|c| c.as_str()));
        writer.write_record(header.chain(["errors"]))?;
        for (case, report, fields) in &rows {
            let format_field = |column: &&String| match fields.get(*column) {
                None | Some(Value::Null) => String::new(),
                // A spreadsheet would evaluate such a file name.
                Some(Value::String(text)) if text.starts_with(['=', '+', '-', '@']) => {
                    format!("'{text}")
                }
                Some(Value::String(text)) => text.clone(),
                Some(value) => value.to_string(),
            };
            let leading = [
                flag.clone(),
                case.value.clone(),
                case.strategy.clone(),
                report.network.seed.to_string(),
            ];
            writer.write_record(
                leading
                    .into_iter()
                    .chain(columns.iter().map(format_field))
                    .chain([report.errors.join("; ")]),
            )?;
        }
        writer.flush()
    }

    fn write_charts(
        &self,
        cases: &[Case],
        failures: &mut Vec<String>,
    ) -> Result<Vec<PathBuf>, Error> {
        let Some(first_report) = cases.iter().flat_map(|case| &case.reports).next() else {
            return Ok(Vec::new());
        };
        let (flag, by_value) =
            (self.normalize_flag(), Vec::from_iter(cases.chunk_by(|a, b| a.value == b.value)));
        let description = format!(
            "Median and range over seeds 1 to {}. The first run has {}",
            self.seeds,
            Provenance::from_report(first_report)
        );
        let mut paths = Vec::new();
        let mut write_chart = |name: String, svg: String| {
            let path = self.out.join(format!("{name}.svg"));
            write_file(&path, &charts::add_description(&svg, &description))
                .map(|()| paths.push(path))
        };
        for cases in &by_value {
            let strategies =
                Vec::from_iter(cases.iter().map(|case| (&*case.strategy, &*case.reports)));
            let value = &cases[0].value;
            for (name, svg) in
                charts::draw_distributions(&format!("--{flag} {value}: "), &strategies)
            {
                write_chart(format!("{name}-{flag}-{value}"), svg)?;
            }
        }

        let numbers: Option<Vec<f64>> =
            by_value.iter().map(|cases| cases[0].value.parse().ok()).collect();
        let positions =
            numbers.unwrap_or_else(|| (0..by_value.len()).map(|index| index as f64).collect());
        let axis = Axis::Ticks(
            positions.iter().zip(&by_value).map(|(x, c)| (*x, c[0].value.clone())).collect(),
        );
        for metric in self.figures.iter().map(|metric| metric.trim()) {
            let create_series = |(index, case): (usize, &Case)| {
                let create_point = |(x, cases): (&f64, &&[Case])| {
                    // A run that failed, or has no such metric, must not improve the median.
                    let values = cases[index].reports.iter().map(|report| {
                        let is_put_metric = metric.starts_with("put.");
                        let has_failed =
                            is_put_metric && report.errors.iter().any(|e| e.starts_with("put:"));
                        flatten_report(report).get(metric)?.as_f64().filter(|_| !has_failed)
                    });
                    Some((*x, MedianRange::from_values(values.collect::<Option<_>>()?)?))
                };
                let mut points =
                    Vec::from_iter(positions.iter().zip(&by_value).filter_map(create_point));
                points.sort_by(|a, b| a.0.total_cmp(&b.0));
                Series { name: case.strategy.clone(), points }
            };
            let series = Vec::from_iter(by_value[0].iter().enumerate().map(create_series));
            let labels = [add_unit(&format!("--{flag}")), add_unit(metric)];
            let svg = charts::draw_lines(
                &format!("{metric}: median and range"),
                [&labels[0], &labels[1]],
                &axis,
                &series,
            );
            match svg {
                Some(svg) => write_chart(metric.into(), svg)?,
                None => failures.push(format!(
                    "--figures {metric:?} is no column of sweep.csv that has a number for every seed of some case"
                )),
            }
        }
        Ok(paths)
    }
}

/// Opens the journal for appending, and returns its entries.
fn open_journal(path: &Path) -> io::Result<(File, Vec<JournalEntry>)> {
    fs::create_dir_all(path.with_file_name(""))?;
    let (mut file, mut content) =
        (File::options().read(true).append(true).create(true).open(path)?, Vec::new());
    file.try_lock().map_err(|_| io::Error::other("another sweep is using it"))?;
    file.read_to_end(&mut content)?;
    // An interruption can leave a partial last line, which is then skipped.
    if content.last().is_some_and(|last| *last != b'\n') {
        file.write_all(b"\n")?;
    }
    let lines = content.split(|byte| *byte == b'\n');
    Ok((file, lines.filter_map(|line| serde_json::from_slice(line).ok()).collect()))
}

/// A build with uncommitted changes keeps its commit, so the program's own file counts too.
fn compute_input_stamp(report: &Report) -> String {
    let paths = [std::env::current_exe().ok(), report.workload["file"].as_str().map(PathBuf::from)];
    let stamps = paths.map(|path| {
        let metadata = fs::metadata(path?).ok()?;
        Some((metadata.len(), metadata.modified().ok()?))
    });
    format!("{stamps:?}")
}

/// The scalar fields of a report, by dotted names such as `put.ms`.
fn flatten_report(report: &Report) -> BTreeMap<String, Value> {
    let (mut fields, mut pending) =
        (BTreeMap::new(), vec![(String::new(), serde_json::json!(report))]);
    while let Some((prefix, value)) = pending.pop() {
        match value {
            Value::Object(members) => {
                pending.extend(members.into_iter().map(|(name, v)| (format!("{prefix}.{name}"), v)))
            }
            Value::Array(_) => {}
            scalar => _ = fields.insert(prefix[1..].to_owned(), scalar),
        }
    }
    fields
}

/// Appends the unit that the name of a flag or a column implies.
fn add_unit(name: &str) -> String {
    let units = [
        ("mbps", "Mbit/s"),
        ("ms", "ms"),
        ("bytes", "B"),
        ("size", "B"),
        ("load", "B"),
        ("hours", "h"),
    ];
    let unit = units.iter().find(|(word, _)| name.split(['-', '_', '.']).any(|each| each == *word));
    unit.map_or_else(|| name.into(), |(_, unit)| format!("{name} ({unit})"))
}
