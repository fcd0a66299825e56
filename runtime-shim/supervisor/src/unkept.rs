//! Names the files that a command left in its private home or above the workspace, which vanish with the
//! sandbox.
//!
//! Dotfiles are passed over, since every tool keeps its state in them. So is what lies directly in `/tmp`.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_files::Places;

const MAX_NAMED: usize = 8;

/// Returns the private directories to search at the end, by their paths in the sandbox.
pub fn directories(steps: &[MountStep], places: &Places) -> Vec<PathBuf> {
    let private = steps.iter().filter(|step| matches!(step.what, MountKind::Private { kept_at: None, .. }));
    let home = aee_files::resolve(&places.home).path;
    let of_step = |step: &MountStep| {
        if step.path == home {
            return Some(home.clone());
        }
        let first = places.workspace.strip_prefix(&step.path).ok()?.parent()?.iter().next()?;
        Some(step.path.join(first))
    };
    private.filter_map(of_step).collect()
}

/// The directories to search, each held open so that it can be read after the sandbox has ended.
#[derive(Default)]
pub struct Unkept {
    pub directories: Vec<(PathBuf, OwnedFd)>,
}

impl Unkept {
    /// Returns a notice that names the files which will be lost, if there are any. Call it when nothing
    /// inside is left running.
    pub fn notice(&self, steps: &[MountStep], places: &Places) -> Option<String> {
        let mut found = BTreeSet::new();
        for (path, directory) in &self.directories {
            let held = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
            collect(&held, path, steps, &mut found);
        }
        let first = found.first()?;
        let named: Vec<_> = found.iter().take(MAX_NAMED).map(|path| places.spell(path)).collect();
        let more = match found.len() - named.len() {
            0 => String::new(),
            count => format!(" and {count} more"),
        };
        Some(format!(
            "not kept, being in a directory of the sandbox's own: {}{more}; to keep such a file, write it in the workspace, \
             or create it first and add: allow write {}",
            named.join(", "),
            places.spell(first)
        ))
    }
}

/// Adds the command's files under `held` to `found`, and skips mount points. The sandbox knew `held` as
/// `path`.
fn collect(held: &Path, path: &Path, steps: &[MountStep], found: &mut BTreeSet<PathBuf>) {
    for entry in std::fs::read_dir(held).into_iter().flatten().flatten() {
        let Ok(kind) = entry.file_type() else { continue };
        let path = path.join(entry.file_name());
        let is_dotfile = entry.file_name().as_encoded_bytes().starts_with(b".");
        let later = steps.iter().skip(steps.partition_point(|step| step.path < path));
        let mut beneath = later.take_while(|step| step.path.starts_with(&path));
        // A file that the shim supplies does not make a tool's state worth naming.
        match beneath.find(|step| !(is_dotfile && matches!(step.what, MountKind::File(_)))) {
            Some(step) if step.path != path && kind.is_dir() => collect(&entry.path(), &path, steps, found),
            Some(_) => {}
            None if is_dotfile => {}
            None if kind.is_file() || kind.is_dir() && has_entries(&entry.path()) => drop(found.insert(path)),
            None => {}
        }
    }
}

fn has_entries(directory: &Path) -> bool {
    std::fs::read_dir(directory).map_or(true, |mut entries| entries.next().is_some())
}
