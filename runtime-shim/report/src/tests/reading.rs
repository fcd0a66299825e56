//! Choosing a run, summing it up, and saying what its log lacks.

use aee_audit::Verification;
use serde_json::{Value, json};

use super::{Log, assert_has};
use crate::Selection;
use crate::gaps::{Chain, ChainState};

fn gaps(log: &Log) -> Vec<(String, u64)> {
    let pair = |gap: &Value| (gap["kind"].as_str().unwrap().to_owned(), gap["count"].as_u64().unwrap());
    log.json()["gaps"].as_array().unwrap().iter().map(pair).collect()
}

#[test]
fn the_run_that_began_last_is_the_default_and_others_can_be_chosen() {
    let mut log = Log::launched();
    log.launch("aabb", "second").deny("b", "default");
    (log.run, log.sequence) = ("aaaa", 1);
    log.deny("a", "default").exit(3);
    (log.run, log.sequence) = ("cccc", 70);
    log.deny("of a run whose launch was rotated away", "default");
    let denied = |sandbox, run| {
        let report = log.select(Selection { sandbox, run });
        report.map_or_else(|error| error.to_string(), |report| report.denials[0].request.clone())
    };
    assert_eq!(denied(None, None), "b");
    assert_eq!(denied(None, Some("aaa")), "a");
    assert_eq!(denied(Some("box-aaaa"), None), "a");
    assert_eq!(denied(None, Some("aa")), "the IDs of several runs start so, such as aabb, aaaa");
    assert_eq!(denied(None, Some("z")), "log has no such run; its latest are cccc, aabb, aaaa");
    assert_has(&log.report().text(), &["one of 3 in this log", "agent --fix  [ended with status 3]"]);
    assert!(!log.report().page().contains("agent --fix"));
}

#[test]
fn requests_tokens_secrets_and_pushes_are_summed() {
    let turn = |tools: &[&str]| json!({ "model": "m", "tokens": { "input": 1000, "output": 20, "cached": 5 }, "tool_calls": tools });
    let pushed = json!([{ "ref": "refs/heads/x", "old": "0".repeat(40), "new": "c".repeat(40) }]);
    let mut log = Log::launched();
    log.request("chat.test", 200, turn(&["Bash", "Edit"])).request("chat.test", 200, turn(&["Bash"]));
    log.request("chat.test", 529, json!({})).deny("connect", "p.aee:9").deny("connect", "p.aee:9");
    log.request("forge.test", 200, json!({ "secret": "forge", "pushed": pushed }));
    let database = json!({ "dst_endpoint": { "ip": "2001:db8::1", "port": 5432 } });
    log.add((4001, 1, 1), database.clone(), json!({ "rule": "p.aee:3" }));
    let closed =
        json!({ "dst_endpoint": database["dst_endpoint"], "traffic": { "bytes_out": 7, "bytes_in": 9 } });
    log.add((4001, 2, 3), closed, json!({})).exit(0);
    let text = log.report().text();
    assert_has(
        &text,
        &[
            "m: 2 turns; tokens 2,000 in (10 cached), 40 out",
            "Bash ×2, Edit",
            "2×  connect by p.aee:9",
            "chat.test:443  3 requests; status 200 ×2, 529; sent 3.0 KiB, received 300 B",
            "secrets  forge",
            "pushed   refs/heads/x created at cccccccccccc to https://forge.test/, status 200",
            "[2001:db8::1]:5432  1 connection; sent 7 B, received 9 B",
        ],
    );
    assert!(!text.contains("denied.test") && !text.contains("lacks"), "{text}");
    assert_eq!(log.json()["destinations"][0]["pushes"][0]["new"], "c".repeat(40));
}

#[test]
fn each_answer_is_matched_with_its_question_and_names_who_gave_it() {
    let about = |id: u64| json!({ "id": id, "request": format!("request {id}"), "rule": "p.aee:4" });
    let mut approved = about(1);
    approved["by"] = json!({ "uid": 1000, "user": "ana", "pid": 7, "program": "/usr/bin/aee-shim" });
    let mut log = Log::launched();
    log.control("Ask", "", about(1)).control("Ask", "", about(2)).control("Ask", "", about(3));
    log.control("Reject", "", about(2)).control("Approve", "", approved);
    log.control("Snapshot", "took one", json!({ "by": { "uid": 5 } }));
    assert_has(
        &log.report().text(),
        &[
            "approved   request 1: by ana (aee-shim, pid 7), after 400 ms, asked by p.aee:4",
            "rejected   request 2",
            "unanswered request 3",
            "snapshot   took one, by user 5",
        ],
    );
}

#[test]
fn what_the_log_lacks_is_said() {
    let mut log = Log::launched();
    log.start(1, 0, "a").end(1, 0).exit(0);
    assert_eq!(gaps(&log), [], "control");

    let mut log = Log::launched();
    log.add((4001, 1, 2), json!({}), json!({ "omitted": u64::MAX, "lost": 2 }));
    log.sequence += 3;
    log.add((9999, 1, 3), json!({}), json!({ "omitted": 1 })).start(2, 1, "a").end(2, 0);
    log.control("Rollback", "", json!({}));
    log.lines.extend(["junk", "[1007]", "{}", ""].map(String::from));
    let expected = [
        ("no_exit", 1),
        ("missing", 3),
        ("omitted", u64::MAX),
        ("lost", 2),
        ("unreadable", 3),
        ("unknown_records", 1),
        ("unknown_parents", 1),
        ("rollbacks", 1),
    ];
    assert_eq!(gaps(&log), expected.map(|(kind, count)| (kind.to_owned(), count)));
}

#[test]
fn a_rotation_is_said_and_a_record_that_it_repeated_counts_once() {
    let mut log = Log::launched();
    log.deny("a", "default");
    log.lines.push(log.lines[1].clone());
    log.add((1007, 2, 3), json!({}), json!({ "rotated": true }));
    assert_eq!((log.report().denial_count(), gaps(&log)), (1, vec![]));
    log.lines.drain(..3);
    assert_has(&log.report().text(), &["the run's start is in an earlier file: 2 records"]);
}

#[test]
fn a_run_with_no_hashes_cannot_pass_for_an_old_one_in_a_broken_chain() {
    let state =
        |ok, records| Chain::of(&Verification { ok, records, ..Verification::default() }, false).state;
    assert!(state(true, 5) == ChainState::Absent && state(false, 0) == ChainState::Absent);
    assert!(state(false, 5) == ChainState::Broken);
}

#[test]
fn a_record_that_was_written_late_takes_its_place_in_the_timeline() {
    let mut log = Log::launched();
    log.start(1, 0, "curl").deny("connect", "default");
    log.lines.swap(1, 2);
    let texts = Vec::from_iter(log.report().timeline.into_iter().map(|moment| moment.text));
    assert_eq!(texts, ["launched agent --fix", "curl", "connect by default"]);
}

#[test]
fn a_request_and_its_response_share_a_line_unless_it_failed() {
    let mut log = Log::launched();
    log.request("a", 200, json!({})).request("b", 404, json!({})).request("c", 200, json!({ "model": "m" }));
    let texts = Vec::from_iter(log.report().timeline.into_iter().skip(1).map(|moment| moment.text));
    assert_eq!(texts, ["http POST a", "http POST b", "404 for POST https://b/", "m replied"]);
}
