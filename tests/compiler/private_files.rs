//! What `init` writes gives away no token or ignored file, and nothing calls a file hidden that git still has.

use crate::support::{AGENT, Lab, needs};

const DENY: &str = "use std.agent\ndeny read \"./**/.env\"\n";

#[test]
fn what_the_user_ignores_everywhere_is_ignored_inside() {
    needs!("git");
    for setting in [
        "mkdir -p ~/.config/git; echo notes.txt > ~/.config/git/ignore",
        "echo notes.txt > ~/ignored; git config --global core.excludesFile '~/ignored'",
        "export XDG_CONFIG_HOME=~/settings; mkdir -p ~/settings/git; echo notes.txt > ~/settings/git/ignore",
        "mkdir -p ~/.config/git; echo notes.txt > ~/real; ln -s ~/real ~/.config/git/ignore",
        "echo notes.txt > ~/ignored; git config --global core.excludesFile ~/ignored; git config --global github.token abc",
    ] {
        // With a file to mask, the shim writes the list that git reads.
        for masked in ["", "touch .env"] {
            let lab = Lab::repository("true").file("notes.txt", "private").file("work", "work");
            let script =
                format!("{setting}\n{masked}\naeepc init --offline >&2; aeepc check --strict policy.aee >&2");
            let added = |policy| lab.host(&format!("aee-shim run -p {policy} -- git add -An"));
            let inside = lab.host(&format!("{script} && aee-shim run -p policy.aee -- git add -An"));
            assert_eq!(inside, "add 'policy.aee'\nadd 'work'\n", "{setting}: {}", lab.read("policy.aee"));
            assert!(added(lab.policy(AGENT).display()).contains("notes.txt"), "control");
        }
    }
}

#[test]
fn a_token_in_a_registrys_url_is_not_copied() {
    let lab = Lab::new().file("package.json", "{}").file("requirements.txt", "a\n").file("Cargo.toml", "");
    let written = |url: &str| {
        lab.host(&format!(
            "echo 'registry={url}/' > ~/.npmrc; echo '@acme:registry={url}' > .npmrc; rm -f policy.aee
             npm_config_registry={url} PIP_INDEX_URL={url}/simple CARGO_REGISTRIES_A_INDEX=sparse+{url}/ aeepc init --offline
             aeepc check --strict policy.aee"
        ));
        lab.read("policy.aee")
    };
    for (before, token) in [
        ("", "Zq3xK9mPw2LtRv8sYb4N"),
        ("", "hQzXkWmPwLtRvsYb"),
        ("priv/", "9f86d081884c7d659a2feaa0c55ad015"),
        ("", "3f2504e0-4f89-41d3-9a0c-0305e82c3301"),
        ("t/", "tk-abcdefgh"),
        ("acme/", "npm_a1B2c3D4e5F6g7H8"),
    ] {
        let policy = written(&format!("https://packages.example/{before}{token}/acme"));
        assert!(!policy.contains(token) && policy.contains("the URL holds a token"), "{policy}");
        let shown =
            lab.try_host("aee-shim run -p policy.aee -- sh -c 'echo ran; env; cat ~/.npmrc .npmrc'").stdout;
        assert!(shown.starts_with("ran") && !shown.contains(token), "{shown}");
    }
    for path in [
        "api/v4/projects/12345678/packages/npm",
        "artifactory/api/npm/MyCompanyNpmRegistry",
        "my-project-123456/python311-packages",
        "auth/service-api/k8s-secrets/erc20-token/PyQt5WebEngine",
        "acme/3f2504e0-4f89-41d3-9a0c-0305e82c3301/_packaging/feed/npm/registry",
    ] {
        let policy = written(&format!("https://packages.example/{path}"));
        assert!(
            policy.contains(&format!("\nallow npm install \"https://packages.example/{path}\"")),
            "{policy}"
        );
    }
}

#[test]
fn a_denied_file_that_git_has_is_not_called_hidden() {
    needs!("git");
    let commit = "git add -f .env; git commit -qm env";
    for (history, reading) in [
        (commit.to_owned(), "git show HEAD:.env"),
        (format!("{commit}; git rm -q --cached .env; git commit -qm gone"), "git show HEAD~:.env"),
        (format!("git checkout -qb old; {commit}; git checkout -q -"), "git show old:.env"),
        (
            format!(
                "{commit}; git rev-parse HEAD > id; git reset -q HEAD~; git reflog expire --expire=now --all"
            ),
            "git show $(cat id):.env",
        ),
        ("git add -f .env".to_owned(), "git show :.env"),
        ("git stash -qu".to_owned(), "git show stash^3:.env"),
        (
            "mv .env a; git add a; git commit -qm a; git mv a .env; git commit -qm b; git rm -q .env"
                .to_owned(),
            "git show HEAD:.env",
        ),
        (format!("git init -q sub; mv .env sub; cd sub; {commit}"), "git -C sub show HEAD:.env"),
    ] {
        let lab = Lab::repository("true").file(".env", "KEY=1\n");
        lab.host(&history);
        lab.shell(DENY, reading).prints("KEY=1\n");
        let warning = "/.env\" is denied";
        assert!(lab.host("aeepc exposure ../../policy.aee").contains(warning), "{history}");
        assert!(
            lab.try_host("aee-shim verify -p ../../policy.aee").exits(1).stdout.contains(warning),
            "{history}"
        );
        assert!(lab.host("aeepc init --offline").contains(warning), "{history}");
        let policy = lab.read("policy.aee");
        let path = if history.contains("sub") { "./sub/.env" } else { "./.env" };
        assert!(
            policy.contains(warning) && !policy.contains(&format!("expect deny read \"{path}\"")),
            "{policy}"
        );
    }
}

#[test]
fn a_granted_repository_above_the_workspace_is_searched_too() {
    needs!("git");
    let lab = Lab::repository("mkdir app; echo KEY=1 > app/.env");
    let is_named = |rules: &str| {
        lab.host(&format!("cd app; aeepc exposure {}", lab.policy(rules).display()))
            .contains("\"./.env\" is denied")
    };
    assert!(is_named(&format!("{DENY}allow read \"~/project\"")) && !is_named(DENY));
}

#[test]
fn the_search_of_the_history_runs_nothing_of_the_repositorys_and_blames_no_other_file() {
    needs!("git");
    let lab = Lab::repository("echo .env > .gitignore; echo KEY=1 > .env; touch .env.example");
    lab.host(
        "for key in core.fsmonitor diff.external core.pager; do git config $key \"touch $HOME/ran; :\"; done",
    );
    lab.policy(DENY);
    let reports = lab
        .host("aeepc exposure ../../policy.aee; aee-shim verify -p ../../policy.aee; aeepc init --offline");
    assert!(!reports.contains("git has") && !reports.contains("history") && !lab.has("../ran"), "{reports}");
    lab.host("git add -f .env");
    assert!(lab.has("../ran"), "control");
    lab.policy("use std.base\nallow read \"./README\"\ndeny read \"./.env\"");
    assert!(!lab.host("aeepc exposure ../../policy.aee").contains("git has"));
}
