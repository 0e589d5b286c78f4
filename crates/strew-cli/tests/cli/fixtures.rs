//! A server inside the test's process, whose clock the test controls, and commands as child processes.

use std::{
    net::Ipv4Addr,
    process::{Child, Command, Output, Stdio},
    time::Duration,
};

use jsonrpsee::{
    core::{client::ClientT, params::ArrayParams},
    rpc_params,
};
use serde_json::Value;
use strew::{Bytes, Key, PutOptions};
use strew_node::rpc::{self, Access, Api, Client, ClientError, Server};
use strew_testnet::{Spec, Testnet};
use tokio::{task::spawn_blocking, time};

use crate::harness::{build_command, wait_until};

/// Four simulated nodes, the first of which serves RPC on loopback.
pub(crate) struct TestServer {
    pub(crate) network: Testnet,
    pub(crate) address: String,
    _server: Server,
}

impl TestServer {
    pub(crate) async fn start() -> Self {
        let network = Testnet::start(&Spec::simulated(4, 1)).await.unwrap();
        let access = Access::new((Ipv4Addr::LOCALHOST, 0).into(), None, &[]).unwrap();
        let server = Server::start(Api::new(network.node(0)), access).await.unwrap();
        Self { network, address: server.get_address().to_string(), _server: server }
    }

    pub(crate) fn connect(&self) -> Client {
        rpc::connect(&format!("http://{}", self.address), None).unwrap()
    }

    pub(crate) fn build_command(&self, arguments: &str) -> Command {
        build_command(&format!("{arguments} --rpc {}", self.address))
    }

    pub(crate) async fn put_file(&self, file: &Bytes) -> Key {
        let options = PutOptions { replicas: 1.try_into().unwrap(), ..PutOptions::default() };
        self.network.node(0).put_file(&file[..], &options).await.unwrap().key
    }

    /// Calls a method by its name, on a new connection.
    pub(crate) async fn call(&self, method: &str, values: Value) -> Result<Value, ClientError> {
        let mut params: ArrayParams = rpc_params![];
        values.as_array().unwrap().iter().for_each(|value| params.insert(value).unwrap());
        self.connect().request(&format!("strew_{method}"), params).await
    }
}

/// Runs the runtime for `seconds` of virtual time.
pub(crate) async fn advance_clock(seconds: u64) {
    for _ in 0..seconds {
        time::pause();
        time::sleep(Duration::from_secs(1)).await;
        time::resume();
        // In real time, so that other processes and the loopback interface make progress.
        time::sleep(Duration::from_millis(1)).await;
    }
}

/// A command with piped output, which is killed when dropped.
pub(crate) struct RunningCommand(Option<Child>);

impl RunningCommand {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        Self(Some(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    pub(crate) fn get_child(&mut self) -> &mut Child {
        self.0.as_mut().unwrap()
    }

    /// Waits for the exit. The unread output must fit in the pipes.
    pub(crate) async fn wait_for_output(mut self) -> Output {
        let wait = move || {
            wait_until(|| self.get_child().try_wait().unwrap().is_some());
            self.0.take().unwrap().wait_with_output().unwrap()
        };
        spawn_blocking(wait).await.unwrap()
    }
}

impl Drop for RunningCommand {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            _ = child.kill();
            _ = child.wait();
        }
    }
}

pub(crate) async fn run_command(command: &mut Command) -> Output {
    RunningCommand::spawn(command).wait_for_output().await
}

/// Runs `script` in `sh`, with the program and arguments of `command` as `"$@"`.
pub(crate) fn wrap_in_shell(script: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", script, "sh"]).arg(command.get_program()).args(command.get_args());
    shell
}
