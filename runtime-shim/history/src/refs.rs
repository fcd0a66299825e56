//! Reads a repository's refs, and says in which file each is stored.
//!
//! Loose refs, `packed-refs` and a reftable are all read, and a value that another hides is listed too.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::git::Git;
use crate::objects::is_object_id;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LOOSE_REFS: usize = 100_000;

/// One value of a ref.
pub struct Ref {
    pub id: String,
    /// The file that holds it, relative to the git directory.
    pub file: PathBuf,
    /// That file has another name, through which it can be changed unnoticed.
    pub is_linked: bool,
}

/// Reads at most `MAX_FILE_BYTES` of a regular file. It never waits on a named pipe.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    try_read_small(path).ok().flatten()
}

fn try_read_small(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let opened = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let Some(file) = unless_absent(opened.map_err(Into::into))? else { return Ok(None) };
    let file = std::fs::File::from(file);
    if !file.metadata()?.is_file() {
        return Ok(None);
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

/// Returns `None` if there is nothing of that kind at the path.
///
/// Any other failure stays an error. A ref that is passed over because it cannot be read would be taken for the
/// user's once it can.
fn unless_absent<T>(lookup: io::Result<T>) -> io::Result<Option<T>> {
    lookup.map(Some).or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO) => Ok(None),
        _ => Err(error),
    })
}

/// Returns the refs of `gitdir` by name, without the symbolic ones. `git` is called only for a reftable.
pub fn read(gitdir: &Path, git: impl FnOnce() -> io::Result<Git>) -> io::Result<BTreeMap<String, Ref>> {
    let is_linked = |file: &Path| {
        gitdir
            .join(file)
            .symlink_metadata()
            .is_ok_and(|found| found.is_symlink() || (found.is_file() && found.nlink() > 1))
    };
    let mut tables = vec![("packed-refs", try_read_small(&gitdir.join("packed-refs"))?.unwrap_or_default())];
    if gitdir.join("reftable").is_dir() {
        tables
            .push(("reftable", git()?.output(&["for-each-ref", "--format=%(objectname) %(refname)"], "")?.0));
    }
    let mut refs = BTreeMap::new();
    // A value that another hides can be uncovered later, so it stays in the list, under a name that no ref
    // has.
    let mut add = |name: String, new: Ref| {
        if let Some(hidden) = refs
            .insert(name.clone(), new)
            .filter(|old| refs.get(&name).is_some_and(|new: &Ref| new.id != old.id))
        {
            refs.insert(format!("{name}/^{}", hidden.id), hidden);
        }
    };
    for (file, table) in tables {
        let is_linked = is_linked(file.as_ref());
        for (id, name) in String::from_utf8_lossy(&table)
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(id, _)| is_object_id(id))
        {
            add(name.to_owned(), Ref { id: id.to_ascii_lowercase(), file: file.into(), is_linked });
        }
    }
    let worktrees =
        unless_absent(std::fs::read_dir(gitdir.join("worktrees")))?.into_iter().flatten().flatten();
    let heads = worktrees.map(|entry| Path::new("worktrees").join(entry.file_name()).join("HEAD"));
    let mut waiting = Vec::from_iter(
        ["refs", "HEAD"].map(PathBuf::from).into_iter().chain(heads).map(|file| (file, false)),
    );
    for _ in 0..MAX_LOOSE_REFS {
        let Some((file, is_behind_link)) = waiting.pop() else { break };
        if file.extension().is_some_and(|extension| extension == "lock") {
            continue;
        }
        let is_linked = is_behind_link || is_linked(&file);
        if let Some(entries) = unless_absent(std::fs::read_dir(gitdir.join(&file)))? {
            waiting.extend(entries.flatten().map(|entry| (file.join(entry.file_name()), is_linked)));
        } else if let Some(text) = try_read_small(&gitdir.join(&file))?
            && let Some(id) =
                String::from_utf8_lossy(&text).split_whitespace().next().filter(|id| is_object_id(id))
        {
            add(file.to_string_lossy().into_owned(), Ref { id: id.to_ascii_lowercase(), file, is_linked });
        }
    }
    Ok(refs)
}
