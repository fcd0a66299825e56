//! MCP over streamable HTTP.

use super::mcp_stdio::{CLIENT, SERVER, STEPS, check_steps, rules};
use super::{KEY, web};
use crate::support::{SDKS, needs};

#[test]
fn the_official_client_and_server_are_held_to_the_same_rules_as_over_stdio() {
    needs!(SDKS);
    let web = web!();
    let _server = web.sdk_server(SDKS, SERVER);
    let url = "\"https://echo.test:9443/mcp\"";
    let run = web.sdk_client(SDKS, &rules(url), CLIENT, &format!("legacy,auto '{STEPS}' {url}"));
    check_steps(&run, url, &web.read("../../net/done"));

    let steps = r#"'[["lists", "tools"], ["tool", "think"]]'"#;
    let wide = format!("{KEY}allow mcp {url} tool \"*\" with key\nallow mcp {url} sampling with key");
    web.sdk_client(SDKS, &wide, CLIENT, &format!("legacy,auto {steps} {url}"))
        .prints("2025-11-25\nread erase think\nsampled\n2026-07-28\nread erase think\nsampled\n");

    // A deny holds under a wider layer too, and for replies that are not streamed.
    let layered =
        "allow connect \"echo.test:9443\" trusted\ndeny mcp \"https://echo.test:9443/json\" tool \"erase\"";
    let steps = r#"'[["lists", "tools"], ["tool", "erase"]]'"#;
    let run =
        web.sdk_client(SDKS, layered, CLIENT, &format!("legacy,auto {steps} https://echo.test:9443/json"));
    assert_eq!(run.stdout.matches("read think\nerror: aee: denied mcp").count(), 2, "{run:#?}");
}

#[test]
fn what_cannot_be_read_or_disagrees_with_its_headers_is_not_forwarded() {
    let web = web!();
    web.write("../../net/answer", r#"{"jsonrpc":"2.0","id":1,"result":{}}"#).unwrap();
    web.write("../../net/answer.headers", "{}").unwrap();
    let read =
        r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"read","arguments":{"n":"a"}}}"#;
    let post = |more: &str| format!("-H 'Content-Type: application/json' https://echo.test/answer {more}");
    let cases = [
        (
            200,
            post(&format!(
                "-d '{read}' -H 'Mcp-Method: tools/call' -H 'Mcp-Name: =?base64?cmVhZA==?=' -H 'Mcp-Param-N: a'"
            )),
        ),
        (200, post("-X DELETE")),
        (400, post(&format!("-d '{read}' -H 'Mcp-Name: erase'"))),
        (400, post(&format!("-d '{read}' -H 'Mcp_Method: resources/read'"))),
        (400, post(&format!("-d '{read}' -H 'Mcp-Param-N: b'"))),
        (400, post(&format!("-d '[{read}]'"))),
        (403, post(&format!("-d '{read}' -H 'Content-Encoding: gzip'"))),
        (403, post(&format!("-d '{read}' -X PUT"))),
        (403, post("-d text -X DELETE")),
        (403, format!("-d '{read}' https://echo.test/answer")),
        (403, format!("--json '{read}' https://echo.test/answer/more")),
        (413, post("--data-binary @<(head -c 9M /dev/zero)")),
    ];
    let cases: Vec<_> = cases.iter().map(|(status, line)| (*status, line.as_str())).collect();
    web.expect("allow mcp \"https://echo.test/answer\" tool \"read\"", &cases);
    web.expect(
        "allow mcp \"https://echo.test/**\" tool \"read\"",
        &[cases[0], (405, "-X DELETE https://echo.test/account")],
    );
}

#[test]
fn a_list_is_filtered_however_the_server_frames_it() {
    let web = web!();
    let list = r#"{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"erase"},{"name":"read"}]}}"#;
    let (start, end) = list.split_once("\"result\"").unwrap();
    for (headers, body) in [
        (r#"{"Content-Type": "text/plain; x=application/json"}"#, list.to_owned()),
        (
            r#"{"Content-Type": "Text/Event-Stream"}"#,
            format!("\u{feff}data:{start}\rdata: \"result\"{end}\r\r"),
        ),
        (r#"{"Content-Type": "text/event-stream"}"#, format!("event: message\r\ndata: {list}")),
    ] {
        web.write("../../net/answer", body).unwrap();
        web.write("../../net/answer.headers", headers).unwrap();
        let get = |tools: &str| {
            web.run(
                &format!("allow mcp \"https://echo.test/answer\" tool {tools}"),
                "curl -s -H 'Accept: text/event-stream' https://echo.test/answer",
            )
            .ok()
        };
        assert!(get("\"*\"").contains("erase"), "control: {headers}");
        assert!(get("\"read\"").contains(r#""tools":[{"name":"read"}]"#), "{headers}");
    }
}
