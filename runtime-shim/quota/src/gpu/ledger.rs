//! Weighs the GPU time that the sandbox has used against what its share has earned. The sandbox is paused
//! while it is in debt on any device.
//!
//! A pause stops new work, and not what the GPU has queued. That is paid for with a longer pause.

use std::collections::HashMap;
use std::time::Duration;

use crate::watch::MeterReading;

/// The longest that the driver takes between samples of compute.
const SAMPLE_TIME: Duration = Duration::from_secs(1);
/// GPU time that a paused sandbox may use for work that it had queued.
const MAX_QUEUED_SECONDS: f64 = 30.0;

/// The sandbox's account of GPU time on each device.
pub struct Ledger {
    share: f64,
    accounts: HashMap<u32, Account>,
    now: Duration,
    /// The GPU seconds used since the sandbox was paused. It is `None` while the sandbox runs.
    queued: Option<f64>,
    /// When the present debt began.
    overdrawn: Option<Duration>,
}

struct Account {
    /// The debt in GPU seconds. At most one second's earnings are kept as credit.
    debt: f64,
    /// The time of the last sample, by the driver's clock.
    sampled: Option<Duration>,
    /// The shortest time seen between samples. One sample stands for this long, and not for the whole gap
    /// before it, since an idle GPU gives none.
    period: Duration,
}

impl Ledger {
    pub fn new(percent: u64) -> Self {
        Self {
            share: percent as f64 / 100.0,
            accounts: HashMap::new(),
            now: Duration::ZERO,
            queued: None,
            overdrawn: None,
        }
    }

    /// Books new samples, and decides whether the sandbox may run. `now` counts from the launch. For each
    /// device that has a new sample, `samples` holds the per cent used and the sample's time.
    pub fn enter(&mut self, now: Duration, samples: &HashMap<u32, (u64, Duration)>) -> MeterReading {
        let elapsed = now - std::mem::replace(&mut self.now, now);
        let mut most = 0.0f64;
        for (device, &(percent, time)) in samples {
            let account = self.accounts.entry(*device).or_insert(Account {
                debt: -self.share,
                sampled: None,
                period: SAMPLE_TIME,
            });
            let length = match account.sampled.replace(time).map(|before| time.saturating_sub(before)) {
                Some(gap) => {
                    account.period = account.period.min(gap);
                    gap.min(account.period.max(elapsed))
                }
                None => elapsed,
            };
            let used = percent.min(100) as f64 / 100.0 * length.as_secs_f64();
            account.debt += used;
            most = most.max(used);
        }
        let earned = self.share * elapsed.as_secs_f64();
        for account in self.accounts.values_mut() {
            account.debt = (account.debt - earned).max(-self.share);
        }

        let in_debt = self.accounts.values().any(|account| account.debt > 0.0);
        // A pause waits for one more sample, since only two in a row show how long one stands for. A lone one
        // is booked as a whole second, and pausing after each would starve the sandbox.
        let has_waited = |since: Duration| !samples.is_empty() || now - since >= SAMPLE_TIME;
        let pauses = in_debt && (self.queued.is_some() || self.overdrawn.is_some_and(has_waited));
        self.overdrawn = in_debt.then(|| self.overdrawn.unwrap_or(now));
        self.queued = pauses.then(|| self.queued.map_or(0.0, |queued| queued + most));
        match self.queued {
            None => MeterReading::Within,
            Some(..=MAX_QUEUED_SECONDS) => MeterReading::Throttle,
            Some(_) => MeterReading::Over(format!(
                "it used the GPU for {MAX_QUEUED_SECONDS} seconds more while paused"
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_millis(100);

    /// Plays ten minutes of a program that wants `wanted` per cent, with a sample every `period` looks.
    /// Returns the share that it got.
    fn play(limit: u64, wanted: u64, period: u32) -> f64 {
        let (mut ledger, mut paused, mut pending, mut total) = (Ledger::new(limit), false, 0, 0);
        for look in 1..=6000 {
            // Like a real one, it touches the GPU once, and then loads its data for three seconds.
            let used = if paused || (2..32).contains(&look) { 0 } else { wanted };
            (pending, total) = (pending + used, total + used);
            let mut shares = HashMap::new();
            if look % period == 0 && pending > 0 {
                shares.insert(0, (std::mem::take(&mut pending) / u64::from(period), INTERVAL * look));
            }
            paused = match ledger.enter(INTERVAL * look, &shares) {
                MeterReading::Within => false,
                MeterReading::Throttle => true,
                _ => panic!("ended at look {look}"),
            };
        }
        total as f64 / 6000.0
    }

    #[test]
    fn a_greedy_program_gets_its_share_at_any_pace_of_sampling() {
        for (limit, period) in
            [10, 25, 50, 80].into_iter().flat_map(|limit| [1, 2, 5, 10].map(|period| (limit, period)))
        {
            let got = play(limit, 100, period);
            assert!(
                (got / limit as f64 - 1.0).abs() < 0.1,
                "{got}% of {limit}%, sampled every {period} looks"
            );
        }
    }

    #[test]
    fn a_program_within_its_share_never_waits() {
        for (limit, wanted, period) in [(50, 40, 2), (50, 45, 10), (100, 100, 1)] {
            assert_eq!(play(limit, wanted, period), (wanted * 5970) as f64 / 6000.0);
        }
    }

    #[test]
    fn work_that_pausing_does_not_stop_ends_the_sandbox() {
        let (mut ledger, busy) = (Ledger::new(50), |look| HashMap::from([(0, (100, INTERVAL * look))]));
        let ended = (1..1000)
            .find(|look| matches!(ledger.enter(INTERVAL * *look, &busy(*look)), MeterReading::Over(_)));
        assert!((300..330).contains(&ended.unwrap()), "{ended:?}");
    }
}
