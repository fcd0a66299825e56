//! Finds the program that a command names, as a shell inside the sandbox would, and executes it.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use aee_sys::Program;
use rustix::io::Errno;

/// The exit status of the command's process when it could not start the command.
pub const NOT_STARTED_STATUS: u8 = 126;

/// A program's name and arguments, with the variables and the directory that it is to have.
#[derive(Clone, Copy)]
pub struct CommandLine<'a> {
    pub words: &'a [OsString],
    pub environment: &'a BTreeMap<OsString, OsString>,
    pub directory: &'a Path,
}

/// The files that a command's name may lead to, laid out so that trying them needs no other system call.
pub struct Executables(Vec<Program>);

impl Executables {
    /// `sees_root` says that this process already sees the sandbox's files, so that it can choose among them.
    pub fn find(command: CommandLine<'_>, sees_root: bool) -> io::Result<Self> {
        let entry = |(name, value): (&OsString, &OsString)| [name.as_os_str(), value].join(OsStr::new("="));
        let environment: Vec<_> = command.environment.iter().map(entry).collect();
        let program = |path: PathBuf| Program::new(path.as_os_str(), command.words, &environment);
        locate(command, sees_root).into_iter().map(program).collect::<io::Result<_>>().map(Self)
    }

    /// Executes the first that can be executed. Returns only if none can.
    pub fn exec(&self) -> io::Error {
        let mut cause = io::Error::from(Errno::NOENT);
        for error in self.0.iter().map(Program::exec) {
            match Errno::from_io_error(&error) {
                Some(Errno::NOENT | Errno::NOTDIR) => {}
                Some(Errno::ACCESS) => cause = error,
                _ => return error,
            }
        }
        cause
    }
}

/// Returns the paths to try in turn.
fn locate(command: CommandLine<'_>, sees_root: bool) -> Vec<PathBuf> {
    let Some(name) = command.words.first() else { return Vec::new() };
    let found: Vec<_> = candidates(name, command.environment.get(OsStr::new("PATH"))).collect();
    if !sees_root {
        return found;
    }
    let runnable =
        |path: &&PathBuf| rustix::fs::access(*path, rustix::fs::Access::EXEC_OK).is_ok() && path.is_file();
    let named = |path: &&PathBuf| name.as_bytes().contains(&b'/') || path.is_file();
    found.iter().find(runnable).or_else(|| found.iter().find(named)).into_iter().cloned().collect()
}

/// Returns, in order, the paths that a command's name may lead to. `search` is the sandbox's `PATH`.
pub fn candidates<'a>(name: &'a OsStr, search: Option<&'a OsString>) -> impl Iterator<Item = PathBuf> + 'a {
    let search = match search {
        _ if name.as_bytes().contains(&b'/') => OsStr::new("."),
        Some(search) => search,
        None => OsStr::new("/usr/local/bin:/usr/bin:/bin"),
    };
    let has_slash = name.as_bytes().contains(&b'/');
    std::env::split_paths(search)
        .map(move |directory| if has_slash { name.into() } else { Path::new(".").join(directory).join(name) })
}
