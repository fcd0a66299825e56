//! The log's records of programs and of changes to files. `landlock_only` runs the same tests without
//! namespaces.

use serde_json::Value;

use crate::support::{AGENT, Lab, Run, WORK, eventually, is_activity, is_landlock_only, needs, scaled};

const AUDIT: &[&str] = &["--audit", "../log"];
const RECENT: &str = "../.local/state/aee/run/box.log";
const PROGRAM_STARTED: u64 = 100_701;
const PROGRAM_ENDED: u64 = 100_702;

fn text<'a>(event: &'a Value, pointer: &str) -> &'a str {
    event.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

fn of_type(events: &[Value], type_uid: u64) -> impl Iterator<Item = &Value> {
    events.iter().filter(move |event| is_activity(event) && event["type_uid"] == type_uid)
}

#[track_caller]
fn started<'a>(events: &'a [Value], command: &str) -> &'a Value {
    let found = of_type(events, PROGRAM_STARTED).find(|event| event["process"]["cmd_line"] == command);
    &found.unwrap_or_else(|| panic!("no {command} in {:#?}", messages(events)))["process"]
}

fn status(events: &[Value], process: &Value) -> Option<u64> {
    of_type(events, PROGRAM_ENDED).find(|event| event["process"]["uid"] == process["uid"])?["exit_code"]
        .as_u64()
}

fn messages(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| text(event, "/message")).collect()
}

/// Each change as its activity, its type and its paths, which are relative if they lie in the workspace.
fn changes(lab: &Lab, events: &[Value]) -> Vec<String> {
    let workspace = format!("{}/", lab.workspace().display());
    let brief = |event: &Value| {
        let activity =
            ["", "create", "", "update", "delete", "rename"][event["activity_id"].as_u64().unwrap() as usize];
        let paths = [text(event, "/file/path"), text(event, "/file_result/path")].join(" ");
        format!("{activity} {} {}", event["file"]["type_id"], paths.trim_end().replace(&workspace, ""))
    };
    events.iter().filter(|event| is_activity(event) && event["class_uid"] == 1001).map(brief).collect()
}

fn omitted(events: &[Value]) -> u64 {
    events.iter().filter_map(|event| event["unmapped"]["aee"]["omitted"].as_u64()).sum()
}

#[test]
fn each_program_has_its_arguments_its_parent_and_its_status() {
    let lab = Lab::new();
    let script = "sleep 99 & (ls 'no such' ''; :); sh -c 'kill -TERM $$'; env A=b true; ./missing
        until [ $(cat /proc/$!/comm) = sleep ]; do :; done; exit 3";
    lab.shell_with(WORK, AUDIT, script).exits(3);
    let events = lab.events("../log");
    let shell = &of_type(&events, PROGRAM_STARTED).next().unwrap()["process"];
    assert!(shell["name"] == "bash" && shell["parent_process"].is_null(), "{shell}");
    assert_eq!(status(&events, shell), Some(3));
    for (command, expected) in [
        ("ls 'no such' ''", Some(2)),
        ("sh -c 'kill -TERM $$'", Some(143)),
        ("env A=b true", None),
        ("sleep 99", Some(137)),
    ] {
        let process = started(&events, command);
        assert_eq!(
            (status(&events, process), &process["parent_process"]["uid"]),
            (expected, &shell["uid"]),
            "{command}"
        );
    }
    let (env, replacement) = (started(&events, "env A=b true"), started(&events, "true"));
    assert_eq!([&replacement["pid"], &replacement["parent_process"]["uid"]], [&env["pid"], &env["uid"]]);
    assert!(
        text(replacement, "/file/path").ends_with("/bin/true") && status(&events, replacement) == Some(0)
    );
    assert!(of_type(&events, PROGRAM_STARTED).all(|event| event["process"]["name"] != "missing"));

    let last = events.last().unwrap();
    assert!(!is_activity(last) && last["exit_code"] == 3 && omitted(&events) == 0, "{last}");
    assert!(events.iter().all(|event| event["activity_name"] != "Gap"));
    assert!(lab.host("aee-shim log ../log").contains("exec \"ls\" ended with status 2"));
    // Away from its ledger, a log that is cut short looks like a live run's.
    let elsewhere =
        "XDG_STATE_HOME=$PWD/elsewhere aee-shim log --verify cut --key ~/.local/state/aee/audit/key.pub";
    lab.try_host(&format!("head -n -1 ../log > cut; {elsewhere}")).exits(0).says("no exit record");
}

#[test]
fn scripts_and_threads_are_recorded_as_the_kernel_ran_them() {
    needs!("python3");
    let lab = Lab::new().file("job", "#!/bin/sh -e\nexit 4\n").file(
        "threads.py",
        "import os, threading
def work(): open('made', 'w'); os.execv('/bin/ls', ['disguised', 'made'])
threading.Thread(target=work).start(); threading.Event().wait()",
    );
    let script = "chmod +x job; ./job a; cp job /tmp; /tmp/job b; cp /bin/true /tmp; /tmp/true c; /usr/bin/python3 threads.py";
    lab.shell_with(AGENT, AUDIT, script).quietly();
    let events = lab.events("../log");
    for command in ["/bin/sh -e ./job a", "/bin/sh -e /tmp/job b"] {
        assert_eq!(status(&events, started(&events, command)), Some(4));
    }
    assert_eq!(started(&events, "/tmp/true c")["file"]["path"], "/tmp/true");
    let (python, ls) = (started(&events, "/usr/bin/python3 threads.py"), started(&events, "disguised made"));
    assert!(
        ls["name"] == "ls" && ls["pid"] == python["pid"] && ls["parent_process"]["uid"] == python["uid"],
        "{ls}"
    );
    let made = events.iter().find(|event| event["file"]["name"] == "made").unwrap();
    assert_eq!(made["actor"]["process"]["uid"], python["uid"]);
}

#[test]
fn each_change_to_a_file_is_recorded_and_no_failure_is() {
    needs!("python3");
    let script = "echo a > new; echo b >> new; echo c >> new; echo d >> old; chmod 600 old; mkdir dir; ln -s old soft
        ln old hard; mv new dir/moved; mv tree trunk; mkfifo pipe; rm hard soft dir/moved; rmdir dir; : > /tmp/own
        python3 -Bc 'import os, socket; os.truncate(\"old\", 1); socket.socket(socket.AF_UNIX).bind(\"socket\")'
        cat old > /dev/null; echo name > /proc/self/comm; exec 3<> pipe; chmod 600 old
        rm absent; mkdir trunk; rmdir trunk; : > /etc/new; true";
    let expected = [
        "create 1 new",
        "update 1 old",
        "update 1 old",
        "create 2 dir",
        "create 7 soft",
        "create 1 hard",
        "rename 1 new dir/moved",
        "rename 2 tree trunk",
        "create 6 pipe",
        "delete 1 hard",
        "delete 7 soft",
        "delete 1 dir/moved",
        "delete 2 dir",
        "create 1 /tmp/own",
        "update 1 old",
        "create 5 socket",
    ];
    let layered: &[&[&str]] = if is_landlock_only() { &[] } else { &[&["--copy-on-write"]] };
    for flags in [&[][..]].iter().chain(layered) {
        for rules in [WORK, AGENT] {
            let lab = Lab(Lab::new().file("old", "text").file("tree/leaf", "").0, flags);
            lab.shell_with(rules, AUDIT, script).exits(0);
            assert_eq!(changes(&lab, &lab.events("../log")), expected, "{flags:?} {rules}");
        }
    }
}

#[test]
fn a_staged_file_is_recorded_only_if_it_is_put_in_place() {
    needs!("git");
    let lab = Lab::repository("echo one > .envrc");
    lab.host("rm .envrc");
    let script = "git config core.fsmonitor ./run; git checkout -q .envrc";
    lab.shell_with(AGENT, AUDIT, script).exits(0).says("denied write");
    let changes = changes(&lab, &lab.events("../log"));
    assert!(changes.contains(&"create 1 .envrc".to_owned()), "{changes:#?}");
    assert!(!changes.iter().any(|change| change.ends_with(".git/config")), "{changes:#?}");
}

#[test]
fn a_named_sandbox_shows_its_activity_while_it_runs() {
    let lab = Lab::new();
    let mut live = lab.live_with(WORK, &["--name", "box"], "touch made; pause");
    eventually("the records", || {
        let shown = lab.host("aee-shim log box");
        ["started: touch made", "/made\"", "exec \"touch\" ended with status 0"]
            .iter()
            .all(|text| shown.contains(text))
    });
    live.go();
    live.finish().quietly();
}

#[test]
fn no_command_line_in_the_log_holds_a_credential() {
    let lab = Lab::new().file("../key", "declared-canary").file("copy", "declared-canary");
    let script = "env true --password canary1 -u me:canary2 https://me:canary3@a.test/?token=canary4 visible
        sh -c 'DB_PASSWORD=canary5 true'; sh -c 'echo canary6 | true --password-stdin'
        env true \"$(< copy)\"; touch \"$(< copy)\"";
    let rules = format!("{WORK}secret key = file \"~/key\"");
    lab.shell_with(&rules, AUDIT, script).exits(0);
    let log = lab.read("../log");
    assert!(lab.has("declared-canary") && !log.contains("canary"), "{log}");
    let events = lab.events("../log");
    assert!(
        text(&events[0], "/process/cmd_line").contains("--password withheld-by-aee -u me:withheld-by-aee")
    );
    started(&events, "true withheld-by-aee");
    started(
        &events,
        "true --password withheld-by-aee -u me:withheld-by-aee 'https://withheld-by-aee@a.test/?token=withheld-by-aee' visible",
    );
}

#[test]
fn a_huge_command_line_is_cut() {
    let lab = Lab::new();
    lab.shell_with(WORK, AUDIT, "/bin/true $(seq 100000); /bin/true a $(printf %0100000d 1)").quietly();
    let events = lab.events("../log");
    assert!(lab.read("../log").len() < 32 << 10);
    started(&events, "/bin/true a …");
    let is_cut = |line: &str| line.starts_with("/bin/true 1 2 3") && line.ends_with(" …");
    assert!(events.iter().any(|event| is_cut(text(event, "/process/cmd_line"))));
}

#[test]
fn a_flood_is_counted_and_pushes_no_denial_out_of_the_recent_records() {
    let (files, programs) = (scaled(10_000, 1_000_000), scaled(2000, 20_000));
    let script = format!(
        ": > .envrc; for ((n = 0; n < {files}; n++)); do : > /tmp/$n; done
        for ((n = 0; n < {programs}; n++)); do /bin/true; done"
    );
    let lab = Lab::new();
    let run = lab.shell_with(AGENT, &["--name", "box"], &script);
    assert_eq!(run.exits(0).stderr.matches("aee:").count(), 1, "{run:#?}");
    let events = lab.events(RECENT);
    assert!(events.iter().any(|event| text(event, "/message").starts_with("denied write \"./.envrc\"")));
    let recorded = events.iter().filter(|event| is_activity(event)).count() as u64;
    assert!(omitted(&events) > files / 2 && !lab.has(&format!("{RECENT}.1")));
    assert_eq!(recorded + omitted(&events), files + 2 * (programs + 1));
    assert_eq!(of_type(&events, PROGRAM_STARTED).count(), of_type(&events, PROGRAM_ENDED).count());
}

#[test]
fn a_stopped_supervisor_holds_nothing_up_and_loses_nothing() {
    let lab = Lab::new();
    let mut live = lab.live_with(WORK, AUDIT, "pause; for n in {1..5000}; do : > /tmp/$n; done; echo done");
    live.signal("STOP");
    live.go();
    assert_eq!(live.line(), "done\n");
    live.signal("CONT");
    live.finish().quietly();
    assert_eq!(changes(&lab, &lab.events("../log")).len(), 5000);
}

fn gaps(lab: &Lab) -> Vec<Value> {
    lab.events("../log").into_iter().filter(|event| event["activity_name"] == "Gap").collect()
}

#[test]
fn programs_under_a_debugger_are_said_to_be_missing() {
    needs!("strace");
    let lab = Lab::new();
    let rules = format!("{WORK}allow syscall ptrace, process_vm_readv");
    lab.shell_with(&rules, AUDIT, "/bin/true").quietly();
    assert!(gaps(&lab).is_empty(), "control");
    let run = lab.shell_with(&rules, AUDIT, "for n in 1 2; do strace -o /dev/null touch made$n; done");
    assert_eq!(
        (run.exits(0).stderr.matches("under a debugger").count(), gaps(&lab).len()),
        (1, 1),
        "{run:#?}"
    );
    assert_eq!(changes(&lab, &lab.events("../log")), ["create 1 made1", "create 1 made2"]);
}

#[test]
fn a_host_that_refuses_tracing_is_named_and_files_are_still_recorded() {
    needs!("strace");
    let lab = Lab::new();
    // The command then has a tracer already.
    let mut shim = lab.command("strace");
    shim.args(["-f", "-e", "none", "-o", "/dev/null", "aee-shim", "run", "-p"]).arg(lab.policy(WORK));
    Run::of(shim.args(AUDIT).args(["--", "touch", "made"])).exits(0).says("the log will name no programs");
    assert_eq!(
        (gaps(&lab).len(), changes(&lab, &lab.events("../log"))),
        (1, vec!["create 1 made".to_owned()])
    );
}
