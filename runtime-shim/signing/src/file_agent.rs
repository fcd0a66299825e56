//! Loads a private key's file into an `ssh-agent` of our own, which lives for one signature.
//!
//! `ssh-keygen -Y sign` needs the whole message, and a client sends only its digest. An agent signs that, and
//! knows every type and format of key that the user's OpenSSH does.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::socket::{self, MESSAGE_TIMEOUT};

const SOCKET_NAME: &str = "key-agent";

/// The host's own programs.
pub struct OpenSsh {
    pub agent: PathBuf,
    pub add: PathBuf,
}

/// Starts and ends those agents, one at a time.
pub struct FileAgent {
    programs: OpenSsh,
    /// The agent's socket is made here, where no sandbox can reach it.
    directory: PathBuf,
    state: Mutex<AgentState>,
}

#[derive(Default)]
struct AgentState {
    running: Option<Child>,
    is_closed: bool,
}

impl FileAgent {
    pub fn new(programs: OpenSsh, directory: PathBuf) -> Self {
        Self { programs, directory, state: Mutex::default() }
    }

    /// Calls `work` with a connection to an agent that holds `private_key`, which has no passphrase.
    pub fn with_key<T>(&self, private_key: &[u8], work: impl FnOnce(&UnixStream) -> T) -> io::Result<T> {
        let done = self.start(private_key).map(|stream| work(&stream));
        self.end_running();
        done
    }

    /// Ends the agent that is running, and lets no other start.
    pub fn close(&self) {
        self.state().is_closed = true;
        self.end_running();
    }

    fn state(&self) -> MutexGuard<'_, AgentState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn end_running(&self) {
        if let Some(mut agent) = self.state().running.take() {
            let _ = agent.kill().and_then(|()| agent.wait());
            let _ = std::fs::remove_file(self.directory.join(SOCKET_NAME));
        }
    }

    fn command(&self, program: &PathBuf) -> Command {
        let mut command = Command::new(program);
        command.env_clear().current_dir(&self.directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    fn start(&self, private_key: &[u8]) -> io::Result<UnixStream> {
        let mut agent = self.command(&self.programs.agent);
        // If the shim is killed meanwhile, the agent is left behind, and forgets the key after this time.
        agent.args(["-D", "-s", "-a", SOCKET_NAME, "-t", &MESSAGE_TIMEOUT.as_secs().to_string()]);
        let output = match &mut *self.state() {
            AgentState { is_closed: true, .. } => None,
            AgentState { running, .. } => running.insert(agent.stdout(Stdio::piped()).spawn()?).stdout.take(),
        };
        // The agent prints its socket's name once it listens there.
        let mut output = BufReader::new(output.ok_or(io::ErrorKind::Interrupted)?);
        if output.read_line(&mut String::new())? == 0 {
            return Err(io::Error::other("ssh-agent did not start"));
        }

        let mut add = self.command(&self.programs.add);
        // The sandbox has the terminal, so nothing may ask a question there.
        add.envs([
            ("SSH_AUTH_SOCK", SOCKET_NAME),
            ("SSH_ASKPASS", "/bin/false"),
            ("SSH_ASKPASS_REQUIRE", "force"),
        ]);
        let mut adding = add.args(["-q", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let written = adding.stdin.take().map_or(Ok(()), |mut input| input.write_all(private_key));
        let added = adding.wait_with_output()?;
        if !added.status.success() {
            return Err(io::Error::other(format!(
                "ssh-add: {}",
                String::from_utf8_lossy(&added.stderr).trim()
            )));
        }
        written.and_then(|()| socket::connect(&self.directory.join(SOCKET_NAME)))
    }
}
