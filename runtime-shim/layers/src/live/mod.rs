//! Snapshots, forks and rollbacks of a name whose sandbox is running.
//!
//! A mounted overlay cannot be given another top layer. So a capture copies what has changed in the top layer
//! since the last capture into a new sealed layer, and the chain of those shows the files of that moment. A
//! rollback writes the snapshot's files through the mount, so that the sandbox's processes can go on.

mod delta;
mod directory;
mod restore;
mod scan;

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use self::directory::Directory;
use self::scan::Node;
use crate::area::Area;
use crate::bases::{Bases, LayerNotes};
use crate::noting::OpenIndex;
use crate::protection::policies_of;
use crate::run::Layered;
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
    index: Option<OpenIndex>,
    /// The sealed layers that show the sandbox's files as they were when the top layer was as `scanned`.
    chain: Vec<String>,
    /// The top layer's tree for each area at the last capture. This is empty before the first.
    scanned: Vec<Node>,
    /// A snapshot or a fork has layers of the chain, or the chain is a snapshot's.
    is_chain_shared: bool,
}

impl Layered {
    /// Saves the sandbox's present files, for `Store::changes` to read.
    pub fn capture(&self, mapped: &MappedFiles) -> Result<()> {
        self.state.borrow_mut().capture(&self.areas, mapped)
    }

    pub fn snapshot(&self, label: &str, mapped: &MappedFiles) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        state.capture(&self.areas, mapped)?;
        state.locked.label(label, state.chain.clone())?;
        state.is_chain_shared = true;
        state.locked.save()
    }

    pub fn fork(&self, new: &str, mapped: &MappedFiles) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        let twin = state.locked.store.claim_new_name(new)?;
        state.capture(&self.areas, mapped)?;
        state.is_chain_shared = true;
        twin.start_at(&state.locked.stack, state.chain.clone())
    }

    /// Puts the files back as they were at a snapshot. If this fails part of the way, it can be tried again.
    pub fn rollback(&self, label: &str, mapped: &MappedFiles) -> Result<()> {
        let state = &mut *self.state.borrow_mut();
        let wanted = state.locked.layers_to_return_to(label, &state.chain)?;
        let now = state.scan(&self.areas, mapped)?;
        let shared = state.chain.iter().zip(&wanted).take_while(|(own, other)| own == other).count();
        let differing =
            Vec::from_iter(state.chain.iter().skip(shared).chain(wanted.iter().skip(shared)).cloned());
        for (index, (area, now)) in self.areas.iter().zip(&now).enumerate() {
            let since_capture = now.differences(state.scanned.get(index));
            restore::restore(&state.locked.store, area, &wanted, (&differing, since_capture))?;
        }
        state.scanned = state.scan(&self.areas, mapped)?;
        scan::outwait(&state.scanned);
        state.is_chain_shared = true;
        state.set_chain(wanted)
    }

    /// Returns whether some snapshot has the files as they are now.
    pub fn is_in_a_snapshot(&self, mapped: &MappedFiles) -> bool {
        let state = self.state.borrow();
        let is_unchanged = |now: Vec<Node>| state.is_as_captured(&now);
        state.locked.stack.snapshots.values().any(|layers| *layers == state.chain)
            && state.scan(&self.areas, mapped).is_ok_and(is_unchanged)
    }

    pub fn labels(&self) -> Vec<String> {
        self.state.borrow().locked.stack.snapshots.keys().cloned().collect()
    }
}

impl LiveState {
    /// The last of the name's layers must be the one that takes the run's writes.
    pub fn new(locked: LockedName, index: Option<OpenIndex>) -> Self {
        let chain = locked.stack.layers.split_last().map(|(_, below)| below.to_vec()).unwrap_or_default();
        Self { locked, index, chain, scanned: Vec::new(), is_chain_shared: false }
    }

    /// Gives up the name once the sandbox is gone. Also returns the layers that are to replace all of its
    /// own, if the run's last state belongs on top of its snapshots, as it would between runs.
    pub fn finish(mut self, areas: &[Area]) -> (LockedName, Option<OpenIndex>, Option<Vec<String>>) {
        // If the last capture fails, the top layer still has everything.
        let is_sealed = self.is_chain_shared && self.capture(areas, &MappedFiles::new()).is_ok();
        if !std::mem::take(&mut self.locked.stack.captured).is_empty() {
            self.locked.store.mark_untidy();
            let _ = self.locked.save();
        }
        (self.locked, self.index, is_sealed.then_some(self.chain))
    }

    fn top(&self) -> PathBuf {
        self.locked.store.layer(self.locked.stack.layers.last().map_or("", String::as_str))
    }

    fn scan(&self, areas: &[Area], mapped: &MappedFiles) -> Result<Vec<Node>> {
        let of_area =
            |area: &Area| Node::scan(&Directory::open(&self.top().join(area.tree), &area.root)?, mapped);
        areas.iter().map(of_area).collect()
    }

    fn is_as_captured(&self, now: &[Node]) -> bool {
        now.iter().enumerate().all(|(index, now)| now.differences(self.scanned.get(index)).is_empty())
    }

    /// Extends the chain by what has changed, if anything has.
    fn capture(&mut self, areas: &[Area], mapped: &MappedFiles) -> Result<()> {
        let now = self.scan(areas, mapped)?;
        let mut chain = self.chain.clone();
        let _no_tidying = self.locked.store.prevent_tidying()?;
        if !self.is_as_captured(&now) {
            scan::outwait(&now);
            let id = self.locked.make_layer(policies_of(&self.top())?, Bases::new())?;
            let layer = self.locked.store.layer(&id);
            chain.push(id);
            let filled = self
                .fill(&layer, areas, &now)
                .and_then(|()| self.locked.bases_of(&chain, self.index.as_ref()));
            let bases = filled.inspect_err(|_| drop(remove(&layer)))?;
            if chain.len() >= MAX_CHAIN {
                chain = vec![self.locked.flatten(&chain, bases)?];
            }
        }
        self.scanned = now;
        self.set_chain(chain)
    }

    /// Copies what has changed into the new `layer`, and readies it for its bases to be noted.
    fn fill(&self, layer: &Path, areas: &[Area], now: &[Node]) -> Result<()> {
        let top = self.top();
        for (index, (area, now)) in areas.iter().zip(now).enumerate() {
            let [from, to] = [&top, layer].map(|layer| Directory::open(&layer.join(area.tree), &area.root));
            delta::write(&from?, &to?, now, &now.differences(self.scanned.get(index)))?;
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

    fn set_chain(&mut self, chain: Vec<String>) -> Result<()> {
        self.chain.clone_from(&chain);
        if std::mem::replace(&mut self.locked.stack.captured, chain) == self.chain {
            return Ok(());
        }
        self.locked.save()
    }
}
