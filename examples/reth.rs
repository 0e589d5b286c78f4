//! A host structured like reth: discv5 0.10 in a private `Arc` behind a wrapper, an event
//! stream that the host's own future polls, no packet filter, and an ENR with a fork id. strew shares
//! that `Discv5`.
//!
//!     cargo run --release --example reth

use std::{future::poll_fn, task::Poll};

use anyhow::{Result, ensure};
use strew::{Config, Node};

/// The host's side, which does not depend on strew.
mod host {
    use std::{
        net::{Ipv4Addr, UdpSocket},
        sync::Arc,
    };

    use anyhow::{Result, anyhow};
    use discv5_0_10::{ConfigBuilder, Discv5, Enr, Event, ListenConfig, enr::CombinedKey};
    use tokio::sync::mpsc::Receiver;

    pub(crate) struct Discovery {
        discv5: Arc<Discv5>,
        pub(crate) events: Receiver<Event>,
    }

    impl Discovery {
        pub(crate) async fn start(bootnode: Option<Enr>) -> Result<Self> {
            let (ip, key) = (Ipv4Addr::LOCALHOST, CombinedKey::generate_secp256k1());
            let port = UdpSocket::bind((ip, 0))?.local_addr()?.port();
            let fork_id = vec![vec![0x9f3d_2254_u64, 1_746_612_311]];
            let enr = Enr::builder()
                .ip4(ip)
                .udp4(port)
                .tcp4(30303)
                .add_value("eth", &fork_id)
                .build(&key)?;
            let config = ConfigBuilder::new(ListenConfig::Ipv4 { ip, port }).build();
            let mut discv5 = Discv5::new(enr, key, config).map_err(|error| anyhow!(error))?;
            discv5.start().await.map_err(|error| anyhow!("{error}"))?;
            bootnode.map(|enr| discv5.add_enr(enr)).transpose().map_err(|error| anyhow!(error))?;
            let events = discv5.event_stream().await.map_err(|error| anyhow!("{error}"))?;
            Ok(Self { discv5: Arc::new(discv5), events })
        }

        pub(crate) fn with_discv5<T>(&self, call: impl FnOnce(&Discv5) -> T) -> T {
            call(&self.discv5)
        }
    }
}

/// The complete integration. The spawned future stands for the host's own `poll`.
fn start_node(mut discovery: host::Discovery) -> Result<Node> {
    let (node, mut driver) =
        discovery.with_discv5(|discv5| Node::attach_borrowed(discv5, Config::default()))?;
    let handler = node.create_event_handler();
    tokio::spawn(poll_fn(move |cx| {
        while let Poll::Ready(Some(event)) = discovery.events.poll_recv(cx) {
            let _host_event = handler.handle_event(event);
        }
        discovery.with_discv5(|discv5| driver.poll(cx, discv5))
    }));
    Ok(node)
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut nodes = Vec::<Node>::new();
    for _ in 0..8 {
        let bootnode = nodes.first().and_then(|node| node.local().to_string().parse().ok());
        let node = start_node(host::Discovery::start(bootnode).await?)?;
        node.joined().await;
        nodes.push(node);
    }

    let expected = include_bytes!("reth.rs").repeat(100);
    let file = nodes[1].put_file(&expected[..], &Default::default()).await?;
    let mut actual = Vec::new();
    nodes[7].get_file(file.key, &mut actual, &Default::default()).await?;
    ensure!(actual == expected, "the retrieved file differs from the input");
    let holder_count = nodes.iter().filter(|node| node.usage().samples > 0).count();
    ensure!(holder_count == nodes.len(), "only {holder_count} hosts store samples");
    let enr_len = nodes[0].local().record().len();
    println!(
        "{} bytes went through {holder_count} hosts on discv5 0.10, with ENRs of {enr_len} B",
        file.len
    );
    Ok(())
}

#[test]
fn example_succeeds() -> Result<()> {
    main()
}
