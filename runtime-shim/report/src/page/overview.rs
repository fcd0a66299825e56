//! Renders the top of the page, which is the summary, and its foot, which is about the log.

use maud::{Markup, html};

use super::{MAX_COMMAND_CHARS, code, list, note};
use crate::decisions::Order;
use crate::gaps::{ChainState, GapKind};
use crate::record::Answer;
use crate::report::Report;
use crate::tally::Tally;
use crate::words::{self, bytes, clip, counted, date, number, offset};

impl Report {
    pub(super) fn header(&self) -> Markup {
        let run = &self.run;
        let exit_tone = match run.exit_code {
            Some(0) => "good",
            Some(_) => "bad",
            None => "warn",
        };
        let (chain_tone, chain) = match self.chain.state {
            ChainState::Holds if self.chain.signed => ("good", "chain holds, signed"),
            ChainState::Holds => ("warn", "chain holds, unsigned"),
            ChainState::Broken => ("bad", "does not verify"),
            ChainState::Absent => ("warn", "no chain"),
        };
        html! {
            header {
                p.eyebrow { "aee · what happened in this run" }
                h1 { (self.title()) }
                pre.command { code { (clip(run.command(), MAX_COMMAND_CHARS)) } }
                p.badges {
                    span.badge.(exit_tone) { (run.outcome()) }
                    a.badge.(chain_tone) href="#log" { (chain) }
                    @if !run.copy_on_write.is_empty() { a.badge href="#files" { "copy-on-write" } }
                    @if !self.other_runs.is_empty() {
                        a.badge href="#log" { "one of " (number(self.other_runs.len() as u64 + 1)) " runs in this log" }
                    }
                    span.when { (run.when()) }
                }
            }
            nav {
                a href="#summary" { "Summary" }
                a href="#timeline" { "Timeline" }
                a href="#programs" { "Programs" }
                a href="#files" { "Files" }
                a href="#network" { "Network" }
                a href="#log" { "Log" }
            }
        }
    }

    pub(super) fn overview(&self) -> Markup {
        html! {
            section #summary {
                @if self.chain.state == ChainState::Broken {
                    div.notice.bad {
                        h2 { "This log may have been altered" }
                        p { "Its chain of hashes " (self.chain.message) "." }
                    }
                }
                @if !self.gaps.is_empty() {
                    div.notice.warn {
                        h2 { "What the log lacks" }
                        ul { @for gap in &self.gaps { li { (gap.message) } } }
                    }
                }
                (self.tiles())
                (self.labels_card())
                (self.denials_card())
                (self.approvals_card())
                div.pair {
                    (self.models_card())
                    (tally_card("Tools that the model asked for", &self.models.tool_calls))
                }
                (tally_card("MCP requests", &self.mcp_requests))
                (tally_card("Signatures", &self.signatures))
                div.pair {
                    (self.orders_card("Snapshots", &self.snapshots))
                    (self.orders_card("Orders", &self.orders))
                }
            }
        }
    }

    fn tiles(&self) -> Markup {
        let is_earlier = self.gaps.iter().any(|gap| gap.kind == GapKind::EarlierRelease);
        let tile = |label: &str, count: Option<u64>, detail: String| {
            html! {
                div.tile {
                    span.label { (label) }
                    b { (count.map_or("–".into(), words::short_number)) }
                    span.note { @if count.is_some() { (detail) } @else { "not recorded" } }
                }
            }
        };
        // A zero would claim that nothing happened, where the release only did not record it.
        let recorded = |count: u64| Some(count).filter(|_| !is_earlier);
        let in_workspace = self.files.iter().filter(|file| file.in_workspace).count() as u64;
        let sent = self.traffic().map(|total| format!("{} sent", bytes(total.bytes_out)));
        let tokens = self.models.tokens;
        html! {
            div.tiles {
                (tile("Programs", recorded(self.programs.len() as u64), format!("{} failed", number(self.failed_programs()))))
                (tile("Files changed", recorded(self.users_files().len() as u64), format!("{} in the workspace", number(in_workspace))))
                (tile("Destinations", Some(self.destinations.len() as u64), sent.unwrap_or(counted(self.requests(), "request"))))
                (tile("Denials", Some(self.denial_count()), format!("{} distinct", number(self.denials.len() as u64))))
                (tile("Tokens", recorded(tokens.input.saturating_add(tokens.output)), format!("{} out", number(tokens.output))))
                (tile("Tool calls", recorded(self.models.tool_calls.total()), format!("in {}", counted(self.models.turns(), "model turn"))))
            }
        }
    }

    fn denials_card(&self) -> Markup {
        card("Denied", &self.denials, |denial| {
            html! {
                details {
                    summary.row {
                        span.tag.bad { (number(denial.count)) "×" }
                        span.main { (code(&denial.request)) " " (note(&denial.reason())) }
                    }
                    p.inside {
                        (note(&format!("First at {}: ", offset(self.run.first_time, denial.first_time))))
                        code { (clip(&denial.message, MAX_COMMAND_CHARS)) }
                    }
                }
            }
        })
    }

    fn labels_card(&self) -> Markup {
        card("Labels", &self.labels, |label| {
            html! {
                div.row.stacked {
                    span.tag.warn { (label.name) }
                    span.main { (code(&label.cause())) }
                }
            }
        })
    }

    fn approvals_card(&self) -> Markup {
        card("Approvals", &self.approvals, |approval| {
            let tone = match approval.answer {
                Answer::Approved => "good",
                Answer::Rejected => "bad",
                Answer::Withdrawn | Answer::Unanswered => "warn",
            };
            html! {
                div.row.stacked {
                    span.tag.(tone) { (approval.answer.word()) }
                    span.main { (code(&approval.request)) br; (note(&approval.circumstances())) }
                    span.side { (offset(self.run.first_time, approval.time())) }
                }
            }
        })
    }

    fn models_card(&self) -> Markup {
        card("Models", &Vec::from_iter(&self.models.models), |(name, model)| {
            html! {
                div.row {
                    span.main { (code(name)) br; (note(&format!("tokens: {}", words::tokens(model.tokens)))) }
                    span.side { (counted(model.turns, "turn")) }
                }
            }
        })
    }

    fn orders_card(&self, title: &str, orders: &[Order]) -> Markup {
        card(title, orders, |order| {
            html! {
                div.row.stacked {
                    span.tag.bad[order.refused] { (order.label()) }
                    span.main { (code(&order.message)) @if let Some(caller) = &order.by { br; (note(&words::by(caller))) } }
                    span.side { (offset(self.run.first_time, order.time)) }
                }
            }
        })
    }

    pub(super) fn log_section(&self) -> Markup {
        let run = &self.run;
        let facts = [
            ("Last hash", self.chain.last_hash.as_ref()),
            ("File", Some(&self.log)),
            ("Run", Some(&run.id)),
            ("Workspace", run.workspace.as_ref()),
            ("Policy hash", run.policy_hash.as_ref()),
        ];
        html! {
            section #log {
                h2 { "The log" }
                dl.card {
                    dt { "Chain" } dd { (self.chain.message) }
                    @for (label, text) in facts { @if let Some(text) = text { dt { (label) } dd { (code(text)) } } }
                    dt { "Records" } dd { (number(run.records)) " in this run" }
                }
                // The page is passed on, so it says nothing of what other runs did.
                (card("Other runs, for --run", &Vec::from_iter(self.other_runs.iter().rev()), |other| html! {
                    div.row { span.main { (code(&other.id)) } span.side { (date(other.first_time)) } }
                }))
                p.folded {
                    "Made by aee-shim " (env!("CARGO_PKG_VERSION")) ". Commands, paths and names come from the sandbox. "
                    "This page proves nothing by itself: " code { "aee-shim log --verify" } " checks the log, and "
                    code { "aee-shim report --format json" } " has all that is folded here."
                }
            }
        }
    }
}

/// Shows a list under a title, unless it is empty.
pub(super) fn card<T>(title: &str, items: &[T], row: impl Fn(&T) -> Markup) -> Markup {
    html! { @if !items.is_empty() { div.card { h3 { (title) } (list(items, row)) } } }
}

pub(super) fn tally_card(title: &str, tally: &Tally) -> Markup {
    card(title, &tally.ranked(), |(name, count)| {
        html! { div.row { span.main { (code(name)) } span.side { (number(*count)) "×" } } }
    })
}
