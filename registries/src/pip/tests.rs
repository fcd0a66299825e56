//! Tests which requests and pages Python's simple index recognises.

use aee_vocabulary::RegistryKind;
use serde_json::Value;

use super::{ACCEPT_JSON_OR_HTML, Pip};
use crate::registry::{FetchedPage, JSON, Link, Observed, Registry, Wanted};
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
        written("../demo-1.0%2Bcpu.tar.gz?a=1&b=2"),
        written("../demo-1.0%2Bcpu.tar.gz.metadata?a=1&b=2"),
        Link::Path(names("/pypi/demo/1.0+cpu/json")),
    ];
    for (is_json, body) in [(true, json), (false, html)] {
        assert_eq!(links(&Pip, &Value::Null, is_json, body).unwrap(), expected);
    }
    assert_eq!(links(&Pip, &Value::Null, true, html), None);
}

#[test]
fn links_are_read_as_html_defines_them() {
    let read = |html: &str| links(&Pip, &Value::Null, false, html).unwrap();
    for anchor in [
        r#"<a href="demo-1&#x2B;cpu.zip?a&amp;b">"#,
        r#"<a href="demo&#45;1&plus;cpu&period;zip?a&#38;b&num;sha256=ab">"#,
        "<A data-requires-python='>=3' data-href=x\nHREF = ' demo-1&#043;cpu.zip?a&b '>",
        "<!-- <a href=old.zip> --><link href=a.css>href=text<a name=top><a href=demo-1+cpu.zip?a&b>",
    ] {
        let found = read(anchor);
        assert_eq!((&found[0], found.len()), (&written("demo-1+cpu.zip?a&b"), 3), "{anchor}");
    }
    let based = read("<a href=a><base href='/files/'><base href='/other/'>");
    assert_eq!(based, [Link::Base("/files/".to_owned()), written("a"), written("a.metadata")]);
}

#[test]
fn only_uv_needs_the_list_of_projects() {
    let project = index_page("/simple/demo/", HTML);
    assert_eq!(Pip.package_list("uv", &project), Some(index_page("/simple/", ACCEPT_JSON_OR_HTML)));
    assert_eq!(Pip.package_list("pip", &project), None);
    assert_eq!(Pip.package_list("uv", &index_page("/pypi/demo/1.0/json", JSON)), None);
}

#[test]
fn a_page_counts_as_the_list_of_projects_only_if_it_looks_like_one() {
    let has_demo = |is_json, body: &str| {
        let page = FetchedPage { path: &names("/simple/"), package: "", is_json, settings: &Value::Null };
        Pip.listed_packages(&page, &mut body.as_bytes()).map(|names| names.contains("demo-lib"))
    };
    assert_eq!(has_demo(true, r#"{"projects": [{"name": "Demo_Lib"}]}"#), Some(true));
    assert_eq!(has_demo(true, r#"{"projects": []}"#), Some(false));
    assert_eq!(has_demo(true, r#"{"error": "log in"}"#), None);
    for href in ["a/", "./a", "/simple/a/", "https://index.test/simple/a/index.html"] {
        assert_eq!(has_demo(false, &format!("<a href='{href}'> A </a>")), Some(false), "{href}");
    }
    assert_eq!(has_demo(false, "<a href=a/>a</a><a href=demo-lib/><b>it</b></a>"), Some(true));
    assert_eq!(has_demo(false, "<a href=a/>a</a><a href=/7>Demo.Lib</a>"), Some(true));
    for other in ["", "ok", "<a href=/help>Help</a><a href=login>Sign in</a><a href=#></a>"] {
        assert_eq!(has_demo(false, other), None, "{other}");
    }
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

#[test]
fn a_source_distribution_needs_its_requirements_and_its_build_tools() {
    let files = [
        (
            "a-1/PKG-INFO",
            "Name: a\nRequires-Dist: B_c[d]>=1; extra == 'E'\nRequires-Dist: f @ https://f.example\n\nRequires-Dist: text",
        ),
        ("a-1/pyproject.toml", "[build-system]\nrequires = ['hatchling>=1']"),
        ("a-1/vendor/PKG-INFO", "Requires-Dist: vendored"),
    ];
    let mut archive =
        tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (path, text) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        archive.append_data(&mut header, path, text.as_bytes()).unwrap();
    }
    let body = archive.into_inner().unwrap().finish().unwrap();
    let needs = super::distribution::needs("a", "a-1.tar.gz", &body).unwrap();
    assert_eq!(
        Vec::from_iter(needs.iter().map(|need| format!("{} {}", need.by, need.name))),
        ["a[e] b-c[d]", "a[e] b-c", "a setuptools", "a wheel", "a hatchling"]
    );
    assert_eq!(super::distribution::needs("a", "a-1.tar.gz", &body[..40]), None);
}
