//! Collects the files that were copied out of the sandbox over the control socket.

use std::collections::{BTreeMap, HashSet};

use serde::Serialize;

use crate::record::{Caller, Record};

/// The requests to read one file, which the policy did not deny. The log does not say whether it was there.
#[derive(Serialize)]
pub struct CopiedFile {
    /// It is spelt as in a policy, without the quotes.
    pub path: String,
    pub count: u64,
    pub first_time: u64,
    /// Who asked first.
    pub by: Option<Caller>,
}

/// A path, and the hash of the policy in force. A denial is not always recorded again, so one stands for all
/// the requests under the same policy.
type Read = (String, Option<String>);

#[derive(Default)]
pub struct Copies {
    asked: Vec<(Read, u64, Option<Caller>)>,
    denied: HashSet<Read>,
}

fn read_of(record: &Record) -> Option<Read> {
    let path = record.aee().request.strip_prefix("read \"")?.strip_suffix('"')?;
    Some((path.to_owned(), record.aee().policy_hash.clone()))
}

impl Copies {
    pub fn add_order(&mut self, record: &Record) {
        if let Some(read) = read_of(record).filter(|_| !record.is_denied()) {
            self.asked.push((read, record.time, record.aee().by.clone()));
        }
    }

    pub fn add_denial(&mut self, record: &Record) {
        self.denied.extend(read_of(record));
    }

    /// Returns the files in the order in which they were first asked for.
    pub fn finish(self) -> Vec<CopiedFile> {
        let mut files = BTreeMap::new();
        for ((path, _), first_time, by) in
            self.asked.into_iter().filter(|(read, ..)| !self.denied.contains(read))
        {
            files.entry(path.clone()).or_insert(CopiedFile { path, count: 0, first_time, by }).count += 1;
        }
        let mut files = Vec::from_iter(files.into_values());
        files.sort_by_key(|file| file.first_time);
        files
    }
}
