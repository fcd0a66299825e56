//! Explains why a command could not be started, and which rule would let it start.

use std::ffi::OsStr;
use std::io::{BufRead, Read};
use std::path::{Path, PathBuf};

use aee_confine::{CommandLine, candidates};
use aee_files::{View, resolve};
use aee_plan::{Access, Architecture, Instruction, quote};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::wording::Denial;

const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// The kernel reads this much of a script to find its `#!` line.
const BINPRM_BUF_SIZE: u64 = 256;

/// Returns an exit status and a message if the filter refuses `execve`.
///
/// Such a filter would also keep the command's process from reporting the failure, so this is checked before
/// the launch.
pub fn filter_forbids_exec(filter: &[Instruction]) -> Option<(u8, String)> {
    let execve = syscalls::Sysno::execve.id().cast_unsigned();
    let verdict = aee_plan::verdict(filter, Architecture::NATIVE.audit_number(), execve, [1; 6]);
    let message = "the policy does not allow syscall execve, so no command can start; for the everyday system calls, add: use std.base";
    (verdict == Some(Instruction::EPERM)).then(|| (NOT_EXECUTABLE, message.to_owned()))
}

/// Returns the exit status and the message for a command whose `execve` failed with `errno`.
pub fn explain(command: CommandLine<'_>, view: &View, errno: Errno) -> (u8, String) {
    let name = command.words.first().map_or(OsStr::new(""), |name| name);
    let shown = quote(&name.to_string_lossy());
    match exec_denial(command, view) {
        Some(Denial { message, .. }) => (NOT_EXECUTABLE, message),
        None if errno == Errno::NOENT => (NOT_FOUND, format!("{shown} was not found")),
        None => (NOT_EXECUTABLE, format!("cannot start {shown}: {}", std::io::Error::from(errno))),
    }
}

/// Returns a denial if the command, or the interpreter that it names, is on the host but not granted.
pub fn exec_denial(command: CommandLine<'_>, view: &View) -> Option<Denial> {
    let find = |name: &OsStr| {
        let searches = [command.environment.get(OsStr::new("PATH")).cloned(), std::env::var_os("PATH")];
        let paths = searches
            .iter()
            .flat_map(|search| candidates(name, search.as_ref()))
            .map(|path| command.directory.join(path));
        let files: Vec<PathBuf> =
            paths.filter(|path| path.is_file()).map(|path| path.components().collect()).collect();
        files.iter().find(|path| not_granted(path, view).is_none()).or(files.first()).cloned()
    };
    let program = find(command.words.first()?)?;
    not_granted(&program, view).or_else(|| not_granted(&find(interpreter(&program)?.as_ref())?, view))
}

/// Returns why the sandbox cannot run `program`, or `None` if it can.
fn not_granted(program: &Path, view: &View) -> Option<Denial> {
    let found = resolve(program);
    let spell = |path: &Path| view.places.spell(path);
    let hidden_link = found.links.iter().any(|link| !view.shows_link(&link.at));
    if view.access(&found.path).contains(Access::EXEC) && !hidden_link {
        return None;
    }
    let request = format!("exec {}", spell(program));
    if let Some(denial) = view.cause(&found.path, Access::EXEC) {
        let origin = denial.rule.text.origin.clone();
        let message = format!("{request} is denied by {origin}");
        return Some(Denial { request, rule: Some(origin), message, would_allow: None });
    }
    // A toolchain needs the libraries beside its `bin`, so its whole directory is suggested. A directory that
    // many tools share is not a toolchain.
    let shared = |top: &Path| {
        view.places.home.starts_with(top)
            || [".local", ".cargo", "var", "etc"].iter().any(|name| top.ends_with(name))
    };
    let toolchain = found
        .path
        .parent()
        .filter(|bin| bin.ends_with("bin") || bin.ends_with("shims"))
        .and_then(Path::parent);
    let grant = toolchain
        .filter(|top| !shared(top) && !top.starts_with(&view.places.workspace))
        .unwrap_or(&found.path);
    let mut grants = vec![spell(grant)];
    if hidden_link && !program.starts_with(grant) {
        grants.push(spell(program));
    }
    let message = format!(
        "{} exists but is not granted; to allow it, add: allow exec {}",
        spell(program),
        grants.join(", ")
    );
    Some(Denial { request, rule: None, message, would_allow: None })
}

/// Returns what follows a script's `#!`.
pub fn shebang_line(script: &Path) -> Option<String> {
    let mut line = String::new();
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = std::fs::File::from(rustix::fs::open(script, flags, Mode::empty()).ok()?);
    std::io::BufReader::new(file.take(BINPRM_BUF_SIZE)).read_line(&mut line).ok()?;
    line.strip_prefix("#!").map(str::to_owned)
}

/// Returns the program that a script's `#!` line names, looking past `env` and its options.
fn interpreter(script: &Path) -> Option<String> {
    shebang_line(script)?
        .split_whitespace()
        .find(|word| !word.ends_with("/env") && !word.starts_with('-'))
        .map(str::to_owned)
}
