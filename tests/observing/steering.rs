//! The control socket, and the commands that use it.

use serde_json::{Value, json};

use crate::support::{Lab, Live, Run, WORK, eventually, needs};

const NAMED: &[&str] = &["--name", "box"];

#[test]
fn ps_shows_each_sandbox_with_its_use_of_each_limit() {
    let lab = Lab::new();
    let limits = format!("{WORK}limit memory 1GiB\nlimit processes 50\nlimit time 1h\nlimit upload 1MiB");
    let _named = lab.live_with(
        &limits,
        NAMED,
        "head -c 64M /dev/zero > /tmp/held; sleep 99 & sleep 99 & pause # \x1b[2J",
    );
    let _unnamed = lab.live(WORK, "pause");
    let used = |resource: &str| {
        let limits = lab.json("ps")["sandboxes"][0]["limits"].take();
        limits.as_array().unwrap().iter().find(|limit| limit["resource"] == resource).unwrap()["used"]
            .as_f64()
            .unwrap()
    };
    eventually("the figures", || used("processes") == 3.0 && used("memory") > 64e6);
    assert!(used("time") > 0.0 && used("upload") == 0.0);
    let table = lab.host("aee-shim ps");
    assert!(table.contains("processes: 3 of 50 (policy.aee:5)") && table.contains("\nrun-"), "{table}");
    assert!(!table.contains('\x1b') && !lab.host("aee-shim ps --format json").contains('\x1b'));
}

#[test]
fn a_pause_stops_every_process_and_the_clock_and_no_timer_ends_it() {
    let lab = Lab::new();
    let script = "(while :; do kill -CONT -1; echo >> ticks; sleep 0.01; done) 2>/dev/null & until [ -s ticks ]; do :; done; pause";
    let mut live = lab.live_with(&format!("{WORK}limit time 1h"), NAMED, script);
    let state = || {
        let status = lab.json("ps")["sandboxes"][0].take();
        (status["state"].clone(), status["limits"][0]["used"].clone(), lab.read("ticks").len())
    };
    lab.host("aee-shim pause box");
    let paused = state();
    lab.host("sleep 0.3; aee-shim pause box");
    assert_eq!((&paused.0, &paused), (&json!("paused"), &state()));
    lab.host("aee-shim resume box");
    eventually("more ticks", || state().2 > paused.2);
    live.go();
    live.finish().exits(0).says("paused").says("resumed");
}

#[test]
fn time_spent_paused_does_not_count_toward_the_limit() {
    let lab = Lab::new();
    let mut live = lab.live_with(&format!("{WORK}limit time 4s"), NAMED, "pause; echo alive; sleep 99");
    lab.host("aee-shim pause box; sleep 5; aee-shim resume box");
    live.go();
    live.finish().prints("alive\n").exits(124);
}

#[test]
fn kill_ends_even_a_paused_sandbox_and_frees_its_name() {
    let lab = Lab::new();
    let mut live = lab.live_with(WORK, NAMED, "trap '' TERM; sleep 99 & pause");
    Run::of(&mut lab.shim(WORK, NAMED, &["echo", "ran"])).exits(125).prints("").says("box is running");
    lab.host("aee-shim pause box && aee-shim kill box");
    assert_eq!(lab.shell_with(WORK, NAMED, "echo again").ok(), "again\n");
    live.finish().exits(137);

    let mut live = lab.live_with(WORK, NAMED, "pause; sleep 99");
    lab.host("aee-shim pause box");
    live.signal("TERM");
    assert_eq!(live.child.wait().unwrap().code(), Some(143));
}

#[test]
fn unknown_names_and_stale_sockets_are_named() {
    let lab = Lab::new();
    for order in ["pause", "resume", "kill", "reload", "log"] {
        lab.try_host(&format!("aee-shim {order} nobody")).exits(1).says("no sandbox named nobody");
    }
    lab.try_host("aee-shim kill ../box").exits(2).says("a name starts with");
    lab.try_host("aee-shim run --name a/b -- echo ran").exits(125).prints("");
    let leave_a_socket = || {
        let mut live = lab.live_with(WORK, NAMED, "pause");
        live.signal("KILL");
        live.finish();
    };
    leave_a_socket();
    lab.try_host("aee-shim pause box").exits(1).says("stale socket");
    leave_a_socket();
    assert_eq!(lab.shell_with(WORK, NAMED, "echo again").ok(), "again\n");
    assert_eq!(lab.json("ps")["sandboxes"], json!([]));
}

const TALK: &str = r#"
import socket, sys
link = socket.socket(socket.AF_UNIX)
try:
    link.connect(sys.argv[1])
    link.sendall(sys.argv[2].encode())
    link.shutdown(socket.SHUT_WR)
    for _ in sys.argv[2].splitlines(): print(link.recv(1, socket.MSG_PEEK) and link.makefile("rb", 0).readline().decode().strip() or "hung up")
except OSError: print("unreachable")
"#;

#[test]
fn an_orchestrator_can_speak_the_protocol_and_bad_requests_get_errors() {
    needs!("python3");
    let lab = Lab::new().file("talk.py", TALK);
    let mut live = lab.live_with(WORK, NAMED, "pause");
    let socket = lab.json("ps")["sandboxes"][0]["socket"].as_str().unwrap().to_owned();
    assert_eq!(lab.host(&format!("stat -c %a {socket} $(dirname {socket})")), "600\n700\n");
    let requests = "{\"command\":\"status\"}\nnonsense\n{\"command\":\"explode\"}\n{\"command\":\"approve\",\"id\":7}\n{\"command\":\"kill\"}\n";
    let replies = Run::of(lab.command("python3").args(["talk.py", &socket, requests])).ok();
    let replies: Vec<Value> = replies.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        Vec::from_iter(replies.iter().map(|reply| reply["ok"] == true)),
        [true, false, false, false, true]
    );
    assert_eq!(replies[0]["sandbox"]["pid"], live.child.id());
    live.finish().exits(137);
}

#[test]
fn no_sandbox_reaches_a_control_socket_whatever_it_is_granted() {
    needs!("python3");
    let lab = Lab::new().file("talk.py", TALK).file("../runtime/aee-other", "");
    let mut start = lab.shim(WORK, NAMED, &["bash", "-c", "echo started; read -r _"]);
    let _target = Live::start(start.env("XDG_RUNTIME_DIR", lab.home().join("runtime")));
    let talk = r#"python3 talk.py ~/runtime/aee/box.sock '{"command":"status"}'"#;
    assert!(lab.host(talk).contains("\"running\""), "control");
    let all = format!("{WORK}allow write \"~\"\nallow socket \"~/runtime\"");
    let mut alike = lab.shim(&all, &[], &["bash", "-c", talk]);
    Run::of(alike.env("XDG_RUNTIME_DIR", lab.home().join("runtime"))).prints("unreachable\n");
    // This shim does not know where the other keeps its socket.
    for flags in [&[][..], &["--isolation", "landlock"]] {
        let answer = lab.shell_with(&all, flags, talk).stdout;
        assert!(["hung up\n", "unreachable\n"].contains(&answer.as_str()), "{answer}");
    }
}

#[test]
fn reload_refuses_a_broken_file_and_a_change_to_what_the_kernel_holds() {
    let lab = Lab::new().file("mine.aee", "aee 1\nallow connect \"a.test:1\"");
    let rules = format!("{WORK}limit memory 1GiB\n");
    let _live = lab.live_with(&rules, NAMED, "pause");
    let hash = || lab.json("ps")["sandboxes"][0]["policy_hash"].as_str().unwrap().to_owned();
    let first = hash();
    for (policy, cause) in [
        (format!("{rules}alow connect"), "did you mean"),
        (format!("{rules}allow read \"/opt\""), "policy.aee:5 adds or changes a rule on files"),
        (format!("{rules}allow syscall ptrace"), "system calls"),
        (format!("{rules}allow env \"A\""), "environment"),
        (format!("{rules}secret key = env \"HOME\""), "a secret"),
        (WORK.to_owned(), "a limit is gone, which was at policy.aee:4"),
        (format!("{rules}use \"./home/project/mine.aee\""), "where the sandbox can write"),
        (
            format!("{rules}allow npm install \"https://a.test\" locked \"./package-lock.json\""),
            "not read at the launch",
        ),
    ] {
        lab.policy(&policy);
        lab.try_host("aee-shim reload box").exits(1).says(cause).says("the old policy stays");
        assert_eq!(hash(), first);
    }
    lab.policy(&format!("# Lines may move.\nlimit memory 1GiB\n{WORK}allow http GET \"https://a.test/\""));
    lab.host("aee-shim reload box && aeepc build ../../policy.aee -o out");
    assert_eq!(hash() + "  out/plan.json\n", lab.host("sha256sum out/plan.json"));
}

#[test]
fn a_policy_that_was_replaced_in_the_workspace_is_shown_and_taken_only_by_its_hash() {
    let lab = Lab::new().file("own.aee", &format!("aee 1\n{WORK}"));
    let _live = Live::start(
        lab.command("aee-shim")
            .args("run -p own.aee --name box -- bash -c".split(' '))
            .arg("echo started; read -r _"),
    );
    lab.host(r#"echo 'allow connect "a.test:1"' >> own.aee; aee-shim reload box"#);
    let refused = lab.try_host("sed -i s/a.test/b.test/ own.aee; aee-shim reload box");
    refused
        .exits(1)
        .says(r#"gone: own.aee:4: allow connect "a.test:1""#)
        .says(r#"new: own.aee:4: allow connect "b.test:1""#);
    let again = format!("aee-shim reload box {}", refused.stderr.split_once("with: ").unwrap().1);
    lab.try_host(&format!("sed -i s/b.test/c.test/ own.aee; {again}")).exits(1).says("it has another");
    lab.host(&format!("sed -i s/c.test/b.test/ own.aee; {again}"));
}

#[test]
fn a_cancelled_mcp_call_can_no_longer_be_approved() {
    let lab = Lab::new();
    lab.policy(&format!("{WORK}ask mcp \"s\" tool \"erase\""));
    let call = json!({ "jsonrpc": "2.0", "id": 5, "method": "tools/call", "params": { "name": "erase" } });
    let cancel =
        json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 5 } });
    let client = format!("echo '{call}'; read -r _; echo '{cancel}'; read -r _");
    let script = format!(
        "echo started; ({client}) | aee-shim mcp --server s --name box -p ../../policy.aee -- sh -c 'cat > reached'"
    );
    let mut live = Live::start(lab.command("bash").args(["-c", &script]));
    lab.waiting();
    live.go();
    eventually("its record", || lab.host("aee-shim log box").contains("withdrawn"));
    lab.try_host("aee-shim approve box 1").exits(1);
    live.finish().prints("");
    assert!(!lab.read("reached").contains("erase"));
}

#[test]
fn an_mcp_call_waits_for_approval_while_others_pass_and_reload_changes_its_rules() {
    let lab = Lab::new();
    let rules = format!("{WORK}allow mcp \"s\" tool \"*\"\nask mcp \"s\" tool \"erase\"\n");
    lab.policy(&rules);
    let call = |id: u32, tool: &str| {
        let params = json!({ "name": tool, "arguments": { "path": "notes" } });
        format!("echo '{}'", json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params }))
    };
    let client = format!(
        "echo started >&3; {}; {}; {}; read -r _; {}",
        call(1, "erase"),
        call(2, "erase"),
        call(3, "read"),
        call(4, "read")
    );
    let script = format!(
        "exec 3>&1; ({client}) | aee-shim mcp --server s --name box -p ../../policy.aee -- sh -c 'cat > reached'"
    );
    let mut live = Live::start(lab.command("bash").args(["-c", &script]));
    eventually("both to wait", || lab.json("ps")["sandboxes"][0]["waiting"][1].is_object());
    eventually("the third call", || lab.has("reached") && lab.read("reached").contains("\"id\":3"));
    assert_eq!(lab.waiting()["detail"], r#"{"args":{"path":"notes"}}"#);
    assert!(!lab.read("reached").contains("erase"));
    lab.host("aee-shim approve box 1 && aee-shim reject box 2");
    eventually("the approved call", || lab.read("reached").contains("erase"));
    lab.policy(&format!("{rules}deny mcp \"s\" tool \"read\""));
    lab.host("aee-shim reload box");
    live.go();
    let run = live.finish();
    assert!(run.stdout.contains("was rejected") && run.stdout.contains("policy.aee:6"), "{run:#?}");
    assert_eq!(lab.read("reached").lines().count(), 2);
}
