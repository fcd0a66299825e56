//! `run --ask`: a request that no rule decides waits for an answer.

use super::{Web, web};
use crate::support::{Live, WORK, eventually, needs};

const POST: &str = "curl -s -d 'the body' https://echo.test/a";
const STATEMENT: &str = "allow http POST \"https://echo.test/a\" trusted";

fn asking(web: &Web, flags: &[&str], script: &str) -> Live {
    Live::start(&mut web.shim("", &[&["--ask", "--name", "box"], flags].concat(), script))
}

/// Waits for a request, and gives it this answer.
fn answer(web: &Web, command: &str) {
    let id = &web.waiting()["id"];
    web.host(&format!("aee-shim {command} box {id}"));
}

#[test]
fn each_answer_reaches_as_far_as_it_says() {
    let web = web!();
    let mut live = asking(&web, &[], &format!("for _ in 1 2 3 4; do {POST}; done"));
    let waiting = web.waiting();
    assert_eq!([&waiting["body"], &waiting["would_allow"]], ["the body", STATEMENT]);
    assert_eq!(web.seen().unwrap(), "", "the name was looked up before any answer");
    answer(&web, "approve");
    assert_eq!(live.line(), "ok\n");
    answer(&web, "reject");
    assert!(live.line().contains("was rejected"));
    answer(&web, "approve --run");
    live.finish().prints("ok\nok\n");
    let bodies = Vec::from_iter(web.take_requests().iter().map(|request| request["body"].clone()));
    assert_eq!(bodies, ["the body"; 3]);
    assert!(!web.read("../../policy.aee").contains(STATEMENT));

    let mut live = asking(&web, &[], POST);
    answer(&web, "approve --save");
    live.finish().prints("ok\n");
    assert!(web.read("../../policy.aee").ends_with(&format!("\n{STATEMENT}\n")));
}

#[test]
fn with_no_answer_a_request_is_denied_and_one_that_a_rule_denies_does_not_wait() {
    let web = web!();
    asking(&web, &["--ask-timeout", "1"], POST).finish().shows("none came in 1 seconds");
    let mut denied = web.shim("deny connect \"echo.test:443\"", &["--ask"], &format!("{POST} -m 10"));
    Live::start(&mut denied).finish().shows("by policy.aee:4");
    assert_eq!(web.take_requests().len(), 0);
}

#[test]
fn a_connection_that_is_not_http_waits_too() {
    let web = web!();
    let script =
        "for _ in 1 2 3 4; do head -1 < /dev/tcp/echo.test/7003 2>/dev/null | grep . || echo nothing; done";
    let mut live = asking(&web, &[], script);
    assert_eq!(web.waiting()["would_allow"], "allow connect \"echo.test:7003\" trusted");
    for (command, line) in
        [("approve", "hello first\n"), ("reject", "nothing\n"), ("approve --run", "hello first\n")]
    {
        answer(&web, command);
        assert_eq!(live.line(), line);
    }
    live.finish().prints("hello first\n");
}

#[test]
fn one_answer_lets_a_whole_clone_through() {
    let web = web!().with_forge();
    let mut live = asking(&web, &[], "git clone -q https://forge.test/acme/app copy && cat copy/README");
    assert_eq!(web.waiting()["would_allow"], "allow git fetch \"https://forge.test/acme/app\"");
    answer(&web, "approve");
    live.finish().prints("text\n");
}

#[test]
fn a_ceiling_binds_every_kind_of_answer() {
    let web = web!();
    let ceiling = format!("aee 1\n{WORK}allow http POST \"https://echo.test/within\"\n");
    web.write("../../ceiling.aee", ceiling).unwrap();
    let script = format!("{POST}; head -1 < /dev/tcp/echo.test/7003; curl -s -d x https://echo.test/within");
    let mut live = asking(&web, &["--within", "../../ceiling.aee"], &script);
    let policy = web.read("../../policy.aee");
    for _ in 0..2 {
        let id = &web.waiting()["id"];
        for scope in ["", "--run", "--save"] {
            web.try_host(&format!("aee-shim approve box {id} {scope}")).exits(1).says("permits more");
        }
        answer(&web, "reject");
    }
    assert_eq!((web.seen().unwrap().as_str(), web.read("../../policy.aee")), ("", policy));
    answer(&web, "approve");
    assert!(!live.finish().shows("\nok\n").stdout.contains("hello"));
    assert_eq!(web.take_requests().len(), 1);
}

#[test]
fn keys_in_top_answer_a_real_sandbox() {
    needs!("tmux");
    let web = web!();
    let mut live = asking(&web, &[], "for n in 1 2 3; do curl -s -d body-$n https://echo.test/a; done");
    let tmux = |words: &str| web.host(&format!("tmux -S ~/tmux {words}"));
    tmux("-f /dev/null new-session -d -x 100 -y 30 timeout --foreground 60 aee-shim top");
    for (body, key, reply) in
        [("body-1", "o", "ok\n"), ("body-2", "d", "was rejected"), ("body-3", "s", "ok\n")]
    {
        eventually(body, || tmux("capture-pane -p").contains(body));
        // A request that has only just appeared takes no answer.
        std::thread::sleep(std::time::Duration::from_millis(800));
        tmux(&format!("send-keys {key}"));
        assert!(live.line().contains(reply), "{key}");
    }
    tmux("kill-server");
    live.finish().exits(0);
    assert!(web.read("../../policy.aee").contains(STATEMENT));
}
