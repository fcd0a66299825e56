//! Commands in a sandbox that stays.

use crate::support::{AGENT, Lab, Live, Run, WORK, eventually, needs};

#[test]
fn each_command_has_its_own_streams_directory_variables_and_status() {
    let lab = Lab::new().file("sub/file", "");
    let sandbox = lab.start("box", AGENT, &[]);
    let flags = ["--cwd", "sub", "--env", "A=1=2"];
    let run = Run::of(
        &mut sandbox.command(&flags, "ls; echo $A; echo kept > /tmp/f; echo bad >/dev/stderr; exit 7"),
    );
    assert_eq!((run.status, &*run.stdout, &*run.stderr), (7, "file\n1=2\n", "bad\n"));
    sandbox.exec("ls; echo \"[$A]\"; cat /tmp/f; test -c /dev/stdin").exits(0).prints("sub\n[]\nkept\n");
    sandbox.exec("kill -SEGV $$").exits(139);

    let exec = "aee-shim exec box --";
    assert_eq!(
        lab.host(&format!("head -c 30M /dev/urandom > ../big; {exec} cat < ../big | cmp - ../big")),
        ""
    );
    assert_eq!(lab.host(&format!("{exec} printf %s $'\\xff' | od -An -tx1")), " ff\n");
    assert_eq!(lab.host(&format!("{exec} yes | head -1; echo ${{PIPESTATUS[0]}}")), "y\n141\n");
    let in_turns = "for n in 1 2 3; do echo $n; echo $n >&2; done";
    assert_eq!(lab.host(&format!("{exec} sh -c '{in_turns}' 2>&1")), "1\n1\n2\n2\n3\n3\n");
    lab.try_host(&format!("{exec} echo lost > /dev/full")).exits(1).says("No space left");
    lab.try_host(&format!("{exec} absent")).exits(127).says("\"absent\" was not found");
    lab.try_host(&format!("{exec} ./sub/file")).exits(126);
    lab.try_host("aee-shim exec box --cwd absent -- true").exits(125).says("cannot enter");
}

#[test]
fn every_command_is_under_the_policy_and_hears_of_its_denials() {
    let outcome = |rule: &str| {
        let lab = Lab::new().file("key", "canary\n").file("../outside", "canary\n");
        let sandbox = lab.start("box", &format!("{WORK}{rule}"), &[]);
        let reads = [(); 2].map(|()| sandbox.exec("cat key; echo tried"));
        let beyond = sandbox.exec(
            "cat ../outside; unshare -U echo unshared; grep -E '^(CapEff|NoNewPrivs)' /proc/self/status",
        );
        beyond.prints("CapEff:\t0000000000000000\nNoNewPrivs:\t1\n");
        (reads, Run::of(&mut sandbox.command(&["--env", "AWS_KEY=1"], "echo $AWS_KEY")))
    };
    let (reads, variable) = outcome("");
    assert_eq!((&*reads[1].stdout, &*variable.stdout), ("canary\ntried\n", "1\n"), "control");
    let (reads, variable) = outcome("deny read \"./key\"\ndeny env \"AWS_*\"");
    for read in reads {
        read.prints("tried\n").says("denied read \"./key\" by policy.aee:4");
    }
    variable.exits(125).prints("").says("deny env");
}

#[test]
fn a_command_gets_none_of_the_shims_descriptors_and_cannot_look_into_its_processes() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &[]);
    sandbox.exec("exec ls /proc/self/fd").prints("0\n1\n2\n3\n");
    let look =
        "for pid in $(pgrep -x aee-launcher) $$; do head -c1 /proc/$pid/maps >/dev/null 2>&1; echo $?; done";
    sandbox.exec(look).prints("1\n1\n0\n");
}

#[test]
fn a_server_outlives_its_command_and_a_later_one_can_end_it() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &[]);
    let server = "(while head -c 100000 /dev/zero; do echo >> rounds; sleep 0.01; done) >&2 & echo $! > pid; echo started";
    sandbox.exec(server).exits(0).prints("started\n");
    eventually("far more output than a pipe holds", || lab.has("rounds") && lab.read("rounds").len() > 40);
    sandbox.exec("readlink /proc/$(cat pid)/cwd && kill $(cat pid)").exits(0);
}

#[test]
fn a_timeout_ends_all_that_its_command_started_and_nothing_else() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &[]);
    sandbox.exec("sleep 601 &").exits(0);
    let mut beside = Live::start(&mut sandbox.command(&[], "echo up; read -r _; echo alive"));
    let stubborn = "trap '' TERM; (setsid sleep 602 &); sleep 603 & echo up; wait";
    Run::of(&mut sandbox.command(&["--timeout", "2"], stubborn))
        .exits(124)
        .prints("up\n")
        .says("timeout of 2 s");
    assert_eq!(["sleep 601", "sleep 602", "sleep 603"].map(|line| sandbox.runs(line)), [true, false, false]);
    beside.finish().exits(0).prints("alive\n");
}

#[test]
fn signals_are_passed_on_and_a_killed_client_takes_its_command_along() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &[]);
    let mut trapping =
        Live::start(&mut sandbox.command(&[], "trap 'exit 9' INT; echo up; while sleep 0.05; do :; done"));
    trapping.signal("INT");
    trapping.finish().exits(9);

    let client = Live::start(&mut sandbox.command(&[], "setsid sleep 604 & echo up; wait"));
    eventually("the child's start", || sandbox.runs("sleep 604"));
    client.signal("KILL");
    eventually("the child's end", || !sandbox.runs("sleep 604"));
}

#[test]
fn many_commands_run_at_once() {
    let lab = Lab::new();
    let _sandbox = lab.start("box", WORK, &[]);
    let wait_for_all = "touch up-$0; until [ $(ls up-* | wc -l) = 30 ]; do sleep 0.2; done; echo $0; exit $0";
    let all = format!(
        "for n in $(seq 30); do (echo $(aee-shim exec box -- sh -c '{wait_for_all}' $n; echo $?)) & done | sort -n"
    );
    assert_eq!(lab.host(&all), String::from_iter((1..=30).map(|n| format!("{n} {n}\n"))));
}

#[test]
fn killing_everything_inside_leaves_the_sandbox_taking_commands() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &[]);
    sandbox.exec("sleep 605 &").exits(0);
    sandbox
        .exec("kill -9 $PPID; pkill -9 -x aee-launcher; pkill -STOP -x aee-launcher; kill -9 -1; echo done")
        .prints("done\n");
    eventually("the end of the others", || !sandbox.runs("sleep 605"));
}

#[test]
fn exec_joins_a_sandbox_that_run_started() {
    let lab = Lab::new();
    let mut agent = lab.live(AGENT, "echo from the agent > /tmp/note; pause; cat /tmp/reply");
    let name = lab.json("ps")["sandboxes"][0]["name"].as_str().unwrap().to_owned();
    let shell = format!("aee-shim exec {name} -- sh -c 'cat /tmp/note; echo from the shell > /tmp/reply'");
    assert_eq!(lab.host(&shell), "from the agent\n");
    let mut waiting =
        Live::start(lab.command("aee-shim").args(["exec", &name, "--", "sh", "-c", "echo up; sleep 60"]));
    agent.finish().exits(0).prints("from the shell\n");
    waiting.finish().exits(137).says("the sandbox ended");
}

#[test]
fn a_paused_or_ended_sandbox_refuses_and_a_pause_stops_a_timeouts_clock() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, &[]);
    let mut running =
        Live::start(&mut sandbox.command(&["--timeout", "4"], "echo up; read -r _; echo alive"));
    lab.host("aee-shim pause box");
    sandbox.exec("echo ran").exits(125).prints("").says("paused");
    lab.host("sleep 4; aee-shim resume box");
    running.finish().exits(0).prints("alive\n");
    lab.host("aee-shim kill box");
    sandbox.exec("echo ran").exits(125).prints("").says("no sandbox named box");
}

#[test]
fn a_policy_without_the_launchers_calls_still_runs_and_says_why_nothing_can_join() {
    let lab = Lab::new();
    let rules = format!("{WORK}deny syscall setsid");
    let mut agent = lab.live_with(&rules, &["--name", "box"], "pause");
    lab.try_host("aee-shim exec box -- true").exits(125).says("does not allow syscall setsid");
    assert_eq!(agent.finish().stderr, "");
    lab.try_host("aee-shim start -p ../../policy.aee").exits(125).says("does not allow syscall setsid");
}

#[test]
fn from_a_terminal_a_command_has_a_terminal_of_its_own() {
    needs!("script");
    let lab = Lab::new()
        .file("inner", "stty size; tty | grep -c pts; echo direct > /dev/tty; test -t 0 -a -t 2; exit 4");
    let _sandbox = lab.start("box", WORK, &[]);
    let outer = "stty rows 31 cols 97; aee-shim exec box -- sh inner; echo $?; aee-shim exec box -- sh -c \"test -t 1 || echo piped\" | cat";
    assert_eq!(
        lab.host(&format!("script -qec '{outer}' /dev/null <> <(:)")),
        "31 97\r\n1\r\ndirect\r\n4\r\npiped\r\n"
    );
}

#[test]
fn a_slow_terminal_gets_all_of_the_output() {
    let reader = "import os, pty, time
pid, master = pty.fork()
if not pid: os.execvp('aee-shim', 'aee-shim exec box -- seq 8000'.split())
seen = b''
try:
    while True: time.sleep(0.2); seen += os.read(master, 4096)
except OSError: print(seen.split() == [b'%d' % n for n in range(1, 8001)])";
    let lab = Lab::new();
    let _sandbox = lab.start("box", WORK, &[]);
    assert_eq!(Run::of(lab.command("python3").args(["-c", reader])).ok(), "True\n");
}

#[test]
fn a_stopped_launcher_is_an_error_and_no_hang() {
    let lab = Lab::new();
    let _agent = lab.live_with(
        WORK,
        &["--name", "box"],
        "until pkill -STOP -x aee-launcher; do sleep 0.1; done; pause",
    );
    lab.try_host("aee-shim exec box --timeout 1 -- echo ran")
        .exits(125)
        .prints("")
        .says("did not start in time");
}
