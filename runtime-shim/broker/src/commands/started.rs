//! Reads the names and the arguments of a process that is stopped after `execve`.
//!
//! A program goes by the name that it was called by, those of the links that lead on from there, its
//! executable's, and its zeroth argument, by which some programs choose what they do. A script goes by its own
//! names, and its interpreter's too.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, openat};
use rustix::process::Pid;

use crate::caller::read_link;
use crate::memory::Memory;
use crate::procfs::procfs_root;
use crate::started_command::StartedCommand;

/// The entry of the auxiliary vector that points at the name which was given to `execve`.
const AT_EXECFN: u64 = 31;
const PATH_MAX: usize = 4096;
/// The kernel follows at most this many links.
const MAXSYMLINKS: usize = 40;
/// Five `#!` lines can each put an interpreter and one argument before a script's name.
const MAX_INTERPRETER_WORDS: usize = 10;
/// The kernel names a program that `execveat` found by a descriptor under the first of these.
const OWN_DESCRIPTORS: [&str; 2] = ["/dev/fd", "/proc/self/fd"];

/// Translates between the sandbox's paths and init's, which differ only without namespaces.
pub trait PathView {
    fn shown_path(&self, real: PathBuf) -> PathBuf;
    fn real_path(&self, shown: &Path) -> PathBuf;
}

/// Returns `None` if the arguments cannot be read. `redirected` is set if the tracer led the call to another
/// path: it has the path that the caller gave, and the words of any `#!` lines, which procfs does not show.
pub fn read_command(
    process: Pid,
    redirected: Option<(&Path, &[OsString])>,
    view: &dyn PathView,
) -> Option<StartedCommand> {
    let process = process.as_raw_pid().cast_unsigned();
    let line = read_bytes(process, "cmdline")?;
    let mut words = Vec::from_iter(line.strip_suffix(&[0])?.split(|byte| *byte == 0).map(<[u8]>::to_vec));
    if let Some((script, interpreter @ [_, ..])) = redirected {
        let first = interpreter.iter().map(OsString::as_os_str).chain([script.as_os_str()]);
        words.splice(..1, first.map(|word| word.as_bytes().to_vec()));
    }
    let executable =
        read_link(procfs_root().ok()?, format!("{process}/exe")).ok().and_then(|path| name_of(&path));
    let called = redirected.map(|(path, _)| path.to_owned()).or_else(|| called_path(process));
    let own = match &called {
        Some(path) => names_along_links(process, path, view),
        // The kernel hides the memory of a program that may be run and not read, but not the start of its name.
        None => Vec::from_iter(read_bytes(process, "comm").map(|name| name.trim_ascii_end().to_vec())),
    };
    let script_at = called.filter(|_| own.last() != executable.as_ref()).and_then(|path| {
        let mut candidates = words.iter().enumerate().skip(1).take(MAX_INTERPRETER_WORDS);
        candidates.find_map(|(at, word)| (word == path.as_os_str().as_bytes()).then_some(at))
    });
    let zeroth = words.first().and_then(|word| name_of(Path::new(OsStr::from_bytes(word))));
    let own = own.into_iter().map(|name| (name, script_at.unwrap_or(0) + 1));
    let mut names = Vec::new();
    for name in own.chain(zeroth.into_iter().chain(executable).map(|name| (name, 1))) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Some(StartedCommand { words, names })
}

fn read_bytes(process: u32, name: &str) -> Option<Vec<u8>> {
    let file =
        openat(procfs_root().ok()?, format!("{process}/{name}"), OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut bytes = Vec::with_capacity(PATH_MAX);
    File::from(file).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// Returns a path's last component, without the mark that procfs gives a file that has been removed.
fn name_of(path: &Path) -> Option<Vec<u8>> {
    let name = path.file_name()?.as_bytes();
    Some(name.strip_suffix(b" (deleted)").unwrap_or(name).to_vec())
}

/// Returns the path that was given to `execve`.
fn called_path(process: u32) -> Option<PathBuf> {
    let vector = read_bytes(process, "auxv")?;
    let words = Vec::from_iter(vector.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)));
    let [_, address] = words.as_chunks().0.iter().find(|[kind, _]| *kind == AT_EXECFN)?;
    let mut text = vec![0; PATH_MAX];
    Memory::new(process).read_some(*address, &mut text).ok()?;
    text.truncate(text.iter().position(|byte| *byte == 0)?);
    Some(OsString::from_vec(text).into())
}

/// Returns the name of `path`, and then that of each link's target, up to the file itself.
fn names_along_links(process: u32, path: &Path, view: &dyn PathView) -> Vec<Vec<u8>> {
    let own_link = |name: &Path| {
        let target = read_link(procfs_root().ok()?, format!("{process}/{}", name.display())).ok()?;
        Some(view.shown_path(target))
    };
    let absolute = |path: &Path| {
        let Some(rest) = OWN_DESCRIPTORS.iter().find_map(|directory| path.strip_prefix(directory).ok())
        else {
            return if path.is_absolute() {
                Some(path.to_owned())
            } else {
                Some(own_link("cwd".as_ref())?.join(path))
            };
        };
        let mut names = rest.iter();
        let mut found = own_link(&Path::new("fd").join(names.next()?))?;
        found.extend(names);
        Some(found)
    };
    let follow = |link: &PathBuf| Some(link.parent()?.join(std::fs::read_link(view.real_path(link)).ok()?));
    let is_descriptor =
        |path: &Path| OWN_DESCRIPTORS.iter().any(|directory| path.parent() == Some(directory.as_ref()));
    let chain = std::iter::successors(absolute(path), follow).take(MAXSYMLINKS + 1);
    let paths = [path.to_owned()].into_iter().chain(chain);
    paths.filter(|path| !is_descriptor(path)).filter_map(|path| name_of(&path)).collect()
}
