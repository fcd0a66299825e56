//! Checks and records each request to run something in the sandbox, and hands it to `commands`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aee_audit::ControlActivity;
use aee_confine::{Launch, Order, Task, TerminalRequest};
use aee_control::{CommandOptions, ControlCall, Reply, TerminalOptions};
use aee_plan::quote;

use super::Session;
use crate::commands::{Client, NewCommand};
use crate::prepare::NoLauncher;

/// Why nothing was started.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the sandbox is paused; to go on, run: aee-shim resume {0}")]
    Paused(String),
    #[error("no command can join this sandbox: {0}")]
    NoLauncher(#[from] NoLauncher),
    #[error("this request has no field {}", quote(.0))]
    UnknownField(String),
    #[error("`argv` names no program")]
    NoProgram,
    #[error("a path, an argument or a variable cannot have a NUL byte in it")]
    Nul,
    #[error("{} cannot be a variable's name", quote(.0))]
    VariableName(String),
    #[error("the policy has a `deny env` that covers {}", quote(.0))]
    DeniedVariable(String),
    #[error("a timeout is a number of seconds above 0")]
    Timeout,
    #[error("a terminal's `streams` takes `descriptors`, and a file is copied without a terminal")]
    Terminal,
    #[error("it could not be written to the audit log")]
    NotRecorded,
    #[error("cannot start a thread for it: {0}")]
    Thread(#[from] std::io::Error),
}

impl Session<'_> {
    /// Takes the launcher's first message, and tells whoever started the sandbox that it takes commands.
    pub(super) fn greet_launcher(&mut self) {
        if self.commands.greet_launcher()
            && let Some(stay) = &self.run.options.stay
        {
            (stay.announce)(Reply { ok: true, sandbox: self.status(None), ..Reply::default() });
            aee_sys::release_free_memory();
        }
    }

    /// Starts `task`, whose thread then has the caller's connection.
    pub(super) fn run_task(
        &mut self,
        call: &ControlCall,
        task: Task,
        options: &CommandOptions,
    ) -> Result<(), Refusal> {
        self.prepared.launcher?;
        if let Some(field) = options.unknown.keys().next() {
            return Err(Refusal::UnknownField(field.clone()));
        } else if self.limits.is_paused() {
            return Err(Refusal::Paused(self.run.name.to_owned()));
        }
        let seconds = |seconds| Duration::try_from_secs_f64(seconds).ok().filter(|time| !time.is_zero());
        let timeout = options.timeout.map(|given| seconds(given).ok_or(Refusal::Timeout)).transpose()?;
        let launch = self.describe_launch(task, options)?;
        let request = self.phrase(&launch);
        let message = format!("{request} was asked for over the control socket");
        if !self.record(ControlActivity::Exec, request.clone(), &message) {
            return Err(Refusal::NotRecorded);
        }
        if !self.run.audit.denials.is_empty() {
            self.order(&Order::ReportAgain);
        }
        let client = Client::new(call, options.descriptors);
        Ok(self
            .commands
            .start(NewCommand { launch, request, timeout, merges_output: options.merge_output }, client)?)
    }

    fn describe_launch(&self, task: Task, options: &CommandOptions) -> Result<Launch, Refusal> {
        let sandbox = &self.prepared.sandbox;
        let mut directory = sandbox.directory.clone();
        directory.extend(options.cwd.clone().map(OsString::from));
        let mut environment = sandbox.environment.clone();
        for (name, value) in options.env.iter().flatten() {
            if name.is_empty() || name.contains(['=', '\0']) {
                return Err(Refusal::VariableName(name.clone()));
            } else if self.policy.plan.env.denies(name) {
                return Err(Refusal::DeniedVariable(name.clone()));
            }
            environment.insert(name.into(), value.clone().into());
        }
        let words = match &task {
            Task::Program(words) => words.as_slice(),
            Task::ReadFile(path) | Task::WriteFile(path) => std::slice::from_ref(path),
        };
        let directory = directory.into_os_string();
        let has_nul = words
            .iter()
            .chain(environment.values())
            .chain([&directory])
            .any(|text| text.as_encoded_bytes().contains(&0));
        if words.is_empty() {
            return Err(Refusal::NoProgram);
        } else if has_nul {
            return Err(Refusal::Nul);
        }
        let terminal = |TerminalOptions { rows, columns, streams }| {
            let is_possible = matches!(task, Task::Program(_)) && (streams.is_none() || options.descriptors);
            let request = TerminalRequest { streams: streams.unwrap_or([true; 3]), rows, columns };
            is_possible.then_some(request).ok_or(Refusal::Terminal)
        };
        let terminal = options.terminal.map(terminal).transpose()?;
        let has_input = options.stdin || matches!(task, Task::WriteFile(_));
        Ok(Launch { task, directory, environment: environment.into_iter().collect(), has_input, terminal })
    }

    /// Returns the request as the log has it. A program's arguments are in the record of its start.
    fn phrase(&self, launch: &Launch) -> String {
        let spell = |path: &OsString| {
            self.prepared
                .view
                .places
                .spell(&PathBuf::from_iter(Path::new(&launch.directory).join(path).components()))
        };
        match &launch.task {
            Task::Program(words) => {
                format!(
                    "exec {}",
                    quote(&words.first().map(|name| name.to_string_lossy()).unwrap_or_default())
                )
            }
            Task::ReadFile(path) => format!("read {}", spell(path)),
            Task::WriteFile(path) => format!("write {}", spell(path)),
        }
    }
}
