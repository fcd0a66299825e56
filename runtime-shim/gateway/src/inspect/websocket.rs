//! Relays a WebSocket once both sides have agreed to it. Messages are charged to `limit upload` and masked,
//! but not decided.

use std::io;
use std::sync::Arc;

use http::Response;
use http::header::{self, HeaderMap, HeaderValue};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::body::{Body, full};
use super::head::list_entries;
use super::outcome::OutcomeReport;
use super::{Connection, reply};
use crate::in_force::Lease;
use crate::refusal::BadReply;
use crate::secret::{Needles, Scrubber};

const BUFFER_BYTES: usize = 16 << 10;
const MAX_CONTROL_BYTES: u64 = 125;

// These are the fields of a frame's first byte (RFC 6455, section 5.2).
const RESERVED_BITS: u8 = 0x70;
const OPCODE_BITS: u8 = 0x0f;
pub const OPCODE_CONTROL_BIT: u8 = 0x08;
const OPCODE_CLOSE: u8 = 0x08;

// The second byte has the mask bit, and either the payload's length or one of these two markers.
pub const MASK_BIT: u8 = 0x80;
pub const LENGTH_IN_2_BYTES: u8 = 126;
pub const LENGTH_IN_8_BYTES: u8 = 127;
const FIXED_HEADER_BYTES: usize = 2;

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
        let count = |bytes: &mut Vec<u8>| {
            connection
                .rules
                .charge_upload(bytes.len(), None)
                .map_err(|refusal| io::Error::other(refusal.reason))?;
            if let Some(report) = &report {
                report.traffic.sent.add(bytes.len());
            }
            Ok(())
        };
        let mut frames = needles.map(FrameMasker::new);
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
            end = copy(from_inside, to_outside, count) => end,
            end = copy(from_outside, to_inside, mask) => end,
        };
        // Many clients close without telling TLS.
        let was_closed = end.err().is_none_or(|error| error.kind() == io::ErrorKind::UnexpectedEof);
        if let Some(report) = report.filter(|_| was_closed) {
            report.note_whole_reply();
        }
    });
    Ok(response)
}

/// Copies bytes through `filter`, which also sees the end of the stream, as an empty buffer.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut filter: impl FnMut(&mut Vec<u8>) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        buffer.reserve(BUFFER_BYTES);
        let read = from.read_buf(&mut buffer).await?;
        filter(&mut buffer)?;
        to.write_all(&buffer).await?;
        to.flush().await?;
        if read == 0 {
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
}

impl FrameMasker {
    pub fn new(needles: Arc<Needles>) -> Self {
        Self { scrubber: Scrubber::new(needles), header: Vec::new(), payload_left: 0 }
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
                || (is_control && u64::from(second) > MAX_CONTROL_BYTES)
            {
                return Err(io::ErrorKind::InvalidData.into());
            }
            self.payload_left = match (second, more.len()) {
                (length, read) if is_control && usize::from(length) == read => 0,
                (..LENGTH_IN_2_BYTES, 0) if !is_control => second.into(),
                (LENGTH_IN_2_BYTES, 2) | (LENGTH_IN_8_BYTES, 8) => {
                    more.iter().fold(0, |length, byte| length << 8 | u64::from(*byte))
                }
                _ => continue,
            };
            last |= first & OPCODE_BITS == OPCODE_CLOSE;
            self.scrubber.needles().mask(self.header.get_mut(FIXED_HEADER_BYTES..).unwrap_or_default());
            self.scrubber.push_framing(&std::mem::take(&mut self.header));
        }
        *bytes = self.scrubber.release(last).0;
        Ok(())
    }
}
