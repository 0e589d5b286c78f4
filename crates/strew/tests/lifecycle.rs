//! Counts the tasks, files and threads of the process, so it is the only test of its binary.

#![cfg(target_os = "linux")]

use std::{fs, net::UdpSocket, time::Duration};

use strew::{BindConfig, Config, MAX_VALUE, Node};
use tokio::{runtime::Handle, time::sleep};

fn count_resources() -> [usize; 3] {
    let count_entries = |path| fs::read_dir(path).unwrap().count();
    let task_count = Handle::current().metrics().num_alive_tasks();
    [task_count, count_entries("/proc/self/fd"), count_entries("/proc/self/task")]
}

/// Starts ten nodes, and transfers a value that is large enough for uTP.
async fn start_network() -> Vec<Node> {
    let mut nodes = Vec::<Node>::new();
    for _ in 0..10 {
        let bind = BindConfig::new(["127.0.0.1:0".parse().unwrap()]);
        let bind = bind.with_bootnodes(nodes.first().map(Node::local));
        let node = Node::bind(bind, Config::default()).await.unwrap();
        node.joined().await;
        nodes.push(node);
    }
    let report = nodes[0].put([vec![7; MAX_VALUE]], &Default::default()).await.unwrap();
    let reader = nodes.iter().find(|node| node.usage().samples == 0).unwrap();
    assert!(reader.get(report.keys(), &Default::default()).await.unwrap()[0].value().is_some());
    nodes
}

#[test]
fn hundred_nodes_leave_no_task_socket_or_thread() {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // Idle threads of the blocking pool belong to the runtime, and would stay for 10 s.
    let runtime =
        builder.enable_all().thread_keep_alive(Duration::from_millis(10)).build().unwrap();
    runtime.block_on(async {
        let (expected, mut stopped_nodes, mut streams) =
            (count_resources(), Vec::new(), Vec::new());
        for round in 0..10 {
            let nodes = start_network().await;
            assert!(count_resources()[1] >= expected[1] + nodes.len());
            streams.extend(nodes.iter().map(Node::subscribe_events));
            // The nodes of the other rounds are only dropped.
            for node in nodes.into_iter().filter(|_| round % 2 == 0) {
                node.shutdown().await;
                UdpSocket::bind(node.get_listen_addresses()[0]).expect("the port is free");
                stopped_nodes.push(node);
            }
        }
        for _ in 0..3000 {
            if count_resources() != expected {
                sleep(Duration::from_millis(10)).await;
            }
        }
        assert_eq!(count_resources(), expected);
        for mut stream in streams {
            while stream.recv().await.is_some() {}
        }
    });
}
