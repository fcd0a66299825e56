//! Asks a registry's index whether it lists a file, before that file's path may leave.
//!
//! The gateway asks by itself, since a client may have the page in its cache.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufReader, Read};
use std::sync::{Arc, Mutex, OnceLock};

use aee_plan::RegistryKind;
use aee_registries::{FetchedPage, IndexPage, Link};
use bytes::Buf;
use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore};

use crate::dial::DialTarget;
use crate::inspect::Connection;
use crate::inspect::body::full;
use crate::inspect::head::RequestHead;
use crate::inspect::protocol::{BoxFuture, RebuiltHook};
use crate::inspect::upstream::Upstream;
use crate::location::Location;
use crate::lock;
use crate::refusal::{BadReply, Refusal};

const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_INFLATED_BYTES: u64 = 256 << 20;
/// A settings page is parsed whole, which takes many times its size.
const MAX_SETTINGS_BYTES: u64 = 1 << 20;
const MAX_REMEMBERED: usize = 1 << 19;

/// Bounds the pages that are fetched and parsed at once.
pub static LOOKUP_PERMITS: Semaphore = Semaphore::const_new(16);

/// One registry's index, and the links that it has listed so far.
pub struct Listing {
    pub kind: RegistryKind,
    pub base: Location,
    /// Keyed hashes of each package's links.
    listed: Mutex<HashSet<u64>>,
    keys: RandomState,
    upstream: OnceLock<Upstream>,
    settings: OnceCell<Arc<Value>>,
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
        let links = self.links(connection, signature, &head.location).await;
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
    async fn links(
        &self,
        connection: &Connection,
        signature: Option<&HeaderMap>,
        asked: &Location,
    ) -> Result<Vec<url::Url>, BadReply> {
        let listing = &*self.listing;
        let registry = aee_registries::registry(listing.kind);
        let settings = Arc::clone(
            listing.settings.get_or_try_init(|| listing.fetch_settings(connection, signature)).await?,
        );
        let usual =
            registry.usual_link(&settings, &self.name, &self.version).and_then(|link| link.parse().ok());
        let is_asked =
            |link: &url::Url| Location::from_link(link).is_some_and(|usual| usual.path == asked.path);
        if let Some(usual) = usual.filter(|link| self.is_vouched && is_asked(link)) {
            return Ok(vec![usual]);
        }

        let mut found = Err(BadReply::new("it has no page for the package"));
        for page in registry.index_pages(&listing.base.path, &self.name) {
            found = listing
                .fetch(connection, signature, &page)
                .await
                .map(|reply| (listing.base.at(&page.path), reply));
            if found.is_ok() {
                break;
            }
        }
        let (page, (is_json, mut body)) = found?;
        let page_url: url::Url =
            page.to_string().parse().map_err(|_| BadReply::new("its URL is not valid"))?;
        let package = self.name.clone();
        let read = move || {
            let fetched = FetchedPage { path: &page.path, package: &package, is_json, settings: &settings };
            let absolute = |link| match link {
                Link::Written(link) => page_url.join(&link).ok(),
                Link::Path(path) => page.at(&path).to_string().parse().ok(),
            };
            Some(registry.links(&fetched, &mut body)?.into_iter().filter_map(absolute).collect())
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
            upstream: OnceLock::new(),
            settings: OnceCell::new(),
        }
    }

    async fn fetch_settings(
        &self,
        connection: &Connection,
        signature: Option<&HeaderMap>,
    ) -> Result<Arc<Value>, BadReply> {
        let Some(page) = aee_registries::registry(self.kind).settings_page(&self.base.path) else {
            return Ok(Arc::default());
        };
        let (_, body) = self.fetch(connection, signature, &page).await?;
        let settings = serde_json::from_reader(body.take(MAX_SETTINGS_BYTES)).ok();
        // Settings that are kept must be usable, or one bad reply would stop every later download.
        let is_usable = |settings: &Value| aee_registries::registry(self.kind).accepts_settings(settings);
        settings.filter(is_usable).map(Arc::new).ok_or_else(|| {
            let name = page.path.last().map_or("", String::as_str);
            BadReply::new(format!("its {name} does not say where the downloads are"))
        })
    }

    /// Returns whether the page is JSON, and its body.
    pub async fn fetch(
        &self,
        connection: &Connection,
        signature: Option<&HeaderMap>,
        page: &IndexPage,
    ) -> Result<(bool, Box<dyn Read + Send>), BadReply> {
        let Connection { rules, inspector, .. } = connection;
        let location = self.base.at(&page.path);
        rules.charge_upload(location.encoded_path().len(), None).map_err(BadReply::new)?;
        let open = || Upstream::new(rules, inspector, &Arc::new(DialTarget::inspected(&self.base.site)));
        let mut request = Request::get(location.to_string())
            .header(header::USER_AGENT, aee_registries::registry(self.kind).user_agent())
            .header(header::ACCEPT, page.accept)
            .header(header::ACCEPT_ENCODING, "gzip")
            .body(full(""))
            .map_err(BadReply::new)?;
        request.headers_mut().extend(signature.cloned().unwrap_or_default());
        let (head, body) =
            self.upstream.get_or_init(open).send(request).await.map_err(BadReply::new)?.into_parts();
        if head.status != StatusCode::OK {
            return Err(BadReply::new(format!("it answered {}", head.status)));
        }
        let body =
            Limited::new(body, MAX_PAGE_BYTES).collect().await.map_err(BadReply::new)?.aggregate().reader();
        let says = |name, word: &str| {
            head.headers
                .get(name)
                .and_then(|value| value.to_str().ok())
                .is_some_and(|value| value.contains(word))
        };
        let body: Box<dyn Read + Send> = if says(header::CONTENT_ENCODING, "gzip") {
            Box::new(flate2::read::GzDecoder::new(body))
        } else {
            Box::new(body)
        };
        Ok((says(header::CONTENT_TYPE, "json"), Box::new(BufReader::new(body.take(MAX_INFLATED_BYTES)))))
    }
}
