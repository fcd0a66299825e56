//! Starts the namespaces of the lab's closed network, and runs commands in them.
//!
//! Commands join its network and mount namespaces, but not its PID namespace.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::Lab;

/// The process that keeps the namespaces alive. Dropping this kills it, and everything that it started.
pub struct Network {
    holder: Child,
    /// Whether the lab runs as root. Root gets no user namespace, since it could not load eBPF programs in
    /// one.
    as_root: bool,
}

impl Network {
    /// Runs `network.sh` with the argument `far_side`, and waits until the network is ready.
    pub fn start(lab: &Lab, far_side: &str) -> io::Result<Self> {
        let directory = lab.root().join("net");
        lab.write(directory.join("network.sh"), include_str!("network.sh"))?;
        lab.write(directory.join("hosts.py"), include_str!("hosts.py"))?;
        lab.write(directory.join("mocks.py"), include_str!("mocks.py"))?;
        lab.write(directory.join("inference.py"), include_str!("inference.py"))?;
        lab.write(directory.join("sites.py"), include_str!("sites.py"))?;
        let mut holder = lab.command("unshare");
        let as_root = lab.id.is_none() && crate::is_root();
        if !as_root {
            holder.args(["--map-current-user", "--keep-caps"]);
        }
        holder.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "bash", "network.sh", far_side]);
        let holder = holder.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut network = Self { holder, as_root };
        match network.holder.stdout.take().and_then(|output| BufReader::new(output).lines().next()) {
            Some(Ok(line)) if line == "ready" => Ok(network),
            _ => Err(io::Error::other("the lab's network did not start")),
        }
    }

    /// Returns a command that runs `program` in the namespaces. It runs on the host's side of the network,
    /// unless `side` is the path of another network namespace.
    pub fn enter(&self, side: Option<&Path>, directory: &Path, program: &OsStr) -> Command {
        let mut command = Command::new("nsenter");
        if !self.as_root {
            command.args(["--preserve-credentials", "--user"]);
        }
        command.arg(side.map_or_else(|| "--net".to_owned(), |side| format!("--net={}", side.display())));
        command.args(["--mount", "--target"]).arg(self.holder.id().to_string());
        command.args(["env", "--chdir"]).arg(directory).arg(program);
        command
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        let _ = self.holder.wait();
    }
}
