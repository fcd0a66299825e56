//! Sorts the lines of a log into runs, and passes those of one run on.
//!
//! The log is read once. Only the run that is chosen so far is summed up, and a later one takes its place.

use std::collections::HashMap;

use aee_audit::Verification;

use crate::error::ReportError;
use crate::gaps::UnreadLines;
use crate::record::{Event, Record};
use crate::report::{Report, ReportBuilder};
use crate::run::Run;
use crate::words::clip;

const MAX_IDS_IN_ERROR: usize = 5;

/// Says which run to report on. Of those that match, it is the one that began last.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub sandbox: Option<&'a str>,
    /// A run's ID, or the start of one.
    pub run: Option<&'a str>,
}

#[derive(Default)]
pub struct RunSorter<'a> {
    selection: Selection<'a>,
    /// Each run with the hash of its last record, in the order of their first records.
    runs: Vec<(Run, Option<String>)>,
    by_id: HashMap<String, usize>,
    chosen: Option<(usize, ReportBuilder)>,
    /// The number of runs so far from a release that gave them no ID.
    unnamed_runs: u64,
    unread: UnreadLines,
}

impl<'a> RunSorter<'a> {
    pub fn new(selection: Selection<'a>) -> Self {
        Self { selection, ..Self::default() }
    }

    /// Takes one line. `is_terminated` is false for a last line that no newline ends.
    pub fn add_line(&mut self, line: &[u8], number: u64, is_terminated: bool) {
        match Record::parse(line) {
            Some(record) => self.add(&record),
            None if line.is_empty() => {}
            None if is_terminated => self.unread.add(number),
            None => self.unread.is_last_torn = true,
        }
    }

    fn add(&mut self, record: &Record) {
        let id = record.metadata.correlation_uid.clone().unwrap_or_else(|| {
            self.unnamed_runs += u64::from(self.unnamed_runs == 0 || record.event() == Event::Launch);
            format!("old-{}", self.unnamed_runs)
        });
        let index = self.by_id.get(&id).copied().unwrap_or_else(|| self.begin(id, record));
        let Some((run, last_hash)) = self.runs.get_mut(index) else { return };
        // A record that was written during a rotation may end one file and start the next.
        if last_hash.is_some() && *last_hash == record.aee().hash {
            return;
        }
        last_hash.clone_from(&record.aee().hash);
        run.add(record);
        if let Some((_, builder)) = self.chosen.as_mut().filter(|(chosen, _)| *chosen == index) {
            builder.add(record, run);
        }
    }

    fn begin(&mut self, id: String, first: &Record) -> usize {
        let run = Run {
            id: id.clone(),
            sandbox: first.aee().sandbox.clone(),
            policy_hash: first.aee().policy_hash.clone(),
            first_time: first.time,
            has_launch: first.event() == Event::Launch,
            ..Run::default()
        };
        let index = self.runs.len();
        let chosen = self.chosen.as_ref().and_then(|(chosen, _)| self.runs.get(*chosen));
        // A run whose launch was rotated away began before any whose launch is here.
        let is_better = chosen.is_none_or(|(chosen, _)| {
            self.selection.run != Some(&chosen.id)
                && (run.has_launch || !chosen.has_launch || self.selection.run == Some(&run.id))
        });
        if is_better && self.matches(&run) {
            self.chosen = Some((index, ReportBuilder::default()));
        }
        self.runs.push((run, None));
        self.by_id.insert(id, index);
        index
    }

    fn matches(&self, run: &Run) -> bool {
        self.selection.sandbox.is_none_or(|name| run.sandbox.as_deref() == Some(name))
            && self.selection.run.is_none_or(|start| run.id.starts_with(start))
    }

    /// Returns the report on the chosen run. `log` is what to call the files.
    pub fn finish(mut self, log: String, verification: &Verification) -> Result<Report, ReportError> {
        if self.runs.is_empty() {
            let is_empty = self.unread.count == 0 && !self.unread.is_last_torn;
            return Err(if is_empty { ReportError::Empty { log } } else { ReportError::NoRecords { log } });
        }
        let Some((index, builder)) = self.chosen.take() else {
            return Err(ReportError::NoSuchRun { log, ids: self.latest_ids(|_| true) });
        };
        let matching = Vec::from_iter(self.runs.iter().map(|(run, _)| run).filter(|run| self.matches(run)));
        if let Some(start) = self.selection.run
            && matching.len() > 1
            && matching.iter().all(|run| run.id != start)
        {
            return Err(ReportError::AmbiguousRun { ids: self.latest_ids(|run| self.matches(run)) });
        }
        let mut others = Vec::from_iter(self.runs.into_iter().map(|(run, _)| run));
        let run = others.remove(index);
        Ok(builder.finish(log, run, others, &self.unread, verification))
    }

    fn latest_ids(&self, is_wanted: impl Fn(&Run) -> bool) -> String {
        let wanted = self.runs.iter().rev().filter(|(run, _)| is_wanted(run));
        Vec::from_iter(wanted.take(MAX_IDS_IN_ERROR).map(|(run, _)| clip(&run.id, 40))).join(", ")
    }
}
