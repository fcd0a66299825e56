//! Everyday git, around denied files and in other kinds of checkout.

use crate::support::{AGENT, GIT, Lab, needs};

#[test]
fn everyday_work_needs_no_policy() {
    needs!("git");
    let lab = Lab::repository(":");
    let work = format!(
        "{GIT} && git checkout -qb config && echo a >> README && git stash -q && git stash pop -q && git commit -qam second \
         && git checkout -q main && git merge -q config && git rebase -q --force-rebase HEAD~1 && git tag hooks && git gc -q"
    );
    let run = lab.try_host(&format!("aee-shim run -- bash -c '{work}'"));
    assert_eq!(run.stderr.lines().count(), 1, "{run:#?}");
    run.exits(0).says("std.agent");
    assert_eq!(
        lab.host("git log --format=%s; git status --short; git fsck --no-dangling"),
        "second\nfirst\n"
    );
}

#[test]
fn a_linked_worktree_commits_while_the_shared_hooks_and_config_stay_protected() {
    needs!("git");
    let lab = Lab::repository(":");
    lab.host("git worktree add -q ../linked");
    let before = lab.host("cat .git/config .git/worktrees/linked/gitdir ../linked/.git; ls .git/hooks");
    let script = format!(
        "{GIT} && echo new > file && git add -A && git commit -qm linked && echo committed; cat ../project/README; \
         touch ../project/.git/hooks/pre-commit; git config core.pager x; echo 'gitdir: x' | tee .git ../project/.git/worktrees/linked/gitdir > /dev/null; rm .git"
    );
    lab.shell_with(AGENT, &["--workspace", "../linked"], &script).prints("committed\n");
    assert_eq!(lab.host("git log -1 --format=%s linked"), "linked\n");
    assert_eq!(
        lab.host("cat .git/config .git/worktrees/linked/gitdir ../linked/.git; ls .git/hooks"),
        before
    );
}

#[test]
fn a_submodule_works_as_the_workspace() {
    needs!("git");
    let lab = Lab::repository(":");
    lab.host("git clone -q . ~/lib && git -c protocol.file.allow=always submodule -q add ~/lib sub");
    lab.shell_with(AGENT, &["--workspace", "sub"], &format!("{GIT} && git commit -q --allow-empty -m inner"))
        .ok();
    assert_eq!(lab.host("git -C sub log -1 --format=%s"), "inner\n");
}

#[test]
fn a_git_file_whose_target_does_not_point_back_grants_nothing() {
    needs!("git");
    let forgeries = [
        "echo \"gitdir: $HOME/project/.git\" > .git",
        "echo \"gitdir: $HOME/project/.git/worktrees/linked\" > .git",
        "ln -s ~/project/.git .git",
        "mkdir -p worktrees/x; echo 'gitdir: worktrees/x' > .git; echo $PWD/.git > worktrees/x/gitdir; echo ~/project/.git > worktrees/x/commondir",
        "mkdir .git; echo ~/project/.git > .git/commondir",
    ];
    let lab = Lab::repository(":");
    lab.host("git worktree add -q ../linked");
    let peek = "cat ~/project/.git/HEAD";
    lab.shell_with(AGENT, &["--workspace", "../linked"], peek).prints("ref: refs/heads/main\n");
    for forgery in forgeries {
        lab.host(&format!("rm -rf ~/forged; mkdir ~/forged; cd ~/forged; {forgery}"));
        lab.shell_with(AGENT, &["--workspace", "../forged"], peek).prints("").says("does not lead back");
    }
}

#[test]
fn git_add_passes_over_denied_files_and_keeps_the_users_own_ignores() {
    needs!("git");
    let lab = Lab::repository(":")
        .file("odd [name]/.env", "secret")
        .file("a.swp", "")
        .file("new", "")
        .file("../.config/git/ignore", "*.swp");
    let rules = format!("{AGENT}deny read \"./**/.env\"\nallow read \"~/.config/git\"");
    assert_eq!(lab.shell(&rules, "git add -A && git status --short").ok(), "A  new\n");
}

#[test]
fn a_hidden_tracked_file_is_never_committed_empty_and_the_launch_warns() {
    needs!("git");
    for version in ["2", "4"] {
        let lab = Lab::repository("mkdir conf; echo a | tee conf/app conf/.enx > conf/.env");
        lab.host(&format!("git update-index --index-version {version}"));
        let rules = format!("{AGENT}deny read \"./**/.env\"");
        let run = lab.shell(
            &rules,
            &format!("{GIT}; echo b >> README; git commit -qam second; git add -A; git commit -qm third"),
        );
        run.says("\"./conf/.env\" is tracked by git but hidden by policy.aee:3")
            .says("except \"./conf/.env\"");
        assert_eq!(lab.host("git show HEAD:conf/.env"), "a\n");
    }
}
