//! Reads requests to package registries, through the trait `Registry`. Only downloads are recognised, so
//! nothing can be published.
//!
//! A file's path leaves only if its lockfile or the registry's own index names it, or if it is in the usual
//! form with a plain version, under a rule that leaves the package's name open anyway.

mod composed;
mod listing;
mod lookups;
mod several;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aee_plan::{Effect, MatchKey, Pattern, Plan, RegistryKind, Service, Url, WebRule};
use aee_registries::{Lock, Observed, ObservedRequest, RegistryRequest, VersionMatch, Wanted, WantedKind};

use self::composed::{Remembered, not_found_dialect};
use self::listing::{Listing, ListingCheck};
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

/// A lockfile that was read before the launch.
pub struct Lockfile {
    /// Its path, as a `locked` names it.
    pub path: Pattern,
    pub lock: Lock,
}

pub struct Registries {
    /// The rules that this was made from.
    rules: Vec<WebRule>,
    all: Vec<NamedRegistry>,
    lockfiles: Arc<[Lockfile]>,
    /// The package and version of each URL that a lockfile spells out.
    downloads: HashMap<(RegistryKind, String), (String, String)>,
}

/// What all the rules on one registry's URL have in common.
struct NamedRegistry {
    listing: Arc<Listing>,
    remembered: Arc<Remembered>,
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
                if let Some(mut reading) = self.read(registry, head) {
                    self.let_client_go_on(connection, head, registry, &mut reading).await;
                    readings.push(reading);
                }
            }
            several::prefer_listed(connection, head, &mut readings).await;
            readings
        })
    }

    /// What the registries have listed is kept if their rules are the same.
    fn reloaded(&self, plan: &Plan) -> Option<Arc<dyn Protocol>> {
        let [old, new] = [&self.rules, &plan.network.inspect].map(|rules| {
            rules
                .iter()
                .filter(|rule| rule.service.is_registry())
                .map(WebRule::meaning)
                .collect::<HashSet<_>>()
        });
        (old != new).then(|| Arc::new(Self::new(&plan.network.inspect, Arc::clone(&self.lockfiles))) as _)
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
    pub fn new(rules: &[WebRule], lockfiles: Arc<[Lockfile]>) -> Self {
        let rules: Vec<_> = rules.iter().filter(|rule| rule.service.is_registry()).cloned().collect();
        let mut all = Vec::new();
        let mut positions = HashMap::new();
        for (rule, url) in rules.iter().flat_map(|rule| rule.urls.iter().map(move |url| (rule, url))) {
            let Some((kind, base)) = rule.service.registry().zip(Location::from_rule(url)) else { continue };
            let position = *positions.entry((kind, url)).or_insert_with(|| {
                all.push(NamedRegistry {
                    listing: Arc::new(Listing::new(kind, base)),
                    remembered: Arc::default(),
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
        Self { rules, all, lockfiles, downloads }
    }

    /// Returns `None` if the request is not for this registry.
    fn read(&self, registry: &NamedRegistry, head: &RequestHead) -> Option<ParsedRequest> {
        let Listing { kind, base, .. } = &*registry.listing;
        let wanted = self.pinned_by_url(*kind, &head.location, registry.recognise(head)?);
        let pins = |file: &&Lockfile| {
            file.lock.kind == *kind
                && wanted.name.as_ref().is_some_and(|name| file.lock.holds(name, wanted.version.as_deref()))
        };
        let matched: Vec<_> =
            self.lockfiles.iter().filter(pins).map(|file| MatchKey::Locked(file.path.clone())).collect();
        let sending = match &wanted.kind {
            WantedKind::Composed(composed) => {
                self.sending_composed(registry, head, (wanted.name.as_deref(), composed), !matched.is_empty())
            }
            _ => registry.sending(head, &wanted, !matched.is_empty())?,
        };
        let operation = Operation {
            name: wanted.name,
            matched,
            ..Operation::new(Service::Registry(*kind), base.clone())
        };
        let dialect = not_found_dialect(*kind, head).unwrap_or_else(|| dialect(*kind));
        Some(ParsedRequest::new(vec![operation], sending, dialect))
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
