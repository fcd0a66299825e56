//! Hosts with inspected rules: the gateway ends TLS, reads each request, and lets Cedar decide.
//!
//! Nothing is resolved or dialled until a request has been allowed.

mod admission;
mod attributes;
pub mod authorizer;
pub mod body;
pub mod denial;
pub mod dialect;
pub mod events;
mod exchange;
mod fields;
mod forwarding;
pub mod head;
mod index;
mod memory_budget;
pub mod operation;
mod outgoing;
pub mod protocol;
mod renewal;
pub mod reply;
pub mod route;
pub mod server;
pub mod tickets;
pub mod upstream;
mod verify;
pub mod websocket;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use aee_plan::{Dial, Effect, Origin, Plan, Route, Verdict, WebRule};
use tokio::sync::OwnedSemaphorePermit;

use self::authorizer::Authorizer;
use self::index::Index;
use self::memory_budget::MemoryBudget;
use self::protocol::Protocol;
use self::tickets::Tickets;
use self::upstream::Upstream;
use crate::cache::Cache;
use crate::dial::Target;
use crate::location::Site;
use crate::rules::Cut;
use crate::{Authority, Context, Event, Secrets, Shared};

/// What inspection needs besides the rules and the protocols.
pub struct InspectorSettings {
    pub authority: Authority,
    pub secrets: Secrets,
    /// The directories that `.` and `~` stand for in a condition.
    pub workspace: String,
    pub home: String,
}

pub struct Inspector {
    authority: Arc<Authority>,
    pub secrets: Arc<Secrets>,
    pub judge: Authorizer,
    /// What this one denies waits for approval.
    asks: Authorizer,
    /// They are asked about a request in this order.
    pub protocols: Vec<Arc<dyn Protocol>>,
    pub tickets: Arc<Tickets>,

    pub routes: Vec<Route>,
    /// To where routes lead.
    upstreams: Cache<Site, Arc<Upstream>>,
    room: MemoryBudget,
    /// Reading the host's trust store takes a while, so it waits for the first allowed request.
    client: Arc<OnceLock<Result<verify::Configs, String>>>,
}

impl Inspector {
    pub fn new(
        network: &aee_plan::Network,
        settings: InspectorSettings,
        protocols: Vec<Arc<dyn Protocol>>,
    ) -> Self {
        let InspectorSettings { authority, secrets, workspace, home } = settings;
        let judge = Authorizer::new(network.inspect.clone(), workspace, home);
        Self {
            authority: Arc::new(authority),
            secrets: Arc::new(secrets),
            protocols,
            asks: judge.with_rules(network.ask.inspect.clone()),
            judge,
            tickets: Arc::default(),

            routes: network.routes.clone(),
            upstreams: Cache::default(),
            room: MemoryBudget::default(),
            client: Arc::default(),
        }
    }

    /// Returns the inspector for the rules of `plan`, which keeps what this one has learnt.
    pub fn renewed(&self, plan: &Plan) -> Self {
        let network = &plan.network;
        // They hold this inspector, which could otherwise never be freed.
        self.upstreams.clear();
        let reloaded =
            |protocol: &Arc<dyn Protocol>| protocol.reloaded(plan).unwrap_or_else(|| Arc::clone(protocol));
        Self {
            authority: Arc::clone(&self.authority),
            secrets: Arc::clone(&self.secrets),
            protocols: self.protocols.iter().map(reloaded).collect(),
            judge: self.judge.with_rules(network.inspect.clone()),
            asks: self.judge.with_rules(network.ask.inspect.clone()),
            tickets: Arc::clone(&self.tickets),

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
    /// The protocols that the rules on this host are about.
    protocols: Vec<Arc<dyn Protocol>>,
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

        let kinds = Vec::from_iter(inspector.kinds_at(dial));
        let is_spoken = |protocol: &&Arc<dyn Protocol>| {
            kinds.iter().any(|rule| protocol.speaks(rule.service))
                || (shared.supervisor.is_learning() && protocol.needs_no_rule())
        };
        let protocols = inspector.protocols.iter().filter(is_spoken).cloned().collect();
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
            protocols,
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
