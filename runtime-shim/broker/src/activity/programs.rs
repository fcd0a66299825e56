//! Knows which recorded program each traced thread works for, and reads what a new program was started with.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rustix::fs::{Mode, OFlags, openat};
use rustix::process::Pid;

use super::events::ProgramId;
use crate::caller::read_link;
use crate::procfs::{procfs_field, procfs_root, read_thread_file};

/// A longer command line is cut.
const MAX_COMMAND_BYTES: usize = 16 << 10;
/// An untraced thread's program is looked for among this many of its ancestors.
const MAX_ANCESTORS: usize = 16;

#[derive(Default)]
pub struct Programs {
    threads: HashMap<u32, TracedThread>,
    started: u64,
}

#[derive(Clone, Copy, Default)]
struct TracedThread {
    /// The nearest program in its ancestry that the supervisor has heard of, which may be its own.
    program: Option<ProgramId>,
    /// If it has started a program itself, this says whether the supervisor has heard of that.
    is_start_sent: Option<bool>,
}

impl Programs {
    pub fn adopt(&mut self, process: u32) {
        self.threads.insert(process, TracedThread::default());
    }

    /// The child may have run, and even have started a program, before its parent's stop is seen.
    pub fn inherit(&mut self, parent: u32, child: u32) {
        let program = self.of_thread(parent);
        let thread = self.threads.entry(child).or_default();
        if thread.is_start_sent.is_none() {
            thread.program = program;
        }
    }

    /// Returns the program that a thread works for. Procfs gives the ancestors of one that is not known.
    pub fn of_thread(&self, mut thread: u32) -> Option<ProgramId> {
        if self.started == 0 {
            return None;
        }
        for _ in 0..MAX_ANCESTORS {
            if let Some(known) = self.threads.get(&thread) {
                return known.program;
            }
            let status = read_thread_file(thread, "status").ok()?;
            let process = procfs_field(&status, "Tgid:", 10).filter(|process| *process != u64::from(thread));
            thread = process.or_else(|| procfs_field(&status, "PPid:", 10))? as u32;
            if thread == std::process::id() {
                break;
            }
        }
        None
    }

    pub fn next_id(&mut self, process: u32) -> ProgramId {
        self.started += 1;
        ProgramId { pid: process, uid: self.started }
    }

    pub fn start(&mut self, program: ProgramId, is_sent: bool, parent: Option<ProgramId>) {
        let known = if is_sent { Some(program) } else { parent };
        self.threads.insert(program.pid, TracedThread { program: known, is_start_sent: Some(is_sent) });
    }

    /// Forgets a thread. If it had started a program, returns whether the supervisor has heard of that.
    pub fn remove(&mut self, thread: u32) -> Option<bool> {
        self.threads.remove(&thread)?.is_start_sent
    }
}

/// The executable and the arguments of a process that has not run its first instruction, and so cannot have
/// changed them.
pub struct StartedProgram {
    pub(super) path: String,
    pub(super) words: Vec<String>,
    pub(super) is_cut: bool,
}

impl StartedProgram {
    /// Reads them at the stop after `execve`. `shown` gives the sandbox's name for a path of the host's.
    pub fn read(process: Pid, shown: impl FnOnce(PathBuf) -> PathBuf) -> Self {
        let process = process.as_raw_pid();
        let mut bytes = Vec::with_capacity(MAX_COMMAND_BYTES + 1);
        let open = |procfs| openat(procfs, format!("{process}/cmdline"), OFlags::CLOEXEC, Mode::empty());
        let is_read = procfs_root().and_then(open).is_ok_and(|file| {
            File::from(file).take(MAX_COMMAND_BYTES as u64 + 1).read_to_end(&mut bytes).is_ok()
        });
        let (words, is_cut) = split_words(&bytes);
        // The kernel hides the path of a program that may be run and not read.
        let path = match procfs_root().and_then(|procfs| read_link(procfs, format!("{process}/exe"))) {
            Ok(real) => shown(real).to_string_lossy().into_owned(),
            Err(_) => words.first().cloned().unwrap_or_default(),
        };
        Self { path, words, is_cut: is_cut || !is_read }
    }

    /// Puts `interpreter` and `script` in the place of the first argument. The tracer has done that on the
    /// stack of a script that it redirected, where procfs does not look.
    pub fn insert_interpreter(&mut self, interpreter: &[OsString], script: &Path) {
        let first = interpreter.iter().map(|word| word.to_string_lossy()).chain([script.to_string_lossy()]);
        self.words.splice(..self.words.len().min(1), first.map(String::from));
    }
}

/// Splits the content of `cmdline`, and says whether it was too long. It is then cut after a word, since the
/// start of a secret might not be recognised as one.
fn split_words(bytes: &[u8]) -> (Vec<String>, bool) {
    let is_cut = bytes.len() > MAX_COMMAND_BYTES;
    let end = bytes.iter().rposition(|byte| *byte == 0 || (is_cut && byte.is_ascii_whitespace()));
    let words =
        end.and_then(|end| bytes.get(..end)).into_iter().flat_map(|kept| kept.split(|byte| *byte == 0));
    (words.map(|word| String::from_utf8_lossy(word).into_owned()).collect(), is_cut)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_command_line_is_cut_after_a_word() {
        assert_eq!(split_words(b"a\0\0b c\0"), (["a", "", "b c"].map(String::from).to_vec(), false));
        let long = [&b"sh\0-c\0echo "[..], &[b'x'; MAX_COMMAND_BYTES]].concat();
        assert_eq!(split_words(&long), (["sh", "-c", "echo"].map(String::from).to_vec(), true));
    }

    #[test]
    fn a_child_that_outruns_its_parents_stop_keeps_its_own_program() {
        let mut programs = Programs::default();
        let [shell, early] = [10, 11].map(|process| programs.next_id(process));
        programs.start(shell, true, None);
        programs.start(early, true, Some(shell));
        for child in [11, 12] {
            programs.inherit(10, child);
        }
        assert_eq!([11, 12].map(|thread| programs.of_thread(thread)), [Some(early), Some(shell)]);
        assert_eq!([11, 12].map(|thread| programs.remove(thread)), [Some(true), None]);
    }
}
