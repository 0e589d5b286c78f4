//! Counts the packets that 10,000 provider records cost in steady state, on a simulated network.

use std::{
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use parking_lot::Mutex;
use serde::Serialize;
use strew::{Coverage, Key, Kind, republish::Mode};
use strew_wire::{message::Request, packet::Frame};
use tokio::time::sleep;

use crate::{error::Error, network::Testnet, run::create_runtime, spec::Spec};

const RECORD_COUNT: u64 = 10_000;
const HOUR: Duration = Duration::from_secs(3600);

/// Hours before the measurement, in which the due times spread out after all records were provided
/// at once.
const SETTLE_HOURS: u32 = 3;
const MEASURED_HOURS: u32 = 2;

/// One mode of republishing on one network.
#[derive(Clone, Debug, Serialize)]
pub struct RepublishCase {
    /// The number of nodes in the network.
    pub nodes: usize,
    /// Whether records are scheduled by region.
    pub per_region: bool,
    /// The packet counts of each seed.
    pub runs: Vec<Packets>,
}

/// The packet counts of one hour.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Packets {
    /// The packets that sending each hash in its own request would take.
    pub unbatched: usize,
    /// `Store` and `BatchStore` requests.
    pub announcements: usize,
    /// Requests for lookups, proofs and connection setup.
    pub other: usize,
}

impl Packets {
    pub(super) fn count_total(&self) -> f64 {
        (self.announcements + self.other) as f64
    }
}

pub(super) fn measure_packets(nodes: usize, mode: Mode, seed: u64) -> Result<Packets, Error> {
    let spec = Spec { cpu_scale: None, ..Spec::simulated(nodes, seed) };
    create_runtime(&spec)?.block_on(count_packets(&spec, mode))
}

async fn count_packets(spec: &Spec, mode: Mode) -> Result<Packets, Error> {
    let configure = move |_, config: &mut strew::Config| config.republish.mode = mode;
    let net = Testnet::start_with(spec, configure, &AtomicU64::new(0)).await?;
    let key =
        |index: u64| Key::new(Kind::CONTENT, &(spec.seed * RECORD_COUNT + index).to_le_bytes());
    let records = (0..RECORD_COUNT).map(|index| (key(index), Coverage::whole()));
    net.node(0).provide(records).await.map_err(|error| Error::Settings(error.to_string()))?;
    sleep(SETTLE_HOURS * HOUR).await;
    let packets = Arc::new(Mutex::new(Packets::default()));
    let counts = packets.clone();
    net.get_simulation().expect("simulated").set_filter(move |packet| {
        let request = match Frame::decode(packet.body) {
            _ if packet.is_response => return true,
            Ok(Frame::Push(push)) => Request::decode(&push.chunk).ok(),
            _ => None,
        };
        let hashes = match request {
            Some(Request::Store(_)) => 1,
            Some(Request::BatchStore(batch)) => batch.hashes.len(),
            _ => 0,
        };
        let mut counts = counts.lock();
        counts.unbatched += hashes;
        counts.announcements += usize::from(hashes > 0);
        counts.other += usize::from(hashes == 0);
        true
    });
    sleep(MEASURED_HOURS * HOUR).await;
    let Packets { unbatched, announcements, other } = *packets.lock();
    let [unbatched, announcements, other] =
        [unbatched, announcements, other].map(|count| count / MEASURED_HOURS as usize);
    Ok(Packets { unbatched, announcements, other })
}
