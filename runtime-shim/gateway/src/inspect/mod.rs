//! Serves the hosts that have inspected rules: the gateway ends TLS, reads each request, and lets Cedar
//! decide.
//!
//! Nothing is resolved or dialled until a request has been allowed. A request goes from `server` through
//! `exchange` and `admission` to `forwarding`.

mod admission;
pub mod asking;
mod attributes;
pub mod authorizer;
pub mod body;
pub mod denial;
pub mod dialect;
pub mod events;
mod exchange;
mod fields;
mod forwarding;
pub mod frames;
pub mod head;
mod index;
mod lending;
mod memory_budget;
pub mod operation;
mod outcome;
mod outgoing;
pub mod placeholder_watch;
pub mod protocol;
mod reading;
mod recent_bytes;
mod refresh;
mod renewal;
pub mod reply;
pub mod route;
pub mod server;
pub mod sigv4;
pub mod tickets;
mod undecided;
pub mod upstream;
pub mod verify;
pub mod websocket;

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use aee_plan::{Dial, Effect, Origin, Plan, Route, Verdict, WebRule};
use tokio::sync::OwnedSemaphorePermit;

use self::authorizer::Authorizer;
use self::index::RuleIndex;
use self::memory_budget::MemoryBudget;
use self::protocol::Protocol;
use self::recent_bytes::RecentBytes;
use self::tickets::Tickets;
use self::upstream::Upstream;
use crate::cache::Cache;
use crate::dial::DialTarget;
use crate::event::{Event, RequestDecision};
use crate::location::Site;
use crate::rules::{CloseSignal, NetworkRules};
use crate::{Authority, Definitions, Secrets, TaskContext};

/// What inspection needs besides the rules and the protocols.
pub struct InspectorSettings {
    pub authority: Authority,
    pub secrets: Arc<Secrets>,
    pub definitions: Arc<Definitions>,
    /// The directories that `.` and `~` stand for in a condition.
    pub workspace: String,
    pub home: String,
}

/// One policy's inspected rules, and the state that all inspected connections share.
pub struct Inspector {
    authority: Arc<Authority>,
    pub secrets: Arc<Secrets>,
    pub definitions: Arc<Definitions>,
    pub authorizer: Authorizer,
    /// The `ask` rules, which are compiled as denials. What this authorizer denies waits for approval.
    pub ask_authorizer: Authorizer,
    /// The sources of labels, which are compiled as denials too.
    pub source_authorizer: Authorizer,
    /// The protocols are asked about a request in this order.
    pub protocols: Vec<Arc<dyn Protocol>>,
    pub tickets: Arc<Tickets>,

    pub routes: Vec<Route>,
    /// The connections to the sites that routes lead to.
    upstreams: Cache<Site, Arc<Upstream>>,
    memory_budget: MemoryBudget,
    /// Reading the host's trust store takes a while, so it waits for the first allowed request.
    tls_configs: Arc<OnceLock<Result<verify::ClientConfigs, verify::TlsSetupError>>>,
}

impl Inspector {
    pub fn new(
        network: &aee_plan::Network,
        settings: InspectorSettings,
        protocols: Vec<Arc<dyn Protocol>>,
    ) -> Self {
        let InspectorSettings { authority, secrets, definitions, workspace, home } = settings;
        let [authorizer, ask_authorizer, source_authorizer] =
            authorizers(&Authorizer::new(Vec::new(), workspace, home), network);
        Self {
            authority: Arc::new(authority),
            secrets,
            definitions,
            protocols,
            ask_authorizer,
            source_authorizer,
            authorizer,
            tickets: Arc::default(),

            routes: network.routes.clone(),
            upstreams: Cache::default(),
            memory_budget: MemoryBudget::default(),
            tls_configs: Arc::default(),
        }
    }

    /// Returns the inspector for the rules of `plan`, which keeps what this one has learnt.
    pub fn renewed(&self, plan: &Plan) -> Self {
        let network = &plan.network;
        // The upstreams hold this inspector, which could otherwise never be freed.
        self.upstreams.clear();
        let [authorizer, ask_authorizer, source_authorizer] = authorizers(&self.authorizer, network);
        let reloaded =
            |protocol: &Arc<dyn Protocol>| protocol.reloaded(plan).unwrap_or_else(|| Arc::clone(protocol));
        Self {
            authority: Arc::clone(&self.authority),
            secrets: Arc::clone(&self.secrets),
            definitions: Arc::clone(&self.definitions),
            protocols: self.protocols.iter().map(reloaded).collect(),
            authorizer,
            ask_authorizer,
            source_authorizer,
            tickets: Arc::clone(&self.tickets),

            routes: network.routes.clone(),
            upstreams: Cache::default(),
            memory_budget: self.memory_budget.clone(),
            tls_configs: Arc::clone(&self.tls_configs),
        }
    }

    fn upstream(self: &Arc<Self>, rules: &Arc<NetworkRules>, site: &Site) -> Arc<Upstream> {
        let open = || Arc::new(Upstream::new(rules, self, &Arc::new(DialTarget::inspected(site))));
        self.upstreams.get(site).unwrap_or_else(|| self.upstreams.insert(site.clone(), open()))
    }

    /// Returns the rules that decide, those that ask, and those that give labels.
    pub fn authorizers(&self) -> [&Authorizer; 3] {
        [&self.authorizer, &self.ask_authorizer, &self.source_authorizer]
    }

    /// Returns the rules that make this host and port inspected.
    pub fn rules_at<'a>(&'a self, dial: Dial<'a>) -> impl Iterator<Item = &'a WebRule> {
        self.find_rules(dial, RuleIndex::all)
    }

    /// Returns one rule of each kind among those of `rules_at`. `RuleIndex::kinds` says what a kind is.
    pub fn rule_kinds_at<'a>(&'a self, dial: Dial<'a>) -> impl Iterator<Item = &'a WebRule> {
        self.find_rules(dial, RuleIndex::kinds)
    }

    fn find_rules<'a>(
        &'a self,
        dial: Dial<'a>,
        find: fn(&RuleIndex, Dial<'_>) -> BTreeSet<usize>,
    ) -> impl Iterator<Item = &'a WebRule> {
        let candidates = self
            .authorizers()
            .into_iter()
            .flat_map(move |authorizer| authorizer.rules_at_positions(find(&authorizer.index, dial)));
        candidates.filter(move |rule| applies_to_host(rule, dial))
    }
}

/// Makes the authorizers that [`Inspector::authorizers`] lists.
fn authorizers(template: &Authorizer, network: &aee_plan::Network) -> [Authorizer; 3] {
    [&network.inspect, &network.ask.inspect, &network.label_sources.inspect]
        .map(|rules| template.with_rules(rules.clone(), &network.held))
}

fn applies_to_host(rule: &WebRule, dial: Dial<'_>) -> bool {
    rule.urls.iter().chain(&rule.files).any(|url| url.is_at(dial, rule.effect == Effect::Allow))
}

/// One connection from the sandbox, under one policy.
pub struct Connection {
    pub rules: Arc<NetworkRules>,
    pub inspector: Arc<Inspector>,
    pub target: Arc<DialTarget>,
    secure: bool,
    /// The `connect` rule that covers every request here.
    pub connect_rule: Option<Origin>,
    /// No rule names this host and port, so nothing passes.
    is_unnamed: bool,
    /// Some rule sends a secret to this host.
    host_gets_secret: bool,
    /// Some rule on this host has a condition on a body.
    reads_bodies: bool,
    /// The protocols that the rules on this host are about.
    protocols: Vec<Arc<dyn Protocol>>,
    pub upstream: Upstream,
    recent_bytes: RecentBytes,
    context: TaskContext,
    close_signal: CloseSignal,
    permit: Arc<OwnedSemaphorePermit>,
}

impl Connection {
    fn new(
        context: TaskContext,
        target: Arc<DialTarget>,
        secure: bool,
        (recent_bytes, close_signal, permit): (RecentBytes, CloseSignal, Arc<OwnedSemaphorePermit>),
    ) -> Option<Self> {
        let rules = Arc::clone(&context.policy.rules);
        let dial = target.dial();
        let inspector = Arc::clone(context.policy.inspector.as_ref()?);

        let kinds = Vec::from_iter(inspector.rule_kinds_at(dial));
        let is_unnamed = kinds.is_empty() && matches!(rules.connect_table.decide(dial), Verdict::Default);
        let is_spoken = |protocol: &&Arc<dyn Protocol>| {
            kinds.iter().any(|rule| protocol.speaks(rule.service))
                || ((rules.supervisor.is_learning() || is_unnamed) && protocol.needs_no_rule())
        };
        let protocols = inspector.protocols.iter().filter(is_spoken).cloned().collect();
        let host_gets_secret = kinds.iter().any(|rule| rule.with.is_some());
        let reads_bodies = kinds.into_iter().any(attributes::reads_body);
        Some(Self {
            connect_rule: if let Verdict::Allowed(origin) = rules.connect_table.decide(dial) {
                Some(origin.clone())
            } else {
                None
            },
            upstream: Upstream::new(&rules, &inspector, &target),
            target,
            is_unnamed,
            reads_bodies,
            host_gets_secret,
            protocols,
            secure,
            rules,
            inspector,
            recent_bytes,
            context,
            close_signal,
            permit,
        })
    }

    /// Returns the same connection under the rules in force, or `None` if those have not changed.
    fn refreshed(&self) -> Option<Self> {
        (!self.context.is_current()).then(|| self.under(self.context.refreshed())).flatten()
    }

    /// Returns the same connection under the rules of `context`.
    fn under(&self, context: TaskContext) -> Option<Self> {
        let line = (self.recent_bytes.clone(), Arc::clone(&self.close_signal), Arc::clone(&self.permit));
        Self::new(context, Arc::clone(&self.target), self.secure, line)
    }

    /// Returns the site as it was dialled.
    fn site(&self) -> Site {
        let host = self.target.name.clone().unwrap_or_else(|| self.target.dialled.ip().to_string());
        Site::new(self.secure, &host, Some(self.target.dialled.port()))
    }

    /// Returns the decision on a request here, to be filled in: it is allowed, by no rule and with no secret.
    pub fn decision<'a>(
        &'a self,
        method: &'a http::Method,
        url: &'a str,
        request: &'a str,
    ) -> RequestDecision<'a> {
        RequestDecision {
            dial: self.target.dial(),
            method: method.as_str(),
            url,
            request,
            rule: None,
            refusal: None,
            would_allow: None,
            quiet: false,
            secret: None,
        }
    }

    pub fn notice(&self, text: String) {
        self.rules.supervisor.record(&Event::Notice(text));
    }
}
