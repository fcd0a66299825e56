//! Makes a running sandbox's files what they were at a snapshot, by writing through its overlay.
//!
//! Only paths that some later layer or change has touched are looked at. A file that is put back gets the
//! present time, as after a checkout, so that build tools see that it has changed.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::SystemTime;

use super::directory::Directory;
use super::scan::{Difference, Differences};
use crate::area::Area;
use crate::compare::{are_identical, is_plain};
use crate::namespace::in_own_mount_namespace;
use crate::store::Store;
use crate::{PathContext, Result, fresh_id, lstat, names_in, overlay, remove};

/// Restores `area` to what the layers `wanted` show. It can differ from that only in the `differing` layers,
/// and in what has been `touched` since the last of the present ones.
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
        let snapshot = Directory::open(&snapshot, &area.root)?;
        [Pass::Remove, Pass::PutBack]
            .into_iter()
            .try_for_each(|pass| restore_entries(pass, &snapshot, &present, Some(&touched)))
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

/// The work of a rollback. Removing comes first, since a full disk may need the room for the rest.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Remove,
    PutBack,
}

/// Restores the `touched` entries of a directory, or all of them for `None`.
fn restore_entries(
    pass: Pass,
    snapshot: &Directory,
    present: &Directory,
    touched: Option<&Differences>,
) -> Result<()> {
    match touched {
        None => {
            for name in BTreeSet::from_iter(snapshot.names()?.into_iter().chain(present.names()?)) {
                restore_entry(pass, (snapshot, present), &name, None)?;
            }
        }
        Some(touched) => {
            for (name, difference) in &touched.0 {
                let within = if let Difference::Within(within) = difference { Some(within) } else { None };
                restore_entry(pass, (snapshot, present), name, within)?;
            }
        }
    }
    let (original, path) = (snapshot.own_path(), present.own_path());
    if pass == Pass::Remove
        || are_identical((&original, Some(&snapshot.metadata()?)), (&path, Some(&present.metadata()?)))?
    {
        return Ok(());
    }
    present.copy_metadata_from(snapshot)
}

fn restore_entry(
    pass: Pass,
    (snapshot, present): (&Directory, &Directory),
    name: &OsStr,
    touched: Option<&Differences>,
) -> Result<()> {
    let path = present.path_of(name);
    match (snapshot.look_at(name)?.filter(is_plain), present.look_at(name)?) {
        (Some(wanted), Some(found)) if wanted.is_dir() && found.is_dir() => {
            restore_entries(pass, &snapshot.enter(name)?, &present.enter(name)?, touched)
        }
        // A process that goes on may still be listening on a pipe or a socket, so those stay.
        (None, found) if found.as_ref().is_some_and(is_plain) => remove(&path),
        (None, _) => Ok(()),
        _ if pass == Pass::Remove => Ok(()),
        (Some(wanted), _) if wanted.is_dir() => {
            remove(&path)?;
            restore_entries(pass, &snapshot.enter(name)?, &present.make_directory(name)?, None)
        }
        (wanted, found)
            if are_identical((&snapshot.path_of(name), wanted.as_ref()), (&path, found.as_ref()))? =>
        {
            Ok(())
        }
        (_, found) => replace(snapshot, present, name, found.is_some_and(|found| found.is_dir())),
    }
}

/// Puts the snapshot's file or link in place by a rename, so that a failure leaves no half of it.
fn replace(snapshot: &Directory, present: &Directory, name: &OsStr, is_directory_there: bool) -> Result<()> {
    let draft_name = OsString::from(format!(".aee-rollback-{}", fresh_id()));
    let (draft, path, shown) =
        (present.path_of(&draft_name), present.path_of(name), present.shown.join(name));
    let attempt = || {
        let copy = present.copy_from(snapshot, name, &draft_name)?;
        copy.map_or(Ok(()), |copy| copy.set_modified(SystemTime::now())).at("restore", &shown)?;
        if is_directory_there {
            remove(&path)?;
        }
        std::fs::rename(&draft, &path).at("restore", &shown)
    };
    attempt().inspect_err(|_| drop(remove(&draft)))
}
