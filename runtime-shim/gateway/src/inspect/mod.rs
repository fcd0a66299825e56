//! Hosts with inspected rules: the gateway ends TLS, reads each request, and lets Cedar decide.
//!
//! Nothing is resolved or dialled until a request has been allowed.

mod admission;
mod attributes;
pub mod body;
pub mod claim;
pub mod denial;
pub mod events;
mod exchange;
mod fields;
pub mod head;
pub mod judge;
mod outgoing;
pub mod reply;
mod server;
pub mod tickets;
pub mod upstream;
mod verify;
mod websocket;

use std::sync::{Arc, OnceLock};

use aee_lockfile::Lock;
use aee_plan::{Dial, Effect, Network, Origin, Route, Service, WebRule};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::judge::Judge;
pub use self::server::serve;
use self::tickets::Tickets;
use self::upstream::Upstream;
use crate::cache::Cache;
use crate::dial::Target;
use crate::location::Site;
use crate::registry::Registries;
use crate::{Authority, Event, Secrets, Shared};

/// Requests whose bodies are being parsed at once, which bounds the memory that they take.
const PARSED_AT_ONCE: usize = 16;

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
    authority: Authority,
    pub secrets: Secrets,
    pub judge: Judge,
    pub registries: Registries,
    pub tickets: Tickets,
    pub routes: Vec<Route>,
    /// To where routes lead.
    upstreams: Cache<Site, Arc<Upstream>>,
    parsing: Semaphore,
    /// Reading the host's trust store takes a while, so it waits for the first allowed request.
    client: OnceLock<Result<verify::Configs, String>>,
}

impl Inspector {
    pub fn new(network: &Network, inspection: Inspection) -> Self {
        let rules = network.inspect.clone();
        let Inspection { authority, secrets, lockfiles, workspace, home } = inspection;
        Self {
            authority,
            secrets,
            registries: Registries::new(&rules, lockfiles),
            judge: Judge::new(rules, workspace, home),
            tickets: Tickets::default(),
            routes: network.routes.clone(),
            upstreams: Cache::default(),
            parsing: Semaphore::new(PARSED_AT_ONCE),
            client: OnceLock::new(),
        }
    }

    fn upstream(self: &Arc<Self>, shared: &Arc<Shared>, site: &Site) -> Arc<Upstream> {
        let open = || Arc::new(Upstream::new(shared, self, &Arc::new(Target::inspected(site))));
        self.upstreams.get(site).unwrap_or_else(|| self.upstreams.keep(site.clone(), open()))
    }

    /// Those that make this host and port inspected.
    pub fn rules_at<'a>(&'a self, dial: Dial<'a>) -> impl Iterator<Item = &'a WebRule> {
        let names = move |rule: &&WebRule| {
            rule.urls.iter().chain(&rule.files).any(|url| url.is_at(dial, rule.effect == Effect::Allow))
        };
        self.judge.rules().filter(names)
    }
}

/// One connection from the sandbox.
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
    _held: (crate::Context, OwnedSemaphorePermit),
}

impl Connection {
    /// As it was dialled.
    fn site(&self) -> Site {
        let host = self.target.name.clone().unwrap_or_else(|| self.target.dialled.ip().to_string());
        Site::new(self.secure, &host, Some(self.target.dialled.port()))
    }

    pub fn notice(&self, text: String) {
        self.shared.supervisor.record(&Event::Notice(text));
    }
}
