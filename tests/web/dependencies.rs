//! Adding a dependency under a lockfile: one approval covers a package and what it needs.

use super::packages::{CARGO, NODE_MODULES, NPM, PIP, cargo, publish};
use super::{Web, web};
use crate::support::{Live, Run, needs, needs_network};

const ALL: &str = "base 1.0.0\nleaf 1.0.1\nmiddle 1.0.0\ntop 1.2.0\n";

/// Returns the rule that pins an npm project which has `base`.
fn locked_npm(web: &Web) -> String {
    publish(web);
    web.run(NPM, "npm install -s").exits(0);
    format!("{NPM} locked \"./package-lock.json\"")
}

/// Runs `add` under `rules`, and then with the one line that its denial offers. Returns those rules.
#[track_caller]
fn follow_the_hint(web: &Web, rules: &str, add: &str) -> String {
    let denied = web.run(rules, add);
    assert_ne!(denied.status, 0, "{denied:#?}");
    let rules = format!("{rules}\n{}", denied.offered_line());
    let added = web.run(&rules, add);
    assert!(added.status == 0 && !added.stderr.contains("denied"), "{rules}\n{added:#?}");
    rules
}

#[test]
fn one_line_adds_an_npm_package_and_the_next_run_has_it_pinned() {
    needs!("npm");
    let web = web!();
    let locked = locked_npm(&web);
    let rules = follow_the_hint(&web, &locked, "npm install -s top");
    assert!(rules.trim_end().ends_with("packages \"top\" transitive"), "{rules}");
    web.run(&locked, &format!("npm ci -s && {NODE_MODULES}")).prints(ALL);

    let page = |name| format!("-H 'Accept: application/json' https://storage.test/npm/{name}");
    let pages = ["leaf", "top", "middle", "leaf", "devtool", "evil"].map(page);
    let pages = Vec::from_iter(pages.iter().map(String::as_str));
    let alone = format!("{NPM} packages \"top\" transitive");
    assert_eq!(web.statuses(&alone, &pages), [403, 200, 200, 200, 403, 403]);
    let denying = format!("{alone}\ndeny npm install \"https://storage.test/npm\" packages \"middle\"");
    assert_eq!(web.statuses(&denying, &pages), [403, 200, 403, 403, 403, 403]);
    web.run(&alone, &format!("curl -si {}", page("top"))).shows("cache-control: no-cache");
    follow_the_hint(&web, &locked, "npm install -s bundler");
}

#[test]
fn a_lockfile_takes_only_what_was_approved() {
    needs!("npm");
    let web = web!();
    let locked = locked_npm(&web);
    let before = web.read("package-lock.json");
    web.run(NPM, "npm install -s top@1.1.0 && cp package-lock.json honest").exits(0);
    let save = |rules: &str, edit: &str| {
        web.write("package-lock.json", &before).unwrap();
        let approve = "curl -so /dev/null -H 'Accept: application/json' https://storage.test/npm";
        let script = format!(
            "for name in top middle leaf; do {approve}/$name; done; sed '{edit}' honest > new; mv new package-lock.json"
        );
        let run = web.run(&format!("{locked}\n{rules}"), &script);
        assert_eq!(run.status == 0, web.read("package-lock.json") != before, "{run:#?}");
        run
    };
    let approved = format!("{NPM} packages \"top\" transitive");
    save(&approved, "").exits(0);
    save(&approved, "s/leaf/evil/g").exits(1).says("it would pin \"evil\"");
    save(&approved, "s/1.0.1/1.0.1-loot/g").exits(1).says("1.0.1-loot");
    save(&approved, "s|leaf/-/|leaf/-/loot/|").exits(1).says("a URL that the registry's index does not give");
    let marked = r#"s|"node_modules/top": {|"node_modules/top/node_modules/evil": {"version": "1.0.0", "inBundle": true}, &|"#;
    save(&approved, marked).exits(1).says("it would pin \"evil\"");
    save(&approved, "3,$d").exits(1).says("the new text cannot be used");
    save(&format!("{approved} older 7d"), "").exits(1).says("was not approved");
    save(NPM, "").exits(1);
}

#[test]
fn one_answer_covers_a_package_and_what_it_needs() {
    needs!("npm");
    let web = web!();
    let locked = locked_npm(&web);
    let saved = ["package.json", "package-lock.json"].map(|file| (file, web.read(file)));
    let asking =
        format!("{locked}\nask npm install \"https://storage.test/npm\" packages \"*\" except \"base\"");
    for (rules, flags) in [(&locked, &["--name", "box", "--ask"][..]), (&asking, &["--name", "box"])] {
        web.host("rm -r node_modules");
        for (file, text) in &saved {
            web.write(file, text).unwrap();
        }
        let script = format!(
            "npm install -s top && {{ {NODE_MODULES}; }}; curl -s https://storage.test/npm/evil | grep -c rejected"
        );
        let mut live = Live::start(&mut web.shim(rules, flags, &script));
        web.host(&format!("aee-shim approve box {}", web.waiting()["id"]));
        let next = web.waiting();
        assert!(next["request"].as_str().unwrap().contains("evil"), "{next}");
        web.host(&format!("aee-shim reject box {}", next["id"]));
        live.finish().prints(&format!("{ALL}1\n"));
        assert!(web.read("package-lock.json").contains("leaf"));
    }
}

#[test]
fn one_line_adds_a_python_package_without_the_extras_of_what_it_needs() {
    needs!("uv", "pip");
    let web = web!();
    publish(&web);
    Run::quietly(web.run(PIP, "uv lock -q"));
    let locked = format!("{PIP} locked \"./uv.lock\"");
    let rules = follow_the_hint(&web, &locked, "uv add -q top");
    web.run(&locked, "rm -r .venv; uv sync -q --frozen && ls .venv/lib/*/site-packages").shows("leaf-1.0.1");
    let pip =
        |wanted| format!("pip install -q --retries 0 --target ~/.t -i https://pypi.test/simple {wanted}");
    web.run(&rules, &pip("top 'middle[test]'")).exits(1).says("packages \"devtool\"");
    web.run(&rules.replace("\"top\"", "\"middle\""), &pip("'middle[test]'")).exits(0);
}

#[test]
fn one_line_adds_a_crate() {
    needs_network!();
    let web = Web::as_caller();
    publish(&web);
    let (grant, path) = cargo();
    let fetch = format!("{path} cargo fetch -q");
    web.run(&format!("{grant}{CARGO}"), &fetch).exits(0);
    web.host("echo \"top = { version = '1', registry = 'lab' }\" >> Cargo.toml");
    let locked = format!("{grant}{CARGO} locked \"./Cargo.lock\"");
    follow_the_hint(&web, &locked, &fetch);
    web.run(&locked, &format!("{fetch} --locked && ls ~/.cargo/registry/cache/*")).shows("leaf-1.0.1");

    // Cargo reads the page of `base` for the lockfile, before it learns that `newer` needs another version.
    web.host("sed -i '/^top/d' Cargo.toml");
    web.run(&format!("{grant}{CARGO}"), &fetch).exits(0);
    assert!(!web.read("Cargo.lock").contains("leaf"));
    web.host("echo \"newer = { version = '1', registry = 'lab' }\" >> Cargo.toml");
    let excepting = format!("{locked}\n{CARGO} packages \"newer\" except \"base\" transitive");
    web.run(&excepting, &fetch).exits(101).says("denied");
    follow_the_hint(&web, &locked, &fetch);
    assert!(web.read("Cargo.lock").contains("leaf"));
}

#[test]
fn one_line_adds_a_go_module() {
    needs!("go");
    let web = web!();
    let go = super::go::go_project(&web);
    web.write("go.sum", "").unwrap();
    let locked =
        "allow go fetch \"https://files.test/go\" files \"https://storage.test\" locked \"./go.sum\"";
    follow_the_hint(&web, locked, &format!("{go} GOPROXY=${{GOPROXY%,*}} go get code.test/Acme/kit/pkg"));
    web.run(locked, &format!("{go} go mod download && go list -m all")).shows("code.test/old v1.1.0");
}

#[test]
fn one_line_adds_a_maven_artifact() {
    needs!("mvn");
    let web = web!();
    super::maven::maven_repository(&web);
    web.write("pom.xml", super::maven::POM).unwrap();
    let own = "allow maven fetch \"https://files.test/maven2\" packages \"org.codehaus.plexus:plexus-utils\"";
    follow_the_hint(&web, own, super::maven::VALIDATE);
}
