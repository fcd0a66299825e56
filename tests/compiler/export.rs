//! `aeepc export`, under runc.

use aee_lab::User;

use crate::support::{AGENT, Lab, Run, WORK, needs, needs_root};

pub const RUN: &str = "mkdir -p ~/bundle/rootfs; cd ~/bundle; exec runc --root ~/runc run aee-test-$$";

/// Runs a script in the container that `rules` are exported as.
#[track_caller]
fn in_container(lab: &Lab, rules: &str, script: &str) -> Run {
    lab.write("policy.aee", format!("aee 1\n{rules}\n")).unwrap();
    let export =
        ["export", "--to", "oci", "policy.aee", "--", "bash", "-c", &format!("echo started; {script}")];
    let exported = Run::of(lab.command("aeepc").args(export).env("TOKEN", "a-canary"));
    assert!(!exported.stdout.contains("a-canary"));
    lab.write("../bundle/config.json", exported.ok()).unwrap();
    lab.try_host(RUN).started()
}

#[test]
fn runc_holds_the_file_rules() {
    needs!("runc");
    let lab = Lab::repository(
        "mkdir -p a/b keys; echo 1 > a/b/.env; echo 2 > keys/id; echo 3 > keys/public; echo 4 > real; ln -s ../real a/.env",
    );
    let lab = lab.file("../notes", "5\n").file("../token", "6\n");
    let script = "cat a/b/.env keys/id keys/public real ~/notes ~/token
        for file in new .git/hooks/x ~/notes; do echo x >> $file && echo ${file##*/}; done; mv a c && mv c a && echo moved";
    let rules = format!(
        "{AGENT}allow read \"~/notes\", \"~/token\"\nsecret a = file \"~/token\"\nallow env \"TOKEN\"\n\
                         deny read \"./**/.env\", \"./keys\" except \"./keys/public\""
    );
    in_container(&lab, &rules, script).prints("3\n5\nnew\n");
    in_container(&lab, &rules, "echo >> policy.aee").exits(1).says("Read-only");
    in_container(&lab, &format!("{WORK}allow write \"~\""), script)
        .prints("1\n2\n3\n4\n5\n6\nnew\nx\nnotes\nmoved\n");

    lab.host("ln -s ~/token planted");
    in_container(&lab, &format!("{WORK}allow read \"./planted\""), "cat planted").exits(1).prints("");
}

#[test]
fn export_asks_the_users_git_and_never_one_in_the_workspace() {
    needs!("git");
    let lab = Lab::repository("mkdir own-hooks").file("bin/git", "#!/bin/sh\ntouch ~/ran");
    lab.write("policy.aee", "aee 1\nuse std.agent\n").unwrap();
    lab.host("git config core.hooksPath own-hooks; chmod +x bin/git");
    let exported = lab.host("PATH=$PWD/bin:$PATH aeepc export --to oci policy.aee -- true");
    assert!(exported.contains("own-hooks") && !lab.has("../ran"));
    lab.host("PATH=$PWD/bin:$PATH git");
    assert!(lab.has("../ran"), "control");
}

#[test]
fn runc_holds_a_deny_under_every_name_that_a_file_has() {
    needs!("runc");
    let lab = Lab::repository(
        "mkdir -p hk closed ../dot/cfg; echo 1 > closed/.env; echo 2 > ../dot/cfg/token; ln -s dot/cfg ../.cfg; touch hk/hook",
    );
    lab.host("git config core.hooksPath hk; chmod 311 closed");
    let script = "cat closed/.env ~/.cfg/token; /bin/whoami > /dev/null && echo 3; cp /bin/echo /tmp; /tmp/echo 4; echo >> hk/hook && echo 5";
    let denies = "use std.protect\ndeny read \"./**/.env\", \"~/dot/cfg/token\"\ndeny exec \"/usr/bin/whoami\", \"/tmp\" except \".\"";
    for grants in ["\"~/.cfg\"", "\"/\", \"~\""] {
        let rules = format!("{WORK}allow read {grants}\n");
        in_container(&lab, &rules, script).prints("1\n2\n3\n4\n5\n");
        in_container(&lab, &(rules + denies), script).prints("");
    }
    lab.host("chmod 755 closed");
}

#[test]
fn runc_holds_conditions_on_system_calls_as_the_shim_does() {
    needs!("runc", "python3");
    let script = r#"
import ctypes, errno, threading
libc = ctypes.CDLL(None, use_errno=True)
denied = lambda result: "x" if result < 0 and ctypes.get_errno() == errno.EPERM else "."
print(*(denied(libc.dup2(0, n)) for n in range(10, 40)), *(denied(libc.ioctl(0, ctypes.c_ulong(n), 0)) for n in [0x5412, 0x5413, 0x100005412]))
threading.Thread(target=print, args=[denied(libc.socket(40, 1, 0)) + denied(libc.socket(2, 1, 0))]).start()"#;
    let lab = Lab::new();
    let rules = format!(
        "{WORK}deny syscall dup2, dup3 when {{ arg1 >= 13 && arg1 < 30 && arg1 & 3 != 1 || arg1 == 35 }}"
    );
    let expected = lab.python(&rules, script).ok();
    assert!(expected.starts_with(". . . . x x x . x") && expected.ends_with("x . x\nx.\n"), "{expected}");
    assert_eq!(in_container(&lab, &rules, "python3 script.py").ok(), expected);
    // The profile comes back with the same meaning.
    lab.host(
        "aeepc export --to seccomp policy.aee > a.json && aeepc import --from seccomp a.json > back.aee",
    );
    lab.host("echo 'allow write, exec \".\"' >> back.aee; aeepc diff policy.aee back.aee && aeepc diff back.aee policy.aee");
}

#[test]
fn runc_holds_the_limits() {
    needs!("runc");
    needs_root!();
    let lab = Lab::of(User::Caller);
    let script = "for n in {1..20}; do sleep 1 & done 2> /dev/null; wait; python3 -c 'b\"x\" * (200 << 20)' && echo fits";
    in_container(&lab, WORK, script).prints("fits\n");
    in_container(&lab, &format!("{WORK}limit memory 64MiB\nlimit cpu 1\nlimit processes 64"), script)
        .prints("");
}
