//! Assembles discv5, a node, its store and the RPC server.

use std::{
    fmt, fs,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use strew::{Admission, Config, Crowding, Kind, Node, Peer, Reachability};
use tokio::time::{MissedTickBehavior, interval};

use crate::{
    disk::{DiskError, DiskStore},
    error::Error,
    identity,
    kind_name::KindName,
    rpc,
    saved::{self, VerifiedAddress},
    sequence::SequenceFile,
    settings::{Settings, read_token},
    sockets::build_bind_config,
};

const PEER_SAVE_INTERVAL: Duration = Duration::from_secs(1);
const RECORD_SAVE_INTERVAL: Duration = Duration::from_secs(60);

/// Applies while no peer is saved, since after a crash the node would depend on its bootnode.
const FIRST_PEER_SAVE_INTERVAL: Duration = Duration::from_millis(50);

/// A running node.
pub struct Daemon {
    node: Node,
    server: rpc::Server,
    store: Arc<DiskStore>,
    database: PathBuf,
    peers: Vec<Peer>,
    address: Option<VerifiedAddress>,
    sequence_file: SequenceFile,
}

impl fmt::Debug for Daemon {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Daemon")
            .field("node", &self.node)
            .field("server", &self.server)
            .finish_non_exhaustive()
    }
}

impl Daemon {
    /// Opens the data directory, binds the sockets and starts to join.
    pub async fn start(settings: Settings) -> Result<Self, Error> {
        let settings = settings.merge_config_file()?;
        let token = settings.rpc_token_file.as_deref().map(read_token).transpose()?;
        let access = rpc::Access::new(
            settings.rpc.unwrap_or(rpc::DEFAULT_ADDRESS),
            token,
            &settings.rpc_host,
        )?;
        let (directory, denied) =
            (settings.resolve_data_directory()?, Arc::new(settings.load_denied_keys()?));
        let bind = build_bind_config(&settings)?;

        // No file is created before this point, so invalid settings leave none behind.
        fs::create_dir_all(&directory).map_err(|error| Error::File(directory.clone(), error))?;
        if settings.accepts_kind(KindName::Cell) {
            strew_das::preload_setup();
        }
        let (database, old_database) = (directory.join("store"), directory.join("strew.redb"));
        let wrap_error = |error| Error::Database(database.clone(), error);
        // The database's lock protects the whole directory, so it is opened first.
        let store = DiskStore::migrate_and_open(&old_database, &database, settings.get_capacity())
            .map_err(wrap_error)?;
        let store = Arc::new(store.with_denied_keys(denied.clone()));
        let key = identity::load_key(&directory)?;
        let (sequence_file, sequence_number) = SequenceFile::open(&directory, SystemTime::now())?;
        let peers = saved::load_peers(&store).map_err(wrap_error)?;
        let records = saved::load_records(&store).map_err(wrap_error)?;
        let address = saved::load_address(&store).map_err(wrap_error)?;

        let saved_peers = Vec::from_iter(peers.iter().filter(|peer| bind.can_reach(peer)).cloned());
        let mut bind = bind
            .with_secret_key(key)
            .with_sequence_number(sequence_number)
            .with_bootnodes(saved_peers);
        if let Some(address) = address {
            bind = bind.with_last_address(address.get_address(), address.local_port);
        }

        let (mut kinds, refused) =
            (Vec::from_iter(settings.accept.iter().copied().map(Kind::from)), denied.clone());
        kinds.extend(kinds.contains(&strew_das::CELL).then_some(strew_das::SEGMENT));
        let has_rules = !kinds.is_empty() || !denied.is_empty();
        let admit = move |sample: &Admission| {
            (kinds.is_empty() || kinds.contains(&sample.kind)) && !refused.contains(&sample.key)
        };
        let mut config = Config {
            network: settings.network.unwrap_or(0),
            family: settings.family,
            client_only: settings.client_only,
            crowding: settings
                .peers_per_ip
                .map(|n| usize::from(n.get()))
                .map(|n| Crowding { per_address: n, per_subnet: 4 * n })
                .unwrap_or_default(),
            max_upload_rate: settings.max_upload_rate,
            max_download_rate: settings.max_download_rate,
            store: store.clone(),
            admit: has_rules.then(|| Arc::new(admit) as _),
            records,
            ..Config::default()
        };
        config.max_lease = settings.max_lease.unwrap_or(config.max_lease);
        rpc::add_validators(&mut config);
        let node = Node::bind(bind, config).await?;
        // `run` reports a failure of the store.
        _ = node.unpin(Vec::from_iter(denied.iter().copied())).await;

        let api = rpc::Api::new(node.clone()).with_denied_keys(denied).with_store(store.clone());
        let server = rpc::Server::start(api, access).await?;
        Ok(Self { node, server, store, database, peers, address, sequence_file })
    }

    /// The node. Its provided keys are saved only if they are set through the RPC.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The address of the RPC server.
    pub fn get_rpc_address(&self) -> SocketAddr {
        self.server.get_address()
    }

    /// Runs until `stop` resolves or the database fails, then saves and closes it.
    pub async fn run_until_shutdown(mut self, stop: impl Future<Output = ()>) -> Result<(), Error> {
        let (store, database) = (self.store.clone(), self.database.clone());
        let failure = tokio::select! {
            () = stop => None,
            error = store.wait_for_failure() => Some(Error::Database(database, error)),
            error = self.save_state_periodically() => Some(error),
        };
        self.server.stop();
        self.node.shutdown().await;
        let saved = async {
            self.save_contacts().await?;
            saved::save_records(&store, &self.node).await?.then_some(()).ok_or(DiskError::DiskFull)
        };
        let result = saved.await.and(store.close().await);
        failure.map_or(result.map_err(|error| Error::Database(self.database, error)), Err)
    }

    /// Saves the peers and the node's own address, if they have changed.
    async fn save_contacts(&mut self) -> Result<(), DiskError> {
        let address = match self.node.get_reachability() {
            Reachability::Reachable(address) => {
                let mut bound = self.node.get_listen_addresses().iter();
                let bound = bound.find(|bound| bound.is_ipv6() == address.is_ipv6());
                bound.map(|bound| VerifiedAddress::new(address, bound.port()))
            }
            Reachability::Unreachable(_) => None,
            _ => self.address,
        };
        if std::mem::replace(&mut self.address, address) != address {
            saved::save_address(&self.store, address).await?;
        }
        saved::save_peers(&self.store, &self.node, &mut self.peers).await
    }

    async fn save_state_periodically(&mut self) -> Error {
        let [mut peers, mut records] = [PEER_SAVE_INTERVAL, RECORD_SAVE_INTERVAL].map(interval);
        peers.set_missed_tick_behavior(MissedTickBehavior::Delay);
        records.set_missed_tick_behavior(MissedTickBehavior::Delay);
        records.reset();
        loop {
            if self.peers.is_empty() {
                peers.reset_after(FIRST_PEER_SAVE_INTERVAL);
            }
            let saved = tokio::select! {
                _ = peers.tick() => self.save_contacts().await,
                _ = records.tick() => saved::save_records(&self.store, &self.node).await.map(drop),
            };
            if let Err(error) = saved {
                return Error::Database(self.database.clone(), error);
            }
            if let Err(error) = self.sequence_file.reserve_above(self.node.local().seq()) {
                return error;
            }
        }
    }
}
