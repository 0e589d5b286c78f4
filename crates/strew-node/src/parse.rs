//! Parsers for the values of flags and TOML keys. The commands use them too.

use std::{
    env,
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use clap::builder::{PathBufValueParser, TypedValueParser};

/// Why the value of a flag or of a TOML key is invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    /// The value is empty, and the setting requires one.
    #[error("the value is empty")]
    Empty,
    /// A path starts with `~`, and the user has no home directory.
    #[error("cannot expand ~, because this user has no home directory")]
    NoHomeDirectory,
    /// The value does not have the expected format.
    #[error("{value:?} is not {expected}")]
    Format {
        /// The rejected value.
        value: String,
        /// A description of the valid values.
        expected: &'static str,
    },
    /// An item of a list is invalid.
    #[error("item {number}: {reason}")]
    Item {
        /// The position of the item, from 1.
        number: usize,
        /// The error of the item's parser.
        reason: String,
    },
}

impl ValueError {
    pub(crate) fn from_invalid_format(value: &str, expected: &'static str) -> Self {
        Self::Format { value: value.into(), expected }
    }
}

/// Removes the whitespace and the quotes around `text`.
pub fn trim_value(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || "\"'`“”‘’".contains(c))
}

/// Parses a size such as `500MB` or `1.5 GiB`. Any size other than 0 requires a unit.
pub fn parse_size(text: &str) -> Result<ByteSize, ValueError> {
    let text = trim_value(text);
    let has_unit = text.ends_with(char::is_alphabetic) || text == "0";
    let size = text.replace(char::is_whitespace, " ").parse().ok().filter(|_| has_unit);
    size.ok_or_else(|| {
        ValueError::from_invalid_format(text, "a size with a unit, such as 500MB or 1.5GiB")
    })
}

/// Parses a duration such as `90s`, `1.5h` or `30 days`.
pub fn parse_duration(text: &str) -> Result<Duration, ValueError> {
    let text = trim_value(text);
    humantime::parse_duration(text).map_err(|_| {
        ValueError::from_invalid_format(text, "a duration with a unit, such as 90s, 48h or 30d")
    })
}

/// Replaces a leading `~` component with the home directory, and rejects an empty `path`.
pub fn expand_path(path: impl AsRef<Path>) -> Result<PathBuf, ValueError> {
    let path = path.as_ref();
    match path.strip_prefix("~") {
        Ok(relative) => Ok(env::home_dir().ok_or(ValueError::NoHomeDirectory)?.join(relative)),
        Err(_) if path.is_empty() => Err(ValueError::Empty),
        Err(_) => Ok(path.into()),
    }
}

/// Builds a clap value parser that applies [`expand_path`]. It accepts paths that are not UTF-8.
pub fn build_path_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(expand_path)
}

/// Parses a list, optionally in brackets, whose items are separated by commas, semicolons or
/// whitespace. Empty items are skipped.
pub fn parse_list<T, E: Display>(
    text: &str,
    parse_item: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>, ValueError> {
    let text = trim_value(text);
    let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let mut items = Vec::new();
    for field in text.split([',', ';']).map(trim_value).filter(|field| !field.is_empty()) {
        // A line-wrapped key or ENR contains whitespace, so the whole field is parsed first.
        if let Ok(item) = parse_item(field) {
            items.push(item);
            continue;
        }
        for word in field.split_whitespace().map(trim_value) {
            let number = items.len() + 1;
            let invalid = |error: E| ValueError::Item { number, reason: error.to_string() };
            items.push(parse_item(word).map_err(invalid)?);
        }
    }
    Ok(items)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_requires_unit() {
        for (text, expected) in
            [("0", 0), ("500B", 500), (" '2 kb' ", 2000), ("1.5\u{a0}KiB", 1536)]
        {
            assert_eq!(parse_size(text), Ok(ByteSize(expected)), "{text}");
        }
        for text in ["500", "1.5", "500.", "", "GB", "1,5GB", "-1GB", "5 bananas"] {
            assert!(matches!(parse_size(text), Err(ValueError::Format { .. })), "{text}");
        }
    }

    #[test]
    fn only_leading_tilde_component_is_expanded() {
        assert_eq!(expand_path("~/a/b"), Ok(env::home_dir().unwrap().join("a/b")));
        assert_eq!(expand_path("~"), Ok(env::home_dir().unwrap()));
        assert_eq!(expand_path(""), Err(ValueError::Empty));
        for path in ["./~/a", "a/~", "~$report.docx", "-"] {
            assert_eq!(expand_path(path), Ok(path.into()));
        }
    }

    #[test]
    fn list_skips_empty_items_and_reports_invalid_item() {
        let parse = |text| parse_list(text, str::parse::<u8>);
        for text in ["1,2,3", ",1,, 2 ,3,", "1 2\r\n3", "1;2;3", "[\"1\", '2', 3]"] {
            assert_eq!(parse(text), Ok(vec![1, 2, 3]), "{text}");
        }
        assert_eq!(parse(" , "), Ok(vec![]));
        assert!(matches!(parse("1,,2 x"), Err(ValueError::Item { number: 3, .. })));
    }
}
