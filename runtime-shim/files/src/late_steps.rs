//! Adds a step to a finished layout, for what the shim can choose only once it knows the sandbox's view.

use std::path::Path;

use aee_confine::{MountKind, MountStep};
use aee_plan::Access;

/// Puts a file or a socket of the shim's at `path`, which has no link in it. Returns false, and changes nothing,
/// unless that place is empty and in a directory that this run has to itself.
pub fn supply_late(steps: &mut Vec<MountStep>, path: &Path, what: MountKind) -> bool {
    let above = steps.iter().rfind(|step| path.starts_with(&step.path) && step.what != MountKind::Directory);
    let is_own = above.is_some_and(|step| {
        matches!(step.what, MountKind::Private { kept_at: None, .. } | MountKind::Skeleton { .. })
    });
    if !is_own || steps.iter().any(|step| step.path.starts_with(path)) {
        return false;
    }
    let grant = if let MountKind::Socket(_) = what { Access::SOCKET } else { Access::READ };
    let at = steps.partition_point(|step| step.path.as_path() < path);
    steps.insert(at, MountStep { path: path.to_owned(), what, grant, create: true });
    true
}
