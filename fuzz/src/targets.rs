//! The fuzz targets.

use std::{sync::Arc, time::Duration};

use strew::{
    Bytes, Config, FileFormat, FileHasher, GetOptions, Key, Kind, MemoryStore, Node, PutOptions,
    SampleStore,
};
use strew_wire::{
    Link, LinkConfig, Peer, Protocol,
    budget::{MAX_MESSAGE, PARITY_CHUNK, REQUEST_CHUNK, RESPONSE_CHUNK},
    clock::from_unix,
    message::{Answer, Octets, Record, Request},
    packet::{Frame, Open, Parity, Push, Reply},
};
use tokio::time::sleep;

use crate::harness::{
    ScriptedTransport, SyntheticService, get_remote_peer, run_with_timeout, send_talk_request,
    split_input,
};

const CONFIG: LinkConfig = LinkConfig {
    connections: 8,
    receive_buffer: 1 << 20,
    first_exchange_id: 0,
    max_upload_rate: None,
    max_download_rate: None,
    family: strew_wire::Family::Ipv4,
};

/// Checks that every decodable message has one encoding, and that the fields of a verified record
/// match those of the `enr` crate.
pub fn fuzz_decoder(input: &[u8]) {
    assert!(Frame::decode(input).ok().is_none_or(|frame| frame.encode() == input));
    assert!(Reply::decode(input).is_none_or(|reply| reply.encode() == input));
    assert!(Request::decode(input).ok().is_none_or(|request| request.encode() == input));
    assert!(Answer::decode(input).is_none_or(|response| response.encode() == input));
    if let Some((peer, enr)) =
        Peer::parse(input).ok().and_then(|peer| Some((peer.clone(), peer.enr()?.clone())))
    {
        assert_eq!(
            (peer.id().0, peer.seq(), peer.udp4()),
            (enr.node_id().raw(), enr.seq(), enr.udp4_socket().map(Into::into))
        );
    }
}

/// Delivers the segments as frames, each of which must get one reply, and then as the replies to a
/// request.
pub fn fuzz_parts(input: &[u8]) {
    run_with_timeout(async {
        // Every chunk except the last must be full, which mutations rarely preserve. So a chunk
        // that starts with 0xff is replaced by a full one.
        let pad_chunk = |segment: &[u8]| match (Frame::decode(segment), Reply::decode(segment)) {
            (Ok(Frame::Push(push)), _) if push.chunk.first() == Some(&0xff) => {
                Frame::Push(Push { chunk: Octets::new(vec![0; REQUEST_CHUNK]).unwrap(), ..push })
                    .encode()
            }
            (Ok(Frame::Parity(parity)), _) if parity.chunk.first() == Some(&0xff) => {
                Frame::Parity(Parity {
                    chunk: Octets::new(vec![1; PARITY_CHUNK]).unwrap(),
                    ..parity
                })
                .encode()
            }
            (_, Some(Reply::Slice(mut part))) if part.chunk.first() == Some(&0xff) => {
                part.chunk = Octets::new(vec![0; RESPONSE_CHUNK]).unwrap();
                Reply::Slice(part).encode()
            }
            _ => segment.to_vec(),
        };
        let packets: Vec<_> = split_input(input).map(pad_chunk).collect();
        let link =
            Link::new(ScriptedTransport::new(packets.clone()), Arc::new(SyntheticService), &CONFIG);
        for frame in packets {
            assert!(
                Reply::decode(
                    &send_talk_request(|inbound| link.receive(inbound), Protocol::Frames, frame)
                        .await
                )
                .is_some()
            );
        }
        let response =
            link.request(get_remote_peer(), vec![0; input.len() % 3 * REQUEST_CHUNK + 1]).await;
        assert!(response.is_err() || response.is_ok_and(|response| response.len() <= MAX_MESSAGE));
        assert_eq!(link.count_pending_packets(), 0);
    });
}

/// Delivers the segments as the uTP packets of one stream in each direction, and checks that both
/// streams end.
pub fn fuzz_utp(input: &[u8]) {
    const STREAM_LEN: usize = 1500;
    run_with_timeout(async {
        let transport = ScriptedTransport::new(vec![
            Reply::Stream(STREAM_LEN as u32).encode(),
            Reply::Received(0).encode(),
        ]);
        let link = Link::new(transport.clone(), Arc::new(SyntheticService), &CONFIG);
        let send =
            |protocol, body| send_talk_request(|inbound| link.receive(inbound), protocol, body);
        let push = Push { id: 1, index: 0, total: 1, chunk: Octets::new(vec![2, 3]).unwrap() };
        send(Protocol::Frames, Frame::Push(push).encode()).await;
        send(
            Protocol::Frames,
            Frame::Open(Open {
                id: 1,
                record: Record::new(get_remote_peer().record().to_vec()).unwrap(),
            })
            .encode(),
        )
        .await;
        let feed = async {
            for segment in split_input(input) {
                sleep(Duration::from_millis(segment.len() as u64)).await;
                send(Protocol::Utp, transport.rebase_ack_number(segment)).await;
            }
        };
        let (response, ()) = tokio::join!(link.request(get_remote_peer(), vec![0]), feed);
        assert!(response.is_err() || response.is_ok_and(|response| response.len() == STREAM_LEN));
        sleep(Duration::from_secs(61)).await;
        assert_eq!(link.count_streams(), 0);
    });
}

/// Delivers the segments to a node as the responses to its get and put, and then as requests.
/// Checks that it stores and returns only values that match their keys.
pub fn fuzz_responder(input: &[u8]) {
    run_with_timeout(async {
        let encode_single_slice = |segment: &[u8]| {
            Some(
                Reply::Slice(strew_wire::packet::Part {
                    index: 0,
                    total: 1,
                    chunk: Octets::new(segment.to_vec())?,
                })
                .encode(),
            )
        };
        let store = Arc::new(MemoryStore::new(4096));
        let config =
            Config { store: store.clone(), refresh: None, seed: Some(0), ..Config::default() };
        let node = Node::new(
            ScriptedTransport::new(split_input(input).filter_map(encode_single_slice).collect()),
            config,
        )
        .unwrap();
        node.add_peers([get_remote_peer().clone()]);
        let (put, key) = (PutOptions::default(), Key::new(Kind::CONTENT, b"sample"));
        let results = node.get([key], &GetOptions::default()).await.unwrap();
        assert!(results[0].value().is_none_or(|value| value == "sample"));
        _ = node.put(["sample"], &put).await;
        for (chunk, id) in
            split_input(input).filter_map(|segment| Octets::new(segment.to_vec())).zip(0..)
        {
            let frame = Frame::Push(Push { id, index: 0, total: 1, chunk });
            match Reply::decode(
                &send_talk_request(
                    |inbound| node.receive(inbound),
                    Protocol::Frames,
                    frame.encode(),
                )
                .await,
            )
            .unwrap()
            {
                Reply::Slice(part) if part.total == 1 => {
                    assert!(part.chunk.is_empty() || Answer::decode(&part.chunk).is_some())
                }
                Reply::Series(part) => assert!(Answer::decode(&part.chunk).is_some()),
                _ => {}
            }
        }
        let keys = store.keys(from_unix(0));
        let values = store.get(&keys, from_unix(0)).await.unwrap();
        assert!(
            values
                .iter()
                .zip(&keys)
                .all(|(value, key)| Key::new(Kind::CONTENT, value.as_ref().unwrap()) == *key)
        );
        assert!(store.usage().bytes <= 4096);
    });
}

/// Expands each segment to a sample: a byte of 0xf0 or more becomes the key of an earlier sample,
/// and 0xef becomes 280 zeros. If the last sample decodes as a file, checks that the file hashes to
/// its key.
pub fn fuzz_manifest(input: &[u8]) {
    let mut samples: Vec<(Key, Bytes)> = Vec::new();
    for segment in split_input(input) {
        let expand = |byte: &u8| match byte
            .checked_sub(0xf0)
            .and_then(|index| samples.get(usize::from(index)))
        {
            Some((key, _)) => key.0.to_vec(),
            None if *byte == 0xef => vec![0; 280],
            None => vec![*byte],
        };
        let value = Bytes::from_iter(segment.iter().flat_map(expand));
        samples.push((Key::new(Kind::CONTENT, &value), value));
    }
    let Some(&(root, _)) = samples.last() else { return };
    run_with_timeout(async {
        let store = Arc::new(MemoryStore::default());
        store.put(samples, from_unix(u64::MAX), from_unix(0)).await.unwrap();
        let config = Config { store, refresh: None, seed: Some(0), ..Config::default() };
        let (node, mut file) =
            (Node::new(ScriptedTransport::new(Vec::new()), config).unwrap(), Vec::new());
        let result = node
            .get_file(root, &mut file, &GetOptions { max_file: 200_000, ..GetOptions::default() })
            .await;
        // A reader of format 2 need not fetch the parity, so a file may have a key other than its hash.
        let info = node.get_file_info(root, &GetOptions::default()).await.ok();
        let is_plain = info.is_some_and(|info| info.format == FileFormat::Plain);
        let mut hasher = FileHasher::new(FileFormat::Plain);
        hasher.update(&file);
        assert!(
            file.len() <= 200_000
                && result.ok().is_none_or(|len| len == file.len() as u64
                    && Some(len) == info.map(|info| info.len)
                    && (!is_plain || hasher.finish() == root))
        );
    });
}
