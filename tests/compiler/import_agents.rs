//! `aeepc import` of Claude Code's and Codex's settings.

use super::import::{imported, imported_as};
use crate::support::Lab;

#[test]
fn claude_codes_permission_rules_keep_their_anchors() {
    let text = r#"{"permissions": {
      "allow": ["Read(~/notes/**)", "Edit(//srv/out/**)", "Write(//srv/never/**)", "Read(~/.claude/**)",
        "WebFetch(domain:*.docs.example)", "mcp__files", "Bash(npm test)"],
      "ask": ["WebFetch(domain:wiki.example)", "mcp__files__write_*", "Edit(./package.json)", "Bash(git push:*)"],
      "deny": ["Read(*.key)", "Read(!public.key)", "Read(./vault/**)", "Read(!vault/open)", "Edit(/deploy)",
        "Edit(src/gen/**)", "Read(~/notes/private)", "WebFetch(domain:old.docs.example)", "mcp__files__delete",
        "Bash(rm -rf *)", "Agent(Explore)", "Read(*.{pem,p12})", "Read(/etc/shadow)"],
      "additionalDirectories": ["../library/"]},
      "hooks": {}, "theme": "dark"}"#;
    let verdicts = [
        ("allow", r#"write "./src/main.rs""#),
        ("allow", r#"read "~/notes/a""#),
        ("deny", r#"write "~/notes/a""#),
        ("deny", r#"read "~/notes/private/a""#),
        ("deny", r#"read "~/.claude/projects/a""#),
        ("allow", r#"write "/srv/out/a""#),
        ("deny", r#"write "/srv/never/a""#),
        ("deny", r#"read "./a/b.key""#),
        ("allow", r#"read "./a/public.key""#),
        ("deny", r#"read "./a/b.p12""#),
        ("deny", r#"read "./a/vault/b""#),
        ("deny", r#"read "./vault/open""#),
        ("deny", r#"write "./deploy/a""#),
        ("allow", r#"write "./a/deploy""#),
        ("deny", r#"write "./src/gen/a""#),
        ("allow", r#"write "./a/src/gen/a""#),
        ("allow", r#"write "~/library/a""#),
        ("deny", r#"write "~/library/.git/hooks/pre-commit""#),
        ("allow", r#"http GET "https://new.docs.example/a""#),
        ("deny", r#"http POST "https://new.docs.example/a""#),
        ("deny", r#"http GET "https://old.docs.example/a""#),
        ("ask", r#"http GET "https://wiki.example/a""#),
        ("allow", r#"mcp "files" tool "list""#),
        ("ask", r#"mcp "files" tool "write_file""#),
        ("deny", r#"mcp "files" tool "delete""#),
        ("ask", r#"command "git" "push" "origin""#),
        ("deny", r#"command "rm" "-rf" "build""#),
    ];
    let lab = Lab::new();
    imported_as(&lab, "claude", ".claude/settings.json", text, &verdicts)
        .says("settings.json:4: not carried: a rule on a command holds for every program inside")
        .says("permits more: the policy does not block the tool `Agent`")
        .says("/etc/shadow does not start from the root")
        .says("permits more: no rule asks about a file")
        .says("permits more: rules on an MCP server's name hold only")
        .says("permits more: no rule is made from `hooks`, `theme`");

    let own = r#"{"permissions": {"deny": ["Edit(/deploy)"]}}"#;
    imported_as(&lab, "claude", "../.claude/settings.json", own, &[("allow", r#"write "./deploy""#)]);
    assert!(lab.read("policy.aee").contains("deny write \"~/.claude/deploy\""));
    imported(&lab, "claude", own, &[("deny", r#"write "./deploy""#)]).says("taken for a project's");
}

#[test]
fn claude_codes_sandbox_is_carried_and_spares_the_agent_itself() {
    let text = r#"{"permissions": {"allow": ["WebFetch(domain:forge.example)"]},
      "sandbox": {"enabled": true, "excludedCommands": ["docker"], "newLimit": true,
        "filesystem": {"denyRead": ["~/", "/srv/data"], "allowRead": [".", "~/tools", "/srv/data/open"],
          "allowWrite": ["//srv/out"], "denyWrite": ["config"], "deny": [{"path": "lock", "access": "write"}]},
        "network": {"allowedDomains": ["*.a.example", "localhost"], "deniedDomains": ["x.a.example", "*.anthropic.com"]},
        "credentials": {"files": [{"path": "~/tools/token", "mode": "deny"}]}}}"#;
    let verdicts = [
        ("allow", r#"write "./a""#),
        ("deny", r#"write "./config/a""#),
        ("allow", r#"write "./a/config""#),
        ("allow", r#"read "./lock""#),
        ("deny", r#"write "./lock""#),
        ("deny", r#"read "~/other""#),
        ("allow", r#"exec "~/tools/a""#),
        ("deny", r#"read "~/tools/token""#),
        ("allow", r#"read "~/.claude/settings.json""#),
        ("allow", r#"read "/srv/data/open/a""#),
        ("deny", r#"read "/srv/data/a""#),
        ("allow", r#"write "/srv/out/a""#),
        ("allow", r#"connect "y.a.example:443""#),
        ("deny", r#"connect "x.a.example:443""#),
        ("deny", r#"connect "localhost:5432""#),
        ("allow", r#"connect "forge.example:443""#),
        ("allow", r#"http GET "https://api.anthropic.com/api/hello""#),
    ];
    imported_as(&Lab::new(), "claude", ".claude/settings.json", text, &verdicts)
        .says("permits more: \"~\" is hidden but for the workspace")
        .says("permits more: the deny of *.anthropic.com spares api.anthropic.com")
        .says("permits more: `newLimit` is not known")
        .says("not carried: `excludedCommands`");
}

#[test]
fn codexs_modes_and_profiles_are_carried() {
    let text = r#"
sandbox_mode = "workspace-write"
[sandbox_workspace_write]
writable_roots = ["~/out"]
network_access = true
[shell_environment_policy]
include_only = ["build_*", "CI", "MY_TOKEN"]
exclude = ["BUILD_HOST"]
ignore_default_excludes = false
[profiles.careful]
sandbox_mode = "read-only"
"#;
    let verdicts = [
        ("allow", r#"write "./a""#),
        ("deny", r#"write "./.git/index""#),
        ("deny", r#"write "./.agents/a""#),
        ("allow", r#"write "~/out/a""#),
        ("deny", r#"write "~/out/.git/config""#),
        ("allow", r#"connect "a.example:443""#),
        ("allow", r#"env "BUILD_MODE""#),
        ("allow", r#"env "CI""#),
        ("deny", r#"env "BUILD_HOST""#),
        ("deny", r#"env "BUILD_KEY""#),
        ("deny", r#"env "MY_TOKEN""#),
    ];
    let lab = Lab::new();
    imported_as(&lab, "codex", "config.toml", text, &verdicts)
        .says("config.toml:10: not carried: the profiles careful")
        .says("config.toml:2: not carried: Codex commits by asking");

    let only_reads = [
        ("allow", r#"read "./a""#),
        ("deny", r#"write "./a""#),
        ("deny", r#"write "~/out/a""#),
        ("deny", r#"connect "a.example:443""#),
    ];
    imported(&lab, "codex", &format!("profile = \"careful\"{text}"), &only_reads);
    let offline = [("allow", r#"write "~/out/a""#), ("deny", r#"connect "a.example:443""#)];
    imported_as(
        &lab,
        "codex",
        "offline.config.toml",
        "sandbox_workspace_write.network_access = false",
        &offline,
    )
    .says(" config.toml:2: not carried");
    imported(&lab, "codex", "", &[("allow", r#"write "./a""#)]).says("permits more: no sandbox is chosen");
}

#[test]
fn in_a_codex_permission_profile_the_most_specific_path_wins() {
    let text = r#"
default_permissions = "child"
sandbox_mode = "danger-full-access"
features.network_proxy = true

[permissions.parent]
extends = ":workspace"
workspace_roots = { "~/library" = true, "~/off" = true }
network = { enabled = true, domains = { "**.a.example" = "allow", "b.example" = "allow" } }
[permissions.parent.filesystem]
"~/data" = "deny"
"~/data/open" = "read"
":workspace_roots" = { docs = "read", "docs/drafts" = "write", "**/*.{key,pem}" = "deny", "a.key" = "read" }

[permissions.child]
extends = "parent"
workspace_roots."~/off" = false
filesystem.":workspace_roots".".git" = "write"
network.domains = { "b.example" = "deny", "x.a.example" = "deny" }
network.quota = 1

[permissions.review]
filesystem = { ":minimal" = "read", ":workspace_roots" = { "." = "read", out = "write" } }
network = { enabled = true, mode = "limited", domains."a.example" = "allow" }
"#;
    let verdicts = [
        ("allow", r#"write "./a""#),
        ("allow", r#"write repository "objects/a""#),
        ("deny", r#"write "./docs/a""#),
        ("allow", r#"write "./docs/drafts/a""#),
        ("deny", r#"read "./a.key""#),
        ("allow", r#"read "./a.txt""#),
        ("allow", r#"write "~/library/a""#),
        ("deny", r#"write "~/library/docs/a""#),
        ("deny", r#"read "~/library/b/c.key""#),
        ("deny", r#"read "~/off/a""#),
        ("deny", r#"read "~/data/a""#),
        ("allow", r#"read "~/data/open/a""#),
        ("deny", r#"write "~/data/open/a""#),
        ("allow", r#"connect "a.example:443""#),
        ("allow", r#"connect "y.a.example:443""#),
        ("deny", r#"connect "x.a.example:443""#),
        ("deny", r#"connect "b.example:443""#),
        ("deny", r#"connect "c.example:443""#),
    ];
    let lab = Lab::new();
    imported(&lab, "codex", text, &verdicts)
        .says("source:20: permits more: `quota`")
        .says("source:3: not carried: `sandbox_mode`")
        .says("the permission profiles review");
    let verdicts = [
        ("deny", r#"write "./a""#),
        ("allow", r#"write "./out/a""#),
        ("allow", r#"http GET "https://a.example/a""#),
        ("deny", r#"http POST "https://a.example/a""#),
    ];
    imported(&lab, "codex", &text.replacen("child", "review", 1), &verdicts);
}

#[test]
fn no_credential_is_copied_and_text_stays_text() {
    let claude = r#"{"env": {"PW": "CANARY"}, "apiKeyHelper": "echo CANARY",
      "permissions": {"allow": ["Bash(curl -u me:CANARY a.example)", "WebFetch(https://a.example/CANARY)", "CANARY CANARY",
        "Read(//srv/a\"\nallow write \"/srv)", "Read(//srv/b\", \"/srv/${c})", "WebFetch(domain:a.example\",\"b.example)"],
        "deny": ["Bash(PW=CANARY make)", "Bash(login CANARY)", "Read(\u001b[2J)"]},
      "sandbox": {"excludedCommands": ["CANARY"], "network": {"allowedDomains": ["me:CANARY@a.example"]}}}"#;
    let codex = r#"
shell_environment_policy.set.PW = "CANARY"
mcp_servers."a\u001b[2J" = { url = "https://a.example/CANARY", http_headers.A = "CANARY" }
model_providers.own.experimental_bearer_token = "CANARY"
sandbox_workspace_write.writable_roots = ["/srv/a\"\nallow write \"/srv", "/srv/b\", \"/srv/${c}", "/srv/*"]
"#;
    let lab = Lab::new();
    for (tool, text) in [("claude", claude), ("codex", codex)] {
        let verdicts = [("deny", r#"read "/srv/b""#), ("deny", r#"http GET "https://b.example/""#)];
        let run = imported(&lab, tool, text, &verdicts);
        let output = lab.read("policy.aee") + &run.stderr;
        assert!(!output.contains("CANARY") && !output.contains('\u{1b}'), "{output}");
        run.says("cannot be written as a path");

        let clean = lab.read("policy.aee");
        imported(&lab, tool, &format!("\u{feff}{}", text.replace('\n', "\r\n")), &[]);
        assert_eq!(lab.read("policy.aee"), clean);
    }
    lab.write("source", "key = CANARY").unwrap();
    let refused = lab.try_host("aeepc import --from codex source");
    assert!(!refused.exits(1).stderr.contains("CANARY"), "{refused:#?}");
}
