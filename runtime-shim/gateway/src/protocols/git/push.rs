//! Reads every ref of a push before any of it is sent. The pack behind them is streamed.

use std::sync::Arc;

use aee_plan::Service;
use http::{StatusCode, header};

use super::pktline::{self, Packet, malformed};
use super::{is_object_id, is_ref, rebuilt};
use crate::event::{Event, PushedRef};
use crate::inspect::Connection;
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{ParsedRequest, Rebuilt, RebuiltHook, Sending};
use crate::location::Location;
use crate::refusal::Refusal;

const MAX_REFS: usize = 20_000;
const MAX_REF_BYTES: usize = 1024;
const MAX_MESSAGE_CHARS: usize = 4096;
/// In a side-band stream, a packet's first byte names its channel. This one carries the report.
const DATA_CHANNEL: u8 = 1;
const MAX_SIDE_BAND_BYTES: usize = pktline::MAX_BYTES - pktline::LENGTH_DIGITS - 1;

/// A `report-status` that rejects every ref, so that git shows a denial as the server's own.
struct RejectionReport {
    refs: Vec<String>,
    side_band: bool,
}

impl ErrorFormat for RejectionReport {
    fn render(&self, _: StatusCode, message: &str) -> RenderedError {
        let media_type = "application/x-git-receive-pack-result";
        RenderedError { status: StatusCode::OK, media_type, body: self.rejecting(message) }
    }

    fn needs_body_drained(&self) -> bool {
        true
    }
}

/// The commits that a push sends. The supervisor notes them before any leaves.
struct PushedCommits(Vec<String>);

impl RebuiltHook for PushedCommits {
    fn before_sending(&self, connection: &Connection) {
        if !self.0.is_empty() {
            connection.rules.supervisor.record(&Event::Pushing(&self.0));
        }
    }
}

impl RejectionReport {
    /// Returns the body of the report. The message goes with the first ref.
    fn rejecting(&self, message: &str) -> Vec<u8> {
        let mut status = Vec::new();
        let message = message.chars().take(MAX_MESSAGE_CHARS).collect::<String>();
        pktline::write(&mut status, b"unpack ok\n");
        for (position, name) in self.refs.iter().enumerate() {
            let why = if position == 0 { &message } else { "aee: one denied ref refuses the whole push" };
            pktline::write(&mut status, format!("ng {name} {why}\n").as_bytes());
        }
        status.extend(b"0000");
        if !self.side_band {
            return status;
        }
        let mut banded = Vec::new();
        for chunk in status.chunks(MAX_SIDE_BAND_BYTES) {
            pktline::write(&mut banded, &[&[DATA_CHANNEL], chunk].concat());
        }
        [banded, b"0000".to_vec()].concat()
    }
}

pub async fn parse_request(
    head: &RequestHead,
    request_body: &mut RequestBody,
    repository: &Location,
    path: String,
) -> Result<ParsedRequest, Refusal> {
    if !matches!(head.header("content-encoding"), "" | "identity") {
        return Err(Refusal::forbidden("its refs are checked, so a push cannot be compressed"));
    }
    let Commands { lines, capabilities } = commands(request_body).await?;
    if lines.len() > MAX_REFS {
        return Err(Refusal::forbidden(format!("it has over {MAX_REFS} refs; push fewer at once")));
    }
    let to_operation = |line: &String| {
        let [old, new, name] = *line.splitn(3, ' ').collect::<Vec<_>>() else {
            return Err(malformed("a command is not OLD NEW REF"));
        };
        if !is_object_id(old)
            || old.len() != new.len()
            || !is_object_id(new)
            || !is_ref(name)
            || name.len() > MAX_REF_BYTES
        {
            return Err(malformed("a command has no valid object IDs and ref"));
        }
        let values = [("creates", old), ("deletes", new)]
            .map(|(key, id)| (key.to_owned(), id.bytes().all(|digit| digit == b'0').into()));
        Ok(Operation {
            name: Some(name.to_owned()),
            values: values.into_iter().collect(),
            pushed: Some(Arc::new(PushedRef {
                name: name.to_owned(),
                old: old.to_owned(),
                new: new.to_owned(),
            })),
            ..Operation::new(Service::GitPush, repository.clone())
        })
    };
    let mut operations = lines.iter().map(to_operation).collect::<Result<Vec<_>, _>>()?;
    let has = |start: &str| capabilities.split(' ').any(|capability| capability.starts_with(start));
    let report = RejectionReport {
        refs: operations.iter().filter_map(|operation| operation.name.clone()).collect(),
        side_band: has("side-band"),
    };
    let dialect =
        if has("report-status") && !operations.is_empty() { Dialect::new(report) } else { Dialect::TEXT };
    // Before a large push, git sends one with no commands to see whether it is let in.
    let body = operations.is_empty().then(|| "0000".into());
    if body.is_some() {
        operations.push(Operation::new(Service::GitPush, repository.clone()));
    }
    let pushed = lines
        .iter()
        .filter_map(|line| line.split(' ').nth(1))
        .filter(|id| id.bytes().any(|digit| digit != b'0'));
    let rebuilt = Rebuilt {
        body,
        hook: Arc::new(PushedCommits(pushed.map(str::to_owned).collect())),
        ..rebuilt(head, path, "application/x-git-receive-pack-result")
    };
    // Forges obey some push options, for example by merging the branch into another.
    let sending = match capabilities.contains("push-options") {
        true => Sending::Refused(Refusal::forbidden(
            "it has push options, which can act on other refs; push without -o",
        )),
        false => rebuilt.with(header::CONTENT_TYPE, "application/x-git-receive-pack-request").into(),
    };
    Ok(ParsedRequest::new(operations, sending, dialect))
}

#[derive(Default)]
struct Commands {
    lines: Vec<String>,
    capabilities: String,
}

async fn commands(request_body: &mut RequestBody) -> Result<Commands, Refusal> {
    let mut commands = Commands::default();
    let mut at = 0;
    // A signed push carries its commands in a certificate, whose lines need not be one a packet.
    let mut certificate = None::<String>;
    let mut signed_before = false;
    loop {
        let Some((packet, size)) = pktline::read(request_body.buffered.get(at..).unwrap_or_default())? else {
            if request_body.read_more().await? {
                continue;
            }
            return Err(malformed("it is cut off"));
        };
        at += size;
        let line = match packet {
            Packet::Flush if certificate.is_none() => return Ok(commands),
            Packet::Line(line) => line,
            _ => return Err(malformed("a special packet is out of place")),
        };
        let text = pktline::text(line)?;
        match (&mut certificate, text.split_once('\0').unwrap_or((text, ""))) {
            (Some(signed), _) if line == b"push-cert-end\n" => {
                // Git decides where the signature starts, so whatever looks like a command counts as one.
                let like_command = |line: &&str| {
                    line.bytes().take_while(u8::is_ascii_hexdigit).count() >= super::SHA1_HEX_DIGITS
                };
                commands.lines.extend(signed.split('\n').filter(like_command).map(str::to_owned));
                certificate = None;
            }
            (Some(_), _) if text.contains('\0') => return Err(malformed("a certificate holds a NUL")),
            (Some(signed), _) => signed.push_str(&String::from_utf8_lossy(line)),
            (None, (shallow, _)) if shallow.strip_prefix("shallow ").is_some_and(is_object_id) => {}
            (None, (command, capabilities)) => {
                commands.capabilities.extend([" ", capabilities]);
                match command {
                    // Git would join a second certificate to the first.
                    "push-cert" if !signed_before => {
                        (certificate, signed_before) = (Some(String::new()), true)
                    }
                    _ => commands.lines.push(command.to_owned()),
                }
            }
        }
    }
}
