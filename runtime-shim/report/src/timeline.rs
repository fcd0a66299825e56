//! Words a run's records as the lines of its timeline.

use std::collections::HashMap;

use serde::Serialize;

use crate::areas::shorten;
use crate::models::model_of;
use crate::network::status;
use crate::processes::{abridge, command_of, is_shell_command};
use crate::record::{Answer, Event, FileEvent, OrderKind, Record};
use crate::run::Run;
use crate::tally::Tally;
use crate::words::{by, clip, ref_update, tokens};

const MAX_TEXT_CHARS: usize = 400;
const MAX_TOOLS_NAMED: usize = 5;
const MAX_REFS_NAMED: usize = 3;
/// A script's name follows its interpreter and that one's option.
const WORDS_THAT_NAME_A_PROGRAM: usize = 3;
const FIRST_ERROR_STATUS: u16 = 400;

/// The kinds of line. A timeline that must be folded keeps the earlier kinds longest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MomentKind {
    Run,
    Push,
    Approval,
    Order,
    Snapshot,
    Denial,
    /// A command or a copy of a file that was asked for over the control socket.
    Exec,
    Model,
    /// A shell with `-c` that the command itself started.
    Shell,
    /// Another program that the command itself started.
    TopProgram,
    Program,
    Failure,
    File,
    Request,
    Connection,
    RepeatedDenial,
    Unknown,
}

impl MomentKind {
    /// Returns whether a run has so many of these that they are shown only if there is room for all.
    pub fn is_routine(self) -> bool {
        self >= Self::Program
    }

    pub fn is_program(self) -> bool {
        matches!(self, Self::Shell | Self::TopProgram | Self::Program)
    }

    /// Returns the label of a line, and the noun by which folded lines are counted.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Run => ("run", "start or end"),
            Self::Push => ("pushed", "push request"),
            Self::Approval => ("approval", "approval event"),
            Self::Order => ("order", "order"),
            Self::Snapshot => ("snapshot", "snapshot order"),
            Self::Denial => ("denied", "denial"),
            Self::Exec => ("exec", "command"),
            Self::Model => ("model", "model turn"),
            Self::Shell | Self::TopProgram | Self::Program => ("program", "program"),
            Self::Failure => ("failed", "failure"),
            Self::File => ("file", "file event"),
            Self::Request => ("request", "request"),
            Self::Connection => ("connect", "connection"),
            Self::RepeatedDenial => ("denied", "repeated denial"),
            Self::Unknown => ("other", "other record"),
        }
    }
}

#[derive(Serialize)]
pub struct Moment {
    pub time: u64,
    pub kind: MomentKind,
    pub text: String,
}

#[derive(Default)]
pub struct Timeline {
    /// A line is `None` once a later one has taken its place.
    moments: Vec<Option<Moment>>,
    /// The lines of the requests that have no response yet, by method and URL.
    unanswered: HashMap<String, Vec<usize>>,
    /// The lines of the `exec` orders whose programs have not started, by the program's name.
    unstarted: HashMap<String, Vec<usize>>,
}

impl Timeline {
    /// Adds a record's line. A request and its response share one, unless it failed, and so do an `exec` and
    /// its program. `is_notable` marks the first of equal denials, and a program that the command itself started.
    pub fn add(&mut self, record: &Record, event: Event, is_notable: bool, run: &Run) {
        let Some(mut moment) = Moment::of(record, event, is_notable, run) else { return };
        if event == Event::Order(OrderKind::Exec)
            && !record.is_denied()
            && let Some(program) = record.aee().request.strip_prefix("exec ")
        {
            self.unstarted.entry(program_name(program).to_owned()).or_default().push(self.moments.len());
        }
        if event == Event::ProgramStart && self.remove_order_for(record) {
            moment.kind = MomentKind::Exec;
        }
        if event == Event::Request {
            self.unanswered.entry(record.request_line()).or_default().push(self.moments.len());
        }
        if event == Event::Response
            && let Some(index) = self.unanswered.get_mut(&record.request_line()).and_then(Vec::pop)
            && let Some(request) = self.moments.get_mut(index)
        {
            if moment.kind == MomentKind::Request {
                return;
            }
            if moment.kind != MomentKind::Failure {
                *request = None;
            }
        }
        self.moments.push(Some(moment));
    }

    /// Removes the line of the `exec` that asked for this program, and returns whether there was one.
    fn remove_order_for(&mut self, Record { process, .. }: &Record) -> bool {
        let has_parent = process.parent_process.as_ref().is_some_and(|parent| parent.uid.is_some());
        let mut words = process.cmd_line.split(' ').take(WORDS_THAT_NAME_A_PROGRAM).filter(|_| !has_parent);
        let index = words.find_map(|word| self.unstarted.get_mut(program_name(word))?.pop());
        index.and_then(|index| self.moments.get_mut(index)?.take()).is_some()
    }

    /// Returns the lines by time. Programs and files are written after the event, so the log's order differs.
    pub fn finish(self) -> Vec<Moment> {
        let mut moments = Vec::from_iter(self.moments.into_iter().flatten());
        moments.sort_by_key(|moment| moment.time);
        moments
    }
}

impl Moment {
    /// Returns `None` for a record that would add nothing to an earlier line.
    fn of(record: &Record, event: Event, is_notable: bool, run: &Run) -> Option<Self> {
        let aee = record.aee();
        let (request, message) = (&aee.request, &record.message);
        let caller = || aee.by.as_ref().map(|caller| format!(", {}", by(caller))).unwrap_or_default();
        let (kind, text) = match event {
            Event::Launch if record.process.cmd_line.is_empty() => (MomentKind::Run, message.clone()),
            Event::Launch => (MomentKind::Run, format!("launched {}", record.process.cmd_line)),
            Event::Exit => {
                let status = record.exit_code.map(|code| format!(" with status {code}"));
                (MomentKind::Run, format!("{message}{}", status.unwrap_or_default()))
            }
            Event::ProgramStart => {
                let command = command_of(&record.process);
                let kind = match is_notable {
                    true if is_shell_command(command) => MomentKind::Shell,
                    true => MomentKind::TopProgram,
                    false => MomentKind::Program,
                };
                (kind, abridge(command, MAX_TEXT_CHARS))
            }
            Event::ProgramEnd => {
                let code = record.exit_code.filter(|code| *code != 0)?;
                (MomentKind::Failure, format!("{} exited with status {code}", record.process.name))
            }
            Event::File(change) => {
                (MomentKind::File, describe_file(record, change, run.workspace.as_deref()))
            }
            Event::Connection => (MomentKind::Connection, record.dst_endpoint.address()),
            Event::InboundConnection => {
                (MomentKind::Connection, format!("inbound, to {}", record.dst_endpoint.address()))
            }
            Event::ConnectionEnd => return None,
            Event::Request | Event::McpRequest | Event::Signature => (MomentKind::Request, request.clone()),
            Event::NewDefinition => (MomentKind::Request, format!("{request} has appeared")),
            Event::Label => (MomentKind::Order, message.clone()),
            Event::Response => describe_response(record),
            Event::Denial => {
                let kind = if is_notable { MomentKind::Denial } else { MomentKind::RepeatedDenial };
                (kind, format!("{request} by {}", aee.rule))
            }
            Event::Ask => (MomentKind::Approval, format!("{request} waits, by {}", aee.rule)),
            Event::Answer(Answer::Withdrawn) => (MomentKind::Approval, format!("{request} was withdrawn")),
            Event::Answer(_) => (MomentKind::Approval, format!("{message}{}", caller())),
            Event::Order(OrderKind::Exec) if !record.is_denied() => {
                (MomentKind::Exec, format!("{request} was asked for{}", caller()))
            }
            Event::Order(order) => {
                let kind = match order {
                    OrderKind::Exec => MomentKind::Exec,
                    OrderKind::Snapshot | OrderKind::Rollback | OrderKind::Fork => MomentKind::Snapshot,
                    OrderKind::Steering | OrderKind::Interruption => MomentKind::Order,
                };
                (kind, format!("{message}{}", caller()))
            }
            Event::Unknown => (MomentKind::Unknown, message.clone()),
        };
        Some(Self { time: record.time, kind, text: clip(&text, MAX_TEXT_CHARS) })
    }
}

/// Returns the last name of a path, which may be in quotes.
fn program_name(path: &str) -> &str {
    path.trim_matches(['"', '\'']).rsplit('/').next().unwrap_or(path)
}

fn describe_file(record: &Record, change: FileEvent, workspace: Option<&str>) -> String {
    let path = shorten(workspace, &record.file.path);
    match change {
        FileEvent::Create => format!("created {path}"),
        FileEvent::Update => format!("changed {path}"),
        FileEvent::Delete => format!("deleted {path}"),
        FileEvent::Rename => format!("renamed {path} to {}", shorten(workspace, &record.file_result.path)),
    }
}

fn describe_response(record: &Record) -> (MomentKind, String) {
    let aee = record.aee();
    if !aee.pushed.is_empty() {
        let mut refs = Vec::from_iter(aee.pushed.iter().take(MAX_REFS_NAMED).map(ref_update));
        if aee.pushed.len() > MAX_REFS_NAMED {
            refs.push(format!("and {} more", aee.pushed.len() - MAX_REFS_NAMED));
        }
        let text = format!("{} to {}: {}", refs.join(", "), record.dst_endpoint.address(), status(record));
        return (MomentKind::Push, text);
    }
    let Some(model) = model_of(record) else {
        let has_succeeded = record.http_response.code.is_some_and(|code| code < FIRST_ERROR_STATUS);
        let kind = if has_succeeded { MomentKind::Request } else { MomentKind::Failure };
        return (kind, format!("{} for {}", status(record), record.request_line()));
    };
    let mut tools = Tally::default();
    for tool in &aee.tool_calls {
        tools.add(tool);
    }
    let did = match record.http_response.code {
        Some(code @ FIRST_ERROR_STATUS..) => format!("failed with {code}"),
        None => "gave no reply".to_owned(),
        _ if tools.is_empty() => "replied".to_owned(),
        _ => format!("asked for {}", tools.describe(MAX_TOOLS_NAMED)),
    };
    let used = aee.tokens.map(|used| format!("; tokens {}", tokens(used))).unwrap_or_default();
    (MomentKind::Model, format!("{model} {did}{used}"))
}
