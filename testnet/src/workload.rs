//! The settings of a workload: the samples and the put options.

use std::{
    num::{NonZeroU16, NonZeroUsize},
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde::{Serialize, Serializer};
use strew::{Bytes, Grouping, Key, KeysMode, Kind, MAX_VALUE, NodeId, PutOptions, Replicas, Style};

use tokio::{
    io::AsyncReadExt,
    time::{Instant, sleep_until},
};

use crate::{
    error::Error,
    strategy_options::{Recursion, Strategy},
};

/// The maximum bytes of all replicas of one run, since they are all kept in this process's memory.
const MAX_PAYLOAD: u64 = 8 << 30;

/// The maximum bytes hashed in the search for keys with a prefix, which takes about a minute.
const MAX_SEARCH_BYTES: f64 = 64e9;

/// The duration of an Ethereum slot.
const SLOT_MS: u32 = 12_000;

/// The settings of a workload: the samples and the put options.
#[derive(Clone, Debug, Args, Serialize)]
#[command(next_help_heading = "Workload")]
pub struct Workload {
    /// A file to put instead of generated samples
    #[arg(conflicts_with_all = ["samples", "size", "prefix", "batch", "slots", "samplers"], help_heading = "Arguments")]
    #[serde(serialize_with = "serialize_path")]
    pub file: Option<PathBuf>,
    /// How many samples to generate
    #[arg(long, default_value_t = 256, value_name = "M")]
    pub samples: usize,
    /// The size of each sample
    #[arg(long, default_value_t = 560, value_name = "BYTES")]
    pub size: usize,
    /// Make their keys share this many leading bits, which concentrates them on a few nodes
    #[arg(long, default_value_t = 0, value_name = "BITS")]
    pub prefix: u8,
    /// Split the samples into concurrent puts of this many [default: one put]
    #[arg(long, value_name = "N")]
    pub batch: Option<NonZeroUsize>,
    /// Copies of each sample
    #[arg(long, default_value_t = PutOptions::default().replicas, value_name = "R", value_parser = parse_replicas)]
    pub replicas: Replicas,
    /// Read this many random samples back instead of all
    #[arg(long, value_name = "K")]
    pub sample: Option<usize>,
    /// Have this many nodes each read `--sample` samples [default: 75] from the start of the put on
    #[arg(long, default_value_t = 0, value_name = "N")]
    pub samplers: usize,
    /// How many batches to put, one after the other
    #[arg(long, default_value_t = NonZeroU16::MIN, value_name = "N")]
    pub slots: NonZeroU16,
    /// The minimum interval between the starts of two batches
    #[arg(long, default_value_t = SLOT_MS, value_name = "MS")]
    pub slot_ms: u32,
    /// How samples get to their nodes
    #[arg(long, value_enum, ignore_case = true, default_value_t = Strategy::Iterative)]
    pub strategy: Strategy,
    /// End a per-key lookup at as many nodes as there are copies, rather than at 16
    #[arg(long)]
    pub narrow: bool,
    /// Have the originator crawl the network and open its connections first
    #[arg(long)]
    pub warm: bool,
    /// Do not measure the floor, which sends the payload three more times
    #[arg(long)]
    pub skip_floor: bool,
    /// Which peer is queried for a key: its nearest known peer, or one peer for each k-bucket
    #[arg(long, default_value = "distance", ignore_case = true, value_parser = create_enum_parser(GROUPINGS))]
    #[serde(serialize_with = "serialize_grouping")]
    pub grouping: Grouping,
    /// Whether KEYS is skipped where the owner is known
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = create_enum_parser(KEYS_MODES))]
    #[serde(serialize_with = "serialize_keys")]
    pub keys: KeysMode,
    /// The format of the responses to KEYS
    #[arg(long, default_value = "series", ignore_case = true, value_parser = create_enum_parser(STYLES))]
    #[serde(serialize_with = "serialize_answers")]
    pub answers: Style,
    /// The variant of the recursive strategy.
    #[command(flatten)]
    #[serde(flatten)]
    pub recursion: Recursion,
}

type Names<T> = &'static [(&'static str, T)];

const GROUPINGS: Names<Grouping> =
    &[("distance", Grouping::Distance), ("bucket", Grouping::Bucket)];
const KEYS_MODES: Names<KeysMode> = &[("auto", KeysMode::Auto), ("always", KeysMode::Always)];
const STYLES: Names<Style> =
    &[("full", Style::Full), ("series", Style::Series), ("enrs", Style::Enrs)];

/// Parses an enum of the library, which does not depend on clap.
fn create_enum_parser<T: Copy + Send + Sync>(names: Names<T>) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(names.iter().map(|(name, _)| name)).try_map(move |text| {
        let named = names.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        named.map(|(_, value)| *value).ok_or("unknown name")
    })
}

fn find_name<T: PartialEq>(names: Names<T>, value: &T) -> Option<&'static str> {
    names.iter().find(|(_, named)| named == value).map(|(name, _)| *name)
}

fn serialize_grouping<S: Serializer>(value: &Grouping, serializer: S) -> Result<S::Ok, S::Error> {
    find_name(GROUPINGS, value).serialize(serializer)
}

fn serialize_keys<S: Serializer>(value: &KeysMode, serializer: S) -> Result<S::Ok, S::Error> {
    find_name(KEYS_MODES, value).serialize(serializer)
}

fn serialize_answers<S: Serializer>(value: &Style, serializer: S) -> Result<S::Ok, S::Error> {
    find_name(STYLES, value).serialize(serializer)
}

/// A path need not be UTF-8.
fn serialize_path<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

fn parse_replicas(text: &str) -> Result<Replicas, String> {
    text.parse().map_err(|_| format!("there must be from 1 to {} copies", Replicas::MAX))
}

impl Workload {
    /// Generated samples with one copy each, and everything else at its default.
    pub fn new_generated(samples: usize, size: usize) -> Self {
        let PutOptions { grouping, keys, answers, .. } = PutOptions::default();
        let replicas = Replicas::MIN;
        Self {
            file: None,
            samples,
            size,
            prefix: 0,
            batch: None,
            replicas,
            sample: None,
            samplers: 0,
            slots: NonZeroU16::MIN,
            slot_ms: SLOT_MS,
            strategy: Strategy::Iterative,
            narrow: false,
            warm: false,
            skip_floor: false,
            grouping,
            keys,
            answers,
            recursion: Recursion::default(),
        }
    }

    /// The replicas of each sample. Those of a file are shards, which include its parity.
    pub(crate) fn get_sample_replicas(&self) -> strew::Replicas {
        if self.file.is_some() { strew::count_shard_replicas(self.replicas) } else { self.replicas }
    }

    /// Validates the settings, and returns the total number of samples.
    pub(crate) fn check_settings(&self) -> Result<u64, Error> {
        let reject = |message: String| Err(Error::Settings(message));
        let (samples, size) = match &self.file {
            Some(path) => {
                let to_file_error = |error| Error::File(path.clone(), error);
                let metadata = path.metadata().map_err(to_file_error)?;
                if metadata.is_dir() {
                    return Err(to_file_error(std::io::ErrorKind::IsADirectory.into()));
                }
                (strew::file_samples(metadata.len()), strew::FILE_CHUNK)
            }
            None => ((self.samples as u64).saturating_mul(self.slots.get().into()), self.size),
        };
        if size > MAX_VALUE {
            return reject(format!("--size is {size}, and a value has at most {MAX_VALUE} bytes"));
        }
        if samples == 0 || self.sample == Some(0) {
            return reject("--samples and --sample must be at least 1".into());
        }
        let search_bytes = samples as f64 * (size + 64) as f64 * 2f64.powi(self.prefix.into());
        if self.prefix > 0 && (size < size_of::<u64>() || search_bytes > MAX_SEARCH_BYTES) {
            return reject("each bit of --prefix doubles the search for values, which need 8 bytes; use fewer bits, samples or bytes".into());
        }
        let replica_size = (size + strew::MemoryStore::OVERHEAD) as u64;
        if samples.saturating_mul(replica_size * u64::from(self.get_sample_replicas().get()))
            > MAX_PAYLOAD
        {
            let limit = MAX_PAYLOAD >> 30;
            return reject(format!(
                "the copies would take over {limit} GiB of this process's memory"
            ));
        }
        Ok(samples)
    }

    /// Generates the samples of `slot`. A file is split by `strew::cut_file`.
    pub(crate) async fn generate_values(&self, seed: u64, slot: u16) -> Result<Vec<Bytes>, Error> {
        let Some(path) = &self.file else {
            let values = samples(self.samples, self.size, seed ^ (u64::from(slot) << 48));
            return Ok(values
                .into_iter()
                .map(|value| grind_key_prefix(value, self.prefix))
                .collect());
        };
        Ok(strew::cut_file(&self.read_file(path).await?))
    }

    /// Reads the whole file. Fails if its replicas would reach [`MAX_PAYLOAD`].
    pub(crate) async fn read_file(&self, path: &Path) -> Result<Bytes, Error> {
        let (max_size, mut content) = (MAX_PAYLOAD / u64::from(self.replicas.get()), Vec::new());
        let read = async {
            tokio::fs::File::open(path).await?.take(max_size).read_to_end(&mut content).await
        };
        match read.await {
            Ok(size) if (size as u64) < max_size => Ok(content.into()),
            Ok(_) => Err(Error::File(path.into(), std::io::ErrorKind::FileTooLarge.into())),
            Err(error) => Err(Error::File(path.into(), error)),
        }
    }

    pub(crate) fn convert_to_json(&self) -> serde_json::Value {
        serde_json::to_value(self).expect("every field is a number, a flag or a string")
    }

    /// The samples of all slots.
    pub(crate) async fn generate_all_values(&self, seed: u64) -> Result<Vec<Bytes>, Error> {
        let slots = (0..self.slots.get()).map(|slot| self.generate_values(seed, slot));
        Ok(futures::future::try_join_all(slots).await?.concat())
    }

    /// Waits until `slot` begins. `start` is the start of slot 0.
    pub(crate) async fn wait_for_slot(&self, start: Instant, slot: u16) {
        if slot > 0 {
            sleep_until(start + Duration::from_millis(self.slot_ms.into()) * slot.into()).await;
        }
    }

    pub(crate) fn build_put_options(&self) -> PutOptions {
        let Self { replicas, grouping, keys, answers, .. } = *self;
        let replicas = if self.strategy == Strategy::Iterative {
            replicas
        } else {
            self.get_sample_replicas()
        };
        PutOptions { replicas, grouping, keys, answers, ..PutOptions::default() }
    }
}

/// Generates `count` random values of `size` bytes from `seed`.
pub fn samples(count: usize, size: usize, seed: u64) -> Vec<Bytes> {
    let mut buffer = vec![0; count * size];
    // `!seed` selects a different random stream than that of the nodes' keys.
    StdRng::seed_from_u64(!seed).fill_bytes(&mut buffer);
    let buffer = Bytes::from(buffer);
    (0..count).map(|index| buffer.slice(index * size..(index + 1) * size)).collect()
}

/// Increments the first 8 bytes of `value` until its key starts with `bits` zero bits.
fn grind_key_prefix(value: Bytes, bits: u8) -> Bytes {
    if bits == 0 {
        return value;
    }
    let has_prefix =
        |value: &[u8]| Key::new(Kind::CONTENT, value).shared_bits(&NodeId([0; 32])) >= bits.into();
    let mut value = Vec::from(value);
    while !has_prefix(&value)
        && let Some(counter) = value.first_chunk_mut()
    {
        *counter = u64::from_le_bytes(*counter).wrapping_add(1).to_le_bytes();
    }
    value.into()
}
