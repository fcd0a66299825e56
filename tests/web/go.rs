//! `go fetch`, with the real `go` against a static proxy and a signed checksum database.

use super::registries::carries_nothing;
use super::{Web, web};
use crate::support::{Lab, needs};

const GO: &str = "allow go fetch \"https://files.test/go\"";
const NAMED: &str = "packages \"code.test/Acme/kit\", \"code.test/old\", \"code.test/untagged\"";
const GET: &str = "go get code.test/Acme/kit/pkg";
/// This loads every package that a build needs, and compiles none.
const LIST: &str =
    "go list -deps -f '{{with .Module}}{{.Path}} {{.Version}}{{end}}' . | grep code.test | sort";
const MODULES: &str = "code.test/Acme/kit v1.0.0\ncode.test/old v1.1.0\ncode.test/untagged v0.0.0-20240102030405-0123456789ab\n";

/// Makes the proxy and a project with no requirement yet. Returns the line that points `go` at the proxy.
pub fn go_project(web: &Web) -> String {
    web.write("../../net/go_proxy.py", include_str!("go_proxy.py")).unwrap();
    let database = web.host("cd ../../net/www && python3 ../go_proxy.py");
    web.write("app.go", "package app\nimport _ \"code.test/Acme/kit/pkg\"\n").unwrap();
    forget_requirements(web);
    format!("export GOPROXY=https://files.test/go,direct GOSUMDB={} GOFLAGS=-modcacherw;", database.trim())
}

fn forget_requirements(web: &Web) {
    web.host("rm -f go.sum; printf 'module app\\ngo 1.16\\n' > go.mod");
}

#[test]
fn go_gets_what_is_allowed_and_checks_it_with_the_database() {
    needs!("go");
    let web = web!();
    let go = go_project(&web);
    let get = format!("{go} {GET} && {LIST}");
    let run = web.run(GO, &get);
    assert!(!run.prints(MODULES).stderr.contains("denied"), "{run:#?}");
    let seen = web.take_text();
    assert!(
        seen.contains("/go/sumdb/storage.test/tile/8/0/000") && seen.contains("/%21acme/kit/@v/v1.0.0.zip")
    );

    // The lockfile has only the go.mod of one version of `old`.
    let locked = format!("{GO} locked \"./go.sum\"");
    assert_eq!(web.read("go.sum").matches("code.test/old v1.0.0").count(), 1);
    web.run(&locked, &format!("{go} go mod download && {LIST}")).prints(MODULES);
    web.run(&locked, &format!("{go} go get code.test/evil/pkg"))
        .exits(1)
        .says("packages \"code.test/evil/pkg\" transitive");
    web.expect(
        &locked,
        &[
            (200, "https://files.test/go/code.test/old/@v/v1.0.0.mod"),
            (404, "https://files.test/go/code.test/old/@v/v1.0.0.zip"),
            (200, "-I https://files.test/go/code.test/old/@v/v1.1.0.zip"),
            (404, "'https://files.test/go/code.test/!acme/kit/@v/v1.1.0-rc.1.mod'"),
            (404, "https://files.test/go/sumdb/storage.test/tile/8/0/000"),
        ],
    );

    // Under `packages`, `go get` goes past the paths that are no module, and the database must be named.
    forget_requirements(&web);
    let named = format!("{GO} files \"https://storage.test\" {NAMED}");
    let run = web.run(&named, &get);
    assert!(!run.prints(MODULES).stderr.contains("packages \"code.test/Acme\""), "{run:#?}");
    forget_requirements(&web);
    web.run(&format!("{GO} {NAMED}"), &get).exits(1).says("files \"https://storage.test\"");

    // Where the proxy lacks the database, `go` turns to the database's own host.
    web.host("rm -r ../../net/www/files.test/go/sumdb");
    web.run(GO, &get).exits(1).says("give that rule files \"https://storage.test\"");
    web.take_requests();
    web.run(&named, &format!("{get} && go get code.test/Acme/kit@v1.1.0-rc.1")).exits(0).prints(MODULES);
    assert!(web.take_requests().iter().any(|seen| seen["target"] == "/tile/8/0/000"));
}

#[test]
fn a_module_proxy_is_sent_no_free_text() {
    let web = web!();
    go_project(&web);
    web.write("go.sum", "code.test/old v1.1.0 h1:a=\n").unwrap();
    let anywhere = [
        "-A LOOT -H 'Range: LOOT' https://files.test/go/code.test/old/@v/list",
        "https://files.test/go/code.test/old/@latest?LOOT",
        "https://files.test/go/code.test/old/@v/v1.0.0-LOOT.zip",
        "https://files.test/go/code.test/old/@v/v1.0.0-LOOT.0.20240102030405-0123456789ab.mod",
        "https://files.test/go/code.test/old/@v/branch-LOOT.info",
        "https://files.test/go/code.test/old/@v/v1.1.0.LOOT",
        "https://files.test/go/sumdb/storage.test/lookup/code.test/old@v1.0.0-LOOT",
        "https://files.test/go/sumdb/storage.test/tile/8/0/LOOT",
        "https://storage.test/tile/8/0/000.p/LOOT",
        "-X PUT -d LOOT https://files.test/go/code.test/old/@v/v1.1.0.zip",
    ];
    let rule = format!("{GO} files \"https://storage.test\"");
    carries_nothing(&web, &rule, &anywhere);
    let names = [
        "https://files.test/go/code.test/old/LOOT/@v/list",
        "https://files.test/go/sumdb/LOOT.test/supported",
        "https://storage.test/lookup/code.test/LOOT@v1.0.0",
    ];
    let numbers = [
        "https://files.test/go/code.test/old/@v/v7.7.7.mod",
        "https://files.test/go/code.test/old/@v/7777777.info",
        "https://files.test/go/code.test/old/@v/v0.0.0-20240102030405-777777777777.zip",
    ];
    web.statuses(&rule, &numbers);
    assert_eq!(web.take_requests().len(), numbers.len(), "control");
    for narrowing in [NAMED, "locked \"./go.sum\""] {
        let rule = format!("{rule} {narrowing}");
        carries_nothing(&web, &rule, &[&anywhere[..], &names].concat());
        web.statuses(&rule, &numbers);
        assert!(web.take_requests().iter().all(|seen| !seen["target"].to_string().contains('7')));
    }

    let wide = "allow http GET \"https://files.test/**\"\ndeny go fetch \"https://files.test/go\" packages \"code.test/Acme/*\"";
    web.expect(
        wide,
        &[
            (200, "https://files.test/go/code.test/old/@v/list"),
            (404, "'https://files.test/go/code.test/!acme/kit/@v/list'"),
            (404, "https://files.test/go/code.test/Acme/kit/@v/v1.0.0.zip"),
        ],
    );

    web.write("../../net/www/files.test/go/code.test/old/@v/list", "<html>Sign in</html>").unwrap();
    web.run(&format!("{GO} {NAMED}"), "curl -s https://files.test/go/code.test/old/@v/v1.1.0.zip")
        .shows("list: it is not a list of versions");
    assert!(!web.take_text().contains(".zip"));
}

#[test]
fn a_go_sum_that_cannot_be_read_stops_the_launch() {
    let lab = Lab::new().file("go.sum", "code.test/a v1.0.0 h1:a=\ncode.test/a v1.0.0\n");
    let refused = lab.refused(&format!("{GO} locked \"./go.sum\""));
    refused.says("cannot use the lockfile \"./go.sum\"").says("line 2 is not MODULE VERSION HASH");
}

#[test]
fn exposure_says_what_each_rule_carries_and_who_gets_it() {
    let lab = Lab::new();
    let exposure = |rule: &str| {
        lab.write("policy.aee", format!("aee 1\n{rule}\n")).unwrap();
        let is_open = lab.try_host("aeepc check --strict policy.aee").status != 0;
        (is_open, lab.try_host("aeepc exposure policy.aee").stdout)
    };
    for narrowing in ["", "packages \"code.*\"", "packages \"code.test/a\", \"*/b\""] {
        let (is_open, text) = exposure(&format!("{GO} {narrowing}"));
        assert!(is_open && text.contains("the host in a module's path"), "{text}");
    }
    let database = "files \"https://storage.test\"";
    for (narrowing, has_tiles) in [
        (NAMED.to_owned(), false),
        ("packages \"code.test/*\"".to_owned(), false),
        (format!("{database} {NAMED}"), true),
        (format!("{database} locked \"./go.sum\""), false),
    ] {
        let (is_open, text) = exposure(&format!("{GO} {narrowing}"));
        assert_eq!((is_open, text.contains("checksum tile")), (false, has_tiles), "{text}");
    }
    lab.refused(&format!("{GO} packages \"code.test/...\"")).says("every module under that prefix");
}
