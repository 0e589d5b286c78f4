//! Drives nodes through their state machines, with no runtime, link or clock.

use std::{
    any::Any,
    net::Ipv4Addr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use bytes::Bytes;
use enr::{CombinedKey, Enr};
use futures::FutureExt;
use rand::{SeedableRng, rngs::StdRng};
use strew_wire::{
    Entry, Event, Key, Kind, LinkError, LinkEstimate, NodeId, Peer,
    budget::REQUEST_CHUNK,
    message::{Hints, Replicate, Request, Samples, Value, list},
};

use crate::{
    config::Config,
    driver::run_sample_job,
    events::EventBus,
    protocol::{
        environment::{LinkStatus, OperationId, Time},
        job::{Job, JobResult, PeerJob},
        operation::{Batch, GetOperation, Operation, PutOperation},
        output::Output,
        query::{QueryEvent, Transmit},
        quota::Sender,
        responder::{InboundRequest, Step},
        state::NodeState,
        view::{View, ViewConfig},
    },
    types::{
        failure::PeerFailure,
        get::{GetOptions, Retrieval},
        put::{PutOptions, Replicas},
        reachability::Reachability,
        report::{PutReport, Shortfall},
    },
};

/// Bounds the polls of one operation, so that a livelock fails the test.
const MAX_POLLS: usize = 1000;

struct TestNode {
    state: NodeState,
    config: Config,
    link: IdleLink,
}

/// A link whose connections are all open and whose window is empty.
struct IdleLink(Peer);

impl LinkStatus for IdleLink {
    fn get_local_peer(&self) -> Peer {
        self.0.clone()
    }

    fn is_open(&self, _: &NodeId) -> bool {
        true
    }

    fn get_base_rtt(&self, _: &NodeId) -> Option<Duration> {
        None
    }

    fn get_handshake_payload_limit(&self) -> usize {
        REQUEST_CHUNK
    }

    fn estimate_capacity(&self) -> LinkEstimate {
        LinkEstimate {
            retransmission_share: 0.0,
            has_overflowed: false,
            window_size: 32,
            upload_window_size: None,
            mean_rtt: Duration::ZERO,
            rtt: Duration::ZERO,

            online_period: None,
            is_saturated: false,
        }
    }

    fn count_undelivered(&self, _: OperationId) -> usize {
        0
    }
}

impl TestNode {
    fn new(local: Peer, peers: &[Peer], now: Time) -> Self {
        let config = Config { discovery: false, refresh: None, ..Config::default() };
        let mut view =
            View::new(local.clone(), true, ViewConfig::new(Arc::new(|_| true)), now.monotonic);
        view.add_host_peers(peers.iter().map(|peer| (peer.clone(), true)).collect(), now.monotonic);
        let state = NodeState::new(
            &config,
            view,
            Reachability::Assumed(local.udp4().unwrap()),
            StdRng::seed_from_u64(1),
            now,
        )
        .unwrap();
        Self { state, config, link: IdleLink(local) }
    }

    fn run_job(&self, job: Job, now: Time) -> JobResult {
        let Job::Sample(job) = job else { panic!("these tests need no peer job") };
        run_sample_job(job, &self.config, &EventBus::default(), |_| (), || now.wall)
            .now_or_never()
            .unwrap()
    }

    fn serve_request(
        &mut self,
        from: NodeId,
        request: Bytes,
        now: Time,
    ) -> Result<Bytes, LinkError> {
        let mut request =
            InboundRequest::decode(Sender { id: from, ip: None, source: None }, request);
        let mut job_result = None;
        loop {
            match self
                .state
                .handle_request(&mut request, job_result, now)
                .0
                .map_err(LinkError::Refused)?
            {
                Step::RunJob(job) => job_result = Some(self.run_job(job, now)),
                Step::Respond(reply) => return Ok(reply.encode().into_messages().concat().into()),
            }
        }
    }
}

/// Two nodes that know each other.
struct Pair {
    nodes: [TestNode; 2],
    now: Time,
    /// Whether requests between the nodes get no response.
    is_partitioned: bool,
}

impl Pair {
    fn new() -> Self {
        let now = Time {
            monotonic: Instant::now(),
            wall: SystemTime::UNIX_EPOCH + Duration::from_hours(1),
        };
        let peers = [1, 2].map(create_peer);
        let create_node = |local| TestNode::new(local, &peers, now);
        Self { nodes: peers.clone().map(create_node), now, is_partitioned: false }
    }

    fn put_values(
        &mut self,
        values: &[Bytes],
        replicas: u16,
        timeout: Option<Duration>,
    ) -> PutReport {
        let samples = values.iter().map(|value| (Key::new(Kind::CONTENT, value), value.clone()));
        let options =
            PutOptions { replicas: Replicas::new(replicas).unwrap(), ..PutOptions::default() };
        let (batch, deadline) =
            (Batch::from_samples(samples.collect()), timeout.map(|t| self.now.monotonic + t));
        let operation = PutOperation::new(batch, &options, options.lease, deadline, self.now);
        self.run_operation(0, operation).into_report().unwrap()
    }

    fn get_value(&mut self, node_index: usize, key: Key) -> Retrieval {
        let operation = GetOperation::new(
            &[key],
            Default::default(),
            &GetOptions::default(),
            self.now.monotonic,
            None,
        );
        self.run_operation(node_index, operation).into_report().retrievals.remove(0)
    }

    /// Polls one node until its operation ends. Time advances only while it has no output.
    fn run_operation<O: Operation>(&mut self, index: usize, operation: O) -> O {
        self.nodes[index].state.start_operation(Box::new(operation));
        for _ in 0..MAX_POLLS {
            let (TestNode { state, link, .. }, mut outputs) = (&mut self.nodes[index], Vec::new());
            state.handle_timeout(self.now);
            state.poll_outputs(link, self.now, &mut outputs);
            if outputs.is_empty() {
                let delay = state.poll_timeout(self.now).unwrap() - self.now.monotonic;
                self.now =
                    Time { monotonic: self.now.monotonic + delay, wall: self.now.wall + delay };
            }
            for output in outputs {
                match output {
                    Output::Transmit(id, transmit) => self.deliver_request(index, id, transmit),
                    Output::RunJob(owner, job) => {
                        let node = &mut self.nodes[index];
                        let result = node.run_job(job, self.now);
                        node.state.handle_job_result(owner, result, &node.link, self.now);
                    }
                    Output::Finished(_, operation) => {
                        return *(operation as Box<dyn Any>).downcast().unwrap();
                    }
                    Output::CloseFlow(_)
                    | Output::Reachability(_)
                    | Output::Joined
                    | Output::Relay(_)
                    | Output::PinsDue => {}
                }
            }
        }
        panic!("the operation has not ended after {MAX_POLLS} polls");
    }

    fn deliver_request(&mut self, from: usize, id: OperationId, transmit: Transmit) {
        let to = self.nodes.iter().position(|node| node.link.0 == transmit.to).unwrap();
        if to == from || !self.is_partitioned {
            let (sender, request) = (*self.nodes[from].link.0.id(), transmit.request.encode());
            let response = self.nodes[to].serve_request(sender, request.into(), self.now);
            let event = QueryEvent::decode(Event::Done(transmit.id, response));
            self.nodes[from].state.handle_query_event(id, event);
        }
    }
}

pub(crate) fn create_peer(seed: u8) -> Peer {
    let key = CombinedKey::ed25519_from_bytes(&mut [seed; 32]).unwrap();
    Peer::from_enr(
        Enr::builder()
            .add_value(Entry::KEY, &Entry::new(0).encode())
            .ip4(Ipv4Addr::LOCALHOST)
            .udp4(seed.into())
            .build(&key)
            .unwrap(),
    )
}

fn generate_values(count: u8) -> Vec<Bytes> {
    (0..count).map(|index| vec![index; 100].into()).collect()
}

#[test]
fn put_stores_on_closer_node_and_other_node_gets_value() {
    let (mut pair, values) = (Pair::new(), generate_values(40));
    let report = pair.put_values(&values, 1, None);
    let ids = pair.nodes.each_ref().map(|node| *node.link.0.id());
    let mut sample_counts = [0, 0];
    for (placement, value) in report.samples.iter().zip(values) {
        let key = placement.key().unwrap();
        let holder = usize::from(key.distance(&ids[1]) < key.distance(&ids[0]));
        assert_eq!(
            Vec::from_iter(placement.copies().iter().map(|lease| lease.node)),
            [ids[holder]]
        );
        assert_eq!(pair.get_value(1 - holder, key), Retrieval::Found(value));
        sample_counts[holder] += 1;
    }
    assert!(!sample_counts.contains(&0));
    assert_eq!(pair.nodes.each_ref().map(|node| node.config.store.usage().samples), sample_counts);
}

#[test]
fn get_reports_absent_key_after_peer_responds() {
    assert_eq!(Pair::new().get_value(0, Key([7; 32])), Retrieval::NotThere);
}

#[test]
fn put_without_responses_ends_at_deadline() {
    let (mut pair, timeout) =
        (Pair { is_partitioned: true, ..Pair::new() }, Duration::from_secs(9));
    let start = pair.now.monotonic;
    let report = pair.put_values(&generate_values(1), 2, Some(timeout));
    assert_eq!(pair.now.monotonic - start, timeout);
    assert_eq!(report.samples[0].shortfall(), Some(Shortfall::Deadline));
    assert_eq!(pair.nodes[1].config.store.usage().samples, 0);
}

#[test]
fn put_without_deadline_ends_after_60_seconds_and_names_peer() {
    let mut pair = Pair { is_partitioned: true, ..Pair::new() };
    let start = pair.now.monotonic;
    let report = pair.put_values(&generate_values(1), 2, None);
    assert_eq!(pair.now.monotonic - start, Duration::from_secs(60));
    assert_eq!(report.samples[0].shortfall(), Some(Shortfall::NoProgress));
    assert_eq!(report.get_failed_peers(), [(*pair.nodes[1].link.0.id(), PeerFailure::NoProgress)]);
}

#[test]
fn get_without_deadline_ends_and_names_peer() {
    let mut pair = Pair { is_partitioned: true, ..Pair::new() };
    let (options, start) = (GetOptions::default(), pair.now.monotonic);
    let operation = GetOperation::new(&[Key([1; 32])], Default::default(), &options, start, None);
    let report = pair.run_operation(0, operation).into_report();
    assert_eq!(report.retrievals, [Retrieval::CouldNotAsk]);
    assert_eq!(*report.failed_peers, [(*pair.nodes[1].link.0.id(), PeerFailure::NoProgress)]);
}

#[test]
fn holder_forwards_only_to_close_peers_and_fewer_than_among() {
    let (value, now) = (Bytes::from("value"), Pair::new().now);
    let (key, mut peers) =
        (Key::new(Kind::CONTENT, &value), Vec::from_iter((1..=60).map(create_peer)));
    peers.sort_by_key(|peer| key.distance(peer.id()));
    // Each case has `among`, the ranks of the named targets, and the ranks that receive the value.
    let cases: [(u16, Vec<usize>, Vec<usize>); _] = [
        (3, vec![1, 2], vec![1, 2]),
        (3, vec![7, 30, 59], vec![]),
        (3, (1..=16).collect(), vec![1, 2]),
        (u16::MAX, (1..=16).collect(), (1..=7).collect()),
        (u16::MAX, (20..36).collect(), vec![]),
        (0, vec![1, 2], vec![]),
    ];
    for (among, named_ranks, expected_ranks) in cases {
        let (mut holder, values) =
            (TestNode::new(peers[0].clone(), &peers, now), list(Value::new(value.clone())));
        let samples =
            Samples { kind: Kind::CONTENT, among, lease: 60, hints: Hints::default(), values };
        let targets = list(named_ranks.iter().map(|rank| peers[*rank].id().get_suffix()));
        let request = Request::Replicate(Replicate { samples, targets, masks: list([u16::MAX]) });
        holder.serve_request(NodeId([0; 32]), request.encode().into(), now).unwrap();
        let mut outputs = Vec::new();
        holder.state.poll_outputs(&holder.link, now, &mut outputs);
        let get_receiver_rank = |output| match output {
            // A forwarded request names no target, so its receiver does not forward it again.
            Output::RunJob(_, Job::Peer(PeerJob::SendRequest(to, request))) => {
                assert!(
                    matches!(request, Some(Request::Replicate(forwarded)) if forwarded.targets.is_empty())
                );
                peers.iter().position(|peer| *peer == to)
            }
            _ => None,
        };
        let ranks = Vec::from_iter(outputs.into_iter().filter_map(get_receiver_rank));
        assert_eq!(ranks, expected_ranks, "among {among}, targets {named_ranks:?}");
    }
}
