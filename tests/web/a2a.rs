//! A2A, with the official SDK of each version at both ends.

use super::{KEY, web};
use crate::support::{SDKS, needs};

const OLD_SDK: &str = "/usr/local/lib/aee-sdks/a2a-0.3";

fn each_operation_needs_its_own_rule(sdks: &str, script: &str) {
    needs!(sdks);
    let web = web!();
    let _agent = web.sdk_server(sdks, script);
    let verdicts = |operations: &str, more: &str| {
        let rule =
            format!("{KEY}allow a2a {operations} \"https://echo.test:9443/a2a\" with key trusted\n{more}");
        web.sdk_client(sdks, &rule, script, "JSONRPC HTTP+JSON").stdout
    };
    let lines = |verdicts: [&str; 6]| {
        let each = ["send", "stream", "read", "hook-in-send", "hook", "cancel"].iter().zip(verdicts);
        each.map(|(step, verdict)| format!("{step} {verdict}\n")).collect::<String>().repeat(2)
    };
    assert_eq!(verdicts("send, read", ""), lines(["ok", "ok", "ok", "denied", "denied", "denied"]));
    assert_eq!(
        verdicts("send, read, cancel", "deny a2a send, read, cancel \"https://echo.test:9443/**\""),
        lines(["denied"; 6])
    );
    assert!(!web.take_text().contains("/hook"));
    assert_eq!(verdicts("send, read, cancel, webhook", ""), lines(["ok"; 6]), "control");
    assert!(web.take_text().contains("/hook"), "control");
}

#[test]
fn version_1() {
    each_operation_needs_its_own_rule(SDKS, include_str!("../sdks/a2a_1.py"));
}

#[test]
fn version_0_3() {
    each_operation_needs_its_own_rule(OLD_SDK, include_str!("../sdks/a2a_0_3.py"));
}

#[test]
fn a_webhook_is_found_in_any_spelling_and_what_cannot_be_read_is_refused() {
    let web = web!();
    let send = |path: &str, more: &str| {
        format!("--json '{{\"message\": {{}}{more}}}' https://echo.test/agent{path}")
    };
    let hook = |key: &str, host: &str| {
        format!(", \"configuration\": {{\"{key}\": {{\"url\": \"https://{host}/in\"}}}}")
    };
    let rpc = |message: &str| format!("--json '{message}' https://echo.test/agent");
    let cases = [
        (200, send("/message:send", "")),
        (200, send("/acme/v1/message:stream", ", \"configuration\": {\"pushNotificationConfig\": null}")),
        (200, send("/message:send", &hook("taskPushNotificationConfig", "ours.test"))),
        (200, "https://echo.test/.well-known/agent-card.json?data".to_owned()),
        (200, "https://echo.test/agent/tasks/1:subscribe".to_owned()),
        (403, send("/message:send", &hook("taskPushNotificationConfig", "stranger.test"))),
        (403, send("/acme/message%3Asend", &hook("task_push_notification_config", "stranger.test"))),
        (403, send("/v1/message:send", &hook("PUSHNOTIFICATION", "stranger.test"))),
        (403, send("/message:send?configuration.pushNotification.url=x", "")),
        (403, send("/tasks/1:cancel", "")),
        (403, send("/tasks%2F1:cancel/", "")),
        (403, send("/a/b/message:send", "")),
        (400, send("/message:send", ", \"Configuration\": {}, \"configuration\": {}")),
        (400, send("/message:send", ", \"configuration\": \"{}\"")),
        (400, send("/message:send", ", \"method\": \"CancelTask\"")),
        (400, rpc(r#"[{"jsonrpc": "2.0", "id": 1, "method": "GetTask"}]"#)),
        (400, rpc(r#"{"jsonrpc": "2.0", "method": "GetTask", "method": "CancelTask"}"#)),
        (400, rpc(r#"{"jsonrpc": "2.0", "method": "tasks/send"}"#)),
    ];
    let cases: Vec<_> = cases.iter().map(|(status, line)| (*status, line.as_str())).collect();
    let rules = "allow a2a send, read \"https://echo.test/agent\"\n\
                 allow a2a webhook \"https://echo.test/agent\" trusted when { url like \"https://ours.test/*\" }";
    web.expect(rules, &cases);

    let own = "allow a2a cancel, read \"https://echo.test/agent\" when { args.id == \"mine\" }";
    let decoy = "--json '{\"id\": \"mine\"}' https://echo.test/agent/tasks/theirs:cancel";
    web.expect(
        own,
        &[(200, "https://echo.test/agent/tasks/mine"), (200, &decoy.replace("theirs", "mine")), (403, decoy)],
    );

    let grpc =
        "curl -s -H 'Content-Type: application/grpc' -d x https://echo.test/lf.a2a.v1.A2AService/CancelTask";
    let wide = "allow http POST \"https://echo.test/**\" trusted\n";
    web.run(wide, grpc).prints("ok\n");
    for rules in [rules, &format!("{wide}deny a2a cancel \"https://echo.test/agent\"")] {
        web.run(rules, grpc).shows("it uses gRPC, which is not inspected");
    }
}
