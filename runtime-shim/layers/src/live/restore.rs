//! Makes a running sandbox's files what they were at a snapshot, by writing through its overlay.
//!
//! Only paths that some later layer or change has touched are looked at. A file that is put back gets the
//! present time, as after a checkout, so that build tools see that it has changed.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::Path;
use std::time::SystemTime;

use super::directory::Directory;
use super::scan::{Difference, Differences};
use crate::area::Area;
use crate::compare::{are_identical, is_plain};
use crate::namespace::in_own_mount_namespace;
use crate::store::Store;
use crate::{PathContext, Result, lstat, names_in, overlay, remove};

/// Restores `area` to what the layers `wanted` show. It can differ from that only in the `differing` layers,
/// and in what has been `touched` since the last capture.
pub fn restore(
    store: &Store,
    area: &Area,
    wanted: &[String],
    (differing, mut touched): (&[String], Differences),
) -> Result<()> {
    in_own_mount_namespace(|| {
        for id in area.layers(store, differing) {
            add_entries(&mut touched, &store.layer(id).join(area.tree))?;
        }
        let present = Directory::open(&area.root, &area.root)?;
        let layers = area.layers(store, wanted);
        let mut snapshot = area.host.clone();
        if !layers.is_empty() {
            snapshot = store.path.join("snapshot");
            aee_files::create_private(&snapshot).at("create", &snapshot)?;
            overlay::mount_layers(store, &Area { root: snapshot.clone(), ..area.clone() }, &layers, false)?;
        }
        restore_entries(&Directory::open(&snapshot, &area.root)?, &present, Some(&touched))
    })
}

/// Adds all that a sealed layer has in `directory`.
fn add_entries(touched: &mut Differences, directory: &Path) -> Result<()> {
    for name in names_in(directory)? {
        let path = directory.join(&name);
        let difference = touched.0.entry(name).or_insert_with(|| Difference::Within(Differences::default()));
        match (lstat(&path)?, &mut *difference) {
            (Some(entry), Difference::Within(within)) if !overlay::hides_lower(&path, &entry) => {
                add_entries(within, &path)?;
            }
            _ => *difference = Difference::Whole,
        }
    }
    Ok(())
}

/// Restores the `touched` entries of a directory, or all of them for `None`.
fn restore_entries(snapshot: &Directory, present: &Directory, touched: Option<&Differences>) -> Result<()> {
    let Some(touched) = touched else {
        let names = BTreeSet::from_iter(snapshot.names()?.into_iter().chain(present.names()?));
        return names.iter().try_for_each(|name| restore_entry(snapshot, present, name, None));
    };
    touched.0.iter().try_for_each(|(name, difference)| match difference {
        Difference::Whole => restore_entry(snapshot, present, name, None),
        Difference::Within(within) => restore_entry(snapshot, present, name, Some(within)),
    })
}

fn restore_entry(
    snapshot: &Directory,
    present: &Directory,
    name: &OsStr,
    touched: Option<&Differences>,
) -> Result<()> {
    let (wanted, found) = (snapshot.look_at(name)?.filter(is_plain), present.look_at(name)?);
    let path = present.path_of(name);
    let is_identical = are_identical((&snapshot.path_of(name), wanted.as_ref()), (&path, found.as_ref()))?;
    match (&wanted, &found) {
        (Some(wanted), Some(found)) if wanted.is_dir() && found.is_dir() => {
            let (original, directory) = (snapshot.enter(name)?, present.enter(name)?);
            restore_entries(&original, &directory, touched)?;
            return if is_identical { Ok(()) } else { directory.copy_metadata_from(&original) };
        }
        // A process that goes on may still be listening on this pipe or socket.
        (None, Some(found)) if !is_plain(found) => return Ok(()),
        _ if is_identical => return Ok(()),
        _ => remove(&path)?,
    }
    match wanted {
        None => Ok(()),
        Some(wanted) if wanted.is_dir() => {
            let (original, directory) = (snapshot.enter(name)?, present.make_directory(name)?);
            restore_entries(&original, &directory, None)
                .and_then(|()| directory.copy_metadata_from(&original))
        }
        Some(_) => {
            let copy = present.copy_from(snapshot, name)?;
            copy.map_or(Ok(()), |copy| copy.set_modified(SystemTime::now()))
                .at("restore", &present.shown.join(name))
        }
    }
}
