//! Limits how much of the log denials may take. They cost a sandbox nothing, so it could otherwise fill the
//! disk with them.

use std::time::Instant;

const BURST_BYTES: f64 = (8 << 20) as f64;
const REFILL_BYTES_PER_SECOND: f64 = 1024.0;

/// A token bucket of bytes. A record is written whole, so the balance can be negative.
pub struct DenialBudget {
    bytes: f64,
    last_refill: Instant,
}

impl DenialBudget {
    pub fn new(now: Instant) -> Self {
        Self { bytes: BURST_BYTES, last_refill: now }
    }

    pub fn has_room(&mut self, now: Instant) -> bool {
        let waited = now - std::mem::replace(&mut self.last_refill, now);
        self.bytes = BURST_BYTES.min(self.bytes + waited.as_secs_f64() * REFILL_BYTES_PER_SECOND);
        self.bytes > 0.0
    }

    pub fn spend(&mut self, bytes: usize) {
        self.bytes -= bytes as f64;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_budget_refills_with_time_up_to_the_burst() {
        let start = Instant::now();
        let mut budget = DenialBudget::new(start);
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(budget.has_room(at(1_000_000)));
        budget.spend((8 << 20) + 2048);
        assert_eq!([1, 2, 3].map(|seconds| budget.has_room(at(1_000_000 + seconds))), [false, false, true]);
    }
}
