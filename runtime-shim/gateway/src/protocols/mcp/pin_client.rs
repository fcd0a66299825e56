//! Takes the client's place under `aee-shim mcp --pin`, and asks the server for all its tools and prompts.
//!
//! It talks through the relay, which collects the definitions that the rules allow.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Lines, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use serde_json::{Value, json};

use crate::definitions::Pinning;

/// This is the last revision that starts with `initialize`.
const WITH_HANDSHAKE: &str = "2025-11-25";
const WITHOUT_HANDSHAKE: &str = "2026-07-28";
const METHOD_NOT_FOUND: i64 = -32601;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// A server has this long to end by itself, once its input has ended.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PAGES: usize = 1000;

struct Client {
    messages: Lines<BufReader<UnixStream>>,
    stream: UnixStream,
    last_id: u64,
}

/// Starts the client. Returns the streams from it and to it.
pub(super) fn start(pinning: Arc<Pinning>) -> io::Result<(File, File)> {
    let (stream, theirs) = UnixStream::pair()?;
    stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    let mut client = Client { messages: BufReader::new(stream.try_clone()?).lines(), stream, last_id: 0 };
    let ended = || io::Error::other("the server ended before it had listed its tools and prompts");
    pinning.set_failure(Some(ended()));
    std::thread::Builder::new().name("mcp-pin".into()).spawn(move || {
        match client.list_all() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            listed => pinning.set_failure(listed.err()),
        }
        // A client ends the server's input, and then sends a signal, which the shim passes on.
        drop(client);
        std::thread::sleep(EXIT_TIMEOUT);
        let _ = kill_process(getpid(), Signal::TERM);
    })?;
    let theirs = File::from(OwnedFd::from(theirs));
    Ok((theirs.try_clone()?, theirs))
}

impl Client {
    fn list_all(&mut self) -> io::Result<()> {
        // Some servers offer a tool only to a client that has the capability which it needs.
        let capabilities = json!({ "elicitation": {}, "roots": {}, "sampling": {} });
        let own = json!({ "name": "aee-shim", "version": env!("CARGO_PKG_VERSION") });
        let hello =
            json!({ "protocolVersion": WITH_HANDSHAKE, "capabilities": capabilities, "clientInfo": own });
        let greeting = self.call("initialize", hello)?;
        let usual = if greeting.get("result").is_some() {
            self.send(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }))?;
            json!({})
        } else {
            json!({ "_meta": {
                "io.modelcontextprotocol/protocolVersion": WITHOUT_HANDSHAKE,
                "io.modelcontextprotocol/clientCapabilities": capabilities,
                "io.modelcontextprotocol/clientInfo": own,
            } })
        };
        self.list("tools/list", usual.clone())?;
        match greeting.pointer("/result/capabilities") {
            Some(offered) if offered.get("prompts").is_none() => Ok(()),
            _ => self.list("prompts/list", usual),
        }
    }

    fn list(&mut self, method: &str, mut params: Value) -> io::Result<()> {
        for _ in 0..MAX_PAGES {
            let answer = self.call(method, params.clone())?;
            if let Some(error) =
                answer.get("error").filter(|error| error.get("code") != Some(&METHOD_NOT_FOUND.into()))
            {
                return Err(io::Error::other(format!("the server answered {method} with {error}")));
            }
            match (answer.pointer("/result/nextCursor"), params.as_object_mut()) {
                (Some(cursor @ Value::String(_)), Some(params)) => {
                    params.insert("cursor".to_owned(), cursor.clone())
                }
                _ => return Ok(()),
            };
        }
        Err(io::Error::other(format!("the server's answer to {method} has over {MAX_PAGES} pages")))
    }

    /// Returns the answer to a request. The server's own requests get an error meanwhile.
    fn call(&mut self, method: &str, params: Value) -> io::Result<Value> {
        self.last_id += 1;
        self.send(&json!({ "jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params }))?;
        loop {
            let line = self.messages.next().ok_or(io::ErrorKind::BrokenPipe)?;
            let line = line.map_err(|_| io::Error::other(format!("the server did not answer {method}")))?;
            let message: Value = serde_json::from_str(&line)?;
            match (message.get("id"), message.get("method")) {
                (Some(id), None) if *id == self.last_id => return Ok(message),
                (Some(id), Some(_)) => {
                    let error = json!({ "code": METHOD_NOT_FOUND, "message": "this client only lists" });
                    self.send(&json!({ "jsonrpc": "2.0", "id": id, "error": error }))?;
                }
                _ => {}
            }
        }
    }

    fn send(&mut self, message: &Value) -> io::Result<()> {
        self.stream.write_all(format!("{message}\n").as_bytes())
    }
}
