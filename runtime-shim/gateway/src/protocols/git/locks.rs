//! Reads a request for the list of a repository's LFS locks, whose query chooses among them.
//!
//! A sandbox that may push can send any text to that repository, so its query passes. For one that may only
//! fetch, the whole list is asked for, page by page, and is filtered here.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use aee_plan::Service;
use http::Response;
use serde_json::Value;

use super::lfs;
use crate::inspect::Connection;
use crate::inspect::authorizer::{RequestFacts, Ruling};
use crate::inspect::body::Body;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, RebuiltHook, ServerReply};
use crate::location::Location;
use crate::lock;
use crate::protocols::json_error::json_error;
use crate::refusal::{BadReply, Refusal};

const MAX_CURSORS: usize = 1 << 16;

/// The cursors that servers have given, which are therefore not the sandbox's text.
#[derive(Default)]
pub struct Cursors {
    hashes: Mutex<HashSet<u64>>,
    keys: RandomState,
}

impl Cursors {
    fn hash(&self, repository: &Location, cursor: &str) -> u64 {
        self.keys.hash_one((repository.to_string(), cursor))
    }
}

/// Filters a reply that lists more locks than the client asked for.
struct LockFilter {
    /// The fields that a lock must have, with their values.
    fields: Vec<(String, String)>,
    cursors: Arc<Cursors>,
}

pub fn parse_request(
    connection: &Connection,
    head: &RequestHead,
    repository: &Location,
    path: String,
    cursors: &Arc<Cursors>,
) -> Result<ParsedRequest, Refusal> {
    let (query, filter) = match may_push(connection, head, repository) {
        true => (head.query.clone().unwrap_or_default(), None),
        false => without_free_text(head, repository, cursors).map(|(query, filter)| (query, Some(filter)))?,
    };
    let path = if query.is_empty() { path } else { format!("{path}?{query}") };
    let mut sending = lfs::rebuilt(head, path);
    if let Some(filter) = filter {
        sending = sending.with_hook(filter);
    }
    Ok(ParsedRequest::new(vec![Operation::new(Service::GitFetch, repository.clone())], sending, json_error()))
}

fn may_push(connection: &Connection, head: &RequestHead, repository: &Location) -> bool {
    let facts = RequestFacts {
        head: Some(head),
        body: None,
        operation: &Operation::new(Service::GitPush, repository.clone()),
    };
    let ruling = connection.inspector.authorizer.decide(&facts, connection.target.caller.as_ref(), false);
    matches!(ruling, Ruling::Allowed(allowing) if allowing.iter().any(|rule| rule.service == Service::GitPush))
}

fn without_free_text(
    head: &RequestHead,
    repository: &Location,
    cursors: &Arc<Cursors>,
) -> Result<(String, LockFilter), Refusal> {
    let mut kept = std::collections::BTreeMap::new();
    let mut filter = LockFilter { fields: Vec::new(), cursors: Arc::clone(cursors) };
    for (key, value) in head.parameters().filter(|(_, value)| !value.is_empty()) {
        match &*key {
            "path" | "id" => filter.fields.push((key.into_owned(), value.into_owned())),
            "limit" if let Ok(limit) = value.parse::<u32>() => drop(kept.insert("limit", limit.to_string())),
            "cursor" if lock(&cursors.hashes).contains(&cursors.hash(repository, &value)) => {
                kept.insert("cursor", value.into_owned());
            }
            // A server uses it only to authorise the request, so without it the answer is the same or an
            // error.
            "refspec" => {}
            _ => return Err(Refusal::unsent_query()),
        }
    }
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(kept).finish();
    Ok((query, filter))
}

impl RebuiltHook for LockFilter {
    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        let repository = &reply.operation.target;
        Box::pin(reply.edit_json(|page| self.apply(page, repository)))
    }
}

impl LockFilter {
    /// Takes the other locks out of a page, and remembers the cursor of the next.
    fn apply(&self, page: &mut Value, repository: &Location) {
        let cursors = &self.cursors;
        if let Some(locks) = page.get_mut("locks").and_then(Value::as_array_mut) {
            locks.retain(|lock| {
                self.fields.iter().all(|(key, value)| lock.get(key).is_some_and(|own| own == value))
            });
        }
        if let Some(cursor) = page.get("next_cursor").and_then(Value::as_str) {
            let mut hashes = lock(&cursors.hashes);
            if hashes.len() >= MAX_CURSORS {
                hashes.clear();
            }
            hashes.insert(cursors.hash(repository, cursor));
        }
    }
}
