//! Fuzzes the parsers of a Python index's pages.

use aee_plan::RegistryKind::Pip;
use aee_registries::{FetchedPage, Link, package_name, registry};

use crate::split_label;

/// Checks that no link keeps its fragment, and that the names of projects come out normalised.
pub fn python(input: &[u8]) {
    let Some((label, body)) = split_label(input) else { return };
    let path = ["simple".to_owned(), String::new()];
    let page = FetchedPage {
        path: &path,
        package: "a",
        is_json: label == "json",
        settings: &serde_json::Value::Null,
    };
    let links = registry(Pip).links(&page, &mut &*body);
    assert!(links.iter().flatten().all(|link| !matches!(link, Link::Written(url) if url.contains('#'))));
    for name in registry(Pip).listed_packages(&page, &mut &*body).into_iter().flatten() {
        assert_eq!(package_name(Pip, &name), name);
    }
}
