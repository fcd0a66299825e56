//! What `aeepc` makes of labels. `web::labels` runs them.

use crate::support::{AGENT, Lab};

const GRANTS: &str = r#"secret key = env "KEY"
allow model "https://models.example/v1" with key
allow http GET "https://docs.example/guide/**"
"#;
const LABEL: &str = "label private on read \"./customers\"\n";
const CLOSE: &str = "deny http ANY \"https://docs.example/**\" after private\n";

fn policies(files: &[(&str, &str)]) -> Lab {
    files
        .iter()
        .fold(Lab::new(), |lab, (name, rules)| lab.file(name, &format!("aee 1\n{AGENT}{GRANTS}{rules}")))
}

fn json(lab: &Lab, script: &str) -> serde_json::Value {
    serde_json::from_str(&lab.host(script)).unwrap()
}

#[test]
fn explain_and_expect_follow_labels() {
    let expects = "expect allow http GET \"https://docs.example/guide/a\"\nexpect deny http GET \"https://docs.example/guide/a\"\n  after private\n";
    let lab =
        policies(&[("a.aee", &format!("{LABEL}{CLOSE}{expects}")), ("b.aee", &format!("{LABEL}{expects}"))]);
    lab.host("aeepc check --strict a.aee && aeepc fmt --check a.aee");
    lab.try_host("aeepc check b.aee").exits(1).says("guide/a\" after private is");
    assert_eq!(lab.verdict("a.aee", "http GET \"https://docs.example/guide/a\" after private"), "deny");
    let read = json(&lab, "aeepc explain --format json a.aee 'read \"./customers/a\"'");
    assert_eq!([&read["verdict"], &read["gains"][0]["label"]], ["allow", "private"]);
    lab.try_host("aeepc explain a.aee 'listen 1 after privat'").exits(2).says("did you mean `private`?");
}

#[test]
fn a_mistake_is_named() {
    let many = String::from_iter((0..9).map(|number| format!("label l{number} on read \"./a\"\n")));
    for (rule, help) in [
        ("allow listen 1 after private", "only `deny`, `ask` and `expect` take it"),
        ("deny env \"A\" after private", "fixed at the launch"),
        ("deny socket \"./a\" after private", "fixed at the launch"),
        ("label a on write \"./a\"", "a label comes from `read`"),
        ("label a on read \"./a\" after private", "only `deny`"),
        ("label a read \"./a\"", "expected `on`"),
        ("label on read \"./a\"", "no keyword"),
        (&many, "at most 8 labels"),
    ] {
        policies(&[("a.aee", &format!("{LABEL}{rule}\n"))]).try_host("aeepc check a.aee").exits(1).says(help);
    }
}

#[test]
fn a_widening_comes_with_the_steps_that_reach_it() {
    let closed = format!("{LABEL}{CLOSE}");
    let lab = policies(&[
        ("old.aee", &closed),
        ("renamed.aee", &closed.replace("private", "secret")),
        ("unread.aee", "deny read \"./customers\"\n"),
        ("narrowed.aee", &closed.replace("./customers", "./customers/vip")),
    ]);
    lab.host("aeepc diff old.aee renamed.aee && aeepc check --within old.aee unread.aee");
    lab.try_host("aeepc diff old.aee narrowed.aee").exits(1).shows("    after read \"./customers");
    lab.try_host("aee-shim run -p narrowed.aee --within old.aee -- true").exits(125).says("docs.example");
}

#[test]
fn the_check_of_private_sources_prints_the_order_and_needs_the_provider_accepted() {
    let late = format!(
        "{LABEL}label web on http GET \"https://docs.example/**\"\n{}",
        CLOSE.replace("private", "private, web")
    );
    let lab = policies(&[("fixed.aee", ""), ("closed.aee", &format!("{LABEL}{CLOSE}")), ("both.aee", &late)]);
    let check = |words: &str| lab.try_host(&format!("aeepc check {words}"));
    check("fixed.aee --private 'read \"./customers\"' --accept models.example")
        .exits(1)
        .says("1. read \"./customers\"")
        .says("2. http GET \"https://docs.example/guide");
    check("closed.aee --private private").exits(1).says("--accept models.example");
    for file in ["closed.aee", "both.aee"] {
        check(&format!("{file} --private private --accept models.example")).exits(0);
    }
    check("closed.aee --private 'read \"./keys\"' --accept models.example").exits(1);
    check("closed.aee --private private --private 'read \"/nowhere\"' --accept models.example")
        .says("no allowed request reads what --private read \"/nowhere\" names");
    check("closed.aee --private privat").exits(2).says("there is no label `privat`");

    let exposure = json(&lab, "aeepc exposure --format json closed.aee");
    let reaches = |channels: &serde_json::Value| {
        ["models.example", "docs.example"].map(|host| channels.to_string().contains(host))
    };
    assert_eq!(
        [reaches(&exposure["channels"]), reaches(&exposure["labels"][0]["channels"])],
        [[true, true], [true, false]]
    );
}

#[test]
fn a_container_has_from_the_start_what_a_label_would_close() {
    let lab = policies(&[("a.aee", &format!("{LABEL}deny write \"./public\" after private\n"))])
        .file("public/a", "");
    let run = lab.try_host("aeepc export --to oci a.aee");
    run.exits(0).says("it applies from the start").shows("/public\"");
}
