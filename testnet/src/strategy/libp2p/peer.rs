//! One rust-libp2p node: Kademlia over TCP, Noise and Yamux.

use std::{
    collections::HashMap,
    io,
    net::Ipv4Addr,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::StreamExt;
use libp2p::{
    Multiaddr, PeerId, Swarm, SwarmBuilder, Transport,
    core::upgrade::Version,
    identity::Keypair,
    kad::{
        self, GetRecordOk, InboundRequest, PutRecordError, QueryId, QueryResult, Quorum, Record,
        RecordKey,
        store::{MemoryStore, MemoryStoreConfig, RecordStore},
    },
    noise,
    swarm::SwarmEvent,
    tcp, yamux,
};
use strew::{Bytes, Key, MAX_VALUE};
use tokio::sync::{mpsc, oneshot};

use super::counting::{CountingStream, WriteCounts};

/// The maximum number of concurrent queries. A connection drops streams beyond its 32nd.
const CONCURRENCY: usize = 256;

pub(super) type Kademlia = Swarm<kad::Behaviour<MemoryStore>>;

pub(super) enum Query {
    /// The lookup of a put, which opens its connections.
    FindClosest(Key),
    Put(Key, Bytes),
    Get(Key),
}

#[derive(Default)]
pub(super) struct Results {
    pub(super) requests: u64,
    /// The replica count of each put.
    pub(super) copies: Vec<u16>,
    pub(super) values: HashMap<RecordKey, Vec<u8>>,
}

pub(super) enum Command {
    Run(Vec<Query>, oneshot::Sender<Results>),
    Inspect(Box<dyn FnOnce(&mut Kademlia) + Send>),
}

pub(super) fn to_record_key(key: &Key) -> RecordKey {
    RecordKey::new(&key.0)
}

/// The keys of the records that other nodes have stored here. A publisher also keeps its own
/// records, which are not replicas.
pub(super) fn list_replica_keys(swarm: &mut Kademlia) -> Vec<RecordKey> {
    let local = Some(*swarm.local_peer_id());
    let records = swarm.behaviour_mut().store_mut().records();
    records.filter(|record| record.publisher != local).map(|record| record.key.clone()).collect()
}

pub(super) async fn start_swarm(
    key: Keypair,
    replicas: NonZeroUsize,
    counts: Arc<WriteCounts>,
) -> io::Result<(Kademlia, Multiaddr)> {
    let mut config = kad::Config::new(kad::PROTOCOL_NAME);
    config
        .set_replication_factor(replicas)
        .set_max_packet_size(2 * MAX_VALUE)
        .set_periodic_bootstrap_interval(None)
        .set_replication_interval(None)
        .set_publication_interval(None);
    let limits = MemoryStoreConfig {
        max_records: usize::MAX,
        max_value_bytes: MAX_VALUE + 1,
        ..MemoryStoreConfig::default()
    };
    let id = key.public().to_peer_id();
    let mut behaviour =
        kad::Behaviour::with_config(id, MemoryStore::with_config(id, limits), config);
    behaviour.set_mode(Some(kad::Mode::Server));
    let transport = tcp::tokio::Transport::new(tcp::Config::default())
        .map(move |stream, _| CountingStream(stream, counts))
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(&key).map_err(io::Error::other)?)
        .multiplex(yamux::Config::default());
    let Ok(builder) =
        SwarmBuilder::with_existing_identity(key).with_tokio().with_other_transport(|_| transport);
    let Ok(builder) = builder.with_behaviour(|_| behaviour);
    let mut swarm = builder
        .with_swarm_config(|c| c.with_idle_connection_timeout(Duration::from_secs(3600)))
        .build();
    let any_port = Multiaddr::from(Ipv4Addr::LOCALHOST).with(libp2p::multiaddr::Protocol::Tcp(0));
    swarm.listen_on(any_port).map_err(io::Error::other)?;
    loop {
        if let SwarmEvent::NewListenAddr { address, .. } = swarm.select_next_some().await {
            return Ok((swarm, address));
        }
    }
}

/// Fills the routing table. That schedules an automatic bootstrap, which no setting disables and
/// only another bootstrap cancels. So this starts one, and finishes each of its steps before it
/// dials.
pub(super) async fn fill_table(
    swarm: &mut Kademlia,
    peers: impl Iterator<Item = (PeerId, Multiaddr)>,
) {
    peers.for_each(|(id, address)| _ = swarm.behaviour_mut().add_address(&id, address));
    let Ok(bootstrap) = swarm.behaviour_mut().bootstrap() else { return };
    loop {
        swarm.behaviour_mut().query_mut(&bootstrap).iter_mut().for_each(kad::QueryMut::finish);
        if let SwarmEvent::Behaviour(kad::Event::OutboundQueryProgressed { step, .. }) =
            swarm.select_next_some().await
            && step.last
        {
            return;
        }
    }
}

/// Serves peers and runs `commands`. `stored` counts the inbound `PutRecord` requests.
pub(super) async fn run_event_loop(
    mut swarm: Kademlia,
    mut commands: mpsc::Receiver<Command>,
    stored: Arc<AtomicU64>,
) {
    let (mut queued_queries, mut in_flight_count) = (Vec::new(), 0);
    let mut job: Option<(Results, oneshot::Sender<Results>)> = None;
    loop {
        while in_flight_count < CONCURRENCY
            && let Some(query) = queued_queries.pop()
        {
            in_flight_count += usize::from(start_query(&mut swarm, query).is_some());
        }
        if let Some((results, reply)) = job.take_if(|_| in_flight_count == 0) {
            _ = reply.send(results);
        }
        let event = tokio::select! {
            event = swarm.select_next_some() => event,
            command = commands.recv(), if job.is_none() => {
                match command {
                    Some(Command::Run(queries, reply)) => (queued_queries, job) = (queries, Some((Results::default(), reply))),
                    Some(Command::Inspect(inspect)) => inspect(&mut swarm),
                    None => return,
                }
                continue;
            }
        };
        match (event, &mut job) {
            (
                SwarmEvent::Behaviour(kad::Event::InboundRequest {
                    request: InboundRequest::PutRecord { .. },
                }),
                _,
            ) => {
                stored.fetch_add(1, Relaxed);
            }
            (
                SwarmEvent::Behaviour(kad::Event::OutboundQueryProgressed {
                    id,
                    result,
                    stats,
                    step,
                }),
                Some((results, _)),
            ) => {
                if step.last {
                    in_flight_count -= 1;
                    results.requests += u64::from(stats.num_requests());
                }
                record_query_result(&mut swarm, id, result, results);
            }
            _ => {}
        }
    }
}

fn start_query(swarm: &mut Kademlia, query: Query) -> Option<QueryId> {
    let kad = swarm.behaviour_mut();
    match query {
        Query::FindClosest(key) => Some(kad.get_closest_peers(key.0.to_vec())),
        Query::Put(key, value) => {
            kad.put_record(Record::new(to_record_key(&key), value.into()), Quorum::All).ok()
        }
        Query::Get(key) => Some(kad.get_record(to_record_key(&key))),
    }
}

fn record_query_result(
    swarm: &mut Kademlia,
    id: QueryId,
    result: QueryResult,
    results: &mut Results,
) {
    match result {
        // The quorum is all copies, whose number the caller knows.
        QueryResult::PutRecord(Ok(_)) => results.copies.push(u16::MAX),
        QueryResult::PutRecord(Err(
            PutRecordError::QuorumFailed { success, .. } | PutRecordError::Timeout { success, .. },
        )) => results.copies.push(success.len() as u16),
        QueryResult::GetRecord(Ok(GetRecordOk::FoundRecord(found))) => {
            results.values.insert(found.record.key, found.record.value);
            // One replica is enough, so finish the query.
            swarm.behaviour_mut().query_mut(&id).iter_mut().for_each(kad::QueryMut::finish);
        }
        _ => {}
    }
}
