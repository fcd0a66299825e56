//! Mounts a name's layers over the workspace for one run, and notes the bases of its changes afterwards.
//!
//! A run that changes nothing leaves no layer behind.

use std::cell::{Cell, RefCell, RefMut};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aee_files::Places;

use crate::area::Area;
use crate::attributes::copy_metadata;
use crate::bases::{Bases, LayerNotes};
use crate::census::{Census, CensusThread, QueuedDirectory};
use crate::encoded::Encoded;
use crate::live::LiveState;
use crate::namespace::{enter_mount_namespace, in_own_mount_namespace};
use crate::noting::OpenIndex;
use crate::protection::{Policies, Protection, policies_of};
use crate::store::{FORMAT, LockedName, Store, read_json};
use crate::{Error, PathContext, Result, flatten, fresh_id, names_in, overlay, remove, timestamp};

/// Each layer slows every lookup, so a stack this deep is merged before the next is added.
const MAX_LAYERS: usize = 10;

/// A run's hold on a name. From `Store::enter` until `finish`, this process sees the layers in the
/// workspace's place.
pub struct Layered {
    state: RefCell<LiveState>,
    areas: Vec<Area>,
    /// The unfinished census, until a thread may be started to finish it.
    census: Cell<Option<Census>>,
    census_thread: Cell<Option<CensusThread>>,
}

impl Store {
    /// Locks `name`, makes it if it is new, and mounts its layers on `workspace` with a writable one on top.
    /// Call it while the process has one thread.
    pub fn enter(&self, name: &str, workspace: &Path, protection: Protection) -> Result<Layered> {
        let mut locked = self.lock_or_create_name(name, workspace)?.without_unfinished_apply()?;
        if locked.stack.workspace != workspace && !locked.stack.is_empty() {
            let own = locked.stack.workspace.display();
            return Err(Error(format!("{name} is a layer over {own}; run it there, or choose another name")));
        }
        locked.stack.workspace = workspace.to_owned();
        let repository = Places::new(workspace.to_owned(), self.home.clone()).repository;
        repository.check()?;
        locked.cover_repository(repository.directories().last().filter(|_| repository.belongs))?;
        enter_mount_namespace()?;
        let areas = locked.areas();
        overlay::bind_host(self, &areas)?;
        let bases = locked.bases(None)?;
        let top = locked.open_layer(protection, bases)?;
        if self.is_untidy() {
            // A layer that cannot be removed is in nobody's way.
            let _ = self.tidy();
        }
        self.set_room_aside();
        let LayerNotes { bases, .. } = read_json(&top.join("layer.json"))?;
        let since = timestamp::now();
        self.write(
            &top.join("layer.json"),
            &LayerNotes { format: FORMAT, unnoted_since: Some(since), bases },
        )?;
        let mut roots = Vec::new();
        for Area { host, tree, work, .. } in &areas {
            let work = top.join(work);
            remove(&work).and_then(|()| std::fs::create_dir(&work).at("create", &work))?;
            roots.push(QueuedDirectory {
                tree,
                path: host.clone(),
                device: host.metadata().at("look at", host)?.dev(),
            });
        }
        let index = repository.directories().first().and_then(|gitdir| OpenIndex::open(gitdir, workspace));
        let census = Cell::new(Census::begin(&top, since, roots));
        let layers = locked.stack.layers.clone();
        let state = RefCell::new(LiveState::new(locked, index));
        let layered = Layered { state, areas, census, census_thread: Cell::new(None) };
        let mount_layers = |area: &Area| overlay::mount_layers(self, area, &area.layers(self, &layers), true);
        match layered.areas.iter().try_for_each(mount_layers) {
            Ok(()) => Ok(layered),
            Err(error) => layered.close(false).and(Err(error)),
        }
    }
}

impl LockedName {
    /// Makes the layers cover the workspace's git directory too, if that is outside it, as a linked
    /// worktree's is.
    fn cover_repository(&mut self, gitdir: Option<&PathBuf>) -> Result<()> {
        let outside =
            gitdir.filter(|gitdir| !gitdir.starts_with(&self.stack.workspace)).cloned().map(Encoded);
        match &self.stack.repository {
            Some(Encoded(own)) if self.stack.repository != outside && !self.stack.is_empty() => {
                Err(Error(format!(
                    "{} has changes to the repository at {}, which is no longer the workspace's; `apply` or `discard` them",
                    self.name,
                    own.display()
                )))
            }
            _ => {
                self.stack.repository = outside;
                Ok(())
            }
        }
    }

    /// Returns the layer that takes this run's writes. The top one is reused only under the same policy,
    /// since `apply` judges what is in a layer by its policy.
    fn open_layer(&mut self, protection: Protection, bases: Bases) -> Result<PathBuf> {
        let policies = vec![protection];
        if let Some(top) = self.stack.layers.last().filter(|_| self.stack.open).map(|id| self.store.layer(id))
            && self.areas().iter().all(|area| top.join(area.tree).is_dir())
            && policies_of(&top)? == policies
        {
            return Ok(top);
        }
        let _no_tidying = self.store.prevent_tidying()?;
        if self.stack.layers.len() >= MAX_LAYERS {
            // If that fails, the deep stack still works.
            if let Ok(merged) = self.flatten(&self.stack.layers, bases) {
                self.stack.layers = vec![merged];
            }
            self.store.mark_untidy();
        }
        let id = self.make_layer(policies, Bases::new())?;
        self.stack.layers.push(id.clone());
        self.stack.open = true;
        self.save().map(|()| self.store.layer(&id))
    }

    /// Merges these layers into a new one, and returns its ID.
    pub fn flatten(&self, ids: &[String], bases: Bases) -> Result<String> {
        let mut policies = Vec::new();
        for id in ids {
            let own = policies_of(&self.store.layer(id))?;
            policies.extend(own.into_iter().filter(|policy| !policies.contains(policy)).collect::<Vec<_>>());
        }
        let id = self.make_layer(policies, bases)?;
        for area in self.areas() {
            let tree = |id: &str| self.store.layer(id).join(area.tree);
            for below in area.layers(&self.store, ids) {
                flatten::merge(&tree(below), &tree(&id))?;
            }
        }
        Ok(id)
    }

    pub fn make_layer(&self, policies: Vec<Protection>, bases: Bases) -> Result<String> {
        let id = fresh_id();
        let layer = self.store.layer(&id);
        let make_tree = |Area { tree, host, .. }: &Area| {
            let tree = layer.join(tree);
            std::fs::create_dir_all(&tree).at("create", &tree)?;
            copy_metadata(&tree, host, &host.metadata().at("look at", host)?)
        };
        let made = self.areas().iter().try_for_each(make_tree).and_then(|()| {
            self.store.write(&layer.join("policies.json"), &Policies { format: FORMAT, policies })?;
            self.store
                .write(&layer.join("layer.json"), &LayerNotes { format: FORMAT, unnoted_since: None, bases })
        });
        made.inspect_err(|_| drop(remove(&layer))).map(|()| id)
    }
}

impl Layered {
    /// Returns what takes snapshots while the sandbox runs.
    pub fn live(&self) -> RefMut<'_, LiveState> {
        self.state.borrow_mut()
    }

    /// Finishes the census in a thread. Call it once init has been forked.
    pub fn begin(&self) {
        self.census_thread.set(self.census.take().and_then(Census::continue_in_thread));
    }

    /// Returns the directories that the layer covers.
    pub fn directories(&self) -> impl Iterator<Item = &Path> {
        self.areas.iter().map(|area| &*area.root)
    }

    /// Runs `work` on a thread that sees the workspace itself.
    pub fn on_the_host<T: Send>(&self, work: &(impl Fn() -> T + Sync)) -> Result<T> {
        let areas = &self.areas;
        in_own_mount_namespace(|| overlay::unmount_layers(areas).map(|()| work()))
    }

    /// Unmounts the layers once the sandbox is gone. Returns whether the name holds anything. If it does not,
    /// it is kept only if `is_named`.
    pub fn finish(self, is_named: bool) -> Result<bool> {
        overlay::unmount_layers(&self.areas)?;
        self.close(is_named)
    }

    fn close(self, is_named: bool) -> Result<bool> {
        let Self { state, areas, census_thread, .. } = self;
        if let Some(census_thread) = census_thread.take() {
            census_thread.stop();
        }
        let (mut locked, index, sealed) = state.into_inner().finish();
        let Some(top) = locked.stack.layers.last().map(|id| locked.store.layer(id)) else { return Ok(false) };
        let mut has_changes = false;
        for area in &areas {
            // The work directory has directories of mode 000, which would be in the way of a backup or an `rm
            // -r`. If this fails, the next run removes it.
            let _ = remove(&top.join(area.work));
            has_changes |= !names_in(&top.join(area.tree))?.is_empty();
        }
        if has_changes && sealed.is_none() {
            return locked.bases(index.as_ref()).map(|_| true);
        }
        locked.stack.layers.pop();
        locked.stack.layers = sealed.unwrap_or(locked.stack.layers);
        locked.stack.open = false;
        let holds_work = !locked.stack.is_empty();
        if holds_work || is_named { locked.save() } else { locked.store.forget(&locked.name) }?;
        remove(&top).map(|()| holds_work)
    }
}
