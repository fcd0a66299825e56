//! The private directories of a sandbox without mounts: fresh ones, which `HOME` and `TMPDIR` name.
//!
//! What is granted under the real home shows in the fresh one as a link, and so does a cache.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use aee_confine::{Step, What, remove_tree};
use aee_plan::Access;

use crate::View;
use crate::links::resolve;
use crate::state::create;

/// Where the steps put the shim's own files.
const SUPPLIED: &str = "/dev/aee";

pub struct Scratch {
    pub path: PathBuf,
    /// The sandbox's own directories, caches included.
    pub grants: Vec<(PathBuf, Access)>,
    /// Unless it is a cache.
    pub home: Option<PathBuf>,
    /// /dev/shm is private, so the broker stands in for it.
    pub has_shared_memory: bool,
    /// The private directories that nothing stands for.
    pub(super) misplaced: Vec<PathBuf>,
}

impl Scratch {
    pub(super) fn furnish(
        steps: &[Step],
        view: &View,
        environment: &mut BTreeMap<OsString, OsString>,
    ) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("aee-").rand_bytes(8).permissions(PermissionsExt::from_mode(0o700));
        // Within a grant, the command's `git clean` would take them, and its `git add` their files.
        let chosen = std::env::temp_dir().canonicalize().ok().filter(|top| view.access(top) == Access::NONE);
        let made = chosen.and_then(|top| builder.tempdir_in(top).ok());
        let path = made.map_or_else(|| builder.tempdir_in(resolve("/tmp".as_ref()).path), Ok)?.keep();
        let mut scratch =
            Self { path, grants: Vec::new(), home: None, has_shared_memory: false, misplaced: Vec::new() };
        let [home, tmp, var_tmp, shm] =
            [view.places.home.as_path(), "/tmp".as_ref(), "/var/tmp".as_ref(), "/dev/shm".as_ref()]
                .map(|path| resolve(path).path);
        for step in steps {
            let What::Own { kept_at, .. } = &step.what else { continue };
            scratch.grants.extend(kept_at.clone().map(|kept| (kept, step.grant)));
            let named = [(&home, "HOME", "home"), (&tmp, "TMPDIR", "tmp")]
                .into_iter()
                .filter(|(path, ..)| **path == step.path);
            for (_, variable, name) in named.clone() {
                let place = kept_at.clone().map_or_else(|| scratch.fresh(name, step.grant), Ok)?;
                // A kept directory is not ours to fill: an earlier sandbox may have left links in it.
                if variable == "HOME" && kept_at.is_none() {
                    scratch.home = Some(mirror(&home, &place, steps, view).map(|()| place.clone())?);
                }
                environment.insert(variable.into(), place.into());
            }
            if step.path == shm && kept_at.is_none() {
                scratch.has_shared_memory = true;
            } else if named.count() == 0 && !(step.path == var_tmp && kept_at.is_none()) {
                scratch.misplaced.push(step.path.clone());
            }
        }
        let kept: Vec<_> =
            steps.iter().filter(|step| matches!(step.what, What::Own { kept_at: Some(_), .. })).collect();
        let in_cache =
            |path: &Path| kept.iter().any(|cache| path != cache.path && path.starts_with(&cache.path));
        let mirrored = scratch.home.is_some();
        scratch.misplaced.retain(|path| !(mirrored && path.starts_with(&home)) || in_cache(path));
        scratch.supply(steps, environment).map(|()| scratch)
    }

    fn fresh(&mut self, name: &str, access: Access) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        create(&path)?;
        self.grants.push((path.clone(), access));
        Ok(path)
    }

    /// Writes the shim's own files, and has the variables that name them follow.
    fn supply(&mut self, steps: &[Step], environment: &mut BTreeMap<OsString, OsString>) -> io::Result<()> {
        for step in steps {
            if let (What::File(bytes), Ok(name)) = (&step.what, step.path.strip_prefix(SUPPLIED)) {
                let place = self.add_file(name, bytes)?;
                environment
                    .values_mut()
                    .filter(|value| **value == step.path)
                    .for_each(|value| *value = place.clone().into());
            }
        }
        Ok(())
    }

    /// Returns where the sandbox can read it.
    pub fn add_file(&mut self, name: &Path, bytes: &[u8]) -> io::Result<PathBuf> {
        let place = self.path.join(name);
        self.grants.push((place.clone(), Access::READ));
        std::fs::write(&place, bytes).map(|()| place)
    }
}

/// Fills `fresh`, which stands for the directory `real`.
fn mirror(real: &Path, fresh: &Path, steps: &[Step], view: &View) -> io::Result<()> {
    let below = || steps.iter().filter(|step| step.path != real && step.path.starts_with(real));
    let mut names: BTreeSet<OsString> = below()
        .filter_map(|step| Some(step.path.strip_prefix(real).ok()?.iter().next()?.to_owned()))
        .collect();
    if view.access(real).has(Access::READ) {
        names.extend(std::fs::read_dir(real).into_iter().flatten().flatten().map(|entry| entry.file_name()));
    }
    for (real, fresh) in names.iter().map(|name| (real.join(name), fresh.join(name))) {
        let within = || below().filter(|step| step.path.starts_with(&real));
        let holds_own = within().any(|step| matches!(step.what, What::Own { .. }));
        match within().find(|step| step.path == real).map(|step| &step.what) {
            Some(What::Own { kept_at: Some(kept), .. }) => symlink(kept, fresh)?,
            Some(What::Link(_)) => symlink(&real, fresh)?,
            _ if !holds_own && (view.access(&real) != Access::NONE || within().next().is_none()) => {
                symlink(&real, fresh)?
            }
            _ => create(&fresh).and_then(|()| mirror(&real, &fresh, steps, view))?,
        }
    }
    Ok(())
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.path.exists() {
            remove_tree(&self.path);
        }
    }
}
