//! A policy that passes `check --strict` means what it seems to, and a line that aee suggests does what it says.

use crate::support::{AGENT, Lab, Run};

fn check(lab: &Lab, rules: &str) -> Run {
    lab.try_host(&format!("aeepc check --strict {}", lab.policy(rules).display()))
}

/// The last line of a help, which is the one to write.
#[track_caller]
fn suggested(lab: &Lab, words: &str) -> String {
    let report = lab.try_host(&format!("aeepc {words} --format json")).stdout;
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let help = report["diagnostics"][0]["help"].as_str().unwrap_or_else(|| panic!("{report}"));
    help.rsplit_once("\n  ").unwrap_or_else(|| panic!("no line in {help}")).1.to_owned()
}

#[test]
fn a_placeholder_is_an_error_or_a_warning_wherever_it_stands() {
    let lab = Lab::new();
    for rule in [
        r#"deny read "./${STAGE}/keys""#,
        r#"allow read "." except "./${STAGE}""#,
        r#"deny http ANY "https://api.example/${TENANT}/admin""#,
        r#"deny git push "https://forge.example/a/b" refs "refs/heads/${MAIN}""#,
        r#"deny http GET "https://api.example/**" when { query.a == "${B}" }"#,
        r#"deny mcp "files" tool "write" when { args.path under "./${DIR}" }"#,
        r#"use std.agent except "./${DIR}""#,
        r#"use "./${TEAM}.aee""#,
        r#"secret a = file "~/${A}""#,
    ] {
        lab.try_host(&format!("aeepc check {}", lab.policy(rule).display()))
            .exits(1)
            .says("nothing fills it in");
    }
    for rule in [
        r#"deny read "./$STAGE/keys""#,
        r#"deny read "./{{ stage }}/keys""#,
        r#"deny read "./$(whoami)/keys""#,
        r#"deny http ANY "https://api.example/repos/{owner}/hooks""#,
        r#"deny http ANY "https://api.example/users/:id""#,
        r#"set env "PATH" = "${HOME}/bin""#,
        r#"set env "PATH" = "/opt/bin:$PATH""#,
        r#"deny read "./<stage>/keys""#,
        r#"deny http GET "https://api.example/**" when { !(query.a == "$TENANT") }"#,
    ] {
        check(&lab, rule).exits(1).says("aee::no_effect");
    }
    let plain = r#"deny read "./routes/$id.tsx", "./Outer$Inner.class" because "${this} is only text"
        deny http ANY "https://[::1]:8443/odata/$batch"
        secret a = command "sh", "-c", "echo ${A}""#;
    check(&lab, plain).exits(0);
}

#[test]
fn an_escaped_dollar_sign_names_a_file_that_has_one() {
    let lab = Lab::new().file("${A}/key", "key\n");
    lab.shell(AGENT, "cat '${A}/key'").prints("key\n");
    let rules = format!("{AGENT}deny read \"./\\${{A}}\"");
    check(&lab, &rules).exits(0);
    lab.shell(&rules, "cat '${A}/key'").prints("").says("Permission denied");
    assert!(lab.host("aeepc exposure ../../policy.aee").contains(r#"but not "./\${A}""#));
}

#[test]
fn a_broad_grant_is_marked_until_it_is_trusted() {
    let lab = Lab::new();
    let home = lab.home().display().to_string();
    for rule in [
        r#"allow read "~""#,
        r#"allow exec "~/**""#,
        r#"allow read "~/.*""#,
        &format!("allow read \"{home}\""),
        r#"allow read "/home""#,
        r#"allow write "/""#,
        r#"allow read "./src", "/*""#,
        r#"allow read "~/.config""#,
        r#"allow env "*""#,
        r#"allow env "*_TOKEN""#,
        r#"allow socket "/var/run/docker.sock""#,
        r#"allow socket "/run/user/1234/podman""#,
        r#"allow socket "~/.colima/default/docker.sock""#,
        r#"allow socket "/run""#,
        r#"allow socket "/var/run/user/1000""#,
        r#"allow socket "~/.colima""#,
        r#"allow read "/home/*/.ssh""#,
        r#"allow socket env "DOCKER_HOST""#,
        r#"allow connect "localhost:2375""#,
        "allow syscall @kernel",
        "allow syscall @admin except reboot",
    ] {
        check(&lab, &format!("{AGENT}{rule}")).exits(1).says("aee::broad_grant");
        check(&lab, &format!("{AGENT}{rule} trusted")).exits(0);
        let report = lab.host("aeepc exposure ../../policy.aee");
        assert!(
            report.contains("(broad, trusted)") && report.contains("Broad grants: 1."),
            "{rule}: {report}"
        );
    }
    for rules in [
        r#"allow read "~/.gitconfig", "~/notes", "~/.cache/pip", "/opt", "/usr/share""#,
        r#"allow read "~/.cargo" except "~/.cargo/credentials*""#,
        "allow read \"~/.m2\"\ndeny read \"~/.m2/settings.xml\"",
        r#"allow env "CI_*", "GITHUB_TOKEN""#,
        r#"allow socket env "SSH_AUTH_SOCK", "/run/postgresql""#,
        "allow syscall ptrace, @namespaces\nallow gpu 0",
    ] {
        check(&lab, &format!("{AGENT}{rules}")).exits(0);
    }
}

#[test]
fn exposure_does_not_look_clean_while_a_request_can_carry_a_file() {
    let lab = Lab::new();
    let report =
        |rule: &str| lab.host(&format!("aeepc exposure {}", lab.policy(&format!("{AGENT}{rule}")).display()));
    let wide = report("allow http GET \"https://docs.example/guide/**\"");
    assert!(wide.contains("(wide)") && wide.contains("can carry any readable file"), "{wide}");
    assert!(!wide.contains("Open channels: 0"), "{wide}");
    let narrow = report("allow git fetch \"https://forge.example/acme/app\"");
    assert!(!narrow.contains("wide") && narrow.contains("Open channels: 0."), "{narrow}");
}

#[test]
fn a_url_that_stops_requests_covers_what_is_beneath_it() {
    let lab = Lab::new().file("../../team.aee", "aee 1\nallow http GET \"https://team.example/v1/**\"\n");
    let rules = r#"use "./team.aee" except "https://team.example/v1/admin"
        allow http GET "https://api.example/v1/**" except "https://api.example/v1/keys", "https://api.example/v1"
        deny http ANY "https://api.example/v1/admin", "https://api.example/v1/*/logs"
        deny http GET "https://api.example/v1/list" except "https://api.example/v1/list/*/**"
        ask http GET "https://api.example/v1/billing/"
        allow http GET "https://two.example/v1/**", "https://two.example/v1/a/b" except "https://two.example/v1/a"
        allow git fetch "https://forge.example/*/*"
        ask git fetch "https://forge.example/held"
        deny git fetch "https://forge.example/private"
        allow mcp "https://tools.example/a/mcp" tool "*"
        deny mcp "https://tools.example/a" tool "drop"
        allow npm install "https://packages.example/npm/all"
        deny npm install "https://packages.example" packages "evil"
        expect deny http GET "https://team.example/v1/admin/users", "https://api.example/v1/keys/1",
          "https://api.example/v1/admin/users", "https://api.example/v1/list", "https://api.example/v1",
          "https://api.example/v1/list/", "https://two.example/v1/a/c"
        expect ask git fetch "https://forge.example/held/app"
        expect allow http GET "https://team.example/v1/a", "https://api.example/v1/administrators",
          "https://api.example/v1/list/1", "https://api.example/v1/a/logs/1"
        expect ask http GET "https://api.example/v1/billing", "https://api.example/v1/billing/2026/1"
        expect deny git fetch "https://forge.example/private/app.git"
        expect allow git fetch "https://forge.example/private-not/app"
        expect deny mcp "https://tools.example/a/mcp" tool "drop"
        expect deny npm install "https://packages.example/npm/all" packages "evil"
        expect allow npm install "https://packages.example/npm/all" packages "fine"
        "#;
    lab.host(&format!("aeepc check {}", lab.policy(rules).display()));
}

#[test]
fn a_deny_with_a_wildcard_that_stops_short_says_so_and_both_its_offers_pass() {
    let lab = Lab::new();
    for (action, granted, denied) in [
        ("http GET", "https://api.example/v1/**", "https://api.example/v1/*/admin"),
        ("git fetch", "https://forge.example/*/*", "https://forge.example/private-*"),
    ] {
        let deny = |targets: String| format!("allow {action} \"{granted}\"\ndeny {action} {targets}");
        let (whole, except) = (format!("\"{denied}/**\""), format!("except \"{denied}/*/**\""));
        check(&lab, &deny(format!("\"{denied}\""))).exits(1).says("aee::no_effect");
        check(&lab, &deny(whole)).exits(0);
        check(&lab, &deny(format!("\"{denied}\" {except}"))).exits(0);
    }
}

#[test]
fn adding_an_ask_to_a_repository_or_a_server_permits_nothing_more() {
    let grants = "aee 1\nallow git push \"https://forge.example/acme/app\"\nallow mcp \"https://tools.example/mcp\" tool \"*\"\n";
    let lab = Lab::new()
        .file("old.aee", grants)
        .file("new.aee", &format!("{grants}{}", grants.replace("aee 1\n", "").replace("allow", "ask")));
    assert!(lab.host("aeepc diff old.aee new.aee").contains("permits nothing more"));
}

#[test]
fn the_line_offered_for_a_programs_name_stops_that_program() {
    let lab = Lab::new();
    lab.host("mkdir -p ~/tools bin; cp /bin/echo ~/tools/terraform; cp /bin/echo bin/terraform");
    let base = format!("{AGENT}allow exec \"~/tools\"\n");
    lab.policy(&format!("{base}deny exec \"terraform\", \"./other\""));
    let line = suggested(&lab, "check ../../policy.aee");
    let script = "PATH=~/tools:$PATH; terraform applied; bin/terraform applied";
    lab.shell(&base, script).prints("applied\napplied\n");
    lab.shell(&format!("{base}{line}"), script).prints("").says("Permission denied");
}

#[test]
fn a_corrected_line_denies_what_was_meant() {
    let lab = Lab::new();
    let grants = r#"allow write, exec ".", "/usr"
        allow env "*"
        allow syscall @debug
        allow gpu all
        allow connect "*.example:443"
        allow git push "https://forge.example/acme/app""#;
    for (mistake, meant) in [
        (r#"deny exec "terraform""#, r#"exec "/usr/local/bin/terraform""#),
        ("deny read ./keys", r#"read "./keys/a""#),
        (r#"deny raed "./keys""#, r#"read "./keys/a""#),
        ("deny read './keys'", r#"read "./keys/a""#),
        ("deny read “./keys”", r#"read "./keys/a""#),
        (r#"deny read "./keys"#, r#"read "./keys/a""#),
        ("deny syscall ptarce", "syscall ptrace"),
        (r#"deny syscall "ptrace""#, "syscall ptrace"),
        (r#"deny connect tcp "db.example""#, r#"connect "db.example:443""#),
        (
            r#"deny git push "https://forge.example/acme/app" refs "main""#,
            r#"git push "https://forge.example/acme/app" refs "refs/heads/main""#,
        ),
        (
            r#"deny git push "https://forge.example/acme/app" refs "*""#,
            r#"git push "https://forge.example/acme/app" refs "refs/heads/a/b""#,
        ),
        (
            r#"deny model "https://models.example/v1/chat/completions""#,
            r#"model "https://models.example/v1" models "a""#,
        ),
    ] {
        lab.policy(grants);
        assert_eq!(lab.verdict("../../policy.aee", meant), "allow", "{meant}");
        lab.policy(mistake);
        let line = suggested(&lab, "check ../../policy.aee");
        lab.policy(&format!("{grants}\n{line}"));
        assert_eq!(lab.verdict("../../policy.aee", meant), "deny", "{line}");
    }
}

#[test]
fn the_lines_that_explain_and_a_failed_expectation_offer_change_the_verdict() {
    let lab = Lab::new();
    for request in [
        r#"read "~/notes/\${a} \"b\" \*""#,
        r#"write "/srv/data""#,
        r#"socket "/run/app.sock""#,
        r#"env "EDITOR""#,
        "syscall ptrace when { arg0 == 1 }",
        r#"connect "db.example:5432" by "psql""#,
        r#"connect udp "[2001:db8::1]:53""#,
        "listen 3000",
        "gpu 0",
        r#"http POST "https://api.example/a%20b/\${c}?d=1""#,
        r#"git fetch "https://forge.example/acme/app.git""#,
        r#"git push "https://forge.example/acme/app" refs "refs/heads/a""#,
        r#"graphql mutation "https://api.example/graphql" fields "a" when { args.b == "\${c}" }"#,
        r#"pip install "https://packages.example/simple" packages "Some_Name""#,
        r#"mcp "files" tool "read" when { args.path == "a" }"#,
        r#"a2a send "https://agent.example""#,
        r#"model "https://models.example/v1" models "small""#,
    ] {
        lab.policy("");
        let explained = Run::of(lab.command("aeepc").args(["explain", "../../policy.aee", request])).ok();
        let allow = explained.rsplit_once("add:\n").unwrap_or_else(|| panic!("{explained}")).1.trim();
        lab.policy(&format!("{allow}\nexpect allow {request}\nexpect deny {request}"));
        let report = lab.try_host("aeepc check --format json ../../policy.aee").stdout;
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        let errors =
            report["diagnostics"].as_array().unwrap().iter().filter(|one| one["severity"] == "error");
        let [failed] = Vec::from_iter(errors)[..] else { panic!("{allow}: {report:#}") };
        let deny = failed["help"].as_str().unwrap().rsplit_once("add:\n").unwrap().1;
        lab.host(&format!(
            "aeepc check {}",
            lab.policy(&format!("{allow}\n{deny}\nexpect deny {request}")).display()
        ));
    }
}

#[test]
fn a_policy_needs_no_limit_on_what_it_cannot_use() {
    let limits = "limit tokens 1000\nlimit gpu memory 1GiB\nlimit upload 1MiB\n";
    let grants = "allow model \"https://models.example/v1\" trusted\nallow gpu 0\n";
    let lab = Lab::new()
        .file("ceiling.aee", &format!("aee 1\n{AGENT}{grants}{limits}"))
        .file("none.aee", &format!("aee 1\n{AGENT}"))
        .file("limits.aee", &format!("aee 1\n{limits}"))
        .file("shared.aee", &format!("aee 1\n{AGENT}use \"./limits.aee\"\n"))
        .file("unlimited.aee", &format!("aee 1\n{AGENT}{grants}"));
    lab.host("aeepc check --strict --within ceiling.aee none.aee shared.aee");
    lab.host("aee-shim run -p none.aee --within ceiling.aee -- true");
    assert!(lab.host("aeepc diff ceiling.aee none.aee").contains("permits nothing more"));
    let refused = lab.try_host("aeepc check --within ceiling.aee unlimited.aee");
    refused.exits(1).says("limit tokens").says("limit gpu memory").says("limit upload");
}
