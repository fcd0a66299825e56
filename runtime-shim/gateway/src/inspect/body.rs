//! A request's body: read as far as a decision needs, and streamed from there on.

use std::io::{self, Read};
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use bytes::{BufMut, Bytes, BytesMut};
use http::{StatusCode, header};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use ruzstd::decoding::StreamingDecoder;

use super::head::{self, RequestHead};
use super::memory_budget::RequestPermit;
use crate::refusal::Refusal;

pub const MAX_PARSED_BYTES: usize = 8 << 20;
/// The limit for what may hold images: a request to a model, and a message from a server.
pub const MAX_LARGE_BYTES: usize = 32 << 20;

/// This is the largest window that zstd may use in HTTP, by RFC 9659.
const MAX_ZSTD_WINDOW_BYTES: usize = 8 << 20;
/// Other requests get their turn after this many bytes have been decompressed.
const DECOMPRESSION_STEP_BYTES: usize = 256 << 10;

pub type Body = BoxBody<Bytes, io::Error>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

/// Keeps `guard` alive for as long as the body lasts. The body's size stays known.
pub fn keeping_alive(body: Body, guard: impl Send + Sync + 'static) -> Body {
    body.map_err(move |error| {
        let _ = &guard;
        error
    })
    .boxed()
}

/// A body whose frames have been changed, so that the size which it would report is wrong.
pub struct UnsizedBody(pub Body);

impl hyper::body::Body for UnsizedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }
}

pub fn too_large(most: usize) -> Refusal {
    let reason = format!("the part of its body that is checked is over {} MiB", most >> 20);
    Refusal { status: StatusCode::PAYLOAD_TOO_LARGE, reason }
}

/// The body that the sandbox is sending.
pub struct RequestBody {
    /// The bytes that have been read and not yet passed on.
    pub buffered: BytesMut,
    /// The most bytes that may be buffered.
    pub max_bytes: usize,
    rest: Option<Incoming>,
    /// The request's share of the memory budget. A body that is being streamed has none.
    permit: Option<RequestPermit>,
}

impl RequestBody {
    pub fn new(body: Incoming, permit: RequestPermit) -> Self {
        Self {
            buffered: BytesMut::new(),
            max_bytes: MAX_PARSED_BYTES,
            rest: Some(body).filter(|body| !body.is_end_stream()),
            permit: Some(permit),
        }
    }

    /// Reads one more frame into `buffered`. Returns false at the body's end.
    pub async fn read_more(&mut self) -> Result<bool, Refusal> {
        if self.buffered.len() > self.max_bytes {
            return Err(too_large(self.max_bytes));
        }
        let Some(rest) = &mut self.rest else { return Ok(false) };
        if let Some(permit) = &mut self.permit {
            permit.reserve(self.buffered.len()).await;
        }
        match rest.frame().await {
            Some(Ok(frame)) => self.buffered.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
            Some(Err(_)) => return Err(Refusal::malformed("its body is cut off or badly framed")),
            None => self.rest = None,
        }
        Ok(true)
    }

    pub async fn is_empty(&mut self) -> Result<bool, Refusal> {
        while self.buffered.is_empty() && self.read_more().await? {}
        Ok(self.buffered.is_empty())
    }

    pub async fn whole(&mut self) -> Result<&[u8], Refusal> {
        if self.rest.as_ref().is_some_and(|rest| rest.size_hint().lower() > self.max_bytes as u64) {
            return Err(too_large(self.max_bytes));
        }
        while self.read_more().await? {}
        Ok(&self.buffered)
    }

    /// Reads all of a body that is passed on. It may not be compressed, so that we read what the server does.
    pub async fn unencoded(&mut self, head: &RequestHead) -> Result<&[u8], Refusal> {
        head.refuse_compression()?;
        self.whole().await
    }

    /// Reads the body of a POST of JSON that is passed on, with its lone surrogates replaced.
    pub async fn json(&mut self, head: &RequestHead) -> Result<&[u8], Refusal> {
        let media_type = head.media_type();
        if head.verb() != "POST" || !(media_type == "application/json" || media_type.ends_with("+json")) {
            return Err(Refusal::forbidden("only a POST of application/json, in UTF-8, is read there"));
        }
        self.unencoded(head).await?;
        crate::json::replace_lone_surrogates(&mut self.buffered);
        Ok(&self.buffered)
    }

    /// Reads all of a body that is rebuilt, and decompresses it if it is gzip.
    pub async fn inflated(&mut self, head: &RequestHead) -> Result<Vec<u8>, Refusal> {
        if !matches!(head.header("content-encoding"), "gzip" | "x-gzip") {
            return self.unencoded(head).await.map(<[u8]>::to_vec);
        }
        let mut inflated = Vec::new();
        let decoder = flate2::read::GzDecoder::new(self.whole().await?);
        match decoder.take(MAX_PARSED_BYTES as u64 + 1).read_to_end(&mut inflated) {
            Ok(..=MAX_PARSED_BYTES) => Ok(inflated),
            Ok(_) => Err(too_large(self.max_bytes)),
            Err(_) => Err(Refusal::malformed("its body is not gzip")),
        }
    }

    /// Decompresses a body that is gzip or zstd, and makes `head` that of a request which was sent plain. So
    /// the server gets the bytes that are checked. Any other body is left as it is.
    pub async fn decompress(&mut self, head: &mut RequestHead) -> Result<(), Refusal> {
        let coding = head.header("content-encoding").to_ascii_lowercase();
        if !["gzip", "x-gzip", "zstd"].contains(&coding.as_str()) {
            return Ok(());
        }
        self.whole().await?;
        let compressed = std::mem::take(&mut self.buffered);
        let damaged = || Refusal::malformed(format!("its body is not {coding} that can be decompressed"));
        let mut unread = &compressed[..];
        let mut decoder: Box<dyn Read + Send> = if coding == "zstd" {
            let decoder =
                StreamingDecoder::new_with_max_window_size(&mut unread, MAX_ZSTD_WINDOW_BYTES as u64);
            Box::new(decoder.map_err(|_| damaged())?)
        } else {
            Box::new(flate2::bufread::MultiGzDecoder::new(&mut unread))
        };
        loop {
            if let Some(permit) = &mut self.permit {
                permit.reserve(compressed.len() + self.buffered.len() + MAX_ZSTD_WINDOW_BYTES).await;
            }
            let mut step = decoder.by_ref().take(DECOMPRESSION_STEP_BYTES as u64);
            match io::copy(&mut step, &mut (&mut self.buffered).writer()).map_err(|_| damaged())? {
                0 => break,
                _ if self.buffered.len() > self.max_bytes => return Err(too_large(self.max_bytes)),
                _ => tokio::task::yield_now().await,
            }
        }
        drop(decoder);
        if !unread.is_empty() {
            return Err(damaged());
        }
        head.headers.remove(header::CONTENT_ENCODING);
        head.headers.insert(header::CONTENT_LENGTH, self.buffered.len().into());
        head.size = Some(self.buffered.len() as u64);
        Ok(())
    }

    pub async fn discard(&mut self) {
        if let Some(rest) = self.rest.take() {
            drain(rest).await;
        }
    }

    /// Returns the whole body as a stream, in which each frame passes only if `check` lets it. If one does
    /// not, `stopped` gets the reason. Trailers are dropped unless `trailers` is set.
    pub fn stream(&mut self, check: FrameCheck, trailers: bool, stopped: Arc<OnceLock<Refusal>>) -> Body {
        CheckedBody {
            body: Self {
                buffered: self.buffered.split(),
                max_bytes: self.max_bytes,
                rest: self.rest.take(),
                permit: None,
            },
            check,
            trailers,
            stopped,
        }
        .boxed()
    }
}

impl Drop for RequestBody {
    /// Drains the body. A client that is still sending would otherwise get a reset in place of our answer.
    fn drop(&mut self) {
        if let Some((rest, runtime)) = self
            .rest
            .take()
            .filter(|rest| !rest.is_end_stream())
            .zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(drain(rest));
        }
    }
}

async fn drain(mut rest: Incoming) {
    while let Some(Ok(_)) = rest.frame().await {}
}

pub type FrameCheck = Box<dyn FnMut(BodyFrame<'_>) -> Result<(), Refusal> + Send + Sync>;

pub enum BodyFrame<'a> {
    Data(&'a [u8]),
    /// Trailers, with their size in bytes.
    Trailers(usize),
}

struct CheckedBody {
    body: RequestBody,
    check: FrameCheck,
    trailers: bool,
    stopped: Arc<OnceLock<Refusal>>,
}

impl hyper::body::Body for CheckedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { body, check, trailers, stopped } = &mut *self;
        let frame = match &mut body.rest {
            _ if !body.buffered.is_empty() => Some(Ok(Frame::data(body.buffered.split().freeze()))),
            Some(rest) => ready!(Pin::new(rest).poll_frame(cx)),
            None => None,
        };
        let checked = match frame {
            Some(Ok(frame)) if frame.is_data() => {
                check(BodyFrame::Data(frame.data_ref().map_or(&[], |data| data))).map(|()| frame)
            }
            Some(Ok(frame)) if *trailers => {
                check(BodyFrame::Trailers(frame.trailers_ref().map_or(0, head::header_bytes))).map(|()| frame)
            }
            Some(Err(_)) => Err(Refusal::malformed("its body is cut off or badly framed")),
            _ => {
                body.rest = None;
                return Poll::Ready(None);
            }
        };
        Poll::Ready(Some(
            checked.map_err(|refusal| io::Error::other(stopped.get_or_init(|| refusal).reason.clone())),
        ))
    }

    fn is_end_stream(&self) -> bool {
        self.body.buffered.is_empty() && self.body.rest.as_ref().is_none_or(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.body.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::default, |rest| {
            SizeHint::with_exact(rest + self.body.buffered.len() as u64)
        })
    }
}
