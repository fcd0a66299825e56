//! Tells whether the policy is why a file could not be opened inside.
//!
//! The errno does not say: a file that no rule grants is simply absent there.

use std::path::Path;

use aee_confine::{MountKind, MountStep};
use aee_files::{View, resolve};
use aee_plan::Access;
use rustix::io::Errno;

use crate::wording::{Denial, file_denial};

/// Returns the denial behind `errno`, if the access to the absolute `path` failed because of the policy.
pub fn denial_of_access(
    (view, steps): (&View, &[MountStep]),
    path: &Path,
    access: Access,
    errno: Errno,
) -> Option<Denial> {
    let real = resolve(path).path;
    let mount = steps.iter().rfind(|step| real.starts_with(&step.path) && step.what != MountKind::Directory);
    let is_private = mount.is_some_and(|step| matches!(step.what, MountKind::Private { .. }));
    let is_denied = match errno {
        // A private home stands where the user's is, so a file of theirs that it lacks was meant.
        Errno::NOENT if access != Access::WRITE => {
            real.exists() && (!is_private || real.starts_with(&view.places.home))
        }
        Errno::NOENT | Errno::ACCESS | Errno::PERM | Errno::ROFS => !is_private,
        _ => false,
    };
    let cause = view.cause(&real, access);
    (is_denied && (cause.is_some() || !view.access(&real).contains(access)))
        .then(|| file_denial(view, (&real, access), cause, None, &real))
}
