//! Asks the compiled Cedar policy about one operation of a request.
//!
//! A rule whose URLs do not match cannot apply, so only the others are parsed and asked. Cedar skips a policy
//! that fails, even a `forbid`, so here any failure denies.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use aee_plan::path_variants::{Match, PathVariants};
use aee_plan::{CONNECT_COVERS, Caller, Effect, Labels, MatchKey, Origin, Segment, Service, Url, WebRule};
use cedar_policy::{
    Context, Decision, Entities, Entity, EntityId, EntityUid, Policy, PolicyId, PolicySet, Request,
    RestrictedExpression as Expression,
};
use serde_json::Value;

pub use super::attributes::RequestFacts;
use super::index::RuleIndex;
use crate::cache::Cache;
use crate::location::Location;

/// The answer to a query with a longer string in it is not cached.
const MAX_CACHED_STRING_BYTES: usize = 256;

/// A cached value weighs one more entry for each this many rules that it covers.
const RULES_PER_CACHE_ENTRY: usize = 64;

/// Cedar could not be asked, or failed on the query.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct EvaluationError(String);

impl EvaluationError {
    fn new(reason: impl ToString) -> Self {
        Self(reason.to_string())
    }
}

/// Decides operations by one list of rules.
pub struct Authorizer {
    rules: Vec<CompiledRule>,
    workspace: String,
    home: String,
    /// The labels that the sandbox holds, for Cedar's context.
    labels: Labels,
    pub index: RuleIndex,
    policy_sets: Cache<Vec<usize>, Arc<PolicySet>>,
    /// Cedar is a function of its input, so the same query needs evaluating only once.
    answers: Cache<CedarQuery, (bool, Vec<usize>)>,
    base: OnceLock<Option<CedarBase>>,
}

struct CompiledRule {
    rule: WebRule,
    /// The path patterns of the rule's URLs, and then those of its exceptions.
    patterns: OnceLock<Vec<PathVariants<Segment>>>,
    policy: OnceLock<Option<Policy>>,
}

/// The policy and the entities that every query shares.
struct CedarBase {
    connect: Policy,
    entities: Entities,
    sandbox: EntityUid,
    network: EntityUid,
    actions: HashMap<Service, EntityUid>,
}

/// Everything that Cedar's answer depends on. Rules are given by their positions.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct CedarQuery {
    service: Option<Service>,
    rules: Vec<usize>,
    method: String,
    operation: String,
    opening: bool,
    connect_allowed: bool,
    surely: BTreeSet<MatchKey>,
    possibly: BTreeSet<MatchKey>,
    /// The values that conditions read, each under its record and key in Cedar's context.
    values: Vec<((&'static str, String), Value)>,
}

/// The decision on one operation.
pub enum Ruling<'a> {
    /// These rules allow it: first those with a secret, then those of its own service. If there are none, a
    /// `connect` rule does.
    Allowed(Vec<&'a WebRule>),
    Denied(&'a WebRule),
    /// No rule allows it. These are the `allow` rules that name its URL.
    Default(Vec<&'a WebRule>),
    /// The policy could not be evaluated, which denies.
    Failed(EvaluationError),
}

impl Authorizer {
    pub fn new(rules: Vec<WebRule>, workspace: String, home: String) -> Self {
        let index = RuleIndex::new(&rules);
        let count = rules.len();
        let rules = rules
            .into_iter()
            .map(|rule| CompiledRule { rule, patterns: OnceLock::new(), policy: OnceLock::new() })
            .collect();
        Self {
            rules,
            workspace,
            home,
            labels: Labels::new(),
            index,
            policy_sets: Cache::default(),
            answers: Cache::with_extra_capacity(count),
            base: OnceLock::new(),
        }
    }

    /// Returns an authorizer for other rules and labels, with the same workspace and home.
    pub fn with_rules(&self, rules: Vec<WebRule>, labels: &Labels) -> Self {
        Self { labels: labels.clone(), ..Self::new(rules, self.workspace.clone(), self.home.clone()) }
    }

    /// Returns each source that the operation matches, where this authorizer has the sources of labels. If Cedar
    /// fails, all that name its URL count.
    pub fn matching_sources(&self, facts: &RequestFacts<'_>, caller: Option<&Caller>) -> Vec<&Origin> {
        if self.rules.is_empty() || facts.operation.matched.contains(&MatchKey::Listing) {
            return Vec::new();
        }
        let query = self.query(facts, caller, false);
        let positions = match query.rules.is_empty() {
            true => Vec::new(),
            false => self.answer(&query).map_or(query.rules, |(_, reasons)| reasons),
        };
        self.rules_at_positions(positions).map(|rule| &rule.origin).collect()
    }

    /// Returns the rule that holds the operation, where this authorizer has the `ask` rules. A handshake or a
    /// list asks for nothing yet, and is never held.
    pub fn ask_rule(
        &self,
        facts: &RequestFacts<'_>,
        caller: Option<&Caller>,
    ) -> Result<Option<&Origin>, Ruling<'_>> {
        if self.rules.is_empty()
            || facts.operation.is_handshake()
            || facts.operation.matched.contains(&MatchKey::Listing)
        {
            return Ok(None);
        }
        match self.decide(facts, caller, false) {
            Ruling::Denied(rule) => Ok(Some(&rule.origin)),
            failed @ Ruling::Failed(_) => Err(failed),
            Ruling::Allowed(_) | Ruling::Default(_) => Ok(None),
        }
    }

    pub fn rules(&self) -> impl Iterator<Item = &WebRule> {
        self.rules.iter().map(|compiled| &compiled.rule)
    }

    /// Returns the rules of `service` whose URLs may name `location`.
    pub fn rules_naming(&self, service: Service, location: &Location) -> Vec<&WebRule> {
        let mut query = CedarQuery::default();
        self.add_matching_rules(service, location, &mut query);
        self.rules_at_positions(&query.rules).collect()
    }

    /// Decides one operation. `connect_allowed` says that a `connect` rule covers its host.
    pub fn decide(
        &self,
        facts: &RequestFacts<'_>,
        caller: Option<&Caller>,
        connect_allowed: bool,
    ) -> Ruling<'_> {
        let query = self.query(facts, caller, connect_allowed);
        let (allowed, reasons) = match self.answer(&query) {
            Ok(answer) => answer,
            Err(error) => return Ruling::Failed(error),
        };
        let mut reasons: Vec<_> = self.rules_at_positions(&reasons).collect();
        reasons.sort_by_key(|rule| (rule.with.is_none(), rule.service == Service::Http));
        match reasons.first() {
            _ if allowed => Ruling::Allowed(reasons),
            Some(rule) => Ruling::Denied(rule),
            None => Ruling::Default(
                self.rules_at_positions(&query.rules)
                    .filter(|rule| rule.effect == Effect::Allow && rule.service == facts.operation.service)
                    .collect(),
            ),
        }
    }

    fn answer(&self, query: &CedarQuery) -> Result<(bool, Vec<usize>), EvaluationError> {
        self.answers.get(query).map_or_else(|| self.evaluate(query), Ok)
    }

    fn query(&self, facts: &RequestFacts<'_>, caller: Option<&Caller>, connect_allowed: bool) -> CedarQuery {
        let RequestFacts { head, operation, .. } = facts;
        let mut query = CedarQuery {
            service: Some(operation.service),
            method: head.map_or("", |head| head.verb()).to_owned(),
            operation: if operation.service == Service::Http {
                String::new()
            } else {
                operation.verb.clone()
            },
            opening: operation.is_handshake(),
            connect_allowed,
            ..CedarQuery::default()
        };
        if let Some(server) = operation.server() {
            query.rules.extend(
                (0..)
                    .zip(self.rules())
                    .filter(|(_, rule)| rule.servers.contains(server))
                    .map(|(position, _)| position),
            );
        } else if operation.service != Service::Http {
            self.add_matching_rules(operation.service, &operation.target, &mut query);
        }
        if let Some(head) = head {
            self.add_matching_rules(Service::Http, &head.location, &mut query);
        }

        let rules = Vec::from_iter(self.rules_at_positions(&query.rules));
        let mut values = BTreeMap::new();
        for rule in &rules {
            for name in rule.names.iter().chain(&rule.except_names) {
                query.record_match(|| name.match_key(), operation.match_name(name));
            }
            for program in &rule.by {
                let found = caller
                    .map(|caller| if caller.known_as.contains(program) { Match::Surely } else { Match::No });
                query.record_match(|| MatchKey::Program(program.clone()), found.unwrap_or(Match::Possibly));
            }
            let read = |attribute| facts.read(attribute, &rules, &self.workspace, &self.home);
            values.extend(
                rule.attributes
                    .iter()
                    .filter_map(|one| Some(((one.read.record(), one.key.clone()), read(one)?))),
            );
        }
        for key in &operation.matched {
            query.record_match(|| key.clone(), Match::Surely);
        }

        query.values.extend(values);
        query
    }

    pub fn rules_at_positions(
        &self,
        positions: impl IntoIterator<Item = impl Borrow<usize>>,
    ) -> impl Iterator<Item = &WebRule> {
        positions
            .into_iter()
            .filter_map(|position| self.rules.get(*position.borrow()))
            .map(|compiled| &compiled.rule)
    }

    /// Adds the rules of `service` that may name `location` to the query, with how surely each URL matches.
    fn add_matching_rules(&self, service: Service, location: &Location, query: &mut CedarQuery) {
        if self.rules.is_empty() {
            return;
        }
        let site = &location.site;
        let asked = PathVariants::of_request(&location.path);

        for position in self.index.candidates(site.dial(), &asked) {
            let Some(CompiledRule { rule, patterns, .. }) =
                self.rules.get(position).filter(|found| found.rule.service == service)
            else {
                continue;
            };
            let urls = || rule.urls.iter().chain(&rule.except);
            let patterns =
                patterns.get_or_init(|| urls().map(|url| PathVariants::of_pattern(&url.path)).collect());
            let test = |(url, pattern): (&Url, &PathVariants<Segment>)| match pattern.test(&asked) {
                Match::Surely if url.secure == site.secure && url.is_at(site.dial(), true) => Match::Surely,
                Match::Surely | Match::Possibly if url.is_at(site.dial(), false) => Match::Possibly,
                _ => Match::No,
            };
            let found = || urls().zip(patterns).map(test);
            if found().take(rule.urls.len()).any(|found| found != Match::No) {
                query.rules.push(position);
                for (url, found) in urls().zip(found()) {
                    query.record_match(|| url.match_key(service), found);
                }
            }
        }
    }

    fn policies(&self, base: &CedarBase, rules: &[usize]) -> Result<Arc<PolicySet>, EvaluationError> {
        if let Some(known) = self.policy_sets.get(rules) {
            return Ok(known);
        }
        let mut policies = PolicySet::from_policies([base.connect.clone()]).map_err(EvaluationError::new)?;
        for (position, CompiledRule { rule, policy, .. }) in
            rules.iter().filter_map(|position| Some((position, self.rules.get(*position)?)))
        {
            let parsed = policy.get_or_init(|| {
                Policy::parse(Some(PolicyId::new(position.to_string())), &rule.cedar.statement).ok()
            });
            policies
                .add(parsed.clone().ok_or_else(|| {
                    EvaluationError::new(format!("the plan's rule from {} is damaged", rule.origin.rule))
                })?)
                .map_err(EvaluationError::new)?;
        }
        Ok(self.policy_sets.insert_weighted(
            rules.to_vec(),
            Arc::new(policies),
            1 + rules.len() / RULES_PER_CACHE_ENTRY,
        ))
    }

    /// Returns whether Cedar allows the query, and the rules that it names as its reasons.
    fn evaluate(&self, query: &CedarQuery) -> Result<(bool, Vec<usize>), EvaluationError> {
        let base = self
            .base
            .get_or_init(|| CedarBase::new().ok())
            .as_ref()
            .ok_or_else(|| EvaluationError::new("the built-in policy is damaged"))?;
        let policies = self.policies(base, &query.rules)?;
        let action = query
            .service
            .and_then(|service| base.actions.get(&service))
            .ok_or_else(|| EvaluationError::new("there is no such action"))?;
        let request = Request::new(
            base.sandbox.clone(),
            action.clone(),
            base.network.clone(),
            query.context(&self.labels)?,
            None,
        )
        .map_err(EvaluationError::new)?;
        let answer = cedar_policy::Authorizer::new().is_authorized(&request, &policies, &base.entities);
        if let Some(error) = answer.diagnostics().errors().next() {
            return Err(EvaluationError::new(error));
        }
        let reasons: BTreeSet<_> =
            answer.diagnostics().reason().filter_map(|id| id.to_string().parse().ok()).collect();
        let answer = (answer.decision() == Decision::Allow, Vec::from_iter(reasons));
        let is_short =
            |(_, value): &(_, Value)| value.as_str().is_none_or(|text| text.len() <= MAX_CACHED_STRING_BYTES);
        Ok(if query.values.iter().all(is_short) {
            self.answers.insert_weighted(query.clone(), answer, 1 + query.rules.len() / RULES_PER_CACHE_ENTRY)
        } else {
            answer
        })
    }
}

impl CedarBase {
    fn new() -> Result<Self, EvaluationError> {
        let uid = |kind: &str, id| {
            Ok::<_, EvaluationError>(EntityUid::from_type_name_and_id(
                kind.parse().map_err(EvaluationError::new)?,
                EntityId::new(id),
            ))
        };
        let actions = Service::all().map(|service| Ok((service, uid("Aee::Action", service.action())?)));
        let (actions, http) =
            (actions.collect::<Result<HashMap<_, _>, EvaluationError>>()?, uid("Aee::Action", "http")?);
        let entity = |action: &EntityUid| {
            Entity::new_no_attrs(
                action.clone(),
                (*action != http).then(|| http.clone()).into_iter().collect(),
            )
        };
        Ok(Self {
            connect: Policy::parse(Some(PolicyId::new("connect")), CONNECT_COVERS)
                .map_err(EvaluationError::new)?,
            entities: Entities::from_entities(actions.values().map(entity), None)
                .map_err(EvaluationError::new)?,
            sandbox: uid("Aee::Sandbox", "")?,
            network: uid("Aee::Network", "")?,
            actions,
        })
    }
}

impl CedarQuery {
    fn record_match(&mut self, key: impl Fn() -> MatchKey, found: Match) {
        if found == Match::Surely {
            self.surely.insert(key());
        }
        if found != Match::No {
            self.possibly.insert(key());
        }
    }

    /// Builds Cedar's context by hand, because some keys are escapes in Cedar's JSON.
    fn context(&self, labels: &Labels) -> Result<Context, EvaluationError> {
        let set = |keys: &BTreeSet<MatchKey>| {
            Expression::new_set(keys.iter().map(MatchKey::to_string).map(Expression::new_string))
        };
        let scalar = |value: &Value| match value {
            Value::String(text) => Expression::new_string(text.clone()),
            Value::Bool(truth) => Expression::new_bool(*truth),
            number => Expression::new_long(number.as_i64().unwrap_or_default()),
        };
        let record = |name: &str| {
            let own = self.values.iter().filter(|((record, _), _)| *record == name);
            Expression::new_record(own.map(|((_, key), value)| (key.clone(), scalar(value))))
                .map_err(EvaluationError::new)
        };
        let fields = [
            ("method", Expression::new_string(self.method.clone())),
            ("operation", Expression::new_string(self.operation.clone())),
            ("opening", Expression::new_bool(self.opening)),
            ("connect_allowed", Expression::new_bool(self.connect_allowed)),
            ("labels", Expression::new_set(labels.iter().cloned().map(Expression::new_string))),
            ("surely", set(&self.surely)),
            ("possibly", set(&self.possibly)),
            ("strings", record("strings")?),
            ("integers", record("integers")?),
            ("booleans", record("booleans")?),
        ];
        Context::from_pairs(fields.map(|(key, value)| (key.to_owned(), value))).map_err(EvaluationError::new)
    }
}
