//! Asks systemd for a transient scope whose subtree is delegated to us.
//!
//! The request is made by running `busctl`, so no D-Bus library is linked.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use super::group::fresh_name;
use super::hierarchy::{Hierarchies, Hierarchy};

/// Where `busctl` may be. It is never looked up in `PATH`, which may hold a directory that a sandbox can
/// write.
const BUSCTL: [&str; 3] = ["/usr/bin/busctl", "/bin/busctl", "/run/current-system/sw/bin/busctl"];

/// Why systemd gave no scope.
#[derive(Debug, thiserror::Error)]
pub enum ScopeError {
    #[error("busctl is not installed")]
    NoBusctl,
    #[error(transparent)]
    Spawn(#[from] std::io::Error),
    /// This is what `busctl` wrote to its standard error.
    #[error("{0}")]
    Refused(String),
    #[error("it did not start within 5 seconds")]
    TimedOut,
}

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").exists()
}

/// Returns whether systemd has marked this cgroup as delegated, and so keeps out of it.
pub fn has_delegated(cgroup: &Path) -> bool {
    let mut value = [0; 1];
    rustix::fs::getxattr(cgroup, "user.delegate", &mut value).is_ok() && value == *b"1"
}

/// Moves this process into a new scope, which systemd removes when it is empty.
pub fn enter_scope() -> Result<Hierarchy, ScopeError> {
    let program = BUSCTL.iter().find(|path| Path::new(path).exists()).ok_or(ScopeError::NoBusctl)?;
    let name = fresh_name() + ".scope";
    let user = rustix::process::geteuid();
    // Clients that start a server for the user, as MCP's do, leave this variable out.
    let runtime =
        std::env::var_os("XDG_RUNTIME_DIR").unwrap_or_else(|| format!("/run/user/{}", user.as_raw()).into());
    let output = Command::new(program)
        .args(request(&name, std::process::id(), user.is_root()))
        .env("XDG_RUNTIME_DIR", runtime)
        .stdin(Stdio::null())
        .output()?;
    if !output.status.success() {
        return Err(ScopeError::Refused(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
    }
    // The answer only says that the job is queued.
    for _ in 0..2500 {
        if let Some(scope) = Hierarchies::read().unified().filter(|found| found.own_cgroup.ends_with(&name)) {
            return Ok(scope.clone());
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Err(ScopeError::TimedOut)
}

fn request(name: &str, pid: u32, root: bool) -> Vec<String> {
    let manager = if root { "--system" } else { "--user" };
    let call = "call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit";
    let properties = format!("3 PIDs au 1 {pid} Delegate b true CollectMode s inactive-or-failed");
    let words = format!("{manager} --timeout=5 {call} ssa(sv)a(sa(sv)) {name} fail {properties} 0");
    words.split(' ').map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_ordinary_user_asks_their_own_manager_to_delegate() {
        let words = super::request("a.scope", 42, false).join(" ");
        assert!(
            words.starts_with("--user ") && words.contains(" a.scope fail 3 PIDs au 1 42 Delegate b true "),
            "{words}"
        );
        assert_eq!(super::request("a.scope", 42, true)[0], "--system");
    }
}
