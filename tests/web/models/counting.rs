//! What `limit tokens` makes of cached input, of a provider that will not be asked for usage, and of
//! endpoints that it does not know.

use super::{ALL, post, tokens_used, used_of_each_limit, web};
use crate::web::http::WEBSOCKET_CLIENT;

#[test]
fn each_limit_counts_cached_tokens_with_its_own_weight() {
    let web = web!();
    let rules = format!("{ALL}limit tokens 9000\nlimit tokens 9000 cached 20%\nlimit tokens 9000 cached 0%");
    for path in ["chat/completions", "responses", "messages", "models/m:generateContent", "model/m/converse"]
    {
        let script = format!(r#"curl -s --json '{{"model": "m"}}' https://chat.test/v1/{path}"#);
        assert_eq!(used_of_each_limit(&web, &rules, &script).0, [60, 40, 35], "{path}");
    }

    let request = post(r#"{"model": "m"}"#);
    let passing = |limits: &str| {
        let statuses = web.statuses(&format!("{ALL}{limits}"), &[request.as_str(); 8]);
        statuses.into_iter().filter(|status| *status == 200).count()
    };
    assert_eq!(passing("limit tokens 120"), 2);
    assert_eq!(passing("limit tokens 120 cached 0%"), 4);
    assert_eq!(passing("limit tokens 120 cached 0%\nlimit tokens 180"), 3);
    web.run(&format!("{ALL}limit tokens 30 cached 10%"), &format!("curl -s {request}; curl -s {request}"))
        .says("38 tokens are used, which leaves too few for it under `limit tokens 30 cached 10%`");
}

#[test]
fn a_provider_that_refuses_to_be_asked_for_usage_is_asked_once() {
    let web = web!();
    let rules = format!("{}limit tokens 1000000", ALL.replace("/v1", "/mistral"));
    let line = |body: &str| post(body).replace("/v1", "/mistral");
    let request = format!("curl -s {}", line(r#"{"model": "m", "stream": true}"#));
    let (used, run) = used_of_each_limit(&web, &rules, &format!("{request}; {request}"));
    assert_eq!((used, run.stderr.matches("Hello there").count()), (vec![120], 2));
    let asked = web.take_requests().into_iter().map(|request| request.to_string().contains("stream_options"));
    assert_eq!(Vec::from_iter(asked), [true, false, false]);

    let own = line(r#"{"model": "m", "stream": true, "stream_options": {"include_usage": true}}"#);
    assert_eq!((web.statuses(&rules, &[&own]), web.take_requests().len()), (vec![422], 1));
}

#[test]
fn an_unknown_endpoint_is_counted_or_announced() {
    let web = web!();
    let to = |path: &str, body: &str| format!("--json '{body}' https://chat.test/v1/{path}");
    let (rerank, batch) = (to("rerank", "{}"), to("batches/1", r#"{"requests": [{"messages": []}]}"#));
    for wider in ["http POST \"https://chat.test/**\" with key", "connect \"chat.test:443\" trusted"] {
        let rules = format!("{ALL}allow {wider}\nlimit tokens 100");
        web.expect(&rules, &[(200, &rerank), (200, &rerank), (403, &rerank), (200, &batch)]);
        let lines = [&rerank, &batch, &batch.replace("/1", "/2"), &to("telemetry", r#"{"name": "start"}"#)];
        let (used, run) =
            used_of_each_limit(&web, &rules, &lines.map(|line| format!("curl -s {line}")).join("\n"));
        assert_eq!((used, run.stderr.matches("is not counted").count()), (vec![60], 1), "{run:#?}");
        run.says("\"https://chat.test/v1/batches/1\" may use a model");
    }
    let (used, run) = tokens_used(&web, 100, &format!("curl -s {rerank}"));
    assert_eq!(used, 0);
    run.says("denied http POST");
}

#[test]
fn an_unknown_websocket_is_counted_or_announced() {
    let web = web!();
    let rules = format!(
        "{}allow http WEBSOCKET \"https://echo.test/a/socket\" with key\nlimit tokens 50",
        ALL.replace("chat", "echo")
    );
    web.write("client.py", WEBSOCKET_CLIENT).unwrap();
    let (used, run) = used_of_each_limit(&web, &rules, "python3 client.py; python3 client.py");
    assert_eq!((used, run.stderr.matches("is not counted").count()), (vec![0], 1), "{run:#?}");

    // The mock echoes the client's message, which has 31 bytes.
    let usage = r#"\x9f\0\0\0\0{\"usage\": {\"total_tokens\": 60}}"#;
    web.write("client.py", WEBSOCKET_CLIENT.replace(r"\x84\0\0\0\0ping", usage)).unwrap();
    let (used, run) = used_of_each_limit(&web, &rules, "python3 client.py; python3 client.py");
    assert_eq!(used, [60]);
    run.says("101\n").says("403\n").says("reached `limit tokens 50`");
}
