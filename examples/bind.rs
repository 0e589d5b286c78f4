//! Starts nodes on ports of their own, puts a file through one and reads it through another. One
//! node reports what it stores.
//!
//!     cargo run --release --example bind

use anyhow::{Result, ensure};
use futures::StreamExt;
use strew::{BindConfig, Config, Node, NodeEvent, Peer};

/// The complete integration.
async fn start_node(bootnode: Option<Peer>) -> Result<Node> {
    let bind = BindConfig::new(["127.0.0.1:0".parse()?]).with_bootnodes(bootnode);
    let node = Node::bind(bind, Config::default()).await?;
    node.joined().await;
    Ok(node)
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut nodes = vec![start_node(None).await?];
    for _ in 0..7 {
        nodes.push(start_node(Some(nodes[0].local())).await?);
    }
    let events = nodes[0].subscribe_events();

    let expected = include_bytes!("bind.rs").repeat(100);
    let file = nodes[1].put_file(&expected[..], &Default::default()).await?;
    let mut actual = Vec::new();
    nodes[7].get_file(file.key, &mut actual, &Default::default()).await?;
    ensure!(actual == expected, "the retrieved file differs from the input");
    println!("put {} bytes as {}, and read them on another node", file.len, file.key);

    for node in &nodes {
        node.shutdown().await;
    }
    let count_keys = |event| match event {
        NodeEvent::Stored { keys, .. } => keys.len(),
        _ => 0,
    };
    let stored_count: usize = events.map(count_keys).collect::<Vec<_>>().await.iter().sum();
    ensure!(stored_count > 0, "the first node has reported no stored sample");
    println!("the first node has stored {stored_count} samples");
    Ok(())
}

#[test]
fn example_succeeds() -> Result<()> {
    main()
}
