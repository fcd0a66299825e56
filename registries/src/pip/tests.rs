//! Tests which requests and pages Python's simple index recognises.

use aee_vocabulary::RegistryKind;
use serde_json::Value;

use super::{ACCEPT_JSON_OR_HTML, Pip};
use crate::registry::{JSON, Observed, Registry, Wanted};
use crate::testing::{
    file, index_page, links, names, observe, page, recognise, recognise_on_download_host, written,
};
use crate::{Lock, package_name};

const HTML: &str = "text/html";

fn get(path: &str) -> Option<Wanted> {
    recognise(&Pip, "", path, "")
}

#[test]
fn a_rule_may_name_the_index_with_or_without_simple() {
    for (base, path) in [("", "/simple/demo/"), ("", "/simple/demo"), ("/simple", "/simple/demo/")] {
        assert_eq!(
            recognise(&Pip, base, path, ""),
            page("demo", None, "/simple/demo/", HTML),
            "{base} {path}"
        );
    }
    assert_eq!(recognise(&Pip, "/whl", "/whl/demo", ""), page("demo", None, "/whl/demo/", HTML));
    let pages = ["/simple/demo/", "/demo/"].map(|path| index_page(path, ACCEPT_JSON_OR_HTML));
    assert_eq!(Pip.index_pages(&[], "demo"), pages);
    assert_eq!(Pip.index_pages(&names("/simple"), "demo"), pages[..1]);
}

#[test]
fn the_accept_header_only_chooses_between_two_fixed_ones() {
    let with = |accept| recognise(&Pip, "", "/demo/", accept);
    assert_eq!(
        with("application/vnd.pypi.simple.v1+json; note=text"),
        page("demo", None, "/demo/", ACCEPT_JSON_OR_HTML)
    );
    assert_eq!(with("any/text"), page("demo", None, "/demo/", HTML));
}

#[test]
fn names_are_folded_as_in_pep_503() {
    for name in ["some-name", "Some_Name", "SOME.name", "some-_.name"] {
        assert_eq!(package_name(RegistryKind::Pip, name), "some-name");
        assert_eq!(get(&format!("/simple/{name}/")), page("some-name", None, "/simple/some-name/", HTML));
    }
}

#[test]
fn a_distribution_gives_its_project_and_version_on_any_host() {
    for name in [
        "Some_Name-1.0+cpu-py3-none-any.whl",
        "Some_Name-1.0+cpu-py3-none-any.whl.metadata",
        "some-name-1.0+cpu.tar.gz",
        "some.name-1.0+cpu.zip",
    ] {
        let path = format!("/packages/ab/cd/{name}");
        assert_eq!(get(&path), file("some-name", "1.0+cpu", None), "{name}");
        assert_eq!(recognise_on_download_host(&Pip, &path), file("some-name", "1.0+cpu", None), "{name}");
    }
}

#[test]
fn a_releases_details_are_only_on_the_registrys_host() {
    let path = "/pypi/Demo/1.0/json";
    assert_eq!(recognise(&Pip, "/simple", path, ""), page("demo", Some("1.0"), "/pypi/demo/1.0/json", JSON));
    assert_eq!(recognise_on_download_host(&Pip, path), None);
}

#[test]
fn a_path_that_names_no_project_is_refused() {
    for path in [
        "/",
        "/simple/a b/",
        "/simple/-_./",
        "/simple/demo/extra",
        "/packages/demo-1.0.exe",
        "/packages/a b-1.0.zip",
    ] {
        assert_eq!(get(path), None, "{path}");
    }
    assert_eq!(recognise(&Pip, "/simple", "/simple/", ""), None);
    assert_eq!(recognise(&Pip, "/simple", "/simple/simple/demo/", ""), None);
    assert_eq!(recognise_on_download_host(&Pip, "/simple/demo/"), None);
}

#[test]
fn a_page_in_json_or_html_vouches_for_each_file_its_metadata_and_its_release() {
    let json = r#"{"files": [{"url": "../demo-1.0%2Bcpu.tar.gz?a=1&b=2#sha256=ab"}]}"#;
    let html = r#"<a href="../demo-1.0%2Bcpu.tar.gz?a=1&amp;b=2#sha256=ab">demo</a>"#;
    let expected = [
        "../demo-1.0%2Bcpu.tar.gz?a=1&b=2",
        "../demo-1.0%2Bcpu.tar.gz.metadata?a=1&b=2",
        "/pypi/demo/1.0+cpu/json",
    ];
    for (is_json, body) in [(true, json), (false, html)] {
        assert_eq!(links(&Pip, &Value::Null, is_json, body).unwrap(), expected.map(written));
    }
    assert_eq!(links(&Pip, &Value::Null, true, html), None);
}

#[test]
fn a_pin_selects_versions_by_pep_440() {
    let mut lock = Lock::new("unread".as_ref(), RegistryKind::Pip, Pip.version_match());
    lock.pin("Some_Name", "1.0", None);
    let held =
        ["1.0", "1.0.0", "1.0+cpu", "1.0.1", "1.0rc1"].map(|version| lock.holds("some-name", Some(version)));
    assert_eq!(held, [true, true, true, false, false]);
}

#[test]
fn learn_finds_the_index_and_the_project() {
    assert_eq!(observe(&Pip, "uv", "GET /simple/demo/"), Some(Observed::package(&["simple"], "demo")));
    assert_eq!(observe(&Pip, "pip", "GET /packages/demo-1.0.tar.gz"), Some(Observed::Download));
    assert_eq!(observe(&Pip, "pip", "GET /simple/pip/"), Some(Observed::Chatter));
    assert_eq!(observe(&Pip, "pip", "POST /simple/demo/"), None);
    assert_eq!(observe(&Pip, "curl", "GET /simple/demo/"), None);
}
