//! One `libp2p-gossipsub` node, which verifies each column before it forwards it.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use libp2p_core::Transport;
use libp2p_gossipsub::{
    AllowAllSubscriptionFilter, Behaviour, ConfigBuilder, Event, IdentTopic, IdentityTransform,
    MessageAcceptance, MessageAuthenticity, MessageId, ValidationMode,
};
use libp2p_swarm::{Swarm, SwarmEvent};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::transport::{ModelTransport, build_address};
use crate::slot::settings::GossipSettings;

/// The sidecars are random, so their first bytes identify them as well as their hash does.
const MESSAGE_ID_SIZE: usize = 20;
const MAX_MESSAGE_SIZE: usize = 10 << 20;

/// tokio rounds a sleep up to a whole millisecond.
const HALF_TICK: Duration = Duration::from_micros(500);

pub(super) type GossipSwarm = Swarm<Behaviour<IdentityTransform, AllowAllSubscriptionFilter>>;
pub(super) type Command = Box<dyn FnOnce(&mut GossipSwarm) + Send>;

/// What the nodes share with the experiment.
pub(super) struct SlotState {
    pub(super) verification_time: Duration,
    pub(super) header_time: OnceLock<Instant>,
    /// For each peer, its verified columns and the time of the last.
    pub(super) progress: Mutex<Vec<(usize, Option<Instant>)>>,
    pub(super) dropped_message_count: Mutex<usize>,
}

pub(super) fn build_topic(column: u8) -> IdentTopic {
    IdentTopic::new(format!("/eth2/00000000/data_column_sidecar_{column}/ssz_snappy"))
}

/// The library has real timers, so its durations are multiplied by `time_scale`. `phase` is the share
/// of a heartbeat by which the node's first is delayed.
pub(super) fn build_config(settings: GossipSettings, time_scale: f64, phase: f64) -> ConfigBuilder {
    let scale_seconds = |seconds: f64| Duration::from_secs_f64(seconds * time_scale);
    let ([degree, low, high, lazy, history], heartbeat) = match settings {
        GossipSettings::Lighthouse => ([5, 3, 10, 3, 12], 1.0),
        GossipSettings::Spec => ([8, 6, 12, 6, 6], 0.7),
    };
    let mut config = ConfigBuilder::default();
    config
        .mesh_n(degree)
        .mesh_n_low(low)
        .mesh_n_high(high)
        .gossip_lazy(lazy)
        .history_length(history)
        .history_gossip(3)
        .heartbeat_interval(scale_seconds(heartbeat))
        .heartbeat_initial_delay(scale_seconds(heartbeat * phase))
        .publish_queue_duration(scale_seconds(5.0))
        .forward_queue_duration(scale_seconds(1.0))
        .iwant_followup_time(scale_seconds(3.0))
        .prune_backoff(scale_seconds(60.0))
        .fanout_ttl(scale_seconds(60.0))
        .duplicate_cache_time(scale_seconds(768.0))
        .flood_publish(false)
        .idontwant_on_publish(true)
        .max_transmit_size(MAX_MESSAGE_SIZE)
        .validate_messages()
        .validation_mode(ValidationMode::Anonymous)
        .message_id_fn(|message| MessageId::new(&message.data[..MESSAGE_ID_SIZE]));
    config
}

pub(super) fn create_swarm(
    transport: ModelTransport,
    config: &ConfigBuilder,
    columns: &[u8],
) -> GossipSwarm {
    let config = config.build().expect("the settings are constant");
    let (privacy, filter) = (MessageAuthenticity::Anonymous, AllowAllSubscriptionFilter {});
    let mut behaviour = Behaviour::new_with_subscription_filter(privacy, config, filter)
        .expect("the validation mode is anonymous");
    for column in columns {
        behaviour.subscribe(&build_topic(*column)).expect("the filter allows every topic");
    }
    let config = libp2p_swarm::Config::with_tokio_executor()
        .with_idle_connection_timeout(Duration::from_hours(24));
    let id = transport.get_peer_id();
    let mut swarm = Swarm::new(transport.boxed(), behaviour, id, config);
    swarm.listen_on(build_address(0)).expect("the transport takes any address");
    swarm
}

pub(super) async fn run_node(
    index: usize,
    mut swarm: GossipSwarm,
    mut commands: mpsc::UnboundedReceiver<Command>,
    state: Arc<SlotState>,
) {
    let (mut verifications, mut busy_until) = (FuturesUnordered::new(), Instant::now());
    loop {
        tokio::select! {
            biased;
            Some((id, source)) = verifications.next() => {
                swarm.behaviour_mut().report_message_validation_result(&id, &source, MessageAcceptance::Accept);
                let (count, time) = &mut state.progress.lock()[index];
                (*count, *time) = (*count + 1, Some(Instant::now()));
            }
            Some(command) = commands.recv() => command(&mut swarm),
            event = swarm.select_next_some() => match event {
                SwarmEvent::Behaviour(Event::Message { propagation_source, message_id, .. }) => {
                    let start = state.header_time.get().map_or(busy_until, |time| busy_until.max(*time));
                    let end = start.max(Instant::now()) + state.verification_time;
                    busy_until = end;
                    verifications.push(async move {
                        sleep_until(end - HALF_TICK).await;
                        (message_id, propagation_source)
                    });
                }
                SwarmEvent::Behaviour(Event::SlowPeer { failed_messages, .. }) => {
                    *state.dropped_message_count.lock() += failed_messages.priority + failed_messages.non_priority;
                }
                _ => {}
            },
        }
    }
}
