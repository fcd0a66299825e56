//! Sends real requests through the gateway under seeded random policies, and compares with the reference evaluator.

use aee_lang::{Effect, Source};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use super::web;
use crate::support::checked;

const SITE: &str = "http://echo.test:8081";
/// For each request, sends its steps and prints whether all passed.
const CLIENT: &str = r#"
import http.client, json
link = http.client.HTTPConnection("echo.test", 8081)
def passes(method, path, body):
    link.request(method, path, body, {"Content-Type": "application/json"})
    reply = link.getresponse()
    return reply.read() and reply.status == 200
for steps in json.load(open("steps.json")): print(all([passes(*step) for step in steps]))
"#;

fn rule() -> impl Strategy<Value = String> {
    let url = |paths: &'static [&str]| {
        (select(&[SITE, SITE, SITE, "http://*.test:8081", "https://echo.test:8081"][..]), select(paths))
            .prop_map(|(site, path)| format!("\"{site}{path}\""))
    };
    let kind = |actions: &'static [&str], paths: &'static [&str], endings: &'static [&str]| {
        (select(actions), url(paths), proptest::option::weighted(0.2, url(paths)), select(endings)).prop_map(
            |(action, url, except, ending)| {
                format!(
                    "{action} {url} {} {ending}",
                    except.map_or_else(String::new, |url| format!("except {url}"))
                )
            },
        )
    };
    let http = kind(
        &["http GET", "http POST", "http ANY", "http PUT, GET"],
        &["/**", "/a/**", "/a/*", "/a/b", "/*/b/**", "/**/c", "/a%2Fb", "/A/b*", "/a/", "/", "/gql"],
        &["", "", "", "when { path like \"/a*\" || method == \"PUT\" }"],
    );
    let git = kind(
        &["git fetch, push", "git push"],
        &["/a/b", "/a/*.git", "/**", "/A/b"],
        &["", "refs \"refs/heads/x/**\"", "refs \"refs/*/*\" except \"refs/heads/Main\""],
    );
    let graphql = kind(
        &["graphql query", "graphql mutation", "graphql query, mutation"],
        &["/gql", "/gq*"],
        &[
            "",
            "fields \"get*\"",
            "when { args.n > 1 }",
            "when { !(args.n == 1) && field != \"put\" }",
            "when { args.n == \"x\" || args.n < 2 }",
        ],
    );
    let body =
        prop_oneof![8 => http, 4 => git, 4 => graphql, 1 => Just("connect \"echo.test:8081\"".to_owned())];
    (select(&["allow", "allow", "allow", "deny"][..]), body)
        .prop_map(|(effect, body)| format!("{effect} {body}\n"))
}

/// Each as a phrase, and as the steps that a client takes.
fn requests() -> Vec<(String, Value)> {
    let mut all = Vec::new();
    for path in [
        "/", "/a", "/a/", "/a/b", "/A/B", "/a/b/", "/a/bc", "/a%2Fb", "/a/b%2Fc", "/a/b;x", "/a/b/c", "/x/b",
        "/a/../b",
    ] {
        all.extend(
            ["GET", "POST", "PUT"]
                .map(|method| (format!("http {method} \"{SITE}{path}\""), json!([[method, path, null]]))),
        );
    }
    for repository in ["/a/b", "/a/b.git", "/a/B", "/x/b"] {
        let steps = |service: &str, body: String| {
            json!([
                ["GET", format!("{repository}/info/refs?service={service}"), null],
                ["POST", format!("{repository}/{service}"), body]
            ])
        };
        all.push((format!("git fetch \"{SITE}{repository}\""), steps("git-upload-pack", "0000".into())));
        for name in ["refs/heads/main", "refs/heads/x/y", "refs/tags/x"] {
            let body = format!("{:04x}{1} {1} {name}0000", 86 + name.len(), "1".repeat(40));
            all.push((
                format!("git push \"{SITE}{repository}\" refs \"{name}\""),
                steps("git-receive-pack", body),
            ));
        }
    }
    for (operation, field, value) in [
        ("query", "get", "1"),
        ("query", "getAll", "2"),
        ("mutation", "put", "2"),
        ("mutation", "get", "\"x\""),
        ("query", "put", "true"),
    ] {
        let body = json!({ "query": format!("{operation} {{ {field}(n: {value}) }}") }).to_string();
        all.push((
            format!("graphql {operation} \"{SITE}/gql\" fields \"{field}\" when {{ args.n == {value} }}"),
            json!([["POST", "/gql", body]]),
        ));
    }
    all
}

#[test]
fn the_gateway_and_its_cedar_policy_agree_with_the_reference() {
    let (web, requests, mut runner, mut allowed) = (web!(), requests(), TestRunner::deterministic(), 0);
    web.write("client.py", CLIENT)
        .and(web.write(
            "steps.json",
            Value::from_iter(requests.iter().map(|request| request.1.clone())).to_string(),
        ))
        .unwrap();
    for _ in 0..40 {
        let rules = vec(rule(), 2..9).new_tree(&mut runner).unwrap().current().concat()
            + &format!("allow http GET \"{SITE}/inspected\"\n");
        if rules.contains("deny connect") {
            continue;
        }
        let (policy, run) = (checked(&rules), web.run(&rules, "python3 client.py"));
        let (evaluator, answers) = (web.evaluator(&policy), Vec::from_iter(run.stdout.lines()));
        assert_eq!(answers.len(), requests.len(), "{run:#?}");
        for ((phrase, _), answer) in requests.iter().zip(answers) {
            let decision = evaluator.decide(&aee_lang::request(&Source::new("request", phrase)).unwrap()[0]);
            // A bare POST to a GraphQL endpoint is not among the requests, so no answer depends on a part left out.
            assert_eq!(
                (decision.effect == Effect::Allow, decision.varies),
                (answer == "True", false),
                "{phrase} under\n{rules}"
            );
            allowed += usize::from(answer == "True");
        }
    }
    assert!((300..1800).contains(&allowed), "{allowed} were allowed");
}
