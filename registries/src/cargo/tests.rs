//! Tests which requests and pages Cargo's sparse index recognises.

use aee_vocabulary::RegistryKind;
use serde_json::json;

use super::Cargo;
use crate::package_name;
use crate::registry::{Observed, Registry, Wanted, WantedKind};
use crate::testing::{
    file, index_page, links, names, observe, page, recognise, recognise_on_download_host, written,
};

fn get(path: &str) -> Option<Wanted> {
    recognise(&Cargo, "/r", path, "")
}

#[test]
fn the_settings_page_names_no_crate() {
    let kind = WantedKind::Page(index_page("/r/config.json", "*/*"));
    assert_eq!(get("/r/config.json"), Some(Wanted { name: None, version: None, kind }));
}

#[test]
fn a_crates_page_is_in_the_folders_that_its_name_gives() {
    for (name, path) in [("a", "/r/1/a"), ("ab", "/r/2/ab"), ("abc", "/r/3/a/abc"), ("demo", "/r/de/mo/demo")]
    {
        assert_eq!(get(path), page(name, None, path, "*/*"));
        assert_eq!(Cargo.index_pages(&names("/r"), name), [index_page(path, "*/*")]);
    }
}

#[test]
fn case_is_folded_and_separators_are_not() {
    assert_eq!(package_name(RegistryKind::Cargo, "Some_Name-rs"), "some_name-rs");
    assert_eq!(get("/r/So/ME/Some_Name-rs"), page("some_name-rs", None, "/r/so/me/some_name-rs", "*/*"));
}

#[test]
fn a_download_gives_its_crate_and_version_on_any_host() {
    for path in [
        "/api/v1/crates/Sha-1/1.0.0-rc.1/download",
        "/crates/sha-1/sha-1-1.0.0-rc.1.crate",
        "/crates/sha-1-1.0.0-rc.1.tar.gz",
        "/crates/sha-1/1.0.0-rc.1.crate",
    ] {
        assert_eq!(get(path), file("sha-1", "1.0.0-rc.1", None), "{path}");
        assert_eq!(recognise_on_download_host(&Cargo, path), file("sha-1", "1.0.0-rc.1", None), "{path}");
    }
}

#[test]
fn a_path_that_names_no_crate_is_refused() {
    for path in [
        "/r",
        "/r/demo",
        "/r/xx/yy/demo",
        "/r/2/abc",
        "/r/de/mo/demo.rs",
        "/api/v1/crates/new",
        "/demo/1.0/download",
        "/a b/1.0.0/download",
    ] {
        assert_eq!(get(path), None, "{path}");
    }
    for path in ["/config.json", "/de/mo/demo"] {
        assert_eq!(recognise_on_download_host(&Cargo, path), None, "{path}");
    }
}

#[test]
fn downloads_are_where_the_settings_say() {
    let link = |template: &str| Cargo.usual_link(&json!({ "dl": template }), "Demo", "1.0.0").unwrap();
    assert_eq!(link("https://files.test/"), "https://files.test/Demo/1.0.0/download");
    assert_eq!(link("/{prefix}/{lowerprefix}/{crate}-{version}"), "/De/mo/de/mo/Demo-1.0.0");
    assert_eq!(Cargo.usual_link(&json!({}), "demo", "1.0.0"), None);
}

#[test]
fn a_page_vouches_for_each_release_that_can_be_read() {
    let body = "not JSON\n{\"name\": \"demo\", \"vers\": \"1.0.0\", \"cksum\": \"ab\"}\n";
    let settings = json!({ "dl": "/{crate}/{version}/{sha256-checksum}" });
    assert_eq!(links(&Cargo, &settings, false, body), Some(vec![written("/demo/1.0.0/ab")]));
    assert_eq!(links(&Cargo, &json!({}), false, body), None);
}

#[test]
fn learn_finds_the_index_and_the_crate() {
    let settings = Observed::Package { base_length: 1, name: None };
    assert_eq!(observe(&Cargo, "cargo", "GET /r/config.json"), Some(settings));
    assert_eq!(observe(&Cargo, "cargo", "GET /r/2/ab"), Some(Observed::package(&["r"], "ab")));
    assert_eq!(observe(&Cargo, "cargo", "GET /r/de/mo/demo"), Some(Observed::package(&["r"], "demo")));
    assert_eq!(observe(&Cargo, "cargo", "GET /demo/1.0.0/download"), Some(Observed::Download));
    assert_eq!(observe(&Cargo, "cargo", "PUT /api/v1/crates/new"), None);
    assert_eq!(observe(&Cargo, "curl", "GET /r/de/mo/demo"), None);
}
