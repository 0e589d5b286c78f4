//! The clock for the expiry times of leases and records.

use std::time::{Duration, Instant, SystemTime};

/// The monotonic time, which is virtual on a paused tokio runtime.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Converts `time` to whole seconds since the Unix epoch.
pub fn unix(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// Converts `seconds` since the Unix epoch to a time, clamped to the end of the year 9999.
pub fn from_unix(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.min(253_402_300_799))
}

/// Timers stop during a system suspend, so a long sleep reads the clock again at this interval.
const MAX_SLEEP: Duration = Duration::from_secs(60);

/// The wall time at the start, advanced monotonically and by the time spent in system suspend. A
/// stored time keeps its meaning after a restart, and a step of the system clock ends no lease.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    start_instant: Instant,
    start_time: SystemTime,
    /// The suspend time of the system at the start, in whole seconds.
    start_suspend_seconds: u64,
    read_suspend_seconds: fn() -> u64,
}

impl Clock {
    /// A clock that starts at the system's time.
    pub fn start() -> Self {
        Self::start_at(SystemTime::now())
    }

    /// A clock that starts at `start_time`.
    pub fn start_at(start_time: SystemTime) -> Self {
        let start_suspend_seconds = read_suspend_seconds();
        Self { start_instant: now(), start_time, start_suspend_seconds, read_suspend_seconds }
    }

    /// Returns the current time.
    pub fn now(&self) -> SystemTime {
        let suspended = (self.read_suspend_seconds)().saturating_sub(self.start_suspend_seconds);
        self.start_time
            + now().saturating_duration_since(self.start_instant)
            + Duration::from_secs(suspended)
    }

    /// Sleeps until the clock reaches `time`, or indefinitely if `time` is `None`.
    pub async fn sleep_until(&self, time: Option<SystemTime>) {
        let Some(time) = time else { return std::future::pending().await };
        loop {
            let remaining = time.duration_since(self.now()).unwrap_or_default();
            tokio::time::sleep(remaining.min(MAX_SLEEP)).await;
            if remaining <= MAX_SLEEP {
                return;
            }
        }
    }
}

/// The seconds of system suspend since the first call, which [`Instant`] does not count.
#[cfg(unix)]
fn read_suspend_seconds() -> u64 {
    use rustix::time::{ClockId, clock_gettime};
    #[cfg(any(target_os = "linux", target_os = "android"))]
    const BOOT_CLOCK: ClockId = ClockId::Boottime;
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    const BOOT_CLOCK: ClockId = ClockId::Monotonic;

    static FIRST: std::sync::OnceLock<(Duration, Instant)> = std::sync::OnceLock::new();
    let read_boot_time = || Duration::try_from(clock_gettime(BOOT_CLOCK)).unwrap_or_default();
    let (first_boot_time, first_instant) = FIRST.get_or_init(|| (read_boot_time(), Instant::now()));
    read_boot_time().saturating_sub(*first_boot_time + first_instant.elapsed()).as_secs()
}

/// On Windows, [`Instant`] advances during a suspend.
#[cfg(not(unix))]
fn read_suspend_seconds() -> u64 {
    0
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn suspend_advances_clock_and_ends_sleep() {
        static SUSPEND_SECONDS: AtomicU64 = AtomicU64::new(0);
        let read_suspend_seconds = || SUSPEND_SECONDS.load(Relaxed);
        let clock = Clock { read_suspend_seconds, start_suspend_seconds: 0, ..Clock::start() };
        let (start_time, start_instant, hour) = (clock.now(), now(), Duration::from_secs(3600));
        let suspend = async { SUSPEND_SECONDS.store(8 * 3600, Relaxed) };
        tokio::join!(biased; clock.sleep_until(Some(start_time + hour)), suspend);
        assert_eq!(now() - start_instant, MAX_SLEEP);
        assert_eq!(clock.now(), start_time + 8 * hour + MAX_SLEEP);
    }
}
