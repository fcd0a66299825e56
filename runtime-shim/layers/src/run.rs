//! Puts a name's layers over the workspace for one run.

use std::path::{Path, PathBuf};

use crate::bases::{self, Bases, Notes};
use crate::protection::{Policies, Protection};
use crate::store::{Claim, FORMAT, Store, read};
use crate::{Error, Result, Step, flatten, fresh_id, names_in, overlay, remove};

/// Each layer slows every lookup, so a stack this deep is merged before the next is added.
const MAX_LAYERS: usize = 10;

/// From `Store::enter` until `finish`, this process sees the layers in the workspace's place.
pub struct Layered {
    claim: Claim,
    host: PathBuf,
    index: Option<std::fs::File>,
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
        overlay::take_charge()?;
        let host = overlay::show_host(self, workspace)?;
        let bases = claim.bases(&host, None)?;
        let top = claim.open_layer(protection, bases, &host)?;
        if self.is_untidy() {
            // A layer that cannot be removed is in nobody's way.
            let _ = self.tidy();
        }
        self.set_room_aside();
        let Notes { bases, .. } = read(&top.join("layer.json"))?;
        self.write(
            &top.join("layer.json"),
            &Notes { format: FORMAT, unnoted_since: Some(bases::now()), bases },
        )?;
        let work = top.join("work");
        remove(&work).and_then(|()| std::fs::create_dir(&work).at("create", &work))?;
        let layered = Layered { index: bases::open_index(&host), claim, host };
        match overlay::cover(self, workspace, &layered.claim.head.layers, true) {
            Ok(()) => Ok(layered),
            Err(error) => layered.close(false).and(Err(error)),
        }
    }
}

impl Claim {
    /// A layer has one policy, by which `apply` judges what is in it.
    fn open_layer(&mut self, protection: Protection, bases: Bases, host: &Path) -> Result<PathBuf> {
        let policies = vec![protection];
        if let Some(top) = self.head.layers.last().filter(|_| self.head.open).map(|id| self.store.layer(id))
            && read::<Policies>(&top.join("policies.json"))?.policies == policies
        {
            return Ok(top);
        }
        let _steady = self.store.steady()?;
        if self.head.layers.len() >= MAX_LAYERS {
            // If that fails, the deep stack still works.
            self.flatten(bases, host).into_iter().for_each(|merged| self.head.layers = vec![merged]);
            self.store.mark_untidy();
        }
        let id = self.make_layer(policies, Bases::new(), host)?;
        self.head.layers.push(id.clone());
        self.head.open = true;
        self.save().map(|()| self.store.layer(&id))
    }

    fn flatten(&self, bases: Bases, host: &Path) -> Result<String> {
        let (layers, mut policies) = (|| self.head.layers.iter().map(|id| self.store.layer(id)), Vec::new());
        for layer in layers() {
            let own = read::<Policies>(&layer.join("policies.json"))?.policies;
            policies.extend(own.into_iter().filter(|policy| !policies.contains(policy)).collect::<Vec<_>>());
        }
        let id = self.make_layer(policies, bases, host)?;
        layers()
            .try_for_each(|layer| flatten::merge(&layer.join("tree"), &self.store.layer(&id).join("tree")))
            .map(|()| id)
    }

    fn make_layer(&self, policies: Vec<Protection>, bases: Bases, host: &Path) -> Result<String> {
        let id = fresh_id();
        let (layer, tree) = (self.store.layer(&id), self.store.layer(&id).join("tree"));
        let made = std::fs::create_dir_all(&tree).at("create", &tree).and_then(|()| {
            flatten::take_after(&tree, &host.metadata().at("look at", host)?)?;
            self.store.write(&layer.join("policies.json"), &Policies { format: FORMAT, policies })?;
            self.store.write(&layer.join("layer.json"), &Notes { format: FORMAT, unnoted_since: None, bases })
        });
        made.inspect_err(|_| drop(remove(&layer))).map(|()| id)
    }
}

impl Layered {
    /// Whether a run has written at `path`. `None` outside the workspace.
    pub fn has(&self, path: &Path) -> Option<bool> {
        let Claim { store, head, .. } = &self.claim;
        let inside = path.strip_prefix(&head.workspace).ok()?;
        Some(
            head.layers
                .last()
                .is_some_and(|top| store.layer(top).join("tree").join(inside).symlink_metadata().is_ok()),
        )
    }

    /// Runs `work` on a thread that sees the workspace itself.
    pub fn on_the_host<T: Send>(&self, work: &(impl Fn() -> T + Sync)) -> Result<T> {
        let workspace = &self.claim.head.workspace;
        let uncovered = || {
            aee_sys::leave_mounts(false).at("look under the overlay on", workspace)?;
            overlay::uncover(workspace).map(|()| work())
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
        overlay::uncover(&self.claim.head.workspace)?;
        self.close(is_named)
    }

    fn close(self, is_named: bool) -> Result<bool> {
        let Self { mut claim, host, index } = self;
        let Some(top) = claim.head.layers.last().map(|id| claim.store.layer(id)) else { return Ok(false) };
        // It has directories of mode 000, which would be in the way of a backup or an `rm -r`. The next run also removes it.
        let _ = remove(&top.join("work"));
        if !names_in(&top.join("tree"))?.is_empty() {
            return claim.bases(&host, index.as_ref()).map(|_| true);
        }
        claim.head.layers.pop();
        claim.head.open = false;
        let holds_work = !claim.head.is_empty();
        if holds_work || is_named { claim.save() } else { claim.store.forget(&claim.name) }?;
        remove(&top).map(|()| holds_work)
    }
}
