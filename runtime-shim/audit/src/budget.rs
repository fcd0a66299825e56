//! Limits how much of the log denials, programs, changes of files and outcomes may take. They cost a sandbox next to
//! nothing, so it could otherwise fill the disk with them.

use std::collections::HashMap;
use std::time::Instant;

/// A kind of record with a budget of its own, so that a flood of one kind hides no other.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum BudgetKind {
    /// The denials of this OCSF class.
    Denials(u32),
    Programs,
    Files,
    /// The ends of requests and connections.
    Outcomes,
}

#[derive(Clone, Copy)]
struct Allowance {
    burst_bytes: u32,
    bytes_per_second: u32,
}

const DENIALS: Allowance = Allowance { burst_bytes: 8 << 20, bytes_per_second: 1 << 10 };
/// This holds about 300,000 records.
const ACTIVITY: Allowance = Allowance { burst_bytes: 256 << 20, bytes_per_second: 4 << 10 };
/// In a named sandbox's recent records, the bursts of programs and of files together fill less than one of
/// the two files. So a build pushes none of its run's denials and requests out.
const RECENT_ACTIVITY: Allowance = Allowance { burst_bytes: 3 << 20, bytes_per_second: 512 };

/// The budgets of one run.
pub struct Budgets {
    activity: Allowance,
    buckets: HashMap<BudgetKind, Bucket>,
}

/// A token bucket of bytes. A record is written whole, so the balance can be negative.
struct Bucket {
    bytes: f64,
    last_refill: Instant,
}

impl Budgets {
    /// `is_rotated` says that the log is a named sandbox's recent records.
    pub fn new(is_rotated: bool) -> Self {
        Self { activity: if is_rotated { RECENT_ACTIVITY } else { ACTIVITY }, buckets: HashMap::new() }
    }

    pub fn has_room(&mut self, kind: BudgetKind, now: Instant) -> bool {
        let Allowance { burst_bytes, bytes_per_second } = match kind {
            BudgetKind::Denials(_) => DENIALS,
            BudgetKind::Programs | BudgetKind::Files | BudgetKind::Outcomes => self.activity,
        };
        let bucket =
            self.buckets.entry(kind).or_insert(Bucket { bytes: burst_bytes.into(), last_refill: now });
        let waited = now - std::mem::replace(&mut bucket.last_refill, now);
        let refilled = bucket.bytes + waited.as_secs_f64() * f64::from(bytes_per_second);
        bucket.bytes = refilled.min(burst_bytes.into());
        bucket.bytes > 0.0
    }

    pub fn spend(&mut self, kind: BudgetKind, bytes: usize) {
        if let Some(bucket) = self.buckets.get_mut(&kind) {
            bucket.bytes -= bytes as f64;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_budget_refills_with_time_up_to_the_burst() {
        let (start, kind) = (Instant::now(), BudgetKind::Denials(4001));
        let mut budgets = Budgets::new(false);
        let at = |seconds| start + Duration::from_secs(seconds);
        assert!(budgets.has_room(kind, start) && budgets.has_room(kind, at(1_000_000)));
        budgets.spend(kind, (8 << 20) + 2048);
        let later = [1, 2, 3].map(|seconds| budgets.has_room(kind, at(1_000_000 + seconds)));
        assert_eq!(later, [false, false, true]);
    }

    #[test]
    fn a_flood_of_files_is_bounded_and_leaves_room_for_the_rest() {
        for (is_rotated, expected) in [(false, 256 << 10), (true, 3 << 10)] {
            let (mut budgets, now) = (Budgets::new(is_rotated), Instant::now());
            let mut records = 0;
            while budgets.has_room(BudgetKind::Files, now) {
                budgets.spend(BudgetKind::Files, 1 << 10);
                records += 1;
            }
            assert_eq!(records, expected);
            assert!(
                budgets.has_room(BudgetKind::Programs, now)
                    && budgets.has_room(BudgetKind::Denials(1001), now)
            );
        }
    }
}
