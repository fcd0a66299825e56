//! `--trace`.

use crate::support::{AGENT, Lab, needs};

const TRACE: &[&str] = &["--trace"];

#[test]
fn each_denial_is_named_and_its_line_allows_it() {
    needs!("python3", "unshare");
    let lab = Lab::new()
        .file("../notes/a", "a")
        .file("../out/.keep", "")
        .file("../store/rc", "rc")
        .file("../tool/run", "#!/bin/sh\n");
    lab.host("chmod +x ../tool/run; ln -s store/rc ../.rc; ln -s notes ../linked; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"../socket\")'");
    let connect = "python3 -c 'import socket\ntry: socket.socket(socket.AF_UNIX).connect(\"../socket\")\nexcept ConnectionRefusedError: pass'";
    for (script, request) in [
        ("cat ~/notes/a", r#"read "~/notes/a""#),
        ("cd /tmp; cat ..$HOME/./project/../notes/a", r#"read "~/notes/a""#),
        ("ls ~/notes", r#"read "~/notes""#),
        ("cat ~/.rc", r#"read "~/store/rc""#),
        ("cat ~/linked/a", r#"read "~/notes/a""#),
        ("echo b > ~/out/new", r#"write "~/out/new""#),
        ("~/tool/run", r#"exec "~/tool/run""#),
        (connect, r#"socket "~/socket""#),
        ("unshare -U true", "syscall unshare"),
        (
            "python3 -c 'import socket; socket.socket(16, 3, 15)'",
            "syscall socket when { arg0 == 0x10 && arg2 == 0xf }",
        ),
    ] {
        let (untraced, run) = (lab.shell(AGENT, script), lab.shell_with(AGENT, TRACE, script));
        assert!(run.status != 0 && run.status == untraced.status, "{run:#?}");
        run.says(&format!("aee: denied {request}"));
        let line = run.stderr.lines().rev().find_map(|line| line.split_once("add: ")).unwrap().1;
        lab.shell(&format!("{AGENT}{line}"), script).exits(0);
    }
}

#[test]
fn a_deny_is_named_by_file_and_line_and_still_holds() {
    let lab = Lab::new().file(".env", "secret").file("fixed", "kept").file("../.ssh/id", "secret");
    let rules = format!(
        "{AGENT}deny read \"./.env\", \"~/.ssh\"\ndeny write \"./fixed\" because \"it is signed\"\ndeny syscall mkdir, mkdirat"
    );
    let run = lab.shell_with(
        &rules,
        &["--trace", "--audit", "../log"],
        "cat .env ~/.ssh/id; echo x > fixed; rm fixed; mkdir new",
    );
    run.prints("")
        .says(r#"denied read "./.env" by policy.aee:3; to allow it, add to that rule: except "./.env""#)
        .says(r#"denied read "~/.ssh/id" by policy.aee:3"#)
        .says(r#"denied write "./fixed" by policy.aee:4 (it is signed)"#)
        .says("by policy.aee:5; to allow it, take mkdir");
    assert!(lab.read("fixed") == "kept" && !lab.has("new"));
    assert_eq!(lab.events("../log").iter().filter(|event| event["action_id"] == 2).count(), 4);
}

#[test]
fn an_ordinary_failure_is_not_blamed_on_the_sandbox() {
    let lab = Lab::new().file("closed", "").file("plain", "");
    let script = "chmod 0 closed; cat closed missing ~/missing /etc/shadow /opt/missing; ./plain; missing; mkdir . no/such; \
                  touch /usr/new /tmp/new ~/.new; mv /tmp/new /tmp/other; ls / /proc/self/fd > /dev/null; echo done";
    assert_eq!(lab.shell_with(AGENT, TRACE, script).quietly(), "done\n");
}

#[test]
fn it_starts_under_a_policy_that_forbids_sending_the_listener() {
    let run =
        Lab::new().shell_with(&format!("{AGENT}deny syscall sendmsg\nlimit processes 1"), TRACE, "echo done");
    assert_eq!(run.ok(), "done\n");
}
