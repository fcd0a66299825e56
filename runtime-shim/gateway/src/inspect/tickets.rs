//! Keeps tickets for the requests that an allowed server told the client to make: a redirect, or an LFS
//! transfer.
//!
//! Their URLs are the server's text and not the sandbox's, so they may hold a signature. Each is still
//! decided as the request that it came from.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use aee_plan::path_variants::{Match, PathVariants};
use http::{HeaderMap, Method};

use super::Inspector;
use super::dialect::Dialect;
use super::head::RequestHead;
use super::operation::Operation;
use super::protocol::{NoHook, ParsedRequest, Rebuilt, SecretUse};
use crate::location::Location;
use crate::lock;

/// The tickets' URLs and headers take at most this many bytes. The oldest tickets go first.
const MAX_BYTES: usize = 16 << 20;
/// A ticket is taken to need this much memory besides its headers and three copies of its URL.
const TICKET_OVERHEAD_BYTES: usize = 1024;

type TicketKey = (Method, String);

#[derive(Default)]
pub struct Tickets(Mutex<TicketStore>);

#[derive(Default)]
struct TicketStore {
    issued: HashMap<TicketKey, (Operation, Rebuilt)>,
    order: VecDeque<(TicketKey, usize)>,
    bytes: usize,
}

impl Tickets {
    /// Returns the reading of a request that has a ticket. A ticket can be used more than once.
    pub fn redeem(&self, head: &RequestHead) -> Option<ParsedRequest> {
        let store = Some(lock(&self.0)).filter(|store| !store.issued.is_empty())?;
        let (operation, rebuilt) =
            store.issued.get(&key(&head.method, &head.location, head.query.as_deref()))?.clone();
        Some(ParsedRequest::new(vec![operation], rebuilt, Dialect::TEXT))
    }
}

impl Inspector {
    /// Issues a ticket, if the link is on the repository's or registry's own host, or under a rule's `files`.
    /// Returns whether it did.
    ///
    /// `from` says how the request that got the link used the secret, so that a download host cannot direct
    /// it.
    pub fn issue_ticket(
        &self,
        operation: &Operation,
        method: Method,
        link: &url::Url,
        headers: HeaderMap,
        from: SecretUse,
    ) -> bool {
        let Some(location) = Location::from_link(link) else { return false };
        let at_home = location.site.is_same_origin(&operation.target.site);
        let rules = self.authorizer.rules_naming(operation.service, &operation.target);
        if !at_home && !rules.iter().flat_map(|rule| &rule.files).any(|files| is_under(&location, files)) {
            return false;
        }
        let key = key(&method, &location, link.query());
        let size = 3 * key.1.len() + super::head::header_bytes(&headers) + TICKET_OVERHEAD_BYTES;
        let rebuilt = Rebuilt {
            path: link[url::Position::BeforePath..url::Position::AfterQuery].to_owned(),
            body: [Method::GET, Method::HEAD].contains(&method).then(Default::default),
            secret: if at_home
                && from == SecretUse::Always
                && !headers.contains_key(http::header::AUTHORIZATION)
            {
                SecretUse::Always
            } else {
                SecretUse::Never
            },

            has_ticket: true,
            hook: Arc::new(NoHook),
            method,
            headers,
        };
        let store = &mut *lock(&self.tickets.0);
        if store.issued.insert(key.clone(), (operation.clone(), rebuilt)).is_none() {
            store.order.push_back((key, size));
            store.bytes += size;
        }
        while store.bytes > MAX_BYTES
            && let Some((oldest, size)) = store.order.pop_front()
        {
            store.issued.remove(&oldest);
            store.bytes -= size;
        }
        true
    }
}

pub fn is_under(location: &Location, files: &aee_plan::Url) -> bool {
    files.secure == location.site.secure
        && files.is_at(location.site.dial(), true)
        && PathVariants::of_pattern(&files.path).test(&PathVariants::of_request(&location.path))
            == Match::Surely
}

/// Decodes the query for the key, because clients re-encode a query as they like.
fn key(method: &Method, location: &Location, query: Option<&str>) -> TicketKey {
    (
        method.clone(),
        format!(
            "{location}?{}",
            percent_encoding::percent_decode_str(query.unwrap_or_default()).decode_utf8_lossy()
        ),
    )
}
