//! The agents' and forges' modules under `init`, the exporters, `exposure`, `--within`, `doctor` and `verify`.
//!
//! The agents here are copies of `true`, and their logins are made up.

use serde_json::{Value, json};

use crate::support::{Lab, needs};

/// Returns a home with Claude Code's settings and login, and a policy that uses its module.
fn lab() -> Lab {
    let lab = Lab::repository(":")
        .file("../claude.aee", "aee 1\nuse std.claude\n")
        .file("../.claude/settings.json", r#"{"env": {"API_TOKEN": "canary0123456789"}}"#)
        .file("../.claude/CLAUDE.md", "notes")
        .file(
            "../.claude/.credentials.json",
            r#"{"claudeAiOauth": {"accessToken": "canary-access", "refreshToken": "canary-refresh"}}"#,
        )
        .file("../.claude.json", r#"{"theme": "dark"}"#);
    lab.host("mkdir ~/agents; for name in claude codex aider; do cp /bin/true ~/agents/$name; done");
    lab
}

#[test]
fn init_offers_the_agents_and_the_forge_and_each_offer_starts() {
    needs!("git");
    let lab = lab().file(".env", "KEY=canary\n").file(".env.example", "KEY=\n");
    let host =
        |script: &str| lab.try_host(&format!("export PATH=~/agents:$PATH GH_TOKEN=canary-forge; {script}"));
    host("git config remote.origin.url git@github.com:acme/app.git; CODEX_HOME=~/moved aeepc init --offline")
        .shows("std.claude, std.codex");
    let draft = lab.read("policy.aee");
    for offer in [
        "# use std.codex directory \"~/moved\"",
        "Claude Code; not beside",
        "# use std.github repo \"acme/app\" ",
    ] {
        assert!(draft.contains(offer), "{offer} in {draft}");
    }
    assert!(!draft.contains("FORGE_TOKEN") && !draft.contains("canary"), "{draft}");

    let start = "aeepc check --strict policy.aee >&2 && aee-shim run -p policy.aee -- sh -c";
    host(&format!("{start} 'cat .env; ! claude'")).prints("KEY=\n");
    lab.host("sed -Ei 's/^# (use std.(claude|github))/\\1/' policy.aee");
    host(&format!("{start} 'claude && cat .env'")).prints("KEY=\n");
    lab.host("sed -Ei 's/^# (use std.codex)/\\1/' policy.aee");
    host(&format!("{start} true")).exits(125).says("codex login");
    host(&format!("export CODEX_API_KEY=canary-codex; {start} 'claude && codex && cat .env'"))
        .prints("KEY=\n");
}

#[test]
fn an_oci_export_leaves_a_redacted_file_out_even_inside_a_grant() {
    let lab = lab().file("../wide.aee", "aee 1\nuse std.claude\nallow read \"~/.claude\" trusted\n");
    let export = |policy: &str| {
        let run = lab.try_host(&format!("aeepc export --to oci {policy}"));
        for loss in [
            "cannot withhold credentials",
            "the login is left out",
            "not in the cache",
            "bound at its real path",
        ] {
            assert!(run.stderr.contains(loss), "{loss} in {run:#?}");
        }
        serde_json::from_str::<Value>(&run.stdout).unwrap()
    };
    let source = |config: &Value, end: &str| {
        let mut mounts = config["mounts"].as_array().unwrap().iter();
        mounts
            .find(|mount| mount["destination"].as_str().unwrap().ends_with(end))
            .map(|mount| mount["source"].clone())
    };
    let narrow = export("../claude.aee");
    assert!(source(&narrow, "/CLAUDE.md").is_some(), "control");
    assert_eq!(
        ["/settings.json", "/.claude.json", "/.claude"].map(|end| source(&narrow, end)),
        [None, None, None]
    );
    let variables = narrow["process"]["env"].to_string();
    assert!(variables.contains("CLAUDE_CONFIG_DIR=/") && variables.contains("/.aee/claude\""), "{variables}");
    assert_eq!(source(&export("../wide.aee"), "/settings.json"), Some(json!("/dev/null")));
}

#[test]
fn a_pod_takes_any_of_a_secrets_variables_and_waits_for_none() {
    let lab = lab().file("../one.aee", "aee 1\nsecret a = env \"A_KEY\"\n");
    let run = lab.try_host("aeepc export --to kubernetes ../claude.aee");
    assert_eq!(run.stdout.matches(" optional: true").count(), 3, "{run:#?}");
    run.shows("key: \"CLAUDE_CODE_OAUTH_TOKEN\"")
        .says("your login")
        .says("your own files are left out")
        .says("image's PATH");
    let one = lab.host("aeepc export --to kubernetes ../one.aee");
    assert!(one.contains("A_KEY") && !one.contains(" optional: true"), "{one}");
}

#[test]
fn exposure_and_doctor_show_what_is_redacted_and_where_a_login_comes_from() {
    let lab = lab().file("../forge.aee", "aee 1\nuse std.github repo \"acme/app\"\n");
    lab.try_host("aeepc exposure ../claude.aee")
        .shows("\"~/.claude/settings.json\", redacted (")
        .shows("\"~/.claude/.credentials.json\", redacted, and only \"claudeAiOauth.scopes\"")
        .shows("taken from env \"ANTHROPIC_API_KEY\" or ")
        .shows("new tokens from https://platform.claude.com/v1/oauth/token");
    assert_eq!(lab.host("aeepc exposure ../forge.aee").matches("  github (").count(), 1);
    lab.try_host("aee-shim doctor -p std.claude")
        .shows("\"~/.claude/settings.json\" redacted into \"~/.aee/claude\"")
        .shows("as \"CLAUDE_CONFIG_DIR\"");
}

#[test]
fn a_ceiling_admits_its_module_whole_and_refuses_the_settings_unredacted() {
    let plain =
        "aee 1\nuse std.claude except \"~/.claude/settings.json\"\nallow read \"~/.claude/settings.json\"\n";
    let lab = lab().file("../plain.aee", plain);
    lab.try_host(
        "aee-shim run -p std.claude --within ../claude.aee -- sh -c 'cat $CLAUDE_CONFIG_DIR/.claude.json'",
    )
    .shows("dark");
    let read = |within| {
        lab.try_host(&format!("aee-shim run -p ../plain.aee {within} -- cat ~/.claude/settings.json"))
    };
    read("").shows("canary");
    read("--within ../claude.aee").exits(125).says("permits more");
}

#[test]
fn verify_passes_on_redacted_files_and_on_a_file_without_the_secrets_field() {
    let policy = "aee 1\nuse std.claude\nsecret own = file \"./app.json\" field \"token\" optional\n";
    let lab = lab().file("app.json", "{}").file("../own.aee", policy);
    for isolation in ["", "--isolation landlock"] {
        lab.try_host(&format!("aee-shim verify {isolation} -p ../own.aee"))
            .exits(0)
            .shows("nothing that the policy denies");
    }
}
