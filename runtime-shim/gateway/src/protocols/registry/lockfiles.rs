//! Holds the run's lockfiles, and says whether the sandbox may rewrite one.
//!
//! A lockfile decides what a later run may download, and which paths it may send unconfirmed. So a new version
//! of it may add only the releases that were approved in this run, at the URLs that their index gives.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Mutex;

use aee_plan::{Pattern, RegistryKind, quote};
use aee_registries::{Lock, VersionMatch};

use crate::lock;

/// No more versions and links than this are remembered as approved.
const MAX_APPROVED: usize = 1 << 21;

/// A lockfile that was read before the launch.
pub struct Lockfile {
    /// Its path, as a `locked` names it.
    pub path: Pattern,
    pub lock: Lock,
}

#[derive(Default)]
pub struct Lockfiles {
    all: Vec<Lockfile>,
    approved: Mutex<Approved>,
    keys: RandomState,
}

#[derive(Default)]
struct Approved {
    versions: HashMap<(RegistryKind, String), HashSet<String>>,
    /// Keyed hashes of each link with its package.
    links: HashSet<u64>,
    count: usize,
}

/// Why a lockfile may not be rewritten so.
#[derive(Debug, thiserror::Error)]
pub enum RewriteRefused {
    #[error("no package has been approved for it in this run")]
    NothingApproved,
    #[error("the new text cannot be used: {0}")]
    Unreadable(String),
    #[error("it would pin {} {}, which was not approved in this run", quote(.0), quote(.1))]
    Pin(String, String),
    #[error("it would take {} from a URL that the registry's index does not give", quote(.0))]
    Link(String),
}

impl Lockfiles {
    pub fn new(all: Vec<Lockfile>) -> Self {
        Self { all, ..Self::default() }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lockfile> {
        self.all.iter()
    }

    /// Lets a lockfile pin these versions of an approved package, and name these links for it.
    pub(super) fn approve(
        &self,
        kind: RegistryKind,
        name: &str,
        versions: Vec<String>,
        links: Vec<url::Url>,
    ) {
        let mut approved = lock(&self.approved);
        if approved.count < MAX_APPROVED && self.iter().any(|file| file.lock.kind == kind) {
            let known = approved.versions.entry((kind, name.to_owned())).or_default();
            let new = versions.iter().filter(|version| known.insert(release_of(version).to_owned())).count();
            approved.count += new + links.len();
            approved.links.extend(links.into_iter().map(|link| self.link_key(name, link)));
        }
    }

    fn link_key(&self, name: &str, mut link: url::Url) -> u64 {
        link.set_fragment(None);
        self.keys.hash_one((name, percent_encoding::percent_decode_str(link.as_str()).decode_utf8_lossy()))
    }

    /// Checks new content for the lockfile at `path`.
    pub fn check_rewrite(&self, path: &Path, content: &[u8]) -> Result<(), RewriteRefused> {
        let is_there = |file: &&Lockfile| {
            file.lock
                .files
                .first()
                .is_some_and(|own| own == path || own.canonicalize().is_ok_and(|own| own == path))
        };
        let mut files = self.iter().filter(is_there).peekable();
        files.peek().ok_or(RewriteRefused::NothingApproved)?;
        files.try_for_each(|file| self.check_additions(&file.lock, content))
    }

    fn check_additions(&self, old: &Lock, content: &[u8]) -> Result<(), RewriteRefused> {
        if lock(&self.approved).versions.keys().all(|(kind, _)| *kind != old.kind) {
            return Err(RewriteRefused::NothingApproved);
        }
        let new = read_as(old, content).map_err(|why| RewriteRefused::Unreadable(why.to_string()))?;
        let approved = lock(&self.approved);
        let is_approved = |name: &str, pin: &str| {
            let versions = approved.versions.get(&(old.kind, name.to_owned()));
            versions.is_some_and(|versions| match aee_registries::registry(old.kind).version_match() {
                VersionMatch::Exact => versions.contains(release_of(pin)),
                VersionMatch::Loose(selects) => {
                    versions.contains(pin) || versions.iter().any(|version| selects(pin, version))
                }
            })
        };
        let old_pins: HashSet<_> = old.pins().collect();
        if let Some((name, pin)) =
            new.pins().find(|&(name, pin)| !old_pins.contains(&(name, pin)) && !is_approved(name, pin))
        {
            return Err(RewriteRefused::Pin(name.to_owned(), pin.to_owned()));
        }
        let old_links: HashSet<_> = old.downloads.iter().collect();
        let is_listed = |(link, name, _): &(String, String, String)| {
            link.parse().is_ok_and(|link| approved.links.contains(&self.link_key(name, link)))
        };
        match new.downloads.iter().find(|download| !old_links.contains(download) && !is_listed(download)) {
            Some((_, name, _)) => Err(RewriteRefused::Link(name.clone())),
            None => Ok(()),
        }
    }
}

/// Drops the mark by which a pin admits only a release's metadata, such as Go's `/go.mod`.
fn release_of(pin: &str) -> &str {
    pin.split('/').next().unwrap_or(pin)
}

/// Reads `content` as a lockfile of the same name as `old`, which tells its format.
fn read_as(old: &Lock, content: &[u8]) -> std::io::Result<Lock> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join(old.files.first().and_then(|file| file.file_name()).unwrap_or_default());
    std::fs::write(&path, content)?;
    let new = Lock::read(&path, old.kind).map_err(std::io::Error::other)?;
    if new.files.len() > 1 { Err(std::io::Error::other("it includes another file")) } else { Ok(new) }
}
