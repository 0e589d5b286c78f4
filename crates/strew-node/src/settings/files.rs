//! Reads the text files that the settings name.

use std::{fs, path::Path};

use strew::Key;

use crate::{error::Error, parse::parse_list};

/// Reads the token of an RPC server from a file.
pub fn read_token(path: &Path) -> Result<String, Error> {
    let token = read_text(path)?.trim().to_owned();
    if token.len() < 16 || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let reason = "a token is at least 16 ASCII characters without spaces";
        return Err(Error::Content(path.into(), reason.into()));
    }
    Ok(token)
}

/// Reads a list of keys per line. `#` starts a comment.
pub(super) fn read_denied_keys(path: &Path) -> Result<Vec<Key>, Error> {
    let mut keys = Vec::new();
    for (line, number) in read_text(path)?.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let list = line.split_once('#').map_or(line, |(list, _comment)| list);
        let invalid = |error| Error::Content(path.into(), format!("line {number}: {error}"));
        keys.extend(parse_list(list, str::parse::<Key>).map_err(invalid)?);
    }
    Ok(keys)
}

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let text = fs::read_to_string(path).map_err(|error| Error::File(path.into(), error))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
