//! Checks each record's hash, and that no record is missing between two others. `authenticity` then checks
//! who wrote them.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use crate::authenticity::{AuthenticityChecker, AuthenticityError, ChainedRecord, LinePosition, Trust};
use crate::chain::{hash, reference_to, split_hash};
use crate::ocsf::EventType;
use crate::reader::{LineReader, trim_line};

const MAX_PROBLEMS: usize = 20;

/// The result of checking a log. It is also the JSON that `aee-shim log --verify` prints.
#[derive(Default, Serialize)]
pub struct Verification {
    pub ok: bool,
    pub records: u64,
    pub runs: usize,
    /// The number of runs that are signed. The others come from an earlier release, or had no key to use.
    pub signed: usize,
    /// The public keys that have signed them.
    pub keys: Vec<String>,
    /// The number of records that come after their run's last signature, and that no ledger confirms.
    pub unconfirmed: u64,
    /// The number of runs with no record of their exit, which are live, killed or cut off.
    pub unfinished: usize,
    /// The number of runs that began in a file which was rotated away, and was not given.
    pub begun_earlier: usize,
    /// The number of records at the start that come from a release which did not chain them.
    pub unchained: u64,
    /// The number of records that runs say they could not write.
    pub lost: u64,
    pub last_hash: Option<String>,
    pub problems: Vec<Problem>,
    /// The files have only blank lines, if any.
    #[serde(skip)]
    pub is_empty: bool,
}

/// A line at which the chain does not hold.
#[derive(Serialize)]
pub struct Problem {
    pub file: String,
    pub line: u64,
    pub message: String,
}

/// A file of the log that could not be opened or read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ReadError {
    path: PathBuf,
    cause: io::Error,
}

/// Why the chain does not hold.
#[derive(Debug, thiserror::Error)]
enum ChainError {
    #[error("the log is empty")]
    EmptyLog,
    #[error("no record has a hash: an earlier release wrote them, or the hashes were removed")]
    NoHashes,
    #[error("it is not a whole record; a log has one a line, in UTF-8")]
    NotARecord,
    #[error("it does not end with its hash: it was added, changed or reformatted")]
    MissingHash,
    #[error("it was changed: its hash does not match")]
    WrongHash,
    #[error(
        "it does not follow the record before it: one was removed, added, moved or rewritten, or the files of a rotated log are not all given, oldest first"
    )]
    BrokenLink,
    #[error(transparent)]
    NotAuthentic(#[from] AuthenticityError),
}

struct ChainChecker<'a> {
    verification: Verification,
    authenticity: AuthenticityChecker<'a>,
    /// The last line that was not blank.
    position: LinePosition,
    /// Each run's last hash, and whether it has ended.
    runs: HashMap<String, (String, bool)>,
    /// The hashes that a record may refer to: those of the last unchained line, and of each chained one.
    earlier: HashSet<String>,
    /// The runs that have had a record in the present file.
    in_this_file: HashSet<String>,
}

/// Checks the files of one log, given oldest first.
pub fn verify(paths: &[PathBuf], trust: &Trust) -> Result<Verification, ReadError> {
    let mut checker = ChainChecker {
        verification: Verification::default(),
        authenticity: AuthenticityChecker::new(trust, paths),
        position: LinePosition::default(),
        runs: HashMap::new(),
        earlier: HashSet::new(),
        in_this_file: HashSet::new(),
    };
    for (file_index, path) in paths.iter().enumerate() {
        checker.check_file(file_index, path).map_err(|cause| ReadError { path: path.clone(), cause })?;
    }
    let ChainChecker { mut verification, authenticity, position, runs, earlier, .. } = checker;
    let problem = |LinePosition { file_index, line_number }, error: ChainError| Problem {
        file: paths.get(file_index).map(|path| path.to_string_lossy().into_owned()).unwrap_or_default(),
        line: line_number,
        message: error.to_string(),
    };
    if verification.records == 0 && verification.problems.is_empty() {
        verification.is_empty = verification.unchained == 0;
        let error = if verification.is_empty { ChainError::EmptyLog } else { ChainError::NoHashes };
        verification.problems.push(problem(LinePosition { file_index: 0, line_number: 1 }, error));
    }
    let found = authenticity.finish(&earlier, position);
    // A chain that is broken already would differ from the ledger too.
    if verification.problems.is_empty() {
        let problems = found.problems.into_iter().take(MAX_PROBLEMS);
        verification.problems.extend(problems.map(|(position, error)| problem(position, error.into())));
    }
    verification.signed = found.signed_runs;
    verification.unconfirmed = found.unconfirmed;
    verification.keys = found.keys.iter().map(ToString::to_string).collect();
    let unfinished = runs.values().filter(|(_, ended)| !ended).count();
    Ok(Verification { ok: verification.problems.is_empty(), runs: runs.len(), unfinished, ..verification })
}

impl ChainChecker<'_> {
    fn check_file(&mut self, file_index: usize, path: &Path) -> io::Result<()> {
        let mut lines = LineReader::open(path)?;
        let mut number = 0;
        let mut is_last = false;
        self.in_this_file.clear();
        while !is_last && self.verification.problems.len() < MAX_PROBLEMS {
            let line = lines.read()?;
            is_last = line.is_none();
            number += 1;
            let line = line.as_deref().unwrap_or(trim_line(&lines.partial_line));
            if line.is_empty() {
                continue;
            }
            self.position = LinePosition { file_index, line_number: number };
            if let Err(error) = self.check(line) {
                let file = path.to_string_lossy().into_owned();
                self.verification.problems.push(Problem { file, line: number, message: error.to_string() });
            }
        }
        Ok(())
    }

    fn check(&mut self, line: &[u8]) -> Result<(), ChainError> {
        let name = reference_to(line);
        let checked = self.check_record(line);
        if self.verification.records == 0 {
            self.earlier.clear();
        }
        self.earlier.insert(name);
        checked
    }

    fn check_record(&mut self, line: &[u8]) -> Result<(), ChainError> {
        let record =
            serde_json::from_slice::<Value>(line).ok().filter(|record| record.get("class_uid").is_some());
        let record = record.ok_or(ChainError::NotARecord)?;
        let text = |pointer| record.pointer(pointer).and_then(Value::as_str);
        let number = |pointer| record.pointer(pointer).and_then(Value::as_u64);
        let Some(((body, own_hash), run)) = split_hash(line).zip(text("/metadata/correlation_uid")) else {
            if self.verification.records > 0
                || split_hash(line).is_some()
                || text("/unmapped/aee/hash").is_some()
            {
                return Err(ChainError::MissingHash);
            }
            self.verification.unchained += 1;
            return Ok(());
        };
        // A record that was written during a rotation may end one file and start the next.
        let is_first_here = self.in_this_file.insert(run.to_owned());
        if is_first_here
            && self.runs.get(run).is_some_and(|(last, _)| last == own_hash)
            && hash(body) == own_hash
        {
            return Ok(());
        }
        self.verification.records += 1;
        self.verification.lost =
            self.verification.lost.saturating_add(number("/unmapped/aee/lost").unwrap_or(0));
        self.verification.last_hash = Some(own_hash.to_owned());
        // The end of one of the run's programs has a `kind`.
        let is_exit = number("/type_uid") == Some(EventType::TERMINATE.type_uid().into())
            && text("/unmapped/aee/kind").is_none();
        let has_ended = is_exit || self.runs.get(run).is_some_and(|(_, ended)| *ended);
        let before = self.runs.insert(run.to_owned(), (own_hash.to_owned(), has_ended));
        let follows = match (number("/metadata/sequence"), before, text("/unmapped/aee/previous")) {
            (Some(0), None, Some(previous)) => self.earlier.contains(previous),
            (Some(0), None, None) => self.verification.unchained == 0,
            (Some(1..), Some((last, _)), Some(previous)) => last == previous,
            (Some(1..), None, Some(_)) if record.pointer("/unmapped/aee/rotated").is_some() => {
                self.verification.begun_earlier += 1;
                true
            }
            _ => false,
        };
        let follows = follows && text("/unmapped/aee/after").is_none_or(|other| self.earlier.contains(other));
        let authentic = self.authenticity.check(&ChainedRecord {
            position: self.position,
            run,
            body,
            hash: own_hash,
            time: number("/time").unwrap_or(0),
            claims_signature: text("/unmapped/aee/key").or(text("/unmapped/aee/signature")).is_some(),
            has_run_ended: has_ended,
            line_before: text("/unmapped/aee/after").or(text("/unmapped/aee/previous")),
        });
        if hash(body) != own_hash {
            return Err(ChainError::WrongHash);
        }
        if follows { Ok(authentic?) } else { Err(ChainError::BrokenLink) }
    }
}
