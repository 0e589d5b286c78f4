use std::{cell::Cell, collections::HashMap, time::Duration};

use strew_republish::{Limits, Mode, Rate, RepublishScheduler, Settings};
use strew_wire::{Key, NodeId};

use crate::harness::*;

fn create_scheduler(settings: Settings) -> RepublishScheduler {
    RepublishScheduler::new(settings).unwrap()
}

fn get_no_receivers(_: &Key) -> Vec<NodeId> {
    Vec::new()
}

/// Returns the same receiver for every key.
fn get_single_receiver(_: &Key) -> Vec<NodeId> {
    generate_ids(1)
}

fn create_with_due_times(
    due_times: impl IntoIterator<Item = u64>,
) -> (RepublishScheduler, Vec<Key>) {
    let due_times: Vec<_> = due_times.into_iter().map(to_time).collect();
    let (mut scheduler, keys) =
        (create_scheduler(Settings::default()), generate_keys(due_times.len()));
    scheduler.restore(keys.iter().copied().zip(due_times).collect(), to_time(0));
    (scheduler, keys)
}

fn drain_at(scheduler: &mut RepublishScheduler, second: u64) -> Vec<Key> {
    scheduler.drain(to_time(second), &mut create_rng(), |_| true, get_single_receiver)
}

/// Counts the due records in each five-minute interval from `start`.
fn count_per_five_minutes(scheduler: &RepublishScheduler, start: u64) -> Vec<usize> {
    let due_times: Vec<_> = scheduler
        .due_times()
        .map(|(_, due)| (to_elapsed_seconds(due) - start) / (5 * MINUTE))
        .collect();
    (0..=*due_times.last().unwrap())
        .map(|interval_index| due_times.iter().filter(|due| **due == interval_index).count())
        .collect()
}

#[test]
fn insert_is_due_immediately_unless_key_is_announced() {
    let (mut scheduler, key) = (create_scheduler(Settings::default()), generate_keys(1)[0]);
    let insert = |scheduler: &mut RepublishScheduler| {
        scheduler.insert(key);
        scheduler.take_first_announcements(10, to_time(0), &mut create_rng(), get_no_receivers)
    };
    assert_eq!(insert(&mut scheduler), [key]);
    assert_eq!(insert(&mut scheduler), [key], "no receiver has accepted the key yet");
    scheduler.on_accepted(&key);
    assert_eq!(insert(&mut scheduler), []);
}

#[test]
fn republish_interval_is_uniform_from_30_to_50_minutes() {
    let mut scheduler = create_scheduler(Settings::default());
    generate_keys(10_000).into_iter().for_each(|key| scheduler.insert(key));
    scheduler.take_first_announcements(usize::MAX, to_time(0), &mut create_rng(), get_no_receivers);
    let counts = count_per_five_minutes(&scheduler, 0);
    assert_eq!(counts[..6], [0; 6]);
    assert!(counts[6..10].iter().all(|count| count.abs_diff(2500) < 200), "{counts:?}");
    assert_eq!(scheduler.due_times().last().unwrap().1, to_time(50 * MINUTE));
}

#[test]
fn cold_start_rate_is_uniform_over_mean_cycle_in_both_modes() {
    for (mode, tolerance) in [(Mode::PerRecord, 0.05), (Mode::PerRegion, 0.5)] {
        let mut scheduler = create_scheduler(Settings { mode, ..Settings::default() });
        scheduler.seed(generate_keys(80_000), to_time(0), &mut create_rng(), get_no_receivers);
        let counts = count_per_five_minutes(&scheduler, 0);
        assert!(
            counts[..8].iter().all(|count| (*count as f64 / 10_000.0 - 1.0).abs() < tolerance),
            "{counts:?}"
        );
        assert!(scheduler.due_times().last().unwrap().1 <= to_time(40 * MINUTE));
    }
}

#[test]
fn seed_adds_missing_keys_and_preserves_due_times() {
    let (mut scheduler, known) = create_with_due_times([2900, 2950]);
    for _ in 0..2 {
        scheduler.seed(generate_keys(3), to_time(0), &mut create_rng(), get_no_receivers);
        assert_eq!(scheduler.len(), 3);
        assert!(
            scheduler
                .due_times()
                .skip(1)
                .eq([(known[0], to_time(2900)), (known[1], to_time(2950))])
        );
    }
}

#[test]
fn drain_returns_due_records_beyond_cap_and_drops_unheld_keys() {
    let (mut scheduler, keys) = create_with_due_times([10; 100]);
    let taken =
        scheduler.drain(to_time(10), &mut create_rng(), |key| *key != keys[0], get_single_receiver);
    assert_eq!((taken.len(), taken.contains(&keys[0]), scheduler.len()), (99, false, 99));
}

#[test]
fn lookahead_requires_due_record_and_spans_five_minutes() {
    let (mut scheduler, keys) = create_with_due_times([10, 200, 310, 311]);
    assert_eq!(drain_at(&mut scheduler, 9), []);
    assert_eq!(drain_at(&mut scheduler, 10), keys[..3]);
}

#[test]
fn dropped_record_does_not_trigger_lookahead() {
    let (mut scheduler, keys) = create_with_due_times([10, 20]);
    assert_eq!(
        scheduler.drain(to_time(10), &mut create_rng(), |key| *key != keys[0], get_single_receiver),
        []
    );
}

#[test]
fn lookahead_follows_due_order_and_stops_at_receiver_cap() {
    let (mut scheduler, keys) = create_with_due_times(10..60);
    let receivers =
        |key: &Key| if *key == keys[40] { generate_ids(2)[1..].to_vec() } else { generate_ids(1) };
    assert_eq!(scheduler.drain(to_time(10), &mut create_rng(), |_| true, receivers), keys[..32]);
}

#[test]
fn lookahead_is_disabled_within_two_seconds_of_drain() {
    let (mut scheduler, _) = create_with_due_times([10; 32].into_iter().chain([11, 13, 14, 100]));
    let taken = [10, 11, 12, 13].map(|second| drain_at(&mut scheduler, second).len());
    assert_eq!(taken, [32, 1, 0, 3]);
}

#[test]
fn drains_are_at_least_one_tick_apart() {
    let mut scheduler = create_scheduler(Settings {
        tick: Duration::from_secs(10),
        lookahead: Duration::ZERO,
        ..Settings::default()
    });
    scheduler
        .restore(generate_keys(2).into_iter().zip([to_time(5), to_time(6)]).collect(), to_time(0));
    assert_eq!([5, 6, 14, 15].map(|second| drain_at(&mut scheduler, second).len()), [1, 0, 0, 1]);
}

#[test]
fn reinserted_record_is_drained_once() {
    let (mut scheduler, keys) = create_with_due_times([100]);
    scheduler.remove(&keys[0]);
    scheduler.insert(keys[0]);
    assert_eq!(
        scheduler.take_first_announcements(10, to_time(0), &mut create_rng(), get_no_receivers),
        keys
    );
    let drain_seconds =
        (0..=50 * MINUTE).filter(|second| !drain_at(&mut scheduler, *second).is_empty());
    assert!(matches!(drain_seconds.collect::<Vec<_>>()[..], [second] if second >= 30 * MINUTE));
}

#[test]
fn restarting_twice_per_cycle_starves_no_record() {
    let (held, mut rng) = (generate_keys(2000), create_rng());
    let mut last: HashMap<_, _> = held.iter().map(|key| (*key, 0)).collect();
    let mut saved = Vec::new();
    for start in (0..24 * HOUR).step_by(20 * MINUTE as usize) {
        let mut scheduler = create_scheduler(Settings::default());
        scheduler.restore(saved, to_time(start + 5));
        scheduler.seed(held.clone(), to_time(start + 5), &mut rng, get_no_receivers);
        for second in start + 5..start + 20 * MINUTE {
            last.extend(
                scheduler
                    .drain(to_time(second), &mut rng, |_| true, get_single_receiver)
                    .into_iter()
                    .map(|key| (key, second)),
            );
        }
        assert!(last.values().all(|last| start + 20 * MINUTE - last <= 51 * MINUTE));
        saved = scheduler.due_times().collect();
    }
}

#[test]
fn overdue_records_are_scheduled_oldest_first_at_send_rate() {
    // 16 records a second, unless the cold-start rate is higher.
    for (record_count, expected_seconds) in [(2, 0), (2400, 149), (96_000, 2399)] {
        let (before, _) = create_with_due_times((0..record_count).map(|index| index % 2400));
        let mut after = create_scheduler(Settings::default());
        after.restore(before.due_times().collect(), to_time(2 * HOUR));
        let new_due_times: HashMap<_, _> = after.due_times().collect();
        let delays =
            before.due_times().map(|(key, _)| to_elapsed_seconds(new_due_times[&key]) - 2 * HOUR);
        let delays = Vec::from_iter(delays);
        assert!(delays.is_sorted() && delays.last() == Some(&expected_seconds), "{record_count}");
    }
}

#[test]
fn a_million_records_use_150_bytes_each_and_drain_visits_only_due_records() {
    let mut scheduler = create_scheduler(Settings::default());
    let memory = allocation_counter::measure(|| {
        scheduler.seed(generate_keys(1_000_000), to_time(1), &mut create_rng(), get_no_receivers)
    });
    println!("{} bytes for each record", memory.bytes_current / 1_000_000);
    assert!(memory.bytes_current <= 150_000_000, "{memory:?}");
    let visited_count = Cell::new(0);
    let mut tick = |second| {
        let is_held = |_: &Key| visited_count.replace(visited_count.get() + 1) < usize::MAX;
        scheduler.drain(to_time(second), &mut create_rng(), is_held, get_single_receiver).len()
    };
    assert_eq!((tick(0), visited_count.get()), (0, 0));
    let due = tick(1);
    assert!(due.abs_diff(416) < 80 && visited_count.get() == due + 1);
}

/// Runs a schedule for 12 hours, with the known nodes of each hour from `table`. Checks every
/// republish interval, and returns the packets per record and receiver in the last 4 hours.
fn measure_packet_ratio(mode: Mode, table: impl Fn(u64) -> Vec<NodeId>) -> f64 {
    let (mut scheduler, held, mut rng) = (
        create_scheduler(Settings { mode, ..Settings::default() }),
        generate_keys(3000),
        create_rng(),
    );
    scheduler.seed(held.clone(), to_time(0), &mut rng, get_no_receivers);
    let (mut last, mut packets, mut pairs) = (HashMap::new(), 0, 0);
    for hour in 0..12 {
        let table = table(hour);
        let receivers: HashMap<_, _> =
            held.iter().map(|key| (*key, select_closest(key, &table, 23, |id| id))).collect();
        for second in hour * HOUR..(hour + 1) * HOUR {
            let mut receiver_counts = HashMap::<_, usize>::new();
            for key in
                scheduler.drain(to_time(second), &mut rng, |_| true, |key| receivers[key].clone())
            {
                let interval = last.insert(key, second).map(|last| second - last);
                assert!(
                    interval.is_none_or(|interval| (25 * MINUTE..=50 * MINUTE).contains(&interval)),
                    "{interval:?}"
                );
                receivers[&key]
                    .iter()
                    .filter(|_| hour >= 8)
                    .for_each(|id| *receiver_counts.entry(*id).or_default() += 1);
            }
            packets += receiver_counts.values().map(|count| count.div_ceil(32)).sum::<usize>();
            pairs += receiver_counts.values().sum::<usize>();
        }
    }
    assert!(last.len() == held.len() && last.values().all(|last| *last >= 12 * HOUR - 50 * MINUTE));
    packets as f64 / pairs as f64
}

#[test]
fn region_mode_keeps_intervals_and_fills_packets_as_table_grows() {
    let growing = |hour| generate_ids([0, 5, 40, 400].get(hour as usize).copied().unwrap_or(3000));
    assert!(
        measure_packet_ratio(Mode::PerRegion, growing) * 4.0
            < measure_packet_ratio(Mode::PerRecord, growing)
    );
}

#[test]
fn region_mode_keeps_intervals_and_fills_packets_when_ids_cluster() {
    let clustered = |_| {
        let mut ids = generate_ids(1000);
        ids[30..].iter_mut().for_each(|id| id.0[..3].fill(0xab));
        ids
    };
    let (region, record) = (
        measure_packet_ratio(Mode::PerRegion, clustered),
        measure_packet_ratio(Mode::PerRecord, clustered),
    );
    assert!(region * 2.0 < record, "{region} {record}");
}

#[test]
fn settings_that_violate_a_constraint_are_rejected() {
    let (minutes, default) = (|minutes: u64| Duration::from_secs(minutes * 60), Settings::default);
    let limits = |limits| Settings { limits, ..default() };
    let slow = Rate { per_second: 1.0, burst: 1 };
    for (settings, expected_setting) in [
        (Settings { fanout: 19, ..default() }, "fanout"),
        (Settings { tick: Duration::ZERO, ..default() }, "tick"),
        (Settings { steady_state_min: minutes(50), ..default() }, "steady_state_min"),
        (Settings { steady_state_max: minutes(60), ..default() }, "steady_state_max"),
        (Settings { cold_start_max: minutes(1), ..default() }, "cold_start_max"),
        (Settings { lookahead: minutes(30), ..default() }, "lookahead"),
        (Settings { lookahead_receiver_cap: 41, ..default() }, "lookahead_receiver_cap"),
        (
            Settings { lookahead_min_spacing: Duration::from_secs(1), ..default() },
            "lookahead_min_spacing",
        ),
        (Settings { max_batch: 257, ..default() }, "max_batch"),
        (limits(Limits { ip_rate: slow, ..Limits::default() }), "ip_rate"),
        (limits(Limits { total_rate: slow, ..Limits::default() }), "total_rate"),
        (limits(Limits { records: 10, ..Limits::default() }), "records_per_holder"),
    ] {
        assert_eq!(RepublishScheduler::new(settings).unwrap_err().setting, expected_setting);
    }
}
