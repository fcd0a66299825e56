//! How much of the log denials may take. They cost a sandbox nothing, so it could fill the disk with them.

use std::time::Instant;

const BURST_BYTES: f64 = (8 << 20) as f64;
const BYTES_A_SECOND: f64 = 1024.0;

pub struct Allowance {
    bytes: f64,
    since: Instant,
}

impl Allowance {
    pub fn new(now: Instant) -> Self {
        Self { bytes: BURST_BYTES, since: now }
    }

    pub fn has_room(&mut self, now: Instant) -> bool {
        let waited = now - std::mem::replace(&mut self.since, now);
        self.bytes = BURST_BYTES.min(self.bytes + waited.as_secs_f64() * BYTES_A_SECOND);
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
    fn it_comes_back_with_time_and_is_not_saved_up() {
        let start = Instant::now();
        let (mut allowance, at) = (Allowance::new(start), |seconds| start + Duration::from_secs(seconds));
        assert!(allowance.has_room(at(1_000_000)));
        allowance.spend((8 << 20) + 2048);
        assert_eq!(
            [1, 2, 3].map(|seconds| allowance.has_room(at(1_000_000 + seconds))),
            [false, false, true]
        );
    }
}
