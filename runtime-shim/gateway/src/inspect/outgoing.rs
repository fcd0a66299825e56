//! Makes the request that goes to the server: the sandbox's own, or the one rebuilt in its place.
//!
//! The secret is put in here, and what leaves is charged to `limit upload`.

use std::sync::{Arc, OnceLock};

use aee_plan::{Attribute, Effect, Origin, Service};
use http::header::{self, HeaderValue};
use http::{Method, Request};

use super::attributes::{fields_read, is_in_query};
use super::body::{Body, BodyFrame, RequestBody, full};
use super::fields::FieldCheck;
use super::head::{self, RequestHead};
use super::operation::Operation;
use super::protocol::{Rebuilt, SecretUse};
use super::{Connection, websocket};
use crate::refusal::Refusal;
use crate::secret::Credential;

/// A body with fields, up to this size, is checked before any of it is sent.
const SMALL_FORM_BYTES: u64 = 64 << 10;

/// Returns the sandbox's own request with the secret in it. The fields of its body are checked as it passes.
pub async fn forward_original(
    connection: &Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
    (operation, origin): &(Operation, Option<&Origin>),
    credential: Option<&Credential<'_>>,
    stopped: &Arc<OnceLock<Refusal>>,
) -> Result<Request<Body>, Refusal> {
    if [Method::GET, Method::HEAD, Method::OPTIONS].contains(&head.method)
        && (head.size > Some(0) || !request_body.is_empty().await?)
    {
        return Err(Refusal::forbidden(format!("a {} request cannot have a body", head.method)));
    }
    let vetted = || {
        if !connection.reads_bodies {
            return Default::default();
        }
        let deciding = connection
            .inspector
            .rules_at(connection.target.dial())
            .filter(|rule| Some(&rule.origin) == *origin);
        let field = |attribute: &Attribute| match attribute.path.as_slice() {
            [body, field] if body == "body" => Some(field.clone()),
            _ => None,
        };
        deciding.flat_map(|rule| &rule.attributes).filter_map(field).collect()
    };
    // Such a service's top-level keys are all known, and a webhook's `token` is no credential of the user's.
    let is_known = operation.service.row().has_fixed_keys;
    let field_check = if is_known {
        None
    } else {
        FieldCheck::new(head, credential.is_some_and(|one| !one.signs()), vetted, || {
            contested(connection, head, *origin)
        })?
    };
    if let Some(mut field_check) =
        field_check.clone().filter(|_| head.size.is_some_and(|size| size <= SMALL_FORM_BYTES))
    {
        field_check.feed(request_body.whole().await?)?;
    }
    let mut headers = head.headers.clone();
    let mut query = head.query.clone();
    connection.rules.charge_upload(
        head.method.as_str().len()
            + head.raw_path.len()
            + query.as_ref().map_or(0, String::len)
            + head::header_bytes(&headers),
        head.size,
    )?;
    if let Some(credential) = credential {
        credential.insert(&mut headers, &mut query, takes_basic_credentials(connection, head, operation));
    }
    if head.websocket {
        websocket::add_upgrade_headers(&mut headers);
    }
    let body = streamed(connection, head, request_body, field_check, credential.is_none(), stopped);
    let target = query.map_or_else(|| head.raw_path.clone(), |query| format!("{}?{query}", head.raw_path));
    request(head, &head.method, &target, headers, body)
}

/// Returns the query parameters that the deciding rule, a `deny`, an `ask` or a `label` has read. One that the query
/// lacks is left out if a rule reads it in the body.
fn contested(connection: &Connection, head: &RequestHead, deciding: Option<&Origin>) -> Vec<String> {
    let authorizers = connection.inspector.authorizers();
    let mut rules = Vec::from_iter(
        authorizers.iter().flat_map(|authorizer| authorizer.rules_naming(Service::Http, &head.location)),
    );
    rules.retain(|rule| rule.effect == Effect::Deny || Some(&rule.origin) == deciding);
    let is_read_in_body =
        |name: &str| rules.iter().flat_map(|rule| fields_read(rule, "body")).any(|own| own == name);
    let names = rules.iter().flat_map(|rule| fields_read(rule, "query"));
    names.filter(|name| is_in_query(head, name) || !is_read_in_body(name)).map(str::to_owned).collect()
}

/// Returns the request that a protocol has rebuilt, with the secret if it is to carry that.
pub async fn rebuild(
    connection: &Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
    operation: &Operation,
    rebuilt: &Rebuilt,
    credential: Option<&Credential<'_>>,
    stopped: &Arc<OnceLock<Refusal>>,
) -> Result<Request<Body>, Refusal> {
    let mut headers = rebuilt.headers.clone();
    let mut path = rebuilt.path.clone();
    let chosen = rebuilt.body.as_ref().map_or(head.size, |body| Some(body.len() as u64));
    connection.rules.charge_upload(path.len(), chosen)?;
    let signed = credential
        .filter(|credential| !credential.signs())
        .map(|credential| credential.sign(head, takes_basic_credentials(connection, head, operation)));
    let signature = signed.as_ref().map(|(signature, _)| signature);
    if let Some(confirmed) = rebuilt.hook.confirm(connection, head, signature).await? {
        path = confirmed;
    }
    let body = match rebuilt.body.clone() {
        Some(body) => full(rebuilt.hook.confirm_body(connection, signature, body).await?),
        None => streamed(connection, head, request_body, None, false, stopped),
    };
    match signed {
        Some((signature, presented))
            if rebuilt.secret == SecretUse::Always
                || (rebuilt.secret == SecretUse::IfPresented && presented && connection.secure) =>
        {
            headers.extend(signature);
            headers.extend(credential.map(|credential| credential.further_headers(head)).unwrap_or_default());
        }
        None if operation.service.row().keeps_own_credential && rebuilt.secret == SecretUse::Always => {
            let own = head.headers.get(header::AUTHORIZATION);
            connection.rules.charge_upload(own.map_or(0, HeaderValue::len), None)?;
            headers.extend(own.map(|own| (header::AUTHORIZATION, own.clone())));
        }
        _ => {}
    }
    request(head, &rebuilt.method, &path, headers, body)
}

fn takes_basic_credentials(connection: &Connection, head: &RequestHead, operation: &Operation) -> bool {
    connection
        .inspector
        .protocols
        .iter()
        .any(|protocol| protocol.takes_basic_credentials(operation.service, head))
}

/// Streams the body, and charges it to `limit upload` as it passes. A body of known size has been charged
/// already.
fn streamed(
    connection: &Connection,
    head: &RequestHead,
    request_body: &mut RequestBody,
    mut field_check: Option<FieldCheck>,
    trailers: bool,
    stopped: &Arc<OnceLock<Refusal>>,
) -> Body {
    let rules = Arc::clone(&connection.rules);
    let counted = head.size.is_some();
    let check = move |piece: BodyFrame<'_>| match piece {
        BodyFrame::Data(data) => {
            field_check.as_mut().map_or(Ok(()), |field_check| field_check.feed(data))?;
            rules.charge_upload(if counted { 0 } else { data.len() }, None)
        }
        BodyFrame::Trailers(size) => rules.charge_upload(size, None),
    };
    request_body.stream(Box::new(check), trailers, Arc::clone(stopped))
}

fn request(
    head: &RequestHead,
    method: &Method,
    target: &str,
    headers: http::HeaderMap,
    body: Body,
) -> Result<Request<Body>, Refusal> {
    let request = Request::builder()
        .method(method)
        .version(head.version)
        .uri(format!("{}{target}", head.location.site))
        .body(body);
    let mut request = request.map_err(|_| Refusal::malformed("its target is not a valid URL"))?;
    *request.headers_mut() = headers;
    Ok(request)
}

/// Asks for a reply in which a secret would show whole.
pub fn ask_for_searchable_reply(request: &mut Request<Body>, head: &RequestHead, drops_range: bool) {
    let headers = request.headers_mut();
    if let Some(accepted) = headers.get_mut(header::ACCEPT_ENCODING) {
        *accepted = HeaderValue::from_static(if head.accepts_gzip() { "gzip" } else { "identity" });
    }
    if drops_range {
        headers.remove(header::RANGE);
        headers.remove(header::IF_RANGE);
    }
    headers.remove("grpc-accept-encoding");
    headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
}
