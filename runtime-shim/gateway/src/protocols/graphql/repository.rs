//! Works out the attribute `repository`, which names what a root field acts on as "OWNER/NAME".
//!
//! A query names its repository, but a mutation has only an opaque ID. So the ID in an endpoint's reply to an
//! allowed `repository` query is remembered. The sandbox writes that query, so nothing is learnt from one that
//! could put any other value where the ID belongs.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use apollo_parser::cst::{self, CstNode};
use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Frame;
use serde_json::Value;

use crate::cache::Cache;
use crate::inspect::Connection;
use crate::inspect::body::Body;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{Attempt, BoxFuture, Handler};
use crate::json;
use crate::refusal::{BadReply, Refusal};

const ATTRIBUTE: &str = "repository";
/// A longer ID, owner or name is no repository's.
const MAX_NAME_BYTES: usize = 256;
/// A longer reply is passed on, and nothing is learnt from it.
const MAX_REPLY_BYTES: usize = 256 << 10;

/// The repository that each pair of an endpoint and an ID stands for.
pub type RepositoryIds = Cache<(String, String), String>;

/// Gives the operation its attribute, if its repository is known.
pub fn add_attribute(operation: &mut Operation, ids: &RepositoryIds) {
    let by_id = || {
        let id = argument(operation, &["input", "repositoryId"]).filter(|_| operation.verb == "mutation")?;
        ids.get(&(operation.target.to_string(), id.to_owned()))
    };
    if let Some(repository) = queried(operation).or_else(by_id) {
        operation.values.insert(ATTRIBUTE.to_owned(), repository.into());
    }
}

/// Returns the repository that a query's root field `repository` names.
fn queried(operation: &Operation) -> Option<String> {
    if operation.verb != "query" || operation.name.as_deref() != Some("repository") {
        return None;
    }
    let part = |key| argument(operation, &[key]).filter(|part| !part.contains('/'));
    Some(format!("{}/{}", part("owner")?, part("name")?))
}

fn argument<'a>(operation: &'a Operation, path: &[&str]) -> Option<&'a str> {
    let arguments = operation.values.get("args")?;
    short_string(path.iter().try_fold(arguments, |value, key| json::field(value.as_object()?, key).ok()?)?)
}

fn short_string(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| text.len() <= MAX_NAME_BYTES)
}

/// Whether the document selects `id`, and an `id` in the reply can only be that field.
pub fn selects_true_ids(document: &cst::Document) -> bool {
    let is_id = |name: Option<cst::Name>| name.is_some_and(|name| name.text().as_str() == "id");
    let fields = || document.syntax().descendants().filter_map(cst::Field::cast);
    fields().any(|field| is_id(field.name()))
        && !fields().any(|field| is_id(field.alias().and_then(|alias| alias.name())))
}

/// Reads the IDs of repositories from the reply to one query.
#[derive(Clone)]
pub struct IdLearner {
    ids: Arc<RepositoryIds>,
    endpoint: String,
    /// The repository that is under each of these keys of the reply's `data`.
    expected: Vec<(String, String)>,
}

impl IdLearner {
    /// Takes the root fields of one operation, and the key that each has in the reply. Returns `None` if
    /// there is nothing to learn.
    pub fn new(ids: &Arc<RepositoryIds>, fields: &[Operation], keys: &[String]) -> Option<Self> {
        // Servers differ on which of two fields with one key they answer.
        let is_unique = |key| keys.iter().filter(|other| *other == key).count() == 1;
        let named = keys.iter().zip(fields).filter_map(|(key, field)| Some((key, queried(field)?)));
        let expected: Vec<_> =
            named.filter(|(key, _)| is_unique(*key)).map(|(key, name)| (key.clone(), name)).collect();
        let endpoint = fields.first()?.target.to_string();
        (!expected.is_empty()).then(|| Self { ids: Arc::clone(ids), endpoint, expected })
    }

    fn learn(&self, reply: &[u8]) {
        let Ok(reply) = json::parse(reply) else { return };
        for (key, repository) in &self.expected {
            if let Some(id) = reply.get("data").and_then(|data| short_string(data.get(key)?.get("id")?)) {
                self.ids.insert((self.endpoint.clone(), id.to_owned()), repository.clone());
            }
        }
    }
}

impl Handler for IdLearner {
    fn begin<'a>(
        self: Arc<Self>,
        _connection: &'a Connection,
        _operation: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>> {
        Box::pin(async move { Ok(Some(Box::new(Arc::unwrap_or_clone(self)) as _)) })
    }
}

impl Attempt for IdLearner {
    fn sending(&mut self, _request: &Request<Body>) {}

    /// Holds the reply back until it has been read, so that the client cannot use an ID before it is known.
    fn reply(
        self: Box<Self>,
        response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>> {
        Box::pin(async move {
            let content_type = response.headers().get(header::CONTENT_TYPE);
            let media_type = content_type.and_then(|value| value.to_str().ok()?.split(';').next());
            if response.status() != StatusCode::OK
                || !media_type.is_some_and(|it| it.trim().ends_with("json"))
            {
                return Ok(response);
            }
            let (parts, body) = response.into_parts();
            let mut replayed = ReplayedBody { read: VecDeque::new(), rest: Some(body) };
            let mut bytes = Vec::new();
            while let Some(rest) = replayed.rest.as_mut().filter(|_| bytes.len() <= MAX_REPLY_BYTES) {
                if let Some(frame) = rest.frame().await.transpose().map_err(BadReply::new)? {
                    bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
                    replayed.read.push_back(frame);
                } else {
                    replayed.rest = None;
                    self.learn(&bytes);
                }
            }
            Ok(Response::from_parts(parts, replayed.boxed()))
        })
    }
}

/// A body whose first frames have been read already.
struct ReplayedBody {
    read: VecDeque<Frame<Bytes>>,
    rest: Option<Body>,
}

impl hyper::body::Body for ReplayedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        match (self.read.pop_front(), &mut self.rest) {
            (None, Some(rest)) => Pin::new(rest).poll_frame(cx),
            (frame, _) => Poll::Ready(frame.map(Ok)),
        }
    }
}
