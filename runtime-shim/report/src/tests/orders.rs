//! A started sandbox, and what was asked of it over the control socket.

use serde_json::json;

use super::{Log, assert_has};

fn ask(log: &mut Log, request: &str) {
    log.control("Exec", "", json!({ "request": request, "by": { "user": "ana" } }));
}

#[test]
fn an_exec_and_its_program_share_a_line() {
    let mut log = Log::started(json!({}));
    for request in [r#"exec "absent""#, r#"exec "make""#, r#"exec "./job""#, r#"write "./a""#] {
        ask(&mut log, request);
    }
    log.start(1, 0, "make all").start(2, 0, "/bin/sh ./job").start(3, 2, "absent");
    let report = log.report();
    let expected = [
        "started, and waits for commands",
        r#"exec "absent" was asked for, by ana"#,
        r#"write "./a" was asked for, by ana"#,
        "make all",
        "/bin/sh ./job",
        "absent",
    ];
    assert_eq!(Vec::from_iter(report.timeline.iter().map(|moment| &moment.text)), expected);
    assert_has(&report.text(), &["exec       make all", "started to take those of exec"]);
}

#[test]
fn a_file_that_was_copied_out_has_left_unless_it_was_denied() {
    let mut log = Log::started(json!({}));
    for request in [r#"read "./a""#, r#"read "./.env""#, r#"read "./a""#, r#"write "./b""#] {
        ask(&mut log, request);
    }
    ask(log.deny(r#"read "./.env""#, "p.aee:2"), r#"read "./.env""#);
    let report = log.report();
    assert_eq!(report.copied_out.len(), 1);
    assert_has(&report.text(), &["What left, for where\n  Files asked for", "./a  by ana, 2 times"]);
    assert_has(&report.page(), &["by ana, 2 times"]);
    log.control("Exec", "", json!({ "request": r#"read "./.env""#, "policy_hash": "reloaded" }));
    assert_eq!(log.report().copied_out[1].path, "./.env");
}

#[test]
fn a_timeout_is_no_denial() {
    let mut log = Log::started(json!({}));
    log.control("Restrain", "sleep was ended", json!({}));
    assert_has(&log.report().text(), &["Denials     0", "restrain   sleep was ended"]);
    log.add((1007, 99, 2), json!({ "activity_name": "Restrain" }), json!({ "request": "limit time 1s" }));
    assert_eq!(log.report().denial_count(), 1);
}

#[test]
fn only_a_traced_run_has_every_denied_read() {
    let says =
        |traced| Log::started(json!({ "traced": traced })).report().text().contains("only under --trace");
    assert!(says(false) && !says(true));
}
