//! Reads a repository's refs, and says in which file each is stored.
//!
//! Loose refs, `packed-refs` and a reftable are all read, and a value that another hides is listed too.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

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
    let file =
        rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let file = std::fs::File::from(file);
    let mut bytes = Vec::new();
    file.metadata().ok().filter(std::fs::Metadata::is_file)?;
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// Returns the refs of `gitdir` by name, without the symbolic ones. `git` is called only for a reftable.
pub fn read(gitdir: &Path, git: impl FnOnce() -> io::Result<Git>) -> io::Result<BTreeMap<String, Ref>> {
    let is_linked = |file: &Path| {
        gitdir
            .join(file)
            .symlink_metadata()
            .is_ok_and(|found| found.is_symlink() || (found.is_file() && found.nlink() > 1))
    };
    let mut tables = vec![("packed-refs", read_small(&gitdir.join("packed-refs")).unwrap_or_default())];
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
    let worktrees = std::fs::read_dir(gitdir.join("worktrees")).into_iter().flatten().flatten();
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
        if let Ok(entries) = std::fs::read_dir(gitdir.join(&file)) {
            waiting.extend(entries.flatten().map(|entry| (file.join(entry.file_name()), is_linked)));
        } else if let Some(text) = read_small(&gitdir.join(&file))
            && let Some(id) =
                String::from_utf8_lossy(&text).split_whitespace().next().filter(|id| is_object_id(id))
        {
            add(file.to_string_lossy().into_owned(), Ref { id: id.to_ascii_lowercase(), file, is_linked });
        }
    }
    Ok(refs)
}
