//! Builds the records of the programs that a sandbox starts and the files that it changes.
//!
//! These are written after the event, so nothing is refused for their sake. A build makes thousands a second,
//! so they serialise structs and build no `Value`.

use std::collections::HashMap;

use aee_plan::quote;
use serde::Serialize;

use crate::budget::BudgetKind;
use crate::command_line::{command_line, withhold_values};
use crate::decision::Decision;
use crate::log::{ExtraFields, Log};
use crate::ocsf::{Action, EventType, FileActivity, FileType, UNKNOWN_TYPE};

/// The `unmapped.aee.kind` that tells a program's records from those of the run's own launch and exit.
const PROGRAM_KIND: &str = "program";
/// A record's message repeats this many characters of the command line.
const MESSAGE_CHARS: usize = 200;
/// This ends a command line that was cut.
const ELLIPSIS: &str = "…";

/// Names one start of a program. The process ID is the one that the sandbox sees.
#[derive(Clone, Copy, Serialize)]
pub struct ProgramRef {
    pub pid: u32,
    #[serde(serialize_with = "as_string")]
    pub uid: u64,
}

pub struct ProgramStart<'a> {
    pub program: ProgramRef,
    pub parent: Option<ProgramRef>,
    /// The executable.
    pub path: &'a str,
    /// The arguments, with any credentials still in them.
    pub words: &'a [String],
    /// The command line goes on after `words`.
    pub is_cut: bool,
}

pub struct ChangedFile<'a> {
    pub actor: Option<ProgramRef>,
    pub activity: FileActivity,
    pub path: &'a str,
    /// The path that a renamed file has now.
    pub new_path: Option<&'a str>,
    pub kind: FileType,
}

/// Writes one run's programs and changes of files. Each `time` is in milliseconds since 1970.
pub struct ActivityLog<'a> {
    log: &'a Log,
    /// The values of the run's secrets, which no record may hold.
    pub secrets: Vec<String>,
    /// The `uid` and the name of each running program whose start was recorded, by process ID.
    running: HashMap<u32, (u64, String)>,
    user: User,
    device: Device,
}

impl<'a> ActivityLog<'a> {
    pub fn new(log: &'a Log) -> Self {
        let user = User { uid: rustix::process::geteuid().as_raw().to_string() };
        let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let device = Device { type_id: UNKNOWN_TYPE, hostname };
        Self { log, secrets: Vec::new(), running: HashMap::new(), user, device }
    }

    pub fn program_started(&mut self, time: u64, start: &ProgramStart<'_>) {
        let &ProgramStart { program, parent, path, words, is_cut } = start;
        self.running.remove(&program.pid);
        if !self.log.admit(BudgetKind::Programs) {
            return;
        }
        let mut line = command_line(words, &self.secrets);
        if is_cut {
            line.extend([" ", ELLIPSIS]);
        }
        let message = match line.char_indices().nth(MESSAGE_CHARS).and_then(|(end, _)| line.get(..end)) {
            Some(start) => format!("started: {start}{ELLIPSIS}"),
            None => format!("started: {line}"),
        };
        let path = withhold_values(path, &self.secrets);
        let file = File::new(&path, FileType::Regular);
        let name = file.name;
        let process =
            Process { program, name, cmd_line: Some(&line), file: Some(file), parent_process: parent };
        self.write_program(EventType::LAUNCH, time, &message, process, None);
        self.running.insert(program.pid, (program.uid, name.to_owned()));
    }

    /// The end is recorded if the start was, whatever is left of the budget.
    pub fn program_ended(&mut self, time: u64, pid: u32, status: u8) {
        let Some((uid, name)) = self.running.remove(&pid) else { return self.count_omitted(1) };
        let program = ProgramRef { pid, uid };
        let process = Process { program, name: &name, cmd_line: None, file: None, parent_process: None };
        self.write_program(EventType::TERMINATE, time, "ended", process, Some(status));
    }

    pub fn file_changed(&self, time: u64, changed: &ChangedFile<'_>) {
        let &ChangedFile { actor, activity, path, new_path, kind } = changed;
        if !self.log.admit(BudgetKind::Files) {
            return;
        }
        let path = withhold_values(path, &self.secrets);
        let new_path = new_path.map(|path| withhold_values(path, &self.secrets));
        let quoted = quote(&path);
        let destination = new_path.as_ref().map(|path| format!(" to {}", quote(path))).unwrap_or_default();
        let message = format!("{} {quoted}{destination}", activity.past_tense());
        let decision = Decision {
            action: Action::Observed,
            request: format!("write {quoted}"),
            rule: None,
            message: &message,
        };
        let fields = FileFields {
            actor: Actor { process: actor, user: &self.user },
            device: &self.device,
            file: File::new(&path, kind),
            file_result: new_path.as_ref().map(|path| File::new(path, kind)),
        };
        let extra =
            ExtraFields { time: Some(time), budget: Some(BudgetKind::Files), ..ExtraFields::default() };
        self.log.write(EventType::of_file(activity), &decision, &fields, extra);
    }

    /// Counts events that never reached the supervisor, in the next record's `omitted`.
    pub fn count_omitted(&self, count: u64) {
        self.log.count_omitted(count);
    }

    fn write_program(
        &self,
        event: EventType,
        time: u64,
        message: &str,
        process: Process<'_>,
        exit_code: Option<u8>,
    ) {
        let request = format!("exec {}", quote(process.name));
        let decision = Decision { action: Action::Observed, request, rule: None, message };
        let actor = Actor { process: process.parent_process, user: &self.user };
        let extra = ExtraFields {
            kind: Some(PROGRAM_KIND),
            time: Some(time),
            budget: Some(BudgetKind::Programs),
            ..ExtraFields::default()
        };
        self.log.write(
            event,
            &decision,
            &ProcessFields { actor, device: &self.device, process, exit_code },
            extra,
        );
    }
}

fn as_string<S: serde::Serializer>(number: &u64, out: S) -> Result<S::Ok, S::Error> {
    out.collect_str(number)
}

#[derive(Serialize)]
struct ProcessFields<'a> {
    actor: Actor<'a>,
    device: &'a Device,
    process: Process<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    exit_code: Option<u8>,
}

#[derive(Serialize)]
struct FileFields<'a> {
    actor: Actor<'a>,
    device: &'a Device,
    file: File<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file_result: Option<File<'a>>,
}

#[derive(Serialize)]
struct Process<'a> {
    #[serde(flatten)]
    program: ProgramRef,
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    cmd_line: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<File<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_process: Option<ProgramRef>,
}

#[derive(Serialize)]
struct File<'a> {
    name: &'a str,
    path: &'a str,
    type_id: u8,
}

impl<'a> File<'a> {
    fn new(path: &'a str, kind: FileType) -> Self {
        Self { name: path.rsplit('/').next().unwrap_or(path), path, type_id: kind as u8 }
    }
}

#[derive(Serialize)]
struct Actor<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<ProgramRef>,
    user: &'a User,
}

#[derive(Serialize)]
struct User {
    uid: String,
}

#[derive(Serialize)]
struct Device {
    type_id: u8,
    hostname: String,
}
