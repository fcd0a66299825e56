//! Sends a request that has been allowed, and brings its reply in.
//!
//! The request is recorded before any of it leaves, and the secrets in its reply are masked before a protocol
//! sees it.

use std::io::{self, ErrorKind};
use std::sync::{Arc, OnceLock};

use http::header::{self, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;

use super::admission::Approval;
use super::body::{self, Body, RequestBody, full};
use super::dialect::Dialect;
use super::head::RequestHead;
use super::lending::{Lent, lend};
use super::operation::Operation;
use super::outcome::OutcomeReport;
use super::outgoing::{ask_for_searchable_reply, forward_original, rebuild};
use super::protocol::{Attempt, Rebuilt, ServerReply};
use super::refresh::{ONLY_A_REFRESH, RefreshRequest};
use super::{Connection, reply, sigv4, websocket};
use crate::event::{Event, RequestDecision};
use crate::in_force::Lease;
use crate::refusal::{BadReply, Refusal};
use crate::secret::{Credential, Needles, SecretCommand, Supply};
use aee_plan::Service;

/// A body of up to this size is kept, so that its request can be sent again with a new secret.
const MAX_KEPT_BYTES: u64 = 1 << 20;

/// An allowed request on its way to the server.
pub struct Forwarding<'a> {
    pub connection: &'a Arc<Connection>,
    pub head: &'a RequestHead,
    pub approval: &'a Approval<'a>,
    pub lease: &'a Arc<Lease>,
}

impl Forwarding<'_> {
    /// Sends the request in the way that its secret calls for.
    pub async fn send(
        &self,
        request_body: &mut RequestBody,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, Refusal> {
        let Self { connection, head, approval, .. } = *self;
        let name = approval.rewrite.route.as_ref().map_or(approval.secret, |route| route.secret);
        let secrets = &connection.inspector.secrets;
        let names = || name.into_iter().chain(approval.also_with.iter().copied());
        match name.and_then(|name| secrets.supply(name)) {
            Some(Supply::Login(login)) if login.refresh.url == head.location.to_string() => {
                let request = RefreshRequest::read(connection, head, request_body, login).await?;
                self.record()?;
                request.relay(connection, login, OutcomeReport::begin(connection, head, approval)).await
            }
            _ if names().any(|name| secrets.is_token_url(&head.location, name)) => {
                Err(Refusal::forbidden(ONLY_A_REFRESH))
            }
            _ => {
                let command = |name| {
                    if let Supply::Command(command) = secrets.supply(name)? {
                        Some((name, command))
                    } else {
                        None
                    }
                };
                self.send_renewing(&Vec::from_iter(names().filter_map(command)), request_body, upgrade).await
            }
        }
    }

    /// Sends a request whose secrets may come from `commands`, each of which is run again if its value has expired.
    /// After a 401, the request is sent a second time if its body has been kept.
    async fn send_renewing(
        &self,
        commands: &[(&str, &SecretCommand)],
        request_body: &mut RequestBody,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, Refusal> {
        if commands.is_empty() {
            return self.send_repeating(request_body, upgrade).await;
        }
        let value = |name| {
            let (credential, _) = self.connection.inspector.secrets.current(Some(name))?;
            Ok::<_, Refusal>(credential.map(|credential| credential.value).unwrap_or_default())
        };
        let mut sent = Vec::new();
        for &(name, command) in commands {
            let old = value(name)?;
            if SecretCommand::says_it_has_expired(&old) {
                self.replace(name, command, &old).await;
            }
            sent.push(value(name)?);
        }
        let is_small = upgrade.is_none() && self.head.size.is_some_and(|size| size <= MAX_KEPT_BYTES);
        if is_small {
            request_body.whole().await?;
        }
        let kept = is_small.then(|| request_body.buffered.clone());
        let response = self.send_repeating(request_body, upgrade).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        let mut has_new_value = false;
        for (&(name, command), expired) in commands.iter().zip(&sent) {
            has_new_value |= self.replace(name, command, expired).await;
        }
        let Some(kept) = kept.filter(|_| has_new_value) else { return Ok(response) };
        drop(response);
        request_body.buffered = kept;
        self.send_repeating(request_body, None).await
    }

    /// Runs a secret's command for a value in place of `expired`, and returns whether there is one.
    async fn replace(&self, name: &str, command: &SecretCommand, expired: &str) -> bool {
        command.replace(expired).await.unwrap_or_else(|error| {
            self.connection
                .notice(format!("the secret `{name}` has expired, and its command gives no other: {error}"));
            false
        })
    }

    /// Sends the request, and sends it again for as long as its handler asks for that.
    async fn send_repeating(
        &self,
        request_body: &mut RequestBody,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, Refusal> {
        let Some(handler) = self.approval.handler.as_ref().filter(|handler| handler.may_repeat()) else {
            return self.send_once(request_body, upgrade).await;
        };
        let original = request_body.buffered.clone();
        loop {
            match handler.wants_repeat(self.send_once(request_body, None).await?).await {
                (response, false) => return Ok(response),
                (_, true) => request_body.buffered = original.clone(),
            }
        }
    }

    async fn send_once(
        &self,
        request_body: &mut RequestBody,
        upgrade: Option<OnUpgrade>,
    ) -> Result<Response<Body>, Refusal> {
        let Self { connection, head, approval, .. } = *self;
        let (operation, _) =
            approval.operations.first().ok_or_else(|| Refusal::forbidden("it asks for nothing"))?;
        let Lent { credential, signing, mut needles } = lend(connection, head, approval).await?;
        // A signature gives nothing away, and AWS's clients put large objects together from ranges.
        let only_signs = credential.as_ref().is_some_and(|one| one.signs() && one.others.is_empty());
        let mut attempt = match approval.handler.clone() {
            Some(handler) => handler.begin(connection, operation).await?,
            None => None,
        };
        // A body that is streamed leaves its refusal here, if a check stops it part of the way.
        let stopped = Arc::new(OnceLock::new());
        let mut request =
            self.request(request_body, attempt.as_deref(), credential.as_ref(), &stopped).await?;
        if needles.is_some() {
            ask_for_searchable_reply(&mut request, head, connection.host_gets_secret && !only_signs);
        }
        self.record()?;
        if let Some(rebuilt) = &approval.rebuilt {
            rebuilt.hook.before_sending(connection);
        }
        let report = OutcomeReport::begin(connection, head, approval);
        if attempt.is_some() || report.as_ref().is_some_and(|report| report.reads_reply()) {
            request.headers_mut().insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if let Some((keys, scope)) = &signing {
            let signed = sigv4::sign(&mut request, keys, scope).await;
            signed.map_err(|refusal| stopped.get().cloned().unwrap_or(refusal))?;
        }
        if let Some(attempt) = &mut attempt {
            attempt.sending(&request);
        }

        let mut response = match self.transmit(request, &mut attempt, report.as_ref()).await {
            Ok(response) => response,
            Err(_) if let Some(refusal) = stopped.get() => return Err(refusal.clone()),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(Refusal::forbidden(error.to_string()));
            }
            Err(error) => return Ok(self.failure(operation, &error)),
        };
        if credential.is_some() || approval.rewrite.route.is_some() {
            // A session would be a credential inside, and the next request would be refused for it.
            response.headers_mut().remove(header::SET_COOKIE);
        }
        // An object is a download, whose checksum the client compares. Only an error echoes the request.
        if only_signs && operation.service == Service::S3 && response.status().is_success() {
            needles = None;
        }
        let counted = |response| match report.clone() {
            Some(report) => report.count_reply(response),
            None => response,
        };
        let passed = match (&approval.rebuilt, upgrade) {
            (None, Some(inside)) if response.status() == StatusCode::SWITCHING_PROTOCOLS => {
                let watcher = attempt.as_mut().and_then(|attempt| attempt.socket_watcher());
                let inside = (inside, Arc::clone(self.lease));
                websocket::open(connection, inside, response, needles, watcher, report.clone())
            }
            (None, _) => reply::pass(connection, response, needles).map(counted),
            (Some(rebuilt), _) => {
                self.rebuilt_reply(operation, rebuilt, response, needles).await.map(counted)
            }
        };
        let passed = match (passed, attempt) {
            (Ok(response), Some(attempt)) => attempt.reply(response).await,
            (passed, _) => passed,
        };
        Ok(passed.unwrap_or_else(|why| self.failure(operation, &why)))
    }

    /// Makes the request that leaves: the routed one, the rebuilt one, or the sandbox's own.
    async fn request(
        &self,
        request_body: &mut RequestBody,
        attempt: Option<&dyn Attempt>,
        credential: Option<&Credential<'_>>,
        stopped: &Arc<OnceLock<Refusal>>,
    ) -> Result<Request<Body>, Refusal> {
        let Self { connection, head, approval, .. } = *self;
        let first = approval.operations.first().ok_or_else(|| Refusal::forbidden("it asks for nothing"))?;
        let rewritten = &approval.rewrite.body;
        let changed =
            attempt.and_then(|attempt| attempt.body(rewritten.as_deref().unwrap_or(&request_body.buffered)));
        let body = changed.or_else(|| rewritten.clone());
        if let Some(route) = &approval.rewrite.route {
            let (credential, _) = connection.inspector.secrets.current(route.secret)?;
            return route.request(&connection.rules, body.unwrap_or_default(), credential.as_ref());
        }
        if let Some(rebuilt) = &approval.rebuilt {
            return rebuild(connection, head, request_body, &first.0, rebuilt, credential, stopped).await;
        }
        let mut request =
            forward_original(connection, head, request_body, first, credential, stopped).await?;
        if let Some(body) = body {
            connection
                .rules
                .charge_upload(body.len().saturating_sub(head.size.unwrap_or(0) as usize), None)?;
            request.headers_mut().remove(header::CONTENT_LENGTH);
            *request.body_mut() = full(body);
        }
        Ok(request)
    }

    /// Records each operation that was allowed, and where a route takes it.
    fn record(&self) -> Result<(), Refusal> {
        let Self { connection, head, approval, .. } = *self;
        let route = approval.rewrite.route.as_ref();
        let secrets = Vec::from_iter(approval.secret.iter().chain(&approval.also_with).copied()).join(", ");
        let secret = approval.secret.and(Some(secrets.as_str())).filter(|_| route.is_none());
        let asked = approval
            .operations
            .iter()
            .map(|(operation, rule)| (head, connection.target.dial(), operation, *rule, secret));
        let routed = route
            .map(|to| (&to.head, to.head.location.site.dial(), &to.operation, Some(to.origin), to.secret));
        for (head, dial, operation, rule, secret) in asked.chain(routed) {
            let url = head.location.to_string();
            let request = operation.to_string();
            let decision =
                RequestDecision { dial, rule, secret, ..connection.decision(&head.method, &url, &request) };
            if !connection.rules.supervisor.record(&Event::Request(decision)) {
                return Err(Refusal::forbidden("it could not be written to the audit log"));
            }
        }
        Ok(())
    }

    async fn transmit(
        &self,
        request: Request<Body>,
        attempt: &mut Option<Box<dyn Attempt>>,
        report: Option<&Arc<OutcomeReport>>,
    ) -> io::Result<Response<Incoming>> {
        let Connection { inspector, rules, upstream, .. } = &**self.connection;
        let route = self.approval.rewrite.route.as_ref();
        // A server may answer before it has read all of the body, which therefore holds the lease too.
        let request = request.map(|body| body::keeping_alive(body, Arc::clone(self.lease)));
        let result = match route {
            Some(route) => {
                inspector.upstream(rules, &route.head.location.site).send_counted(request, report).await
            }
            None => upstream.send_counted(request, report).await,
        };
        let (error, was_received) = match result {
            Ok(response) if route.is_some() && response.status().is_redirection() => (
                io::Error::other(
                    "its route's endpoint answers with a redirect; name the final URL in the route",
                ),
                false,
            ),
            Ok(response) => return Ok(response),
            Err(error) if matches!(error.kind(), ErrorKind::NotConnected | ErrorKind::PermissionDenied) => {
                (error, false)
            }
            Err(error) => (error, true),
        };
        if let Some(attempt) = attempt {
            attempt.failed(was_received);
        }
        Err(error)
    }

    /// Tells the user and the client that an allowed request has failed.
    fn failure(&self, operation: &Operation, why: &dyn std::fmt::Display) -> Response<Body> {
        let message = format!("{operation} is permitted, but failed outside the sandbox: {why}");
        self.connection.notice(message.clone());
        let dialect =
            self.approval.handler.as_ref().map_or(Dialect::TEXT, |handler| handler.failure_dialect());
        dialect.reply(StatusCode::BAD_GATEWAY, &message)
    }

    async fn rebuilt_reply(
        &self,
        operation: &Operation,
        rebuilt: &Rebuilt,
        mut response: Response<Incoming>,
        needles: Option<Arc<Needles>>,
    ) -> Result<Response<Body>, BadReply> {
        let Self { connection, head, approval, .. } = *self;
        let status = response.status();
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::NOT_FOUND].contains(&status)
            && approval.secret.is_none()
            && !operation.service.row().keeps_own_credential
            && head.headers.contains_key(header::AUTHORIZATION)
        {
            connection.notice(format!("{operation} was sent without the sandbox's own credential; declare a `secret`, and add `with NAME` to the rule"));
        }
        // A range would be the sandbox's own text.
        response.headers_mut().remove(header::ACCEPT_RANGES);
        let here = || url::Url::parse(&format!("{}{}", head.location.site, rebuilt.path)).ok();
        let moved =
            response.headers().get(header::LOCATION).and_then(|link| here()?.join(link.to_str().ok()?).ok());
        let is_asked_again =
            || connection.inspector.protocols.iter().any(|protocol| protocol.decides_redirects(head));
        if let Some(link) =
            moved.filter(|_| status.is_redirection() && rebuilt.method != Method::POST && !is_asked_again())
        {
            let mut headers = rebuilt.headers.clone();
            headers.remove(header::AUTHORIZATION);
            connection.inspector.issue_ticket(
                operation,
                rebuilt.method.clone(),
                &link,
                headers,
                rebuilt.secret,
            );
        }
        rebuilt.hook.reply(ServerReply { connection, operation, response, needles }).await
    }
}
