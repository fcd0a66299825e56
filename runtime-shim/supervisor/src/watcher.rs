//! Watches the host's side of the sandbox's files.
//!
//! Two things need it: a protected path that did not exist at launch, which is moved aside when
//! it appears, and a covered file that the host replaces, which init must cover again.
//! Without namespaces nothing is covered, and the keeper puts back what changes.

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aee_confine::{Order, Step, What};
use aee_layers::Layered;
use aee_layout::{Breach, Guard, Originals, Submodules, View, in_git_directory};
use rustix::fs::inotify::ReadFlags;

use crate::audit::{Action, Audit, Decision};
use crate::inotify::Inotify;
use crate::notice::{Notices, say};
use crate::originals::Keeper;

const MAX_REMEMBERED: usize = 1000;
/// How often everything is looked at when inotify cannot be had.
const SWEEP_EVERY: Duration = Duration::from_millis(250);

pub struct Watcher<'a> {
    guard: Guard,
    steps: &'a [Step],
    view: &'a View,
    audit: &'a Audit,
    notices: Notices,
    inotify: Inotify,
    last_sweep: Instant,
    /// Where files were moved aside from, up to a bound.
    moved: BTreeSet<PathBuf>,
    layered: Option<&'a Layered>,
    keeper: Keeper,
}

impl<'a> Watcher<'a> {
    pub fn new(
        guard: Guard,
        steps: &'a [Step],
        view: &'a View,
        audit: &'a Audit,
        layered: Option<&'a Layered>,
    ) -> Self {
        let (notices, inotify, moved, keeper) = Default::default();
        Self {
            guard,
            steps,
            view,
            audit,
            notices,
            inotify,
            last_sweep: Instant::now(),
            moved,
            layered,
            keeper,
        }
    }

    pub fn begin(&mut self) {
        let mut directories = self.above_covers(0..self.steps.len());
        directories.extend(self.guard.directories().map(Path::to_owned));
        directories.iter().for_each(|directory| self.inotify.watch(directory));
    }

    /// For a sandbox without namespaces.
    pub fn keep(&mut self, originals: Originals) {
        (self.steps, self.keeper) = (&[], Keeper::new(originals, &mut self.inotify));
    }

    /// Why the sandbox must end, or had to.
    pub fn fatal(&self) -> Option<&str> {
        self.keeper.fatal.as_deref()
    }

    fn put_back(&mut self, top: &Path, goes_on: bool) {
        let restored = self.keeper.check(top, self.view, self.audit, goes_on.then_some(&mut self.inotify));
        restored.into_iter().for_each(|path| self.guard.accept(path));
    }

    /// The host's directories in which a rename would take one of these steps' mounts away.
    fn above_covers(&self, steps: Range<usize>) -> BTreeSet<PathBuf> {
        let covers = self
            .steps
            .get(steps)
            .unwrap_or_default()
            .iter()
            .filter(|step| !step.create && step.what != What::Unchanged);
        let shown =
            |above: &&Path| self.view.access(above) != aee_plan::Access::NONE && !above.starts_with("/proc");
        let directories = aee_layout::directories_above(covers.map(|step| step.path.as_path()));
        directories.into_iter().filter(shown).map(Path::to_owned).collect()
    }

    pub fn interest(&self) -> (Option<BorrowedFd<'_>>, Option<Duration>) {
        (self.inotify.fd.as_ref().map(AsFd::as_fd), self.inotify.incomplete.then_some(SWEEP_EVERY))
    }

    /// Deals with what has happened. Returns an order if mounts may have come off.
    pub fn pump(&mut self) -> Option<Order> {
        let mut everything = self.inotify.incomplete && self.last_sweep.elapsed() >= SWEEP_EVERY;
        let (mut touched, mut replaced_directory) = (None::<Range<usize>>, false);
        for (directory, name, kind) in self.inotify.events() {
            let Some(directory) = directory else {
                everything = true;
                continue;
            };
            let (path, is_directory) = (directory.join(&name), kind.contains(ReadFlags::ISDIR));
            self.put_back(&path, true);
            if kind.intersects(ReadFlags::ATTRIB | ReadFlags::CLOSE_WRITE) {
                continue;
            }
            if kind.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
                self.guard.removed(&path, is_directory);
                // Git writes NAME.lock and renames it. One that is deleted instead was refused.
                let refused = kind.contains(ReadFlags::DELETE)
                    && in_git_directory(&path)
                    && path.extension() == Some("lock".as_ref());
                if let Some(denial) =
                    refused.then(|| self.view.write_denial(&path.with_extension(""))).flatten()
                {
                    self.notices.say(format!("git could not save its settings, so run that command outside if they matter: {denial}"));
                }
                continue;
            }
            let breaches =
                self.guard.changed(&directory, name.as_os_str(), &mut |new| self.inotify.watch(new));
            self.undo(breaches);
            let start = self.steps.partition_point(|step| step.path < path);
            let end = self.steps.partition_point(|step| step.path < path || step.path.starts_with(&path));
            if start < end && !kind.contains(ReadFlags::MODIFY) {
                touched = Some(touched.map_or(start..end, |all| all.start.min(start)..all.end.max(end)));
                replaced_directory |= is_directory;
            }
        }
        if everything {
            self.put_back("/".as_ref(), true);
            let breaches = self.guard.sweep(false);
            self.undo(breaches);
            (touched, self.last_sweep) = (Some(0..self.steps.len()), Instant::now());
        }
        let steps = touched.filter(|steps| !steps.is_empty())?;
        if replaced_directory {
            self.above_covers(steps.clone()).iter().for_each(|directory| self.inotify.watch(directory));
        }
        Some(Order::Restore { steps, replaced_directory })
    }

    /// Logs the gap: between the host's save and now, this step did not hold.
    pub fn restored(&self, index: usize) {
        let Some((step, origin)) =
            self.steps.get(index).and_then(|step| Some((step, self.view.cause(&step.path)?)))
        else {
            return;
        };
        let path = self.view.places.spell(&step.path);
        let (action, state) =
            if matches!(step.what, What::Host { .. }) { ("write", "read-only") } else { ("read", "masked") };
        let message = format!(
            "{path} was replaced or created, and is {state} again by {}; for a moment it was not",
            origin.rule
        );
        let decision = Decision {
            action: Action::Observed,
            request: format!("{action} {path}"),
            rule: Some(origin),
            message: &message,
        };
        self.audit.file(&decision, 3, &step.path);
        self.notices.say(message);
    }

    /// Call when nothing inside is left running.
    pub fn last_look(&mut self) {
        if self.inotify.fd.is_some() {
            self.pump();
        }
        self.inotify.unwatch_all();
        self.put_back("/".as_ref(), false);
        let breaches = self.guard.sweep(true);
        self.undo(breaches);
        self.move_strays();
        self.view.git_aftermath(&self.moved).iter().for_each(say);
        let unseen = self.guard.unseen.iter().map(PathBuf::as_path);
        for path in unseen.chain(aee_layout::first_unseen()) {
            let path = self.view.places.spell(path);
            say(format!(
                "{path} could NOT be looked at, so check it for protected files before anything runs there"
            ));
        }
        for path in &self.guard.elsewhere {
            self.notices.say(format!(
                "{}, of another checkout, gained a command that git would run on continuing; unless you gave it, review it first",
                self.view.places.spell(path)
            ));
        }
        let left = &self.guard.left;
        if !left.is_empty() {
            let named: Vec<_> = left.iter().take(3).map(|path| self.view.places.spell(path)).collect();
            let more = if left.len() > named.len() {
                format!(" and {} more", left.len() - named.len())
            } else {
                String::new()
            };
            say(format!(
                "new directories came with settings for other programs; review them before you open those directories: {}{more}",
                named.join(", ")
            ));
        }
    }

    /// The same for init's copy, when the supervisor has died. A record from here would not fit the log's chain.
    pub fn last_look_as_init(&mut self) {
        (self.audit, self.inotify) = (Box::leak(Box::new(Audit::new(None, &[]))), Inotify::default());
        self.last_look();
    }

    fn move_strays(&self) {
        let Submodules { found, unreadable, .. } = self.guard.strays();
        let found = found.into_iter().map(|path| {
            (path, "was added as a submodule where no rule protects it, and git would obey its configuration")
        });
        let unreadable = unreadable.into_iter().map(|path| {
            (path, "is not as git writes an index, and could hide a submodule; `git reset` makes a new one")
        });
        let moves = found.chain(unreadable).map(|(path, why)| {
            let moved = self.view.state.move_aside(&path).map_or_else(
                |error| format!("it could NOT be moved aside ({error}), so check it before you run git"),
                |to| format!("it is now at {}", to.display()),
            );
            format!("{} {why}; {moved}", self.view.places.spell(&path))
        });
        Vec::from_iter(moves).into_iter().for_each(|message| self.notices.say(message));
    }

    fn undo(&mut self, breaches: Vec<Breach>) {
        // Everything is moved before anything is said: saying can wait on a full pipe.
        let stays = |path: &Path| self.layered.and_then(|layered| layered.has(path)).is_some();
        let move_aside = |path: &Path| (!stays(path)).then(|| self.view.state.move_aside(path)).transpose();
        let moves: Vec<_> = breaches.iter().map(|breach| (breach, move_aside(&breach.path))).collect();
        for (Breach { path, origin, advice }, moved) in moves {
            let outcome = match moved {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                Err(error) => {
                    format!("it could NOT be moved aside ({error}), so check it before anything runs it")
                }
                Ok(None) => {
                    self.guard.accept(path.clone());
                    if self.layered.and_then(|layered| layered.has(path)) != Some(true) {
                        continue;
                    }
                    "it is in the layer only, and `apply` refuses it".to_owned()
                }
                Ok(Some(to)) => {
                    let outcome = format!("moved aside to {}", to.display());
                    self.guard.accept(to);
                    self.moved.extend((self.moved.len() < MAX_REMEMBERED).then(|| path.clone()));
                    outcome
                }
            };
            let request = format!("write {}", self.view.places.spell(path));
            let advice = advice.map_or_else(|| self.view.exception(origin, "write", path), str::to_owned);
            let message = format!("denied {request} by {origin}: {outcome}; {advice}");
            self.audit.file(
                &Decision { action: Action::Denied, request, rule: Some(origin), message: &message },
                1,
                path,
            );
            self.notices.say(message);
        }
    }
}
