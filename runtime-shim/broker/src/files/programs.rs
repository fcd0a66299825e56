//! Starting and mapping programs, and asking what a file permits.
//!
//! The broker cannot make these calls for the caller. It refuses the plain cases, and the tracer has each program
//! judged once more before its first instruction.

use aee_plan::Access;
use rustix::fs::{self, AtFlags};
use rustix::io::Errno;
use rustix::process::Pid;

use super::decide::Stop;
use super::resolve::{ANY_ENTRY, Found, Last};
use super::{Files, Outcome, Request, UNCHANGED_CALL};
use crate::caller::{HANDLE, processes, thread_file};

impl Request<'_> {
    /// `None` if the kernel will fail the call by itself.
    fn find_existing(&self, flags_at: Option<usize>) -> Option<Found> {
        let flags =
            AtFlags::from_bits_retain(flags_at.map_or(0, |position| self.caller.word(position) as u32));
        let ((directory, text, _), _names) = (self.path_at(0).ok()?, self.files().keep_names_still());
        let found = match text.as_os_str().is_empty() && flags.contains(AtFlags::EMPTY_PATH) {
            true => self.files().find_descriptor(self.caller, directory),
            false => self.files().find(
                self.caller,
                directory,
                &text,
                Last::following(!flags.contains(AtFlags::SYMLINK_NOFOLLOW)),
            ),
        };
        found.ok().filter(|found| found.file.is_some())
    }

    fn demand_executable(&self, found: Option<Found>) -> Outcome {
        let Some(found) = found.filter(|found| self.decider.is_hosts(&found.path)) else {
            return UNCHANGED_CALL;
        };
        self.decider
            .demand_none(&found, Access::EXEC, &self.decider.denials(&found, Access::EXEC)?)
            .and(UNCHANGED_CALL)
    }
}

/// Nothing is reported, since the caller only asks.
pub fn access(request: &Request<'_>) -> Outcome {
    let (decider, position) = (request.decider, if request.name == "access" { 1 } else { 2 });
    let asked = fs::Access::from_bits_retain(request.caller.word(position) as u32);
    let Some(found) = request.find_existing((request.name == "faccessat2").then_some(3)) else {
        return UNCHANGED_CALL;
    };
    let is_directory = found.is(fs::FileType::Directory);
    for (bit, access) in [
        (fs::Access::READ_OK, Access::READ),
        (fs::Access::WRITE_OK, Access::WRITE),
        (fs::Access::EXEC_OK, Access::EXEC),
    ] {
        if !asked.contains(bit) || !decider.is_hosts(&found.path) || (is_directory && access == Access::EXEC)
        {
            continue;
        }
        let denials = match decider.denials(&found, access) {
            Err(Stop::Denied(errno, _)) => return Err(errno.into()),
            denials => denials?,
        };
        let passes = match access {
            Access::WRITE if is_directory => {
                decider.standing(&found.path.join(ANY_ENTRY), access).is_empty() || decider.is_git()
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
    UNCHANGED_CALL
}

pub fn execute(request: &Request<'_>) -> Outcome {
    request.demand_executable(request.find_existing((request.name == "execveat").then_some(4)))
}

/// This keeps the loader from being given a denied program. Whoever can read a file can still run a copy.
pub fn map(request: &Request<'_>) -> Outcome {
    request.demand_executable(request.files().find_descriptor(request.caller, request.caller.int(4)).ok())
}

impl Files {
    /// For a process that is stopped after `execve`: whether its program and its loader may run.
    pub fn may_run(&self, process: Pid) -> bool {
        let id = process.as_raw_pid().cast_unsigned();
        let judged = self.decide(id, None, |decider| {
            let program = fs::openat(processes()?, format!("{id}/exe"), HANDLE, fs::Mode::empty())?;
            let (program, maps) = (self.by_descriptor(program, Found::default())?, thread_file(id, "maps")?);
            let mut mapped: Vec<_> =
                maps.lines().filter_map(|line| line.get(line.find(" /")? + 1..)).collect();
            mapped.dedup();
            let others = mapped
                .into_iter()
                .map(|path| Found { path: path.trim_end_matches(" (deleted)").into(), ..Found::default() });
            for found in
                others.filter(|other| other.path != program.path).collect::<Vec<_>>().iter().chain([&program])
            {
                if decider.is_hosts(&found.path) {
                    decider.demand_none(found, Access::EXEC, &decider.denials(found, Access::EXEC)?)?;
                }
            }
            Ok(())
        });
        judged.is_ok()
    }
}
