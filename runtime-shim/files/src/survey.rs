//! Matches the grants and the private directories against the disk, and collects what each path needs.
//!
//! Returns a link that a sandbox could have planted, and that leads out of the writable grant that holds it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aee_confine::MountKind;
use aee_plan::{Access, Anchor, Directory, Effect, FileRule, Files, Glob, Origin, Pattern, Segment};
use rustix::fs::FileType;

use crate::io_faults::IoFault;
use crate::layout::PathNeeds;
use crate::links::{Link, try_resolve, without_dot_dot};
use crate::mount_points::MountPoints;
use crate::places::Places;
use crate::reach::Reach;
use crate::rules::{Matcher, ResolvedGrants};
use crate::state::StoreDirectories;
use crate::walk::{PathMatch, Thoroughness, Walker};
use crate::{Error, Unenforced};

/// What has been found so far. `layout` turns its `needs` into mount steps.
pub struct Survey<'a> {
    pub places: &'a Places,
    pub rules: &'a [FileRule],
    pub needs: BTreeMap<PathBuf, PathNeeds>,
    pub reach: Reach,
    pub notices: Vec<String>,
    pub unenforced: Vec<Unenforced>,
    pub granted: ResolvedGrants,
    /// The files that are granted, each with its rule.
    pub matches: Vec<PathMatch>,
}

impl<'a> Survey<'a> {
    pub fn new(places: &'a Places, files: &'a Files) -> Self {
        Self {
            places,
            rules: &files.rules,
            needs: BTreeMap::new(),
            reach: Reach::default(),
            notices: Vec::new(),
            unenforced: Vec::new(),
            granted: ResolvedGrants::default(),
            matches: Vec::new(),
        }
    }

    /// Finds the files that the `allow` rules match, for those that `is_wanted` picks.
    pub fn match_grants(&self, is_wanted: impl Fn(&FileRule) -> bool) -> Result<Vec<PathMatch>, IoFault> {
        let mut matcher = Matcher::new(false);
        let anything_below = [Segment::AnyDepth, Segment::Glob(Glob(vec![String::new(); 2]))];
        for (id, rule) in self.rules.iter().enumerate() {
            let paths = rule.paths.iter().filter(|_| rule.effect == Effect::Allow && is_wanted(rule));
            for (start, rest) in paths.flat_map(|path| self.places.expand(path, Effect::Allow)) {
                let start = without_dot_dot(&start)?;
                matcher.targets.add(id, &start, rest);
                if rule.access == Access::SOCKET {
                    matcher.targets.add(id, &start, &[rest, &anything_below].concat());
                }
            }
        }
        let walker = Walker {
            matcher: &matcher,
            bears_on: self.rules.iter().map(|rule| rule.access).collect(),
            reach: &Reach::everywhere(),
            thoroughness: Thoroughness::Wildcards,
            is_skipped: &|path| path.starts_with("/proc"),
        };
        let mut matches = walker.walk().complete()?.matches;
        matches.retain(|found| {
            let only_sockets = self.rules.get(found.rule).is_some_and(|rule| rule.access == Access::SOCKET);
            let in_host_terminals = found.path.parent() == Some(Path::new("/dev/pts"));
            !in_host_terminals && (found.kind == FileType::Socket) == only_sockets && !is_of_a_process(found)
        });
        Ok(matches)
    }

    /// Records each file that an `allow` matches, and the links that lead to it.
    pub fn resolve_grants(&mut self) -> Result<(), Error> {
        self.record_grants(self.match_grants(|_| true)?)
    }

    pub fn record_grants(&mut self, matches: Vec<PathMatch>) -> Result<(), Error> {
        self.refuse_rules_on_processes();

        // Links are judged against every grant at once, so that the order of the rules does not matter.
        let mut all_grants = Reach::default();
        all_grants.grant(&self.places.workspace, Access::WRITE);
        for found in &matches {
            if let Some(rule) = self.rules.get(found.rule) {
                all_grants.grant(&found.path, rule.access);
            }
        }
        for found in matches {
            let Some(rule) = self.rules.get(found.rule) else { continue };
            if let Some(link) = escaping_link(&all_grants, &found.links, &found.path) {
                // A link that only a wildcard found is passed over: the file that it leads to is judged on
                // its own.
                if self.spells_out(rule, link)? {
                    return Err(self.link_error(&rule.origin, link, &found.path));
                }
                continue;
            }
            if found.path == Path::new("/dev") {
                self.notices.push(format!(
                    "{}: a grant of \"/dev\" shows no device; name each one",
                    rule.origin.rule
                ));
                continue;
            }
            self.reach.grant(&found.path, rule.access);
            if !found.links.is_empty() {
                self.granted.through_links.push((found.rule, found.path.clone()));
            }
            self.supply_links(&found.links);
            self.needs_at(&found.path, Some(found.kind)).grants.push(found.rule);
            self.matches.push(found);
        }
        Ok(())
    }

    /// Whether `link` lies in the part of one of the rule's patterns that comes before any wildcard.
    fn spells_out(&self, rule: &FileRule, link: &Link) -> Result<bool, IoFault> {
        for (start, rest) in rule.paths.iter().flat_map(|path| self.places.expand(path, Effect::Allow)) {
            let fixed = rest.iter().map_while(Segment::name).fold(start, |path, name| path.join(name));
            if try_resolve(&fixed)?.links.iter().any(|other| other.at == link.at) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Records each `private` and `cache`, and makes a mount point for those that lie inside a grant.
    pub fn resolve_directories(
        &mut self,
        directories: &[Directory],
        state: &StoreDirectories,
        mount_points: &mut MountPoints,
    ) -> Result<(), Error> {
        let mut placed = Vec::new();
        for directory in directories {
            for path in self.places.literal(&directory.path, Effect::Allow) {
                let found = try_resolve(&path)?;
                let problem = |reason: String| Error::Directory {
                    rule: directory.origin.rule.clone(),
                    path: self.places.spell(&path),
                    reason,
                };
                if let Some(link) = escaping_link(&self.reach, &found.links, &found.path) {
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
                let kept = kept.as_deref().map(try_resolve).transpose()?.map(|cache| cache.path);
                self.supply_links(&found.links);
                self.reach.mark_private(&found.path);
                self.granted.private_directories.push(found.path.clone());
                let private = &mut self.needs_at(&found.path, Some(FileType::Directory)).private;
                *private = Some(kept.or(private.take().flatten()));
                placed.push((directory, found.path));
            }
        }
        for (directory, path) in placed.iter().filter(|(_, path)| {
            path.parent().is_some_and(|above| self.reach.at(above).contains(Access::READ))
        }) {
            let reason = |error| format!("there is no directory to cover, and none can be made: {error}");
            let problem = |error| Error::Directory {
                rule: directory.origin.rule.clone(),
                path: self.places.spell(path),
                reason: reason(error),
            };
            mount_points.create_and_lock(path).map_err(problem)?;
        }
        Ok(())
    }

    /// Marks the rules that name a process's directory in /proc as unenforced. The sandbox has its own /proc,
    /// whose process directories do not exist until it runs.
    fn refuse_rules_on_processes(&mut self) {
        let names_processes = |path: &Pattern| match (&path.anchor, path.segments.as_slice()) {
            (Anchor::Root, [top, next, ..]) if top.name() == Some("proc") => match next {
                Segment::Name(name) => is_process(name),
                Segment::Glob(glob) => glob.matches(b"1") || glob.matches(b"self"),
                Segment::AnyDepth => false,
            },
            _ => false,
        };
        for rule in
            self.rules.iter().filter(|rule| rule.paths.iter().chain(&rule.except).any(names_processes))
        {
            let reason =
                "a rule cannot single out a process's files in /proc; name \"/proc\" as a whole".to_owned();
            self.unenforced.push(Unenforced { origin: rule.origin.clone(), reason });
        }
    }

    /// Returns the entry for `path`, and makes it if it is new. The first `kind` that is given stands.
    pub fn needs_at(&mut self, path: &Path, kind: Option<FileType>) -> &mut PathNeeds {
        let needs = self.needs.entry(path.to_owned()).or_default();
        needs.kind = needs.kind.or(kind);
        needs
    }

    /// Makes the workspace exist inside whatever is granted, also under the name that the caller typed.
    pub fn supply_workspace(&mut self) -> Result<(), IoFault> {
        let Places { workspace, as_typed, .. } = self.places;
        self.needs_at(workspace, Some(FileType::Directory)).supply = Some(MountKind::Directory);
        if let Some(typed) = as_typed.as_deref().map(try_resolve).transpose()?
            && typed.path == *workspace
        {
            self.supply_links(&typed.links);
        }
        Ok(())
    }

    fn supply_links(&mut self, links: &[Link]) {
        for link in links {
            self.needs_at(&link.at, Some(FileType::Symlink)).supply =
                Some(MountKind::Link(link.target.clone()));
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

/// Whether `name` is that of a process's directory in /proc.
fn is_process(name: &str) -> bool {
    name.ends_with("self") || name.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_of_a_process(found: &PathMatch) -> bool {
    let is_in_one = |path: &Path| {
        path.strip_prefix("/proc").ok().and_then(|rest| rest.iter().next()?.to_str()).is_some_and(is_process)
    };
    is_in_one(&found.path) || found.links.iter().any(|link| is_in_one(&link.at))
}

/// A link that a sandbox could have planted, and that leads out of where it could write.
fn escaping_link<'a>(grants: &Reach, links: &'a [Link], real: &Path) -> Option<&'a Link> {
    links.iter().find(|link| grants.writable_above(&link.at).any(|grant| !real.starts_with(grant)))
}
