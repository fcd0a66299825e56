//! Finds a program as the caller's shell would, with the installation and the interpreter that it needs.
//!
//! This is what `allow exec program` grants, and what `aeepc init` writes. It only looks at files, and runs
//! nothing. It never gives a home, a directory that unrelated things share, or a program that a project or
//! another user could have planted.

mod installation;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Linux follows at most this many links in a path (`MAXSYMLINKS`).
const MAX_LINKS: usize = 40;
/// Linux reads this much of a script to find its `#!` line.
const BINPRM_BUF_SIZE: u64 = 256;
/// A script's interpreter may be a script itself, as a version manager's shim is.
const MAX_INTERPRETERS: usize = 4;

/// Where programs are looked for.
#[derive(Clone)]
pub struct Search {
    /// The caller's `PATH`.
    pub path: OsString,
    /// The real path of the caller's home.
    pub home: PathBuf,
    /// The real path of the project. Nothing in it is taken for an installed program.
    pub workspace: PathBuf,
}

/// What a program needs in order to run.
#[derive(Debug, Default)]
pub struct Installed {
    /// These files and directories are to be granted.
    pub paths: BTreeSet<PathBuf>,
    /// These are the programs and links that were read to find them. Whoever can write one chooses `paths`.
    pub consulted: BTreeSet<PathBuf>,
}

impl Search {
    /// Searches this process's `PATH`.
    pub fn new(home: &Path, workspace: &Path) -> Self {
        let home = home.canonicalize().unwrap_or_else(|_| home.to_owned());
        Self { path: std::env::var_os("PATH").unwrap_or_default(), home, workspace: workspace.to_owned() }
    }

    /// Returns the first program of this name on `PATH` that is outside the project.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let directories = std::env::split_paths(&self.path).filter(|directory| directory.is_absolute());
        directories.map(|directory| directory.join(name)).find(|path| self.is_installed_program(path))
    }

    /// Returns what the program of this name needs, which is nothing if it is not installed.
    pub fn installed(&self, name: &str) -> Installed {
        self.find(name).map(|program| self.needs_of(&program)).unwrap_or_default()
    }

    /// Returns what the program at this path needs.
    pub fn needs_of(&self, program: &Path) -> Installed {
        let mut installed = Installed::default();
        self.add(program, MAX_INTERPRETERS, &mut installed);
        installed
    }

    fn add(&self, program: &Path, interpreters_left: usize, installed: &mut Installed) {
        if !self.is_installed_program(program) || !installed.paths.insert(program.to_owned()) {
            return;
        }
        let mut interpreters = Vec::from_iter(self.interpreter(program));
        for hop in hops(program) {
            installed.paths.extend(self.installation_of(&hop));
            // A virtual environment's scripts may name their Python in a way that only a shell can read.
            let top = hop.parent().and_then(Path::parent).filter(|top| top.join("pyvenv.cfg").is_file());
            interpreters.extend(top.map(|top| top.join("bin/python")));
            installed.consulted.insert(hop);
        }
        for interpreter in interpreters.iter().filter(|_| interpreters_left > 0) {
            self.add(interpreter, interpreters_left - 1, installed);
        }
    }

    /// Whether `path` leads to an executable file, and no step on the way is the project's or everyone's.
    fn is_installed_program(&self, path: &Path) -> bool {
        let is_planted = |hop: &PathBuf| {
            hop.starts_with(&self.workspace)
                || hop.parent().is_some_and(|above| mode(above) & WRITABLE_BY_ALL != 0)
        };
        path.is_file() && mode(path) & EXECUTABLE != 0 && !hops(path).iter().any(is_planted)
    }

    /// Returns the program that a script's first line names, directly or through `env`.
    fn interpreter(&self, script: &Path) -> Option<PathBuf> {
        let line = first_line(script)?;
        let mut words = line.split_whitespace();
        let first = Path::new(words.next()?);
        if !first.ends_with("env") {
            return first.is_absolute().then(|| first.to_owned());
        }
        self.find(words.find(|word| !word.starts_with('-') && !word.contains('='))?)
    }
}

/// Returns what follows a script's `#!`.
fn first_line(script: &Path) -> Option<String> {
    let mut head = Vec::new();
    std::fs::File::open(script).ok()?.take(BINPRM_BUF_SIZE).read_to_end(&mut head).ok()?;
    String::from_utf8_lossy(head.strip_prefix(b"#!")?).lines().next().map(str::to_owned)
}

/// Returns `program` and each file that its links lead to in turn, each in its directory's real path.
pub fn hops(program: &Path) -> Vec<PathBuf> {
    let in_real_directory = |path: &Path| Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    let next = |link: &PathBuf| in_real_directory(&link.parent()?.join(link.read_link().ok()?));
    std::iter::successors(in_real_directory(program), next).take(MAX_LINKS).collect()
}

const EXECUTABLE: u32 = 0o111;
const WRITABLE_BY_ALL: u32 = 0o002;

#[cfg(unix)]
fn mode(path: &Path) -> u32 {
    path.metadata().map_or(0, |found| std::os::unix::fs::MetadataExt::mode(&found))
}

#[cfg(not(unix))]
fn mode(_: &Path) -> u32 {
    EXECUTABLE
}

#[cfg(test)]
#[cfg(unix)]
mod tests;
