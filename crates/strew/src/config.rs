//! The settings of a node.

use std::{
    fmt,
    num::{NonZeroU16, NonZeroU64},
    sync::Arc,
    time::Duration,
};

use strew_republish::{MayPublish, Settings, SettingsError};
use strew_wire::{AdvertiseError, Entry, Family, Key, Kind, LinkConfig, NodeId, clock::Clock};

use crate::{
    store::{interface::SampleStore, memory::MemoryStore},
    types::{
        limits::{Budgets, Crowding},
        peers::PeerFilter,
        provider::Records,
        reachability::AddressCheck,
    },
    validator::{ContentHash, Validator},
};

/// At fewer bytes per second, a few queued packets would exceed discv5's timeout.
const MIN_RATE: u64 = 8000;

pub(crate) type AdmissionHook = Arc<dyn Fn(&Admission) -> bool + Send + Sync>;

/// The settings of a [`Node`](crate::Node).
pub struct Config {
    /// Only nodes with the same network id communicate. Default: 0.
    pub network: u32,
    /// Put and get without storing samples for other nodes. The ENR is not modified. Default: off.
    pub client_only: bool,
    /// The address family on which all holders of the network are reachable. Default: that of the
    /// participants in discv5's table at the start, or else IPv4 if the host has it.
    pub family: Option<Family>,
    /// When peers test the node's address. It stores samples only while they reach it. Default:
    /// [`AddressCheck::Auto`].
    pub address_check: AddressCheck,
    /// Set the address in the ENR if peers reach the node at a different one. Default: on.
    pub update_address: bool,
    /// Take peers from discv5's table, its sessions and its lookups. Without it, the first peers
    /// have to come from [`Node::add_peers`](crate::Node::add_peers). Default: on.
    pub discovery: bool,
    /// How often the view is refreshed, starting immediately. With `None` it is refreshed only by
    /// [`Node::refresh`](crate::Node::refresh), and the node repairs no replicas. Default: every 5 min.
    pub refresh: Option<Duration>,
    /// How many peers the view keeps between operations. Default: 8,192.
    pub view_capacity: usize,
    /// Decides which participants may enter the view. It must not call the node. Default: all.
    pub filter: Option<PeerFilter>,
    /// How many participants may share a public address or subnet. Default: [`Crowding::default`].
    pub crowding: Crowding,
    /// How many sessions strew may hold in discv5's cache. Keep it below the host's
    /// `session_cache_capacity` by what the host needs itself. Default: 800, of discv5's 1,000.
    pub connections: usize,
    /// The size of the receive buffer of discv5's socket, as the system reports it. strew limits
    /// in-flight responses so that they do not overflow it, so a larger one allows faster bulk
    /// transfers over long paths. Default: 208 KiB, as on Linux.
    pub receive_buffer: usize,
    /// The packet rate limit per second that is advertised to peers, for a host whose discv5 has
    /// its packet filter on. Default: no limit.
    pub rate: Option<NonZeroU16>,
    /// The limit on the bytes per second that strew sends, with all headers. It covers this node's
    /// requests and its responses. Default: none, so strew uses what the link carries.
    pub max_upload_rate: Option<NonZeroU64>,
    /// The limit on the bytes per second that strew receives. Default: none.
    pub max_download_rate: Option<NonZeroU64>,
    /// The kinds of sample that this node stores, puts and gets. Default: [`ContentHash`].
    pub validators: Vec<Arc<dyn Validator>>,
    /// The store for samples. Default: a [`MemoryStore`].
    pub store: Arc<dyn SampleStore>,
    /// How much traffic this node serves. Default: [`Budgets::default`].
    pub budgets: Budgets,
    /// The longest lease that this node grants. Default: 48 h.
    pub max_lease: Duration,
    /// Decides which samples are stored or renewed. Default: all.
    pub admit: Option<AdmissionHook>,
    /// The rules for provider records and pins. Default: [`Settings::default`].
    pub republish: Settings,
    /// Decides whose provider records this node accepts. Default: everyone's.
    pub may_publish: Option<MayPublish>,
    /// The value that [`Node::records`](crate::Node::records) returned before a restart. Default:
    /// empty.
    pub records: Records,
    /// Makes the node's random choices deterministic, including its secrets, for simulations.
    /// Default: seeded by the system.
    pub seed: Option<u64>,
    /// The clock for leases and records, for simulations. Default: one that starts with the node.
    pub clock: Option<Clock>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            network: 0,
            client_only: false,
            family: None,
            address_check: AddressCheck::Auto,
            update_address: true,
            discovery: true,
            refresh: Some(Duration::from_secs(300)),
            view_capacity: 8192,
            filter: None,
            crowding: Crowding::default(),
            budgets: Budgets::default(),
            connections: LinkConfig::default().connections,
            receive_buffer: LinkConfig::default().receive_buffer,
            rate: None,
            max_upload_rate: None,
            max_download_rate: None,
            validators: vec![Arc::new(ContentHash)],
            store: Arc::new(MemoryStore::default()),
            max_lease: Duration::from_secs(48 * 3600),
            admit: None,
            republish: Settings::default(),
            may_publish: None,
            records: Records::default(),
            seed: None,
            clock: None,
        }
    }
}

/// Omits the store, the hooks and the records.
impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("network", &self.network)
            .field("client_only", &self.client_only)
            .field("family", &self.family)
            .field("connections", &self.connections)
            .field("max_lease", &self.max_lease)
            .field(
                "kinds",
                &Vec::from_iter(self.validators.iter().map(|validator| validator.kind())),
            )
            .finish_non_exhaustive()
    }
}

/// A request to store one sample, as passed to [`Config::admit`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Admission {
    /// The sender id that the request claims.
    pub sender: NodeId,
    /// The kind of the sample.
    pub kind: Kind,
    /// Its key.
    pub key: Key,
    /// The size of its value.
    pub size: usize,
    /// The lease that it would get.
    pub lease: Duration,
}

/// Why a node cannot start.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The strew entry cannot be added to the ENR.
    #[error(transparent)]
    Advertise(#[from] AdvertiseError),
    /// [`Config::republish`] is invalid.
    #[error(transparent)]
    Republish(#[from] SettingsError),
    /// Two validators claim one kind.
    #[error("there are two validators for kind {}", .0.0)]
    DuplicateKind(Kind),
    /// A setting is below its minimum.
    #[error("`{setting}` must be at least {least}")]
    TooSmall {
        /// The field of [`Config`].
        setting: &'static str,
        /// The minimum value.
        least: &'static str,
    },
}

impl Config {
    pub(crate) fn find_validator(&self, kind: Kind) -> Option<&Arc<dyn Validator>> {
        self.validators.iter().find(|validator| validator.kind() == kind)
    }

    pub(crate) fn build_entry(&self, family: Family) -> Entry {
        Entry { family, rate: self.rate, ..Entry::new(self.network) }
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.republish.check()?;
        let Budgets { sender, address, total } = self.budgets;
        let second = Duration::from_secs(1);
        let limits = [
            (self.view_capacity >= 256, "view_capacity", "256"),
            (self.crowding.per_address.min(self.crowding.per_subnet) >= 1, "crowding", "1"),
            (
                [sender, address, total]
                    .iter()
                    .all(|rate| rate.per_second >= 1.0 && rate.burst >= 2),
                "budgets",
                "1 B a second, and 2 B at once",
            ),
            (
                self.max_upload_rate.is_none_or(|rate| rate.get() >= MIN_RATE),
                "max_upload_rate",
                "8 kB a second",
            ),
            (
                self.max_download_rate.is_none_or(|rate| rate.get() >= MIN_RATE),
                "max_download_rate",
                "8 kB a second",
            ),
            (self.connections >= 1, "connections", "1"),
            (self.max_lease >= second, "max_lease", "1 s"),
            (self.refresh.is_none_or(|every| every >= second), "refresh", "1 s"),
        ];
        if let Some((_, setting, least)) = limits.into_iter().find(|(holds, ..)| !holds) {
            return Err(ConfigError::TooSmall { setting, least });
        }
        let mut kinds: Vec<_> = self.validators.iter().map(|validator| validator.kind()).collect();
        kinds.sort_unstable();
        match kinds.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(ConfigError::DuplicateKind(pair[0])),
            None => Ok(()),
        }
    }
}
