//! Builds a sandbox as far as the moment before the command starts. `run` and `doctor` share it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aee_confine::{Context, Ending, Handle, Report, Sandbox, Terminal};
use aee_layout::{Controls, Guard, Places, View};
use rustix::fs::FileType;
use rustix::process::{Signal, WaitOptions, kill_process, waitpid};

use crate::holding::Host;
use crate::network::Endpoints;
use crate::{Error, Options};

pub struct Prepared {
    pub sandbox: Sandbox,
    pub host: Host,
    pub endpoints: Endpoints,
    pub guard: Guard,
    pub view: View,
    pub notices: Vec<String>,
}

pub fn home() -> PathBuf {
    std::env::home_dir().filter(|home| home.is_absolute()).unwrap_or_else(|| "/nonexistent".into())
}

pub fn workspace(given: Option<&Path>) -> Result<PathBuf, Error> {
    let path = given.unwrap_or(Path::new("."));
    let refused = |reason: &dyn std::fmt::Display| {
        Error::Refused(format!("cannot use {} as the workspace: {reason}", path.display()))
    };
    let real = path.canonicalize().map_err(|error| refused(&error))?;
    if !real.is_dir() {
        return Err(refused(&"it is not a directory"));
    }
    if given.is_none() && aee_layout::resolve(&home()).path.starts_with(&real) {
        return Err(Error::Refused(format!(
            "the current directory, {}, holds your whole home, so it is not taken as the workspace; \
             change to a project's directory, or name one with --workspace DIR",
            real.display()
        )));
    }
    Ok(real)
}

pub fn prepare(options: &Options, workspace: PathBuf, terminal: Option<Terminal>) -> Result<Prepared, Error> {
    let is_directory =
        |fd| rustix::fs::fstat(fd).is_ok_and(|found| FileType::from_raw_mode(found.st_mode).is_dir());
    if [std::io::stdin().as_fd(), std::io::stdout().as_fd(), std::io::stderr().as_fd()]
        .into_iter()
        .any(is_directory)
    {
        return Err(Error::Refused(
            "a standard stream is a directory, which would lead out of the sandbox; redirect it from a file"
                .to_owned(),
        ));
    }
    let (plan, landlock_abi) = (&options.plan, aee_sys::landlock_abi().unwrap_or(0));
    let directory = std::env::current_dir()
        .ok()
        .filter(|here| here.starts_with(&workspace))
        .unwrap_or_else(|| workspace.clone());
    let log =
        options.audit.as_deref().filter(|log| log.is_file()).and_then(|log| std::path::absolute(log).ok());
    let controls = Controls { read_only: options.controls.clone(), hidden: log.into_iter().collect() };

    let mut environment: BTreeMap<OsString, OsString> = plan.env.apply(std::env::vars_os());
    let here = std::env::var_os("PWD").map(PathBuf::from).unwrap_or_default();
    let as_typed = Some(here.join(options.workspace.as_deref().unwrap_or(Path::new(""))))
        .filter(|path| path.is_absolute());
    let files = aee_layout::resolve_files(
        &plan.files,
        Places { as_typed, ..Places::new(workspace, home()) },
        &controls,
        landlock_abi,
        &mut environment,
    )?;
    let mut host = Host { landlock_abi, lacking: Vec::new(), unenforced: files.unenforced };
    let endpoints = Endpoints::listen(&plan.network, &mut host.unenforced);
    let sandbox = Sandbox {
        steps: files.steps,
        pins: files.pins,
        landlock_abi,
        filter: plan.seccomp.program.clone(),
        host_loopback: plan.network.host_loopback(),
        terminal,
        time_limit: plan.time_limit().map(|(milliseconds, _)| Duration::from_millis(milliseconds)),
        directory,
        command: options.command.clone(),
        environment,
    };
    Ok(Prepared { sandbox, host, endpoints, guard: files.guard, view: files.view, notices: files.notices })
}

/// Takes init's reports until it is ready. Returns the master side of the sandbox's terminal.
pub fn await_ready(
    handle: &Handle,
    host: &mut Host,
    endpoints: &mut Endpoints,
) -> Result<Option<OwnedFd>, Error> {
    loop {
        match handle.control.receive().step("hear from the sandbox's init")? {
            (Report::Ready, mut descriptors) => return Ok(descriptors.pop()),
            (Report::Gateway(kinds), descriptors) => endpoints.adopt(kinds.into_iter().zip(descriptors)),
            (Report::Lacking(part, failure), _) => host.lacking.push((part, failure)),
            (Report::Ended(Ending::SetupFailed(failure)), _) => return Err(failure.into()),
            (other, _) => {
                return Err(Error::Refused(format!(
                    "the sandbox's init reported {other:?} before it was ready"
                )));
            }
        }
    }
}

/// Ends the sandbox when dropped, and waits until every process in it is gone.
pub struct Init(pub rustix::process::Pid);

impl Drop for Init {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| waitpid(Some(self.0), WaitOptions::empty()));
    }
}
