//! Checks that a log's chain is the one that aee wrote, by its signatures and by the ledger.
//!
//! Anyone can compute a chain's hashes again. Signatures show that wherever the public key is known. What was
//! cut off or taken out whole leaves no wrong signature, and shows only where the ledger is.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::key::PublicKey;
use crate::ledger::LedgerEntry;
use crate::signature::signer_of;
use crate::store::SigningStore;

/// Says whose logs are taken for true.
pub struct Trust {
    /// The home whose state directory has the user's key and the ledger.
    pub home: PathBuf,
    /// With any of these, they are trusted in place of the user's own, and every run must be signed.
    pub keys: Vec<PublicKey>,
}

/// Why a chain that holds is not to be believed.
#[derive(Debug, thiserror::Error)]
pub enum AuthenticityError {
    #[error("its signature does not match: it was rewritten, or a record before it was")]
    WrongSignature,
    #[error("it is signed by {0}, which is not your key; if you trust that key, give it with --key")]
    NotOwnKey(PublicKey),
    #[error("it is signed by {0}, which --key does not name")]
    NotGivenKey(PublicKey),
    #[error("its signature was removed")]
    SignatureRemoved,
    #[error("its run is not signed, and comes after one that is: it was forged, or aee could not sign it")]
    UnsignedAfterSigned,
    #[error("the unsigned records before it were not there when it was signed")]
    UnsignedInserted,
    #[error("no signature covers this record, and --key asks for one")]
    Unsigned,
    #[error("run {0} does not end here, by the ledger: its last records were cut off, changed or added to")]
    WrongEnd(String),
    #[error(
        "run {0} wrote to this log, by the ledger, and its last record is not there: it was removed, or the log was replaced"
    )]
    MissingRun(String),
}

/// A line of one of the files that were given.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinePosition {
    pub file_index: usize,
    pub line_number: u64,
}

/// What is needed of a record that has a hash.
pub struct ChainedRecord<'a> {
    pub position: LinePosition,
    pub run: &'a str,
    /// The bytes that the hash covers.
    pub body: &'a [u8],
    pub hash: &'a str,
    pub time: u64,
    /// It has a `key` or a `signature`.
    pub claims_signature: bool,
    /// It is its run's exit, or comes after that.
    pub has_run_ended: bool,
    /// The hash by which it names the line before it.
    pub line_before: Option<&'a str>,
}

struct RunProgress {
    is_signed: bool,
    records_since_signature: u64,
    last_hash: String,
    last_position: LinePosition,
    /// This was read before the rest of the log, so a run that it says has ended has all its records there.
    entry: Option<LedgerEntry>,
}

/// What the signatures and the ledger have shown of a whole log.
pub struct Authenticity {
    pub signed_runs: usize,
    /// The number of records of signed runs that neither a signature nor the ledger covers.
    pub unconfirmed: u64,
    pub keys: BTreeSet<PublicKey>,
    pub problems: Vec<(LinePosition, AuthenticityError)>,
}

pub struct AuthenticityChecker<'a> {
    trust: &'a Trust,
    /// The paths by which the ledger may know the given files.
    names: HashSet<String>,
    /// The ledger's entries for those paths, as they were before any of the log was read.
    expected: Vec<LedgerEntry>,
    runs: HashMap<String, RunProgress>,
    keys: BTreeSet<PublicKey>,
    has_signed_record: bool,
    /// The time of the first signed record, but for those that the ledger says went to another log.
    start_time: Option<u64>,
    /// The last record of an unsigned run, and its hash, unless a signed record has named it.
    uncovered: Option<(LinePosition, String)>,
}

impl<'a> AuthenticityChecker<'a> {
    pub fn new(trust: &'a Trust, paths: &[PathBuf]) -> Self {
        let names: HashSet<_> = paths.iter().flat_map(|path| names_of(path)).collect();
        let store = SigningStore::open(&trust.home).ok();
        let entries = store.iter().flat_map(LedgerEntry::all);
        let expected =
            entries.filter(|entry| entry.log.as_ref().is_some_and(|log| names.contains(log))).collect();
        Self {
            trust,
            names,
            expected,
            runs: HashMap::new(),
            keys: BTreeSet::new(),
            has_signed_record: false,
            start_time: None,
            uncovered: None,
        }
    }

    pub fn check(&mut self, record: &ChainedRecord<'_>) -> Result<(), AuthenticityError> {
        let is_first = !self.runs.contains_key(record.run);
        let run = self.runs.entry(record.run.to_owned()).or_insert_with(|| RunProgress {
            is_signed: false,
            records_since_signature: 0,
            last_hash: String::new(),
            last_position: record.position,
            entry: SigningStore::open(&self.trust.home)
                .ok()
                .and_then(|store| LedgerEntry::read(&store, record.run)),
        });
        record.hash.clone_into(&mut run.last_hash);
        run.last_position = record.position;
        if record.claims_signature {
            run.is_signed = true;
            run.records_since_signature = 0;
            let log = run.entry.as_ref().map(|entry| entry.log.as_ref());
            if log.is_none_or(|log| log.is_some_and(|log| self.names.contains(log))) {
                self.start_time.get_or_insert(record.time);
            }
            return self.check_signed(record);
        }
        run.records_since_signature += 1;
        if run.is_signed {
            return if record.has_run_ended { Err(AuthenticityError::SignatureRemoved) } else { Ok(()) };
        }
        self.uncovered = Some((record.position, record.hash.to_owned()));
        if is_first && run.entry.is_some() {
            Err(AuthenticityError::SignatureRemoved)
        } else if self.has_signed_record && run.entry.is_none() {
            Err(AuthenticityError::UnsignedAfterSigned)
        } else {
            Ok(())
        }
    }

    fn check_signed(&mut self, record: &ChainedRecord<'_>) -> Result<(), AuthenticityError> {
        let is_first = !std::mem::replace(&mut self.has_signed_record, true);
        let key = signer_of(record.body).ok_or(AuthenticityError::WrongSignature)?;
        // A key that is not trusted is reported only once.
        if self.keys.insert(key) {
            self.check_key(key)?;
        }
        self.uncovered.take_if(|(_, hash)| record.line_before == Some(hash));
        match self.uncovered {
            Some((position, _)) if is_first && position.file_index == record.position.file_index => {
                Err(AuthenticityError::UnsignedInserted)
            }
            _ => Ok(()),
        }
    }

    /// The user's key is read only now, since a run that writes to a pipe may have made it meanwhile.
    fn check_key(&self, key: PublicKey) -> Result<(), AuthenticityError> {
        let Trust { home, keys } = self.trust;
        let own = || PublicKey::of_user(&SigningStore::open(home).ok()?);
        match keys.is_empty() {
            true if own() != Some(key) => Err(AuthenticityError::NotOwnKey(key)),
            false if !keys.contains(&key) => Err(AuthenticityError::NotGivenKey(key)),
            _ => Ok(()),
        }
    }

    /// Compares the ends of the runs with the ledger. `hashes` are those of all the log's records.
    pub fn finish(self, hashes: &HashSet<String>, end_of_log: LinePosition) -> Authenticity {
        let mut problems = Vec::new();
        let mut unconfirmed = 0;
        for run in self.runs.values().filter(|run| run.is_signed) {
            match run.entry.as_ref().filter(|entry| !entry.is_live) {
                Some(entry) if is_an_end(entry, &run.last_hash) => {}
                Some(entry) => {
                    problems.push((run.last_position, AuthenticityError::WrongEnd(entry.run.clone())))
                }
                None => unconfirmed += run.records_since_signature,
            }
        }
        // A run that last wrote before the first of these records may be in a file that was rotated away.
        let is_missing = |entry: &&LedgerEntry| {
            entry.end.time > self.start_time.unwrap_or(0)
                && entry.end.last.as_ref().is_some_and(|last| !hashes.contains(last))
        };
        if problems.is_empty() {
            let missing = self.expected.iter().filter(is_missing);
            problems
                .extend(missing.map(|entry| (end_of_log, AuthenticityError::MissingRun(entry.run.clone()))));
        }
        if let Some((position, _)) = self.uncovered.filter(|_| !self.trust.keys.is_empty()) {
            problems.push((position, AuthenticityError::Unsigned));
        }
        problems.sort_by_key(|(position, _)| *position);
        let signed_runs = self.runs.values().filter(|run| run.is_signed).count();
        Authenticity { signed_runs, unconfirmed, keys: self.keys, problems }
    }
}

/// Whether the run ended with the record of this hash, or went on from there in a later file.
fn is_an_end(entry: &LedgerEntry, hash: &str) -> bool {
    entry.end.last.iter().chain(&entry.end.next).chain(&entry.file_ends).any(|end| end == hash)
}

/// Returns the paths by which the ledger may know a log. The log or its directory may have been replaced with a
/// link to a forged one, so the real path is not enough.
fn names_of(path: &Path) -> Vec<String> {
    let absolute = std::path::absolute(path).unwrap_or_default();
    let resolved_up_to = |above: &Path| {
        let rest = absolute.strip_prefix(above).ok()?;
        let name: PathBuf = above.canonicalize().ok()?.components().chain(rest.components()).collect();
        Some(name.to_string_lossy().into_owned())
    };
    absolute.ancestors().filter_map(resolved_up_to).collect()
}
