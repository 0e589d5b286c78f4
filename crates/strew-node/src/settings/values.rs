//! Parsers for the values that only a node's settings have.

use std::{
    net::SocketAddr,
    num::{NonZeroU16, NonZeroU64},
    path::PathBuf,
    time::Duration,
};

use clap::ValueEnum;
use http::Uri;
use strew::{Family, Key, Peer};

use crate::{
    kind_name::KindName,
    parse::{ValueError, expand_path, parse_duration, parse_list, parse_size, trim_value},
    text::Text,
};

type Result<T> = std::result::Result<T, ValueError>;

/// Rejects the shell syntax that [`expand_path`] leaves unexpanded, since the node would otherwise
/// create a directory named `$HOME` or `~user`.
pub(super) fn check_path(path: PathBuf) -> Result<PathBuf> {
    let text = path.to_string_lossy();
    let expected = match &*text {
        text if trim_value(text).is_empty() => return Err(ValueError::Empty),
        text if trim_value(text) != text => "a path without quotes or spaces around it",
        text if text.starts_with(['$', '%', '~']) && !path.starts_with("~") => {
            "a path that can be expanded: ~/ is, but variables and ~user are not"
        }
        _ => return expand_path(&path),
    };
    Err(ValueError::from_invalid_format(&text, expected))
}

pub(super) fn parse_path(text: &str) -> Result<PathBuf> {
    check_path(text.into())
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let expected = "an IP address with a port, such as 127.0.0.1:9010 or [::1]:9010";
    let address = text.to_ascii_lowercase().replacen("localhost:", "127.0.0.1:", 1);
    address.parse().map_err(|_| ValueError::from_invalid_format(text, expected))
}

/// Also accepts the URL that the node prints.
pub(super) fn parse_rpc_address(text: &str) -> Result<SocketAddr> {
    let text = trim_value(text);
    parse_address(text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/'))
}

pub(super) fn parse_addresses(text: &str) -> Result<Vec<SocketAddr>> {
    parse_list(text, parse_address)
}

pub(super) fn parse_bootnodes(text: &str) -> Result<Vec<Text<Peer>>> {
    parse_list(text, str::parse)
}

pub(super) fn parse_keys(text: &str) -> Result<Vec<Text<Key>>> {
    parse_list(text, str::parse)
}

/// An empty `listen` must not select its default, which is every interface.
pub(super) fn parse_listen_addresses(text: &str) -> Result<Vec<SocketAddr>> {
    require_items(parse_addresses(text)?)
}

/// An empty `accept` must not select its default, which is every kind.
pub(super) fn parse_kinds(text: &str) -> Result<Vec<KindName>> {
    let parse_kind = |name: &str| match KindName::from_str(name, true) {
        Ok(kind) => Ok(vec![kind]),
        Err(_) if name.eq_ignore_ascii_case("all") => Ok(KindName::value_variants().into()),
        Err(_) => Err(ValueError::from_invalid_format(name, "one of content, cell and all")),
    };
    require_items(parse_list(text, parse_kind)?.concat())
}

fn require_items<T>(items: Vec<T>) -> Result<Vec<T>> {
    if items.is_empty() { Err(ValueError::Empty) } else { Ok(items) }
}

/// Drops the scheme and the port, since only the name in a `Host` header is compared.
pub(super) fn parse_host_names(text: &str) -> Result<Vec<String>> {
    parse_list(text, |name| {
        let uri = name.parse::<Uri>().ok();
        let host =
            uri.as_ref().and_then(Uri::host).filter(|host| !host.is_empty() && !host.contains('*'));
        let invalid =
            || ValueError::from_invalid_format(name, "a host name, such as node.example.org");
        host.map(String::from).ok_or_else(invalid)
    })
}

pub(super) fn parse_network_id(text: &str) -> Result<u32> {
    let invalid = |_| ValueError::from_invalid_format(text, "an integer from 0 to 4294967295");
    trim_value(text).parse().map_err(invalid)
}

pub(super) fn parse_family(text: &str) -> Result<Family> {
    match trim_value(text).to_ascii_lowercase().as_str() {
        "ipv4" | "4" => Ok(Family::Ipv4),
        "ipv6" | "6" => Ok(Family::Ipv6),
        _ => Err(ValueError::from_invalid_format(text, "ipv4 or ipv6")),
    }
}

pub(super) fn parse_peer_count(text: &str) -> Result<NonZeroU16> {
    trim_value(text)
        .parse()
        .map_err(|_| ValueError::from_invalid_format(text, "an integer from 1 to 65535"))
}

/// Parses a rate such as `5Mbit`, `5 Mbps` or `2MB/s` into bytes per second. `5Mb` is refused, since
/// it is written for bits and for bytes.
pub(super) fn parse_rate(text: &str) -> Result<NonZeroU64> {
    let text = trim_value(text);
    let amount =
        text.strip_suffix(['s', 'S']).and_then(|rest| rest.strip_suffix('/')).unwrap_or(text);
    let lowercase = amount.to_ascii_lowercase();
    let bits = ["bit", "bits"].iter().find_map(|unit| lowercase.strip_suffix(unit));
    let bytes = match bits.or(amount.strip_suffix("bps")) {
        Some(bits) => parse_size(&format!("{bits}B")).ok().map(|size| size.as_u64() / 8),
        None if amount.ends_with('B') => parse_size(amount).ok().map(|size| size.as_u64()),
        None => None,
    };
    let expected =
        "a rate of at least 64kbit per second, in bits as in 5Mbit or in bytes as in 2MB";
    bytes
        .filter(|bytes| *bytes >= 8000)
        .and_then(NonZeroU64::new)
        .ok_or_else(|| ValueError::from_invalid_format(text, expected))
}

/// The protocol encodes a lease as a `u32` of seconds.
pub(super) fn parse_lease(text: &str) -> Result<Duration> {
    let lease = parse_duration(text)?;
    match u32::try_from(lease.as_secs()) {
        Ok(1..) => Ok(lease),
        _ => Err(ValueError::from_invalid_format(text, "a duration from 1s to 136 years")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_requires_unambiguous_unit() {
        for text in ["16Mbit", "16 mbit/s", "16Mbps", "16000KBIT", "2MB", " '2 MB/s' ", "0.002GB"] {
            assert_eq!(parse_rate(text).map(NonZeroU64::get), Ok(2_000_000), "{text}");
        }
        for text in ["", "5", "5M", "5Mb", "5mb/s", "0Mbit", "1kB", "-5MB", "fast"] {
            assert!(matches!(parse_rate(text), Err(ValueError::Format { .. })), "{text}");
        }
    }
}
