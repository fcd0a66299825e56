//! Finds or prepares a v2 cgroup whose children can have controllers.
//!
//! Only the root cgroup may both hold processes and enable controllers for its children. In any other, this
//! process must be alone, and moves into a leaf cgroup for the length of the run.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::error::CgroupError;
use super::group::{OwnedCgroup, write};
use super::hierarchy::Hierarchy;
use super::systemd;

/// What a cgroup's files say about whether it can be the parent of ours.
#[derive(Clone, Debug, Default)]
struct CgroupFacts {
    writable: bool,
    root: bool,
    /// This process is the only one in the cgroup.
    alone: bool,
    /// The wanted controllers that the cgroup has, and has not yet enabled in `cgroup.subtree_control`.
    missing: Vec<String>,
    /// The cgroup has every controller that is wanted.
    complete: bool,
}

/// What must be done before a cgroup's children have the wanted controllers.
#[derive(Debug, PartialEq)]
enum Preparation {
    AlreadyEnabled,
    Enable,
    MoveToLeaf,
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum UnusableParent {
    #[error("this user cannot write to it")]
    NotWritable,
    #[error("it holds other processes, so it cannot pass controllers down")]
    HasOtherProcesses,
}

impl CgroupFacts {
    fn read(cgroup: &Path, wanted: &[&str]) -> Self {
        let text = |name| std::fs::read_to_string(cgroup.join(name)).unwrap_or_default();
        let offered = text("cgroup.controllers");
        let enabled = text("cgroup.subtree_control");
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

    fn preparation(&self) -> Result<Preparation, UnusableParent> {
        match self {
            Self { writable: false, .. } => Err(UnusableParent::NotWritable),
            Self { missing, .. } if missing.is_empty() => Ok(Preparation::AlreadyEnabled),
            Self { root: true, .. } => Ok(Preparation::Enable),
            Self { alone: true, .. } => Ok(Preparation::MoveToLeaf),
            _ => Err(UnusableParent::HasOtherProcesses),
        }
    }

    /// Returns whether to ask systemd for a scope instead. systemd takes back controllers that it did not
    /// enable, unless it has delegated the cgroup.
    fn wants_scope(&self, delegated: bool) -> bool {
        match self.preparation() {
            Ok(Preparation::AlreadyEnabled) => !self.complete && !self.root,
            Ok(Preparation::Enable | Preparation::MoveToLeaf) => !delegated,
            Err(_) => true,
        }
    }
}

/// The v2 cgroup in which we make ours. Dropping it undoes a move into a leaf, and disables the controllers
/// that were enabled from there.
pub struct ParentCgroup {
    pub hierarchy: Hierarchy,
    /// The leaf cgroup that this process moved into, and the controllers that it enabled from there.
    leaf: Option<(OwnedCgroup, Vec<String>)>,
}

impl ParentCgroup {
    /// Finds a parent, and enables those of the `wanted` controllers that it has. If none is wanted, it is
    /// enough that a child cgroup can be made.
    pub fn find(own: &Hierarchy, wanted: &[&str]) -> Result<Self, CgroupError> {
        let facts = CgroupFacts::read(&own.own_cgroup, wanted);
        if own.mount.is_some()
            && systemd::is_running()
            && facts.wants_scope(systemd::has_delegated(&own.own_cgroup))
        {
            return match systemd::enter_scope() {
                Ok(scope) => Self::prepare(&scope, &CgroupFacts::read(&scope.own_cgroup, wanted)),
                Err(refusal) => Self::prepare(own, &facts).map_err(|error| CgroupError::NoScope {
                    error: Box::new(error),
                    refusal: refusal.to_string(),
                }),
            };
        }
        Self::prepare(own, &facts)
    }

    fn prepare(hierarchy: &Hierarchy, facts: &CgroupFacts) -> Result<Self, CgroupError> {
        let refused = |reason: &dyn std::fmt::Display| CgroupError::UnusableParent {
            parent: hierarchy.own_cgroup.clone(),
            reason: reason.to_string(),
        };
        let mut parent = Self { hierarchy: hierarchy.clone(), leaf: None };
        let preparation = facts.preparation().map_err(|reason| refused(&reason))?;
        if preparation == Preparation::MoveToLeaf {
            parent.leaf = Some((
                OwnedCgroup::create(&hierarchy.own_cgroup).map_err(|error| refused(&error))?,
                facts.missing.clone(),
            ));
            enter(&parent.home()).map_err(|error| refused(&error))?;
        }
        // A controller that is refused is reported later, when its limit is set.
        for name in &facts.missing {
            let _ = parent.switch('+', name);
        }
        Ok(parent)
    }

    /// Returns the cgroup that this process belongs in during the run.
    pub fn home(&self) -> PathBuf {
        self.leaf.as_ref().map_or(&self.hierarchy.own_cgroup, |(leaf, _)| &leaf.path).clone()
    }

    fn switch(&self, sign: char, controller: &str) -> io::Result<()> {
        write(&self.hierarchy.own_cgroup.join("cgroup.subtree_control"), &format!("{sign}{controller}"))
    }
}

impl Drop for ParentCgroup {
    fn drop(&mut self) {
        if let Some((_, enabled)) = &self.leaf {
            for name in enabled {
                let _ = self.switch('-', name);
            }
            let _ = enter(&self.hierarchy.own_cgroup);
        }
    }
}

/// Moves this process into `cgroup`.
pub fn enter(cgroup: &Path) -> io::Result<()> {
    write(&cgroup.join("cgroup.procs"), "0")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the facts of a cgroup with these files.
    fn facts(offered: &str, enabled: &str, others: &str, root: bool) -> CgroupFacts {
        let directory = tempfile::tempdir().unwrap();
        let procs = format!("{others}{}\n", std::process::id());
        let files =
            [("controllers", offered), ("subtree_control", enabled), ("procs", &procs), ("type", "domain")];
        for (name, text) in &files[..4 - usize::from(root)] {
            std::fs::write(directory.path().join(format!("cgroup.{name}")), text).unwrap();
        }
        CgroupFacts::read(directory.path(), &["memory", "cpu"])
    }

    #[test]
    fn a_login_session_needs_a_scope_and_a_delegated_service_does_not() {
        let session = facts("cpu memory pids", "", "7\n", false);
        assert!(
            session.preparation().unwrap_err().to_string().contains("other processes")
                && session.wants_scope(true)
        );
        let service = facts("cpuset memory pids", "", "", false);
        assert_eq!(
            (service.preparation(), &service.missing[..]),
            (Ok(Preparation::MoveToLeaf), &["memory".to_owned()][..])
        );
        assert!(!service.wants_scope(true) && service.wants_scope(false));
        let foreign = CgroupFacts { writable: false, ..service };
        assert!(foreign.preparation().is_err() && foreign.wants_scope(true));
    }

    #[test]
    fn the_root_passes_controllers_down_whoever_is_in_it() {
        assert_eq!(facts("cpu memory", "memory", "1\n", true).preparation(), Ok(Preparation::Enable));
        let ready = facts("cpu memory", "cpu memory", "1\n", true);
        assert!(ready.preparation() == Ok(Preparation::AlreadyEnabled) && !ready.wants_scope(false));
    }

    #[test]
    fn a_cgroup_that_was_given_no_controller_asks_for_a_scope() {
        assert!(facts("pids", "", "7\n", false).wants_scope(false));
    }
}
