//! Renders a report as plain text. Every line goes through `Screen::line`, which clips and escapes it.

use crate::decisions::Order;
use crate::fold::files::{self, FileRow};
use crate::fold::processes::{self, Branch};
use crate::fold::timeline::{self, TimelineRow};
use crate::processes::{abridge, is_shell_command};
use crate::report::Report;
use crate::summary::{COPIES_HEADING, left_out};
use crate::words::{self, clip, counted, counts, date, number, offset, ref_update, visible};

const MAX_LINE_CHARS: usize = 300;
/// A command or a path is clipped to this, so that what follows it stays in sight.
const MAX_FIELD_CHARS: usize = 100;
const MAX_SCRIPT_CHARS: usize = 160;
const MAX_LISTED: usize = 15;
const MAX_NAMED: usize = 6;
const MAX_MOMENTS: usize = 20;
const MAX_UNFOLDED_MOMENTS: usize = 40;
const MAX_PROGRAMS: usize = 40;
const MAX_FILES: usize = 40;
/// The sandbox's caches and private folders each get this many rows.
const MAX_OWN_FILES: usize = 6;

#[derive(Default)]
struct Screen(String);

impl Screen {
    fn line(&mut self, text: impl AsRef<str>) {
        self.0 += visible(&clip(text.as_ref(), MAX_LINE_CHARS)).trim_end();
        self.0.push('\n');
    }

    fn heading(&mut self, text: &str) {
        self.line("");
        self.line(text);
    }

    fn fact(&mut self, label: &str, text: impl AsRef<str>) {
        if !text.as_ref().is_empty() {
            self.line(format!("  {label:11} {}", text.as_ref()));
        }
    }

    /// Shows the first of `items` under a heading, unless there are none.
    fn list<T>(&mut self, heading: &str, items: &[T], show: impl Fn(&mut Self, &T)) {
        if items.is_empty() {
            return;
        }
        self.heading(heading);
        for item in items.iter().take(MAX_LISTED) {
            show(self, item);
        }
        if let Some(rest) = left_out(items.len(), MAX_LISTED) {
            self.line(format!("  … {rest}"));
        }
    }
}

fn field(text: &str) -> String {
    clip(text, MAX_FIELD_CHARS)
}

impl Report {
    /// Returns the report as it is shown on a terminal.
    pub fn text(&self) -> String {
        let mut screen = Screen::default();
        self.show_summary(&mut screen);
        screen
            .list("What the log lacks", &self.gaps, |screen, gap| screen.line(format!("  {}", gap.message)));
        self.show_decisions(&mut screen);
        self.show_timeline(&mut screen);
        if !self.programs.is_empty() {
            screen.heading("Programs");
            show_branch(
                &mut screen,
                &processes::fold(&self.programs, &self.files, MAX_PROGRAMS, MAX_LISTED),
                None,
            );
        }
        self.show_files(&mut screen);
        self.show_destinations(&mut screen);
        let others = Vec::from_iter(self.other_runs.iter().rev());
        screen.list("Other runs in this log, for --run", &others, |screen, run| {
            let (id, command) = (field(&run.id), clip(run.command(), 60));
            screen.line(format!("  {id}  {}  {command}  [{}]", date(run.first_time), run.outcome()));
        });
        screen.0
    }

    fn show_summary(&self, screen: &mut Screen) {
        let run = &self.run;
        let sandbox = run.sandbox.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let among = match self.other_runs.len() as u64 {
            0 => String::new(),
            others => format!(", one of {} in this log", number(others + 1)),
        };
        screen.line(format!("Run {}{sandbox}{among}", run.id));
        screen.fact("Command", run.command());
        screen.fact("Workspace", run.workspace.as_deref().unwrap_or_default());
        screen.fact("Layer", run.layer_note().unwrap_or_default());
        screen.fact("Time", run.when());
        screen.fact("Exit", run.outcome());
        let failed = match self.failed_programs() {
            0 => String::new(),
            failed => format!(", of which {} failed", number(failed)),
        };
        if !self.programs.is_empty() {
            screen.fact("Programs", format!("{}{failed}", number(self.programs.len() as u64)));
        }
        screen.fact("Files", self.file_totals());
        let network = counts([(self.destinations.len() as u64, "destination"), (self.requests(), "request")]);
        let traffic = self.traffic().map(|total| format!("; {}", words::traffic(total)));
        screen.fact("Network", network + &traffic.unwrap_or_default());
        if !self.copied_out.is_empty() {
            screen.fact("Copied out", format!("up to {}", counted(self.copied_out.len() as u64, "file")));
        }
        screen.fact("Inbound", self.inbound.describe(MAX_NAMED));
        for (name, model) in self.models.models.iter().take(MAX_NAMED) {
            let (turns, tokens) = (counted(model.turns, "turn"), words::tokens(model.tokens));
            screen.fact("Model", format!("{}: {turns}; tokens {tokens}", field(name)));
        }
        if let Some(rest) = left_out(self.models.models.len(), MAX_NAMED) {
            screen.fact("Model", format!("… {rest}; in all, tokens {}", words::tokens(self.models.tokens)));
        }
        screen.fact("Tool calls", self.models.tool_calls.describe(MAX_NAMED));
        screen.fact("MCP", self.mcp_requests.describe(MAX_NAMED));
        screen.fact("Signatures", self.signatures.describe(MAX_NAMED));
        for label in self.labels.iter().take(MAX_NAMED) {
            screen.fact("Label", field(&format!("{}, by {}", label.name, label.cause())));
        }
        screen.fact("Denials", number(self.denial_count()));
        screen.fact("Chain", &self.chain.message);
        screen.fact("Last hash", self.chain.last_hash.as_deref().unwrap_or_default());
        screen.fact("Log", &self.log);
    }

    fn show_decisions(&self, screen: &mut Screen) {
        let start = self.run.first_time;
        screen.list("Denied", &self.denials, |screen, denial| {
            screen.line(format!(
                "  {:>6}×  {} {}",
                number(denial.count),
                field(&denial.request),
                denial.reason()
            ));
        });
        screen.list("Approvals", &self.approvals, |screen, approval| {
            let (time, answer) = (offset(start, approval.time()), approval.answer.word());
            screen.line(format!(
                "  {time:>7}  {answer:10} {}: {}",
                field(&approval.request),
                approval.circumstances()
            ));
        });
        let show_order = |screen: &mut Screen, order: &Order| {
            let by = order.by.as_ref().map(|caller| format!(", {}", words::by(caller))).unwrap_or_default();
            screen.line(format!(
                "  {:>7}  {:10} {}{by}",
                offset(start, order.time),
                order.label(),
                field(&order.message)
            ));
        };
        screen.list("Snapshots", &self.snapshots, show_order);
        screen.list("Orders", &self.orders, show_order);
    }

    fn show_timeline(&self, screen: &mut Screen) {
        screen.heading("Timeline");
        for row in timeline::fold(&self.timeline, MAX_MOMENTS, MAX_UNFOLDED_MOMENTS) {
            let (time, label, text) = match row {
                TimelineRow::Single(moment) => {
                    (moment.time, moment.kind.words().0, abridge(&moment.text, 140))
                }
                TimelineRow::Stretch(stretch) => {
                    let lead = clip(timeline::lead(stretch), 60);
                    let time = stretch.first().map_or(0, |moment| moment.time);
                    (time, "…", format!("{lead}  [{}]", timeline::describe(stretch)))
                }
            };
            screen.line(format!("  {:>7}  {label:10} {text}", offset(self.run.first_time, time)));
        }
    }

    fn show_files(&self, screen: &mut Screen) {
        if !self.files.is_empty() || !self.file_notes().is_empty() {
            screen.heading("Files");
        }
        for (heading, area, changes) in self.file_sections() {
            screen.line(format!("  {heading}"));
            for row in files::fold(changes, if area.is_users() { MAX_FILES } else { MAX_OWN_FILES }) {
                let (label, text) = match row {
                    FileRow::Single(file) => (file.change.word(), clip(&files::label(file), 160)),
                    FileRow::Folder(path, all) => {
                        ("…", format!("{}/: {}", field(path), files::describe(all)))
                    }
                    FileRow::Rest(all) => ("…", format!("the rest: {}", files::describe(all))),
                };
                screen.line(format!("    {label:8} {text}"));
            }
        }
        for note in self.file_notes() {
            screen.line(format!("  {note}"));
        }
    }

    fn show_destinations(&self, screen: &mut Screen) {
        screen.list("What left, for where", &self.destinations, |screen, to| {
            screen.line(format!("  {}  {}", field(&to.address), to.totals()));
            if !to.secrets.is_empty() {
                screen.line(format!(
                    "    secrets  {}",
                    Vec::from_iter(to.secrets.iter().map(String::as_str)).join(", ")
                ));
            }
            for push in to.pushes.iter().take(MAX_NAMED) {
                screen.line(format!(
                    "    pushed   {} to {}",
                    field(&ref_update(&push.update)),
                    push.target()
                ));
            }
            if let Some(rest) = left_out(to.pushes.len(), MAX_NAMED) {
                screen.line(format!("    pushed   … {rest}"));
            }
        });
        if self.copied_out.is_empty() {
            return;
        } else if self.destinations.is_empty() {
            screen.heading("What left, for where");
        }
        screen.line(format!("  {COPIES_HEADING}"));
        for file in self.copied_out.iter().take(MAX_LISTED) {
            screen.line(format!("    {}  {}", field(&file.path), file.circumstances()));
        }
        if let Some(rest) = left_out(self.copied_out.len(), MAX_LISTED) {
            screen.line(format!("    … {rest}"));
        }
    }
}

/// `indent` is the lines of the tree to the left, and is `None` for the programs at the top.
fn show_branch(screen: &mut Screen, branch: &Branch<'_>, indent: Option<&str>) {
    let prefixes = |is_last| match indent {
        None => (String::new(), String::new()),
        Some(indent) if is_last => (format!("{indent}└ "), format!("{indent}  ")),
        Some(indent) => (format!("{indent}├ "), format!("{indent}│ ")),
    };
    for (position, (program, below)) in (1..).zip(&branch.shown) {
        let (own, deeper) = prefixes(position == branch.shown.len() && branch.folded.is_none());
        let most = if is_shell_command(&program.command) { MAX_SCRIPT_CHARS } else { MAX_FIELD_CHARS };
        screen.line(format!("  {own}{}  [{}]", abridge(&program.command, most), program.outcome()));
        show_branch(screen, below, Some(&deeper));
    }
    if let Some(folded) = &branch.folded {
        screen.line(format!("  {}… {folded}", prefixes(true).0));
    }
}
