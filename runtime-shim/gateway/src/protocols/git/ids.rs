//! Keeps out of a fetch each object ID that the sandbox may have made up, since an ID has room for 20 bytes of text.
//!
//! An ID passes if the server has shown it, or the workspace had that commit at the launch. The objects that a fetch
//! wants must all pass. Any other line is left out, and the client then gets a larger pack with the same effect.

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, Response};
use http_body_util::BodyExt;

use super::offered::Offered;
use super::pktline::{self, Packet};
use super::refs::RefListHook;
use super::search::{FOR_ANY_OBJECT, FOR_COMMITS, Search};
use crate::inspect::Connection;
use crate::inspect::body::Body;
use crate::inspect::protocol::{BoxFuture, RebuiltHook, ServerReply};
use crate::refusal::{BadReply, Refusal};

/// With this line alone a client asks for no history, so the server need not know where its own ends.
const ONLY_TIPS: &str = "deepen 1";

/// Goes with each fetch that has been rebuilt.
pub struct FetchHook {
    /// The repository's URL, as the client spelt it.
    pub url: String,
    pub offered: Offered,
    /// This is set if the request is for a list of refs.
    pub listing: Option<RefListHook>,
}

impl RebuiltHook for FetchHook {
    fn confirm_body<'a>(
        &'a self,
        connection: &'a Connection,
        signature: Option<&'a HeaderMap>,
        body: Bytes,
    ) -> BoxFuture<'a, Result<Bytes, Refusal>> {
        let offered = &self.offered;
        let search = Search { connection, url: self.url.clone(), signature, offered };
        Box::pin(async move {
            let packets = split(&body);
            let lines = || packets.iter().map(|(line, _)| *line);
            let mut named = lines().filter_map(|line| {
                ["want ", "have ", "shallow "].into_iter().find_map(|word| id_after(word, line))
            });
            if !named.all(|id| offered.has(id)) {
                offered.add_commits_at_launch(&connection.rules.supervisor).await;
            }
            let wanted = Vec::from_iter(lines().flat_map(wanted_ids));
            let searched = search.look_for(&wanted, FOR_ANY_OBJECT).await;
            if let Some(id) = wanted.iter().find(|id| !offered.has(id)) {
                return Err(Refusal::forbidden(match searched {
                    Ok(()) => format!(
                        "it wants {id}, which no ref of the server leads to, and so could be free text"
                    ),
                    Err(why) => format!(
                        "it wants {id}, and the server's history could not be searched for that: {why}"
                    ),
                }));
            }
            let boundary = Vec::from_iter(lines().filter_map(|line| id_after("shallow ", line)));
            if lines().all(|line| line != ONLY_TIPS) || lines().any(|line| line.contains("deepen-relative")) {
                search.look_for(&boundary, FOR_COMMITS).await.map_err(|why| {
                    Refusal::forbidden(format!(
                        "the server's history could not be searched for where the clone's ends: {why}"
                    ))
                })?;
            }
            Ok(without_unknown_ids(&packets, boundary.iter().all(|id| offered.has(id)), offered).into())
        })
    }

    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        match &self.listing {
            Some(listing) => listing.reply(reply),
            None => {
                Box::pin(async { Ok(reply.pass()?.map(|body| note_boundary(body, self.offered.clone()))) })
            }
        }
    }
}

/// Returns each packet of a rebuilt body, after its text. That is empty if the packet is no line.
fn split(mut body: &[u8]) -> Vec<(&str, &[u8])> {
    let mut packets = Vec::new();
    while let Ok(Some((packet, size))) = pktline::read(body) {
        let text = if let Packet::Line(line) = packet { pktline::text(line).unwrap_or_default() } else { "" };
        packets.push((text, body.split_off(..size).unwrap_or_default()));
    }
    packets
}

fn id_after<'a>(word: &str, line: &'a str) -> Option<&'a str> {
    line.strip_prefix(word)?.split(' ').next()
}

fn wanted_ids(line: &str) -> impl Iterator<Item = &str> {
    let in_filters = line.split("sparse:oid=").skip(1).filter_map(|rest| rest.split('+').next());
    id_after("want ", line).into_iter().chain(in_filters)
}

/// A `have` tells the server that the client has a commit's whole history, down to the `shallow` lines. So none is
/// sent unless all of those are.
fn without_unknown_ids(packets: &[(&str, &[u8])], is_boundary_known: bool, offered: &Offered) -> Vec<u8> {
    let mut body = Vec::new();
    let is_sent = |id: &str| is_boundary_known && offered.has(id);
    let mut needs_stand_in = !packets.iter().filter_map(|(line, _)| id_after("have ", line)).any(is_sent);
    for (line, packet) in packets {
        match (id_after("have ", line), id_after("shallow ", line)) {
            // A server answers otherwise if there is no `have` at all, so one ID then stands for those that are left out.
            (Some(id), _) if !is_sent(id) => {
                if std::mem::take(&mut needs_stand_in) {
                    pktline::write(&mut body, format!("have {}\n", "f".repeat(id.len())).as_bytes());
                }
            }
            (_, Some(id)) if !offered.has(id) => {}
            _ => body.extend(*packet),
        }
    }
    body
}

/// Notes the commits at which the server cuts a shallow history off. They come before the pack.
fn note_boundary(body: Body, offered: Offered) -> Body {
    let mut head = Some(BytesMut::new());
    let watched = body.map_frame(move |frame| {
        if let Some((unread, data)) = head.as_mut().zip(frame.data_ref()) {
            unread.extend_from_slice(data);
            if has_pack_begun(unread, &offered) {
                head = None;
            }
        }
        frame
    });
    watched.boxed()
}

/// Takes the whole lines out of `unread`, up to the first that is not text.
fn has_pack_begun(unread: &mut BytesMut, offered: &Offered) -> bool {
    loop {
        match pktline::read(unread) {
            Ok(None) => return false,
            Ok(Some((Packet::Line(line), size))) if line.first().is_some_and(u8::is_ascii_alphabetic) => {
                if let Some(id) = pktline::text(line).ok().and_then(|line| id_after("shallow ", line)) {
                    offered.add_hexadecimal(id);
                }
                unread.advance(size);
            }
            Ok(Some((Packet::Flush | Packet::Delimiter, size))) => unread.advance(size),
            _ => return true,
        }
    }
}
