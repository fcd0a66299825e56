//! All that the gateway's core knows of a protocol.
//!
//! A [`Protocol`] turns a request into the operations to decide, and says how it may be sent. Two further
//! traits let it take part later. A [`RebuiltHook`] goes with a request that the protocol has rebuilt, and is
//! dropped if a wider rule lets the original pass. A [`Handler`] acts whichever rule allows the request.

use std::pin::Pin;
use std::sync::Arc;

use aee_plan::{Limit, Plan, Service};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Request, Response};
use hyper::body::Incoming;

use super::body::{Body, RequestBody};
use super::denial::Denial;
use super::dialect::Dialect;
use super::head::RequestHead;
use super::operation::Operation;
use super::route::RoutedRequest;
use super::{Connection, reply};
use crate::event::ModelReply;
use crate::refusal::{BadReply, Refusal};
use crate::secret::Needles;

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// One protocol over HTTP. An instance holds whatever the protocol remembers between requests.
pub trait Protocol: Send + Sync {
    /// Whether it handles this service. It is asked about a request only on a host with a rule of such a
    /// service.
    fn speaks(&self, service: Service) -> bool;

    /// Returns each way in which a server could take the request, or none if the request is not of this
    /// protocol.
    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>>;

    /// Whether the request's body may be large and compressed. It is then decompressed before any rule reads
    /// it, and is sent on in that form.
    fn takes_bulky_body(&self, _connection: &Connection, _head: &RequestHead) -> bool {
        false
    }

    /// Returns its replacement under the rules of `plan`, or `None` if this instance serves for those too.
    fn reloaded(&self, _plan: &Plan) -> Option<Arc<dyn Protocol>> {
        None
    }

    /// Whether it knows its requests with no rule to go by, so that it can be asked on any host during
    /// `learn`.
    fn needs_no_rule(&self) -> bool {
        false
    }

    /// Whether the server takes a secret as a password, and not as a bearer token.
    fn takes_basic_credentials(&self, _service: Service, _head: &RequestHead) -> bool {
        false
    }

    /// Whether a request that follows a redirect of this one is decided as a request of its own, and so needs
    /// no ticket.
    fn decides_redirects(&self, _head: &RequestHead) -> bool {
        false
    }

    /// Whether the client makes this request by itself and does without it, so that its denial is not worth
    /// showing.
    fn is_chatter(&self, _head: &RequestHead) -> bool {
        false
    }

    /// Returns what a request is to this protocol on a host that no rule names, going by its looks alone. It is
    /// used only to suggest a rule, in the form that its client shows.
    fn guess(&self, _head: &RequestHead) -> Option<(Operation, Dialect)> {
        None
    }

    /// Returns the form for denying a request that no protocol knows, on a host with rules of this one.
    fn dialect_of_host(&self) -> Option<Dialect> {
        None
    }

    /// Returns how much of a limit is used, if this protocol holds that limit.
    fn spent(&self, _limit: &Limit) -> Option<u64> {
        None
    }
}

/// What a protocol makes of a request.
pub struct ParsedRequest {
    /// There is at least one, and each must be allowed.
    pub operations: Vec<Operation>,
    pub sending: Sending,
    pub dialect: Dialect,
    pub handler: Option<Arc<dyn Handler>>,
}

impl ParsedRequest {
    pub fn new(operations: Vec<Operation>, sending: impl Into<Sending>, dialect: Dialect) -> Self {
        Self { operations, sending: sending.into(), dialect, handler: None }
    }

    pub fn unreadable(about: Operation, refusal: Refusal, dialect: Dialect) -> Self {
        Self::new(vec![about], Sending::Unreadable(refusal), dialect)
    }
}

/// How a request is sent if the operations of this reading are allowed.
pub enum Sending {
    /// The rule admits free text, so the request goes as it came.
    Unchanged,
    Rebuilt(Box<Rebuilt>),
    /// The protocol knows what the request is about, but cannot vouch for it. It passes only if `http` or
    /// `connect` allows it.
    Refused(Refusal),
    /// The protocol cannot tell all that the request asks for, so it is also refused wherever a `deny` might
    /// apply.
    Unreadable(Refusal),
    /// The request is refused whatever the rules say.
    Barred(Refusal),
}

/// Whether the rule's secret goes with a rebuilt request.
#[derive(Clone, Copy, PartialEq)]
pub enum SecretUse {
    Always,
    /// A download host gets the secret only if the client presented the placeholder to it.
    IfPresented,
    Never,
}

impl From<Rebuilt> for Sending {
    fn from(rebuilt: Rebuilt) -> Self {
        Self::Rebuilt(Box::new(rebuilt))
    }
}

/// A request that is sent in place of the sandbox's own. It holds nothing but what was checked.
#[derive(Clone)]
pub struct Rebuilt {
    pub method: Method,
    /// The path, with its query.
    pub path: String,
    pub headers: HeaderMap,
    /// With `None`, the sandbox's own body is passed on.
    pub body: Option<Bytes>,
    pub secret: SecretUse,
    /// The server named this URL, so a signature in it is not the sandbox's credential.
    pub has_ticket: bool,
    pub hook: Arc<dyn RebuiltHook>,
}

impl Rebuilt {
    pub fn new(head: &RequestHead, path: String, agent: &'static str, accept: &'static str) -> Self {
        let rebuilt = Self {
            method: head.method.clone(),
            path,
            headers: HeaderMap::new(),
            body: Some(Bytes::new()),
            secret: SecretUse::Always,
            has_ticket: false,
            hook: Arc::new(NoHook),
        };
        let rebuilt = rebuilt.with(header::USER_AGENT, agent).with(header::ACCEPT, accept);
        if head.accepts_gzip() { rebuilt.with(header::ACCEPT_ENCODING, "gzip") } else { rebuilt }
    }

    pub fn with(mut self, name: HeaderName, value: &'static str) -> Self {
        self.headers.insert(name, HeaderValue::from_static(value));
        self
    }

    pub fn with_hook(self, hook: impl RebuiltHook + 'static) -> Self {
        Self { hook: Arc::new(hook), ..self }
    }
}

/// What a protocol does around a request that it has rebuilt, once that request is allowed.
pub trait RebuiltHook: Send + Sync {
    /// May refuse the request, or give it another path. `signature` holds the rule's secret, for requests of
    /// its own.
    fn confirm<'a>(
        &'a self,
        _connection: &'a Connection,
        _head: &'a RequestHead,
        _signature: Option<&'a HeaderMap>,
    ) -> BoxFuture<'a, Result<Option<String>, Refusal>> {
        Box::pin(async { Ok(None) })
    }

    /// May refuse the request, or give it another body.
    fn confirm_body<'a>(
        &'a self,
        _connection: &'a Connection,
        _signature: Option<&'a HeaderMap>,
        body: Bytes,
    ) -> BoxFuture<'a, Result<Bytes, Refusal>> {
        Box::pin(async { Ok(body) })
    }

    /// Is called once the request has been recorded, just before it is sent.
    fn before_sending(&self, _connection: &Connection) {}

    /// Returns what the sandbox gets of the server's reply.
    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        Box::pin(async { reply.pass() })
    }
}

pub struct NoHook;

impl RebuiltHook for NoHook {}

/// The server's reply to a rebuilt request. Each way to get a response from it masks the secrets in it.
pub struct ServerReply<'a> {
    pub connection: &'a Arc<Connection>,
    pub operation: &'a Operation,
    pub(super) response: Response<Incoming>,
    pub(super) needles: Option<Arc<Needles>>,
}

impl ServerReply<'_> {
    pub fn pass(self) -> Result<Response<Body>, BadReply> {
        reply::pass(self.connection, self.response, self.needles)
    }

    pub fn status(&self) -> http::StatusCode {
        self.response.status()
    }

    /// Returns the server's reply, and a function that makes a successful one in its place from a media type and
    /// a body. No client keeps that one, since the gateway may answer otherwise next time.
    pub fn replace(
        self,
    ) -> (Response<Incoming>, impl FnOnce(&'static str, Vec<u8>) -> Response<Body> + use<>) {
        let needles = self.needles;
        let answer = move |media_type, mut body: Vec<u8>| {
            if let Some(needles) = needles {
                needles.mask(&mut body);
            }
            let mut response = Response::new(super::body::full(body));
            let headers = [(header::CONTENT_TYPE, media_type), (header::CACHE_CONTROL, "no-cache")];
            response
                .headers_mut()
                .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
            response
        };
        (self.response, answer)
    }

    /// Reads a successful reply whole as JSON, and passes it on as `edit` leaves it. Any other passes
    /// unchanged.
    pub async fn edit_json(
        self,
        edit: impl FnOnce(&mut serde_json::Value),
    ) -> Result<Response<Body>, BadReply> {
        if self.response.status() != http::StatusCode::OK {
            return self.pass();
        }
        reply::edit_json(self.response, self.needles, edit).await
    }
}

/// What a protocol does to a request and its reply, whichever rule allows the request.
///
/// The rules in force at its start decide all of its course, so a reload that takes anything away ends it.
pub trait Handler: Send + Sync {
    /// Says where the request goes, and with which body. `operation` has been allowed.
    fn rewrite<'a>(
        &self,
        _connection: &'a Connection,
        _head: &RequestHead,
        _operation: &Operation,
    ) -> Result<Rewrite<'a>, Denial<'a>> {
        Ok(Rewrite::default())
    }

    /// Is called before each time that the request is sent, and may wait or refuse. With `None`, it takes no
    /// further part.
    fn begin<'a>(
        self: Arc<Self>,
        connection: &'a Connection,
        operation: &'a Operation,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Attempt>>, Refusal>>;

    /// Whether `wants_repeat` may say yes, so that the request's body must be kept.
    fn may_repeat(&self) -> bool {
        false
    }

    /// Returns the response, and whether to drop it and send the request again.
    fn wants_repeat(&self, response: Response<Body>) -> BoxFuture<'_, (Response<Body>, bool)> {
        Box::pin(async { (response, false) })
    }

    /// Returns the form for saying that the server could not be reached.
    fn failure_dialect(&self) -> Dialect {
        Dialect::TEXT
    }

    /// Returns what is to read a reply for its record. It is called for each sending, and only if there is a log.
    fn reply_reader(&self) -> Option<Box<dyn ReplyReader>> {
        None
    }
}

/// Reads a reply as it passes, for what its record says of a model. The secrets in the body are masked already.
pub trait ReplyReader: Send {
    fn read_headers(&mut self, headers: &HeaderMap);
    fn feed(&mut self, data: &[u8]);
    /// Returns what the reply has said, even if it was cut off.
    fn finish(self: Box<Self>) -> ModelReply;
}

#[derive(Default)]
pub struct Rewrite<'a> {
    pub route: Option<RoutedRequest<'a>>,
    /// It is sent in place of the sandbox's own body.
    pub body: Option<Bytes>,
}

/// Sees the bytes that the server of a WebSocket sends. An error closes the socket.
pub type SocketWatcher = Box<dyn FnMut(&[u8]) -> std::io::Result<()> + Send>;

/// One sending of a request that has a [`Handler`]. The reply is asked for with no compression, so that it
/// can be read.
pub trait Attempt: Send + Sync {
    /// Returns what to send in place of `body`, if that must change.
    fn body(&self, _body: &[u8]) -> Option<Bytes> {
        None
    }

    /// Is called with the request in its final form, just before it leaves.
    fn sending(&mut self, request: &Request<Body>);

    /// Is called if no usable reply came. `was_received` is false if the server is known not to have acted on
    /// the request.
    fn failed(&mut self, _was_received: bool) {}

    /// Is called before `reply` if the server opens a WebSocket, and returns what is to watch that.
    fn socket_watcher(&mut self) -> Option<SocketWatcher> {
        None
    }

    /// Returns what the sandbox gets of the reply, whose secrets are masked already.
    fn reply(
        self: Box<Self>,
        response: Response<Body>,
    ) -> BoxFuture<'static, Result<Response<Body>, BadReply>>;
}
