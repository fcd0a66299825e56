//! Seeded random turns in a layer: beside a plain directory that is copied for each snapshot, and beside a host at work.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::SURVEY;
use crate::support::{AGENT, Lab, scaled};

pub fn edit() -> impl Strategy<Value = String> {
    let path = || vec(select(&["a", "b", "c"][..]), 1..4).prop_map(|names| names.join("/"));
    let actions = [
        "echo N >> P",
        "rm -rf P",
        "mkdir -p P",
        "rm -rf P; mkdir P",
        "rm -rf P; echo N > P",
        "ln -sT N P",
        "mv -T Q P",
        "chmod 750 P",
    ];
    (select(actions.to_vec()), path(), path(), 0..999u32).prop_map(|(action, one, other, number)| {
        let action = action.replace('P', &one).replace('Q', &other).replace('N', &number.to_string());
        // Across layers `mv` copies, which differs from a rename where the target exists or lies inside.
        if action.starts_with("mv") {
            format!("[ -e {one} ] || [[ {one} == {other}* ]] || {action}")
        } else {
            action
        }
    })
}

#[test]
fn turns_snapshots_and_rollbacks_match_a_plain_directory_through_flattening() {
    let mut runner = TestRunner::deterministic();
    for _ in 0..2 {
        let lab = Lab::new().file("a/a/a", "1").file("a/b", "2").file("b/c/a", "3").file("c", "4");
        lab.host("cp -a . ../model");
        for turn in 0..40 {
            let (edits, back) = (vec(edit(), 1..6), 0..turn + 1).new_tree(&mut runner).unwrap().current();
            let script =
                format!("exec 2>/dev/null; {}; echo {turn} > turn; {SURVEY}; ls -AR", edits.join("; "));
            assert_eq!(
                lab.turn("box", &script).stdout,
                lab.host(&format!("cd ../model; {script}")),
                "{script}"
            );
            lab.host(&format!("aee-shim snapshot box {turn} && cp -a ../model ../model{turn}"));
            if turn % 13 == 12 {
                lab.host(&format!(
                    "aee-shim rollback box {back} && rm -r ../model && cp -a ../model{back} ../model"
                ));
            }
        }
        assert!(lab.layers_on_disk() > 40, "nothing was flattened");
        lab.order("apply box").exits(0);
        assert_eq!(lab.host(SURVEY), lab.host(&format!("cd ../model; {SURVEY}")));
    }
}

/// What a user does beside the sandbox. Each line that is written is unlike any other.
fn host_edit(serial: usize) -> impl Strategy<Value = String> {
    let path = || vec(select(&["a", "b", "c"][..]), 1..4).prop_map(|names| names.join("/"));
    let actions = [
        "mkdir -p $(dirname P); echo N >> P",
        "echo N > P.tmp; mv -T P.tmp P; rm -f P.tmp",
        "mv -T P P.N",
        "mv -T P P.N; mv -T Q P",
        "mv -T P P.N; mv -T ../spare/N P",
        "rm -rf P",
        "git add -A; git commit -qm N",
        "git commit -qm N --allow-empty; git gc -q --prune=now",
        "git gc -q --prune=now",
        "git status",
    ];
    (select(actions.to_vec()), path(), path()).prop_map(move |(action, one, other)| {
        action.replace('P', &one).replace('Q', &other).replace('N', &format!("host{serial}"))
    })
}

/// The lines that the host wrote, in the files of the working tree.
const HOST_LINES: &str = "grep -rhs --exclude-dir=.git ^host . | sort -u";

/// A line may go only if the sandbox saw it, and so removed it knowingly. The repository must stay sound, with every commit of the host's.
#[test]
fn every_byte_that_the_host_wrote_survives_or_the_apply_is_refused() {
    let mut runner = TestRunner::deterministic();
    let (mut serial, mut applied, mut refused) = (0, 0, 0);
    for _ in 0..scaled(3, 60) {
        let lab =
            Lab::repository("mkdir -p a/a b/c; for file in a/a/a a/b b/c/a c; do echo first > $file; done");
        // These are older than any run, as a directory that is moved into place would be.
        lab.host(&format!(
            "for n in {{{serial}..{}}}; do mkdir -p ../spare/host$n/a; for file in a/a a/b b c; do echo host$n/$file > ../spare/host$n/$file; done; done",
            serial + 80
        ));
        let mut seen = std::collections::BTreeSet::new();
        for turn in 0..36 {
            let choices = (vec(edit(), 1..3), host_edit(serial), host_edit(serial + 1), 0..4, 0..3);
            let (edits, between, during, commits, applies) = choices.new_tree(&mut runner).unwrap().current();
            serial += 2;
            lab.try_host(&between);
            let commit = if commits == 0 {
                "git add -A; git -c user.name=a -c user.email=a@a.test commit -qm agent"
            } else {
                ":"
            };
            let script = format!(
                "exec 2>/dev/null; lines=$({HOST_LINES}); {}; {commit}; pause; echo \"$lines\"",
                edits.join("; ")
            );
            let mut live = lab.live_with(AGENT, &["--copy-on-write", "--name", "box"], &script);
            lab.try_host(&during);
            seen.extend(live.finish().ok().lines().map(str::to_owned));
            lab.host(&format!("aee-shim snapshot box {turn}"));
            if applies != 0 {
                continue;
            }
            let commits = "git log --format=%s | grep ^host; true";
            let (lines, history, tree) = (lab.host(HOST_LINES), lab.host(commits), lab.host(SURVEY));
            if lab.order("apply box").status == 0 {
                applied += 1;
            } else {
                refused += 1;
                assert_eq!(lab.host(SURVEY), tree);
                lab.host("aee-shim apply box --skip-refused");
                // Half the time the refused work is carried on.
                if refused % 2 == 0 {
                    lab.host("aee-shim discard box");
                }
            }
            let left = lab.host(HOST_LINES);
            let lost: Vec<_> = lines
                .lines()
                .filter(|line| !seen.contains(*line) && !left.lines().any(|kept| kept == *line))
                .collect();
            assert!(lost.is_empty(), "{lost:?} after {between} / {script} / {during}");
            assert_eq!(lab.host(&format!("git fsck --no-dangling >&2 && {{ {commits}; }}")), history);
        }
    }
    assert!(applied > 5 && refused > 5, "{applied} applied, {refused} refused");
}
