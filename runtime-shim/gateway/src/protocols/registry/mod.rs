//! Reads requests to package registries, through the trait `Registry`. Only downloads are recognised, so
//! nothing can be published.
//!
//! A file's path leaves only if its lockfile or the registry's own index names it, or if it is in the usual
//! form with a plain version, under a rule that leaves the package's name open anyway.

mod age;
mod composed;
mod dependencies;
mod listing;
mod lockfiles;
mod lookups;
mod probes;
mod release_hook;
mod releases;
mod several;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aee_plan::{Effect, MatchKey, Plan, RegistryKind, Service, Url, WebRule};
use aee_registries::{
    IndexPage, Observed, ObservedRequest, RegistryRequest, VersionMatch, Wanted, WantedKind,
};
use http::header::{self, HeaderValue};

use self::age::AgeLimit;
use self::composed::{Remembered, not_found_dialect};
use self::dependencies::{Graph, Graphs};
use self::listing::{Listing, ListingCheck};
pub use self::lockfiles::{Lockfile, Lockfiles, RewriteRefused};
use self::lookups::LookupRuling;
use self::probes::Probes;
use self::release_hook::{Asked, ReleaseHook};
use super::json_error::json_error;
use crate::inspect::Connection;
use crate::inspect::body::RequestBody;
use crate::inspect::dialect::Dialect;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Rebuilt, SecretUse, Sending};
use crate::inspect::tickets::is_under;
use crate::location::Location;
use crate::refusal::Refusal;

pub struct Registries {
    /// The rules that this was made from.
    rules: Arc<[WebRule]>,
    all: Vec<NamedRegistry>,
    lockfiles: Arc<Lockfiles>,
    graphs: Arc<Graphs>,
    /// The package and version of each URL that a lockfile spells out.
    downloads: HashMap<(RegistryKind, String), (String, String)>,
}

/// What all the rules on one registry's URL have in common.
struct NamedRegistry {
    listing: Arc<Listing>,
    remembered: Arc<Remembered>,
    graph: Arc<Graph>,
    probes: Probes,
    files: Vec<Url>,
    /// Some rule takes any package's name.
    is_open: bool,
}

impl Protocol for Registries {
    fn speaks(&self, service: Service) -> bool {
        service.is_registry()
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        _: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        let registries = if matches!(head.verb(), "GET" | "HEAD") { self.all.as_slice() } else { &[] };
        Box::pin(async move {
            let mut readings = Vec::new();
            for registry in registries {
                if let Some(mut reading) = self.read(connection, registry, head) {
                    self.let_client_go_on(connection, head, registry, &mut reading).await;
                    registry.deny_as_longest_probe(connection, head, &mut reading).await;
                    readings.push(reading);
                }
            }
            several::prefer_listed(connection, head, &mut readings).await;
            readings
        })
    }

    /// What the registries have listed is kept if their rules are the same.
    fn reloaded(&self, plan: &Plan) -> Option<Arc<dyn Protocol>> {
        let [old, new] = [&*self.rules, &*plan.network.inspect].map(|rules| {
            rules
                .iter()
                .filter(|rule| rule.service.is_registry())
                .map(WebRule::meaning)
                .collect::<HashSet<_>>()
        });
        (old != new).then(|| {
            Arc::new(Self::new(&plan.network.inspect, Arc::clone(&self.lockfiles), Arc::clone(&self.graphs)))
                as _
        })
    }

    fn is_chatter(&self, head: &RequestHead) -> bool {
        let client = head.header("user-agent").split('/').next().unwrap_or_default();
        let path = head.location.names();
        aee_registries::all().any(|(_, registry)| registry.is_chatter(client, &path))
            || self.is_parent_probe(head)
    }

    fn guess(&self, head: &RequestHead) -> Option<(Operation, Dialect)> {
        let client =
            head.header("user-agent").split(['/', ' ']).next().unwrap_or_default().to_ascii_lowercase();
        let location = head.location.trimmed();
        let path: Vec<_> = location.path.iter().map(String::as_str).collect();
        let is_read = matches!(head.verb(), "GET" | "HEAD");
        let request =
            ObservedRequest { client: &client, is_read, path: &path, accept: head.header("accept") };
        let (kind, observed) =
            aee_registries::all().find_map(|(kind, registry)| Some((kind, registry.observe(&request)?)))?;
        let Observed::Package { base_length, name } = observed else { return None };
        let operation = Operation::new(Service::Registry(kind), location.at(path.get(..base_length)?));
        Some((Operation { name, ..operation }, dialect(kind)))
    }
}

impl Registries {
    pub fn new(rules: &[WebRule], lockfiles: Arc<Lockfiles>, graphs: Arc<Graphs>) -> Self {
        let rules: Arc<[_]> = rules.iter().filter(|rule| rule.service.is_registry()).cloned().collect();
        let mut all = Vec::new();
        let mut positions = HashMap::new();
        for (rule, url) in rules.iter().flat_map(|rule| rule.urls.iter().map(move |url| (rule, url))) {
            let Some((kind, base)) = rule.service.registry().zip(Location::from_rule(url)) else { continue };
            let position = *positions.entry((kind, url)).or_insert_with(|| {
                all.push(NamedRegistry {
                    graph: Arc::clone(crate::lock(&graphs).entry((kind, base.to_string())).or_default()),
                    listing: Arc::new(Listing::new(kind, base)),
                    remembered: Arc::default(),
                    probes: Probes::default(),
                    files: Vec::new(),
                    is_open: false,
                });
                all.len() - 1
            });
            let Some(registry) = all.get_mut(position) else { continue };
            for files in &rule.files {
                if !registry.files.contains(files) {
                    registry.files.push(files.clone());
                }
            }
            registry.is_open |=
                rule.effect == Effect::Allow && rule.names.is_empty() && rule.locked.is_empty();
        }
        // Where one registry lies inside another, a path is read by the inner one first.
        all.sort_by_key(|registry| std::cmp::Reverse(registry.listing.base.path.len()));
        let mut downloads = HashMap::new();
        for Lockfile { lock, .. } in lockfiles.iter() {
            for (url, name, version) in &lock.downloads {
                if let Some(location) = url.parse().ok().as_ref().and_then(Location::from_link) {
                    downloads.insert((lock.kind, location.to_string()), (name.clone(), version.clone()));
                }
            }
        }
        Self { rules, all, lockfiles, graphs, downloads }
    }

    /// Returns `None` if the request is not for this registry.
    fn read(
        &self,
        connection: &Connection,
        registry: &NamedRegistry,
        head: &RequestHead,
    ) -> Option<ParsedRequest> {
        let Listing { kind, base, .. } = &*registry.listing;
        let wanted = self.pinned_by_url(*kind, &head.location, registry.recognise(head)?);
        let pins = |file: &&Lockfile| {
            file.lock.kind == *kind
                && wanted.name.as_ref().is_some_and(|name| file.lock.holds(name, wanted.version.as_deref()))
        };
        let matched: Vec<_> =
            self.lockfiles.iter().filter(pins).map(|file| MatchKey::Locked(file.path.clone())).collect();
        let mut sending = match &wanted.kind {
            WantedKind::Composed(composed) => {
                self.sending_composed(registry, head, (wanted.name.as_deref(), composed), !matched.is_empty())
            }
            _ => registry.sending(head, &wanted, !matched.is_empty())?,
        };
        let mut operation = Operation {
            name: wanted.name.clone(),
            matched,
            needed_by: wanted.name.iter().flat_map(|name| registry.graph.dependents(name)).collect(),
            ..Operation::new(Service::Registry(*kind), base.clone())
        };
        operation.matched.extend(dependencies::needing_patterns(&self.rules, &operation));
        if let Sending::Rebuilt(rebuilt) = &mut sending {
            self.add_release_hook(connection, registry, head, (&operation, wanted), rebuilt);
        }
        let dialect = not_found_dialect(*kind, head).unwrap_or_else(|| dialect(*kind));
        Some(ParsedRequest::new(vec![operation], sending, dialect))
    }

    /// Adds a `ReleaseHook` if the rules that allow the request have an `older`, or approve what it needs.
    fn add_release_hook(
        &self,
        connection: &Connection,
        registry: &NamedRegistry,
        head: &RequestHead,
        (operation, wanted): (&Operation, Wanted),
        rebuilt: &mut Rebuilt,
    ) {
        let Listing { kind, base, .. } = &*registry.listing;
        let (allowing, is_held) = lookups::allowing(connection, head, operation);
        let age = AgeLimit::of(&allowing, &self.lockfiles);
        let approves_needs = is_held || allowing.iter().any(|rule| rule.transitive);
        let Some(name) = wanted.name else { return };
        if !approves_needs && !allowing.is_empty() && wanted.version.is_none() {
            registry.graph.note_passed(name.clone());
        }
        if age.is_none() && !approves_needs {
            return;
        }
        let implementation = aee_registries::registry(*kind);
        let mut pages = implementation.index_pages(&base.path, &name).into_iter();
        let index = pages.find(|page| base.at(&page.path).encoded_path() == rebuilt.path);
        let asked = match (index, wanted.kind, wanted.version) {
            (Some(page), ..) if kind.row().has_dates => {
                Asked::Index(IndexPage { accept: implementation.accept_for_dates(), ..page })
            }
            (_, WantedKind::Composed(_), version) => Asked::Composed(version),
            (_, WantedKind::File(_), Some(version)) => Asked::File(version),
            (_, _, version) => Asked::Page(version),
        };
        if let (Some(_), Asked::Index(page)) = (&age, &asked) {
            rebuilt.headers.insert(header::ACCEPT, HeaderValue::from_static(page.accept));
        }
        rebuilt.hook = Arc::new(ReleaseHook {
            inner: Arc::clone(&rebuilt.hook),
            listing: Arc::clone(&registry.listing),
            lockfiles: Arc::clone(&self.lockfiles),
            name,
            asked,
            target: rebuilt.path.clone(),
            age,
            rules: Arc::clone(&self.rules),
            is_held,
            graph: approves_needs.then(|| Arc::clone(&registry.graph)),
            sent: std::sync::OnceLock::new(),
        });
    }

    /// Treats a request as the download of a pinned version, if a lockfile spells its URL out.
    fn pinned_by_url(&self, kind: RegistryKind, asked: &Location, wanted: Wanted) -> Wanted {
        // A lockfile may come with a cloned repository, so it vouches only for a path that names its package.
        let agrees = |(name, version): &&(String, String)| {
            wanted.name.as_ref() == Some(name) && wanted.version.as_ref().is_none_or(|asked| asked == version)
        };
        match self.downloads.get(&(kind, asked.to_string())).filter(agrees) {
            Some((_, version)) if !matches!(wanted.kind, WantedKind::Page(_)) => Wanted {
                version: Some(version.clone()),
                kind: WantedKind::File(Some(asked.path.clone())),
                ..wanted
            },
            _ => wanted,
        }
    }
}

impl NamedRegistry {
    /// Renames a probe that no rule decides after the longest of its kind, if none decides that either.
    async fn deny_as_longest_probe(
        &self,
        connection: &Connection,
        head: &RequestHead,
        reading: &mut ParsedRequest,
    ) -> Option<()> {
        let is_probe = aee_registries::registry(self.listing.kind).probes_parents(&head.location.names());
        let is_undecided = |operation: &Operation| {
            matches!(lookups::decide(connection, head, operation), LookupRuling::Undecided)
        };
        let operation = reading
            .operations
            .first_mut()
            .filter(|one| is_probe && connection.connect_rule.is_none() && is_undecided(one))?;
        let name = self.probes.longest(operation.name.as_ref()?).await?;
        *operation = Some(Operation { name: Some(name), ..operation.clone() }).filter(is_undecided)?;
        Some(())
    }

    fn recognise(&self, head: &RequestHead) -> Option<Wanted> {
        let Listing { kind, base, .. } = &*self.listing;
        let is_on_registry_host = head.location.site.is_same_origin(&base.site);
        if !is_on_registry_host && !self.files.iter().any(|files| is_under(&head.location, files)) {
            return None;
        }
        // Some servers drop what follows a `;`, so a `deny` must see the name without it.
        let path: Vec<_> =
            head.location.names().into_iter().flat_map(|name| name.split(';').take(1)).collect();
        let is_base =
            |start: &[&str]| start.iter().zip(&base.path).all(|(name, own)| name.eq_ignore_ascii_case(own));
        let inside =
            path.split_at_checked(base.path.len()).filter(|(start, _)| is_on_registry_host && is_base(start));
        aee_registries::registry(*kind).recognise(&RegistryRequest {
            base: &base.path,
            path: &path,
            inside: inside.map(|(_, rest)| rest),
            is_on_registry_host,
            accept: head.header("accept"),
        })
    }

    /// Says how the request is sent. `is_locked` says that a lockfile pins what it asks for.
    fn sending(&self, head: &RequestHead, wanted: &Wanted, is_locked: bool) -> Option<Sending> {
        let Listing { kind, base, .. } = &*self.listing;
        let registry = aee_registries::registry(*kind);
        // A loose pin admits many spellings of a version, such as any text after a `+`, and a page's path has
        // that spelling.
        let has_free_spelling =
            matches!((registry.version_match(), &wanted.kind), (VersionMatch::Loose(_), WantedKind::Page(_)));
        let is_vouched = (is_locked && !has_free_spelling)
            || wanted
                .version
                .as_deref()
                .is_none_or(|version| (self.is_open || is_locked) && is_plain(version));
        let request = |path: &[String], accept| Rebuilt {
            secret: if head.location.site.is_same_origin(&base.site) {
                SecretUse::Always
            } else {
                SecretUse::IfPresented
            },
            ..Rebuilt::new(head, base.at(path).encoded_path(), registry.user_agent(), accept)
        };
        let listing_check = |is_vouched| {
            Some(ListingCheck {
                listing: Arc::clone(&self.listing),
                name: wanted.name.clone()?,
                version: wanted.version.clone()?,
                is_vouched,
            })
        };
        Some(match &wanted.kind {
            _ if head.location.path.iter().any(|name| name.contains(';')) => {
                Sending::Refused(Refusal::forbidden("its path has a `;`, which servers read differently"))
            }
            WantedKind::Page(_) if head.has_query() => Sending::Refused(Refusal::unsent_query()),
            WantedKind::Page(page) if is_vouched => request(&page.path, page.accept).into(),
            WantedKind::Page(page) => {
                request(&page.path, page.accept).with_hook(listing_check(false)?).into()
            }
            WantedKind::File(Some(path)) if is_vouched && !head.has_query() => request(path, "*/*").into(),
            WantedKind::File(_) => {
                request(&head.location.path, "*/*").with_hook(listing_check(is_vouched)?).into()
            }
            WantedKind::Other | WantedKind::Composed(_) => {
                Sending::Refused(Refusal::forbidden("it is not a download that an install makes"))
            }
        })
    }
}

/// Whether a version is three short numbers, which leaves little room for a message.
fn is_plain(version: &str) -> bool {
    let is_short = |number: &str| {
        number.parse::<u16>().is_ok_and(|parsed| parsed < 10_000 && parsed.to_string() == number)
    };
    version.split('.').count() == 3 && version.split('.').all(is_short)
}

/// Returns the form in which this registry's clients show an error.
fn dialect(kind: RegistryKind) -> Dialect {
    if aee_registries::registry(kind).shows_json_errors() { json_error() } else { Dialect::TEXT }
}
