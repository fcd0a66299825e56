//! Reads git's smart HTTP protocol: which repository a request is for, and what it does there.

pub mod fetch;
mod filter;
mod ids;
mod lfs;
mod locks;
mod offered;
pub mod pack;
mod pktline;
mod push;
mod refs;
mod search;

use std::sync::Arc;

use aee_plan::Service;
use http::header;

use self::locks::Cursors;
use self::offered::KnownIds;
use self::refs::RefListHook;
use crate::inspect::Connection;
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Rebuilt, Sending};
use crate::location::Location;
use crate::refusal::Refusal;

/// Forges recognise git by how its user agent starts.
const AGENT: &str = "git/2 (aee)";
/// A repository's path is bounded, because each ref of a push has a copy of it.
const MAX_PATH_BYTES: usize = 1024;
const MAX_PATH_NAMES: usize = 32;
const UPLOAD_PACK: &str = "git-upload-pack";
const RECEIVE_PACK: &str = "git-receive-pack";
const SHA1_HEX_DIGITS: usize = 40;
const SHA256_HEX_DIGITS: usize = 64;

#[derive(Default)]
pub struct Git {
    cursors: Arc<Cursors>,
    ids: Arc<KnownIds>,
}

impl Protocol for Git {
    fn speaks(&self, service: Service) -> bool {
        service.is_git()
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        Box::pin(async { Vec::from_iter(parse_request(connection, head, request_body, self).await) })
    }

    fn needs_no_rule(&self) -> bool {
        true
    }

    fn takes_basic_credentials(&self, service: Service, head: &RequestHead) -> bool {
        service.is_git() || is_git(head)
    }

    /// Git asks a repository's new address by itself, and that is decided as the repository that it is.
    fn decides_redirects(&self, head: &RequestHead) -> bool {
        is_git(head)
    }
}

/// Splits a path into the repository, as it was spelt, and what follows it.
fn split<'a>(names: &'a [&'a str]) -> Option<(&'a [&'a str], &'a [&'a str])> {
    // The path is read loosely, so that no spelling slips past a `deny`. Only the exact one is rebuilt.
    let mut bare: Vec<_> =
        names.iter().map(|name| name.split(';').take(1).collect::<String>().to_ascii_lowercase()).collect();
    bare.pop_if(|last| last.is_empty());
    let start = match bare.iter().map(String::as_str).collect::<Vec<_>>().as_slice() {
        [repository @ .., "info", "refs"] | [repository @ .., UPLOAD_PACK | RECEIVE_PACK] => repository.len(),
        all => all.windows(2).rposition(|pair| pair == ["info", "lfs"])?,
    };
    names.split_at_checked(start)
}

fn is_git(head: &RequestHead) -> bool {
    split(&head.location.names())
        .is_some_and(|(_, tail)| !tail.contains(&"objects") || tail.ends_with(&["batch"]))
}

async fn parse_request(
    connection: &Connection,
    head: &RequestHead,
    request_body: &mut RequestBody,
    Git { cursors, ids }: &Git,
) -> Option<ParsedRequest> {
    let names = head.location.names();
    let (spelt, tail) = split(&names)?;
    let mut bare = spelt.to_vec();
    let path = head.location.at(&names).encoded_path();
    bare.pop_if(|last| *last == ".git");
    if let Some(last) = bare.last_mut() {
        *last = last.strip_suffix(".git").unwrap_or(last);
    }
    let repository = head.location.at(&bare);
    let offered = || ids.of(&repository.to_string());
    let odd = bare.last().is_some_and(|last| {
        last.is_empty()
            || last.to_ascii_lowercase().contains(".git;")
            || last.to_ascii_lowercase().ends_with(".git")
    });
    let services: Vec<_> =
        head.parameters().filter(|(key, _)| key == "service").map(|(_, service)| service).collect();
    let asked = match (head.verb(), tail, services.as_slice()) {
        _ if repository.encoded_path().len() > MAX_PATH_BYTES || bare.len() > MAX_PATH_NAMES => {
            Err(Refusal::forbidden("no repository has so long a path"))
        }
        _ if odd || names.len() != head.location.path.len() => {
            Err(Refusal::forbidden("servers disagree on which repository this is"))
        }
        ("GET", ["info", "lfs", "locks"], _) => {
            locks::parse_request(connection, head, &repository, path, cursors)
        }
        ("GET", ["info", "refs"], _) if head.parameters().count() > 1 => Err(Refusal::unsent_query()),
        ("POST", _, _) if head.has_query() && is_git(head) => Err(Refusal::unsent_query()),
        ("GET", ["info", "refs"], [service]) if [UPLOAD_PACK, RECEIVE_PACK].contains(&&**service) => {
            let operation = Operation::new(
                if service == UPLOAD_PACK { Service::GitFetch } else { Service::GitPush },
                repository.clone(),
            );
            let mut rebuilt = rebuilt(head, format!("{path}?service={service}"), "*/*");
            if service == UPLOAD_PACK {
                rebuilt.headers.remove(header::ACCEPT_ENCODING);
                rebuilt.hook = Arc::new(RefListHook { asked: None, offered: offered() });
            }
            Ok(ParsedRequest::new(vec![operation], rebuilt, Dialect::TEXT))
        }
        ("POST", [UPLOAD_PACK], _) => {
            Ok(fetch::parse_request(head, request_body, &repository, path, offered()).await)
        }
        ("POST", [RECEIVE_PACK], _) => push::parse_request(head, request_body, &repository, path).await,
        (_, ["info", "lfs", rest @ ..], _) => {
            lfs::parse_request(head, request_body, &repository, path, rest).await?
        }
        _ => Err(Refusal::forbidden("it is not a request of git's smart protocol")),
    };
    Some(asked.unwrap_or_else(|refusal| unreadable(head, repository, refusal)))
}

fn unreadable(head: &RequestHead, mut repository: Location, refusal: Refusal) -> ParsedRequest {
    // The repository is named as the most lenient server would take it.
    for name in &mut repository.path {
        *name = name
            .split(';')
            .take(1)
            .collect::<String>()
            .to_ascii_lowercase()
            .trim_end_matches(".git")
            .to_owned();
    }
    repository.path.retain(|name| !name.is_empty());
    let last = head.location.path.last().map_or("", String::as_str);
    let services = [Service::GitFetch, Service::GitPush].into_iter().filter(|service| match *service {
        Service::GitFetch => last != RECEIVE_PACK,
        _ => last != UPLOAD_PACK,
    });
    ParsedRequest::new(
        services.map(|service| Operation::new(service, repository.clone())).collect(),
        Sending::Unreadable(refusal),
        Dialect::TEXT,
    )
}

fn rebuilt(head: &RequestHead, path: String, accept: &'static str) -> Rebuilt {
    let version = ["version=2", "version=1"]
        .into_iter()
        .find(|known| head.header("git-protocol").split(':').any(|part| part == *known));
    let rebuilt = Rebuilt::new(head, path, AGENT, accept).with(header::PRAGMA, "no-cache");
    match version {
        Some(version) => rebuilt.with(header::HeaderName::from_static("git-protocol"), version),
        None => rebuilt,
    }
}

fn is_object_id(text: &str) -> bool {
    [SHA1_HEX_DIGITS, SHA256_HEX_DIGITS].contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `name` is a valid ref under `refs/`, by the rules of `git check-ref-format`.
fn is_ref(name: &str) -> bool {
    let fits = |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    name.starts_with("refs/")
        && name.split('/').all(fits)
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
}
