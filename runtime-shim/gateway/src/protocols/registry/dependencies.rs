//! Learns what each approved package needs, from its registry's own metadata.
//!
//! The gateway reads that before the client does, so a dependency is known by the time that it is asked for.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use aee_plan::path_variants::{Match, test_name};
use aee_plan::{MatchKey, Name, RegistryKind, Segment, WebRule};
use aee_registries::{Need, whole_package};

use super::age::AgeLimit;
use super::listing::{Listing, Lookup};
use super::lockfiles::Lockfiles;
use super::probes::is_parent;
use crate::inspect::operation::Operation;
use crate::lock;

/// No more needs than this are remembered for one registry.
const MAX_NEEDS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 512;

/// The graph of each registry, by its kind and URL. They outlast a reload, as an approval must.
pub type Graphs = Mutex<HashMap<(RegistryKind, String), Arc<Graph>>>;

/// What the approved packages of one registry need.
#[derive(Default)]
pub struct Graph(Mutex<Edges>);

#[derive(Default)]
struct Edges {
    /// Each package, or part of one, has those that need it.
    needed_by: HashMap<String, HashSet<String>>,
    count: usize,
    /// These packages' pages and these files have been read.
    read: HashSet<String>,
    /// The client has had these packages' pages under a rule that approves nothing, and will not ask again.
    passed: HashSet<String>,
}

/// A request for an approved package.
pub struct Approved<'a> {
    pub listing: &'a Listing,
    pub lockfiles: &'a Lockfiles,
    pub name: &'a str,
    pub age: Option<&'a AgeLimit>,
    pub lookup: Lookup<'a>,
}

impl Graph {
    /// Returns the packages that need this one, directly or not.
    pub fn dependents(&self, name: &str) -> Vec<String> {
        let edges = lock(&self.0);
        let (mut seen, mut pending) = (HashSet::new(), vec![name]);
        while let Some(name) = pending.pop() {
            let dependents = edges.needed_by.get(name).into_iter().flatten().map(String::as_str);
            pending.extend(dependents.filter(|dependent| seen.insert(*dependent)));
        }
        BTreeSet::from_iter(seen.into_iter().map(whole_package)).into_iter().map(str::to_owned).collect()
    }

    /// Notes that the client has been given a package's page, which the gateway has not read.
    pub fn note_passed(&self, name: String) {
        let passed = &mut lock(&self.0).passed;
        if passed.len() < MAX_NEEDS && name.len() <= MAX_NAME_BYTES {
            passed.insert(name);
        }
    }

    /// Reads the package's page. Returns those of its needs whose own pages have been passed on unread.
    pub async fn read_page(
        &self,
        Approved { listing, lockfiles, name, age, lookup }: &Approved<'_>,
    ) -> Vec<String> {
        let what = format!("{name} {}", age.is_some());
        if lock(&self.0).read.contains(&what) {
            return Vec::new();
        }
        let (releases, links) = match listing.releases_and_links(*lookup, name, age.is_some()).await {
            Ok(page) => page,
            Err(why) => {
                say_unknown(*lookup, name, &why.to_string());
                return Vec::new();
            }
        };
        let admitted = releases.into_iter().filter(|release| age.is_none_or(|age| age.admits(name, release)));
        let (versions, needs): (Vec<_>, Vec<_>) =
            admitted.map(|release| (release.version, release.needs)).unzip();
        let needs = HashSet::<String>::from_iter(needs.into_iter().flatten());
        lockfiles.approve(listing.kind, name, versions, links);
        let passed = needs.iter().filter(|needed| lock(&self.0).passed.contains(*needed)).cloned().collect();
        self.add(what, needs.into_iter().map(|needed| Need { by: (*name).to_owned(), name: needed }));
        passed
    }

    /// Reads the metadata of the download at `target`, a path and query that have been confirmed.
    pub async fn read_download(&self, Approved { listing, name, lookup, .. }: &Approved<'_>, target: &str) {
        let registry = aee_registries::registry(listing.kind);
        let (path, query) = target.split_at(target.find('?').unwrap_or(target.len()));
        let Some((folder, file)) = path.rsplit_once('/') else { return };
        let files = registry.metadata_files(file);
        let Some(what) = files.first().map(|first| format!("{folder}/{first}")) else { return };
        if lock(&self.0).read.contains(&what) {
            return;
        }
        let mut failure = None;
        for file in files {
            let (package, target) = ((*name).to_owned(), format!("{folder}/{file}{query}"));
            let read = move |body: &[u8]| registry.needs(&package, &file, body);
            match listing.read_file(*lookup, target, read).await {
                Ok(Some(needs)) => return self.add(what, needs.into_iter()),
                Ok(None) => failure = Some("its metadata cannot be read".to_owned()),
                Err(why) => failure = Some(why.to_string()),
            }
        }
        if let Some(why) = failure {
            say_unknown(*lookup, name, &why);
        }
    }

    fn add(&self, what: String, needs: impl Iterator<Item = Need>) {
        let edges = &mut *lock(&self.0);
        for Need { by, name } in needs.filter(|need| need.by.len() + need.name.len() <= MAX_NAME_BYTES) {
            if edges.count < MAX_NEEDS {
                edges.count += usize::from(edges.needed_by.entry(name).or_default().insert(by));
            }
        }
        if edges.read.len() < MAX_NEEDS {
            edges.read.insert(what);
        }
    }
}

fn say_unknown(lookup: Lookup<'_>, name: &str, why: &str) {
    // A client may try each repository in turn, and learns for itself that one lacks the package.
    if !why.ends_with("404 Not Found") {
        lookup
            .connection
            .notice(format!("what {name} needs is not known, and must be allowed by name: {why}"));
    }
}

/// Returns a key for each pattern of a `transitive` rule that matches a package which needs this one.
pub fn needing_patterns(rules: &[WebRule], operation: &Operation) -> Vec<MatchKey> {
    let patterns = rules
        .iter()
        .filter(|rule| rule.transitive && rule.service == operation.service)
        .flat_map(|rule| &rule.names);
    let names_packages_in_modules =
        operation.service.registry().is_some_and(|kind| kind.row().asks_named_host);
    let matches = |pattern: &&Name| {
        let needing = || operation.needed_by.iter();
        // A package's path stands for the module that holds it.
        let holds = |path: &str| needing().chain(&operation.name).any(|module| is_parent(module, path));
        needing().any(|name| test_name(&pattern.segments, &[name]) == Match::Surely)
            || (names_packages_in_modules
                && pattern.segments.first().and_then(Segment::name).is_some_and(holds))
    };
    patterns.filter(matches).map(|pattern| MatchKey::NeededBy(pattern.text.clone())).collect()
}
