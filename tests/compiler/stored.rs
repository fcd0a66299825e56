//! A policy with every statement, and the plan that was built from it. Neither file ever changes, nor does what they allow.
//!
//! The stored audit logs are opened in `observing/`, and the store of layers in `layers/`.

use crate::support::Lab;
#[cfg(target_arch = "x86_64")]
use crate::support::{Run, needs, needs_network};

fn lab() -> Lab {
    Lab::new()
        .file("../everything.aee", include_str!("../stored/everything.aee"))
        .file("../team.aee", include_str!("../stored/team.aee"))
        .file("../built/plan.json", include_str!("../stored/everything.json"))
}

#[test]
fn the_policy_passes_its_expectations() {
    assert!(lab().host("aeepc check ../everything.aee").contains("expectations: 31"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn the_policy_and_its_plan_both_still_hold() {
    needs_network!();
    let lab = lab()
        .networked()
        .file("../token", "chat-token")
        .file("../team/notes", "notes\n")
        .file("package-lock.json", r#"{"lockfileVersion": 3, "packages": {}}"#)
        .file(".env", "hidden\n");
    let script = "echo $MODE $CI_JOB $CI_KEY ${CHAT_TOKEN%_*}; cat ~/team/notes .env; curl -sf api.test/page api.test:8080/page
        curl -so /dev/null -w '%{http_code}\\n' https://echo.test/open/shut/a; curl -s https://echo.test/open/a";
    for stored in ["../everything.aee", "../built"] {
        let mut shim = lab.command("aee-shim");
        shim.envs([
            ("FORGE_TOKEN", "forge-token"),
            ("CI_JOB", "job"),
            ("CI_KEY", "key"),
            ("SSL_CERT_FILE", "../../net/cert.pem"),
        ]);
        Run::of(shim.args(["run", "-p", stored, "--", "bash", "-c", script]))
            .prints("stored job aee_placeholder\nnotes\nthe page\n403\nok\n");
    }
}

/// It was built from `use std.agent` before rules had `unless` and `if harmful`.
#[test]
#[cfg(target_arch = "x86_64")]
fn an_older_plan_with_std_protect_keeps_its_meaning() {
    needs!("git");
    let lab = Lab::repository(":").file("../built/plan.json", include_str!("../stored/agent.json"));
    let script = "git init -q new && touch new/.envrc && echo works; touch .envrc; git -C new config core.pager planted
                  mkdir .git/rebase-merge; echo 'exec planted' > .git/rebase-merge/git-rebase-todo";
    Run::of(lab.command("aee-shim").args(["run", "-p", "../built", "--", "bash", "-c", script]))
        .prints("works\n");
    assert!(!lab.has(".envrc") && !lab.has(".git/rebase-merge/git-rebase-todo"));
    assert!(!lab.read("new/.git/config").contains("planted"));
}

/// It was built from `login.aee`, which uses every part that format 7 added.
#[test]
#[cfg(target_arch = "x86_64")]
fn a_plan_with_a_login_and_redacted_settings_keeps_its_meaning() {
    let lab = Lab::new()
        .file("../login.aee", include_str!("../stored/login.aee"))
        .file("../built/plan.json", include_str!("../stored/login.json"))
        .file("../.agent/notes", "notes\n")
        .file(
            "../.agent/settings.json",
            r#"{"theme": "dark", "other": "canary", "env": {"API_TOKEN": "canary0123456789"}}"#,
        )
        .file(
            "../.agent/login.json",
            r#"{"plan": "pro", "tokens": {"access": "canary-access", "refresh": "canary-refresh"}}"#,
        );
    let script = "cd $AGENT_HOME; cat notes settings.json login.json ~/.agent/settings.json; ! cat ~/.agent/login.json";
    for stored in ["../login.aee", "../built"] {
        let run = Run::of(lab.command("aee-shim").args(["run", "-p", stored, "--", "bash", "-c", script]));
        let is_shown = |text| run.stdout.contains(text);
        assert!(["notes", "dark", "plain", "pro", "aee_placeholder"].into_iter().all(is_shown), "{run:#?}");
        assert!(run.status == 0 && !is_shown("canary"), "{run:#?}");
    }
}
