//! A host structured like trin: a private discv5 0.9 held by value, a task that reads its events,
//! its own peer table, and its own content keys. It exchanges samples with nodes on discv5 0.12.
//!
//!     cargo run --example trin

use std::{
    borrow::Cow,
    net::{Ipv4Addr, UdpSocket},
    sync::{Arc, atomic::AtomicU64},
};

use anyhow::{Result, anyhow, ensure};
use discv5_0_9::{ConfigBuilder, Discv5, Enr, ListenConfig, enr::CombinedKey};
use sha2::{Digest, Sha256};
use strew::{
    Bytes, Config, GetOptions, Key, Kind, Node, PutOptions, Validator, Validity, async_trait,
};
use strew_testnet::{Spec, Testnet};

async fn start_discv5() -> Result<Discv5> {
    let (ip, key) = (Ipv4Addr::LOCALHOST, CombinedKey::generate_secp256k1());
    let port = UdpSocket::bind((ip, 0))?.local_addr()?.port();
    let config = ConfigBuilder::new(ListenConfig::Ipv4 { ip, port }).disable_enr_update().build();
    let enr = Enr::builder().ip4(ip).udp4(port).build(&key)?;
    let mut discv5 = Discv5::new(enr, key, config).map_err(|error| anyhow!(error))?;
    discv5.start().await.map_err(|error| anyhow!("{error}"))?;
    Ok(discv5)
}

/// The complete integration. The task stands for the one in which the host reads its events.
async fn start_node(discv5: Discv5, config: Config) -> Result<Node> {
    let mut events = discv5.event_stream().await.map_err(|error| anyhow!("{error}"))?;
    let (node, mut driver) = Node::attach_borrowed(&discv5, config)?;
    let handler = node.create_event_handler();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                Some(event) = events.recv() => drop(handler.handle_event(event)),
                () = driver.run_calls(&discv5) => break,
            }
        }
    });
    Ok(node)
}

/// A value is the host's content key, a selector and a block hash, and then the block's header.
struct HeaderValidator;

const HEADERS: Kind = Kind(0x50);

fn compute_content_key(header: &[u8]) -> Vec<u8> {
    [&[0x00], &Sha256::digest(header)[..]].concat()
}

#[async_trait]
impl Validator for HeaderValidator {
    fn kind(&self) -> Kind {
        HEADERS
    }

    fn name<'a>(&self, value: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        value.get(..33).map(Cow::from)
    }

    async fn verify(&self, values: &[Bytes]) -> Vec<Validity> {
        let is_valid = |value: &Bytes| compute_content_key(&value[33..]) == value[..33];
        values
            .iter()
            .map(|value| if is_valid(value) { Validity::Valid } else { Validity::Invalid })
            .collect()
    }
}

/// Puts headers through one node, and reads them through another by their content keys.
async fn exchange_headers(from: &Node, to: &Node, numbers: std::ops::Range<u8>) -> Result<()> {
    let headers: Vec<_> = numbers.map(|number| vec![number; 500]).collect();
    let values: Vec<_> = headers
        .iter()
        .map(|header| [compute_content_key(header), header.clone()].concat())
        .collect();
    from.put(values.clone(), &PutOptions { kind: HEADERS, ..PutOptions::default() }).await?;
    let keys = headers.iter().map(|header| Key::new(HEADERS, &compute_content_key(header)));
    let results = to.get(keys, &GetOptions { kind: HEADERS, ..GetOptions::default() }).await?;
    ensure!(
        results
            .iter()
            .zip(&values)
            .all(|(result, value)| result.value().is_some_and(|actual| actual == value)),
        "a header is missing"
    );
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let add_headers = |_, config: &mut Config| config.validators.push(Arc::new(HeaderValidator));
    let net = Testnet::start_with(&Spec::real(8, 1), add_headers, &AtomicU64::new(0)).await?;

    let config = Config {
        discovery: false,
        validators: vec![Arc::new(HeaderValidator)],
        ..Config::default()
    };
    let node = start_node(start_discv5().await?, config).await?;

    // The host's own overlay has discovered these peers.
    node.add_peers(net.hosts().iter().map(|host| host.record().clone()));
    node.refresh().await;

    exchange_headers(&net.node(0), &node, 0..100).await?;
    let stored_count = node.usage().samples;
    ensure!(stored_count > 0, "the host on 0.9.1 was sent nothing to store");
    exchange_headers(&node, &net.node(1), 100..200).await?;
    println!(
        "100 headers went each way between discv5 0.9.1 and 0.12; the host was given {stored_count} to store"
    );
    Ok(())
}

#[test]
fn example_succeeds() -> Result<()> {
    main()
}
