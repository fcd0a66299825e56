//! Runs the user's git outside the sandbox, on a repository's objects alone.
//!
//! It gets an empty git directory of our own, so it obeys no configuration, hook or replacement that a
//! sandbox wrote.

use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

/// Git is given up on after this long, since a sandbox can put a named pipe where it expects an object.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_OUTPUT_BYTES: u64 = 256 << 20;

/// A way to run git on one repository's objects.
pub struct Git {
    program: PathBuf,
    gitdir: PathBuf,
    /// The empty git directory that git is pointed at.
    stand_in: std::sync::Arc<TempDir>,
    /// The length of an object ID in this repository.
    pub id_bytes: usize,
}

/// A running git, which is killed when this is dropped. Reading gives its output, until the deadline.
pub struct GitProcess {
    pub child: Child,
    output: ChildStdout,
    deadline: Instant,
    _stand_in: std::sync::Arc<TempDir>,
}

impl Git {
    /// Prepares to run git on the objects of `gitdir`. The empty git directory is made in `store`, which no
    /// sandbox can reach.
    pub fn new(program: PathBuf, store: &Path, gitdir: &Path) -> io::Result<Self> {
        aee_files::create_private(store)?;
        let stand_in = tempfile::tempdir_in(store)?;
        let id_bytes = aee_files::object_id_bytes(gitdir)?;
        let mut config =
            "[core]\nrepositoryformatversion = 1\nbare = true\ncommitGraph = false\n[extensions]\n"
                .to_owned();
        if id_bytes == aee_files::SHA256_BYTES {
            config += "objectFormat = sha256\n";
        }
        if gitdir.join("reftable").is_dir() {
            config += "refStorage = reftable\n";
            std::os::unix::fs::symlink(gitdir.join("reftable"), stand_in.path().join("reftable"))?;
        }
        std::fs::write(stand_in.path().join("config"), config)?;
        std::fs::write(stand_in.path().join("HEAD"), "ref: refs/heads/none\n")?;
        std::fs::create_dir(stand_in.path().join("refs"))?;
        Ok(Self { program, gitdir: gitdir.to_owned(), stand_in: stand_in.into(), id_bytes })
    }

    pub fn start(&self, arguments: &[&str], input: Stdio) -> io::Result<GitProcess> {
        let mut command = Command::new(&self.program);
        command
            .env_clear()
            .env("GIT_DIR", self.stand_in.path())
            .env("GIT_OBJECT_DIRECTORY", self.gitdir.join("objects"));
        command.env("GIT_SHALLOW_FILE", self.gitdir.join("shallow"));
        command.envs([("GIT_CONFIG_NOSYSTEM", "1"), ("GIT_NO_REPLACE_OBJECTS", "1")]);
        command.current_dir(self.stand_in.path()).args(arguments);
        let mut child = command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(GitProcess { child, output, deadline: Instant::now() + TIMEOUT, _stand_in: self.stand_in.clone() })
    }

    /// Runs git with `input`. Returns what it prints, and whether it succeeded within the limit on output.
    pub fn output(&self, arguments: &[&str], input: &str) -> io::Result<(Vec<u8>, bool)> {
        let mut listed = tempfile::tempfile_in(self.stand_in.path())?;
        listed.write_all(input.as_bytes()).and_then(|()| listed.rewind())?;
        let mut running = self.start(arguments, listed.into())?;
        let mut output = Vec::new();
        let length = running.by_ref().take(MAX_OUTPUT_BYTES).read_to_end(&mut output)?;
        let is_whole = (length as u64) < MAX_OUTPUT_BYTES && running.child.wait()?.success();
        Ok((output, is_whole))
    }

    /// Merges our side, the base and their side, in that order, with `git merge-file`. Returns `None` if they
    /// conflict.
    pub fn merge(&self, sides: [&[u8]; 3]) -> io::Result<Option<Vec<u8>>> {
        let names = ["ours", "base", "theirs"];
        for (name, text) in names.iter().zip(sides) {
            std::fs::write(self.stand_in.path().join(name), text)?;
        }
        let (merged, is_clean) = self.output(&[&["merge-file", "-p"], &names[..]].concat(), "")?;
        Ok(is_clean.then_some(merged))
    }
}

impl Read for GitProcess {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = Timespec::try_from(self.deadline.saturating_duration_since(Instant::now())).ok();
        match poll(&mut [PollFd::new(&self.output.as_fd(), PollFlags::IN)], left.as_ref())? {
            0 => Err(io::ErrorKind::TimedOut.into()),
            _ => self.output.read(buffer),
        }
    }
}

impl Drop for GitProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
