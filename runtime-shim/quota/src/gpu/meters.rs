//! The meters for `limit gpu compute`, and for `limit gpu memory` where the driver's cap is not enough.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::ledger::Ledger;
use super::sampler::Sampler;
use super::{Driver, GpuError, UNIFIED_MEMORY};
use crate::tree::ProcessTree;
use crate::watch::{Meter, MeterReading};

const INTERVAL: Duration = Duration::from_millis(100);

/// Ends the sandbox when its memory on all devices together is over the limit.
pub struct GpuMemoryMeter {
    limit: u64,
    sampler: Sampler,
    unlisted_at_launch: u64,
    used: Option<u64>,
}

impl GpuMemoryMeter {
    pub fn new(limit: u64, driver: Driver) -> Result<Self, GpuError> {
        let sampler = Sampler::new(move || driver.memory())?;
        Ok(Self { limit, unlisted_at_launch: sampler.unlisted, sampler, used: None })
    }

    /// Returns whether the driver may be leaving the sandbox's processes out of its list: unlisted memory has
    /// grown by more than the limit, and a process inside uses CUDA.
    fn may_be_unlisted(&self, tree: &mut ProcessTree) -> bool {
        let uses_cuda = |pid| {
            std::fs::read(format!("/proc/{pid}/maps"))
                .is_ok_and(|maps| String::from_utf8_lossy(&maps).contains(UNIFIED_MEMORY))
        };
        self.sampler.unlisted.saturating_sub(self.unlisted_at_launch) > self.limit
            && tree.members().into_iter().flatten().any(uses_cuda)
    }
}

impl Meter for GpuMemoryMeter {
    fn read(&mut self, tree: &mut ProcessTree) -> MeterReading {
        match self
            .sampler
            .sample(tree)
            .map(|each| each.into_values().map(|(bytes, _)| bytes).fold(0, u64::saturating_add))
            .inspect(|used| self.used = Some(*used))
        {
            Ok(used) if used > self.limit => MeterReading::over_memory(used),
            Ok(0) if self.may_be_unlisted(tree) => MeterReading::Unreadable(
                "NVML lists no process for the memory in use, so it cannot be attributed".to_owned(),
            ),
            Ok(_) => MeterReading::Within,
            Err(reading) => reading,
        }
    }

    fn used(&self) -> Option<u64> {
        self.used
    }

    fn interval(&self) -> Duration {
        INTERVAL
    }
}

/// Pauses the sandbox while it has used more than its share of a GPU's time.
pub struct GpuComputeMeter {
    sampler: Sampler,
    ledger: Ledger,
    started: Instant,
    used: Option<u64>,
}

impl GpuComputeMeter {
    pub fn new(percent: u64, driver: Driver) -> Result<Self, GpuError> {
        let mut seen = HashMap::new();
        let sampler = Sampler::new(move || driver.compute(&mut seen))?;
        Ok(Self { sampler, ledger: Ledger::new(percent), started: Instant::now(), used: None })
    }
}

impl Meter for GpuComputeMeter {
    fn read(&mut self, tree: &mut ProcessTree) -> MeterReading {
        self.sampler
            .sample(tree)
            .inspect(|shares| self.used = shares.values().map(|(percent, _)| *percent).max().or(Some(0)))
            .map_or_else(|reading| reading, |shares| self.ledger.enter(self.started.elapsed(), &shares))
    }

    fn used(&self) -> Option<u64> {
        self.used
    }

    fn interval(&self) -> Duration {
        INTERVAL
    }
}
