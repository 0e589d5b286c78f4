//! Measures the cost of one large response in slices and over uTP, between two discv5 services.
//!
//!     cargo bench --bench transfer

use std::{
    error::Error,
    sync::Arc,
    time::{Duration, Instant},
};

use discv5::Event;
use futures::{FutureExt, future::BoxFuture};
use strew::Bytes;
use strew_sim::Conditions;
use strew_testnet::{Loopback, Spec};
use strew_wire::{Discv5Transport, Link, LinkConfig, NodeId, Refusal, Response, Service};

/// Responds to `[mode, length..]` with `length` bytes: in slices for mode 0, otherwise as a stream.
struct ResponseGenerator;

impl Service for ResponseGenerator {
    fn serve(
        self: Arc<Self>,
        _: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        let len = request[1..].try_into().map_or(0, usize::from_le_bytes);
        let create_response = if request[0] == 0 { Response::Whole } else { Response::Stream };
        async move { Ok(create_response(vec![7; len].into())) }.boxed()
    }
}

async fn start_link(loopback: &Loopback) -> Result<Link, Box<dyn Error>> {
    let service = loopback.start().await?;
    let mut events = service.discv5.event_stream().await.map_err(|error| error.to_string())?;
    let link = Link::new(service.transport, Arc::new(ResponseGenerator), &LinkConfig::default());
    let receiver = link.clone();
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            if let Event::TalkRequest(request) = event {
                _ = Discv5Transport::claim(request).map(|inbound| receiver.receive(inbound));
            }
        }
    });
    Ok(link)
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let loopback = Loopback::new(&Spec { relay: true, ..Spec::real(2, 1) })?;
    println!("| Answer | One way | Slices | uTP |\n|---|---|---|---|");
    for len in [2145usize, 32 << 10, 80 << 10] {
        for latency in [0, 50].map(Duration::from_millis) {
            loopback.set_conditions(Conditions { latency, ..Conditions::default() });
            print!("| {len} B | {latency:?} |");
            for mode in [0, 1] {
                let mut runs = Vec::new();
                for _ in 0..if latency.is_zero() { 5 } else { 1 } {
                    let (requester, peer) = (
                        start_link(&loopback).await?,
                        start_link(&loopback).await?.transport().local(),
                    );
                    requester.request(&peer, "").await?;
                    tokio::time::sleep(4 * latency + Duration::from_millis(20)).await;
                    let (before, start) = (loopback.get_traffic(), Instant::now());
                    let response = requester
                        .request(&peer, [&[mode][..], &len.to_le_bytes()].concat())
                        .await?;
                    let time = start.elapsed();
                    assert_eq!(response.len(), len);
                    tokio::time::sleep(4 * latency + Duration::from_millis(20)).await;
                    runs.push((time, loopback.get_traffic().datagrams - before.datagrams));
                }
                runs.sort();
                let (time, datagrams) = runs[runs.len() / 2];
                print!(" {:.1} ms, {datagrams} datagrams |", time.as_secs_f64() * 1e3);
            }
            println!();
        }
    }
    Ok(())
}
