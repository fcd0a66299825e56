//! Stores what is known of repositories from one run to the next, where no sandbox can reach it.
//!
//! One lock covers the whole store, and a record is replaced by rename. `docs/formats.md` has the format.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aee_files::{SettingsHistory, label};
use serde::{Deserialize, Serialize};

use crate::objects::PathVersion;

const FORMAT: u32 = 1;
const MAX_EARLIER_TIPS: usize = 2_000;
const MAX_VERSIONS_OF_A_PATH: usize = 32;

/// What is known of one repository.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RepositoryRecord {
    format: u32,
    /// For each ref, the last value that no sandbox gave it.
    pub trusted: BTreeMap<String, String>,
    /// Other commits that no sandbox made, oldest first: what refs held before, and what the user's remotes
    /// offered.
    earlier: Vec<String>,
    /// Values that a sandbox gave to refs of this repository.
    pub suspect: BTreeSet<String>,
    /// The files of refs that a sandbox has written, and may write again.
    pub pending: BTreeSet<PendingPlace>,
    #[serde(flatten)]
    pub settings: SettingsHistory,
    /// What has been at each protected path, newest first.
    seen: BTreeMap<String, Vec<PathVersion>>,
}

/// A place among the refs that one run has written. New values there count as that sandbox's until it has
/// ended.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PendingPlace {
    pub run: String,
    /// A file or directory, relative to the git directory. An empty path stands for all of it.
    pub place: String,
}

impl RepositoryRecord {
    /// Returns the trusted commits, the likeliest to be wanted first: refs, then earlier values, then tags.
    pub fn tips(&self) -> Vec<String> {
        let (tags, others): (Vec<_>, Vec<_>) =
            self.trusted.iter().partition(|(name, _)| name.starts_with("refs/tags/"));
        let id = |(_, id): (&String, &String)| id.clone();
        others
            .into_iter()
            .map(id)
            .chain(self.earlier.iter().rev().cloned())
            .chain(tags.into_iter().map(id))
            .collect()
    }

    /// Adds commits that no ref names but that stay trusted. The oldest are forgotten once there are too
    /// many.
    pub fn keep_trusting(&mut self, ids: impl IntoIterator<Item = String>) {
        let mut known: HashSet<_> = self.earlier.iter().cloned().collect();
        self.earlier.extend(ids.into_iter().filter(|id| known.insert(id.clone())));
        self.earlier.drain(..self.earlier.len().saturating_sub(MAX_EARLIER_TIPS));
    }

    /// Returns the versions that have been at `path`, newest first.
    pub fn seen_at(&self, path: &Path) -> Vec<PathVersion> {
        self.seen.get(&*path.to_string_lossy()).cloned().unwrap_or_default()
    }

    pub fn has_seen_under(&self, directory: &Path) -> bool {
        self.seen
            .keys()
            .any(|path| Path::new(path).parent().is_some_and(|above| above.starts_with(directory)))
    }

    pub fn add_seen(&mut self, path: &Path, version: PathVersion) {
        let Some(path) = path.to_str() else { return };
        let versions = self.seen.entry(path.to_owned()).or_default();
        versions.retain(|known| *known != version);
        versions.insert(0, version);
        versions.truncate(MAX_VERSIONS_OF_A_PATH);
    }
}

/// Returns the line of the `authored` file that says that a sandbox's commit has this blob under this name.
pub fn authored_file(id: &str, name: &Path) -> String {
    format!("{id} {}", label(name, name.as_os_str().as_encoded_bytes()))
}

/// The directory that holds the records of all of this user's repositories.
pub struct RecordStore {
    pub path: PathBuf,
}

/// The store while it is locked, so that no other run reads or writes it.
pub struct LockedStore<'a> {
    path: &'a Path,
    _lock: File,
}

impl RecordStore {
    pub fn new(home: &Path) -> Self {
        Self { path: aee_files::state_directory(home).join("git") }
    }

    pub fn lock(&self) -> io::Result<LockedStore<'_>> {
        for part in ["repositories", "runs"] {
            aee_files::create_private(&self.path.join(part))?;
        }
        let lock = File::options().create(true).append(true).open(self.path.join("lock"))?;
        lock.lock().map(|()| LockedStore { path: &self.path, _lock: lock })
    }
}

impl LockedStore<'_> {
    /// Returns the record of `gitdir`, which is empty if there is none yet.
    pub fn load(&self, gitdir: &Path) -> io::Result<RepositoryRecord> {
        let record: RepositoryRecord = match std::fs::read(self.file_of(gitdir)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(RepositoryRecord { format: FORMAT, ..RepositoryRecord::default() });
            }
            read => serde_json::from_slice(&read?)?,
        };
        let newer = || io::Error::other(format!("{} is from a newer aee", self.file_of(gitdir).display()));
        Some(record).filter(|record| record.format == FORMAT).ok_or_else(newer)
    }

    pub fn save(&self, gitdir: &Path, record: &RepositoryRecord) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(self.path)?;
        file.write_all(&serde_json::to_vec(record)?)?;
        Ok(file.persist(self.file_of(gitdir)).map(drop)?)
    }

    fn file_of(&self, gitdir: &Path) -> PathBuf {
        let name = label(gitdir.parent().unwrap_or(gitdir), gitdir.as_os_str().as_encoded_bytes());
        self.path.join("repositories").join(name).with_added_extension("json")
    }

    /// Returns the commits and the protected files that sandboxes wrote. The list is shared by all
    /// repositories, so that a copy or a push launders nothing.
    pub fn authored(&self) -> io::Result<HashSet<String>> {
        match std::fs::read_to_string(self.path.join("authored")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(HashSet::new()),
            read => Ok(read?.lines().map(str::to_owned).collect()),
        }
    }

    pub fn add_authored(&self, lines: &[String]) -> io::Result<()> {
        // Each line starts with its newline, so that one that a full disk cut short cannot swallow the next.
        let text: String = lines.iter().map(|line| format!("\n{line}")).collect();
        File::options().create(true).append(true).open(self.path.join("authored"))?.write_all(text.as_bytes())
    }

    /// Shows other runs that `run` is going on, for as long as the returned file is open.
    pub fn announce(&self, run: &str) -> io::Result<File> {
        let file = File::create(self.path.join("runs").join(run))?;
        file.lock().map(|()| file)
    }

    /// Whether `run` has let go of its announcement. If so, that file is removed.
    pub fn has_ended(&self, run: &str) -> bool {
        let file = self.path.join("runs").join(run);
        let goes_on = File::open(&file).is_ok_and(|file| file.try_lock().is_err());
        if !goes_on {
            let _ = std::fs::remove_file(file);
        }
        !goes_on
    }
}
