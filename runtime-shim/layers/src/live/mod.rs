//! Snapshots, forks and rollbacks of a name whose sandbox is running.
//!
//! A mounted overlay cannot be given another top layer. So a capture copies what has changed in the top layer
//! since the last snapshot into a new layer, and the chain of those shows the files of that moment. A
//! rollback writes the snapshot's files through the mount, so that the sandbox's processes can go on.

mod delta;
mod directory;
mod restore;
mod scan;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use self::delta::EarlierCopy;
use self::directory::Directory;
use self::scan::Node;
use crate::area::Area;
use crate::bases::{Bases, LayerNotes};
use crate::noting::OpenIndex;
use crate::protection::policies_of;
use crate::store::{FORMAT, LockedName, read_json};
use crate::{Result, census, remove};

/// A chain this long is merged into one layer, since an overlay's options can name only so many.
const MAX_CHAIN: usize = 48;

/// The files that the sandbox can write through a mapping, by their absolute paths. Such writes need not
/// advance a file's times, so these files always count as changed.
pub type MappedFiles = HashSet<PathBuf>;

/// A running name, and what has been captured of it.
pub struct LiveState {
    locked: LockedName,
    areas: Vec<Area>,
    index: Option<OpenIndex>,
    /// The sealed layers that show the sandbox's files as they were when the top layer was as `scanned`.
    chain: Vec<String>,
    /// The top layer's tree for each area at the last snapshot, fork or rollback. It is empty before the first.
    scanned: Vec<Node>,
    draft: Option<Draft>,
}

/// A layer with the changes since the chain's end. The next capture replaces it, unless it joins the chain.
struct Draft {
    id: String,
    scanned: Vec<Node>,
}

impl LiveState {
    /// Saves the sandbox's present files, for `Store::changes` to read.
    pub fn capture(&mut self, mapped: &MappedFiles) -> Result<()> {
        self.update_draft(mapped).map(drop)
    }

    pub fn snapshot(&mut self, label: &str, mapped: &MappedFiles) -> Result<()> {
        self.extend_chain(mapped)?;
        self.locked.label(label, self.chain.clone())?;
        self.locked.save()
    }

    pub fn fork(&mut self, new: &str, mapped: &MappedFiles) -> Result<()> {
        let twin = self.locked.store.claim_new_name(new)?;
        self.extend_chain(mapped)?;
        twin.start_at(&self.locked.stack, self.chain.clone())
    }

    /// Puts the files back as they were at a snapshot. If this fails part of the way, each file is whole, as it
    /// was then or as it is now, and it can be tried again.
    pub fn rollback(&mut self, label: &str, mapped: &MappedFiles) -> Result<()> {
        let wanted = self.locked.layers_to_return_to(label, &self.chain)?;
        let now = self.scan(mapped)?;
        let shared = self.chain.iter().zip(&wanted).take_while(|(own, other)| own == other).count();
        let differing =
            Vec::from_iter(self.chain.iter().skip(shared).chain(wanted.iter().skip(shared)).cloned());
        for (index, (area, now)) in self.areas.iter().zip(&now).enumerate() {
            let since_chain = now.differences(self.scanned.get(index));
            restore::restore(&self.locked.store, area, &wanted, (&differing, since_chain))?;
        }
        self.scanned = self.scan(mapped)?;
        scan::outwait(&self.scanned);
        self.chain = wanted;
        self.set_draft(None)
    }

    /// Returns whether some snapshot has the files as they are now.
    pub fn is_in_a_snapshot(&self, mapped: &MappedFiles) -> bool {
        self.locked.stack.snapshots.values().any(|layers| *layers == self.chain)
            && self.scan(mapped).is_ok_and(|now| are_alike(&now, &self.scanned))
    }

    pub fn labels(&self) -> Vec<String> {
        self.locked.stack.snapshots.keys().cloned().collect()
    }

    /// Returns the labels of the policy language that this name's sandboxes have gained.
    pub fn held_labels(&self) -> &aee_plan::Labels {
        &self.locked.stack.labels
    }

    pub fn add_held_label(&mut self, label: &str) -> Result<()> {
        self.locked.stack.labels.insert(label.to_owned());
        self.locked.save()
    }

    /// The last of the name's layers must be the one that takes the run's writes.
    pub(crate) fn new(locked: LockedName, index: Option<OpenIndex>) -> Self {
        let chain = locked.stack.layers.split_last().map(|(_, below)| below.to_vec()).unwrap_or_default();
        Self { areas: locked.areas(), locked, index, chain, scanned: Vec::new(), draft: None }
    }

    /// Gives up the name once the sandbox is gone. Also returns the layers that are to replace all of its
    /// own, if the run's last state belongs on top of its snapshots, as it would between runs.
    pub(crate) fn finish(mut self) -> (LockedName, Option<OpenIndex>, Option<Vec<String>>) {
        // If the last capture fails, the top layer still has everything.
        let is_sealed = !self.scanned.is_empty() && self.extend_chain(&MappedFiles::new()).is_ok();
        let sealed = is_sealed.then(|| self.chain.clone());
        // Sealed layers stay in `captured` until they are saved as the name's own.
        if !is_sealed {
            self.chain.clear();
            let _ = self.set_draft(None);
        }
        self.locked.stack.captured.clear();
        (self.locked, self.index, sealed)
    }

    fn top(&self) -> PathBuf {
        self.locked.store.layer(self.locked.stack.layers.last().map_or("", String::as_str))
    }

    fn scan(&self, mapped: &MappedFiles) -> Result<Vec<Node>> {
        let of_area =
            |area: &Area| Node::scan(&Directory::open(&self.top().join(area.tree), &area.root)?, mapped);
        self.areas.iter().map(of_area).collect()
    }

    /// Makes the chain show the files as they are now.
    fn extend_chain(&mut self, mapped: &MappedFiles) -> Result<()> {
        self.scanned = self.update_draft(mapped)?;
        self.chain.extend(self.draft.take().map(|draft| draft.id));
        if self.chain.len() < MAX_CHAIN {
            return Ok(());
        }
        let _no_tidying = self.locked.store.prevent_tidying()?;
        self.chain = vec![self.locked.flatten(&self.chain, self.locked.bases_of(&self.chain, None)?)?];
        self.set_draft(None)
    }

    /// Makes the chain and the draft show the files as they are now, and returns the listing of those.
    fn update_draft(&mut self, mapped: &MappedFiles) -> Result<Vec<Node>> {
        let now = self.scan(mapped)?;
        if are_alike(&now, &self.scanned) {
            self.set_draft(None)?;
        } else if !self.draft.as_ref().is_some_and(|draft| are_alike(&now, &draft.scanned)) {
            scan::outwait(&now);
            let no_tidying = self.locked.store.prevent_tidying()?;
            let id = self.locked.make_layer(policies_of(&self.top())?, Bases::new())?;
            let layer = self.locked.store.layer(&id);
            let layers = [self.chain.as_slice(), std::slice::from_ref(&id)].concat();
            let filled =
                self.fill(&layer, &now).and_then(|()| self.locked.bases_of(&layers, self.index.as_ref()));
            filled.and_then(|_| self.set_captured(layers)).inspect_err(|_| drop(remove(&layer)))?;
            drop(no_tidying);
            self.set_draft(Some(Draft { id, scanned: now.clone() }))?;
        }
        Ok(now)
    }

    /// Copies what has changed into the new `layer`, and readies it for its bases to be noted.
    fn fill(&self, layer: &Path, now: &[Node]) -> Result<()> {
        let top = self.top();
        for (index, (area, now)) in self.areas.iter().zip(now).enumerate() {
            let [from, to] = [&top, layer].map(|layer| Directory::open(&layer.join(area.tree), &area.root));
            let earlier = self.draft.as_ref().and_then(|Draft { id, scanned }| {
                Some(EarlierCopy {
                    path: self.locked.store.layer(id).join(area.tree),
                    listing: scanned.get(index)?,
                })
            });
            delta::write((&from?, now), &to?, &now.differences(self.scanned.get(index)), earlier.as_ref())?;
        }
        let LayerNotes { unnoted_since, mut bases, .. } = read_json(&top.join("layer.json"))?;
        // The bases that earlier runs have noted in the top layer go with the first copy of it.
        if !self.scanned.is_empty() {
            bases.clear();
        }
        // Without the census, what is in doubt is refused.
        let _ = std::fs::hard_link(top.join(census::FILE), layer.join(census::FILE));
        self.locked
            .store
            .write(&layer.join("layer.json"), &LayerNotes { format: FORMAT, unnoted_since, bases })
    }

    /// Saves the chain and `draft` as what was last captured, and removes the draft that it replaces.
    fn set_draft(&mut self, draft: Option<Draft>) -> Result<()> {
        self.set_captured(self.chain.iter().chain(draft.as_ref().map(|draft| &draft.id)).cloned().collect())?;
        if let Some(replaced) = std::mem::replace(&mut self.draft, draft) {
            self.locked.store.remove_unheld(&replaced.id);
        }
        Ok(())
    }

    fn set_captured(&mut self, layers: Vec<String>) -> Result<()> {
        let before = std::mem::replace(&mut self.locked.stack.captured, layers);
        if before == self.locked.stack.captured {
            return Ok(());
        }
        self.locked.save().inspect_err(|_| self.locked.stack.captured = before)
    }
}

fn are_alike(now: &[Node], before: &[Node]) -> bool {
    now.iter().enumerate().all(|(index, now)| now.differences(before.get(index)).is_empty())
}
