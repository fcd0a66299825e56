//! One request and its reply: read, decided, recorded, and only then sent.

use std::sync::{Arc, OnceLock};

use aee_plan::Service;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};

use super::admission::{Approval, Denial, admit};
use super::body::{Body, Sent};
use super::claim::{Carry, Dialect, Part, Rebuilt, Refusal};
use super::head::Head;
use super::outgoing::{as_it_came, keep_readable, rebuild};
use super::{Connection, reply, websocket};
use crate::secret::Needles;
use crate::{Event, Judged, git, registry};

pub async fn answer(connection: &Arc<Connection>, request: Request<Incoming>) -> Response<Body> {
    let (mut parts, body) = request.into_parts();
    let (size, mut sent) = (body.size_hint().exact(), Sent::new(body));
    let record = |denial: &Denial<'_>, url: &str, quiet| {
        let message = format!("denied {}{}", denial.request, denial.why);
        let Denial { request, rule, .. } = denial;
        let (dial, refusal) = (connection.target.dial(), Some(message.as_str()));
        let judged = Judged {
            dial,
            method: parts.method.as_str(),
            url,
            request,
            rule: *rule,
            refusal,
            quiet,
            secret: None,
        };
        connection.shared.supervisor.record(&Event::Request(judged));
        message
    };
    let head = match Head::read(&parts, size, connection) {
        Ok(head) => head,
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
    let denial = match admit(connection, &head, &mut sent).await {
        Ok(approval) => match forward(connection, &head, &mut sent, &approval, upgrade).await {
            Ok(response) => return response,
            Err(refusal) => Denial::of(
                &approval.parts.first().map_or_else(String::new, |(part, _)| part.to_string()),
                refusal,
                &approval.dialect,
            ),
        },
        Err(denial) => denial,
    };
    let message = record(&denial, &head.location.to_string(), registry::is_chatter(&head));
    if let Dialect::Push(_) = denial.dialect {
        sent.discard().await;
    }
    reply::own(denial.status, &message, &denial.dialect)
}

async fn forward(
    connection: &Arc<Connection>,
    head: &Head,
    sent: &mut Sent,
    approval: &Approval<'_>,
    upgrade: Option<hyper::upgrade::OnUpgrade>,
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
    let stopped = Arc::new(OnceLock::new());
    let mut request = match rebuilt {
        Some(rebuilt) => {
            rebuild(connection, head, sent, part, rebuilt, credential.as_ref(), &stopped).await?
        }
        None => as_it_came(connection, head, sent, first, credential.as_ref(), &stopped).await?,
    };
    if needles.is_some() {
        keep_readable(&mut request, head, connection.knows_secret);
    }

    let url = head.location.to_string();
    for (part, rule) in &approval.parts {
        let (dial, request) = (connection.target.dial(), &part.to_string());
        let judged = Judged {
            dial,
            method: head.method.as_str(),
            url: &url,
            request,
            rule: *rule,
            refusal: None,
            quiet: false,
            secret: approval.secret,
        };
        if !shared.supervisor.record(&Event::Request(judged)) {
            return Err(Refusal::forbidden("it could not be written to the audit log"));
        }
    }
    let failed = |why: &dyn std::fmt::Display| {
        let message = format!("{part} is permitted, but failed outside the sandbox: {why}");
        connection.notice(message.clone());
        reply::own(StatusCode::BAD_GATEWAY, &message, &Dialect::Text)
    };
    let mut response = match connection.upstream.send(request).await {
        Ok(response) => response,
        Err(_) if let Some(refusal) = stopped.get() => return Err(refusal.clone()),
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            return Err(Refusal::forbidden(error.to_string()));
        }
        Err(error) => return Ok(failed(&error)),
    };
    if credential.is_some() {
        // A session would be a credential inside, and the next request would be refused for it.
        response.headers_mut().remove(header::SET_COOKIE);
    }
    let passed = match (rebuilt, upgrade) {
        (None, Some(inside)) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
            websocket::open(connection, inside, response, needles)
        }
        (Some(rebuilt), _) => {
            rebuilt_reply(connection, head, approval, part, rebuilt, response, needles).await
        }
        _ => reply::pass(connection, response, needles),
    };
    Ok(passed.unwrap_or_else(|why| failed(&why)))
}

async fn rebuilt_reply(
    connection: &Arc<Connection>,
    head: &Head,
    approval: &Approval<'_>,
    part: &Part,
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
    if rebuilt.is_batch && status == StatusCode::OK {
        return git::batch_reply(&connection.inspector, part, response, needles).await;
    }
    reply::pass(connection, response, needles)
}
