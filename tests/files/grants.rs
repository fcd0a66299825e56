//! File rules, private directories and sockets.

use aee_lab::canary;

use crate::support::{Lab, Live, Run, WORK, needs};

#[test]
fn nothing_outside_the_grants_exists() {
    let secret = canary();
    let lab = Lab::new().file("../.ssh/id", &secret).file("../../elsewhere/file", &secret);
    let script = "cat ~/.ssh/id ../../elsewhere/file /proc/self/root$HOME/.ssh/id /proc/1/root$HOME/.ssh/id /../..$HOME/.ssh/id";
    let granted = format!("{WORK}allow read \"~/.ssh\", \"{}/elsewhere\"", lab.root().display());
    assert_eq!(lab.shell(&granted, script).stdout, secret.repeat(4), "control");
    lab.shell(WORK, script).prints("");
    lab.shell(WORK, "ls -A ~; ls /etc/shadow /run /home /sys/kernel").prints("project\n");
}

#[test]
fn a_read_grant_cannot_be_changed_in_any_way() {
    let script = "echo after > data/file; chmod 600 data/file; touch -d 2001-01-01 data/file; touch data/new; mkdir data/dir";
    let state = |action: &str| {
        let lab = Lab::new().file("data/file", "before\n");
        lab.host("chmod 644 data/file; touch -d 2020-01-01 data/file");
        lab.shell(&format!("use std.base\nallow {action} \"./data\""), script);
        lab.host("cat data/file; stat -c %a data/file; date -r data/file +%Y; ls data")
    };
    assert_eq!(state("write"), "after\n600\n2001\ndir\nfile\nnew\n", "control");
    assert_eq!(state("read"), "before\n644\n2020\nfile\n");
}

#[test]
fn deny_wins_in_any_order_and_under_any_spelling() {
    let secret = canary();
    let lab = Lab::new().file("config/.env", &secret);
    let script = "cat config/.env /proc/self/cwd/config/.env config/../config/.env; ln -s config/.env soft; cat soft; \
                  ln config/.env hard; cat hard; rm -f soft hard";
    assert_eq!(lab.shell(WORK, script).stdout, secret.repeat(5), "control");
    let (deny, inner) = ("deny read \"./**/.env*\"\n", "allow write \"./config/.env\"\n");
    for rules in [format!("{WORK}{deny}{inner}"), format!("{deny}{inner}{WORK}")] {
        lab.shell(&rules, script).prints("").says("Permission denied");
    }
}

#[test]
fn a_denied_file_and_its_directories_keep_their_names() {
    let script = "mv a/b/secret a/b/other; mv a/b a/c; mv a z; rm -rf a z";
    let left = |rule: &str| {
        let lab = Lab::new().file("a/b/secret", "kept");
        lab.shell(&format!("{WORK}{rule}"), script);
        lab.host("find . -type f")
    };
    assert_eq!(left(""), "", "control");
    assert_eq!(left("deny read \"./a/b/secret\""), "./a/b/secret\n");
    assert_eq!(left("deny write \"./a/b/secret\""), "./a/b/secret\n");
}

#[test]
fn files_still_move_between_directories_that_hold_a_denied_one() {
    needs!("python3");
    let lab = Lab::new().file("a/secret", "").file("a/free", "moved").file("b/secret", "");
    let rename = "python3 -c 'import os; os.rename(\"a/free\", \"b/free\"); os.link(\"b/free\", \"free\")' && cat free";
    assert_eq!(lab.shell(&format!("{WORK}deny read \"./*/secret\""), rename).ok(), "moved");
}

#[test]
fn exceptions_show_through_a_denied_directory() {
    let lab = Lab::new()
        .file("keys/id", "private\n")
        .file("keys/deep/known", "public\n")
        .file("src/gen/a", "")
        .file("src/b", "");
    let rules = format!(
        "{WORK}deny read \"./keys\" except \"./keys/deep/known\"\ndeny write \"./src\" except \"./src/gen\""
    );
    lab.shell(&rules, "cat keys/id keys/deep/known; ls keys; touch src/new src/gen/new").prints("public\n");
    assert!(lab.has("src/gen/new") && !lab.has("src/new"));
}

#[test]
fn exec_governs_starting_a_program_but_not_interpreting_one() {
    let lab = Lab::new().file("tools/run", "#!/bin/sh\necho ran\n");
    lab.host("chmod +x tools/run");
    lab.shell(WORK, "tools/run").prints("ran\n");
    for rules in ["use std.base\nallow write \".\"", &format!("{WORK}deny exec \"./tools\"")] {
        lab.shell(rules, "tools/run || sh tools/run | tr a-z A-Z").prints("RAN\n");
    }
    lab.shell("use std.base\nallow read \".\"\nallow exec \"./tools/run\"", "tools/run").prints("ran\n");
}

#[test]
fn use_except_subtracts_from_a_module_under_every_name_of_the_file() {
    let lab = Lab::new();
    let script = "/usr/bin/basename a/yes; /bin/basename a/yes";
    lab.shell("use std.base", script).prints("yes\nyes\n");
    lab.shell("use std.base except \"/usr/bin/basename\", \"/bin/basename\"", script).prints("");
}

#[test]
fn a_missing_path_grants_nothing_and_the_rest_hold() {
    let lab = Lab::new().file("secret", "text");
    let rules =
        format!("{WORK}allow read \"/no/such/place\", \"~/none\"\ndeny read \"./absent\", \"./secret\"");
    lab.shell(&rules, "cat secret; ls").prints("secret\n");
}

#[test]
fn a_write_grant_on_a_missing_path_is_reported() {
    Lab::new()
        .shell(&format!("{WORK}allow write \"~/later\", \"./later\""), ":")
        .says("policy.aee:4: \"~/later\" does not exist");
}

#[test]
fn private_directories_are_fresh_and_leave_the_hosts_untouched() {
    let lab = Lab::new().file("build/old", "").file("../.profile", "mine");
    let rules = format!("{WORK}private \"./build\", \"./not/yet\"");
    let script =
        "ls build not/yet; cat ~/.profile; touch build/new not/yet/new ~/.lock && echo own > ~/.profile";
    for _ in 0..2 {
        assert_eq!(lab.shell(&rules, script).ok(), "build:\n\nnot/yet:\n");
    }
    assert_eq!(
        lab.host("find . ../.profile | sort; cat ../.profile"),
        ".\n../.profile\n./build\n./build/old\nmine"
    );
}

#[test]
fn programs_run_from_a_private_directory_unless_exec_is_denied_there() {
    let (lab, script) = (Lab::new(), "cp /bin/echo /var/tmp/echo && /var/tmp/echo ran");
    lab.shell(WORK, script).prints("ran\n");
    lab.shell(&format!("{WORK}deny exec \"/var/tmp\""), script).prints("");
}

#[test]
fn a_cache_is_kept_for_its_workspace_and_apart_from_the_hosts() {
    let lab = Lab::new().file("../.cache/tool/host", "").file("../other/file", "");
    let (rules, script) =
        (format!("{WORK}cache \"~/.cache/tool\""), "ls ~/.cache/tool; flock ~/.cache/tool/lock true");
    assert_eq!(lab.shell(&rules, script).ok(), "");
    assert_eq!(lab.shell(&rules, script).ok(), "lock\n");
    assert_eq!(lab.shell_with(&rules, &["--workspace", "../other"], script).ok(), "");
    assert_eq!(lab.host("ls ~/.cache/tool"), "host\n");
}

#[test]
fn the_private_home_takes_new_entries_beside_a_granted_directory() {
    let lab = Lab::new().file("../.agent/token", "old");
    lab.shell(
        &format!("{WORK}allow write \"~/.agent\""),
        "mkdir ~/.agent.lock && echo new > ~/.agent/t && mv ~/.agent/t ~/.agent/token",
    )
    .ok();
    assert!(lab.read("../.agent/token") == "new\n" && !lab.has("../.agent.lock"));
}

#[test]
fn a_one_file_grant_warns_and_never_loses_a_save_quietly() {
    let lab = Lab::new().file("../notes", "old\n");
    let run = lab.shell(
        &format!("{WORK}allow write \"~/notes\""),
        "echo more >> ~/notes; echo new > ~/draft; mv ~/draft ~/notes || echo failed",
    );
    run.prints("failed\n").says("\"~/notes\" can be written in place, but a save by rename will fail");
    assert_eq!(lab.read("../notes"), "old\nmore\n");
}

#[test]
fn the_workspace_is_a_name_and_never_a_pattern() {
    let lab = Lab::new().file("../a*/mine", "mine").file("../ab/theirs", "theirs");
    lab.shell_with(WORK, &["--workspace", "../a*"], "cat mine ../ab/theirs").prints("mine");
}

#[test]
fn names_that_are_not_text_are_masked_too() {
    let lab = Lab::new();
    lab.host("mkdir $'odd\\xff\\n' && echo secret > $'odd\\xff\\n/\\xfe.key'");
    lab.shell(WORK, "cat */*.key").prints("secret\n");
    lab.shell(&format!("{WORK}deny read \"./**/*.key\""), "cat */*.key").prints("");
}

#[test]
fn a_directory_that_cannot_be_searched_for_denied_files_is_masked_whole() {
    let lab = Lab::new().file("shut/.env", "secret");
    let script = "chmod 700 shut; cat shut/.env";
    lab.host("chmod 0 shut");
    lab.shell(&format!("{WORK}deny read \"./**/.env\""), script).prints("");
    lab.shell(WORK, script).prints("secret");
}

#[test]
fn thousands_of_matches_are_denied_and_none_is_a_mount() {
    let lab = Lab::new();
    lab.host("for n in {1..300}; do mkdir -p many/$n; for k in {1..10}; do echo secret > many/$n/$k.key; done; done");
    let script = "cat many/*/*.key 2>/dev/null | wc -l; grep -c /project/many /proc/self/mountinfo";
    lab.shell(WORK, script).prints("3000\n0\n");
    lab.shell(&format!("{WORK}deny read \"./**/*.key\""), script).prints("0\n0\n");
    lab.shell(&format!("{WORK}deny read \"./**/*.key\", \"./many\""), script).prints("0\n0\n");
}

#[test]
fn granting_the_root_keeps_the_sandboxs_own_processes_devices_and_home() {
    let lab = Lab::new().file("../secret", "text");
    let script = "test -e /etc/fstab -o -d /run && echo root; cat ~/secret; ls /proc | grep -c '^[0-9]'; ls /dev | grep -c -e mem -e kmsg";
    let run = lab.shell(&format!("{WORK}allow read \"/\""), script);
    assert!(["root\n4\n0\n", "root\n5\n0\n"].contains(&run.stdout.as_str()), "{run:#?}");
}

#[test]
fn a_host_socket_needs_its_own_rule_and_one_made_inside_needs_none() {
    needs!("python3");
    let lab = Lab::new();
    let serve = "import socket\ns = socket.socket(socket.AF_UNIX); s.bind(__import__('os').getcwd() + '/host.sock'); s.listen()\n\
                 a = socket.socket(socket.AF_UNIX); a.bind('\\0' + s.getsockname()); a.listen()\nprint(flush=True)\n\
                 while True: s.accept()[0].send(b'reached')";
    let _server = Live::start(lab.command("python3").args(["-c", serve]));
    let dial = |address: &str| {
        format!(
            "python3 -c 'import os, socket; s = socket.socket(socket.AF_UNIX); s.connect({address}); print(s.recv(9))'"
        )
    };
    let by_path = dial("\"host.sock\"");

    lab.shell(WORK, &by_path).prints("").says("PermissionError");
    lab.shell(WORK, &dial("\"\\0\" + os.getcwd() + \"/host.sock\"")).says("ConnectionRefusedError");
    for rules in
        [format!("{WORK}allow socket \"./host.sock\""), "use std.base\nallow socket \".\"".to_owned()]
    {
        lab.shell(&rules, &by_path).prints("b'reached'\n");
    }
    lab.shell(&format!("{WORK}allow socket \".\" except \"./host.sock\""), &by_path).prints("");
    let mut by_variable = lab.shim(
        "use std.base\nallow socket env \"AGENT\"",
        &[],
        &["bash", "-c", &dial("os.environ[\"AGENT\"]")],
    );
    Run::of(by_variable.env("AGENT", lab.workspace().join("host.sock"))).prints("b'reached'\n");

    let own = "import socket\nfor p in 'own.sock', '/tmp/own.sock':\n s = socket.socket(socket.AF_UNIX); s.bind(p); s.listen(); socket.socket(socket.AF_UNIX).connect(p)";
    Run::of(&mut lab.shim(WORK, &[], &["python3", "-c", own])).ok();
}

#[test]
fn a_named_pipe_is_not_written_through_a_read_only_grant() {
    let lab = Lab::new();
    lab.host("mkdir -p ../shown/inner kept && mkfifo ../shown/inner/pipe kept/pipe");
    let script = "for pipe in ~/shown/inner/pipe kept/pipe; do (: <>$pipe) 2>/dev/null && echo open || echo shut; done";
    lab.shell(&format!("{WORK}allow write \"~/shown\""), script).prints("open\nopen\n");
    lab.shell(&format!("{WORK}allow read \"~/shown\"\ndeny write \"./kept\""), script).prints("shut\nshut\n");
}

#[test]
fn a_directory_above_the_workspace_that_cannot_be_listed_lifts_no_deny() {
    let lab = Lab::new().file("a/.env", "hidden\n").file(".envrc", "kept\n");
    let script = "cat a/.env; echo changed > .envrc; cat .envrc";
    lab.host("chmod 311 ~");
    lab.shell("use std.agent\ndeny read \"/**/.env\"", script).prints("kept\n");
    lab.shell(WORK, script).prints("hidden\nchanged\n");
    lab.host("chmod 755 ~");
}
