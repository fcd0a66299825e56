//! What the audit log says of how each request and connection ended, and of who gave each order.

use serde_json::{Value, json};

use super::http::WEBSOCKET_CLIENT;
use super::{KEY, Web, web};
use crate::support::{Live, Run, eventually, needs};

const OCSF: &str = "/usr/local/lib/aee-sdks/ocsf";
const AUDIT: &[&str] = &["--audit", "../log"];
const MODEL: &str = "secret key = env \"TOKEN\"\nallow model \"https://chat.test/v1\" with key\n";
/// The head of a request or a reply in these tests has fewer bytes than this.
const HEAD_BYTES: u64 = 500;

/// Runs a script with a new log, and returns the records that have `traffic`.
#[track_caller]
fn endings(web: &Web, rules: &str, script: &str) -> (Vec<Value>, Run) {
    web.host("rm -f ../log");
    let run = Run::of(&mut web.shim(rules, AUDIT, script)).started();
    (web.events("../log").into_iter().filter(|event| event["traffic"].is_object()).collect(), run)
}

#[track_caller]
fn about<'a>(records: &'a [Value], text: &str) -> &'a Value {
    let is_about = |record: &&Value| record["unmapped"]["aee"]["request"].as_str().unwrap().contains(text);
    let found = Vec::from_iter(records.iter().filter(is_about));
    assert_eq!(found.len(), 1, "{text}: {records:#?}");
    found[0]
}

fn traffic(record: &Value) -> [u64; 2] {
    ["bytes_out", "bytes_in"].map(|key| record["traffic"][key].as_u64().unwrap())
}

/// Checks a response's status, whether it was whole, and the sizes of the two bodies.
#[track_caller]
fn assert_response(record: &Value, status: u16, is_whole: bool, bodies: [u64; 2]) {
    assert_eq!([&record["class_uid"], &record["action_id"]], [4002, 3]);
    assert_eq!(record["http_response"]["code"], status, "{record}");
    assert_eq!(record["status_id"], if is_whole { 1 } else { 2 }, "{record}");
    for (counted, body) in traffic(record).into_iter().zip(bodies) {
        assert!((body + 1..body + HEAD_BYTES).contains(&counted), "{record}");
    }
}

#[track_caller]
fn assert_valid_ocsf(web: &Web) {
    web.write("../ocsf.py", include_str!("../sdks/ocsf.py")).unwrap();
    let checked = web.host(&format!("PYTHONPATH={OCSF} /usr/bin/python3 ../ocsf.py < ../log"));
    assert_eq!(checked, format!("{}\n", web.events("../log").len()));
}

#[test]
fn a_response_has_its_status_and_bytes_however_it_ends() {
    needs!(OCSF);
    let web = web!();
    web.write("../../net/www/files.test/large", "x".repeat(300_000)).unwrap();
    web.write("client.py", WEBSOCKET_CLIENT.replace("ping", &"p".repeat(125)).replace(r"\x84", r"\xfd"))
        .unwrap();
    let rules =
        "allow http ANY \"https://echo.test/**\", \"https://files.test/**\", \"http://echo.test:9/**\"
                 allow http WEBSOCKET \"https://echo.test/a/socket\"\n";
    let script = "head -c 200000 /dev/zero > zeros; exec > /dev/null
        curl -s 'https://files.test/large?private' https://files.test/missing https://echo.test/cut
        curl -s --http1.1 -I https://echo.test/head; curl -s --http1.1 https://echo.test/small
        curl -s -T zeros https://echo.test/sized; curl -s --http1.1 -T - https://echo.test/chunked < zeros
        curl -s http://echo.test:9/closed https://other.test/denied; python3 client.py
        curl -sN 'https://echo.test/left/events?until=never' | head -n 1 > first & until [ -s first ]; do sleep 0.05; done";
    // With a secret, each reply is searched on its way in.
    for secret in ["", &format!("{KEY}allow http GET \"https://chat.test/\" with key")] {
        web.host("rm -f first");
        let (records, _) = endings(&web, &format!("{rules}{secret}"), script);
        assert_response(about(&records, "/large"), 200, true, [0, 300_000]);
        assert_response(about(&records, "/missing"), 404, true, [0, 0]);
        assert_response(about(&records, "/head"), 200, true, [0, 0]);
        assert_response(about(&records, "/small"), 200, true, [0, 3]);
        assert_response(about(&records, "/sized"), 200, true, [200_000, 3]);
        assert_response(about(&records, "/chunked"), 200, true, [200_000, 3]);
        assert_response(about(&records, "/cut"), 200, false, [0, 4]);
        assert_response(about(&records, "/left"), 200, false, [0, 13]);
        assert_response(about(&records, "/socket"), 101, true, [131, 300]);
        let closed = about(&records, "/closed");
        assert_eq!((traffic(closed), &closed["http_response"]), ([0, 0], &Value::Null));
        assert_eq!(records.len(), 10);
        assert!(!Value::from(records).to_string().contains("private"));
    }
    assert_valid_ocsf(&web);
    web.try_host("aee-shim log ../log").shows("\"https://echo.test/cut\" got status 200, and broke off");
}

#[test]
fn an_upload_that_a_limit_stops_has_the_bytes_that_left() {
    let web = web!();
    let rules = "allow http PUT \"https://echo.test/**\"\nlimit upload 1MiB";
    let (records, run) = endings(&web, rules, "head -c 5M /dev/zero | curl -s -T - https://echo.test/up");
    run.says("limit upload");
    let record = about(&records, "/up");
    assert!((900_000..=1 << 20).contains(&traffic(record)[0]) && record["status_id"] == 2, "{record}");
}

#[test]
fn a_plain_connection_has_its_bytes_when_it_closes() {
    needs!(OCSF);
    let web = web!();
    let script = "import socket
for port, size in (7001, 3_000_000), (7002, 0):
    with socket.create_connection(('api.test', port)) as link:
        link.sendall(bytes(size)); size and link.shutdown(socket.SHUT_WR); link.recv(100)
flow = socket.socket(type=socket.SOCK_DGRAM); flow.sendto(b'12345', ('203.0.113.10', 7000)); flow.recv(100)
left_open = socket.create_connection(('api.test', 7000)); left_open.sendall(b'123'); left_open.recv(3)
server = socket.create_server(('127.0.0.1', 3000)); print('listening', flush=True)
caller = server.accept()[0]; caller.recv(2); caller.sendall(b'1234')";
    web.write("script.py", script).unwrap();
    let rules =
        "allow connect \"api.test:7000-7002\"\nallow connect udp \"203.0.113.10:7000\"\nallow listen 3000";
    let mut live = Live::start(&mut web.shim(rules, AUDIT, "python3 script.py"));
    assert_eq!(live.line(), "listening\n", "{:#?}", live.finish());
    assert_eq!(web.host("exec 3<> /dev/tcp/127.0.0.1/3000; printf 12 >&3; cat <&3"), "1234");
    live.finish().exits(0);
    let records =
        Vec::from_iter(web.events("../log").into_iter().filter(|event| event["type_uid"] == 400102));
    let found =
        [":7001", ":7002", "udp", "api.test:7000", "listen 3000"].map(|text| traffic(about(&records, text)));
    assert_eq!(found, [[3_000_000, 0], [0, 7], [5, 5], [3, 3], [4, 2]]);
    assert_valid_ocsf(&web);
}

#[test]
fn a_push_has_the_ids_of_its_refs() {
    let web = web!().with_forge();
    web.host("git commit -q --allow-empty -m second");
    let rules = format!("{KEY}allow git fetch, push \"https://forge.test/acme/app\" with key");
    let script = "git push -q origin HEAD:main HEAD:refs/heads/new; git rev-parse HEAD~ HEAD";
    let (records, run) = endings(&web, &rules, script);
    let [old, new] = Vec::from_iter(run.stdout.lines())[..] else { panic!("{run:#?}") };
    let pushed = Vec::from_iter(records.iter().filter_map(|record| record["unmapped"]["aee"].get("pushed")));
    let expected = json!([
        { "ref": "refs/heads/main", "old": old, "new": new },
        { "ref": "refs/heads/new", "old": "0".repeat(40), "new": new },
    ]);
    assert_eq!(pushed, [&expected]);
    assert!(!web.read("../log").contains(&web.token));
}

#[test]
fn every_model_api_has_its_tokens_with_or_without_a_limit() {
    let web = web!();
    let whole = ["chat/completions", "responses", "messages"];
    let named = ["generateContent", "streamGenerateContent", "streamGenerateContent?alt=sse"]
        .map(|call| format!("models/m:{call}"));
    let amazon = ["converse", "converse-stream", "invoke", "invoke-with-response-stream"]
        .map(|call| format!("model/m/{call}"));
    let post = |path: &str, more: &str| {
        format!("curl -s --json '{{\"model\": \"m\"{more}}}' 'https://chat.test/v1/{path}'\n")
    };
    let paths = whole.into_iter().chain(named.iter().chain(&amazon).map(String::as_str));
    let script: String =
        paths.map(|path| post(path, "")).chain(whole.map(|path| post(path, ", \"stream\": true"))).collect();
    for limit in ["", "limit tokens 1000000"] {
        let (records, _) = endings(&web, &format!("{MODEL}{limit}"), &script);
        assert_eq!(records.len(), 13);
        for record in records {
            let own = &record["unmapped"]["aee"];
            assert_eq!(own["tokens"], json!({ "input": 40, "output": 20, "cached": 25 }), "{record}");
            assert_eq!([&own["model"], &record["status_id"]], [&json!("m"), &json!(1)], "{record}");
        }
        assert!(!web.read("../log").contains("Hello"));
    }
}

#[test]
fn a_chat_stream_is_asked_for_its_usage_only_for_an_audit_and_the_client_sees_none() {
    let web = web!();
    let script = r#"curl -s --json '{"model": "m", "stream": true}' https://chat.test/v1/chat/completions"#;
    let unlogged = web.run(MODEL, script).ok();
    assert_eq!(Run::of(&mut web.shim(MODEL, &["--name", "box"], script)).started().ok(), unlogged);
    assert!(!web.take_text().contains("include_usage"));
    // The dropped event leaves a blank line, which is no event.
    assert_eq!(endings(&web, MODEL, script).1.ok().replace("\n\n\n", "\n\n"), unlogged);
    assert!(web.take_text().contains("include_usage"));

    // This provider refuses to be asked, and reports its usage anyway.
    let (records, run) = endings(&web, &MODEL.replace("/v1", "/mistral"), &script.replace("/v1", "/mistral"));
    run.shows("Hello there");
    let brief = |record: &Value| {
        json!([record["http_response"]["code"], record["unmapped"]["aee"]["tokens"]["output"]])
    };
    assert_eq!(Value::from_iter(records.iter().map(brief)), json!([[422, null], [200, 20]]));
}

#[test]
fn tool_calls_are_named_without_their_arguments_and_a_route_is_followed() {
    needs!(OCSF);
    let web = web!();
    let call = |name: &str| json!({ "type": "tool_use", "id": name, "name": name, "input": { "command": "confidential" } });
    let reply =
        json!({ "content": [{ "type": "text", "text": "confidential" }, call("Bash"), call(&web.token)] });
    web.write("../../net/www/storage.test/v1/messages", reply.to_string()).unwrap();
    let rules = format!("{MODEL}route model \"large\" to \"https://storage.test\" as \"small\" with key");
    let (records, run) =
        endings(&web, &rules, r#"curl -s --json '{"model": "large"}' https://chat.test/v1/messages"#);
    run.shows("confidential");
    let (record, log) = (about(&records, "model"), web.read("../log"));
    let own = &record["unmapped"]["aee"];
    assert_eq!(
        [&own["model"], &own["tool_calls"][0], &record["dst_endpoint"]["hostname"]],
        ["small", "Bash", "storage.test"]
    );
    assert_eq!((own["tool_calls"].as_array().unwrap().len(), &own["tokens"]), (2, &Value::Null));
    assert!(!log.contains("confidential") && !log.contains(&web.token), "{log}");
    assert_valid_ocsf(&web);
}

#[test]
fn each_order_names_who_gave_it() {
    let web = web!();
    let flags = [AUDIT, &["--name", "box"]].concat();
    let script = "curl -s https://echo.test/a; curl -s https://echo.test/b; sleep 60";
    let mut live = Live::start(&mut web.shim("ask http GET \"https://echo.test/*\"", &flags, script));
    web.waiting();
    let pid = web.host("echo $$; exec aee-shim approve box 1 > /dev/null");
    eventually("the second request", || web.waiting()["id"] == 2);
    web.host("for order in 'reject box 2' 'pause box' 'resume box' 'reload box' 'kill box'; do aee-shim $order; done");
    live.finish();
    let events = web.events("../log");
    let orders = Vec::from_iter(events.iter().filter(|event| event["unmapped"]["aee"]["by"].is_object()));
    let names = Value::from_iter(orders.iter().map(|event| event["activity_name"].clone()));
    assert_eq!(names, json!(["Approve", "Reject", "Pause", "Resume", "Reload", "Kill"]));
    let number = |text: &str| text.trim().parse::<u64>().unwrap();
    let expected = json!({
        "uid": number(&web.host("id -u")),
        "user": web.host("id -un").trim(),
        "pid": number(&pid),
        "program": web.root().join("bin/aee-shim"),
    });
    assert_eq!(orders[0]["unmapped"]["aee"]["by"], expected);
    assert!(orders.iter().all(|event| event["unmapped"]["aee"]["signature"].is_string()));
}
