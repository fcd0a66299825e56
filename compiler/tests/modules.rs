//! The built-in modules, logins and redacted files under `check`, `--within` and `explain`.

#![cfg(test)]

use aee_lang::{Code, Evaluator, Places, Source};
use aee_load::{Compiled, Difference, compile_text};
use aee_plan::Architecture;

const AGENTS: [&str; 5] = ["std.claude", "std.codex", "std.gemini", "std.opencode", "std.aider"];
const LOGIN: &str = r#"cache "~/.a"
secret a = file "~/a.json" field "token" into "~/.a" keep "plan" refresh "https://login.example/token" field "r"
"#;

fn places() -> Places {
    Places {
        programs: None,
        workspace: "/w".into(),
        home: "/h".into(),
        repository: vec!["/w/.git".into()],
        variables: Default::default(),
    }
}

fn check(rules: &str) -> Compiled {
    aee_review::review(compile_text(&format!("aee 1\n{rules}\n"), Architecture::X86_64), &places())
}

fn codes(rules: &str) -> Vec<Code> {
    check(rules).diagnostics.iter().map(|found| found.code).collect()
}

/// Returns the text of `aeepc diff` for what `inner` permits and `outer` does not.
#[track_caller]
fn beyond(outer: &str, inner: &str) -> String {
    let [outer, inner] = [outer, inner].map(check);
    assert!(outer.plan.is_some() && inner.plan.is_some(), "{:?} {:?}", outer.diagnostics, inner.diagnostics);
    Difference::between(&outer.policy, &inner.policy, &places()).lines('+').join("\n")
}

fn explain(rules: &str, phrase: &str) -> String {
    let policy = check(rules).policy;
    let request = aee_lang::request(&Source::new("", phrase)).unwrap().remove(0);
    let decision = Evaluator::new(&policy, places()).decide(&request);
    aee_review::explain::reasons(&policy, &request, &decision).join("\n")
}

#[test]
fn each_module_draws_no_warning_and_is_within_itself() {
    for module in AGENTS.into_iter().chain([r#"std.github repo "a/b""#, r#"std.gitlab repo "a/b/c""#]) {
        let rules = format!("use {module}");
        assert_eq!((codes(&rules), beyond(&rules, &rules)), (Vec::new(), String::new()), "{module}");
    }
}

#[test]
fn two_agents_share_a_policy_or_get_one_error_whose_remedy_works() {
    let mut clashes = 0;
    for (first, second) in AGENTS.into_iter().flat_map(|one| AGENTS.map(|other| (one, other))) {
        let found = check(&format!("use {first}\nuse {second}")).diagnostics;
        let Some(clash) = found.first() else { continue };
        assert_eq!((found.len(), clash.code), (1, Code::Conflict), "{found:?}");
        assert!(clash.message.starts_with(&format!("{first} and {second} ")), "{found:?}");
        assert!([first, second].iter().any(|name| ["std.opencode", "std.aider"].contains(name)), "{found:?}");
        let remedy = clash.help.lines().last().unwrap();
        assert_eq!(check(&format!("use {first}\n{remedy}")).diagnostics, [], "{first}, {remedy}");
        clashes += 1;
    }
    assert_eq!(clashes, 14);
}

#[test]
fn a_ceiling_refuses_a_changed_copy_of_a_module() {
    let (_, text) = aee_lang::STD.iter().find(|(name, _)| *name == "std.claude").unwrap();
    let copy = text.strip_prefix("aee 1").unwrap();
    assert_eq!(beyond("use std.claude", copy), "", "control");
    for (old, new, finding) in [
        ("\"theme\",", "\"theme\", \"projects\",", "+ read \"~/.claude.json\""),
        ("\"claudeAiOauth.scopes\"", "\"claudeAiOauth\"", "reads a secret"),
        ("/v1/oauth/token\"", "/v2/oauth/token\"", "reads a secret"),
        ("\"sandbox.enabled\" = false, ", "", "+ read \"~/.claude/settings.json\""),
    ] {
        let found = beyond("use std.claude", &copy.replace(old, new));
        assert!(found.contains(finding), "{new}: {found}");
    }
    let unredacted =
        "use std.claude except \"~/.claude/settings.json\"\nallow read \"~/.claude/settings.json\"";
    assert!(beyond("use std.claude", unredacted).starts_with("+ read \"~/.claude/settings.json\""));
}

#[test]
fn a_redacted_copy_is_within_one_that_shows_as_much() {
    let read = |rest: &str| format!("allow read \"~/a.json\" {rest}");
    for (outer, inner, is_within) in [
        ("", "redacted", true),
        ("redacted", "", false),
        ("redacted", r#"redacted keep "a""#, true),
        (r#"redacted keep "a""#, "redacted", false),
        (r#"redacted keep "a""#, r#"redacted keep "a.b""#, true),
        (r#"redacted keep "a""#, r#"redacted keep "ab""#, false),
        (r#"redacted keep "a.b""#, r#"redacted keep "a""#, false),
        (r#"redacted setting "a.b" = true"#, r#"redacted setting "a" = "x""#, true),
        (r#"redacted setting "a.b" = true"#, r#"redacted keep "c""#, true),
        (r#"redacted setting "a.b" = true"#, r#"redacted keep "a""#, false),
    ] {
        assert_eq!(beyond(&read(outer), &read(inner)).is_empty(), is_within, "{inner} within {outer}");
    }
    assert_eq!(beyond(&read("redacted"), "allow read \"/h/a.json\" redacted"), "");
    let two = format!("{}\n{}", read("redacted keep \"a\""), read("redacted keep \"b\""));
    assert_eq!(beyond(&two, &two), "");
}

#[test]
fn a_refresh_needs_https_and_a_rule_that_posts_there_with_its_secret() {
    let with = |rule: &str| codes(&format!("{LOGIN}secret b = env \"B\"\nallow http {rule} trusted"));
    assert_eq!(with(r#"POST "https://login.example/token" with a"#), []);
    assert_eq!(with(r#"ANY "https://login.example/**" with a"#), []);
    for rule in [
        r#"POST "https://login.example/token""#,
        r#"POST "https://login.example/token" with b"#,
        r#"GET "https://login.example/token" with a"#,
        r#"POST "https://login.example/other" with a"#,
        r#"POST "https://login.example/**" except "https://login.example/token" with a"#,
    ] {
        assert_eq!(with(rule), [Code::BadUrl], "{rule}");
    }
    let allowed = format!("{LOGIN}allow http POST \"https://login.example/token\" with a");
    assert_eq!(codes(&allowed.replacen("https:", "http:", 1)), [Code::BadUrl]);
    assert_eq!(codes(&allowed.replacen("/token", "/token?a=b", 1)), [Code::BadUrl]);
}

#[test]
fn a_variable_names_one_cache() {
    let cache = "cache \"~/.a\" as \"A\"";
    assert_eq!(codes(&format!("{cache}\n{cache}")), []);
    for other in ["cache \"~/.b\" as \"A\"", "set env \"A\" = \"1\"", "secret a = env \"A\""] {
        assert_eq!(codes(&format!("{cache}\n{other}")), [Code::Conflict], "{other}");
    }
    assert_eq!(codes("use std.codex except \"CODEX_HOME\"\nset env \"CODEX_HOME\" = \"/tmp\""), []);
    let join = |other| aee_backends::join(check(cache).plan.unwrap(), check(other).plan.unwrap());
    assert!(join(cache).is_ok() && join("cache \"~/.b\" as \"A\"").is_err());
}

#[test]
fn a_grant_over_an_agents_login_is_broad() {
    for directory in [".claude", ".codex", ".gemini", ".local/share/opencode", ".aider"] {
        assert_eq!(codes(&format!("allow read \"~/{directory}\"")), [Code::BroadGrant], "{directory}");
        assert_eq!(codes(&format!("allow read \"~/{directory}/skills\"")), [], "{directory}");
    }
}

#[test]
fn explain_says_what_the_sandbox_gets_in_place_of_the_hosts_own() {
    for (phrase, words) in [
        ("read \"~/.claude/settings.json\"", "credentials are withheld"),
        ("read \"~/.claude/settings.json\"", "\"sandbox.enabled\" is false"),
        ("read \"~/.claude.json\"", "holds only \"hasCompletedOnboarding\""),
        ("read \"~/.claude/skills\"", "also appears in \"~/.aee/claude\""),
        ("read \"~/.claude/.credentials.json\"", "it stays outside"),
        ("env \"ANTHROPIC_API_KEY\"", "its value stays outside"),
        ("env \"CLAUDE_CONFIG_DIR\"", "the path of \"~/.aee/claude\""),
    ] {
        let said = explain("use std.claude", phrase);
        assert!(said.contains(words) && !said.contains("to allow it"), "{phrase}: {said}");
    }
    assert!(explain("use std.claude", "env \"OTHER\"").contains("to allow it"), "control");
    assert!(explain("deny read \"./a\" quiet", "read \"./a\"").contains("not shown"));
}
