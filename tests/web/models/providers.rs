//! The APIs of Google, Amazon and Azure, and the ways in which agents call OpenAI's and Anthropic's.

use serde_json::{Value, json};

use super::{ALL, KEY, Web, post, used_of_each_limit, web};
use crate::support::{SDKS, WORK, needs};
use crate::web::http::WEBSOCKET_CLIENT;

const VERTEX: &str = "/v1/projects/p/locations/l";
const GEMINI: &str = r#"{"contents": [{"parts": [{"text": "https://x.test"}]}], "generationConfig": {"max_output_tokens": 99}}"#;
const WRAPPED: &str = r#"{"model": "MODEL", "project": "p", "request": {"contents": [], "tools": [{"functionDeclarations": []}]}}"#;
const CLAUDE: &str = r#"{"anthropic_version": "1", "max_tokens": 99, "messages": []}"#;

/// Each call has the path at which its API starts, the rest of its URL, its body and the tokens that it uses.
const CALLS: [(&str, &str, &str, u64); 20] = [
    ("", "/v1beta/models/MODEL:generateContent", GEMINI, 60),
    ("", "/v1beta/models/MODEL:streamGenerateContent?alt=sse", GEMINI, 60),
    ("/v1beta", "/models/MODEL:streamGenerateContent", GEMINI, 60),
    ("", "/v1/models/MODEL:countTokens", GEMINI, 0),
    ("", "/v1beta/models/MODEL:embedContent", r#"{"model": "models/MODEL", "content": {}}"#, 60),
    ("", "/v1beta/models/MODEL:batchEmbedContents", r#"{"requests": [{"model": "models/MODEL"}]}"#, 60),
    ("", "/v1internal:streamGenerateContent?alt=sse", WRAPPED, 60),
    ("", "/v1internal:generateContent", WRAPPED, 60),
    ("", "/v1internal:countTokens", r#"{"request": {"model": "models/MODEL"}}"#, 0),
    ("", "/v1beta1/publishers/google/models/MODEL:streamGenerateContent?alt=sse", GEMINI, 60),
    (VERTEX, "/publishers/google/models/MODEL:streamGenerateContent", GEMINI, 60),
    (VERTEX, "/publishers/anthropic/models/MODEL@1:rawPredict", CLAUDE, 60),
    (
        VERTEX,
        "/publishers/anthropic/models/MODEL:streamRawPredict",
        r#"{"stream": true, "max_tokens": 99}"#,
        60,
    ),
    ("", "/model/MODEL-v1%3A0/invoke", CLAUDE, 60),
    ("", "/model/MODEL:profile%2Fus/invoke-with-response-stream", CLAUDE, 60),
    ("", "/model/MODEL/converse", r#"{"inferenceConfig": {"maxTokens": 99}}"#, 60),
    ("", "/model/MODEL/converse-stream", r#"{"messages": []}"#, 60),
    (
        "/openai",
        "/deployments/MODEL/chat/completions?api-version=1",
        r#"{"model": null, "stream": true}"#,
        60,
    ),
    ("/openai", "/deployments/MODEL/embeddings", r#"{"model": "any", "input": "a"}"#, 60),
    ("/backend-api/codex", "/responses", r#"{"model": "MODEL", "stream": true}"#, 60),
];

fn call(path: &str, body: &str, model: &str) -> String {
    format!("--json '{body}' 'https://chat.test{path}'").replace("MODEL", model)
}

fn rule(base: &str) -> String {
    format!("{KEY}allow model \"https://chat.test{base}\" with key\n")
}

fn last_body(web: &Web) -> Value {
    serde_json::from_str(web.take_requests().last().unwrap()["body"].as_str().unwrap()).unwrap()
}

#[test]
fn each_api_is_decided_by_its_model_as_explain_says_and_is_counted() {
    let web = web!();
    for (base, rest, body, tokens) in CALLS {
        let rules = format!("{}  models \"small*\"\nlimit tokens 1000000", rule(base));
        let curl = |model| {
            format!("curl -so /dev/null -w '%{{http_code}} ' {}", call(&format!("{base}{rest}"), body, model))
        };
        let (used, run) = used_of_each_limit(&web, &rules, &format!("{}; {}", curl("large"), curl("small")));
        assert!(run.stderr.contains("403 ") && run.stderr.contains("200 "), "{rest}: {run:#?}");
        assert!(!run.stderr.contains("is missing"), "{rest}: {run:#?}");
        assert_eq!((used, web.take_requests().len()), (vec![tokens], 1), "{rest}");

        let denied = run.stderr.split_once("denied ").unwrap().1.split([';', '\n']).next().unwrap();
        assert!(denied.contains("models \"large"), "{denied}");
        let verdict = |request: &str| web.verdict("../../policy.aee", request);
        assert_eq!([verdict(denied), verdict(&denied.replace("large", "small"))], ["deny", "allow"]);
    }
}

#[test]
fn anthropics_and_openais_sdks_reach_vertex_and_azure() {
    needs!(SDKS);
    let web = web!();
    let script = r#"
import os, anthropic, openai
key, messages = os.environ["TOKEN"], [{"role": "user", "content": "Hi"}]
vertex = anthropic.AnthropicVertex(region="l", project_id="p", access_token=key, base_url="https://chat.test/v1")
with vertex.messages.stream(model="small@1", max_tokens=99, messages=messages) as stream:
    print(stream.get_final_text())
azure = openai.AzureOpenAI(azure_endpoint="https://chat.test", api_key=key, api_version="2024-10-21")
print(azure.chat.completions.create(model="small", messages=messages).choices[0].message.content)
"#;
    let rules =
        format!("{}allow model \"https://chat.test/openai\" with key\nlimit tokens 9000", rule(VERTEX));
    web.sdk_client(SDKS, &rules, script, "").prints("Hello there\nHello there\n");
}

#[test]
fn a_deny_covers_every_version_and_either_form_of_a_deployment() {
    let web = web!();
    let gemini = |version: &str, model| call(&format!("{version}/models/MODEL:generateContent"), "{}", model);
    let rules = format!("{}deny model \"https://chat.test/v1beta\" models \"large\"", rule(""));
    for version in ["", "/v1", "/v1beta", "/v1beta1"] {
        web.expect(&rules, &[(200, &gemini(version, "small")), (403, &gemini(version, "LARGE"))]);
        let verdict = |model| {
            web.verdict(
                "../../policy.aee",
                &format!("model \"https://chat.test{version}\" models \"{model}\""),
            )
        };
        assert_eq!([verdict("small"), verdict("LARGE")], ["allow", "deny"]);
    }
    let inside = call(
        "/v1beta/models/small:countTokens",
        r#"{"generateContentRequest": {"model": "models/large"}}"#,
        "",
    );
    web.expect(
        &rules,
        &[(403, &inside), (403, &gemini("/v1beta", "small").replace("Content'", "Content?alt=proto'"))],
    );

    let azure = |body| call("/openai/deployments/d/chat/completions", body, "");
    let (named, unnamed) = (azure(r#"{"model": "m"}"#), azure("{}"));
    let deployment = rule("/openai/deployments/d");
    web.expect(&deployment, &[(200, &named), (200, &unnamed), (403, &named.replace("/d/", "/e/"))]);
    web.expect(&format!("{deployment}  models \"m\""), &[(200, &named), (403, &unnamed)]);
    web.expect(
        &format!("{deployment}deny model \"https://chat.test/openai\" models \"d\""),
        &[(403, &named)],
    );
}

#[test]
fn a_route_renames_the_model_in_the_path() {
    let web = web!();
    for (base, rest, body, _) in CALLS {
        let route = format!("route model \"large*\" to \"https://storage.test{base}\" as \"small\" with key");
        let line = format!("-H \"x-goog-api-key: $TOKEN\" {}", call(&format!("{base}{rest}"), body, "large"));
        assert_eq!(web.statuses(&format!("{}{route}", rule(base)), &[&line]), [200], "{rest}");
        let reached = web.take_requests().remove(0);
        let (target, text) = (reached["target"].as_str().unwrap(), reached.to_string());
        assert!(
            reached["host"] == "storage.test" && text.contains("small") && !text.contains("large"),
            "{text}"
        );
        assert!(text.contains(&web.token) && target.split('?').nth(1) == rest.split('?').nth(1), "{text}");
    }
}

#[test]
fn geminis_output_is_cut_to_what_is_left() {
    let web = web!();
    let rules = format!("{}limit tokens 2000", rule(""));
    let body = format!(
        r#"{{"generation_config": {{"candidate_count": 2}}, "labels": {{"a": "{}"}}}}"#,
        "u".repeat(100)
    );
    let line = format!("curl -s {}", call("/v1beta/models/long:generateContent", &body, ""));
    let (used, run) = used_of_each_limit(&web, &rules, &format!("{line}; {line}"));
    assert!((1900..=2000).contains(&used[0]), "{used:?}");
    run.says("was cut short").says("reached `limit tokens 2000`");
    assert!(last_body(&web)["generationConfig"]["maxOutputTokens"].as_u64().unwrap() < 1000);

    web.run(&rules, &format!("curl -s {}", call("/v1internal:generateContent", WRAPPED, "m")));
    assert!(last_body(&web)["request"]["generationConfig"]["maxOutputTokens"].as_u64().unwrap() < 2000);
}

#[test]
fn a_compressed_body_is_checked_and_sent_on_plain() {
    needs!("/usr/bin/zstd");
    let web = web!();
    let rules = format!("{ALL}  models \"small\"");
    for coding in ["gzip", "zstd"] {
        let line = |source: &str| {
            format!("-H 'Content-Encoding: {coding}' --json @<({source}) https://chat.test/v1/responses")
        };
        let asking = |model: &str| format!("echo '{{\"model\": \"{model}\"}}' | {coding}");
        web.expect(
            &rules,
            &[
                (403, &line(&asking("large"))),
                (400, &line(&format!("{}; {}", asking("small"), asking("large")))),
                (400, &line(&format!("{} | head -c 20", asking("small")))),
                (413, &line(&format!("head -c 33M /dev/zero | {coding}"))),
            ],
        );
        assert_eq!(web.statuses(&rules, &[&line(&asking("small"))]), [200]);
        let reached = web.take_requests().remove(0);
        assert_eq!(reached["body"], "{\"model\": \"small\"}\n");
        assert!(reached["headers"].get("content-encoding").is_none());
    }
}

#[test]
fn a_websocket_to_a_model_is_turned_away_quietly() {
    let web = web!();
    let rules = format!("{KEY}allow model \"https://echo.test/v1\" with key");
    let open = |path: &str| {
        web.write("client.py", WEBSOCKET_CLIENT.replace("/a/socket", path)).unwrap();
        web.run(&rules, "python3 client.py")
    };
    assert_eq!(open("/v1/responses").quietly(), "426\n");
    open("/a/socket").prints("403\n").says("denied http WEBSOCKET");
}

#[test]
fn a_providers_tool_is_refused_with_a_line_that_allows_it() {
    let web = web!();
    let search =
        call("/v1/messages", r#"{"model": "small", "tools": [{"type": "web_search_20250305"}]}"#, "");
    let google = call("/v1beta/models/small:generateContent", r#"{"tools": [{"googleSearch": {}}]}"#, "");
    let zipped = format!(
        "-H 'Content-Encoding: gzip' {}",
        search.replace("--json ", "--json @<(echo ").replace("' '", "' | gzip) '")
    );
    for (names, line) in ["", "  models \"small*\"\n"]
        .into_iter()
        .flat_map(|names| [&search, &google, &zipped].map(|line| (names, line)))
    {
        let rules = format!("{}{names}", rule(""));
        let offered = web.run(&rules, &format!("curl -so /dev/null {line}")).offered_line();
        assert!(web.take_requests().is_empty() && offered.starts_with("allow http POST"), "{offered}");
        let other = if names.is_empty() && *line != google { 200 } else { 403 };
        web.expect(&format!("{rules}{offered}"), &[(200, line), (other, &line.replace("small", "large"))]);
        web.policy(&format!("{WORK}{rules}{offered}"));
        web.try_host("aeepc check --strict ../../policy.aee").exits(0);
    }
}

#[test]
fn default_fallbacks_pass_only_where_every_model_would() {
    let web = web!();
    let (fallbacks, plain) = (post(r#"{"model": "m", "fallbacks": "default"}"#), post(r#"{"model": "m"}"#));
    for (status, more) in [
        (200, ""),
        (403, "  models \"m\""),
        (403, "  when { model == \"m\" }"),
        (403, "deny model \"https://chat.test\" models \"large\""),
        (403, "ask model \"https://chat.test/v1\" models \"large\""),
    ] {
        web.expect(&format!("{ALL}{more}"), &[(status, &fallbacks), (200, &plain)]);
    }
}

#[test]
fn a_large_batch_of_tokenised_inputs_passes_whole() {
    let web = web!();
    let batch = json!({ "input": vec![vec![1234; 500]; 1000], "model": "large" }).to_string();
    web.write("batch.json", &batch).unwrap();
    for more in ["", "route model \"large\" to \"https://storage.test\" as \"small\"\nlimit tokens 9000000"] {
        assert_eq!(
            web.statuses(&format!("{ALL}{more}"), &["--json @batch.json https://chat.test/v1/embeddings"]),
            [200]
        );
        assert_eq!(web.take_requests()[0]["size"], batch.len());
    }
}
