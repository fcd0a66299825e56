//! Recognises a program's repeated changes to one file, so that only the first is recorded.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::events::ProgramId;

/// A later change is recorded again, so that the edits of a program that runs for hours each show.
const REPEAT_WINDOW: Duration = Duration::from_secs(10);
const MAX_PER_GENERATION: usize = 1024;

/// Holds when each recent change was recorded, by a keyed hash of its path and program.
#[derive(Default)]
pub struct Repeats {
    key: RandomState,
    current: HashMap<u64, Instant>,
    /// What `current` held when it was last full.
    previous: HashMap<u64, Instant>,
}

impl Repeats {
    /// Notes a change, and returns whether it repeats one that was recorded a moment ago.
    pub fn note(&mut self, path: &Path, program: Option<ProgramId>, now: Instant) -> bool {
        let hash = self.key.hash_one((path.as_os_str(), program));
        let recorded = self.current.get(&hash).or_else(|| self.previous.get(&hash));
        if recorded.is_some_and(|time| now - *time < REPEAT_WINDOW) {
            return true;
        }
        if self.current.len() >= MAX_PER_GENERATION {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
        self.current.insert(hash, now);
        false
    }

    /// Call this when a directory has moved or been rolled back, since a known path may then lead to another file.
    pub fn forget_all(&mut self) {
        self.current.clear();
        self.previous.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_recent_change_by_the_same_program_is_a_repeat() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        let mut note = |path: &str, uid, seconds| {
            repeats.note(path.as_ref(), Some(ProgramId { pid: 2, uid }), start + Duration::from_secs(seconds))
        };
        let seen =
            [note("/a", 1, 0), note("/a", 2, 1), note("/b", 1, 1), note("/a", 1, 9), note("/a", 1, 10)];
        assert_eq!(seen, [false, false, false, true, false]);
        assert!((0..10_000).all(|number| !note(&format!("/{number}"), 1, 10)));
        assert!(repeats.current.len() + repeats.previous.len() <= 2 * MAX_PER_GENERATION);
    }
}
