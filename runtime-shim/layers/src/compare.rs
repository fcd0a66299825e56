//! Finds what differs between a name's layers and the host, and which of that `apply` must refuse.
//!
//! Only the layers are walked, so the cost does not depend on the size of the workspace. "The result" is what
//! the overlay shows, which is what the host would have after an apply.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use crate::area::Area;
use crate::attributes::Attributes;
use crate::bases::{self, Base, Bases};
use crate::changes::{Change, WHOLE_OR_NOTHING};
use crate::git::PackedRefs;
use crate::namespace::enter_mount_namespace;
use crate::protection::{Protection, ProtectionChecker, policies_of};
use crate::store::{LockedName, Store};
use crate::{PathContext, Result, connectivity, encoded, git, lstat, names_in, overlay};

/// With the store's or the workspace's own, a path must fit the kernel's 4,096.
const MAX_PATH_BYTES: usize = 3000;

/// The changes of one name, whose layers stay as they are while this lasts.
pub struct ChangeList {
    pub changes: Vec<Change>,
    pub(crate) locked: LockedName,
}

impl ChangeList {
    /// Lets go of the layers.
    pub fn into_changes(self) -> Vec<Change> {
        self.changes
    }
}

impl Store {
    /// Returns the changes of `name`, in the order of their paths. If `is_running`, they are those that its
    /// sandbox last captured. Call it while the process has one thread, which then goes on seeing the layers.
    pub fn changes(&self, name: &str, is_running: bool) -> Result<ChangeList> {
        let locked = match is_running {
            true => self.read_captured(name)?,
            false => self.lock_name(name)?.without_unfinished_apply()?,
        };
        enter_mount_namespace()?;
        overlay::bind_host(self, &locked.areas())?;
        let (mut changes, _) = locked.compare()?;
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(ChangeList { changes, locked })
    }
}

impl LockedName {
    /// Mounts the layers read-only, and compares them with the host. Returns the changes in an order in which
    /// they can be made, and the areas that are left mounted.
    pub fn compare(&self) -> Result<(Vec<Change>, Vec<Area>)> {
        let workspace = &self.stack.workspace;
        let bases = self.bases(None)?;
        let mut checkers = Vec::<(Protection, ProtectionChecker)>::new();
        let mut checkers_of = BTreeMap::<_, Vec<_>>::new();
        for id in &self.stack.layers {
            for policy in policies_of(&self.store.layer(id))? {
                if !checkers.iter().any(|(known, _)| *known == policy) {
                    checkers.push((
                        policy.clone(),
                        ProtectionChecker::new(&policy, workspace, &self.store.home)?,
                    ));
                }
                checkers_of
                    .entry(id)
                    .or_default()
                    .extend(checkers.iter().position(|(known, _)| *known == policy));
            }
        }
        let mut covered = self.areas();
        covered.retain(|area| !area.layers(&self.store, &self.stack.layers).is_empty());
        for area in &covered {
            overlay::mount_layers(&self.store, area, &area.layers(&self.store, &self.stack.layers), false)?;
        }
        let checkers: Vec<_> = checkers.into_iter().map(|(_, checker)| checker).collect();
        let mut changes = Vec::new();
        for area in &covered {
            let layer = |id: &String| LayerTree {
                tree: self.store.layer(id).join(area.tree),
                checkers: checkers_of
                    .get(id)
                    .into_iter()
                    .flatten()
                    .filter_map(|at| checkers.get(*at))
                    .collect(),
            };
            let layers: Vec<_> =
                area.layers(&self.store, &self.stack.layers).into_iter().map(layer).collect();

            let comparison = Comparison {
                area,
                workspace,
                bases: &bases,
                packed_refs: PackedRefs::default(),
                changes: Vec::new(),
            };
            changes.extend(comparison.run(&layers)?);
        }

        Ok((changes, covered))
    }
}

/// One layer's directory for an area, with the policies that it was written under.
struct LayerTree<'a> {
    tree: PathBuf,
    checkers: Vec<&'a ProtectionChecker>,
}

/// A path that is being compared.
struct ComparedPath<'a> {
    path: PathBuf,
    /// The layers in which it is a directory.
    layers: Vec<&'a LayerTree<'a>>,
    /// The layer that last changed it.
    top: &'a LayerTree<'a>,
    /// Whether it is a directory on the host, and in the result.
    sides: [bool; 2],
    /// A layer hides the host's entries here.
    replaced: bool,
    /// Why this directory cannot be made, if so. Then nothing in it can be made either.
    barred: Option<String>,
    /// The outermost git directory that it is, or lies in.
    repository: Option<PathBuf>,
}

/// How a path in the result compares with the host's.
#[derive(PartialEq)]
enum PathOutcome {
    NoChange,
    Change,
    Conflict,
    /// The host has removed this directory. It comes back only if something is to be put in it.
    RemovedDirectory,
}

/// The comparison of one area, with the changes that it has found so far.
struct Comparison<'a> {
    area: &'a Area,
    workspace: &'a Path,
    bases: &'a Bases,
    packed_refs: PackedRefs,
    changes: Vec<Change>,
}

impl Comparison<'_> {
    fn run(mut self, layers: &[LayerTree<'_>]) -> Result<Vec<Change>> {
        let Some(top) = layers.last() else { return Ok(Vec::new()) };
        let is_repository = self.area.is_repository || git::is_git_directory(&self.area.host);
        let root = ComparedPath {
            path: PathBuf::new(),
            layers: layers.iter().collect(),
            top,
            sides: [true; 2],
            replaced: false,
            barred: None,
            repository: is_repository.then(|| self.area.root.clone()),
        };
        self.compare_entries(&root)?;
        if is_repository {
            self.keep_repository_whole(&root, 0)?;
        }
        Ok(self.changes)
    }

    /// Compares each name that a layer has in this directory, and each of the host's that a layer hides.
    fn compare_entries(&mut self, compared: &ComparedPath<'_>) -> Result<()> {
        let mut names = BTreeMap::<_, Vec<_>>::new();
        for layer in &compared.layers {
            for name in names_in(&layer.tree.join(&compared.path))? {
                names.entry(name).or_default().push(*layer);
            }
        }
        if compared.replaced && compared.sides[0] {
            for name in names_in(&self.area.host.join(&compared.path))? {
                names.entry(name).or_default();
            }
        }
        names
            .into_iter()
            .try_for_each(|(name, holders)| self.compare_path(compared, compared.path.join(name), holders))
    }

    /// Compares `path` and all beneath it. `holders` are the layers that have an entry for it, the lowest
    /// first.
    fn compare_path<'a>(
        &mut self,
        above: &ComparedPath<'a>,
        path: PathBuf,
        holders: Vec<&'a LayerTree<'a>>,
    ) -> Result<()> {
        let (on_host, in_result) = (self.area.host.join(&path), self.area.root.join(&path));
        let repository = above.repository.clone();
        let mut change =
            Change { path: self.area.key(&path), on_host, repository, old: None, new: None, refusal: None };
        if path.as_os_str().len() > MAX_PATH_BYTES {
            let refusal = Some(format!("its path is over {MAX_PATH_BYTES} bytes long"));
            self.changes.push(Change { new: lstat(&self.area.root)?, refusal, ..change });
            return Ok(());
        }
        let side = |is_there: bool, path| if is_there { lstat(path) } else { Ok(None) };
        (change.old, change.new) =
            match (side(above.sides[0], &change.on_host)?, side(above.sides[1], &in_result)?) {
                (Some(old), Some(new)) if !is_plain(&old) && !is_plain(&new) => return Ok(()),
                // Git would wait for ever if it were asked to read one.
                (_, Some(new)) if new.file_type().is_fifo() && above.repository.is_some() => {
                    let refusal = Some("a git directory cannot hold a named pipe".to_owned());
                    self.changes.push(Change { new: Some(new), refusal, ..change });
                    return Ok(());
                }
                (old, new) => (old, new.filter(is_plain)),
            };
        let sides = [&change.old, &change.new].map(|side| side.as_ref().is_some_and(Metadata::is_dir));
        let is_git_directory = sides[0] && git::is_git_directory(&change.on_host)
            || sides[1] && git::is_git_directory(&in_result);
        if is_git_directory {
            change.repository.get_or_insert_with(|| in_result.clone());
        }
        let top = holders.last().copied().unwrap_or(above.top);
        let repository = change.repository.clone();
        let mut compared = ComparedPath {
            path,
            layers: Vec::new(),
            top,
            sides,
            replaced: above.replaced,
            barred: None,
            repository,
        };
        for layer in holders {
            let Some(entry) = lstat(&layer.tree.join(&compared.path))? else { continue };
            compared.replaced |= overlay::hides_lower(&layer.tree.join(&compared.path), &entry);
            if entry.is_dir() {
                compared.layers.push(layer);
            }
        }

        self.record(compared, change, above, is_git_directory)
    }

    /// Judges the change at `compared`, compares what is beneath it, and lists them in an order in which they
    /// can be made.
    fn record(
        &mut self,
        mut compared: ComparedPath<'_>,
        mut change: Change,
        above: &ComparedPath<'_>,
        is_git_directory: bool,
    ) -> Result<()> {
        let in_result = self.area.root.join(&compared.path);
        let ComparedPath { top, sides, .. } = compared;
        let outcome = self.outcome(&compared, &change, &in_result)?;
        if outcome != PathOutcome::NoChange {
            let mut verdicts = top.checkers.iter().map(|checker| checker.protects(&in_result, self.area));
            let protected = verdicts.find_map(std::result::Result::transpose).transpose()?;
            let conflict =
                (outcome == PathOutcome::Conflict).then(|| "changed on the host meanwhile".to_owned());
            change.refusal =
                above.barred.clone().or(protected.map(|rule| format!("protected by {rule}"))).or(conflict);
            compared.barred = change.refusal.clone().filter(|_| !sides[0]);
        }
        let first = self.changes.len();
        if sides != [false; 2] {
            self.compare_entries(&compared)?;
        }
        let inner = || self.changes.iter().skip(first);
        match outcome {
            PathOutcome::NoChange => {}
            PathOutcome::RemovedDirectory if inner().all(|inner| inner.refusal.is_some()) => {}
            // A directory is removed after all that is in it.
            _ if sides == [true, false] => {
                if inner().any(|inner| inner.refusal.is_some()) {
                    change.refusal.get_or_insert_with(|| "something in it is refused".to_owned());
                }
                self.changes.push(change);
            }
            _ => self.changes.insert(first, change),
        }
        if is_git_directory {
            self.keep_repository_whole(&compared, first)?;
        }
        Ok(())
    }

    fn outcome(
        &mut self,
        compared: &ComparedPath<'_>,
        change: &Change,
        in_result: &Path,
    ) -> Result<PathOutcome> {
        let Change { path, on_host, .. } = change;
        let old = change.old.as_ref();
        let new = change.new.as_ref();
        let base = self.bases.get(&encoded::text(path)).unwrap_or(&Base::Absent);
        let in_repository =
            compared.repository.as_ref().and_then(|gitdir| in_result.strip_prefix(gitdir).ok());
        // Git only touches an object that it finds there already, and the host may have pruned it since.
        if old.is_none() && new.is_some() && in_repository.is_some_and(git::is_loose_object) {
            return Ok(PathOutcome::Change);
        }
        if old.is_none() && compared.sides[1] && matches!(base, Base::Directory { .. }) {
            return Ok(if compared.replaced { PathOutcome::Change } else { PathOutcome::RemovedDirectory });
        }
        if old.is_none()
            && new.is_none()
            && matches!(base, Base::File { .. })
            && self.would_return(change, in_result)?
        {
            return Ok(PathOutcome::Conflict);
        }
        // A file that was only opened for writing is in the layer too, and is no change even if the host has
        // moved on.
        let is_untouched =
            new.is_some() && (!compared.sides[1] || compared.sides[0]) && base.is_at(in_result, new)?;
        if is_untouched || are_identical((on_host, old), (in_result, new))? {
            return Ok(PathOutcome::NoChange);
        }
        let packed =
            if old.is_none() && in_repository.is_some() { self.packed_refs.find(on_host)? } else { None };
        let is_at_base = match packed {
            Some(packed) => base.is_packed_as(packed.value.as_deref()),
            None => base.is_at(on_host, old)?,
        };
        Ok(match in_repository {
            _ if is_at_base => PathOutcome::Change,
            Some(path) if git::is_disposable(path) || git::is_loose_object(path) => PathOutcome::NoChange,
            _ => PathOutcome::Conflict,
        })
    }

    /// Whether a ref whose file is gone on both sides would come back, because one side deleted it and the
    /// other packed it.
    fn would_return(&mut self, change: &Change, in_result: &Path) -> Result<bool> {
        let Some((gitdir, _)) = git::ref_name(in_result) else { return Ok(false) };
        let mut value =
            |path| self.packed_refs.find(path).map(|packed| packed.and_then(|packed| packed.value));
        let (on_host, afterwards) = (value(&change.on_host)?, value(in_result)?);
        let list = gitdir.strip_prefix(&self.area.root).unwrap_or(gitdir).join("packed-refs");
        let has_own_list = self.bases.contains_key(&encoded::text(&self.area.key(&list)));
        Ok(afterwards.is_some() && !(has_own_list && on_host == afterwards))
    }

    /// Refuses all of a git directory's changes, which start at `first`, or none. It also moves new objects
    /// ahead of the files that name them.
    fn keep_repository_whole(&mut self, compared: &ComparedPath<'_>, first: usize) -> Result<()> {
        let Some(changes) = self.changes.get_mut(first..).filter(|changes| !changes.is_empty()) else {
            return Ok(());
        };
        let gitdir = self.area.key(&compared.path);
        let is_object = |change: &Change| change.path.strip_prefix(&gitdir).is_ok_and(git::is_among_objects);
        let refused = changes.iter().find(|change| change.refusal.is_some());
        let mut why = refused.map(|change| format!("{} is refused", change.path.display()));
        let (on_host, in_result) = (self.area.host.join(&compared.path), self.area.root.join(&compared.path));
        if why.is_none()
            && compared.sides == [true; 2]
            && [&on_host, &in_result].iter().all(|side| git::is_git_directory(side))
        {
            let keeps_objects = !changes.iter().any(|change| change.old.is_some() && is_object(change));
            let complaint =
                connectivity::missing_objects(&on_host, &in_result, keeps_objects, self.workspace)?;
            why = complaint.map(|complaint| format!("it would lack objects ({complaint})"));
            changes.sort_by_key(|change| !(change.old.is_none() && is_object(change)));
        }
        let Some(why) = why else { return Ok(()) };
        for change in changes {
            change.refusal.get_or_insert_with(|| format!("{WHOLE_OR_NOTHING}, and {why}"));
        }
        Ok(())
    }
}

/// Whether a file can hold work. Pipes and sockets cannot, so they are not applied.
pub fn is_plain(found: &Metadata) -> bool {
    found.is_dir() || found.is_file() || found.is_symlink()
}

/// Whether two files have the same type, mode, attributes and content, or are both missing.
pub fn are_identical(
    (old_path, old): (&Path, Option<&Metadata>),
    (new_path, new): (&Path, Option<&Metadata>),
) -> Result<bool> {
    let Some((old, new)) = old.zip(new) else { return Ok(old.is_none() && new.is_none()) };
    let is_alike = old.file_type() == new.file_type() && bases::permissions(old) == bases::permissions(new);
    Ok(match is_alike && Attributes::read(old_path)? == Attributes::read(new_path)? {
        true if old.is_symlink() => {
            old_path.read_link().at("read", old_path)? == new_path.read_link().at("read", new_path)?
        }
        true if old.is_file() => {
            old.len() == new.len()
                && bases::sha256(old_path).is_some_and(|hash| Some(hash) == bases::sha256(new_path))
        }
        alike => alike,
    })
}
