//! Gets a v2 cgroup whose children can have controllers.
//!
//! Only the root may hold processes and pass controllers down at once. Anywhere else this
//! process must be alone, and steps into a leaf for the length of the run.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::group::{Group, write};
use super::hierarchy::Hierarchy;
use super::systemd;

/// What a cgroup's files say, as far as the choice goes.
#[derive(Clone, Debug, Default)]
struct Facts {
    writable: bool,
    root: bool,
    alone: bool,
    /// It has controllers to pass down, among those wanted, that it does not pass down yet.
    missing: Vec<String>,
    /// It has every controller that is wanted.
    complete: bool,
}

#[derive(Debug, PartialEq)]
enum Way {
    AsItIs,
    Enable,
    StepAside,
}

impl Facts {
    fn read(cgroup: &Path, wanted: &[&str]) -> Self {
        let text = |name| std::fs::read_to_string(cgroup.join(name)).unwrap_or_default();
        let (offered, enabled) = (text("cgroup.controllers"), text("cgroup.subtree_control"));
        let has = |list: &str, name: &str| list.split_whitespace().any(|listed| listed == name);
        let missing = wanted.iter().filter(|name| has(&offered, name) && !has(&enabled, name));
        Self {
            writable: [cgroup, &cgroup.join("cgroup.procs")]
                .iter()
                .all(|path| access(*path, Access::WRITE_OK).is_ok()),
            root: !cgroup.join("cgroup.type").exists(),
            alone: text("cgroup.procs").trim() == std::process::id().to_string(),
            missing: missing.map(|name| (*name).to_owned()).collect(),
            complete: wanted.iter().all(|name| has(&offered, name) || *name == super::DEVICE_MEMORY),
        }
    }

    fn way(&self) -> Result<Way, &'static str> {
        match self {
            Self { writable: false, .. } => Err("this user cannot write to it"),
            Self { missing, .. } if missing.is_empty() => Ok(Way::AsItIs),
            Self { root: true, .. } => Ok(Way::Enable),
            Self { alone: true, .. } => Ok(Way::StepAside),
            _ => Err("it holds other processes, so it cannot pass controllers down"),
        }
    }

    /// systemd takes back controllers that it did not enable, unless it has delegated the cgroup.
    fn wants_scope(&self, delegated: bool) -> bool {
        match self.way() {
            Ok(Way::AsItIs) => !self.complete && !self.root,
            Ok(Way::Enable | Way::StepAside) => !delegated,
            Err(_) => true,
        }
    }
}

/// A cgroup to make ours in. Dropping it undoes what was done to it.
pub struct Parent {
    pub hierarchy: Hierarchy,
    /// Where this process waits, and the controllers that it enabled from there.
    aside: Option<(Group, Vec<String>)>,
}

impl Parent {
    /// Passes down those of `wanted` that it has. With none wanted, only a child's own cgroup is needed.
    pub fn find(own: &Hierarchy, wanted: &[&str]) -> Result<Self, String> {
        let facts = Facts::read(&own.own, wanted);
        if own.mount.is_some() && systemd::is_running() && facts.wants_scope(systemd::has_delegated(&own.own))
        {
            return match systemd::enter_scope() {
                Ok(scope) => Self::prepare(&scope, &Facts::read(&scope.own, wanted)),
                Err(refusal) => Self::prepare(own, &facts)
                    .map_err(|reason| format!("{reason}; and systemd gave no scope: {refusal}")),
            };
        }
        Self::prepare(own, &facts)
    }

    fn prepare(hierarchy: &Hierarchy, facts: &Facts) -> Result<Self, String> {
        let refused = |reason: &dyn std::fmt::Display| {
            format!("cannot use the cgroup {}: {reason}", hierarchy.own.display())
        };
        let mut parent = Self { hierarchy: hierarchy.clone(), aside: None };
        let way = facts.way().map_err(|reason| refused(&reason))?;
        if way == Way::StepAside {
            parent.aside = Some((
                Group::create(&hierarchy.own).map_err(|error| refused(&error))?,
                facts.missing.clone(),
            ));
            enter(&parent.home()).map_err(|error| refused(&error))?;
        }
        // One that is refused shows when its limit is set.
        facts.missing.iter().for_each(|name| drop(parent.switch('+', name)));
        Ok(parent)
    }

    /// The cgroup that this process belongs in.
    pub fn home(&self) -> PathBuf {
        self.aside.as_ref().map_or(&self.hierarchy.own, |(leaf, _)| &leaf.path).clone()
    }

    fn switch(&self, sign: char, controller: &str) -> io::Result<()> {
        write(&self.hierarchy.own.join("cgroup.subtree_control"), &format!("{sign}{controller}"))
    }
}

impl Drop for Parent {
    fn drop(&mut self) {
        if let Some((_, enabled)) = &self.aside {
            enabled.iter().for_each(|name| drop(self.switch('-', name)));
            let _ = enter(&self.hierarchy.own);
        }
    }
}

/// Moves this process.
pub fn enter(cgroup: &Path) -> io::Result<()> {
    write(&cgroup.join("cgroup.procs"), "0")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cgroup with these files.
    fn facts(offered: &str, enabled: &str, others: &str, root: bool) -> Facts {
        let directory = tempfile::tempdir().unwrap();
        let procs = format!("{others}{}\n", std::process::id());
        let files =
            [("controllers", offered), ("subtree_control", enabled), ("procs", &procs), ("type", "domain")];
        for (name, text) in &files[..4 - usize::from(root)] {
            std::fs::write(directory.path().join(format!("cgroup.{name}")), text).unwrap();
        }
        Facts::read(directory.path(), &["memory", "cpu"])
    }

    #[test]
    fn a_login_session_needs_a_scope_and_a_delegated_service_does_not() {
        let session = facts("cpu memory pids", "", "7\n", false);
        assert!(session.way().unwrap_err().contains("other processes") && session.wants_scope(true));
        let service = facts("cpuset memory pids", "", "", false);
        assert_eq!((service.way(), &service.missing[..]), (Ok(Way::StepAside), &["memory".to_owned()][..]));
        assert!(!service.wants_scope(true) && service.wants_scope(false));
        let foreign = Facts { writable: false, ..service };
        assert!(foreign.way().is_err() && foreign.wants_scope(true));
    }

    #[test]
    fn the_root_passes_controllers_down_whoever_is_in_it() {
        assert_eq!(facts("cpu memory", "memory", "1\n", true).way(), Ok(Way::Enable));
        let ready = facts("cpu memory", "cpu memory", "1\n", true);
        assert!(ready.way() == Ok(Way::AsItIs) && !ready.wants_scope(false));
    }

    #[test]
    fn a_cgroup_that_was_given_no_controller_asks_for_a_scope() {
        assert!(facts("pids", "", "7\n", false).wants_scope(false));
    }
}
