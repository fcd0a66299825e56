//! What differs between a name's layers and the host, found by walking the layers alone.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::path::{Path, PathBuf};

use crate::bases::{self, Base, Bases};
use crate::protection::{Judge, Policies, Protection};
use crate::store::{Claim, Store, read};
use crate::{Result, Step, encoded, look, names_in, overlay};

/// With the store's or the workspace's own, a path must fit the kernel's 4,096.
const MAX_PATH_BYTES: usize = 3000;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Added,
    Modified,
    Deleted,
}

pub struct Change {
    /// From the workspace.
    pub path: PathBuf,
    pub(crate) old: Option<Metadata>,
    pub(crate) new: Option<Metadata>,
    /// Why `apply` refuses it.
    pub refusal: Option<String>,
}

impl Change {
    pub fn kind(&self) -> Kind {
        match (&self.old, &self.new) {
            (None, _) => Kind::Added,
            (_, None) => Kind::Deleted,
            _ => Kind::Modified,
        }
    }

    /// What it is afterwards, or else what it was.
    pub fn file_type(&self) -> &'static str {
        match self.new.as_ref().or(self.old.as_ref()) {
            Some(found) if found.is_dir() => "directory",
            Some(found) if found.is_symlink() => "link",
            _ => "file",
        }
    }
}

impl Store {
    /// In the order of their paths. Call while the process has one thread.
    pub fn changes(&self, name: &str) -> Result<Vec<Change>> {
        let claim = self.claim(name)?.settled()?;
        overlay::take_charge()?;
        let mut changes = claim.compare(&overlay::show_host(self, &claim.head.workspace)?)?;
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(changes)
    }
}

impl Claim {
    /// In an order in which they can be made. If there is a layer, the layers are left covering the workspace.
    pub fn compare(&self, host: &Path) -> Result<Vec<Change>> {
        let (merged, bases) = (&self.head.workspace, self.bases(host, None)?);
        let (mut judges, mut layers) = (Vec::<(Protection, Judge)>::new(), Vec::new());
        for layer in self.head.layers.iter().map(|id| self.store.layer(id)) {
            let mut own = Vec::new();
            for policy in read::<Policies>(&layer.join("policies.json"))?.policies {
                if !judges.iter().any(|(known, _)| *known == policy) {
                    judges.push((policy.clone(), Judge::new(&policy, merged, &self.store.home)?));
                }
                own.extend(judges.iter().position(|(known, _)| *known == policy));
            }
            layers.push(Layer { tree: layer.join("tree"), judges: own });
        }
        let Some(top) = layers.last() else { return Ok(Vec::new()) };
        overlay::cover(&self.store, merged, &self.head.layers, false)?;
        let mut judges: Vec<_> = judges.into_iter().map(|(_, judge)| judge).collect();
        judges.iter_mut().for_each(Judge::survey);
        let mut comparison = Comparison { host, merged, bases, judges, changes: Vec::new() };
        let root = Place {
            path: PathBuf::new(),
            layers: layers.iter().collect(),
            top,
            sides: [true; 2],
            replaced: false,
            barred: None,
        };
        comparison.all_in(&root)?;
        aee_layout::untroubled().map_err(|error| crate::Error(error.to_string()))?;
        Ok(comparison.changes)
    }
}

struct Layer {
    tree: PathBuf,
    judges: Vec<usize>,
}

/// A directory that is being compared.
struct Place<'a> {
    path: PathBuf,
    /// Those in which it is a directory.
    layers: Vec<&'a Layer>,
    /// The one that last changed it.
    top: &'a Layer,
    /// Whether it is a directory on the host, and in the result.
    sides: [bool; 2],
    /// A layer hides the host's entries here.
    replaced: bool,
    /// Why it cannot be made, and so nothing in it can.
    barred: Option<String>,
}

struct Comparison<'a> {
    host: &'a Path,
    merged: &'a Path,
    bases: Bases,
    judges: Vec<Judge>,
    changes: Vec<Change>,
}

impl Comparison<'_> {
    fn all_in(&mut self, place: &Place<'_>) -> Result<()> {
        let mut names = BTreeMap::<_, Vec<_>>::new();
        for layer in &place.layers {
            names_in(&layer.tree.join(&place.path))?
                .into_iter()
                .for_each(|name| names.entry(name).or_default().push(*layer));
        }
        if place.replaced && place.sides[0] {
            names_in(&self.host.join(&place.path))?
                .into_iter()
                .for_each(|name| _ = names.entry(name).or_default());
        }
        names.into_iter().try_for_each(|(name, holders)| self.one(place, place.path.join(name), holders))
    }

    fn one(&mut self, above: &Place<'_>, path: PathBuf, holders: Vec<&Layer>) -> Result<()> {
        let (on_host, in_result) = (self.host.join(&path), self.merged.join(&path));
        if path.as_os_str().len() > MAX_PATH_BYTES {
            let (new, refusal) =
                (look(self.merged)?, Some(format!("its path is over {MAX_PATH_BYTES} bytes long")));
            self.changes.push(Change { path, old: None, new, refusal });
            return Ok(());
        }
        let side = |is_there: bool, path| if is_there { look(path) } else { Ok(None) };
        let (old, new) = (side(above.sides[0], &on_host)?, side(above.sides[1], &in_result)?);
        // Pipes and sockets are no work to keep.
        let is_plain = |found: &Metadata| found.is_dir() || found.is_file() || found.is_symlink();
        let (old, new) = match (old, new) {
            (Some(old), Some(new)) if !is_plain(&old) && !is_plain(&new) => return Ok(()),
            (old, new) => (old, new.filter(is_plain)),
        };
        let top = holders.last().copied().unwrap_or(above.top);
        let sides = [&old, &new].map(|side| side.as_ref().is_some_and(Metadata::is_dir));
        let mut place = Place {
            path: path.clone(),
            layers: Vec::new(),
            top,
            sides,
            replaced: above.replaced,
            barred: None,
        };
        for layer in holders {
            let Some(entry) = look(&layer.tree.join(&path))? else { continue };
            place.replaced |= overlay::replaces(&layer.tree.join(&path), &entry);
            place.layers.extend(entry.is_dir().then_some(layer));
        }

        let base = self.bases.get(&encoded::text(&path)).unwrap_or(&Base::Absent);
        // A file that was only opened for writing is in the layer too, and is no change even if the host has moved on.
        let is_untouched =
            new.is_some() && (!sides[1] || sides[0]) && base.is_at(&in_result, new.as_ref())?;
        let mut change = match is_untouched || same((&on_host, old.as_ref()), (&in_result, new.as_ref()))? {
            true => None,
            false => {
                let mut judges = top.judges.iter().filter_map(|judge| self.judges.get(*judge));
                let protected = judges
                    .find_map(|judge| judge.protects(&in_result))
                    .map(|rule| format!("protected by {rule}"));
                let conflict = (!base.is_at(&on_host, old.as_ref())?)
                    .then(|| "changed on the host meanwhile".to_owned());
                Some(Change { refusal: above.barred.clone().or(protected).or(conflict), path, old, new })
            }
        };
        if sides != [true, false] {
            let refusal = change.as_ref().and_then(|change| change.refusal.as_ref()).filter(|_| !sides[0]);
            place.barred = refusal.cloned();
            self.changes.extend(change.take());
        }
        let first = self.changes.len();
        if sides != [false; 2] {
            self.all_in(&place)?;
        }
        // A directory goes after all that is in it.
        let stays = self.changes.iter().skip(first).any(|inner| inner.refusal.is_some());
        let kept = || stays.then(|| "something in it is refused".to_owned());
        self.changes.extend(change.map(|change| Change { refusal: change.refusal.or_else(kept), ..change }));
        Ok(())
    }
}

fn same(
    (old_path, old): (&Path, Option<&Metadata>),
    (new_path, new): (&Path, Option<&Metadata>),
) -> Result<bool> {
    let Some((old, new)) = old.zip(new) else { return Ok(old.is_none() && new.is_none()) };
    Ok(match old.file_type() == new.file_type() && bases::permissions(old) == bases::permissions(new) {
        true if old.is_symlink() => {
            old_path.read_link().at("read", old_path)? == new_path.read_link().at("read", new_path)?
        }
        true if old.is_file() => {
            old.len() == new.len()
                && bases::sha256(old_path).is_some_and(|one| Some(one) == bases::sha256(new_path))
        }
        alike => alike,
    })
}
