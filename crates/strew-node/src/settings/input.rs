//! The flags and the TOML keys. A key has the name of its flag, and the same parser.

use std::{
    net::SocketAddr,
    num::{NonZeroU16, NonZeroU64},
    path::PathBuf,
    time::Duration,
};

use bytesize::ByteSize;
use clap::{
    Args,
    builder::{PathBufValueParser, TypedValueParser},
};
use serde::{Deserialize, Deserializer, de};
use strew::{Family, Key, Peer};
use toml::Value;

use super::values;
use crate::{
    kind_name::KindName,
    parse::{ValueError, parse_size},
    text::Text,
};

/// The items of one occurrence of a list flag.
type List<T> = Vec<T>;

#[derive(Default, Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct SettingsInput {
    /// A TOML file whose keys are these flags. Flags override it
    #[arg(long, value_name = "FILE", value_parser = build_path_parser())]
    #[serde(skip)]
    pub(super) config: Option<PathBuf>,
    /// The directory of the key and the database [default: strew in the user's data directory]
    #[arg(long, value_name = "DIR", value_parser = build_path_parser())]
    #[serde(deserialize_with = "deserialize_path")]
    pub(super) data_dir: Option<PathBuf>,
    /// The UDP address of discv5; give one of each family for IPv4 and IPv6 [default: 0.0.0.0:9010]
    #[arg(long, value_name = "ADDR", value_parser = values::parse_listen_addresses)]
    #[serde(deserialize_with = "deserialize_listen_addresses")]
    pub(super) listen: Vec<List<SocketAddr>>,
    /// The address at which others reach this node; port 0 is that of --listen [default: found through peers]
    #[arg(long, value_name = "ADDR", value_parser = values::parse_addresses)]
    #[serde(deserialize_with = "deserialize_addresses")]
    pub(super) advertise: Vec<List<SocketAddr>>,
    /// A discv5 node to join through, which need not run strew or be up yet
    #[arg(long, value_name = "ENR", value_parser = values::parse_bootnodes, allow_hyphen_values = true)]
    #[serde(deserialize_with = "deserialize_bootnodes")]
    pub(super) bootnode: Vec<List<Text<Peer>>>,
    /// Only nodes with the same network id connect [default: 0]
    #[arg(long, value_name = "ID", value_parser = values::parse_network_id)]
    #[serde(deserialize_with = "deserialize_network_id")]
    pub(super) network: Option<u32>,
    /// The address family on which all holders are reachable: ipv4, ipv6 [default: that of the bootnodes]
    #[arg(long, value_name = "FAMILY", value_parser = values::parse_family)]
    #[serde(deserialize_with = "deserialize_family")]
    pub(super) family: Option<Family>,
    /// How many peers may share a public IP address; a subnet gets four times as many [default: 4]
    #[arg(long, value_name = "N", value_parser = values::parse_peer_count)]
    #[serde(deserialize_with = "deserialize_peer_count")]
    pub(super) peers_per_ip: Option<NonZeroU16>,
    /// Put and get without storing for others
    #[arg(long)]
    pub(super) client_only: bool,
    /// The capacity of the store, pins included, with a unit [default: 10GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[serde(deserialize_with = "deserialize_size")]
    pub(super) storage: Option<ByteSize>,
    /// The longest lease that this node grants [default: 48h]
    #[arg(long, value_name = "TIME", value_parser = values::parse_lease)]
    #[serde(deserialize_with = "deserialize_lease")]
    pub(super) max_lease: Option<Duration>,
    /// The limit on what this node sends per second, such as 5Mbit or 2MB [default: none]
    #[arg(long, value_name = "RATE", value_parser = values::parse_rate)]
    #[serde(deserialize_with = "deserialize_rate")]
    pub(super) max_upload_rate: Option<NonZeroU64>,
    /// The limit on what this node receives per second [default: none]
    #[arg(long, value_name = "RATE", value_parser = values::parse_rate)]
    #[serde(deserialize_with = "deserialize_rate")]
    pub(super) max_download_rate: Option<NonZeroU64>,
    /// The kinds of sample to store for others: content, cell [default: all]
    #[arg(long, value_name = "KINDS", value_parser = values::parse_kinds)]
    #[serde(deserialize_with = "deserialize_kinds")]
    pub(super) accept: Vec<List<KindName>>,
    /// A key that is neither stored nor served
    #[arg(long, value_name = "KEY", value_parser = values::parse_keys)]
    #[serde(deserialize_with = "deserialize_keys")]
    pub(super) deny: Vec<List<Text<Key>>>,
    /// A file of such keys, one per line, with comments after #
    #[arg(long, value_name = "FILE", value_parser = build_path_parser())]
    #[serde(deserialize_with = "deserialize_path")]
    pub(super) deny_file: Option<PathBuf>,
    /// The TCP address of JSON-RPC and /metrics [default: 127.0.0.1:9011]
    #[arg(long, value_name = "ADDR", value_parser = values::parse_rpc_address)]
    #[serde(deserialize_with = "deserialize_rpc_address")]
    pub(super) rpc: Option<SocketAddr>,
    /// A file with the token that RPC clients must send; required unless --rpc is loopback
    #[arg(long, value_name = "FILE", value_parser = build_path_parser())]
    #[serde(deserialize_with = "deserialize_path")]
    pub(super) rpc_token_file: Option<PathBuf>,
    /// A host name by which RPC clients may address this node
    #[arg(long, value_name = "NAME", value_parser = values::parse_host_names)]
    #[serde(deserialize_with = "deserialize_host_names")]
    pub(super) rpc_host: Vec<List<String>>,
}

fn build_path_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(values::check_path)
}

/// Converts a TOML value to the text that its flag takes. An array becomes a list.
fn format_value(value: &Value, is_list: bool) -> Result<String, ValueError> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(_) | Value::Float(_) => Ok(value.to_string()),
        Value::Array(items) if is_list => {
            // The trailing comma keeps the brackets of an IPv6 address from enclosing the list.
            items.iter().map(|item| Ok(format_value(item, false)? + ",")).collect()
        }
        _ => Err(ValueError::from_invalid_format(&value.to_string(), "a string or a number")),
    }
}

/// Defines functions for `deserialize_with`, each of which applies the parser of a flag.
macro_rules! define_deserializers {
    (is_list = $is_list:literal, wrap = $wrap:expr; $($name:ident: $parser:path => $output:ty,)*) => {$(
        fn $name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<$output, D::Error> {
            let text = format_value(&Value::deserialize(deserializer)?, $is_list);
            let value = text.and_then(|text| $parser(&text)).map_err(de::Error::custom)?;
            Ok($wrap(value))
        }
    )*};
}

define_deserializers! {
    is_list = false, wrap = Some;
    deserialize_path: values::parse_path => Option<PathBuf>,
    deserialize_network_id: values::parse_network_id => Option<u32>,
    deserialize_family: values::parse_family => Option<Family>,
    deserialize_peer_count: values::parse_peer_count => Option<NonZeroU16>,
    deserialize_size: parse_size => Option<ByteSize>,
    deserialize_lease: values::parse_lease => Option<Duration>,
    deserialize_rate: values::parse_rate => Option<NonZeroU64>,
    deserialize_rpc_address: values::parse_rpc_address => Option<SocketAddr>,
}

define_deserializers! {
    is_list = true, wrap = |list| vec![list];
    deserialize_listen_addresses: values::parse_listen_addresses => Vec<List<SocketAddr>>,
    deserialize_addresses: values::parse_addresses => Vec<List<SocketAddr>>,
    deserialize_bootnodes: values::parse_bootnodes => Vec<List<Text<Peer>>>,
    deserialize_kinds: values::parse_kinds => Vec<List<KindName>>,
    deserialize_keys: values::parse_keys => Vec<List<Text<Key>>>,
    deserialize_host_names: values::parse_host_names => Vec<List<String>>,
}
