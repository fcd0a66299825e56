//! Finds the workspace's git directories, and reads what git's own files say about them.
//!
//! All of these files are untrusted: an earlier sandbox may have written them. Git is never run.

mod config;
mod environment;
mod file;
mod harmless;
mod index;
mod judging;
mod rebase_steps;
mod settings;
#[cfg(test)]
mod tests;
mod tracked;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use aee_plan::{Effect, Segment};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};

pub use self::config::parse as parse_git_config;
use self::config::{Config, path_value};
pub use self::environment::{EXCLUDES, excludes, set_for_git, tracked_files};
pub use self::file::GitFile;
pub use self::harmless::is_sample_hook;
pub use self::index::staged;
pub use self::judging::{Objection, SettingsHistory, Surroundings};
pub use self::rebase_steps::{INSIDE_VARIABLE, guard_rebase_steps};
pub(crate) use self::tracked::Tracked;
use crate::io_faults::{IoFault, Lookup};
use crate::links::try_resolve;

/// The length of an object ID in a SHA-1 repository.
pub const SHA1_BYTES: usize = 20;
/// The length of an object ID in a SHA-256 repository.
pub const SHA256_BYTES: usize = 32;
/// A configuration or pointer file of this size or more is treated as missing.
const MAX_SMALL_BYTES: u64 = 1 << 20;

/// The workspace's repository as it was at launch. Without one, this says where `.git` would be.
#[derive(Clone)]
pub struct Repository {
    /// The workspace's own git directory, then the shared one of a linked worktree.
    directories: Vec<PathBuf>,
    /// This is false if `.git` leads to a directory that does not lead back. Such a directory is protected
    /// but not granted.
    pub belongs: bool,
    config: Config,
    /// Each directory that a `core.hooksPath` names.
    hook_paths: Vec<PathBuf>,
    /// One of git's files could not be examined, so the other fields are only placeholders.
    fault: Option<IoFault>,
}

impl Repository {
    /// Reads the workspace's git directories and configuration. A fault is kept for `check`.
    pub(crate) fn find(workspace: &Path, home: &Path) -> Self {
        Self::read(workspace, home).unwrap_or_else(|fault| Self {
            belongs: false,
            fault: Some(fault),
            ..Self::without_config(vec![workspace.join(".git")])
        })
    }

    pub(crate) fn without_config(directories: Vec<PathBuf>) -> Self {
        Self { directories, belongs: true, config: Config::default(), hook_paths: Vec::new(), fault: None }
    }

    fn read(workspace: &Path, home: &Path) -> Result<Self, IoFault> {
        let gitdir = gitdir_at(workspace)?;
        let common = named_common_directory(&gitdir)?;
        let files = [
            "/etc/gitconfig".into(),
            settings_directory(home).join("config"),
            home.join(".gitconfig"),
            common.as_ref().unwrap_or(&gitdir).join("config"),
            gitdir.join("config.worktree"),
        ];
        let mut config = Config::default();
        for file in &files {
            config.read(file, home, 0)?;
        }
        let belongs = leads_back(&gitdir, common.as_deref(), workspace)?;
        let mut hook_paths = Vec::new();
        for path in config.values("core.hookspath").map(|value| path_value(value, workspace, home)) {
            if try_resolve(&path)?.kind.is_none_or(FileType::is_dir) {
                hook_paths.push(path);
            }
        }
        let directories = [gitdir].into_iter().chain(common).collect();
        Ok(Self { directories, belongs, config, hook_paths, fault: None })
    }

    /// Fails if one of git's files could not be examined. `resolve_files` and `through_links` call this
    /// themselves. Any other code that protects something by this value must call it first.
    pub fn check(&self) -> Result<(), IoFault> {
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// Returns the workspace's own git directory, and then the shared one if it is a linked worktree.
    pub fn directories(&self) -> &[PathBuf] {
        &self.directories
    }

    /// Whether any configuration that git may read in the workspace has it sign with SSH.
    pub fn may_sign_with_ssh(&self) -> bool {
        self.config.values("gpg.format").any(|format| format == "ssh")
    }

    /// Returns the remotes of every configuration that git reads in the workspace.
    pub fn remotes(&self) -> Vec<Remote> {
        self.config.remotes()
    }

    /// Returns each directory that `repository "REST"` starts from, with the segments that follow it. A deny
    /// on `hooks` or `config` also gets the places that `core.hooksPath` and includes send git to.
    pub(crate) fn expand<'a>(&self, rest: &'a [Segment], effect: Effect) -> Vec<(PathBuf, &'a [Segment])> {
        let own = self
            .directories
            .iter()
            .filter(|_| self.belongs || effect == Effect::Deny)
            .map(|start| (start.clone(), rest));
        let (elsewhere, below): (&[PathBuf], _) = match rest.split_first().filter(|_| effect == Effect::Deny)
        {
            Some((first, below)) if first.name() == Some("hooks") => (&self.hook_paths, below),
            Some((first, below)) if first.name() == Some("config") => (&self.config.included, below),
            _ => (&[], rest),
        };
        own.chain(elsewhere.iter().map(|start| (start.clone(), below))).collect()
    }
}

/// Whether `gitdir` lies in the workspace, or names it as its checkout. `common` is a linked worktree's.
fn leads_back(gitdir: &Path, common: Option<&Path>, workspace: &Path) -> Result<bool, IoFault> {
    let target = |path: &str| try_resolve(&gitdir.join(path.trim_end())).map(|found| found.path);
    if let Some(common) = common {
        // The files that tie a linked worktree must lie outside the workspace, where no sandbox wrote them.
        if gitdir.starts_with(workspace) || gitdir.parent() != Some(&common.join("worktrees")) {
            return Ok(false);
        }
        let Some(back) = read_small(&gitdir.join("gitdir"))? else { return Ok(false) };
        return Ok(target(&back)? == workspace.join(".git"));
    }
    let (entries, _) = config::parse(&read_small(&gitdir.join("config"))?.unwrap_or_default());
    if gitdir.starts_with(workspace) {
        return Ok(true);
    }
    for entry in entries.iter().filter(|entry| entry.key == "core.worktree") {
        if target(&entry.value)? == workspace {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Returns the directory in which git looks for the user's `config` and `ignore`.
fn settings_directory(home: &Path) -> PathBuf {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty());
    chosen.map_or_else(|| home.join(".config"), PathBuf::from).join("git")
}

/// A remote with one of its URLs, as a configuration spells it.
#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub name: String,
    pub url: String,
}

impl Remote {
    /// Returns the remote's real path, if its URL is a path on this machine. A relative one counts from
    /// `checkout`.
    pub fn directory(&self, checkout: &Path) -> Result<Option<PathBuf>, IoFault> {
        let is_path = |url: &&str| !url.split('/').next().is_some_and(|first| first.contains(':'));
        let path = self.url.strip_prefix("file://").or(Some(self.url.as_str()).filter(is_path));
        path.map(|path| Ok(try_resolve(&checkout.join(path))?.path)).transpose()
    }

    /// Returns the remote's git directory, if it is on this machine.
    pub fn gitdir(&self, checkout: &Path) -> Result<Option<PathBuf>, IoFault> {
        let Some(directory) = self.directory(checkout)? else { return Ok(None) };
        let candidates = [common_directory(&gitdir_at(&directory)?)?, directory.with_added_extension("git")];
        Ok(Some(candidates.into_iter().find(|gitdir| gitdir.join("objects").is_dir()).unwrap_or(directory)))
    }
}

/// Returns the remotes that the configuration in `gitdir` itself names, without its includes.
pub fn remotes(gitdir: &Path) -> Result<Vec<Remote>, IoFault> {
    Ok(own_config(gitdir)?.remotes())
}

/// Returns the length of an object ID in the repository at `gitdir`: `SHA1_BYTES` or `SHA256_BYTES`.
pub fn object_id_bytes(gitdir: &Path) -> Result<usize, IoFault> {
    Ok(own_config(gitdir)?.hash_bytes())
}

fn own_config(gitdir: &Path) -> Result<Config, IoFault> {
    let mut config = Config::default();
    config.read_without_includes(&common_directory(gitdir)?.join("config"))?;
    Ok(config)
}

/// Returns the git directory that holds the objects and refs, which a linked worktree shares.
pub fn common_directory(gitdir: &Path) -> Result<PathBuf, IoFault> {
    Ok(named_common_directory(gitdir)?.unwrap_or_else(|| gitdir.to_owned()))
}

/// Returns the directory that `commondir` names. Only a linked worktree has that file.
fn named_common_directory(gitdir: &Path) -> Result<Option<PathBuf>, IoFault> {
    let Some(text) = read_small(&gitdir.join("commondir"))? else { return Ok(None) };
    Ok(Some(try_resolve(&gitdir.join(text.trim_end()))?.path))
}

/// Returns the git directory of `checkout`: its `.git`, or the directory that a `.git` file names.
pub fn gitdir_at(checkout: &Path) -> Result<PathBuf, IoFault> {
    let dot_git = try_resolve(&checkout.join(".git"))?.path;
    let text = read_small(&dot_git)?.unwrap_or_default();
    match text.strip_prefix("gitdir: ").filter(|named| !named.contains('\0')) {
        Some(named) => Ok(try_resolve(&checkout.join(named.trim_end_matches(['\r', '\n'])))?.path),
        None => Ok(dot_git),
    }
}

/// Opens a regular file, and never waits on a pipe that was put in its place.
fn open_regular(path: &Path) -> Result<Option<File>, IoFault> {
    open_resolving(path, ResolveFlags::empty())
}

fn open_resolving(path: &Path, how: ResolveFlags) -> Result<Option<File>, IoFault> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let opened = rustix::fs::openat2(CWD, path, flags, Mode::empty(), how).ok_unless_fault(path)?;
    let Some(file) = opened.map(File::from) else { return Ok(None) };
    Ok(file.metadata().ok_unless_fault(path)?.is_some_and(|found| found.is_file()).then_some(file))
}

fn read_small(path: &Path) -> Result<Option<String>, IoFault> {
    open_regular(path)?.map_or(Ok(None), |file| read_small_text(file, path))
}

fn read_small_text(file: File, path: &Path) -> Result<Option<String>, IoFault> {
    let mut bytes = Vec::new();
    let length = file.take(MAX_SMALL_BYTES).read_to_end(&mut bytes).ok_unless_fault(path)?;
    let is_whole = length.is_some_and(|length| length < MAX_SMALL_BYTES as usize);
    Ok(is_whole.then(|| String::from_utf8_lossy(&bytes).into_owned()))
}
