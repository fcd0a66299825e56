//! Turns the grants into mount steps: one wherever a path's rights differ from its parent's.
//!
//! A rule that covers a whole grant takes its rights away here. One that narrows a grant is left to the
//! broker, unless the host has no seccomp listener to give: then a mount holds it for the files that exist.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_plan::{Access, Effect};
use rustix::fs::FileType;

use crate::patterns::RuleId;
use crate::rights::Rights;
use crate::rules::Rules;

/// Everything that the rules and the shim ask for at one path.
#[derive(Clone, Default)]
pub struct PathNeeds {
    /// The type of the host's file, or `None` if the host has nothing there.
    pub kind: Option<FileType>,
    /// The allows that match this very path.
    pub grants: Vec<RuleId>,
    /// A mount holds the rules here, though the path may lie inside a grant.
    pub is_held_by_mount: bool,
    /// This is `Some(None)` for a `private`, and for a `cache` it holds the directory where that is kept.
    pub private: Option<Option<PathBuf>>,
    /// A link or directory to supply if the host's is not visible, or a file to put in its place.
    pub supply: Option<MountKind>,
    /// The file stands in for the host's, so it is supplied only where that is readable.
    pub stand_in: bool,
    /// The file is supplied in a directory of the sandbox's own, and elsewhere only as a stand-in.
    pub is_offered: bool,
}

/// The mount steps, parents first, and the rights that they add up to.
#[derive(Default)]
pub struct Layout {
    pub steps: Vec<MountStep>,
    pub access: Rights,
    /// At some path only a read-only mount forbids writing. That does not stop a write to a named pipe, so
    /// the broker must.
    pub leans_on_read_only: bool,
}

/// What the innermost mount at a path shows.
#[derive(Clone, Copy, PartialEq)]
enum MountView {
    /// A directory of the sandbox's own, where only later steps exist.
    Private,
    Host {
        read_only: bool,
        no_exec: bool,
    },
    /// The mask that the step with this index mounts.
    Masked(usize),
}

/// The state at one path of the walk, which the paths beneath it inherit.
#[derive(Clone)]
struct PathLevel<'a> {
    path: &'a Path,
    allows: Vec<RuleId>,
    denied: Access,
    view: MountView,
    /// The Landlock rights that the steps at and above this path have granted.
    rights: Access,
}

/// Visits the paths that need something, and makes their steps.
pub struct LayoutBuilder<'a> {
    pub rules: &'a Rules,
    pub landlock_abi: u32,
    pub layout: Layout,
}

impl LayoutBuilder<'_> {
    pub fn build(mut self, needs: &BTreeMap<PathBuf, PathNeeds>) -> Layout {
        // With no Landlock, everything that a mount permits is permitted.
        let rights = match self.landlock_abi {
            0 => Access::FILE | Access::SOCKET,
            abi if abi < aee_confine::SOCKET_ABI => Access::SOCKET,
            _ => Access::empty(),
        };
        let outside = PathLevel {
            path: Path::new("/"),
            allows: Vec::new(),
            denied: Access::empty(),
            view: MountView::Private,
            rights,
        };
        let mut stack: Vec<PathLevel<'_>> = Vec::new();
        // Paths sort by component, so this is a depth-first walk.
        for (path, needs) in needs {
            while stack.pop_if(|above| !path.starts_with(above.path)).is_some() {}
            let mut level = PathLevel { path, ..stack.last().unwrap_or(&outside).clone() };
            self.visit(&mut level, needs);
            stack.push(level);
        }
        self.layout
    }

    fn visit(&mut self, level: &mut PathLevel<'_>, needs: &PathNeeds) {
        let path = level.path;
        let view_above = level.view;
        self.apply_rules(level, needs);
        let access = self.access_of(level.allows.iter().copied()) - level.denied;
        self.layout.access.set(path, access);
        let Some((what, grant)) = self.choose_step(level, needs, access) else { return };
        if let MountView::Masked(mask) = view_above
            && let Some(step) = self.layout.steps.get_mut(mask)
        {
            step.what = MountKind::Skeleton { listable: false };
        }
        let index = self.layout.steps.len();
        level.view = match what {
            MountKind::Unchanged | MountKind::Directory | MountKind::Link(_) => level.view,
            MountKind::Bind { read_only, no_exec, .. } => MountView::Host { read_only, no_exec },
            MountKind::Procfs { read_only } => MountView::Host { read_only, no_exec: true },
            MountKind::Mask => MountView::Masked(index),
            MountKind::Private { .. }
            | MountKind::BindFrom(_)
            | MountKind::Socket(_)
            | MountKind::Skeleton { .. }
            | MountKind::Devpts
            | MountKind::File(_) => MountView::Private,
        };
        self.layout.leans_on_read_only |= matches!(what, MountKind::Bind { read_only: true, .. })
            && needs.kind == Some(FileType::Directory)
            && level.rights.contains(Access::WRITE);
        level.rights |= grant;
        // A cache gets a temporary entry to mount on, so that an offered file is not kept there.
        let has_entry = matches!(view_above, MountView::Host { .. })
            || (needs.is_offered
                && matches!(self.step_above(path), Some(MountKind::Private { kept_at: Some(_), .. })));
        self.layout.steps.push(MountStep { path: path.to_owned(), what, grant, create: !has_entry });
    }

    /// Returns the innermost mount or link that the steps so far have put above `path`.
    fn step_above(&self, path: &Path) -> Option<&MountKind> {
        let above = self.layout.steps.iter().rev().filter(|step| path.starts_with(&step.path));
        above.map(|step| &step.what).find(|what| **what != MountKind::Directory)
    }

    /// Updates the allows and the denied rights of `level`. Inside a grant, narrowing is left to the broker.
    fn apply_rules(&self, level: &mut PathLevel<'_>, needs: &PathNeeds) {
        let position = self.rules.position(level.path);
        let is_excepted = |rule: &RuleId| self.rules.covering(&position).any(|covering| covering.id == *rule);
        if needs.private.is_some() {
            level.allows.clear();
        }
        level.allows.extend(needs.grants.iter().filter(|rule| !is_excepted(rule)));
        // No grant of a directory reaches the host's devices or terminals.
        if level.path.as_os_str() == "/dev" {
            level.allows.clear();
        }
        let is_inside_a_grant = matches!(level.view, MountView::Host { .. })
            && !matches!(level.path.to_str(), Some("/proc" | "/dev/pts"))
            && needs.private.is_none()
            && !matches!(needs.supply, Some(MountKind::File(_)))
            && needs.kind != Some(FileType::Socket);
        if is_inside_a_grant && !needs.is_held_by_mount {
            return;
        }
        level.allows.retain(|rule| !is_excepted(rule));
        let holds = |rule: &&crate::Rule| match needs.is_held_by_mount {
            true => !rule.text.if_harmful,
            false => {
                rule.is_absolute()
                    && !rule.text.origin.involves_labels()
                    && rule.text.instead.is_none()
                    && self.rules.covers_all_beneath(&position, rule)
            }
        };
        let denies = self.rules.covering(&position).filter(|rule| rule.text.effect == Effect::Deny);
        level.denied = self.access_of(denies.filter(holds).map(|rule| rule.id));
    }

    /// Returns what to put at the level's path and the Landlock rights to add there, or `None` if nothing is
    /// needed.
    fn choose_step(
        &self,
        level: &PathLevel<'_>,
        needs: &PathNeeds,
        access: Access,
    ) -> Option<(MountKind, Access)> {
        let denied = level.denied;
        let path = level.path;
        let on_host = matches!(level.view, MountView::Host { .. });
        let is_socket = needs.kind == Some(FileType::Socket);
        let readable = access.contains(Access::READ);
        let visible = if is_socket {
            access.contains(Access::SOCKET) || (readable && on_host && !level.rights.contains(Access::SOCKET))
        } else {
            readable
        };
        let grant = if is_socket { access & Access::SOCKET } else { access & Access::FILE };

        let is_in_own_directory = || {
            level.view == MountView::Private
                && matches!(
                    self.step_above(path),
                    Some(MountKind::Private { .. } | MountKind::Skeleton { .. })
                )
        };
        let may_supply_file = match (needs.is_offered, needs.stand_in) {
            (true, _) if is_in_own_directory() => !denied.contains(Access::READ),
            (_, true) => readable,
            (is_offered, false) => !is_offered && !denied.contains(Access::READ),
        };
        match &needs.supply {
            Some(file @ MountKind::File(_)) if may_supply_file => {
                return Some((file.clone(), Access::READ));
            }
            Some(link @ MountKind::Link(_)) if !on_host && !denied.contains(Access::READ) => {
                return Some((link.clone(), Access::empty()));
            }
            Some(_) if needs.is_offered && needs.kind.is_none() => return None,
            _ => {}
        }
        if let Some(kept_at) = needs.private.as_ref().filter(|_| !visible) {
            let position = self.rules.position(path);
            let no_exec = self.rules.covering(&position).any(|crate::Rule { text, .. }| {
                text.effect == Effect::Deny
                    && text.origin.after.is_empty()
                    && text.access & (Access::READ | Access::EXEC) == Access::EXEC
            });
            let grant = if no_exec { Access::FILE - Access::EXEC } else { Access::FILE };
            return Some((MountKind::Private { kept_at: kept_at.clone(), no_exec }, grant));
        }
        if needs.kind == Some(FileType::Symlink) {
            return None;
        }
        if path.as_os_str() == "/dev" || (!visible && path.parent().is_none()) {
            return Some((MountKind::Skeleton { listable: true }, Access::empty()));
        }
        if !visible {
            let supplied = needs.supply.clone().filter(|what| *what == MountKind::Directory);
            return if on_host { Some(MountKind::Mask) } else { supplied }
                .map(|what| (what, Access::empty()));
        }
        Self::show_host_file(level, needs.kind?, access, grant)
    }

    /// Returns the step that shows the host's file with `access`, or `None` if the mount and the rights above
    /// it already do.
    fn show_host_file(
        level: &PathLevel<'_>,
        kind: FileType,
        access: Access,
        grant: Access,
    ) -> Option<(MountKind, Access)> {
        let path = level.path;
        let is_socket = kind == FileType::Socket;
        let read_only = !access.contains(Access::WRITE);
        if path.as_os_str() == "/proc" {
            return Some((MountKind::Procfs { read_only }, grant - Access::EXEC));
        }
        if path.as_os_str() == "/dev/pts" {
            return Some((MountKind::Devpts, grant));
        }
        // A read-only mount stops `chmod` on a device or socket, but not its use.
        let device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
        let devices = device || (path.starts_with("/dev") && !path.starts_with("/dev/shm"));
        let no_exec = !access.contains(Access::EXEC) && level.rights.contains(Access::EXEC);
        let same = match level.view {
            MountView::Host { read_only: above, no_exec: none_above } => {
                !device
                    && (is_socket
                        || (above == read_only
                            && if access.contains(Access::EXEC) {
                                !none_above
                            } else {
                                none_above || !no_exec
                            }))
            }
            _ => false,
        };
        if same {
            return (!level.rights.contains(grant)).then_some((MountKind::Unchanged, grant));
        }
        Some((MountKind::Bind { read_only: read_only || device || is_socket, no_exec, devices }, grant))
    }

    fn access_of(&self, rules: impl IntoIterator<Item = RuleId>) -> Access {
        rules
            .into_iter()
            .filter_map(|rule| self.rules.all().get(rule))
            .fold(Access::empty(), |all, rule| all | rule.text.access)
    }
}
