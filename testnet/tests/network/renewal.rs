//! The cost of renewing pins.

use std::time::Duration;

use strew::PinOptions;
use strew_testnet::{StoreSnapshot, samples};
use strew_wire::message::Request;
use tokio::time::sleep;

use crate::harness::*;

#[tokio::test(start_paused = true)]
async fn pin_is_renewed_by_key_only_when_half_of_its_lease_nears() {
    let (net, content) = (start_simulated(10, 1).await, samples(1, 5000, 1).remove(0));
    let file = net.node(0).put_and_pin_file(&content[..], &PinOptions::default()).await.unwrap();
    let (captured, before) =
        (capture_messages(&net), StoreSnapshot::from_testnet(&net).count_replicas());
    let count_requests = |predicate: fn(&Request) -> bool| {
        let messages = captured.lock();
        messages
            .iter()
            .filter(|m| matches!(m, CapturedMessage::Request(_, request) if predicate(request)))
            .count()
    };
    sleep(Duration::from_hours(10)).await;
    assert_eq!(count_requests(|request| matches!(request, Request::Keys(_))), 0);
    sleep(Duration::from_hours(20)).await;
    assert!(count_requests(|request| matches!(request, Request::Keys(_))) > 0);
    assert_eq!(
        count_requests(|request| matches!(request, Request::Samples(_) | Request::Place(_))),
        0
    );
    assert_eq!(StoreSnapshot::from_testnet(&net).count_replicas(), before);
    net.stop_host(0);
    assert_file_readable(&net.node(1), file.key, &content).await;
}
