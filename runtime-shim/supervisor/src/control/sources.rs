//! Tells whether a file of the policy could be the sandbox's work.
//!
//! The broker keeps the sandbox from the names that the launch read. A file that the policy has named since has no such guard.

use std::path::Path;

use aee_layout::View;
use aee_plan::Access;

pub struct Sources {
    /// Otherwise only a mount holds each file, and that comes off when an editor saves by rename.
    pub are_brokered: bool,
    /// What the sandbox writes in the workspace goes to a layer, and a reload reads the host's files.
    pub is_layered: bool,
}

impl Sources {
    pub fn could_be_the_sandboxs(&self, file: &Path, view: &View) -> bool {
        let found = aee_layout::resolve(file);
        let is_open = |path: &Path| {
            view.access(path).has(Access::WRITE)
                && !(self.is_layered && path.starts_with(&view.places.workspace))
        };
        let mut names = found.links.iter().map(|link| &link.at).chain([&found.path]);
        names.any(|name| name.ancestors().take(if self.are_brokered { 1 } else { 2 }).any(is_open))
    }
}
