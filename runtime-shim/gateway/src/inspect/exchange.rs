//! One request and its reply: read, decided, recorded, and only then sent.

use std::io::ErrorKind;
use std::sync::{Arc, OnceLock};

use aee_plan::Service;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};

use super::admission::{Approval, admit};
use super::body::{self, Body, Sent, full};
use super::denial::Denial;
use super::head::Head;
use super::memory_budget::MAX_REQUESTS;
use super::outgoing::{as_it_came, keep_readable, rebuild};
use super::parsed_request::{Carry, Dialect, Handling, Operation, Rebuilt, Refusal, Reply};
use super::{Connection, renewal, reply, websocket};
use crate::model::{AddedMaximum, Progress, TokenReservation};
use crate::rules::Lease;
use crate::secret::Needles;
use crate::{Event, Judged, git, registry};

pub async fn answer(connection: &Arc<Connection>, request: Request<Incoming>) -> Response<Body> {
    let (mut parts, body) = request.into_parts();
    let Some(place) = connection.inspector.room.enter() else {
        let message =
            format!("{MAX_REQUESTS} inspected requests wait for their replies, so no more are taken");
        connection.notice(message.clone());
        return reply::own(StatusCode::SERVICE_UNAVAILABLE, &message, &Dialect::Text);
    };
    let (size, mut sent) = (body.size_hint().exact(), Sent::new(body, place));
    let record = |denial: &Denial<'_>, url: &str, quiet| {
        let (message, about) =
            (denial.to_string(), Judged::new(connection, &parts.method, url, &denial.request));
        let judged = Judged { rule: denial.rule, refusal: Some(&message), quiet, ..about };
        connection.shared.supervisor.record(&Event::Request(judged));
        message
    };
    let head = match Head::read(&parts, size, connection) {
        Ok(head) => Arc::new(head),
        Err(refusal) => {
            let url =
                format!("{}{}", connection.site(), parts.uri.path().chars().take(300).collect::<String>());
            let denial = Denial::of(
                &format!("http {} {}", parts.method, aee_plan::quote(&url)),
                refusal,
                &Dialect::Text,
            );
            let mut response = reply::own(denial.status, &record(&denial, &url, false), &denial.dialect);
            // What follows may be framed in a way that we did not expect.
            if parts.version != http::Version::HTTP_2 {
                response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            return response;
        }
    };
    let upgrade = parts.extensions.remove::<hyper::upgrade::OnUpgrade>().filter(|_| head.websocket);
    let allowed = async {
        let approval = admit(connection, &head, &mut sent).await?;
        let denial = |refusal| {
            let request = approval.parts.first().map_or_else(String::new, |(part, _)| part.to_string());
            Denial::of(&request, refusal, &approval.dialect)
        };
        if let Some(question) = approval.question.clone() {
            let (supervisor, rule) = (
                &connection.shared.supervisor,
                approval.parts.iter().filter_map(|(_, rule)| *rule).find(|rule| **rule == question.rule),
            );
            let answer = supervisor.approvals().wait(question, |event| supervisor.record(event)).await;
            answer.map_err(|why| Denial { rule, ..denial(Refusal::forbidden(why)) })?;
        }
        let lease = renewal::lease(connection, &head, &approval)
            .ok_or_else(|| denial(Refusal::forbidden(crate::rules::OVERTAKEN)))?;
        let response = match &approval.handling {
            Some(Handling::Model(call)) if call.sets_no_maximum() && connection.shared.budget.is_set() => {
                forward_to_model(connection, &head, &mut sent, &approval, &lease).await
            }
            _ => forward(connection, &head, &mut sent, &approval, (upgrade, &lease), None).await,
        };
        let response = response.map_err(denial)?;
        Ok(response.map(|body| body::holding(body, lease)))
    };
    let denial: Denial<'_> = match allowed.await {
        Ok(response) => return response,
        Err(denial) => denial,
    };
    let message = record(&denial, &head.location.to_string(), registry::is_chatter(&head));
    if let Dialect::Push(_) = denial.dialect {
        sent.discard().await;
    }
    reply::own(denial.status, &message, &denial.dialect)
}

/// If the provider refuses a maximum that `limit tokens` added to the request, it goes again with another.
async fn forward_to_model(
    connection: &Arc<Connection>,
    head: &Head,
    sent: &mut Sent,
    approval: &Approval<'_>,
    lease: &Arc<Lease>,
) -> Result<Response<Body>, Refusal> {
    let (original, mut maximum) = (sent.read.clone(), None);
    loop {
        let response = forward(connection, head, sent, approval, (None, lease), maximum).await?;
        let (response, next) = AddedMaximum::after(response).await;
        if next.is_none() {
            return Ok(response);
        }
        (maximum, sent.read) = (next, original.clone());
    }
}

async fn forward(
    connection: &Arc<Connection>,
    head: &Head,
    sent: &mut Sent,
    approval: &Approval<'_>,
    (upgrade, lease): (Option<hyper::upgrade::OnUpgrade>, &Arc<Lease>),
    maximum: Option<AddedMaximum>,
) -> Result<Response<Body>, Refusal> {
    let (Connection { inspector, shared, .. }, rebuilt) = (&**connection, approval.rebuilt.as_deref());
    let first @ (part, _) =
        approval.parts.first().ok_or_else(|| Refusal::forbidden("it asks for nothing"))?;
    let (credential, needles) = inspector.secrets.current(approval.secret)?;
    let from_server = rebuilt.is_some_and(|rebuilt| rebuilt.has_ticket || rebuilt.secret != Carry::Always);
    if let Some(credential) = credential.as_ref().filter(|_| !from_server) {
        credential.refuse_others(head)?;
    }
    // A download from a host that was never sent a secret passes untouched.
    let needles = needles.filter(|_| connection.knows_secret || credential.is_some() || rebuilt.is_none());
    let (stopped, detour) = (Arc::new(OnceLock::new()), approval.detour.as_ref());
    let call = if let Some(Handling::Model(call)) = &approval.handling { Some(call) } else { None };
    let mut tab = match call {
        Some(call) => TokenReservation::open(shared, call, part.to_string(), maximum).await?,
        None => None,
    };
    let capped = tab.as_ref().and_then(|tab| tab.capped(approval.body.as_deref().unwrap_or(&sent.read)));
    let rewritten = capped.or_else(|| approval.body.clone());
    let mut request = match (detour, rebuilt) {
        (Some(detour), _) => {
            let (credential, _) = inspector.secrets.current(detour.secret)?;
            detour.request(connection, head, rewritten.unwrap_or_default(), credential.as_ref())?
        }
        (_, Some(rebuilt)) => {
            rebuild(connection, head, sent, part, rebuilt, credential.as_ref(), &stopped).await?
        }
        _ => {
            let mut request =
                as_it_came(connection, head, sent, first, credential.as_ref(), &stopped).await?;
            if let Some(body) = rewritten {
                shared.spend(body.len().saturating_sub(head.size.unwrap_or(0) as usize), None)?;
                request.headers_mut().remove(header::CONTENT_LENGTH);
                *request.body_mut() = full(body);
            }
            request
        }
    };
    if needles.is_some() {
        keep_readable(&mut request, head, connection.knows_secret);
    }
    let mcp = if let Some(Handling::Mcp(remote)) = &approval.handling { Some(remote) } else { None };
    if tab.is_some() || mcp.is_some() {
        request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    let mcp = mcp.map(|remote| remote.await_reply(&request));
    record(connection, head, approval)?;
    if let Some(rebuilt) = rebuilt.filter(|rebuilt| !rebuilt.pushed.is_empty()) {
        shared.supervisor.record(&Event::Pushing(&rebuilt.pushed));
    }

    let failed = |why: &dyn std::fmt::Display| {
        let message = format!("{part} is permitted, but failed outside the sandbox: {why}");
        connection.notice(message.clone());
        reply::own(
            StatusCode::BAD_GATEWAY,
            &message,
            if call.is_some() { &Dialect::Api } else { &Dialect::Text },
        )
    };
    if let Some(tab) = &mut tab {
        tab.progress = Progress::Sent;
    }
    // A server may answer before it has read all of this.
    let request = request.map(|body| body::holding(body, Arc::clone(lease)));
    let sending = match detour {
        Some(detour) => inspector.upstream(shared, &detour.head.location.site).send(request).await,
        None => connection.upstream.send(request).await,
    };
    if let (Err(error), Some(tab)) = (&sending, &mut tab) {
        let is_unsent = matches!(error.kind(), ErrorKind::NotConnected | ErrorKind::PermissionDenied);
        tab.progress = if is_unsent { Progress::NotRun } else { Progress::Answered };
    }
    let mut response = match sending {
        Ok(response) => response,
        Err(_) if let Some(refusal) = stopped.get() => return Err(refusal.clone()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Err(Refusal::forbidden(error.to_string()));
        }
        Err(error) => return Ok(failed(&error)),
    };
    if detour.is_some() && response.status().is_redirection() {
        if let Some(tab) = &mut tab {
            tab.progress = Progress::NotRun;
        }
        return Ok(failed(&"its route's endpoint answers with a redirect; name the final URL in the route"));
    }
    if credential.is_some() || detour.is_some() {
        // A session would be a credential inside, and the next request would be refused for it.
        response.headers_mut().remove(header::SET_COOKIE);
    }
    let passed = match (rebuilt, upgrade) {
        (None, Some(inside)) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            websocket::open(connection, (inside, Arc::clone(lease)), response, needles)
        }
        (Some(rebuilt), _) => {
            rebuilt_reply(connection, head, approval, part, rebuilt, response, needles).await
        }
        _ => reply::pass(connection, response, needles),
    };
    let passed = match (passed, mcp, tab) {
        (Ok(response), Some(mcp), _) if !head.websocket => mcp.filter(response).await,
        (Ok(response), _, Some(tab)) => Ok(tab.count(response)),
        (passed, ..) => passed,
    };
    Ok(passed.unwrap_or_else(|why| failed(&why)))
}

/// Each part that was allowed, and where a route takes it.
fn record(connection: &Connection, head: &Head, approval: &Approval<'_>) -> Result<(), Refusal> {
    let secret = approval.secret.filter(|_| approval.detour.is_none());
    let asked =
        approval.parts.iter().map(|(part, rule)| (head, connection.target.dial(), part, *rule, secret));
    let routed = approval
        .detour
        .iter()
        .map(|to| (&to.head, to.head.location.site.dial(), &to.part, Some(to.origin), to.secret));
    let recorded = asked.chain(routed).all(|(head, dial, part, rule, secret)| {
        let (url, request) = (head.location.to_string(), part.to_string());
        let judged = Judged { dial, rule, secret, ..Judged::new(connection, &head.method, &url, &request) };
        connection.shared.supervisor.record(&Event::Request(judged))
    });
    recorded.then_some(()).ok_or_else(|| Refusal::forbidden("it could not be written to the audit log"))
}

async fn rebuilt_reply(
    connection: &Arc<Connection>,
    head: &Head,
    approval: &Approval<'_>,
    part: &Operation,
    rebuilt: &Rebuilt,
    mut response: Response<Incoming>,
    needles: Option<Arc<Needles>>,
) -> Result<Response<Body>, String> {
    let status = response.status();
    if [401, 403, 404].contains(&status.as_u16())
        && approval.secret.is_none()
        && part.service != Service::GitPush
        && head.headers.contains_key(header::AUTHORIZATION)
    {
        connection.notice(format!("{part} was sent without the sandbox's own credential; declare a `secret`, and add `with NAME` to the rule"));
    }
    // A range would be the sandbox's own text.
    response.headers_mut().remove(header::ACCEPT_RANGES);
    let here = || url::Url::parse(&format!("{}{}", head.location.site, rebuilt.path)).ok();
    let moved =
        response.headers().get(header::LOCATION).and_then(|link| here()?.join(link.to_str().ok()?).ok());
    // Git asks a repository's new address by itself, and that is judged as the repository that it is.
    if let Some(link) =
        moved.filter(|_| status.is_redirection() && rebuilt.method != Method::POST && !git::is_git(head))
    {
        let mut headers = rebuilt.headers.clone();
        headers.remove(header::AUTHORIZATION);
        connection.inspector.issue(part, rebuilt.method.clone(), &link, headers, rebuilt.secret);
    }
    let inspector = &connection.inspector;
    match &rebuilt.reply {
        Reply::LfsBatch if status == StatusCode::OK => {
            reply::edited(response, needles, |batch| git::issue_tickets(inspector, part, batch)).await
        }
        Reply::LfsLocks(filter) if status == StatusCode::OK => {
            reply::edited(response, needles, |page| filter.apply(page, &part.target, &inspector.cursors))
                .await
        }
        Reply::Refs(asked) => {
            let (shared, repository) = (Arc::clone(&connection.shared), part.target.to_string());
            let seen = move |commits: &[String]| {
                _ = shared.supervisor.record(&Event::Branches(&repository, commits))
            };
            Ok(git::refs::narrow(reply::pass(connection, response, needles)?, asked.clone(), seen))
        }
        Reply::Unchanged | Reply::LfsBatch | Reply::LfsLocks(_) => reply::pass(connection, response, needles),
    }
}
