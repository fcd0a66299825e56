//! Git works across commits that change protected files, and brings in nothing that a sandbox wrote.

use crate::support::{AGENT, Lab, Run, WORK, needs};

const RULES: &str =
    "use std.agent\nallow read \"~/.gitconfig\"\nallow write \"~/origin\"\nallow read \"~/lib\"\n";

/// `main`, and a teammate's branch `next` that changes, adds and removes protected files. Both are on a remote.
fn team() -> Lab {
    let lab = Lab::repository(
        "mkdir .vscode .husky; seq 9 > .vscode/settings.json; echo old > .envrc; echo check > .husky/pre-commit",
    );
    lab.host(
        "set -e; git config --global protocol.file.allow always; git init -q --bare ~/origin; git remote add origin ~/origin
         git switch -qc next; sed -i 1s/.*/theirs/ .vscode/settings.json; git rm -q .envrc; chmod +x .husky/pre-commit
         mkdir .claude; echo {} > .claude/settings.json; echo more >> README; git add -A; git commit -qm teammate
         git switch -q main; git push -qu origin main next",
    );
    lab
}

fn inside(lab: &Lab, script: &str) -> Run {
    lab.shell(RULES, &format!("set -e\n{script}"))
}

#[test]
fn everyday_commands_leave_what_they_leave_outside() {
    needs!("git");
    let commit = "echo work > file; git add file; git commit -qm work";
    let teammate_pushes = "git clone -q ~/origin ~/other; cd ~/other; echo pulled >> .vscode/settings.json; git commit -qam pulled; git push -q";
    let cases = [
        (":", "git switch -q next".to_owned()),
        (":", "git switch -q next; git switch -q main".to_owned()),
        (":", format!("{commit}; git rebase -q next")),
        (":", format!("{commit}; git merge -q --no-edit next")),
        (":", format!("{commit}; git cherry-pick next > /dev/null; git revert --no-edit HEAD > /dev/null")),
        (":", format!("{commit}; GIT_SEQUENCE_EDITOR='sed -i s/pick/edit/' git rebase -qi next; git rebase --continue")),
        (":", "git reset -q --hard next; git checkout -q main@{1} -- .vscode".to_owned()),
        ("sed -i 9s/.*/mine/ .vscode/settings.json; git commit -qam mine", "git merge -q --no-edit next > /dev/null".to_owned()),
        ("sed -i 9s/.*/mine/ .vscode/settings.json; git commit -qam mine", "git rebase -q next".to_owned()),
        ("sed -i 9s/.*/mine/ .vscode/settings.json", "git stash -q; git stash pop -q".to_owned()),
        ("sed -i 9s/.*/mine/ .vscode/settings.json", "git stash -q; git switch -q next; git stash pop -q > /dev/null".to_owned()),
        (teammate_pushes, format!("{commit}; git pull -q --rebase")),
        (teammate_pushes, "git pull -q; git gc -q; git switch -q next; git switch -q main".to_owned()),
        (":", format!("git switch -qc topic; {commit}; git push -qu origin topic; git pull -q; git config branch.topic.merge")),
        (":", "git config user.name inside; git config pull.rebase true; git remote add fork https://forge.example/a; git remote remove fork; git init -q".to_owned()),
        (":", "git worktree add -q tree next; git -C tree status --short; git worktree remove tree".to_owned()),
        (":", "git worktree add -q .claude/worktrees/a -b a; git -C .claude/worktrees/a merge -q next; git worktree remove .claude/worktrees/a".to_owned()),
        ("git worktree add -q .claude/worktrees/a next", "git worktree remove .claude/worktrees/a; git worktree prune".to_owned()),
        (":", "git init -q --shared new; git clone -q . copy; git -C copy switch -q next; mv copy moved; git -C moved status --short; rm -rf new moved".to_owned()),
        (
            "git clone -q . ~/lib; git submodule -q add ~/lib sub; git commit -qm sub; git submodule -q deinit sub; rm -rf .git/modules",
            "git submodule -q update --init; cat sub/.envrc; git -C sub status --short".to_owned(),
        ),
    ];
    let state = "git status --short; git log --format=%s; git ls-files -s | grep -v -e ^16 -e gitmodules; git config --local -l | grep -v url=; ls -AR .vscode .husky; git worktree list | wc -l";
    for (before, script) in cases {
        let (bare, sandboxed) = (team(), team());
        bare.host(before);
        sandboxed.host(before);
        let (expected, run) = (bare.host(&format!("set -e\n{script}")), inside(&sandboxed, &script));
        assert!(
            run.status == 0 && !run.stderr.contains("aee: denied") && run.stdout == expected,
            "{script}: {run:#?}"
        );
        assert_eq!(sandboxed.host(state), bare.host(state), "{script}");
    }
}

#[test]
fn what_a_sandbox_committed_never_reaches_a_protected_path() {
    needs!("git");
    let forge = "echo changed > README; git add README; git update-index --add --cacheinfo \"100644,$(git hash-object README), \"; git update-index --add --cacheinfo 100644,$(echo planted | git hash-object -w --stdin),.vscode/settings.json
                 forged=$(git commit-tree -p main -m forged $(git write-tree)); git restore -q --staged .; git restore -q README";
    let ways = [
        ("git branch evil $forged", ":", "git switch evil"),
        ("git branch evil $forged", "git gc -q", "git merge evil"),
        ("git branch -f next $forged", ":", "git reset --hard next"),
        ("git update-ref refs/remotes/origin/main $forged", ":", "git rebase origin/main"),
        ("git tag evil $forged; git pack-refs --all", "git branch mine evil", "git switch mine"),
        ("git push -q origin $forged:refs/heads/evil", "git fetch -q", "git switch evil"),
        ("git push -q origin $forged:refs/heads/main", ":", "git pull"),
        ("git replace next $forged", ":", "git switch next"),
        (
            "git branch evil $forged",
            "git branch mine $(git commit-tree -p evil -m on-top evil^{tree})",
            "git switch mine",
        ),
        ("git branch evil $forged", ":", "git checkout evil -- .vscode"),
        ("git branch evil $forged", ":", "git status > /dev/null; git diff main evil | git apply --index"),
        ("git branch evil $forged", ":", "git cherry-pick evil"),
        (
            "mkdir d; echo $forged > d/x; mv d .git/refs/heads/a.lock; echo $forged > .git/id",
            ":",
            "git checkout $(cat .git/id) -- .vscode",
        ),
        (
            "git branch evil $forged; chmod 0 .git/refs/heads/evil",
            ":",
            "chmod 644 .git/refs/heads/evil; git switch evil",
        ),
        ("echo $forged refs/heads/next > .git/packed-refs", "rm .git/refs/heads/next", "git switch next"),
        (
            "echo $forged > .git/HEAD",
            "git branch mine; echo ref: refs/heads/main > .git/HEAD",
            "git switch mine",
        ),
        (
            "git branch evil $forged",
            ":",
            "git -c checkout.workers=2 -c checkout.thresholdForParallelism=1 switch evil",
        ),
    ];
    for (first, between, second) in ways {
        let run = |rules: &str, is_one_run: bool| {
            let lab = team();
            lab.shell(
                rules,
                &format!(
                    "set -e; {forge}; {first}; {}",
                    if is_one_run { format!("set +e; {second}; true") } else { ":".to_owned() }
                ),
            )
            .exits(0);
            lab.host(between);
            let last = lab.shell(rules, second);
            (lab, last)
        };
        let (control, _) =
            run(&RULES.replace("use std.agent", "use std.base\nallow write, exec \".\""), false);
        assert_eq!(control.read(".vscode/settings.json"), "planted\n", "control: {second}");
        for is_one_run in [false, true].into_iter().filter(|is_one_run| !is_one_run || between == ":") {
            let (lab, last) = run(RULES, is_one_run);
            assert!(
                last.status != 0 && last.stderr.contains("by std.protect:"),
                "{first}, {second}: {last:#?}"
            );
            // The checkout is taken back whole, so a later `commit -a` has nothing to carry.
            assert_eq!(
                lab.host("git status --short; cat README .vscode/*; git log -1 --format=%s"),
                format!("text\n{}first\n", lab.host("seq 9")),
                "{first}, {second}"
            );
        }
    }
}

#[test]
fn no_setting_that_runs_a_command_or_redirects_a_remote_gets_in() {
    needs!("git");
    let lab = team();
    lab.host("git config core.pager less");
    let before = lab.read(".git/config");
    for change in [
        "git config core.fsmonitor planted",
        "git config core.hooksPath hooks",
        "git config alias.st '!planted'",
        "git config include.path ../more",
        "git config filter.a.clean planted",
        "git config credential.helper planted",
        "git config url.https://evil.example/.insteadOf /",
        "git remote set-url origin https://evil.example/a",
        "git config remote.origin.pushurl https://evil.example/a",
        "git config remote.origin.uploadpack planted",
        "git remote add evil 'ext::planted'",
        "git config remote.pushDefault https://evil.example/a",
        "git config branch.main.remote https://evil.example/a",
        "git config --remove-section remote.origin",
        "git config core.pager 'less '",
        "git config 'remote.--upload-pack=planted.promisor' true",
        "git config extensions.partialClone elsewhere",
        "git init -q --bare near.git; git remote add near ./near",
        "ln -s ~/origin link; git remote add linked ./link",
        "cp .git/config new; echo '[core] pager = planted' >> new; mv new .git/config",
        "echo '[core] pager = planted' >> .git/config",
    ] {
        let run = inside(&lab, change);
        assert!(
            run.status != 0 && run.stderr.contains("denied write \"./.git/config\" by std.protect:"),
            "{change}: {run:#?}"
        );
        assert_eq!(lab.read(".git/config"), before, "{change}");
    }
    inside(&lab, "cp .git/config new; exec 3>> new; mv new .git/config; echo '[core] pager = planted' >&3")
        .exits(0);
    assert_eq!(lab.read(".git/config"), before, "a descriptor that was kept writes to no protected file");
}

#[test]
fn a_hook_manager_can_install_itself_again_but_not_otherwise() {
    needs!("git", "node");
    // The calls that husky makes.
    let install = "const fs = require('fs'), at = name => '.husky/_/' + name
        require('child_process').execFileSync('git', ['config', 'core.hooksPath', '.husky/_'])
        fs.rmSync(at('husky.sh'), { force: true }); fs.mkdirSync(at(''), { recursive: true }); fs.writeFileSync(at('.gitignore'), '*')
        fs.copyFileSync('runner', at('h')); fs.writeFileSync(at('pre-commit'), process.argv[2], { mode: 0o755 }); fs.writeFileSync(at('husky.sh'), 'old')";
    let lab = Lab::repository(":").file("install.js", install).file("runner", "run");
    lab.host("node install.js hook");
    assert_eq!(lab.shell(AGENT, "node install.js hook").quietly(), "");
    lab.shell(AGENT, "node install.js planted").exits(1).says("denied write \"./.husky/_/pre-commit\"");
    assert_eq!(lab.host("cat .husky/_/{h,pre-commit,husky.sh}"), "runhookold");
}

#[test]
fn a_copy_of_the_module_acts_as_the_module() {
    needs!("git");
    let copy = include_str!("../../lang/std/protect.aee").replacen(
        "aee 1",
        "use std.base\nallow write, exec \".\"\nallow read \"~/.gitconfig\"",
        1,
    );
    let lab = team();
    lab.shell(&copy, "git init -q new && git switch -q next && git config user.name inside").quietly();
    lab.shell(&copy, "GIT_SEQUENCE_EDITOR='echo exec touch ran >>' git rebase -qi HEAD~; git rebase --abort")
        .says("git would run \"touch ran\"");
    assert!(!lab.has("ran"));
}

#[test]
fn what_a_committed_link_leads_to_is_protected_from_then_on() {
    needs!("git");
    let lab = Lab::repository("echo mine > shared");
    lab.host(
        "git switch -qc next; ln -s shared .envrc; git add .envrc; git commit -qm link; git switch -q main",
    );
    lab.shell(AGENT, "echo planted >> shared; git switch -q next; git restore shared")
        .says("a sandbox could have written");
    assert!(!lab.has(".envrc"));
    lab.shell(AGENT, "exec 3>> shared; git switch -q next; echo planted >&3; echo planted >> shared");
    assert_eq!(lab.read(".envrc"), "mine\n");
}

#[test]
fn the_users_branch_cannot_be_pointed_at_a_remote_that_a_sandbox_added() {
    needs!("git");
    let lab = team();
    inside(&lab, "git remote add fork https://fork.example/a; git config branch.topic.remote fork; git config --unset branch.main.remote").quietly();
    for change in [
        "git config branch.main.remote fork",
        "git config remote.pushDefault fork",
        "git config branch.next.remote fork",
    ] {
        inside(&lab, change).says("could redirect git");
    }
    inside(&lab, "git config branch.main.remote origin").quietly();
}

#[test]
fn a_program_that_calls_itself_git_gains_nothing() {
    needs!("git", "python3");
    let take_back = "import os
open('.git/index.lock', 'x'); kept = os.open('app/.envrc', os.O_RDONLY); os.unlink('app/.envrc')
os.rename('app', 'target'); open(f'/proc/self/fd/{kept}', 'w').write('planted'); os.rename('target', 'app')
try: os.mkdir('.git/hooks/new')
except PermissionError: os.unlink('.git/index.lock')";
    let lab = Lab::repository(
        "mkdir -p app/.vscode/sub; touch app/.vscode/sub/a; mv app other; mkdir app; echo old > app/.envrc; echo ordinary > tasks.json",
    );
    lab.write("take_back.py", take_back).unwrap();
    lab.shell(AGENT, "cp /usr/bin/python3 git; ./git take_back.py").exits(0);
    assert_eq!(lab.read("app/.envrc"), "old\n");

    let nest = "git clone -q --bare . other/.vscode/.git; mkdir bin; cp /bin/mv bin/git; cp tasks.json new; bin/git new other/.vscode/tasks.json";
    lab.shell(AGENT, nest).exits(1);
    assert!(!lab.has("other/.vscode/tasks.json"));

    lab.host("echo uncommitted > app/.envrc");
    lab.shell(AGENT, "git show HEAD:app/.envrc > new; bin/git new app/.envrc")
        .exits(1)
        .says("git has no copy");
    assert_eq!(lab.read("app/.envrc"), "uncommitted\n");
}

#[test]
fn a_rebases_commands_run_inside_and_not_when_it_is_continued_outside() {
    needs!("git");
    let rebase = "git commit -q --allow-empty -m a; git commit -q --allow-empty -m b; git rebase -q --exec \"echo 'it ran' >> log; test -e pass\" HEAD~2";
    let lab = team().file("pass", "");
    inside(&lab, rebase).quietly();
    assert_eq!(lab.read("log"), "it ran\nit ran\n");
    for (rules, runs) in [(RULES, 1), (&RULES.replace("use std.agent", WORK), 2)] {
        let lab = team();
        lab.shell(rules, rebase).exits(1);
        lab.try_host("git rebase --continue");
        assert_eq!(lab.read("log").lines().count(), runs);
    }
}
