//! Recursive dissemination: each hop splits its batch by its routing table and forwards the parts
//! with their values. A node that knows no closer peer stores the sample and sends replicas to its
//! neighbours. A hop responds after its next hops have responded, so acknowledgements cost no
//! requests.

mod forwarder;
mod marked;
mod message;
mod table;

use std::sync::{Arc, LazyLock};

pub(crate) use forwarder::Forwarder;
pub(crate) use message::{Pass, Sample, derive_samples};

use crate::{
    host::Host, network::Testnet, spec::ORIGINATOR, trace::SampleTrace, workload::Workload,
};

/// Installs a forwarder on every participant, and returns the originator's.
pub(super) fn install_forwarders(
    net: &Testnet,
    workload: &Workload,
    trace: Option<Arc<SampleTrace>>,
) -> Arc<Forwarder> {
    let start = |host: &Arc<Host>| {
        let (owner, workload, link) =
            (Arc::downgrade(host), workload.clone(), net.get_link_config());
        let (clock, trace) = (net.get_clock(), trace.clone());
        // Most hosts of a large simulation are never reached.
        let running = Arc::new(LazyLock::new(move || {
            Forwarder::start(&*owner.upgrade()?, &workload, &link, clock, trace)
        }));
        if net.get_simulation().is_none() {
            LazyLock::force(&running);
        }
        let receiver = running.clone();
        host.set_interceptor(move |mut inbound| {
            if !marked::restore_version_byte(&mut inbound) {
                return Some(inbound);
            }
            receiver.as_ref().as_ref()?.1.receive(inbound);
            None
        });
        running
    };
    let forwarders: Vec<_> = net.hosts().iter().map(start).collect();
    let (forwarder, _) =
        forwarders[ORIGINATOR].as_ref().as_ref().expect("the originator is a participant");
    forwarder.clone()
}
