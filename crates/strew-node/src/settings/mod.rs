//! The settings of a node, and their defaults and validation.
//!
//! `input` defines the flags and the TOML keys, `values` parses their values, and `files` reads
//! the files that they name.

mod files;
mod input;
mod values;

use std::{
    collections::HashSet,
    net::SocketAddr,
    num::{NonZeroU16, NonZeroU64},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use clap::{ArgMatches, Args, Command, FromArgMatches};
pub(crate) use files::read_text;
pub use files::read_token;
use input::SettingsInput;
use serde::Deserialize;
use strew::{Family, Key, Peer};

use crate::{error::Error, kind_name::KindName, text::Text};

/// The settings of a [`Daemon`](crate::Daemon), which can be parsed from flags or from TOML.
/// `None` and empty lists select the defaults.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "SettingsInput")]
pub struct Settings {
    /// A TOML file with the settings that are not set here.
    pub config: Option<PathBuf>,
    /// The directory of the key and the database.
    pub data_dir: Option<PathBuf>,
    /// The UDP addresses of discv5, at most one per address family.
    pub listen: Vec<SocketAddr>,
    /// The addresses in the ENR, if they differ from `listen`.
    pub advertise: Vec<SocketAddr>,
    /// The discv5 nodes to join through.
    pub bootnode: Vec<Text<Peer>>,
    /// The network id.
    pub network: Option<u32>,
    /// The address family on which all holders of the network are reachable.
    pub family: Option<Family>,
    /// The maximum number of peers per public IP address.
    pub peers_per_ip: Option<NonZeroU16>,
    /// Whether the node stores nothing for other nodes.
    pub client_only: bool,
    /// The capacity of the store.
    pub storage: Option<ByteSize>,
    /// The longest lease that the node grants.
    pub max_lease: Option<Duration>,
    /// The limit on the bytes per second that the node sends.
    pub max_upload_rate: Option<NonZeroU64>,
    /// The limit on the bytes per second that it receives.
    pub max_download_rate: Option<NonZeroU64>,
    /// The kinds of sample that the node stores for other nodes.
    pub accept: Vec<KindName>,
    /// Keys that are neither stored nor served.
    pub deny: Vec<Text<Key>>,
    /// A file with more denied keys.
    pub deny_file: Option<PathBuf>,
    /// The TCP address of JSON-RPC and the metrics.
    pub rpc: Option<SocketAddr>,
    /// A file with the token that RPC clients must send.
    pub rpc_token_file: Option<PathBuf>,
    /// The host names that RPC clients may use.
    pub rpc_host: Vec<String>,
}

impl Settings {
    /// Takes each unset value from the `config` file, whose paths are relative to it.
    pub(crate) fn merge_config_file(self) -> Result<Self, Error> {
        let Some(path) = &self.config else { return Ok(self) };
        let file: Self = toml::from_str(&read_text(path)?)
            .map_err(|error| Error::Content(path.clone(), error.to_string()))?;
        let directory = path.with_file_name("");
        let resolve_path = |relative| directory.join(relative);
        Ok(self.merge_defaults(Self {
            data_dir: file.data_dir.map(resolve_path),
            deny_file: file.deny_file.map(resolve_path),
            rpc_token_file: file.rpc_token_file.map(resolve_path),
            ..file
        }))
    }

    /// Takes each unset value from `defaults`. The denied keys of both are combined.
    fn merge_defaults(self, defaults: Self) -> Self {
        fn select_list<T>(list: Vec<T>, default: Vec<T>) -> Vec<T> {
            if list.is_empty() { default } else { list }
        }
        Self {
            config: self.config.or(defaults.config),
            data_dir: self.data_dir.or(defaults.data_dir),
            listen: select_list(self.listen, defaults.listen),
            advertise: select_list(self.advertise, defaults.advertise),
            bootnode: select_list(self.bootnode, defaults.bootnode),
            network: self.network.or(defaults.network),
            family: self.family.or(defaults.family),
            peers_per_ip: self.peers_per_ip.or(defaults.peers_per_ip),
            client_only: self.client_only || defaults.client_only,
            storage: self.storage.or(defaults.storage),
            max_lease: self.max_lease.or(defaults.max_lease),
            max_upload_rate: self.max_upload_rate.or(defaults.max_upload_rate),
            max_download_rate: self.max_download_rate.or(defaults.max_download_rate),
            accept: select_list(self.accept, defaults.accept),
            deny: [self.deny, defaults.deny].concat(),
            deny_file: self.deny_file.or(defaults.deny_file),
            rpc: self.rpc.or(defaults.rpc),
            rpc_token_file: self.rpc_token_file.or(defaults.rpc_token_file),
            rpc_host: select_list(self.rpc_host, defaults.rpc_host),
        }
    }

    pub(crate) fn resolve_data_directory(&self) -> Result<PathBuf, Error> {
        let directory =
            self.data_dir.clone().or_else(|| Some(dirs::data_local_dir()?.join("strew")));
        directory.ok_or_else(|| {
            Error::Settings("this user has no home directory; set --data-dir".into())
        })
    }

    pub(crate) fn get_capacity(&self) -> u64 {
        self.storage.unwrap_or(ByteSize::gb(10)).as_u64()
    }

    pub(crate) fn accepts_kind(&self, kind: KindName) -> bool {
        self.accept.is_empty() || self.accept.contains(&kind)
    }

    pub(crate) fn load_denied_keys(&self) -> Result<HashSet<Key>, Error> {
        let from_file = self.deny_file.as_deref().map(files::read_denied_keys).transpose()?;
        Ok(self.deny.iter().map(|key| key.0).chain(from_file.into_iter().flatten()).collect())
    }
}

impl From<SettingsInput> for Settings {
    fn from(input: SettingsInput) -> Self {
        Self {
            config: input.config,
            data_dir: input.data_dir,
            listen: input.listen.concat(),
            advertise: input.advertise.concat(),
            bootnode: input.bootnode.concat(),
            network: input.network,
            family: input.family,
            peers_per_ip: input.peers_per_ip,
            client_only: input.client_only,
            storage: input.storage,
            max_lease: input.max_lease,
            max_upload_rate: input.max_upload_rate,
            max_download_rate: input.max_download_rate,
            accept: input.accept.concat(),
            deny: input.deny.concat(),
            deny_file: input.deny_file,
            rpc: input.rpc,
            rpc_token_file: input.rpc_token_file,
            rpc_host: input.rpc_host.concat(),
        }
    }
}

impl FromArgMatches for Settings {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        SettingsInput::from_arg_matches(matches).map(Self::from)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?.merge_defaults(self.clone());
        Ok(())
    }
}

impl Args for Settings {
    fn augment_args(command: Command) -> Command {
        SettingsInput::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        SettingsInput::augment_args_for_update(command)
    }
}
