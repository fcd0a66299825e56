//! Resolves a path one name at a time, and remembers the symbolic links on the way.
//!
//! Unlike `realpath`, it also gives an answer for a path that does not exist.

use std::borrow::Cow;
use std::path::{Component, Path, PathBuf};

use rustix::fs::FileType;

use crate::io_faults::{IoFault, Lookup};

/// This is the kernel's `MAXSYMLINKS`.
const MAX_LINKS: usize = 40;

/// A symbolic link that was followed.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    /// The link's own path, with no link before its last name.
    pub at: PathBuf,
    pub target: PathBuf,
    /// The names that followed the link in the path that named it.
    pub rest: PathBuf,
}

/// Where a path leads, and through which links.
pub struct ResolvedPath {
    /// The real path. For a missing file, this is where it would be.
    pub path: PathBuf,
    pub links: Vec<Link>,
    /// This is `None` if nothing is there, or if the links form a loop.
    pub kind: Option<FileType>,
    /// The first lookup that failed for a fault. The other fields then take that name for missing.
    pub fault: Option<IoFault>,
}

/// Returns the type of the file at `path`, or `None` if it is missing. A link there is not followed.
pub fn kind_of(path: &Path) -> Result<Option<FileType>, IoFault> {
    try_kind_of(path).ok_unless_fault(path)
}

pub fn try_kind_of(path: &Path) -> rustix::io::Result<FileType> {
    rustix::fs::lstat(path).map(|stat| FileType::from_raw_mode(stat.st_mode))
}

/// Follows every link in `path`, and fails if a name on the way could not be examined.
pub fn try_resolve(path: &Path) -> Result<ResolvedPath, IoFault> {
    let mut resolved = resolve(path);
    resolved.fault.take().map_or(Ok(resolved), Err)
}

/// Follows every link in `path`, and leaves a fault in the result. Where a link that was overlooked would let
/// something pass, use [`try_resolve`].
pub fn resolve(path: &Path) -> ResolvedPath {
    let mut resolved =
        ResolvedPath { path: "/".into(), links: Vec::new(), kind: Some(FileType::Directory), fault: None };
    resolved.follow(path);
    resolved
}

/// Returns `path` with no `..` in it. Only the links before the last `..` are followed, and a path without
/// one costs no lookup.
pub fn without_dot_dot(path: &Path) -> Result<Cow<'_, Path>, IoFault> {
    let climb = path.ancestors().find(|above| above.ends_with(".."));
    match climb.and_then(|climb| Some((climb, path.strip_prefix(climb).ok()?))) {
        Some((climb, rest)) => Ok(try_resolve(climb)?.path.join(rest).into()),
        None => Ok(path.into()),
    }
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

    fn keep_fault<T>(&mut self, lookup: Result<Option<T>, IoFault>) -> Option<T> {
        lookup.unwrap_or_else(|fault| {
            self.fault.get_or_insert(fault);
            None
        })
    }

    fn enter(&mut self, name: &Path, rest: &Path) {
        self.path.push(name);
        if self.kind.is_some() {
            self.kind = self.keep_fault(kind_of(&self.path));
        }
        if self.kind != Some(FileType::Symlink) {
            return;
        }
        match self.keep_fault(std::fs::read_link(&self.path).ok_unless_fault(&self.path)) {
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
