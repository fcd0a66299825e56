//! Serves a connection that is not allowed, so that the client hears why. Nothing is resolved or dialled for it.
//!
//! A client that is reset cannot tell a denial from a fault, and tries again for minutes. So one that speaks
//! HTTP gets a 403 with the reason. Under `--ask`, a connection that no rule decides waits for an answer.

use std::sync::Arc;
use std::time::Duration;

use aee_plan::Verdict;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::approvals::{Answer, NotApproved};
use crate::dial::DialTarget;
use crate::question::Question;
use crate::remedy::connect_remedy;
use crate::{TaskContext, inspect, lock};

/// A client that has sent no request after this long speaks something else inside its TLS.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// Answers the requests on the connection, and returns whether there was any.
pub async fn answer_requests(
    inside: TcpStream,
    target: Arc<DialTarget>,
    context: TaskContext,
    permit: OwnedSemaphorePermit,
) -> bool {
    let has_request = || lock(&target.history).has_request;
    let mut served = std::pin::pin!(inspect::server::serve(inside, Arc::clone(&target), context, permit));
    if tokio::time::timeout(FIRST_REQUEST_TIMEOUT, &mut served).await.is_err() && has_request() {
        served.await;
    }
    has_request()
}

/// Asks about a connection whose traffic is not HTTP, and returns the context whose rules decide it.
pub async fn wait_for_rules(target: &DialTarget, context: &TaskContext) -> Result<TaskContext, NotApproved> {
    let supervisor = &context.policy.rules.supervisor;
    let dial = target.dial();
    let question = Question::undecided(dial.to_string(), vec![connect_remedy(dial)]);
    let mut asked = supervisor.approvals().ask(question, |event| supervisor.record(event))?;
    let mut context = context.clone();
    while let Verdict::Default = context.policy.rules.connect_table.decide(dial) {
        tokio::select! {
            answer = asked.approval() => return Ok(match answer? {
                Answer::Under(plan) => context.under_own_plan(&plan),
                Answer::Once | Answer::ForTheRun | Answer::Rejected => context.refreshed(),
            }),
            () = context.replaced() => {}
        }
        context = context.refreshed();
    }
    asked.remove();
    Ok(context)
}
