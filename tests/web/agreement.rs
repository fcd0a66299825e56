//! Sends real requests through the gateway under seeded random policies, and compares with the reference evaluator.

use aee_lang::{Request, Source};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use super::web;
use crate::support::{Live, Run, checked};

const SITE: &str = "http://echo.test:8081";
/// For each request, sends its steps and prints the strictest verdict among them.
const CLIENT: &str = r#"
import http.client, json
link = http.client.HTTPConnection("echo.test", 8081)
def verdict(method, path, body):
    link.request(method, path, body, {"Content-Type": "application/json"})
    reply = link.getresponse()
    text = reply.read()
    return "ask" if b"needs approval" in text else "allow" if b"aee: denied" not in text and reply.status == 200 else "deny"
for steps in json.load(open("steps.json")): print(max(verdict(*step) for step in steps))
"#;
const REJECTER: &str = r#"
import json, os, socket, time
link = socket.socket(socket.AF_UNIX)
link.connect(os.path.expanduser("~/.local/state/aee/run/box.sock"))
replies = link.makefile()
def ask(**request):
    link.sendall(json.dumps(request).encode() + b"\n")
    return json.loads(replies.readline())
while not time.sleep(0.005):
    for waiting in ask(command="status")["sandbox"]["waiting"]: ask(command="reject", id=waiting["id"])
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
    let mcp = kind(
        &["mcp"],
        &["/answer", "/ANSWER", "/ans*"],
        &[
            "tool \"*\"",
            "tool, prompt \"get*\" except \"getAll\"",
            "tool \"*\" when { args.n > 1 }",
            "resource \"r://a/*\"",
            "resource \"r://**\"",
        ],
    );
    let a2a = kind(
        &["a2a send", "a2a send, read", "a2a cancel, webhook"],
        &["/agent", "/agent/", "/age*"],
        &["", "when { args.id == \"1\" }"],
    );
    let model =
        kind(&["model"], &["/v1", "", "/v*"], &["", "models \"get*\"", "models \"*\" except \"GET\""]);
    let body = prop_oneof![8 => http, 4 => git, 4 => graphql, 4 => mcp, 3 => a2a, 3 => model, 1 => Just("connect \"echo.test:8081\"".to_owned())];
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
    let mcp = [
        "tool \"get\"",
        "tool \"getAll\"",
        "tool \"GET\"",
        "prompt \"get\"",
        "resource \"r://a/b\"",
        "resource \"r://a/b/c\"",
        "resource \"r://A/b\"",
    ];
    let mcp = mcp.map(|asked| format!("mcp \"{SITE}/answer\" {asked}"));
    let a2a = ["read", "cancel"].map(|verb| format!("a2a {verb} \"{SITE}/agent\""));
    let models = ["get", "GET", "put"].map(|name| format!("model \"{SITE}/v1\" models \"{name}\""));
    for phrase in mcp.into_iter().chain(a2a).chain(models) {
        let Request::Web(request) = &aee_lang::request(&Source::new("request", &phrase)).unwrap()[0] else {
            unreachable!()
        };
        let (url, body) = request.post("1").unwrap();
        let (body, given) = match request.verb {
            "tool" => (body.replace("\"text\": \"1\"", "\"n\": 2"), "when { args.n == 2 }"),
            "read" | "cancel" => (body, "when { args.id == \"1\" }"),
            _ => (body, ""),
        };
        all.push((format!("{phrase} {given}"), json!([["POST", url.strip_prefix(SITE).unwrap(), body]])));
    }
    all
}

#[test]
fn the_gateway_and_its_cedar_policy_agree_with_the_reference() {
    let (web, requests, mut runner, mut allowed, mut asked) =
        (web!(), requests(), TestRunner::deterministic(), 0, 0);
    web.write("client.py", CLIENT)
        .and(web.write(
            "steps.json",
            Value::from_iter(requests.iter().map(|request| request.1.clone())).to_string(),
        ))
        .unwrap();
    web.write("../../net/answer", r#"{"jsonrpc": "2.0", "id": 1, "result": {}}"#)
        .and(web.write("../../net/answer.headers", "{}"))
        .unwrap();
    for round in 0..80 {
        let mut rules = vec(rule(), 2..11).new_tree(&mut runner).unwrap().current();
        for rule in rules.iter_mut().step_by(3).filter(|rule| round >= 60 && !rule.contains("sampling")) {
            *rule = rule.replacen("allow", "ask", 1).replacen("deny", "ask", 1);
        }
        let rules = rules.concat() + &format!("allow http GET \"{SITE}/inspected\"\n");
        if rules.contains("deny connect") {
            continue;
        }
        let mut live = Live::start(&mut web.shim(&rules, &["--name", "box"], "python3 client.py"));
        (round >= 60).then(|| Run::of(web.command("python3").args(["-c", REJECTER])));
        let (policy, run) = (checked(&rules), live.finish());
        let (evaluator, answers) = (web.evaluator(&policy), Vec::from_iter(run.stdout.lines()));
        assert_eq!(answers.len(), requests.len(), "{run:#?}");
        for ((phrase, _), answer) in requests.iter().zip(answers) {
            let decision = evaluator.decide(&aee_lang::request(&Source::new("request", phrase)).unwrap()[0]);
            // A bare POST to a GraphQL endpoint is not among the requests, so no answer depends on a part left out.
            assert_eq!((decision.verdict(), decision.varies), (answer, false), "{phrase} under\n{rules}");
            allowed += usize::from(answer == "allow");
            asked += usize::from(answer == "ask");
        }
    }
    assert!((400..4000).contains(&allowed) && asked > 50, "{allowed} were allowed, and {asked} asked");
}
