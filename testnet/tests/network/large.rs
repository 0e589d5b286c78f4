//! Values and responses larger than one packet.

use strew::{GetOptions, KeysMode, MAX_VALUE, PutOptions, Style};
use strew_testnet::{Spec, StoreSnapshot, samples};
use tokio::time::Instant;

use crate::harness::*;

const STYLES: [Style; 3] = [Style::Full, Style::Series, Style::Enrs];

#[tokio::test(start_paused = true)]
async fn all_response_styles_give_same_placement() {
    for (keys, count) in [(KeysMode::Auto, 3000), (KeysMode::Always, 3000), (KeysMode::Always, 100)]
    {
        let mut placements = Vec::new();
        for answers in STYLES {
            let net = start_simulated(300, 1).await;
            let options = PutOptions { keys, answers, ..create_put_options(3) };
            let report = net.node(0).put(samples(count, 100, 1), &options).await.unwrap();
            assert_on_closest(&net, &report, 3);
            placements.push(StoreSnapshot::from_testnet(&net));
        }
        assert!(placements[0] == placements[1] && placements[1] == placements[2]);
    }
}

#[tokio::test(start_paused = true)]
async fn cell_put_takes_four_datagrams_and_put_and_get_take_one_round_trip_each() {
    let net =
        start_configured(&Spec::simulated(50, 1), |index, config| config.client_only = index < 2)
            .await;
    let (writer, reader, cell) = (net.node(0), net.node(1), samples(1, 2145, 1));
    tokio::join!(writer.warm_up(None), reader.warm_up(None));
    let (report, cost) = net.measure_cost(writer.put(cell.clone(), &create_put_options(1))).await;
    assert_eq!((cost.datagrams, cost.ms), (4, 100.0));

    let (options, start) =
        (GetOptions { size: Some(2145), ..GetOptions::default() }, Instant::now());
    let results = reader.get(report.unwrap().keys(), &options).await.unwrap();
    assert_eq!((results[0].value(), start.elapsed()), (Some(&cell[0]), RTT));
}

#[tokio::test(start_paused = true)]
async fn max_size_value_round_trips_and_is_not_resent_to_holders() {
    for answers in STYLES {
        let (net, values) = (start_simulated(30, 1).await, samples(2, MAX_VALUE, 1));
        let options = PutOptions { answers, ..create_put_options(3) };
        let report = net.node(0).put(values.clone(), &options).await.unwrap();
        assert_readable(&net.node(1), &report, &values).await;
        let (second_result, cost) = net.measure_cost(net.node(2).put(values, &options)).await;
        assert_report_matches_stores(&net, &second_result.unwrap());
        assert!(cost.bytes < 30_000, "{answers:?}: {cost:?}");
    }
}
