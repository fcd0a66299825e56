//! Reads the requests of Git LFS. A download is a fetch of its repository, and an upload or a lock is a push.
//!
//! The server names each transfer's URL and headers. The headers stay in the gateway, since they hold its
//! tokens.

use aee_plan::Service;
use http::Method;
use http::Response;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};

use super::is_ref;
use crate::inspect::Inspector;
use crate::inspect::body::{Body, RequestBody};
use crate::inspect::head::{RequestHead, remove_hop_by_hop};
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Rebuilt, RebuiltHook, SecretUse, ServerReply};
use crate::location::Location;
use crate::protocols::json_error::json_error;
use crate::refusal::{BadReply, Refusal};

const AGENT: &str = "git-lfs/3 (aee)";
const MEDIA_TYPE: &str = "application/vnd.git-lfs+json";

pub fn rebuilt(head: &RequestHead, path: String) -> Rebuilt {
    let mut rebuilt = Rebuilt::new(head, path, AGENT, MEDIA_TYPE).with(header::CONTENT_TYPE, MEDIA_TYPE);
    rebuilt.headers.remove(header::ACCEPT_ENCODING);
    rebuilt
}

/// Returns `None` for a transfer, which passes by the ticket that its batch gave it.
pub async fn parse_request(
    head: &RequestHead,
    request_body: &mut RequestBody,
    repository: &Location,
    path: String,
    rest: &[&str],
) -> Option<Result<ParsedRequest, Refusal>> {
    let rebuilt = rebuilt(head, path);
    let parsed = |operation, rebuilt: Rebuilt| ParsedRequest::new(vec![operation], rebuilt, json_error());
    let operation = |service| Operation::new(service, repository.clone());
    Some(match (head.verb(), rest) {
        ("POST", ["objects", "batch"]) => {
            let read = request_body
                .unencoded(head)
                .await
                .and_then(|body| crate::json::parse(body).map_err(Refusal::malformed));
            read.and_then(|body| {
                batch(&body).ok_or_else(|| {
                    Refusal::malformed("it is not an LFS batch of SHA-256 object IDs and sizes")
                })
            })
            .map(|(service, name, body)| {
                let values = name
                    .iter()
                    .flat_map(|_| ["creates", "deletes"])
                    .map(|key| (key.to_owned(), false.into()))
                    .collect();
                parsed(
                    Operation { name, values, ..operation(service) },
                    Rebuilt { body: Some(body.to_string().into()), ..rebuilt }.with_hook(BatchHook),
                )
            })
        }
        ("POST", ["locks"] | ["locks", "verify"] | ["locks", _, "unlock"]) => {
            Ok(parsed(operation(Service::GitPush), Rebuilt { body: None, ..rebuilt }))
        }
        ("POST", _) if rest.iter().any(|name| name.to_ascii_lowercase().starts_with("batch")) => {
            Err(Refusal::forbidden("it is not a request of Git LFS"))
        }
        _ => return None,
    })
}

/// Returns the service that a batch needs, the ref that it is for, and the body to send in its place.
fn batch(body: &Value) -> Option<(Service, Option<String>, Value)> {
    let field = |key| crate::json::field(body.as_object()?, key).ok()?;
    let object = |object: &Value| {
        let id = object
            .get("oid")?
            .as_str()
            .filter(|id| id.len() == super::SHA256_HEX_DIGITS && super::is_object_id(id))?;
        Some(json!({ "oid": id.to_ascii_lowercase(), "size": object.get("size")?.as_u64()? }))
    };
    if field("hash_algo").is_some_and(|algorithm| algorithm != "sha256") {
        return None;
    }
    let objects = field("objects")?.as_array()?.iter().map(object).collect::<Option<Vec<_>>>()?;
    let operation = field("operation")?.as_str()?;
    let name = body.pointer("/ref/name").and_then(Value::as_str);
    let name = name.filter(|name| operation == "upload" && is_ref(name));
    let service = [("download", Service::GitFetch), ("upload", Service::GitPush)]
        .into_iter()
        .find(|(known, _)| *known == operation)?
        .1;
    let mut rebuilt =
        json!({ "operation": operation, "transfers": ["basic"], "objects": objects, "hash_algo": "sha256" });
    rebuilt.as_object_mut()?.extend(name.map(|name| ("ref".to_owned(), json!({ "name": name }))));
    Some((service, name.map(str::to_owned), rebuilt))
}

/// Issues tickets for the transfers that the reply to a batch names.
struct BatchHook;

impl RebuiltHook for BatchHook {
    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        let ServerReply { connection, operation, .. } = reply;
        Box::pin(reply.edit_json(|batch| issue_tickets(&connection.inspector, operation, batch)))
    }
}

/// Gives each transfer a ticket, and takes its headers out of the reply.
fn issue_tickets(inspector: &Inspector, operation: &Operation, reply: &mut Value) {
    for object in reply.get_mut("objects").and_then(Value::as_array_mut).into_iter().flatten() {
        let mut ticketed = false;
        for (name, action) in object.get_mut("actions").and_then(Value::as_object_mut).into_iter().flatten() {
            let (method, media_type) = match (operation.service, name.as_str()) {
                (Service::GitFetch, "download") => (Method::GET, None),
                (Service::GitPush, "upload") => (Method::PUT, Some("application/octet-stream")),
                (Service::GitPush, "verify") => (Method::POST, Some(MEDIA_TYPE)),
                _ => continue,
            };
            let link = action.get("href").and_then(Value::as_str).and_then(|href| href.parse().ok());
            if link.is_some_and(|link| {
                inspector.issue_ticket(
                    operation,
                    method,
                    &link,
                    headers(action, media_type),
                    SecretUse::Always,
                )
            }) {
                ticketed |= action.as_object_mut().map(|action| action.remove("header")).is_some();
            }
        }
        if ticketed && let Some(object) = object.as_object_mut() {
            object.insert("authenticated".to_owned(), true.into());
        }
    }
}

fn headers(action: &Value, media_type: Option<&'static str>) -> HeaderMap {
    let own = [
        (header::USER_AGENT, Some(AGENT)),
        (header::CONTENT_TYPE, media_type),
        (header::ACCEPT, media_type.filter(|own| *own == MEDIA_TYPE)),
    ];
    let mut headers: HeaderMap =
        own.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::from_static(value?)))).collect();
    for (name, value) in action.get("header").and_then(Value::as_object).into_iter().flatten() {
        if let Some((name, value)) =
            HeaderName::try_from(name).ok().zip(value.as_str().and_then(|value| value.parse().ok()))
        {
            headers.insert(name, value);
        }
    }
    remove_hop_by_hop(&mut headers);
    headers.remove(header::HOST);
    headers.remove(header::CONTENT_LENGTH);
    headers
}
