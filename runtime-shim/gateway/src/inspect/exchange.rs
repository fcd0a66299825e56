//! Handles one request and its reply. The request is read, decided, approved if it must be, and only then
//! sent.

use std::sync::Arc;

use aee_plan::Service;
use http::header::{self, HeaderValue};
use http::request::Parts;
use http::{Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use hyper::upgrade::OnUpgrade;

use super::admission::{Admission, Approval};
use super::body::{self, Body, RequestBody};
use super::denial::Denial;
use super::dialect::Dialect;
use super::forwarding::Forwarding;
use super::head::RequestHead;
use super::memory_budget::MAX_REQUESTS;
use super::{Connection, attributes, renewal};
use crate::event::{Event, RequestDecision};
use crate::refusal::Refusal;
use crate::rules::DENIED_BY_RELOAD;

/// A denial shows this much of a path that cannot be read.
const SHOWN_PATH_CHARS: usize = 300;

/// Returns the reply to one request: the server's, or the gateway's denial.
pub async fn answer(connection: &Arc<Connection>, request: Request<Incoming>) -> Response<Body> {
    let (mut parts, body) = request.into_parts();
    let Some(permit) = connection.inspector.memory_budget.try_admit() else {
        let message =
            format!("{MAX_REQUESTS} inspected requests wait for their replies, so no more are taken");
        connection.notice(message.clone());
        return Dialect::TEXT.reply(StatusCode::SERVICE_UNAVAILABLE, &message);
    };
    let size = body.size_hint().exact();
    let mut request_body = RequestBody::new(body, permit);
    let head = match RequestHead::read(&parts, size, connection) {
        Ok(head) => Arc::new(head),
        Err(refusal) => return refuse_head(connection, &parts, refusal),
    };
    let upgrade = parts.extensions.remove::<OnUpgrade>().filter(|_| head.websocket);
    let denial = match decide_and_forward(connection, &head, &mut request_body, upgrade).await {
        Ok(response) => return response,
        Err(denial) => denial,
    };
    let is_quiet = connection.inspector.protocols.iter().any(|protocol| protocol.is_chatter(&head));
    let response = deny(connection, &parts, &head.location.to_string(), &denial, is_quiet);
    if denial.dialect.needs_body_drained() {
        request_body.discard().await;
    }
    response
}

/// Decides the request and, if it is allowed, returns the server's reply.
async fn decide_and_forward<'a>(
    connection: &'a Arc<Connection>,
    head: &Arc<RequestHead>,
    request_body: &mut RequestBody,
    upgrade: Option<OnUpgrade>,
) -> Result<Response<Body>, Denial<'a>> {
    let approval = admit(connection, head, request_body).await?;
    let denial = |refusal| {
        let request = approval.operations.first().map_or_else(String::new, |(first, _)| first.to_string());
        Denial::from_refusal(&request, refusal, &approval.dialect)
    };
    if let Some(question) = approval.question.clone() {
        let supervisor = &connection.rules.supervisor;
        let rule =
            approval.operations.iter().filter_map(|(_, rule)| *rule).find(|rule| **rule == question.rule);
        let answer = supervisor.approvals().wait(question, |event| supervisor.record(event)).await;
        answer.map_err(|why| Denial { rule, ..denial(Refusal::forbidden(why)) })?;
    }
    let lease = renewal::lease(connection, head, &approval)
        .ok_or_else(|| denial(Refusal::forbidden(DENIED_BY_RELOAD)))?;
    let forwarding = Forwarding { connection, head, approval: &approval, lease: &lease };
    let response = forwarding.send(request_body, upgrade).await.map_err(denial)?;
    Ok(response.map(|body| body::keeping_alive(body, lease)))
}

/// Reads as much of the body as the rules and the protocols need, and decides the request.
async fn admit<'a>(
    connection: &'a Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> Result<Approval<'a>, Denial<'a>> {
    let inspector = &connection.inspector;
    let needs_body = connection.reads_bodies
        && inspector
            .authorizer
            .rules_naming(Service::Http, &head.location)
            .into_iter()
            .any(attributes::reads_body);
    let body = if needs_body { Some(attributes::body(head, request_body).await) } else { None };
    let mut admission = Admission::begin(connection, head, body)?;
    let mut readings = Vec::from_iter(inspector.tickets.redeem(head).filter(|_| !head.websocket));
    for protocol in &connection.protocols {
        readings.extend(protocol.parse(connection, head, request_body).await);
    }
    for reading in readings {
        admission.consider(reading)?;
    }
    admission.finish()
}

fn refuse_head(connection: &Connection, parts: &Parts, refusal: Refusal) -> Response<Body> {
    let url = format!(
        "{}{}",
        connection.site(),
        parts.uri.path().chars().take(SHOWN_PATH_CHARS).collect::<String>()
    );
    let request = format!("http {} {}", parts.method, aee_plan::quote(&url));
    let mut response =
        deny(connection, parts, &url, &Denial::from_refusal(&request, refusal, &Dialect::TEXT), false);
    // What follows may be framed in a way that we did not expect.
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
    let message = denial.to_string();
    let about = connection.decision(&parts.method, url, &denial.request);
    let decision = RequestDecision { rule: denial.rule, refusal: Some(&message), quiet, ..about };
    connection.rules.supervisor.record(&Event::Request(decision));
    denial.dialect.reply(denial.status, &message)
}
