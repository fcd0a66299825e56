//! Takes snapshots of a running sandbox's copy-on-write layer, forks it, and rolls it back.
//!
//! The sandbox's processes are stopped meanwhile, so that a snapshot is of one moment, and then go on.

use std::collections::HashSet;
use std::path::PathBuf;

use aee_audit::ControlActivity;
use aee_confine::Order;
use aee_control::{InvalidName, check_name};
use aee_layers::{LiveState, MappedFiles};
use aee_quota::{PauseGuard, ProcessTree};
use procfs::process::{MMPermissions, MMapPath, Process};
use rustix::process::Pid;

use super::Session;
use crate::network::raise_descriptor_limit;

const TURN_PREFIX: &str = "turn-";

#[derive(Debug, thiserror::Error)]
pub(super) enum SnapshotError {
    #[error("the sandbox has no layer; start it with --copy-on-write")]
    NoLayer,
    #[error(transparent)]
    Name(#[from] InvalidName),
    #[error(transparent)]
    Layers(#[from] aee_layers::Error),
}

impl Session<'_> {
    pub(super) fn snapshot(&mut self, label: &str) -> Result<String, SnapshotError> {
        check_name(label)?;
        let _still = self.with_still_layer(|layer, mapped| layer.snapshot(label, mapped))?;
        Ok(self.note(ControlActivity::Snapshot, label, format!("saved as {label}")))
    }

    pub(super) fn rollback(&mut self, label: &str) -> Result<String, SnapshotError> {
        let _still = self.with_still_layer(|layer, mapped| layer.rollback(label, mapped))?;
        Ok(self.note(ControlActivity::Rollback, label, format!("back at {label}")))
    }

    pub(super) fn fork(&mut self, name: &str) -> Result<String, SnapshotError> {
        check_name(name)?;
        let _still = self.with_still_layer(|layer, mapped| layer.fork(name, mapped))?;
        Ok(self.note(ControlActivity::Fork, name, format!("forked as {name}")))
    }

    pub(super) fn capture(&mut self) -> Result<String, SnapshotError> {
        self.with_still_layer(LiveState::capture).map(|_| "captured".to_owned())
    }

    /// Takes a snapshot for the model turns that wait, unless one already has the files as they are.
    pub(super) fn snapshot_turn(&mut self) {
        let _waiting = self.turns.as_ref().map(|turns| turns.take());
        let Some(layered) = self.run.layered else { return };
        if layered.live().is_in_a_snapshot(&mapped_files(self.init_pid)) {
            return;
        }
        let number = |label: &String| label.strip_prefix(TURN_PREFIX)?.parse::<u32>().ok();
        let next =
            layered.live().labels().iter().filter_map(number).max().map_or(0, |last| u64::from(last) + 1);
        if let Err(error) = self.snapshot(&format!("{TURN_PREFIX}{next}")) {
            self.network.recorder.notices.say(format!("this turn has no snapshot: {error}"));
        }
    }

    /// Runs `work` with the processes stopped. They stay so until the result is dropped, so that no change of
    /// theirs comes between the work and its record.
    fn with_still_layer(
        &mut self,
        work: impl FnOnce(&mut LiveState, &MappedFiles) -> Result<(), aee_layers::Error>,
    ) -> Result<Option<PauseGuard>, SnapshotError> {
        let layered = self.run.layered.ok_or(SnapshotError::NoLayer)?;
        raise_descriptor_limit();
        let still = self.limits.hold_still();
        work(&mut layered.live(), &mapped_files(self.init_pid))?;
        Ok(still)
    }

    fn note(&self, activity: ControlActivity, subject: &str, done: String) -> String {
        self.order(&Order::ReportAgain);
        self.record(activity, format!("{} {subject}", activity.name().to_lowercase()), &done);
        done
    }
}

/// Returns the files that the sandbox's processes can change through shared memory.
fn mapped_files(init: Pid) -> HashSet<PathBuf> {
    let members = ProcessTree::new(init).members().unwrap_or_default();
    let maps = members.into_iter().filter_map(|pid| Process::new(pid).ok()?.maps().ok()).flatten();
    maps.filter(|map| map.perms.contains(MMPermissions::WRITE | MMPermissions::SHARED))
        .filter_map(|map| if let MMapPath::Path(path) = map.pathname { Some(path) } else { None })
        .collect()
}
