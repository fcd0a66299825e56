//! File rules, with Landlock and no mounts.

use super::{ATTEMPT, attempted, on_each_abi, succeeded};
use crate::support::{AGENT, GIT, Lab, Run, WORK, needs};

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
fn nothing_outside_the_grants_is_read_or_changed() {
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
    let places = ["own", "../shown", "../hidden"];
    let facts = "stat -c '%a %s %Y %Z' ../shown/* ../hidden/*";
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
fn the_home_and_tmp_are_fresh_and_go_when_the_command_ends() {
    let lab = Lab::new().file("../.netrc", "text").file("../.gitconfig", "[user]\nname = lab\n");
    let rules = format!("{WORK}allow read \"~/.gitconfig\"\ncache \"~/.npm\"");
    let script = "ls -A $TMPDIR; cat ~/.netrc ../.netrc ~/own; tail -1 ~/.gitconfig; touch ~/own $TMPDIR/own /tmp/aee-$$
                  echo run >> ~/.npm/log; wc -l < ~/.npm/log; echo $HOME $TMPDIR > places";
    for times in 1..=2 {
        lab.shell(&rules, script).prints(&format!("name = lab\n{times}\n")).says("/tmp/aee-");
        assert!(lab.read("places").split_whitespace().all(|path| !std::path::Path::new(path).exists()));
    }
    assert!(!lab.has("../own") && !lab.has("../.npm"));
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
fn trace_names_a_file_of_the_real_home_and_learn_says_what_it_needs() {
    let (lab, script) = (Lab::new().file("../notes/a", "text\n"), "cat ~/notes/a ~/missing; id -un > ~/.own");
    let traced = lab.shell_with(WORK, &["--trace"], script);
    assert_eq!(
        traced.prints("").says("denied read \"~/notes/a\"").stderr.matches("aee:").count(),
        1,
        "{traced:#?}"
    );
    lab.shell(&format!("{WORK}{}", traced.offered_line()), script).prints("text\n");
    lab.try_host("aee-shim learn -o policy.aee -- echo ran").exits(125).prints("").says("learn needs them");
}

#[test]
fn temporary_files_work_whatever_tmpdir_was() {
    let lab = Lab::new().file("tmp/a", "");
    let script = "import ctypes, os, tempfile; tempfile.mkstemp(); print(ctypes.CDLL(None).tmpfile() != 0, os.listdir('tmp'))";
    for value in ["".into(), "/nonexistent".into(), "/usr".into(), lab.workspace().join("tmp")] {
        Run::of(lab.shim(WORK, &[], &["python3", "-c", script]).env("TMPDIR", value)).prints("True ['a']\n");
    }
}
