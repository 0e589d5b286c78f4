//! Attaches strew to discv5 services that the host owns, puts a file through one of them and
//! reads it through another.
//!
//!     cargo run --example embed

mod common;

use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use common::start_discv5;
use discv5::Discv5;
use strew::{Config, GetOptions, Node, PutOptions};

/// The complete integration: attach a node to `discv5`, and pass it the event stream.
async fn attach_node(discv5: Arc<Discv5>) -> Result<Node> {
    let mut events = discv5.event_stream().await.map_err(|error| anyhow!("{error}"))?;
    let node = Node::attach(discv5, Config::default())?;
    let handler = node.create_event_handler();
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            // `handle_event` returns the events that are not for strew, which the host handles.
            let _unhandled_event = handler.handle_event(event);
        }
    });
    Ok(node)
}

#[tokio::main]
async fn main() -> Result<()> {
    let first = start_discv5(None, |_| ()).await?;
    let mut nodes = vec![attach_node(first.clone()).await?];
    for _ in 0..7 {
        let node = attach_node(start_discv5(Some(first.local_enr()), |_| ()).await?).await?;
        node.joined().await;
        nodes.push(node);
    }

    let text = include_bytes!("embed.rs");
    let file = nodes[1].put_file(&text[..], &PutOptions::default()).await?;
    println!("put {} bytes as {}, in {} copies of samples", file.len, file.key, file.copies);

    let mut read = Vec::new();
    nodes[7].get_file(file.key, &mut read, &GetOptions::default()).await?;
    ensure!(read == text, "the retrieved file differs from the input");
    println!("read it back on another node");
    Ok(())
}

#[test]
fn example_succeeds() -> Result<()> {
    main()
}
