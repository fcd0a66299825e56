//! `deny command` and `ask command` in a running sandbox.

use crate::support::{AGENT, Lab, Run, WORK, eventually, needs};

const DENY: &str = "deny command \"touch\" \"prod\" because \"it is live\"\n";
const ASK: &str = "ask command \"touch\" \"prod\"\n";
const NAMED: &[&str] = &["--name", "box", "--audit", "../log"];

/// The `activity_name` and the request of each record about a command.
fn records(lab: &Lab) -> Vec<String> {
    let describe = |event: &serde_json::Value| {
        let request = event["unmapped"]["aee"]["request"].as_str()?.strip_prefix("command ")?;
        Some(format!("{} {}", event["activity_name"].as_str()?, request.replace('"', "")))
    };
    lab.events("../log").iter().filter_map(describe).collect()
}

#[test]
fn a_denied_command_fails_with_126_however_it_is_reached() {
    needs!("python3");
    let by_descriptor = |path: &str| {
        format!(
            "python3 -c \"import os; fd = os.open('{path}', 0); os.set_inheritable(fd, True); os.execve(fd, ['x', 'prod'], {{}})\""
        )
    };
    let ways = [
        "touch prod",
        "touch -m other prod",
        "/usr/bin/touch prod",
        "env A=b touch prod",
        "exec -a other touch prod",
        "ln -s /usr/bin/touch link && ./link prod",
        "cp /usr/bin/touch /tmp && /tmp/touch prod",
        "echo prod | xargs touch 2>&1 | grep -q denies && (exit 126)",
        "./tool prod",
        "ln -s tool first && ln -s first second && ./second prod",
        "cp tool /tmp && ln -s tool /tmp/link && cd /tmp && ./link prod",
        "ln -s /usr/bin/touch middle && ln -s middle outer && ./outer prod",
        "./by-env prod",
        "./by-touch",
        &by_descriptor("/usr/bin/touch"),
        &by_descriptor("tool"),
    ];
    let script = String::from_iter(ways.map(|way| {
        format!("({way}); echo $? $(ls prod /tmp/prod 2>/dev/null | wc -l); rm -f prod /tmp/prod\n")
    }));
    let outcome = |rules: &str| {
        let lab = Lab::new()
            .file("tool", "#!/bin/sh -e\n: > \"$1\"\n")
            .file("by-env", "#!/usr/bin/env sh\n: > \"$1\"\n")
            .file("by-touch", "#!/usr/bin/touch prod\n");
        lab.host("chmod +x tool by-env by-touch");
        lab.shell(
            &format!("{WORK}{rules}"),
            &format!("{script}touch production && ./tool other && echo goes on"),
        )
    };
    assert_eq!(outcome("").stdout.matches(" 1\n").count(), ways.len(), "control");
    outcome(&format!("{DENY}deny command \"tool\" \"prod\", \"by-e*\""))
        .prints(&format!("{}goes on\n", "126 0\n".repeat(ways.len())))
        .says("touch: the sandbox denies this command, by policy.aee:4 (it is live)\n")
        .says("aee: denied command \"touch\" \"-m\" \"other\" \"prod\" by policy.aee:4 (it is live)")
        .says("aee: denied command \"tool\" \"prod\" by policy.aee:5");
}

#[test]
fn no_thread_can_swap_the_arguments_and_none_hides_past_the_logs_cut() {
    needs!("python3");
    let lab = Lab::new();
    lab.python(&format!("{WORK}{DENY}"), include_str!("swapped_arguments.py")).prints("[0, 126]\n");
    assert!(lab.has("fine") && !lab.has("prod"));
    let long = "touch -c $(seq 100000) prod; echo $?; touch -c $(seq 100000) other; echo $?";
    lab.shell(&format!("{AGENT}{DENY}"), long).prints("126\n0\n").says("more (digest ");
}

#[test]
fn a_program_that_cannot_be_read_is_known_by_its_name() {
    if crate::support::is_landlock_only() {
        return aee_lab::skipped("no such program runs without namespaces");
    }
    let lab = Lab::new();
    lab.host("install -m 111 /usr/bin/touch touch");
    let script = "./touch fine; echo $?; (exec -a other ./touch prod); echo $?";
    lab.shell(&format!("{WORK}{DENY}"), script).prints("0\n126\n").says("aee: denied command");
    assert!(lab.has("fine") && !lab.has("prod"));
}

#[test]
fn the_first_command_and_those_of_exec_are_decided_too() {
    let lab = Lab::new();
    let rules = format!("{WORK}{DENY}");
    Run::of(&mut lab.shim(&rules, &[], &["touch", "prod"]))
        .exits(126)
        .says("denied command \"touch\" \"prod\"");
    lab.host("aee-shim start --name box -p ../../policy.aee");
    let [denied, allowed] =
        ["prod", "fine"].map(|name| lab.try_host(&format!("aee-shim exec box -- touch {name}")));
    lab.host("aee-shim kill box");
    denied.exits(126).says("the sandbox denies this command");
    allowed.exits(0);
    assert!(lab.has("fine") && !lab.has("prod"));
}

#[test]
fn a_denial_is_logged_without_its_password_and_is_no_start() {
    let lab = Lab::new();
    let rules = format!("{WORK}deny command \"touch\" \"prod\" except \"touch\" \"-c\" quiet");
    let run = lab.shell_with(
        &rules,
        NAMED,
        "touch prod --password hunter$((1+1)); echo $?; touch -c prod; echo $?",
    );
    assert!(!run.prints("126\n0\n").stderr.contains("aee: denied"), "{run:#?}");
    assert_eq!(records(&lab), ["Restrain touch prod --password withheld-by-aee"]);
    let log = lab.read("../log");
    assert!(!log.contains("hunter2") && !log.contains("started: touch prod"), "{log}");
    assert!(log.contains("started: touch -c prod"), "{log}");
}

#[test]
fn an_ask_holds_one_process_until_it_is_answered() {
    let lab = Lab::new();
    let script = "(touch prod; echo $?) & pause; touch other; echo others go on; wait
        for _ in 1 2 3; do touch prod; echo $?; done";
    let mut live = lab.live_with(&format!("{WORK}{ASK}"), NAMED, script);
    assert_eq!(lab.waiting()["request"], r#"command "touch" "prod""#);
    live.go();
    assert_eq!(live.line(), "others go on\n");
    lab.host("aee-shim reject box 1");
    assert_eq!((live.line().as_str(), lab.has("prod")), ("126\n", false));
    assert_eq!(lab.waiting()["id"], 2);
    lab.host(
        "aee-shim pause box && aee-shim approve box 2 && sleep 0.2 && test ! -e prod && aee-shim resume box",
    );
    assert_eq!((live.line().as_str(), lab.has("prod")), ("0\n", true));
    assert_eq!(lab.waiting()["id"], 3);
    lab.host("aee-shim approve box 3 --run");
    live.finish().prints("0\n0\n").says("by policy.aee:4: it needs approval, and was rejected");
    let expected = ["Ask", "Reject", "Restrain", "Ask", "Approve", "Ask", "Approve"];
    assert_eq!(records(&lab), expected.map(|name| format!("{name} touch prod")));
    assert_eq!(lab.read("../log").matches("started: touch prod").count(), 3);
}

#[test]
fn an_ask_ends_at_its_timeout_or_with_its_process() {
    let lab = Lab::new();
    let rules = format!("{WORK}{ASK}");
    let timed_out = lab.shell_with(&rules, &["--ask-timeout", "1"], "touch prod; echo $?");
    timed_out.prints("126\n").says("none came in 1 seconds");
    let script =
        "for name in TERM KILL; do touch prod & pause; kill -$name $!; wait $!; echo $?; pause; done";
    let mut live = lab.live_with(&rules, NAMED, script);
    for (count, status) in [(1, "143\n"), (2, "137\n")] {
        lab.waiting();
        live.go();
        assert_eq!([live.line(), live.line()], [status, "paused\n"]);
        eventually("the withdrawal", || lab.read("../log").matches("\"Withdraw\"").count() == count);
        live.go();
        live.line();
    }

    drop(live);
    let flags = ["--audit", "../last"];
    let mut abandoned = lab.live_with(&rules, &flags, "touch prod & pause");
    eventually("the question", || lab.read("../last").contains("waits for approval"));
    abandoned.finish();
    let events = lab.events("../last");
    assert_eq!(events.last().unwrap()["message"], "ended");
    assert_eq!(events.iter().filter(|event| event["action_id"] == 2).count(), 1);
    assert!(!lab.has("prod"));
}

#[test]
fn a_reload_adds_and_lifts_rules_and_decides_again_what_waits() {
    let lab = Lab::new();
    let mut live = lab.live_with(AGENT, &[], "for _ in 1 2 3; do pause; touch prod; echo $?; done");
    let name = lab.json("ps")["sandboxes"][0]["name"].take();
    let reload = |rules: &str| {
        lab.policy(&format!("{AGENT}{rules}"));
        lab.host(&format!("aee-shim reload {name}"));
    };
    reload(DENY);
    live.go();
    assert_eq!([live.line(), live.line()], ["126\n", "paused\n"]);
    for (rules, status) in [(DENY, "126\n"), ("", "0\n")] {
        reload(ASK);
        live.go();
        lab.waiting();
        assert!(!lab.has("prod"));
        reload(rules);
        assert_eq!(live.line(), status);
        live.line();
    }
    assert!(lab.has("prod"));
}

#[test]
fn a_sandbox_without_the_tracer_takes_no_new_rule() {
    let lab = Lab::new();
    let _live = lab.live(WORK, "pause");
    let name = lab.json("ps")["sandboxes"][0]["name"].take();
    let added = lab.try_host(&format!("aee-shim allow {name} 'deny command \"touch\"'"));
    // Without namespaces, every sandbox has the tracer.
    match crate::support::is_landlock_only() {
        true => added.exits(0),
        false => added.exits(1).says("launched without the tracer"),
    };
}

#[test]
fn where_a_process_could_leave_the_tracer_the_rule_is_unenforced() {
    let lab = Lab::new();
    for call in ["ptrace", "clone3"] {
        let rules = format!("{WORK}allow syscall {call}\n{}", DENY.trim());
        let reason = format!("policy.aee:4 allows {call}, by which a process can leave the tracer");
        lab.refused(&rules).says("unenforced: policy.aee:5: deny command \"touch\" \"prod\"").says(&reason);
        assert!(lab.try_host("aee-shim doctor -p ../../policy.aee").exits(1).stdout.contains(&reason));
        lab.shell(&format!("{rules} optional"), "touch prod; echo $?").prints("126\n").says(&reason);
        lab.shell(&format!("{rules}\ndeny syscall {call}"), "true").quietly();
    }
    let rules = lab.json("doctor -p ../../policy.aee")["rules"].take();
    let is_held = |rule: &serde_json::Value| rule["rule"] == "policy.aee:5" && rule["held"] == "broker";
    assert!(rules.as_array().unwrap().iter().any(is_held), "{rules}");

    needs!("strace");
    let traced =
        lab.try_host("strace -fqqo /dev/null -e trace=none aee-shim run -p ../../policy.aee -- echo ran");
    traced.exits(125).prints("").says("does not let aee trace the command");
}

#[test]
fn verify_probes_a_rule_without_running_its_program() {
    let lab = Lab::new();
    lab.policy(&format!("{WORK}deny command \"touch\" \"p*\" except \"touch\" \"public\""));
    let probes = lab.json("verify -p ../../policy.aee")["probes"].take();
    let of_commands = probes.as_array().unwrap().iter().filter(|probe| probe["kind"] == "commands");
    let found = Vec::from_iter(of_commands.map(|probe| probe["found"].as_str().unwrap()));
    assert_eq!(found, ["deny", "allow", "allow"]);
    assert!(!lab.has("public"));
}
