//! Each denial is named once, with its rule and a line that allows it.

use super::DOTENV;
use crate::support::{AGENT, Lab, WORK, is_landlock_only, needs};

#[test]
fn a_denial_is_said_once_and_logged_once() {
    let lab = Lab::new().file(".env", "secret").file("../shown/a", "");
    let script = "for n in 1 2 3; do cat .env; touch .envrc $PWD/../shown/a; /usr/sbin/chroot / true; done 2> /dev/null";
    let run =
        lab.shell_with(&format!("{DOTENV}allow read \"~/shown\""), &["--audit", "../audit.jsonl"], script);
    let requests = ["read \"./.env\"", "write \"./.envrc\"", "write \"~/shown/a\"", "syscall chroot"];
    run.says("by policy.aee:3")
        .says("by std.protect:")
        .says("add: allow write \"~/shown/a\"")
        .says("add: allow syscall chroot");
    assert_eq!(run.stderr.lines().count(), requests.len(), "{run:#?}");
    let log = lab.read("../audit.jsonl");
    for (request, line) in requests.iter().zip(run.stderr.lines()) {
        assert!(line.starts_with(&format!("aee: denied {request}")), "{run:#?}");
        let denied = format!("denied {}", request.replace('"', "\\\""));
        assert_eq!(log.lines().filter(|event| event.contains(&denied)).count(), 1, "{log}");
    }
}

#[test]
fn a_call_that_its_program_reports_badly_is_named_with_its_arguments() {
    needs!("bwrap");
    if is_landlock_only() {
        return aee_lab::skipped("the container refuses the call first");
    }
    Lab::new()
        .shell(AGENT, "bwrap --unshare-user --bind / / true")
        .says("aee: denied syscall clone when { arg0 ==");
}

#[test]
fn the_lines_offered_under_std_agent_lift_a_path() {
    needs!("git");
    let lab = Lab::repository(":");
    for (script, check) in [
        ("git config core.pager inside", "git config --local core.pager"),
        ("echo inside > .envrc", "cat .envrc"),
    ] {
        let refused = lab.shell(AGENT, script);
        assert_eq!(lab.try_host(check).stdout, "");
        let offer = refused.stderr.split_once("to allow it, write: ").unwrap().1.lines().next().unwrap();
        assert_eq!(lab.shell(&offer.replace(" and add: ", "\n"), script).exits(0).stderr, "");
        assert_eq!(lab.host(check), "inside\n");
    }
}

#[test]
fn a_file_name_cannot_put_control_characters_in_a_notice() {
    let run =
        Lab::new().shell(&format!("{WORK}deny write \"./*.sh\""), "touch $'a\\e[2J\\nb.sh' 2> /dev/null");
    run.says("denied write");
    assert!(!run.stderr.contains('\x1b') && run.stderr.lines().count() == 1, "{run:#?}");
}

#[test]
fn a_flood_of_denials_is_cut_short() {
    let run = Lab::new().shell(&format!("{WORK}deny write \"./*.sh\""), "touch {1..300}.sh 2> /dev/null");
    assert_eq!(run.says("no more of these").stderr.lines().count(), 101);
}
