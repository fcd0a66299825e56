//! Tests which requests a module proxy and a checksum database recognise, and what each must confirm.

use super::{Go, version};
use crate::composed::{Composed, ListFormat};
use crate::registry::{Observed, Registry, Wanted, WantedKind};
use crate::testing::{index_page, names, observe, recognise, recognise_on_download_host};

const PSEUDO: &str = "v0.0.0-20240102030405-0123456789ab";

/// Returns the name, the pin that the request needs, and the rest.
#[track_caller]
fn get(path: &str) -> (Option<String>, Option<String>, Composed) {
    let Some(Wanted { name, version, kind: WantedKind::Composed(composed) }) = recognise(&Go, "/r", path, "")
    else {
        panic!("{path} is not a download");
    };
    assert_eq!(composed.path, names(path));
    (name, version, *composed)
}

#[test]
fn a_name_is_spelt_as_in_go_mod() {
    assert_eq!(get("/r/a.test/!acme/kit/v2/@v/list").0.unwrap(), "a.test/Acme/kit/v2");
    assert_eq!(Go.index_pages(&names("/r"), "a.test/Acme"), [index_page("/r/a.test/!acme/@v/list", "*/*")]);
    assert_eq!(get("/r/a.test/@v/v1.0.0-!r!c.zip").1.unwrap(), "v1.0.0-RC");
}

#[test]
fn only_the_zip_needs_a_pin_of_the_code() {
    for path in ["a.test/@v/v1.0.0.mod", "a.test/@v/v1.0.0.info", "sumdb/s.test/lookup/a.test@v1.0.0"] {
        assert_eq!(get(&format!("/r/{path}")).1.unwrap(), "v1.0.0/go.mod");
    }
    assert_eq!(get("/r/a.test/@v/v2.0.0+incompatible.zip").1.unwrap(), "v2.0.0+incompatible");
    assert_eq!(get("/r/a.test/@latest").1, None);
}

#[test]
fn a_version_is_confirmed_by_the_list_that_could_have_it() {
    let lists = |version: &str| get(&format!("/r/a.test/@v/{version}.info")).2.version.unwrap().lists;
    assert_eq!(lists("v1.0.0"), [(ListFormat::GoVersions, index_page("/r/a.test/@v/list", "*/*"))]);
    assert_eq!(lists(PSEUDO), [(ListFormat::GoLatest, index_page("/r/a.test/@latest", "*/*"))]);
    assert_eq!(lists("main"), []);
}

#[test]
fn a_plain_version_has_a_fixed_form() {
    let pseudo = |base: &str| PSEUDO.replace("0.0.0-", base);
    for plain in [
        "v1.2.3",
        "v2.0.0+incompatible",
        PSEUDO,
        &pseudo("1.2.4-0."),
        &pseudo("1.0.0-rc.1.0."),
        "0123abc",
        "main",
    ] {
        assert!(version::is_plain(plain), "{plain}");
    }
    for free in
        ["v1.2.3-text", "v1.2.30000", "v01.2.3", "v1.2", &pseudo("1.0.0-text.0."), &"a".repeat(41), "text"]
    {
        assert!(!version::is_plain(free), "{free}");
    }
}

#[test]
fn any_other_request_about_a_module_still_names_it() {
    for path in ["/r/a.test/Kit/@v/list", "/r/a.test/!kit/@v/main.zip", "/r/a.test/!kit/@v/v1.0.0.tar"] {
        let other = Wanted { name: Some("a.test/Kit".to_owned()), version: None, kind: WantedKind::Other };
        assert_eq!(recognise(&Go, "/r", path, ""), Some(other), "{path}");
    }
    for path in ["/r", "/r/@v/list", "/r/a b/@v/list", "/r/a.test", "/a.test/@v/list", "/latest"] {
        assert_eq!(recognise(&Go, "/r", path, ""), None, "{path}");
    }
}

#[test]
fn a_tile_has_bounded_numbers() {
    for tile in ["8/0/000", "8/3/x123/456", "8/1/x001/000.p/255"] {
        assert_eq!(
            get(&format!("/r/sumdb/s.test/tile/{tile}")).2.database.unwrap().proxied_host.unwrap(),
            "s.test"
        );
        assert!(recognise_on_download_host(&Go, &format!("/tile/{tile}")).is_some());
    }
    for tile in [
        "9/0/000",
        "8/4/000",
        "8/data/000",
        "8/0/0",
        "8/0/x000/001",
        "8/0/x001/x002/003",
        "8/0/000.p/256",
        "8/0/000.p/01",
    ] {
        assert_eq!(recognise(&Go, "/r", &format!("/r/sumdb/s.test/tile/{tile}"), ""), None, "{tile}");
    }
}

#[test]
fn lists_are_read_or_refused() {
    assert_eq!(
        ListFormat::GoVersions.entries("v1.0.0 2024-01-02T03:04:05Z\r\n\nv1.1.0").unwrap(),
        ["v1.0.0", "v1.1.0"]
    );
    assert_eq!(ListFormat::GoLatest.entries(r#"{"Version": "v1.0.0"}"#).unwrap(), ["v1.0.0"]);
    for format in [ListFormat::GoVersions, ListFormat::GoLatest] {
        assert!(format.entries("<html>").is_err());
    }
}

#[test]
fn learn_names_only_what_is_downloaded() {
    let seen = |request| observe(&Go, "go-http-client", request);
    assert_eq!(seen("GET /r/a.test/!b/@v/v1.0.0.zip"), Some(Observed::package(&["r"], "a.test/B")));
    assert_eq!(seen("GET /r/a.test/@v/list"), Some(Observed::Package { base_length: 1, name: None }));
    assert_eq!(seen("GET /r/sumdb/s.test/supported"), Some(Observed::Database("s.test".to_owned())));
    assert_eq!(seen("GET /tile/8/0/000"), Some(Observed::Download));
    assert_eq!(seen("GET /latest"), None);
    assert_eq!(observe(&Go, "curl", "GET /a.test/@v/list"), None);
}
