//! Brings the server's replies into the sandbox, with any secret masked.
//!
//! A reply that must be searched is decompressed first, and refused if that cannot be done.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::Response;
use http::header::{self, HeaderMap};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Frame, Incoming};

use super::Connection;
use super::body::{Body, MAX_PARSED_BYTES, full};
use super::head::{list_entries, remove_hop_by_hop};
use crate::refusal::BadReply;
use crate::secret::{Needles, Scrubber};

/// Builds a new response, so that nothing of the server's own status line comes along.
pub fn build_response(parts: http::response::Parts, body: Body, needles: Option<&Needles>) -> Response<Body> {
    let mut response = Response::new(body);
    *response.status_mut() = parts.status;
    *response.headers_mut() = parts.headers;
    remove_hop_by_hop(response.headers_mut());
    // This header would send the client to QUIC, which is not inspected and so not open.
    response.headers_mut().remove(header::ALT_SVC);
    if let Some(needles) = needles {
        needles.mask_headers(response.headers_mut());
    }
    response
}

/// Reads a reply of JSON whole, and passes it on as `edit` leaves it.
pub async fn edit_json(
    response: Response<Incoming>,
    needles: Option<Arc<Needles>>,
    edit: impl FnOnce(&mut serde_json::Value),
) -> Result<Response<Body>, BadReply> {
    let (mut parts, body) = response.into_parts();
    let body = Limited::new(body, MAX_PARSED_BYTES).collect().await.map_err(BadReply::new)?;
    let mut reply =
        serde_json::from_slice(&body.to_bytes()).map_err(|_| BadReply::new("its reply is not JSON"))?;
    edit(&mut reply);
    let mut body = reply.to_string().into_bytes();
    if let Some(needles) = &needles {
        needles.mask(&mut body);
    }
    parts.headers.remove(header::CONTENT_LENGTH);
    Ok(build_response(parts, full(body), needles.as_deref()))
}

/// Streams the reply in, and masks it if there are `needles`.
pub fn pass(
    connection: &Arc<Connection>,
    response: Response<Incoming>,
    needles: Option<Arc<Needles>>,
) -> Result<Response<Body>, BadReply> {
    let (mut parts, body) = response.into_parts();
    if parts.status.is_informational() {
        return Err(BadReply::new("the server changed protocols unasked"));
    }
    let Some(needles) = needles.clone().filter(|_| !body.is_end_stream()) else {
        return Ok(build_response(parts, body.map_err(io::Error::other).boxed(), needles.as_deref()));
    };
    let decoder = decoder(&mut parts.headers)?;
    let scrubber = Scrubber::new(Arc::clone(&needles));
    let connection = Arc::clone(connection);
    let masked =
        MaskedBody { body: Some(body), decoder, pending: Bytes::new(), scrubber, trailers: None, connection };
    Ok(build_response(parts, masked.boxed(), Some(&needles)))
}

/// Returns the decoder for the reply's content coding. The coding is taken off the headers, since the sandbox
/// gets the bytes that were searched.
fn decoder(headers: &mut HeaderMap) -> Result<Option<Decoder>, BadReply> {
    let names = [
        header::CONTENT_ENCODING,
        header::TRANSFER_ENCODING,
        header::HeaderName::from_static("grpc-encoding"),
    ];
    let codings =
        names.iter().flat_map(|name| list_entries(headers, name).map(move |coding| (name.as_str(), coding)));
    let codings: Vec<_> = codings.filter(|(_, coding)| coding != "identity" && coding != "chunked").collect();
    let decoder = match codings.as_slice() {
        [] => return Ok(None),
        [("content-encoding", coding)] if coding == "gzip" || coding == "x-gzip" => {
            Decoder::Gzip(Box::new(MultiGzDecoder::new(Vec::new())))
        }
        [("content-encoding", coding)] if coding == "deflate" => {
            Decoder::Zlib(Box::new(ZlibDecoder::new(Vec::new())))
        }
        _ => {
            return Err(BadReply::new(
                "its reply is in an encoding that was not asked for, and cannot be searched for secrets",
            ));
        }
    };
    headers.remove(header::CONTENT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
    Ok(Some(decoder))
}

enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Zlib(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decoder {
    /// Decodes some of `input`. One write fills the decoder's own buffer at most, so a compression bomb
    /// unfolds no faster than it is read.
    fn step(&mut self, input: &mut Bytes) -> io::Result<Vec<u8>> {
        let writer: &mut dyn Write = match self {
            Self::Gzip(decoder) => decoder,
            Self::Zlib(decoder) => decoder,
        };
        match writer.write(input)? {
            0 => return Err(io::ErrorKind::InvalidData.into()),
            taken => input.advance(taken),
        }
        writer.flush()?;
        Ok(std::mem::take(match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Zlib(decoder) => decoder.get_mut(),
        }))
    }

    fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(decoder) => decoder.finish(),
            Self::Zlib(decoder) => decoder.finish(),
        }
    }
}

struct MaskedBody {
    body: Option<Incoming>,
    decoder: Option<Decoder>,
    /// The bytes that have been read and not yet decoded.
    pending: Bytes,
    scrubber: Scrubber,
    trailers: Option<HeaderMap>,
    connection: Arc<Connection>,
}

impl hyper::body::Body for MaskedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { body, decoder, pending, scrubber, trailers, connection } = &mut *self;
        loop {
            let Some(source) = body else {
                return Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
            };
            if pending.is_empty() {
                match ready!(Pin::new(source).poll_frame(cx))
                    .transpose()
                    .map_err(io::Error::other)?
                    .map(Frame::into_data)
                {
                    Some(Ok(data)) => *pending = data,
                    end => {
                        *body = None;
                        *trailers = end.and_then(|end| end.err()?.into_trailers().ok());
                        if let Some(trailers) = trailers {
                            scrubber.needles().mask_headers(trailers);
                        }
                        scrubber.push(&decoder.take().map_or(Ok(Vec::new()), Decoder::finish)?);
                    }
                }
            }
            match decoder {
                Some(decoder) if !pending.is_empty() => scrubber.push(&decoder.step(pending)?),
                _ => scrubber.push(&std::mem::take(pending)),
            }
            // The last bytes of a body of known length have nothing to wait for.
            let last =
                body.as_ref().is_none_or(|body| decoder.is_none() && body.size_hint().exact() == Some(0));
            let (released, found) = scrubber.release(last);
            if found {
                connection.notice(format!("masked a secret in a reply from {}", connection.site()));
            }
            if !released.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(released.into()))));
            }
        }
    }
}
