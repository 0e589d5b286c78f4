//! `pins`, `peers` and `status`.

use indicatif::{DecimalBytes, HumanCount};
use strew::wire::clock::from_unix;
use strew_node::rpc::{PeerInfo, PinInfo, StrewClient};

use super::session::Session;

pub(super) async fn list_pins(session: &Session) -> anyhow::Result<()> {
    let pins = session.client.pins().await?;
    let format_line = |pin: &PinInfo| {
        let until = pin
            .until
            .map(|until| format!("  until {}", humantime::format_rfc3339(from_unix(until))));
        format!("{}  {} samples{}", pin.key.0, pin.samples, until.unwrap_or_default())
    };
    session.print_result(&pins, pins.iter().map(format_line))
}

pub(super) async fn list_peers(session: &Session) -> anyhow::Result<()> {
    let peers = session.client.peers().await?;
    let format_line = |peer: &PeerInfo| {
        let state = if peer.open {
            "connected"
        } else if peer.alive {
            "alive"
        } else {
            "heard of"
        };
        format!(
            "{}  {state:9}  {}",
            peer.node_id.0,
            peer.address.map(|a| a.to_string()).unwrap_or_default()
        )
    };
    session.print_result(&peers, peers.iter().map(format_line))
}

pub(super) async fn print_status(session: &Session) -> anyhow::Result<()> {
    let info = session.client.node_info().await?;
    let (bytes, capacity) = (DecimalBytes(info.bytes), DecimalBytes(info.capacity));
    let lines = [
        format!("node     {}", info.node_id.0),
        format!("enr      {}", info.enr.0),
        format!("version  {}", info.version),
        format!("address  {}", info.reachability.message),
        format!("peers    {}", info.peers),
        format!("pins     {}", info.pins),
        format!("store    {} samples, {bytes} of {capacity}", HumanCount(info.samples)),
    ];
    session.print_result(&info, lines)
}
