//! A closed world for tests and benchmarks: a temporary home, a cleared environment and, on request, a
//! network with mock hosts and no route out.
//!
//! It needs no privilege. Started by root, it still runs everything as an ordinary user unless asked not to.

mod network;

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use crate::network::Network;

/// The programs that are needed to build the closed network.
pub const NETWORK_PROGRAMS: [&str; 5] = ["ip", "unshare", "nsenter", "openssl", "python3"];
/// The `PATH` of commands in the lab, after the lab's own `bin`.
pub const PATH: &str = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin";
/// The user and group ID that commands get when root starts the lab. This user owns nothing else.
const ORDINARY_ID: u32 = 61_234;

/// Whom the lab's commands run as.
#[derive(Clone, Copy, PartialEq)]
pub enum User {
    /// Commands run as the caller, or as an unprivileged user if the caller is root.
    Ordinary,
    /// Commands run as the caller, even if that is root.
    Caller,
}

/// A temporary directory with a home and a workspace, in which commands run. Dropping it ends its network and
/// removes the directory.
pub struct Lab {
    network: Option<Network>,
    root: tempfile::TempDir,
    /// The user and group ID that commands switch to, or `None` if they keep the caller's.
    id: Option<u32>,
}

impl Lab {
    /// Creates a lab. `programs` are put on its `PATH`, where an ordinary user can reach them.
    pub fn new(user: User, programs: &[&Path]) -> io::Result<Self> {
        let root = tempfile::Builder::new().prefix("aee-lab-").tempdir()?;
        let lab =
            Self { network: None, root, id: (user == User::Ordinary && is_root()).then_some(ORDINARY_ID) };
        std::fs::set_permissions(lab.root(), PermissionsExt::from_mode(0o755))?;
        std::os::unix::fs::chown(lab.root(), lab.id, lab.id)?;
        finish(lab.command("mkdir").current_dir(lab.root()).args(["-p", "home/project", "bin", "net/www"]))?;
        for program in programs {
            let name = program.file_name().ok_or(io::ErrorKind::InvalidInput)?;
            link_or_copy(program, &lab.root().join("bin").join(name))?;
        }
        Ok(lab)
    }

    pub fn root(&self) -> &Path {
        self.root.path()
    }

    pub fn home(&self) -> PathBuf {
        self.root().join("home")
    }

    pub fn workspace(&self) -> PathBuf {
        self.home().join("project")
    }

    /// Starts the closed network, in which all later commands run. `network.sh`, `hosts.py` and `sites.py`
    /// describe it.
    pub fn start_network(&mut self) -> io::Result<()> {
        self.network = Some(Network::start(self, "hosts")?);
        Ok(())
    }

    /// Starts the same network with no mock hosts, for a caller that starts its own with `far_command`.
    pub fn start_empty_network(&mut self) -> io::Result<()> {
        self.network = Some(Network::start(self, "empty")?);
        Ok(())
    }

    /// Returns a command that runs on the mock hosts' side of the network, which must have been started.
    pub fn far_command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_in(Some(&self.root().join("net/far")), program.as_ref())
    }

    /// Returns the mock hosts' log, which has a line for each lookup, request or message that reached one.
    pub fn seen(&self) -> io::Result<String> {
        std::fs::read_to_string(self.root().join("net/seen"))
    }

    /// Returns a command that runs outside any sandbox, as the lab's user, in the workspace and with a
    /// cleared environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_in(None, program.as_ref())
    }

    fn command_in(&self, side: Option<&Path>, program: &OsStr) -> Command {
        let mut command = match &self.network {
            Some(network) => network.enter(side, &self.workspace(), program),
            None => Command::new(program),
        };
        command.env_clear().env("HOME", self.home()).env("USER", "lab").env("LANG", "C.UTF-8");
        command.env("PATH", format!("{}:{PATH}", self.root().join("bin").display()));
        command.current_dir(self.workspace()).stdin(Stdio::null());
        if let Some(id) = self.id {
            command.uid(id).gid(id);
        }
        command
    }

    /// Writes a file and any missing directories above it, and gives them to the lab's user. A relative
    /// `path` starts at the workspace.
    pub fn write(&self, path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        let path = self.workspace().join(path);
        let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
        if let Some(parent) = path.parent() {
            std::fs::create_dir_all(parent)?;
        }
        std::fs::write(&path, bytes)?;
        for created in missing {
            std::os::unix::fs::chown(created, self.id, self.id)?;
        }
        Ok(())
    }
}

/// Makes a hard link to `program` at `destination`, or a copy if that fails.
pub fn link_or_copy(program: &Path, destination: &Path) -> io::Result<()> {
    // `cp` does the copying, because a file that one of our threads holds open for writing cannot be run
    // (`ETXTBSY`).
    std::fs::hard_link(program, destination)
        .or_else(|_| finish(Command::new("cp").arg(program).arg(destination)))
}

/// Runs a command to its end. If it does not succeed, the error includes its standard error.
pub fn finish(command: &mut Command) -> io::Result<()> {
    let Output { status, stderr, .. } = command.output()?;
    let failure =
        || io::Error::other(format!("{command:?} ended with {status}\n{}", String::from_utf8_lossy(&stderr)));
    status.success().then_some(()).ok_or_else(failure)
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Returns a random secret, which no file or message could contain by chance.
pub fn canary() -> String {
    format!("canary{:016x}", RandomState::new().hash_one(0))
}

/// Returns the first of `programs` that is not on the lab's `PATH`.
pub fn missing<'a>(programs: &[&'a str]) -> Option<&'a str> {
    programs
        .iter()
        .copied()
        .find(|program| !PATH.split(':').any(|directory| Path::new(directory).join(program).exists()))
}

/// Reports that the current test was skipped. It writes directly to standard error, so that the test runner
/// does not capture the message.
pub fn skipped(reason: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    let _ = writeln!(io::stderr(), "skipped {test}: {reason}");
}
