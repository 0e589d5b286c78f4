//! Valid inputs, from which mutations start.

use strew::{Coverage, Key, Kind};
use strew_wire::{
    message::{provider::*, *},
    packet::{Frame, Parity, Part, Pull, Push, Reply},
};

use crate::{
    database::fuzz_database,
    harness::get_remote_peer,
    targets::{fuzz_decoder, fuzz_manifest, fuzz_parts, fuzz_responder, fuzz_utp},
};

/// Each target, with its name and its seeds.
#[expect(clippy::type_complexity, reason = "it is a table")]
pub const TARGETS: [(&str, fn(&[u8]), fn() -> Vec<Vec<u8>>); 6] = [
    ("database", fuzz_database, || {
        Vec::from_iter((0..32).map(|index| vec![index, 0, 0, 0, index, 7, 1, 4]))
    }),
    ("decoder", fuzz_decoder, || {
        [build_messages(), build_packets(), vec![get_remote_peer().record().to_vec()]].concat()
    }),
    ("parts", fuzz_parts, || {
        vec![
            join_segments(&build_packets()),
            join_segments(&build_packets()[4..]),
            join_segments(&build_packets()[6..]),
        ]
    }),
    ("utp", fuzz_utp, || vec![join_segments(&build_utp_packets())]),
    ("responder", fuzz_responder, || {
        vec![
            join_segments(&build_messages()),
            join_segments(&build_messages()[1..]),
            join_segments(&build_messages()[2..]),
        ]
    }),
    ("manifest", fuzz_manifest, || {
        vec![
            join_segments(&build_file_samples(1121, &[0xf0, 0xf1])),
            join_segments(&build_coded_samples()),
            join_segments(&build_file_samples(39_201, &[0xf2, 0xf3])),
        ]
    }),
];

fn join_segments(segments: &[Vec<u8>]) -> Vec<u8> {
    segments
        .iter()
        .flat_map(|segment| [&(segment.len() as u16).to_le_bytes()[..], segment].concat())
        .collect()
}

fn build_messages() -> Vec<Vec<u8>> {
    let (kind, key, holder, token) =
        (Kind::CONTENT, Key::new(Kind::CONTENT, b"sample"), *get_remote_peer().id(), [0; 16]);
    let (record, values) =
        (Record::new(get_remote_peer().record().to_vec()).unwrap(), || list(Value::new("sample")));
    let hints = || Hints { scope: 0, neighbours: 7, known: list([1, 2]) };
    let closer =
        || CloserNodes { depth: 0, familiar: 1, complete: 0, records: list([record.clone()]) };
    let (set_bit, coverage) = (|| bits([true].into_iter()), Coverage::of([3]).unwrap());
    let store =
        strew_wire::message::Store { first: 0, lease: 9, wanted: set_bit(), held: set_bit() };
    let listing = Listing { position: 0, record: record.clone(), coverage: coverage.clone() };
    let responses = [
        Answer::Found(Found { held: set_bit(), values: values(), closer: closer() }),
        Answer::Found(Found {
            held: bits([false].into_iter()),
            values: list([]),
            closer: closer(),
        }),
        Answer::Providers(Providers { listings: list([listing]), closer: closer() }),
        Answer::Subscribed(Subscribed { accepted: bits([true].into_iter()), closer: closer() }),
        Answer::Leases(Leases { seconds: list([9]), closer: closer() }),
        Answer::Probed(Probed {
            source: get_remote_peer().udp4().map(Into::into),
            is_reached: Some(true),
        }),
        Answer::Ack(Ack::new(9, &[Verdict::Stored], closer())),
        Answer::Directions(Directions { store, closer: closer() }),
    ];
    let keys =
        Keys { kind, style: Style::Series, among: 3, lease: 9, hints: hints(), keys: list([key]) };
    let requests = [
        Request::Samples(Samples { kind, among: 3, lease: 9, hints: hints(), values: values() }),
        Request::Keys(keys.clone()),
        Request::Confirm(Confirm { max_delay_ms: 9, keys }),
        Request::Replicate(Replicate {
            samples: Samples { kind, among: 3, lease: 9, hints: hints(), values: values() },
            targets: list([holder.get_suffix()]),
            masks: list([1]),
        }),
        Request::Get(Get { among: 3, limit: 0, hints: hints(), keys: list([key]) }),
        Request::Find(Find { among: 3, record: record.clone(), hints: hints(), keys: list([key]) }),
        Request::Probe(Probe {
            node: holder,
            address: get_remote_peer().udp4().map(Into::into),
            dialer: Some(holder),
        }),
        Request::Subscribe(Subscribe {
            kind,
            among: 3,
            rank: Subscribe::RELAY,
            seconds: 4,
            max_load: 56,
            hints: hints(),
            record: Default::default(),
            keys: list([key]),
        }),
        Request::Deliver(Deliver { keys: list([key]), values: list(Value::new(vec![7; 3])) }),
        Request::Count(Count { among: 3, hints: hints(), keys: list([key]) }),
        Request::Place(Place {
            replicas: 2,
            replicate: Replicate {
                samples: Samples { kind, among: 3, lease: 9, hints: hints(), values: values() },
                targets: list([]),
                masks: list([]),
            },
        }),
        Request::Prove(Prove { nonce: token, record: record.clone() }),
        Request::Grant(Grant { nonce: token, token }),
        Request::BatchStore(BatchStore::new(holder, token, &[(key, coverage)])),
        Request::GetProviders(GetProviders { among: 3, hints: hints(), keys: list([key]) }),
    ];
    responses.iter().map(Answer::encode).chain(requests.iter().map(Request::encode)).collect()
}

fn build_packets() -> Vec<Vec<u8>> {
    let push = |id, index, total, chunk: &[u8]| {
        Frame::Push(Push { id, index, total, chunk: Octets::new(chunk.to_vec()).unwrap() })
    };
    let part =
        |index, chunk: &[u8]| Part { index, total: 2, chunk: Octets::new(chunk.to_vec()).unwrap() };
    let frames = [
        push(0, 1, 2, &[1]),
        Frame::Parity(Parity {
            id: 0,
            size: 1160,
            index: 0,
            chunk: Octets::new(vec![0xff]).unwrap(),
        }),
        push(0, 0, 2, &[0xff]),
        push(1, 0, 1, &[1, 3]),
        Frame::Pull(Pull { id: 1, index: 1 }),
    ];
    let replies = [
        Reply::Slice(part(0, &[0xff])),
        Reply::Slice(part(1, &[1])),
        Reply::Series(part(0, &[1])),
        Reply::Series(part(1, &[1])),
        Reply::Received(0),
        Reply::Stream(2000),
    ];
    frames.iter().map(Frame::encode).chain(replies.iter().map(Reply::encode)).collect()
}

/// Builds packets that acknowledge the target's outbound stream and send its inbound stream.
fn build_utp_packets() -> Vec<Vec<u8>> {
    let packet = |kind: u8, id: u8, seq: u16, ack: u16, payload: usize| {
        let header = [kind << 4 | 1, 0, 0, id, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0];
        [&header[..], &seq.to_be_bytes(), &ack.to_be_bytes(), &vec![7; payload]].concat()
    };
    let acknowledgements = (0..5).map(|ack| packet(2, 2, 0, ack, 0));
    let stream = [
        packet(4, 0, 0, 0, 0),
        packet(0, 1, 2, u16::MAX, 750),
        packet(0, 1, 1, u16::MAX, 750),
        packet(1, 1, 3, u16::MAX, 0),
    ];
    acknowledgements.chain(stream).collect()
}

/// A file of two data shards and ten parity shards, whose first key is that of no sample.
fn build_coded_samples() -> Vec<Vec<u8>> {
    let mut samples =
        Vec::from_iter(strew::cut_file(&vec![0; 1100].into()).into_iter().map(Vec::from));
    let root =
        [b"stf\x02", &1100u64.to_le_bytes()[..], &[1; 32], &Vec::from_iter(0xf1..0xfc)].concat();
    samples[12] = root;
    samples
}

fn build_file_samples(len: u64, root_children: &[u8]) -> Vec<Vec<u8>> {
    vec![
        vec![0xef; 4],
        vec![1],
        vec![0xf0; 35],
        vec![0xf1],
        [b"stf\x01", &len.to_le_bytes()[..], root_children].concat(),
    ]
}
