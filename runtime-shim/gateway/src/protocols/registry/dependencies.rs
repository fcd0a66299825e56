//! Learns what each approved package needs, from its registry's own metadata.
//!
//! The gateway reads that before the client does, so a dependency is known by the time that it is asked for.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use aee_plan::RegistryKind;
use aee_registries::{Need, whole_package};

use super::age::AgeLimit;
use super::listing::{Listing, Lookup};
use super::lockfiles::Lockfiles;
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

    /// Reads the package's page. If there is none, the client is about to learn that for itself.
    pub async fn read_page(&self, Approved { listing, lockfiles, name, age, lookup }: &Approved<'_>) {
        let what = format!("{name} {}", age.is_some());
        if lock(&self.0).read.contains(&what) {
            return;
        }
        let Ok((releases, links)) = listing.releases_and_links(*lookup, name, age.is_some()).await else {
            return;
        };
        let admitted = releases.into_iter().filter(|release| age.is_none_or(|age| age.admits(name, release)));
        let (versions, needs): (Vec<_>, Vec<_>) =
            admitted.map(|release| (release.version, release.needs)).unzip();
        let needs = HashSet::<String>::from_iter(needs.into_iter().flatten());
        lockfiles.approve(listing.kind, name, versions, links);
        self.add(what, needs.into_iter().map(|needed| Need { by: (*name).to_owned(), name: needed }));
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
        // A client of Maven's tries each repository in turn, so a file that is missing is nothing to speak of.
        if let Some(why) = failure.filter(|why| !why.ends_with("404 Not Found")) {
            lookup
                .connection
                .notice(format!("what {name} needs is not known, and must be allowed by name: {why}"));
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
