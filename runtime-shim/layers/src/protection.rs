//! Judges a layer by the policy that it was written under, before any of it reaches the workspace.
//!
//! The broker has judged each write already, but an older release or a host with no broker may have written
//! the layer. A new directory's settings, which `unless new` lets a run write, are left for the user to copy.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aee_files::{
    Controls, Denial, GitFile, IoFault, Kernel, Objection, Places, SettingsHistory, Surroundings, View,
};
use aee_history::{EntryKind, History};
use aee_plan::{Access, FileRule, Files, Unless};
use rustix::fs::Mode;
use serde::{Deserialize, Serialize};

use crate::area::Area;
use crate::store::read_json;
use crate::{Error, Result};

/// The first format whose rules say `unless` and `if harmful` themselves.
const FIRST_FORMAT_WITH_MODIFIERS: u32 = 3;
const MAX_JUDGED_BYTES: u64 = 512 << 20;

/// The file rules that a layer was written under.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Protection {
    pub rules: Vec<FileRule>,
    /// The policy's own files.
    pub controls: Vec<PathBuf>,
}

/// A layer's `policies.json`. A layer that was flattened may have several policies.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policies {
    pub format: u32,
    pub policies: Vec<Protection>,
}

/// Reads a layer's policies, and brings those of an older format up to date.
pub fn policies_of(layer: &Path) -> Result<Vec<Protection>> {
    let Policies { format, mut policies } = read_json(&layer.join("policies.json"))?;
    for policy in policies.iter_mut().filter(|_| format < FIRST_FORMAT_WITH_MODIFIERS) {
        aee_plan::migrate_file_rules(&mut policy.rules);
    }
    Ok(policies)
}

/// Judges changes by one `Protection`.
pub struct ProtectionChecker {
    view: View,
    history: History,
}

/// What is at a path. It is `None` for anything that git could not store, and has no bytes for a directory.
type Content = Option<(EntryKind, Vec<u8>)>;

impl ProtectionChecker {
    /// Resolves the rules against the host. Call it while the workspace shows the host's files.
    pub fn new(protection: &Protection, workspace: &Path, home: &Path) -> Result<Self> {
        let files = Files { rules: protection.rules.clone(), directories: Vec::new() };
        let places = Places::new(workspace.to_owned(), home.to_owned());
        let controls = Controls { read_only: protection.controls.clone(), ..Controls::default() };
        let kernel = Kernel { landlock_abi: u32::MAX, has_listener: true };
        let resolved = aee_files::resolve_files(&files, places, &controls, kernel, &mut BTreeMap::new());
        let mut view = resolved.map_err(|error| Error(error.to_string()))?.view;
        let aliases = view
            .find_aliases()
            .ok_or_else(|| Error(format!("cannot look through {}", workspace.display())))?;
        view.rules.add_aliases(aliases);
        let workspace = view.places.workspace.clone();
        let find_git = move || aee_files::find_installed("git", &workspace);
        Ok(Self { history: History::new(view.places.clone(), view.rules.clone(), |_| false, find_git), view })
    }

    /// Returns the origin of the rule that forbids the layers' change at `path`, if one does. Call it once
    /// they are mounted on `area`.
    pub fn protects(&self, path: &Path, area: &Area) -> Result<Option<String>> {
        let rules = &self.view.rules;
        let position = rules.position(path);
        for denial in rules.denials_at(&position, path, Access::WRITE) {
            if !self.is_excused(&denial, path, area)? {
                return Ok(Some(denial.rule.text.origin.to_string()));
            }
        }
        // A link on the way to one of git's files would send git to a file that was not judged.
        let led_astray =
            rules.aimed(&position).find(|rule| rule.spares(Unless::Harmless)).filter(|_| path.is_symlink());
        Ok(led_astray.map(|rule| rule.text.origin.to_string()))
    }

    /// Whether the rule's `unless` or `if harmful`, or an exception beneath `path`, lets the change pass.
    fn is_excused(&self, denial: &Denial<'_>, path: &Path, area: &Area) -> Result<bool> {
        let on_host = |path: &Path| {
            path.strip_prefix(&area.root).map_or_else(|_| path.to_owned(), |rest| area.host.join(rest))
        };
        let is_fresh =
            |directory: &Path| directory.is_dir() && on_host(directory).symlink_metadata().is_err();
        let rule = denial.rule;
        let git_file = denial.git_file();
        let holder = path.ancestors().nth(denial.below + 1);
        if rule.is_absolute() || (rule.text.if_harmful && git_file.is_none()) {
            return Ok(!rule.is_absolute());
        }
        let old = content(&on_host(path));
        let new = content(path);
        let is_removed = path.symlink_metadata().is_err_and(|error| {
            matches!(error.kind(), std::io::ErrorKind::NotFound | std::io::ErrorKind::NotADirectory)
        });
        let places = &self.view.places;
        let rules = &self.view.rules;
        let own_remotes = &BTreeSet::new();
        let around = Surroundings {
            places,
            rules,
            is_fresh: &is_fresh,
            own_remotes,
            history: &SettingsHistory::default(),
        };
        let is_harmless = match (git_file, &new) {
            (Some(file), Some((EntryKind::File | EntryKind::Program, bytes))) => {
                match file.judge(path, old.as_ref().map(|(_, bytes)| bytes.as_slice()), bytes, &around) {
                    Err(Objection::Unseen(fault)) => return Err(fault.into()),
                    verdict => verdict.is_ok(),
                }
            }
            (Some(file), Some((EntryKind::Directory, _))) => {
                file.is_work_in_progress() || (file == GitFile::Pointer && old.is_none())
            }
            (Some(file), None) => {
                is_removed && (file.is_work_in_progress() || file.is_of_another_worktree(path, places))
            }
            (None, Some((kind, _))) if rule.spares(Unless::Harmless) && holder.is_some_and(is_fresh) => {
                match kind {
                    EntryKind::Directory => path.ends_with("hooks"),
                    kind => *kind != EntryKind::Link && aee_files::is_sample_hook(path),
                }
            }
            _ => false,
        };
        let is_committed = || match (&old, &new) {
            (_, Some((EntryKind::Directory, _))) => self.history.has_directory(path),
            (_, Some((kind, bytes))) => self.history.has_file(path, *kind, bytes),
            (Some((EntryKind::Directory, _)), None) => Ok(is_removed),
            (Some((kind, bytes)), None) if is_removed => self.history.may_remove(path, *kind, bytes),
            _ => Ok(false),
        };
        let leads_to_an_exception =
            || path.is_dir() && !path.is_symlink() && rules.has_exception_within(&rules.position(path), rule);
        if is_harmless || leads_to_an_exception() {
            return Ok(true);
        }
        if !rule.spares(Unless::Committed) {
            return Ok(false);
        }
        // If git cannot be asked, the rule stands.
        is_committed().or_else(|error| IoFault::within(&error).map_or(Ok(false), |fault| Err(fault.into())))
    }
}

fn content(path: &Path) -> Content {
    let found = path.symlink_metadata().ok()?;
    match found.file_type() {
        kind if kind.is_dir() => Some((EntryKind::Directory, Vec::new())),
        kind if kind.is_symlink() => {
            Some((EntryKind::Link, path.read_link().ok()?.into_os_string().into_encoded_bytes()))
        }
        kind if kind.is_file() && found.len() <= MAX_JUDGED_BYTES => Some((
            if found.permissions().mode() & Mode::XUSR.bits() == 0 {
                EntryKind::File
            } else {
                EntryKind::Program
            },
            std::fs::read(path).ok()?,
        )),
        _ => None,
    }
}
