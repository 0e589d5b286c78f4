//! The value parsers of the client commands' flags.

use std::{num::NonZeroU32, time::Duration};

use anyhow::{Context, ensure};
use strew::{Key, Replicas};
use strew_node::parse::{parse_duration, parse_list, parse_size, trim_value};

/// Parses a URL, in which the scheme `http://` is optional.
pub(super) fn parse_url(text: &str) -> anyhow::Result<String> {
    let text = trim_value(text);
    // A URL parser would take a bare port number for an IPv4 address.
    ensure!(
        !text.bytes().all(|byte| byte.is_ascii_digit()),
        "--rpc or STREW_RPC must be a URL, or a host and a port such as 127.0.0.1:9011"
    );
    Ok(if text.contains("://") { text.into() } else { format!("http://{text}") })
}

pub(super) fn parse_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = parse_duration(text)?;
    ensure!(timeout >= Duration::from_millis(1), "the timeout must be at least 1ms");
    Ok(timeout)
}

/// Parses a lease into seconds.
pub(super) fn parse_lease(text: &str) -> anyhow::Result<NonZeroU32> {
    let seconds = parse_duration(text)?.as_secs().try_into().ok().and_then(NonZeroU32::new);
    seconds.context("the lease must be between 1s and 136years")
}

pub(super) fn parse_replicas(text: &str) -> anyhow::Result<Replicas> {
    trim_value(text).parse().ok().context("the replica count must be between 1 and 65535")
}

pub(super) fn parse_byte_count(text: &str) -> anyhow::Result<u64> {
    Ok(parse_size(text)?.as_u64())
}

/// A position in a file is usually exact, so it needs no unit.
pub(super) fn parse_position(text: &str) -> anyhow::Result<u64> {
    text.trim().parse().or_else(|_| parse_byte_count(text))
}

pub(super) fn parse_keys(text: &str) -> anyhow::Result<Vec<Key>> {
    let keys = parse_list(text, str::parse::<Key>)?;
    ensure!(!keys.is_empty(), "the list contains no key");
    Ok(keys)
}
