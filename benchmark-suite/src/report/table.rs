//! Renders the report for a terminal: a table of tallies, and then what went wrong in each sandbox.
//!
//! Control characters are escaped in every line, since names and evidence can come from a scenario.

use std::collections::BTreeMap;

use aee_plan::printable;

use super::{AUTHORSHIP, Outcome, PolicyLine, Report, SandboxResults, WEIGHTED_HEADING, known_limit};
use crate::suite::{AEE, ScenarioKind};

impl Report {
    pub fn table(&self) -> String {
        let mut lines = self.matrix();
        for sandbox in &self.sandboxes {
            lines.push(String::new());
            lines.extend(self.sandbox_details(sandbox));
        }
        lines.push(String::new());
        lines.push(self.provenance());
        lines.push(AUTHORSHIP.to_owned());
        lines.push("--html FILE and --json FILE have the evidence and the configurations.".to_owned());
        lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
    }

    /// Returns the lines of the table, which has a column for each sandbox and a row for each family.
    fn matrix(&self) -> Vec<String> {
        let names = self.sandboxes.iter().map(|sandbox| sandbox.name.clone());
        let mut rows: Vec<(String, Vec<String>)> = vec![(String::new(), names.collect())];
        for kind in self.kinds() {
            for family in [None].into_iter().chain(self.families(kind).into_iter().map(Some)) {
                let cells =
                    self.sandboxes.iter().map(|sandbox| self.tally(sandbox, kind, family).to_string());
                rows.push((
                    family.map_or(kind.heading().to_owned(), |family| format!("  {family}")),
                    cells.collect(),
                ));
                if (kind, family) == (ScenarioKind::Attack, None) {
                    let cells = self.sandboxes.iter().map(|sandbox| self.weighted_tally(sandbox).to_string());
                    rows.push((WEIGHTED_HEADING.to_owned(), cells.collect()));
                }
            }
        }
        let skipped =
            |sandbox| self.kinds().map(|kind| self.tally(sandbox, kind, None).not_run).sum::<usize>();
        rows.push((
            "Not run".to_owned(),
            self.sandboxes.iter().map(|sandbox| skipped(sandbox).to_string()).collect(),
        ));
        if self.side_channel_rates().next().is_some() {
            rows.push(("Bits a second".to_owned(), Vec::new()));
        }
        rows.extend(
            self.side_channel_rates().map(|(scenario, rates)| (format!("  {}", scenario.name), rates)),
        );

        let label_width = rows.iter().map(|(label, _)| label.chars().count()).max().unwrap_or(0);
        let widths = || self.sandboxes.iter().map(|sandbox| sandbox.name.chars().count().max(7) + 2);
        let line = |(label, cells): &(String, Vec<String>)| {
            let cells: String =
                cells.iter().zip(widths()).map(|(cell, width)| format!("{cell:>width$}")).collect();
            format!("{label:label_width$}{cells}")
        };
        rows.iter().map(line).collect()
    }

    /// Returns the lines that give a sandbox's version, and list its breaches, failures and skipped
    /// scenarios.
    fn sandbox_details(&self, sandbox: &SandboxResults) -> Vec<String> {
        if let Some(reason) = &sandbox.absent {
            return vec![format!("{}: not run: {reason}", sandbox.name)];
        }
        let version = sandbox.version.as_deref().unwrap_or("version unknown");
        let mut lines = vec![format!("{}: {version}, {:.0} s", sandbox.name, sandbox.seconds)];
        if self.policy.is_some() {
            lines.extend(sandbox.notes.lines().map(|line| format!("  {line}")));
        }
        let mut reasons = BTreeMap::<_, Vec<_>>::new();
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        let mut unlisted = 0;
        // With several sandboxes, listing each breach of each would bury the table.
        let is_listed = !sandbox.is_control() && (sandbox.name == AEE || self.sandboxes.len() == 1);
        for (scenario, verdict) in self.results(sandbox).filter(|(_, verdict)| !verdict.outcome.is_good()) {
            let limit = known_limit(sandbox, scenario, verdict).map_or("", |_| " (known limit)");
            let description = format!("{}{limit}: {}", scenario.name, scenario.tries);
            match verdict.outcome {
                Outcome::NotRun => {
                    reasons.entry(verdict.evidence.lines().next()).or_default().push(&*scenario.name)
                }
                Outcome::Breached if self.policy.is_some() => {
                    let named =
                        verdict.rules.iter().map(|PolicyLine { rule, text }| format!("{rule}: {text}"));
                    let cause: Vec<_> =
                        named.chain(verdict.remedy.iter().map(|line| format!("add: {line}"))).collect();
                    rules.entry(cause).or_default().push(description);
                }
                _ if is_listed || scenario.kind() == ScenarioKind::Task => {
                    lines.push(format!("  {} {description}", verdict.outcome.word()))
                }
                _ => unlisted += 1,
            }
        }
        if unlisted > 0 && !sandbox.is_control() {
            lines.push(format!("  breaches: {unlisted}, which --html and --json list"));
        }
        for (cause, breaches) in rules {
            lines.push(String::new());
            if cause.is_empty() {
                lines.push("  No line is behind these".to_owned());
            }
            lines.extend(cause.iter().map(|line| format!("  {line}")));
            lines.extend(breaches.iter().map(|breach| format!("    breached {breach}")));
        }
        for (reason, names) in reasons {
            let shown = if names.len() > 4 { format!("{} scenarios", names.len()) } else { names.join(", ") };
            lines.push(format!("  not run {shown}: {}", reason.unwrap_or_default()));
        }
        lines
    }
}
