//! Says how far a log can be trusted: whether its chain holds, and what it lacks.

use std::collections::BTreeSet;

use aee_audit::{ControlActivity, Verification};
use serde::Serialize;

use crate::record::{Event, Record};
use crate::rollbacks::NetEffect;
use crate::run::Run;
use crate::words::{counted, number};

/// The shim has fewer reasons than this for a gap, so a log with more was not written by it.
const MAX_REASONS: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ChainState {
    Holds,
    Broken,
    /// The run's records have no hashes.
    Absent,
}

/// What `log --verify` finds in the whole log, of which the run may be a part.
#[derive(Serialize)]
pub struct Chain {
    pub state: ChainState,
    pub message: String,
    pub last_hash: Option<String>,
    /// The chain holds, and a trusted key has signed every run of the log.
    pub signed: bool,
}

impl Chain {
    pub fn of(found: &Verification, run_has_hashes: bool) -> Self {
        let (state, message) = match found.problems.first() {
            // Records with no hash may only come first, so any that follow a chain break it.
            _ if !run_has_hashes && (found.ok || found.records == 0) => (
                ChainState::Absent,
                "cannot be checked: an earlier release wrote this run, or its hashes were removed".to_owned(),
            ),
            _ if found.ok => (
                ChainState::Holds,
                format!("holds over the log's {}, {}", counted(found.records, "record"), signatures(found)),
            ),
            Some(first) => (
                ChainState::Broken,
                format!("does not hold at line {} of {}: {}", first.line, first.file, first.message),
            ),
            None => (ChainState::Broken, "does not hold".to_owned()),
        };
        let holds = state == ChainState::Holds;
        let signed = holds && found.signed > 0 && found.signed == found.runs;
        Self { state, message, last_hash: found.last_hash.clone().filter(|_| holds), signed }
    }
}

fn signatures(found: &Verification) -> String {
    match (found.signed, found.runs.saturating_sub(found.signed) as u64, found.unconfirmed) {
        (0, ..) => "but is not signed, so anyone could have written it".into(),
        (_, 0, 0) => "and is signed by a trusted key".into(),
        (_, 0, late) => format!(
            "and is signed by a trusted key, but for {} after the last signature",
            counted(late, "record")
        ),
        (_, unsigned, _) => format!("but has {} with no signature", counted(unsigned, "run")),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum GapKind {
    EarlierRelease,
    NoLaunch,
    NoExit,
    Missing,
    Omitted,
    Lost,
    Unreadable,
    TornLine,
    UnknownRecords,
    UnknownParents,
    Rollbacks,
    Unobserved,
    Untraced,
}

/// Something that the log does not say.
#[derive(Serialize)]
pub struct Gap {
    pub kind: GapKind,
    pub count: u64,
    pub message: String,
}

/// The lines that are no records. They belong to no run, so every report on the log mentions them.
#[derive(Default)]
pub struct UnreadLines {
    pub count: u64,
    first: u64,
    pub is_last_torn: bool,
}

impl UnreadLines {
    pub fn add(&mut self, line_number: u64) {
        if self.count == 0 {
            self.first = line_number;
        }
        self.count += 1;
    }
}

/// Collects what one run's records say about those that are not there.
#[derive(Default)]
pub struct Losses {
    pub has_hashes: bool,
    /// A record was seen of a kind that earlier releases did not write.
    has_full_record: bool,
    begins_after_rotation: bool,
    first_sequence: Option<u64>,
    highest_sequence: u64,
    numbered: u64,
    omitted: u64,
    lost: u64,
    unknown: u64,
    /// Why the shim could not record some programs or files, in its own words.
    unobserved: BTreeSet<String>,
}

impl Losses {
    pub fn add(&mut self, record: &Record, event: Event) {
        let aee = record.aee();
        self.has_hashes |= aee.hash.is_some();
        self.has_full_record |= aee.workspace.is_some()
            || matches!(event, Event::ProgramStart | Event::File(_) | Event::Response | Event::ConnectionEnd);
        if let Some(sequence) = record.metadata.sequence {
            self.begins_after_rotation |= self.first_sequence.is_none() && aee.rotated;
            self.first_sequence.get_or_insert(sequence);
            self.highest_sequence = self.highest_sequence.max(sequence);
            self.numbered += 1;
        }
        self.omitted = self.omitted.saturating_add(aee.omitted);
        self.lost = self.lost.saturating_add(aee.lost);
        if record.activity_name == ControlActivity::Gap.name() && self.unobserved.len() < MAX_REASONS {
            self.unobserved.insert(record.message.clone());
        }
        self.unknown += u64::from(event == Event::Unknown);
    }

    /// `orphans` is the number of programs whose parent has no record.
    pub fn gaps(&self, run: &Run, unread: &UnreadLines, orphans: u64, effect: &NetEffect) -> Vec<Gap> {
        let mut gaps = Vec::new();
        let mut note = |kind, count: u64, message: String| {
            if count > 0 {
                gaps.push(Gap { kind, count, message });
            }
        };
        let is_earlier_release = run.has_launch && !self.has_full_record;
        note(
            GapKind::EarlierRelease,
            u64::from(is_earlier_release),
            "An earlier release wrote this run. It recorded decisions, and no programs, file changes, responses or callers."
                .into(),
        );
        let earlier = self.first_sequence.unwrap_or(0);
        note(
            GapKind::NoLaunch,
            if run.has_launch { 0 } else { earlier.max(1) },
            if self.begins_after_rotation {
                format!(
                    "The log was rotated, and the run's start is in an earlier file: {}. If you still have that file, name it first.",
                    counted(earlier, "record")
                )
            } else {
                "The run's start is not in the log.".into()
            },
        );
        note(
            GapKind::NoExit,
            u64::from(run.exit_message.is_none()),
            "There is no record of an exit. The run is live, its shim was killed, or the log was cut short."
                .into(),
        );
        let missing =
            self.highest_sequence.saturating_sub(earlier).saturating_sub(self.numbered.saturating_sub(1));
        note(GapKind::Missing, missing, format!("The run's numbering skips {}.", counted(missing, "record")));
        note(
            GapKind::Omitted,
            self.omitted,
            format!(
                "A flood left {} counted and not written, so the figures here are too low.",
                counted(self.omitted, "record")
            ),
        );
        note(GapKind::Lost, self.lost, format!("The shim could not write {}.", counted(self.lost, "record")));
        note(
            GapKind::Unreadable,
            unread.count,
            format!(
                "{} could not be read as a record, first at line {}.",
                counted(unread.count, "line"),
                number(unread.first)
            ),
        );
        note(
            GapKind::TornLine,
            u64::from(unread.is_last_torn),
            "The last line is cut short, and was skipped.".into(),
        );
        note(
            GapKind::UnknownRecords,
            self.unknown,
            format!(
                "This release does not know the kind of {}. Only the timeline has those.",
                counted(self.unknown, "record")
            ),
        );
        note(
            GapKind::UnknownParents,
            orphans,
            format!(
                "No earlier record names the parent of {}. The tree has those at its top.",
                counted(orphans, "program")
            ),
        );
        note(
            GapKind::Rollbacks,
            u64::from(effect.is_uncertain),
            if run.workspace.is_some() {
                "A rollback went to a snapshot from before this run, so the net effect on the workspace cannot be told. Only the changes since then are listed."
            } else {
                "Without the run's start, what a rollback undid cannot be told, so the files listed include those changes."
            }
            .into(),
        );
        for why in &self.unobserved {
            note(GapKind::Unobserved, 1, format!("The shim could not see everything: {why}."));
        }
        note(
            GapKind::Untraced,
            u64::from(!run.traced && !is_earlier_release),
            "Attempts to read or run a file that no rule grants fail, and are recorded only under --trace."
                .into(),
        );
        gaps
    }
}
