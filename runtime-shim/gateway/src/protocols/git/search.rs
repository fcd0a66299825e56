//! Finds out whether a server has some objects, without telling it their IDs.
//!
//! The gateway fetches the repository's history for itself, without the files' content, and notes each ID in it.
//! It starts with the part that is cheapest, and stops once it has seen all that it looks for.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufReader, Seek, Write};

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, Method, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::offered::Offered;
use super::pktline::{self, Packet};
use super::{AGENT, UPLOAD_PACK, pack, refs};
use crate::inspect::Connection;
use crate::inspect::body::full;
use crate::refusal::BadReply;

const MAX_REF_LIST_BYTES: usize = 128 << 20;
const MAX_PACK_BYTES: usize = 2 << 30;
/// A line of a reply that starts with this byte is a part of the pack.
const PACK_BAND: u8 = 1;
const ERROR_BAND: u8 = 3;

/// One fetch of the gateway's own.
pub struct Stage {
    /// It starts from the refs whose names start so.
    refs: &'static [&'static str],
    filter: &'static str,
    only_tips: bool,
}

const BRANCHES_AND_TAGS: &[&str] = &["HEAD", "refs/heads/", "refs/tags/"];
const COMMITS: Stage = Stage { refs: BRANCHES_AND_TAGS, filter: "tree:0", only_tips: false };
const EVERYTHING: Stage = Stage { refs: &[""], filter: "blob:none", only_tips: false };
pub const FOR_COMMITS: &[Stage] = &[COMMITS, Stage { refs: &[""], ..COMMITS }, EVERYTHING];
/// The first stage serves the checkout of a partial clone, and the last a commit of a pull request.
pub const FOR_ANY_OBJECT: &[Stage] = &[
    Stage { refs: &["HEAD"], filter: "blob:none", only_tips: true },
    COMMITS,
    Stage { filter: "blob:none", ..COMMITS },
    EVERYTHING,
];

pub struct Search<'a> {
    pub connection: &'a Connection,
    /// The repository's URL, as the client spelt it.
    pub url: String,
    pub signature: Option<&'a HeaderMap>,
    pub offered: &'a Offered,
}

/// What a server says in version 0 of the protocol, which all of them speak.
#[derive(Default)]
struct Advertisement {
    /// Each ref's ID and name.
    refs: Vec<(String, String)>,
    capabilities: BTreeSet<String>,
}

impl Search<'_> {
    /// Goes through `stages` until each of `ids` has been offered, or no stage is left.
    pub async fn look_for(&self, ids: &[&str], stages: &[Stage]) -> Result<(), BadReply> {
        let is_done = || ids.iter().all(|id| self.offered.has(id));
        if is_done() {
            return Ok(());
        }
        let searches = self.offered.searches();
        let mut made = searches.lock().await;
        let advertisement = self.advertisement().await?;
        // A server may refuse one filter and take another.
        let mut outcome = Ok(());
        for stage in stages {
            let Some(request) = advertisement.request(stage).filter(|_| !is_done()) else { continue };
            let fingerprint = self.offered.fingerprint(&request);
            if !made.contains(&fingerprint) {
                outcome = self.note_ids(request, &advertisement).await;
                made.extend(outcome.is_ok().then_some(fingerprint));
            }
        }
        if is_done() { Ok(()) } else { outcome }
    }

    async fn advertisement(&self) -> Result<Advertisement, BadReply> {
        let reply = self.send(Method::GET, &format!("info/refs?service={UPLOAD_PACK}"), Vec::new()).await?;
        let text = Limited::new(reply, MAX_REF_LIST_BYTES).collect().await.map_err(BadReply::new)?.to_bytes();
        let mut found = Advertisement::default();
        let mut rest = &text[..];
        while let Some((packet, size)) = pktline::read(rest).map_err(BadReply::new)? {
            if let Packet::Line(line) = packet
                && let Some((id, name)) = refs::ref_in(line).filter(|(id, _)| super::is_object_id(id))
            {
                let capabilities = pktline::text(line).ok().and_then(|line| line.split_once('\0'));
                found
                    .capabilities
                    .extend(capabilities.iter().flat_map(|(_, words)| words.split(' ')).map(str::to_owned));
                self.offered.add_hexadecimal(id);
                // Such a line gives what a tag points to, or stands in where there are no refs.
                if !name.ends_with("^{}") {
                    found.refs.push((id.to_owned(), name.to_owned()));
                }
            }
            rest.advance(size);
        }
        Ok(found)
    }

    async fn note_ids(&self, request: Vec<u8>, advertisement: &Advertisement) -> Result<(), BadReply> {
        let reply = self.send(Method::POST, UPLOAD_PACK, request).await?;
        let pack = save_pack(Limited::new(reply, MAX_PACK_BYTES)).await?;
        let hash =
            if advertisement.has("object-format=sha256") { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY };
        let offered = self.offered.clone();
        let list = move || pack::list_ids(BufReader::new(pack), hash, |id| offered.add(id));
        tokio::task::spawn_blocking(list).await.map_err(BadReply::new)?.map_err(BadReply::new)
    }

    async fn send(&self, method: Method, tail: &str, body: Vec<u8>) -> Result<Incoming, BadReply> {
        let mut request =
            Request::builder().uri(format!("{}/{tail}", self.url)).header(header::USER_AGENT, AGENT);
        if method == Method::POST {
            request = request
                .header(header::CONTENT_TYPE, "application/x-git-upload-pack-request")
                .header(header::ACCEPT, "application/x-git-upload-pack-result");
        }
        let mut request = request.method(method).body(full(Bytes::from(body))).map_err(BadReply::new)?;
        request.headers_mut().extend(self.signature.cloned().unwrap_or_default());
        let reply = self.connection.upstream.send(request).await.map_err(BadReply::new)?;
        match reply.status() {
            StatusCode::OK => Ok(reply.into_body()),
            status => Err(BadReply::new(format!("it answered {status}"))),
        }
    }
}

impl Advertisement {
    fn has(&self, capability: &str) -> bool {
        self.capabilities.contains(capability)
    }

    /// Returns the body of a stage's request, or `None` if the server has none of its refs.
    fn request(&self, stage: &Stage) -> Option<Vec<u8>> {
        let is_wanted = |name: &str| stage.refs.iter().any(|start| name.starts_with(start));
        let mut tips =
            BTreeSet::from_iter(self.refs.iter().filter(|(_, name)| is_wanted(name)).map(|(id, _)| id));
        let usable = [
            "multi_ack_detailed",
            "side-band-64k",
            "ofs-delta",
            "no-progress",
            "filter",
            "object-format=sha256",
        ];
        let capabilities = Vec::from_iter(usable.into_iter().filter(|word| self.has(word))).join(" ");
        let mut lines = vec![format!("want {} {capabilities}", tips.pop_first()?)];
        lines.extend(tips.iter().map(|id| format!("want {id}")));
        lines.extend((stage.only_tips && self.has("shallow")).then(|| "deepen 1".to_owned()));
        lines.extend(self.has("filter").then(|| format!("filter {}", stage.filter)));
        let mut body = Vec::new();
        for line in lines {
            pktline::write(&mut body, format!("{line}\n").as_bytes());
        }
        body.extend(b"0000");
        pktline::write(&mut body, b"done\n");
        Some(body)
    }
}

/// Writes the pack in a reply to a file with no name.
async fn save_pack(mut reply: Limited<Incoming>) -> Result<File, BadReply> {
    let mut file = tempfile::tempfile().map_err(BadReply::new)?;
    let mut unread = BytesMut::new();
    while let Some(frame) = reply.frame().await {
        unread.extend_from_slice(&frame.map_err(BadReply::new)?.into_data().unwrap_or_default());
        while let Some((packet, size)) = pktline::read(&unread).map_err(BadReply::new)? {
            match packet {
                Packet::Line([PACK_BAND, part @ ..]) => file.write_all(part).map_err(BadReply::new)?,
                Packet::Line([ERROR_BAND, why @ ..] | [b'E', b'R', b'R', b' ', why @ ..]) => {
                    return Err(BadReply::new(aee_plan::printable(String::from_utf8_lossy(why).trim())));
                }
                _ => {}
            }
            unread.advance(size);
        }
    }
    file.rewind().map(|()| file).map_err(BadReply::new)
}
