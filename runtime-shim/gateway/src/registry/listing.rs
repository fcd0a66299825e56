//! Asks a registry's index whether it lists a file, before that file's path may leave.
//!
//! The gateway asks by itself, since a client may have the page in its cache.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{BufReader, Read};
use std::sync::{Arc, Mutex, OnceLock};

use aee_plan::Service;
use bytes::Buf;
use http::{HeaderMap, Request, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use tokio::sync::{OnceCell, Semaphore};

use super::{Registry, agent, cargo, npm, pip};
use crate::dial::Target;
use crate::inspect::Connection;
use crate::inspect::body::full;
use crate::inspect::head::Head;
use crate::inspect::parsed_request::Refusal;
use crate::inspect::upstream::Upstream;
use crate::location::Location;
use crate::lock;

const MAX_PAGE_BYTES: usize = 64 << 20;
const MAX_INFLATED_BYTES: u64 = 256 << 20;
const MAX_REMEMBERED: usize = 1 << 19;

static LOOKUPS: Semaphore = Semaphore::const_new(16);

#[derive(Default)]
pub struct Listing {
    /// Keyed hashes of each package's links.
    listed: Mutex<HashSet<u64>>,
    keys: RandomState,
    upstream: OnceLock<Upstream>,
    config: OnceCell<Arc<cargo::Config>>,
}

#[derive(Clone)]
pub struct Proof {
    pub(super) registry: Arc<Registry>,
    pub(super) name: String,
    pub(super) version: String,
    /// The version needs no confirming, only the path.
    pub(super) vouched: bool,
}

impl Proof {
    /// The path to send. A query must be the one that the index gives it.
    pub async fn confirm(
        &self,
        connection: &Connection,
        head: &Head,
        signature: Option<&HeaderMap>,
    ) -> Result<String, Refusal> {
        let Listing { listed, keys, .. } = &self.registry.listing;
        let key = |location: &Location, query: Option<&str>| {
            keys.hash_one((&self.name, location.site.port, &location.site.host, location.names(), query))
        };
        let find = || {
            let (path, query) =
                (head.location.encoded_path(), head.query.as_deref().filter(|_| head.has_query()));
            let target = || query.map_or_else(|| path.clone(), |query| format!("{path}?{query}"));
            lock(listed).contains(&key(&head.location, query)).then(target)
        };
        if let Some(path) = find() {
            return Ok(path);
        }
        let _permit = LOOKUPS.acquire().await;
        let asked = self.links(connection, signature, &head.location).await;
        let (page, links) = asked.map_err(|why| {
            Refusal::forbidden(format!("the registry's index could not confirm the file: {why}"))
        })?;
        let page: url::Url =
            page.to_string().parse().map_err(|_| Refusal::forbidden("the registry's URL is not valid"))?;
        let links = links.iter().filter_map(|link| page.join(link).ok());
        let links: Vec<_> =
            links.filter_map(|link| Some(key(&Location::of_link(&link)?, link.query()))).collect();
        {
            let mut listed = lock(listed);
            if listed.len() > MAX_REMEMBERED {
                listed.clear();
            }
            listed.extend(links);
        }
        find().ok_or_else(|| Refusal::forbidden("the registry's index lists no such file"))
    }

    /// A page of the index, and the links on it.
    async fn links(
        &self,
        connection: &Connection,
        signature: Option<&HeaderMap>,
        asked: &Location,
    ) -> Result<(Location, Vec<String>), String> {
        let (Registry { service, base, listing, .. }, name) = (&*self.registry, self.name.clone());
        let get =
            async |page: &Location, accept| self.registry.get(connection, signature, page, accept).await;
        let (page, read): (_, Box<dyn FnOnce() -> _ + Send>) = match service {
            Service::Npm => {
                let page = base.join(&[&name]);
                let (_, body) = get(&page, npm::ABBREVIATED).await?;
                (page.clone(), Box::new(move || npm::links(&page, &name, body)))
            }
            Service::Pip => {
                let mut found = Err(String::new());
                for page in pip::pages(base, &name) {
                    if found.is_err() {
                        found = get(&page, pip::EITHER).await.map(|reply| (page, reply));
                    }
                }
                let (page, (is_json, body)) = found?;
                (page, Box::new(move || pip::links(&name, is_json, body)))
            }
            _ => {
                let read = async || {
                    let (_, body) = get(&base.join(&[cargo::CONFIG]), "*/*").await?;
                    serde_json::from_reader(body)
                        .map(Arc::new)
                        .map_err(|_| "its config.json has no `dl`".to_owned())
                };
                let (config, page) =
                    (Arc::clone(listing.config.get_or_try_init(read).await?), cargo::index(base, &name));
                let usual = config.download(&name, &self.version, "");
                if self.vouched
                    && usual
                        .parse()
                        .ok()
                        .as_ref()
                        .and_then(Location::of_link)
                        .is_some_and(|usual| usual.path == asked.path)
                {
                    return Ok((page, vec![usual]));
                }
                let (_, body) = get(&page, "*/*").await?;
                (page, Box::new(move || config.links(body)))
            }
        };
        let links = tokio::task::spawn_blocking(read).await.ok().flatten();
        Ok((page, links.ok_or("its page cannot be read")?))
    }
}

impl Registry {
    /// Whether the page is JSON, and its body.
    async fn get(
        &self,
        connection: &Connection,
        signature: Option<&HeaderMap>,
        page: &Location,
        accept: &str,
    ) -> Result<(bool, Box<dyn Read + Send>), String> {
        let Connection { shared, inspector, .. } = connection;
        shared.spend(page.encoded_path().len(), None).map_err(|refusal| refusal.reason)?;
        let upstream = self
            .listing
            .upstream
            .get_or_init(|| Upstream::new(shared, inspector, &Arc::new(Target::inspected(&self.base.site))));
        let request = Request::get(page.to_string())
            .header(header::USER_AGENT, agent(self.service))
            .header(header::ACCEPT, accept);
        let mut request = request
            .header(header::ACCEPT_ENCODING, "gzip")
            .body(full(""))
            .map_err(|error| error.to_string())?;
        request.headers_mut().extend(signature.cloned().unwrap_or_default());
        let (head, body) = upstream.send(request).await.map_err(|error| error.to_string())?.into_parts();
        if head.status != StatusCode::OK {
            return Err(format!("it answered {}", head.status));
        }
        let body = Limited::new(body, MAX_PAGE_BYTES)
            .collect()
            .await
            .map_err(|error| error.to_string())?
            .aggregate()
            .reader();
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
