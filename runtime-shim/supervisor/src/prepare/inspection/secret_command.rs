//! Runs the command that prints a secret.
//!
//! It runs outside the sandbox, at the launch and whenever the value expires, so it must meet nothing that a
//! sandbox planted: it starts in `/`, its `PATH` leaves out the workspace, and the files that it names become
//! read-only inside.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use aee_files::{Controls, Places, ok_unless_fault};
use aee_gateway::MAX_SECRET_BYTES;

use super::is_file;
use super::secret_search::contains_secret;
use crate::programs::search_outside;

/// A larger file that a command names is taken for a program, and is not searched for the secret.
const MAX_SEARCHED_FILE_BYTES: u64 = 1 << 20;
/// After the launch a request waits for the command, and nobody can answer a question of its.
const LATER_TIMEOUT: Duration = Duration::from_secs(30);

pub struct FoundCommand {
    program: PathBuf,
    /// A program at one of these paths would be found before it.
    earlier: Vec<PathBuf>,
    arguments: Vec<PathBuf>,
    search: OsString,
}

impl FoundCommand {
    /// Returns `None` if the program is not installed.
    pub fn find(words: &[String], places: &Places) -> io::Result<Option<Self>> {
        let search = search_outside(&places.workspace)?;
        let mut words = words.iter().map(|word| crate::programs::anchored(word, places));
        let Some(name) = words.next() else { return Ok(None) };
        let Some(program) = crate::programs::find(&name, Some(&search)) else { return Ok(None) };
        let earlier = aee_confine::candidates(name.as_os_str(), Some(&search));
        let earlier = earlier.take_while(|path| *path != program).collect();
        Ok(Some(Self { program, earlier, arguments: words.collect(), search }))
    }

    fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.arguments.iter().chain([&self.program]).filter(|word| word.is_absolute())
    }

    /// Makes the files that the command names read-only inside, and keeps another program from taking its name.
    pub fn protect(&self, controls: &mut Controls) -> io::Result<()> {
        controls.read_only.extend(self.earlier.iter().cloned());
        for path in self.paths() {
            if is_file(path).map_err(io::Error::other)? {
                controls.read_only.push(path.clone());
            }
        }
        Ok(())
    }

    /// Runs the command at the launch, and hides its files that hold the secret. `messages` takes its standard
    /// error.
    pub fn run_first(&self, messages: Stdio, controls: &mut Controls) -> io::Result<Vec<u8>> {
        let output = self.run(messages, Duration::MAX)?;
        // A file that merely holds the secret, as with `cat`, must not be read inside either.
        self.hide_files_with(&String::from_utf8_lossy(output.trim_ascii()), controls)?;
        Ok(output)
    }

    /// Hides the files that the command names, if they hold `value`.
    pub fn hide_files_with(&self, value: &str, controls: &mut Controls) -> io::Result<()> {
        for path in self.paths() {
            if file_contains_secret(path, value).map_err(io::Error::other)? {
                controls.hidden.push(path.clone());
            }
        }
        Ok(())
    }

    /// Runs the command while the sandbox owns the terminal.
    pub fn run_again(&self) -> io::Result<Vec<u8>> {
        self.run(Stdio::null(), LATER_TIMEOUT)
    }

    fn run(&self, messages: Stdio, timeout: Duration) -> io::Result<Vec<u8>> {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).env("PATH", &self.search).current_dir("/");
        let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(messages).spawn()?;
        let stdout = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        let read = move || {
            let mut output = Vec::new();
            stdout.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut output).map(|_| output)
        };
        // Init is forked after the first run, so that one starts no thread.
        let output = if timeout == Duration::MAX {
            read()
        } else {
            let (sender, receiver) = mpsc::channel();
            std::thread::Builder::new().name("secret".into()).spawn(move || sender.send(read()))?;
            receiver
                .recv_timeout(timeout)
                .unwrap_or_else(|_| child.kill().and(Err(io::ErrorKind::TimedOut.into())))
        };
        let (status, output) = (child.wait()?, output?);
        if status.success() || output.len() > MAX_SECRET_BYTES {
            Ok(output)
        } else {
            Err(io::Error::other(format!("it ended with {status}")))
        }
    }
}

fn file_contains_secret(path: &Path, value: &str) -> Result<bool, aee_files::Error> {
    let is_small = ok_unless_fault(path.metadata(), path)?
        .is_some_and(|found| found.is_file() && found.len() <= MAX_SEARCHED_FILE_BYTES);
    Ok(is_small
        && !value.is_empty()
        && ok_unless_fault(std::fs::read(path), path)?.is_some_and(|bytes| contains_secret(&bytes, value)))
}
