//! Keeps the names with their locks and snapshots, and removes the layers that no name holds.
//!
//! Each name is one small file, which is replaced by rename. Several names and snapshots may share a layer.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aee_plan::Labels;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bases::Bases;
use crate::encoded::Encoded;
use crate::journal::Journal;
use crate::namespace::enter_mount_namespace;
use crate::{Error, PathContext, Result, encoded, fresh_id, lstat, names_in, remove};

pub const FORMAT: u32 = 3;
/// A layer has a file of this name once its work has been applied to the workspace.
const APPLIED: &str = "applied";
/// This much room is set aside, and given up when the disk is full, so that the turn that filled it can still
/// be listed and rolled back.
const RESERVE_BYTES: u64 = 256 << 10;
const LOCK_ATTEMPTS: usize = 25;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_NAMES_LISTED: usize = 20;

/// The directory that holds all of this user's names and layers.
#[derive(Clone)]
pub struct Store {
    pub(crate) path: PathBuf,
    pub(crate) home: PathBuf,
    /// The way to `path` could not be examined, so it may have a link in it. No layer is mounted then.
    pub(crate) fault: Option<aee_files::IoFault>,
}

/// All that a name holds, as its file stores it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerStack {
    pub(crate) format: u32,
    #[serde(with = "encoded")]
    pub workspace: PathBuf,
    /// The git directory that the layers cover too, where that is outside the workspace.
    #[serde(default)]
    pub(crate) repository: Option<Encoded>,
    /// The IDs of the layers, the lowest first.
    pub(crate) layers: Vec<String>,
    /// The top layer is this name's alone, and takes writes.
    pub(crate) open: bool,
    /// The layers of each snapshot, by its label.
    pub snapshots: BTreeMap<String, Vec<String>>,
    /// While a sandbox runs, these are the sealed layers that hold its files as they were last captured.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) captured: Vec<String>,
    /// The snapshots that lack something which an `apply` has since put in the workspace.
    #[serde(default)]
    pub(crate) outdated: BTreeSet<String>,
    /// The layers of its snapshots that this name has applied itself, which `outdated` accounts for.
    #[serde(default)]
    pub(crate) accounted: BTreeSet<String>,
    /// The labels that its sandboxes have gained. A fork has them too, and no rollback takes one away.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The bases of the paths that a partial `apply` has changed on the host.
    pub(crate) applied: Bases,
    /// The journal of an apply that is under way, or was interrupted.
    pub(crate) applying: Option<Journal>,
}

/// A name with its lock held, so that nothing else uses it while this lasts.
pub struct LockedName {
    pub store: Store,
    pub name: String,
    pub stack: LayerStack,
    _lock: File,
}

impl Store {
    pub fn new(home: &Path) -> Self {
        let state = aee_files::resolve(&aee_files::state_directory(home));
        Self { path: state.path.join("layers"), home: home.to_owned(), fault: state.fault }
    }

    pub(crate) fn layer(&self, id: &str) -> PathBuf {
        self.path.join("data").join(id)
    }

    fn stack_file(&self, name: &str) -> PathBuf {
        self.path.join(format!("names/{name}.json"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.stack_file(name).exists()
    }

    /// Whether `name` has changes that are not applied. A name whose file cannot be read counts as having
    /// some.
    pub fn holds_work(&self, name: &str) -> bool {
        let has_work = |stack: LayerStack| !stack.layers.is_empty() || stack.applying.is_some();
        self.stack_file(name).exists() && read_json(&self.stack_file(name)).map_or(true, has_work)
    }

    /// Returns each name in order, with what it holds.
    pub fn list(&self) -> Vec<(String, Result<LayerStack>)> {
        let files = names_in(&self.path.join("names")).unwrap_or_default();
        let mut names: Vec<_> =
            files.iter().filter_map(|file| file.to_str()?.strip_suffix(".json")).collect();
        names.sort_unstable();
        names.into_iter().map(|name| (name.to_owned(), read_json(&self.stack_file(name)))).collect()
    }

    fn lock(&self, name: &str) -> Result<File> {
        let path = self.path.join(format!("names/{name}.lock"));
        // The last process of a run that was killed may need a moment to let go.
        for _ in 0..LOCK_ATTEMPTS {
            let file = File::create(&path).at("create", &path)?;
            let is_named = |file: &File| file.metadata().is_ok_and(|found| found.nlink() > 0);
            if file.try_lock().is_ok() && is_named(&file) {
                return Ok(file);
            }
            std::thread::sleep(LOCK_RETRY_DELAY);
        }
        Err(Error(format!("{name} is in use; this can be done once its sandbox has ended")))
    }

    /// Locks `name` and reads its file. A new name gets an empty stack over `workspace`, which is not saved
    /// yet.
    pub(crate) fn lock_or_create_name(&self, name: &str, workspace: &Path) -> Result<LockedName> {
        for part in ["names", "data"].map(|part| self.path.join(part)) {
            aee_files::create_private(&part).at("create", &part)?;
        }
        let _lock = self.lock(name)?;
        let file = self.stack_file(name);
        let fresh =
            || LayerStack { format: FORMAT, workspace: workspace.to_owned(), ..LayerStack::default() };
        let stack = if lstat(&file)?.is_some() {
            LayerStack { format: FORMAT, captured: Vec::new(), ..read_json(&file)? }
        } else {
            fresh()
        };
        Ok(LockedName { store: self.clone(), name: name.to_owned(), stack, _lock })
    }

    /// Locks a name that must exist.
    pub(crate) fn lock_name(&self, name: &str) -> Result<LockedName> {
        let unknown = || {
            let known: Vec<_> = self.list().into_iter().map(|(name, _)| name).collect();
            let others =
                if known.is_empty() { String::new() } else { format!("; there are: {}", list_some(known)) };
            Error(format!("there is no copy-on-write layer named {name}{others}"))
        };
        lstat(&self.stack_file(name))?.ok_or_else(unknown)?;
        Some(self.lock_or_create_name(name, Path::new(""))?)
            .filter(|locked| locked.stack.workspace.is_absolute())
            .ok_or_else(unknown)
    }

    /// Records the present layers of `name` under `label`, and seals the top one.
    pub fn snapshot(&self, name: &str, label: &str) -> Result<()> {
        let mut locked = self.lock_name(name)?.without_unfinished_apply()?;
        locked.label(label, locked.stack.layers.clone())?;
        locked.stack.open = false;
        locked.save()
    }

    /// Returns `name` to a snapshot. Later snapshots are kept, and the layers that none of them holds are
    /// removed at the next run.
    pub fn rollback(&self, name: &str, label: &str) -> Result<()> {
        let mut locked = self.lock_name(name)?.without_unfinished_apply()?;
        (locked.stack.layers, locked.stack.open) =
            (locked.layers_to_return_to(label, &locked.stack.layers)?, false);
        locked.save()?;
        self.mark_untidy();
        if self.path.join("reserve").exists() {
            return Ok(());
        }
        // The disk has been full, so the room is needed now.
        enter_mount_namespace().and_then(|()| self.tidy()).map(|()| self.set_room_aside())
    }

    /// Makes the name `new`, which shares the layers and snapshots of `name`.
    pub fn fork(&self, name: &str, new: &str) -> Result<()> {
        let mut locked = self.lock_name(name)?.without_unfinished_apply()?;
        let twin = self.claim_new_name(new)?;
        if std::mem::take(&mut locked.stack.open) {
            locked.save()?;
        }
        twin.start_at(&locked.stack, locked.stack.layers.clone())
    }

    /// Locks a name that must not exist yet.
    pub(crate) fn claim_new_name(&self, new: &str) -> Result<LockedName> {
        let taken =
            || Error(format!("there is already a layer named {new}; choose another name, or discard that"));
        let twin = Some(new).filter(|new| !self.stack_file(new).exists()).ok_or_else(taken)?;
        Some(self.lock_or_create_name(twin, Path::new(""))?)
            .filter(|twin| !twin.stack.workspace.is_absolute())
            .ok_or_else(taken)
    }

    /// Returns a name whose sandbox is running, with the layers that were last captured in place of its own.
    /// They are sealed, and stay for as long as the result does. Nothing may be saved through it.
    pub(crate) fn read_captured(&self, name: &str) -> Result<LockedName> {
        let _lock = self.prevent_tidying()?;
        let mut stack: LayerStack = read_json(&self.stack_file(name))?;
        stack.layers = std::mem::take(&mut stack.captured);
        Ok(LockedName { store: self.clone(), name: name.to_owned(), stack, _lock })
    }

    /// Removes `name`, even if its file is damaged, and the layers that only it held.
    pub fn discard(&self, name: &str) -> Result<()> {
        let is_damaged = || {
            let bytes = std::fs::read(self.stack_file(name));
            bytes.is_ok_and(|bytes| serde_json::from_slice::<FormatOnly>(&bytes).is_err())
        };
        let _held = if is_damaged() {
            self.lock(name)?
        } else {
            self.lock_name(name)?.without_unfinished_apply()?._lock
        };
        self.forget(name)?;
        // Without the namespace, only a directory that the sandbox closed to its owner stays.
        let _ = enter_mount_namespace();
        self.tidy()
    }

    pub(crate) fn forget(&self, name: &str) -> Result<()> {
        let file = self.stack_file(name);
        remove(&file).and_then(|()| remove(&file.with_extension("lock")))
    }

    /// Tells the forks that share this layer, which may be running, that its work is in the workspace.
    pub(crate) fn mark_applied(&self, id: &str) {
        // If the disk is too full for this, only the name that was applied knows.
        let _ = File::create(self.layer(id).join(APPLIED));
    }

    /// Notes that some layer may have lost its last holder, so that the next run calls `tidy`.
    pub(crate) fn mark_untidy(&self) {
        // If the disk is too full for this, the next discard still clears up.
        let _ = File::create(self.path.join("untidy"));
    }

    /// Keeps `tidy` from removing layers while a name comes to hold them, until the returned lock is dropped.
    pub(crate) fn prevent_tidying(&self) -> Result<File> {
        File::open(&self.path).and_then(|store| store.lock_shared().map(|()| store)).at("lock", &self.path)
    }

    /// Removes a layer that no name holds any longer. If something may be reading it, the next run does.
    pub(crate) fn remove_unheld(&self, id: &str) {
        let is_unread = File::open(&self.path).is_ok_and(|store| store.try_lock().is_ok());
        if !is_unread || remove(&self.layer(id)).is_err() {
            self.mark_untidy();
        }
    }

    /// Allocates the reserve, unless it exists.
    pub(crate) fn set_room_aside(&self) {
        let path = self.path.join("reserve");
        if let Ok(file) = File::create_new(&path)
            && rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, RESERVE_BYTES)
                == Err(rustix::io::Errno::NOSPC)
        {
            let _ = std::fs::remove_file(path);
        }
    }

    pub(crate) fn is_untidy(&self) -> bool {
        self.path.join("untidy").exists()
    }

    /// Removes the layers that no name or snapshot holds. It removes nothing while some name cannot be read,
    /// since that could hold any layer.
    pub(crate) fn tidy(&self) -> Result<()> {
        let data = self.path.join("data");
        let alone =
            File::open(&self.path).and_then(|store| store.lock().map(|()| store)).at("lock", &self.path)?;
        names_in(&self.path.join("names"))?;
        let Ok(stacks) = self.list().into_iter().map(|(_, stack)| stack).collect::<Result<Vec<_>>>() else {
            return Ok(());
        };
        let held: HashSet<_> = stacks
            .iter()
            .flat_map(|stack| stack.snapshots.values().chain([&stack.layers, &stack.captured]).flatten())
            .collect();
        let mut unheld = names_in(&data)?;
        unheld.retain(|id| id.to_str().is_some_and(|id| !held.contains(&id.to_owned())));
        remove(&self.path.join("untidy"))?;
        // No name can come to hold these again, so others need not wait for them to go.
        drop(alone);
        let gone = |id| {
            remove(&data.join(&id)).or_else(|error| if data.join(id).exists() { Err(error) } else { Ok(()) })
        };
        unheld.into_iter().try_for_each(gone)
    }
}

impl LayerStack {
    /// Updates the snapshots once the present layers have been applied. `is_whole` says that all their
    /// changes were made.
    pub(crate) fn note_applied(&mut self, is_whole: bool) {
        for (label, layers) in &mut self.snapshots {
            if !layers.starts_with(&self.layers) {
                self.outdated.insert(label.clone());
            } else if is_whole && *layers == self.layers {
                layers.clear();
            }
        }
        self.accounted.extend(self.layers.iter().cloned());
        self.accounted
            .retain(|id| self.snapshots.values().flatten().chain(&self.layers).any(|held| held == id));
    }

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty() && self.snapshots.is_empty() && self.applying.is_none()
    }
}

impl LockedName {
    /// Makes `layers` the snapshot `label`. A label is never moved.
    pub fn label(&mut self, label: &str, layers: Vec<String>) -> Result<()> {
        let is_another = |known: &Vec<String>| *known != layers || self.stack.outdated.contains(label);
        if self.stack.snapshots.get(label).is_some_and(is_another) {
            let name = &self.name;
            return Err(Error(format!(
                "{name} already has another snapshot named {label}; choose a new label"
            )));
        }
        self.stack.snapshots.insert(label.to_owned(), layers);
        Ok(())
    }

    /// Returns the layers of the snapshot `label`, unless going back there from `present` would drop work that
    /// has been applied.
    pub fn layers_to_return_to(&self, label: &str, present: &[String]) -> Result<Vec<String>> {
        let Self { name, stack, store, .. } = self;
        let Some(layers) = stack.snapshots.get(label) else {
            let known = list_some(stack.snapshots.keys().cloned().collect());
            return Err(Error(format!("{name} has no snapshot named {label}; it has: {known}")));
        };
        let mut dropped = present.iter().filter(|id| !layers.contains(id) && !stack.accounted.contains(*id));
        if stack.outdated.contains(label) || dropped.any(|id| store.layer(id).join(APPLIED).exists()) {
            return Err(Error(format!(
                "cannot go back to {label}: later work of {name} has been applied to the workspace, and a rollback does not take that back"
            )));
        }
        Ok(layers.clone())
    }

    /// Saves this new name as a fork of `original`, with these sealed layers.
    pub fn start_at(self, original: &LayerStack, layers: Vec<String>) -> Result<()> {
        let stack = LayerStack { layers, open: false, captured: Vec::new(), ..original.clone() };
        Self { stack, ..self }.save()
    }

    /// Fails if an interrupted apply may have changed the host, and clears up after any other.
    pub fn without_unfinished_apply(self) -> Result<Self> {
        let name = &self.name;
        match self.stack.applying {
            Some(Journal { steps: Some(_), .. }) => Err(Error(format!(
                "an apply of {name} was interrupted; finish it with `aee-shim apply {name}`, or take it back with `aee-shim apply {name} --undo`"
            ))),
            _ => self.without_staging(),
        }
    }

    pub fn save(&self) -> Result<()> {
        let _no_tidying = self.store.prevent_tidying()?;
        self.store.write(&self.store.stack_file(&self.name), &self.stack)
    }
}

fn list_some(names: Vec<String>) -> String {
    match names.split_at_checked(MAX_NAMES_LISTED) {
        _ if names.is_empty() => "none".to_owned(),
        Some((first, [_, ..])) => {
            format!("{} and more, which `aee-shim ps --format json` lists", first.join(", "))
        }
        _ => names.join(", "),
    }
}

#[derive(Deserialize)]
struct FormatOnly {
    format: u32,
}

/// Reads one of the store's files, and refuses one of a newer format.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).at("read", path)?;
    match serde_json::from_slice(&bytes).at("make sense of", path)? {
        FormatOnly { format: 1..=FORMAT } => serde_json::from_slice(&bytes).at("make sense of", path),
        FormatOnly { format } => Err(Error(format!(
            "{} has format {format}, and this release reads up to format {FORMAT}; install a newer aee",
            path.display()
        ))),
    }
}

impl Store {
    /// Replaces the file at `path` with `value` as JSON. The old file stays whole until the new one is on the
    /// disk.
    pub(crate) fn write(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        let draft = path.with_extension(fresh_id());
        let attempt = || {
            let written = File::create_new(&draft).and_then(|mut file| {
                file.write_all(&serde_json::to_vec(value)?)?;
                file.sync_data().and_then(|()| std::fs::rename(&draft, path))
            });
            written.inspect_err(|_| drop(std::fs::remove_file(&draft)))
        };
        let is_full = |error: &io::Error| {
            matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
        };
        let written = attempt().or_else(|error| {
            if is_full(&error) && std::fs::remove_file(self.path.join("reserve")).is_ok() {
                attempt()
            } else {
                Err(error)
            }
        });
        written.at("write", path)
    }
}
