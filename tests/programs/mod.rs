//! Sandboxes for programs: `start` and `exec`, their protocol, snapshots while a sandbox runs, and the SDK.

mod exec;
mod lifetime;
mod protocol;
mod sdk;
mod snapshots;

/// The same tests, where there are no namespaces.
#[expect(clippy::duplicate_mod, reason = "the module's name chooses the mode")]
#[path = "."]
mod landlock_only {
    mod exec;
    mod lifetime;
    mod protocol;
}

use std::process::Command;

use crate::support::{Lab, Run};

/// A started sandbox, which ends when this is dropped, or with the tests' process.
pub struct Started<'a> {
    lab: &'a Lab,
    name: String,
    pub status: serde_json::Value,
}

impl Lab {
    #[track_caller]
    pub fn start(&self, name: &str, rules: &str, flags: &[&str]) -> Started<'_> {
        let mut start = self.command("aee-shim");
        start.args(["start", "--format", "json", "--name", name, "-p"]).arg(self.policy(rules));
        start.args(["--owner", &std::process::id().to_string()]).args(flags);
        start.env("SSL_CERT_FILE", self.root().join("net/cert.pem"));
        let reply: serde_json::Value = serde_json::from_str(&Run::of(&mut start).ok()).unwrap();
        Started { lab: self, name: name.to_owned(), status: reply["sandbox"].clone() }
    }
}

impl Started<'_> {
    pub fn command(&self, flags: &[&str], script: &str) -> Command {
        let mut exec = self.lab.command("aee-shim");
        exec.args(["exec", &self.name]).args(flags).args(["--", "bash", "-c", script]);
        exec
    }

    pub fn exec(&self, script: &str) -> Run {
        Run::of(&mut self.command(&[], script))
    }

    /// Returns whether a process inside has this command line.
    pub fn runs(&self, line: &str) -> bool {
        self.exec("ps -eo args").ok().lines().any(|found| found == line)
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        self.lab.try_host(&format!("aee-shim kill {}", self.name));
    }
}
