//! Starts the lab's namespaces, and puts commands in them.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::Lab;

/// The process that holds the namespaces. Everything that it started ends with it.
pub struct Network {
    holder: Child,
    /// Root makes no user namespace, in which it could not load eBPF programs.
    as_root: bool,
}

impl Network {
    /// `far_side` is the argument of `network.sh`.
    pub fn start(lab: &Lab, far_side: &str) -> io::Result<Self> {
        let directory = lab.root().join("net");
        lab.write(directory.join("network.sh"), include_str!("network.sh"))?;
        lab.write(directory.join("hosts.py"), include_str!("hosts.py"))?;
        lab.write(directory.join("mocks.py"), include_str!("mocks.py"))?;
        lab.write(directory.join("inference.py"), include_str!("inference.py"))?;
        lab.write(directory.join("sites.py"), include_str!("sites.py"))?;
        let mut holder = lab.command("unshare");
        let as_root = lab.id.is_none() && crate::is_root();
        holder.args(["--map-current-user", "--keep-caps"].iter().filter(|_| !as_root));
        holder.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "bash", "network.sh", far_side]);
        let holder = holder.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut network = Self { holder, as_root };
        match network.holder.stdout.take().and_then(|output| BufReader::new(output).lines().next()) {
            Some(Ok(line)) if line == "ready" => Ok(network),
            _ => Err(io::Error::other("the lab's network did not start")),
        }
    }

    /// `side` is a network namespace to take in place of the host's side.
    pub fn enter(&self, side: Option<&Path>, directory: &Path, program: &OsStr) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--preserve-credentials", "--user"].iter().filter(|_| !self.as_root));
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
