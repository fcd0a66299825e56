//! File rules, with Landlock and no mounts.

use super::{ATTEMPT, attempted, on_each_abi, succeeded};
use crate::support::{AGENT, GIT, Lab, Live, Run, WORK, eventually, needs};

#[test]
fn the_default_policy_starts_and_the_mode_is_announced() {
    let lab = Lab::repository(":");
    let run = lab.try_host("aee-shim run -- sh -c 'echo text > new && git add new && git status --short'");
    assert!(run.prints("A  new\n").fell_back, "{run:#?}");
    lab.try_host("aee-shim run --isolation namespaces -- echo ran").exits(125).prints("").says("namespaces");
    lab.try_host("aee-shim run --copy-on-write -- echo ran").exits(125).prints("").says("namespace");

    let report = lab.json("doctor");
    assert_eq!((&report["ok"], &report["isolation"]), (&true.into(), &"landlock".into()));
    assert_eq!(report["host"]["namespaces"]["available"], false);
    assert!(lab.host("aee-shim doctor").contains("flags=(unconfined) { userns, }"));
}

#[test]
fn nothing_in_a_read_only_grant_is_changed() {
    let script = format!(
        "{ATTEMPT}os.chdir(sys.argv[1])
attempt('read', lambda: open('a').read() if sys.argv[1] != '../shown' else open('../a').read())
attempt('chmod', lambda: os.chmod('a', 0o666))
attempt('fchmod', lambda: os.fchmod(os.open('a', os.O_RDONLY), 0o666))
attempt('chmod by descriptor', lambda: os.chmod(f'/proc/self/fd/{{os.open(\"a\", os.O_PATH)}}', 0o666))
attempt('chmod by link', lambda: os.chmod(sys.argv[2], 0o666))
attempt('chown', lambda: os.chown('a', os.getuid(), -1))
attempt('utime', lambda: os.utime('a', (1, 1)))
attempt('xattr', lambda: os.setxattr('a', 'user.note', b'text'))
attempt('flags', lambda: fcntl.ioctl(os.open('a', os.O_RDONLY), 0x40086602, bytes(8))) if sys.argv[1] != 'own' else 0
attempt('truncate', lambda: os.truncate('a', 2))
attempt('append', lambda: open('a', 'a'))
attempt('update', lambda: open('a', 'r+'))
attempt('empty', lambda: os.open('a', os.O_RDONLY | os.O_TRUNC)) if sys.argv[1] != 'own' else 0
attempt('create', lambda: open('b', 'w'))
attempt('remove', lambda: os.unlink('a'))"
    );
    let lab = Lab::new().file("try.py", &script).file("../a", "text");
    let places = ["own", "../shown"];
    let facts = "stat -c '%a %s %Y %Z' ../shown/*";
    on_each_abi(&lab, |_| {
        for (number, place) in places.iter().enumerate() {
            lab.host(&format!("mkdir -p {place} && echo text > {place}/a && ln -sf {place}/a link{number}"));
        }
        let before = lab.host(facts);
        for (number, place) in places.iter().enumerate() {
            let command = format!("python3 try.py {place} $PWD/link{number}");
            let output = lab.shell(&format!("{WORK}allow read \"~/shown\""), &command).ok();
            let expected = if *place == "own" { attempted(&output) } else { Vec::new() };
            assert!(attempted(&output).len() >= 13 && succeeded(&output) == expected, "{place}: {output}");
        }
        assert_eq!(lab.host(facts), before);
    });
}

#[test]
fn a_deny_in_a_read_only_grant_is_held() {
    let lab = Lab::new().file("../data/open", "open\n").file("../data/deep/key", "key\n");
    let (rules, script) = (format!("{WORK}allow read \"~/data\"\n"), "cat ../data/open ../data/deep/key");
    lab.shell(&rules, script).prints("open\nkey\n");
    lab.shell(&format!("{rules}deny read \"~/data/**/key\""), script).prints("open\n");
}

#[test]
fn a_secrets_file_and_the_log_are_held_inside_a_grant() {
    let lab = Lab::new().file("key", "text\n");
    let script = "cat key audit.jsonl; echo forged >> audit.jsonl";
    lab.shell_with(&format!("{WORK}secret key = file \"./key\""), &["--audit", "audit.jsonl"], script)
        .prints("")
        .exits(1);
    assert!(!lab.read("audit.jsonl").contains("\nforged"));
    assert!(lab.shell(WORK, script).exits(0).stdout.starts_with("text\n{"), "control");
}

#[test]
fn everyday_git_work_is_undisturbed() {
    needs!("git");
    let lab = Lab::repository(":");
    let script = format!(
        "set -e; {GIT}; git switch -qc topic; mkdir d; echo b > d/b; git add -A; git commit -qm second; git mv d e; git stash -q
         git stash pop -q; git commit -qam third; git rebase -q main; git gc -q; git clone -q . $TMPDIR/copy; git log --format=%s"
    );
    assert_eq!(lab.shell(AGENT, &script).quietly(), "third\nsecond\nfirst\n");
}

#[test]
fn trace_names_a_file_of_the_real_home_and_learn_grants_it() {
    let (lab, script) = (Lab::new().file("../notes/a", "text\n"), "cat ~/notes/a ~/missing; id -un > ~/.own");
    let traced = lab.shell_with(WORK, &["--trace"], script);
    assert_eq!(
        traced.prints("").says("denied read \"~/notes/a\"").stderr.matches("aee:").count(),
        1,
        "{traced:#?}"
    );
    lab.shell(&format!("{WORK}{}", traced.offered_line()), script).prints("text\n");
    let learnt = lab.host(
        "aee-shim learn -o ../learnt.aee -- cat ~/notes/a; aee-shim run -p ../learnt.aee -- cat ~/notes/a",
    );
    assert_eq!(learnt, "text\ntext\n");
}

#[test]
fn temporary_files_work_whatever_tmpdir_was() {
    let lab = Lab::new().file("tmp/a", "");
    let script = "import ctypes, os, tempfile; tempfile.mkstemp(); print(ctypes.CDLL(None).tmpfile() != 0, os.listdir('tmp'))";
    for value in ["".into(), "/nonexistent".into(), "/usr".into(), lab.workspace().join("tmp")] {
        Run::of(lab.shim(WORK, &[], &["python3", "-c", script]).env("TMPDIR", value)).prints("True ['a']\n");
    }
}

/// The kernel looks up these two calls' paths again after the broker, and so can be led to the host's files.
#[test]
fn racing_the_broker_opens_nothing_that_is_out_of_view() {
    let script = "import ctypes, os, sys, threading
libc, path, read = ctypes.CDLL(None), ctypes.create_string_buffer(512), set()
def swap():
    while True: path.value = b'/usr/bin/env'; libc.sched_yield(); path.value = sys.argv[1].encode(); libc.sched_yield()
threading.Thread(target=swap, daemon=True).start()
for flags in [os.O_PATH, os.O_RDONLY] * 1500:
    if (fd := libc.open(path, flags)) < 0: continue
    try: read.add(os.read(fd, 999) if flags == os.O_RDONLY else open(f'/proc/self/fd/{fd}', 'rb').read(999))
    except OSError: pass
    os.close(fd)
print(any(b'canary' in text for text in read))";
    let lab = Lab::new().file("race.py", script).file("../secret", "canary").file("covered/secret", "canary");
    let mut other = Live::start(lab.command("sh").args(["-c", "echo $$; echo $$; read canary"]));
    let arguments = format!("/proc/{}/cmdline", other.line().trim());
    for (target, rule) in
        [("~/secret", ""), (&arguments, ""), ("$PWD/covered/secret", "private \"./covered\"")]
    {
        let command = format!("python3 race.py {target}");
        assert_eq!(lab.host(&command), "True\n", "control");
        lab.shell(&format!("{WORK}{rule}"), &command).prints("False\n");
    }
}

#[test]
fn what_a_killed_sandbox_left_is_removed_by_the_next_launch() {
    let lab = Lab::new();
    let launch = |script: &str| {
        let mut shim = lab.shim(WORK, &[], &["bash", "-c", script]);
        Live::start(shim.env("TMPDIR", lab.home().join("temporary")))
    };
    let count = || lab.host("find ../temporary -name mine | wc -l");
    lab.host("mkdir ../temporary");
    let _running = launch("touch /tmp/mine; echo started; read _");
    let mut killed = launch(
        "touch /tmp/mine; echo started; echo $PPID; exec 9> lock; flock 9; echo locked; setsid sleep 600 & wait",
    );
    let (init, _) = (killed.line(), killed.line());
    assert_eq!(count(), "2\n");
    lab.host(&format!("kill -STOP {0}; kill -KILL {0} {init}", killed.child.id()));
    eventually("its processes end", || lab.try_host("flock -n lock true").status == 0);
    killed.finish();
    launch("echo started").finish().exits(0);
    assert_eq!(count(), "1\n");
}

#[test]
fn a_path_that_a_debugged_program_cannot_be_led_to_is_named() {
    needs!("strace");
    let rules = format!("{WORK}allow syscall ptrace, process_vm_readv");
    let script = "strace -o /dev/null sh -c 'cd / && cd /tmp && cd && echo entered'; cp /bin/echo .; cp /bin/echo /tmp; for at in . /tmp; do strace -o /dev/null $at/echo $at; done";
    Lab::new()
        .shell(&rules, script)
        .prints("entered\n.\n")
        .says("execve \"/tmp/echo\" failed: without namespaces");
}

#[test]
fn a_program_that_cannot_be_read_is_named() {
    let script = "cp /bin/echo .; ./echo readable; chmod 111 echo; ./echo unreadable";
    Lab::new()
        .shell(WORK, script)
        .prints("readable\n")
        .says("execve \"./echo\" failed")
        .says("make it readable");
}

#[test]
fn private_directories_are_removed_however_deep_and_closed_they_are() {
    let script = "import os
os.chdir('/tmp')
for _ in range(60): os.mkdir('d' * 60); os.chdir('d' * 60)
os.makedirs('/'.join(['e' * 200] * 9) + '/closed/in'); os.chmod('/'.join(['e' * 200] * 9) + '/closed', 0)";
    let lab = Lab::new();
    lab.host("mkdir ../temporary");
    Run::of(lab.shim(WORK, &[], &["python3", "-c", script]).env("TMPDIR", lab.home().join("temporary")))
        .exits(0);
    assert_eq!(lab.host("ls -A ../temporary"), "");
}
