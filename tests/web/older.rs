//! `older`, with the real clients.

use super::packages::{CARGO, NODE_MODULES, NPM, PIP, cargo, publish};
use super::{Web, web};
use crate::support::{Lab, needs, needs_network};

const NEWEST: &str = "https://storage.test/npm/top/-/top-1.1.0.tgz";

#[test]
fn npm_gets_the_newest_versions_that_are_old_enough() {
    needs!("npm");
    let web = web!();
    publish(&web);
    let install = |wanted: &str| {
        format!(
            "rm -rf node_modules; npm install -s --no-save --no-package-lock {wanted} && {{ {NODE_MODULES}; }}"
        )
    };
    let week = format!("{NPM} older 7d");
    web.run(NPM, &install("top")).prints("base 1.0.0\nleaf 1.0.1\nmiddle 1.0.0\ntop 1.2.0\n");
    web.run(&week, &install("top"))
        .prints("base 1.0.0\nleaf 1.0.0\nmiddle 1.0.0\ntop 1.0.0\n")
        .says("allows only versions older than 7d");
    web.run(&week, &install("top@1.1.0")).exits(1);

    let undated = NEWEST.replace("1.1.0", "1.2.0");
    let get = format!("curl -s {NEWEST} {undated} https://storage.test/npm/top/latest");
    web.take_requests();
    web.run(&week, &get).shows("this one was published at").shows("gives this one no date");
    assert!(web.take_requests().iter().all(|seen| seen["target"] == "/npm/top"));
    assert_eq!(web.statuses(&format!("{NPM} older 12h"), &[NEWEST, &undated]), [200, 403]);
    // Another rule may let one package in early, and a lockfile what it pins.
    assert_eq!(web.statuses(&format!("{week}\n{NPM} packages \"top\""), &[NEWEST, &undated]), [200, 200]);
    web.run(NPM, "npm install -s top@1.1.0").exits(0);
    let locked = format!("{NPM} locked \"./package-lock.json\"");
    assert_eq!(web.statuses(&format!("{week}\n{locked}"), &[NEWEST, &undated]), [200, 403]);
    assert_eq!(web.statuses(&format!("{locked} older 7d"), &[NEWEST]), [403]);

    web.write("../../net/www/storage.test/npm/top/index.json", r#"{"versions": {"1.1.0": "#).unwrap();
    web.run(&week, &format!("curl -s -H 'Accept: application/json' https://storage.test/npm/top {NEWEST}"))
        .shows("failed outside the sandbox: its page of releases cannot be read")
        .shows("gave no date: its page of releases cannot be read");
}

#[test]
fn pip_and_uv_get_the_files_that_are_old_enough_also_after_a_redirect() {
    needs!("pip", "uv");
    let web = web!();
    publish(&web);
    let week = format!("{PIP} older 7d");
    let old = "leaf-1.0.0.dist-info\nmiddle-1.0.0.dist-info\ntop-1.0.0.dist-info\n";
    for client in ["pip install", "uv pip install --no-config"] {
        let install = format!("{client} -q --target ~/.t -i https://pypi.test/simple top && ls ~/.t");
        web.run(PIP, &install).shows("top-1.2.0");
        web.run(&week, &install).prints(old);
    }
    let wheel = "https://files.test/packages/top-1.1.0-py3-none-any.whl";
    assert_eq!([web.statuses(PIP, &[wheel]), web.statuses(&week, &[wheel])], [[200], [403]]);

    web.write("../../net/www/storage.test/simple/top.moved", "https://pypi.test/simple/top/").unwrap();
    let moved = "allow pip install \"https://storage.test/simple\" files \"https://pypi.test\" older 7d";
    let page = web.run(moved, "curl -sL https://storage.test/simple/top/").stdout;
    assert!(
        page.contains("<a href=\"https://files.test/packages/top-1.0.0-py3-none-any.whl#sha256="),
        "{page}"
    );
    assert_eq!(page.matches("<a ").count(), 1, "{page}");
}

#[test]
fn cargo_gets_the_versions_that_are_old_enough() {
    needs_network!();
    let web = Web::as_caller();
    publish(&web);
    let (grant, path) = cargo();
    web.host("echo \"top = { version = '1', registry = 'lab' }\" >> Cargo.toml");
    let fetch = format!("{path} rm -f Cargo.lock; cargo fetch -q && ls ~/.cargo/registry/cache/*");
    let week = format!("{grant}{CARGO} older 7d");
    web.run(&format!("{grant}{CARGO}"), &fetch).shows("top-1.2.0");
    web.run(&week, &format!("{path} cargo fetch -q")).exits(101);
    web.run(&week, &fetch)
        .prints("base-1.0.0.crate\nleaf-1.0.0.crate\nmiddle-1.0.0.crate\ntop-1.0.0.crate\n");
    assert_eq!(web.statuses(&week, &["https://files.test/crates/top/1.1.0/download"]), [403]);
}

#[test]
fn go_gets_the_versions_that_are_old_enough() {
    needs!("go");
    let web = web!();
    let go = super::go::go_project(&web);
    web.host(r#"cd ../../net/www/files.test/go/code.test/old; sed -i "s/2024-01-02/$(date -u +%F)/" @v/v1.1.0.info @latest"#);
    let rule = "allow go fetch \"https://files.test/go\"";
    let latest = format!("{go} go list -m code.test/old@latest");
    let week = format!("{rule} older 7d");
    web.run(rule, &latest).prints("code.test/old v1.1.0\n");
    web.run(&week, &latest).prints("code.test/old v1.0.0\n");
    web.run(&week, &format!("{go} go mod download code.test/old@v1.1.0")).exits(1).says("was published at");
}

#[test]
fn a_younger_age_is_a_widening_and_maven_has_no_dates() {
    let lab = Lab::new();
    let diff = |old: &str, new: &str| {
        lab.write("old.aee", format!("aee 1\n{NPM} {old}\n"))
            .and(lab.write("new.aee", format!("aee 1\n{NPM} {new}\n")))
            .unwrap();
        lab.try_host("aeepc check new.aee --within old.aee")
    };
    diff("older 7d", "older 14d").exits(0);
    diff("", "older 14d").exits(0);
    diff("older 7d", "older 1d").exits(1).says("newer versions");
    diff("older 7d", "").exits(1).says("newer versions");
    diff("packages \"a*\" transitive", "packages \"ab\" transitive").exits(0);
    diff("", "packages \"a\" transitive").exits(0);
    diff("packages \"a\"", "packages \"a\" transitive").exits(1).says("packages \"a\" transitive");
    diff("locked \"./package-lock.json\"", "packages \"a\" transitive").exits(1);
    lab.policy(&format!("{NPM}\n{NPM} older 7d"));
    lab.try_host("aeepc check --strict ../../policy.aee").exits(1).says("keeps nothing out");
    lab.refused("allow maven fetch \"https://files.test\" older 7d").says("does not say when");
    lab.refused(&format!("{NPM} transitive")).says("needs `packages`");
}
