//! The three styles of a response to KEYS.

use strew_wire::{
    Response,
    budget::RESPONSE_CHUNK,
    message::{Answer, CloserNodes, Directions, OFFSET, Store, Style, bits},
};

/// The number of keys per STORE in a series. At 2 bits per key, each part fits one packet.
const KEYS_PER_PART: usize = 4096;

/// The status that the responder reports for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum KeyStatus {
    Closer,
    Wanted,
    Held,
}

/// The maximum total size of the ENRs in a response of `style`.
pub(super) fn get_record_byte_limit(style: Style) -> usize {
    match style {
        Style::Full | Style::Series => usize::MAX,
        Style::Enrs => RESPONSE_CHUNK - Answer::CloserNodes(CloserNodes::default()).size(),
    }
}

pub(super) fn build_response(
    style: Style,
    key_statuses: &[KeyStatus],
    lease: u32,
    closer: CloserNodes,
) -> Response {
    match style {
        Style::Full => {
            let directions = Directions { store: build_store(0, key_statuses, lease), closer };
            Response::Stream(Answer::Directions(directions).encode().into())
        }
        Style::Series => build_series(key_statuses, lease, closer),
        Style::Enrs => Response::Whole(Answer::CloserNodes(closer).encode().into()),
    }
}

fn build_store(first: usize, key_statuses: &[KeyStatus], lease: u32) -> Store {
    let flags = |key_status| bits(key_statuses.iter().map(|other| *other == key_status));
    Store {
        first: first as u16,
        lease,
        wanted: flags(KeyStatus::Wanted),
        held: flags(KeyStatus::Held),
    }
}

/// The STOREs come first, so that the originator can send the wanted samples immediately.
fn build_series(key_statuses: &[KeyStatus], lease: u32, mut closer: CloserNodes) -> Response {
    let mut records = std::mem::take(&mut closer.records).into_iter().peekable();
    let mut stores = (key_statuses.chunks(KEYS_PER_PART).enumerate())
        .filter(|(_, chunk)| chunk.iter().any(|key_status| *key_status != KeyStatus::Closer))
        .map(|(index, chunk)| build_store(index * KEYS_PER_PART, chunk, lease))
        .peekable();
    let mut parts = Vec::new();
    while parts.is_empty() || stores.peek().is_some() || records.peek().is_some() {
        let store = stores.next();
        let part = |closer| match store.clone() {
            Some(store) => Answer::Directions(Directions { store, closer }),
            None => Answer::CloserNodes(closer),
        };
        let (mut size, mut part_closer) = (part(closer.clone()).size(), closer.clone());
        while let Some(record) = records.next_if(|r| size + OFFSET + r.len() <= RESPONSE_CHUNK) {
            size += OFFSET + record.len();
            // This cannot overflow, since a part has no more records than the original list.
            _ = part_closer.records.push(record);
        }
        parts.push(part(part_closer).encode().into());
    }
    Response::Series(parts)
}
