//! The text and the page stay text, and stay small, whatever the log holds.

use serde_json::json;

use super::{Log, assert_has};
use crate::words;

#[test]
fn text_from_the_sandbox_stays_text() {
    let evil = "<img/src=x>\"'</title>\u{1b}[2J\u{9b}\n\u{202e}\u{200f}\u{e0041}https://evil.test";
    let mut log = Log::launched();
    log.launch(evil, evil).start(1, 0, evil).start(2, 1, evil).end(2, 1).deny(evil, evil);
    log.files(&format!("create {evil}; rename a{evil} b{evil}"));
    let pushed = json!([{ "ref": evil, "old": evil, "new": evil }]);
    log.request(evil, 200, json!({ "model": evil, "tool_calls": [evil], "secret": evil, "pushed": pushed }));
    let by = json!({ "request": evil, "rule": evil, "by": { "user": evil, "program": evil } });
    log.control("Approve", evil, by.clone()).control(evil, evil, by);
    log.add((1007, 2, 3), json!({ "message": evil }), json!({}));
    let (text, page) = (log.report().text(), log.report().page());
    let body = page.split_once("<body>").unwrap().1;
    for shown in [&text, body] {
        assert_has(shown, &[r"\u{1b}[2J\u{9b}\n\u{202e}\u{200f}\u{e0041}"]);
    }
    for shown in [&text, &page] {
        assert!(!shown.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\u{200f}', '\u{e0041}']));
    }
    assert_has(&page, &["&lt;img/src=x&gt;", "default-src 'none'; style-src 'sha256-"]);
    assert_eq!(page.matches("</title>").count(), 1);
    assert!(!page.contains("<img") && !page.contains("<script") && !page.contains("url("));
    assert_eq!(page.matches("href=").count(), page.matches("href=\"#").count());
    for tag in body.split('<').skip(1) {
        assert!(!tag.split_once('>').unwrap().0.contains("evil"), "{tag}");
    }
}

#[test]
fn the_tree_shows_who_started_what_and_how_it_ended() {
    let mut log = Log::launched();
    log.start(1, 0, "sh")
        .start(2, 1, "make all")
        .start(3, 2, "cc a.c")
        .end(3, 1)
        .end(2, 2)
        .start(4, 1, "env");
    let replacement = json!({ "pid": 4, "uid": "5", "cmd_line": "node", "parent_process": { "uid": "4" } });
    log.add((1007, 1, 3), json!({ "process": replacement }), json!({ "kind": "program" })).end(5, 0);
    let tree = "
  sh  [no exit recorded]
  ├ make all  [exit 2, 300 ms]
  │ └ cc a.c  [exit 1, 100 ms]
  └ env  [replaced by exec]
    └ node  [exit 0, 100 ms]
";
    assert_has(&log.report().text(), &[tree]);
}

#[test]
fn parents_that_form_a_cycle_lose_no_program() {
    let text = Log::launched().start(1, 2, "a").start(2, 1, "b").start(3, 3, "c").report().text();
    assert_has(
        &text,
        &["\n  a  [no exit recorded]\n  └ b  [no exit recorded]\n  c  [", "the parent of 2 programs"],
    );
}

#[test]
fn a_chain_of_100_000_programs_is_folded() {
    let mut log = Log::launched();
    for uid in 1..=100_000 {
        log.start(uid, uid - 1, "sh");
    }
    let report = log.report();
    for shown in [report.text(), report.page()] {
        assert_has(&shown, &["99,986 more programs, 99,986 levels deep: sh ×99,986"]);
        assert!(shown.len() < 50_000);
    }
}

#[test]
fn a_flood_of_everything_hides_neither_a_failure_nor_a_push() {
    let mut log = Log::launched();
    for number in 1..=3000 {
        let is_special = number == 2000;
        log.start(number, 0, &format!("cc {number}")).end(number, is_special.into());
        log.deny(&format!("connect {number}"), "default").files(&format!("create f{number}"));
        log.request(&format!("h{number}.test"), 200, json!({ "model": format!("m{number}") }));
        if is_special {
            log.request("forge.test", 200, json!({ "pushed": [{ "ref": "main", "old": "a", "new": "b" }] }));
        }
    }
    let report = log.exit(0).report();
    let (text, page) = (report.text(), report.page());
    for shown in [&text, &page] {
        assert_has(
            shown,
            &["cc 2000", "main a..b to forge.test:443", "ended with status 0", "more programs: cc"],
        );
    }
    assert_has(&text, &["… and 2,985 more", "the rest: 2,961 created"]);
    assert!(text.lines().count() < 200 && page.len() < 1 << 20, "{} {}", text.lines().count(), page.len());
}

#[test]
fn extreme_numbers_and_times_do_no_harm() {
    let huge = json!({ "tokens": { "input": u64::MAX, "output": u64::MAX } });
    let mut log = Log::launched();
    log.request("a", 200, huge.clone()).request("a", 200, huge).deny("a", "b");
    log.lines[1] = log.lines[1].replace("1800000000100", &u64::MAX.to_string());
    log.lines[2] = log.lines[2].replace("1800000000200", "0");
    let report = log.report();
    for shown in [report.text(), report.page()] {
        assert_has(&shown, &["18,446,744,073,709,551,615 in"]);
    }
}

#[test]
fn long_text_keeps_both_of_its_ends() {
    assert_eq!(words::clip("éééééabcdefgh", 9), "ééééé…fgh");
    assert_eq!(words::clip("ééééé", 5), "ééééé");
}

#[test]
fn a_long_timeline_is_divided_at_the_programs_that_the_command_started() {
    let mut log = Log::launched();
    log.start(1, 0, "sh");
    for (uid, command) in [(100, "make"), (200, "make test")] {
        log.start(uid, 1, command);
        for child in 1..=30 {
            log.start(uid + child, uid, "cc");
        }
    }
    let expected =
        "program    make\n   0:00.3  …          cc  [30 programs]\n   0:03.3  program    make test\n";
    assert_has(&log.report().text(), &[expected]);
}

#[test]
fn an_agents_housekeeping_hides_none_of_its_shell_commands() {
    let mut log = Log::launched();
    log.start(1, 0, "agent");
    for uid in 100..200 {
        log.start(uid, 1, "git -c a=b status").end(uid, (uid % 2 == 0).into());
    }
    let preamble = "true && ".repeat(100);
    log.start(2, 1, &format!(r"/bin/bash -l -c '{preamble}eval '\''rm old'\'' && {}'", "p".repeat(60)));
    log.start(3, 1, "patch").start(4, 1, "make").start(5, 4, "cc");
    log.add(
        (1001, 3, 3),
        json!({ "file": { "path": "/work/a" }, "actor": { "process": { "uid": "3" } } }),
        json!({}),
    );
    let text = log.report().text();
    assert_has(
        &text,
        &["├ /bin/bash -l -c 'tru… eval 'rm old'", "program    /bin/bash -l", "├ patch", "├ make"],
    );
}
