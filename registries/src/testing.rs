//! Helpers for the unit tests of each registry. Paths are written as text here, with `/` between their names.

use serde_json::Value;

use crate::index_page::IndexPage;
use crate::registry::{
    FetchedPage, Link, Observed, ObservedRequest, Registry, RegistryRequest, Wanted, WantedKind,
};

/// Splits a path into its names. A `%2f` is a slash inside a name.
pub fn names(path: &str) -> Vec<String> {
    path.split('/').skip(1).map(|name| name.replace("%2f", "/")).collect()
}

/// Asks about a request to the registry's own host, whose URL has the path `base`.
pub fn recognise(registry: &dyn Registry, base: &str, path: &str, accept: &str) -> Option<Wanted> {
    let base = names(base);
    let owned = names(path);
    let path: Vec<_> = owned.iter().map(String::as_str).collect();
    let inside = owned.starts_with(&base).then(|| &path[base.len()..]);
    registry.recognise(&RegistryRequest {
        base: &base,
        path: &path,
        inside,
        is_on_registry_host: true,
        accept,
    })
}

/// Asks about a request to a host that `files` names.
pub fn recognise_on_download_host(registry: &dyn Registry, path: &str) -> Option<Wanted> {
    let owned = names(path);
    let path: Vec<_> = owned.iter().map(String::as_str).collect();
    registry.recognise(&RegistryRequest {
        base: &[],
        path: &path,
        inside: None,
        is_on_registry_host: false,
        accept: "",
    })
}

pub fn index_page(path: &str, accept: &'static str) -> IndexPage {
    IndexPage { path: names(path), accept }
}

/// Returns the answer for a page, which the gateway is to request at `path` with `accept`.
pub fn page(name: &str, version: Option<&str>, path: &str, accept: &'static str) -> Option<Wanted> {
    let kind = WantedKind::Page(index_page(path, accept));
    Some(Wanted { name: Some(name.to_owned()), version: version.map(str::to_owned), kind })
}

/// Returns the answer for a download.
pub fn file(name: &str, version: &str, usual_path: Option<&str>) -> Option<Wanted> {
    let kind = WantedKind::File(usual_path.map(names));
    Some(Wanted { name: Some(name.to_owned()), version: Some(version.to_owned()), kind })
}

/// Reads `body` as the page of the package `demo`, at `/demo`.
pub fn links(registry: &dyn Registry, settings: &Value, is_json: bool, body: &str) -> Option<Vec<Link>> {
    let page = FetchedPage { path: &names("/demo"), package: "demo", is_json, settings };
    registry.links(&page, &mut body.as_bytes())
}

pub fn written(url: &str) -> Link {
    Link::Written(url.to_owned())
}

/// Asks what `learn` makes of a request such as `GET /demo`, from a client that accepts HTML.
pub fn observe(registry: &dyn Registry, client: &str, request: &str) -> Option<Observed> {
    let (method, path) = request.split_once(' ').unwrap();
    let path: Vec<_> = path.split('/').filter(|name| !name.is_empty()).collect();
    registry.observe(&ObservedRequest { client, is_read: method == "GET", path: &path, accept: "text/html" })
}
