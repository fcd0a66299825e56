//! Implements `ps`, `top`, and the commands that give a running sandbox an order over its control socket.

use std::io::{self, IsTerminal};
use std::time::Duration;

use aee_cli::Format;
use aee_control::{
    Client, Directory, Port, Reply, Request, STATUS_TIMEOUT, SandboxState, Status, Usage, amount,
};
use aee_layers::Store;
use aee_output::SafeJson;
use aee_output::say;
use aee_plan::printable;
use aee_supervisor::home;
use serde_json::json;

use crate::arguments::NameArgs;
use crate::{conclude, report, show_diagnostics};

const ORDER_TIMEOUT: Duration = Duration::from_secs(10);
/// An order that compiles a policy or copies files may take this long.
pub const WORK_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_COMMAND_CHARS: usize = 60;

/// An order that the supervisor of the sandbox `name` did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("{name}: {reason}")]
struct OrderRefused<'a> {
    name: &'a str,
    reason: String,
}

/// Sends `request` to the named sandbox, prints the reply, and returns the exit status.
pub fn order(NameArgs { name, format }: &NameArgs, request: Request) -> u8 {
    let ask = || {
        let mut client = Client::connect(&Directory::open(&home())?, name)?;
        let reply = client.ask(
            &request,
            match request {
                Request::Pause | Request::Resume | Request::Kill | Request::Reject { .. } => ORDER_TIMEOUT,
                _ => WORK_TIMEOUT,
            },
        )?;
        if request == Request::Kill && !client.has_ended(ORDER_TIMEOUT) {
            say(format!("the processes of {name} were killed, and its shim is still clearing up"));
        }
        Ok::<_, io::Error>(reply)
    };
    match ask() {
        Ok(reply) if *format == Format::Json => report(*format, "", SafeJson::line(&reply), reply.ok),
        Ok(Reply { message, error, diagnostics, .. }) => {
            show_diagnostics(&diagnostics);
            match message {
                Some(done) => conclude(*format, Ok::<_, OrderRefused>(format!("{name}: {done}"))),
                None => conclude(*format, Err(OrderRefused { name, reason: error.unwrap_or_default() })),
            }
        }
        Err(error) => conclude(*format, Err(error)),
    }
}

/// Asks a sandbox for its status. Returns `None` if it is not running.
pub fn status(directory: &Directory, name: &str) -> Option<Status> {
    aee_control::status(directory, name, STATUS_TIMEOUT)
}

/// Shows the screen of `top`. Without a terminal, or for JSON, it prints what `ps` does.
pub fn top(format: Format) -> u8 {
    if format == Format::Json || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return ps(format);
    }
    match Directory::open(&home()).and_then(aee_top::run) {
        Ok(()) => 0,
        Err(error) => conclude(format, Err(error)),
    }
}

pub fn ps(format: Format) -> u8 {
    let directory = match Directory::open(&home()) {
        Ok(directory) => directory,
        Err(error) => return conclude(format, Err(error)),
    };
    let names = directory.names();
    let running: Vec<_> = std::thread::scope(|scope| {
        let asking: Vec<_> = names.iter().map(|name| scope.spawn(|| status(&directory, name))).collect();
        asking.into_iter().filter_map(|thread| thread.join().ok().flatten()).collect()
    });
    let mut layers = Vec::new();
    for (name, head) in Store::new(&home()).list() {
        match head {
            Ok(head) if head.is_empty() => {}
            Ok(head) => layers.push((
                name,
                head.workspace.to_string_lossy().into_owned(),
                Vec::from_iter(head.snapshots.into_keys()),
            )),
            Err(error) => say(error.to_string()),
        }
    }
    let width = running.iter().map(|status| status.name.len()).max().unwrap_or(0).max("NAME".len());
    let mut lines = vec![format!("{:width$}  {:7}  {:>7}  {:>8}  COMMAND", "NAME", "STATE", "PID", "UP")];
    for status in &running {
        describe(status, width, &mut lines);
    }
    let kept = layers.iter().map(|(name, workspace, snapshots)| json!({ "name": name, "workspace": workspace, "snapshots": snapshots }));
    if !layers.is_empty() {
        say(format!(
            "copy-on-write layers: {}",
            Vec::from_iter(layers.iter().map(|(name, ..)| name.as_str())).join(", ")
        ));
    }
    let human: String = lines.iter().map(|line| printable(line.trim_end()) + "\n").collect();
    report(
        format,
        human,
        SafeJson::line(&json!({ "ok": true, "sandboxes": running, "layers": Vec::from_iter(kept) })),
        true,
    )
}

/// Adds a sandbox's lines to the table of `ps`. `width` is that of the column of names.
fn describe(status: &Status, width: usize, lines: &mut Vec<String>) {
    let Status { name, pid, seconds, .. } = status;
    let state = match status.state {
        SandboxState::Running => "running",
        SandboxState::Paused => "paused",
        SandboxState::Silent => return lines.push(format!("{name:width$}  silent, as after Ctrl-Z")),
    };
    let mut command = match status.command.as_slice() {
        [] => format!("(commands running: {})", status.commands),
        words => words.join(" "),
    };
    if let Some((end, _)) = command.char_indices().nth(MAX_COMMAND_CHARS) {
        command.replace_range(end.., " ...");
    }
    lines.push(format!("{name:width$}  {state:7}  {pid:>7}  {:>8}  {command}", amount("time", *seconds)));
    for Usage { resource, limit, used, cached_percent, rule } in &status.limits {
        let used = used.map_or_else(|| "?".to_owned(), |used| amount(resource, used));
        let cached = cached_percent.map(|percent| format!(", cached {percent}%")).unwrap_or_default();
        lines.push(format!("  {resource}: {used} of {}{cached} ({rule})", amount(resource, *limit)));
    }
    lines.extend(status.ports.iter().map(|port| format!("  {}", describe_port(port))));
    lines.extend(status.labels.iter().map(|label| format!("  {label}")));
    for waiting in &status.waiting {
        let id = waiting.id;
        let left = amount("time", waiting.seconds_left);
        lines.push(format!(
            "  waiting {id}: {} ({}, {left} left) {}",
            waiting.request, waiting.rule, waiting.detail
        ));
    }
}

pub fn describe_port(Port { inside, host }: &Port) -> String {
    format!("listen {inside}: at localhost:{host}")
}
