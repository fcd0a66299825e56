//! Keeps git usable around masks and read-only files, and explains it where it is not.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::ResolveFlags;

use super::config::path_value;
use super::{index, open_regular, open_resolving, small_text};
use crate::path_tree::{PathTree, directories_above};
use crate::places::Places;
use crate::state::ASIDE;

/// Where the sandbox's own git excludes are. /dev is the one directory that is always ours.
pub const EXCLUDES: &str = "/dev/aee/git-excludes";

/// The index as it was at launch. Git replaces the file, so an open one keeps its contents.
pub struct Session {
    path: PathBuf,
    at_launch: Option<(File, (i64, i64))>,
    hash_bytes: usize,
}

impl Session {
    pub fn open(places: &Places) -> Self {
        let repository = &places.repository;
        let path = repository.directories.first().map_or_else(PathBuf::new, |gitdir| gitdir.join("index"));
        Self { at_launch: stamped(&path), path, hash_bytes: repository.config.hash_bytes() }
    }

    /// The tracked files that are, or lie under, one of `paths`.
    pub fn tracked(&self, workspace: &Path, paths: &[&Path]) -> Vec<PathBuf> {
        let Some((file, _)) =
            self.at_launch.as_ref().filter(|_| paths.iter().any(|path| path.starts_with(workspace)))
        else {
            return Vec::new();
        };
        let entries = index::read(file, self.hash_bytes, under(workspace, paths));
        entries.into_keys().map(|path| workspace.join(path)).collect()
    }

    /// The protected files whose entry has changed: git meant to change the file too.
    pub fn blocked(&self, workspace: &Path, protected: &[&Path]) -> Vec<PathBuf> {
        let then = self.at_launch.as_ref();
        let Some((now, _)) =
            stamped(&self.path).filter(|(_, stamp)| then.is_none_or(|(_, old)| old != stamp))
        else {
            return Vec::new();
        };
        let read = |file: &File| index::read(file, self.hash_bytes, under(workspace, protected));
        let (before, after) = (then.map(|(file, _)| read(file)).unwrap_or_default(), read(&now));
        let all = after.keys().chain(before.keys().filter(|path| !after.contains_key(*path)));
        // `git add` of a file that is there is no attempt to change it.
        let is_added = |path: &PathBuf| !before.contains_key(path) && workspace.join(path).exists();
        all.filter(|path| before.get(*path) != after.get(*path) && !is_added(path))
            .map(|path| workspace.join(path))
            .collect()
    }

    /// The sandbox's excludes: the user's own if `readable`, then each mask, which `git add -A` could not read.
    pub fn excludes(places: &Places, masks: &[&Path], readable: impl Fn(&Path) -> bool) -> Vec<u8> {
        let set = places.repository.config.values("core.excludesfile").next_back();
        let own = set.map_or_else(
            || super::settings_directory(&places.home).join("ignore"),
            |value| path_value(value, &places.workspace, &places.home),
        );
        let own = crate::links::resolve(&own).path;
        // Another sandbox may have put a link there since.
        let file = open_resolving(&own, ResolveFlags::NO_SYMLINKS).filter(|_| readable(&own));
        let mut text =
            file.and_then(|file| small_text(file, &own)).unwrap_or_default() + &format!("\n*{ASIDE}*\n");
        // A pattern counts from the top of whichever repository reads it.
        let is_top = |above: &&Path| {
            *above == places.workspace
                || (above.starts_with(&places.workspace) && above.join(".git").exists())
        };
        let tops: PathTree<_> = directories_above(masks.iter().copied())
            .into_iter()
            .filter(is_top)
            .map(|top| (top, top))
            .collect();
        for mask in masks {
            for top in tops.along(mask.parent().unwrap_or(mask)).flatten() {
                let name = mask.strip_prefix(top).unwrap_or(mask).to_string_lossy();
                let escape = |c: char| match c {
                    '\n' | '\r' => "?".to_owned(),
                    char::REPLACEMENT_CHARACTER => "*".to_owned(),
                    '*' | '?' | '[' | '\\' | ' ' => format!("\\{c}"),
                    _ => c.to_string(),
                };
                text += &format!("/{}\n", name.chars().map(escape).collect::<String>());
            }
        }
        text.into_bytes()
    }

    /// Adds the settings that masks and a read-only configuration call for.
    pub fn configure(
        places: &Places,
        config_read_only: bool,
        excludes: bool,
        environment: &mut BTreeMap<OsString, OsString>,
    ) {
        // `git push -u` cannot record an upstream, so the next `git push` would find none.
        let push = config_read_only && places.repository.config.values("push.default").next().is_none();
        let settings = [(push, "push.default", "current"), (excludes, "core.excludesFile", EXCLUDES)];
        for (_, key, value) in settings.into_iter().filter(|(wanted, ..)| *wanted) {
            set_for_git(environment, key, value);
        }
    }
}

/// Adds a setting to the command's environment, after any that it has.
pub fn set_for_git(environment: &mut BTreeMap<OsString, OsString>, key: &str, value: &str) {
    let count = environment.entry("GIT_CONFIG_COUNT".into()).or_default();
    let index = count.to_str().and_then(|count| count.parse::<u16>().ok()).map_or(0, u32::from);
    *count = (index + 1).to_string().into();
    environment.insert(format!("GIT_CONFIG_KEY_{index}").into(), key.into());
    environment.insert(format!("GIT_CONFIG_VALUE_{index}").into(), value.into());
}

fn stamped(path: &Path) -> Option<(File, (i64, i64))> {
    let file = open_regular(path)?;
    file.metadata().ok().map(|found| (file, (found.ctime(), found.ctime_nsec())))
}

/// Whether an index path is, or lies under, one of `paths`.
fn under<'a>(workspace: &Path, paths: &[&'a Path]) -> impl Fn(&[u8]) -> bool + use<'a> {
    let relative = paths.iter().filter_map(|path| path.strip_prefix(workspace).ok());
    let set: HashSet<&[u8]> = relative.map(|path| path.as_os_str().as_encoded_bytes()).collect();
    move |path| {
        let ends =
            path.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(at, _)| at).chain([path.len()]);
        !set.is_empty() && ends.filter_map(|end| path.get(..end)).any(|above| set.contains(above))
    }
}
