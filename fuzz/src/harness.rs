//! A runtime with virtual time, and a scripted remote peer.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use strew::Bytes;
use strew_sim::{Conditions, Network};
use strew_wire::{
    AdvertiseError, Entry, Inbound, NodeId, Peer, Protocol, Refusal, Response, Service, Transport,
    TransportError,
    budget::{TALK_REQ, TALK_RESP},
};
use tokio::{runtime::Builder, sync::oneshot, time::timeout};

/// The local ENR and the remote peer's ENR.
static RECORDS: LazyLock<[Peer; 2]> = LazyLock::new(|| {
    let network = Network::new(0, Conditions::default());
    [network.add_endpoint(), network.add_endpoint()].map(|endpoint| {
        endpoint.advertise(Entry::new(0)).unwrap();
        endpoint.local()
    })
});

pub(crate) fn get_remote_peer() -> &'static Peer {
    &RECORDS[1]
}

/// Runs `future`, and panics if it takes more than an hour of virtual time.
pub(crate) fn run_with_timeout(future: impl Future<Output = ()>) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime
        .block_on(async { timeout(Duration::from_secs(3600), future).await })
        .expect("the target did not finish within 3600 s of virtual time");
}

pub(crate) fn split_input(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let (len, rest) = input.split_first_chunk()?;
        let segment;
        (segment, input) =
            rest.split_at(rest.len().min(usize::from(u16::from_le_bytes(*len)) % (TALK_REQ + 1)));
        Some(segment)
    };
    std::iter::from_fn(next).take(32)
}

/// Delivers one TALK_REQ, and asserts that it gets a response of at most `TALK_RESP` bytes.
pub(crate) async fn send_talk_request(
    receive: impl FnOnce(Inbound),
    protocol: Protocol,
    body: Vec<u8>,
) -> Vec<u8> {
    let (respond, response) = oneshot::channel();
    receive(Inbound::new(*get_remote_peer().id(), protocol, body, |body| _ = respond.send(body)));
    let response = response.await.expect("no response");
    assert!(response.len() <= TALK_RESP);
    response
}

/// Responds to frames from a list, and times out once the list is exhausted.
pub(crate) struct ScriptedTransport {
    responses: Mutex<std::vec::IntoIter<Vec<u8>>>,
    /// The first observed sequence number of the outbound stream and of the inbound stream.
    initial_sequence_numbers: Mutex<[Option<u16>; 2]>,
}

impl ScriptedTransport {
    pub(crate) fn new(responses: Vec<Vec<u8>>) -> Arc<Self> {
        Arc::new(Self {
            responses: Mutex::new(responses.into_iter()),
            initial_sequence_numbers: Mutex::default(),
        })
    }

    /// Adds the stream's random initial sequence number to the acknowledgement number of `packet`.
    pub(crate) fn rebase_ack_number(&self, packet: &[u8]) -> Vec<u8> {
        let mut packet = packet.to_vec();
        if let Some([_, _, _, id, .., high, low]) = packet.first_chunk_mut::<20>() {
            let initial_sequence_number =
                self.initial_sequence_numbers.lock()[usize::from(*id < 2)].unwrap_or(0);
            [*high, *low] = u16::from_be_bytes([*high, *low])
                .wrapping_add(initial_sequence_number)
                .to_be_bytes();
        }
        packet
    }
}

impl Transport for ScriptedTransport {
    fn local(&self) -> Peer {
        RECORDS[0].clone()
    }

    fn advertise(&self, _: Entry) -> Result<(), AdvertiseError> {
        Ok(())
    }

    fn request(
        &self,
        _: &Peer,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        assert!(body.len() <= TALK_REQ);
        let response = match (protocol, body.first_chunk::<18>()) {
            (Protocol::Utp, Some([_, _, _, id, .., high, low])) => {
                self.initial_sequence_numbers.lock()[usize::from(*id < 2)]
                    .get_or_insert(u16::from_be_bytes([*high, *low]));
                Some(vec![1])
            }
            _ => self.responses.lock().next(),
        };
        async move {
            tokio::time::sleep(Duration::from_millis(if response.is_some() { 1 } else { 1000 }))
                .await;
            response.ok_or(TransportError::Timeout)
        }
        .boxed()
    }
}

/// The first byte of a request selects the `Response` variant, and the second its size.
pub(crate) struct SyntheticService;

impl Service for SyntheticService {
    fn serve(
        self: Arc<Self>,
        _: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        let count = request.get(1).copied().unwrap_or(0).into();
        let response = match request.first() {
            Some(1) => Response::Series(vec![request.clone(); count]),
            Some(2) => Response::Stream(vec![0; 1000 * count].into()),
            _ => Response::Whole(vec![0; 1000 * count].into()),
        };
        async { Ok(response) }.boxed()
    }
}
