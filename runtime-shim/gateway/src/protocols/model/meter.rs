//! Reads the usage in a reply's bytes as they pass, and changes none of them.
//!
//! The format is told from the first byte, since some providers send a stream with no `Content-Type`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use memchr::memmem;
use serde::Deserialize;

use super::usage::{StreamFailure, Usage};
use crate::inspect::body::MAX_LARGE_BYTES;
use crate::inspect::events::{EventFilter, EventSplitter};

/// A message of Amazon's event stream starts with its length, that of its headers, and a checksum.
const PRELUDE_BYTES: usize = 12;
/// It ends with another checksum.
const CHECKSUM_BYTES: usize = 4;

#[derive(Default)]
pub struct ReplyMeter {
    pub usage: Usage,
    /// How many bytes it has been fed.
    pub bytes: u64,
    format: ReplyFormat,
}

#[derive(Default)]
enum ReplyFormat {
    #[default]
    NotYetKnown,
    /// One JSON value, with its bytes so far.
    Json(Vec<u8>),
    ServerSentEvents(EventSplitter),
    /// Amazon's binary event stream, with the bytes of the message that is not whole yet.
    AmazonEvents(Vec<u8>),
    Unreadable,
}

impl ReplyMeter {
    pub fn feed(&mut self, data: &[u8]) {
        self.bytes += data.len() as u64;
        if matches!(self.format, ReplyFormat::NotYetKnown) {
            self.format = match data.trim_ascii_start().first() {
                None => return,
                Some(b'{' | b'[') => ReplyFormat::Json(Vec::new()),
                // This is the highest byte of a message's length.
                Some(0) => ReplyFormat::AmazonEvents(Vec::new()),
                Some(_) => ReplyFormat::ServerSentEvents(EventSplitter::default()),
            };
        }
        let is_readable = match &mut self.format {
            ReplyFormat::Json(body) => {
                body.extend_from_slice(data);
                body.len() <= MAX_LARGE_BYTES
            }
            ReplyFormat::ServerSentEvents(splitter) => splitter.feed(data, &mut self.usage).is_ok(),
            ReplyFormat::AmazonEvents(pending) => {
                pending.extend_from_slice(data);
                read_amazon_events(pending, &mut self.usage).is_some()
            }
            ReplyFormat::NotYetKnown | ReplyFormat::Unreadable => false,
        };
        if !is_readable {
            self.format = ReplyFormat::Unreadable;
        }
    }

    /// Reads what only the reply's end completes.
    pub fn finish(&mut self) {
        match std::mem::replace(&mut self.format, ReplyFormat::Unreadable) {
            ReplyFormat::Json(body) => self.usage.read_whole(&body),
            // An event that is too large has no usage that we could read.
            ReplyFormat::ServerSentEvents(mut splitter) => _ = splitter.finish(&mut self.usage),
            ReplyFormat::NotYetKnown | ReplyFormat::AmazonEvents(_) | ReplyFormat::Unreadable => {}
        }
    }
}

impl EventFilter for Usage {
    fn read(&mut self, data: Vec<u8>) -> Option<Vec<u8>> {
        self.read_event(&data);
        None
    }
}

/// Reads the whole messages in `pending`, and takes them out. Returns `None` if one is badly framed.
fn read_amazon_events(pending: &mut Vec<u8>, usage: &mut Usage) -> Option<()> {
    /// The payload of an `invoke`, which has the model's own event in Base64.
    #[derive(Deserialize)]
    struct Chunk {
        bytes: String,
    }

    let mut rest = pending.as_slice();
    while let Some(&[a, b, c, d, e, f, g, h]) = rest.first_chunk() {
        let [length, header_bytes] =
            [[a, b, c, d], [e, f, g, h]].map(|bytes| u32::from_be_bytes(bytes) as usize);
        let content_end = length.checked_sub(CHECKSUM_BYTES).filter(|_| length <= MAX_LARGE_BYTES)?;
        let Some((message, after)) = rest.split_at_checked(length) else { break };
        let (headers, payload) = message.get(PRELUDE_BYTES..content_end)?.split_at_checked(header_bytes)?;
        let has = |text: &str| memmem::find(headers, text.as_bytes()).is_some();
        if has(":exception-type") {
            let is_busy = has("throttling") || has("serviceUnavailable");
            usage.failure = Some(if is_busy { StreamFailure::Busy } else { StreamFailure::Other });
        } else {
            let chunk = serde_json::from_slice::<Chunk>(payload).ok();
            let inner = chunk.and_then(|chunk| STANDARD.decode(chunk.bytes).ok());
            usage.read_event(inner.as_deref().unwrap_or(payload));
        }
        rest = after;
    }
    pending.drain(..pending.len() - rest.len());
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn amazon_message(payload: &str) -> Vec<u8> {
        let length = (PRELUDE_BYTES + payload.len() + CHECKSUM_BYTES) as u32;
        [&length.to_be_bytes()[..], &[0; 8], payload.as_bytes(), &[0; CHECKSUM_BYTES]].concat()
    }

    #[test]
    fn each_format_gives_its_usage_wherever_it_is_cut() {
        let gemini = r#"{"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 40,
            "cachedContentTokenCount": 25, "candidatesTokenCount": 5, "thoughtsTokenCount": 15}}"#
            .replace('\n', "");
        let metrics = r#"{"amazon-bedrock-invocationMetrics":
            {"inputTokenCount": 15, "cacheReadInputTokenCount": 25, "outputTokenCount": 20}}"#;
        let converse = r#"{"metrics": {}, "usage": {"inputTokens": 15, "cacheReadInputTokens": 25, "outputTokens": 20}}"#;
        for reply in [
            gemini.clone().into_bytes(),
            format!("[{{}},\n{gemini}]").into_bytes(),
            format!("data: {{}}\r\n\r\ndata: {{\"response\": {gemini}}}").into_bytes(),
            [amazon_message("{}"), amazon_message(converse)].concat(),
            amazon_message(&format!(r#"{{"bytes": "{}"}}"#, STANDARD.encode(metrics))),
        ] {
            for size in 1..20 {
                let mut meter = ReplyMeter::default();
                for piece in reply.chunks(size) {
                    meter.feed(piece);
                }
                meter.finish();
                let Usage { counts, is_final, .. } = meter.usage;
                assert_eq!((counts.input, counts.cached, counts.output, is_final), (40, 25, 20, true));
            }
        }
    }

    #[test]
    fn a_message_with_impossible_lengths_ends_the_reading() {
        for start in [[0; 8], [0, 0, 0, 16, 0, 0, 0, 1]] {
            let mut meter = ReplyMeter::default();
            meter.feed(&[&start[..], &[0; 8]].concat());
            assert!(matches!(meter.format, ReplyFormat::Unreadable));
        }
    }
}
