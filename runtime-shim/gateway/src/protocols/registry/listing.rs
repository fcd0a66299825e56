//! Asks a registry's index whether it lists a file, before that file's path may leave.
//!
//! The gateway asks by itself, since a client may have the page in its cache. It follows a redirect only to
//! where the client could follow it.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufReader, Read};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aee_plan::{RegistryKind, Service};
use aee_registries::{FetchedPage, IndexPage, Link, Release};
use bytes::Buf;
use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore};

use super::lookups::{self, LookupRuling};
use crate::cache::Cache;
use crate::dial::DialTarget;
use crate::inspect::Connection;
use crate::inspect::body::full;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, RebuiltHook};
use crate::inspect::tickets::is_under;
use crate::inspect::upstream::Upstream;
use crate::location::{Location, Site};
use crate::lock;
use crate::refusal::{BadReply, Refusal};

const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_INFLATED_BYTES: u64 = 256 << 20;
/// A settings page is parsed whole, which takes many times its size.
const MAX_SETTINGS_BYTES: u64 = 1 << 20;
const MAX_REMEMBERED: usize = 1 << 19;
const MAX_REDIRECTS: usize = 5;
/// The rules are asked about each start of a redirect's path.
const MAX_REDIRECT_NAMES: usize = 64;
/// Each relative link of a page is as long as this URL once it is resolved.
pub const MAX_BASE_BYTES: usize = 2048;
const MAX_LINKS_BYTES: usize = 256 << 20;
/// An index's list of all its packages is fetched again once it is this old.
const PACKAGE_LIST_LIFETIME: Duration = Duration::from_secs(60);

/// Bounds the pages that are fetched and parsed at once.
pub static LOOKUP_PERMITS: Semaphore = Semaphore::const_new(16);

/// One registry's index, and the links that it has listed so far.
pub struct Listing {
    pub kind: RegistryKind,
    pub base: Location,
    /// Keyed hashes of each package's links.
    listed: Mutex<HashSet<u64>>,
    keys: RandomState,
    upstreams: Cache<Site, Arc<Upstream>>,
    settings: OnceCell<Arc<Value>>,
    package_list: tokio::sync::Mutex<Option<PackageList>>,
    /// The releases on each page that has dates, by its path.
    pub dates: Cache<Vec<String>, Arc<[Release]>>,
    /// The user has been told that `older` leaves releases out.
    pub has_left_out: AtomicBool,
}

struct PackageList {
    path: Vec<String>,
    fetched_at: Instant,
    /// It is `None` if the index gave no list.
    names: Option<HashSet<String>>,
}

/// On whose behalf a page is fetched.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub connection: &'a Connection,
    pub head: &'a RequestHead,
    /// The headers with the rule's secret, which go only to the registry's own host.
    pub signature: Option<&'a HeaderMap>,
    pub package: Option<&'a str>,
}

pub struct PageReply {
    /// The path that was asked for.
    pub path: Vec<String>,
    /// The page's URL, after any redirects.
    pub url: url::Url,
    pub is_json: bool,
    pub body: Box<dyn Read + Send>,
}

impl PageReply {
    pub async fn read(
        path: Vec<String>,
        url: url::Url,
        response: Response<Incoming>,
    ) -> Result<Self, BadReply> {
        let (is_json, body) = read_body(response).await?;
        Ok(Self { path, url, is_json, body })
    }
}

/// The check that the index lists a request's URL for this package.
pub struct ListingCheck {
    pub listing: Arc<Listing>,
    pub name: String,
    pub version: String,
    /// The version needs no confirming, but the path does.
    pub is_vouched: bool,
}

impl RebuiltHook for ListingCheck {
    fn confirm<'a>(
        &'a self,
        connection: &'a Connection,
        head: &'a RequestHead,
        signature: Option<&'a HeaderMap>,
    ) -> BoxFuture<'a, Result<Option<String>, Refusal>> {
        Box::pin(async move { self.listed_path(connection, head, signature).await.map(Some) })
    }
}

impl ListingCheck {
    /// Returns the path to send. A query must be the one that the index gives it.
    async fn listed_path(
        &self,
        connection: &Connection,
        head: &RequestHead,
        signature: Option<&HeaderMap>,
    ) -> Result<String, Refusal> {
        let Listing { listed, keys, .. } = &*self.listing;
        let key = |location: &Location, query: Option<&str>| {
            keys.hash_one((&self.name, location.site.port, &location.site.host, location.names(), query))
        };
        let find = || {
            let path = head.location.encoded_path();
            let query = head.query.as_deref().filter(|_| head.has_query());
            let target = || query.map_or_else(|| path.clone(), |query| format!("{path}?{query}"));
            lock(listed).contains(&key(&head.location, query)).then(target)
        };
        if let Some(path) = find() {
            return Ok(path);
        }
        let _permit = LOOKUP_PERMITS.acquire().await;
        let links = self.links(Lookup { connection, head, signature, package: Some(&self.name) }).await;
        let links = links.map_err(|why| {
            Refusal::forbidden(format!("the registry's index could not confirm the file: {why}"))
        })?;
        let links: Vec<_> =
            links.iter().filter_map(|link| Some(key(&Location::from_link(link)?, link.query()))).collect();
        {
            let mut listed = lock(listed);
            if listed.len() > MAX_REMEMBERED {
                listed.clear();
            }
            listed.extend(links);
        }
        find().ok_or_else(|| Refusal::forbidden("the registry's index lists no such file"))
    }

    /// Returns the links on the package's page of the index.
    async fn links(&self, lookup: Lookup<'_>) -> Result<Vec<url::Url>, BadReply> {
        let asked = &lookup.head.location;
        let listing = &*self.listing;
        let registry = aee_registries::registry(listing.kind);
        let settings = listing.settings(lookup).await?;
        let usual =
            registry.usual_link(&settings, &self.name, &self.version).and_then(|link| link.parse().ok());
        let is_asked =
            |link: &url::Url| Location::from_link(link).is_some_and(|usual| usual.path == asked.path);
        if let Some(usual) = usual.filter(|link| self.is_vouched && is_asked(link)) {
            return Ok(vec![usual]);
        }

        let pages = registry.index_pages(&listing.base.path, &self.name);
        let PageReply { path, url, is_json, mut body } = listing.fetch_first(lookup, &pages).await?;
        let (package, base) = (self.name.clone(), listing.base.clone());
        let read = move || {
            let fetched = FetchedPage { path: &path, package: &package, is_json, settings: &settings };
            absolute_links(registry.links(&fetched, &mut body)?, &base, url)
        };
        tokio::task::spawn_blocking(read)
            .await
            .ok()
            .flatten()
            .ok_or_else(|| BadReply::new("its page cannot be read"))
    }
}

impl Listing {
    pub fn new(kind: RegistryKind, base: Location) -> Self {
        Self {
            kind,
            base,
            listed: Mutex::default(),
            keys: RandomState::new(),
            upstreams: Cache::default(),
            settings: OnceCell::new(),
            package_list: tokio::sync::Mutex::default(),
            dates: Cache::default(),
            has_left_out: AtomicBool::new(false),
        }
    }

    /// Returns whether `list`, the page of all the index's packages, has this one, or `None` if there is no such
    /// page.
    pub async fn has_package(
        &self,
        connection: &Connection,
        head: &RequestHead,
        signature: Option<&HeaderMap>,
        list: &IndexPage,
        name: &str,
    ) -> Option<bool> {
        let mut known = self.package_list.lock().await;
        known.take_if(|known| known.path != list.path || known.fetched_at.elapsed() > PACKAGE_LIST_LIFETIME);
        if known.is_none() {
            let names =
                self.fetch_package_list(Lookup { connection, head, signature, package: None }, list).await;
            *known = Some(PackageList { path: list.path.clone(), fetched_at: Instant::now(), names });
        }
        Some(known.as_ref()?.names.as_ref()?.contains(name))
    }

    async fn fetch_package_list(&self, lookup: Lookup<'_>, list: &IndexPage) -> Option<HashSet<String>> {
        let _permit = LOOKUP_PERMITS.acquire().await;
        let PageReply { is_json, mut body, .. } = self.fetch(lookup, list).await.ok()?;
        let (registry, path) = (aee_registries::registry(self.kind), list.path.clone());
        let read = move || {
            let page = FetchedPage { path: &path, package: "", is_json, settings: &Value::Null };
            registry.listed_packages(&page, &mut body)
        };
        tokio::task::spawn_blocking(read).await.ok()?
    }

    pub async fn settings(&self, lookup: Lookup<'_>) -> Result<Arc<Value>, BadReply> {
        self.settings.get_or_try_init(|| self.fetch_settings(lookup)).await.cloned()
    }

    async fn fetch_settings(&self, lookup: Lookup<'_>) -> Result<Arc<Value>, BadReply> {
        let Some(page) = aee_registries::registry(self.kind).settings_page(&self.base.path) else {
            return Ok(Arc::default());
        };
        let PageReply { body, .. } = self.fetch(lookup, &page).await?;
        let settings = serde_json::from_reader(body.take(MAX_SETTINGS_BYTES)).ok();
        // Settings that are kept must be usable, or one bad reply would stop every later download.
        let is_usable = |settings: &Value| aee_registries::registry(self.kind).accepts_settings(settings);
        settings.filter(is_usable).map(Arc::new).ok_or_else(|| {
            let name = page.path.last().map_or("", String::as_str);
            BadReply::new(format!("its {name} does not say where the downloads are"))
        })
    }

    /// Returns where a redirect leads, if that is on the registry's host or under its `files`, and no rule
    /// there denies the package or holds it for approval.
    fn redirect_target(&self, lookup: Lookup<'_>, link: &url::Url) -> Result<Location, BadReply> {
        let Lookup { connection, head, package, .. } = lookup;
        let location =
            Location::from_link(link).filter(|location| location.names().len() <= MAX_REDIRECT_NAMES);
        let location = location.ok_or_else(|| BadReply::new("its redirect is not valid"))?;
        let service = Service::Registry(self.kind);
        let rules = connection.inspector.authorizer.rules_naming(service, &self.base);
        let site = &location.site;
        let is_at_home = site.is_same_origin(&self.base.site);
        if !is_at_home && !rules.iter().flat_map(|rule| &rule.files).any(|files| is_under(&location, files)) {
            return Err(BadReply::new(format!(
                "it redirects to {site}, which is not among the rule's `files`"
            )));
        }
        if !is_at_home && connection.rules.ask_rule_for(site.dial()).is_some() {
            return Err(BadReply::new(format!("it redirects to {site}, which needs approval")));
        }
        let mut head = lookups::head_at(head, location.clone());
        head.query = link.query().map(str::to_owned);
        // Any start of the path may be the URL of another registry.
        for index in (0..=location.names().len()).map(|count| location.ancestor(count)) {
            let operation = Operation { name: package.map(str::to_owned), ..Operation::new(service, index) };
            match lookups::decide(connection, &head, &operation) {
                LookupRuling::Denied => {
                    return Err(BadReply::new(format!(
                        "it redirects to {site}, where a rule denies the package"
                    )));
                }
                // The download has been approved for this registry already.
                LookupRuling::Held if operation.target != self.base => {
                    return Err(BadReply::new(format!(
                        "it redirects to {site}, where the package needs approval"
                    )));
                }
                _ => {}
            }
        }
        Ok(location)
    }

    /// Returns the first of `pages` that the registry has.
    pub async fn fetch_first(&self, lookup: Lookup<'_>, pages: &[IndexPage]) -> Result<PageReply, BadReply> {
        let mut found = Err(BadReply::new("it has no page for the package"));
        for page in pages {
            found = self.fetch(lookup, page).await;
            if found.is_ok() {
                break;
            }
        }
        found
    }

    pub async fn fetch(&self, lookup: Lookup<'_>, page: &IndexPage) -> Result<PageReply, BadReply> {
        let target = self.base.at(&page.path).encoded_path();
        let (url, is_json, body) =
            self.fetch_from(lookup, self.base.site.clone(), target, page.accept).await?;
        Ok(PageReply { path: page.path.clone(), url, is_json, body })
    }

    /// Fetches a path and query. Returns the final URL, whether the body is JSON, and the body.
    pub async fn fetch_from(
        &self,
        lookup: Lookup<'_>,
        mut site: Site,
        mut target: String,
        accept: &'static str,
    ) -> Result<(url::Url, bool, Box<dyn Read + Send>), BadReply> {
        let Connection { rules, inspector, .. } = lookup.connection;
        let mut signature = lookup.signature.filter(|_| site.is_same_origin(&self.base.site));
        let mut redirects = 0;
        let (url, head, body) = loop {
            rules.charge_upload(target.len(), None).map_err(BadReply::new)?;
            let url = format!("{site}{target}");
            let mut request = Request::get(&url)
                .header(header::USER_AGENT, aee_registries::registry(self.kind).user_agent())
                .header(header::ACCEPT, accept)
                .header(header::ACCEPT_ENCODING, "gzip")
                .body(full(""))
                .map_err(BadReply::new)?;
            request.headers_mut().extend(signature.cloned().unwrap_or_default());
            let open = || Arc::new(Upstream::new(rules, inspector, &Arc::new(DialTarget::inspected(&site))));
            let upstream =
                self.upstreams.get(&site).unwrap_or_else(|| self.upstreams.insert(site.clone(), open()));
            let (head, body) = upstream.send(request).await.map_err(BadReply::new)?.into_parts();
            let url: url::Url = url.parse().map_err(|_| BadReply::new("its URL is not valid"))?;
            let moved = head.headers.get(header::LOCATION).filter(|_| head.status.is_redirection());
            let Some(link) = moved.and_then(|link| url.join(link.to_str().ok()?).ok()) else {
                break (url, head, body);
            };
            redirects += 1;
            if redirects > MAX_REDIRECTS {
                return Err(BadReply::new(format!("it redirects more than {MAX_REDIRECTS} times")));
            }
            site = self.redirect_target(lookup, &link)?.site;
            target = link[url::Position::BeforePath..url::Position::AfterQuery].to_owned();
            // Once another host has had its say, it could direct the secret to any path at home.
            signature = signature.filter(|_| site.is_same_origin(&self.base.site));
        };
        if head.status != StatusCode::OK {
            return Err(BadReply::new(format!("it answered {}", head.status)));
        }
        let (is_json, body) = read_body(Response::from_parts(head, body)).await?;
        Ok((url, is_json, body))
    }
}

/// Returns whether a reply is JSON, and its decompressed body.
async fn read_body(response: Response<Incoming>) -> Result<(bool, Box<dyn Read + Send>), BadReply> {
    let (head, body) = response.into_parts();
    let body =
        Limited::new(body, MAX_PAGE_BYTES).collect().await.map_err(BadReply::new)?.aggregate().reader();
    let says = |name, word: &str| {
        head.headers.get(name).and_then(|value| value.to_str().ok()).is_some_and(|value| value.contains(word))
    };
    let body: Box<dyn Read + Send> = if says(header::CONTENT_ENCODING, "gzip") {
        Box::new(flate2::read::GzDecoder::new(body))
    } else {
        Box::new(body)
    };
    Ok((says(header::CONTENT_TYPE, "json"), Box::new(BufReader::new(body.take(MAX_INFLATED_BYTES)))))
}

/// Resolves the links of a page that came from `page_url`. Returns `None` if they would take too much memory.
pub fn absolute_links(links: Vec<Link>, base: &Location, mut page_url: url::Url) -> Option<Vec<url::Url>> {
    let (mut resolved, mut bytes) = (Vec::new(), 0);
    for link in links {
        let absolute: Option<url::Url> = match link {
            Link::Written(link) => page_url.join(&link).ok(),
            Link::Path(path) => base.at(&path).to_string().parse().ok(),
            Link::Base(base) => {
                page_url = page_url.join(&base).unwrap_or(page_url);
                None
            }
        };
        bytes += absolute.as_ref().map_or(0, |link| link.as_str().len());
        if page_url.as_str().len() > MAX_BASE_BYTES || bytes > MAX_LINKS_BYTES {
            return None;
        }
        resolved.extend(absolute);
    }
    Some(resolved)
}
