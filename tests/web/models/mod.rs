//! Model APIs, routes and `limit tokens`, with both official SDKs. The mock model counts 60 tokens a request.

mod counting;
mod providers;

use serde_json::Value;

use super::{KEY, Web, web};
use crate::support::{Live, Run, SDKS, needs};

const CLIENT: &str = include_str!("../../sdks/models.py");
const ALL: &str = "secret key = env \"TOKEN\"\nallow model \"https://chat.test/v1\" with key\n";
const ANSWER: &str = "Hello there";

fn lines(web: &Web, rules: &str, steps: &str) -> Vec<String> {
    web.sdk_client(SDKS, rules, CLIENT, steps).stdout.lines().map(str::to_owned).collect()
}

fn post(body: &str) -> String {
    format!("--json '{body}' https://chat.test/v1/chat/completions")
}

#[test]
fn a_rule_opens_inference_with_its_models_and_nothing_else() {
    needs!(SDKS);
    let web = web!();
    let denied =
        "chat:large message-stream:large fallback:small image:small server:small fetch:small upload:small";
    let rule = format!("{KEY}allow model \"https://chat.test\" models \"small*\" with key");
    let found = lines(&web, &rule, &format!("chat:small response:small message:small {denied}"));
    assert_eq!(found[..3], [ANSWER; 3]);
    let reasons = ["models \"large\""; 3].into_iter().chain([
        "the URL in its",
        "its tool \"mcp\"",
        "web_fetch",
        "/v1/files",
    ]);
    for (line, reason) in found[3..].iter().zip(reasons) {
        assert!(line.starts_with("PermissionDeniedError") && line.contains(reason), "{reason}: {line}");
    }
    let reached = web.take_requests();
    assert_eq!((reached.len(), found.len()), (3, 10));
    assert_eq!(reached[0]["headers"]["authorization"], format!("Bearer {}", web.token));
    assert_eq!(reached[2]["headers"]["authorization"], reached[0]["headers"]["authorization"]);

    lines(&web, &format!("{KEY}allow http POST \"https://chat.test/v1/**\" with key"), denied);
    assert_eq!(web.take_requests().len(), 7, "control");
}

#[test]
fn every_form_of_usage_is_counted_and_tokens_are_passed_on_as_they_arrive() {
    needs!(SDKS);
    let web = web!();
    let steps = "chat:m chat-stream:held chat-usage:m response:m response-stream:held embedding:m message:m message-stream:held chat:busy";
    let found = lines(&web, &format!("{ALL}limit tokens 550"), &format!("{steps} chat:m chat:m"));
    assert_eq!(found[..8], [ANSWER, ANSWER, "60", ANSWER, ANSWER, "[0.5]", ANSWER, ANSWER]);
    assert!(found[8].starts_with("RateLimitError") && found[9] == ANSWER, "{found:#?}");
    assert!(
        found[10].contains(
            "540 tokens are used, which leaves too few for it under `limit tokens 550` at policy.aee:6"
        ),
        "{found:#?}"
    );
    assert_eq!(web.take_requests().len(), 10);
}

#[test]
fn usage_that_is_missing_or_cut_off_is_not_free() {
    let web = web!();
    let (rules, next) = (format!("{ALL}limit tokens 400"), post(r#"{"model": "m"}"#));
    for (api, body, status) in [
        ("messages", r#""m", "stream": true"#, 200),
        ("messages", r#""cut", "stream": true, "max_tokens": 400"#, 403),
        ("messages", r#""silent", "stream": true"#, 403),
        ("chat/completions", r#""cut", "stream": true"#, 403),
        ("chat/completions", r#""silent", "max_tokens": 100, "n": 4"#, 403),
        ("chat/completions", r#""silent", "max_tokens": 100"#, 200),
        ("chat/completions", r#""cut", "stream": true, "max_output_tokens": 1"#, 403),
        ("responses", r#""held", "stream": true"#, 403),
    ] {
        let leaves = if body.contains("held") { "-m 2" } else { "" };
        let first = format!("{leaves} --json '{{\"model\": {body}}}' https://chat.test/v1/{api}");
        assert_eq!(web.statuses(&rules, &[&first, &next]), [200, status], "{api} {body}");
    }
}

/// What `ps` says is used of `limit tokens`, once `script` has run.
fn tokens_used(web: &Web, limit: u64, script: &str) -> (u64, Run) {
    let (used, run) = used_of_each_limit(web, &format!("{ALL}limit tokens {limit}"), script);
    (used[0], run)
}

/// What `ps` says is used of each limit in `rules`, once `script` has run.
fn used_of_each_limit(web: &Web, rules: &str, script: &str) -> (Vec<u64>, Run) {
    let script = format!("{{ {script}\n}} >&2; echo done; read -r _; true");
    let mut live = Live::start(&mut web.shim(rules, &["--name", "box"], &script));
    assert_eq!(live.line(), "done\n");
    let limits = web.json("ps")["sandboxes"][0]["limits"].take();
    let used = limits.as_array().unwrap().iter().map(|limit| limit["used"].as_f64().unwrap() as u64);
    (used.collect(), live.finish())
}

#[test]
fn the_limit_is_a_ceiling_however_many_requests_come_at_once() {
    let web = web!();
    // The mock counts 40 tokens of input, and this makes a request as long as that suggests.
    let user = "u".repeat(100);
    for (api, settings) in [
        ("chat/completions", ""),
        ("chat/completions", r#", "n": 3"#),
        ("chat/completions", r#", "max_tokens": -1"#),
        ("chat/completions", r#", "max_tokens": 70000, "stream": true"#),
        ("responses", ""),
        ("messages", r#", "max_tokens": 128000"#),
    ] {
        let request =
            format!(r#"--json '{{"model": "long", "user": "{user}"{settings}}}' https://chat.test/v1/{api}"#);
        let script = format!("for n in {{1..30}}; do curl -so /dev/null {request} & done; wait");
        let (used, run) = tokens_used(&web, 200_000, &script);
        assert!((199_000..=200_000).contains(&used), "{api} {settings}: {used}");
        run.says("reached `limit tokens 200000`").says("was cut short");
        assert!(web.take_requests().len() <= 3);
        web.run(ALL, &script);
        assert_eq!(web.take_requests().len(), 30, "control");
    }
}

#[test]
fn a_request_is_changed_only_near_the_limit_and_then_as_its_model_takes_it() {
    let web = web!();
    let last_body = |limit: u64, body: &str| {
        assert_eq!(web.statuses(&format!("{ALL}limit tokens {limit}"), &[&post(body)]), [200]);
        web.take_requests().last().unwrap()["body"].as_str().unwrap().to_owned()
    };
    for body in [r#"{"model": "m"}"#, r#"{"model": "m", "max_tokens": 128000}"#] {
        assert_eq!(last_body(200_000, body), body);
    }
    assert!(last_body(50_000, r#"{"model": "short"}"#).contains(r#""max_tokens":16384"#));
    assert!(last_body(50_000, r#"{"model": "reasoning"}"#).contains(r#""max_completion_tokens":499"#));
    let image = format!(
        r#"{{"model": "m", "max_tokens": 9, "image_url": "data:image/png;base64,{}"}}"#,
        "A".repeat(50_000)
    );
    web.expect(
        &format!("{ALL}limit tokens 12000"),
        &[(200, &post(&image)), (403, &post(&image.replace("image_url", "text")))],
    );
    let thinking = r#"{"model": "m", "max_tokens": 9000, "thinking": {"budget_tokens": 8000}}"#;
    web.expect(&format!("{ALL}limit tokens 5000"), &[(403, &post(thinking))]);
}

#[test]
fn a_stream_that_the_provider_gives_up_costs_only_what_it_reported() {
    let web = web!();
    let request = |api: &str| {
        format!(
            r#"curl -s --json '{{"model": "overloaded", "stream": true, "max_tokens": 128000}}' https://chat.test/v1/{api}"#
        )
    };
    for (api, cost) in [("messages", 41), ("chat/completions", 0)] {
        let (used, run) = tokens_used(&web, 1_000_000, &request(api));
        run.says("overloaded_error");
        assert_eq!(used, cost, "{api}");
    }
}

#[test]
fn a_route_takes_the_request_elsewhere_with_that_endpoints_credential_only() {
    needs!(SDKS);
    let web = web!();
    web.write("../cheap", "the-cheap-key").unwrap();
    let rules = format!(
        "{ALL}secret cheap = file \"~/cheap\" as \"CHEAP\"\n\
         route model \"large*\" except \"large-own\" to \"https://storage.test/api/v1\" as \"small\" with cheap\n\
         route model \"private\" to \"http://other.test:8081\"\n"
    );
    let found = lines(&web, &rules, "chat-stream:LARGE message:large-2 chat:private chat:large-own");
    assert_eq!(found, [ANSWER; 4]);
    let reached = web.take_requests();
    let summary = |request: &Value| {
        let (headers, body) =
            (&request["headers"], serde_json::from_str::<Value>(request["body"].as_str().unwrap()).unwrap());
        let parts = [
            &request["host"],
            &request["target"],
            &body["model"],
            &headers["authorization"],
            &headers["x-api-key"],
        ];
        parts.map(|part| part.as_str().unwrap_or("-")).join(" ")
    };
    assert_eq!(
        reached.iter().map(summary).collect::<Vec<_>>(),
        [
            "storage.test /api/v1/chat/completions small Bearer the-cheap-key -",
            "storage.test /api/v1/messages small Bearer the-cheap-key -",
            "other.test /v1/chat/completions private - -",
            &format!("chat.test /v1/chat/completions large-own Bearer {} -", web.token),
        ]
    );
    let routed = Value::from(&reached[..3]).to_string();
    assert!([&web.token, "placeholder", "org-private"].iter().all(|text| !routed.contains(text)), "{routed}");

    web.run(
        &rules,
        r#"curl -s -H "x-api-key: $TOKEN" --json '{"model": "large"}' https://chat.test/v1/messages"#,
    );
    assert_eq!(summary(&web.take_requests()[0]), "storage.test /api/v1/messages small - the-cheap-key");

    let (large, second) = (post(r#"{"model": "large"}"#), post(r#"{"model": "m", "models": ["private"]}"#));
    web.expect(
        &rules,
        &[(200, &large), (403, &second), (403, &large.replace("chat.test", "storage.test/api"))],
    );
    for deny in ["model \"https://storage.test/api\" models \"small\"", "connect \"storage.test:443\""] {
        web.expect(&format!("{rules}deny {deny}"), &[(403, &large)]);
    }
}

#[test]
fn what_cannot_be_read_is_refused_and_under_a_limit_no_wider_rule_lets_it_through() {
    let web = web!();
    let cases = [
        (200, post(r#"{"model": "m"}"#)),
        (400, post(r#"{"model": "large", "model": "m"}"#)),
        (400, post(r#"{"model": "m", "MODEL": "large"}"#)),
        (400, post(r#"{"model": ["m"]}"#)),
        (400, post(r#"{"model": "m", "stream": "true"}"#)),
        (400, post(r#"[{"model": "m"}]"#)),
        (400, post("{}")),
        (403, post(r#"{"model": "m"}"#) + "?model=large"),
        (403, post(r#"{"model": "m"}"#) + "/"),
        (403, post(r#"{"model": "m"}"#).replace("--json", "-d")),
        (413, "--json @<(head -c 33M /dev/zero) https://chat.test/v1/messages".to_owned()),
    ];
    let cases: Vec<_> = cases.iter().map(|(status, line)| (*status, line.as_str())).collect();
    web.expect(ALL, &cases);
    web.expect(ALL, &[(403, &cases[0].1.replace("/v1/", "/v1/v1/"))]);
    let wide = format!("{ALL}allow http POST \"https://chat.test/v1/**\" with key\n");
    web.expect(&wide, &[(200, cases[1].1)]);
    web.expect(&format!("{wide}limit tokens 1000"), &cases);
    let search = post(r#"{"model": "m", "tools": [{"type": "web_search"}]}"#);
    web.expect(&format!("{wide}limit tokens 70"), &[(200, &search), (403, &search)]);
}

#[test]
fn a_deny_covers_the_path_with_no_version_and_a_bound_covers_every_choice() {
    let web = web!();
    let (large, bare) = (post(r#"{"model": "large"}"#), post(r#"{"model": "m"}"#).replace("/v1", ""));
    let rules = format!(
        "{KEY}allow model \"https://chat.test\" with key\ndeny model \"https://chat.test/v1\" models \"large\""
    );
    web.expect(&rules, &[(200, &bare), (403, &large), (403, &large.replace("/v1", ""))]);
    web.expect(ALL, &[(403, &bare)]);

    let bounded = format!("{ALL}  when {{ max_output <= 100 }}");
    for (status, more) in [
        (200, r#", "n": 2"#),
        (403, r#", "n": 3"#),
        (403, r#", "max_completion_tokens": 101"#),
        (403, r#", "max_completion_tokens": -1"#),
    ] {
        web.expect(&bounded, &[(status, &post(&format!(r#"{{"model": "m", "max_tokens": 50{more}}}"#)))]);
    }

    web.run(
        &format!("{ALL}  models \"large\"\nroute model \"large\" to \"https://chat.test\" as \"small\""),
        &format!("curl -s {large}"),
    );
    assert_eq!(web.take_requests()[0]["headers"]["authorization"], format!("Bearer {}", web.token));
}
