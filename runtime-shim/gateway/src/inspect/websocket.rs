//! Relays a WebSocket once both sides have agreed to it. Messages are charged to `limit upload` and masked,
//! but not decided.
//!
//! If the client has sent a placeholder in a message, the reason with which the server closes says so too. That is
//! the only text that can reach the client without disturbing its protocol.

use std::io;
use std::sync::{Arc, OnceLock};

use http::Response;
use http::header::{self, HeaderMap, HeaderValue};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::body::{Body, full};
use super::frames::{
    FIXED_HEADER_BYTES, LENGTH_IN_2_BYTES, LENGTH_IN_8_BYTES, MASK_BIT, MAX_CONTROL_BYTES, OPCODE_BITS,
    OPCODE_CLOSE, OPCODE_CONTROL_BIT, RESERVED_BITS, close_with_note, long_length,
};
use super::head::list_entries;
use super::outcome::OutcomeReport;
use super::placeholder_watch::{self, PlaceholderWatch};
use super::{Connection, reply};
use crate::in_force::Lease;
use crate::refusal::BadReply;
use crate::secret::{Needles, Scrubber};

const BUFFER_BYTES: usize = 16 << 10;

pub fn add_upgrade_headers(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

pub fn open(
    connection: &Arc<Connection>,
    (inside, lease): (OnUpgrade, Arc<Lease>),
    mut response: Response<Incoming>,
    needles: Option<Arc<Needles>>,
    mut watcher: Option<super::protocol::SocketWatcher>,
    report: Option<Arc<OutcomeReport>>,
) -> Result<Response<Body>, BadReply> {
    if !list_entries(response.headers(), &header::UPGRADE).eq(["websocket"]) {
        return Err(BadReply::new("the server changed to a protocol other than WebSocket"));
    }
    let outside = hyper::upgrade::on(&mut response);
    let connection = Arc::clone(connection);
    let mut response = reply::build_response(response.into_parts().0, full(""), needles.as_deref());
    add_upgrade_headers(response.headers_mut());
    tokio::spawn(async move {
        let Ok((inside, outside)) = tokio::try_join!(inside, outside) else { return };
        let [(from_inside, to_inside), (from_outside, to_outside)] =
            [inside, outside].map(|side| tokio::io::split(TokioIo::new(side)));
        let mut placeholders = PlaceholderWatch::new(connection.inspector.secrets.names());
        let closing_note = Arc::<OnceLock<String>>::default();
        let count = |bytes: &mut Vec<u8>| {
            connection
                .rules
                .charge_upload(bytes.len(), None)
                .map_err(|refusal| io::Error::other(refusal.reason))?;
            if let Some(report) = &report {
                report.traffic.sent.add(bytes.len());
            }
            for secret in placeholders.read(bytes) {
                connection.notice(placeholder_watch::notice(&secret, &connection.site()));
                closing_note.get_or_init(|| placeholder_watch::closing_note(&secret));
            }
            Ok(())
        };
        let mut frames = needles.map(|needles| FrameMasker {
            closing_note: Arc::clone(&closing_note),
            ..FrameMasker::new(needles)
        });
        let mask = |bytes: &mut Vec<u8>| {
            if let Some(report) = &report {
                report.traffic.received.add(bytes.len());
            }
            watcher.as_mut().map_or(Ok(()), |watch| watch(bytes))?;
            frames.as_mut().map_or(Ok(()), |frames| frames.mask(bytes))
        };
        let end = tokio::select! {
            biased;
            () = lease.ended() => return,
            end = copy(from_inside, to_outside, count, || false) => end,
            end = copy(from_outside, to_inside, mask, || closing_note.get().is_some()) => end,
        };
        // Many clients close without telling TLS.
        let was_closed = end.err().is_none_or(|error| error.kind() == io::ErrorKind::UnexpectedEof);
        if let Some(report) = report.filter(|_| was_closed) {
            report.note_whole_reply();
        }
    });
    Ok(response)
}

/// Copies bytes through `filter`, which also sees the end of the stream, as an empty buffer. A stream that
/// breaks off has no such end, unless the filter `has_last_word`.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut filter: impl FnMut(&mut Vec<u8>) -> io::Result<()>,
    has_last_word: impl Fn() -> bool,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        buffer.reserve(BUFFER_BYTES);
        let read = match from.read_buf(&mut buffer).await {
            Err(error) if !has_last_word() => return Err(error),
            read => read,
        };
        filter(&mut buffer)?;
        to.write_all(&buffer).await?;
        to.flush().await?;
        if read? == 0 {
            return to.shutdown().await;
        }
    }
}

/// Masks secrets in the server's frames. Their payloads are searched as one text, however they are cut.
pub struct FrameMasker {
    scrubber: Scrubber,
    /// The header of the next frame, so far. A control frame is gathered here whole.
    header: Vec<u8>,
    payload_left: u64,
    /// Once this is set, it goes into the server's close frame, or into one that stands for it.
    closing_note: Arc<OnceLock<String>>,
    has_closed: bool,
}

impl FrameMasker {
    pub fn new(needles: Arc<Needles>) -> Self {
        Self {
            scrubber: Scrubber::new(needles),
            header: Vec::new(),
            payload_left: 0,
            closing_note: Arc::default(),
            has_closed: false,
        }
    }

    /// Replaces `bytes` with those that may be passed on. No bytes mean the end of the stream.
    pub fn mask(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let mut rest = bytes.as_slice();
        let mut last = bytes.is_empty();
        while let Some((&byte, after)) = rest.split_first() {
            if self.payload_left > 0 {
                let (payload, after) = rest.split_at(self.payload_left.min(rest.len() as u64) as usize);
                self.scrubber.push(payload);
                self.payload_left -= payload.len() as u64;
                rest = after;
                continue;
            }
            self.header.push(byte);
            rest = after;
            let [first, second, ref more @ ..] = self.header[..] else { continue };
            let is_control = first & OPCODE_CONTROL_BIT != 0;
            // An extension or a mask would hide the payload.
            if first & RESERVED_BITS != 0
                || second & MASK_BIT != 0
                || (is_control && second > MAX_CONTROL_BYTES)
            {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.payload_left = match (second, more.len()) {
                (length, read) if is_control && usize::from(length) == read => 0,
                (..LENGTH_IN_2_BYTES, 0) if !is_control => second.into(),
                (LENGTH_IN_2_BYTES, 2) | (LENGTH_IN_8_BYTES, 8) => long_length(more),
                _ => continue,
            };
            let payload = self.header.get_mut(FIXED_HEADER_BYTES..).unwrap_or_default();
            self.scrubber.needles().mask(payload);
            if first & OPCODE_BITS == OPCODE_CLOSE {
                (last, self.has_closed) = (true, true);
                // A reason needs a status, and adding one would change how the socket ends.
                if let Some(note) = self.closing_note.get().filter(|_| !payload.is_empty()) {
                    self.header = close_with_note(payload, note);
                }
            }
            self.scrubber.push_framing(&std::mem::take(&mut self.header));
        }
        let ends_between_frames = bytes.is_empty() && self.payload_left == 0 && self.header.is_empty();
        if let Some(note) = self.closing_note.get().filter(|_| ends_between_frames && !self.has_closed) {
            self.scrubber.push_framing(&close_with_note(&[], note));
        }
        *bytes = self.scrubber.release(last).0;
        Ok(())
    }
}
