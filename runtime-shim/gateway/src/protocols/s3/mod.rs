//! Reads requests to S3 and to the stores that speak its protocol.
//!
//! A client puts the bucket first in the path, or before the endpoint's host name. Both forms are decided as
//! the same object at the endpoint.

pub mod request;

use std::sync::Arc;

use aee_plan::path_variants::{Match, test_name};
use aee_plan::{Effect, Name, Segment, Service, Verdict};
use http::{Method, StatusCode};

use self::request::ObjectRequest;
use crate::inspect::Connection;
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Sending};
use crate::inspect::sigv4;
use crate::location::{Location, Site};
use crate::refusal::Refusal;

pub struct S3;

/// Where a request goes, whichever form its URL has.
struct Address {
    endpoint: Location,
    bucket: String,
    key: String,
}

impl Protocol for S3 {
    fn speaks(&self, service: Service) -> bool {
        service == Service::S3
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        Box::pin(async move {
            let rules = connection.inspector.rules_at(connection.target.dial());
            let named = rules.filter(|rule| rule.service == Service::S3).flat_map(|rule| &rule.urls);
            let addresses = named.filter_map(|url| Address::at(Location::from_rule(url)?, head));
            // Where one endpoint's name ends in another's, the host is the longer one's.
            let Some(address) = addresses.max_by_key(|address| address.endpoint.site.host.len()) else {
                return Vec::new();
            };
            let dialect = Dialect::new(XmlError);
            vec![match address.operations(connection, head, request_body).await {
                Ok((operations, sending)) => ParsedRequest::new(operations, sending, dialect),
                Err(refusal) => ParsedRequest::unreadable(
                    address.operation("read", address.bucket.clone()),
                    refusal,
                    dialect,
                ),
            }]
        })
    }

    fn guess(&self, head: &RequestHead) -> Option<(Operation, Dialect)> {
        sigv4::client_scope(head).ok()?.filter(|scope| scope.service == sigv4::S3)?;
        let site = &head.location.site;
        let service_label = [".s3.", ".s3-"].iter().filter_map(|label| site.host.rfind(label)).max();
        let host = site.host.get(service_label.map_or(0, |dot| dot + 1)..)?;
        let address = Address::at(
            Location { site: Site::new(site.secure, host, Some(site.port)), path: Vec::new() },
            head,
        )?;
        let operation = match request::read(head, &address.bucket, &address.key).ok()? {
            ObjectRequest::One { verb, name } => address.operation(verb, name),
            ObjectRequest::Copy { to, .. } => address.operation("write", to),
            ObjectRequest::List { folder, .. } => address.operation("list", folder),
            ObjectRequest::DeleteMany => address.operation("delete", address.bucket.clone()),
        };
        Some((operation, Dialect::new(XmlError)))
    }
}

impl Address {
    /// Returns `None` if the request is not for this endpoint.
    fn at(endpoint: Location, head: &RequestHead) -> Option<Self> {
        let site = &head.location.site;
        let path = head.location.path.join("/");
        let (bucket, key) = if site.is_same_origin(&endpoint.site) {
            path.split_once('/').unwrap_or((&path, ""))
        } else if (site.secure, site.port) == (endpoint.site.secure, endpoint.site.port) {
            (site.host.strip_suffix(&endpoint.site.host)?.strip_suffix('.')?, path.as_str())
        } else {
            return None;
        };
        Some(Self { bucket: bucket.to_owned(), key: key.to_owned(), endpoint })
    }

    fn operation(&self, verb: &str, name: String) -> Operation {
        Operation {
            verb: verb.to_owned(),
            name: Some(name),
            ..Operation::new(Service::S3, self.endpoint.clone())
        }
    }

    async fn operations(
        &self,
        connection: &Connection,
        head: &RequestHead,
        request_body: &mut RequestBody,
    ) -> Result<(Vec<Operation>, Sending), Refusal> {
        let mut sending = Sending::Unchanged;
        let operations = match request::read(head, &self.bucket, &self.key)? {
            ObjectRequest::One { verb, name } => vec![self.operation(verb, name)],
            ObjectRequest::Copy { from, to } => {
                vec![self.operation("write", to), self.operation("read", from)]
            }
            ObjectRequest::List { folder, is_recursive } => {
                let operation = self.operation("list", folder);
                if is_recursive && let Some(refusal) = self.refuse_recursion(connection, head, &operation) {
                    sending = Sending::Barred(refusal);
                }
                vec![operation]
            }
            ObjectRequest::DeleteMany => {
                let names = request::deleted_names(&self.bucket, request_body.unencoded(head).await?)?;
                names.into_iter().map(|name| self.operation("delete", name)).collect()
            }
        };
        if let Some(refusal) =
            operations.iter().find_map(|operation| self.refuse_at_endpoint(connection, head, operation))
        {
            sending = Sending::Barred(refusal);
        }
        Ok((operations, sending))
    }

    /// The rules above `s3` go by a URL, and this request may name the object by another host, in a header or in
    /// its body. So they are asked about the object's own URL too.
    fn refuse_at_endpoint(
        &self,
        connection: &Connection,
        head: &RequestHead,
        operation: &Operation,
    ) -> Option<Refusal> {
        let names = Vec::from_iter(operation.name.iter().flat_map(|name| name.split('/')));
        let (method, names) = match operation.verb.as_str() {
            "list" => (Method::GET, names.get(..1)?),
            "write" => (Method::PUT, &*names),
            "delete" => (Method::DELETE, &*names),
            _ => (Method::GET, &*names),
        };
        let plain = RequestHead { method, location: self.endpoint.at(names), ..head.clone() };
        let connecting = connection.rules.connect_table.decide(self.endpoint.site.dial());
        let as_sent = decide(connection, head, operation, connection.connect_rule.is_some());
        let is_source = operation.verb == "read" && head.method == Method::PUT;
        let why = match (decide(connection, &plain, operation, connecting.is_allowed()), connecting) {
            _ if !matches!(as_sent, Ruling::Allowed(_)) => return None,
            (Ruling::Denied(rule), _) => format!("{} denies", rule.origin),
            (_, Verdict::Denied(origin)) => format!("{origin} denies"),
            (Ruling::Failed(_), _) => "the policy could not be evaluated for".to_owned(),
            (Ruling::Default(_), _) if is_source => "no rule allows".to_owned(),
            _ => return None,
        };
        Some(Refusal::forbidden(format!("{why} {operation}")))
    }

    /// Refuses a recursive listing that its rule allows, if it would show a folder that may not be listed.
    fn refuse_recursion(
        &self,
        connection: &Connection,
        head: &RequestHead,
        operation: &Operation,
    ) -> Option<Refusal> {
        let Ruling::Allowed(allowing) =
            decide(connection, head, operation, connection.connect_rule.is_some())
        else {
            return None;
        };
        let folder = Vec::from_iter(operation.name.as_ref()?.split('/'));
        let reaches = |name: &Name| may_match_beneath(name, &folder);
        let covers = |name: &Name| {
            name.segments.last() == Some(&Segment::AnyDepth) && operation.match_name(name) == Match::Surely
        };
        let is_covered = connection.connect_rule.is_some()
            || allowing.iter().any(|rule| {
                (rule.names.is_empty() || rule.names.iter().any(covers))
                    && !rule.except_names.iter().any(reaches)
            });
        let inspector = &connection.inspector;
        let mut rules = [&inspector.authorizer, &inspector.ask_authorizer]
            .into_iter()
            .flat_map(|rules| rules.rules_naming(Service::S3, &self.endpoint));
        let is_cut = rules.any(|rule| {
            rule.effect == Effect::Deny
                && rule.verbs.iter().any(|verb| verb == "list")
                && rule.names.iter().any(|name| reaches(name) && !covers(name))
        });
        (!is_covered || is_cut).then(|| {
            Refusal::forbidden("it would list a folder that the rules keep out; list one folder at a time")
        })
    }
}

fn decide<'a>(
    connection: &'a Connection,
    head: &RequestHead,
    operation: &Operation,
    may_connect: bool,
) -> Ruling<'a> {
    let facts = RequestFacts { head: Some(head), body: None, operation };
    connection.inspector.authorizer.decide(&facts, connection.target.caller.as_ref(), may_connect)
}

/// Whether the pattern could match `folder` or something beneath it.
fn may_match_beneath(pattern: &Name, folder: &[&str]) -> bool {
    (1..=pattern.segments.len())
        .filter_map(|length| pattern.segments.get(..length))
        .any(|start| test_name(start, folder) != Match::No)
}

/// Words a denial as S3 words its errors.
struct XmlError;

impl ErrorFormat for XmlError {
    fn render(&self, status: StatusCode, message: &str) -> RenderedError {
        let code = if status == StatusCode::FORBIDDEN { "AccessDenied" } else { "InvalidRequest" };
        let message = quick_xml::escape::partial_escape(message);
        let body = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<Error><Code>{code}</Code><Message>{message}</Message></Error>\n"
        );
        RenderedError { status, media_type: "application/xml", body: body.into() }
    }
}
