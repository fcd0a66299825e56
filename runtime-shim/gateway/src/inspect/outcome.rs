//! Follows a request that is sent, and reports its status and its bytes once it has ended.
//!
//! The request's body, the reply's body and a WebSocket's relay each hold the report, and the last to go sends
//! it. So it is sent however the request ends. Without a log there is none.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Method, Request, Response, header};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, SizeHint};

use super::Connection;
use super::admission::Approval;
use super::body::Body;
use super::head::{RequestHead, header_bytes};
use super::protocol::ReplyReader;
use crate::dial::DialTarget;
use crate::event::{Event, PushedRef, RequestOutcome, Traffic};
use crate::traffic::TrafficCounter;
use crate::{Recording, Supervisor, lock};

pub struct OutcomeReport {
    supervisor: Arc<dyn Supervisor>,
    target: Arc<DialTarget>,
    method: Method,
    url: String,
    request: String,
    pushed: Vec<PushedRef>,
    pub traffic: TrafficCounter,
    progress: Mutex<RequestProgress>,
}

#[derive(Default)]
struct RequestProgress {
    /// The server could not be reached, so nothing has left.
    is_unsent: bool,
    status: Option<u16>,
    is_whole: bool,
    reader: Option<Box<dyn ReplyReader>>,
}

impl OutcomeReport {
    /// Returns the report of a request that is about to be sent, or `None` if there is no log.
    pub fn begin(connection: &Connection, head: &RequestHead, approval: &Approval<'_>) -> Option<Arc<Self>> {
        let supervisor = &connection.rules.supervisor;
        if supervisor.recording() == Recording::Off {
            return None;
        }
        let (head, target, operation) = match &approval.rewrite.route {
            Some(to) => (&to.head, Arc::new(DialTarget::inspected(&to.head.location.site)), &to.operation),
            None => (head, Arc::clone(&connection.target), &approval.operations.first()?.0),
        };
        let reader = approval.handler.as_ref().and_then(|handler| handler.reply_reader());
        let pushed = approval.operations.iter().filter_map(|(operation, _)| operation.pushed.as_deref());
        Some(Arc::new(Self {
            supervisor: Arc::clone(supervisor),
            target,
            method: head.method.clone(),
            url: head.location.to_string(),
            request: operation.to_string(),
            pushed: pushed.cloned().collect(),
            traffic: TrafficCounter::default(),
            progress: Mutex::new(RequestProgress { reader, ..RequestProgress::default() }),
        }))
    }

    /// Whether a protocol reads the reply, which must then not be compressed.
    pub fn reads_reply(&self) -> bool {
        lock(&self.progress).reader.is_some()
    }

    /// Counts the request's head now, and its body as it leaves.
    pub fn count_request(self: &Arc<Self>, request: Request<Body>) -> Request<Body> {
        let target_bytes = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        self.traffic.sent.add(target_bytes + header_bytes(request.headers()));
        let report = Arc::clone(self);
        request.map(|body| CountedRequestBody { body, report }.boxed())
    }

    pub fn note_unsent(&self) {
        lock(&self.progress).is_unsent = true;
    }

    pub fn note_reply_head<B>(&self, response: &Response<B>) {
        self.traffic.received.add(header_bytes(response.headers()));
        let mut progress = lock(&self.progress);
        progress.status = Some(response.status().as_u16());
        if let Some(reader) = &mut progress.reader {
            reader.read_headers(response.headers());
        }
    }

    pub fn note_whole_reply(&self) {
        lock(&self.progress).is_whole = true;
    }

    /// Counts and reads the body of a reply as it passes. Its secrets must be masked already.
    pub fn count_reply(self: Arc<Self>, response: Response<Body>) -> Response<Body> {
        let declared = response.headers().get(header::CONTENT_LENGTH);
        let bytes_left = declared.and_then(|length| length.to_str().ok()?.parse().ok());
        if response.body().is_end_stream() {
            self.note_whole_reply();
        }
        response.map(|body| CountedReplyBody { body, bytes_left, report: self }.boxed())
    }
}

impl Drop for OutcomeReport {
    fn drop(&mut self) {
        let RequestProgress { is_unsent, status, is_whole, reader } =
            std::mem::take(&mut *lock(&self.progress));
        self.supervisor.record(&Event::Response(RequestOutcome {
            dial: self.target.dial(),
            method: self.method.as_str(),
            url: &self.url,
            request: &self.request,
            status,
            is_whole,
            traffic: if is_unsent { Traffic { bytes_out: 0, bytes_in: 0 } } else { self.traffic.total() },
            model: reader.map(ReplyReader::finish).as_ref(),
            pushed: if is_unsent { &[] } else { &self.pushed },
        }));
    }
}

struct CountedRequestBody {
    body: Body,
    report: Arc<OutcomeReport>,
}

impl hyper::body::Body for CountedRequestBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame {
            self.report.traffic.sent.add(frame_bytes(frame));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

struct CountedReplyBody {
    body: Body,
    /// What is left of the declared length. A body is not polled for its end once that has been sent.
    bytes_left: Option<usize>,
    report: Arc<OutcomeReport>,
}

impl hyper::body::Body for CountedReplyBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { body, bytes_left, report } = &mut *self;
        let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose()?;
        let mut progress = lock(&report.progress);
        report.traffic.received.add(frame.as_ref().map_or(0, frame_bytes));
        match frame.as_ref().and_then(Frame::data_ref) {
            Some(data) => {
                if let Some(reader) = &mut progress.reader {
                    reader.feed(data);
                }
                *bytes_left = bytes_left.map(|left| left.saturating_sub(data.len()));
                progress.is_whole = *bytes_left == Some(0) || body.is_end_stream();
            }
            // Nothing follows the trailers.
            None => progress.is_whole = true,
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn frame_bytes(frame: &Frame<Bytes>) -> usize {
    frame.data_ref().map_or(0, Bytes::len) + frame.trailers_ref().map_or(0, header_bytes)
}
