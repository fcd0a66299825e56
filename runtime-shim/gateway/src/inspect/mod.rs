//! Hosts with inspected rules: the gateway ends TLS, reads each request, and lets Cedar decide.
//!
//! Nothing is resolved or dialled until a request has been allowed.

mod admission;
mod attributes;
pub mod authorizer;
pub mod body;
pub mod denial;
pub mod events;
mod exchange;
mod fields;
pub mod head;
mod index;
mod memory_budget;
mod outgoing;
pub mod parsed_request;
mod renewal;
pub mod reply;
pub mod server;
pub mod tickets;
pub mod upstream;
mod verify;
pub mod websocket;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use aee_lockfile::Lock;
use aee_plan::{Dial, Effect, Network, Origin, Route, Service, Verdict, WebRule};
use tokio::sync::OwnedSemaphorePermit;

use self::authorizer::Authorizer;
use self::index::Index;
use self::memory_budget::MemoryBudget;
use self::tickets::Tickets;
use self::upstream::Upstream;
use crate::cache::Cache;
use crate::dial::Target;
use crate::git::locks::Cursors;
use crate::location::Site;
use crate::registry::Registries;
use crate::rules::Cut;
use crate::{Authority, Context, Event, Secrets, Shared};

/// What the supervisor prepared for inspected rules, before the launch.
pub struct Inspection {
    pub authority: Authority,
    pub secrets: Secrets,
    pub lockfiles: Vec<Lockfile>,
    /// What `.` and `~` stand for.
    pub workspace: String,
    pub home: String,
}

pub struct Lockfile {
    /// As the rule spells it.
    pub name: String,
    pub service: Service,
    pub lock: Lock,
}

pub struct Inspector {
    authority: Arc<Authority>,
    pub secrets: Arc<Secrets>,
    pub judge: Authorizer,
    /// What this one denies waits for approval.
    asks: Authorizer,
    pub registries: Arc<Registries>,
    pub tickets: Arc<Tickets>,
    pub cursors: Arc<Cursors>,
    pub routes: Vec<Route>,
    /// To where routes lead.
    upstreams: Cache<Site, Arc<Upstream>>,
    room: MemoryBudget,
    /// Reading the host's trust store takes a while, so it waits for the first allowed request.
    client: Arc<OnceLock<Result<verify::Configs, String>>>,
}

impl Inspector {
    pub fn new(network: &Network, inspection: Inspection) -> Self {
        let Inspection { authority, secrets, lockfiles, workspace, home } = inspection;
        let judge = Authorizer::new(network.inspect.clone(), workspace, home);
        Self {
            authority: Arc::new(authority),
            secrets: Arc::new(secrets),
            registries: Arc::new(Registries::new(&network.inspect, lockfiles.into())),
            asks: judge.with_rules(network.ask.inspect.clone()),
            judge,
            tickets: Arc::default(),
            cursors: Arc::default(),
            routes: network.routes.clone(),
            upstreams: Cache::default(),
            room: MemoryBudget::default(),
            client: Arc::default(),
        }
    }

    /// With other rules. What the registries have listed is kept if their rules are the same.
    pub fn renewed(&self, network: &Network) -> Self {
        // They hold this inspector, which could otherwise never be freed.
        self.upstreams.clear();
        let of_registries = |rule: &&WebRule| rule.service.is_registry();
        let [old, new] = [self.judge.rules().collect(), Vec::from_iter(&network.inspect)]
            .map(|rules| renewal::meanings(rules.into_iter().filter(of_registries)));
        Self {
            authority: Arc::clone(&self.authority),
            secrets: Arc::clone(&self.secrets),
            registries: match old == new {
                true => Arc::clone(&self.registries),
                false => Arc::new(Registries::new(&network.inspect, Arc::clone(&self.registries.lockfiles))),
            },
            judge: self.judge.with_rules(network.inspect.clone()),
            asks: self.judge.with_rules(network.ask.inspect.clone()),
            tickets: Arc::clone(&self.tickets),
            cursors: Arc::clone(&self.cursors),
            routes: network.routes.clone(),
            upstreams: Cache::default(),
            room: self.room.clone(),
            client: Arc::clone(&self.client),
        }
    }

    fn upstream(self: &Arc<Self>, shared: &Arc<Shared>, site: &Site) -> Arc<Upstream> {
        let open = || Arc::new(Upstream::new(shared, self, &Arc::new(Target::inspected(site))));
        self.upstreams.get(site).unwrap_or_else(|| self.upstreams.keep(site.clone(), open()))
    }

    /// Those that make this host and port inspected.
    pub fn rules_at<'a>(&'a self, dial: Dial<'a>) -> impl Iterator<Item = &'a WebRule> {
        self.found(dial, Index::all)
    }

    /// One of each kind among them.
    pub fn kinds_at<'a>(&'a self, dial: Dial<'a>) -> impl Iterator<Item = &'a WebRule> {
        self.found(dial, Index::kinds)
    }

    fn found<'a>(
        &'a self,
        dial: Dial<'a>,
        find: fn(&Index, Dial<'_>) -> BTreeSet<usize>,
    ) -> impl Iterator<Item = &'a WebRule> {
        let near =
            [&self.judge, &self.asks].into_iter().flat_map(move |judge| judge.at(find(&judge.index, dial)));
        near.filter(move |rule| names(rule, dial))
    }
}

fn names(rule: &WebRule, dial: Dial<'_>) -> bool {
    rule.urls.iter().chain(&rule.files).any(|url| url.is_at(dial, rule.effect == Effect::Allow))
}

/// One connection from the sandbox, under one policy.
pub struct Connection {
    pub shared: Arc<Shared>,
    pub inspector: Arc<Inspector>,
    pub target: Arc<Target>,
    secure: bool,
    /// The `connect` rule that covers every request here.
    pub covered_by: Option<Origin>,
    /// Some rule sends a secret to this host.
    knows_secret: bool,
    /// Some rule on this host has a condition on a body.
    reads_bodies: bool,
    /// Of the rules on this host.
    pub services: Vec<Service>,
    pub upstream: Upstream,
    recent: server::Recent,
    context: Context,
    cut: Cut,
    permit: Arc<OwnedSemaphorePermit>,
}

impl Connection {
    fn new(
        context: Context,
        target: Arc<Target>,
        secure: bool,
        (recent, cut, permit): (server::Recent, Cut, Arc<OwnedSemaphorePermit>),
    ) -> Option<Self> {
        let (shared, dial) = (Arc::clone(&context.shared), target.dial());
        let inspector = Arc::clone(shared.inspector.as_ref()?);
        let mut services = Vec::from_iter(shared.supervisor.is_learning().then_some(Service::GitFetch));
        let kinds = Vec::from_iter(inspector.kinds_at(dial));
        for rule in &kinds {
            services.extend((!services.contains(&rule.service)).then_some(rule.service));
        }
        let knows_secret = kinds.iter().any(|rule| rule.with.is_some());
        let reads_bodies = kinds.into_iter().any(attributes::reads_body);
        Some(Self {
            covered_by: if let Verdict::Allowed(origin) = shared.table.decide(dial) {
                Some(origin.clone())
            } else {
                None
            },
            upstream: Upstream::new(&shared, &inspector, &target),
            target,
            reads_bodies,
            knows_secret,
            services,
            secure,
            shared,
            inspector,
            recent,
            context,
            cut,
            permit,
        })
    }

    /// The same connection, if other rules are in force by now.
    fn refreshed(&self) -> Option<Self> {
        let line = || (self.recent.clone(), Arc::clone(&self.cut), Arc::clone(&self.permit));
        let renew = || Self::new(self.context.refreshed(), Arc::clone(&self.target), self.secure, line());
        (!self.context.is_current()).then(renew).flatten()
    }

    /// As it was dialled.
    fn site(&self) -> Site {
        let host = self.target.name.clone().unwrap_or_else(|| self.target.dialled.ip().to_string());
        Site::new(self.secure, &host, Some(self.target.dialled.port()))
    }

    pub fn notice(&self, text: String) {
        self.shared.supervisor.record(&Event::Notice(text));
    }
}
