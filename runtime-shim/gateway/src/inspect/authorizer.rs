//! Asks the compiled Cedar policy about one part of a request.
//!
//! A rule whose URLs do not match cannot apply, so only the others are parsed and asked.
//! Cedar skips a policy that fails, even a `forbid`, so here any failure denies.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use aee_plan::path_variants::{Match, PathVariants};
use aee_plan::{CONNECT_COVERS, Caller, Effect, MatchKey, Origin, Segment, Service, Url, WebRule};
use cedar_policy::{
    Context, Decision, Entities, Entity, EntityId, EntityUid, Policy, PolicyId, PolicySet, Request,
    RestrictedExpression as Expression,
};
use serde_json::Value;

pub use super::attributes::Facts;
use super::index::Index;
use crate::cache::Cache;
use crate::location::Location;

/// The answer is not kept for a question with a longer string in it.
const MAX_KEPT_BYTES: usize = 256;

/// What is kept for this many rules counts as one more entry of a cache.
const RULES_AN_ENTRY: usize = 64;

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub struct Authorizer {
    rules: Vec<Compiled>,
    workspace: String,
    home: String,
    pub index: Index,
    sets: Cache<Vec<usize>, Arc<PolicySet>>,
    /// Cedar is a function of its input, so the same question needs asking only once.
    answers: Cache<Question, (bool, Vec<usize>)>,
    fixed: OnceLock<Option<Fixed>>,
}

struct Compiled {
    rule: WebRule,
    /// Of its URLs, then of its exceptions.
    patterns: OnceLock<Vec<PathVariants<Segment>>>,
    policy: OnceLock<Option<Policy>>,
}

/// What every question shares.
struct Fixed {
    connect: Policy,
    entities: Entities,
    sandbox: EntityUid,
    network: EntityUid,
    actions: HashMap<Service, EntityUid>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Question {
    service: Option<Service>,
    rules: Vec<usize>,
    method: String,
    operation: String,
    opening: bool,
    connect_allowed: bool,
    surely: BTreeSet<MatchKey>,
    possibly: BTreeSet<MatchKey>,
    /// What conditions read, by its record and key.
    values: Vec<((&'static str, String), Value)>,
}

pub enum Ruling<'a> {
    /// By these rules, the request's own service first. With none, by `connect`.
    Allowed(Vec<&'a WebRule>),
    Denied(&'a WebRule),
    /// No rule allows it. These are the allows that name its URL.
    Default(Vec<&'a WebRule>),
    Failed(String),
}

impl Authorizer {
    pub fn new(rules: Vec<WebRule>, workspace: String, home: String) -> Self {
        let (index, count) = (Index::new(&rules), rules.len());
        let rules = rules
            .into_iter()
            .map(|rule| Compiled { rule, patterns: OnceLock::new(), policy: OnceLock::new() })
            .collect();
        Self {
            rules,
            workspace,
            home,
            index,
            sets: Cache::default(),
            answers: Cache::larger_by(count),
            fixed: OnceLock::new(),
        }
    }

    pub fn with_rules(&self, rules: Vec<WebRule>) -> Self {
        Self::new(rules, self.workspace.clone(), self.home.clone())
    }

    /// Of a judge of `ask` rules: the one that holds the request. A handshake or a list asks for nothing yet.
    pub fn holding(&self, facts: &Facts<'_>, caller: Option<&Caller>) -> Result<Option<&Origin>, Ruling<'_>> {
        if self.rules.is_empty() || facts.part.is_opening() || facts.part.matched.contains(&MatchKey::Listing)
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

    /// The rules of `service` whose URLs may name `location`.
    pub fn naming(&self, service: Service, location: &Location) -> Vec<&WebRule> {
        let mut question = Question::default();
        self.gather(service, location, &mut question);
        self.at(&question.rules).collect()
    }

    pub fn decide(&self, facts: &Facts<'_>, caller: Option<&Caller>, connect_allowed: bool) -> Ruling<'_> {
        let Facts { head, part, .. } = facts;
        let mut question = Question {
            service: Some(part.service),
            method: head.map_or("", |head| head.verb()).to_owned(),
            operation: if part.service == Service::Http { String::new() } else { part.verb.clone() },
            opening: part.is_opening(),
            connect_allowed,
            ..Question::default()
        };
        if let Some(server) = part.server() {
            question.rules.extend(
                (0..).zip(self.rules()).filter(|(_, rule)| rule.servers.contains(server)).map(|(at, _)| at),
            );
        } else if part.service != Service::Http {
            self.gather(part.service, &part.target, &mut question);
        }
        head.iter().for_each(|head| self.gather(Service::Http, &head.location, &mut question));

        let (rules, mut values) = (Vec::from_iter(self.at(&question.rules)), BTreeMap::new());
        for rule in &rules {
            for name in rule.names.iter().chain(&rule.except_names) {
                question.note(|| name.match_key(), part.test(name));
            }
            for program in &rule.by {
                let found = caller
                    .map(|caller| if caller.known_as.contains(program) { Match::Surely } else { Match::No });
                question.note(|| MatchKey::Program(program.clone()), found.unwrap_or(Match::Possibly));
            }
            let read = |attribute| facts.read(attribute, &rules, &self.workspace, &self.home);
            values.extend(
                rule.attributes
                    .iter()
                    .filter_map(|one| Some(((one.read.record(), one.key.clone()), read(one)?))),
            );
        }
        for key in &part.matched {
            question.note(|| key.clone(), Match::Surely);
        }

        question.values.extend(values);
        let (allowed, reasons) = match self.answers.get(&question).map_or_else(|| self.ask(&question), Ok) {
            Ok(answer) => answer,
            Err(error) => return Ruling::Failed(error.to_string()),
        };
        let mut reasons: Vec<_> = self.at(&reasons).collect();
        reasons.sort_by_key(|rule| (rule.with.is_none(), rule.service == Service::Http));
        match reasons.first() {
            _ if allowed => Ruling::Allowed(reasons),
            Some(rule) => Ruling::Denied(rule),
            None => Ruling::Default(
                rules
                    .into_iter()
                    .filter(|rule| rule.effect == Effect::Allow && rule.service == part.service)
                    .collect(),
            ),
        }
    }

    pub fn at(
        &self,
        positions: impl IntoIterator<Item = impl Borrow<usize>>,
    ) -> impl Iterator<Item = &WebRule> {
        positions
            .into_iter()
            .filter_map(|position| self.rules.get(*position.borrow()))
            .map(|compiled| &compiled.rule)
    }

    fn gather(&self, service: Service, location: &Location, question: &mut Question) {
        if self.rules.is_empty() {
            return;
        }
        let (site, asked) = (&location.site, PathVariants::of_request(&location.path));

        for position in self.index.near(site.dial(), &asked) {
            let Some(Compiled { rule, patterns, .. }) =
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
                question.rules.push(position);
                for (url, found) in urls().zip(found()) {
                    question.note(|| url.match_key(service), found);
                }
            }
        }
    }

    fn policies(&self, fixed: &Fixed, rules: &[usize]) -> Result<Arc<PolicySet>, Failure> {
        if let Some(known) = self.sets.get(rules) {
            return Ok(known);
        }
        let mut policies = PolicySet::from_policies([fixed.connect.clone()])?;
        for (position, Compiled { rule, policy, .. }) in
            rules.iter().filter_map(|at| Some((at, self.rules.get(*at)?)))
        {
            let parsed = policy.get_or_init(|| {
                Policy::parse(Some(PolicyId::new(position.to_string())), &rule.cedar.statement).ok()
            });
            policies.add(
                parsed
                    .clone()
                    .ok_or_else(|| format!("the plan's rule from {} is damaged", rule.origin.rule))?,
            )?;
        }
        Ok(self.sets.keep_weighing(rules.to_vec(), Arc::new(policies), 1 + rules.len() / RULES_AN_ENTRY))
    }

    /// Whether Cedar allows, and the rules that it names as its reasons.
    fn ask(&self, question: &Question) -> Result<(bool, Vec<usize>), Failure> {
        let fixed =
            self.fixed.get_or_init(|| Fixed::new().ok()).as_ref().ok_or("the built-in policy is damaged")?;
        let policies = self.policies(fixed, &question.rules)?;
        let action = question
            .service
            .and_then(|service| fixed.actions.get(&service))
            .ok_or("there is no such action")?;
        let request = Request::new(
            fixed.sandbox.clone(),
            action.clone(),
            fixed.network.clone(),
            question.context()?,
            None,
        )?;
        let answer = cedar_policy::Authorizer::new().is_authorized(&request, &policies, &fixed.entities);
        if let Some(error) = answer.diagnostics().errors().next() {
            return Err(error.to_string().into());
        }
        let reasons: BTreeSet<_> =
            answer.diagnostics().reason().filter_map(|id| id.to_string().parse().ok()).collect();
        let answer = (answer.decision() == Decision::Allow, Vec::from_iter(reasons));
        let is_short =
            |(_, value): &(_, Value)| value.as_str().is_none_or(|text| text.len() <= MAX_KEPT_BYTES);
        Ok(if question.values.iter().all(is_short) {
            self.answers.keep_weighing(question.clone(), answer, 1 + question.rules.len() / RULES_AN_ENTRY)
        } else {
            answer
        })
    }
}

impl Fixed {
    fn new() -> Result<Self, Failure> {
        let uid = |kind: &str, id| {
            Ok::<_, Failure>(EntityUid::from_type_name_and_id(kind.parse()?, EntityId::new(id)))
        };
        let actions = Service::all().map(|service| Ok((service, uid("Aee::Action", service.action())?)));
        let (actions, http) =
            (actions.collect::<Result<HashMap<_, _>, Failure>>()?, uid("Aee::Action", "http")?);
        let entity = |action: &EntityUid| {
            Entity::new_no_attrs(
                action.clone(),
                (*action != http).then(|| http.clone()).into_iter().collect(),
            )
        };
        Ok(Self {
            connect: Policy::parse(Some(PolicyId::new("connect")), CONNECT_COVERS)?,
            entities: Entities::from_entities(actions.values().map(entity), None)?,
            sandbox: uid("Aee::Sandbox", "")?,
            network: uid("Aee::Network", "")?,
            actions,
        })
    }
}

impl Question {
    fn note(&mut self, key: impl Fn() -> MatchKey, found: Match) {
        if found == Match::Surely {
            self.surely.insert(key());
        }
        if found != Match::No {
            self.possibly.insert(key());
        }
    }

    /// Built by hand: in Cedar's JSON, some keys are escapes.
    fn context(&self) -> Result<Context, Failure> {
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
        };
        let fields = [
            ("method", Expression::new_string(self.method.clone())),
            ("operation", Expression::new_string(self.operation.clone())),
            ("opening", Expression::new_bool(self.opening)),
            ("connect_allowed", Expression::new_bool(self.connect_allowed)),
            ("surely", set(&self.surely)),
            ("possibly", set(&self.possibly)),
            ("strings", record("strings")?),
            ("integers", record("integers")?),
            ("booleans", record("booleans")?),
        ];
        Ok(Context::from_pairs(fields.map(|(key, value)| (key.to_owned(), value)))?)
    }
}
