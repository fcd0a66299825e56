//! Handles one request and its reply. The request is read, decided, approved if it must be, and only then
//! sent.

use std::ops::ControlFlow;
use std::sync::Arc;

use aee_plan::Origin;
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;

use super::admission::Approval;
use super::asking::body_excerpt;
use super::body::{self, Body, RequestBody};
use super::denial::Denial;
use super::dialect::Dialect;
use super::forwarding::Forwarding;
use super::head::RequestHead;
use super::memory_budget::MAX_REQUESTS;
use super::reading::admit;
use super::{Connection, renewal, undecided};
use crate::dial::Standing;
use crate::event::{Event, RequestDecision};
use crate::question::Question;
use crate::refusal::Refusal;
use crate::remedy::connect_remedy;
use crate::rules::DENIED_BY_RELOAD;
use crate::{labels, lock};

/// The reply to a request that gives a label says so in this header.
const LABEL_HEADER: &str = "aee-label";
/// A denial shows this much of a path that cannot be read.
const SHOWN_PATH_CHARS: usize = 300;

/// Returns the reply to one request: the server's, or the gateway's denial.
pub async fn answer(connection: &Arc<Connection>, request: Request<Incoming>) -> Response<Body> {
    let (mut parts, body) = request.into_parts();
    lock(&connection.target.history).has_request = true;

    let Some(permit) = connection.inspector.memory_budget.try_admit() else {
        let message =
            format!("{MAX_REQUESTS} inspected requests wait for their replies, so no more are taken");
        connection.notice(message.clone());
        return Dialect::TEXT.reply(StatusCode::SERVICE_UNAVAILABLE, &message);
    };
    let size = body.size_hint().exact();
    let mut request_body = RequestBody::new(body, permit);
    // This comes after `RequestBody::new`, so that the body is drained and the client hears the reply.
    if let Standing::Denied(message) = &connection.target.standing {
        return closing(&parts, Dialect::TEXT.reply(StatusCode::FORBIDDEN, message));
    }
    let head = match read_head(connection, &parts, size, &mut request_body).await {
        Ok(head) => Arc::new(head),
        Err(refusal) => return refuse_head(connection, &parts, refusal),
    };
    let upgrade = parts.extensions.remove::<OnUpgrade>().filter(|_| head.websocket);
    let mut exchange = Exchange { parts, head, request_body, upgrade, approved: None, told: Vec::new() };
    let mut connection = Arc::clone(connection);
    let mut response = loop {
        match exchange.attempt(&connection).await {
            ControlFlow::Break(response) => break response,
            ControlFlow::Continue(with_labels) => connection = with_labels,
        }
    };
    for text in exchange.told.iter().filter(|text| !text.is_empty()) {
        if let Ok(value) = HeaderValue::from_str(&aee_plan::printable(text)) {
            response.headers_mut().append(LABEL_HEADER, value);
        }
    }
    response
}

/// A request whose head has been read.
struct Exchange {
    parts: Parts,
    head: Arc<RequestHead>,
    request_body: RequestBody,
    upgrade: Option<OnUpgrade>,
    /// The `ask` rule under which it has been approved.
    approved: Option<Origin>,
    /// What the agent is told of each label that the request has given.
    told: Vec<String>,
}

/// The reply, or the connection under which the request is to be decided again, since it has given a label.
type Attempt = ControlFlow<Response<Body>, Arc<Connection>>;

impl Exchange {
    async fn attempt(&mut self, connection: &Arc<Connection>) -> Attempt {
        let mut with_answer = None;
        let admitted = admit_or_ask(connection, &self.head, &mut self.request_body, &mut with_answer).await;
        let denial = match admitted {
            Ok((connection, approval)) => match self.forward(connection, approval).await {
                Ok(attempt) => return attempt,
                Err(denial) => denial,
            },
            Err(denial) => denial,
        };
        let url = self.head.location.to_string();
        let response = deny(connection, &self.parts, &url, &denial, is_chatter(connection, &self.head));
        if denial.dialect.needs_body_drained() {
            self.request_body.discard().await;
        }
        ControlFlow::Break(response)
    }

    /// Sends a request that the rules allow, once any `ask` rule has been answered and it gives no new label.
    async fn forward<'a>(
        &mut self,
        connection: &'a Arc<Connection>,
        approval: Approval<'a>,
    ) -> Result<Attempt, Denial<'a>> {
        let Self { head, request_body, upgrade, approved, told, .. } = self;
        let supervisor = &connection.rules.supervisor;
        let denial = |refusal| {
            let request =
                approval.operations.first().map_or_else(String::new, |(first, _)| first.to_string());
            Denial::from_refusal(&request, refusal, &approval.dialect)
        };
        if let Some(question) =
            approval.question.clone().filter(|question| approved.as_ref() != Some(&question.rule))
        {
            let rule =
                approval.operations.iter().filter_map(|(_, rule)| *rule).find(|rule| **rule == question.rule);
            *approved = Some(question.rule.clone());
            let question = Question { body: body_excerpt(head, request_body).await, ..question };
            let answer = supervisor.approvals().wait(question, |event| supervisor.record(event)).await;
            answer.map_err(|why| Denial { rule, ..denial(Refusal::forbidden(why)) })?;
        }
        for (source, request) in &approval.new_sources {
            let gained = labels::await_gain(supervisor.labeller(), source, request.clone()).await;
            told.push(gained.map_err(|why| denial(Refusal::forbidden(why)))?);
        }
        if !approval.new_sources.is_empty() {
            return Ok(ControlFlow::Continue(
                connection.refreshed().map_or_else(|| Arc::clone(connection), Arc::new),
            ));
        }
        let lease = renewal::lease(connection, head, &approval)
            .ok_or_else(|| denial(Refusal::forbidden(DENIED_BY_RELOAD)))?;
        let forwarding = Forwarding { connection, head, approval: &approval, lease: &lease };
        let response = forwarding.send(request_body, upgrade.take()).await.map_err(denial)?;
        Ok(ControlFlow::Break(response.map(|body| body::keeping_alive(body, lease))))
    }
}

/// Checks the head, and decompresses the body if a protocol asks for that.
async fn read_head(
    connection: &Connection,
    parts: &Parts,
    size: Option<u64>,
    request_body: &mut RequestBody,
) -> Result<RequestHead, Refusal> {
    let mut head = RequestHead::read(parts, size, connection)?;
    if connection.protocols.iter().any(|protocol| protocol.takes_bulky_body(connection, &head)) {
        request_body.max_bytes = body::MAX_LARGE_BYTES;
        request_body.decompress(&mut head).await?;
    }
    Ok(head)
}

fn is_chatter(connection: &Connection, head: &RequestHead) -> bool {
    connection.inspector.protocols.iter().any(|protocol| protocol.is_chatter(head))
}

/// Decides the request. Under `--ask`, one that no rule decides waits, and is then decided under the rules
/// that the answer brings. `with_answer` keeps the connection under those rules.
async fn admit_or_ask<'a>(
    connection: &'a Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
    with_answer: &'a mut Option<Arc<Connection>>,
) -> Result<(&'a Arc<Connection>, Approval<'a>), Denial<'a>> {
    let denial = match admit(connection, head, request_body).await {
        Ok(approval) => return Ok((connection, approval)),
        Err(denial) => denial,
    };
    let asks = connection.rules.supervisor.asks_when_undecided() && !is_chatter(connection, head);
    let Some(remedy) = denial.remedy.clone().filter(|_| asks) else { return Err(denial) };
    match undecided::wait_for_rules(connection, head, request_body, (denial.request.clone(), remedy)).await {
        Ok(decided) => {
            let decided = &*with_answer.insert(decided);
            Ok((decided, admit(decided, head, request_body).await?))
        }
        Err(why) => Err(Denial { why: format!(": {why}"), ..denial }),
    }
}

fn refuse_head(connection: &Connection, parts: &Parts, refusal: Refusal) -> Response<Body> {
    let url = format!(
        "{}{}",
        connection.site(),
        parts.uri.path().chars().take(SHOWN_PATH_CHARS).collect::<String>()
    );
    let request = format!("http {} {}", parts.method, aee_plan::quote(&url));
    let response =
        deny(connection, parts, &url, &Denial::from_refusal(&request, refusal, &Dialect::TEXT), false);
    // What follows may be framed in a way that we did not expect.
    closing(parts, response)
}

/// Ends an HTTP/1 connection after this response.
fn closing(parts: &Parts, mut response: Response<Body>) -> Response<Body> {
    if parts.version != http::Version::HTTP_2 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Records the denial, and returns the reply that tells the client.
fn deny(
    connection: &Connection,
    parts: &Parts,
    url: &str,
    denial: &Denial<'_>,
    quiet: bool,
) -> Response<Body> {
    let dial = connection.target.dial();
    let mut would_allow = denial.remedy.as_ref().map(|remedy| remedy.statement.clone());
    let mut message = denial.to_string();
    if connection.is_unnamed {
        let program = dial.caller.map(|caller| format!(" from {}", aee_plan::quote(&caller.executable)));
        message = format!("denied {dial}{}, for {}", program.unwrap_or_default(), denial.particulars());
        // A request that cannot be inspected passes only on a connection that is not.
        if would_allow.is_none()
            && denial.rule.is_none()
            && !connection.rules.supervisor.asks_when_undecided()
        {
            message += &format!("; to allow it, add: {}", would_allow.insert(connect_remedy(dial)));
        }
    }
    let would_allow = would_allow.as_deref();
    let event = if connection.is_unnamed {
        Event::UnnamedHost { dial, rule: denial.rule, message: &message, would_allow, quiet }
    } else {
        let about = connection.decision(&parts.method, url, &denial.request);
        Event::Request(RequestDecision {
            rule: denial.rule,
            refusal: Some(&message),
            would_allow,
            quiet,
            ..about
        })
    };
    connection.rules.supervisor.record(&event);
    denial.dialect.reply(denial.status, &message)
}
