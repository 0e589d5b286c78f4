//! Provider records and pins on real discv5 nodes, with an hour shortened to six seconds.
//!
//!     cargo run --example provide

use std::{sync::atomic::AtomicU64, time::Duration};

use anyhow::{Result, ensure};
use strew::{
    Config, Coverage, GetOptions, Key, Kind, PinOptions, PutOptions,
    republish::{Limits, Settings},
};
use strew_testnet::{Spec, Testnet};

const LIFETIME: Duration = Duration::from_secs(6);

fn shorten_lifetimes(_: usize, config: &mut Config) {
    config.max_lease = LIFETIME;
    config.republish = Settings {
        steady_state_min: Duration::from_secs(2),
        steady_state_max: Duration::from_secs(3),
        cold_start_max: Duration::from_secs(3),
        lookahead: Duration::from_secs(1),
        limits: Limits { lifetime: LIFETIME, ..Limits::default() },
        ..Settings::default()
    };
}

#[tokio::main]
async fn main() -> Result<()> {
    let net =
        Testnet::start_with(&Spec::real(40, 1), shorten_lifetimes, &AtomicU64::new(0)).await?;
    let (holder, reader) = (net.node(0), net.node(1));

    let [kept, withdrawn] = [b"kept", b"gone"].map(|name| Key::new(Kind::CONTENT, name));
    holder.provide([(kept, Coverage::whole()), (withdrawn, Coverage::whole())]).await?;
    let put = PutOptions { lease: LIFETIME, ..PutOptions::default() };
    let samples: Vec<_> = holder.put(["pinned", "left alone"], &put).await?.keys().collect();
    holder.pin([samples[0]], &PinOptions::default()).await?;
    holder.unprovide([withdrawn]);

    println!("waiting for longer than the lifetime of a record or a lease");
    tokio::time::sleep(LIFETIME + Duration::from_secs(3)).await;

    let providers = reader.find_providers([kept, withdrawn], None).await;
    println!("providers of the republished record: {}", providers[0].len());
    println!("providers of the withdrawn record: {}", providers[1].len());
    ensure!(providers[0].len() == 1 && providers[1].is_empty());

    let results = reader.get(samples, &GetOptions::default()).await?;
    println!("the pinned sample: {:?}\nthe other: {:?}", results[0], results[1]);
    ensure!(results[0].value().is_some() && results[1].value().is_none());
    Ok(())
}

#[test]
fn example_succeeds() -> Result<()> {
    main()
}
