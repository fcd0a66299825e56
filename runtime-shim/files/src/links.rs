//! Resolves a path one name at a time, and remembers the links on the way.

use std::borrow::Cow;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use crate::Noted;

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    /// Where the link is, with no link before its last name.
    pub at: PathBuf,
    pub target: PathBuf,
    /// What followed it in the path that named it.
    pub rest: PathBuf,
}

pub struct ResolvedPath {
    /// For a missing file, where it would be.
    pub path: PathBuf,
    pub links: Vec<Link>,
    /// `None` if nothing is there, or the links go round in a circle.
    pub kind: Option<FileType>,
}

pub fn kind_of(path: &Path) -> Option<FileType> {
    try_kind_of(path).noted(path)
}

pub fn try_kind_of(path: &Path) -> rustix::io::Result<FileType> {
    rustix::fs::lstat(path).map(|stat| FileType::from_raw_mode(stat.st_mode))
}

pub fn resolve(path: &Path) -> ResolvedPath {
    let mut resolved = ResolvedPath { path: "/".into(), links: Vec::new(), kind: Some(FileType::Directory) };
    resolved.follow(path);
    resolved
}

/// `path` with no `..` in it. Only the links before the last `..` are followed.
pub fn without_dot_dot(path: &Path) -> Cow<'_, Path> {
    let climb = path.ancestors().find(|above| above.ends_with(".."));
    climb
        .and_then(|climb| Some(resolve(climb).path.join(path.strip_prefix(climb).ok()?)))
        .map_or(path.into(), Cow::Owned)
}

impl ResolvedPath {
    fn follow(&mut self, path: &Path) {
        let mut components = path.components();
        while let Some(component) = components.next() {
            match component {
                Component::RootDir => self.path = "/".into(),
                Component::ParentDir => drop(self.path.pop()),
                Component::Normal(name) => self.enter(name.as_ref(), components.as_path()),
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
    }

    fn enter(&mut self, name: &Path, rest: &Path) {
        self.path.push(name);
        self.kind = self.kind.and_then(|_| kind_of(&self.path));
        if self.kind != Some(FileType::Symlink) {
            return;
        }
        match std::fs::read_link(&self.path).noted(&self.path) {
            Some(target) if self.links.len() < MAX_LINKS => {
                self.links.push(Link {
                    at: self.path.clone(),
                    target: target.clone(),
                    rest: rest.to_owned(),
                });
                self.path.pop();
                self.kind = Some(FileType::Directory);
                self.follow(&target);
            }
            _ => self.kind = None,
        }
    }
}
