//! Tests of the quotas under floods from many ids and addresses.

use std::time::Duration;

use strew_wire::{Key, Kind, NodeId, clock::from_unix};

use super::*;
use crate::{store::interface::Usage, types::limits::Budgets};

const MIB: usize = 1 << 20;

fn register_sender(quotas: &mut TrafficQuotas, number: usize, ip: [u8; 4]) -> NodeId {
    let id = NodeId(Key::new(Kind::CONTENT, &number.to_le_bytes()).0);
    quotas.note_address(id, ip.into(), None);
    id
}

/// Returns the MiB admitted from `count` flooding senders in 100 s. Asserts that a low-rate
/// sender is always served.
fn simulate_flood(count: usize, ip: impl Fn(usize) -> [u8; 4]) -> usize {
    let mut quotas = TrafficQuotas::new(Budgets::default());
    let honest = register_sender(&mut quotas, count, [192, 0, 2, 1]);
    let flooders =
        Vec::from_iter((0..count).map(|number| register_sender(&mut quotas, number, ip(number))));
    let mut served = 0;
    for tenth in 0..1000 {
        let now = from_unix(1000) + Duration::from_millis(100 * tenth);
        let turns = flooders.iter().cycle().skip(tenth as usize).take(1000);
        served += turns.filter(|from| quotas.admit_request(**from, MIB / 16, now).is_ok()).count();
        assert_eq!(quotas.admit_request(honest, 1200, now), Ok(()));
    }
    served / 16
}

#[test]
fn flood_is_limited_to_budget_and_low_rate_sender_is_served() {
    let is_about = |served: usize, budget: usize| (budget - 10..=budget + 10).contains(&served);
    assert!(is_about(simulate_flood(1, |_| [203, 0, 113, 1]), 256 + 1600));
    assert!(is_about(simulate_flood(20, |_| [203, 0, 113, 1]), 320 + 2400));
    assert!(is_about(simulate_flood(500, |n| [203, 0, n as u8, (n >> 8) as u8]), 384 + 3200));
}

#[test]
fn storage_quota_applies_per_address_across_ids() {
    let (mut quotas, now, mib) = (StorageQuotas::default(), from_unix(0), MIB as u64);
    let create_sender = |number: usize, ip: [u8; 4]| Sender {
        source: None,
        id: NodeId(Key::new(Kind::CONTENT, &number.to_le_bytes()).0),
        ip: Some(ip.into()),
    };
    let mut usage = Usage { samples: 0, bytes: 0, capacity: 1000 * mib };
    for sender in (0..2000).map(|number| create_sender(number, [203, 0, 113, 1])) {
        if quotas.build_claim(sender, mib, now).is_within_quota(usage) {
            quotas.charge_bytes(sender, mib, from_unix(100), now);
            usage.bytes += mib;
        }
    }
    assert_eq!(usage.bytes, 800 * mib);
    let may_store =
        |ip, now| quotas.build_claim(create_sender(2000, ip), mib, now).is_within_quota(usage);
    assert!(may_store([192, 0, 2, 1], now) && !may_store([203, 0, 113, 1], now));
    assert!(may_store([203, 0, 113, 1], from_unix(3600)));
}
