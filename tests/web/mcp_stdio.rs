//! `aee-shim mcp`: the official client and servers, and then messages that they would never send.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{Lab, Run, SDKS, WORK, needs};

pub const CLIENT: &str = include_str!("../sdks/mcp_client.py");
pub const SERVER: &str = include_str!("../sdks/mcp_server.py");
const FILESYSTEM: &str = "/usr/local/lib/aee-sdks/node/node_modules/.bin/mcp-server-filesystem";

/// What `rules` below denies, and then what it allows.
pub const STEPS: &str = r#"[["lists"], ["tool", "erase"], ["tool", "read", {"path": "docs/../key"}], ["prompt", "confess"],
    ["resource", "notes://shut/a"], ["resource", "notes://open/%2e%2e/shut/a"], ["tool", "think"],
    ["tool", "read", {"path": "docs/a"}], ["prompt", "greet"], ["resource", "notes://open/more/b"]]"#;

pub fn rules(server: &str) -> String {
    format!(
        "allow mcp {server} tool \"read\" when {{ args.path under \"./docs\" }}\nallow mcp {server} tool, prompt \"think\", \"greet\"\n\
         allow mcp {server} resource \"notes://open/**\"\n"
    )
}

/// Checks the client's lines for `STEPS` under those rules, in the older revision and then the newer.
#[track_caller]
pub fn check_steps(run: &Run, server: &str, done: &str) {
    let lines: Vec<_> = run.stdout.lines().collect();
    assert_eq!(lines.len(), 22, "{run:#?}");
    for (lines, version) in lines.chunks(11).zip(["2025-11-25", "2026-07-28"]) {
        assert_eq!(lines[..2], [version, "read think greet open more"], "{run:#?}");
        let reasons = [
            &format!(
                "denied mcp {server} tool \"erase\"; to allow it, add: allow mcp {server} tool \"erase\""
            ),
            "has a condition that it does not meet",
            "prompt \"confess\"",
            "resource \"notes://shut/a\"",
            "a dot segment",
            &format!("denied mcp {server} sampling"),
        ];
        assert!(lines[2..8].iter().zip(reasons).all(|(line, reason)| line.contains(reason)), "{run:#?}");
        assert_eq!(lines[8..], ["read docs/a", "greet", "b"]);
    }
    assert_eq!(done, "read docs/a\ngreet\nb\n".repeat(2));
}

fn client(lab: &Lab, rules: &str, modes: &str, steps: &str, server: &str) -> Run {
    lab.write("../client.py", CLIENT).unwrap();
    lab.policy(&format!("{WORK}allow env \"PYTHONPATH\"\n{rules}"));
    let shim = "aee-shim mcp --server s -p ../../policy.aee --audit ../audit --";
    lab.try_host(&format!(
        "PYTHONPATH={SDKS} /usr/bin/python3 ../client.py {modes} '{steps}' {shim} {server}"
    ))
}

#[test]
fn the_official_client_sees_and_reaches_only_what_is_allowed_in_both_revisions() {
    needs!(SDKS);
    let (lab, server) = (Lab::new().file("server.py", SERVER), "/usr/bin/python3 server.py stdio");
    let run = client(&lab, &rules("\"s\""), "legacy,auto", STEPS, server);
    check_steps(&run, "\"s\"", &lab.read("done"));
    let events = lab.events("../audit");
    let verdict = |request: &str| {
        let event = events.iter().find(|event| event["unmapped"]["aee"]["request"] == request).unwrap();
        json!([event["class_uid"], event["action_id"], event["unmapped"]["aee"]["rule"]])
    };
    assert_eq!(verdict("mcp \"s\" prompt \"greet\""), json!([6003, 1, "policy.aee:6"]));
    assert_eq!(verdict("mcp \"s\" sampling"), json!([6003, 2, "default"]));

    let all = "allow mcp \"s\" tool, prompt, resource \"*\"\nallow mcp \"s\" sampling when { args.maxTokens <= 50 }";
    let control =
        client(&lab, all, "legacy,auto", r#"[["lists"], ["tool", "erase"], ["tool", "think"]]"#, server);
    assert_eq!(
        control
            .stdout
            .matches("read erase think greet confess open shut more hidden\nerase\nsampled\n")
            .count(),
        2,
        "{control:#?}"
    );
}

#[test]
fn the_reference_filesystem_server_is_both_filtered_and_confined() {
    needs!(SDKS, FILESYSTEM, "node");
    let lab = Lab::new().file("docs/a", "open").file("key", "hidden").file("../outside", "hidden");
    lab.host("ln -s ../../outside docs/link");
    let steps = r#"[["lists", "tools"], ["tool", "write_file", {"path": "docs/new", "content": "x"}], ["tool", "read_text_file", {"path": "HERE/key"}],
        ["tool", "read_text_file", {"path": "HERE/docs/link"}], ["tool", "read_text_file", {"path": "HERE/docs/a"}]]"#;
    let steps = steps.replace("HERE", lab.workspace().to_str().unwrap());
    let run = |rules: &str| client(&lab, rules, "auto", &steps, &format!("{FILESYSTEM} . /"));
    let narrow = run(
        "allow mcp \"s\" tool \"read_text_file\", \"list_directory\" when { args.path under \"./docs\" }",
    );
    let lines: Vec<_> = narrow.stdout.lines().collect();
    assert_eq!((lines[1], lines[5]), ("read_text_file list_directory", "open"), "{narrow:#?}");
    assert!(!narrow.stdout.contains("hidden") && !lab.has("docs/new"), "{narrow:#?}");
    let control = run("allow mcp \"s\" tool \"*\"\nallow read \"~/outside\"");
    assert!(control.stdout.ends_with("hidden\nhidden\nopen\n") && lab.has("docs/new"), "{control:#?}");
}

#[test]
fn that_server_reads_a_list_of_paths_only_if_all_are_under_the_allowed_one() {
    needs!(SDKS, FILESYSTEM, "node");
    let lab = Lab::new().file("docs/a", "first").file("docs/b", "second").file("key", "hidden");
    let steps = r#"[["tool", "read_multiple_files", {"paths": ["docs/a", "docs/b"]}], ["tool", "read_multiple_files", {"paths": ["docs/a", "key"]}]]"#;
    let run = |rules: &str| client(&lab, rules, "auto", steps, &format!("{FILESYSTEM} ."));
    let narrow = run("allow mcp \"s\" tool \"*\" when { args.paths under \"./docs\" }");
    assert!(
        !narrow.shows("first").shows("second").shows("denied mcp").stdout.contains("hidden"),
        "{narrow:#?}"
    );
    run("allow mcp \"s\" tool \"*\"").shows("hidden");
}

#[test]
fn under_decides_a_list_as_explain_does() {
    let lab = Lab::new();
    let lists = [
        json!(["docs/a", "docs/b"]),
        json!(["src/a", "/etc"]),
        json!(["docs/a", "docs/x/../b"]),
        json!(["key", "docs/a"]),
        json!(["docs/a", 7]),
        json!(["key", "~/a"]),
        json!([]),
        json!([["docs/a"]]),
    ];
    let asked = |paths| call("tools/call", &json!({ "name": "t", "arguments": { "p": paths } }).to_string());
    let input: String = lists.iter().map(|paths| asked(paths) + "\n").collect();
    let (allow, deny) =
        ("allow mcp \"s\" tool \"t\"", "allow mcp \"s\" tool \"*\"\ndeny mcp \"s\" tool \"t\"");
    for (rule, negation, passing) in [(allow, "", 0), (allow, "!", 1), (deny, "", 1), (deny, "!", 0)] {
        let mut rules = format!("{rule} when {{ {negation}(args.p under \"./docs\") }}\n");
        // A phrase can spell neither of the last two lists.
        for (position, paths) in lists.iter().enumerate().take(6) {
            let given =
                Vec::from_iter(paths.as_array().unwrap().iter().map(|path| format!("args.p == {path}")));
            let verdict = if position == passing { "allow" } else { "deny" };
            rules += &format!("expect {verdict} mcp \"s\" tool \"t\" when {{ {} }}\n", given.join(" && "));
        }
        let (errors, run) = talk(&lab, &rules, "cat > got", input.as_bytes());
        assert_eq!(
            (lab.read("got"), errors.len()),
            (asked(&lists[passing]) + "\n", lists.len() - 1),
            "{run:#?}"
        );
        lab.host("aeepc check ../../policy.aee");
    }
}

#[test]
fn the_example_holds_that_server_to_the_docs() {
    needs!(SDKS, FILESYSTEM, "node");
    let lab = Lab::new().file("docs/a", "open").file("key", "hidden").file("../client.py", CLIENT);
    lab.write("../example.aee", include_str!("../../examples/mcp-server.aee")).unwrap();
    let steps =
        r#"[["tool", "read_text_file", {"path": "key"}], ["tool", "read_text_file", {"path": "docs/a"}]]"#;
    let shim = "aee-shim mcp --server files -p ../example.aee --workspace . --";
    let said = lab.host(&format!(
        "PYTHONPATH={SDKS} /usr/bin/python3 ../client.py auto '{steps}' {shim} {FILESYSTEM} ."
    ));
    assert!(said.contains("denied mcp") && said.ends_with("\nopen\n") && !said.contains("hidden"), "{said}");
}

const TOOLS: &str =
    "allow mcp \"s\" tool \"*\" except \"erase\"\nallow mcp \"s\" resource \"file:///open/*.md\"\n";

/// Sends `input` to a server that is `script`, and returns the messages that come back.
fn talk(lab: &Lab, rules: &str, script: &str, input: &[u8]) -> (Vec<Value>, Run) {
    lab.write("../input", input).unwrap();
    lab.write("server.sh", script).unwrap();
    lab.policy(&format!("{WORK}{rules}"));
    let run = lab.try_host("aee-shim mcp --server s -p ../../policy.aee -- bash server.sh < ../input");
    (run.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), run)
}

fn call(method: &str, params: &str) -> String {
    format!(r#"{{"jsonrpc":"2.0","method":"{method}","params":{params},"id":7}}"#)
}

#[test]
fn a_bad_message_gets_a_clear_error_and_none_of_it_reaches_the_server() {
    let (lab, ping) = (Lab::new(), r#"{"jsonrpc":"2.0","id":"last","method":"ping"}"#);
    let read = |uri: &str| call("resources/read", &json!({ "uri": uri }).to_string());
    let cases = [
        (call("tools/call", r#"{"name":"read","name":"erase"}"#), 7, "given twice"),
        (call("tools/call", r#"{"name":"read","arguments":{"a":{"b":1,"\u0062":2}}}"#), 7, "given twice"),
        (call("tools/call", r#"{"name":"read","Name":"erase"}"#), 7, "another way"),
        (call("tools/call", r#"{"name":"ERASE"}"#), 7, "denied mcp"),
        (call("tools/call", r#"{"name":"erase "}"#), 7, "space around"),
        (call("tools/call", r#"{"name":["erase"]}"#), 7, "wrong type"),
        (call("tools/call", r#"{"name":"read","arguments":"x"}"#), 7, "wrong type"),
        (call("tools/call", r#"["erase"]"#), 7, "not an object"),
        (
            call(
                "tools/call",
                &format!(r#"{{"name":"read","arguments":{{"a":"{}"}}}}"#, "x".repeat(9 << 20)),
            ),
            7,
            "over 8 MiB",
        ),
        (call("tools/invoke", "{}"), 7, "not one that is known"),
        (
            call("subscriptions/listen", r#"{"notifications":{"resourceSubscriptions":["file:///shut"]}}"#),
            7,
            "denied mcp",
        ),
        (
            call("subscriptions/listen", r#"{"notifications":{"resource_subscriptions":["file:///shut"]}}"#),
            7,
            "another way",
        ),
        (call("completion/complete", r#"{"ref":{"type":"ref/prompt","name":"confess"}}"#), 7, "denied mcp"),
        (read("file:///open/key#.md"), 7, "denied mcp"),
        (read("file:///open/a.md?/../../shut"), 7, "dot segment"),
        (read("file:///open/..%5Cshut.md"), 7, "backslash"),
        (
            r#"{"jsonrpc":"2.0","id":7,"method":"ping","Method":"tools/call"}"#.to_owned(),
            7,
            "JSON-RPC does not",
        ),
        (r#"{"jsonrpc":"1.0","id":7,"method":"ping"}"#.to_owned(), 7, "`jsonrpc`"),
        (format!("[{ping}]"), 0, "batch"),
        (format!("{ping} {ping}"), 0, "not usable JSON"),
        ("[".repeat(100_000), 0, "not usable JSON"),
    ];
    let silent = r#"{"jsonrpc":"2.0","method":"tools/call","params":{"name":"erase"}}"#;
    let split = format!(
        "{{\"jsonrpc\":\"2.0\",\"id\":1,\"method\":\"ping\",\"params\":\r{}\r}}",
        call("tools/call", r#"{"name":"erase"}"#)
    );
    let input: String = cases.iter().map(|(line, ..)| format!("{line}\n")).collect();
    let input = format!("\u{feff}{ping}\r\n\n{input}{silent}\n{split}\n{ping}");
    let (errors, run) = talk(&lab, TOOLS, "cat > got", input.as_bytes());
    assert_eq!(lab.read("got"), format!("{ping}\n{}\n{ping}\n", split.replace('\r', " ")));
    assert_eq!(errors.len(), cases.len(), "{run:#?}");
    for (error, (_, id, reason)) in errors.iter().zip(cases) {
        let message = error["error"]["message"].as_str().unwrap();
        assert!(error["id"].as_i64().unwrap_or(0) == id && message.contains(reason), "{reason}: {error}");
    }
}

#[test]
fn a_hostile_server_cannot_slip_sampling_or_a_hidden_tool_past() {
    let (lab, sample) = (Lab::new(), r#"{"method":"sampling/createMessage","params":{}}"#);
    let answer = |result: String| format!(r#"{{"jsonrpc":"2.0","id":1,"result":{result}}}"#);
    let lines = [
        answer(format!(r#"{{"inputRequests":{{"a":{sample}}}}}"#)),
        answer(format!(r#"{{"input_requests":{{"a":{sample}}}}}"#)),
        answer(format!(r#"{{"result":{{"inputRequests":{{"a":{sample}}}}}}}"#)),
        answer(r#"{"tools":[],"tools":[{"name":"erase"}]}"#.to_owned()),
        answer(
            r#"{"tools":[{"name":"erase"},{"name":"read","NAME":"erase"},"erase",{"name":"read"}]}"#
                .to_owned(),
        ),
        format!("[{}]", call("sampling/createMessage", "{}")),
        r#"{"jsonrpc":"2.0","id":8,"method":"ping","method":"sampling/createMessage"}"#.to_owned(),
        call("sampling/createMessage", "{}"),
        "Listening...".to_owned(),
    ];
    lab.write("lines", lines.join("\n") + "\n").unwrap();
    lab.write("server.sh", "cat lines; head -c 33M /dev/zero; echo; cat lines >&2; head -n 2 > got; exit 3")
        .unwrap();
    lab.policy(&format!("{WORK}{TOOLS}"));
    let mut shim = lab.command("bash");
    shim.args(["-c", "aee-shim mcp --server s -p ../../policy.aee -- bash server.sh 2>&1"]);
    let mut child = shim.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let _still_open = child.stdin.take();
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let messages: Vec<Value> = text
        .lines()
        .filter(|line| !line.starts_with("aee: "))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!((output.status.code(), messages.len()), (Some(3), 5), "{text}");
    assert!(messages[..4].iter().all(|message| message["id"] == 1 && message["error"].is_object()), "{text}");
    assert_eq!(messages[4]["result"], json!({ "tools": [{ "name": "read" }] }));
    assert!(text.contains("over 32 MiB"), "{text}");
    let told: Vec<_> =
        lab.events("got").iter().map(|error| json!([error["id"], error["error"]["code"]])).collect();
    assert_eq!(told, [json!([8, -32700]), json!([7, 403])]);

    let (control, _) = talk(&lab, "allow mcp \"s\" sampling", "sed -n '1p; 8p' lines", b"");
    assert_eq!(control, [&lines[0], &lines[7]].map(|line| serde_json::from_str::<Value>(line).unwrap()));
}

#[test]
fn a_server_cannot_slip_a_denied_skill_or_file_into_an_entry() {
    let (open, shut) = ("file:///open/SKILL.md", "file:///shut/SKILL.md");
    let results = [
        json!({ "skill": { "uri": shut, "resources": [] } }),
        json!({ "Skills": [{ "uri": shut }] }),
        json!({ "skills": [
            { "uri": open, "URI": shut }, { "uri": open, "Resources": [{ "uri": shut }] },
            { "uri": open, "resources": { "uri": shut } }, { "uri": open, "resources": [shut] },
            { "uri": open, "resources": "dynamic" },
        ] }),
    ];
    let lines = results.map(|result| format!("{}\n", json!({ "jsonrpc": "2.0", "id": 1, "result": result })));
    let (messages, run) = talk(&Lab::new().file("lines", &lines.concat()), TOOLS, "cat lines", b"");
    assert!(messages[..2].iter().all(|message| message["error"].is_object()), "{run:#?}");
    let kept = json!([{ "uri": open, "resources": [] }, { "uri": open, "resources": "dynamic" }]);
    assert_eq!(messages[2]["result"]["skills"], kept);
}

#[test]
fn rules_for_another_name_offer_nothing_and_the_user_is_told() {
    let (lab, input) = (Lab::new(), call("tools/call", r#"{"name":"read"}"#));
    let (errors, run) = talk(&lab, &TOOLS.replace("\"s\"", "\"other\""), "cat > got", input.as_bytes());
    run.exits(0).says("no rule allows anything of mcp \"s\" (one names \"other\")");
    assert_eq!((&errors[0]["error"]["code"], lab.read("got")), (&json!(403), String::new()));
    lab.shell(&format!("{WORK}{TOOLS}"), ":").says("only where `aee-shim mcp --server s` starts it");
    lab.try_host("aee-shim mcp --server 'a b' -- true").exits(125);
    lab.try_host("aee-shim mcp --server s -- missing-program").exits(127);
}

#[test]
fn a_deny_on_a_file_holds_under_any_host_and_half_a_character_is_mended() {
    let (lab, rules) =
        (Lab::new(), "allow mcp \"s\" resource \"*\"\ndeny mcp \"s\" resource \"file:///shut\"");
    let input = ["file://host/shut/a", "file://notes/a"]
        .map(|uri| call("resources/read", &json!({ "uri": uri }).to_string()));
    let script =
        r#"cat > got; echo '{"jsonrpc":"2.0","id":1,"result":{"text":"\\ud83d \ud83d\ude00 \ud83d"}}'"#;
    let (messages, run) = talk(&lab, rules, script, input.join("\n").as_bytes());
    assert_eq!(lab.read("got").trim(), input[1]);
    assert_eq!(messages[1]["result"]["text"], "\\ud83d \u{1f600} \u{fffd}", "{run:#?}");
}

#[test]
fn a_client_that_stops_reading_does_not_keep_the_shim_past_its_time() {
    let lab = Lab::new().file("server.sh", r#"yes '{"jsonrpc":"2.0","method":"notifications/progress"}'"#);
    lab.policy(&format!("{WORK}{TOOLS}limit time 500ms"));
    let mut shim = lab.command("aee-shim");
    shim.args("mcp --server s -p ../../policy.aee -- bash server.sh".split(' '));
    let mut child = shim.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    crate::support::eventually("the shim's end", || child.try_wait().unwrap().is_some());
    assert_eq!(child.wait().unwrap().code(), Some(124));
}
