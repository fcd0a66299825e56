//! Package registries. Only downloads are recognised, so nothing can be published.
//!
//! A file's path leaves only if its lockfile or the registry's own index names it, or if it
//! is in the usual form with a plain version, under a rule that leaves the package's name open anyway.

mod cargo;
mod listing;
pub mod npm;
pub mod pip;

use std::collections::HashMap;
use std::sync::Arc;

use aee_plan::{Effect, Service, Url, WebRule};

use self::listing::Listing;
pub use self::listing::Proof;
use crate::Lockfile;
use crate::inspect::head::Head;
use crate::inspect::parsed_request::{Carry, Dialect, Operation, ParsedRequest, Rebuilt, Refusal, Sending};
use crate::inspect::tickets::is_under;
use crate::location::Location;

const MAX_NAME_BYTES: usize = 214;
const JSON: &str = "application/json";

pub struct Registries {
    all: Vec<Arc<Registry>>,
    pub lockfiles: Arc<[Lockfile]>,
    /// The package and version of each URL that a lockfile spells out.
    downloads: HashMap<(Service, String), (String, String)>,
}

/// What all the rules on one registry have in common.
pub struct Registry {
    service: Service,
    base: Location,
    files: Vec<Url>,
    /// Some rule takes any package's name.
    open: bool,
    listing: Listing,
}

/// What a path asks a registry for.
struct Wanted {
    /// `None` for the registry's own settings.
    name: Option<String>,
    version: Option<String>,
    kind: Kind,
}

enum Kind {
    /// A page of the index, where we would ask for it, and the types to accept.
    Page(Location, &'static str),
    /// With where its name and version alone would put it.
    File(Option<Location>),
    Other,
}

impl Registries {
    pub fn new(rules: &[WebRule], lockfiles: Arc<[Lockfile]>) -> Self {
        let (mut all, mut known) = (Vec::new(), HashMap::new());
        for (rule, url) in rules
            .iter()
            .filter(|rule| rule.service.is_registry())
            .flat_map(|rule| rule.urls.iter().map(move |url| (rule, url)))
        {
            let Some(base) = Location::of_rule(url) else { continue };
            let position = *known.entry((rule.service, &url.text)).or_insert_with(|| {
                all.push(Registry {
                    service: rule.service,
                    base,
                    files: Vec::new(),
                    open: false,
                    listing: Listing::default(),
                });
                all.len() - 1
            });
            let Some(registry) = all.get_mut(position) else { continue };
            registry.files.extend(
                rule.files
                    .iter()
                    .filter(|files| !registry.files.contains(files))
                    .cloned()
                    .collect::<Vec<_>>(),
            );
            registry.open |= rule.effect == Effect::Allow && rule.names.is_empty() && rule.locked.is_empty();
        }
        // Where one registry lies inside another, a path is read by the inner one first.
        all.sort_by_key(|registry| std::cmp::Reverse(registry.base.path.len()));
        let downloads = lockfiles.iter().flat_map(|file| {
            let each = file.lock.downloads.iter();
            each.filter_map(|(url, name, version)| {
                Some((
                    (file.service, Location::of_link(&url.parse().ok()?)?.to_string()),
                    (name.clone(), version.clone()),
                ))
            })
        });
        Self { all: all.into_iter().map(Arc::new).collect(), downloads: downloads.collect(), lockfiles }
    }

    pub fn claims(&self, head: &Head) -> impl Iterator<Item = ParsedRequest> {
        self.all
            .iter()
            .filter(|_| matches!(head.verb(), "GET" | "HEAD"))
            .filter_map(|registry| self.claim(registry, head))
    }

    fn claim(&self, registry: &Arc<Registry>, head: &Head) -> Option<ParsedRequest> {
        let (Registry { service, base, .. }, asked) = (&**registry, &head.location);
        let at_home = asked.site.is(&base.site);
        if !at_home && !registry.files.iter().any(|files| is_under(asked, files)) {
            return None;
        }
        // Some servers drop what follows a `;`, so a `deny` must see the name without it.
        let names: Vec<_> = asked.names().into_iter().flat_map(|name| name.split(';').take(1)).collect();
        let is_base =
            |start: &[&str]| start.iter().zip(&base.path).all(|(name, own)| name.eq_ignore_ascii_case(own));
        let inside = names
            .split_at_checked(base.path.len())
            .filter(|(start, _)| at_home && is_base(start))
            .map(|(_, rest)| rest);
        let Wanted { name, mut version, mut kind } = match service {
            Service::Npm => npm::wanted(base, inside, &names, head)?,
            Service::Pip => pip::wanted(base, inside, &names, head)?,
            _ => cargo::wanted(base, inside, &names)?,
        };
        // A lockfile may come with a cloned repository, so it vouches only for a path that names its package.
        let agrees = |(own, pinned): &&(String, String)| {
            name.as_ref() == Some(own) && version.as_ref().is_none_or(|version| version == pinned)
        };
        if let Some((_, pinned)) = self
            .downloads
            .get(&(*service, asked.to_string()))
            .filter(agrees)
            .filter(|_| !matches!(kind, Kind::Page(..)))
        {
            (version, kind) = (Some(pinned.clone()), Kind::File(Some(asked.clone())));
        }
        let holding = self.lockfiles.iter().filter(|file| file.service == *service);
        let holding = holding.filter(|file| {
            name.as_ref().is_some_and(|name| file.lock.holds(*service, name, version.as_deref()))
        });
        let locked: Vec<_> = holding.map(|file| file.name.clone()).collect();
        // A Python pin admits many spellings, and any text after a `+`.
        let pinned = !locked.is_empty() && (*service != Service::Pip || !matches!(kind, Kind::Page(..)));
        let vouched = pinned
            || version
                .as_deref()
                .is_none_or(|version| (registry.open || !locked.is_empty()) && is_plain(version));
        let request = |location: &Location, accept| Rebuilt {
            secret: if at_home { Carry::Always } else { Carry::IfPresented },
            ..Rebuilt::new(head, location.encoded_path(), agent(*service), accept)
        };
        let proof = |vouched| {
            Some(Proof {
                registry: Arc::clone(registry),
                name: name.clone()?,
                version: version.clone()?,
                vouched,
            })
        };
        let sending = match kind {
            _ if asked.path.iter().any(|name| name.contains(';')) => {
                Sending::Refused(Refusal::forbidden("its path has a `;`, which servers read differently"))
            }
            Kind::Page(..) if head.has_query() => Sending::Refused(Refusal::unsent_query()),
            Kind::Page(location, accept) if vouched => request(&location, accept).into(),
            Kind::Page(location, accept) => {
                Rebuilt { proof: proof(false), ..request(&location, accept) }.into()
            }
            Kind::File(Some(location)) if vouched && !head.has_query() => request(&location, "*/*").into(),
            Kind::File(_) => Rebuilt { proof: Some(proof(vouched)?), ..request(asked, "*/*") }.into(),
            Kind::Other => Sending::Refused(Refusal::forbidden("it is not a download that an install makes")),
        };
        let dialect = if *service == Service::Npm { Dialect::Json } else { Dialect::Text };
        Some(ParsedRequest {
            parts: vec![Operation { name, locked, ..Operation::new(*service, base.clone()) }],
            sending,
            dialect,
        })
    }
}

/// What package managers ask by themselves and do without: audits, and whether they are out of date.
pub fn is_chatter(head: &Head) -> bool {
    let names = head.location.names();
    let agent = head.header("user-agent").split('/').next().unwrap_or_default();
    let about_itself = ["npm", "pnpm", "yarn", "pip"].contains(&agent)
        && names.iter().rfind(|name| !name.is_empty()) == Some(&agent);
    about_itself || names.windows(4).any(|four| four == ["-", "npm", "v1", "security"])
}

fn agent(service: Service) -> &'static str {
    match service {
        Service::Npm => "npm/10 (aee)",
        Service::Pip => "pip/24 (aee)",
        _ => "cargo/1 (aee)",
    }
}

/// Three short numbers.
fn is_plain(version: &str) -> bool {
    let short = |number: &str| {
        number.parse::<u16>().is_ok_and(|parsed| parsed < 10_000 && parsed.to_string() == number)
    };
    version.split('.').count() == 3 && version.split('.').all(short)
}

/// Of letters, digits and `marks`.
fn is_name(text: &str, marks: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}
