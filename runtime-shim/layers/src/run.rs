//! Puts a name's layers over the workspace for one run.

use std::cell::Cell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aee_files::Places;

use crate::area::Area;
use crate::bases::{self, Bases, Notes};
use crate::census::{Background, Census, Waiting};
use crate::encoded::Encoded;
use crate::noting::OpenIndex;
use crate::protection::{Policies, Protection, policies_of};
use crate::store::{Claim, FORMAT, Store, read};
use crate::{Error, Result, Step, flatten, fresh_id, names_in, overlay, remove};

/// Each layer slows every lookup, so a stack this deep is merged before the next is added.
const MAX_LAYERS: usize = 10;

/// From `Store::enter` until `finish`, this process sees the layers in the workspace's place.
pub struct Layered {
    claim: Claim,
    areas: Vec<Area>,
    index: Option<OpenIndex>,
    /// Until a thread may be started to finish it.
    census: Cell<Option<Census>>,
    background: Cell<Option<Background>>,
}

impl Store {
    /// Call while the process has one thread.
    pub fn enter(&self, name: &str, workspace: &Path, protection: Protection) -> Result<Layered> {
        let mut claim = self.claim_or_make(name, workspace)?.settled()?;
        if claim.head.workspace != workspace && !claim.head.is_empty() {
            let own = claim.head.workspace.display();
            return Err(Error(format!("{name} is a layer over {own}; run it there, or choose another name")));
        }
        claim.head.workspace = workspace.to_owned();
        let repository = Places::new(workspace.to_owned(), self.home.clone()).repository;
        claim.cover_repository(repository.directories().last().filter(|_| repository.belongs))?;
        overlay::take_charge()?;
        let areas = claim.areas();
        overlay::show_host(self, &areas)?;
        let bases = claim.bases(None)?;
        let top = claim.open_layer(protection, bases)?;
        if self.is_untidy() {
            // A layer that cannot be removed is in nobody's way.
            let _ = self.tidy();
        }
        self.set_room_aside();
        let (Notes { bases, .. }, since) = (read(&top.join("layer.json"))?, bases::now());
        self.write(&top.join("layer.json"), &Notes { format: FORMAT, unnoted_since: Some(since), bases })?;
        let mut roots = Vec::new();
        for Area { host, tree, work, .. } in &areas {
            let work = top.join(work);
            remove(&work).and_then(|()| std::fs::create_dir(&work).at("create", &work))?;
            roots.push(Waiting {
                tree,
                path: host.clone(),
                device: host.metadata().at("look at", host)?.dev(),
            });
        }
        let index = repository.directories().first().and_then(|gitdir| OpenIndex::of(gitdir, workspace));
        let census = Cell::new(Census::begin(&top, since, roots));
        let layered = Layered { claim, areas, index, census, background: Cell::new(None) };
        let cover =
            |area: &Area| overlay::cover(self, area, &area.layers(self, &layered.claim.head.layers), true);
        match layered.areas.iter().try_for_each(cover) {
            Ok(()) => Ok(layered),
            Err(error) => layered.close(false).and(Err(error)),
        }
    }
}

impl Claim {
    /// The layers cover the workspace's git directory too, if that is outside it, as a linked worktree's is.
    fn cover_repository(&mut self, gitdir: Option<&PathBuf>) -> Result<()> {
        let outside = gitdir.filter(|gitdir| !gitdir.starts_with(&self.head.workspace)).cloned().map(Encoded);
        match &self.head.repository {
            Some(Encoded(own)) if self.head.repository != outside && !self.head.is_empty() => {
                Err(Error(format!(
                    "{} has changes to the repository at {}, which is no longer the workspace's; `apply` or `discard` them",
                    self.name,
                    own.display()
                )))
            }
            _ => {
                self.head.repository = outside;
                Ok(())
            }
        }
    }

    /// A layer has one policy, by which `apply` judges what is in it.
    fn open_layer(&mut self, protection: Protection, bases: Bases) -> Result<PathBuf> {
        let policies = vec![protection];
        if let Some(top) = self.head.layers.last().filter(|_| self.head.open).map(|id| self.store.layer(id))
            && self.areas().iter().all(|area| top.join(area.tree).is_dir())
            && policies_of(&top)? == policies
        {
            return Ok(top);
        }
        let _steady = self.store.steady()?;
        if self.head.layers.len() >= MAX_LAYERS {
            // If that fails, the deep stack still works.
            self.flatten(bases).into_iter().for_each(|merged| self.head.layers = vec![merged]);
            self.store.mark_untidy();
        }
        let id = self.make_layer(policies, Bases::new())?;
        self.head.layers.push(id.clone());
        self.head.open = true;
        self.save().map(|()| self.store.layer(&id))
    }

    fn flatten(&self, bases: Bases) -> Result<String> {
        let (layers, mut policies) = (|| self.head.layers.iter().map(|id| self.store.layer(id)), Vec::new());
        for layer in layers() {
            let own = policies_of(&layer)?;
            policies.extend(own.into_iter().filter(|policy| !policies.contains(policy)).collect::<Vec<_>>());
        }
        let id = self.make_layer(policies, bases)?;
        for area in self.areas() {
            let tree = |id: &str| self.store.layer(id).join(area.tree);
            for below in area.layers(&self.store, &self.head.layers) {
                flatten::merge(&tree(below), &tree(&id))?;
            }
        }
        Ok(id)
    }

    fn make_layer(&self, policies: Vec<Protection>, bases: Bases) -> Result<String> {
        let id = fresh_id();
        let layer = self.store.layer(&id);
        let make_tree = |Area { tree, host, .. }: &Area| {
            let tree = layer.join(tree);
            std::fs::create_dir_all(&tree).at("create", &tree)?;
            flatten::take_after(&tree, host, &host.metadata().at("look at", host)?)
        };
        let made = self.areas().iter().try_for_each(make_tree).and_then(|()| {
            self.store.write(&layer.join("policies.json"), &Policies { format: FORMAT, policies })?;
            self.store.write(&layer.join("layer.json"), &Notes { format: FORMAT, unnoted_since: None, bases })
        });
        made.inspect_err(|_| drop(remove(&layer))).map(|()| id)
    }
}

impl Layered {
    /// Call once init has been forked, since it starts a thread.
    pub fn begin(&self) {
        self.background.set(self.census.take().and_then(Census::go_on));
    }

    /// Runs `work` on a thread that sees the workspace itself.
    pub fn on_the_host<T: Send>(&self, work: &(impl Fn() -> T + Sync)) -> Result<T> {
        let (workspace, areas) = (&self.claim.head.workspace, &self.areas);
        let uncovered = || {
            aee_sys::leave_mounts(false).at("look under the overlay on", workspace)?;
            overlay::uncover(areas).map(|()| work())
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, uncovered);
            thread
                .at("start a thread for", workspace)?
                .join()
                .map_err(|_| Error("a thread failed".to_owned()))?
        })
    }

    /// Call when the sandbox is gone. Returns whether the name holds anything. If not, it is kept only if `is_named`.
    pub fn finish(self, is_named: bool) -> Result<bool> {
        overlay::uncover(&self.areas)?;
        self.close(is_named)
    }

    fn close(self, is_named: bool) -> Result<bool> {
        let Self { mut claim, areas, index, background, .. } = self;
        if let Some(background) = background.take() {
            background.stop();
        }
        let Some(top) = claim.head.layers.last().map(|id| claim.store.layer(id)) else { return Ok(false) };
        let mut has_changes = false;
        for area in &areas {
            // It has directories of mode 000, which would be in the way of a backup or an `rm -r`. The next run also removes it.
            let _ = remove(&top.join(area.work));
            has_changes |= !names_in(&top.join(area.tree))?.is_empty();
        }
        if has_changes {
            return claim.bases(index.as_ref()).map(|_| true);
        }
        claim.head.layers.pop();
        claim.head.open = false;
        let holds_work = !claim.head.is_empty();
        if holds_work || is_named { claim.save() } else { claim.store.forget(&claim.name) }?;
        remove(&top).map(|()| holds_work)
    }
}
