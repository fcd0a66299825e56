//! Answers what the sandbox sees of the host's files, and words the warnings about it.
//!
//! The view reflects the disk at launch. Only `find_aliases` and `find_hard_links` walk it again.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aee_confine::{MountKind, MountStep};
use aee_plan::{Access, Anchor, Effect, FileRule, Files};
use rustix::fs::{FileType, Mode};

use crate::Error;
use crate::git::{self, EXCLUDES};
use crate::identity::FileId;
use crate::io_faults::IoFault;
use crate::layout::Layout;
use crate::links::{kind_of, try_resolve};
use crate::mount_points::MountPoints;
use crate::places::Places;
use crate::reach::Reach;
use crate::reload::Launch;
use crate::rights::Rights;
use crate::rules::{Alias, Author, Denial, Region, Regions, Rule, Rules, Scope};
use crate::state::StoreDirectories;
use crate::walk::{Thoroughness, WalkResult, Walker};

/// At most this many paths are named in the notices of one kind.
const MAX_NAMED: usize = 5;

/// The sandbox's view of the host's files. It keeps the launch's mount points until it is dropped,
/// with each copy that a reload has made.
#[derive(Clone)]
pub struct View {
    pub places: Places,
    /// The rules, with the aliases that the launch found.
    pub rules: Rules,
    /// What the mounts and Landlock permit.
    pub(crate) granted: Rights,
    pub(crate) reach: Arc<Reach>,
    pub(crate) launch: Arc<Launch>,
    /// The directories among the controls. They are large, and hold no file of the user's.
    stores: Vec<PathBuf>,
    /// The store that holds the caches.
    pub(crate) caches: PathBuf,
    leans_on_read_only: bool,
    /// The links that steps make, because no grant shows the host's.
    links: BTreeSet<PathBuf>,
    _mount_points: Arc<MountPoints>,
}

impl View {
    pub(crate) fn new(
        places: Places,
        (mount_points, launch): (MountPoints, Launch),
        (rules, reach, stores): (Rules, Reach, Vec<PathBuf>),
        Layout { access, leans_on_read_only, .. }: Layout,
        steps: &[MountStep],
    ) -> Self {
        let links =
            steps.iter().filter(|step| matches!(step.what, MountKind::Link(_))).map(|step| step.path.clone());
        Self {
            caches: StoreDirectories::new(&places.workspace, &places.home).caches,
            places,
            rules,
            granted: access,
            reach: Arc::new(reach),
            launch: Arc::new(launch),
            stores,
            leans_on_read_only,
            links: links.collect(),
            _mount_points: Arc::new(mount_points),
        }
    }

    /// Returns what the sandbox may do with the host's file at `real`, a path with no link in it.
    pub fn access(&self, real: &Path) -> Access {
        self.granted.at(real) - self.rules.taken(real)
    }

    /// Returns what the kernel permits at `real`, before the broker narrows it.
    pub fn kernel_access(&self, real: &Path) -> Access {
        self.granted.at(real)
    }

    /// Returns the host's sockets that the sandbox may connect to.
    pub fn sockets(&self) -> Result<Vec<PathBuf>, Error> {
        let granted =
            self.granted.below(Path::new("/")).filter(|(_, access)| access.contains(Access::SOCKET));
        let mut sockets = Vec::new();
        for (path, _) in granted {
            if kind_of(path)? == Some(FileType::Socket) {
                sockets.push(path.clone());
            }
        }
        Ok(sockets)
    }

    /// Returns which calls must wait for the broker, in a sandbox whose view is `regions`.
    pub fn scope(&self, regions: &Regions) -> Scope {
        let mut scope = self.rules.scope(regions);
        // The kernel refuses these writes by itself, but the user would not be told why.
        let is_shown_read_only = |(path, region): &(PathBuf, Region)| {
            matches!(region, Region::Host(granted) if *granted & (Access::READ | Access::WRITE) == Access::READ)
                && (path.starts_with(&self.places.workspace) || self.places.is_in_home(path))
        };
        scope.writes |= self.leans_on_read_only || regions.all().any(is_shown_read_only);
        scope
    }

    /// Walks the grants for the links that the rules' wildcards match. Returns `None` after an I/O fault,
    /// since the list could be incomplete.
    pub fn find_aliases(&self) -> Option<Vec<Alias>> {
        let mut aliases = self.walk(Thoroughness::Wildcards)?.aliases;
        aliases.retain(|alias| !self.places.is_system(&alias.real));
        Some(aliases)
    }

    /// Walks the grants for the denied files that have another hard link. Returns `None` after an I/O fault.
    pub fn find_hard_links(&self) -> Option<Vec<(FileId, PathBuf)>> {
        Some(self.walk(Thoroughness::Contents)?.hard_linked)
    }

    fn walk(&self, thoroughness: Thoroughness) -> Option<WalkResult> {
        let bears_on = |rule: &Rule| rule.text.access & (Access::READ | Access::WRITE);
        let walker = Walker {
            matcher: self.rules.matcher(),
            bears_on: self.rules.all().iter().map(bears_on).collect(),
            reach: &self.reach,
            thoroughness,
            is_skipped: &|path| self.is_skipped(path),
        };
        walker.walk().complete().ok()
    }

    fn is_skipped(&self, directory: &Path) -> bool {
        (self.places.is_system(directory) && !self.places.workspace.starts_with(directory))
            || self.stores.iter().any(|store| store == directory)
    }

    /// Whether the link at `path` exists inside the sandbox.
    pub fn shows_link(&self, path: &Path) -> bool {
        self.access(path).contains(Access::READ) || self.links.contains(path)
    }

    /// Returns the rule that takes `access` away at `real`. A deny is preferred to an allow's exception.
    pub fn cause(&self, real: &Path, access: Access) -> Option<Denial<'_>> {
        let denials =
            self.rules.denials(real, access).into_iter().filter(|denial| !denial.rule.text.if_harmful);
        denials.min_by_key(|denial| denial.rule.text.effect == Effect::Allow)
    }

    /// Returns advice on what to add to the policy so that `rule` spares `path` from `action`.
    pub fn exception(&self, rule: &Rule, action: &str, path: &Path) -> String {
        if let Some(statements) = self.lifting_statements(rule, path) {
            return format!("to allow it, write: {}", statements.join(" and add: "));
        }
        let path = self.places.spell(path);
        match rule.author {
            _ if rule.text.origin.label.is_some() => "do that outside the sandbox".to_owned(),
            Author::Controls => "keep it outside the workspace instead".to_owned(),
            Author::Lockfile => {
                "change it outside the sandbox; inside, it can only gain packages that `transitive` or an approval allows".to_owned()
            }
            _ if rule.text.effect == Effect::Allow => {
                format!("an `except` leaves it out; to allow it, add: allow {action} {path}")
            }
            _ => format!("to allow it, add to that rule: except {path}"),
        }
    }

    /// Returns the statements that lift a built-in module's deny from `path`. The first replaces its `use`.
    pub fn lifting_statements(&self, rule: &Rule, path: &Path) -> Option<Vec<String>> {
        let module = rule
            .text
            .module
            .as_deref()
            .filter(|_| rule.author == Author::Policy && rule.text.effect == Effect::Deny)?;
        // A save through NAME.tmp.RANDOM has another name each time, and ends in a rename to NAME.
        let saved = path.file_name().and_then(|name| Some(name.to_str()?.split_once(".tmp.")?.0));
        let is_a_save =
            |name: &&str| !name.trim_matches('.').is_empty() && !rule.text.access.contains(Access::READ);
        let spelt = match saved.filter(is_a_save) {
            Some(name) => {
                let mut spelt = self.places.spell(&path.with_file_name(name));
                spelt.insert(spelt.len() - '"'.len_utf8(), '*');
                spelt
            }
            None => self.places.spell(path),
        };
        let mut statements = vec![format!("use {module} except {spelt}")];
        // On a module that grants the workspace, the exception takes the path out of that grant as well.
        if module != "std.protect" && path.starts_with(&self.places.workspace) {
            statements.push(format!("allow write, exec {spelt}"));
        }
        Some(statements)
    }

    /// Returns a warning for each thing that will not work as the policy's author may expect.
    pub(crate) fn warnings(&self, files: &Files, steps: &[MountStep]) -> Result<Vec<String>, IoFault> {
        let allows: Vec<_> = files.rules.iter().filter(|rule| rule.effect == Effect::Allow).collect();
        let mut warnings = Vec::new();
        if allows.iter().flat_map(|rule| &rule.paths).any(|path| path.anchor == Anchor::Repository) {
            warnings.extend(self.missing_repository());
        }
        warnings.extend(self.hidden_tracked_files()?);
        warnings.extend(self.missing_write_grants(&allows)?);
        let lone = steps.iter().filter(|step| {
            matches!(step.what, MountKind::Bind { read_only: false, .. }) && step.path.is_file()
        });
        warnings.extend(lone.take(MAX_NAMED).map(|step| {
            let file = self.places.spell(&step.path);
let directory = self.places.spell(step.path.parent().unwrap_or(&step.path));
            format!("{file} can be written in place, but a save by rename will fail; for that, grant all of {directory}")
        }));
        let someone_elses = self
            .places
            .workspace
            .metadata()
            .is_ok_and(|found| found.uid() != 0 && found.mode() & Mode::WOTH.bits() == 0);
        if rustix::process::geteuid().is_root()
            && someone_elses
            && self.access(&self.places.workspace).contains(Access::WRITE)
        {
            warnings.push("the workspace is another user's, and inside root cannot override permissions; run the shim as its owner".to_owned());
        }
        Ok(warnings)
    }

    /// Returns a warning if `repository` does not grant the repository that git would use.
    fn missing_repository(&self) -> Option<String> {
        let Places { workspace, home, repository, .. } = &self.places;
        if !repository.belongs {
            let named = self.places.spell(repository.directories().last()?);
            return Some(format!(
                "\"./.git\" leads to {named}, which does not lead back, so it is not granted; if it is yours, add: allow write {named}"
            ));
        }
        let top = workspace
            .ancestors()
            .take_while(|above| !home.starts_with(above))
            .find(|above| above.join(".git").exists())?;
        (top != workspace).then(|| {
            format!(
                "the repository above the workspace is not granted; for git, pass --workspace {}",
                top.display()
            )
        })
    }

    /// Returns the rules that could keep a file in the workspace from being read.
    pub(crate) fn hiding_rules(&self) -> Vec<&Rule> {
        let position = self.rules.position(&self.places.workspace);
        let mut rules = self.rules.ahead(&position);
        rules.retain(|rule| rule.text.access.contains(Access::READ) && !rule.text.origin.involves_labels());
        rules
    }

    /// Returns warnings about the files that git tracks and the policy hides.
    pub(crate) fn hidden_tracked_files(&self) -> Result<Vec<String>, IoFault> {
        if self.hiding_rules().is_empty() {
            return Ok(Vec::new());
        }
        let is_hidden = |path: &Path| self.rules.taken(path).contains(Access::READ) && path.exists();
        let hidden = git::tracked_files(&self.places, is_hidden)?;
        let warning = |path: &PathBuf| {
            let Denial { rule, name, .. } = self.cause(path, Access::READ)?;
            let spelt = self.places.spell(path);
            let exception = self.exception(rule, "read", &name);
            Some(format!(
                "{spelt} is tracked by git but hidden by {}: `git show` still reads it, \
                 and once it changes, git diff, stash and commit -a will fail; {exception}",
                rule.text.origin
            ))
        };
        let more = (hidden.len() > MAX_NAMED)
            .then(|| format!("{} more tracked files are hidden", hidden.len() - MAX_NAMED));
        Ok(hidden.iter().take(MAX_NAMED).filter_map(warning).chain(more).collect())
    }

    /// Returns warnings about write grants whose path is missing. Under a private directory, what the command
    /// writes at such a path would vanish without an error.
    fn missing_write_grants(&self, allows: &[&FileRule]) -> Result<Vec<String>, IoFault> {
        let named = allows.iter().filter(|rule| rule.names_write).flat_map(|rule| {
            let patterns = rule.paths.iter().filter(|path| path.anchor != Anchor::Repository);
            patterns.flat_map(|path| self.places.literal(path, Effect::Allow)).map(move |path| (rule, path))
        });
        let mut warnings = Vec::new();
        for (rule, path) in named.filter(|(_, path)| !path.exists() && !path.starts_with("/dev")) {
            if !self.access(try_resolve(&path)?.path.parent().unwrap_or(&path)).contains(Access::WRITE) {
                warnings.push(format!(
                    "{}: {} does not exist, so nothing can be kept there; create it first",
                    rule.origin.rule,
                    self.places.spell(&path)
                ));
            }
            if warnings.len() == MAX_NAMED {
                break;
            }
        }
        Ok(warnings)
    }

    /// Makes git ignore the files that it cannot read, which would fail `git add -A`.
    pub(crate) fn add_git_excludes(
        &self,
        steps: &mut Vec<MountStep>,
        environment: &mut BTreeMap<OsString, OsString>,
    ) -> Result<(), IoFault> {
        let hiding: Vec<_> = self.hiding_rules().into_iter().map(|rule| &rule.text).collect();
        let is_readable = |path: &Path| self.access(path).contains(Access::READ);
        let Some(bytes) = git::excludes(&self.places, &hiding, is_readable)? else { return Ok(()) };
        git::set_for_git(environment, "core.excludesFile", EXCLUDES);
        let at = steps.partition_point(|step| step.path.as_path() < Path::new(EXCLUDES));
        steps.insert(
            at,
            MountStep {
                path: EXCLUDES.into(),
                what: MountKind::File(bytes.into()),
                grant: Access::READ,
                create: true,
            },
        );
        Ok(())
    }
}
