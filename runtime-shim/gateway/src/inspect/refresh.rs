//! Relays an agent's OAuth refresh, and swaps the tokens in both directions.
//!
//! The request leaves with the real refresh token. The new tokens go to the host's file, and the sandbox gets
//! its placeholders back. The gateway never starts a refresh of its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use serde_json::{Map, Value};

use super::Connection;
use super::body::{Body, RequestBody, full};
use super::head::{RequestHead, header_bytes};
use super::outcome::OutcomeReport;
use crate::refusal::Refusal;
use crate::secret::LoginFile;

pub const ONLY_A_REFRESH: &str =
    "only the refresh of your login is sent there; to log in, run the agent outside the sandbox";
const MAX_BYTES: usize = 64 << 10;
/// The server has this long to answer. It is less than the age at which others break the login's lock.
const TIMEOUT: Duration = Duration::from_secs(50);
/// Only these parameters are passed on, so that the token cannot be put to another use.
const PARAMETERS: [&str; 6] =
    ["grant_type", "refresh_token", "client_id", "client_secret", "scope", "refresh_reason"];

/// A refresh request of the sandbox's, which has the placeholder for its token.
pub struct RefreshRequest {
    parameters: BTreeMap<String, String>,
    is_json: bool,
    url: String,
    headers: HeaderMap,
}

impl RefreshRequest {
    pub async fn read(
        connection: &Connection,
        head: &RequestHead,
        body: &mut RequestBody,
        login: &LoginFile,
    ) -> Result<Self, Refusal> {
        body.max_bytes = MAX_BYTES;
        let bytes = body.unencoded(head).await?;
        let is_json = head.media_type() == "application/json";
        let mut parameters: BTreeMap<String, String> = match is_json {
            true => {
                let object: Map<_, _> = serde_json::from_slice(bytes)
                    .map_err(|_| Refusal::malformed("its body is not a JSON object"))?;
                object
                    .into_iter()
                    .filter_map(|(name, value)| Some((name, value.as_str()?.to_owned())))
                    .collect()
            }
            false => form_urlencoded::parse(bytes).into_owned().collect(),
        };
        parameters.retain(|name, _| PARAMETERS.contains(&name.as_str()));
        let has = |name: &str, value: &str| parameters.get(name).is_some_and(|given| given == value);
        if head.method != Method::POST
            || !has("grant_type", "refresh_token")
            || !has("refresh_token", &login.refresh_placeholder())
        {
            return Err(Refusal::forbidden(ONLY_A_REFRESH));
        }
        let mut headers = head.headers.clone();
        connection.rules.charge_upload(header_bytes(&headers) + bytes.len(), None)?;
        headers.remove(header::CONTENT_LENGTH);
        // A reply that cannot be read is a lost login, so the sandbox has no say in its form.
        headers.remove(header::RANGE);
        headers.insert(header::ACCEPT, HeaderValue::from_static("application/json"));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        Ok(Self { parameters, is_json, url: login.refresh.url.clone(), headers })
    }

    /// Returns the reply for the sandbox. Once sent, the work goes on if the client hangs up or the sandbox
    /// ends, since the server's reply may be the only copy of the user's login.
    pub async fn relay(
        self,
        connection: &Arc<Connection>,
        login: &Arc<LoginFile>,
        report: Option<Arc<OutcomeReport>>,
    ) -> Result<Response<Body>, Refusal> {
        let (connection, login) = (Arc::clone(connection), Arc::clone(login));
        let task = tokio::spawn(async move {
            let _unfinished = Arc::clone(&connection.context.refreshes).read_owned().await;
            self.exchange(&connection, &login, report).await
        });
        task.await.map_err(failure)?
    }

    async fn exchange(
        mut self,
        connection: &Connection,
        login: &LoginFile,
        report: Option<Arc<OutcomeReport>>,
    ) -> Result<Response<Body>, Refusal> {
        let unusable = |error| {
            Refusal::forbidden(format!("the login's file cannot be updated, so no refresh is sent: {error}"))
        };
        let mut closing = connection.context.closing.clone();
        let renewal = tokio::select! {
            biased;
            _ = closing.wait_for(|closing| *closing) => return Err(failure("the sandbox has ended")),
            renewal = login.begin_renewal() => renewal.map_err(unusable)?,
        };
        if let Some(reply) = renewal.reply_if_already_renewed() {
            return respond(connection, StatusCode::OK, Value::Object(reply).to_string().into());
        }
        self.parameters
            .insert("refresh_token".to_owned(), renewal.refresh_token().map_err(unusable)?.to_owned());
        let (status, bytes) =
            tokio::time::timeout(TIMEOUT, self.send(connection, report)).await.map_err(failure)??;
        if !status.is_success() {
            return respond(connection, status, bytes);
        }
        let reply = serde_json::from_slice::<Map<String, Value>>(&bytes).ok();
        let mut reply = reply
            .filter(|reply| reply.get("access_token").is_some_and(Value::is_string))
            .ok_or_else(|| failure("its reply has no access token"))?;
        if let Err(error) = renewal.save(&mut reply) {
            connection.notice(format!(
                "your login was refreshed, and could not be saved: {error}; log in again after this run"
            ));
        }
        respond(connection, status, Value::Object(reply).to_string().into())
    }

    async fn send(
        self,
        connection: &Connection,
        report: Option<Arc<OutcomeReport>>,
    ) -> Result<(StatusCode, Vec<u8>), Refusal> {
        let body = match self.is_json {
            true => Value::from_iter(self.parameters).to_string(),
            false => form_urlencoded::Serializer::new(String::new()).extend_pairs(self.parameters).finish(),
        };
        let mut request = Request::post(self.url).body(full(body)).map_err(failure)?;
        *request.headers_mut() = self.headers;
        let (parts, body) =
            connection.upstream.send_counted(request, report.as_ref()).await.map_err(failure)?.into_parts();
        if parts.headers.get(header::CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(failure("its reply is compressed, and cannot be searched for secrets"));
        }
        let body = Limited::new(body, MAX_BYTES).collect().await.map_err(failure)?.to_bytes();
        if let Some(report) = report {
            report.traffic.received.add(body.len());
            report.note_whole_reply();
        }
        Ok((parts.status, body.into()))
    }
}

fn failure(why: impl std::fmt::Display) -> Refusal {
    Refusal {
        status: StatusCode::BAD_GATEWAY,
        reason: format!("the refresh failed outside the sandbox: {why}"),
    }
}

/// Makes the reply, with the old and the new tokens masked wherever else they stand in it.
fn respond(
    connection: &Connection,
    status: StatusCode,
    mut body: Vec<u8>,
) -> Result<Response<Body>, Refusal> {
    if let (_, Some(needles)) = connection.inspector.secrets.current(None)? {
        needles.mask(&mut body);
    }
    Response::builder()
        .status(status)
        .header(header::CONTENT_TYPE, "application/json")
        .body(full(body))
        .map_err(failure)
}
