//! Finds the programs that the shim runs outside the sandbox, where no sandbox could have put them.

use std::path::{Path, PathBuf};

use aee_plan::Access;
use rustix::fs::Access as Mode;

use crate::links::try_resolve;
use crate::view::View;

const SYSTEM_DIRECTORIES: [&str; 5] = ["/bin", "/etc", "/nix", "/run/current-system", "/usr"];

/// Returns the first program called `name` on the caller's `PATH` that a sandbox could not have planted. It
/// passes over one if `is_within_reach` holds for its file, or for a link on the way to that.
pub fn find_outside(name: &str, is_within_reach: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let is_safe = |program: &PathBuf| {
        let Ok(found) = try_resolve(program) else { return false };
        !found.links.iter().map(|link| &link.at).chain([&found.path]).any(|name| is_within_reach(name))
    };
    std::env::split_paths(&std::env::var_os("PATH")?)
        .filter(|directory| directory.is_absolute())
        .map(|directory| directory.join(name))
        .filter(|program| program.is_file() && rustix::fs::access(program, Mode::EXEC_OK).is_ok())
        .find(is_safe)
}

/// Is as [`find_outside`], for a caller that does not know what sandboxes may write. It takes the system's own
/// program if there is one, and otherwise any that is outside `workspace`.
pub fn find_installed(name: &str, workspace: &Path) -> Option<PathBuf> {
    let is_the_systems = |path: &Path| SYSTEM_DIRECTORIES.iter().any(|directory| path.starts_with(directory));
    find_outside(name, |path| path.starts_with(workspace) || !is_the_systems(path))
        .or_else(|| find_outside(name, |path| path.starts_with(workspace)))
}

impl View {
    /// Whether this sandbox could change the host's file at `real`. The workspace always counts, since an
    /// earlier sandbox may have written it.
    pub fn could_plant(&self, real: &Path) -> bool {
        // A wide grant, such as of `/`, does not let an ordinary user change the system's programs.
        let user_may = || real.ancestors().any(|path| rustix::fs::access(path, Mode::WRITE_OK).is_ok());
        real.starts_with(&self.places.workspace) || (self.access(real).contains(Access::WRITE) && user_may())
    }
}
