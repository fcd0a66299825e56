//! Reads A2A 0.3 and 1.0: which operation a request is, in JSON-RPC or REST, and on which agent.

mod card;
mod operation;

use std::sync::Arc;

use aee_plan::{Service, WebRule};
use http::StatusCode;
use serde_json::{Map, Value, json};

use self::operation::A2aOperation;
use crate::inspect::Connection;
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Rebuilt, SecretUse, Sending};
use crate::json;
use crate::location::Location;
use crate::protocols::rpc::{self, Message, MessageOutline, RpcFault};
use crate::refusal::Refusal;

/// A body up to this size is read even where no rule names its URL, so that the denial can give the line to
/// add.
const SMALL_BYTES: u64 = 64 << 10;

const STREAMING_METHODS: [&str; 4] =
    ["SendStreamingMessage", "SubscribeToTask", "message/stream", "tasks/resubscribe"];

pub struct A2a;

impl Protocol for A2a {
    fn speaks(&self, service: Service) -> bool {
        service == Service::A2a
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        Box::pin(parse_readings(connection, head, request_body))
    }
}

/// An error as A2A's REST binding words it.
struct RestError;

impl ErrorFormat for RestError {
    fn render(&self, status: StatusCode, message: &str) -> RenderedError {
        // The official SDK shows the message only with one of A2A's own reasons.
        let details = [
            json!({ "@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "UNSUPPORTED_OPERATION" }),
        ];
        let error = json!({ "code": status.as_u16(), "message": message, "details": details });
        RenderedError::json(status, &json!({ "message": message, "error": error }))
    }
}

/// Returns one reading for each agent that the request could be meant for.
async fn parse_readings(
    connection: &Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> Vec<ParsedRequest> {
    let (names, is_exact) = head.location.lenient_names();
    let names: Vec<_> = names.iter().map(String::as_str).collect();

    if head.header("content-type").to_ascii_lowercase().starts_with("application/grpc") {
        return grpc_readings(connection, head, &names);
    }
    if let [.., ".well-known", "agent-card.json" | "agent.json"] = names[..]
        && head.verb() == "GET"
    {
        return card_readings(connection, head);
    }
    if let Some(rest_path) = A2aOperation::from_rest_path(head.verb(), &names) {
        return rest_readings(connection, head, request_body, (&names, is_exact), rest_path).await;
    }
    let agent = agent(head.location.trimmed());
    let is_small = head.size.is_some_and(|size| (1..=SMALL_BYTES).contains(&size));
    let is_named = is_named(connection, &agent);
    let reading = if is_named || is_small {
        Some(json_rpc(connection, &agent, head, request_body).await)
    } else {
        None
    };
    Vec::from_iter(reading.filter(|reading| is_named || matches!(reading.sending, Sending::Unchanged)))
}

/// Returns the handshake with the agent at `target`.
fn agent(target: Location) -> Operation {
    Operation::new(Service::A2a, target)
}

/// Whether some `a2a` rule names this agent.
fn is_named(connection: &Connection, agent: &Operation) -> bool {
    !connection.inspector.authorizer.rules_naming(Service::A2a, &agent.target).is_empty()
}

fn agents_on_host(connection: &Connection, head: &RequestHead) -> Vec<Location> {
    agents(connection.inspector.rules_at(connection.target.dial()), &head.location)
}

/// gRPC is not read. A call of A2A's own service could be meant for any agent on the host.
fn grpc_readings(connection: &Connection, head: &RequestHead, names: &[&str]) -> Vec<ParsedRequest> {
    let reason = "it uses gRPC, which is not inspected; use the agent's JSON-RPC or HTTP+JSON binding";
    let is_a2a = names.iter().any(|name| name.ends_with("a2aservice"));
    let candidates = if is_a2a { agents_on_host(connection, head) } else { vec![head.location.ancestor(0)] };
    let named = candidates.into_iter().map(agent).filter(|agent| is_named(connection, agent));
    named.map(|agent| ParsedRequest::unreadable(agent, Refusal::forbidden(reason), Dialect::TEXT)).collect()
}

/// Reads a request for an agent card as the handshake with each agent at or below the card's place.
fn card_readings(connection: &Arc<Connection>, head: &RequestHead) -> Vec<ParsedRequest> {
    let base = head.location.ancestor(2);
    let mut candidates = agents_on_host(connection, head);
    candidates.retain(|named| named.path.starts_with(&base.path));
    let mut rebuilt = Rebuilt::new(head, head.location.encoded_path(), "aee", "application/json");
    if let Some(version) = card::VERSIONS.into_iter().find(|version| *version == head.header("a2a-version")) {
        rebuilt = rebuilt.with(http::HeaderName::from_static("a2a-version"), version);
    }
    // Where agents share the card's place, we cannot tell whose secret belongs with it.
    rebuilt.secret = if candidates.len() > 1 { SecretUse::IfPresented } else { SecretUse::Always };
    let card = |agent: Operation| {
        let parsed = ParsedRequest::new(vec![agent.clone()], rebuilt.clone(), Dialect::new(RestError));
        let check = card::CardCheck { connection: Arc::clone(connection), head: head.clone(), agent };
        ParsedRequest { handler: Some(Arc::new(check)), ..parsed }
    };
    [base]
        .into_iter()
        .chain(candidates)
        .map(agent)
        .filter(|agent| is_named(connection, agent))
        .map(card)
        .collect()
}

/// Reads a request of the REST binding, whose last `length` names spell `operation`.
async fn rest_readings(
    connection: &Connection,
    head: &RequestHead,
    request_body: &mut RequestBody,
    (names, is_exact): (&[&str], bool),
    (operation, length): (A2aOperation, usize),
) -> Vec<ParsedRequest> {
    let is_named = |agent: &Operation| is_named(connection, agent);
    let above = |count: usize| head.location.ancestor(count);
    // A version and a tenant may stand between the agent and the operation.
    let versioned = length + usize::from(names.iter().rev().nth(length) == Some(&"v1"));
    let tenant = head.location.names().into_iter().rev().nth(versioned).map(str::to_owned);
    let mut candidates =
        vec![(above(length), None), (above(versioned), None), (above(versioned + 1), tenant)];
    candidates.dedup_by(|one, other| one.0.path == other.0.path);
    let mut candidates: Vec<_> = candidates.into_iter().map(|(base, tenant)| (agent(base), tenant)).collect();
    let is_ruled = candidates.iter().any(|(agent, _)| is_named(agent));
    candidates.retain(
        |(agent, _)| if is_ruled { is_named(agent) } else { agent.target.path == above(versioned).path },
    );
    if !is_ruled && head.size.is_none_or(|size| size > SMALL_BYTES) {
        return Vec::new();
    }
    let params = match is_exact {
        true => rest_params(head, request_body).await,
        false => Err(Refusal::forbidden("its path has a final or encoded slash, or a `;`")),
    };
    let reading = |(agent, tenant): (Operation, Option<String>)| {
        let operations = params.clone().and_then(|mut params| {
            // The server goes by the path, whatever the body says.
            for (key, value) in
                identifiers(head, length).into_iter().chain(tenant.map(|tenant| ("tenant", tenant)))
            {
                params.retain(|own, _| json::normalized_key(own) != json::normalized_key(key));
                params.insert(key.to_owned(), value.into());
            }
            operation.operations(&agent, params, true).map_err(Refusal::malformed)
        });
        match operations {
            Ok(operations) => ParsedRequest::new(
                operation.with_locks(connection, operations),
                Sending::Unchanged,
                Dialect::new(RestError),
            ),
            Err(refusal) => ParsedRequest::unreadable(agent, refusal, Dialect::new(RestError)),
        }
    };
    candidates.into_iter().map(reading).collect()
}

/// Returns the IDs among the last `length` names of a REST path, under the keys that JSON-RPC has for them.
fn identifiers(head: &RequestHead, length: usize) -> Vec<(&'static str, String)> {
    let names = head.location.names();
    match *names.get(names.len().saturating_sub(length)..).unwrap_or_default() {
        [tasks, task] if tasks.eq_ignore_ascii_case("tasks") => {
            let verb = [":cancel", ":subscribe"].into_iter().find_map(|verb| task.strip_suffix(verb));
            vec![("id", verb.unwrap_or(task).to_owned())]
        }
        [_, task, _] => vec![("taskId", task.to_owned())],
        [_, task, _, hook] => vec![("taskId", task.to_owned()), ("id", hook.to_owned())],
        _ => Vec::new(),
    }
}

/// Returns the base URLs of the agents that these rules name on the host of `here`.
fn agents<'a>(rules: impl Iterator<Item = &'a WebRule>, here: &Location) -> Vec<Location> {
    let urls = rules.filter(|rule| rule.service == Service::A2a).flat_map(|rule| &rule.urls);
    let start =
        |url: &'a aee_plan::Url| url.path.iter().map_while(aee_plan::Segment::name).collect::<Vec<_>>();
    let paths: std::collections::BTreeSet<_> =
        urls.filter(|url| url.is_at(here.site.dial(), false)).map(start).collect();
    paths.iter().map(|path| here.at(path)).collect()
}

async fn json_rpc(
    connection: &Connection,
    agent: &Operation,
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> ParsedRequest {
    let mut streams = false;
    let operations = request_body.json(head).await.map(|bytes| match rpc::read(bytes)? {
        Message::Call { method, params, .. } => {
            streams = STREAMING_METHODS.contains(&method.as_str());
            let operation = A2aOperation::from_method(&method).ok_or_else(|| RpcFault::unknown(&method))?;
            Ok(operation.with_locks(connection, operation.operations(agent, params, false)?))
        }
        Message::Answer { .. } => Err(RpcFault::invalid("it has no `method`")),
    });
    rpc::parsed_request(agent, operations, MessageOutline::from_bytes(&request_body.buffered).id(), streams)
}

async fn rest_params(
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> Result<Map<String, Value>, Refusal> {
    // Some servers fill a request's fields from its query too.
    let is_field = |(key, _): (std::borrow::Cow<'_, str>, _)| json::normalized_key(&key).contains("config");
    if head.websocket || head.parameters().any(is_field) {
        return Err(Refusal::forbidden("it is an upgrade, or has a configuration in its query"));
    } else if request_body.is_empty().await? {
        return Ok(Map::new());
    }
    match json::parse(request_body.json(head).await?).map_err(Refusal::malformed)? {
        Value::Object(params) => Ok(params),
        _ => Err(Refusal::malformed("its body is not a JSON object")),
    }
}
