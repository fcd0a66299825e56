//! Fetches what a registry says of a package's releases, and remembers their dates.

use std::io::Read;
use std::sync::Arc;

use aee_registries::{FetchedPage, FilteredPage, IndexPage, Registry, Release};
use jiff::Timestamp;
use serde_json::Value;

use super::listing::{LOOKUP_PERMITS, Listing, Lookup, PageReply, absolute_links};
use crate::refusal::BadReply;

/// A remembered list of releases weighs one more entry for each this many of them.
const RELEASES_PER_CACHE_ENTRY: usize = 64;

/// A page of releases, as the registry gave it.
pub struct ReleasesPage {
    pub releases: Vec<Release>,
    path: Vec<String>,
    package: String,
    url: url::Url,
    is_json: bool,
    body: Vec<u8>,
}

impl ReleasesPage {
    fn fetched<'a>(&'a self, settings: &'a Value) -> FetchedPage<'a> {
        FetchedPage { path: &self.path, package: &self.package, is_json: self.is_json, settings }
    }

    pub fn filter(
        &self,
        registry: &dyn Registry,
        accept: &str,
        keep: &dyn Fn(&Release) -> bool,
    ) -> Option<FilteredPage> {
        registry.filter_page(&self.fetched(&Value::Null), &self.body, (&self.url, accept), keep)
    }
}

impl Listing {
    /// Reads a page of releases, off the gateway's thread.
    pub async fn read_releases(&self, name: &str, reply: PageReply) -> Result<ReleasesPage, BadReply> {
        let PageReply { path, url, is_json, body: mut reader } = reply;
        let (registry, package) = (aee_registries::registry(self.kind), name.to_owned());
        let read = move || {
            let mut page =
                ReleasesPage { releases: Vec::new(), path, package, url, is_json, body: Vec::new() };
            reader.read_to_end(&mut page.body).ok()?;
            page.releases = registry.releases(&page.fetched(&Value::Null), &page.body)?;
            Some(page)
        };
        let page = tokio::task::spawn_blocking(read)
            .await
            .ok()
            .flatten()
            .filter(|page| page.url.as_str().len() <= super::listing::MAX_BASE_BYTES);
        let page = page.ok_or_else(|| BadReply::new("its page of releases cannot be read"))?;
        if page.releases.iter().any(|release| release.published.is_some()) {
            let dates = page.releases.iter().map(|release| Release { needs: Vec::new(), ..release.clone() });
            let weight = 1 + page.releases.len() / RELEASES_PER_CACHE_ENTRY;
            self.dates.insert_weighted(page.path.clone(), dates.collect(), weight);
        }
        Ok(page)
    }

    /// Returns the date of `file` if the registry dates each file, and else the dates that `version` has.
    pub async fn dates(
        &self,
        lookup: Lookup<'_>,
        name: &str,
        version: &str,
        file: Option<&str>,
    ) -> Result<Vec<Option<Timestamp>>, BadReply> {
        let own_page = aee_registries::registry(self.kind).release_page(&self.base.path, name, version);
        let is_asked = |release: &&Release| match (release.file.as_deref(), file) {
            _ if own_page.is_some() => true,
            (Some(own), Some(file)) => own == file.trim_end_matches(".metadata"),
            _ => release.version == version,
        };
        let dates_in = |releases: &[Release]| {
            Vec::from_iter(releases.iter().filter(is_asked).map(|release| release.published))
        };
        let pages = own_page.clone().map_or_else(|| self.package_pages(name, true), |page| vec![page]);
        let mut known = pages
            .iter()
            .filter_map(|page| self.dates.get(&page.path))
            .map(|releases: Arc<[Release]>| dates_in(&releases));
        if let Some(dates) = known.find(|dates| !dates.is_empty()) {
            return Ok(dates);
        }
        let _permit = LOOKUP_PERMITS.acquire().await;
        Ok(dates_in(&self.read_releases(name, self.fetch_first(lookup, &pages).await?).await?.releases))
    }

    /// Returns the releases on a package's page, and the URLs that it vouches for.
    pub async fn releases_and_links(
        &self,
        lookup: Lookup<'_>,
        name: &str,
        needs_dates: bool,
    ) -> Result<(Vec<Release>, Vec<url::Url>), BadReply> {
        let _permit = LOOKUP_PERMITS.acquire().await;
        let reply = self.fetch_first(lookup, &self.package_pages(name, needs_dates)).await?;
        let page = self.read_releases(name, reply).await?;
        let (registry, base, settings) =
            (aee_registries::registry(self.kind), self.base.clone(), self.settings(lookup).await?);
        let read = move || {
            let links = registry.links(&page.fetched(&settings), &mut page.body.as_slice());
            (
                page.releases,
                links.and_then(|links| absolute_links(links, &base, page.url)).unwrap_or_default(),
            )
        };
        tokio::task::spawn_blocking(read).await.map_err(BadReply::new)
    }

    /// Fetches `target` from the host of the client's request, and returns what `read` makes of it.
    pub async fn read_file<T: Send + 'static>(
        &self,
        lookup: Lookup<'_>,
        target: String,
        read: impl FnOnce(&[u8]) -> T + Send + 'static,
    ) -> Result<T, BadReply> {
        let _permit = LOOKUP_PERMITS.acquire().await;
        let (_, _, mut body) =
            self.fetch_from(lookup, lookup.head.location.site.clone(), target, "*/*").await?;
        let read = move || {
            let mut bytes = Vec::new();
            body.read_to_end(&mut bytes).map(|_| read(&bytes)).map_err(BadReply::new)
        };
        tokio::task::spawn_blocking(read).await.map_err(BadReply::new)?
    }

    fn package_pages(&self, name: &str, needs_dates: bool) -> Vec<IndexPage> {
        let registry = aee_registries::registry(self.kind);
        let pages = registry.index_pages(&self.base.path, name).into_iter();
        pages
            .map(
                |page| {
                    if needs_dates { IndexPage { accept: registry.accept_for_dates(), ..page } } else { page }
                },
            )
            .collect()
    }
}
