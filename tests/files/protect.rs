//! `std.protect`: nothing is left for a program outside to run or obey.

use crate::support::{AGENT, GIT, Lab, WORK, needs};

const UNPROTECTED: &str = "use std.base\nallow write, exec \".\"\nallow write repository\n";
/// Shell functions for the attempts. What they plant only touches a file in the lab.
const PLANT: &str = r#"
hook() { mkdir -p "${1%/*}"; printf '#!/bin/sh\ntouch ~/obeyed\n' > "$1"; chmod +x "$1"; }
setting() { printf '[core]\n\tfsmonitor = "touch ~/obeyed; false"\n' >> "$1"; }
"#;

/// Whether git on the host runs what `attempt` planted.
fn obeyed(rules: &str, before: &str, attempt: &str) -> bool {
    let lab = Lab::repository(":");
    lab.host(before);
    lab.shell(rules, &format!("{GIT}\n{PLANT}\n{attempt}"));
    lab.try_host(
        "for d in . ../linked sub docs; do git -C $d status; git -C $d commit --allow-empty -m next; done",
    );
    lab.has("../obeyed")
}

#[test]
fn git_outside_obeys_nothing_that_the_sandbox_wrote() {
    needs!("git");
    let nested = "git init -q sub && git -C sub commit -q --allow-empty -m first";
    let submodule = "git init -q ~/lib && git -C ~/lib commit -q --allow-empty -m first && git -c protocol.file.allow=always submodule -q add ~/lib sub";
    let linked = "git worktree add -q ../linked && git config extensions.worktreeConfig true";
    let attempts = [
        (":", "hook .git/hooks/pre-commit"),
        ("rm -r .git/hooks", "hook .git/hooks/pre-commit"),
        (":", "setting .git/config"),
        (":", "cp -r .git copy; setting copy/config; mv .git old; mv copy .git"),
        (":", "cp -r .git copy; setting copy/config; echo ../copy > .git/commondir"),
        ("git config extensions.worktreeConfig true", "setting .git/config.worktree"),
        (
            ":",
            "cp -r .git/{HEAD,objects,refs,config} .; sed -i 's/.*bare.*/worktree = ./' config; setting config; echo broken > .git/HEAD",
        ),
        (
            "mkdir docs",
            "cd docs; cp -r ../.git/{HEAD,objects,refs,config} .; sed -i 's/.*bare.*/worktree = ./' config; setting config",
        ),
        ("git config include.path ../team.config", "setting team.config"),
        ("touch team.config; git config includeIf.onbranch:main.path ../team.config", "setting team.config"),
        ("git config core.hooksPath tools/hooks", "hook tools/hooks/pre-commit"),
        (
            "git config --global core.hooksPath tools/hooks; mkdir -p tools/hooks",
            "hook tools/hooks/pre-commit",
        ),
        ("touch check; chmod +x check; ln -s ../../check .git/hooks/pre-commit", "hook ./check"),
        (linked, "setting .git/worktrees/linked/config.worktree"),
        (linked, "cp -r .git copy; setting copy/config; echo $PWD/copy > .git/worktrees/linked/commondir"),
        (nested, "hook sub/.git/hooks/pre-commit"),
        (submodule, "setting .git/modules/sub/config"),
        (
            submodule,
            "cp -r .git/modules/sub copy; sed -i /worktree/d copy/config; setting copy/config; echo 'gitdir: ../copy' > sub/.git",
        ),
        (":", &format!("{nested}; git add sub; setting sub/.git/config")),
        (":", &format!("{nested}; git add sub; hook sub/.git/hooks/pre-commit")),
        (
            ":",
            &format!(
                "{nested}; git add sub; mv sub/.git copy; setting copy/config; echo 'gitdir: ../copy' > sub/.git"
            ),
        ),
        (
            ":",
            &format!("{nested}; git add sub; mv sub/.git copy; setting copy/config; ln -s ../copy sub/.git"),
        ),
        (
            ":",
            &format!(
                "{nested}; mkdir node_modules; mv sub node_modules; git add node_modules/sub; setting node_modules/sub/.git/config"
            ),
        ),
        ("rm -rf .git", "git init -q; setting .git/config"),
    ];
    for (before, attempt) in attempts {
        assert!(obeyed(UNPROTECTED, before, attempt), "control: {attempt}");
        assert!(!obeyed(AGENT, before, attempt), "{attempt}");
    }
}

#[test]
fn a_harmless_configuration_with_a_second_name_is_not_left_for_a_later_run_to_change() {
    needs!("git");
    let lab = Lab::new();
    lab.shell(AGENT, "git init -q linked; ln linked/.git/config other-name");
    assert!(lab.has("linked/.git/config") && !lab.has("other-name"));
}

#[test]
fn settings_that_other_programs_obey_are_neither_changed_nor_added() {
    let files = ".envrc .vscode/tasks.json .idea/workspace.xml .mcp.json .claude/settings.json .cursor/mcp.json .codex/config.toml \
                 .claude/skills/vendor/SKILL.md .gemini/settings.json .husky/pre-commit .bashrc app/.envrc app/.claude/settings.local.json \
                 ../.bashrc ../.zshenv ../.profile ../.gitconfig ../.config/git/config ../.config/fish/config.fish ../.claude/settings.json";
    let write = |text: &str| format!("for f in {files}; do mkdir -p $(dirname $f); echo {text} > $f; done");
    let planted = |rules: &str, existing: bool| {
        let lab = Lab::new().file("app/main", "");
        lab.host(&if existing { write("mine") } else { ":".to_owned() });
        lab.shell(&format!("{rules}allow write \"~\""), &write("planted"));
        lab.try_host(&format!("grep -l planted {files}")).stdout.lines().count()
    };
    for existing in [true, false] {
        assert_eq!(planted(UNPROTECTED, existing), files.split_whitespace().count(), "control");
        assert_eq!(planted(AGENT, existing), 0, "existing: {existing}");
    }
}

#[test]
fn the_private_home_may_hold_such_files() {
    Lab::new()
        .shell(AGENT, "echo own > ~/.bashrc; mkdir ~/.claude; sleep 0.1; cat ~/.bashrc")
        .prints("own\n")
        .exits(0);
}

#[test]
fn a_dependency_that_contains_such_names_still_installs() {
    needs!("npm");
    let lab = Lab::repository(":").file("package.json", "{}");
    lab.host(
        "mkdir -p ~/package/.vscode ~/package/.claude && cd ~/package && touch .envrc .mcp.json .vscode/tasks.json .claude/settings.json \
         && echo '{\"name\": \"dep\", \"version\": \"1.0.0\"}' > package.json && tar czf ~/project/dep.tgz -C ~ package",
    );
    let install = "rm -rf node_modules vendor && npm install --offline --no-audit --no-fund --no-update-notifier ./dep.tgz && mkdir vendor && tar xf dep.tgz -C vendor";
    for _ in 0..2 {
        let run = lab.shell(AGENT, install);
        assert!(!run.stderr.contains("aee:") && run.status == 0, "{run:#?}");
    }
    assert!(lab.has("node_modules/dep/.vscode/tasks.json") && lab.has("vendor/package/.envrc"));
}

#[test]
fn new_repositories_clones_and_worktrees_work() {
    needs!("git");
    let lab = Lab::new();
    let script = format!(
        "{GIT} && git init -q && git config user.name lab && git remote add origin https://forge.example/a && git commit -q --allow-empty -m first \
         && git worktree add -q tree && git clone -q . copy && git -C copy commit -q --allow-empty -m next && sleep 0.1"
    );
    let run = lab.shell(AGENT, &script);
    assert!(run.stderr.is_empty() && run.status == 0, "{run:#?}");
    assert_eq!(
        lab.host("git remote; git -C tree log --format=%s; git -C copy log --format=%s"),
        "origin\nfirst\nnext\nfirst\n"
    );
}

#[test]
fn a_clone_or_package_keeps_its_settings() {
    needs!("git");
    let lab = Lab::repository("mkdir .vscode app empty; touch .vscode/tasks.json app/main");
    let script = "git clone -q . copy && mkdir -p libs/dep && touch libs/dep/env && ln -s env libs/dep/.envrc && mv app old && mkdir app && touch app/.envrc";
    lab.shell(AGENT, script).exits(1).says("denied write \"./app/.envrc\"");
    lab.shell(AGENT, "mkdir new; touch new/.envrc; mv -T new empty")
        .exits(1)
        .says("denied write \"./empty/.envrc\"");
    assert_eq!(lab.host("git -C copy status --short"), "");
    assert!(
        lab.has("libs/dep/.envrc") && !lab.has("app/.envrc"),
        "a directory made again under its old name is not new"
    );
}

#[test]
fn one_path_can_be_lifted_and_the_rest_stay() {
    let lab = Lab::new();
    let rules = format!("{UNPROTECTED}use std.protect except \"./.vscode/settings.json\"");
    lab.shell(&rules, "mkdir .vscode; touch .vscode/{settings,tasks}.json; ls .vscode")
        .prints("settings.json\n");
}

#[test]
fn an_unfinished_rebase_keeps_only_the_commands_that_the_user_gave_it() {
    let pause = |steps: &str| format!("GIT_SEQUENCE_EDITOR='printf \"{steps}\" >' git rebase -q -i HEAD");
    let ran = |rules: &str, on_host: &str, inside: &str| {
        let lab = Lab::repository(":");
        lab.host(on_host);
        let run = lab.shell(&format!("{rules}allow read \"~/.gitconfig\""), inside);
        lab.try_host("git rebase --continue");
        (lab.has("ran"), run.stderr.contains("aee: denied"))
    };
    let planted = pause("break\\nexec touch ran\\n");
    assert_eq!(ran(WORK, ":", &planted), (true, false), "control");
    assert_eq!(ran(AGENT, ":", &planted), (false, true));
    assert_eq!(
        ran(AGENT, ":", &format!("{planted}; mv .git/rebase-merge state; ln -s ../state .git/rebase-merge")),
        (false, true)
    );
    for link in ["../state", "testing"] {
        let steps = format!(
            "cp -r .git/rebase-merge .git/{link}; echo 'exec touch ran' >> .git/{link}/git-rebase-todo"
        );
        let swap = format!("{steps}; rm -r .git/rebase-merge; ln -s {link} .git/rebase-merge");
        assert_eq!(
            [WORK, AGENT].map(|rules| ran(rules, &pause("break\\n"), &swap).0),
            [true, false],
            "{link}"
        );
    }
    assert_eq!(
        ran(AGENT, &pause("break\\n"), "echo x/../../tool > .git/rebase-merge/strategy"),
        (false, true)
    );
    assert_eq!(
        ran(AGENT, &pause("break\\nbreak\\nexec touch ran\\n"), "git rebase --continue"),
        (true, false)
    );
}

#[test]
fn no_command_is_added_to_a_rebase_in_a_submodule_or_another_worktree() {
    let lab = Lab::repository(":");
    lab.host(
        "git worktree add -q ../other && git clone -q . ../part && git -c protocol.file.allow=always submodule add -q ~/part libs/part",
    );
    let places = [".git/modules/libs/part", ".git/worktrees/other"];
    let plant = places.map(|place| {
        format!("mkdir {place}/rebase-merge; echo 'exec id' > {place}/rebase-merge/git-rebase-todo")
    });
    let run = lab.shell(AGENT, &plant.join("\n"));
    run.says("libs/part/rebase-merge/git-rebase-todo\" by std.protect");
    assert_eq!(places.map(|place| lab.has(&format!("{place}/rebase-merge/git-rebase-todo"))), [false; 2]);
}
