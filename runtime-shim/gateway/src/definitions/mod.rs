//! Remembers the definitions of the tools, prompts and agent cards that a run has been shown.
//!
//! A model takes a definition for instructions, and a user reads it once at most. So one that changes during a
//! run is withheld, and a `locked` rule holds it to a file across runs.

mod pin_file;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use aee_plan::{MatchKey, Pattern};
use serde_json::Value;

pub use self::pin_file::{Kind, PinFile, Pinning};
use crate::lock;

/// A run is shown at most this many definitions.
pub const MAX_DEFINITIONS: usize = 100_000;

type Digest = [u8; 32];

/// The thing that a definition describes.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// The server's name, or else its URL.
    pub server: &'a str,
    pub kind: Kind,
    pub name: &'a str,
}

/// One definition, as a server gave it.
pub struct Definition<'a> {
    subject: Subject<'a>,
    value: &'a Value,
    digest: Digest,
}

/// Says what becomes of a definition that the rules allow.
#[derive(Debug, PartialEq)]
pub enum Showing {
    Shown,
    /// It is shown, and was not in the server's first whole list.
    Appeared,
    /// It is withheld, since the run was shown another.
    Changed,
    TooMany,
}

#[derive(Default)]
pub struct Definitions {
    /// The files that `locked` rules name. The one that this run is to write has no pins, and admits anything.
    files: Vec<(Pattern, Option<Pins>)>,
    pinning: Option<Arc<Pinning>>,
    seen: Mutex<Seen>,
}

/// The digests that a file pins for each subject.
type Pins = HashMap<Digest, Vec<Digest>>;

#[derive(Default)]
struct Seen {
    subjects: HashMap<Digest, History>,
    /// The servers and kinds whose lists have been seen to their ends.
    listed: HashSet<Digest>,
}

struct History {
    shown: Option<Digest>,
    latest: Digest,
}

fn digest(bytes: &[u8]) -> Digest {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().try_into().unwrap_or_default()
}

impl Subject<'_> {
    fn key(self) -> Digest {
        digest(serde_json::json!([self.server, self.kind, self.name]).to_string().as_bytes())
    }

    /// An agent gives a card for each path and version of A2A, and any that is pinned will do for each of them.
    fn pin_key(self) -> Digest {
        if self.kind == Kind::Card { Self { name: "", ..self }.key() } else { self.key() }
    }
}

impl<'a> Definition<'a> {
    /// The order of an object's keys makes no difference.
    pub fn new(subject: Subject<'a>, value: &'a Value) -> Self {
        let mut sorted = value.clone();
        sorted.sort_all_objects();
        Self { subject, value, digest: digest(sorted.to_string().as_bytes()) }
    }
}

impl Definitions {
    /// `files` has `None` for the file that `pinning` is to write.
    pub fn new(files: Vec<(Pattern, Option<PinFile>)>, pinning: Option<Arc<Pinning>>) -> Self {
        let digests = |file: PinFile| {
            let mut pins = Pins::new();
            for (server, kinds) in &file.servers {
                for (kind, name, value) in
                    kinds.iter().flat_map(|(kind, all)| all.iter().map(|(name, value)| (*kind, name, value)))
                {
                    let subject = Subject { server, kind, name };
                    pins.entry(subject.pin_key()).or_default().push(Definition::new(subject, value).digest);
                }
            }
            pins
        };
        let files = files.into_iter().map(|(path, file)| (path, file.map(digests))).collect();
        Self { files, pinning, seen: Mutex::default() }
    }

    /// Returns a key for each file that a `locked` rule names.
    pub fn all_locks(&self) -> Vec<MatchKey> {
        self.files.iter().map(|(path, _)| MatchKey::Locked(path.clone())).collect()
    }

    /// Whether any file has a definition of `subject`.
    pub fn is_pinned(&self, subject: Subject<'_>) -> bool {
        self.files.iter().flat_map(|(_, pins)| pins).any(|pins| pins.contains_key(&subject.pin_key()))
    }

    /// Returns a key for each file that pins this definition.
    pub fn locks_of(&self, definition: &Definition<'_>) -> Vec<MatchKey> {
        self.locks(definition.subject, &[definition.digest])
    }

    /// Returns a key for each file that pins the first of `subjects`, and what the server last said of each.
    pub fn locks_for_use(&self, subjects: &[Subject<'_>]) -> Vec<MatchKey> {
        let Some(first) = subjects.first().filter(|_| !self.files.is_empty()) else { return Vec::new() };
        let seen = lock(&self.seen);
        let latest = subjects.iter().filter_map(|subject| Some(seen.subjects.get(&subject.key())?.latest));
        self.locks(*first, &Vec::from_iter(latest))
    }

    fn locks(&self, subject: Subject<'_>, digests: &[Digest]) -> Vec<MatchKey> {
        let holds = |pins: &Pins| {
            pins.get(&subject.pin_key()).is_some_and(|pinned| digests.iter().all(|one| pinned.contains(one)))
        };
        let files = self.files.iter().filter(|(_, pins)| pins.as_ref().is_none_or(holds));
        files.map(|(path, _)| MatchKey::Locked(path.clone())).collect()
    }

    /// Whether the server's last definition of `subject` differs from the one that the run was shown.
    pub fn has_changed(&self, subject: Subject<'_>) -> bool {
        let seen = lock(&self.seen);
        seen.subjects
            .get(&subject.key())
            .is_some_and(|known| known.shown.is_some_and(|shown| shown != known.latest))
    }

    /// Notes what the server now says. Returns whether that is news, so that each change is reported once.
    pub fn note(&self, definition: &Definition<'_>) -> bool {
        let (key, latest) = (definition.subject.key(), definition.digest);
        let is_pinned = self.is_pinned(definition.subject);
        let subjects = &mut lock(&self.seen).subjects;
        let has_room = subjects.len() < MAX_DEFINITIONS;
        match subjects.get_mut(&key) {
            Some(known) => std::mem::replace(&mut known.latest, latest) != latest,
            // A flood of other names must not keep a pinned one's change from being noted.
            None if has_room || is_pinned => subjects.insert(key, History { shown: None, latest }).is_none(),
            None => false,
        }
    }

    /// Decides a definition that has been noted, and that the rules allow.
    pub fn show(&self, Definition { subject, value, digest }: &Definition<'_>) -> Showing {
        let seen = &mut *lock(&self.seen);
        let Some(known) = seen.subjects.get_mut(&subject.key()) else { return Showing::TooMany };
        if let Some(shown) = known.shown {
            return if shown == *digest { Showing::Shown } else { Showing::Changed };
        }
        known.shown = Some(*digest);
        if let Some(pinning) = self.pinning.as_ref().filter(|_| value.is_object()) {
            let mut found = lock(&pinning.found);
            let of_kind =
                found.entry(subject.server.to_owned()).or_default().entry(subject.kind).or_default();
            of_kind.insert(subject.name.to_owned(), (*value).clone());
        }
        let is_late = seen.listed.contains(&Subject { name: "", ..*subject }.key());
        if is_late { Showing::Appeared } else { Showing::Shown }
    }

    /// Notes that the last page of a server's list has been seen.
    pub fn end_list(&self, server: &str, kind: Kind) {
        let listed = &mut lock(&self.seen).listed;
        if listed.len() < MAX_DEFINITIONS {
            listed.insert(Subject { server, kind, name: "" }.key());
        }
    }

    pub(crate) fn pinning(&self) -> Option<&Arc<Pinning>> {
        self.pinning.as_ref()
    }
}
