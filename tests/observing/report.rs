//! `aee-shim report`, on the logs of real sandboxes and of earlier releases.

use serde_json::{Value, json};

use crate::support::{Lab, Live, WORK, eventually, get, needs, needs_network};

const CHAINED: &str = include_str!("../stored/audit-chained.jsonl");
const UNCHAINED: &str = include_str!("../stored/audit-unchained.jsonl");
/// Bash reads this as a name with markup, terminal controls and direction marks in it.
const HOSTILE: &str = r"$'<img src=x onerror=alert(1)>\e[2J\xc2\x9b\n\xe2\x80\xae\xe2\x80\x8f'";
const HOSTILE_CHARACTERS: [char; 4] = ['\u{1b}', '\u{9b}', '\u{202e}', '\u{200f}'];

fn column(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

#[test]
fn a_named_run_is_reported_with_what_left_and_what_was_denied() {
    needs_network!();
    let lab = Lab::new().networked();
    let rules = format!("{WORK}allow http GET \"http://api.test/*\"\ndeny connect \"other.test:80\"");
    let script = format!("{}; {1}; {1}; exit 3", get("api.test"), get("other.test"));
    lab.shell_with(&rules, &["--name", "box"], &script).exits(3);
    // A sandbox could leave a file with its own name, to pass for its log.
    lab.write("box", CHAINED).unwrap();
    let report = lab.json("report box");
    assert_eq!([&report["run"]["exit_code"], &report["chain"]["state"]], [&json!(3), &json!("holds")]);
    assert_eq!(column(&report["destinations"], "address"), ["api.test:80"]);
    assert_eq!(report["destinations"][0]["requests"], 1);
    let text = lab.host("aee-shim report box");
    assert!(text.contains("2×  connect \"other.test:80\" by policy.aee:5"), "{text}");
    assert_eq!(lab.json("report ./box")["run"]["exit_code"], 137);
    lab.try_host("aee-shim report nobody").exits(2).says("there is no file nobody");
}

#[test]
fn hostile_names_and_arguments_stay_text() {
    let lab = Lab::new();
    let rules = format!("{WORK}deny write \"./*.sh\"");
    lab.policy(&rules);
    let inside = r#"'touch "$1.txt" "$1.sh" 2>&-; /bin/echo "$1" >/dev/null'"#;
    lab.host(&format!(
        "aee-shim run -p ../../policy.aee --audit ../log -- bash -c {inside} - {HOSTILE} 2>/dev/null"
    ));
    let text = lab.host("aee-shim report ../log --html ../page.html");
    let page = lab.read("../page.html");
    for shown in [&text, &page] {
        assert!(shown.contains(r"\u{1b}[2J\u{9b}\n\u{202e}\u{200f}.sh"), "{shown}");
        assert!(!shown.contains(HOSTILE_CHARACTERS), "{shown}");
    }
    assert!(page.contains("&lt;img src=x") && !page.contains("<img"), "{page}");
    assert!(!lab.host("aee-shim report ../log --format json").contains(['\u{1b}', '\u{9b}', '\u{202e}']));
}

#[test]
fn the_page_replaces_neither_the_log_nor_what_a_link_leads_to() {
    let lab = Lab::new().file("log", CHAINED).file("../kept", "kept");
    lab.try_host("aee-shim report log --html ./log").exits(2).says("is the log itself");
    lab.try_host("ln -s ../kept page; aee-shim report log --html page").exits(2).says("is a link");
    assert_eq!([lab.read("log"), lab.read("../kept")], [CHAINED, "kept"]);
    assert_eq!(lab.host("rm page; aee-shim report log --html page >/dev/null; stat -c %a page"), "600\n");
    assert_eq!(lab.host("aee-shim report log --html -"), lab.read("page"));
}

#[test]
fn stored_logs_open_and_say_what_they_lack() {
    let lab = Lab::new().file("chained", CHAINED).file("unchained", &UNCHAINED.repeat(2));
    let report = lab.json("report chained");
    assert_eq!(column(&report["approvals"], "answer"), ["rejected", "approved"]);
    assert_eq!(column(&report["orders"], "order"), ["Pause", "Resume", "Reload", "Kill"]);
    assert_eq!(column(&report["gaps"], "kind"), ["earlier_release"]);
    assert_eq!(column(&report["other_runs"], "id"), ["bc2a789098d8368d"]);
    let first = lab.json("report chained --run bc2a");
    assert_eq!(column(&first["denials"], "rule"), ["default", "default", "std.protect:46"]);
    assert_eq!(first["files"], json!([]), "a denied write is no change");
    lab.try_host("aee-shim report chained --run ff").exits(2).says("no such run");

    let report = lab.json("report unchained");
    assert_eq!([&report["run"]["id"], &report["chain"]["state"]], ["old-2", "absent"]);
    assert_eq!(column(&report["denials"], "count"), [1]);
}

#[test]
fn a_log_gives_the_same_report_however_it_was_saved() {
    needs!("iconv");
    let lab = Lab::new().file("log", CHAINED);
    let report = |script: &str| {
        let mut report: Value = serde_json::from_str(&lab.host(&format!("{script} --format json"))).unwrap();
        report["log"].take();
        report
    };
    let expected = report("aee-shim report log");
    for script in [
        r"(printf '\357\273\277'; sed 's/$/\r/' log; echo) > saved; aee-shim report saved",
        "head -c -1 log > saved; aee-shim report saved",
        "gzip -k log; aee-shim report log.gz",
        "cat log | aee-shim report -",
        "aee-shim report <(cat log)",
        "head -9 log > older; tail -n +10 log > newer; aee-shim report older newer",
    ] {
        assert_eq!(report(script), expected, "{script}");
    }
    for (edit, gaps) in [
        ("head -c -9", &["no_exit", "torn_line"][..]),
        ("sed '7i junk'", &["unreadable"]),
        ("sed 15d", &["missing"]),
        ("sed s/137/0/", &[]),
    ] {
        let damaged = report(&format!("{edit} log > saved; aee-shim report saved"));
        assert_eq!(damaged["chain"]["state"], "broken", "{edit}");
        assert_eq!(&column(&damaged["gaps"], "kind")[1..], gaps, "{edit}");
        assert_eq!(damaged["denials"], expected["denials"], "{edit}");
    }
    for (make, message) in
        [("iconv -t UTF-16 log", "in UTF-8"), ("cat log.gz", "ends in .gz"), (":", "is empty")]
    {
        lab.try_host(&format!("{make} > saved; aee-shim report saved")).exits(2).says(message);
    }
    assert_eq!(lab.host("aee-shim log --verify saved 2>&1; echo $?"), "saved: it has no records\n1\n");
    lab.try_host("head -c 900 log.gz > cut.gz; aee-shim report cut.gz").exits(2).says("cannot read cut.gz");
}

#[test]
fn a_run_is_reported_with_its_programs_files_responses_and_approver() {
    needs_network!();
    let lab = Lab::new().networked().file("edited", "a\n").file("moved", "").file("removed", "");
    let rules = format!("{WORK}ask http GET \"http://api.test/*\"");
    let script = format!(
        "echo started; sed -i s/a/b/ edited; mv moved there; touch brief {HOSTILE}; rm brief removed; sh -c '/bin/false; exit 4'; {}; true",
        get("api.test")
    );
    let mut live =
        Live::start(&mut lab.shim(&rules, &["--name", "box", "--audit", "../log"], &["bash", "-c", &script]));
    lab.waiting();
    assert_eq!(column(&lab.json("report box")["gaps"], "kind"), ["no_exit", "untraced"]);
    lab.host("aee-shim approve box 1");
    live.finish().exits(0);

    let report = lab.json("report box");
    assert_eq!(column(&report["gaps"], "kind"), ["untraced"]);
    assert_eq!(report["chain"]["signed"], true, "{report:#}");
    assert_eq!(column(&report["files"], "change"), ["created", "written", "deleted", "renamed"]);
    assert_eq!(column(&report["files"], "path")[1..], ["edited", "removed", "there"]);
    assert_eq!(report["temporary_files"], 1);
    let programs = report["programs"].as_array().unwrap();
    let failed = programs.iter().find(|program| program["name"] == "false").unwrap();
    let parent = &programs[failed["parent"].as_u64().unwrap() as usize];
    assert_eq!([&failed["exit_code"], &parent["exit_code"]], [1, 4]);
    assert_eq!(report["destinations"][0]["statuses"], json!({ "200": 1 }));
    assert!(report["approvals"][0]["by"]["program"].as_str().unwrap().ends_with("aee-shim"));
    for shown in ["", "--html -"].map(|flags| lab.host(&format!("aee-shim report box {flags}"))) {
        assert!(
            shown.contains(r"\u{1b}[2J\u{9b}\n\u{202e}\u{200f}") && !shown.contains(HOSTILE_CHARACTERS),
            "{shown}"
        );
    }
}

#[test]
fn a_log_that_someone_else_signed_needs_their_key() {
    let lab = Lab::new()
        .file("log", include_str!("../stored/audit-signed.jsonl"))
        .file("key", include_str!("../stored/audit-signed.pub"));
    assert!(lab.host("aee-shim report log").contains("which is not your key"));
    assert_eq!(lab.json("report log --key key")["chain"]["signed"], true);
}

#[test]
fn a_started_sandbox_is_reported_with_what_outlasts_its_rollback() {
    let lab = Lab::new().file("base", "").file("../notes", "");
    let rules = format!("{WORK}allow write \"~/notes\"\ncache \"~/.tool\"");
    let sandbox = lab.start("box", &rules, &["--copy-on-write"]);
    sandbox.exec("echo >> base").exits(0);
    lab.host("aee-shim snapshot box one");
    sandbox.exec("rm base; touch undone ~/notes ~/.tool/kept ~/own").exits(0);
    lab.host("aee-shim rollback box one");
    sandbox.exec("touch later").exits(0);
    drop(sandbox);
    eventually("the exit's record", || lab.json("report box")["run"]["exit_code"].is_number());

    let report = lab.json("report box");
    assert_eq!(column(&report["files"], "area"), ["workspace", "workspace", "host", "cache", "private"]);
    assert_eq!(column(&report["files"], "path")[..2], ["base", "later"]);
    assert_eq!([&report["files"][0]["change"], &report["undone_changes"]], [&json!("changed"), &json!(2)]);
    let text = lab.host("aee-shim report box");
    assert!(text.contains("untouched until `aee-shim apply box`"), "{text}");
    assert!(text.contains("exec       bash -c 'touch later'") && !text.contains("asked for"), "{text}");
    let log = lab.host("aee-shim log box");
    assert!(log.contains("sandbox \"box\" started, and") && log.contains("sandbox \"box\" ended"), "{log}");
}

#[test]
fn a_traced_run_lacks_nothing_and_its_private_files_are_told_apart_in_either_mode() {
    for mode in ["namespaces", "landlock"] {
        let lab = Lab::new();
        let flags = ["--trace", "--isolation", mode, "--audit", "../log"];
        lab.shell_with(WORK, &flags, "touch a /tmp/b ~/.c").exits(0);
        let report = lab.json("report ../log");
        assert_eq!(report["gaps"], json!([]));
        assert_eq!(column(&report["files"], "area"), ["workspace", "private", "private"], "{mode}");
    }
}
