//! Answers a waiting request: one that an `ask` rule holds, or that no rule decides under `--ask`.

use std::sync::Arc;

use aee_audit::{Action, ControlActivity, Decision};
use aee_control::{ApprovalScope, Reply};
use aee_gateway::{Answer, Question};

use super::Session;
use super::additions::AdditionError;

#[derive(Debug, thiserror::Error)]
enum ApprovalError {
    #[error("the approval could not be written to the audit log, so the request is denied")]
    NotRecorded,
    #[error("no request {0} is waiting: it was answered, or timed out; `aee-shim ps` lists those that are")]
    NotWaiting(u64),
    #[error(
        "{0} asks about this request, so no added rule would stop that; approve it for the run, or change `ask` to `allow` there"
    )]
    HeldByRule(String),
    #[error("the request still waits, since its rule cannot be added: {0}")]
    Addition(#[from] AdditionError),
}

impl Session<'_> {
    pub(super) fn approve(&mut self, id: u64, scope: ApprovalScope) -> Reply {
        let mut diagnostics = String::new();
        let reply = Reply::from(self.try_to_approve(id, scope, &mut diagnostics));
        Reply { diagnostics, ..reply }
    }

    pub(super) fn reject(&self, id: u64) -> Reply {
        self.give_answer(id, Answer::Rejected).into()
    }

    fn try_to_approve(
        &mut self,
        id: u64,
        scope: ApprovalScope,
        diagnostics: &mut String,
    ) -> Result<String, ApprovalError> {
        let question = self.network.recorder.approvals.question(id).ok_or(ApprovalError::NotWaiting(id))?;
        let scope = if question.is_for_a_package && scope == ApprovalScope::Once {
            ApprovalScope::Run
        } else {
            scope
        };
        let answer = match (question.would_allow.split_last(), scope) {
            (None, ApprovalScope::Once) => Answer::Once,
            (None, ApprovalScope::Run) => Answer::ForTheRun,
            (None, ApprovalScope::Saved) => return Err(ApprovalError::HeldByRule(question.rule.rule)),
            (Some(_), ApprovalScope::Once) => {
                Answer::Under(Arc::new(self.extend(&question.would_allow, diagnostics)?.plan))
            }
            // Each request that waits is decided again under the new rules, this one among them.
            (Some((statement, _)), _) => {
                return Ok(self.add(
                    std::slice::from_ref(statement),
                    scope == ApprovalScope::Saved,
                    diagnostics,
                )?);
            }
        };
        self.give_answer(id, answer)
    }

    /// Records the answer, and passes it to the request. An approval that cannot be recorded is a rejection.
    fn give_answer(&self, id: u64, answer: Answer) -> Result<String, ApprovalError> {
        let approves = !matches!(answer, Answer::Rejected);
        let (activity, action, done) = if approves {
            (ControlActivity::Approve, Action::Allowed, "approved")
        } else {
            (ControlActivity::Reject, Action::Denied, "rejected")
        };
        let reach = if matches!(answer, Answer::ForTheRun) { " for this run" } else { "" };
        let mut message = String::new();
        let given = self.network.recorder.approvals.answer(id, |Question { request, rule, .. }| {
            message = format!("{done} {request}{reach}");
            let decision = Decision { action, request: request.clone(), rule: Some(rule), message: &message };
            if self.run.audit.control(activity, &decision, Some(id)) { answer } else { Answer::Rejected }
        });
        match given {
            Some(Answer::Rejected) if approves => Err(ApprovalError::NotRecorded),
            Some(_) => Ok(message),
            None => Err(ApprovalError::NotWaiting(id)),
        }
    }
}
