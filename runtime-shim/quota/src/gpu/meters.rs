//! `limit gpu memory` and `limit gpu compute`, where they are watched.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Driver;
use super::ledger::{Ledger, SAMPLE_TIME};
use super::sampler::Sampler;
use crate::tree::Tree;
use crate::watch::{Finding, Meter};

const INTERVAL: Duration = Duration::from_millis(100);

pub struct Memory {
    limit: u64,
    sampler: Sampler,
}

impl Memory {
    pub fn new(limit: u64, driver: Driver) -> Result<Self, String> {
        Ok(Self { limit, sampler: Sampler::new(move || driver.memory())? })
    }
}

impl Meter for Memory {
    fn look(&mut self, tree: &mut Tree) -> Finding {
        match self
            .sampler
            .sample(tree)
            .map(|each| each.into_values().map(|(bytes, _)| bytes).fold(0, u64::saturating_add))
        {
            Ok(used) if used > self.limit => Finding::Over(format!("it held {} MiB", used.div_ceil(1 << 20))),
            Ok(_) => Finding::Within,
            Err(reason) => Finding::Blind(reason),
        }
    }

    fn interval(&self) -> Duration {
        INTERVAL
    }
}

pub struct Compute {
    sampler: Sampler,
    ledger: Ledger,
    started: Instant,
    /// Why the last sample failed. The looks between samples cannot show that it has been put right.
    failure: Option<(String, Instant)>,
}

impl Compute {
    pub fn new(percent: u64, driver: Driver) -> Result<Self, String> {
        let mut seen = HashMap::new();
        let sampler = Sampler::new(move || driver.compute(&mut seen))?;
        Ok(Self { sampler, ledger: Ledger::new(percent), started: Instant::now(), failure: None })
    }
}

impl Meter for Compute {
    fn look(&mut self, tree: &mut Tree) -> Finding {
        match self.sampler.sample(tree) {
            Ok(shares)
                if shares.is_empty()
                    && let Some((reason, at)) = &self.failure
                    && at.elapsed() < SAMPLE_TIME =>
            {
                Finding::Blind(reason.clone())
            }
            Ok(shares) => self.ledger.enter(self.started.elapsed(), &shares),
            Err(reason) => Finding::Blind(self.failure.insert((reason, Instant::now())).0.clone()),
        }
    }

    fn interval(&self) -> Duration {
        INTERVAL
    }
}
