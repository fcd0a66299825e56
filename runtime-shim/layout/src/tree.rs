//! Turns marks into mount steps: one wherever a path's rights differ from its parent's.
//!
//! Landlock rights only add up on the way down, so each right that a parent has and
//! its child must not is taken away by a mount: read-only, no-exec, or a mask.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_confine::{Step, What};
use aee_plan::{Access, Effect, FileRule, Origin};
use rustix::fs::FileType;

use crate::path_tree::PathTree;
use crate::patterns::RuleId;
use crate::walk::{Change, Mark, Route};

/// Everything that happens at one path.
#[derive(Default)]
pub struct Events {
    /// `None` if the host has nothing there.
    pub kind: Option<FileType>,
    pub grants: Vec<RuleId>,
    /// Of denies, and of the exceptions of allows.
    pub restrictions: Vec<Mark>,
    /// `private`, or `cache` with where it is kept.
    pub own: Option<Option<PathBuf>>,
    /// A link or directory to supply if the host's is not visible, or a file to put in its place.
    pub supply: Option<What>,
    /// The file stands in for the host's, so it is supplied only where that is readable.
    pub stand_in: bool,
    /// A link that a deny went through.
    pub pin: bool,
}

/// What the sandbox may do with the host's files, at each path where that changes.
#[derive(Clone, Default)]
pub struct Rights(PathTree<Option<(PathBuf, Access)>>);

impl Rights {
    /// `real` has no link in it.
    pub fn at(&self, real: &Path) -> Access {
        self.0.nearest(real).map_or(Access::NONE, |(_, access)| *access)
    }

    pub fn set(&mut self, real: &Path, access: Access) {
        self.0.insert(real, (real.to_owned(), access));
    }

    /// Each path under `directory` where the rights change.
    pub fn below(&self, directory: &Path) -> impl Iterator<Item = &(PathBuf, Access)> {
        self.0.below(directory).flatten()
    }

    /// The entries of `directory` that lead to one of those.
    pub fn ways_down(&self, directory: &Path) -> impl Iterator<Item = PathBuf> {
        self.0.names_in(directory).map(move |name| directory.join(name))
    }
}

#[derive(Default)]
pub struct Layout {
    pub steps: Vec<Step>,
    pub pins: BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    pub access: Rights,
    /// For each path where a mount takes a right away, a rule that asks for it.
    pub causes: BTreeMap<PathBuf, Origin>,
    /// Each path where a deny or an exception begins.
    pub narrowed: Vec<(PathBuf, RuleId)>,
    /// The directories where nothing but a read-only mount forbids writing.
    pub only_read_only: Vec<PathBuf>,
}

#[derive(Clone, Copy, PartialEq)]
enum View {
    /// A directory of ours, where only later steps exist.
    Own,
    Host {
        read_only: bool,
        no_exec: bool,
    },
    /// The mask of this step.
    Masked(usize),
}

#[derive(Clone)]
struct Frame<'a> {
    path: &'a Path,
    allows: Vec<RuleId>,
    excepted: Vec<RuleId>,
    denies: Vec<(RuleId, Route)>,
    view: View,
    /// The Landlock rights so far.
    rights: Access,
    /// The mount that this path is in, if that is a writable one of the host's.
    writable_mount: Option<&'a Path>,
}

pub struct Builder<'a> {
    pub rules: &'a [FileRule],
    pub landlock_abi: u32,
    pub layout: Layout,
}

impl Builder<'_> {
    pub fn build(mut self, events: &BTreeMap<PathBuf, Events>) -> Layout {
        // With no Landlock, everything that a mount permits is permitted.
        let rights = match self.landlock_abi {
            0 => Access::FILE | Access::SOCKET,
            abi if abi < aee_confine::SOCKET_ABI => Access::SOCKET,
            _ => Access::NONE,
        };
        let (allows, excepted, denies) = Default::default();
        let outside = Frame {
            path: Path::new("/"),
            allows,
            excepted,
            denies,
            view: View::Own,
            rights,
            writable_mount: None,
        };
        let mut stack: Vec<Frame<'_>> = Vec::new();
        // Paths sort by component, so this is a depth-first walk.
        for (path, events) in events {
            while stack.pop_if(|above| !path.starts_with(above.path)).is_some() {}
            let mut frame = Frame { path, ..stack.last().unwrap_or(&outside).clone() };
            self.visit(&mut frame, events);
            stack.push(frame);
        }
        self.layout
    }

    fn visit(&mut self, frame: &mut Frame<'_>, events: &Events) {
        let (path, view_above, mount_above) = (frame.path, frame.view, frame.writable_mount);
        let allowed_above = frame.allows.clone();
        let denied = self.apply_rules(frame, events);
        let access = self.sum(frame.allows.iter().copied()) - denied;
        self.layout.access.set(path, access);

        let begins = events
            .restrictions
            .iter()
            .filter(|mark| matches!(mark.change, Change::Enter | Change::Unreadable));
        self.layout.narrowed.extend(begins.map(|mark| (path.to_owned(), mark.rule)));
        let opened = events.restrictions.iter().any(|mark| mark.change == Change::Open);
        let chosen = self.choose(frame, events, access, denied);
        let covers = chosen.as_ref().is_some_and(|(what, _)| *what != What::Unchanged);
        let restricted = events.pin
            || opened
            || (events.kind == Some(FileType::Symlink) && !events.restrictions.is_empty());
        if let Some(mount) = mount_above.filter(|_| events.kind.is_some() && (covers || restricted)) {
            let names = path.ancestors().skip(covers.into()).take_while(|above| *above != mount);
            // What is above a pin is pinned already.
            let is_new = |name: &&Path| self.layout.pins.get(mount).is_none_or(|pins| !pins.contains(*name));
            let pins: Vec<_> = names.take_while(is_new).map(Path::to_owned).collect();
            if !pins.is_empty() {
                self.layout.pins.entry(mount.to_owned()).or_default().extend(pins);
            }
        }
        let Some((what, grant)) = chosen else { return };
        if let View::Masked(mask) = view_above
            && let Some(step) = self.layout.steps.get_mut(mask)
        {
            step.what = What::Frame { listable: false };
        }
        let index = self.layout.steps.len();
        frame.view = match what {
            What::Unchanged | What::Directory | What::Link(_) => frame.view,
            What::Host { read_only, no_exec, .. } => View::Host { read_only, no_exec },
            What::Processes { read_only } => View::Host { read_only, no_exec: true },
            What::Mask => View::Masked(index),
            What::Own { .. } | What::Elsewhere(_) | What::Frame { .. } | What::Terminals | What::File(_) => {
                View::Own
            }
        };
        if covers {
            frame.writable_mount = matches!(what, What::Host { read_only: false, .. }).then_some(path);
            let took = |rule: &RuleId| {
                frame.denies.iter().any(|(deny, _)| deny == rule) || allowed_above.contains(rule)
            };
            let cause = events
                .restrictions
                .iter()
                .map(|mark| mark.rule)
                .filter(took)
                .min_by_key(|rule| !self.sum([*rule]).has(Access::READ));
            let origin = cause.and_then(|rule| self.rules.get(rule)).map(|rule| rule.origin.clone());
            self.layout.causes.extend(origin.map(|origin| (path.to_owned(), origin)));
        }
        if matches!(what, What::Host { read_only: true, .. })
            && events.kind == Some(FileType::Directory)
            && frame.rights.has(Access::WRITE)
        {
            self.layout.only_read_only.push(path.to_owned());
        }
        frame.rights = frame.rights | grant;
        self.layout.steps.push(Step {
            path: path.to_owned(),
            what,
            grant,
            create: !matches!(view_above, View::Host { .. }),
        });
    }

    /// Returns what is denied here.
    fn apply_rules(&self, frame: &mut Frame<'_>, events: &Events) -> Access {
        if events.own.is_some() {
            frame.allows.clear();
        }
        frame.allows.extend(&events.grants);
        // No grant of a directory reaches the host's devices or terminals.
        if frame.path.as_os_str() == "/dev" {
            frame.allows.clear();
        }
        for mark in &events.restrictions {
            if self.rules.get(mark.rule).is_some_and(|rule| rule.effect == Effect::Allow) {
                frame.excepted.push(mark.rule);
                continue;
            }
            frame.denies.retain(|(rule, route)| *rule != mark.rule || !route.same(&mark.route));
            if matches!(mark.change, Change::Enter | Change::Unreadable) {
                frame.denies.push((mark.rule, mark.route.clone()));
            }
        }
        frame.allows.retain(|rule| !frame.excepted.contains(rule));
        self.sum(frame.denies.iter().map(|(rule, _)| *rule))
    }

    /// What to put at the frame's path, and the Landlock rights to add there.
    fn choose(
        &self,
        frame: &Frame<'_>,
        events: &Events,
        access: Access,
        denied: Access,
    ) -> Option<(What, Access)> {
        let (path, on_host) = (frame.path, matches!(frame.view, View::Host { .. }));
        let is_socket = events.kind == Some(FileType::Socket);
        let readable = access.has(Access::READ);
        let visible = if is_socket {
            access.has(Access::SOCKET) || (readable && on_host && !frame.rights.has(Access::SOCKET))
        } else if events.kind == Some(FileType::Fifo)
            && events.grants.is_empty()
            && frame.rights.has(Access::WRITE)
        {
            // A read-only mount would not stop a write to it. One that a rule names is left to be read.
            access.has(Access::WRITE)
        } else {
            readable
        };
        let grant = if is_socket { access & Access::SOCKET } else { access & Access::FILE };

        match &events.supply {
            Some(file @ What::File(_))
                if if events.stand_in { readable } else { !denied.has(Access::READ) } =>
            {
                return Some((file.clone(), Access::READ));
            }
            Some(link @ What::Link(_)) if !on_host && !denied.has(Access::READ) => {
                return Some((link.clone(), Access::NONE));
            }
            _ => {}
        }
        if let Some(kept_at) = events.own.as_ref().filter(|_| !visible) {
            let no_exec = frame
                .denies
                .iter()
                .any(|(rule, _)| self.sum([*rule]) & (Access::READ | Access::EXEC) == Access::EXEC);
            let grant = if no_exec { Access::FILE - Access::EXEC } else { Access::FILE };
            return Some((What::Own { kept_at: kept_at.clone(), no_exec }, grant));
        }
        if events.kind == Some(FileType::Symlink) {
            return None;
        }
        if path.as_os_str() == "/dev" || (!visible && path.parent().is_none()) {
            return Some((What::Frame { listable: true }, Access::NONE));
        }
        if !visible {
            let supplied = events.supply.clone().filter(|what| *what == What::Directory);
            return if on_host { Some(What::Mask) } else { supplied }.map(|what| (what, Access::NONE));
        }
        let kind = events.kind?;
        let read_only = !access.has(Access::WRITE);
        if path.as_os_str() == "/proc" {
            return Some((What::Processes { read_only }, grant - Access::EXEC));
        }
        if path.as_os_str() == "/dev/pts" {
            return Some((What::Terminals, grant));
        }
        // A read-only mount stops `chmod` on a device or socket, but not its use.
        let device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
        let devices = device || (path.starts_with("/dev") && !path.starts_with("/dev/shm"));
        let no_exec = !access.has(Access::EXEC) && frame.rights.has(Access::EXEC);
        let same = match frame.view {
            View::Host { read_only: above, no_exec: none_above } => {
                !device
                    && (is_socket
                        || (above == read_only
                            && if access.has(Access::EXEC) { !none_above } else { none_above || !no_exec }))
            }
            _ => false,
        };
        match same {
            true => (!frame.rights.has(grant)).then_some((What::Unchanged, grant)),
            false => {
                Some((What::Host { read_only: read_only || device || is_socket, no_exec, devices }, grant))
            }
        }
    }

    fn sum(&self, rules: impl IntoIterator<Item = RuleId>) -> Access {
        rules
            .into_iter()
            .filter_map(|rule| self.rules.get(rule))
            .fold(Access::NONE, |all, rule| all | rule.access)
    }
}
