//! Tests which requests and pages the npm registry recognises.

use aee_vocabulary::RegistryKind;
use serde_json::Value;

use super::{ACCEPT_ABBREVIATED, Npm};
use crate::package_name;
use crate::registry::{JSON, Link, Observed, Registry, Wanted, WantedKind};
use crate::testing::{
    file, index_page, links, names, observe, page, recognise, recognise_on_download_host, written,
};

fn get(path: &str) -> Option<Wanted> {
    recognise(&Npm, "/r", path, "")
}

#[test]
fn each_spelling_of_a_page_is_requested_in_one_way() {
    assert_eq!(get("/r/demo"), page("demo", None, "/r/demo", JSON));
    assert_eq!(get("/r/demo/"), page("demo", None, "/r/demo", JSON));
    assert_eq!(get("/r/@scope/demo"), page("@scope/demo", None, "/r/@scope%2fdemo", JSON));
    assert_eq!(get("/r/demo/latest"), page("demo", None, "/r/demo/latest", JSON));
    assert_eq!(get("/r/demo/1.0.0-rc.1"), page("demo", Some("1.0.0-rc.1"), "/r/demo/1.0.0-rc.1", JSON));
    assert_eq!(
        Npm.index_pages(&names("/r"), "@scope/demo"),
        [index_page("/r/@scope%2fdemo", ACCEPT_ABBREVIATED)]
    );
}

#[test]
fn the_accept_header_only_chooses_between_two_fixed_ones() {
    let with = |accept| recognise(&Npm, "", "/demo", accept);
    assert_eq!(
        with("application/vnd.npm.install-v1+json; note=text"),
        page("demo", None, "/demo", ACCEPT_ABBREVIATED)
    );
    assert_eq!(with("any/text"), page("demo", None, "/demo", JSON));
}

#[test]
fn a_tarball_gives_its_package_and_version() {
    for (path, name) in [
        ("/r/demo/-/demo-1.0.0-rc.1.tgz", "demo"),
        ("/r/@scope/demo/-/demo-1.0.0-rc.1.tgz", "@scope/demo"),
        ("/r/@scope/demo/-/@scope/demo-1.0.0-rc.1.tgz", "@scope/demo"),
    ] {
        assert_eq!(get(path), file(name, "1.0.0-rc.1", Some(path)));
    }
}

#[test]
fn a_tarball_anywhere_else_has_no_usual_path() {
    assert_eq!(get("/r/demo/-/extra/demo-1.0.0.tgz"), file("demo", "1.0.0", None));
    assert_eq!(get("/r/download/@scope/demo/1.0.0/0123abcd"), file("@scope/demo", "1.0.0", None));
    let elsewhere = |path| recognise_on_download_host(&Npm, path);
    assert_eq!(elsewhere("/a/b/demo/-/demo-1.0.0.tgz"), file("demo", "1.0.0", None));
    assert_eq!(elsewhere("/a/@scope/demo/-/demo-1.0.0.tgz"), file("@scope/demo", "1.0.0", None));
    assert_eq!(elsewhere("/demo"), None);
}

#[test]
fn a_tarball_is_recognised_in_other_registries_layouts() {
    for (path, name) in [
        ("/r/~/11/@jsr/std__path/1.0.0.tgz", "@jsr/std__path"),
        ("/r/~/a/demo/demo-1.0.0.tgz", "demo"),
        ("/r/demo/download/demo-1.0.0.tgz", "demo"),
        ("/r/@scope/demo/1.0.0.tgz", "@scope/demo"),
        // A server goes by the first name, so a later one cannot pass for the package.
        ("/r/evil/demo/1.0.0.tgz", "evil"),
        ("/r/~/evil/-/demo/1.0.0.tgz", "evil"),
    ] {
        assert_eq!(get(path), file(name, "1.0.0", None), "{path}");
    }
    let jsr = "/~/11/@jsr/std__path/1.0.0.tgz";
    assert_eq!(recognise_on_download_host(&Npm, jsr), file("@jsr/std__path", "1.0.0", None));
    assert_eq!(
        observe(&Npm, "bun", &format!("GET /r{jsr}")),
        Some(Observed::package(&["r"], "@jsr/std__path"))
    );
    assert_eq!(get("/r/~"), None);
    assert_eq!(get("/r/~/11/@jsr/std__path"), None);
}

#[test]
fn other_requests_about_a_package_are_neither_pages_nor_files() {
    for path in
        ["/r/demo/-/other-1.0.0.tgz", "/r/demo/-/demo-1.0.0.zip", "/r/demo/-rev/1", "/r/demo/any text"]
    {
        let other = Wanted { name: Some("demo".to_owned()), version: None, kind: WantedKind::Other };
        assert_eq!(get(path), Some(other), "{path}");
    }
}

#[test]
fn a_path_that_names_no_package_is_refused() {
    let long = |length| format!("/r/{}", "a".repeat(length));
    assert!(get(&long(214)).is_some(), "control");
    for path in
        ["/r", "/r/", "/r/-/whoami", "/r/@scope", "/r/@/demo", "/r/a b", "/r/démo", "/other/demo", &long(215)]
    {
        assert_eq!(get(path), None, "{path}");
    }
}

#[test]
fn names_are_not_folded() {
    assert_eq!(package_name(RegistryKind::Npm, "Some_Name.js"), "Some_Name.js");
    assert_eq!(get("/r/Some_Name.js"), page("Some_Name.js", None, "/r/Some_Name.js", JSON));
}

#[test]
fn a_page_vouches_for_each_versions_page_and_tarball() {
    let body = r#"{"versions": {"1.0.0": {"dist": {"tarball": "https://files.test/a.tgz"}}}}"#;
    let expected = vec![
        Link::Path(names("/demo/1.0.0")),
        Link::Path(names("/demo/-/demo-1.0.0.tgz")),
        written("https://files.test/a.tgz"),
    ];
    assert_eq!(links(&Npm, &Value::Null, true, body), Some(expected));
    assert_eq!(links(&Npm, &Value::Null, true, r#"{"error": "not found"}"#), None);
}

#[test]
fn learn_finds_the_registry_and_the_package() {
    assert_eq!(observe(&Npm, "npm", "GET /r/demo"), Some(Observed::package(&["r"], "demo")));
    assert_eq!(
        observe(&Npm, "pnpm", "GET /@scope/demo/-/demo-1.0.0.tgz"),
        Some(Observed::package(&[], "@scope/demo"))
    );
    assert_eq!(observe(&Npm, "npm", "POST /-/npm/v1/security/audits"), Some(Observed::Chatter));
    assert_eq!(observe(&Npm, "npm", "PUT /r/demo"), None);
    assert_eq!(observe(&Npm, "curl", "GET /r/demo"), None);
}

#[test]
fn only_audits_and_a_clients_own_page_are_chatter() {
    assert!(Npm.is_chatter("npm", &["-", "npm", "v1", "security", "audits"]));
    assert!(Npm.is_chatter("pnpm", &["pnpm"]));
    assert!(!Npm.is_chatter("npm", &["pnpm"]));
}
