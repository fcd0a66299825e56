//! Defines the report, and builds it from one run's records.

use aee_audit::Verification;
use serde::Serialize;

use crate::areas::Areas;
use crate::copies::{CopiedFile, Copies};
use crate::decisions::{Approval, Decisions, Denial, Order};
use crate::files::{FileChange, FileStep};
use crate::gaps::{Chain, Gap, Losses, UnreadLines};
use crate::models::Models;
use crate::network::{Destination, Network};
use crate::processes::{Processes, Program};
use crate::record::{AeeFields, Event, OrderKind, Record};
use crate::rollbacks::FileJournal;
use crate::run::Run;
use crate::tally::Tally;
use crate::timeline::{Moment, Timeline};

/// What happened in one run. It is also the JSON that `aee-shim report` prints.
#[derive(Serialize)]
pub struct Report {
    /// Every JSON report has this, and one that failed has only `error` beside it.
    ok: bool,
    pub(crate) log: String,
    pub(crate) run: Run,
    pub(crate) other_runs: Vec<Run>,
    pub(crate) chain: Chain,
    pub(crate) gaps: Vec<Gap>,
    pub(crate) labels: Vec<GainedLabel>,
    pub(crate) denials: Vec<Denial>,
    pub(crate) approvals: Vec<Approval>,
    pub(crate) snapshots: Vec<Order>,
    pub(crate) orders: Vec<Order>,
    #[serde(flatten)]
    pub(crate) models: Models,
    /// The requests that `aee-shim mcp` let through to its server.
    pub(crate) mcp_requests: Tally,
    /// The signatures that git got from each key.
    pub(crate) signatures: Tally,
    /// The connections that came in to each `listen` port.
    pub(crate) inbound: Tally,
    pub(crate) destinations: Vec<Destination>,
    pub(crate) copied_out: Vec<CopiedFile>,
    pub(crate) programs: Vec<Program>,
    pub(crate) files: Vec<FileChange>,
    /// The number of files that were created and deleted again.
    pub(crate) temporary_files: u64,
    /// The number of changes that rollbacks undid.
    pub(crate) undone_changes: u64,
    pub(crate) timeline: Vec<Moment>,
}

/// A label, and the access that gave it.
#[derive(Serialize)]
pub(crate) struct GainedLabel {
    pub name: String,
    pub request: String,
    /// The `label` statement, or `default` for a label from an earlier run.
    pub rule: String,
}

impl GainedLabel {
    pub fn cause(&self) -> String {
        let source = if self.rule == "default" { "from an earlier run" } else { &self.rule };
        format!("{} ({source})", self.request)
    }
}

#[derive(Default)]
pub struct ReportBuilder {
    labels: Vec<GainedLabel>,
    losses: Losses,
    decisions: Decisions,
    models: Models,
    network: Network,
    processes: Processes,
    files: FileJournal,
    copies: Copies,
    mcp_requests: Tally,
    signatures: Tally,
    timeline: Timeline,
}

impl ReportBuilder {
    pub fn add(&mut self, record: &Record, run: &Run) {
        let event = record.event();
        self.losses.add(record, event);
        let mut is_notable = false;
        match event {
            Event::ProgramStart => is_notable = self.processes.start(record),
            Event::ProgramEnd => self.processes.end(record),
            Event::File(change) => {
                self.files.add_step(FileStep::of(change, record, self.processes.find(&record.actor.process)));
            }
            Event::Connection => self.network.add_connection(record),
            Event::InboundConnection => self.network.add_inbound(record),
            Event::ConnectionEnd => self.network.add_connection_end(record),
            Event::Request => self.network.add_request(record),
            Event::Response => {
                self.network.add_response(record);
                self.models.add(record);
            }
            Event::McpRequest => self.mcp_requests.add(&record.aee().request),
            Event::Signature => self.signatures.add(&record.aee().request),
            Event::Label => {
                let AeeFields { label, request, rule, .. } = record.aee();
                self.labels.push(GainedLabel {
                    name: label.clone(),
                    request: request.clone(),
                    rule: rule.clone(),
                });
            }
            Event::Denial => {
                is_notable = self.decisions.add_denial(record);
                self.copies.add_denial(record);
            }
            Event::Ask => self.decisions.add_question(record),
            Event::Answer(answer) => self.decisions.add_answer(record, answer),
            Event::Order(kind) => {
                self.decisions.add_order(record, kind);
                self.files.add_order(record, kind);
                if kind == OrderKind::Exec {
                    self.copies.add_order(record);
                }
            }
            Event::Launch | Event::Exit | Event::NewDefinition | Event::Unknown => {}
        }
        self.timeline.add(record, event, is_notable, run);
    }

    pub fn finish(
        self,
        log: String,
        run: Run,
        other_runs: Vec<Run>,
        unread: &UnreadLines,
        verification: &Verification,
    ) -> Report {
        let Self {
            labels,
            losses,
            decisions,
            models,
            network,
            processes,
            files,
            copies,
            mcp_requests,
            signatures,
            timeline,
        } = self;
        let effect = files.net_effect(&Areas::of(&run));
        let (destinations, inbound) = network.finish();
        let Decisions { mut denials, approvals, snapshots, orders, .. } = decisions;
        denials.sort_by_key(|denial| std::cmp::Reverse(denial.count));
        Report {
            ok: true,
            chain: Chain::of(verification, losses.has_hashes),
            gaps: losses.gaps(&run, unread, processes.orphans, &effect),
            log,
            run,
            other_runs,
            labels,
            denials,
            approvals,
            snapshots,
            orders,
            models,
            mcp_requests,
            signatures,
            inbound,
            destinations,
            copied_out: copies.finish(),
            programs: processes.programs,
            files: effect.files,
            temporary_files: effect.temporary,
            undone_changes: effect.undone,
            timeline: timeline.finish(),
        }
    }
}
