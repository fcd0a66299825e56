//! Judges a layer by the policy that it was written under, as the guard of a run without layers would have.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use aee_layout::{Controls, Denies, Places, Resolved, Submodules};
use aee_plan::{Access, FileRule, Files};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Protection {
    pub rules: Vec<FileRule>,
    /// The policy's own files.
    pub controls: Vec<PathBuf>,
}

/// A layer's `policies.json`. One that was flattened may have several.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policies {
    pub format: u32,
    pub policies: Vec<Protection>,
}

pub struct Judge {
    resolved: Resolved,
    denies: Denies,
    /// What has appeared where writing is denied, with the rule.
    planted: HashMap<PathBuf, String>,
}

impl Judge {
    /// Call while the workspace shows the host's files.
    pub fn new(protection: &Protection, workspace: &Path, home: &Path) -> Result<Self> {
        let files = Files { rules: protection.rules.clone(), directories: Vec::new() };
        let (places, controls) = (
            Places::new(workspace.to_owned(), home.to_owned()),
            Controls { read_only: protection.controls.clone(), ..Controls::default() },
        );
        let resolved = aee_layout::resolve_files(&files, places, &controls, u32::MAX, &mut BTreeMap::new());
        let resolved = resolved.map_err(|error| Error(error.to_string()))?;
        Ok(Self {
            denies: Denies::new(&files.rules, &resolved.view.places),
            resolved,
            planted: HashMap::new(),
        })
    }

    /// Call once the layers cover it.
    pub fn survey(&mut self) {
        let guard = &mut self.resolved.guard;
        self.planted
            .extend(guard.sweep(true).into_iter().map(|breach| (breach.path, breach.origin.to_string())));
        let Submodules { found, unreadable, .. } = guard.strays();
        for path in
            guard.left.iter().chain(&guard.elsewhere).chain(&guard.unseen).chain(&found).chain(&unreadable)
        {
            let rule = self
                .denies
                .of(path, Access::WRITE)
                .map_or_else(|| "std.protect".to_owned(), ToString::to_string);
            self.planted.insert(path.clone(), rule);
        }
    }

    /// The rule that forbids changing `path`.
    pub fn protects(&self, path: &Path) -> Option<String> {
        let view = &self.resolved.view;
        let held = view.cause(path).filter(|_| !view.access(path).has(Access::WRITE));
        let planted = path.ancestors().find_map(|above| self.planted.get(above)).cloned();
        planted.or_else(|| held.or_else(|| self.denies.of(path, Access::READ)).map(ToString::to_string))
    }
}
