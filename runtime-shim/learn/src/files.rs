//! Turns the files that a command used into a few grants: for each tool or place, the directory that holds
//! what was used of it.
//!
//! A grant that is wide or may expose a secret is only offered, as a comment for the user to decide.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use aee_denials::{FileNeed, FileUse};
use aee_draft::{Draft, secrets};
use aee_files::Places;
use aee_plan::{Access, quote};

use crate::BasePolicy;

/// When this many files of one place were used, their common directory is granted.
const MIN_FILES_TO_WIDEN: usize = 3;
/// These caches are relative to the home. Each starts empty while learning, so that every download is seen.
const CACHES: [&str; 15] = [
    ".bun/install/cache",
    ".cache/go-build",
    ".cache/node-gyp",
    ".cache/pip",
    ".cache/pnpm",
    ".cache/uv",
    ".cache/yarn",
    ".cargo/git",
    ".cargo/registry",
    ".gradle/caches",
    ".local/share/pnpm/store",
    ".m2/repository",
    ".npm",
    "go/pkg/mod",
    "go/pkg/sumdb",
];
/// These hold the files of many tools or people, and are never granted whole.
const SHARED: [&str; 20] = [
    "/dev",
    "/etc",
    "/home",
    "/media",
    "/mnt",
    "/opt",
    "/root",
    "/run",
    "/run/user",
    "/srv",
    "/sys",
    "/tmp",
    "/usr",
    "/usr/local",
    "/var",
    "/var/cache",
    "/var/lib",
    "/var/log",
    "/var/run",
    "/var/tmp",
];
const SHARED_IN_HOME: [&str; 8] =
    [".cache", ".cargo", ".config", ".local", ".local/bin", ".local/lib", ".local/share", ".local/state"];
/// Runtimes look at these, and work the same without them.
const IGNORED_PATHS: [&str; 12] = [
    "/etc/gai.conf",
    "/etc/host.conf",
    "/etc/machine-id",
    "/etc/selinux",
    "/proc",
    "/run/nscd",
    "/run/systemd",
    "/sys/devices",
    "/sys/fs",
    "/sys/kernel",
    "/var/run/nscd",
    "/etc/ld.so.preload",
];
const TEMPORARY: [&str; 2] = ["/tmp", "/var/tmp"];

/// The files that the command has used, by their resolved paths.
#[derive(Default)]
pub struct UsedFiles(BTreeMap<PathBuf, PathUse>);

#[derive(Clone, Copy, Default)]
struct PathUse {
    /// This is empty if the file was only looked at.
    access: Access,
    is_new: bool,
    is_link: bool,
}

/// Returns the file rules under which the command is observed.
pub fn permissive_rules(places: &Places) -> String {
    let mut rules =
        String::from("allow write, exec \"/\", \"~\", \".\", \"/tmp\", \"/var/tmp\"\nallow env \"*\"\n");
    let caches = CACHES
        .iter()
        .filter(|cache| places.home.join(cache).symlink_metadata().is_ok_and(|found| found.is_dir()));
    rules.extend(caches.map(|cache| format!("private \"~/{cache}\"\n")));
    let sockets = procfs::net::unix()
        .unwrap_or_default()
        .into_iter()
        .filter_map(|socket| socket.path?.canonicalize().ok());
    let sockets: BTreeSet<_> = sockets
        .filter_map(|path| Some(quote(path.to_str().filter(|text| !text.contains(aee_plan::is_hidden))?)))
        .collect();
    rules.extend(sockets.iter().map(|socket| format!("allow socket {socket}\n")));
    if Path::new("/dev/nvidiactl").exists() {
        rules.push_str("allow gpu all optional\n");
    }
    rules
}

impl UsedFiles {
    pub fn note(&mut self, &FileUse { path, links, need, is_new }: &FileUse<'_>) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // Under a private directory, a library cannot be loaded from a grant that is only `read`.
        let is_library = [".so", ".node"]
            .iter()
            .any(|end| name.trim_end_matches(|c: char| c == '.' || c.is_ascii_digit()).ends_with(end));
        let access = match need {
            FileNeed::Look => Access::empty(),
            FileNeed::Read if is_library => Access::EXEC,
            other => other.access(),
        };
        for (path, is_link) in links.iter().map(|link| (link.as_path(), true)).chain([(path, false)]) {
            let known = self.0.entry(path.to_owned()).or_insert(PathUse {
                is_new: is_new && !is_link,
                is_link,
                ..PathUse::default()
            });
            known.access |= if is_link { Access::empty() } else { access };
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the project's own files that were read, those nearest its top first.
    pub fn read_in(&self, workspace: &Path) -> impl Iterator<Item = &Path> {
        let is_own = |path: &Path| {
            !path
                .iter()
                .any(|name| ["node_modules", "site-packages", ".git"].iter().any(|other| name == *other))
        };
        let read = self.0.iter().filter(|(path, used)| {
            used.access != Access::empty() && path.strip_prefix(workspace).is_ok_and(is_own)
        });
        let mut read: Vec<_> = read.map(|(path, _)| path.as_path()).collect();
        read.sort_by_key(|path| path.iter().count());
        read.into_iter()
    }

    /// Adds the file rules to `draft`, leaving out what `base_policy` already allows.
    pub fn write(&self, base_policy: &BasePolicy<'_>, draft: &mut Draft) {
        let places = &base_policy.places;
        let mut planner = GrantPlanner::new(self, base_policy);
        for (path, used) in &self.0 {
            planner.classify(path, *used);
        }

        let grants = planner.grants();
        write_grants(&grants, places, draft);
        draft.list("cache", planner.caches.iter().map(|path| places.spell(path)));
        let is_granted = |path: &Path| path.ancestors().any(|above| grants.contains_key(above));
        draft.list(
            "private",
            planner.empty.iter().filter(|path| !is_granted(path)).map(|path| places.spell(path)),
        );

        // Whatever may hold a secret inside a grant is denied, and so is an unused `.env`.
        let dotenv = places.workspace.join(".env");
        let is_shown = |path: &PathBuf| path.exists() && is_granted(path);
        let outside =
            grants.keys().filter(|path| **path != places.workspace).flat_map(|path| secrets::files_in(path));
        let unused = (!self.0.contains_key(&dotenv)).then(|| dotenv.clone());
        let hidden = planner
            .secrets
            .iter()
            .cloned()
            .chain(unused)
            .chain(outside.filter(|path| !planner.is_in_secret(path)));
        let hidden =
            hidden.chain(planner.offers.keys().filter(|path| secrets::is_secret_file(path)).cloned());
        draft.list(
            "deny read",
            hidden.filter(is_shown).map(|path| places.spell(&path)).collect::<BTreeSet<_>>(),
        );

        if self.0.get(&dotenv).is_some_and(|used| used.access != Access::empty()) {
            draft.offer(
                "deny read \"./.env\"".to_owned(),
                "the command uses this file, which may hold secrets",
            );
        }
        for (path, (access, why)) in &planner.offers {
            draft.offer(format!("allow {} {}", action(*access), places.spell(path)), why);
        }
        if self.0.keys().any(|path| path.to_string_lossy().starts_with("/dev/nvidia")) {
            draft.rule("allow gpu all".to_owned());
        }
    }
}

/// Adds one `allow` rule for each set of rights, and leaves out the rights that a grant above already gives.
fn write_grants(grants: &BTreeMap<PathBuf, Access>, places: &Places, draft: &mut Draft) {
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (path, access) in grants {
        let inherited = path
            .ancestors()
            .skip(1)
            .filter_map(|above| grants.get(above))
            .fold(Access::empty(), |all, one| all | *one | Access::READ);
        // The other rights imply reading.
        let needed = if *access == Access::READ { *access } else { *access - Access::READ };
        let more = needed - (inherited - Access::SOCKET);
        if more != Access::empty() {
            lists.entry(Vec::from(more).join(", ")).or_default().push(places.spell(path));
        }
    }
    for (actions, paths) in lists.into_iter().rev() {
        draft.list(&format!("allow {actions}"), paths);
    }
}

/// Returns the policy's word for the strongest right in `access`.
fn action(access: Access) -> &'static str {
    let named = [(Access::SOCKET, "socket"), (Access::WRITE, "write"), (Access::EXEC, "exec")];
    named.into_iter().find(|(one, _)| access.contains(*one)).map_or("read", |(_, name)| name)
}

/// Sorts the used paths by the kind of rule that each calls for.
struct GrantPlanner<'a> {
    used: &'a UsedFiles,
    base_policy: &'a BasePolicy<'a>,
    /// The paths to grant, grouped by the top directory of their tool or place.
    groups: BTreeMap<PathBuf, Vec<(PathBuf, Access)>>,
    /// The grants that are left for the user to decide, each with the reason.
    offers: BTreeMap<PathBuf, (Access, &'static str)>,
    caches: BTreeSet<PathBuf>,
    /// Directories that were only looked at, so that an empty one will do.
    empty: BTreeSet<PathBuf>,
    /// The places that are known to hold credentials.
    secrets: BTreeSet<PathBuf>,
}

impl<'a> GrantPlanner<'a> {
    fn new(used: &'a UsedFiles, base_policy: &'a BasePolicy<'a>) -> Self {
        Self {
            used,
            base_policy,
            groups: BTreeMap::new(),
            offers: BTreeMap::new(),
            caches: BTreeSet::new(),
            empty: BTreeSet::new(),
            secrets: secrets::places(&base_policy.places.home),
        }
    }

    /// Returns the grants for all that has been classified. The workspace can always be read.
    fn grants(&self) -> BTreeMap<PathBuf, Access> {
        let places = &self.base_policy.places;
        let mut grants = BTreeMap::new();
        if !self.base_policy.allows("read \".\"") {
            grants.insert(places.workspace.clone(), Access::READ);
        }
        for (path, access) in self.groups.iter().flat_map(|(top, members)| widen(top, members, places)) {
            *grants.entry(path).or_default() |= access;
        }
        grants
    }

    /// Decides which rule, if any, the use of `path` calls for.
    fn classify(&mut self, path: &Path, used: PathUse) {
        let places = &self.base_policy.places;
        let Some(lacking) = self.lacking_access(path, used.access) else { return };
        if path.starts_with(&places.workspace) {
            return self.add(&places.workspace, &places.workspace, lacking - Access::SOCKET);
        }
        let mut caches = CACHES.iter().map(|cache| places.home.join(cache));
        if let Some(cache) = caches.find(|cache| path.starts_with(cache)) {
            self.caches.insert(cache);
            return;
        }

        // Making a file takes a right to the nearest directory that the command did not make.
        let was_made = |above: &&Path| self.used.0.get(*above).is_some_and(|used| used.is_new);
        let made = path.ancestors().filter(was_made).last().or(used.is_new.then_some(path));
        let subject = made.and_then(Path::parent).unwrap_or(path);
        let is_private =
            TEMPORARY.iter().any(|own| subject == Path::new(own)) || subject.starts_with(&places.home);
        let secret_place = path.ancestors().find(|above| self.secrets.contains(*above));
        let is_repository_around = |above: &&Path| {
            path.starts_with(above) && !places.home.starts_with(above) && above.join(".git").exists()
        };
        if let Some(secret) = secret_place.or(Some(path).filter(|path| secrets::is_secret_file(path))) {
            self.offer(secret, lacking, "may hold secrets, so this is for you to decide");
        } else if lacking.contains(Access::SOCKET) && made.is_none() {
            self.offer(path, lacking, "a service of the host's, which acts outside the sandbox");
        } else if let Some(top) = places.workspace.ancestors().find(is_repository_around) {
            let why = "the repository above the workspace; better, learn again with --workspace there";
            self.offer(top, lacking, why);
        } else if !self.is_shared(subject) {
            self.classify_unshared(path, subject, used, lacking);
        } else if let Some(made) = made.filter(|made| is_private && made.exists()) {
            self.classify_left_behind(made, lacking);
        } else if used.access != Access::empty() && !(made.is_some() && is_private) {
            // The sandbox's private home and /tmp accept new files, and the directories above a grant exist
            // without a rule. Any other use of a shared directory is left to the user.
            self.offer(subject, lacking, "used, but too wide to grant unasked");
        }
    }

    /// Returns the part of `access` that the base policy does not give, or `None` if the use needs no rule.
    /// The result is empty for a file that was only looked at, and that the base policy does not show.
    fn lacking_access(&self, path: &Path, access: Access) -> Option<Access> {
        let allows =
            |action: &str| self.base_policy.allows(&format!("{action} {}", quote(&path.to_string_lossy())));
        let lacking = [Access::READ, Access::WRITE, Access::EXEC, Access::SOCKET]
            .into_iter()
            .filter(|one| access.contains(*one) && !allows(action(*one)))
            .fold(Access::empty(), |all, one| all | one);
        // A program that lists a directory often looks at each entry, and needs none of them.
        let is_in_a_list = access == Access::empty()
            && path
                .parent()
                .and_then(|above| self.used.0.get(above))
                .is_some_and(|above| above.access.contains(Access::READ));
        let needs_no_rule = IGNORED_PATHS.iter().any(|ignored| path.starts_with(ignored))
            || is_in_a_list
            || path == Path::new("/etc")
            || path.starts_with("/dev")
            || (lacking == Access::empty() && (access != Access::empty() || allows("read")));
        (!needs_no_rule).then_some(lacking)
    }

    /// Classifies a file that the command made and left in a shared directory of the home, or in /tmp. It
    /// could be made again in the sandbox's private copy of those, but would then be lost.
    fn classify_left_behind(&mut self, made: &Path, lacking: Access) {
        match made.strip_prefix(&self.base_policy.places.home) {
            Ok(rest) if rest.to_string_lossy().starts_with('.') => {
                if made.is_dir() {
                    self.caches.insert(made.to_owned());
                }
            }
            Ok(_) => self.add(made, made, Access::WRITE | lacking & Access::EXEC),
            Err(_) => {
                let why = "left there; without this rule the sandbox writes to a directory of its own";
                self.offer(made, Access::WRITE, why);
            }
        }
    }

    /// Classifies a path that belongs to one tool or place. `subject` is what a grant would have to cover.
    fn classify_unshared(&mut self, path: &Path, subject: &Path, used: PathUse, lacking: Access) {
        let PathUse { access, is_link, .. } = used;
        let Some(top) = subject.ancestors().take_while(|above| !self.is_shared(above)).last() else { return };
        let home = &self.base_policy.places.home;
        if lacking.contains(Access::WRITE) && top.parent() == Some(&home.join(".cache")) && top.is_dir() {
            self.caches.insert(top.to_owned());
            return;
        }
        let leads_to_more =
            || self.used.0.range(path.to_owned()..).nth(1).is_some_and(|(next, _)| next.starts_with(path));
        let leads_to_shared = is_link && path.canonicalize().is_ok_and(|real| self.is_shared(&real));
        if access == Access::empty() && !is_link && path.is_dir() {
            if !leads_to_more() {
                self.empty.insert(path.to_owned());
            }
        } else if !leads_to_shared
            && (access != Access::empty() || !leads_to_more())
            && subject.symlink_metadata().is_ok()
        {
            self.add(top, subject, lacking - Access::SOCKET);
        } else if lacking.contains(Access::WRITE)
            && let Some(above) = subject.parent().filter(|above| above.starts_with(top))
        {
            // The file was removed, which takes write access to its directory.
            self.add(top, above, lacking);
        }
    }

    fn is_in_secret(&self, path: &Path) -> bool {
        path.ancestors().any(|above| self.secrets.contains(above))
    }

    fn add(&mut self, top: &Path, path: &Path, access: Access) {
        self.groups.entry(top.to_owned()).or_default().push((path.to_owned(), access | Access::READ));
    }

    fn offer(&mut self, path: &Path, access: Access, why: &'static str) {
        let (known, _) = self.offers.entry(path.to_owned()).or_insert((access, why));
        *known |= access;
    }

    /// Returns whether `path` holds the files of many tools or people, and so must not be granted whole.
    fn is_shared(&self, path: &Path) -> bool {
        let Places { home, workspace, .. } = &self.base_policy.places;
        let in_home = path
            .strip_prefix(home)
            .is_ok_and(|rest| SHARED_IN_HOME.iter().any(|shared| rest == Path::new(shared)));
        in_home
            || home.starts_with(path)
            || workspace.starts_with(path)
            || SHARED.iter().any(|shared| path == Path::new(shared))
    }
}

/// Returns the grants for what was used under `top`. Write access is widened separately, so that it reaches
/// no further than it must.
fn widen(top: &Path, members: &[(PathBuf, Access)], places: &Places) -> Vec<(PathBuf, Access)> {
    let mut grants = Vec::new();
    for wanted in [Access::READ, Access::WRITE] {
        let own: Vec<_> = members.iter().filter(|(_, access)| access.contains(wanted)).collect();
        let kept = if wanted == Access::READ { Access::READ | Access::EXEC } else { wanted };
        let distinct: BTreeSet<_> = own.iter().map(|(path, _)| path).collect();
        let is_common =
            |above: &&Path| above.starts_with(top) && distinct.iter().all(|path| path.starts_with(above));
        let common = distinct.first().and_then(|first| first.ancestors().find(is_common));
        match common.filter(|_| distinct.len() >= MIN_FILES_TO_WIDEN || top == places.workspace) {
            Some(common) => grants.push((
                common.to_owned(),
                own.iter().fold(Access::empty(), |all, (_, access)| all | *access) & kept,
            )),
            None => grants.extend(own.iter().map(|(path, access)| (path.clone(), *access & kept))),
        }
    }
    grants
}
