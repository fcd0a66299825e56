//! File rules, with Landlock and no mounts.

use super::{ATTEMPT, attempted, on_each_abi, succeeded};
use crate::support::{AGENT, GIT, Lab, Run, WORK, eventually, needs};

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
fn a_deny_in_a_read_only_grant_is_held_by_granting_around_it() {
    let lab = Lab::new().file("../data/open", "open\n").file("../data/deep/key", "key\n");
    let (rules, script) = (format!("{WORK}allow read \"~/data\"\n"), "cat ../data/open ../data/deep/key");
    lab.shell(&rules, script).prints("open\nkey\n");
    lab.shell(&format!("{rules}deny read \"~/data/**/key\""), script).prints("open\n");
}

#[test]
fn what_cannot_be_held_stops_the_launch_by_name_with_the_ways_on() {
    let lab = Lab::new().file(".env", "text\n");
    for rule in ["deny read \"./.env\"", "deny read \"./**/.env*\"", "secret key = file \"./.env\""] {
        let run = lab.refused(&format!("{AGENT}{rule}"));
        run.says("policy.aee:3").says("\"./.env\" lies inside a grant");
        run.says("`optional`").says("move the file").says("AppArmor");
    }
    lab.shell(&format!("{AGENT}deny read \"./.env\" optional"), "cat .env")
        .prints("text\n")
        .says("unenforced");
    lab.host("mv .env ../key");
    lab.shell(&format!("{AGENT}secret key = file \"~/key\"\ndeny read \"./.env\""), "cat ../key")
        .exits(1)
        .prints("");

    let logged = |log| Run::of(&mut lab.shim(WORK, &["--audit", log], &["echo", "ran"]));
    logged("audit.jsonl").exits(125).prints("").says("audit.jsonl\" lies inside a grant");
    logged("../audit.jsonl").prints("ran\n");
}

#[test]
fn a_denied_file_that_appears_in_a_grant_ends_the_sandbox() {
    let lab = Lab::new();
    let mut live = lab.live(&format!("{WORK}deny read \"./.env\""), "echo waiting; sleep 60");
    lab.write(".env", "text").unwrap();
    live.finish().exits(137).says("\"./.env\" appeared");
    assert_eq!(lab.read(".env"), "text");
}

#[test]
fn a_protected_file_is_put_back_and_the_change_is_kept_aside() {
    needs!("git");
    let lab = Lab::repository("echo old > .envrc; printf 'aee 1\\nuse std.agent\\n' > policy.aee");
    let state = "cat .envrc policy.aee .git/config; ls .git/hooks/pre-commit; stat -c %a .envrc; true";
    let before = lab.host(state);
    for change in [
        "echo planted >> .envrc",
        "echo planted > new; mv new .envrc",
        "ln .envrc other; echo planted >> other; rm other",
        "rm .envrc",
        "chmod 777 .envrc",
        "echo 'allow read \"~\" # planted' >> policy.aee",
        "git config core.fsmonitor planted",
        "echo planted > .git/hooks/pre-commit",
        "mv .git/hooks .git/old; mkdir -p .git/hooks; echo planted > .git/hooks/pre-commit",
    ] {
        let run =
            Run::of(lab.command("aee-shim").args(["run", "-p", "policy.aee", "--", "sh", "-c", change]));
        assert_eq!(lab.host(state), before, "{change}: {run:#?}");
        if change.contains("planted") {
            let aside =
                run.says("aee: denied write").stderr.split_whitespace().filter(|word| word.contains("/"));
            let kept = aside.map(|word| {
                format!("grep -rqs planted {} && echo kept;", word.trim_end_matches([';', ',', ':']))
            });
            assert!(lab.try_host(&kept.collect::<String>()).stdout.contains("kept"), "{change}: {run:#?}");
        }
    }
    lab.shell(WORK, "echo planted >> .envrc").ok();
    assert_eq!(lab.read(".envrc"), "old\nplanted\n");
}

#[test]
fn a_protected_file_is_put_back_while_the_command_runs_and_a_loop_is_ended() {
    let lab = Lab::new().file(".envrc", "old\n");
    let mut live = lab.live(
        AGENT,
        "echo new > .envrc; pause; for ((n = 0; n < 9000; n++)); do echo new > .envrc; sleep 0.001; done",
    );
    eventually("the original is back", || lab.try_host("cat .envrc").stdout == "old\n");
    live.go();
    live.finish().exits(137).says("was changed 100 times");
    assert_eq!(lab.read(".envrc"), "old\n");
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
fn a_renamed_directory_with_protected_files_comes_back_whole_and_brings_nothing_planted() {
    needs!("git");
    let lab = Lab::repository("mkdir pkg; echo old > pkg/.envrc; echo code > pkg/main.c");
    let back = |name| format!("until test -d {name}; do sleep 0.01; done");
    for script in [
        format!("mv pkg old; {}", back("pkg")),
        format!("mv .git old; {}; mv old .git; true", back(".git")),
        // From within, the writes follow the directory wherever it is.
        "cd .git; mv ../.git ../old; echo planted > hooks/pre-commit; echo planted >> config; echo planted > commondir".to_owned(),
    ] {
        lab.shell(AGENT, &script).exits(0).says("moved back from \"./old\"");
        assert_eq!(lab.host("git status --short; git log --format=%s; grep -rl planted .; true"), "first\n", "{script}");
    }
    assert!(!lab.shell(AGENT, "rm -rf pkg").says("put back").stderr.contains("NOT"));
    assert_eq!(lab.read("pkg/.envrc"), "old\n");
}

#[test]
fn temporary_files_work_whatever_tmpdir_was() {
    let lab = Lab::new().file("tmp/a", "");
    let script = "import ctypes, os, tempfile; tempfile.mkstemp(); print(ctypes.CDLL(None).tmpfile() != 0, os.listdir('tmp'))";
    for value in ["".into(), "/nonexistent".into(), "/usr".into(), lab.workspace().join("tmp")] {
        Run::of(lab.shim(WORK, &[], &["python3", "-c", script]).env("TMPDIR", value)).prints("True ['a']\n");
    }
}
