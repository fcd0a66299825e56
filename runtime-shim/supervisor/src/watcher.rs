//! Watches the host's side of the sandbox's files.
//!
//! Two things need it: a protected path that did not exist at launch, which is moved aside when
//! it appears, and a covered file that the host replaces, which init must cover again.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aee_confine::{Order, Step, What};
use aee_layout::{Breach, Guard, View, in_git_directory};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::audit::{Action, Audit, Decision};
use crate::notice::{Notices, say};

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
}

#[derive(Default)]
struct Inotify {
    fd: Option<OwnedFd>,
    directories: HashMap<i32, PathBuf>,
    /// A watch was refused, so events alone are not enough.
    incomplete: bool,
}

impl Inotify {
    fn watch(&mut self, directory: &Path) {
        if self.fd.is_none() {
            self.fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let names = WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::ONLYDIR
            | WatchFlags::DONT_FOLLOW;
        let contents = if in_git_directory(directory) { WatchFlags::MODIFY } else { WatchFlags::empty() };
        match self.fd.as_ref().map(|fd| inotify::add_watch(fd, directory, names | contents)) {
            Some(Ok(watch)) => drop(self.directories.insert(watch, directory.to_owned())),
            Some(Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS)) => {}
            _ if std::mem::replace(&mut self.incomplete, true) => {}
            _ => say(
                "this user's inotify limits are used up, so protected files are checked four times a second instead of at once",
            ),
        }
    }

    fn unwatch_all(&mut self) {
        // Closing with a watch in place waits for the kernel to free it, which takes longer than a whole launch.
        for (watch, _) in self.directories.drain() {
            let _ = self.fd.as_ref().map(|fd| inotify::remove_watch(fd, watch));
        }
    }

    /// The events that are waiting, up to one buffer: directory, name and kind. The directory is `None` after an overflow.
    fn events(&mut self) -> Vec<(Option<PathBuf>, PathBuf, ReadFlags)> {
        let (mut events, mut buffer) = (Vec::new(), [MaybeUninit::uninit(); 16 << 10]);
        let Some(mut reader) = self.fd.as_ref().map(|fd| inotify::Reader::new(fd, &mut buffer)) else {
            return events;
        };
        while let Ok(event) = reader.next() {
            let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
            match (self.directories.get(&event.wd()), name) {
                _ if event.events().contains(ReadFlags::QUEUE_OVERFLOW) => {
                    events.push((None, PathBuf::new(), event.events()))
                }
                _ if event.events().contains(ReadFlags::IGNORED) => {
                    drop(self.directories.remove(&event.wd()))
                }
                (Some(directory), Some(name)) => events.push((Some(directory.clone()), name, event.events())),
                _ => {}
            }
            if reader.is_buffer_empty() {
                break;
            }
        }
        events
    }
}

impl<'a> Watcher<'a> {
    pub fn new(guard: Guard, steps: &'a [Step], view: &'a View, audit: &'a Audit) -> Self {
        let (notices, inotify) = Default::default();
        let mut watcher = Self { guard, steps, view, audit, notices, inotify, last_sweep: Instant::now() };
        let mut directories = watcher.above_covers(0..steps.len());
        directories.extend(watcher.guard.directories().map(Path::to_owned));
        directories.iter().for_each(|directory| watcher.inotify.watch(directory));
        watcher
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
        let directories: BTreeSet<_> = covers.flat_map(|step| step.path.ancestors().skip(1)).collect();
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
            if kind.intersects(ReadFlags::DELETE | ReadFlags::MOVED_FROM) {
                self.guard.removed(&path, is_directory);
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
            let breaches = self.guard.sweep(false);
            self.undo(breaches);
            (touched, self.last_sweep) = (Some(0..self.steps.len()), Instant::now());
        }
        let steps = touched?;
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
        let breaches = self.guard.sweep(true);
        self.undo(breaches);
        let (notices, submodules) = self.view.git_aftermath(&self.guard);
        notices.iter().for_each(say);
        for gitdir in submodules {
            let spelt = self.view.places.spell(&gitdir);
            let moved = self.view.state.move_aside(&gitdir).map_or_else(
                |_| "check git's index".to_owned(),
                |to| format!("it is now at {}", to.display()),
            );
            self.notices.say(format!("{spelt} was added as a submodule where no rule protects it, and git would obey its configuration; {moved}"));
        }
    }

    fn undo(&mut self, breaches: Vec<Breach>) {
        // Everything is moved before anything is said: saying can wait on a full pipe.
        let moves: Vec<_> =
            breaches.iter().map(|breach| (breach, self.view.state.move_aside(&breach.path))).collect();
        for (Breach { path, origin }, moved) in moves {
            let outcome = match moved {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                Err(error) => {
                    format!("it could NOT be moved aside ({error}), so check it before anything runs it")
                }
                Ok(to) => {
                    let outcome = format!("moved aside to {}", to.display());
                    self.guard.accept(to);
                    outcome
                }
            };
            let request = format!("write {}", self.view.places.spell(path));
            let message =
                format!("denied {request} by {origin}: {outcome}; {}", self.view.exception(origin, path));
            self.audit.file(
                &Decision { action: Action::Denied, request, rule: Some(origin), message: &message },
                1,
                path,
            );
            self.notices.say(message);
        }
    }
}
