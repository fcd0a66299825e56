//! What changes while the sandbox runs: protected files that appear, and covered ones that the host replaces.

use crate::support::{AGENT, Lab, WORK, eventually};

#[test]
fn a_denied_file_that_appears_is_moved_aside_at_once_and_not_deleted() {
    let lab = Lab::new();
    let script = "mkdir -p deploy/new; echo planted > deploy/new/key; pause";
    let mut live = lab.live(&format!("{WORK}deny write \"./deploy/new/key\" because \"it ships\""), script);
    eventually("the file is moved while the command runs", || !lab.has("deploy/new/key"));
    live.finish().says("denied write \"./deploy/new/key\" by policy.aee:4 (it ships): moved aside to");
    assert_eq!(lab.host("cat ~/.local/state/aee/aside/*/*/key"), "planted\n");

    lab.live(WORK, script).finish();
    assert_eq!(lab.read("deploy/new/key"), "planted\n", "control");
}

#[test]
fn no_way_of_making_a_denied_file_outlasts_the_run() {
    let ways = [
        "mkdir a; echo x > a/conf",
        "mkdir b; echo x > b/conf; mv b a",
        "mkdir b; echo x > b/conf; ln -s b a",
        "mkdir a; echo x > b; ln b a/conf",
        "mkdir a; echo x > b; ln -s ../b a/conf",
        "mkdir b; echo x > b/conf; chmod 500 b; mv b a; chmod 500 .",
        "mkdir b; echo x > b/conf; chmod 100 b; mv b a",
        "mkdir a; setsid bash -c 'for n in {1..20000}; do echo x > a/conf; : > begun; done' & until [ -e begun ]; do :; done; sleep 0.1",
    ];
    for way in ways {
        let made = |rule: &str| {
            let lab = Lab::new();
            lab.shell(&format!("{WORK}{rule}"), way);
            let made = lab.try_host("test -e a/conf").status == 0;
            lab.host("chmod -R u+rwx ~");
            made
        };
        assert!(made(""), "control: {way}");
        for rule in ["deny write \"./a/conf\"", "deny write \"./**/conf\"", "deny read, write \"./a/conf\""] {
            assert!(!made(rule), "{rule}: {way}");
        }
    }
}

#[test]
fn closing_a_directory_that_cannot_be_moved_hides_nothing() {
    let rules = format!(
        "{WORK}allow write \"~/other\"\ndeny write \"./**/conf\", \"~/other/**/conf\"\ndeny exec \"./data\""
    );
    for (top, flags) in
        [(".", &[][..]), ("../other", &[]), ("data", &[]), (".", &["--isolation", "landlock"])]
    {
        for mode in ["300", "000"] {
            let made = |rules: &str| {
                let lab = Lab::new();
                lab.host("mkdir data ../other");
                let rules = if flags.is_empty() { rules } else { rules.split("deny exec").next().unwrap() };
                let script = format!("cd {top}; mkdir {{1..1500}} a; echo x > a/conf; chmod {mode} .");
                lab.shell_with(rules, flags, &script).exits(0);
                crate::support::Run::of(
                    lab.command("chmod").current_dir("/").arg("-R").arg("u+rwx").arg(lab.home()),
                )
                .ok();
                lab.has(&format!("{top}/a/conf"))
            };
            assert!(made(&rules.replace("conf", "else")), "control: {top} {mode}");
            assert!(!made(&rules), "{top} {mode} {flags:?}");
        }
    }
}

#[test]
fn a_planted_link_is_moved_and_what_it_leads_to_is_not() {
    let lab = Lab::new().file("notes/conf", "the user's");
    lab.shell(&format!("{WORK}deny write \"./a/conf\", \"./b\""), "ln -s notes a; ln -s notes b");
    assert!(!lab.has("a") && !lab.has("b"));
    assert_eq!(lab.read("notes/conf"), "the user's");
}

#[test]
fn an_exception_to_a_write_grant_is_watched_like_a_deny() {
    let lab = Lab::new();
    lab.shell("use std.base\nallow write \".\" except \"./deploy.toml\"", "touch deploy.toml other");
    assert!(lab.has("other") && !lab.has("deploy.toml"));
}

#[test]
fn deny_read_never_moves_a_file() {
    let lab = Lab::new();
    lab.shell(&format!("{WORK}deny read \"./.env\", \"./**/*.key\""), "echo made > .env; echo made > a.key");
    assert_eq!(lab.host("cat .env a.key"), "made\nmade\n");
}

#[test]
fn a_file_that_the_host_saves_again_is_covered_again() {
    let saves = [
        "echo new > t; mv t sub/.env",
        "mv sub/.env sub/old; echo new > sub/.env",
        "mv sub old; mkdir sub; echo new > sub/.env",
    ];
    for save in saves {
        for (rule, open) in [("read", "cat sub/.env"), ("write", "test -w sub/.env")] {
            let lab = Lab::new().file("sub/.env", "old");
            let script = format!(
                "pause; for n in {{1..3000}}; do {open} &>/dev/null || exit 0; sleep 0.01; done; exit 1"
            );
            let mut live = lab.live(&format!("{WORK}deny {rule} \"./**/.env\""), &script);
            lab.host(save);
            live.go();
            live.finish().exits(0).says("\"./sub/.env\" was replaced");
            assert_eq!(lab.read("sub/.env"), "new\n", "the host's save is kept: {save}");
        }
    }
}

#[test]
fn a_sandbox_that_starves_its_init_is_ended_rather_than_left_uncovered() {
    let lab = Lab::new().file(".env", "old");
    let mut live = lab.live(
        &format!("{WORK}deny read \"./.env\""),
        "prlimit --pid 1 --nofile=3:3; echo starved; sleep 30; cat .env",
    );
    lab.host("echo new > t; mv t .env");
    live.finish().prints("").exits(137).says("the sandbox was ended");
}

#[test]
fn a_denied_file_that_the_host_creates_later_is_masked() {
    let lab = Lab::new();
    let mut live = lab.live(
        &format!("{WORK}deny read \"./.env\""),
        "pause; for n in {1..3000}; do cat .env &>/dev/null || exit 0; sleep 0.01; done; exit 1",
    );
    lab.host("echo secret > .env");
    live.go();
    live.finish().exits(0);
}

#[test]
fn nothing_is_left_in_the_users_tree_even_when_the_shim_is_killed() {
    let lab = Lab::repository("echo secret > .env; echo .env > .gitignore");
    // With no XDG_RUNTIME_DIR, the control socket is in aee's own state directory.
    lab.host("mkdir -p ~/.local/state");
    let listing = || lab.host("find ~ -path ~/.local/state/aee -prune -o -print | sort");
    let before = listing();
    let mut live = lab.live(&format!("{AGENT}deny read \"./.env\", \"./missing\""), "pause");
    assert_eq!(listing(), before, "while it runs");
    live.signal("KILL");
    live.finish();
    assert_eq!(listing(), before);
}

#[test]
fn a_file_name_cannot_put_control_characters_in_a_notice() {
    let run = Lab::new().shell(&format!("{WORK}deny write \"./*.sh\""), "touch $'a\\e[2J\\nb.sh'");
    run.says("moved aside");
    assert!(
        !run.stderr.contains('\x1b') && run.stderr.lines().all(|line| line.starts_with("aee: ")),
        "{run:#?}"
    );
}
