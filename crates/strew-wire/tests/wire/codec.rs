use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use strew_wire::{
    Entry, Key, Kind, NodeId, Peer, Refusal,
    budget::{self, REQUEST_CHUNK, RESPONSE_CHUNK},
    message::*,
    packet::{Frame, Open, Part, Pull, Push, Reason, Reply},
};

fn arbitrary_octets<const MAX: usize>() -> impl Strategy<Value = Octets<MAX>> {
    vec(any::<u8>(), 0..=MAX.min(1200)).prop_map(|bytes| Octets::new(bytes).unwrap())
}

fn arbitrary_keys() -> impl Strategy<Value = Vec<Key>> {
    vec(any::<[u8; 32]>().prop_map(Key), 0..40)
}

fn arbitrary_bits() -> impl Strategy<Value = Bits> {
    vec(any::<bool>(), 0..100).prop_map(|flags| bits(flags.into_iter()))
}

prop_compose! {
    fn arbitrary_hints()(scope: u8, neighbours: u8, known in vec(any::<u32>(), 0..=MAX_KNOWN_PEERS)) -> Hints {
        Hints { scope, neighbours, known: list(known) }
    }
}

prop_compose! {
    fn arbitrary_closer_nodes()(depth: u8, familiar: u8, complete: u8, records in vec(arbitrary_octets(), 0..5)) -> CloserNodes {
        CloserNodes { depth, familiar, complete, records: list(records) }
    }
}

prop_compose! {
    /// A request, and the size that the constants predict for it.
    fn arbitrary_request()(
        variant in 0..6usize, kind: u8, among: u16, lease: u32, hints in arbitrary_hints(), keys in arbitrary_keys(),
        values in vec(arbitrary_octets(), 0..4), record in arbitrary_octets::<300>(),
    ) -> (Request, usize) {
        let (kind, known, key_bytes) = (Kind(kind), Hints::PER_PEER * hints.known.len(), 32 * keys.len());
        let keys = list(keys);
        match variant {
            0..3 => {
                let style = [Style::Full, Style::Series, Style::Enrs][variant];
                (Request::Keys(Keys { kind, style, among, lease, hints, keys }), Keys::BASE + known + key_bytes)
            }
            3 => (Request::Get(Get { among, limit: lease, hints, keys }), Get::BASE + known + key_bytes),
            4 => {
                let size = Find::BASE + known + key_bytes + record.len();
                (Request::Find(Find { among, record, hints, keys }), size)
            }
            _ => {
                let size = Samples::BASE + known + values.iter().map(|v: &Value| OFFSET + v.len()).sum::<usize>();
                (Request::Samples(Samples { kind, among, lease, hints, values: list(values) }), size)
            }
        }
    }
}

prop_compose! {
    fn arbitrary_answer()(
        variant in 0..4, first: u16, lease: u32, closer in arbitrary_closer_nodes(), wanted in arbitrary_bits(), held in arbitrary_bits(),
        values in vec(arbitrary_octets(), 0..4),
    ) -> Answer {
        match variant {
            0 => Answer::CloserNodes(closer),
            1 => Answer::Directions(Directions { store: Store { first, lease, wanted, held }, closer }),
            2 => Answer::Ack(Ack::new(lease, &[Verdict::Stored, Verdict::Denied], closer)),
            _ => Answer::Found(Found { held, values: list(values), closer }),
        }
    }
}

/// Asserts that each decoder rejects `bytes` or re-encodes them identically, so that every message
/// has one encoding.
fn assert_canonical_encoding(bytes: &[u8]) {
    assert!(Request::decode(bytes).ok().is_none_or(|request| request.encode() == bytes));
    assert!(Answer::decode(bytes).is_none_or(|answer| answer.encode() == bytes));
    assert!(Frame::decode(bytes).ok().is_none_or(|frame| frame.encode() == bytes));
    assert!(Reply::decode(bytes).is_none_or(|reply| reply.encode() == bytes));
    assert!(!Peer::parse(bytes).is_ok_and(|peer| peer.verify()));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn requests_round_trip_with_predicted_size((request, size) in arbitrary_request()) {
        let bytes = request.encode();
        prop_assert_eq!(bytes.len(), size);
        prop_assert_eq!(Request::decode(&bytes), Ok(request));
    }

    #[test]
    fn responses_round_trip(answer in arbitrary_answer()) {
        prop_assert_eq!(Answer::decode(&answer.encode()), Some(answer));
    }

    #[test]
    fn corrupted_messages_are_rejected_or_decode_canonically(
        request in arbitrary_request(), answer in arbitrary_answer(), offset in 0..40usize, byte: u8, truncation_index: prop::sample::Index,
        random_bytes in vec(0..12u8, 0..24),
    ) {
        assert_canonical_encoding(&random_bytes);
        for mut bytes in [request.0.encode(), answer.encode()] {
            assert_canonical_encoding(&bytes[..truncation_index.index(bytes.len())]);
            let offset = offset % bytes.len();
            bytes[offset] = byte;
            assert_canonical_encoding(&bytes);
        }
    }
}

#[test]
fn full_chunks_match_packet_size_limits() {
    let push =
        Push { id: 0, index: 0, total: 1, chunk: Octets::new(vec![0; REQUEST_CHUNK]).unwrap() };
    assert_eq!(Frame::Push(push).encode().len(), 1173);
    let part = Part { index: 0, total: 1, chunk: Octets::new(vec![0; RESPONSE_CHUNK]).unwrap() };
    assert_eq!(Reply::Slice(part).encode().len(), 1177);
    assert_eq!(
        (budget::compute_handshake_body_limit(134), budget::compute_handshake_body_limit(300)),
        (940, 774)
    );
    let found = Found {
        held: bits([true; 9].into_iter()),
        values: list([]),
        closer: CloserNodes::default(),
    };
    assert_eq!(Answer::Found(found).size(), Found::base(9));
}

#[test]
fn list_over_length_limit_is_rejected() {
    let keys = list(vec![Key([0; 32]); MAX_KEYS]);
    let mut bytes =
        Request::Get(Get { among: 1, limit: 0, hints: Hints::default(), keys }).encode();
    assert!(Request::decode(&bytes).is_ok());
    bytes.extend([0; 32]);
    assert_eq!(Request::decode(&bytes), Err(Reason::Invalid.into()));
}

#[test]
fn encodings_match_protocol_document_vectors() {
    fn create_octets<const MAX: usize>(bytes: &'static [u8]) -> Octets<MAX> {
        Octets::new(bytes).unwrap()
    }
    let key = Key::new(Kind::CONTENT, b"abc");
    let (kind, among, lease) = (Kind::CONTENT, 3, 86_400);
    let hints = || Hints { scope: 4, neighbours: 7, known: list([0x0403_0201]) };
    let closer = || CloserNodes {
        depth: 5,
        familiar: 1,
        complete: 6,
        records: list([create_octets(b"\xc1\x80")]),
    };
    let flags = |flags: [bool; 3]| bits(flags.into_iter());
    let store = Store {
        first: 0,
        lease,
        wanted: flags([true, false, false]),
        held: flags([false, false, true]),
    };
    let part = Part { index: 1, total: 2, chunk: create_octets(b"abc") };
    let values = || list([create_octets(b"abc"), create_octets(b"de")]);
    let (holder, token, nonce) = (NodeId([0x11; 32]), [0x22; 16], [0x33; 16]);
    let coverage = provider::Coverage::of([0, 9]).unwrap();
    let batch = provider::BatchStore::new(
        holder,
        token,
        &[(key, Default::default()), (key, coverage.clone())],
    );
    let listing = provider::Listing {
        position: 0,
        record: create_octets(b"\xc1\x80"),
        coverage: coverage.clone(),
    };
    let address = std::net::SocketAddr::from(([192, 0, 2, 1], 9010)).into();
    let vectors = [
        ("key", key.0.to_vec()),
        ("entry", Entry { rate: 8.try_into().ok(), ..Entry::new(0x0102) }.encode().to_vec()),
        (
            "push",
            Frame::Push(Push { id: 7, index: 1, total: 2, chunk: create_octets(b"abc") }).encode(),
        ),
        (
            "replicate",
            Request::Replicate(Replicate {
                samples: Samples { kind, among, lease, hints: Hints::default(), values: values() },
                targets: list([0x0403_0201, 0x0807_0605]),
                masks: list([3, 2]),
            })
            .encode(),
        ),
        (
            "probe",
            Request::Probe(Probe { node: holder, address: Some(address), dialer: None }).encode(),
        ),
        (
            "probed",
            Answer::Probed(Probed { source: Some(address), is_reached: Some(true) }).encode(),
        ),
        (
            "subscribe",
            Request::Subscribe(Subscribe {
                kind,
                among,
                rank: 1,
                seconds: 4,
                max_load: 56,
                hints: hints(),
                record: Default::default(),
                keys: list([key]),
            })
            .encode(),
        ),
        (
            "subscribed",
            Answer::Subscribed(Subscribed {
                accepted: flags([true, false, true]),
                closer: closer(),
            })
            .encode(),
        ),
        (
            "deliver",
            Request::Deliver(Deliver { keys: list([key, key]), values: values() }).encode(),
        ),
        ("confirm", {
            let keys = Keys {
                kind,
                style: Style::Series,
                among,
                lease,
                hints: hints(),
                keys: list([key]),
            };
            Request::Confirm(Confirm { max_delay_ms: 300, keys }).encode()
        }),
        ("count", Request::Count(Count { among, hints: hints(), keys: list([key]) }).encode()),
        ("leases", Answer::Leases(Leases { seconds: list([lease]), closer: closer() }).encode()),
        (
            "place",
            Request::Place(Place {
                replicas: 2,
                replicate: Replicate {
                    samples: Samples {
                        kind,
                        among,
                        lease,
                        hints: Hints::default(),
                        values: values(),
                    },
                    targets: list([]),
                    masks: list([]),
                },
            })
            .encode(),
        ),
        ("pull", Frame::Pull(Pull { id: 7, index: 1 }).encode()),
        ("open", Frame::Open(Open { id: 7, record: create_octets(b"\xc1\x80") }).encode()),
        ("stream", Reply::Stream(5000).encode()),
        ("version", Reply::Refused(Refusal::Version(1)).encode()),
        ("busy", Reply::Refused(Refusal::Busy(500)).encode()),
        ("full", Reply::Refused(Reason::Full.into()).encode()),
        ("received", Reply::Received(1).encode()),
        ("slice", Reply::Slice(part.clone()).encode()),
        ("series", Reply::Series(part).encode()),
        (
            "keys",
            Request::Keys(Keys {
                kind,
                style: Style::Series,
                among,
                lease,
                hints: hints(),
                keys: list([key]),
            })
            .encode(),
        ),
        (
            "samples",
            Request::Samples(Samples {
                kind,
                among,
                lease,
                hints: Hints::default(),
                values: values(),
            })
            .encode(),
        ),
        (
            "get",
            Request::Get(Get { among, limit: 1168, hints: hints(), keys: list([key]) }).encode(),
        ),
        (
            "find",
            Request::Find(Find {
                among,
                record: create_octets(b""),
                hints: hints(),
                keys: list([key]),
            })
            .encode(),
        ),
        ("closer_nodes", Answer::CloserNodes(closer()).encode()),
        ("directions", Answer::Directions(Directions { store, closer: closer() }).encode()),
        (
            "ack",
            Answer::Ack(Ack::new(lease, &[Verdict::Stored, Verdict::NotClosest], closer()))
                .encode(),
        ),
        (
            "found",
            Answer::Found(Found {
                held: flags([true, false, true]),
                values: values(),
                closer: closer(),
            })
            .encode(),
        ),
        ("store", Request::Store(provider::Store { holder, token, hash: key, coverage }).encode()),
        ("batch_store", Request::BatchStore(batch).encode()),
        (
            "prove",
            Request::Prove(provider::Prove { nonce, record: create_octets(b"\xc1\x80") }).encode(),
        ),
        ("grant", Request::Grant(provider::Grant { nonce, token }).encode()),
        (
            "get_providers",
            Request::GetProviders(provider::GetProviders {
                among,
                hints: hints(),
                keys: list([key]),
            })
            .encode(),
        ),
        ("accepted", Answer::Accepted(flags([true, false, true])).encode()),
        (
            "providers",
            Answer::Providers(provider::Providers { listings: list([listing]), closer: closer() })
                .encode(),
        ),
    ];
    let document = include_str!("../../../../docs/protocol.md");
    let missing: Vec<_> = (vectors.iter())
        .map(|(name, bytes)| format!("{name} = {}", const_hex::encode(bytes)))
        .filter(|vector| !document.lines().any(|line| line == vector))
        .collect();
    assert!(missing.is_empty(), "not in the document:\n{}", missing.join("\n"));
}
