//! Rebuilds a fetch from known words, numbers and object IDs, so that it carries no free text out.

use std::collections::BTreeSet;
use std::sync::Arc;

use aee_plan::Service;
use http::header;

use super::ids::FetchHook;
use super::offered::Offered;
use super::pktline::{self, Packet, malformed};
use super::refs::{RefListHook, RefPrefixes};
use super::{filter, is_object_id, rebuilt};
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{ParsedRequest, Rebuilt, Sending};
use crate::location::Location;
use crate::refusal::Refusal;

/// These are the fixed lines of protocol version 2, and the capabilities of the older versions.
const KNOWN_WORDS: [&str; 28] = [
    "allow-reachable-sha1-in-want",
    "allow-tip-sha1-in-want",
    "command=bundle-uri",
    "command=fetch",
    "command=ls-refs",
    "deepen-not",
    "deepen-relative",
    "deepen-since",
    "done",
    "filter",
    "include-tag",
    "multi_ack",
    "multi_ack_detailed",
    "no-done",
    "no-progress",
    "object-format=sha1",
    "object-format=sha256",
    "ofs-delta",
    "peel",
    "shallow",
    "side-band",
    "side-band-64k",
    "sideband-all",
    "symrefs",
    "thin-pack",
    "unborn",
    "wait-for-done",
    "want-ref HEAD",
];

const LIST_REFS: &[u8] = b"command=ls-refs";

pub async fn parse_request(
    head: &RequestHead,
    request_body: &mut RequestBody,
    repository: &Location,
    path: String,
    offered: Offered,
) -> ParsedRequest {
    let sending = match request_body.inflated(head).await.and_then(|body| rebuild(&body)) {
        Ok((body, asked)) => {
            let url = format!("{}{}", head.location.site, path.rsplit_once('/').unwrap_or_default().0);
            let lists = asked.is_some() || body.windows(LIST_REFS.len()).any(|part| part == LIST_REFS);
            let listing = lists.then(|| RefListHook { asked: asked.map(Arc::new), offered: offered.clone() });
            let mut rebuilt = rebuilt(head, path, "application/x-git-upload-pack-result")
                .with_hook(FetchHook { url, offered, listing });
            rebuilt.headers.remove(header::ACCEPT_ENCODING);
            Rebuilt { body: Some(body.into()), ..rebuilt }
                .with(header::CONTENT_TYPE, "application/x-git-upload-pack-request")
                .into()
        }
        Err(refusal) => Sending::Refused(refusal),
    };
    ParsedRequest::new(vec![Operation::new(Service::GitFetch, repository.clone())], sending, Dialect::TEXT)
}

/// Returns the body to send. Also returns the client's own ref prefixes, if the server is asked for more refs
/// than they match.
pub fn rebuild(mut body: &[u8]) -> Result<(Vec<u8>, Option<RefPrefixes>), Refusal> {
    let mut out = Vec::new();
    let mut prefixes = BTreeSet::new();
    let mut narrower = None;
    let mut has_listed = false;
    loop {
        let (packet, size) = pktline::read(body)?.ok_or_else(|| malformed("it is cut off"))?;
        match packet {
            Packet::Delimiter => out.extend(b"0001"),
            Packet::Flush if prefixes.is_empty() => out.extend(b"0000"),
            Packet::Flush if has_listed => return Err(Refusal::forbidden("it asks for two lists of refs")),
            Packet::Flush => {
                let asked = RefPrefixes::new(std::mem::take(&mut prefixes));
                let widened = asked.widened();
                for prefix in widened.iter() {
                    pktline::write(&mut out, format!("ref-prefix {prefix}\n").as_bytes());
                }
                out.extend(b"0000");
                has_listed = true;
                narrower = (asked != widened).then_some(asked);
            }
            Packet::Line(line) => {
                let line = pktline::text(line)?;
                if let Some(prefix) = line.strip_prefix("ref-prefix ") {
                    prefixes.insert(prefix.to_owned());
                } else if let Some(line) = rebuild_line(line)? {
                    pktline::write(&mut out, format!("{line}\n").as_bytes());
                }
            }
        }
        body = body.get(size..).unwrap_or_default();
        if body.is_empty() {
            return Ok((out, narrower));
        }
    }
}

/// Returns the line to send, or `None` for one that is left out, without which the client gets the same refs
/// and objects.
fn rebuild_line(line: &str) -> Result<Option<String>, Refusal> {
    let number = |text: &str| text.parse::<u32>().ok();
    let (word, rest) = line.split_once([' ', '=']).unwrap_or((line, ""));
    let kept = match word {
        _ if KNOWN_WORDS.contains(&line) => Some(line.to_owned()),
        "agent" | "session-id" | "packfile-uris" | "promisor-remote" => return Ok(None),
        "server-option" => {
            return Err(Refusal::forbidden("it has a server option, which is free text; fetch without -o"));
        }
        "want" | "have" | "shallow" => {
            let mut words = rest.split(' ');
            let id = words.next().filter(|id| is_object_id(id)).map(str::to_ascii_lowercase);
            let capabilities: BTreeSet<_> = words.filter(|word| KNOWN_WORDS.contains(word)).collect();
            id.map(|id| [word, &id].into_iter().chain(capabilities).collect::<Vec<_>>().join(" "))
        }
        "deepen" | "deepen-since" => number(rest).map(|number| format!("{word} {number}")),
        "filter" => Some(format!("filter {}", filter::rebuild(rest)?)),
        "want-ref" => {
            return Err(Refusal::forbidden(
                "it names a ref, which is free text; run git with -c protocol.version=0",
            ));
        }
        "deepen-not" => {
            return Err(Refusal::forbidden(
                "it names a ref, which is free text; use --depth or --shallow-since",
            ));
        }
        _ => None,
    };
    kept.map(Some).ok_or_else(|| Refusal::forbidden("it has a line that is not part of a plain fetch"))
}
