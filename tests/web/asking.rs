//! `ask` rules.

use super::{KEY, web};
use crate::support::{Lab, Live, WORK, needs_network, needs_root};

const NAMED: &[&str] = &["--name", "box", "--audit", "../log"];

#[test]
fn a_request_leaves_only_once_it_is_approved() {
    let web = web!();
    let rules = "allow http ANY \"https://echo.test/**\"\nask http POST \"https://echo.test/admin/*\" because \"it is live\"";
    let script = "for path in free admin/one?x=1 ADMIN/two; do curl -s -d x https://echo.test/$path; done";
    let mut live = Live::start(&mut web.shim(rules, NAMED, script));
    let first = web.waiting();
    assert_eq!(
        [&first["request"], &first["detail"], &first["because"]],
        ["http POST \"https://echo.test/admin/one\"", "?x=1 (body: 1 B)", "it is live"]
    );
    assert_eq!(web.take_requests().len(), 1);
    web.try_host("aee-shim approve box 9").exits(1).says("no request 9");
    web.host("aee-shim approve box 1");
    web.try_host("aee-shim approve box 1").exits(1);
    assert_eq!(web.waiting()["id"], 2);
    web.host("aee-shim reject box 2");
    live.finish().shows("ok\nok\n").shows("was rejected").says("aee-shim approve box 1");
    assert_eq!(
        Vec::from_iter(web.take_requests().iter().map(|request| request["target"].clone())),
        ["/admin/one?x=1"]
    );
    let of_the_rule =
        web.events("../log").into_iter().filter(|event| event["unmapped"]["aee"]["rule"] == "policy.aee:5");
    let steps = of_the_rule
        .map(|event| format!("{} {}", event["activity_name"].as_str().unwrap(), event["action_id"]));
    assert_eq!(Vec::from_iter(steps), ["Ask 3", "Approve 1", "POST 1", "Ask 3", "Reject 2", "POST 2"]);
}

#[test]
fn a_fetch_and_a_push_each_take_one_approval() {
    let web = web!().with_forge();
    let app = "\"https://forge.test/acme/app\"";
    let rules = format!(
        "{KEY}ask git fetch {app}\nallow git push {app} with key\nask git push {app} refs \"refs/heads/release\""
    );
    let script = "git clone -q https://forge.test/acme/app /tmp/a && git push -q origin HEAD:refs/heads/free && git push -q origin HEAD:refs/heads/release";
    let mut live = Live::start(&mut web.shim(&rules, NAMED, script));
    assert_eq!(web.waiting()["request"], format!("git fetch {app}"));
    web.host("aee-shim approve box 1");
    assert_eq!(web.waiting()["request"], format!("git push {app} refs \"refs/heads/release\""));
    assert_eq!(web.refs("acme/app"), "heads/free first\nheads/main first\n");
    web.host("aee-shim approve box 2");
    live.finish().exits(0);
    assert!(web.refs("acme/app").contains("release"));
}

#[test]
fn an_approval_does_not_outrank_a_deny_that_a_reload_has_added() {
    let web = web!();
    for request in ["http POST \"http://echo.test:8081/a\"", "connect \"echo.test:8081\""] {
        let mut live = Live::start(&mut web.shim(
            &format!("ask {request}"),
            NAMED,
            "curl -s -d x http://echo.test:8081/a",
        ));
        web.waiting();
        web.policy(&format!("{WORK}ask {request}\ndeny {request}"));
        web.try_host("aee-shim reload box && aee-shim approve box 1");
        live.finish();
        assert_eq!((web.take_requests().len(), web.seen().unwrap().as_str()), (0, ""));
    }
}

fn a_connection_waits(lab: &Lab) {
    let rules = format!(
        "{WORK}allow connect \"203.0.113.0/24:7003\", \"free.test:7003\"\nask connect \"held.test:7003\", \"203.0.113.11:7003\""
    );
    let script = "echo started; for host in held.test 203.0.113.11 free.test; do head -1 < /dev/tcp/$host/7003 || echo refused; done; : < /dev/tcp/held.test/7003";
    let mut live = lab.live_with(&rules, NAMED, script);
    assert_eq!(
        (lab.waiting()["request"].as_str().unwrap(), lab.seen().unwrap().as_str()),
        ("connect \"held.test:7003\"", "")
    );
    lab.host("aee-shim approve box 1");
    assert_eq!(lab.waiting()["request"], "connect \"203.0.113.11:7003\"");
    lab.host("aee-shim reject box 2");
    live.finish()
        .prints("hello first\nrefused\nhello first\n")
        .says("the sandbox ended before it was approved");
}

#[test]
fn a_connection_waits_before_its_name_is_even_resolved() {
    needs_network!();
    a_connection_waits(&Lab::new().networked());
}

#[test]
fn a_connection_waits_in_direct_mode_too() {
    needs_network!();
    needs_root!();
    a_connection_waits(&Lab::direct());
}

#[test]
fn what_nobody_answers_is_denied_after_a_minute() {
    let web = web!();
    web.run("ask http GET \"https://echo.test/**\"", "curl -s https://echo.test/a")
        .shows("none came in 60 seconds");
    assert_eq!(web.take_requests().len(), 0);
}
