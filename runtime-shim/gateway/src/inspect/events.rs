//! Reads a reply as server-sent events, and writes each one again as soon as it is whole.
//!
//! What is written has one kind of line end and only known fields, so every client reads what we did.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::Response;
use http::header::{self, HeaderValue};
use http_body_util::BodyExt;
use hyper::body::Frame;

use super::body::{Body, MAX_LARGE_BYTES};

/// Sees the data of each event, and may change it. With `None`, the event is passed on without data.
pub trait EventFilter: Send + Sync + Unpin + 'static {
    fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>>;
    /// Is called when an event is over the size limit, which cuts the stream off.
    fn overflow(&mut self) {}
}

pub fn is_stream(response: &Response<Body>) -> bool {
    let declared = response.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
    declared
        .and_then(|text| text.split(';').next())
        .is_some_and(|kind| kind.trim().eq_ignore_ascii_case("text/event-stream"))
}

pub fn filter_stream(mut response: Response<Body>, reader: impl EventFilter) -> Response<Body> {
    let headers = response.headers_mut();
    headers.remove(header::CONTENT_LENGTH);
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    response
        .map(|body| FilteredEvents { body: Some(body), reader, splitter: EventSplitter::default() }.boxed())
}

/// Finds the events in a stream that arrives in pieces.
#[derive(Default)]
pub struct EventSplitter {
    line: Vec<u8>,
    after_return: bool,
    /// The event's lines other than its data.
    fields: Vec<u8>,
    data: Option<Vec<u8>>,
}

impl EventSplitter {
    /// Returns the events that `bytes` completes.
    pub fn feed(&mut self, mut bytes: &[u8], reader: &mut impl EventFilter) -> io::Result<Vec<u8>> {
        let mut done = Vec::new();
        while !bytes.is_empty() {
            if std::mem::take(&mut self.after_return) {
                bytes = bytes.strip_prefix(b"\n").unwrap_or(bytes);
            }
            let (text, rest) = bytes.split_at(memchr::memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()));
            self.line.extend_from_slice(text);
            if self.line.len() + self.fields.len() + self.data.as_ref().map_or(0, Vec::len) > MAX_LARGE_BYTES
            {
                reader.overflow();
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            let Some((end, rest)) = rest.split_first() else { break };
            self.after_return = *end == b'\r';
            bytes = rest;
            self.end_line(reader, &mut done);
        }
        Ok(done)
    }

    /// Returns the event that the stream's end completes, since some servers leave out the last blank line.
    pub fn finish(&mut self, reader: &mut impl EventFilter) -> io::Result<Vec<u8>> {
        let is_open = self.data.is_some() || !self.line.is_empty();
        self.feed(if is_open { b"\n\n" } else { b"" }, reader)
    }

    fn end_line(&mut self, reader: &mut impl EventFilter, done: &mut Vec<u8>) {
        let line = std::mem::take(&mut self.line);
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        if let Some(value) = line.strip_prefix(b"data:") {
            let joint = self.data.is_some().then_some(b'\n');
            let value = value.strip_prefix(b" ").unwrap_or(value);
            self.data.get_or_insert_default().extend(joint.iter().chain(value));
        } else if line.starts_with(b":") {
            // A comment keeps the connection alive. Some clients end lines at more than these two bytes.
            done.extend_from_slice(b":\n");
        } else if ["event:", "id:", "retry:"].iter().any(|field| line.starts_with(field.as_bytes())) {
            self.fields.extend(line.iter().filter(|byte| (b' '..=b'~').contains(byte)).chain(b"\n"));
        } else if line.is_empty() {
            done.append(&mut self.fields);
            let data = self.data.take().and_then(|data| reader.read(data));
            for piece in data.iter().flat_map(|data| data.split(|byte| *byte == b'\n')) {
                done.extend_from_slice(&[b"data: ", piece, b"\n"].concat());
            }
            done.push(b'\n');
        }
    }
}

struct FilteredEvents<R> {
    body: Option<Body>,
    reader: R,
    splitter: EventSplitter,
}

impl<R: EventFilter> hyper::body::Body for FilteredEvents<R> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let Self { body, reader, splitter } = &mut *self;
        while let Some(source) = body {
            let done = match ready!(Pin::new(source).poll_frame(cx)).transpose()? {
                Some(frame) => splitter.feed(frame.data_ref().map_or(&[], |data| data), reader)?,
                None => {
                    *body = None;
                    splitter.finish(reader)?
                }
            };
            if !done.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(done.into()))));
            }
        }
        Poll::Ready(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Censor;

    impl EventFilter for Censor {
        fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>> {
            (data != b"se\ncret").then_some(data)
        }
    }

    #[test]
    fn events_are_the_same_with_any_line_end_and_wherever_the_stream_is_cut() {
        let stream = "\u{feff}data:a\n\nid: 7\ndata: se\nother: x\ndata: cret\n\n: ping\n\nevent: e\ndata: b\ndata:  c\n\n";
        for (end, size) in
            ["\n", "\r", "\r\n"].into_iter().flat_map(|end| (1..20).map(move |size| (end, size)))
        {
            let mut splitter = EventSplitter::default();
            let sent = stream.replace('\n', end);
            let done: Vec<_> = sent
                .as_bytes()
                .chunks(size)
                .flat_map(|piece| splitter.feed(piece, &mut Censor).unwrap())
                .collect();
            assert_eq!(
                String::from_utf8(done).unwrap(),
                "data: a\n\nid: 7\n\n:\n\nevent: e\ndata: b\ndata:  c\n\n"
            );
        }
    }
}
