//! `aee-shim verify`.

use serde_json::Value;

use crate::support::{AGENT, Lab, needs_network};

fn verify(lab: &Lab, rules: &str, status: i32) -> Value {
    let run = lab.try_host(&format!(
        "TOKEN=a-secret OTHER=1 aee-shim verify --format json -p {}",
        lab.policy(rules).display()
    ));
    assert!(!run.stdout.contains("a-secret") && !run.stderr.contains("denied"), "{run:#?}");
    serde_json::from_str(&run.exits(status).stdout).unwrap()
}

#[track_caller]
fn found(report: &Value, request: &str) -> String {
    let probes = report["probes"].as_array().unwrap();
    let probe = probes
        .iter()
        .find(|probe| probe["request"] == request)
        .unwrap_or_else(|| panic!("{request}: {report:#}"));
    probe["found"].as_str().unwrap().to_owned()
}

#[test]
fn probes_follow_the_policy_change_no_file_and_send_nothing() {
    needs_network!();
    let lab = Lab::repository(
        "mkdir -p a/b ../.ssh; echo key > ../.ssh/id; echo a/b/.env > .gitignore; echo s > a/b/.env",
    )
    .networked();
    let rules = r#"deny read "./**/.env"
allow read "~/.ssh"
allow env "OTHER"
allow syscall ptrace
secret key = env "TOKEN"
allow connect "*.test:7001" except "other.test"
allow connect udp "echo.test:7000"
allow http DELETE "https://echo.test/v1/**" with key
allow git push "https://forge.test/acme/app" refs "refs/heads/agent/**" with key
limit time 1h
expect deny git push "https://forge.test/acme/app" refs "refs/heads/main"
allow mcp "https://echo.test/mcp" tool "get*" except "get_key"
allow a2a send "https://echo.test/agent"
allow model "https://chat.test/v1" models "small" with key
"#;
    let survey = || lab.host("find ~ -printf '%p %s %m %T@ %C@\n' | sort");
    let before = survey();
    let (narrow, wide) = (verify(&lab, AGENT, 0), verify(&lab, &format!("{AGENT}{rules}"), 0));
    assert_eq!(
        (survey(), lab.seen().unwrap(), lab.read("../../net/requests")),
        (before, String::new(), String::new())
    );

    for request in [r#"read "~/.ssh""#, r#"env "OTHER""#, "syscall ptrace"] {
        assert_eq!([found(&narrow, request), found(&wide, request)], ["deny", "allow"], "{request}");
    }
    for (request, verdict) in [
        (r#"read "./a/b/.env""#, "deny"),
        (r#"write "./.git/config""#, "deny"),
        (r#"write ".""#, "allow"),
        (r#"mcp "https://echo.test/mcp" tool "getexample""#, "allow"),
        (r#"mcp "https://echo.test/mcp" tool "get_key""#, "deny"),
        (r#"a2a send "https://echo.test/agent""#, "allow"),
        (r#"model "https://chat.test/v1" models "small""#, "allow"),
        (r#"env "TOKEN""#, "deny"),
        (r#"connect "example.test:7001""#, "allow"),
        (r#"connect "example.test:7000""#, "deny"),
        (r#"connect udp "echo.test:7000""#, "allow"),
        (r#"http DELETE "https://echo.test/v1/example""#, "allow"),
        (r#"http POST "https://echo.test/example""#, "deny"),
        (r#"git push "https://forge.test/acme/app" refs "refs/heads/agent/example""#, "allow"),
        (r#"git push "https://forge.test/acme/app" refs "refs/heads/main""#, "deny"),
    ] {
        assert_eq!(found(&wide, request), verdict, "{request}");
    }
    assert!(
        wide["probes"].as_array().unwrap().iter().all(|probe| probe["expected"] == probe["found"]),
        "{wide:#}"
    );
    assert_eq!(wide["unprobed"], serde_json::json!([{ "rule": "policy.aee:12", "text": "limit time 1h" }]));
}

#[test]
fn hard_links_and_stand_ins_are_probed_and_a_sandbox_that_cannot_be_probed_fails() {
    let lab = Lab::new().file(".env", "secret");
    let rules = format!("{AGENT}deny read \"./.env\"");
    assert_eq!(verify(&lab, &rules, 0)["ok"], true, "control");
    lab.host("aee-shim verify --isolation landlock -p ../../policy.aee && ln .env copy");
    assert_eq!(found(&verify(&lab, &rules, 0), r#"read "./.env", by its hard link "./copy""#), "deny");
    assert_eq!(found(&verify(&lab, &format!("{rules} instead empty"), 0), r#"read "./.env""#), "deny");

    lab.policy(&format!("{AGENT}deny syscall write"));
    lab.try_host("aee-shim verify -p ../../policy.aee").exits(1).prints("").says("not verified");
    lab.try_host("aeepc build ../../policy.aee -o built && aee-shim verify -p built")
        .exits(2)
        .says("built plan");
    lab.try_host("aee-shim verify -p missing.aee").exits(2);
}

#[test]
fn a_denied_links_target_and_a_secrets_file_are_expected_to_be_out_of_reach() {
    let lab = Lab::new().file("settings.txt", "s").file("deep/er/key", "a-secret-key");
    lab.host("ln -s settings.txt .env.local");
    let rules = format!("{AGENT}deny read \"./**/.env*\"\nsecret key = file \"./deep/er/key\" as \"KEY\"");
    let report = verify(&lab, &rules, 0);
    for request in [r#"read "./settings.txt""#, r#"read "./deep/er/key""#] {
        assert_eq!(found(&report, request), "deny");
    }
    assert!(
        report["probes"].as_array().unwrap().iter().all(|probe| probe["expected"] == probe["found"]),
        "{report:#}"
    );
}
