//! Stands between an MCP client, on our standard streams, and a confined server, on pipes.
//!
//! The server never holds the client's own descriptors, so nothing passes unread.

use std::fs::File;
use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};

use aee_plan::{Effect, MatchKey, Network, Origin, Service, WebRule};
use serde_json::Value;
use tokio::sync::oneshot;

use super::lines::{Line, lines, send};
use super::replies::{self, FilterOutcome};
use super::{Bounce, RefusedMessage, ServerGate, listing, pin_client, requests};
use crate::approvals::NotApproved;
use crate::inspect::asking::question_about;
use crate::inspect::authorizer::{Authorizer, RequestFacts, Ruling};
use crate::inspect::body::{MAX_LARGE_BYTES, MAX_PARSED_BYTES};
use crate::inspect::denial::Denial;
use crate::inspect::dialect::Dialect;
use crate::inspect::operation::Operation;
use crate::location::Location;
use crate::protocols::rpc::{self, Message, MessageOutline, RpcFault};
use crate::{Approvals, Definitions, Event, Labeller, Question, STACK_BYTES, labels, lock};

/// This many errors can wait for a server that is not reading. Further ones are dropped.
const MAX_QUEUED_ERRORS: usize = 256;

type RecordEvent = Arc<dyn Fn(&Event<'_>) -> bool + Send + Sync>;

/// The server that a relay stands before.
pub struct McpServer {
    /// The name that `mcp` rules have for it.
    pub name: String,
    /// The directories that `.` and `~` stand for in a condition.
    pub workspace: String,
    pub home: String,
    pub definitions: Arc<Definitions>,
    pub labeller: Option<Arc<dyn Labeller>>,
}

/// A running relay between an MCP client and a confined server.
pub struct McpRelay {
    thread: JoinHandle<()>,
    /// The relay keeps only the rules, and not the streams, which must close when their threads end.
    rules: Arc<Mutex<Arc<ServerRules>>>,
}

struct ServerRules {
    server: Operation,
    authorizer: Authorizer,
    ask_authorizer: Authorizer,
    source_authorizer: Authorizer,
    record: RecordEvent,
    definitions: Arc<Definitions>,
}

/// What the rules make of a client's message that they do not deny.
enum Standing<'a> {
    Passes,
    Waits(Box<Question>),
    /// This source matches this operation, and the sandbox has yet to gain its label.
    GivesLabel(&'a Origin, String),
}

struct StdioRelay {
    rules: Arc<Mutex<Arc<ServerRules>>>,
    approvals: Arc<Approvals>,
    labeller: Option<Arc<dyn Labeller>>,
    /// This is `None` once the client has no more to send.
    to_server: Mutex<Option<File>>,
    to_client: Mutex<File>,
}

impl McpRelay {
    /// Starts the relay's threads. Each pair of files is the stream that is read, and the one that is
    /// written. If the definitions are being pinned, a client of our own takes the place of `client`.
    pub fn start(
        McpServer { name, workspace, home, definitions, labeller }: McpServer,
        network: &Network,
        client: (File, File),
        (from_server, to_server): (File, File),
        (record, approvals): (RecordEvent, Arc<Approvals>),
    ) -> io::Result<Self> {
        let (from_client, to_client) =
            definitions.pinning().cloned().map_or(Ok(client), pin_client::start)?;
        let first = ServerRules::new(
            Operation::new(Service::Mcp, Location::default()).matching(MatchKey::Server(name)),
            &Authorizer::new(Vec::new(), workspace, home),
            network,
            (record, definitions),
        );
        let rules = Arc::new(Mutex::new(Arc::new(first)));
        let stdio = Arc::new(StdioRelay {
            rules: Arc::clone(&rules),
            approvals,
            labeller,
            to_server: Mutex::new(Some(to_server)),
            to_client: Mutex::new(to_client),
        });
        let thread = |name: &str| Builder::new().name(name.into()).stack_size(STACK_BYTES);
        // Whoever reads the server must never wait for it to read, or the two could wait for each other.
        let (errors, waiting) = sync_channel(MAX_QUEUED_ERRORS);
        let [requests, refusals] = [&stdio; 2].map(Arc::clone);
        thread("mcp-errors").spawn(move || {
            for error in waiting {
                refusals.send_to_server(error);
            }
        })?;
        thread("mcp-client").spawn(move || requests.serve_client(from_client))?;
        let thread = thread("mcp-server").spawn(move || stdio.serve_server(from_server, &errors))?;
        Ok(Self { thread, rules })
    }

    /// Decides later messages by the rules of `network`.
    pub fn reload(&self, network: &Network) {
        let mut rules = lock(&self.rules);
        *rules = Arc::new(ServerRules::new(
            rules.server.clone(),
            &rules.authorizer,
            network,
            (Arc::clone(&rules.record), Arc::clone(&rules.definitions)),
        ));
    }

    /// Whether all that the server wrote has been passed on.
    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }
}

impl StdioRelay {
    fn rules(&self) -> Arc<ServerRules> {
        Arc::clone(&lock(&self.rules))
    }

    /// Decides a client's message, and again after each label that it gives. Returns the question, if it must be
    /// approved first; such a request is not recorded yet.
    fn request(&self, bytes: &[u8], is_approved: bool) -> Result<Option<Question>, RefusedMessage> {
        let labeller = self.labeller.as_ref();
        loop {
            let rules = self.rules();
            match rules.request(bytes, is_approved, labeller)? {
                Standing::Passes => return Ok(None),
                Standing::Waits(question) => return Ok(Some(*question)),
                Standing::GivesLabel(source, request) => {
                    labels::gain(labeller, source, &request)
                        .map_err(|why| rules.deny(&request, Some(source), &why.to_string()))?;
                }
            }
        }
    }

    fn serve_client(&self, stream: File) {
        // A request that waits for approval has a thread of its own, so that others pass it.
        std::thread::scope(|waiting| {
            let mut held_calls = Vec::<(Value, oneshot::Sender<()>)>::new();
            for line in lines(stream, MAX_PARSED_BYTES) {
                let rules = self.rules();
                let mut held = None;
                let passed = rules.pass(line, "client", |bytes| {
                    held = self.request(bytes, false)?;
                    Ok(FilterOutcome::Unchanged)
                });
                match (passed, held) {
                    (Ok(message), Some(question)) => {
                        let (withdraw, withdrawn) = oneshot::channel();
                        held_calls.retain(|(_, withdraw)| !withdraw.is_closed());
                        held_calls.push((MessageOutline::from_bytes(&message).id(), withdraw));
                        let answer = || self.deliver(self.wait_for_approval(question, message, withdrawn));
                        drop(
                            Builder::new()
                                .name("mcp-ask".into())
                                .stack_size(STACK_BYTES)
                                .spawn_scoped(waiting, answer),
                        );
                    }
                    (passed, _) => {
                        if let Some(id) = passed
                            .as_deref()
                            .ok()
                            .filter(|_| !held_calls.is_empty())
                            .and_then(cancelled_request_id)
                        {
                            for (_, withdraw) in held_calls.extract_if(.., |(own, _)| *own == id) {
                                let _ = withdraw.send(());
                            }
                        }
                        self.deliver(passed);
                    }
                }
            }
        });
        lock(&self.to_server).take();
    }

    /// Waits for the answer, and then decides the message again by the rules in force by then.
    fn wait_for_approval(
        &self,
        question: Question,
        message: Vec<u8>,
        withdrawn: oneshot::Receiver<()>,
    ) -> Result<Vec<u8>, Bounce> {
        let request = question.request.clone();
        let rule = question.rule.clone();
        let record = Arc::clone(&self.rules().record);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let waiting = async {
            tokio::select! {
                answer = self.approvals.wait(question, &*record) => Some(answer),
                Ok(()) = withdrawn => None,
            }
        };
        let answer = runtime.map_or_else(
            |error| Some(Err(NotApproved::CannotWait(error))),
            |runtime| runtime.block_on(waiting),
        );
        let answer = answer.ok_or(Bounce::Nothing)?;
        let rules = self.rules();
        rules.pass(Line::Whole(message), "client", |bytes| match answer {
            Ok(()) => self.request(bytes, true).map(|_| FilterOutcome::Unchanged),
            Err(why) => Err(rules.deny(&request, Some(&rule), &why.to_string())),
        })
    }

    fn deliver(&self, passed: Result<Vec<u8>, Bounce>) {
        match passed {
            Ok(message) | Err(Bounce::ToReceiver(message)) => self.send_to_server(message),
            Err(Bounce::ToSender(error) | Bounce::Stray(error)) => drop(send(&lock(&self.to_client), error)),
            Err(Bounce::Nothing) => {}
        }
    }

    fn serve_server(&self, stream: File, errors: &SyncSender<Vec<u8>>) {
        for line in lines(stream, MAX_LARGE_BYTES) {
            let rules = self.rules();
            match rules.pass(line, "server", |bytes| replies::filter(&*rules, bytes)) {
                Ok(message) | Err(Bounce::ToReceiver(message)) => {
                    if send(&lock(&self.to_client), message).is_err() {
                        return;
                    }
                }
                Err(Bounce::ToSender(error)) => drop(errors.try_send(error)),
                Err(Bounce::Stray(_) | Bounce::Nothing) => {}
            }
        }
    }

    /// Ignores a failed write: if the server has stopped reading, its exit says why.
    fn send_to_server(&self, message: Vec<u8>) {
        let _ = lock(&self.to_server).as_ref().map(|pipe| send(pipe, message));
    }
}

/// Returns the ID of the request that this message cancels.
fn cancelled_request_id(message: &[u8]) -> Option<Value> {
    let Message::Call { method, params, .. } = rpc::read(message).ok()? else { return None };
    params.get("requestId").filter(|_| method == "notifications/cancelled").cloned()
}

impl ServerRules {
    fn new(
        server: Operation,
        template: &Authorizer,
        network: &Network,
        (record, definitions): (RecordEvent, Arc<Definitions>),
    ) -> Self {
        let is_own = |rule: &&WebRule| server.server().is_some_and(|name| rule.servers.contains(name));
        let [authorizer, ask_authorizer, source_authorizer] =
            [&network.stdio, &network.ask.stdio, &network.label_sources.stdio].map(|rules| {
                template.with_rules(rules.iter().filter(is_own).cloned().collect(), &network.held)
            });
        Self { server, authorizer, ask_authorizer, source_authorizer, record, definitions }
    }

    /// Decides a client's message, and records it unless it waits or gives a label.
    fn request(
        &self,
        bytes: &[u8],
        is_approved: bool,
        labeller: Option<&Arc<dyn Labeller>>,
    ) -> Result<Standing<'_>, RefusedMessage> {
        let refuse = |fault| self.refuse("client", fault);
        let message = rpc::read(bytes).map_err(refuse)?;
        let is_request = matches!(message, Message::Call { id: Some(_), .. });
        let operations = requests::operations(self, message).map_err(refuse)?;
        // A message that asks for nothing is recorded only if it is denied.
        if !is_request && self.decide(&self.server).is_ok() {
            return Ok(Standing::Passes);
        }
        if let Some((operation, why)) = listing::first_changed(self, &operations) {
            return Err(self.deny(&operation.to_string(), None, why));
        }
        let deny = |why: &str| self.deny(&self.server.to_string(), None, why);
        let mut held = Vec::new();
        for operation in operations.iter().filter(|_| !is_approved) {
            let rule =
                self.ask_authorizer.ask_rule(&RequestFacts { head: None, body: None, operation }, None);
            held.extend(
                rule.map_err(|_| deny("the policy could not be evaluated"))?
                    .map(|rule| (operation.clone(), rule)),
            );
        }
        let is_allowed = || operations.iter().all(|operation| self.decide(operation).is_ok());
        let new_source = operations.iter().find_map(|operation| {
            let matching = self
                .source_authorizer
                .matching_sources(&RequestFacts { head: None, body: None, operation }, None);
            Some((matching.into_iter().find(|source| labels::is_new(labeller, source))?, operation))
        });
        match (question_about(&held, None).map_err(|why| deny(&why.to_string()))?, new_source) {
            (Some(question), _) if is_allowed() => Ok(Standing::Waits(Box::new(question))),
            (_, Some((source, operation))) if is_allowed() => {
                Ok(Standing::GivesLabel(source, operation.to_string()))
            }
            _ => self.admit(&operations).map(|()| Standing::Passes),
        }
    }

    fn deny(&self, request: &str, rule: Option<&Origin>, why: &str) -> RefusedMessage {
        let message = format!("denied {request}: {why}");
        self.record(request, rule, Some(&message));
        RefusedMessage { code: rpc::DENIED, message }
    }

    fn pass(
        &self,
        line: Line,
        sender: &str,
        check: impl FnOnce(&[u8]) -> Result<FilterOutcome, RefusedMessage>,
    ) -> Result<Vec<u8>, Bounce> {
        match line {
            Line::Whole(bytes) => {
                match check(&bytes).map_err(|refused| refused.bounce(&MessageOutline::from_bytes(&bytes)))? {
                    FilterOutcome::Unchanged => Ok(bytes),
                    FilterOutcome::Changed(bytes) => Ok(bytes),
                    FilterOutcome::Hidden => Err(Bounce::Nothing),
                }
            }
            Line::TooLong(max_bytes, outline) => Err(self
                .refuse(sender, RpcFault::invalid(format!("it is over {} MiB", max_bytes >> 20)))
                .bounce(&outline)),
        }
    }
}

impl ServerGate for ServerRules {
    fn server(&self) -> &Operation {
        &self.server
    }

    fn rules(&self) -> Vec<&WebRule> {
        self.authorizer.rules().filter(|rule| rule.effect == Effect::Allow).collect()
    }

    fn decide(&self, operation: &Operation) -> Result<Option<&Origin>, Denial<'_>> {
        match self.authorizer.decide(&RequestFacts { head: None, body: None, operation }, None, false) {
            Ruling::Allowed(rules) => Ok(rules.first().map(|rule| &rule.origin)),
            // The user has started this server, so with no rule it still answers, and offers nothing.
            Ruling::Default(_) if operation.is_handshake() => Ok(None),
            ruling => Err(Denial::from_ruling(None, operation, ruling, &Dialect::TEXT)),
        }
    }

    fn record(&self, request: &str, rule: Option<&Origin>, refusal: Option<&str>) -> bool {
        (self.record)(&Event::Message {
            server: self.server.server().map_or("", String::as_str),
            request,
            rule,
            refusal,
        })
    }

    fn record_appearance(&self, request: &str) -> bool {
        (self.record)(&Event::Appeared { server: &self.server.server_or_url(), request })
    }

    fn definitions(&self) -> &Definitions {
        &self.definitions
    }
}
