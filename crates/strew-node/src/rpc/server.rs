//! The TCP listener, and the limits on the number and lifetime of its connections.

use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};

use futures::FutureExt;
use jsonrpsee::server::{ServerHandle, StopHandle, serve_with_graceful_shutdown, stop_channel};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore},
    time::{Instant, sleep, timeout},
};
use tokio_util::{
    io::{InspectReader, InspectWriter},
    task::AbortOnDropHandle,
};

use super::{
    access::Access,
    api::Api,
    idle::IdleTimer,
    metrics::drain_histograms,
    router::{MAX_CONNECTIONS, Router, reject_connection},
};
use crate::error::Error;

/// The most connections above `MAX_CONNECTIONS` that are receiving their 429 at a time, and how
/// long each may take. Further connections wait in the listen backlog.
const MAX_REJECTIONS: usize = 64;
const REJECTION_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection without traffic and without a pending call is closed after this time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// The idle timeout while `accept` fails, as it does at the file descriptor limit.
const EVICTION_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const ACCEPT_WARNING_INTERVAL: Duration = Duration::from_secs(600);

/// Detects an unreachable client within 25 s, which drops its pending calls.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(10))
    .with_interval(Duration::from_secs(5))
    .with_retries(3);

/// A running server. It stops when it is dropped.
pub struct Server {
    address: SocketAddr,
    handle: ServerHandle,
    _metrics_task: AbortOnDropHandle<()>,
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.get_address()).finish_non_exhaustive()
    }
}

impl Server {
    /// Serves `api` at the address of `access`.
    pub async fn start(api: Api, access: Access) -> Result<Self, Error> {
        let bind_address = access.address;
        let to_error = |error| Error::Listen(bind_address, error);
        let listener = TcpListener::bind(bind_address).await.map_err(to_error)?;
        let address = listener.local_addr().map_err(to_error)?;
        let (stop_handle, handle) = stop_channel();
        let shared = SharedState {
            router: Router::new(api, access),
            stop_handle: stop_handle.clone(),
            accept_failed: Notify::new(),
        };
        tokio::spawn(async move {
            tokio::select! {
                () = accept_connections(listener, Arc::new(shared)) => {}
                () = stop_handle.shutdown() => {}
            }
        });
        let _metrics_task = AbortOnDropHandle::new(tokio::spawn(drain_histograms()));
        Ok(Self { address, handle, _metrics_task })
    }

    /// The address that it listens on.
    pub fn get_address(&self) -> SocketAddr {
        self.address
    }

    /// Stops accepting calls. Pending calls continue.
    pub fn stop(&self) {
        _ = self.handle.stop();
    }
}

struct SharedState {
    router: Router,
    stop_handle: StopHandle,
    accept_failed: Notify,
}

async fn accept_connections(listener: TcpListener, shared: Arc<SharedState>) {
    let [connections, rejections] =
        [MAX_CONNECTIONS as usize, MAX_REJECTIONS].map(|count| Arc::new(Semaphore::new(count)));
    let mut next_warning_time = Instant::now();
    while let Ok(rejection_permit) = rejections.clone().acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                if Instant::now() >= next_warning_time {
                    tracing::warn!(%error, "cannot accept an RPC connection");
                    next_warning_time = Instant::now() + ACCEPT_WARNING_INTERVAL;
                }
                shared.accept_failed.notify_waiters();
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        if let Ok(permit) = connections.clone().try_acquire_owned() {
            let shared = shared.clone();
            tokio::spawn(async move {
                if let Err(error) = serve_connection(stream, &shared).await {
                    tracing::debug!(%error, "an RPC connection failed");
                }
                drop(permit);
            });
        } else {
            tokio::spawn(async move {
                _ = timeout(REJECTION_TIMEOUT, reject_connection(stream)).await;
                drop(rejection_permit);
            });
        }
    }
}

async fn serve_connection(stream: TcpStream, shared: &SharedState) -> io::Result<()> {
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
    let idle_timer = IdleTimer::new(IDLE_TIMEOUT);
    let (read_timer, write_timer) = (idle_timer.clone(), idle_timer.clone());
    let stream = InspectReader::new(stream, move |_: &[u8]| read_timer.record_activity());
    let stream = InspectWriter::new(stream, move |_: &[u8]| write_timer.record_activity());
    let service = shared.router.build_service(idle_timer.clone(), shared.stop_handle.clone());
    let eviction = async {
        shared.accept_failed.notified().await;
        while idle_timer.get_idle_time() < EVICTION_IDLE_TIMEOUT {
            shared.accept_failed.notified().await;
        }
    };
    let stopped = shared.stop_handle.clone().shutdown();
    // Unboxed, the compiler cannot prove that this future is `Send`.
    let connection = serve_with_graceful_shutdown(stream, service, stopped).boxed();
    tokio::select! {
        biased;
        result = connection => result.map_err(io::Error::other),
        () = idle_timer.wait_for_expiry() => Ok(()),
        () = eviction => Ok(()),
    }
}
