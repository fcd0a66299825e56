//! A denial reaches the client in a reply, and reaches the user without spoiling the screen.

use super::web;
use crate::support::{Run, WORK, needs};

#[test]
fn a_403_on_any_port_offers_a_rule_that_is_strict_and_works() {
    let web = web!();
    let requests = [
        "http://echo.test/page",
        "http://echo.test:8081/a?b=c",
        "-d x https://echo.test/a",
        "-X DELETE 'https://echo.test/**/${HOME}/é'",
        "http://203.0.113.10:8081/a",
        "https://echo.test:8443/a",
    ];
    let script =
        String::from_iter(requests.map(|request| format!("curl -gsw '%{{http_code}}\\n' {request}\n")));
    let denied = web.run("", &script).stdout;
    assert_eq!(denied.lines().filter(|line| *line == "403").count(), requests.len(), "{denied}");
    assert_eq!(web.seen().unwrap(), "");

    let rules =
        Vec::from_iter(denied.lines().filter_map(|line| Some(line.split_once("add: ")?.1))).join("\n");
    assert!(!rules.contains("connect") && !rules.contains('*'), "{rules}");
    web.policy(&format!("use std.agent\n{rules}"));
    web.host("aeepc check --strict ../../policy.aee");
    // Nothing listens on the last port.
    assert_eq!(web.statuses(&rules, &requests), [200, 200, 200, 200, 200, 502]);
}

#[test]
fn quiet_keeps_the_reason_in_the_reply_and_off_the_terminal() {
    let web = web!();
    for deny in ["deny connect \"echo.test:443\"", "deny http GET \"https://echo.test/a\""] {
        let run = |modifier: &str| {
            web.run(&format!("{deny} {modifier} because \"not today\""), "curl -s https://echo.test/a")
        };
        run("").shows("not today").says("not today");
        assert!(run("quiet").quietly().contains("not today"));
    }
}

#[test]
fn npm_gives_up_at_once_and_shows_the_rule() {
    needs!("npm");
    let web = web!();
    let run = web.run("", "timeout 40 npm view left-pad --registry https://npm.test 2>&1");
    run.exits(1).shows("403").shows("add: allow npm");
}

#[test]
fn a_notice_waits_while_a_program_owns_the_screen() {
    let web = web!();
    web.policy(WORK);
    for (take, give_back, order) in [
        (":", ":", ["aee: denied", "drawing", "afterwards"]),
        ("printf '\\e[?1049h'", "printf '\\e[?1049l'", ["drawing", "aee: denied", "afterwards"]),
        ("stty raw", "stty sane; echo", ["drawing", "aee: denied", "afterwards"]),
    ] {
        let script = format!(
            "{take}; sleep 0.2; curl -so /dev/null http://echo.test; echo drawing; sleep 0.3; {give_back}; sleep 0.5; echo afterwards"
        );
        let mut terminal = web.command("python3");
        terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]);
        terminal.args(["aee-shim", "run", "-p", "../../policy.aee", "--", "bash", "-c", &script]);
        let screen = Run::of(&mut terminal).ok();
        assert!(order.map(|text| screen.find(text).expect(&screen)).is_sorted(), "{screen}");
    }
}
