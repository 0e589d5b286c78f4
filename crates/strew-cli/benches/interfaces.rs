//! Times the RPC and the commands against the real binary: on 100 nodes in memory, and on five node
//! processes that share a disk. Each figure is the median of three runs on new data.
//!
//!     cargo bench --bench interfaces

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/cli/harness.rs"]
mod harness;

use std::{cell::Cell, fs, path::Path, time::Instant};

use futures::{StreamExt, stream};
use harness::{
    Process, build_command, call_node, expect_stdout, generate_bytes, parse_json_output,
};
use strew::{FILE_CHUNK, Key, file_samples};
use strew_das::BLOB_BYTES;
use strew_node::{
    Hex, Text,
    rpc::{Client, GetResult, Options, StrewClient, connect},
};

/// The length of a range read.
const RANGE_BYTES: usize = 100_000;

/// The node that puts, and the node that reads.
struct Network<'a> {
    nodes: usize,
    urls: [&'a str; 2],
    clients: [Client; 2],
    directory: &'a Path,
    seed: Cell<u64>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let directory = tempfile::tempdir().unwrap();
    let testnet = Process::start_testnet(100);
    println!("100 nodes in memory");
    Network::new(
        100,
        ["/rpc/0", "/rpc/1"].map(|index| testnet.get_startup_field(index)),
        directory.path(),
    )
    .run_benchmarks()
    .await;
    drop(testnet);

    let mut nodes = vec![Process::start_node(&directory.path().join("0"), "")];
    let bootnode = format!("--bootnode {}", nodes[0].get_startup_field("/enr"));
    nodes.extend(
        (1..5).map(|n| Process::start_node(&directory.path().join(n.to_string()), &bootnode)),
    );
    nodes.iter().for_each(|node| node.wait_for_peers(4));
    println!("\n5 nodes on disk");
    Network::new(5, [0, 1].map(|index| nodes[index].get_startup_field("/rpc")), directory.path())
        .run_benchmarks()
        .await;
}

async fn measure_time<T>(work: impl Future<Output = T>) -> (T, f64) {
    let start = Instant::now();
    (work.await, start.elapsed().as_secs_f64() * 1e3)
}

/// Prints the medians of the steps of `run`.
async fn print_row<const N: usize>(name: &str, steps: [&str; N], run: impl AsyncFn() -> [f64; N]) {
    let runs = [run().await, run().await, run().await];
    print!("{name:34}");
    for (index, step) in steps.iter().enumerate() {
        let mut times = runs.map(|run| run[index]);
        times.sort_by(f64::total_cmp);
        print!("  {step} {:.1} ms", times[1]);
    }
    println!();
}

impl<'a> Network<'a> {
    fn new(nodes: usize, urls: [&'a str; 2], directory: &'a Path) -> Self {
        let clients = urls.map(|url| connect(url, None).unwrap());
        Self { nodes, urls, clients, directory, seed: Cell::new(0) }
    }

    async fn run_benchmarks(&self) {
        let steps = ["floor", "put", "get"];
        for (count, size, calls, pin) in [
            (1, 1, 1, false),
            (2000, 1000, 1, false),
            (20_000, 1000, 1, false),
            (2000, 1000, 2000, false),
            (20, 1 << 20, 1, false),
            (2000, 1000, 1, true),
        ] {
            let name =
                format!("{count} × {size} B, {calls} calls{}", if pin { ", pinned" } else { "" });
            print_row(&name, steps, async || self.measure_samples(count, size, calls, pin).await)
                .await;
        }
        for len in [1, 10_000_000, 100_000_000] {
            let steps = ["floor", "put", "get", "range", "check", "repair"];
            print_row(&format!("a file of {len} B"), steps, async || self.measure_file(len).await)
                .await;
        }
        print_row("a blob", ["put", "sample", "get"], async || self.measure_blob().await).await;
        for count in [2, 21] {
            let (name, steps) = (format!("a block of {count} blobs"), ["put", "sample", "get"]);
            print_row(&name, steps, async || self.measure_block(count).await).await;
        }
        for (count, prefix) in [(10, 0), (1000, 0), (1000, 28)] {
            let name = format!("{count} keys that share {prefix} B");
            let steps = ["get", "findProviders", "provide", "unprovide"];
            print_row(&name, steps, async || self.measure_absent_keys(count, prefix).await).await;
        }
    }

    fn generate_values(&self, count: usize, size: usize) -> Vec<Hex> {
        let seed = self.seed.replace(self.seed.get() + 1);
        strew_testnet::samples(count, size, seed)
            .into_iter()
            .map(|value| Hex(value.into()))
            .collect()
    }

    /// The `put.floor_ms` of three replicas, in a network of the same size whose connections are open.
    fn measure_baseline(&self, count: u64, size: usize) -> f64 {
        let options = format!("--nodes {} --samples {count} --size {size}", self.nodes);
        let run =
            build_command(&format!("testnet run --json --warm --sample 1 {options}")).output();
        parse_json_output(&run.unwrap())["put"]["floor_ms"].as_f64().unwrap()
    }

    /// Up to 64 calls are in flight at a time.
    async fn measure_samples(
        &self,
        count: usize,
        size: usize,
        calls: usize,
        pin: bool,
    ) -> [f64; 3] {
        let (values, [writer, reader]) = (self.generate_values(count, size), &self.clients);
        let options = Some(Options { pin, ..Options::default() });
        let batches = Vec::from_iter(values.chunks(count / calls).map(<[_]>::to_vec));
        let puts =
            stream::iter(batches).map(async |values| writer.put(values, options).await.unwrap());
        let (put_results, put) = measure_time(puts.buffered(64).collect::<Vec<_>>()).await;
        let keys = Vec::from_iter(put_results.iter().flatten().filter_map(|sample| sample.key));
        let gets = stream::iter(keys.chunks(count / calls))
            .map(async |keys| reader.get(keys.to_vec(), None).await.unwrap());
        let (get_results, get) = measure_time(gets.buffered(64).concat()).await;
        assert!(get_results.into_iter().eq(values.into_iter().map(GetResult::Found)));
        writer.unpin(keys).await.unwrap();
        [self.measure_baseline(count as u64, size), put, get]
    }

    async fn measure_command(&self, node: usize, arguments: String) -> (String, f64) {
        measure_time(async { expect_stdout(call_node(self.urls[node], &arguments, b"")) }).await
    }

    async fn measure_file(&self, len: usize) -> [f64; 6] {
        let [source, target] = ["source", "target"].map(|name| self.directory.join(name));
        let Hex(bytes) = self.generate_values(1, len).remove(0);
        fs::write(&source, &bytes).unwrap();
        let (key, put) = self.measure_command(0, format!("put {}", source.display())).await;
        let (_, get) = self.measure_command(1, format!("get {key} -o {}", target.display())).await;
        assert!(fs::read(&target).unwrap() == bytes);
        let (offset, length) = (len / 2, len.div_ceil(2).min(RANGE_BYTES));
        let arguments =
            format!("get {key} --offset {offset} --length {length} -o {}", target.display());
        let (_, range) = self.measure_command(1, arguments).await;
        assert!(fs::read(target).unwrap() == bytes[offset..][..length]);
        let (_, check) = self.measure_command(1, format!("check {key}")).await;
        let (_, repair) = self.measure_command(1, format!("check {key} --repair")).await;
        let floor = self.measure_baseline(file_samples(len as u64), len.min(FILE_CHUNK));
        [floor, put, get, range, check, repair]
    }

    fn write_blob(&self, path: &Path) {
        let mut blob =
            Vec::from(generate_bytes(BLOB_BYTES, self.seed.replace(self.seed.get() + 1)));
        blob.iter_mut().step_by(32).for_each(|first| *first = 0);
        fs::write(path, &blob).unwrap();
    }

    /// Sampling a block subscribes to its segments.
    async fn measure_block(&self, blob_count: usize) -> [f64; 3] {
        let sources = Vec::from_iter(
            (0..blob_count).map(|index| self.directory.join(format!("blob{index}"))),
        );
        sources.iter().for_each(|source| self.write_blob(source));
        let paths =
            Vec::from_iter(sources.iter().map(|source| source.display().to_string())).join(" ");
        let (output, put) = self.measure_command(0, format!("blob put-block {paths}")).await;
        let (commitments, hashes): (Vec<_>, Vec<_>) =
            output.lines().filter_map(|line| line.split_once("  ")).unzip();
        let (block, target) = (commitments.join(","), self.directory.join("target"));
        let (_, sample) =
            self.measure_command(1, format!("blob sample-block --block {block}")).await;
        let arguments =
            format!("blob get-by-hash {} --block {block} -o {}", hashes[0], target.display());
        let (_, get) = self.measure_command(1, arguments).await;
        assert!(fs::read(target).unwrap() == fs::read(&sources[0]).unwrap());
        [put, sample, get]
    }

    async fn measure_blob(&self) -> [f64; 3] {
        let [source, target] = ["source", "target"].map(|name| self.directory.join(name));
        self.write_blob(&source);
        let (blob, put) = self.measure_command(0, format!("blob put {}", source.display())).await;
        let (_, sample) = self.measure_command(1, format!("blob sample {blob}")).await;
        let (_, get) =
            self.measure_command(1, format!("blob get {blob} -o {}", target.display())).await;
        assert!(fs::read(target).unwrap() == fs::read(source).unwrap());
        [put, sample, get]
    }

    /// Keys that no node stores, whose first `prefix` bytes are the same.
    async fn measure_absent_keys(&self, count: usize, prefix: usize) -> [f64; 4] {
        let key = |Hex(bytes): Hex| {
            Text(Key(std::array::from_fn(|index| if index < prefix { 7 } else { bytes[index] })))
        };
        let (keys, [writer, reader]) =
            (Vec::from_iter(self.generate_values(count, 32).into_iter().map(key)), &self.clients);
        let (get_results, get) = measure_time(reader.get(keys.clone(), None)).await;
        assert!(get_results.unwrap().iter().all(|result| *result == GetResult::NotThere));
        let (found, find) = measure_time(reader.find_providers(keys.clone(), None)).await;
        assert!(found.unwrap().iter().all(Vec::is_empty));
        let (provided, provide) = measure_time(writer.provide(keys.clone(), None)).await;
        let (withdrawn, unprovide) = measure_time(writer.unprovide(keys)).await;
        provided.and(withdrawn).unwrap();
        [get, find, provide, unprovide]
    }
}
