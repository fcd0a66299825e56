//! A repository is applied whole or not at all, wherever its git directory is.

use super::SURVEY;
use crate::support::{Lab, needs};

const GIT: &str = "git() { command git -c user.name=a -c user.email=a@a.test \"$@\"; }";
const STATE: &str =
    "git fsck --no-dangling 2>&1 && git for-each-ref && git rev-parse HEAD && git ls-files -s";

fn with_history() -> Lab {
    let lab = Lab::repository("for n in {1..300}; do echo $n > file$n; done");
    lab.host("git switch -qc topic; echo topic > topic; git add .; git commit -qm topic; git switch -q main");
    lab
}

#[test]
fn a_commit_is_applied_after_the_host_has_packed_the_repository() {
    for before in ["true", "git gc -q"] {
        for branch in ["true", "git switch -qc agent/fix"] {
            let lab = with_history();
            lab.host(before);
            let commit = format!(
                "{GIT}; {branch}; for n in {{1..40}}; do echo new$n >> file$n; done; git commit -qam agent; {STATE}"
            );
            let inside = lab.turn("box", &commit).quietly();
            lab.host("git gc -q --prune=now");
            lab.order("apply box").exits(0);
            assert_eq!(lab.host(STATE), inside, "{before}, {branch}");
        }
    }
}

#[test]
fn a_repository_that_cannot_be_applied_whole_is_left_as_it_is() {
    let commit = "echo mine >> README; git commit -qam agent";
    for (before, inside, outside, why) in [
        ("true", commit, "git commit -qm user --allow-empty; git gc -q", "changed on the host"),
        ("git tag v1; git gc -q", "git tag -f v1 topic", "git tag -fam user v1; git gc -q", "refs/tags/v1"),
        (
            "true",
            "git branch mine topic",
            "git branch -qD topic; git reflog expire --expire=now --all; git gc -q --prune=now",
            "would lack objects",
        ),
        (
            "true",
            "git branch -qD topic; git reflog expire --expire=now --all; git gc -q --prune=now",
            "git tag kept topic",
            "would lack objects",
        ),
        (
            "git tag rel/a",
            "git tag -d rel/a; git tag rel/b",
            "git tag -am user rel/b; git gc -q",
            "refs/tags/rel/b",
        ),
        ("true", "git branch -qD topic", "git gc -q", "refs/heads/topic"),
        ("true", "git gc -q", "git branch -qD topic", "refs/heads/topic"),
        (
            "true",
            "git branch -qD topic; git reflog expire --expire=now --all; git gc -q --prune=now",
            "git worktree add -q --detach ../other topic; cd ../other; echo a > topic; git stash -q
             git switch -q --detach main; echo b > README; git stash -q",
            "refused",
        ),
        ("true", "git branch mine; mkfifo .git/packed-refs", "true", "named pipe"),
    ] {
        let lab = with_history();
        lab.host(before);
        lab.turn("box", &format!("{GIT}; touch work; {inside}")).exits(0);
        lab.host(outside);
        let state = lab.host(STATE);
        lab.order("apply box --skip-refused").exits(0).says(why);
        assert!(lab.has("work"));
        assert_eq!(lab.host(STATE), state, "{inside}, {outside}");
    }
}

#[test]
fn a_packed_branch_in_a_new_directory_and_a_rewritten_reflog_are_no_conflict() {
    let lab = with_history();
    lab.host("git switch -qc agent/fix; git gc -q");
    let inside =
        lab.turn("box", &format!("{GIT}; echo mine >> README; git commit -qam agent; {STATE}")).quietly();
    lab.host("git reflog expire --expire=now --all");
    lab.order("apply box").exits(0);
    assert_eq!(lab.host(STATE), inside);
}

#[test]
fn a_repository_that_the_host_changes_during_an_apply_is_put_back() {
    needs!("strace");
    let lab = with_history();
    lab.turn("box", &format!("{GIT}; echo mine >> README; git commit -qam agent")).quietly();
    lab.try_host("strace -o /dev/null -e inject=renameat2:signal=KILL:when=2 aee-shim apply box");
    lab.host("git update-ref refs/heads/main topic");
    let state = lab.host(STATE);
    lab.order("apply box").exits(1).says("refused .git/index");
    assert_eq!(lab.host(STATE), state);
}

#[test]
fn the_repository_of_a_linked_worktree_is_in_the_layer_too() {
    for (set_up, worktree) in [
        ("git worktree add -qb work ../linked", "../linked"),
        (
            "git clone -q --bare . ../bare.git; git -C ../bare.git worktree add -qb work inner",
            "../bare.git/inner",
        ),
    ] {
        let lab = with_history();
        lab.host(set_up);
        let there = |script: &str| lab.host(&format!("cd {worktree}; {script}"));
        let turn = |script: &str| {
            there(&format!("aee-shim run --copy-on-write --name box -- bash -c '{GIT}; {script}'"))
        };
        let work = format!("echo mine >> README; git commit -qam agent; git branch -qD topic; {STATE}");
        let everything = format!("cd ..; {SURVEY} | grep -v .local");
        let before = lab.host(&everything);
        turn(&work);
        assert!(there("aee-shim changes box").contains("refs/heads/work"));
        there("aee-shim discard box");
        assert_eq!(lab.host(&everything), before);

        let inside = turn(&work);
        for label in 0..11 {
            there(&format!("aee-shim snapshot box {label}"));
            turn(&format!("git branch extra{label}"));
        }
        assert_eq!(turn("git branch | wc -l"), "13\n");
        there("aee-shim rollback box 0; touch -d yesterday file1; git status; aee-shim apply box");
        assert_eq!(there(STATE), inside);
    }
}

#[test]
fn a_linked_worktree_on_another_mount_is_applied_and_its_hooks_stay_protected() {
    let lab = with_history();
    let script = "mkdir ../other; mount -t tmpfs none ../other; git worktree add -qb work ../other/linked; rm -r .git/hooks; cd ../other/linked
        turn() { aee-shim run --copy-on-write --name box -- bash -c \"$1\"; }
        turn 'echo mine >> README; git -c user.name=a -c user.email=a@a.test commit -qam agent'; aee-shim apply box > /dev/null
        turn 'git branch mine; mkdir ~/project/.git/hooks'; aee-shim apply box --skip-refused > /dev/null
        git log -1 --format=%s; git status -s; git branch --list mine; (ls -A; ls -A ~/project/.git) | grep -e aee -e hooks".to_string();
    crate::support::Run::of(lab.command("unshare").args(["-Urm", "bash", "-c", &script]))
        .prints("agent\n  mine\n")
        .says(".git/hooks\" by std.protect");
}
