//! Fuzzes the gateway's handling of MCP and A2A messages.
//!
//! Whatever passes is read again as a lenient peer would read it, for whom the last of two equal keys counts.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aee_gateway::{Event, McpRelay, McpServer};
use serde_json::Value;

use crate::policies::places;
use crate::rig::{COMPILED, assert_evaluator_allows, post};
use crate::split_label;

/// An input must fit in a pipe's buffer, since it is written before anything reads it.
const MAX_BYTES: usize = 60 << 10;

/// Checks that only the `read_` tools can be called or listed, and that no server can ask for sampling.
pub fn mcp(input: &[u8]) {
    let Some((sender, lines)) = split_label(input).filter(|_| input.len() < MAX_BYTES) else { return };
    let is_read = |entry: &Value| entry["name"].as_str().is_some_and(|name| name.starts_with("read_"));
    let is_granted = |call: &Value| call["method"] != "tools/call" || is_read(&call["params"]);
    match sender {
        "client" => assert!(relayed(lines, b"").0.iter().all(is_granted)),
        "server" => {
            for message in relayed(b"", lines).1 {
                assert!(message["method"] != "sampling/createMessage");
                assert!(message["result"]["tools"].as_array().into_iter().flatten().all(is_read));
            }
        }
        _ if post("/mcp", "application/json", lines) => assert!(is_granted(&parse_leniently(lines))),
        _ => {}
    }
}

/// Checks that no request which cancels a task or sets a webhook passes.
pub fn a2a(input: &[u8]) {
    let Some((path, body)) = split_label(input).filter(|(path, _)| !path.contains(['\r', ' '])) else {
        return;
    };
    if post(&format!("/agent{path}"), "application/json", body) {
        let message = parse_leniently(body);
        let method = message["method"].as_str().unwrap_or_default().to_lowercase();
        assert!(!method.contains("cancel") && !method.contains("push"));
        for request in [&message, &message["params"]] {
            assert!(request["configuration"]["pushNotificationConfig"].is_null());
            assert!(request["configuration"]["taskPushNotificationConfig"].is_null());
        }
    }
}

fn parse_leniently(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap_or_default()
}

/// Runs the MCP relay, and returns the messages that reach the server and those that reach the client.
fn relayed(from_client: &[u8], from_server: &[u8]) -> (Vec<Value>, Vec<Value>) {
    let pipe = || {
        let (reader, writer) = std::io::pipe().unwrap();
        (File::from(OwnedFd::from(reader)), File::from(OwnedFd::from(writer)))
    };
    let [from_client, from_server] = [from_client, from_server].map(|bytes| {
        let (reader, mut writer) = pipe();
        writer.write_all(bytes).unwrap();
        reader
    });
    let (server, to_server) = pipe();
    let (client, to_client) = pipe();
    let record = |event: &Event<'_>| {
        if let Event::Message { request, rule: Some(_), refusal: None, .. } = event {
            assert_evaluator_allows(request);
        }
        true
    };
    let name = McpServer {
        labeller: None,
        name: "files".to_owned(),
        workspace: places().workspace,
        home: places().home,
        definitions: Arc::default(),
    };
    let streams = ((from_client, to_client), (from_server, to_server));
    McpRelay::start(name, &COMPILED.1.network, streams.0, streams.1, (Arc::new(record), Arc::default()))
        .unwrap();
    let messages = |mut stream: File| {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        text.split_terminator(['\n', '\r']).map(|line| serde_json::from_str(line).unwrap()).collect()
    };
    std::thread::scope(|scope| {
        let at_client = scope.spawn(|| messages(client));
        (messages(server), at_client.join().unwrap())
    })
}
