//! Judges starting and mapping programs, and answers `access`.
//!
//! The broker cannot make these calls for the caller. It refuses the plain cases, and the tracer has each
//! program judged once more before its first instruction.

use std::path::Path;

use aee_plan::Access;
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use super::decide::{EarlyExit, Subject};
use super::paths::{LastComponent, ResolvedPath};
use super::resolve::ANY_ENTRY;
use super::scripts::{FIRST_LINE_BYTES, MAX_INTERPRETERS, first_line};
use super::{CONTINUE_CALL, FileBroker, Outcome, Request, SUCCESS};
use crate::caller::{AT_FDCWD, O_PATH_FLAGS};
use crate::procfs::{procfs_root, read_thread_file};

impl Request<'_> {
    /// Finds the file that the call names. `flags_at` is the position of its `AT_*` flags, if it has any.
    fn find_existing(&self, flags_at: Option<usize>) -> Result<ResolvedPath, EarlyExit> {
        let flags =
            AtFlags::from_bits_retain(flags_at.map_or(0, |position| self.caller.arg(position) as u32));
        let (directory, text, _) = self.path_at(0)?;
        let _names = self.files().lock_names_shared();
        let last = LastComponent::following(!flags.contains(AtFlags::SYMLINK_NOFOLLOW));
        let found = match text.as_os_str().is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
            true => self.files().find_descriptor(self.caller, directory)?,
            false => self.files().find(self.caller, directory, &text, last)?,
        };
        found.existing_file()?;
        Ok(found)
    }

    fn interpreter_of(&self, script: &ResolvedPath) -> Option<ResolvedPath> {
        let files = self.files();
        let file = script.file.as_ref().filter(|file| file.facts.kind.is_file())?;
        let mut start = [0; FIRST_LINE_BYTES];
        let length = rustix::io::read(files.reopen(file, fs::OFlags::NONBLOCK).ok()?, &mut start).ok()?;
        let name = first_line(start.get(..length)?)?.into_iter().next()?;
        let _names = files.lock_names_shared();
        files.find(self.caller, AT_FDCWD, Path::new(&name), LastComponent::following(true)).ok()
    }

    pub(super) fn demand_executable(&self, found: &ResolvedPath) -> Result<(), EarlyExit> {
        let Some(file) = found.file.as_ref().filter(|_| self.files().coverage.scope.execs) else {
            return Ok(());
        };
        if self.decider.is_host_path(&found.path) {
            self.decider.refuse_if_denied(
                found,
                Access::EXEC,
                &self.decider.denials(found, Access::EXEC)?,
            )?;
        }
        self.decider.heed_marks(&found.path, file, Access::EXEC)
    }
}

/// Serves `access` and its variants. No denial is reported, since the caller only asks.
pub fn access(request: &Request<'_>) -> Outcome {
    let decider = request.decider;
    decider.only_asks.set(true);
    let position = if request.name == "access" { 1 } else { 2 };
    let asked = fs::Access::from_bits_retain(request.caller.arg(position) as u32);
    let files = request.files();
    let flags_at = (request.name == "faccessat2").then_some(3);
    let flags = AtFlags::from_bits_retain(flags_at.map_or(0, |position| request.caller.arg(position) as u32));
    let is_valid = (fs::Access::READ_OK | fs::Access::WRITE_OK | fs::Access::EXEC_OK).contains(asked)
        && (AtFlags::EACCESS | AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH).contains(flags);
    let found = match request.find_existing(flags_at) {
        Ok(found) if is_valid => found,
        Err(stop) if is_valid && files.landlock_only.is_some() => return Err(stop),
        // The kernel fails the call by itself.
        _ => return CONTINUE_CALL,
    };
    let is_directory = found.is(fs::FileType::Directory);
    for (bit, access) in [
        (fs::Access::READ_OK, Access::READ),
        (fs::Access::WRITE_OK, Access::WRITE),
        (fs::Access::EXEC_OK, Access::EXEC),
    ] {
        if !asked.contains(bit)
            || !decider.is_host_path(&found.path)
            || (is_directory && access == Access::EXEC)
        {
            continue;
        }
        let denials = match decider.denials(&found, access) {
            Err(EarlyExit::Denied(errno, _)) => return Err(errno.into()),
            denials => denials?,
        };
        let passes = match access {
            Access::WRITE if is_directory => {
                decider.applicable_denials(&found.path.join(ANY_ENTRY), access).is_empty() || decider.is_git()
            }
            Access::WRITE => denials.iter().all(|denial| decider.may_be_excused(denial, &found, true)),
            Access::READ => {
                denials.is_empty()
                    || (!is_directory && denials.iter().any(|denial| denial.rule.text.instead.is_some()))
            }
            _ => denials.is_empty(),
        };
        if !denials.is_empty() && !passes {
            return Err(Errno::ACCESS.into());
        }
    }
    if files.landlock_only.is_none() {
        return CONTINUE_CALL;
    }
    fs::accessat(&files.descriptors, found.existing_file()?.fd_name(), asked, AtFlags::empty())?;
    let is_read_only =
        found.path.is_absolute() && !found.is_out_of_view && !decider.is_granted(&found.path, Access::WRITE);
    if asked.contains(fs::Access::WRITE_OK) && is_read_only { Err(Errno::ROFS.into()) } else { SUCCESS }
}

pub fn execute(request: &Request<'_>) -> Outcome {
    let Ok(mut found) = request.find_existing((request.name == "execveat").then_some(4)) else {
        return CONTINUE_CALL;
    };
    request.demand_executable(&found)?;
    // An interpreter's label must be gained now. Once it has been loaded, the process could only be ended.
    for _ in (0..MAX_INTERPRETERS).filter(|_| request.files().has_labels()) {
        let Some(interpreter) = request.interpreter_of(&found) else { break };
        request.demand_executable(&interpreter)?;
        found = interpreter;
    }
    CONTINUE_CALL
}

/// Judges an executable `mmap`. This keeps the loader from being given a denied program, though whoever can
/// read a file can still run a copy.
pub fn map(request: &Request<'_>) -> Outcome {
    match request.files().find_descriptor(request.caller, request.caller.int_arg(4)) {
        Ok(found) => request.demand_executable(&found).and(CONTINUE_CALL),
        Err(_) => CONTINUE_CALL,
    }
}

impl FileBroker {
    /// Returns whether the program and the loader of a process that is stopped after `execve` may run.
    pub fn may_run(&self, process: Pid) -> bool {
        if !self.coverage.scope.execs {
            return true;
        }
        let id = process.as_raw_pid().cast_unsigned();
        let judged = self.decide(Subject::Stopped(id), |decider| {
            let program = fs::openat(procfs_root()?, format!("{id}/exe"), O_PATH_FLAGS, fs::Mode::empty())?;
            let program = self.by_descriptor(program, ResolvedPath::default())?;
            let maps = read_thread_file(id, "maps")?;
            let mut mapped: Vec<_> =
                maps.lines().filter_map(|line| line.get(line.find(" /")? + 1..)).collect();
            mapped.dedup();
            let others = mapped.into_iter().map(|path| {
                let real = Path::new(path.trim_end_matches(" (deleted)"));
                let is_out_of_view = !path.starts_with("/memfd:") && self.is_out_of_view(real);
                ResolvedPath { path: self.shown(real.to_owned()), is_out_of_view, ..ResolvedPath::default() }
            });
            for found in
                others.filter(|other| other.path != program.path).collect::<Vec<_>>().iter().chain([&program])
            {
                if found.is_out_of_view || decider.is_host_path(&found.path) {
                    decider.refuse_if_denied(found, Access::EXEC, &decider.denials(found, Access::EXEC)?)?;
                }
            }
            decider.heed_marks(&program.path, program.existing_file()?, Access::EXEC)
        });
        judged.is_ok()
    }
}
