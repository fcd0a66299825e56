//! Renders the page's long sections: the timeline, the process tree, the files and the destinations.

use std::cmp::Reverse;

use maud::{Markup, html};

use super::chart::chart;
use super::overview::{card, tally_card};
use super::{MAX_COMMAND_CHARS, code, list, note, sample};
use crate::files::{Change, FileChange};
use crate::fold::files::{self, FileRow};
use crate::fold::processes::{self, Branch};
use crate::fold::timeline::{self, TimelineRow};
use crate::network::Destination;
use crate::processes::{Program, abridge};
use crate::report::Report;
use crate::summary::COPIES_HEADING;
use crate::timeline::{Moment, MomentKind};
use crate::words::{self, clip, counted, offset, ref_update};

const MAX_MOMENTS: usize = 120;
const MAX_UNFOLDED_MOMENTS: usize = 30;
const MAX_PROGRAMS: usize = 2000;
const MAX_SIBLINGS: usize = 200;
/// A program that started more than this many is drawn closed, unless it is the only one at its level.
const MAX_OPEN_BRANCH: u64 = 8;
/// A longer command shows two lines until it is clicked.
const MAX_UNCLAMPED_BYTES: usize = 200;
const MAX_FILES: usize = 100;
/// The sandbox's caches and private folders each get this many rows.
const MAX_OWN_FILES: usize = 10;
/// A folded row opens on this many of the things that it stands for.
const MAX_INSIDE: usize = 30;

impl Report {
    pub(super) fn timeline_section(&self) -> Markup {
        html! {
            section #timeline {
                h2 { "Timeline" }
                div.card { (chart(&self.timeline, &self.run)) }
                div.card.timeline {
                    @for row in timeline::fold(&self.timeline, MAX_MOMENTS, MAX_UNFOLDED_MOMENTS) {
                        @match row {
                            TimelineRow::Single(moment) => (self.moment(moment)),
                            TimelineRow::Stretch(stretch) => (self.stretch(stretch)),
                        }
                    }
                }
            }
        }
    }

    fn moment(&self, moment: &Moment) -> Markup {
        let tone = match moment.kind {
            MomentKind::Denial | MomentKind::RepeatedDenial => "bad",
            MomentKind::Approval | MomentKind::Failure => "warn",
            MomentKind::Model => "model",
            MomentKind::Push | MomentKind::Request | MomentKind::Connection => "info",
            MomentKind::File | MomentKind::Snapshot => "good",
            MomentKind::Run
            | MomentKind::Order
            | MomentKind::Exec
            | MomentKind::Shell
            | MomentKind::TopProgram
            | MomentKind::Program
            | MomentKind::Unknown => "plain",
        };
        html! {
            div.row {
                span.time { (offset(self.run.first_time, moment.time)) }
                span.tag.(tone) { (moment.kind.words().0) }
                span.main { (code(&moment.text)) }
            }
        }
    }

    fn stretch(&self, stretch: &[Moment]) -> Markup {
        html! {
            details {
                summary.row {
                    span.time { (offset(self.run.first_time, stretch.first().map_or(0, |moment| moment.time))) }
                    span.tag.quiet { (words::number(stretch.len() as u64)) " steps" }
                    span.main {
                        (code(&clip(timeline::lead(stretch), 120))) " "
                        (note(&timeline::describe(stretch)))
                    }
                }
                div.inside { (sample(stretch, MAX_INSIDE, |moment| self.moment(moment))) }
            }
        }
    }

    pub(super) fn programs_section(&self) -> Markup {
        html! {
            section #programs {
                h2 { "Programs" }
                @if self.programs.is_empty() {
                    p.folded { "The log names no program that the command started." }
                } @else {
                    div.card.tree { (branch(&processes::fold(&self.programs, &self.files, MAX_PROGRAMS, MAX_SIBLINGS))) }
                }
            }
        }
    }

    pub(super) fn files_section(&self) -> Markup {
        html! {
            section #files {
                h2 { "Files changed" }
                @if let Some(text) = self.run.layer_note() { p.folded { "This run was " (text) "." } }
                @if self.files.is_empty() { p.folded { "The log names no lasting change to a file." } }
                @for (heading, area, changes) in self.file_sections() {
                    div.card {
                        h3 { (heading) " " (note(&files::describe(changes))) }
                        @let most = if area.is_users() { MAX_FILES } else { MAX_OWN_FILES };
                        @for row in files::fold(changes, most) {
                            @match row {
                                FileRow::Single(file) => (self.file(file)),
                                FileRow::Folder(path, all) => (self.folder(code(&format!("{path}/")), all)),
                                FileRow::Rest(all) => (self.folder(html! { "The rest" }, all)),
                            }
                        }
                    }
                }
                @for text in self.file_notes() { p.folded { (text) } }
            }
        }
    }

    fn file(&self, file: &FileChange) -> Markup {
        let tone = match file.change {
            Change::Created => "good",
            Change::Changed | Change::Written => "warn",
            Change::Renamed => "info",
            Change::Deleted | Change::Gone => "bad",
        };
        let program = file.program.and_then(|index| self.programs.get(index));
        html! {
            div.row {
                span.tag.(tone) { (file.change.word()) }
                span.main { (code(&files::label(file))) }
                @if let Some(program) = program { span.side { (clip(&program.name, 24)) } }
            }
        }
    }

    fn folder(&self, name: Markup, changes: &[FileChange]) -> Markup {
        html! {
            details {
                summary.row {
                    span.tag.quiet { (words::number(changes.len() as u64)) }
                    span.main { (name) " " (note(&files::describe(changes))) }
                }
                div.inside { (sample(changes, MAX_INSIDE, |file| self.file(file))) }
            }
        }
    }

    pub(super) fn network_section(&self) -> Markup {
        html! {
            section #network {
                h2 { "What left, for where" }
                @if self.destinations.is_empty() {
                    p.folded { "The log names no connection or request that left the sandbox." }
                }
                (list(&self.destinations, destination))
                (card(COPIES_HEADING, &self.copied_out, |file| html! {
                    div.row {
                        span.main { (code(&file.path)) br; (note(&file.circumstances())) }
                        span.side { (offset(self.run.first_time, file.first_time)) }
                    }
                }))
                (tally_card("Connections that came in", &self.inbound))
            }
        }
    }
}

fn branch(Branch { shown, folded, .. }: &Branch<'_>) -> Markup {
    html! {
        @for (program, below) in shown {
            @if below.size == 0 {
                div.row { (program_cells(program, 0)) }
            } @else {
                details open[shown.len() == 1 || below.size <= MAX_OPEN_BRANCH] {
                    summary.row { (program_cells(program, below.size)) }
                    div.children { (branch(below)) }
                }
            }
        }
        @if let Some(folded) = folded { p.folded { "… " (folded) } }
    }
}

fn program_cells(program: &Program, descendants: u64) -> Markup {
    html! {
        span.main {
            @if program.command.len() > MAX_UNCLAMPED_BYTES {
                code.clamped tabindex="0" { (abridge(&program.command, MAX_COMMAND_CHARS)) }
            } @else {
                (code(&program.command))
            }
            @if descendants > MAX_OPEN_BRANCH { " " (note(&format!("+ {}", counted(descendants, "program")))) }
        }
        span.side.failed[program.has_failed()] { (program.outcome()) }
    }
}

fn destination(to: &Destination) -> Markup {
    let mut responses = Vec::from_iter(&to.responses);
    responses.sort_by_key(|(_, responses)| Reverse(responses.traffic.unwrap_or_default().bytes_out));
    let rules = Vec::from_iter(to.rules.iter().map(String::as_str)).join(", ");
    html! {
        div.card {
            h3 { (code(&to.address)) }
            p.totals { (to.totals()) @if !rules.is_empty() { " " (note(&format!("· allowed by {rules}"))) } }
            (sample(&Vec::from_iter(&to.secrets), MAX_INSIDE, |secret| html! {
                div.row { span.tag.warn { "secret" } span.main { (code(secret)) } }
            }))
            (sample(&to.pushes, MAX_INSIDE, |push| html! {
                div.row.stacked {
                    span.tag.info { "pushed" }
                    span.main { (code(&ref_update(&push.update))) br; (note(&push.target())) }
                }
            }))
            @if !responses.is_empty() {
                details.more {
                    summary { "Responses, by URL" }
                    (sample(&responses, MAX_INSIDE, |(request, responses)| html! {
                        div.row {
                            span.main { (code(request)) br; (note(&responses.traffic.map(words::traffic).unwrap_or_default())) }
                            span.side { (responses.statuses.describe(3)) }
                        }
                    }))
                }
            }
            @if !to.operations.is_empty() {
                details.more {
                    summary { "What the policy allowed" }
                    (sample(&to.operations.ranked(), MAX_INSIDE, |(operation, count)| html! {
                        div.row { span.main { (code(operation)) } span.side { (words::number(*count)) "×" } }
                    }))
                }
            }
        }
    }
}
