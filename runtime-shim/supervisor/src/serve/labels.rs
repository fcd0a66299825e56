//! Gives a running sandbox a label, and cuts all that the label forbids.
//!
//! The label is put on record first. The network's rules follow, and then the broker's. Only then is the source
//! delivered. If new rules cannot be put in force the sandbox is ended.

use std::io;
use std::path::Path;
use std::sync::Arc;

use aee_audit::{Action, Decision};
use aee_broker::Unsettled;
use aee_confine::Order;
use aee_control::HeldLabel;
use aee_files::marks::UNMARKABLE;
use aee_gateway::NotGained;
use aee_output::say;
use aee_plan::{Labels, Maps};

use super::{Run, Session};
use crate::label_gate::{Cause, Gained, Gains, LabelGate};

/// A notice names this many of the rules that a label brings in.
const MAX_NAMED_RULES: usize = 6;
/// This stands in place of a rule where a file's mark or a layer has brought a label.
const EARLIER_RUN: &str = "from an earlier run";
/// This stands in place of a request where a layer has brought a label.
const CONTINUING: &str = "continuing the layer";

/// The labels of a sandbox whose policy has some.
pub struct SandboxLabels {
    pub gate: Arc<LabelGate>,
    /// This is `None` once the sandbox has ended.
    pub waiting: Option<Gains>,
    /// Each label with its cause, in the order in which they came.
    pub held: Vec<HeldLabel>,
}

#[derive(Debug, thiserror::Error)]
enum GainError {
    #[error("that could not be written to the audit log")]
    NotRecorded,
    #[error("that could not be saved with the layer: {0}")]
    NotSaved(#[from] aee_layers::Error),
    #[error("that forbids writing to {0}, which is still open; close it first")]
    OpenForWriting(String),
    #[error("that forbids some writes, and {0} is open for writing and has other names; close it first")]
    OpenWithOtherNames(String),
    #[error("{0} is open for writing, and {UNMARKABLE}")]
    Unmarkable(String),
    #[error("the broker was too busy to put that in force; try again")]
    Busy,
    #[error("the sandbox was ended, since that could not be put in force: {0}")]
    HalfSwapped(#[from] io::Error),
}

impl Session<'_> {
    pub(super) fn held_labels(&self) -> Labels {
        self.labels.iter().flat_map(|labels| &labels.held).map(|held| held.name.clone()).collect()
    }

    /// Records the labels that the sandbox starts with, which its layer has from earlier runs.
    pub(super) fn announce_inherited_labels(&mut self, inherited: Labels) -> bool {
        let Run { name, .. } = self.run;
        let request = format!("{CONTINUING} {name}");
        inherited
            .into_iter()
            .all(|label| self.add_label(Cause { label, request: request.clone(), rule: None }).is_ok())
    }

    pub(super) fn waiting_gains(&self) -> Option<&Gains> {
        self.labels.as_ref()?.waiting.as_ref()
    }

    pub(super) fn gain_labels(&mut self) {
        for (cause, answer) in self.waiting_gains().map(Gains::take).unwrap_or_default() {
            let _ = answer.send(self.gain(cause));
        }
    }

    fn gain(&mut self, cause: Cause) -> Gained {
        let label = cause.label.clone();
        self.try_to_gain(cause).map_err(|why| {
            if let GainError::HalfSwapped(_) = why {
                self.order(&Order::Kill);
            }
            NotGained { label, why: why.to_string() }
        })
    }

    fn try_to_gain(&mut self, cause: Cause) -> Result<String, GainError> {
        let Some(gate) = self.labels.as_ref().map(|labels| Arc::clone(&labels.gate)) else {
            return Ok(String::new());
        };
        let mut notice = String::new();
        if gate.is_settled(&cause.label) {
            return Ok(notice);
        } else if !self.held_labels().contains(&cause.label) {
            if let Some(layered) = self.run.layered {
                layered.live().add_held_label(&cause.label)?;
            }
            notice = self.add_label(cause)?;
            self.cut_requests()?;
        }
        let held = self.held_labels();
        // Init may be waiting for an answer when the labels reach it.
        self.broker.start_answering()?;
        let spell = |path: &std::ffi::OsStr| self.prepared.view.places.spell(Path::new(path));
        if self.prepared.host.has_listener {
            aee_broker::hold_labels(&held, &self.control)?.map_err(|unsettled| match unsettled {
                Unsettled::OpenForWriting(path) => GainError::OpenForWriting(spell(&path)),
                Unsettled::Unmarkable(path) => GainError::Unmarkable(spell(&path)),
                Unsettled::OpenWithOtherNames(path) => GainError::OpenWithOtherNames(spell(&path)),
                Unsettled::Busy => GainError::Busy,
            })?;
        }
        gate.settle(held);
        Ok(notice)
    }

    /// Adds the label to those held, and tells the log and the user. Returns what they were told.
    fn add_label(&mut self, Cause { label, request, rule }: Cause) -> Result<String, GainError> {
        let mut held = self.held_labels();
        held.insert(label.clone());
        let rules = self.prepared.host.enforcement_of_rules(&self.policy.plan);
        let begun = rules
            .iter()
            .filter(|rule| rule.origin.after.contains(&label) && rule.origin.after.is_subset(&held));
        let mut begun = Vec::from_iter(begun.map(|rule| format!("{} ({})", rule.text(), rule.origin.rule)));
        if let more @ 1.. = begun.len().saturating_sub(MAX_NAMED_RULES) {
            begun.splice(MAX_NAMED_RULES.., [format!("and {more} more")]);
        }
        let effect = if begun.is_empty() {
            "that closes nothing yet".to_owned()
        } else {
            format!("from now on: {}", begun.join("; "))
        };
        let source = rule.as_ref().map_or(EARLIER_RUN, |origin| &origin.rule);
        let mut message = format!("gained the label {label} by {request} ({source}); {effect}");
        if rule.is_none() && !request.starts_with(CONTINUING) {
            message.push_str("; `aee-shim labels` lists and clears such marks");
        }
        let decision = Decision {
            action: Action::Observed,
            request: request.clone(),
            rule: rule.as_ref(),
            message: &message,
        };
        if !self.run.audit.label(&decision, &label) {
            return Err(GainError::NotRecorded);
        }
        if !rule.as_ref().is_some_and(|origin| origin.quiet) {
            say(&message);
        }
        if let Some(labels) = &mut self.labels {
            labels.held.push(HeldLabel { name: label, request, rule: rule.map(|origin| origin.rule) });
        }
        self.broker.commands.hold_labels(held);
        Ok(message)
    }

    /// Puts in force the rules on the network and on MCP that apply under the labels now held.
    fn cut_requests(&mut self) -> io::Result<()> {
        let plan = self.policy.plan.holding(&self.held_labels());
        if let Some(server) = &self.network.mcp_server {
            server.relay.reload(&plan.network);
        }
        if let Some(ebpf) = &mut self.network.ebpf {
            let maps = Maps::new(&plan).map_err(io::Error::other)?;
            let switched =
                ebpf.rules.write(&maps).and_then(|()| ebpf.switch(maps, &plan.network, self.init_pid));
            switched.map_err(io::Error::other)?;
        }
        // A gateway that starts later is given the rules of that moment.
        self.network
            .gateway
            .as_ref()
            .map_or(Ok(()), |running| running.gateway.reload(plan.into_owned(), Vec::new()))
    }
}
