//! Describes the sandbox for the record of its launch.

use aee_audit::{Directories, LaunchDetails};
use aee_confine::{MountKind, MountStep};

use super::Run;

pub fn details<'a>(run: Run<'a>, steps: &'a [MountStep]) -> LaunchDetails<'a> {
    let layered = run.layered.iter().flat_map(|layered| layered.directories());
    LaunchDetails {
        traced: run.options.trace,
        copy_on_write: layered.map(|path| path.to_string_lossy()).collect(),
        directories: directories(steps),
    }
}

/// `steps` are sorted by path, so each comes after those above it.
fn directories(steps: &[MountStep]) -> Directories<'_> {
    let mut directories = Directories::default();
    let mut above: Vec<(&MountStep, bool)> = Vec::new();
    for step in steps {
        while above.pop_if(|(outer, _)| !step.path.starts_with(&outer.path)).is_some() {}
        let (list, is_own) = match &step.what {
            MountKind::Private { kept_at: None, .. } => (&mut directories.private, true),
            MountKind::Private { kept_at: Some(_), .. } => (&mut directories.cache, true),
            MountKind::Bind { .. } if above.last().is_some_and(|(_, is_own)| *is_own) => {
                (&mut directories.host, false)
            }
            _ => continue,
        };
        list.push(step.path.to_string_lossy());
        above.push((step, is_own));
    }
    directories
}
