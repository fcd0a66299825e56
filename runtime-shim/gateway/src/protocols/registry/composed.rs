//! Sends the requests of registries whose paths are composed from parts, which are Go's and Maven's.
//!
//! A version, or an unusual file's name, is looked up in the registry's own lists before it may leave. Under
//! `locked`, the gateway also reads each pinned POM, and pins the parents and BOMs that it names.

use super::lookups::{self, LookupRuling};
use crate::inspect::operation::Operation;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::io::Read;
use std::sync::{Arc, Mutex};

use aee_plan::{Effect, RegistryKind, Segment, Service, WebRule};
use aee_registries::{Composed, Confirmation, Coordinates, IndexPage, Pom, Wanted};
use http::{HeaderMap, StatusCode};

use super::listing::{LOOKUP_PERMITS, Listing, Lookup};
use super::lockfiles::{Lockfile, Lockfiles};
use super::{NamedRegistry, Registries};
use crate::inspect::Connection;
use crate::inspect::dialect::{Dialect, ErrorFormat, RenderedError};
use crate::inspect::head::RequestHead;
use crate::inspect::protocol::{BoxFuture, Rebuilt, RebuiltHook, SecretUse, Sending};
use crate::location::Location;
use crate::lock;
use crate::refusal::{BadReply, Refusal};

/// A list or a POM is parsed whole.
const MAX_PAGE_BYTES: usize = 8 << 20;
const MAX_REMEMBERED_ENTRIES: usize = 1 << 19;
const MAX_REMEMBERED_POM_BYTES: usize = 64 << 20;
const MAX_ANCESTORS: usize = 16;

/// What one registry's lists and POMs have said so far.
#[derive(Default)]
pub struct Remembered {
    /// Keyed hashes of each list's path with each of its entries.
    entries: Mutex<HashSet<u64>>,
    keys: RandomState,
    poms: Mutex<RememberedPoms>,
}

#[derive(Default)]
struct RememberedPoms {
    by_path: HashMap<Vec<String>, Arc<Pom>>,
    /// This is the size of their texts.
    bytes: usize,
}

/// What must be looked up before one request is sent.
struct Lookups {
    listing: Arc<Listing>,
    remembered: Arc<Remembered>,
    package: Option<String>,
    /// The request names this host as a checksum database, and no rule does.
    unnamed_database: Option<String>,
    /// These are checked in order.
    confirmations: Vec<Confirmation>,
    /// The request is for this POM, which a lockfile pins.
    pom: Option<Coordinates>,
    lockfiles: Arc<Lockfiles>,
}

impl Registries {
    /// Says how a composed request is sent. `is_locked` says that a lockfile pins what it asks for.
    pub(super) fn sending_composed(
        &self,
        registry: &NamedRegistry,
        head: &RequestHead,
        (package, composed): (Option<&str>, &Composed),
        is_locked: bool,
    ) -> Sending {
        let Listing { kind, base, .. } = &*registry.listing;
        if head.location.path.iter().any(|name| name.contains(';')) {
            return Sending::Refused(Refusal::forbidden(
                "its path has a `;`, which servers read differently",
            ));
        } else if head.has_query() {
            return Sending::Refused(Refusal::unsent_query());
        }
        let database = composed
            .database
            .as_ref()
            .map(|one| one.proxied_host.as_ref().unwrap_or(&head.location.site.host));
        let unnamed_database = database.filter(|host| !self.names_database(registry, host));
        if let Some(host) = unnamed_database.filter(|_| !registry.is_open) {
            return Sending::Refused(unnamed(host));
        }
        let is_vouched = is_locked || (registry.is_open && composed.has_plain_version);
        let version = composed.version.iter().filter(|_| !is_vouched);
        let lookups = Lookups {
            listing: Arc::clone(&registry.listing),
            remembered: Arc::clone(&registry.remembered),
            package: package.map(str::to_owned),
            unnamed_database: unnamed_database.cloned(),
            confirmations: version.chain(&composed.file).cloned().collect(),
            pom: composed.pom.clone().filter(|_| is_locked),
            lockfiles: Arc::clone(&self.lockfiles),
        };
        let is_at_home = head.location.site.is_same_origin(&base.site);
        let agent = aee_registries::registry(*kind).user_agent();
        let rebuilt = Rebuilt {
            secret: if is_at_home { SecretUse::Always } else { SecretUse::Never },
            ..Rebuilt::new(head, base.at(&composed.path).encoded_path(), agent, "*/*")
        };
        rebuilt.with_hook(lookups).into()
    }

    /// Whether the request only asks if a prefix of an allowed module's path is a module too.
    pub(super) fn is_parent_probe(&self, head: &RequestHead) -> bool {
        self.all.iter().any(|registry| {
            let kind = registry.listing.kind;
            if !aee_registries::registry(kind).probes_parents(&head.location.names()) {
                return false;
            }
            let Some(Wanted { name: Some(name), .. }) = registry.recognise(head) else { return false };
            let segments =
                self.allows_on(registry).flat_map(|rule| &rule.names).flat_map(|name| &name.segments);
            let named = segments.filter_map(|segment| match segment {
                Segment::Name(name) => Some(name.as_str()),
                Segment::Glob(glob) => glob.0.first().map(String::as_str),
                Segment::AnyDepth => None,
            });
            let locks = self.lockfiles.iter().filter(|file| file.lock.kind == kind);
            let known: Vec<_> = named.chain(locks.flat_map(|file| file.lock.names())).collect();
            let parent = format!("{name}/");
            !known.contains(&name.as_str()) && known.iter().any(|known| known.starts_with(&parent))
        })
    }

    /// A `locked` rule names no database. Its lockfile has every checksum, and a tile's number is the sandbox's
    /// to choose.
    fn names_database(&self, registry: &NamedRegistry, host: &str) -> bool {
        let files =
            self.allows_on(registry).filter(|rule| rule.locked.is_empty()).flat_map(|rule| &rule.files);
        files.filter_map(Location::from_rule).any(|files| files.site.host == host)
    }

    fn allows_on<'a>(&'a self, registry: &'a NamedRegistry) -> impl Iterator<Item = &'a WebRule> {
        let Listing { kind, base, .. } = &*registry.listing;
        self.rules.iter().filter(move |rule| {
            rule.effect == Effect::Allow
                && rule.service.registry() == Some(*kind)
                && rule.urls.iter().any(|url| Location::from_rule(url).as_ref() == Some(base))
        })
    }
}

impl RebuiltHook for Lookups {
    fn confirm<'a>(
        &'a self,
        connection: &'a Connection,
        head: &'a RequestHead,
        signature: Option<&'a HeaderMap>,
    ) -> BoxFuture<'a, Result<Option<String>, Refusal>> {
        Box::pin(async move {
            let lookup = Lookup { connection, head, signature, package: self.package.as_deref() };
            let Listing { kind, base, .. } = &*self.listing;
            // An `ask` leaves names open too, but a request that names no package would not be held by it.
            if let Some(host) = &self.unnamed_database
                && !connection
                    .inspector
                    .ask_authorizer
                    .rules_naming(Service::Registry(*kind), base)
                    .is_empty()
            {
                return Err(unnamed(host));
            }
            for confirmation in &self.confirmations {
                self.look_up(lookup, confirmation).await?;
            }
            if let Some(pom) = &self.pom {
                self.pin_needs(lookup, pom).await?;
            }
            Ok(None)
        })
    }
}

impl Lookups {
    async fn look_up(
        &self,
        lookup: Lookup<'_>,
        Confirmation { entry, lists, if_missing }: &Confirmation,
    ) -> Result<(), Refusal> {
        let Remembered { entries, keys, .. } = &*self.remembered;
        let key = |page: &IndexPage, entry: &str| keys.hash_one((&page.path, entry));
        if lists.iter().any(|(_, page)| lock(entries).contains(&key(page, entry))) {
            return Ok(());
        }
        let mut reason = (*if_missing).to_owned();
        for &(format, ref page) in lists {
            let read = move |text: &str| format.entries(text);
            match self.fetch(lookup, page, read).await.and_then(|read| read.map_err(BadReply::new)) {
                Ok(listed) => {
                    let mut entries = lock(entries);
                    if entries.len() > MAX_REMEMBERED_ENTRIES {
                        entries.clear();
                    }
                    entries.extend(listed.iter().map(|entry| key(page, entry)));
                    if listed.contains(entry) {
                        return Ok(());
                    }
                }
                Err(why) => reason += &format!(" ({}: {why})", page_name(page)),
            }
        }
        Err(Refusal::forbidden(reason))
    }

    /// Pins the parents and BOMs of a pinned POM, in the lockfiles that pin it.
    async fn pin_needs(&self, lookup: Lookup<'_>, pinned: &Coordinates) -> Result<(), Refusal> {
        let (mut chain, mut seen) = (Vec::new(), HashSet::new());
        let mut next = Some(pinned.clone());
        while let Some(coordinates) = next.take().filter(|_| chain.len() <= MAX_ANCESTORS)
            && seen.insert(coordinates.page(&[]).path)
            && (chain.is_empty() || !self.is_withheld(lookup, &coordinates))
            && let Some(pom) = self.pom(lookup, &coordinates).await?
        {
            next.clone_from(&pom.parent);
            chain.push(pom);
        }
        let needs = Pom::needs(&Vec::from_iter(chain.iter().map(Arc::as_ref)));
        for Lockfile { lock, .. } in self.lockfiles.iter() {
            if lock.kind == self.listing.kind && lock.holds(&pinned.name, Some(&pinned.pin())) {
                for need in &needs {
                    lock.imply(&need.name, &need.pin());
                }
            }
        }
        Ok(())
    }

    /// Whether a rule denies a parent, or holds it for approval. Then the gateway does not fetch it either.
    fn is_withheld(&self, Lookup { connection, head, .. }: Lookup<'_>, parent: &Coordinates) -> bool {
        let Listing { kind, base, .. } = &*self.listing;
        let head = lookups::head_at(head, base.at(&parent.page(&base.path).path));
        let operation = Operation {
            name: Some(parent.name.clone()),
            ..Operation::new(Service::Registry(*kind), base.clone())
        };
        matches!(lookups::decide(connection, &head, &operation), LookupRuling::Denied | LookupRuling::Held)
    }

    /// Returns `None` if this repository does not give the POM, which another one may have.
    async fn pom(&self, lookup: Lookup<'_>, coordinates: &Coordinates) -> Result<Option<Arc<Pom>>, Refusal> {
        let page = coordinates.page(&self.listing.base.path);
        if let Some(pom) = lock(&self.remembered.poms).by_path.get(&page.path) {
            return Ok(Some(Arc::clone(pom)));
        }
        let read = |text: &str| (Pom::parse(text), text.len());
        let Ok((pom, bytes)) = self.fetch(lookup, &page, read).await else { return Ok(None) };
        let unreadable = |why| Refusal::forbidden(format!("{} cannot be read: {why}", page_name(&page)));
        let pom = Arc::new(pom.map_err(unreadable)?);
        let mut poms = lock(&self.remembered.poms);
        if poms.bytes > MAX_REMEMBERED_POM_BYTES {
            *poms = RememberedPoms::default();
        }
        poms.bytes += bytes;
        poms.by_path.insert(page.path, Arc::clone(&pom));
        Ok(Some(pom))
    }

    /// Fetches a page, and returns what `read` makes of its text off the gateway's thread.
    async fn fetch<T: Send + 'static>(
        &self,
        lookup: Lookup<'_>,
        page: &IndexPage,
        read: impl FnOnce(&str) -> T + Send + 'static,
    ) -> Result<T, BadReply> {
        let _permit = LOOKUP_PERMITS.acquire().await;
        let body = self.listing.fetch(lookup, page).await?.body;
        let read = move || {
            let mut bytes = Vec::new();
            body.take(MAX_PAGE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(BadReply::new)?;
            if bytes.len() > MAX_PAGE_BYTES {
                return Err(BadReply::new(format!("it is larger than {} MiB", MAX_PAGE_BYTES >> 20)));
            }
            // Old POMs are in Latin-1, and all that is read of them is ASCII.
            Ok(read(&String::from_utf8_lossy(&bytes)))
        };
        tokio::task::spawn_blocking(read).await.map_err(BadReply::new)?
    }
}

fn unnamed(database_host: &str) -> Refusal {
    Refusal::forbidden(format!(
        "the checksum database must be named by a rule without `locked`, as in files \"https://{database_host}\""
    ))
}

fn page_name(page: &IndexPage) -> &str {
    page.path.last().map(String::as_str).filter(|name| !name.is_empty()).unwrap_or("its directory")
}

/// Returns the form of a denial for a client that looks no further after a 403.
pub fn not_found_dialect(kind: RegistryKind, head: &RequestHead) -> Option<Dialect> {
    let client = head.header("user-agent").split('/').next().unwrap_or_default().to_ascii_lowercase();
    aee_registries::registry(kind).denies_as_not_found(&client).then(|| Dialect::new(NotFound))
}

/// Words a denial as plain text, with the status 404.
struct NotFound;

impl ErrorFormat for NotFound {
    fn render(&self, status: StatusCode, message: &str) -> RenderedError {
        RenderedError {
            status: if status == StatusCode::FORBIDDEN { StatusCode::NOT_FOUND } else { status },
            media_type: "text/plain; charset=utf-8",
            body: format!("{message}\n").into(),
        }
    }
}
