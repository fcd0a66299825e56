//! Notes the base of each path that a run changed. It walks the layer when the run ends, and never the whole
//! workspace.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::area::Area;
use crate::bases::{Base, Bases, LayerNotes, digest, permissions};
use crate::census::{self, Listing};
use crate::git::PackedRefs;
use crate::store::{FORMAT, LockedName, read_json};
use crate::timestamp::{Timestamp, change_time};
use crate::{PathContext, Result, encoded, flatten, git, lstat, names_in, overlay, remove};

/// A deleted file is hashed only up to this size. Hashing larger ones would make removing a build directory
/// as slow as reading it.
const MAX_HASHED_BYTES: u64 = 64 << 10;

/// The host's git index from before a run. Git replaces the file, so an open one keeps its contents.
pub struct OpenIndex {
    key: String,
    file: File,
}

impl OpenIndex {
    /// Opens the index in `gitdir`. Call it before the layers are mounted.
    pub fn open(gitdir: &Path, workspace: &Path) -> Option<Self> {
        let path = gitdir.join("index");
        path.symlink_metadata().ok().filter(Metadata::is_file)?;
        let key = encoded::text(path.strip_prefix(workspace).unwrap_or(&path));
        Some(Self { key, file: File::open(path).ok()? })
    }

    fn base(&self) -> Result<Base> {
        let mode = permissions(&self.file.metadata().at("look at", self.key.as_ref())?);
        Ok(Base::File { mode, inode: 0, changed: (0, 0), sha256: digest(&self.file, true), attributes: None })
    }
}

impl LockedName {
    /// Returns the bases of all the name's layers, and first notes those that a run has left unnoted. Call it
    /// after `bind_host`.
    pub fn bases(&self, index: Option<&OpenIndex>) -> Result<Bases> {
        self.bases_of(&self.stack.layers, index)
    }

    /// Does as `bases` for these layers.
    pub fn bases_of(&self, layers: &[String], index: Option<&OpenIndex>) -> Result<Bases> {
        let mut all = Bases::new();
        for layer in layers.iter().map(|id| self.store.layer(id)) {
            let LayerNotes { format, unnoted_since, mut bases } = read_json(&layer.join("layer.json"))?;
            if format == 1 {
                flatten::hide_whiteouts(&layer.join("tree"))?;
                self.note_packed_refs(&layer, &mut bases)?;
            }
            all.extend(bases.clone());
            for (key, applied) in &self.stack.applied {
                let was_whole = matches!(all.get(key), Some(Base::Directory { whole: true, .. }));
                all.insert(key.clone(), applied.clone().whole_if(was_whole));
            }
            if format > 1 && unnoted_since.is_none() {
                continue;
            }
            if let Some(since) = unnoted_since {
                let mut new = Bases::new();
                for area in self.areas().iter().filter(|area| layer.join(area.tree).is_dir()) {
                    new.extend(BaseNoter::new(area, &layer, since, &all).note_area()?);
                }
                if let Some(index) = index
                    && let Some(base @ Base::Unknown) = new.get_mut(&index.key)
                {
                    *base = index.base()?;
                }
                bases.extend(new.clone());
                all.extend(new);
            }
            // The listings may be what has filled the disk.
            remove(&layer.join(census::FILE))?;
            self.store.write(
                &layer.join("layer.json"),
                &LayerNotes { format: FORMAT, unnoted_since: None, bases },
            )?;
        }
        Ok(all)
    }

    /// Corrects the bases of a layer of format 1, which took a packed ref for an absent one.
    fn note_packed_refs(&self, layer: &Path, bases: &mut Bases) -> Result<()> {
        let noted = lstat(&layer.join("layer.json"))?.map(|found| change_time(&found));
        let Some(workspace) = self.areas().pop() else { return Ok(()) };
        let mut packed_refs = PackedRefs::default();
        for (key, base) in bases.iter_mut().filter(|(_, base)| **base == Base::Absent) {
            let packed = packed_refs.find(&workspace.host.join(encoded::path(key)))?;
            if let Some(packed) = packed.filter(|packed| Some(packed.changed) < noted) {
                *base = Base::PackedRef(packed.value);
            }
        }
        Ok(())
    }
}

/// What the host did to a path during the run.
#[derive(Clone, Copy, PartialEq)]
enum HostChange {
    /// The host did nothing to it, whether or not there is a file.
    Untouched,
    /// It is the same directory, and its entries or mode have changed.
    Busy,
    /// There was nothing at the start, whatever there is now.
    WasAbsent,
    /// What was there is changed or gone. This holds the inode that it had, if that is known.
    Replaced(Option<u64>),
}

/// A path relative to its area, with what the host has there now and what it did there during the run.
struct HostPath {
    path: PathBuf,
    found: Option<Metadata>,
    host_change: HostChange,
}

/// Notes the bases of one area of one layer.
struct BaseNoter<'a> {
    area: &'a Area,
    layer: &'a Path,
    /// When the run began.
    since: Timestamp,
    known: &'a Bases,
    /// The census, which is read only if the host has changed a directory.
    listings: OnceCell<HashMap<u64, Listing>>,
    packed_refs: PackedRefs,
    new: Bases,
}

impl<'a> BaseNoter<'a> {
    fn new(area: &'a Area, layer: &'a Path, since: Timestamp, known: &'a Bases) -> Self {
        Self {
            area,
            layer,
            since,
            known,
            listings: OnceCell::new(),
            packed_refs: PackedRefs::default(),
            new: Bases::new(),
        }
    }

    fn note_area(mut self) -> Result<Bases> {
        let found = lstat(&self.area.host)?;
        let is_busy = found.as_ref().is_some_and(|found| change_time(found) >= self.since);
        let host_change = if is_busy { HostChange::Busy } else { HostChange::Untouched };
        self.note_all_in(&HostPath { path: PathBuf::new(), found, host_change }).map(|()| self.new)
    }

    /// Notes the bases of the entries of `directory`. The layer has it as a directory through which the
    /// host's entries show.
    fn note_all_in(&mut self, directory: &HostPath) -> Result<()> {
        let tree = self.layer.join(self.area.tree);
        for name in names_in(&tree.join(&directory.path))? {
            let on_host = self.look_in(directory, &name)?;
            let in_layer = tree.join(&on_host.path);
            let Some(entry) = lstat(&in_layer)? else { continue };
            if overlay::hides_lower(&in_layer, &entry) {
                self.note_whole(&on_host, !overlay::is_whiteout(&entry))?;
                if entry.is_dir() && git::ref_name(&self.area.host.join(&on_host.path)).is_some() {
                    self.note_packed_in(&on_host)?;
                }
                continue;
            }
            let base = self.note(&on_host, |noter| noter.directory_base(&on_host, &in_layer, &entry))?;
            if matches!(base, Base::Directory { whole: false, .. }) {
                self.note_all_in(&on_host)?;
            }
        }
        Ok(())
    }

    /// Notes the bases of all that the host has at and under a path that the layer hides.
    fn note_whole(&mut self, on_host: &HostPath, is_rewritten: bool) -> Result<()> {
        let base = self.note(on_host, |noter| noter.hidden_base(on_host, is_rewritten))?;
        let Base::Directory { mode, whole: false, attributes } = base else { return Ok(()) };
        if matches!(on_host.host_change, HostChange::Replaced(_)) {
            self.new.insert(self.key(on_host), Base::Unknown);
            return Ok(());
        }
        self.new.insert(self.key(on_host), Base::Directory { mode, whole: true, attributes });
        if on_host.found.as_ref().is_some_and(Metadata::is_dir) {
            for name in names_in(&self.area.host.join(&on_host.path))? {
                self.note_whole(&self.look_in(on_host, &name)?, false)?;
            }
        }
        Ok(())
    }

    /// Notes the bases of the refs in an opaque directory. It hides the host's files, but not the refs under
    /// its name that are packed.
    fn note_packed_in(&mut self, directory: &HostPath) -> Result<()> {
        let tree = self.layer.join(self.area.tree);
        for name in names_in(&tree.join(&directory.path))? {
            let on_host = self.look_in(directory, &name)?;
            if lstat(&tree.join(&on_host.path))?.is_some_and(|entry| entry.is_dir()) {
                self.note_packed_in(&on_host)?;
            } else if on_host.found.is_none() {
                self.note(&on_host, |noter| noter.hidden_base(&on_host, true))?;
            }
        }
        Ok(())
    }

    /// Returns the base of a path, and notes it by `find` if it has none. The first base that a path was
    /// given stands.
    fn note(&mut self, on_host: &HostPath, find: impl FnOnce(&mut Self) -> Result<Base>) -> Result<Base> {
        let key = self.key(on_host);
        if let Some(known) = self.known.get(&key) {
            return Ok(known.clone());
        }
        let base = find(self)?;
        self.new.insert(key, base.clone());
        Ok(base)
    }

    fn key(&self, on_host: &HostPath) -> String {
        encoded::text(&self.area.key(&on_host.path))
    }

    /// Works out the base of a directory of the layer's that adds to the host's.
    fn directory_base(&self, on_host: &HostPath, in_layer: &Path, entry: &Metadata) -> Result<Base> {
        let HostPath { found, host_change, .. } = on_host;
        let path = self.area.host.join(&on_host.path);
        match (host_change, found) {
            // A missing directory of refs is not noted as absent, since `packed-refs` can have refs under its
            // name.
            (HostChange::Untouched | HostChange::WasAbsent, None) if git::ref_name(&path).is_none() => {
                Ok(Base::Absent)
            }
            (HostChange::Untouched, Some(_)) => Base::read(&path, found.as_ref(), false),
            _ if let Some(listing) = self.listing(on_host) => Ok(listing.base.clone()),
            // The layer's copy has the mode from before any change that the host made meanwhile.
            _ => Base::read(in_layer, Some(entry), false),
        }
    }

    /// Works out the base of a path that the layer hides. `is_rewritten` is false if the layer only deletes
    /// it.
    fn hidden_base(&mut self, on_host: &HostPath, is_rewritten: bool) -> Result<Base> {
        let HostPath { found, host_change, .. } = on_host;
        let path = self.area.host.join(&on_host.path);
        match (host_change, found) {
            (HostChange::Replaced(_), _) => Ok(Base::Unknown),
            (HostChange::Untouched, None) | (HostChange::WasAbsent, _) => {
                Ok(match self.packed_refs.find(&path)? {
                    Some(packed) if packed.value.is_some() && packed.changed >= self.since => Base::Unknown,
                    Some(packed) => Base::PackedRef(packed.value),
                    None => Base::Absent,
                })
            }
            (HostChange::Busy, _) if let Some(listing) = self.listing(on_host) => Ok(listing.base.clone()),
            (_, Some(found)) => {
                Base::read(&path, Some(found), is_rewritten || found.len() <= MAX_HASHED_BYTES)
            }
            (_, None) => Ok(Base::Unknown),
        }
    }

    /// Examines the host's entry `name` in `directory`, and works out what the host did to it during the run.
    fn look_in(&self, directory: &HostPath, name: &OsStr) -> Result<HostPath> {
        let path = directory.path.join(name);
        let is_there = directory.found.as_ref().is_some_and(Metadata::is_dir);
        let found = if is_there { lstat(&self.area.host.join(&path))? } else { None };
        let is_quiet = found.as_ref().map(|found| change_time(found) < self.since);
        let is_directory = found.as_ref().is_some_and(Metadata::is_dir);
        let host_change = match (directory.host_change, is_quiet) {
            (HostChange::WasAbsent, _) => HostChange::WasAbsent,
            (HostChange::Untouched | HostChange::Busy, Some(true)) | (HostChange::Untouched, None) => {
                HostChange::Untouched
            }
            (HostChange::Untouched, _) if is_directory => HostChange::Busy,
            (HostChange::Untouched, _) => HostChange::Replaced(None),
            (above, _) => {
                match self.listing(directory).map(|then| then.entries.get(&encoded::text(name.as_ref()))) {
                    None => HostChange::Replaced(None),
                    Some(None) => HostChange::WasAbsent,
                    Some(Some(&inode)) => {
                        let is_same = above == HostChange::Busy
                            && is_directory
                            && found.as_ref().map(Metadata::ino) == Some(inode);
                        if is_same { HostChange::Busy } else { HostChange::Replaced(Some(inode)) }
                    }
                }
            }
        };
        Ok(HostPath { path, found, host_change })
    }

    /// Returns what was in the directory when the run began, if the host has changed it since and the census
    /// has it.
    fn listing(&self, directory: &HostPath) -> Option<&Listing> {
        let inode = match directory.host_change {
            HostChange::Busy => directory.found.as_ref()?.ino(),
            HostChange::Replaced(inode) => inode?,
            HostChange::Untouched | HostChange::WasAbsent => return None,
        };
        self.listings.get_or_init(|| census::read(self.layer, self.area.tree)).get(&inode)
    }
}
