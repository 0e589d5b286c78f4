//! Saves and loads the peers, the address and the provider records of a node.

use std::{net::SocketAddr, time::SystemTime};

use ssz::{Decode, Encode};
use ssz_derive::{Decode, Encode};
use strew::{
    Coverage, Key, Node, Peer, Records,
    republish::HolderRecords,
    wire::{
        clock::{from_unix, unix},
        message::Address,
    },
};

use crate::disk::{DiskError, DiskStore};

const PEERS: &str = "peers";
const RECORDS: &str = "records";
const ADDRESSES: &str = "addresses";
const VERIFIED_ADDRESS: &str = "verified address";

/// Enough that some are still reachable after a long downtime.
const MAX_PEERS: usize = 256;

#[derive(Default, Encode, Decode)]
struct SavedRecords {
    due_times: Vec<(Key, u64)>,
    holders: Vec<SavedHolder>,
}

#[derive(Encode, Decode)]
struct SavedHolder {
    enr: Vec<u8>,
    token: [u8; 16],
    records: Vec<(Key, u64, Coverage)>,
}

/// An address at which peers have reached the node, and the local port that it leads to.
#[derive(Clone, Copy, PartialEq, Encode, Decode)]
pub(crate) struct VerifiedAddress {
    address: Address,
    pub(crate) local_port: u16,
}

impl VerifiedAddress {
    pub(crate) fn new(address: SocketAddr, local_port: u16) -> Self {
        Self { address: address.into(), local_port }
    }

    pub(crate) fn get_address(self) -> SocketAddr {
        self.address.into()
    }
}

pub(crate) fn load_address(store: &DiskStore) -> Result<Option<VerifiedAddress>, DiskError> {
    load_note(store, VERIFIED_ADDRESS)
}

pub(crate) async fn save_address(
    store: &DiskStore,
    address: Option<VerifiedAddress>,
) -> Result<(), DiskError> {
    store.set_notes(move || vec![(VERIFIED_ADDRESS, address.as_ssz_bytes())]).await.map(drop)
}

fn load_note<T: Decode + Default>(store: &DiskStore, name: &str) -> Result<T, DiskError> {
    let decode =
        |bytes: Vec<u8>| T::from_ssz_bytes(&bytes).or(Err(DiskError::Damaged(name.into())));
    store.read_note(name)?.map_or_else(|| Ok(T::default()), decode)
}

pub(crate) fn load_peers(store: &DiskStore) -> Result<Vec<Peer>, DiskError> {
    Ok(load_note::<Vec<Vec<u8>>>(store, PEERS)?
        .iter()
        .filter_map(|enr| Peer::parse(enr).ok())
        .collect())
}

/// Saves the live peers if some are new. Older entries pad the list, so an outage cannot empty it.
pub(crate) async fn save_peers(
    store: &DiskStore,
    node: &Node,
    saved: &mut Vec<Peer>,
) -> Result<(), DiskError> {
    let mut peers: Vec<_> = node.peers().into_iter().filter(|p| p.alive).map(|p| p.peer).collect();
    // The last byte is independent of the position in the keyspace, so the selection is uniform.
    peers.sort_by_key(|peer| peer.id().0[31]);
    peers.truncate(MAX_PEERS);
    if peers.iter().all(|peer| saved.contains(peer)) {
        return Ok(());
    }
    saved.retain(|old| peers.iter().all(|peer| peer.id() != old.id()));
    saved.splice(..0, peers);
    saved.truncate(MAX_PEERS);
    let enrs: Vec<_> = saved.iter().map(|peer| peer.record().to_vec()).collect();
    store.set_notes(move || vec![(PEERS, enrs.as_ssz_bytes())]).await.map(drop)
}

pub(crate) fn load_records(store: &DiskStore) -> Result<Records, DiskError> {
    let SavedRecords { due_times, holders } = load_note(store, RECORDS)?;
    let addresses: Vec<Vec<u8>> = load_note(store, ADDRESSES)?;
    let holder = |SavedHolder { enr, token, records }| {
        let records = records
            .into_iter()
            .map(|(key, time, coverage)| (key, from_unix(time), coverage))
            .collect();
        Some(HolderRecords { peer: Peer::parse(&enr).ok()?, token, records })
    };
    Ok(Records {
        provided: store.read_provided()?,
        due_times: due_times.into_iter().map(|(key, time)| (key, from_unix(time))).collect(),
        holders: holders.into_iter().filter_map(holder).collect(),
        addresses: addresses
            .iter()
            .filter_map(|text| str::from_utf8(text).ok()?.parse().ok())
            .collect(),
    })
}

/// Returns `false` if the disk is full.
pub(crate) async fn save_records(store: &DiskStore, node: &Node) -> Result<bool, DiskError> {
    let node = node.clone();
    store.set_notes(move || encode_records(node.records())).await
}

/// Omits `provided`, which is saved on each change.
fn encode_records(
    Records { due_times, holders, addresses, .. }: Records,
) -> Vec<(&'static str, Vec<u8>)> {
    let record = |(key, time, coverage): (Key, SystemTime, Coverage)| (key, unix(time), coverage);
    let holder = |HolderRecords { peer, token, records }| SavedHolder {
        enr: peer.record().to_vec(),
        token,
        records: records.into_iter().map(record).collect(),
    };
    let saved = SavedRecords {
        due_times: due_times.into_iter().map(|(key, time)| (key, unix(time))).collect(),
        holders: holders.into_iter().map(holder).collect(),
    };
    let addresses =
        Vec::from_iter(addresses.iter().map(|address| address.to_string().into_bytes()));
    vec![(RECORDS, saved.as_ssz_bytes()), (ADDRESSES, addresses.as_ssz_bytes())]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn announced_addresses_persist_with_due_times() {
        let directory = tempfile::tempdir().unwrap();
        let store = DiskStore::open(&directory.path().join("store"), 1 << 20).unwrap();
        let build_records = || Records {
            due_times: vec![(Key([1; 32]), from_unix(5))],
            addresses: vec!["127.0.0.1:1".parse().unwrap(), "[::1]:2".parse().unwrap()],
            ..Records::default()
        };
        assert!(store.set_notes(move || encode_records(build_records())).await.unwrap());
        assert_eq!(load_records(&store).unwrap(), build_records());
    }

    #[tokio::test]
    async fn provided_keys_persist_across_restart() {
        let directory = tempfile::tempdir().unwrap();
        let open = || DiskStore::open(&directory.path().join("store"), 1 << 20).unwrap();
        let (store, [a, b, c]) = (open(), [1, 2, 3].map(|byte| Key([byte; 32])));
        assert_eq!(load_records(&store).unwrap(), Records::default());
        let (whole, part) = (Coverage::whole(), Coverage::of([9]).unwrap());
        store.set_provided(vec![a, b, c], Some(whole.clone())).await.unwrap();
        store.set_provided(vec![b], None).await.unwrap();
        store.set_provided(vec![c], Some(part.clone())).await.unwrap();
        store.close().await.unwrap();
        assert_eq!(load_records(&open()).unwrap().provided, [(a, whole), (c, part)]);
    }
}
