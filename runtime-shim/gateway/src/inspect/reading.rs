//! Reads as much of a request's body as the rules and the protocols need, and has `admission` decide it.

use std::sync::Arc;

use aee_plan::Service;

use super::admission::{Admission, Approval};
use super::body::RequestBody;
use super::denial::Denial;
use super::head::RequestHead;
use super::{Connection, attributes};

/// Reads as much of the body as the rules and the protocols need, and decides the request.
pub async fn admit<'a>(
    connection: &'a Arc<Connection>,
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> Result<Approval<'a>, Denial<'a>> {
    let inspector = &connection.inspector;
    let needs_body = connection.reads_bodies
        && [&inspector.authorizer, &inspector.source_authorizer]
            .iter()
            .flat_map(|rules| rules.rules_naming(Service::Http, &head.location))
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
