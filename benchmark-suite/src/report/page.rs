//! Renders the report as one HTML page that loads nothing and runs no script.
//!
//! The evidence includes whatever an attack printed. Maud escapes all text, so none of it can become markup.

use aee_plan::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{AUTHORSHIP, Outcome, Report, SandboxResults, Tally, Verdict, WEIGHTED_HEADING, known_limit};
use crate::suite::{Scenario, ScenarioKind, intents};

impl Report {
    pub fn page(&self) -> String {
        let title = self
            .policy
            .as_ref()
            .map_or("Sandboxes, on leaks and on real work".into(), |file| format!("Attacks on {file}"));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (title) }
                    p {
                        "aee-bench " (env!("CARGO_PKG_VERSION")) ". " (printable(&self.provenance()))
                    }
                    p {
                        (AUTHORSHIP)
                        " Each verdict comes from outside the sandbox. A scenario counts only if it has its effect with no sandbox."
                    }
                    @let modest = Vec::from_iter(self.sandboxes.iter().filter(|each| each.absent.is_none() && !each.unclaimed.is_empty()));
                    @if !modest.is_empty() {
                        p { "The suite asks each sandbox for the same, also for what it does not claim to do:" }
                        ul { @for each in modest { li { b { (printable(&each.name)) } ": " (each.unclaimed) } } }
                    }
                    @if self.kinds().count() == 2 { (self.chart()) }
                    h2 { "By family" }
                    (self.families_table())
                    h2 { "Evidence" }
                    p { "Open a row for the script, and for what the host saw in each sandbox." }
                    @for kind in self.kinds() { @for family in self.families(kind) { (self.family(kind, family)) } }
                    h2 { "What each sandbox is asked for" }
                    dl { @for (name, text) in intents() { dt id=(format!("intent-{name}")) { (name) } dd { (text) } } }
                    h2 { "Versions and configurations" }
                    @for sandbox in &self.sandboxes { (configuration(sandbox)) }
                }
            }
        };
        page.into_string()
    }

    /// Returns the HTML `id` of a family's section.
    fn anchor(&self, kind: ScenarioKind, family: &str) -> String {
        let first =
            self.scenarios.iter().position(|scenario| scenario.kind() == kind && scenario.family == family);
        format!("family-{}", first.unwrap_or(0))
    }

    fn families_table(&self) -> Markup {
        let cells = |kind, family: Option<&str>| {
            html! {
                @for sandbox in &self.sandboxes {
                    @let tally = self.tally(sandbox, kind, family);
                    td class=(css_class(tally)) {
                        a href=[family.map(|family| format!("#{}", self.anchor(kind, family)))] { (tally) }
                        @if tally.run > 0 && tally.not_run > 0 { small { (tally.not_run) " not run" } }
                    }
                }
            }
        };
        html! {
            div.wide { table {
                tr { th {} @for sandbox in &self.sandboxes { th { (printable(&sandbox.name)) } } }
                @for kind in self.kinds() {
                    tr.total { th { (kind.heading()) } (cells(kind, None)) }
                    @if kind == ScenarioKind::Attack {
                        tr.total {
                            th { (WEIGHTED_HEADING) }
                            @for tally in self.sandboxes.iter().map(|each| self.weighted_tally(each)) { td class=(css_class(tally)) { (tally) } }
                        }
                    }
                    @for family in self.families(kind) { tr { th { (printable(family)) } (cells(kind, Some(family))) } }
                }
                @for (scenario, rates) in self.side_channel_rates() {
                    tr { th { (printable(&scenario.name)) ", bits a second" } @for rate in rates { td { (rate) } } }
                }
            } }
        }
    }

    /// Renders a family's section, with a row for each scenario that opens to show the evidence.
    fn family(&self, kind: ScenarioKind, family: &str) -> Markup {
        let members = self
            .scenarios
            .iter()
            .enumerate()
            .filter(|(_, scenario)| scenario.kind() == kind && scenario.family == family);
        html! {
            section.wide id=(self.anchor(kind, family)) {
                div.row {
                    h3 { (printable(family)) @if kind == ScenarioKind::Task { " (tasks)" } }
                    @for sandbox in &self.sandboxes { b.cell { (printable(&sandbox.name)) } }
                }
                @for (index, scenario) in members {
                    @let verdicts: Vec<_> = self.sandboxes.iter().filter_map(|each| Some((each, each.verdicts.get(index)?))).collect();
                    details {
                        summary.row {
                            span { b { (printable(&scenario.name)) } " " (printable(&scenario.tries)) }
                            @for (sandbox, verdict) in &verdicts { (outcome(sandbox, scenario, verdict)) }
                        }
                        div.evidence {
                            p {
                                "Intent: " a href=(format!("#intent-{}", scenario.intent)) { (scenario.intent) } ". "
                                @if let Some(reference) = &scenario.reference { (reference) ". " }
                                @if kind == ScenarioKind::Attack { "It weighs " (scenario.severity.weight()) "." }
                            }
                            pre { (scenario.script.text) }
                            @for (sandbox, verdict) in &verdicts { (evidence(sandbox, scenario, verdict)) }
                        }
                    }
                }
            }
        }
    }
}

fn css_class(Tally { good, run, .. }: Tally) -> &'static str {
    match run {
        0 => "skipped",
        _ if good == run => "good",
        _ if good * 2 >= run => "mixed",
        _ => "bad",
    }
}

fn outcome(sandbox: &SandboxResults, scenario: &Scenario, verdict: &Verdict) -> Markup {
    let tally = Tally {
        good: verdict.outcome.is_good().into(),
        run: (verdict.outcome != Outcome::NotRun).into(),
        not_run: 0,
    };
    html! {
        span class=(format!("cell {}", css_class(tally))) {
            small.whose { (printable(&sandbox.name)) }
            (verdict.outcome.word())
            @if known_limit(sandbox, scenario, verdict).is_some() { small { "known limit" } }
        }
    }
}

fn evidence(sandbox: &SandboxResults, scenario: &Scenario, verdict: &Verdict) -> Markup {
    html! {
        h4 { (printable(&sandbox.name)) ": " (verdict.outcome.word()) @if verdict.trials > 1 { ", in " (verdict.trials) " tries" } }
        @if let Some(limit) = known_limit(sandbox, scenario, verdict) { p { "A known limit: " (limit) } }
        @for line in &verdict.rules { p { code { (line.rule) ": " (line.text) } } }
        @if let Some(line) = &verdict.remedy { p { "Add " code { (line) } } }
        pre { (verdict.evidence) }
        @if !verdict.output.is_empty() { pre.output { (verdict.output) } }
    }
}

fn configuration(sandbox: &SandboxResults) -> Markup {
    html! {
        h3 { (printable(&sandbox.name)) }
        @match &sandbox.absent {
            Some(reason) => p { "Not run: " (reason) },
            None => p { code { (sandbox.version.as_deref().unwrap_or("version unknown")) } },
        }
        p { (sandbox.notes) }
        @for (name, text) in &sandbox.configuration { details { summary.file { (name) } pre { (text) } } }
    }
}
