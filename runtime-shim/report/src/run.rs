//! Gathers the basic facts of one run.

use serde::Serialize;

use crate::record::{Directories, Event, Record};

/// What is said of every run in a log, whether or not it is the chosen one.
#[derive(Clone, Default, Serialize)]
pub struct Run {
    pub id: String,
    pub sandbox: Option<String>,
    /// A sandbox that was started to take the commands of `exec` has none.
    pub command: Option<String>,
    pub workspace: Option<String>,
    pub traced: bool,
    /// The directories whose changes went to a layer.
    pub copy_on_write: Vec<String>,
    pub directories: Directories,
    /// The hash of the policy at the run's first record.
    pub policy_hash: Option<String>,
    pub first_time: u64,
    pub last_time: u64,
    pub has_launch: bool,
    pub exit_code: Option<i64>,
    /// The message of the exit's record, which names any limit that ended the run.
    pub exit_message: Option<String>,
    pub records: u64,
}

impl Run {
    pub(crate) fn add(&mut self, record: &Record) {
        self.records += 1;
        self.last_time = self.last_time.max(record.time);
        let event = record.event();
        if event == Event::Launch {
            self.workspace.clone_from(&record.aee().workspace);
            self.traced = record.aee().traced;
            self.copy_on_write.clone_from(&record.aee().copy_on_write);
            self.directories.clone_from(&record.aee().directories);
        }
        if event == Event::Exit {
            self.exit_code = record.exit_code;
            self.exit_message = Some(record.message.clone());
        }
        if matches!(event, Event::Launch | Event::Exit) && self.command.is_none() {
            self.command = Some(record.process.cmd_line.clone()).filter(|command| !command.is_empty());
        }
    }
}
