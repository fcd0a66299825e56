//! Matches the rules against the disk: first the grants, then what narrows them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aee_confine::What;
use aee_plan::{Access, Anchor, Directory, Effect, FileRule, Files, Glob, Origin, Pattern, Segment};
use rustix::fs::FileType;

use crate::links::{Link, resolve};
use crate::mount_points::MountPoints;
use crate::patterns::Patterns;
use crate::places::Places;
use crate::reach::Reach;
use crate::state::State;
use crate::tree::Events;
use crate::walk::{Change, Found, Mark, Role, Route, Walker};
use crate::{Error, Unenforced};

const SLOW_WALK: Duration = Duration::from_secs(1);

pub struct Survey<'a> {
    pub places: &'a Places,
    pub rules: Vec<FileRule>,
    pub events: BTreeMap<PathBuf, Events>,
    pub reach: Reach,
    pub notices: Vec<String>,
    pub unenforced: Vec<Unenforced>,
    /// The grants that a link led to, each with its rule.
    pub linked: Vec<(usize, PathBuf)>,
}

impl<'a> Survey<'a> {
    pub fn new(places: &'a Places, files: &Files) -> Self {
        let (events, reach, notices, unenforced, linked) = Default::default();
        Self { places, rules: files.rules.clone(), events, reach, notices, unenforced, linked }
    }

    /// Returns the grants' patterns, for the guard.
    pub fn grants(&mut self) -> Result<Patterns, Error> {
        let (mut targets, mut roles) = (Patterns::default(), Vec::new());
        let anything_below = [Segment::AnyDepth, Segment::Glob(Glob(vec![String::new(); 2]))];
        for (id, rule) in self.rules.iter().enumerate() {
            roles.push(Role { bears_on: rule.access, may_open: false });
            let paths = rule.paths.iter().filter(|_| rule.effect == Effect::Allow);
            for (start, rest) in paths.flat_map(|path| self.places.expand(path, Effect::Allow)) {
                targets.add(id, &start, rest);
                if rule.access == Access::SOCKET {
                    targets.add(id, &start, &[rest, &anything_below].concat());
                }
            }
        }
        let walker = Walker {
            targets,
            excepts: Patterns::default(),
            roles,
            reach: Reach::everywhere(),
            at_launch: None,
        };
        let mut marks = self.walk(&walker, Effect::Allow).marks;
        marks.retain(|mark| {
            let only_sockets = self.rules.get(mark.rule).is_some_and(|rule| rule.access == Access::SOCKET);
            let in_host_terminals = mark.path.parent() == Some(Path::new("/dev/pts"));
            mark.change == Change::Enter
                && mark.kind != FileType::Symlink
                && !in_host_terminals
                && (mark.kind == FileType::Socket) == only_sockets
        });
        self.drop_processes(&mut marks);

        // Judged against every grant at once, so that their order does not matter.
        let mut claimed = Reach::default();
        claimed.grant(&self.places.workspace, Access::WRITE);
        marks
            .iter()
            .filter_map(|mark| Some((mark, self.rules.get(mark.rule)?)))
            .for_each(|(mark, rule)| claimed.grant(&mark.path, rule.access));
        for mark in marks {
            let Some(rule) = self.rules.get(mark.rule) else { continue };
            if let Some(link) = escape(&claimed, mark.route.links(), &mark.path) {
                // A link that only a wildcard found is passed over: the file that it leads to is judged on its own.
                let named = rule.paths.iter().flat_map(|path| self.places.expand(path, Effect::Allow)).any(
                    |(start, rest)| {
                        let fixed =
                            rest.iter().map_while(Segment::name).fold(start, |path, name| path.join(name));
                        resolve(&fixed).links.contains(link)
                    },
                );
                if named {
                    return Err(self.link_error(&rule.origin, link, &mark.path));
                }
                continue;
            }
            if mark.path == Path::new("/dev") {
                self.notices.push(format!(
                    "{}: a grant of \"/dev\" shows no device; name each one",
                    rule.origin.rule
                ));
                continue;
            }
            self.reach.grant(&mark.path, rule.access);
            self.linked.extend(mark.route.links().first().map(|_| (mark.rule, mark.path.clone())));
            self.supply_links(mark.route.links());
            self.at(&mark.path, Some(mark.kind)).grants.push(mark.rule);
        }
        Ok(walker.targets)
    }

    pub fn directories(
        &mut self,
        directories: &[Directory],
        state: &State,
        mount_points: &mut MountPoints,
    ) -> Result<(), Error> {
        let mut placed = Vec::new();
        for directory in directories {
            for path in self.places.literal(&directory.path, Effect::Allow) {
                let found = resolve(&path);
                let problem = |reason: String| Error::Directory {
                    rule: directory.origin.rule.clone(),
                    path: self.places.spell(&path),
                    reason,
                };
                if let Some(link) = escape(&self.reach, &found.links, &found.path) {
                    return Err(self.link_error(&directory.origin, link, &found.path));
                }
                // A service account's home is often the root, or /dev/null.
                if found.path.parent().is_none() || found.kind.is_some_and(|kind| !kind.is_dir()) {
                    if directory.path == (Pattern { anchor: Anchor::Home, segments: Vec::new() }) {
                        continue;
                    }
                    return Err(problem("it is not a directory".to_owned()));
                }
                let kept =
                    directory.kept.then(|| state.cache(&directory.path.to_string(), &path)).transpose();
                let kept =
                    kept.map_err(|error| problem(format!("{error}, in {}", state.caches.display())))?;
                self.supply_links(&found.links);
                self.reach.own(&found.path);
                let own = &mut self.at(&found.path, Some(FileType::Directory)).own;
                *own = Some(kept.or(own.take().flatten()));
                placed.push((directory, found.path));
            }
        }
        for (directory, path) in placed
            .iter()
            .filter(|(_, path)| path.parent().is_some_and(|above| self.reach.at(above).has(Access::READ)))
        {
            let reason = |error| format!("there is no directory to cover, and none can be made: {error}");
            let problem = |error| Error::Directory {
                rule: directory.origin.rule.clone(),
                path: self.places.spell(path),
                reason: reason(error),
            };
            mount_points.hold(path).map_err(problem)?;
        }
        Ok(())
    }

    /// Denies, and the exceptions of allows. Returns the walker and what it found, for the guard.
    pub fn restrictions(&mut self) -> (Walker, Found) {
        let (mut targets, mut excepts, mut roles) = (Patterns::default(), Patterns::default(), Vec::new());
        for (id, rule) in self.rules.iter().enumerate() {
            let denies = rule.effect == Effect::Deny;
            roles.push(Role {
                bears_on: rule.access,
                may_open: denies && rule.watched && !rule.access.has(Access::READ),
            });
            let add = |patterns: &mut Patterns, paths: &[Pattern]| {
                paths
                    .iter()
                    .flat_map(|path| self.places.expand(path, Effect::Deny))
                    .for_each(|(start, rest)| patterns.add(id, &start, rest));
            };
            add(&mut targets, if denies { &rule.paths } else { &rule.except });
            add(&mut excepts, if denies { &rule.except } else { &[] });
        }
        let walker =
            Walker { targets, excepts, roles, reach: std::mem::take(&mut self.reach), at_launch: None };
        let mut found = self.walk(&walker, Effect::Deny);
        self.drop_processes(&mut found.marks);
        for mark in found.marks.iter().cloned().chain(self.missing(&walker)) {
            let kind = Some(mark.kind).filter(|kind| *kind != FileType::Unknown);
            self.at(&mark.path.clone(), kind).restrictions.push(mark);
        }
        for link in found.links.iter().filter(|link| !link.starts_with("/proc")) {
            self.at(link, Some(FileType::Symlink)).pin = true;
        }
        (walker, found)
    }

    /// Files that a `deny read` names in full and that are not there yet: they are masked when they appear.
    fn missing(&self, walker: &Walker) -> Vec<Mark> {
        let hiding = self
            .rules
            .iter()
            .enumerate()
            .filter(|(_, rule)| rule.effect == Effect::Deny && rule.access.has(Access::READ));
        let paths = hiding.flat_map(|(id, rule)| {
            rule.paths
                .iter()
                .flat_map(|path| self.places.literal(path, Effect::Deny))
                .map(move |path| (id, path))
        });
        let paths = paths
            .filter(|(id, path)| !walker.excepts.covering(path).contains(id))
            .map(|(id, path)| (id, resolve(&path)));
        let missing = paths.filter(|(_, found)| {
            found.kind.is_none()
                && walker.reach.at(&found.path).has(Access::READ)
                && !found.path.starts_with("/proc")
        });
        missing
            .map(|(rule, found)| Mark {
                path: found.path,
                kind: FileType::Unknown,
                rule,
                change: Change::Enter,
                route: Route::default(),
                unpacking: false,
            })
            .collect()
    }

    fn walk(&mut self, walker: &Walker, effect: Effect) -> Found {
        let started = Instant::now();
        let found = walker.walk();
        if started.elapsed() > SLOW_WALK {
            let deep = |rule: &&FileRule| {
                (rule.effect == effect).then(|| {
                    rule.paths.iter().find(|path| path.segments.contains(&Segment::AnyDepth)).cloned()
                })
            };
            let named = self
                .rules
                .iter()
                .rev()
                .filter_map(|rule| Some(format!("{} ({})", deep(&rule)??, rule.origin.rule)));
            let (count, named) = (found.visits.len(), named.take(4).collect::<Vec<_>>().join(", "));
            let seconds = started.elapsed().as_secs_f32();
            self.notices.push(format!("matching {named} read {count} directories in {seconds:.1} s; start a pattern deeper, or `except` large directories"));
        }
        found
    }

    /// The sandbox has its own /proc, whose process directories do not exist until it runs.
    fn drop_processes(&mut self, marks: &mut Vec<Mark>) {
        let in_process = |path: &Path| {
            let name = path.strip_prefix("/proc").ok().and_then(|rest| rest.iter().next()?.to_str());
            name.is_some_and(|name| name.ends_with("self") || name.bytes().all(|byte| byte.is_ascii_digit()))
        };
        let by_process = |mark: &mut Mark| {
            in_process(&mark.path) || mark.route.links().iter().any(|link| in_process(&link.at))
        };
        let dropped: BTreeSet<_> = marks
            .extract_if(.., by_process)
            .filter(|mark| mark.path.starts_with("/proc"))
            .map(|mark| mark.rule)
            .collect();
        let names_processes = |rule: &&FileRule| {
            rule.paths
                .iter()
                .chain(&rule.except)
                .any(|path| path.segments.first().and_then(Segment::name) == Some("proc"))
        };
        for rule in dropped.into_iter().filter_map(|rule| self.rules.get(rule)).filter(names_processes) {
            let reason =
                "a rule cannot single out a process's files in /proc; name \"/proc\" as a whole".to_owned();
            self.unenforced.push(Unenforced { origin: rule.origin.clone(), reason });
        }
    }

    pub fn at(&mut self, path: &Path, kind: Option<FileType>) -> &mut Events {
        let events = self.events.entry(path.to_owned()).or_default();
        events.kind = events.kind.or(kind);
        events
    }

    pub fn supply_links(&mut self, links: &[Link]) {
        for link in links {
            self.at(&link.at, Some(FileType::Symlink)).supply = Some(What::Link(link.target.clone()));
        }
    }

    fn link_error(&self, origin: &Origin, link: &Link, real: &Path) -> Error {
        Error::Link {
            rule: origin.rule.clone(),
            link: self.places.spell(&link.at),
            real: self.places.spell(real),
        }
    }
}

/// A link that a sandbox could have planted, and that leads out of where it could write.
fn escape<'a>(grants: &Reach, links: &'a [Link], real: &Path) -> Option<&'a Link> {
    links.iter().find(|link| grants.writable_above(&link.at).any(|grant| !real.starts_with(grant)))
}
