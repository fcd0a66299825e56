//! Lists the refs that a client asked for, without sending the names that it chose.
//!
//! The server is asked for each prefix's namespace and the first characters after that, which covers all
//! that the client wants. The reply is then cut down to what the client's own prefixes match.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use http::{Response, StatusCode, header};
use http_body_util::BodyExt;

use super::offered::Offered;
use super::pktline::{self, Packet};
use crate::event::Event;
use crate::inspect::body::{Body, UnsizedBody};
use crate::inspect::protocol::{BoxFuture, RebuiltHook, ServerReply};
use crate::refusal::BadReply;

const NAMESPACES: [&str; 8] = [
    "refs/heads/",
    "refs/tags/",
    "refs/remotes/",
    "refs/notes/",
    "refs/pull/",
    "refs/merge-requests/",
    "refs/changes/",
    "refs/",
];
/// These two limits keep what a request can carry out below what one object ID does.
const FRAGMENT_BYTES: usize = 3;
const MAX_FRAGMENTS: usize = 8;

/// A set of `ref-prefix` arguments, none of which starts with another.
#[derive(Default, PartialEq)]
pub struct RefPrefixes(BTreeSet<String>);

impl RefPrefixes {
    pub fn new(all: BTreeSet<String>) -> Self {
        let mut sorted = Vec::from_iter(all);
        sorted.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Self(sorted.into_iter().collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = &String> {
        self.0.iter()
    }

    /// Returns the prefixes to ask the server for in place of these.
    pub fn widened(&self) -> Self {
        let fragments: BTreeSet<_> = self.iter().filter_map(|prefix| Some(split(prefix)?.1)).collect();
        let are_kept = fragments.iter().filter(|fragment| !fragment.is_empty()).count() <= MAX_FRAGMENTS;
        let widen = |prefix: &String| {
            split(prefix)
                .map(|(namespace, fragment)| [namespace, if are_kept { fragment } else { "" }].concat())
        };
        let mut wide: BTreeSet<_> = self.iter().filter_map(widen).collect();
        // With no prefix at all, the server would list everything.
        if self.iter().any(|prefix| "HEAD".starts_with(prefix.as_str()))
            || wide.is_empty() && !self.0.is_empty()
        {
            wide.insert("HEAD".to_owned());
        }
        Self::new(wide)
    }

    fn matches(&self, name: &str) -> bool {
        let candidate = self.0.range(..=name.to_owned()).next_back();
        candidate.is_some_and(|prefix| name.starts_with(prefix.as_str()))
    }
}

/// Splits a prefix into its namespace and the first plain characters after that. Returns `None` if no ref
/// under `refs/` has this prefix.
fn split(prefix: &str) -> Option<(&'static str, &str)> {
    let prefix = if "refs/".starts_with(prefix) { "refs/" } else { prefix };
    let (namespace, rest) =
        NAMESPACES.into_iter().find_map(|known| Some((known, prefix.strip_prefix(known)?)))?;
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_/".contains(byte);
    Some((namespace, rest.get(..rest.bytes().take(FRAGMENT_BYTES).take_while(is_plain).count())?))
}

/// Narrows a reply that may list more refs than the client asked for, and notes the IDs and the branches in it.
pub struct RefListHook {
    pub asked: Option<Arc<RefPrefixes>>,
    pub offered: Offered,
}

impl RebuiltHook for RefListHook {
    fn reply<'a>(&'a self, reply: ServerReply<'a>) -> BoxFuture<'a, Result<Response<Body>, BadReply>> {
        let supervisor = Arc::clone(&reply.connection.rules.supervisor);
        let repository = reply.operation.target.to_string();
        let seen = move |commits: &[String]| _ = supervisor.record(&Event::Branches(&repository, commits));
        Box::pin(async { Ok(narrow(reply.pass()?, self.asked.clone(), self.offered.clone(), seen)) })
    }
}

/// Takes the refs that the client did not ask for out of a list, as it passes. `seen` is shown the branches'
/// commits first.
fn narrow(
    mut response: Response<Body>,
    asked: Option<Arc<RefPrefixes>>,
    offered: Offered,
    seen: impl Fn(&[String]) + Send + Sync + 'static,
) -> Response<Body> {
    if response.status() != StatusCode::OK || response.headers().contains_key(header::CONTENT_ENCODING) {
        return response;
    }
    response.headers_mut().remove(header::CONTENT_LENGTH);
    let mut unread = BytesMut::new();
    response.map(|body| {
        let narrowed = body.map_frame(move |frame| {
            frame.map_data(|data| {
                unread.extend_from_slice(&data);
                let mut branches = Vec::new();
                let wanted = take_wanted(&mut unread, asked.as_deref(), &offered, &mut branches);
                if !branches.is_empty() {
                    seen(&branches);
                }
                wanted
            })
        });
        // Its size is no longer the one that the server gave.
        UnsizedBody(narrowed.boxed()).boxed()
    })
}

/// Takes the whole lines out of `unread`, and returns those that the client wants. Anything that is not a
/// list of refs passes as it is, for the client to complain of.
fn take_wanted(
    unread: &mut BytesMut,
    asked: Option<&RefPrefixes>,
    offered: &Offered,
    branches: &mut Vec<String>,
) -> Bytes {
    let mut wanted = BytesMut::new();
    loop {
        match pktline::read(unread) {
            Ok(None) => return wanted.freeze(),
            Ok(Some((Packet::Line(line), size))) if let Some((id, name)) = ref_in(line) => {
                let peeled = pktline::text(line).ok().and_then(|line| line.split_once(" peeled:"));
                for id in peeled.and_then(|(_, rest)| rest.split(' ').next()).into_iter().chain([id]) {
                    offered.add_hexadecimal(id);
                }
                if asked.is_some_and(|asked| !asked.matches(name)) {
                    unread.advance(size);
                    continue;
                }
                if name.starts_with("refs/heads/") && id != "unborn" {
                    branches.push(id.to_ascii_lowercase());
                }
                wanted.unsplit(unread.split_to(size));
            }
            Ok(Some((_, size))) => wanted.unsplit(unread.split_to(size)),
            Err(_) => wanted.unsplit(unread.split()),
        }
    }
}

/// Returns the object ID and the ref's name in a line of a list of refs.
pub fn ref_in(line: &[u8]) -> Option<(&str, &str)> {
    let mut words = pktline::text(line).ok()?.split([' ', '\0']);
    words.next().filter(|first| *first == "unborn" || super::is_object_id(first)).zip(words.next())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefixes(list: &str) -> RefPrefixes {
        RefPrefixes::new(list.split(' ').map(str::to_owned).collect())
    }

    #[test]
    fn the_server_is_asked_for_little_more_than_the_client_wants_and_never_less() {
        for (asked, sent) in [
            (
                "agent/fix refs/agent/fix refs/heads/agent/fix refs/tags/agent/fix refs/tags/",
                "refs/age refs/heads/age refs/tags/",
            ),
            ("HEAD refs/heads/ refs/heads/main", "HEAD refs/heads/"),
            ("refs/heads/v1.2 refs/heads/é refs/stash", "refs/heads/ refs/sta"),
            ("main", "HEAD"),
            ("re", "refs/"),
            (
                "refs/heads/a refs/heads/b refs/heads/c refs/heads/d refs/heads/e refs/heads/f refs/heads/g refs/heads/h refs/tags/i",
                "refs/heads/ refs/tags/",
            ),
        ] {
            assert!(prefixes(asked).widened() == prefixes(sent), "{asked}");
        }
        assert!(RefPrefixes::default().widened() == RefPrefixes::default());
    }
}
