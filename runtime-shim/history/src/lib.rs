//! Decides `unless committed`: whether a commit that no sandbox made has some content at some path.
//!
//! A sandbox can write all of a repository, so nothing in it is believed. `tips` keeps a record, outside
//! every sandbox's reach, of the refs that sandboxes moved. `objects` follows the other refs, and checks each
//! object's hash.

mod git;
mod launch;
mod objects;
mod record;
mod refs;
mod tips;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use aee_files::{IoFault, Places, Rules, common_directory, gitdir_at};
use aee_plan::Access;

use crate::git::Git;
pub use crate::launch::LaunchRefs;
pub use crate::objects::EntryKind;
use crate::objects::{ObjectReader, PathVersion, blob_id};
use crate::record::{LockedStore, RecordStore};
use crate::tips::RunState;
pub use crate::tips::local_remotes;

/// At most this many versions of a file are tried, two at a time, as the other sides of a merge.
const MAX_MERGED_VERSIONS: usize = 8;

/// Answers one run's questions about the workspace's repositories. Nothing is read until the first question.
pub struct History {
    places: Places,
    /// Every generation of the rules that has been in force in this run, the current one last.
    rules: Mutex<Vec<Rules>>,
    store: RecordStore,
    find_git: Box<dyn Fn() -> Option<PathBuf> + Send + Sync>,
    run: Mutex<RunState>,
    /// What git last removed at each protected path, which is its own side of a merge.
    removed: Mutex<HashMap<PathBuf, Vec<u8>>>,
}

/// A path as one repository names it.
struct TrackedPath {
    /// The git directory that has the objects and refs.
    gitdir: PathBuf,
    checkout: PathBuf,
    /// The path relative to `checkout`.
    name: PathBuf,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl History {
    /// `is_read_only` says whether the sandbox can read a file of the host's, and not write it.
    /// `find_git` returns a git that it cannot have planted.
    pub fn new(
        places: Places,
        rules: Rules,
        is_read_only: impl Fn(&Path) -> bool + Send + 'static,
        find_git: impl Fn() -> Option<PathBuf> + Send + Sync + 'static,
    ) -> Self {
        let store = RecordStore::new(&places.home);
        let run = Mutex::new(RunState::new(Box::new(is_read_only)));
        Self {
            places,
            rules: Mutex::new(vec![rules]),
            store,
            find_git: Box::new(find_git),
            run,
            removed: Mutex::default(),
        }
    }

    /// Notes the rules that a reload puts in force.
    pub fn add_rules(&self, rules: Rules) {
        lock(&self.rules).push(rules);
    }

    /// Whether some rule has protected `path` from writes at some time in this run.
    fn was_ever_protected(&self, path: &Path) -> bool {
        lock(&self.rules).iter().any(|rules| rules.taken(path).contains(Access::WRITE))
    }

    /// Whether git may put `content` at `path`: a commit of the user's has it there, it has been there
    /// before, or it is a clean merge of such versions.
    pub fn has_file(&self, path: &Path, kind: EntryKind, content: &[u8]) -> io::Result<bool> {
        let Some(tracked) = self.tracked(path)? else { return Ok(false) };
        let ids = blob_ids_of(content, &tracked.gitdir)?;
        let mut seen = self.store.lock()?.load(&tracked.gitdir)?.seen_at(path);
        // What the user has in the workspace may go to the same place in another checkout of its repository.
        let own = self.places.workspace.join(&tracked.name);
        if self.tracked(&own)?.is_some_and(|main| main.gitdir == tracked.gitdir && own != path) {
            seen.extend(self.store.lock()?.load(&tracked.gitdir)?.seen_at(&own));
            seen.extend(tips::version_on_disk(&own, &tracked.gitdir)?);
        }
        let mut versions = Vec::new();
        let is_wanted = |version: &PathVersion| ids.contains(&version.id) && version.kind.covers(kind);
        let is_known = seen.iter().any(is_wanted)
            || self.search(&tracked, &mut |version| {
                if versions.len() < MAX_MERGED_VERSIONS {
                    versions.push(version.clone());
                }
                is_wanted(version)
            })?
            || (kind != EntryKind::Link
                && self.is_a_merge(&tracked, path, (kind, content), &seen, &versions)?);
        if is_known {
            self.remember(&tracked, path, kind, content)?;
        }
        Ok(is_known)
    }

    /// Whether git may remove the file at `path`, which holds `content`. It must be tracked, and git must
    /// have a copy.
    pub fn may_remove(&self, path: &Path, kind: EntryKind, content: &[u8]) -> io::Result<bool> {
        for tracked in self.tracked(path)?.into_iter().chain(self.in_a_worktree_being_removed(path)?) {
            let ids = blob_ids_of(content, &tracked.gitdir)?;
            let mut objects = self.objects(&tracked.gitdir)?;
            if ids.iter().any(|id| objects.blob(id).is_some())
                && self.search(&tracked, &mut |version| version.kind != EntryKind::Directory)?
            {
                self.remember(&tracked, path, kind, content)?;
                lock(&self.removed).insert(path.to_owned(), content.to_vec());
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a commit of the user's has a directory at `path`, or a file has been seen under it.
    pub fn has_directory(&self, path: &Path) -> io::Result<bool> {
        let Some(tracked) = self.tracked(path)? else { return Ok(false) };
        let was_there = self.store.lock()?.load(&tracked.gitdir)?.has_seen_under(path);
        Ok(was_there || self.search(&tracked, &mut |version| version.kind == EntryKind::Directory)?)
    }

    /// Places `path` in the nearest checkout around it. Returns `None` if that repository's history cannot
    /// vouch for it.
    fn tracked(&self, path: &Path) -> Result<Option<TrackedPath>, IoFault> {
        let mut checkouts =
            path.ancestors().skip(1).take_while(|above| above.starts_with(&self.places.workspace));
        let Some(checkout) = checkouts.find(|above| above.join(".git").symlink_metadata().is_ok()) else {
            return Ok(None);
        };
        let gitdir = common_directory(&gitdir_at(checkout)?)?;
        let Ok(name) = path.strip_prefix(checkout).map(Path::to_owned) else { return Ok(None) };
        // The record follows only the workspace's repository and those that a rule has protected throughout.
        let generations = lock(&self.rules);
        let is_followed = self.places.repository.directories().contains(&gitdir)
            || (generations.iter().all(|rules| rules.protects_repository(&gitdir))
                && gitdir.join("config").is_file());
        // A repository at another depth would offer, for a protected name, what is committed under an
        // ordinary one.
        let is_judged_alike = checkout == self.places.workspace
            || generations
                .last()
                .is_some_and(|rules| rules.taken(&self.places.workspace.join(&name)).contains(Access::WRITE));
        Ok((is_followed && is_judged_alike).then(|| TrackedPath {
            gitdir,
            checkout: checkout.to_owned(),
            name,
        }))
    }

    /// Places `path` in a linked worktree by the repository's own list, since `git worktree remove` may
    /// delete the worktree's `.git` before the rest.
    fn in_a_worktree_being_removed(&self, path: &Path) -> Result<Option<TrackedPath>, IoFault> {
        let Some(gitdir) = self.places.repository.directories().last() else { return Ok(None) };
        let mut checkouts = Vec::new();
        for entry in std::fs::read_dir(gitdir.join("worktrees")).into_iter().flatten().flatten() {
            if let Some(bytes) = refs::read_small(&entry.path().join("gitdir"))
                && let Ok(dot_git) = String::from_utf8(bytes)
                && let Some(checkout) = entry.path().join(dot_git.trim_end()).parent()
            {
                checkouts.push(aee_files::try_resolve(checkout)?.path);
            }
        }
        let innermost = checkouts.into_iter().filter(|checkout| path.starts_with(checkout)).max();
        Ok(innermost.and_then(|checkout| {
            let name = path.strip_prefix(&checkout).ok()?.to_owned();
            Some(TrackedPath { gitdir: gitdir.clone(), checkout, name })
        }))
    }

    /// Calls `visit` with each version of the path that no sandbox wrote, newest first, until it returns
    /// true.
    fn search(&self, tracked: &TrackedPath, visit: &mut dyn FnMut(&PathVersion) -> bool) -> io::Result<bool> {
        let (mut tips, authored) = {
            let locked = self.store.lock()?;
            (self.update_record(&locked, &tracked.gitdir)?.tips(), locked.authored()?)
        };
        // A submodule's commit is trusted if a trusted commit of the repository above names it.
        if let Some(above) = self.tracked(&tracked.checkout)?.filter(|above| above.gitdir != tracked.gitdir) {
            self.search(&above, &mut |version| {
                if version.kind == EntryKind::Submodule {
                    tips.push(version.id.clone());
                }
                false
            })?;
        }
        let is_users =
            |version: &PathVersion| !authored.contains(&record::authored_file(&version.id, &tracked.name));
        Ok(self
            .objects(&tracked.gitdir)?
            .search(tips, &tracked.name, |version| is_users(version) && visit(version)))
    }

    /// Whether git gets `content` by merging, without a conflict, what was at `path` with two versions that
    /// are known.
    fn is_a_merge(
        &self,
        tracked: &TrackedPath,
        path: &Path,
        (kind, content): (EntryKind, &[u8]),
        seen: &[PathVersion],
        committed: &[PathVersion],
    ) -> io::Result<bool> {
        let Some(ours) = lock(&self.removed).get(path).cloned() else { return Ok(false) };
        let mut objects = self.objects(&tracked.gitdir)?;
        let git = self.git(&tracked.gitdir)?;
        let mut known: Vec<_> = seen.iter().take(MAX_MERGED_VERSIONS / 2).chain(committed).collect();
        known.retain(|version| version.kind.covers(kind));
        known.sort_by_key(|version| &version.id);
        known.dedup_by_key(|version| &version.id);
        let texts: Vec<_> = known.iter().filter_map(|version| objects.blob(&version.id)).collect();
        for (base, theirs) in texts.iter().flat_map(|base| texts.iter().map(move |theirs| (base, theirs))) {
            if base != theirs
                && *base != ours
                && git.merge([&ours, base, theirs])?.is_some_and(|merged| merged == content)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Records that `content` has been at `path`. It may then come back, as after a stash or from another
    /// branch.
    fn remember(
        &self,
        tracked: &TrackedPath,
        path: &Path,
        kind: EntryKind,
        content: &[u8],
    ) -> io::Result<()> {
        let locked: LockedStore<'_> = self.store.lock()?;
        let mut record = locked.load(&tracked.gitdir)?;
        for id in blob_ids_of(content, &tracked.gitdir)? {
            record.add_seen(path, PathVersion { kind, id });
        }
        locked.save(&tracked.gitdir, &record)
    }

    fn git(&self, gitdir: &Path) -> io::Result<Git> {
        let program = (self.find_git)()
            .ok_or_else(|| io::Error::other("the shim's PATH has no git that the sandbox cannot change"))?;
        Git::new(program, &self.store.path, gitdir)
    }

    fn objects(&self, gitdir: &Path) -> io::Result<ObjectReader> {
        ObjectReader::open(&self.git(gitdir)?)
    }
}

/// Returns the blob IDs of `content` as it is and with CRLF turned into LF, since git may have converted the
/// line ends.
fn blob_ids_of(content: &[u8], gitdir: &Path) -> Result<Vec<String>, IoFault> {
    let id_bytes = aee_files::object_id_bytes(gitdir)?;
    let lines = content.split_inclusive(|byte| *byte == b'\n');
    let unix = lines.flat_map(|line| line.strip_suffix(b"\r\n").map_or([line, b""], |text| [text, b"\n"]));
    let mut ids = vec![blob_id(content, id_bytes), blob_id(&unix.collect::<Vec<_>>().concat(), id_bytes)];
    ids.dedup();
    Ok(ids)
}
