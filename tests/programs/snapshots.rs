//! Snapshots, forks and rollbacks of a sandbox that is running, and `changes --patch`.

use proptest::collection::vec;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::TestRunner;

use crate::layers::{SURVEY, edit};
use crate::support::{AGENT, Lab, Live, WORK, eventually, needs, needs_network};

const LAYERED: &[&str] = &["--copy-on-write"];

#[test]
fn a_rollback_puts_the_files_back_under_processes_that_go_on() {
    let lab = Lab::repository("echo 0 > count");
    let sandbox = lab.start("box", AGENT, LAYERED);
    let mut server = Live::start(&mut sandbox.command(&[], "mkfifo pipe; echo up; read -r _; cat count; ls"));
    sandbox.exec("echo 1 > count; git -c user.name=a -c user.email=a@a.test commit -qam one; touch -d yesterday built").exits(0);
    lab.host("aee-shim snapshot box one && aee-shim fork box twin");
    sandbox
        .exec(
            "echo 2 > count; git -c user.name=a -c user.email=a@a.test commit -qam two; rm README; mkdir new",
        )
        .exits(0);
    lab.try_host("aee-shim snapshot box one").exits(1).says("another snapshot named one");
    lab.try_host("aee-shim rollback box none").exits(1).says("it has: one");
    lab.try_host("aee-shim apply box").exits(1).says("in use");
    assert!(lab.host("aee-shim changes box").contains("deleted  README\n"));

    lab.host("aee-shim rollback box one");
    server.finish().prints("1\nREADME\nbuilt\ncount\npipe\n");
    sandbox.exec("git log --format=%s; git fsck; find count built -mmin -5").prints("one\nfirst\ncount\n");
    lab.start("twin", AGENT, LAYERED).exec("echo twin >> count; cat count").prints("1\ntwin\n");
    assert_eq!(lab.read("count"), "0\n");

    // What was rolled back is no change, even once the host has moved on.
    lab.host("echo edited > README");
    drop(sandbox);
    lab.host("aee-shim apply box");
    assert_eq!(lab.host("cat count README; git log --format=%s"), "1\nedited\none\nfirst\n");
}

#[test]
fn random_turns_match_a_plain_directory_while_running_and_afterwards() {
    let mut runner = TestRunner::deterministic();
    let lab = Lab::new().file("a/a/a", "1").file("a/b", "2").file("b/c/a", "3").file("c", "4");
    lab.host("cp -a . ../model");
    let mut sandbox = lab.start("box", WORK, LAYERED);
    for turn in 0..110 {
        let (edits, back) = (vec(edit(), 1..6), 0..turn + 1).new_tree(&mut runner).unwrap().current();
        let script = format!("exec 2>/dev/null; {}; echo {turn} > turn; {SURVEY}; ls -AR", edits.join("; "));
        assert_eq!(
            sandbox.exec(&script).stdout,
            lab.host(&format!("cd ../model; {script}")),
            "{turn}: {script}"
        );
        let returns = turn >= 50 && turn % 3 == 0;
        if returns && turn % 2 == 0 {
            lab.host("aee-shim rollback box 7 && rm -r ../model && cp -a ../model7 ../model");
        }
        lab.host(&format!("aee-shim snapshot box {turn} && cp -a ../model ../model{turn}"));
        if returns {
            lab.host(&format!(
                "aee-shim rollback box {back} && rm -r ../model && cp -a ../model{back} ../model"
            ));
        }
        if turn % 25 == 24 && turn > 50 {
            drop(sandbox);
            sandbox = lab.start("box", WORK, LAYERED);
        }
    }
    drop(sandbox);
    lab.host("aee-shim fork box twin");
    for turn in (0..110).step_by(7) {
        lab.host(&format!("aee-shim rollback twin {turn}"));
        let seen = lab.shell_with(WORK, &["--copy-on-write", "--name", "twin"], SURVEY).stdout;
        assert_eq!(seen, lab.host(&format!("cd ../model{turn}; {SURVEY}")), "{turn}");
    }
    lab.host("aee-shim apply box");
    assert_eq!(lab.host(SURVEY), lab.host(&format!("cd ../model; {SURVEY}")));
}

#[test]
fn a_snapshot_has_what_was_written_through_a_mapping_and_outlasts_a_killed_shim() {
    let mapper = "import mmap, sys
file = open('data', 'r+b'); memory = mmap.mmap(file.fileno(), 0)
for letter in b'ab': memory[0] = letter; print(flush=True); sys.stdin.readline()";
    let lab = Lab::new().file("data", "-").file("mapper.py", mapper);
    let sandbox = lab.start("box", WORK, LAYERED);
    sandbox.exec("truncate -s 100G sparse; ln -s /etc/passwd link").exits(0);
    let mut mapping = Live::start(&mut sandbox.command(&[], "python3 mapper.py"));
    lab.host("aee-shim snapshot box a");
    mapping.go();
    mapping.line();
    lab.host(&format!("aee-shim snapshot box b && kill -9 {}", sandbox.status["pid"]));
    for label in ["a", "b"] {
        eventually("the lock", || lab.try_host(&format!("aee-shim rollback box {label}")).status == 0);
        let seen = lab.shell_with(
            WORK,
            &["--copy-on-write", "--name", "box"],
            "cat data; readlink link; stat -c %b sparse",
        );
        seen.prints(&format!("{label}/etc/passwd\n0\n"));
    }
}

#[test]
fn a_patch_makes_the_same_files_as_the_layer_has() {
    needs!("git");
    let lab = Lab::repository(
        "seq 100 > long; printf a > bare; echo x > swapped; echo x > mode; mkdir d; echo 1 > d/f; printf 'a\\r\\n' > dos; touch gone",
    );
    let sandbox = lab.start("box", AGENT, LAYERED);
    let edits = r#"sed -i '1d; 50s/.*/half/; 53d; $a end' long; printf b >> bare; ln -sf long swapped; chmod +x mode; rm -r d gone; echo 2 > d
        printf '\xe9\e[2J\r\n' >> dos; touch empty; echo odd > $'a "b"\n\xff'; git add -A"#;
    let survey = SURVEY.replace("-mindepth 1", "-mindepth 1 -name .git -prune -o");
    let inside = sandbox.exec(&format!("{edits}; {survey}")).ok();
    let on_terminal = lab.host("script -qec 'aee-shim changes box --patch' /dev/null");
    assert!(on_terminal.contains("+half\r\n") && !on_terminal.contains('\x1b'), "{on_terminal}");
    assert_eq!(
        lab.host(&format!(
            "cp -a . ../copy; cd ../copy; aee-shim changes box --patch | git apply && {survey}"
        )),
        inside
    );

    lab.host("echo host >> long");
    sandbox.exec("printf '\\0' > binary").exits(0);
    let patch = lab.try_host("aee-shim changes box --patch");
    assert!(
        !patch
            .says("left out binary: it is not text")
            .says("left out long: changed on the host")
            .stdout
            .contains("a/long")
    );
}

#[test]
fn each_model_turn_that_changed_files_can_be_undone() {
    needs_network!();
    let lab = Lab::new().networked();
    let turn = r#"curl -fsS -o /dev/null --json '{"model": "small", "messages": []}' https://chat.test/v1/chat/completions"#;
    let rules = format!("{WORK}allow model \"https://chat.test/v1\"");
    let labels = |flags: &[&str]| {
        let sandbox = lab.start(&flags.len().to_string(), &rules, flags);
        sandbox
            .exec(&format!("{turn}; echo 1 > f; {turn}; cat f; touch t; rm t; {turn}; echo 2 > f; {turn}"))
            .quietly();
        (lab.json("ps")["sandboxes"][0]["snapshots"].clone(), sandbox)
    };
    assert_eq!(labels(LAYERED).0, serde_json::json!([]), "control");
    let (labels, sandbox) = labels(&["--copy-on-write", "--snapshot-turns"]);
    assert_eq!(labels, serde_json::json!(["turn-0", "turn-1", "turn-2"]));
    for (label, files) in [("turn-1", "1\n"), ("turn-0", ""), ("turn-2", "2\n")] {
        lab.host(&format!("aee-shim rollback 2 {label}"));
        sandbox.exec("cat f").prints(files);
    }
}

#[test]
fn looking_at_the_changes_keeps_no_copies_and_changes_no_outcome() {
    let lab = Lab::new();
    let sandbox = lab.start("box", WORK, LAYERED);
    lab.host("aee-shim snapshot box start");
    sandbox.exec("echo 1 > kept; mkdir out; echo x > out/x").exits(0);
    for round in 1..=5 {
        sandbox.exec("echo >> log").exits(0);
        assert!(lab.host("aee-shim changes box --patch").contains(&format!("@@ -0,0 +1,{round} @@\n+\n")));
    }
    assert_eq!(lab.host("ls ~/.local/state/aee/layers/data | wc -l"), "2\n");
    sandbox.exec("rm -r out").exits(0);
    lab.host("mkdir out; echo host > out/own");
    drop(sandbox);
    assert_eq!(lab.host("aee-shim apply box >&2; cat kept out/*"), "1\nhost\n");
}

#[test]
fn a_rollback_makes_room_on_a_full_disk_and_leaves_no_half_of_a_file() {
    needs!("unshare");
    let lab = Lab::new().file("big", &"x".repeat(3 << 20));
    lab.policy(WORK);
    let script = r#"mkdir ../small; mount -t tmpfs -o size=8m none ../small; export XDG_STATE_HOME=$PWD/../small
        aee-shim start -p ../../policy.aee --name box --copy-on-write --owner $$ >&2; aee-shim snapshot box first >&2
        aee-shim exec box -- sh -c "rm big; cat /dev/zero > zfill; chmod 500 ."; aee-shim rollback box first
        aee-shim exec box -- sh -c "ls -A; wc -c < big; test -w ."; aee-shim exec box -- rm big
        cat /dev/zero > ../small/host; aee-shim rollback box first || aee-shim exec box -- ls -A; aee-shim kill box"#;
    let run = lab.try_host(&format!("unshare -Urm bash -c '{script}'"));
    run.says("No space left").prints("box: back at first\nbig\n3145728\nbox: killed\n");
}
