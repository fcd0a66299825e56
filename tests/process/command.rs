//! The command's process: statuses, signals, environment, system calls and the end of the tree.

use aee_lab::{User, canary};

use crate::support::{Lab, Run, WORK, eventually, needs};

#[test]
fn exit_statuses_follow_the_contract() {
    let lab = Lab::new().file("plain", "text");
    let run = |words: &[&str]| Run::of(&mut lab.shim(WORK, &[], words));
    assert_eq!(run(&["sh", "-c", "echo out; echo err >&2; exit 7"]).exits(7).prints("out\n").stderr, "err\n");
    assert_eq!(run(&["sh", "-c", "exit 127"]).exits(127).stderr, "");
    run(&["sh", "-c", "kill -SEGV $$"]).exits(139);
    run(&["./plain"]).exits(126);
    run(&["/usr"]).exits(126);
    run(&["no-such-program"]).exits(127).says("aee: \"no-such-program\" was not found");
    run(&["./no-such-file"]).exits(127);
    Run::of(&mut lab.shim("", &[], &["true"])).exits(126).says("use std.base");
    lab.try_host("aee-shim run --no-such-flag -- echo ran").exits(125).prints("");
    lab.try_host("aee-shim run -p missing.aee -- echo ran").exits(125).prints("").says("missing.aee");
    lab.refused("use std.base\nalow read \".\"").says("aee::unknown_word");
}

#[test]
fn the_workspace_is_never_the_home_or_the_root_unless_named() {
    let lab = Lab::new();
    for directory in ["~", "/"] {
        lab.try_host(&format!("cd {directory}; aee-shim run -- echo ran"))
            .exits(125)
            .prints("")
            .says("--workspace");
    }
    lab.try_host("cd /; aee-shim run --workspace ~ -- ls").prints("project\n");
    lab.try_host("aee-shim run --workspace missing -- echo ran").exits(125).prints("");
}

#[test]
fn a_tool_in_the_home_is_said_to_exist_and_the_offered_line_works() {
    let lab = Lab::new()
        .file("../.nvm/v20/lib/tool", "#!/bin/sh\necho ran\n")
        .file("script", "#!/usr/bin/env tool\n");
    lab.host(
        "chmod +x ~/.nvm/v20/lib/tool script; mkdir ~/.nvm/v20/bin; ln -s ../lib/tool ~/.nvm/v20/bin/tool",
    );
    let run = |rules: &str, program: &str| {
        lab.policy(rules);
        lab.try_host(&format!("PATH=~/.nvm/v20/bin:$PATH aee-shim run -p ../../policy.aee -- {program}"))
    };
    let refused = run(WORK, "tool");
    refused.exits(126).says("\"~/.nvm/v20/bin/tool\" exists but is not granted");
    run(WORK, "./script").says("\"~/.nvm/v20/bin/tool\" exists but is not granted");
    assert_eq!(run(&format!("{WORK}{}", refused.offered_line()), "tool").ok(), "ran\n");
}

#[test]
fn signals_reach_the_command() {
    let lab = Lab::new();
    for name in ["TERM", "INT", "HUP", "QUIT", "USR1", "USR2"] {
        let mut live =
            lab.live(WORK, &format!("trap 'echo got; exit 3' {name}; echo ready; sleep 60 & wait"));
        live.signal(name);
        live.finish().exits(3).prints("got\n");
    }
    let mut live = lab.live(WORK, "echo ready; exec sleep 60");
    live.signal("TERM");
    live.finish().exits(143);
}

#[test]
fn a_closed_pipe_ends_the_command_as_it_would_outside() {
    Lab::new().shell(WORK, "yes | head -1; echo ${PIPESTATUS[0]}").prints("y\n141\n");
}

#[test]
fn the_whole_tree_ends_with_the_command_and_with_the_shim() {
    let lab = Lab::new();
    let locked = || lab.try_host("flock -n lock true").status != 0;
    let daemon = "exec 9> lock; flock 9; setsid sleep 60 &> /dev/null < /dev/null & exec 9>&-; pause";
    let mut live = lab.live(WORK, daemon);
    assert!(locked(), "control");
    live.finish();
    assert!(!locked());

    let live = lab.live(WORK, daemon);
    live.signal("KILL");
    eventually("the daemon ends", || !locked());
}

#[test]
fn the_lower_time_limit_ends_even_a_command_that_ignores_sigterm() {
    let lab = Lab::new();
    let limits = format!("{WORK}limit time 1h\nlimit time 500ms");
    lab.shell(&limits, "trap '' TERM; sleep 60; echo survived").exits(124).prints("").says("policy.aee:5");
    lab.shell(&limits, "kill -STOP $$").exits(124);
    lab.shell(&format!("{WORK}limit time 1h"), "sleep 0.6; echo survived").exits(0).prints("survived\n");
}

#[test]
fn the_environment_holds_only_what_the_policy_passes() {
    let (lab, secret) = (Lab::new(), canary());
    let environment = |rules: &str| {
        let mut command = lab.shim(
            &format!("{WORK}{rules}"),
            &[],
            &["bash", "-c", "cat /proc/[0-9]*/environ | tr '\\0' '\\n' | sort -u"],
        );
        Run::of(command.env("APP_TOKEN", &secret).env("APP_MODE", "fast").env("LC_TIME", "C")).stdout
    };
    assert!(environment("allow env \"APP_*\"").contains(&secret), "control");
    assert!(environment("").contains("LC_TIME=C\n") && !environment("").contains("APP_"));
    for rules in [
        "allow env \"APP_*\" except \"*_TOKEN\"",
        "deny env \"*TOKEN*\"\nallow env \"APP_*\"",
        "allow env \"APP_*\"\nset env \"APP_TOKEN\" = \"none\"",
    ] {
        let seen = environment(rules);
        assert!(seen.contains("APP_MODE=fast\n") && !seen.contains(&secret), "{rules}: {seen}");
    }
}

#[test]
fn inherited_descriptors_are_closed() {
    let lab = Lab::new().file("../secret", "text");
    let script = "bash -c 'cat <&7; cat /proc/*/fd/8/secret; echo .' 7< ~/secret 8< ~";
    assert!(lab.try_host(script).stdout.starts_with("texttext"), "control");
    lab.try_host(&format!("aee-shim run -- {script}")).prints(".\n");
    lab.try_host("aee-shim run -- cat /dev/stdin/secret < ~").exits(125).prints("");
}

#[test]
fn redirected_streams_pass_bytes_and_reopen_only_in_their_own_mode() {
    let lab = Lab::new().file("../input", "a\r\n\0\x03");
    lab.try_host("aee-shim run -- bash -c 'cat /dev/stdin > /dev/stdout; echo changed > /dev/stdin' < ~/input > ~/output");
    assert_eq!((lab.read("../input"), lab.read("../output")), ("a\r\n\0\x03".into(), "a\r\n\0\x03".into()));
}

#[test]
fn host_processes_are_out_of_sight_and_init_is_out_of_reach() {
    let lab = Lab::new();
    let mut other = lab.command("sleep").arg("60").spawn().unwrap();
    let probe = format!("kill -0 {0} && test -d /proc/{0} && echo reached", other.id());
    lab.try_host(&probe).prints("reached\n");
    lab.shell(WORK, &probe).prints("");
    other.kill().and_then(|()| other.wait()).unwrap();
    lab.shell(
        &format!("{WORK}allow syscall @debug"),
        "kill -KILL 1; kill -STOP 1; ls /proc/1/fd/ /proc/1/root/; head -c1 /proc/1/environ; echo alive",
    )
    .prints("alive\n");
}

#[test]
fn std_base_denies_the_calls_that_lead_out() {
    needs!("python3");
    let number = |name: &str| name.parse::<syscalls::Sysno>().unwrap().id();
    let calls = [
        ("unshare", "0x10000000"),
        ("clone", "0x10000000 | 0x200"),
        ("ptrace", "16, 0x7fffffff"),
        ("keyctl", "9999"),
        ("ioctl", "-1, 0x5412"),
        ("ioctl", "-1, 0xffffffff00005412"),
        ("socket", "40, 9999"),
        ("socket", "2, 9999, 262"),
        ("socket", "16, 9999, 12"),
    ];
    let lab = Lab::new();
    for (name, args) in calls {
        let probe = format!(
            "python3 -c 'import ctypes as c; l = c.CDLL(None, use_errno=True); l.syscall(*map(c.c_ulong, ({}, {args}, 0, 0, 0))); print(c.get_errno() == 1)'",
            number(name)
        );
        lab.shell(&format!("{WORK}allow syscall {name}"), &probe).prints("False\n");
        lab.shell(WORK, &probe).prints("True\n");
    }
}

#[test]
fn nested_namespaces_lift_no_mask() {
    needs!("unshare");
    let lab = Lab::new().file(".env", "secret").file("../outside", "secret");
    let rules = format!("{WORK}allow syscall @namespaces, @mount\ndeny read \"./.env\"");
    lab.shell(
        &rules,
        "unshare -U --keep-caps bash -c 'echo nested; unshare -m umount .env; cat .env /../../$HOME/outside'",
    )
    .prints("nested\n");
}

#[test]
fn root_has_no_capabilities_and_no_way_at_the_hosts_settings() {
    if !aee_lab::is_root() {
        return aee_lab::skipped("it needs root");
    }
    let lab = Lab::of(User::Caller).file(".env", "secret");
    // `test -w` asks the kernel without changing anything.
    let script = "grep -c '^Cap.*0000000000000000$' /proc/self/status; cat .env; test -r /etc/shadow && echo shadow; \
                  test -w /proc/sys/kernel/core_pattern && echo sysctl; chmod 666 /dev/null && echo device; id -u | tee made";
    assert!(lab.host(script).ends_with("secretshadow\nsysctl\ndevice\n0\n"), "control");
    for proc in ["", "allow write \"/proc\""] {
        lab.shell(&format!("{WORK}deny read \"./.env\"\n{proc}"), script).prints("5\n0\n");
    }
}

#[test]
fn several_policies_and_built_plans_act_as_one() {
    let lab = Lab::new().file("a", "a").file("b", "b").file("../work.aee", &format!("aee 1\n{WORK}"));
    let lab = lab.file(
        "../narrow.aee",
        "aee 1\ndeny read \"./b\"\ndeny syscall mkdir, mkdirat\nset env \"X\" = \"x\"\n",
    );
    lab.host("cd / && aeepc build ~/work.aee -o ~/work && aeepc build ~/narrow.aee -o ~/narrow");
    let run = |policies: &str| {
        lab.try_host(&format!(
            "aee-shim run {policies} -- sh -c 'cat a b; echo $X; mkdir /tmp/d && echo made'"
        ))
    };
    run("-p ~/work").prints("ab\nmade\n");
    for policies in
        ["-p ~/work.aee -p ~/narrow.aee", "-p ~/narrow.aee -p ~/work", "-p ~/work -p ~/narrow/plan.json"]
    {
        run(policies).prints("ax\n");
    }
}

#[test]
fn a_plan_that_is_damaged_newer_or_for_another_processor_is_refused() {
    let lab = Lab::new();
    lab.policy(WORK);
    let other = if cfg!(target_arch = "x86_64") { "aarch64" } else { "x86_64" };
    let build = "aeepc build ../../policy.aee -o out";
    for (change, reason) in [
        (format!("{build} --arch {other}"), "was built for"),
        (format!("{build} && sed -i 's/\"format\": [0-9]*/\"format\": 99/' out/plan.json"), "format 99"),
        (format!("{build} && truncate -s 500 out/plan.json"), "not a plan"),
        (format!("{build} && sed -i 's/\"limits\"/\"future\": 1, &/' out/plan.json"), "not a plan"),
    ] {
        lab.host(&change);
        lab.try_host("aee-shim run -p out -- echo ran").exits(125).prints("").says(reason);
    }
}
