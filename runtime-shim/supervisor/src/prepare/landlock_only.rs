//! Converts a prepared sandbox to `landlock_only` mode, in which it has no namespaces.
//!
//! Landlock grants and a table of would-be mounts replace the mount steps, private directories become real
//! ones on the host, and the gateway listens on the host's network. The broker stands in for the rest.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_broker::{HostBroker, RootSetup, Routes};
use aee_confine::{Channel, Context, Failure, LandlockOnly};
use aee_enforcement::{Host, LandlockOnlyReason, NO_LANDLOCK};
use aee_files::{LandlockOnlyRoot, NO_LISTENER, Unenforced};
use aee_plan::{Access, Effect, Files};
use aee_quota::{MemoryStores, TemporaryTree, UnlinkedFiles};
use rustix::process::Pid;

use super::Prepared;
use crate::error::Error;
use crate::options::Options;

/// What the supervisor holds for a sandbox in place of its namespaces.
pub struct LandlockOnlyMode {
    pub root: LandlockOnlyRoot,
    /// The original destination of each connection that the broker has led to the gateway.
    routes: Arc<Routes>,
    /// The unlinked tmpfs files that still count toward `limit memory`.
    unlinked: UnlinkedFiles,
}

/// Returns why this launch cannot do without namespaces, if it cannot.
fn obstacle(options: &Options, host: &Host) -> Option<&'static str> {
    if options.direct {
        Some("--network direct needs them")
    } else if options.copy_on_write {
        Some("--copy-on-write needs them")
    } else if host.landlock_abi == 0 {
        Some(NO_LANDLOCK)
    } else if !aee_quota::shows_own_processes() {
        Some("/proc belongs to another PID namespace; mount a fresh one")
    } else {
        None
    }
}

impl Prepared {
    /// Readies the sandbox for an attempt without namespaces. `cause` is what the host refused, if anything.
    pub fn use_landlock_only(&mut self, options: &Options, cause: Option<Failure>) -> Result<(), Error> {
        if let Some(obstacle) = obstacle(options, &self.host) {
            let why = format!("cannot go on without namespaces: {obstacle}");
            return Err(match cause {
                Some(cause) => Error::NoIsolation(cause, why),
                None => Error::Refused(why),
            });
        }
        let plan = &options.plan;
        let sandbox = &mut self.sandbox;
        let root = aee_files::landlock_only_root(&self.view, &sandbox.steps, self.host.has_listener)
            .step("make the private directories in TMPDIR or /tmp")?;
        sandbox.landlock_only = Some(LandlockOnly {
            grants: root.grants.clone(),
            broker_grants: root.broker_grants.clone(),
            scratch: root.scratch_directories().map(Path::to_owned).collect(),
            directory: root.table.real(&sandbox.directory),
        });
        // Outside a user namespace RLIMIT_NPROC would count the user's other processes too.
        sandbox.limits.processes = None;
        // There is no tmpfs of the sandbox's own to give a size.
        sandbox.limits.private_bytes = None;
        let routes =
            self.gateway_setup.open_for_landlock_only(&plan.network).step("open the gateway's sockets")?;
        if root.table.starting_at("/tmp".as_ref()).is_some_and(|mount| mount.access.contains(Access::WRITE)) {
            sandbox.environment.entry("TMPDIR".into()).or_insert_with(|| "/tmp".into());
        }
        if !self.host.has_listener {
            self.do_without_broker(&plan.files, &root);
        }
        self.host.lacking.clear();
        self.host.landlock_only = Some(LandlockOnlyReason { cause });
        let regions = root.regions.clone();
        self.landlock_only_mode = Some(LandlockOnlyMode { root, routes, unlinked: UnlinkedFiles::default() });
        self.choose_brokered_calls(options, regions)
    }

    /// Adapts to a host with no seccomp listener. No broker then redirects the sandbox's paths, so only
    /// variables can lead a program to its private directories, and nothing inside a grant can be covered.
    fn do_without_broker(&mut self, files: &Files, root: &LandlockOnlyRoot) {
        for value in self.sandbox.environment.values_mut() {
            if let Some(mount) = root.table.starting_at(value.as_ref()) {
                *value = mount.source.clone().into();
            }
        }
        let last_grant = files.rules.iter().rfind(|rule| rule.effect == Effect::Allow);
        if let Some(rule) = last_grant.filter(|_| !root.covered.is_empty()) {
            let path =
                Vec::from_iter(root.covered.iter().map(|(path, _)| self.view.places.spell(path))).join(", ");
            let reason =
                format!("{NO_LISTENER}, and with no namespaces {path} cannot be left out of a grant");
            self.host.unenforced.push(Unenforced { origin: rule.origin.clone(), reason });
        }
    }
}

impl LandlockOnlyMode {
    /// Returns the places outside its processes in which the sandbox can use memory.
    pub fn memory_stores(&self, init: Pid) -> MemoryStores {
        let is_private =
            |source: &Path| self.root.scratch_directories().any(|scratch| source.starts_with(scratch));
        let private = self
            .root
            .table
            .all()
            .filter(|mount| mount.access.contains(Access::WRITE) && is_private(&mount.source));
        MemoryStores {
            private: None,
            temporary: private.filter_map(|mount| TemporaryTree::at(&mount.source)).collect(),
            unlinked: Arc::clone(&self.unlinked),
            segments: File::open("/proc/sysvipc/shm").ok(),
            segments_creator: Some(init.as_raw_pid()),
        }
    }

    /// Opens each of these private directories, which are given by their paths in the sandbox.
    pub fn open_directories(&self, directories: &[PathBuf]) -> Vec<(PathBuf, OwnedFd)> {
        let open = |path: &PathBuf| Some((path.clone(), File::open(self.root.table.real(path)).ok()?.into()));
        directories.iter().filter_map(open).collect()
    }

    /// Returns what the broker needs to resolve paths as if the mounts existed.
    pub fn root_setup(&self) -> RootSetup {
        RootSetup { table: self.root.table.clone(), links: self.root.links.clone() }
    }

    /// Returns the part of the broker that runs in the supervisor, and serves the calls sent over
    /// `forwarded`.
    pub fn host_broker(&self, forwarded: Channel) -> HostBroker {
        HostBroker { forwarded, routes: Arc::clone(&self.routes), unlinked: Arc::clone(&self.unlinked) }
    }
}
