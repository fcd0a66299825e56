//! Tracks the other names of denied files: what a link at a denied name leads to, and their hard links.
//!
//! Only a walk of the directories finds these. The supervisor makes it when a call first depends on it, and
//! no other call waits. After a reload both walks are made again, for the new rules.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError, RwLock};
use std::time::Duration;

use aee_confine::Channel;
use aee_files::{Alias, FileFacts, FileId, HeldLabels, Rules, RulesUpdate, facts};
use aee_plan::Access;
use foldhash::HashMap;
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::decide::{Decider, EarlyExit};
use super::paths::FileHandle;
use crate::lock;
use crate::questions::{Question, ask};

/// The rules, with the aliases and the hard links that have been found so far.
pub struct OtherNames {
    rules: RwLock<Rules>,
    /// The generation of `rules`, for a check that takes no lock.
    generation: AtomicUsize,
    /// The same for the version of their labels.
    labels_version: AtomicUsize,
    /// This is locked during a walk, so that calls that need one share it.
    walk: Mutex<()>,
    hard_links: Mutex<HardLinks>,
}

#[derive(Default)]
struct HardLinks {
    /// When the last walk began, by the clock that stamps files.
    walked: Option<Duration>,
    denied: HashMap<FileId, Vec<PathBuf>>,
    /// The files with no denied name, each with its `ctime` when that was found. A rename or a new link
    /// changes it.
    cleared: HashMap<FileId, Duration>,
}

impl OtherNames {
    pub fn new(rules: Rules) -> Self {
        Self {
            generation: rules.generation.into(),
            labels_version: labels_version(&rules).into(),
            rules: RwLock::new(rules),
            walk: Mutex::default(),
            hard_links: Mutex::default(),
        }
    }

    pub fn rules(&self) -> Rules {
        self.rules.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Whether neither a reload nor a label has come since `rules` were taken.
    pub fn are_current(&self, rules: &Rules) -> bool {
        rules.generation == self.generation()
            && labels_version(rules) == self.labels_version.load(Ordering::SeqCst)
    }

    pub fn change_labels(&self, change: impl FnOnce(&mut HeldLabels)) {
        let mut rules = self.rules.write().unwrap_or_else(PoisonError::into_inner);
        let mut labels = rules.labels().map(|labels| HeldLabels::clone(labels)).unwrap_or_default();
        change(&mut labels);
        labels.version += 1;
        self.labels_version.store(labels.version, Ordering::SeqCst);
        rules.set_labels(labels);
    }

    /// Has the files with several names looked at again, since more rules apply.
    pub fn forget_hard_links(&self) {
        *lock(&self.hard_links) = HardLinks::default();
    }

    fn generation(&self) -> usize {
        self.generation.load(Ordering::SeqCst)
    }

    /// Puts a reload's rules in force. It waits for no call, since init's own thread makes it.
    pub fn replace_rules(&self, update: RulesUpdate<'_>) {
        let mut rules = self.rules.write().unwrap_or_else(PoisonError::into_inner);
        *rules = rules.updated(update);
        self.generation.store(rules.generation, Ordering::SeqCst);
    }

    pub fn add_alias(&self, alias: Alias) {
        self.rules.write().unwrap_or_else(PoisonError::into_inner).add_aliases([alias]);
    }

    /// `await_calls` returns when each call that is giving a file a name has ended.
    pub fn find_aliases(&self, supervisor: &Channel, await_calls: impl FnOnce()) -> Result<(), Errno> {
        let _walk = lock(&self.walk);
        let Rules { generation, knows_all_aliases, .. } = self.rules();
        if !knows_all_aliases {
            // This is the first thing that a reload's rules need. No link that the old rules permitted may
            // come after the walk, and the files that those rules cleared must be looked at again.
            if generation > 0 {
                await_calls();
                self.forget_hard_links();
            }
            let found: Vec<(OsString, OsString)> = walk(supervisor, &Question::Aliases { generation })?;
            let mut rules = self.rules.write().unwrap_or_else(PoisonError::into_inner);
            rules.add_aliases(
                found.into_iter().map(|(real, name)| Alias { real: real.into(), name: name.into() }),
            );
            rules.knows_all_aliases = rules.generation == generation;
        }
        Ok(())
    }

    pub fn find_hard_links(&self, supervisor: &Channel) -> Result<(), Errno> {
        let before = lock(&self.hard_links).walked;
        let _walk = lock(&self.walk);
        if lock(&self.hard_links).walked != before {
            return Ok(());
        }
        // Files are stamped by a clock that moves in ticks, so the walk begins in a later tick than the
        // change.
        let now = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
        let began = now(ClockId::Realtime);
        while now(ClockId::RealtimeCoarse) < began && now(ClockId::Realtime) >= began {
            std::thread::sleep(Duration::from_micros(500));
        }
        let mut denied = HashMap::<_, Vec<_>>::default();
        for (id, name) in
            walk::<(FileId, OsString)>(supervisor, &Question::HardLinks { generation: self.generation() })?
        {
            denied.entry(id).or_default().push(name.into());
        }
        let mut known = lock(&self.hard_links);
        known.walked = Some(began);
        known.denied = denied;
        Ok(())
    }

    /// Notes that the sandbox has given another name to a file that no rule denies.
    pub fn note_link(&self, file: &FileHandle) {
        lock(&self.hard_links).cleared.extend(facts(&file.fd, "").map(|now| (now.id, now.changed)));
    }

    /// Notes that the broker itself has changed the file, in a way that gave it no denied name.
    pub fn note_change(&self, file: &FileHandle) {
        if file.facts.names > 1
            && lock(&self.hard_links).cleared.get(&file.facts.id) == Some(&file.facts.changed)
        {
            self.note_link(file);
        }
    }
}

fn labels_version(rules: &Rules) -> usize {
    rules.labels().map_or(0, |labels| labels.version)
}

fn walk<T: serde::de::DeserializeOwned>(supervisor: &Channel, question: &Question) -> Result<Vec<T>, Errno> {
    ask::<Option<_>>(supervisor, question, &[], None).ok().flatten().ok_or(Errno::IO)
}

impl Decider<'_> {
    /// Returns the names under which a rule covers the file at `path`, if it has other hard links.
    pub fn denied_names(
        &self,
        path: &Path,
        file: &FileFacts,
        is_deleted: bool,
        access: Access,
    ) -> Result<Vec<PathBuf>, EarlyExit> {
        let scope = self.files.coverage.scope;
        let is_narrowed = access == Access::WRITE || scope.reads || (access == Access::EXEC && scope.execs);
        let has_others = !file.kind.is_dir() && file.names + u32::from(is_deleted) > 1;
        if !has_others || !is_narrowed || self.files.setup.places.is_system(path) {
            return Ok(Vec::new());
        }
        let mut known = lock(&self.files.other_names.hard_links);
        if let Some(names) = known.denied.get(&file.id) {
            return Ok(names.clone());
        }
        if known.cleared.get(&file.id) != Some(&file.changed) {
            // A stamp from the future, as a file server may give, would never be passed.
            let now = Duration::try_from(clock_gettime(ClockId::Realtime)).unwrap_or_default();
            if known.walked.is_none_or(|walked| (walked..=now).contains(&file.changed)) {
                return Err(EarlyExit::NeedsHardLinks);
            }
            known.cleared.insert(file.id, file.changed);
        }
        Ok(Vec::new())
    }
}
