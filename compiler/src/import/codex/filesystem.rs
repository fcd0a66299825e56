//! Imports what Codex's sandbox lets a command read and write.
//!
//! In Codex the most specific path decides, and a deny with a wildcard always wins. In a policy a deny always
//! wins, so each gets the more specific paths as its exceptions.

use std::path::Path;

use super::{CODEX, Preset};
use crate::import::agent::{Actions, Denial, Grant, limit_paths};
use crate::import::document::Node;
use crate::import::paths::{Anchor, PolicyPath};
use crate::import::{Import, Result, comma_list, globs, malformed};

/// Codex keeps these read-only at the top of a writable directory, unless an entry names them.
const PROTECTED: [&str; 4] = [".git", ".agents", ".codex", ".aws"];

/// Of two entries for one path, the greater wins.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Access {
    Read,
    Write,
    Deny,
}

struct Entry {
    line: usize,
    path: PolicyPath,
    access: Access,
}

/// The entries of a sandbox.
pub struct Filesystem {
    /// The directory of the settings, which a relative writable root starts from.
    settings: Anchor,
    workspace: Anchor,
    /// The workspace, and the directories that are treated like it.
    roots: Vec<PolicyPath>,
    /// The built-in profile's access to each root, with the line that chose it.
    inherited: Option<(usize, Access)>,
    protects_metadata: bool,
    entries: Vec<Entry>,
}

impl Filesystem {
    pub fn new(settings: Anchor) -> Self {
        Self {
            settings,
            workspace: Anchor::workspace(Path::new("")),
            roots: vec![PolicyPath::workspace()],
            inherited: None,
            protects_metadata: true,
            entries: Vec::new(),
        }
    }

    pub fn add_preset(&mut self, line: usize, preset: Preset, import: &mut Import) {
        self.inherited = Some((line, if preset == Preset::ReadOnly { Access::Read } else { Access::Write }));
        if preset == Preset::FullAccess {
            self.protects_metadata = false;
            import.not_carried(line, "full access: only the workspace is granted, without git's hooks and the settings that `std.protect` guards");
        }
    }

    /// Adds one of `writable_roots`.
    pub fn add_root(&mut self, line: usize, root: &str, import: &mut Import) -> Result<()> {
        self.roots.extend(self.settings.translate(line, &globs::literal(root), false, import));
        limit_paths(line, self.roots.len())
    }

    pub fn read_profile(&mut self, profile: &Node, import: &mut Import) -> Result<()> {
        for (root, enabled) in profile.table("workspace_roots")? {
            if enabled.parse("true or false")? {
                self.roots.extend(self.workspace.translate(
                    enabled.line,
                    &globs::literal(root),
                    false,
                    import,
                ));
                limit_paths(enabled.line, self.roots.len())?;
            }
        }
        for (base, value) in profile.table("filesystem")? {
            // A policy's wildcards match at every depth.
            if base == "glob_scan_max_depth" {
                continue;
            }
            let scoped = value.entries().map_or_else(|_| vec![(".", value)], Vec::from_iter);
            for (beneath, value) in scoped {
                // Only a deny is a pattern, so the braces in any other path are part of its name.
                let spell = |text| match value.text() {
                    Ok("deny" | "none") => globs::alternatives(text),
                    _ => vec![text.replace('{', "\\{")],
                };
                for base in spell(base) {
                    for beneath in spell(beneath) {
                        self.add(&base, &beneath, value, import)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the entry for the path `beneath` in `base`.
    fn add(&mut self, base: &str, beneath: &str, value: &Node, import: &mut Import) -> Result<()> {
        let line = value.line;
        let access = match value.text()? {
            "read" => Access::Read,
            "write" => Access::Write,
            "deny" | "none" => Access::Deny,
            other => return malformed(line, format!("`{other}` is not read, write or deny")),
        };
        if beneath.starts_with(['/', '~']) || beneath.split('/').any(|name| name == "..") {
            return malformed(line, format!("`{beneath}` must be a path inside {base}"));
        }
        let denies = access == Access::Deny;
        let paths = match base {
            ":workspace_roots" | ":project_roots" => {
                let inside = self.workspace.translate(line, &format!("./{beneath}"), denies, import);
                inside.map_or_else(Vec::new, |inside| {
                    self.roots.iter().map(|root| inside.moved_to(root)).collect()
                })
            }
            ":root" => vec![PolicyPath::new("/")],
            // The module gives system programs, and temporary directories of the sandbox's own.
            ":minimal" | ":tmpdir" | ":slash_tmp" => Vec::new(),
            _ if base.starts_with(':') => {
                import.permits_more(line, format!("`{base}` is not known, so any restriction in it is lost"));
                Vec::new()
            }
            _ if base.starts_with(['/', '~']) || base.get(1..2) == Some(":") => {
                Vec::from_iter(self.workspace.translate(line, &format!("{base}/{beneath}"), denies, import))
            }
            _ => return malformed(line, format!("`{base}` must start with /, ~/ or a colon")),
        };
        for path in paths {
            if path.has_wildcard() && !denies {
                return malformed(line, format!("{path} has a wildcard, which Codex takes only for a deny"));
            }
            self.insert(Entry { line, path, access })?;
        }
        Ok(())
    }

    fn insert(&mut self, entry: Entry) -> Result<()> {
        let line = entry.line;
        match self.entries.iter_mut().find(|other| other.path == entry.path) {
            Some(other) if other.access < entry.access => *other = entry,
            Some(_) => {}
            None => self.entries.push(entry),
        }
        limit_paths(line, self.entries.len())
    }

    /// Adds an entry unless the source has its own for that path.
    fn insert_default(&mut self, line: usize, path: PolicyPath, access: Access) -> Result<()> {
        match self.entries.iter().any(|entry| entry.path == path) {
            true => Ok(()),
            false => self.insert(Entry { line, path, access }),
        }
    }

    /// Writes the rules. `line` is the one that chose this sandbox.
    pub fn write(mut self, line: usize, import: &mut Import) -> Result<()> {
        self.add_inherited()?;
        let (root, workspace) = (PolicyPath::new("/"), PolicyPath::workspace());
        let mut grants = Vec::new();
        let mut denials = Vec::new();
        for entry in &self.entries {
            let (line, path) = (entry.line, entry.path.clone());
            let is_inside = |other: &&Entry| {
                other.path != entry.path && entry.path.covers(&other.path) && !entry.path.has_wildcard()
            };
            let inside = |kept: &[Access]| -> Vec<_> {
                let each = self.entries.iter().filter(is_inside).filter(|other| kept.contains(&other.access));
                each.map(|other| other.path.clone()).collect()
            };
            match entry.access {
                Access::Write if path == root => {
                    import.not_carried(line, "writing outside the workspace and the paths that are named")
                }
                // The note on the module says that what no rule names is hidden.
                _ if path == root => {}
                Access::Write => grants.push(Grant { line, actions: Actions::Write, path }),
                Access::Deny => {
                    let spared = inside(&[Access::Read, Access::Write]);
                    denials.push(Denial { line, denies_reading: true, path, spared });
                }
                Access::Read => {
                    if path.is_in_workspace() || self.is_in_writable(&path) {
                        let spared = inside(&[Access::Write]);
                        denials.push(Denial { line, denies_reading: false, path: path.clone(), spared });
                    }
                    if !self.is_in_writable(&path) {
                        grants.push(Grant { line, actions: Actions::Exec, path });
                    }
                }
            }
        }
        if self.access_to(&workspace).is_none() {
            denials.push(self.unnamed_workspace(line, import));
        }
        CODEX.write_files(&grants, &denials, import);
        self.note_read_only_paths(&grants, import);
        self.write_repository(line, import);
        Ok(())
    }

    /// Adds the entries that come from the built-in profile, and those that Codex adds to any.
    fn add_inherited(&mut self) -> Result<()> {
        if let Some((line, access)) = self.inherited {
            for root in self.roots.clone() {
                self.insert_default(line, root, access)?;
            }
        }
        let writable =
            self.entries.iter().filter(|entry| entry.access == Access::Write && self.protects_metadata);
        let writable = Vec::from_iter(writable.map(|entry| (entry.line, entry.path.clone())));
        for (line, directory) in writable {
            if directory != PolicyPath::new("/") && !PROTECTED.contains(&directory.last_name()) {
                for name in PROTECTED {
                    let path = directory.join(name);
                    if self.access_to(&path) == Some(Access::Write) {
                        self.insert_default(line, path, Access::Read)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the access of the most specific entry that surely covers `path`.
    fn access_to(&self, path: &PolicyPath) -> Option<Access> {
        let covering = self.entries.iter().filter(|entry| is_surely_inside(path, &entry.path));
        let most_specific = covering.reduce(|best, one| if best.path.covers(&one.path) { one } else { best });
        most_specific.map(|entry| entry.access)
    }

    fn is_in_writable(&self, path: &PolicyPath) -> bool {
        let mut writable = self.entries.iter().filter(|entry| entry.access == Access::Write);
        writable.any(|entry| entry.path != PolicyPath::new("/") && is_surely_inside(path, &entry.path))
    }

    /// Returns the deny for a workspace that no entry names, which the module would leave writable.
    fn unnamed_workspace(&self, line: usize, import: &mut Import) -> Denial {
        if self.access_to(&PolicyPath::new("/")).is_none_or(|access| access == Access::Deny) {
            import.permits_more(line, "the workspace is readable, though no entry names all of it");
        }
        let writable = self.entries.iter().filter(|entry| entry.access == Access::Write);
        let spared = writable.map(|entry| entry.path.clone()).collect();
        Denial { line, denies_reading: false, path: PolicyPath::workspace(), spared }
    }

    fn note_read_only_paths(&self, grants: &[Grant], import: &mut Import) {
        let workspace = PolicyPath::workspace();
        let outside =
            grants.iter().filter(|grant| grant.actions != Actions::Write && !grant.path.is_in_workspace());
        let unsure = Vec::from_iter(outside.filter(|grant| !grant.path.covers(&workspace)));
        if let Some(first) = unsure.first().filter(|_| self.access_to(&workspace) == Some(Access::Write)) {
            let paths = comma_list("", unsure.iter().map(|grant| grant.path.to_string()));
            import.permits_more(
                first.line,
                format!("any of {paths} that lies inside the workspace is writable with it"),
            );
        }
    }

    /// Keeps the repository read-only with `.git`, also where a linked worktree has it elsewhere.
    fn write_repository(&self, line: usize, import: &mut Import) {
        let git = PolicyPath::workspace().join(".git");
        if self.access_to(&git) == Some(Access::Write) {
            return;
        }
        let opens_part = |entry: &Entry| entry.access == Access::Write && git.covers(&entry.path);
        if self.entries.iter().any(opens_part) {
            return import.permits_more(
                line,
                "in a linked worktree, the repository outside the workspace is writable",
            );
        }
        import.rule(line, "deny write repository".to_owned());
        if self.access_to(&PolicyPath::workspace()) == Some(Access::Write) {
            import.not_carried(line, "Codex commits by asking to leave its sandbox, and here git cannot write; to let it, remove the denies of \"./.git\" and `repository`");
        }
    }
}

/// Whether `path` is in `outer` wherever the workspace is.
fn is_surely_inside(path: &PolicyPath, outer: &PolicyPath) -> bool {
    path.is_in_workspace() == outer.is_in_workspace() && outer.covers(path)
}
