//! Collects the programs that ran, and which started which.
//!
//! A program's parent is looked up when its own record is read. So a parent always comes before its
//! children, and no log can make a cycle.

use std::collections::HashMap;

use serde::Serialize;

use crate::record::{Process, ProcessReference, Record};
use crate::words::{clip, duration};

const SHELLS: [&str; 7] = ["ash", "bash", "dash", "fish", "ksh", "sh", "zsh"];
/// This much is kept of what comes before a script's `eval`.
const PREAMBLE_CHARS: usize = 20;

#[derive(Serialize)]
pub struct Program {
    pub pid: Option<i64>,
    /// The parent's index in the list of programs, which is lower than this one's.
    pub parent: Option<usize>,
    pub name: String,
    pub path: String,
    pub command: String,
    pub start_time: u64,
    pub end_time: Option<u64>,
    pub exit_code: Option<i64>,
    /// Its process went on to run another program, which is listed as its child.
    pub replaced: bool,
}

impl Program {
    pub fn has_failed(&self) -> bool {
        self.exit_code.is_some_and(|code| code != 0)
    }

    /// Says how it ended, and after how long.
    pub fn outcome(&self) -> String {
        let took = self.end_time.map(|end| format!(", {}", duration(end.saturating_sub(self.start_time))));
        match (self.exit_code, took) {
            (Some(code), took) => format!("exit {code}{}", took.unwrap_or_default()),
            (None, Some(took)) => format!("ended{took}"),
            (None, None) if self.replaced => "replaced by exec".into(),
            (None, None) => "no exit recorded".into(),
        }
    }
}

#[derive(Default)]
pub struct Processes {
    pub programs: Vec<Program>,
    /// The number of programs that name a parent which has no earlier record.
    pub orphans: u64,
    by_uid: HashMap<String, usize>,
}

impl Processes {
    /// Returns whether a command itself started the program.
    pub fn start(&mut self, Record { process, time, .. }: &Record) -> bool {
        let named = process.parent_process.as_ref().filter(|parent| parent.uid.is_some());
        let parent = named.and_then(|parent| self.find(parent));
        self.orphans += u64::from(named.is_some() && parent.is_none());
        if let Some(parent) = parent.and_then(|parent| self.programs.get_mut(parent)) {
            parent.replaced |= parent.pid.is_some() && parent.pid == process.pid;
        }
        if let Some(uid) = &process.uid {
            self.by_uid.insert(uid.clone(), self.programs.len());
        }
        self.programs.push(Program {
            pid: process.pid,
            parent,
            name: process.name.clone(),
            path: process.file.path.clone(),
            command: command_of(process).to_owned(),
            start_time: *time,
            end_time: None,
            exit_code: None,
            replaced: false,
        });
        parent.and_then(|parent| self.programs.get(parent)).is_some_and(|parent| parent.parent.is_none())
    }

    pub fn end(&mut self, record: &Record) {
        let index = record.process.uid.as_ref().and_then(|uid| self.by_uid.get(uid));
        if let Some(program) = index.and_then(|index| self.programs.get_mut(*index)) {
            program.end_time = Some(record.time);
            program.exit_code = record.exit_code;
        }
    }

    pub fn find(&self, process: &ProcessReference) -> Option<usize> {
        self.by_uid.get(process.uid.as_ref()?).copied()
    }
}

pub fn command_of(process: &Process) -> &str {
    if process.cmd_line.is_empty() { &process.name } else { &process.cmd_line }
}

/// Returns whether a command line is a shell's with `-c`, which is how an agent runs what its model asks for.
pub fn is_shell_command(command: &str) -> bool {
    let mut words = command.split(' ');
    let program = words.next().and_then(|path| path.rsplit('/').next());
    program.is_some_and(|name| SHELLS.contains(&name))
        && words
            .take_while(|word| word.starts_with('-'))
            .any(|word| !word.starts_with("--") && word.contains('c'))
}

/// Clips a command line. Agents put a long preamble before an `eval` of the model's command, so that is left out first.
pub fn abridge(command: &str, most: usize) -> String {
    let is_long = command.chars().nth(most).is_some();
    match command.rsplit_once(" eval ").filter(|_| is_long && is_shell_command(command)) {
        Some((preamble, rest)) => {
            let start = String::from_iter(preamble.chars().take(PREAMBLE_CHARS));
            clip(&format!("{start}… eval {}", rest.replace(r"'\''", "'")), most)
        }
        None => clip(command, most),
    }
}
