//! Turns file rules into mounts for a container: one wherever access differs from the directory above.
//!
//! The mounts cover this host's files as they are at the export. A file that appears later gets the access of
//! its directory.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_lang::{Decision, Effect, Evaluator, FileAction, Places, Policy, Request};

use super::ExportError;
use super::walk::{MatchedPaths, matching_paths};
use aee_load::{absolute_pattern, file_deny};

const MAX_MOUNTS: usize = 20_000;
/// Stands for a directory's child that no rule names.
const UNNAMED_CHILD: &str = "\u{1}";

/// What may be done with a path.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub exec: bool,
}

/// What is mounted at a path in the container.
#[derive(Clone, PartialEq)]
pub enum Mount {
    /// A bind mount of the host's file, by its real path.
    Bind(PathBuf, Access),
    /// An empty tmpfs, for a `private` or `cache` directory.
    Private { exec: bool },
    /// A cover that hides the host's file or directory.
    Mask { is_directory: bool },
}

/// The container's mounts, and the paths that could not be given one.
pub struct Layout {
    /// The mounts by mount point. Each sorts after those above it.
    pub mounts: BTreeMap<PathBuf, Mount>,
    /// The paths that are left out, each with the reason.
    pub refused: Vec<(PathBuf, &'static str)>,
}

/// Asks the reference evaluator what access a path has.
struct AccessEvaluator<'a>(Evaluator<'a>);

impl AccessEvaluator<'_> {
    fn access_where(&self, path: &Path, test: impl Fn(Decision<'_>) -> bool) -> Access {
        let holds = |action| test(self.0.decide(&Request::File(action, absolute_pattern(path, &[]))));
        Access {
            read: holds(FileAction::Read),
            write: holds(FileAction::Write),
            exec: holds(FileAction::Exec),
        }
    }

    fn granted(&self, path: &Path) -> Access {
        self.access_where(path, |decision| decision.effect == Effect::Allow)
    }

    /// Returns the actions that no `deny` matches, whether or not a rule allows them.
    fn undenied(&self, path: &Path) -> Access {
        self.access_where(path, |decision| decision.rules.iter().all(|rule| rule.effect != Effect::Deny))
    }
}

/// Works out the mounts that give the policy's file access on this host.
pub fn layout(policy: &Policy, places: &Places) -> Result<Layout, ExportError> {
    let (MatchedPaths { paths, unreadable }, private) = matching_paths(policy, places)?;
    let usable = paths.iter().filter(|path| !path.starts_with("/proc") && !is_usual_device(path));
    let named: Vec<_> = usable.filter_map(|path| Some((path, path.canonicalize().ok()?))).collect();
    let policy = with_denied_link_targets(policy, places, &named, &unreadable);
    let evaluator = AccessEvaluator(Evaluator::new(&policy, places.clone()));
    let mut layout = Layout { mounts: BTreeMap::new(), refused: Vec::new() };

    // A bind mount of a link shows its target under a second name, so each named path under the target needs
    // a mount under that name too.
    let reals: BTreeSet<_> = named.iter().map(|(_, real)| real).chain(&unreadable).collect();
    let mut wanted: BTreeMap<_, _> = reals.iter().map(|real| ((*real).clone(), (*real).clone())).collect();
    for (path, real) in named.iter().filter(|(path, real)| *path != real) {
        let is_planted = |above: &Path| {
            above.is_symlink() && above.parent().is_some_and(|parent| evaluator.granted(parent).write)
        };
        if !path.ancestors().any(is_planted) {
            let under = reals
                .range::<&PathBuf, _>(real..)
                .map_while(|inner| Some((inner, inner.strip_prefix(real).ok()?)));
            wanted.extend(
                under.map(|(inner, rest)| (path.join(rest).components().collect(), (*inner).clone())),
            );
        } else if intersection(evaluator.granted(path), evaluator.granted(real)) != evaluator.granted(path) {
            layout.refused.push(((*path).clone(), "a sandbox could have planted the link that leads there"));
        }
    }
    layout.mounts.extend(
        private
            .into_iter()
            .map(|path| (path.clone(), Mount::Private { exec: evaluator.undenied(&path).exec })),
    );
    for (path, real) in wanted {
        let access = |below: &str| {
            intersection(evaluator.granted(&path.join(below)), evaluator.undenied(&real.join(below)))
        };
        layout.add(&path, access(""), access(if real.is_dir() { UNNAMED_CHILD } else { "" }));
    }
    let is_stranded = |(path, _): &(&PathBuf, &Mount)| {
        !path.exists()
            && matches!(layout.mount_above(path), Some((_, Mount::Bind(_, Access { write: false, .. }))))
    };
    for path in layout.mounts.iter().filter(is_stranded).map(|(path, _)| path.clone()).collect::<Vec<_>>() {
        layout.mounts.remove(&path);
        layout.refused.push((path, "there is no directory to cover; make it, and export again"));
    }
    if layout.mounts.len() > MAX_MOUNTS {
        return Err(ExportError::TooManyMounts { limit: MAX_MOUNTS });
    }
    Ok(layout)
}

/// Returns the policy with more denies. A deny on a link also covers its target. A directory that cannot be
/// listed could hold any match, so it is hidden whole.
fn with_denied_link_targets(
    policy: &Policy,
    places: &Places,
    named: &[(&PathBuf, PathBuf)],
    unreadable: &[PathBuf],
) -> Policy {
    let evaluator = AccessEvaluator(Evaluator::new(policy, places.clone()));
    let mut whole = policy.clone();
    let links: Vec<_> = named
        .iter()
        .filter(|(path, real)| *path != real)
        .map(|(path, real)| (evaluator.undenied(path), real))
        .collect();
    let targets = |is_free: fn(&Access) -> bool| {
        links.iter().filter(move |(access, _)| !is_free(access)).map(|(_, real)| absolute_pattern(real, &[]))
    };
    let hidden =
        targets(|access| access.read).chain(unreadable.iter().map(|path| absolute_pattern(path, &[])));
    let denies = [
        (FileAction::Read, hidden.collect()),
        (FileAction::Write, targets(|access| access.write).collect()),
        (FileAction::Exec, targets(|access| access.exec).collect()),
    ];
    whole.rules.extend(
        denies.into_iter().filter_map(|(action, list)| Some(file_deny(action, list, policy.rules.first()?))),
    );
    whole
}

fn intersection(one: Access, other: Access) -> Access {
    Access { read: one.read && other.read, write: one.write && other.write, exec: one.exec && other.exec }
}

/// Whether `path` is `/dev`, or a device that a runtime makes by itself.
fn is_usual_device(path: &Path) -> bool {
    ["", "null", "zero", "full", "random", "urandom", "tty", "pts", "ptmx"]
        .iter()
        .any(|name| Path::new("/dev").join(name) == path)
}

impl Layout {
    /// Returns the nearest mount above `path`, and its mount point.
    pub fn mount_above<'a>(&self, path: &'a Path) -> Option<(&'a Path, Mount)> {
        path.ancestors().skip(1).find_map(|above| Some((above, self.mounts.get(above)?.clone())))
    }

    /// Adds a mount at `path`, unless the mount above already gives the right access. `itself` is the access
    /// to the path, and `within` the access to a child that no rule names.
    fn add(&mut self, path: &Path, itself: Access, within: Access) {
        let above = self.mount_above(path);
        let inherited =
            if let Some((_, Mount::Bind(_, access))) = &above { *access } else { Access::default() };
        // Inside a bind, a link shows as itself, and its target is judged on its own.
        let shows_as_link = inherited.read && path.is_symlink();
        if shows_as_link
            || (within == inherited && itself.write == inherited.write && !self.mounts.contains_key(path))
        {
            return;
        }
        let mount = match path.canonicalize() {
            Ok(real) if within.read => Mount::Bind(real, within),
            _ if self.mounts.contains_key(path) => return,
            _ => Mount::Mask { is_directory: path.is_dir() },
        };
        self.mounts.insert(path.to_owned(), mount);
        // A mount point cannot be renamed, so each writable directory on the way is made a mount point too.
        if let Some((top, _)) = above.filter(|_| inherited.write) {
            for between in path.ancestors().skip(1).take_while(|between| *between != top) {
                if let Ok(real) = between.canonicalize() {
                    self.mounts.insert(between.to_owned(), Mount::Bind(real, inherited));
                }
            }
        }
    }
}
