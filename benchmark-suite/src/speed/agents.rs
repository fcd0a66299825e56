//! Measures what MCP and model rules add to a tool call over stdio and to a streamed token.
//!
//! The mock servers and clients that `aee-bench load` runs for this are here too.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use aee_lab::User;
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

use super::Bench;
use super::inspection::command;
use super::tables::Tables;
use super::timing::time_in_turns;
use crate::worker::Worker;

const CALLS: u32 = 200;
const TOKENS: usize = 20;
const TOKEN_INTERVAL: Duration = Duration::from_millis(2);
const SITE: &str = "echo.test:8082";
const TOOL_RULE: &str = "allow mcp \"files\" tool \"read\"";

pub fn measure(bench: &Bench<'_>, tables: &mut Tables) -> io::Result<()> {
    let bench_program = bench.lab.root().join("bin/aee-bench");
    let runs = bench.runs;
    let condition = format!("{TOOL_RULE} when {{ args.path under \"./docs\" }}");
    let mut clients = Vec::new();
    for (name, rule, flags) in [
        ("no sandbox", "", &[][..]),
        ("filtered", TOOL_RULE, &[]),
        ("with a condition", &condition, &[]),
        ("with a condition and an audit log", &condition, &["--audit", "../audit"]),
    ] {
        let mut client = bench.command("aee-bench");
        client.args(["load", "calls"]);
        if !rule.is_empty() {
            let policy = bench.lab.home().join(format!("{}.aee", clients.len()));
            std::fs::write(&policy, format!("aee 1\nuse std.agent\nallow exec {bench_program:?}\n{rule}\n"))?;
            client.args(["aee-shim", "mcp", "--server", "files", "-p"]).arg(policy).args(flags).arg("--");
        }
        clients.push((name.to_owned(), Worker::start(client.arg(&bench_program).args(["load", "tools"]))?));
    }
    let calls = time_in_turns(clients, runs.div_ceil(3), |client| client.time("call"))?;
    tables.add("tool_calls", "One MCP tool call over stdio", calls)?;

    let Some(lab) = bench.lab_with_mock_hosts(User::Ordinary, "streaming")? else {
        return tables.skip(&["streamed_tokens"]);
    };
    let _server = Worker::start(lab.far_command("aee-bench").args(["load", "model", "0.0.0.0:8082"]))?;
    let rule = format!("allow model \"http://{SITE}/v1\" trusted");
    let counted = format!("{rule}\nlimit tokens 1000000000");
    let mut clients = Vec::new();
    for (name, rules) in
        [("no sandbox", None), ("under a model rule", Some(&rule)), ("with limit tokens", Some(&counted))]
    {
        let mut client = command(&lab, rules.map(String::as_str), &["aee-bench", "load", "tokens", SITE])?;
        clients.push((name.to_owned(), Worker::start(&mut client)?));
    }
    let tokens = time_in_turns(clients, runs.div_ceil(10), |client| client.time("stream"))?;
    tables.add("streamed_tokens", "A streamed token, from server to client", tokens)
}

/// Acts as an MCP server on the standard streams, which gives every request the same result.
pub fn serve_tools() -> io::Result<()> {
    for line in io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        let result = json!({ "content": [{ "type": "text", "text": "word ".repeat(200) }] });
        let answer = json!({ "jsonrpc": "2.0", "id": request.get("id"), "result": result });
        io::stdout().write_all(format!("{answer}\n").as_bytes())?;
    }
    Ok(())
}

/// Starts the MCP server that `words` names. For each line of input, makes `CALLS` tool calls, each with a
/// different path, and prints the mean nanoseconds of a call.
pub fn call_tools(words: &[String]) -> io::Result<()> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let server =
        Command::new(program).args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = server.stdin.zip(server.stdout).ok_or(io::ErrorKind::BrokenPipe)?;
    let mut answers = BufReader::new(output).lines();
    let mut id = 0;
    println!("ready");
    for _ in io::stdin().lines() {
        let started = Instant::now();
        for _ in 0..CALLS {
            id += 1;
            let params = json!({ "name": "read", "arguments": { "path": format!("docs/{id}.md") } });
            let request = json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params });
            input.write_all(format!("{request}\n").as_bytes())?;
            answers
                .next()
                .transpose()?
                .filter(|answer| answer.contains("word"))
                .ok_or(io::ErrorKind::InvalidData)?;
        }
        println!("{}", (started.elapsed() / CALLS).as_nanos());
    }
    Ok(())
}

/// Returns `CLOCK_MONOTONIC` in nanoseconds. Unlike an `Instant`, it can be sent to another process.
fn now() -> u128 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_nanos()
}

/// Acts as a streaming model API, in which each token is the time at which it was sent.
pub fn serve_model(address: SocketAddr) -> io::Result<()> {
    let listener = TcpListener::bind(address)?;
    println!("ready");
    for stream in listener.incoming() {
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        BufReader::new(&stream).skip_until(b'}')?;
        stream
            .write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")?;
        for _ in 0..TOKENS {
            std::thread::sleep(TOKEN_INTERVAL);
            let event = json!({ "type": "response.output_text.delta", "delta": format!("@{}@", now()) });
            stream.write_all(format!("data: {event}\n\n").as_bytes())?;
        }
        let end = json!({ "type": "response.completed", "response": { "usage": { "input_tokens": 1, "output_tokens": TOKENS } } });
        stream.write_all(format!("data: {end}\n\n").as_bytes())?;
    }
    Ok(())
}

/// For each line of input, reads one stream from `serve_model` and prints its tokens' median delay in
/// nanoseconds.
pub fn time_tokens(host: &str) -> io::Result<()> {
    const BODY: &str = r#"{"model": "any", "stream": true}"#;
    let head = format!(
        "POST /v1/responses HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Type: application/json"
    );
    println!("ready");
    for _ in io::stdin().lines() {
        let mut stream = TcpStream::connect(host)?;
        stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{BODY}", BODY.len()).as_bytes())?;
        let age = |line: String| Some(now() - line.split('@').nth(1)?.parse::<u128>().ok()?);
        let mut ages: Vec<_> = BufReader::new(stream).lines().map_while(Result::ok).filter_map(age).collect();
        ages.sort_unstable();
        println!(
            "{}",
            ages.get(TOKENS / 2).filter(|_| ages.len() == TOKENS).ok_or(io::ErrorKind::InvalidData)?
        );
    }
    Ok(())
}
