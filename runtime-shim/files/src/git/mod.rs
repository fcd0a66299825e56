//! The workspace's git directories, and what git's own files say about them.
//!
//! All of these files are untrusted: an earlier sandbox may have written them.

mod config;
mod environment;
mod file;
mod harmless;
mod index;
mod judging;
mod rebase_steps;
mod settings;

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
use crate::Noted;
use crate::links::resolve;

const MAX_SMALL_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Repository {
    /// The workspace's own git directory, then the shared one of a linked worktree.
    directories: Vec<PathBuf>,
    /// False if `.git` leads to a directory that does not lead back. That one is protected but not granted.
    pub belongs: bool,
    config: Config,
    hook_paths: Vec<PathBuf>,
}

impl Repository {
    pub(crate) fn find(workspace: &Path, home: &Path) -> Self {
        let (dot_git, gitdir) = (workspace.join(".git"), gitdir_at(workspace));
        let common =
            read_small(&gitdir.join("commondir")).map(|text| resolve(&gitdir.join(text.trim_end())).path);

        let mut config = Config::default();
        let own = [common.as_ref().unwrap_or(&gitdir).join("config"), gitdir.join("config.worktree")];
        for file in
            ["/etc/gitconfig".into(), settings_directory(home).join("config"), home.join(".gitconfig")]
                .iter()
                .chain(&own)
        {
            config.read(file, home, 0);
        }
        let leads_back = |path: &str| resolve(&gitdir.join(path.trim_end())).path;
        let belongs = match &common {
            // Whoever wrote files in the workspace cannot have written these.
            Some(common) => {
                !gitdir.starts_with(workspace)
                    && gitdir.parent() == Some(&common.join("worktrees"))
                    && read_small(&gitdir.join("gitdir")).is_some_and(|back| leads_back(&back) == dot_git)
            }
            None => {
                let (entries, _) = config::parse(&read_small(&gitdir.join("config")).unwrap_or_default());
                gitdir.starts_with(workspace)
                    || entries
                        .iter()
                        .any(|entry| entry.key == "core.worktree" && leads_back(&entry.value) == workspace)
            }
        };
        let hook_paths = config.values("core.hookspath").map(|value| path_value(value, workspace, home));
        let hook_paths = hook_paths.filter(|path| resolve(path).kind.is_none_or(FileType::is_dir)).collect();
        Self { directories: [gitdir].into_iter().chain(common).collect(), belongs, config, hook_paths }
    }

    pub fn directories(&self) -> &[PathBuf] {
        &self.directories
    }

    /// Those of every configuration that git reads here.
    pub fn remotes(&self) -> Vec<Remote> {
        self.config.remotes()
    }

    /// Where `repository "REST"` is. A deny also gets the places that the configuration sends git to.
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

/// Where git looks for the user's `config` and `ignore`.
fn settings_directory(home: &Path) -> PathBuf {
    let chosen = std::env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty());
    chosen.map_or_else(|| home.join(".config"), PathBuf::from).join("git")
}

#[derive(Clone, Debug, PartialEq)]
pub struct Remote {
    pub name: String,
    pub url: String,
}

impl Remote {
    /// Where it is, if it is a directory on this machine. A relative path counts from `checkout`.
    pub fn directory(&self, checkout: &Path) -> Option<PathBuf> {
        let is_path = |url: &&str| !url.split('/').next().is_some_and(|first| first.contains(':'));
        let path = self.url.strip_prefix("file://").or(Some(self.url.as_str()).filter(is_path))?;
        Some(resolve(&checkout.join(path)).path)
    }

    /// Its git directory, if it is on this machine.
    pub fn gitdir(&self, checkout: &Path) -> Option<PathBuf> {
        let directory = self.directory(checkout)?;
        let candidates = [common_directory(&gitdir_at(&directory)), directory.with_added_extension("git")];
        Some(candidates.into_iter().find(|gitdir| gitdir.join("objects").is_dir()).unwrap_or(directory))
    }
}

/// Those that the configuration in `gitdir` itself names.
pub fn remotes(gitdir: &Path) -> Vec<Remote> {
    own_config(gitdir).remotes()
}

/// 20 for SHA-1, and 32 for SHA-256.
pub fn object_id_bytes(gitdir: &Path) -> usize {
    own_config(gitdir).hash_bytes()
}

fn own_config(gitdir: &Path) -> Config {
    let mut config = Config::default();
    config.read_without_includes(&common_directory(gitdir).join("config"));
    config
}

/// The git directory that holds the objects and refs, which a linked worktree shares.
pub fn common_directory(gitdir: &Path) -> PathBuf {
    read_small(&gitdir.join("commondir"))
        .map_or_else(|| gitdir.to_owned(), |text| resolve(&gitdir.join(text.trim_end())).path)
}

pub fn gitdir_at(checkout: &Path) -> PathBuf {
    let found = resolve(&checkout.join(".git")).path;
    read_small(&found).and_then(|text| gitdir_named(&text, checkout)).unwrap_or(found)
}

/// The directory that a `.git` file in `directory` names.
fn gitdir_named(text: &str, directory: &Path) -> Option<PathBuf> {
    let named = text.strip_prefix("gitdir: ").filter(|named| !named.contains('\0'))?;
    Some(resolve(&directory.join(named.trim_end_matches(['\r', '\n']))).path)
}

/// Opens a regular file, and never waits on a pipe that was put in its place.
fn open_regular(path: &Path) -> Option<File> {
    open_resolving(path, ResolveFlags::empty())
}

fn open_resolving(path: &Path, how: ResolveFlags) -> Option<File> {
    let flags = OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::openat2(CWD, path, flags, Mode::empty(), how).noted(path)?);
    file.metadata().noted(path).is_some_and(|found| found.is_file()).then_some(file)
}

fn read_small(path: &Path) -> Option<String> {
    read_small_text(open_regular(path)?, path)
}

fn read_small_text(file: File, path: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    let length = file.take(MAX_SMALL_BYTES).read_to_end(&mut bytes).noted(path)?;
    (length < MAX_SMALL_BYTES as usize).then(|| String::from_utf8_lossy(&bytes).into_owned())
}
