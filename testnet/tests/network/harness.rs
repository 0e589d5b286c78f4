//! Shared test helpers.

use std::{
    borrow::Cow,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use discv5::Discv5;
use parking_lot::Mutex;
use strew::{
    Bytes, Config, GetOptions, Key, Kind, Node, NodeId, PutError, PutOptions, PutReport, Retrieval,
    Validator, Validity, async_trait,
};
use strew_sim::Packet;
use strew_testnet::{Spec, StoreSnapshot, Testnet};
use strew_wire::{
    budget::MAX_RECORD,
    message::{Answer, Request},
    packet::{Frame, Reply},
};

pub(crate) const RTT: Duration = Duration::from_millis(100);

pub(crate) async fn start_simulated(nodes: usize, seed: u64) -> Testnet {
    Testnet::start(&Spec::simulated(nodes, seed)).await.unwrap()
}

pub(crate) async fn start_configured(
    spec: &Spec,
    configure: impl Fn(usize, &mut Config) + Send + Sync + 'static,
) -> Testnet {
    Testnet::start_with(spec, configure, &AtomicU64::new(0)).await.unwrap()
}

/// Pads the ENR to `MAX_RECORD` bytes.
pub(crate) fn pad_enr(discv5: &Discv5) {
    assert!((0..200).rev().any(|len| discv5.enr_insert("pad", &&[0xff; 200][..len]).is_ok()));
    assert_eq!(discv5.local_enr().size(), MAX_RECORD);
}

pub(crate) fn create_put_options(replicas: u16) -> PutOptions {
    PutOptions { replicas: replicas.try_into().unwrap(), ..PutOptions::default() }
}

pub(crate) fn expect_incomplete(result: Result<PutReport, PutError>) -> PutReport {
    match result {
        Err(PutError::Incomplete(report)) => report,
        other => panic!("expected an incomplete put, not {:?}", other.map(|_| "success")),
    }
}

/// Asserts that the stores hold exactly the replicas in `report`.
pub(crate) fn assert_report_matches_stores(net: &Testnet, report: &PutReport) {
    let snapshot = StoreSnapshot::from_testnet(net);
    assert_eq!(snapshot.count_replicas(), report.copies());
    for sample in &report.samples {
        let holders = sample.key().and_then(|key| snapshot.0.get(&key)).into_iter().flatten();
        let mut stored: Vec<_> = holders.map(|host| net.hosts()[*host].get_id()).collect();
        let mut reported: Vec<_> = sample.copies().iter().map(|copy| copy.node).collect();
        stored.sort();
        reported.sort();
        assert_eq!(reported, stored);
    }
}

/// Asserts that each sample is on exactly the `replicas` closest live participants, by brute-force
/// sort.
pub(crate) fn assert_on_closest(net: &Testnet, report: &PutReport, replicas: usize) {
    let mut live: Vec<_> =
        net.hosts().iter().filter(|h| h.is_participant()).map(|h| h.get_id()).collect();
    for sample in &report.samples {
        let key = sample.key().unwrap();
        let mut holders: Vec<_> = sample.copies().iter().map(|copy| copy.node).collect();
        holders.sort_by_key(|id| key.distance(id));
        live.sort_by_cached_key(|id| key.distance(id));
        assert_eq!(holders, live[..replicas], "{key}");
    }
}

pub(crate) async fn assert_readable(reader: &Node, report: &PutReport, values: &[Bytes]) {
    let results = reader.get(report.keys(), &GetOptions::default()).await.unwrap();
    let expected = values.iter().cloned().map(Retrieval::Found);
    assert_eq!(results.len(), values.len());
    assert_eq!(
        results.into_iter().zip(expected).filter(|(actual, expected)| actual != expected).count(),
        0
    );
}

pub(crate) async fn assert_file_readable(reader: &Node, key: Key, content: &[u8]) {
    let mut output = Vec::new();
    reader.get_file(key, &mut output, &GetOptions::default()).await.unwrap();
    assert!(output == content, "{} bytes", content.len());
}

/// A single-packet message, and the id of the node that the originator exchanged it with.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "tests match on the messages")]
pub(crate) enum CapturedMessage {
    Request(NodeId, Request),
    Response(NodeId, Answer),
}

pub(crate) fn decode_request(packet: Packet<'_>) -> Option<Request> {
    match Frame::decode(packet.body) {
        Ok(Frame::Push(push)) if !packet.is_response => Request::decode(&push.chunk).ok(),
        _ => None,
    }
}

pub(crate) fn decode_response(packet: Packet<'_>) -> Option<Answer> {
    match Reply::decode(packet.body)? {
        Reply::Slice(part) | Reply::Series(part) if packet.is_response => {
            Answer::decode(&part.chunk)
        }
        _ => None,
    }
}

pub(crate) fn capture_messages(net: &Testnet) -> Arc<Mutex<Vec<CapturedMessage>>> {
    let captured = Arc::new(Mutex::new(Vec::new()));
    let log = captured.clone();
    net.get_simulation().unwrap().set_filter(move |packet| {
        let request =
            decode_request(packet).map(|request| CapturedMessage::Request(packet.to, request));
        let response = decode_response(packet)
            .map(|response| CapturedMessage::Response(packet.from, response));
        log.lock().extend(request.or(response));
        true
    });
    captured
}

pub(crate) const NAMED_KIND: Kind = Kind(7);

/// Validates values of the form `name=content`. Content `bad` is invalid, `soon` has unknown
/// validity, and `slow` takes 5 s to verify.
pub(crate) struct NamedValidator {
    /// Accepts every value that has a name, as a Byzantine node would.
    pub(crate) accepts_all: bool,
}

#[async_trait]
impl Validator for NamedValidator {
    fn kind(&self) -> Kind {
        NAMED_KIND
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        Some(value[..value.iter().position(|byte| *byte == b'=')?].into())
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        let is_slow = values.iter().any(|value| value.ends_with(b"=slow"));
        tokio::time::sleep(Duration::from_millis(if is_slow { 5000 } else { 1 })).await;
        let classify = |value: &Bytes| match value {
            _ if self.accepts_all => Validity::Valid,
            _ if value.ends_with(b"=bad") => Validity::Invalid,
            _ if value.ends_with(b"=soon") => Validity::Unknown,
            _ => Validity::Valid,
        };
        values.iter().map(classify).collect()
    }
}
