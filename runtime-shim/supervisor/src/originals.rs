//! Without namespaces, a protected file that changes is put back. This part says so, and knows when to give up.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use aee_layout::{Finding, Originals, View};

use crate::audit::{Action, Audit, Decision};
use crate::inotify::Inotify;
use crate::notice::Notices;

/// Each time leaves a file aside, and a moment in which the change could be used.
const MAX_RESTORES: usize = 100;

#[derive(Default)]
pub struct Keeper {
    originals: Originals,
    restores: HashMap<PathBuf, usize>,
    notices: Notices,
    /// Why the sandbox must end.
    pub fatal: Option<String>,
}

impl Keeper {
    pub fn new(originals: Originals, inotify: &mut Inotify) -> Self {
        let keeper = Self { originals, ..Self::default() };
        keeper.watch("/".as_ref(), inotify);
        keeper
    }

    fn watch(&self, top: &Path, inotify: &mut Inotify) {
        let mut last_parent = None;
        for path in self.originals.paths(top) {
            if last_parent.replace(path.parent()) != Some(path.parent()) {
                path.ancestors()
                    .skip(1)
                    .find(|above| above.exists())
                    .into_iter()
                    .for_each(|above| inotify.watch(above));
            }
            inotify.watch_closely(path);
        }
    }

    /// Looks at `top` and all under it. Returns the paths that were put back.
    pub fn check(
        &mut self,
        top: &Path,
        view: &View,
        audit: &Audit,
        inotify: Option<&mut Inotify>,
    ) -> Vec<PathBuf> {
        let is_last = inotify.is_none();
        // What is put back is new and has no watch yet. Its own creation is the event that leads here again.
        inotify.into_iter().for_each(|inotify| self.watch(top, inotify));
        let mut restored = Vec::new();
        for Finding { path, origin, outcome } in self.originals.restore(top, view, is_last) {
            let spelt = view.places.spell(&path);
            let (request, message) = match outcome {
                Some(outcome) => {
                    let advice = view.exception(&origin, "write", &path);
                    (
                        format!("write {spelt}"),
                        format!("denied write {spelt} by {origin}: {outcome}; {advice}"),
                    )
                }
                None if self.fatal.is_some() => continue,
                None => {
                    let message = format!(
                        "{spelt} appeared, and without namespaces it cannot be hidden as {origin} asks"
                    );
                    (format!("read {spelt}"), self.fatal.insert(message).clone())
                }
            };
            audit.file(
                &Decision { action: Action::Denied, request, rule: Some(&origin), message: &message },
                3,
                &path,
            );
            if self.fatal.as_ref() != Some(&message) {
                self.notices.say(message);
            }
            restored.extend(self.originals.paths(&path).map(Path::to_owned));
            let kept = self.originals.paths(&path).next().and(Some(path.as_path())).or(path.parent());
            let times = self.restores.entry(kept.unwrap_or(&path).to_owned()).or_default();
            *times += 1;
            if *times == MAX_RESTORES {
                self.fatal
                    .get_or_insert(format!("{spelt} was changed {MAX_RESTORES} times against {origin}"));
            }
        }
        restored
    }
}
