//! Words the parts of a report that the terminal and the page both show.

use crate::areas::Area;
use crate::copies::CopiedFile;
use crate::decisions::{Approval, Denial, Order};
use crate::files::{Change, FileChange};
use crate::fold::files;
use crate::network::{Destination, Push};
use crate::record::{Answer, Traffic};
use crate::report::Report;
use crate::run::Run;
use crate::words::{by, clip, counted, counts, date, duration, number, traffic};

const MAX_STATUSES: usize = 6;
pub const COPIES_HEADING: &str = "Files asked for over the control socket, and not denied";

impl Report {
    /// Returns the changes of each area that has any, under its heading.
    pub(crate) fn file_sections(&self) -> impl Iterator<Item = (&'static str, Area, &[FileChange])> {
        self.files.chunk_by(|a, b| a.area == b.area).filter_map(|files| {
            let area = files.first()?.area;
            let heading = match area {
                Area::Workspace if self.run.copy_on_write.is_empty() => "In the workspace",
                Area::Workspace => "In the workspace's layer",
                Area::Host if self.run.workspace.is_some() => "Outside the workspace",
                Area::Host => "In any folder",
                Area::Cache => "In the sandbox's caches, kept for its next run",
                Area::Private => "In the sandbox's private folders, thrown away at its end",
            };
            Some((heading, area, files))
        })
    }

    /// Returns the changes that are not in a folder of the sandbox's own.
    pub(crate) fn users_files(&self) -> &[FileChange] {
        self.files.split_at(self.files.partition_point(|file| file.area.is_users())).0
    }

    /// Counts the changes to the user's files by kind, and the others by area.
    pub(crate) fn file_totals(&self) -> String {
        let in_area = |area| self.files.iter().filter(|file| file.area == area).count() as u64;
        let others = [
            (in_area(Area::Cache), "in caches"),
            (in_area(Area::Private), "thrown away"),
            (self.undone_changes, "undone"),
        ];
        let others = others
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("{} {what}", number(count)));
        let users = Some(files::describe(self.users_files())).filter(|text| !text.is_empty());
        Vec::from_iter(users.into_iter().chain(others)).join("; ")
    }

    /// Explains the words in the list of files that need it, and what is not in the list.
    pub(crate) fn file_notes(&self) -> Vec<String> {
        let has = |change| self.files.iter().any(|file| file.change == change);
        let mut notes = Vec::new();
        if has(Change::Written) {
            notes.push("“written”: a new file was renamed into place, and may have replaced one.".to_owned());
        }
        if has(Change::Gone) {
            notes.push("“gone”: a new file was renamed into place, and later removed.".to_owned());
        }
        if self.temporary_files > 0 {
            notes.push(format!(
                "Not listed: {}, created and deleted again.",
                counted(self.temporary_files, "temporary file")
            ));
        }
        if self.undone_changes > 0 {
            notes.push(format!(
                "Not listed: {} that a rollback undid.",
                counted(self.undone_changes, "change")
            ));
        }
        notes
    }

    pub(crate) fn denial_count(&self) -> u64 {
        self.denials.iter().map(|denial| denial.count).sum()
    }

    pub(crate) fn failed_programs(&self) -> u64 {
        self.programs.iter().filter(|program| program.has_failed()).count() as u64
    }

    pub(crate) fn requests(&self) -> u64 {
        self.destinations.iter().map(|destination| destination.requests).sum()
    }

    pub(crate) fn traffic(&self) -> Option<Traffic> {
        let mut total = None;
        for destination in &self.destinations {
            Traffic::add(&mut total, destination.traffic);
        }
        total
    }
}

impl Run {
    pub fn command(&self) -> &str {
        match &self.command {
            Some(command) => command,
            None if self.has_launch || self.exit_message.is_some() => {
                "(none of its own: started to take those of exec)"
            }
            None => "(the command is not in the log)",
        }
    }

    /// Says where the changes of a copy-on-write run went.
    pub fn layer_note(&self) -> Option<String> {
        let name = clip(self.sandbox.as_deref().unwrap_or("NAME"), 80);
        (!self.copy_on_write.is_empty())
            .then(|| format!("copy-on-write: the workspace is untouched until `aee-shim apply {name}`"))
    }

    pub fn when(&self) -> String {
        let at_least = if self.has_launch && self.exit_message.is_some() { "" } else { "at least " };
        format!(
            "{}, for {at_least}{}",
            date(self.first_time),
            duration(self.last_time.saturating_sub(self.first_time))
        )
    }

    pub fn outcome(&self) -> String {
        match (&self.exit_message, self.exit_code) {
            (Some(message), Some(code)) => format!("{} with status {code}", clip(message, 80)),
            (Some(message), None) => clip(message, 80),
            (None, _) => "no exit recorded".into(),
        }
    }
}

impl Denial {
    pub fn reason(&self) -> String {
        match &self.because {
            Some(because) => format!("by {} ({because})", self.rule),
            None => format!("by {}", self.rule),
        }
    }
}

impl Answer {
    pub fn word(self) -> &'static str {
        match self {
            Self::Approved => "approved",
            Self::Rejected => "rejected",
            Self::Withdrawn => "withdrawn",
            Self::Unanswered => "unanswered",
        }
    }
}

impl Approval {
    /// Says who answered, after how long, and which rule asked.
    pub fn circumstances(&self) -> String {
        let waited =
            self.asked_time.zip(self.answered_time).map(|(asked, answered)| answered.saturating_sub(asked));
        let waited = waited.map(|time| format!("after {}", duration(time)));
        let parts = [self.by.as_ref().map(by), waited, Some(format!("asked by {}", self.rule))];
        Vec::from_iter(parts.into_iter().flatten()).join(", ")
    }

    pub fn time(&self) -> u64 {
        self.asked_time.or(self.answered_time).unwrap_or_default()
    }
}

impl Order {
    pub fn label(&self) -> String {
        if self.refused { "refused".into() } else { clip(&self.order.to_lowercase(), 10) }
    }
}

impl CopiedFile {
    /// Says who asked, and how often.
    pub fn circumstances(&self) -> String {
        let times = (self.count > 1).then(|| counted(self.count, "time"));
        Vec::from_iter(self.by.as_ref().map(by).into_iter().chain(times)).join(", ")
    }
}

impl Destination {
    /// Counts its connections, requests, statuses and bytes.
    pub fn totals(&self) -> String {
        let mut parts = vec![counts([(self.connections, "connection"), (self.requests, "request")])];
        if !self.statuses.is_empty() {
            parts.push(format!("status {}", self.statuses.describe(MAX_STATUSES)));
        } else if self.requests > 0 {
            parts.push("no response recorded".into());
        }
        parts.extend(self.traffic.map(traffic));
        parts.retain(|part| !part.is_empty());
        parts.join("; ")
    }
}

impl Push {
    pub fn target(&self) -> String {
        let status = self.status.map(|code| format!(", status {code}")).unwrap_or_default();
        format!("{}{status}", self.url)
    }
}

/// Says how many of `total` items were left out after the first `shown`.
pub fn left_out(total: usize, shown: usize) -> Option<String> {
    (total > shown).then(|| format!("and {} more", number((total - shown) as u64)))
}
