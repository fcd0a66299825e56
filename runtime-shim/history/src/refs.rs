//! Reads a repository's refs, and where each is stored.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use crate::git::Git;
use crate::objects::is_object_id;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LOOSE_REFS: usize = 100_000;

pub struct Ref {
    pub id: String,
    /// The file that holds it, from the git directory.
    pub file: PathBuf,
    /// That file has another name, through which it can be changed unnoticed.
    pub is_linked: bool,
}

/// Never waits on a named pipe.
pub fn read_small(path: &Path) -> Option<Vec<u8>> {
    let file =
        rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let (file, mut bytes) = (std::fs::File::from(file), Vec::new());
    file.metadata().ok().filter(std::fs::Metadata::is_file)?;
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

/// By name. Symbolic refs are left out. `git` is started only for a reftable.
pub fn read(gitdir: &Path, git: impl FnOnce() -> io::Result<Git>) -> io::Result<BTreeMap<String, Ref>> {
    let is_linked = |file: &Path| {
        gitdir
            .join(file)
            .symlink_metadata()
            .is_ok_and(|found| found.is_symlink() || (found.is_file() && found.nlink() > 1))
    };
    let (file, table) = match gitdir.join("reftable").is_dir() {
        true => ("reftable", git()?.output(&["for-each-ref", "--format=%(objectname) %(refname)"], "")?.0),
        false => ("packed-refs", read_small(&gitdir.join("packed-refs")).unwrap_or_default()),
    };
    let (mut refs, is_table_linked) = (BTreeMap::new(), is_linked(file.as_ref()));
    for (id, name) in String::from_utf8_lossy(&table).lines().filter_map(|line| line.split_once(' ')) {
        if is_object_id(id) {
            refs.insert(
                name.to_owned(),
                Ref { id: id.to_ascii_lowercase(), file: file.into(), is_linked: is_table_linked },
            );
        }
    }
    let mut waiting = vec![(PathBuf::from("refs"), false)];
    for _ in 0..MAX_LOOSE_REFS {
        let Some((file, is_behind_link)) = waiting.pop() else { break };
        let is_linked = is_behind_link || is_linked(&file);
        if let Ok(entries) = std::fs::read_dir(gitdir.join(&file)) {
            waiting.extend(entries.flatten().map(|entry| (file.join(entry.file_name()), is_linked)));
        } else if let Some(text) = read_small(&gitdir.join(&file))
            && let Some(id) =
                String::from_utf8_lossy(&text).split_whitespace().next().filter(|id| is_object_id(id))
            && file.extension().is_none_or(|extension| extension != "lock")
        {
            refs.insert(
                file.to_string_lossy().into_owned(),
                Ref { id: id.to_ascii_lowercase(), file, is_linked },
            );
        }
    }
    Ok(refs)
}
