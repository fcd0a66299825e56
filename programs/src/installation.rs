//! Recognises the directories that belong to an installed program, from the way that its installer lays them out.

use std::path::{Path, PathBuf};

use crate::Search;

/// These directories of the home hold unrelated things too, so a program in one is granted without its tree.
const SHARED_IN_HOME: [&str; 5] = ["", ".local", ".cargo", ".config", ".local/share"];
/// An installation has one of these beside its `bin` or `shims`.
const MARKS: [&str; 7] = ["lib", "libexec", "versions", "installs", "tools", "pkg", "codex-resources"];
/// These are the parts of an installation that its programs need. Others, such as `etc`, may hold a token.
const PARTS: [&str; 26] = [
    "bin",
    "codex-path",
    "codex-resources",
    "conf",
    "go.env",
    "include",
    "installs",
    "jre",
    "lib",
    "lib64",
    "libexec",
    "pkg",
    "plugins",
    "pyenv.d",
    "pyvenv.cfg",
    "rbenv.d",
    "release",
    "sbin",
    "share",
    "shims",
    "src",
    "ssl",
    "tools",
    "VERSION",
    "version",
    "versions",
];
/// Homebrew's programs load libraries from these directories of its prefix.
const HOMEBREW_PARTS: [&str; 4] = ["Caskroom", "Cellar", "lib", "opt"];
/// A launcher that npm or pnpm wrote has its packages in one of these beside it.
const BESIDE_A_LAUNCHER: [&str; 2] = ["global", "node_modules"];

impl Search {
    /// Returns the paths that were installed with `program`, whose directory has no link in it.
    pub fn installation_of(&self, program: &Path) -> Vec<PathBuf> {
        let Some(directory) = program.parent() else { return Vec::new() };
        let outermost = |names: &[&str]| {
            program.ancestors().filter(|above| names.iter().any(|name| above.ends_with(name))).last()
        };
        // A package's dependencies may lie beside it.
        if let Some(packages) = outermost(&["node_modules"]) {
            return Vec::from_iter((!self.workspace.starts_with(packages)).then(|| packages.to_owned()));
        }
        if let Some(prefix) = outermost(&["Cellar", "Caskroom"]).and_then(Path::parent) {
            return self.parts(prefix, &HOMEBREW_PARTS);
        }
        let Some(top) =
            directory.parent().filter(|_| directory.ends_with("bin") || directory.ends_with("shims"))
        else {
            return self.parts(directory, &BESIDE_A_LAUNCHER);
        };
        if top == self.home.join(".local") {
            return user_site_packages(top, program);
        } else if top.join("bin/rustup").exists() && top != self.home {
            // Such a directory holds a toolchain's commands, and nothing else.
            return vec![directory.to_owned()];
        } else if !MARKS.iter().any(|mark| top.join(mark).is_dir()) {
            return Vec::new();
        }
        let mut paths = self.parts(top, &PARTS);
        if directory.ends_with("shims") {
            paths.extend(Some(self.home.join(".tool-versions")).filter(|choice| choice.is_file()));
        }
        paths
    }

    /// Returns those of `names` that `top` has, or nothing if unrelated things share `top`.
    fn parts(&self, top: &Path, names: &[&str]) -> Vec<PathBuf> {
        let is_shared = SHARED_IN_HOME.iter().any(|name| self.home.join(name) == top)
            || self.home.starts_with(top)
            || self.workspace.starts_with(top)
            || top.components().count() <= 2;
        let stays_inside =
            |part: &PathBuf| part.canonicalize().is_ok_and(|real| real.starts_with(top) && real != top);
        names.iter().filter(|_| !is_shared).map(|name| top.join(name)).filter(stays_inside).collect()
    }
}

/// Returns the libraries of `pip install --user`, if `program` is one of its scripts.
fn user_site_packages(top: &Path, program: &Path) -> Vec<PathBuf> {
    let is_python = crate::first_line(program).is_some_and(|line| line.contains("python"));
    if program.is_symlink() || !is_python {
        return Vec::new();
    }
    let versions = top.join("lib").read_dir().into_iter().flatten().flatten();
    versions.map(|entry| entry.path().join("site-packages")).filter(|path| path.is_dir()).collect()
}
