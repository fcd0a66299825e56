//! Implements `--ask` for requests: one that no rule decides waits until the user answers, or the rules change.

use std::sync::Arc;

use super::Connection;
use super::asking::{MAX_OPERATIONS, body_excerpt, detail};
use super::body::RequestBody;
use super::head::RequestHead;
use super::reading::admit;
use crate::approvals::{Answer, NotApproved};
use crate::question::Question;
use crate::remedy::Remedy;

/// Returns the connection under rules that decide the request, which they may do by denying it.
///
/// `undecided` is the part of the request that no rule decides yet, as a policy spells it, with its remedy.
pub async fn wait_for_rules(
    connection: &Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
    mut undecided: (String, Box<Remedy>),
) -> Result<Arc<Connection>, NotApproved> {
    let supervisor = &connection.rules.supervisor;
    let body = body_excerpt(head, request_body).await;
    let mut context = connection.context.clone();
    let mut approved_once = Vec::new();
    for _ in 0..MAX_OPERATIONS {
        let (request, remedy) = undecided.clone();
        let statements = [&approved_once[..], std::slice::from_ref(&remedy.statement)].concat();
        let question = Question {
            detail: detail([], Some(head)),
            body: body.clone(),
            is_download: remedy.is_download,
            is_for_a_package: remedy.is_for_a_package,
            ..Question::undecided(request, statements.clone())
        };
        let mut asked = supervisor.approvals().ask(question, |event| supervisor.record(event))?;
        loop {
            let (next, is_answered) = tokio::select! {
                answer = asked.approval() => match answer? {
                    Answer::Under(plan) => {
                        approved_once.clone_from(&statements);
                        (context.under_own_plan(&plan), true)
                    }
                    Answer::Once | Answer::ForTheRun | Answer::Rejected => (context.refreshed(), true),
                },
                () = context.replaced() => (context.refreshed(), false),
            };
            context = context.refreshed();
            let decided = Arc::new(connection.under(next).ok_or(NotApproved::SandboxEnded)?);
            let denial = admit(&decided, head, request_body).await.err();
            let still_undecided = denial.and_then(|denial| Some((denial.request, denial.remedy?)));
            if still_undecided.as_ref() == Some(&undecided) && !is_answered {
                continue;
            }
            asked.remove();
            match still_undecided.filter(|next| *next != undecided) {
                Some(next) => undecided = next,
                None => return Ok(decided),
            }
            break;
        }
    }
    Err(NotApproved::Rejected)
}
