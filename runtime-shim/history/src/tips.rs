//! Sorts the values of refs into the user's and the sandboxes'.
//!
//! Before a sandbox first writes a ref's file, all refs are looked at and that file becomes pending. Until
//! that sandbox has ended, each new value in a pending file is taken for the sandbox's. Any other is the
//! user's.

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aee_files::{IoFault, Places, Remote, SettingsHistory};
use rustix::fs::Mode;

use crate::objects::{EntryKind, PathVersion, blob_id};
use crate::record::{LockedStore, PendingPlace, RepositoryRecord, authored_file};
use crate::refs::{self, Ref};
use crate::{History, lock};

const MAX_COMMITS_LISTED: &str = "--max-count=5000";
/// At most this many commits that remotes offered are remembered in one run.
const MAX_OFFERED: usize = 100_000;

/// What this run has done to repositories so far.
pub struct RunState {
    name: String,
    /// The locked file that shows other runs that this one is going on.
    announcement: Option<File>,
    has_ended: bool,
    /// Each git directory, with a place in it that this run has written.
    written: BTreeSet<(PathBuf, String)>,
    /// The commits that the gateway saw repositories offer, each after the repository's `address`.
    offered: HashSet<(String, String)>,
    /// The commits that the sandbox has pushed.
    pushed: BTreeSet<String>,
    is_read_only: Box<dyn Fn(&Path) -> bool + Send>,
}

impl RunState {
    pub fn new(is_read_only: Box<dyn Fn(&Path) -> bool + Send>) -> Self {
        let name = format!("{:016x}", RandomState::new().hash_one(()));
        Self {
            name,
            announcement: None,
            has_ended: false,
            written: BTreeSet::new(),
            offered: HashSet::new(),
            pushed: BTreeSet::new(),
            is_read_only,
        }
    }
}

impl History {
    /// Marks `place` in `gitdir` as pending. Call it before the sandbox writes there. An empty `place` is the
    /// whole directory.
    pub fn before_refs_change(&self, gitdir: &Path, place: &Path) -> io::Result<()> {
        let before = self.store.lock().and_then(|locked| Ok((self.update_record(&locked, gitdir)?, locked)));
        let mut run = lock(&self.run);
        let place = place.to_string_lossy().into_owned();
        // Even if the record cannot be written now, the next update goes by this.
        run.written.insert((gitdir.to_owned(), place.clone()));
        let (mut record, locked) = before?;
        if run.announcement.is_none() {
            run.announcement = Some(locked.announce(&run.name)?);
        }
        record.pending.insert(PendingPlace { run: run.name.clone(), place });
        locked.save(gitdir, &record)
    }

    /// Returns what sandboxes have done to the configuration in `gitdir`.
    pub fn settings(&self, gitdir: &Path) -> io::Result<SettingsHistory> {
        Ok(self.store.lock()?.load(gitdir)?.settings)
    }

    /// Records a change to the configuration before it is made. What a remote that a sandbox added holds may
    /// be a sandbox's own work, whoever fetches it.
    pub fn before_settings_change(&self, gitdir: &Path, change: &SettingsHistory) -> io::Result<()> {
        let locked = self.store.lock()?;
        let mut record = self.update_record(&locked, gitdir)?;
        record.settings.extend(change.clone());
        locked.save(gitdir, &record)
    }

    /// Notes that the repository at `url` has said that its branches are at these commits.
    pub fn offered(&self, url: &str, ids: &[String]) -> io::Result<()> {
        let address = address(url);
        let mut run = lock(&self.run);
        let room = MAX_OFFERED.saturating_sub(run.offered.len());
        let Some(gitdir) = self.own_gitdir().filter(|gitdir| gitdir.is_dir()) else {
            run.offered.extend(ids.iter().take(room).map(|id| (address.clone(), id.clone())));
            return Ok(());
        };
        drop(run);
        // The record is updated before the offer is noted, so that what the sandbox has committed is known as
        // its own when it comes back from the remote.
        let locked = self.store.lock()?;
        self.update_record(&locked, gitdir)?;
        lock(&self.run).offered.extend(ids.iter().take(room).map(|id| (address.clone(), id.clone())));
        self.update_record(&locked, gitdir).map(drop)
    }

    /// Notes the commits as the sandbox's. Call it before a push of them is sent.
    pub fn pushing(&self, ids: &[String]) -> io::Result<()> {
        lock(&self.run).pushed.extend(ids.iter().map(|id| id.to_ascii_lowercase()));
        self.own_gitdir().map_or(Ok(()), |gitdir| self.update_record(&self.store.lock()?, gitdir).map(drop))
    }

    /// Sorts the refs that this run wrote, and ends its announcement. Call it when nothing inside is left
    /// running.
    pub fn finish(&self) -> io::Result<()> {
        let gitdirs: BTreeSet<_> = {
            let mut run = lock(&self.run);
            run.has_ended = true;
            run.written.iter().map(|(gitdir, _)| gitdir.clone()).collect()
        };
        if gitdirs.is_empty() {
            return Ok(());
        }
        let locked = self.store.lock()?;
        let looks: Vec<_> =
            gitdirs.iter().map(|gitdir| self.update_record(&locked, gitdir).map(drop)).collect();
        let mut run = lock(&self.run);
        run.announcement = None;
        locked.has_ended(&run.name);
        looks.into_iter().collect()
    }

    /// Returns the git directory that holds the workspace's objects and refs.
    fn own_gitdir(&self) -> Option<&Path> {
        self.places.repository.directories().last().map(PathBuf::as_path)
    }

    /// Brings the record of `gitdir` up to date.
    pub(crate) fn update_record(
        &self,
        locked: &LockedStore<'_>,
        gitdir: &Path,
    ) -> io::Result<RepositoryRecord> {
        let mut vouched = HashSet::new();
        // A commit that is the user's in the workspace's repository is so in a clone or a remote too.
        if let Some(own) = self.own_gitdir().filter(|own| *own != gitdir) {
            vouched
                .extend(self.update_one_record(locked, own, &self.commits_of_remotes(locked, own)?)?.tips());
        }
        vouched.extend(self.commits_of_remotes(locked, gitdir)?);
        self.update_one_record(locked, gitdir, &vouched)
    }

    /// Returns the commits that the user's remotes of `gitdir` are known to have.
    fn commits_of_remotes(&self, locked: &LockedStore<'_>, gitdir: &Path) -> io::Result<HashSet<String>> {
        let added = locked.load(gitdir)?.settings.added_remotes;
        let mut ids = HashSet::new();
        let is_the_sandboxs = lock(&self.run).written.contains(&(gitdir.to_owned(), String::new()));
        let checkout = gitdir.parent().filter(|_| gitdir.ends_with(".git")).unwrap_or(&self.places.workspace);
        for remote @ Remote { name, url } in &aee_files::remotes(gitdir)? {
            let is_users = !is_the_sandboxs && !added.contains(name);
            match remote.gitdir(checkout)? {
                Some(local)
                    if self.is_beyond_the_sandbox(&local)
                        || (is_users && find_local_remotes(&self.places)?.contains(&local)) =>
                {
                    let own =
                        self.own_gitdir().map(|own| self.classify_refs(locked, own, None)).transpose()?;
                    let vouched = own.iter().flat_map(|(record, _)| record.tips()).collect();
                    ids.extend(self.update_one_record(locked, &local, &vouched)?.trusted.into_values());
                }
                None if is_users => {
                    let run = lock(&self.run);
                    let wanted = address(url);
                    let offered =
                        run.offered.iter().filter(|(from, id)| *from == wanted && !run.pushed.contains(id));
                    ids.extend(offered.map(|(_, id)| id.clone()));
                }
                _ => {}
            }
        }
        Ok(ids)
    }

    /// Whether the sandbox can read the refs of the repository at `gitdir`, and has no way to write them.
    fn is_beyond_the_sandbox(&self, gitdir: &Path) -> bool {
        gitdir.join("objects").is_dir()
            && ["refs", "refs/heads", "packed-refs"]
                .iter()
                .all(|name| (lock(&self.run).is_read_only)(&gitdir.join(name)))
    }

    /// Updates and saves the record of `gitdir` alone. The `vouched` commits count as the user's unless a
    /// sandbox is known to have made them.
    fn update_one_record(
        &self,
        locked: &LockedStore<'_>,
        gitdir: &Path,
        vouched: &HashSet<String>,
    ) -> io::Result<RepositoryRecord> {
        let (mut record, sandboxes) = self.classify_refs(locked, gitdir, Some(vouched))?;
        let is_shared = Some(gitdir) == self.own_gitdir()
            || find_local_remotes(&self.places)?.iter().any(|remote| remote == gitdir);
        if !is_shared {
            record.suspect.extend(sandboxes);
        } else if !sandboxes.is_empty() {
            let files = self.files_written(gitdir, &sandboxes, &record)?;
            locked.add_authored(&[sandboxes, files].concat())?;
        }
        if gitdir.is_dir() && record != locked.load(gitdir)? || record.pending != locked.load(gitdir)?.pending
        {
            locked.save(gitdir, &record)?;
        }
        Ok(record)
    }

    /// Returns the record with the user's new values, and the sandboxes' new values. It saves nothing.
    fn classify_refs(
        &self,
        locked: &LockedStore<'_>,
        gitdir: &Path,
        vouched: Option<&HashSet<String>>,
    ) -> io::Result<(RepositoryRecord, Vec<String>)> {
        let mut record = locked.load(gitdir)?;
        let authored = locked.authored()?;
        // Which runs have ended is asked before the refs are read, so that one that ends meanwhile stays
        // pending.
        let run = lock(&self.run);
        let has_ended = |other: &str| if other == run.name { run.has_ended } else { locked.has_ended(other) };
        let ended: Vec<_> =
            record.pending.iter().filter(|pending| has_ended(&pending.run)).cloned().collect();
        let written = run.written.iter().filter(|(own, _)| own == gitdir).map(|(_, place)| place);
        let places: Vec<_> =
            record.pending.iter().map(|pending| &pending.place).chain(written).map(PathBuf::from).collect();
        let pushed =
            run.pushed.iter().filter(|_| Some(gitdir) == self.own_gitdir()).cloned().collect::<Vec<_>>();
        drop(run);

        let refs = refs::read(gitdir, || self.git(gitdir))?;
        let is_a_sandboxs = |name: &str, Ref { file, is_linked, .. }: &Ref| {
            let remote = name.strip_prefix("refs/remotes/").unwrap_or_default();
            *is_linked
                || places.iter().any(|place| file.starts_with(place) || Path::new(name).starts_with(place))
                || record.settings.added_remotes.iter().any(|added| Path::new(remote).starts_with(added))
        };
        let (theirs, users): (Vec<_>, Vec<_>) = refs.iter().partition(|(name, one)| is_a_sandboxs(name, one));
        let mut replaced: Vec<_> =
            record.trusted.extract_if(.., |name, _| !refs.contains_key(name)).map(|(_, id)| id).collect();
        for (name, Ref { id, .. }) in users {
            if !authored.contains(id) && !record.suspect.contains(id) {
                replaced.extend(record.trusted.insert(name.clone(), id.clone()).filter(|old| old != id));
            }
        }
        let mut known: HashSet<_> = record.tips().into_iter().chain(replaced.iter().cloned()).collect();
        let vouched =
            vouched.into_iter().flatten().filter(|id| !authored.contains(*id) && known.insert((*id).clone()));
        replaced.extend(vouched.cloned().collect::<Vec<_>>());
        record.keep_trusting(replaced);

        let values = theirs.iter().map(|(_, one)| one.id.clone()).chain(pushed);
        let new: BTreeSet<_> = values.filter(|id| !known.contains(id) && !authored.contains(id)).collect();
        // A ref with another name stays pending, since a later sandbox can change it unnoticed, and the user
        // may then pack it.
        let is_linked =
            |place: &str| theirs.iter().any(|(_, one)| one.is_linked && one.file.starts_with(place));
        record.pending.retain(|pending| !ended.contains(pending) || is_linked(&pending.place));
        Ok((record, new.into_iter().collect()))
    }

    /// Returns an `authored` line for each protected file that the commits up to `tips` bring, so that a
    /// commit of the user's on top of them launders none.
    fn files_written(
        &self,
        gitdir: &Path,
        tips: &[String],
        record: &RepositoryRecord,
    ) -> io::Result<Vec<String>> {
        let input: String = tips
            .iter()
            .cloned()
            .chain(record.tips().iter().map(|id| format!("^{id}")))
            .map(|line| line + "\n")
            .collect();
        let arguments = [
            "log",
            "--ignore-missing",
            "--stdin",
            "--format=",
            "--raw",
            "-z",
            "-c",
            "--no-abbrev",
            "--no-renames",
            "--root",
        ];
        let (output, is_whole) =
            self.git(gitdir)?.output(&[&arguments[..], &[MAX_COMMITS_LISTED]].concat(), &input)?;
        if !is_whole {
            return Err(io::Error::other("git cannot list the files that the sandbox's commits change"));
        }
        let mut fields = output.split(|byte| *byte == 0);
        let mut lines = BTreeSet::new();
        while let Some((change, name)) =
            fields.find(|field| field.trim_ascii_start().starts_with(b":")).zip(fields.next())
        {
            let change = String::from_utf8_lossy(change);
            let name = Path::new(std::ffi::OsStr::from_bytes(name));
            let id = change.rsplit(' ').nth(1).unwrap_or_default();
            let path = self.places.workspace.join(name);
            // What the user has, or had, at that path is the user's, whoever committed it.
            let is_users = || -> Result<bool, IoFault> {
                let on_disk = version_on_disk(&path, gitdir)?;
                Ok(record.seen_at(&path).into_iter().chain(on_disk).any(|version| version.id == id))
            };
            if self.was_ever_protected(&path) && !is_users()? {
                lines.insert(authored_file(id, name));
            }
        }
        Ok(lines.into_iter().collect())
    }
}

/// Returns the git directories of the workspace's remotes that are on this machine.
pub fn local_remotes(places: &Places) -> Result<Vec<PathBuf>, aee_files::Error> {
    Ok(find_local_remotes(places)?)
}

fn find_local_remotes(places: &Places) -> Result<Vec<PathBuf>, IoFault> {
    let remotes = places.repository.remotes();
    remotes.iter().filter_map(|remote| remote.gitdir(&places.workspace).transpose()).collect()
}

/// Returns the version of the regular file that is at `path` now, unless a link leads to it.
pub fn version_on_disk(path: &Path, gitdir: &Path) -> Result<Option<PathVersion>, IoFault> {
    let Ok(found) = path.symlink_metadata() else { return Ok(None) };
    if !found.is_file() || !aee_files::try_resolve(path)?.links.is_empty() {
        return Ok(None);
    }
    let kind = if found.permissions().mode() & Mode::XUSR.bits() == 0 {
        EntryKind::File
    } else {
        EntryKind::Program
    };
    let Some(content) = refs::read_small(path) else { return Ok(None) };
    Ok(Some(PathVersion { kind, id: blob_id(&content, aee_files::object_id_bytes(gitdir)?) }))
}

/// Returns the host and the path of `url`, which a repository's URLs for HTTP and for SSH have in common.
fn address(url: &str) -> String {
    let (host, path) = match url.split_once("://") {
        Some((_, rest)) => rest.split_once('/').unwrap_or((rest, "")),
        None => url.split_once(':').unwrap_or((url, "")),
    };
    let host = host.rsplit('@').next().and_then(|host| host.split(':').next()).unwrap_or_default();
    format!("{host}/{}", path.trim_matches('/').trim_end_matches(".git")).to_ascii_lowercase()
}
