//! Finds the root fields of a GraphQL request, through aliases, fragments and batches.
//!
//! Every operation in a document is decided, whichever one `operationName` picks,
//! and so is a field under `@skip`: the answer must not depend on how a server reads those.

mod repository;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use aee_plan::Service;
use apollo_parser::Parser;
use apollo_parser::cst::{self, CstNode, Definition, Selection};
use serde_json::{Map, Value};

use self::repository::{IdLearner, RepositoryIds};
use crate::inspect::Connection;
use crate::inspect::body::RequestBody;
use crate::inspect::head::RequestHead;
use crate::inspect::operation::Operation;
use crate::inspect::protocol::{BoxFuture, ParsedRequest, Protocol, Sending};
use crate::json;
use crate::protocols::json_error::json_error;
use crate::refusal::{Malformed, Refusal};

const MAX_ROOT_FIELDS: usize = 1000;
const MAX_TOKENS: usize = 200_000;
const MAX_NESTING: usize = 128;
/// Bounds the selections visited and the bytes of variables filled in, over a whole request.
const MAX_WORK: usize = 32 << 20;
/// Visiting one selection or value counts as this many bytes of work.
const WORK_PER_NODE: usize = 64;

type Result<T> = std::result::Result<T, Malformed>;

#[derive(Default)]
pub struct Graphql {
    repository_ids: Arc<RepositoryIds>,
}

impl Protocol for Graphql {
    fn speaks(&self, service: Service) -> bool {
        service == Service::Graphql
    }

    fn parse<'a>(
        &'a self,
        connection: &'a Arc<Connection>,
        head: &'a RequestHead,
        request_body: &'a mut RequestBody,
    ) -> BoxFuture<'a, Vec<ParsedRequest>> {
        Box::pin(async {
            let is_named =
                !connection.inspector.authorizer.rules_naming(Service::Graphql, &head.location).is_empty();
            if is_named {
                vec![parse_request(head, request_body, &self.repository_ids).await]
            } else {
                Vec::new()
            }
        })
    }
}

async fn parse_request(
    head: &RequestHead,
    request_body: &mut RequestBody,
    ids: &Arc<RepositoryIds>,
) -> ParsedRequest {
    let mut collector = FieldCollector {
        endpoint: Operation::new(Service::Graphql, head.location.clone()),
        operations: Vec::new(),
        reply_keys: Vec::new(),
        definitions: 0,
        selects_true_ids: false,
        work: 0,
    };
    let read = requests(head, request_body)
        .await
        .and_then(|all| all.iter().try_for_each(|one| collector.request(one)).map_err(Refusal::malformed));
    // With several operations, the reply does not say which one it answers.
    let can_teach = read.is_ok() && collector.definitions == 1 && collector.selects_true_ids;
    let learner =
        can_teach.then(|| IdLearner::new(ids, &collector.operations, &collector.reply_keys)).flatten();
    for operation in &mut collector.operations {
        repository::add_attribute(operation, ids);
    }
    let (operations, sending) = match read {
        Ok(()) if !collector.operations.is_empty() => (collector.operations, Sending::Unchanged),
        Ok(()) => (
            vec![collector.endpoint],
            Sending::Unreadable(Refusal::malformed("it holds no GraphQL operation")),
        ),
        Err(refusal) => (vec![collector.endpoint], Sending::Unreadable(refusal)),
    };
    let handler = learner.map(|learner| Arc::new(learner) as _);
    ParsedRequest { handler, ..ParsedRequest::new(operations, sending, json_error()) }
}

async fn requests(
    head: &RequestHead,
    request_body: &mut RequestBody,
) -> std::result::Result<Vec<Value>, Refusal> {
    let query = head.query.as_deref().unwrap_or_default();
    let request = match (head.verb(), head.media_type().as_str()) {
        ("GET", _) if !query.contains(';') => {
            let mut request = Map::new();
            for (key, value) in head.parameters() {
                let value = if key == "variables" || key == "extensions" {
                    json::parse(value.as_bytes())
                } else {
                    Ok(value.into())
                };
                if request.insert(key.into(), value.map_err(Refusal::malformed)?).is_some() {
                    return Err(Refusal::malformed("a parameter is given twice"));
                }
            }
            request.into()
        }
        ("POST", _) if !query.is_empty() => {
            return Err(Refusal::forbidden(
                "it has both a query string and a body, and servers differ on which counts",
            ));
        }
        ("POST", "application/json") => {
            json::parse(request_body.unencoded(head).await?).map_err(Refusal::malformed)?
        }
        ("POST", "application/graphql") => {
            let text = std::str::from_utf8(request_body.unencoded(head).await?)
                .map_err(|_| Refusal::malformed("its body is not UTF-8"))?;
            serde_json::json!({ "query": text })
        }
        _ => {
            return Err(Refusal::forbidden(
                "GraphQL is read only from a GET, or a POST of application/json or application/graphql in UTF-8",
            ));
        }
    };
    Ok(if let Value::Array(batch) = request { batch } else { vec![request] })
}

/// Collects one operation for each root field of a request.
struct FieldCollector {
    endpoint: Operation,
    operations: Vec<Operation>,
    /// The alias or else the name of each root field, in the order of `operations`.
    reply_keys: Vec<String>,
    /// The number of queries, mutations and subscriptions that the request defines.
    definitions: usize,
    /// An `id` in the reply to the latest document is the field of that name.
    selects_true_ids: bool,
    work: usize,
}

/// The variables of one operation.
struct Variables<'a> {
    given: &'a Map<String, Value>,
    /// Each variable that the operation declares, with its default.
    declared: HashMap<String, Option<cst::Value>>,
}

impl FieldCollector {
    fn request(&mut self, request: &Value) -> Result<()> {
        let request = request.as_object().ok_or("a GraphQL request is a JSON object")?;
        // With a stored operation's ID, the server might run that in place of what we read.
        let known =
            |key: &String| ["query", "variables", "operationName", "extensions"].contains(&key.as_str());
        let stored = request
            .get("extensions")
            .is_some_and(|more| more.to_string().to_ascii_lowercase().contains("persisted"));
        if stored || !request.keys().all(known) {
            return Err(Malformed::new(
                "it has a key other than query, variables, operationName and extensions, or names a persisted query",
            ));
        }
        let given = match request.get("variables") {
            None | Some(Value::Null) => &Map::new(),
            Some(variables) => variables.as_object().ok_or("its variables are not a JSON object")?,
        };
        let text =
            request.get("query").and_then(Value::as_str).ok_or("it has no GraphQL document as `query`")?;
        // Parsers differ on whether these characters end a comment.
        if text.replace("\r\n", "\n").contains(|c: char| {
            (c < ' ' && c != '\n' && c != '\t') || ['\u{85}', '\u{2028}', '\u{2029}'].contains(&c)
        }) {
            return Err(Malformed::new(
                "its document holds a control character or an unusual line end; escape it, or pass it in a variable",
            ));
        }
        let tree = Parser::new(text).recursion_limit(MAX_NESTING).token_limit(MAX_TOKENS).parse();
        match tree.errors().next() {
            Some(error) if error.is_limit() => {
                return Err(Malformed::new(format!(
                    "its document has over {MAX_TOKENS} tokens, or nests over {MAX_NESTING} deep"
                )));
            }
            Some(error) => {
                return Err(Malformed::new(format!(
                    "its document is not valid GraphQL from byte {} on",
                    error.index()
                )));
            }
            None => self.add_work(text.len())?,
        }
        let mut fragments = HashMap::new();
        let mut operations = Vec::new();
        for definition in tree.document().definitions() {
            match (definition.name(), definition) {
                (_, Definition::OperationDefinition(operation)) => operations.push(operation),
                (Some(name), Definition::FragmentDefinition(fragment))
                    if !fragments.contains_key(name.text().as_str()) =>
                {
                    fragments.insert(name.text().to_string(), fragment.selection_set());
                }
                _ => {
                    return Err(Malformed::new(
                        "its document defines a fragment twice, or something that is not an operation",
                    ));
                }
            }
        }
        if operations.is_empty() {
            return Err(Malformed::new("its document holds no operation"));
        }
        self.definitions += operations.len();
        self.selects_true_ids = repository::selects_true_ids(&tree.document());
        operations.iter().try_for_each(|operation| self.operation(operation, &fragments, given))
    }

    fn operation(
        &mut self,
        operation: &cst::OperationDefinition,
        fragments: &HashMap<String, Option<cst::SelectionSet>>,
        given: &Map<String, Value>,
    ) -> Result<()> {
        let verb = match operation.operation_type() {
            Some(kind) if kind.mutation_token().is_some() => "mutation",
            Some(kind) if kind.query_token().is_none() => "subscription",
            _ => "query",
        };
        let mut scope = Variables { given, declared: HashMap::new() };
        for definition in
            operation.variable_definitions().iter().flat_map(cst::VariableDefinitions::variable_definitions)
        {
            let default = definition.default_value().and_then(|default| default.value());
            if scope
                .declared
                .insert(name(definition.variable().and_then(|variable| variable.name()))?, default)
                .is_some()
            {
                return Err(Malformed::new("a variable is declared twice"));
            }
        }
        let mut waiting = vec![operation.selection_set()];
        let mut spread = HashSet::new();
        let before = self.operations.len();
        while let Some(set) = waiting.pop() {
            for selection in set.iter().flat_map(cst::SelectionSet::selections) {
                self.add_work(WORK_PER_NODE)?;
                match selection {
                    Selection::InlineFragment(inline) => waiting.push(inline.selection_set()),
                    Selection::FragmentSpread(used) => {
                        let name = name(used.fragment_name().and_then(|used| used.name()))?;
                        let set = fragments.get(&name).ok_or("a fragment is used and not defined")?;
                        if spread.insert(name) {
                            waiting.push(set.clone());
                        }
                    }
                    Selection::Field(_) if self.operations.len() >= MAX_ROOT_FIELDS => {
                        return Err(Malformed::new(format!("it has over {MAX_ROOT_FIELDS} root fields")));
                    }
                    Selection::Field(field) => {
                        let arguments = field
                            .arguments()
                            .into_iter()
                            .flat_map(|list| list.arguments())
                            .map(|one| (one.name(), one.value()));
                        let values =
                            Map::from_iter([("args".to_owned(), self.object(arguments, Some(&scope))?)]);
                        self.reply_keys.push(name(field.alias().map_or(field.name(), |alias| alias.name()))?);
                        self.operations.push(Operation {
                            verb: verb.to_owned(),
                            name: Some(name(field.name())?),
                            values,
                            ..self.endpoint.clone()
                        });
                    }
                }
            }
        }
        if self.operations.len() == before {
            Err(Malformed::new("an operation selects no field"))
        } else {
            Ok(())
        }
    }

    fn object(
        &mut self,
        fields: impl Iterator<Item = (Option<cst::Name>, Option<cst::Value>)>,
        scope: Option<&Variables<'_>>,
    ) -> Result<Value> {
        let mut object = Map::new();
        let mut seen = HashSet::new();
        for (key, value) in fields {
            let key = name(key)?;
            if !seen.insert(key.clone()) {
                return Err(Malformed::new("an argument or input field is given twice"));
            }
            object.extend(
                self.value(value.ok_or("an argument has no value")?, scope)?.map(|value| (key, value)),
            );
        }
        Ok(object.into())
    }

    /// Converts a value to JSON. Returns `None` for a variable with no value. What JSON cannot express
    /// becomes null, which no condition accepts.
    fn value(&mut self, value: cst::Value, scope: Option<&Variables<'_>>) -> Result<Option<Value>> {
        let literal = |token: Option<apollo_parser::SyntaxToken>| {
            token.and_then(|token| serde_json::from_str(token.text()).ok()).unwrap_or_default()
        };
        self.add_work(WORK_PER_NODE)?;
        Ok(Some(match value {
            cst::Value::Variable(variable) => {
                let name = name(variable.name())?;
                let scope = scope.ok_or("a default value uses a variable")?;
                let default = scope.declared.get(&name).ok_or("a variable is used and not declared")?;
                self.add_work(scope.given.len())?;
                match json::field(scope.given, &name).map_err(|_| "two variables differ only in case")? {
                    Some(given) => self
                        .add_work(8 * given.to_string().len().min(MAX_WORK / 16))
                        .map(|()| given.clone())?,
                    None => return default.clone().map_or(Ok(None), |default| self.value(default, None)),
                }
            }
            cst::Value::ObjectValue(object) => {
                self.object(object.object_fields().map(|field| (field.name(), field.value())), scope)?
            }
            cst::Value::ListValue(list) => list
                .values()
                .map(|item| Ok(self.value(item, scope)?.unwrap_or_default()))
                .collect::<Result<_>>()?,
            cst::Value::EnumValue(choice) => name(choice.name())?.into(),
            scalar => {
                self.add_work(scalar.syntax().text_range().len().into())?;
                literal(scalar.syntax().first_token())
            }
        }))
    }

    fn add_work(&mut self, work: usize) -> Result<()> {
        self.work += work;
        if self.work > MAX_WORK {
            Err(Malformed::new("it is too large to check once its fragments and variables are filled in"))
        } else {
            Ok(())
        }
    }
}

fn name(name: Option<cst::Name>) -> Result<String> {
    name.and_then(|name| name.ident_token())
        .map(|token| token.text().to_owned())
        .ok_or_else(|| Malformed::new("a name is missing"))
}
