//! Hosts that refuse something we need. A seccomp filter around the shim plays each one.

use aee_lab::User;
use serde_json::Value;

use crate::support::{Lab, Run, WORK, needs, needs_root};

/// Makes a call fail with an errno, where its argument has one of these bits or no bits are given.
const REFUSE: &str = r#"
import ctypes, os, struct, sys
number, errno, arg, bits = map(int, sys.argv[1:5])
test = [(0x20, 0, 0, 16 + 8 * arg), (0x45, 0, 1, bits)] if bits else []
code = [(0x20, 0, 0, 0), (0x15, 0, len(test) + 1, number), *test, (6, 0, 0, 0x50000 | errno), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
libc = ctypes.CDLL(None)
assert libc.prctl(38, 1, 0, 0, 0) == 0 and libc.prctl(22, 2, struct.pack("HP", len(code), ctypes.addressof(program)), 0, 0) == 0
os.execvp("aee-shim", ["aee-shim", *sys.argv[5:]])
"#;

const EPERM: u32 = 1;
const ENOSPC: u32 = 28;
const ENOSYS: u32 = 38;
const NEW_USER_NAMESPACE: (u32, u32) = (0, 0x1000_0000);
/// Of the sockets that the shim opens, only netfilter's has this bit in its protocol.
const NETFILTER: (u32, u32) = (2, 8);
const ALWAYS: (u32, u32) = (0, 0);

fn refusing(lab: &Lab, call: &str, errno: u32, (arg, bits): (u32, u32), words: &str) -> Run {
    let number = call.parse::<syscalls::Sysno>().unwrap().id() as u32;
    Run::of(
        lab.command("python3")
            .args(["-c", REFUSE])
            .args([number, errno, arg, bits].map(|n| n.to_string()))
            .args(words.split(' ')),
    )
}

#[test]
fn a_refused_step_exits_125_says_what_to_do_and_runs_nothing() {
    needs!("python3");
    let lab = Lab::new();
    refusing(&lab, "acct", EPERM, ALWAYS, "run -- echo ran").prints("ran\n");
    for (call, errno, when, advice) in [
        ("clone", EPERM, NEW_USER_NAMESPACE, "namespaces"),
        ("clone", ENOSPC, NEW_USER_NAMESPACE, "user.max_user_namespaces"),
        ("move_mount", EPERM, ALWAYS, "namespaces"),
        ("mount_setattr", ENOSYS, ALWAYS, "Linux 5.13"),
        ("chroot", EPERM, ALWAYS, "namespaces"),
        ("landlock_add_rule", EPERM, ALWAYS, "doctor"),
        ("landlock_restrict_self", EPERM, ALWAYS, "Landlock"),
        ("capset", EPERM, ALWAYS, "capabilities"),
        ("close_range", ENOSYS, ALWAYS, "descriptors"),
        ("seccomp", ENOSYS, ALWAYS, "seccomp"),
    ] {
        refusing(&lab, call, errno, when, "run --isolation namespaces --best-effort -- echo ran")
            .exits(125)
            .prints("")
            .says(advice);
    }
    refusing(&lab, "clone", EPERM, NEW_USER_NAMESPACE, "doctor --isolation namespaces").exits(1);
}

#[test]
fn a_host_that_refuses_any_part_of_the_namespaces_gets_the_other_mode() {
    needs!("python3");
    let lab = Lab::new().file("../secret", "text").file("try", "cat ../secret; echo ran");
    assert!(!refusing(&lab, "acct", EPERM, ALWAYS, "run -- sh try").prints("ran\n").fell_back);
    // All but the first two are Ubuntu's way: the user namespace is made, and gives no power.
    for (call, errno, when) in [
        ("clone", EPERM, NEW_USER_NAMESPACE),
        ("clone", ENOSPC, NEW_USER_NAMESPACE),
        ("fsopen", EPERM, ALWAYS),
        ("open_tree", EPERM, ALWAYS),
        ("move_mount", EPERM, ALWAYS),
        ("mount_setattr", ENOSYS, ALWAYS),
        ("chroot", EPERM, ALWAYS),
    ] {
        let run = refusing(&lab, call, errno, when, "run -- sh try");
        assert!(run.prints("ran\n").fell_back, "{call}");
    }
    for (call, errno) in
        [("landlock_restrict_self", EPERM), ("seccomp", ENOSYS), ("landlock_create_ruleset", ENOSYS)]
    {
        refusing(&lab, call, errno, ALWAYS, "run --isolation landlock --best-effort -- echo ran")
            .exits(125)
            .prints("");
    }
}

#[test]
fn without_landlock_only_best_effort_starts_and_mounts_still_hold() {
    needs!("python3");
    let lab = Lab::new()
        .file("try", "cat ../secret; echo x > file; ./tool; echo tried")
        .file("../secret", "text")
        .file("tool", "#!/bin/sh\necho ran");
    lab.host("chmod +x tool");
    lab.policy("use std.base\nallow read \".\"");
    let run = |flags: &str| {
        refusing(
            &lab,
            "landlock_create_ruleset",
            ENOSYS,
            ALWAYS,
            &format!("run -p ../../policy.aee {flags} sh try"),
        )
    };
    run("--").exits(125).prints("").says("Landlock").says("--best-effort");
    run("--best-effort --").prints("tried\n").says("unenforced: policy.aee:3: allow read \".\"");
    assert!(!lab.has("file"));
}

#[test]
fn without_nftables_a_connect_rule_stops_the_launch_unless_optional() {
    needs!("python3");
    let lab = Lab::new();
    let run = |rule: &str| {
        lab.policy(&format!("{WORK}{rule}"));
        refusing(&lab, "socket", 93, NETFILTER, "run -p ../../policy.aee -- echo ran")
    };
    run("allow connect \"api.test:80\"").exits(125).prints("").says("nf_tables");
    run("allow connect \"api.test:80\" optional").prints("ran\n").says("unenforced: policy.aee:4");
    assert_eq!(run("deny connect \"api.test:80\"").prints("ran\n").stderr, "");
}

#[test]
fn where_a_container_masks_part_of_proc_the_launch_stops_and_says_why() {
    needs!("unshare");
    let lab = Lab::new();
    let run = |rules: &str| {
        lab.policy(rules);
        lab.try_host("unshare -rm sh -c 'mount --bind /dev/null /proc/uptime && aee-shim run -p ../../policy.aee -- sh -c \"ls /proc; echo ran\"'")
    };
    run(WORK).exits(125).prints("").says("use std.base except \"/proc\"");
    run("use std.base except \"/proc\"").prints("ran\n");
    lab.host("unshare -rm sh -c 'mount --bind /dev/null /proc/uptime && aee-shim run --isolation landlock -- cat /proc/self/stat'");
}

#[test]
fn inside_another_sandbox_the_grants_hold_and_the_rest_is_named() {
    let lab = Lab::new().file("inner/.envrc", "").file("outer", "text\n");
    let rules = format!("{WORK}allow exec \"{}\"", lab.root().join("bin").display());
    let inner = |flags: &str| {
        lab.shell(
            &rules,
            &format!(
                "cd inner; aee-shim run {flags} -- bash -c 'echo ran; cat ../outer; : < /dev/tcp/127.0.0.1/1'"
            ),
        )
    };
    inner("").exits(125).prints("").says("unenforced: std.protect:").says("no seccomp listener");
    inner("--best-effort")
        .prints("ran\n")
        .says("outer: Permission denied")
        .says("socket: Operation not permitted");
}

#[test]
fn with_no_listener_to_give_mounts_hold_what_exists_and_the_rules_are_named() {
    needs!("git", "python3");
    // As WSL 2 does, it puts a filter with a listener on everything that it starts.
    let wrapper = format!(
        "import ctypes, os, struct, sys
libc, allow = ctypes.CDLL(None), ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
libc.prctl(38, 1, 0, 0, 0)
assert libc.syscall({}, 1, 8, struct.pack('HP', 1, ctypes.addressof(allow))) > 0
sys.exit(os.spawnvp(os.P_WAIT, sys.argv[1], sys.argv[1:]))",
        syscalls::Sysno::seccomp.id()
    );
    let lab = Lab::repository("echo old > .envrc").file("../wrapper.py", &wrapper);
    let script = "echo new > .envrc; echo more >> README; git -c user.name=a -c user.email=a@a.test commit -qam second";
    let run = |flags: &str| {
        lab.try_host(&format!("python3 ../wrapper.py aee-shim run {flags} -- bash -c '{script}'"))
    };
    run("").exits(125).says("unenforced: std.protect:").says("no seccomp listener");
    lab.policy("use std.base\ndeny command \"touch\"");
    run("-p ../../policy.aee")
        .exits(125)
        .says("unenforced: policy.aee:3: deny command")
        .says("no seccomp listener");
    lab.host("ln .envrc other; printf 'aee 1\\nuse std.agent\\ndeny read \"./.envrc\"' > ../p.aee");
    let verified = lab.try_host(
        "python3 ../wrapper.py aee-shim verify --best-effort -p ../p.aee; status=$?; rm other; exit $status",
    );
    assert!(verified.exits(1).stdout.contains("by its hard link \"./other\" (p.aee:3)"), "{verified:#?}");
    assert!(!run("--best-effort").exits(0).says(".envrc: Read-only").stderr.contains("in place"));
    assert_eq!(lab.host("cat .envrc; git log -1 --format=%s"), "old\nsecond\n");
    run("--best-effort --audit ../log").says("the log will name no programs and no changes of files");
    assert_eq!(lab.events("../log")[1]["activity_name"], "Gap");
}

#[test]
fn a_rule_on_one_processes_files_is_refused_rather_than_ignored() {
    Lab::new().refused(&format!("{WORK}deny read \"/proc/self/environ\"")).says("unenforced: policy.aee:4");
}

#[test]
fn doctor_says_how_each_rule_is_held() {
    let lab = Lab::new();
    lab.policy(&format!(
        "{WORK}deny read \"./a\"\ndeny write \"./b\"\nallow connect \"api.test:443\"\nlimit time 1h"
    ));
    let report: Value =
        serde_json::from_str(&lab.host("aee-shim doctor -p ../../policy.aee --format json")).unwrap();
    let own = report["rules"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|rule| rule["rule"].as_str().unwrap().starts_with("policy"));
    assert_eq!(
        own.map(|rule| rule["held"].as_str().unwrap()).collect::<Vec<_>>(),
        ["kernel", "broker", "broker", "gateway", "watched"]
    );
    assert_eq!((&report["ok"], &report["host"]["landlock"]["available"]), (&true.into(), &true.into()));
    assert!(lab.host("cd; aee-shim doctor").contains("for the broker"));
}

#[test]
fn ssh_accepts_a_system_configuration_that_belongs_to_root() {
    needs!("ssh", "unshare", "setpriv");
    needs_root!();
    let lab = Lab::of(User::Caller)
        .file("ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n")
        .file("ssh/ssh_config.d/a.conf", "Port 2222\n");
    // The mount is in a namespace of its own. This user is not in /etc/passwd either.
    let script = "mount --bind ssh /etc/ssh && setpriv --reuid 61235 --regid 61235 --clear-groups aee-shim run -- ssh -G forge.test | grep -e '^port' -e '^user '";
    Run::of(lab.command("unshare").args(["--mount", "bash", "-c", script])).prints("user lab\nport 2222\n");
}

#[test]
fn programs_in_a_nix_store_run_under_std_base() {
    needs!("bwrap");
    let lab = Lab::new();
    lab.host("mkdir -p ../../nix/{store/abc-coreutils/bin,other} && cp /bin/echo ../../nix/store/abc-coreutils/bin && cp /bin/echo ../../nix/other");
    let host = format!(
        "bwrap $(for top in /bin /etc /lib* /proc /tmp /usr {0}; do echo --bind $top $top; done) --dev /dev --bind {0}/nix /nix \
         --symlink /nix/store/abc-coreutils /run/current-system/sw",
        lab.root().display()
    );
    for mode in ["namespaces", "landlock"] {
        let run =
            |program: &str| lab.try_host(&format!("{host} aee-shim run --isolation {mode} -- {program} ran"));
        run("/run/current-system/sw/bin/echo").prints("ran\n");
        run("/nix/other/echo").exits(126).says("not granted");
    }
}
