//! Fuzzes what is read of a package's releases: their dates, and what they need.

use aee_registries::{FetchedPage, LATEST, Release};

use crate::split_label;

/// The label is a file's name. Checks, for each registry, that a filtered page lists nothing that was to be left
/// out, and that no metadata causes a panic.
pub fn releases(input: &[u8]) {
    let Some((file, body)) = split_label(input) else { return };
    let path = ["a".to_owned(), file.to_owned()];
    let url = "https://a.example/a/".parse().unwrap();
    let page = FetchedPage {
        path: &path,
        package: "a",
        is_json: file == "json",
        settings: &serde_json::Value::Null,
    };
    let keep = |release: &Release| release.version.contains('1');
    for (_, registry) in aee_registries::all() {
        let _ = registry.needs("a", file, body);
        for accept in ["application/vnd.pypi.simple.v1+json", "text/html"] {
            let Some(filtered) = registry.filter_page(&page, body, (&url, accept), &keep) else { continue };
            let page = FetchedPage { is_json: filtered.media_type.ends_with("json"), ..page };
            for release in registry.releases(&page, &filtered.body).into_iter().flatten() {
                assert!(keep(&release) || release.version == LATEST, "{release:?}");
            }
        }
    }
}
