//! Parses a blob from the content of a file: binary, hex, or the JSON of the Beacon API. No I/O.

use serde_json::Value;
use strew::wire::normalize_input;

use crate::blob::{BLOB_BYTES, Blob, BlobError};

impl Blob {
    /// Parses binary, hex, or JSON with exactly one blob. Hex may have `0x`, either case, quotes
    /// and line breaks. JSON is a Beacon API response, a sidecar, or an array of blobs or sidecars.
    pub fn parse(file: &[u8]) -> Result<Self, BlobError> {
        let text = str::from_utf8(file).unwrap_or_default().trim_start_matches('\u{feff}').trim();
        let is_text =
            !text.is_empty() && !text.contains(|c: char| c.is_control() && !c.is_whitespace());
        let parsed = match text {
            _ if !is_text => return Self::new(file.to_vec()),
            _ if text.starts_with(['{', '[']) => parse_json(text),
            _ => parse_hex(text),
        };
        match parsed {
            // Text of exactly `BLOB_BYTES` is a binary blob, unless it is truncated hex or JSON.
            Err(BlobError::NotHex { .. } | BlobError::JsonSyntax { .. })
                if file.len() == BLOB_BYTES =>
            {
                Self::new(file.to_vec())
            }
            parsed => parsed,
        }
    }
}

fn parse_hex(text: &str) -> Result<Blob, BlobError> {
    let text = normalize_input(text);
    let digits = text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(&text);
    if let Some((digits, found)) = digits.char_indices().find(|(_, c)| !c.is_ascii_hexdigit()) {
        return Err(BlobError::NotHex { found, digits });
    }
    let bytes = const_hex::decode(digits).ok().filter(|bytes| bytes.len() == BLOB_BYTES);
    Blob::new(bytes.ok_or(BlobError::Digits(digits.len()))?)
}

fn parse_json(text: &str) -> Result<Blob, BlobError> {
    let json = serde_json::from_str(text).map_err(|error| match error.is_eof() {
        true => BlobError::JsonTruncated,
        false => BlobError::JsonSyntax { line: error.line(), column: error.column() },
    })?;
    match find_blobs(&json)[..] {
        [hex] => parse_hex(hex),
        ref blobs => Err(BlobError::JsonBlobCount(blobs.len())),
    }
}

/// The recursion is bounded by serde_json's nesting limit.
fn find_blobs(json: &Value) -> Vec<&str> {
    match json {
        Value::String(hex) => vec![hex],
        Value::Array(items) => items.iter().flat_map(find_blobs).collect(),
        _ => ["data", "blobs", "blob"]
            .iter()
            .filter_map(|name| json.get(name))
            .flat_map(find_blobs)
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn generate_bytes() -> Vec<u8> {
        (0..BLOB_BYTES).map(|i| (i % 32 * 7) as u8).collect()
    }

    /// Returns the text encodings of `bytes`: four in hex, then three in JSON.
    fn encode_text_files(bytes: &[u8]) -> [String; 7] {
        let hex = const_hex::encode(bytes);
        [
            hex.clone(),
            format!("0x{hex}\n"),
            format!("\u{feff}\"0X{}\"", hex.to_uppercase()),
            bytes.chunks(30).map(|line| const_hex::encode(line) + "\r\n").collect(),
            format!(r#"{{"finalized":true,"data":["0x{hex}"]}}"#),
            format!(
                r#"{{"version":"deneb","data":[{{"index":"0","blob":"0x{hex}","kzg_proof":"0x00"}}]}}"#
            ),
            format!("[\n  \"0x{hex}\"\n]\n"),
        ]
    }

    #[test]
    fn binary_hex_and_json_are_parsed() {
        let bytes = generate_bytes();
        let expected = Ok(Blob::new(bytes.clone()).unwrap());
        for text in encode_text_files(&bytes) {
            assert_eq!(Blob::parse(text.as_bytes()), expected);
        }
        for binary in [
            bytes,
            vec![0; BLOB_BYTES],
            vec![b'['; BLOB_BYTES],
            b"some text here. ".repeat(8192)[..].to_ascii_uppercase(),
        ] {
            assert_eq!(Blob::parse(&binary).unwrap().as_bytes(), &binary);
        }
    }

    #[test]
    fn text_truncated_to_blob_size_is_rejected() {
        for text in encode_text_files(&generate_bytes()) {
            let result = Blob::parse(&text.as_bytes()[..BLOB_BYTES]);
            assert!(
                matches!(result, Err(BlobError::Digits(_) | BlobError::JsonTruncated)),
                "{result:?}"
            );
        }
    }

    #[test]
    fn error_reports_cause_and_position() {
        assert_eq!(Blob::parse(&vec![0; BLOB_BYTES - 1]), Err(BlobError::Length(BLOB_BYTES - 1)));
        assert_eq!(Blob::parse(b""), Err(BlobError::Length(0)));
        assert_eq!(Blob::parse(b"0x123\n"), Err(BlobError::Digits(3)));
        assert_eq!(Blob::parse(b"0x12g4"), Err(BlobError::NotHex { found: 'g', digits: 2 }));
        assert_eq!(Blob::parse(b"{\n x"), Err(BlobError::JsonSyntax { line: 2, column: 2 }));
        assert_eq!(Blob::parse(br#"{"data":["0x","0x"]}"#), Err(BlobError::JsonBlobCount(2)));
        assert_eq!(
            Blob::parse(br#"{"code":404,"message":"NOT_FOUND"}"#),
            Err(BlobError::JsonBlobCount(0))
        );
    }
}
