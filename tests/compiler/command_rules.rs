//! What `aeepc` makes of rules on commands. `process::command_rules` runs them.

use super::import::{imported, imported_as};
use crate::support::{AGENT, Lab};

const PUSH: &str = r#"deny command "git" "push""#;

fn policies(files: &[(&str, &str)]) -> Lab {
    files.iter().fold(Lab::new(), |lab, (name, rules)| lab.file(name, &format!("aee 1\n{AGENT}{rules}\n")))
}

#[test]
fn words_match_in_order_and_a_deny_beats_an_ask() {
    let rules = r#"ask command "git" "push", "mkfs.*" except "git" "stash" "push"
deny command "git" "push" "--force*" because "it rewrites history"
expect ask command "git" "-C" "app" "push" "origin", "mkfs.ext4"
expect deny command "git" "push" "origin" "--force-with-lease"
expect ask command "git" "--force" "push"
expect allow command "git" "stash" "push", "git" "pushed", "git", "rm" "\*""#;
    let less = r#"use "./team.aee" except command "git" "push" "--dry-run"
expect allow command "git" "push" "--force" "--dry-run"
expect ask command "git" "push""#;
    let dead = format!("{PUSH}\nask command \"git\" \"push\" \"-f\"");
    let lab = policies(&[("team.aee", rules), ("less.aee", less), ("dead.aee", &dead)]);
    lab.host("aeepc check --strict team.aee && aeepc check --strict less.aee && aeepc fmt --check team.aee");
    let explained = lab.host(r#"aeepc explain team.aee 'command "git" "push" "--force"'"#);
    assert!(
        explained.starts_with("deny command") && explained.contains("it rewrites history"),
        "{explained}"
    );
    assert!(lab.host(r#"aeepc explain team.aee 'command "ls"'"#).contains("if `exec` is allowed"));
    lab.try_host("aeepc check dead.aee").says(r#"can never allow command "git" "push" "-f","#);
}

#[test]
fn a_mistake_is_named_with_what_to_write() {
    for (rule, help) in [
        (r#"allow command "git" "status""#, r#"allow exec program "NAME""#),
        (r#"deny command "git push""#, PUSH),
        (r#"deny command "/usr/bin/git" "push""#, PUSH),
        (r#"deny command """#, "not a program's name"),
        (r#"ask command "git" quiet"#, "would have no effect"),
        (r#"expect deny command "git" "p*""#, "not a pattern"),
    ] {
        policies(&[("bad.aee", rule)]).try_host("aeepc check bad.aee").exits(1).says(help);
    }
}

#[test]
fn diff_and_a_ceiling_see_each_way_to_loosen_a_rule() {
    let ask = r#"ask command "git" "push""#;
    for (ceiling, policy, excess) in [
        (PUSH, "", Some(r#"command "git" "push" is allowed"#)),
        (PUSH, ask, Some(r#"command "git" "push" is allowed"#)),
        (PUSH, r#"deny command "git" "push" "-f""#, Some(r#"command "git" "push" is allowed"#)),
        (PUSH, r#"deny command "git" except "git" "stash""#, Some(r#""stash""#)),
        (PUSH, &format!("{PUSH} optional"), Some("only by an `optional` rule")),
        (ask, &format!("{ask} optional"), Some("only by an `optional` rule")),
        (ask, "", Some("needs no approval")),
        (ask, PUSH, None),
        (PUSH, r#"deny command "g*" "p*""#, None),
        (
            PUSH,
            r#"deny command "git" "push" except "git" "-n" "push", "git" "push" "-n"
deny command "git" "-n""#,
            None,
        ),
    ] {
        let lab = policies(&[("ceiling.aee", ceiling), ("policy.aee", policy)]);
        let within = lab.try_host("aeepc check policy.aee --within ceiling.aee");
        within.exits(excess.is_some().into()).says(excess.unwrap_or_default());
    }
    let diff = policies(&[("old.aee", PUSH), ("new.aee", "")]).try_host("aeepc diff old.aee new.aee");
    assert!(diff.stdout.contains("+ command \"git\" \"push\"\n"), "{diff:#?}");
}

#[test]
fn exposure_lists_the_rules_and_an_export_says_what_is_lost() {
    let lab = policies(&[("policy.aee", &format!("{PUSH}\nask command \"rm\""))]);
    assert!(lab.host("aeepc exposure policy.aee").contains(&format!("below\n  policy.aee:3: {PUSH}\n")));
    lab.try_host("aeepc export --to oci policy.aee")
        .says(&format!("permits more: {PUSH}: only the shim sees"));
    lab.try_host("aeepc export --to kubernetes policy.aee").says("`aee-shim approve` in the pod");
}

#[test]
fn claude_codes_commands_are_carried_where_a_program_gets_them() {
    let text = r#"{"permissions": {"ask": ["Bash(git * --force*)", "Bash(npm run db*drop)"],
      "deny": ["Bash(/usr/bin/curl:*)", "Bash(wget * | sh)", "Bash(bash:*)", "Bash(cd:*)", "Bash(rm -rf ~)"]}}"#;
    let verdicts = [
        ("ask", r#"command "git" "push" "--force-with-lease""#),
        ("allow", r#"command "git" "push""#),
        ("deny", r#"command "curl" "-V""#),
        ("allow", r#"command "wget" "a""#),
        ("allow", r#"command "bash" "-c" "ls""#),
    ];
    imported(&Lab::new(), "claude", text, &verdicts)
        .says("also waits for `aee-shim approve`")
        .says("permits more: in the command that starts with `npm run`, a `*` inside a word")
        .says("starts with `wget`, since a shell reads it")
        .says("starts with `bash`, since a rule would stop the agent itself")
        .says("starts with `cd`, since a shell does that")
        .says("starts with `rm -rf`, since a shell reads it");
}

#[test]
fn fences_allowed_commands_become_exceptions() {
    let text = r#"{"command": {"deny": ["git push", "git reset", "dd if=", "npm publish", "rm *"],
      "allow": ["git push origin docs", "npm"]}}"#;
    let verdicts = [
        ("deny", r#"command "git" "push" "origin" "main""#),
        ("allow", r#"command "git" "push" "origin" "docs""#),
        ("deny", r#"command "git" "reset" "push" "origin" "docs""#),
        ("deny", r#"command "dd" "bs=1" "if=/dev/zero""#),
        ("allow", r#"command "npm" "publish""#),
        ("allow", r#"command "rm" "a""#),
    ];
    imported(&Lab::new(), "srt", text, &verdicts).says("permits more: an exception to the command");
}

#[test]
fn codexs_rules_are_read_from_beside_its_settings() {
    let lab =
        Lab::new().file("codex/rules/default.rules", include_str!("../../fuzz/seeds/codex-rules/default"));
    let verdicts = [
        ("ask", r#"command "git" "push""#),
        ("ask", r#"command "git" "tag" "v1""#),
        ("deny", r#"command "terraform" "destroy""#),
        ("allow", r#"command "npm" "test""#),
    ];
    imported_as(&lab, "codex", "codex/config.toml", "sandbox_mode = \"workspace-write\"", &verdicts)
        .says("default.rules:8: not carried: an allowed command")
        .says("default.rules:9: permits more: this is not a `prefix_rule`");
}
