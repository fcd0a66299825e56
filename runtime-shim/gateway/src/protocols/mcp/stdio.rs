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
use super::replies::{self, Passing};
use super::{Bounce, Gate, Refused, requests};
use crate::inspect::authorizer::{Authorizer, Facts, Ruling};
use crate::inspect::body::{MAX_LARGE_BYTES, MAX_PARSED_BYTES};
use crate::inspect::denial::Denial;
use crate::inspect::dialect::Dialect;
use crate::inspect::operation::Operation;
use crate::location::Location;
use crate::protocols::rpc::{self, Fault, Message, Outline};
use crate::{Approvals, Event, Question, STACK_BYTES, lock};

/// Errors that wait for a server which is not reading. Further ones are dropped.
const MAX_WAITING: usize = 256;

type Record = Arc<dyn Fn(&Event<'_>) -> bool + Send + Sync>;

pub struct McpServer {
    pub name: String,
    /// What `.` and `~` stand for.
    pub workspace: String,
    pub home: String,
}

pub struct McpRelay {
    thread: JoinHandle<()>,
    /// Not the streams, which must close when their threads end.
    rules: Arc<Mutex<Arc<Rules>>>,
}

struct Rules {
    server: Operation,
    judge: Authorizer,
    asks: Authorizer,
    record: Record,
}

struct Stdio {
    rules: Arc<Mutex<Arc<Rules>>>,
    approvals: Arc<Approvals>,
    /// `None` once the client has no more to send.
    to_server: Mutex<Option<File>>,
    to_client: Mutex<File>,
}

impl McpRelay {
    /// Each pair is the stream that is read, and the one that is written.
    pub fn start(
        McpServer { name, workspace, home }: McpServer,
        network: &Network,
        (from_client, to_client): (File, File),
        (from_server, to_server): (File, File),
        (record, approvals): (Record, Arc<Approvals>),
    ) -> io::Result<Self> {
        let first = Rules::new(
            Operation::new(Service::Mcp, Location::default()).matching(MatchKey::Server(name)),
            &Authorizer::new(Vec::new(), workspace, home),
            network,
            record,
        );
        let rules = Arc::new(Mutex::new(Arc::new(first)));
        let stdio = Arc::new(Stdio {
            rules: Arc::clone(&rules),
            approvals,
            to_server: Mutex::new(Some(to_server)),
            to_client: Mutex::new(to_client),
        });
        let thread = |name: &str| Builder::new().name(name.into()).stack_size(STACK_BYTES);
        // Whoever reads the server must never wait for it to read, or the two could wait for each other.
        let ((errors, waiting), [requests, refusals]) =
            (sync_channel(MAX_WAITING), [&stdio; 2].map(Arc::clone));
        thread("mcp-errors")
            .spawn(move || waiting.into_iter().for_each(|error| refusals.tell_server(error)))?;
        thread("mcp-client").spawn(move || requests.serve_client(from_client))?;
        let thread = thread("mcp-server").spawn(move || stdio.serve_server(from_server, &errors))?;
        Ok(Self { thread, rules })
    }

    pub fn reload(&self, network: &Network) {
        let mut rules = lock(&self.rules);
        *rules = Arc::new(Rules::new(rules.server.clone(), &rules.judge, network, Arc::clone(&rules.record)));
    }

    /// Whether all that the server wrote has been passed on.
    pub fn is_finished(&self) -> bool {
        self.thread.is_finished()
    }
}

impl Stdio {
    fn rules(&self) -> Arc<Rules> {
        Arc::clone(&lock(&self.rules))
    }

    fn serve_client(&self, stream: File) {
        // A request that waits for approval has a thread of its own, so that others pass it.
        std::thread::scope(|waiting| {
            let mut held_calls = Vec::<(Value, oneshot::Sender<()>)>::new();
            for line in lines(stream, MAX_PARSED_BYTES) {
                let (rules, mut held) = (self.rules(), None);
                let passed = rules.pass(line, "client", |bytes| {
                    held = rules.request(bytes, false)?;
                    Ok(Passing::Unchanged)
                });
                match (passed, held) {
                    (Ok(message), Some(question)) => {
                        let (withdraw, withdrawn) = oneshot::channel();
                        held_calls.retain(|(_, withdraw)| !withdraw.is_closed());
                        held_calls.push((Outline::of(&message).id(), withdraw));
                        let answer = || self.deliver(self.once_approved(question, message, withdrawn));
                        drop(
                            Builder::new()
                                .name("mcp-ask".into())
                                .stack_size(STACK_BYTES)
                                .spawn_scoped(waiting, answer),
                        );
                    }
                    (passed, _) => {
                        if let Some(id) =
                            passed.as_deref().ok().filter(|_| !held_calls.is_empty()).and_then(cancelled)
                        {
                            held_calls
                                .extract_if(.., |(own, _)| *own == id)
                                .for_each(|(_, withdraw)| _ = withdraw.send(()));
                        }
                        self.deliver(passed);
                    }
                }
            }
        });
        lock(&self.to_server).take();
    }

    /// It is decided again, by the rules in force by then.
    fn once_approved(
        &self,
        question: Question,
        message: Vec<u8>,
        withdrawn: oneshot::Receiver<()>,
    ) -> Result<Vec<u8>, Bounce> {
        let (request, rule, record) =
            (question.request.clone(), question.rule.clone(), Arc::clone(&self.rules().record));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        let waiting = async {
            tokio::select! {
                answer = self.approvals.wait(question, &*record) => Some(answer),
                Ok(()) = withdrawn => None,
            }
        };
        let answer =
            runtime.map_or_else(|error| Some(Err(error.to_string())), |runtime| runtime.block_on(waiting));
        let answer = answer.ok_or(Bounce::Nothing)?;
        let rules = self.rules();
        rules.pass(Line::Whole(message), "client", |bytes| match answer {
            Ok(()) => rules.request(bytes, true).map(|_| Passing::Unchanged),
            Err(why) => Err(rules.deny(&request, Some(&rule), &why)),
        })
    }

    fn deliver(&self, passed: Result<Vec<u8>, Bounce>) {
        match passed {
            Ok(message) | Err(Bounce::ToReceiver(message)) => self.tell_server(message),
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

    /// If the server has stopped reading, its exit says why.
    fn tell_server(&self, message: Vec<u8>) {
        let _ = lock(&self.to_server).as_ref().map(|pipe| send(pipe, message));
    }
}

/// The ID of the request that this message cancels.
fn cancelled(message: &[u8]) -> Option<Value> {
    let Message::Call { method, params, .. } = rpc::read(message).ok()? else { return None };
    params.get("requestId").filter(|_| method == "notifications/cancelled").cloned()
}

impl Rules {
    fn new(server: Operation, like: &Authorizer, network: &Network, record: Record) -> Self {
        let is_own = |rule: &&WebRule| server.server().is_some_and(|name| rule.servers.contains(name));
        let [judge, asks] = [&network.stdio, &network.ask.stdio]
            .map(|rules| like.with_rules(rules.iter().filter(is_own).cloned().collect()));
        Self { server, judge, asks, record }
    }

    /// Returns what must be approved first, if anything. Such a request is not recorded yet.
    fn request(&self, bytes: &[u8], is_approved: bool) -> Result<Option<Question>, Refused> {
        let refuse = |fault| self.refuse("client", fault);
        let message = rpc::read(bytes).map_err(refuse)?;
        let is_request = matches!(message, Message::Call { id: Some(_), .. });
        let parts = requests::parts(self, message).map_err(refuse)?;
        // What asks for nothing is recorded only if it is denied.
        if !is_request && self.decide(&self.server).is_ok() {
            return Ok(None);
        }
        let deny = |why: &str| self.deny(&self.server.to_string(), None, why);
        let mut held = Vec::new();
        for part in parts.iter().filter(|_| !is_approved) {
            let rule = self.asks.holding(&Facts { head: None, body: None, part }, None);
            held.extend(
                rule.map_err(|_| deny("the policy could not be evaluated"))?.map(|rule| (part.clone(), rule)),
            );
        }
        match Question::about(&held, None).map_err(|why| deny(&why))? {
            Some(question) if parts.iter().all(|part| self.decide(part).is_ok()) => Ok(Some(question)),
            _ => self.admit(&parts).map(|()| None),
        }
    }

    fn deny(&self, request: &str, rule: Option<&Origin>, why: &str) -> Refused {
        let message = format!("denied {request}: {why}");
        self.record(request, rule, Some(&message));
        Refused { code: rpc::DENIED, message }
    }

    fn pass(
        &self,
        line: Line,
        sender: &str,
        check: impl FnOnce(&[u8]) -> Result<Passing, Refused>,
    ) -> Result<Vec<u8>, Bounce> {
        match line {
            Line::Whole(bytes) => {
                match check(&bytes).map_err(|refused| refused.bounce(&Outline::of(&bytes)))? {
                    Passing::Unchanged => Ok(bytes),
                    Passing::Changed(bytes) => Ok(bytes),
                    Passing::Hidden => Err(Bounce::Nothing),
                }
            }
            Line::Over(most, outline) => Err(self
                .refuse(sender, Fault::invalid(format!("it is over {} MiB", most >> 20)))
                .bounce(&outline)),
        }
    }
}

impl Gate for Rules {
    fn server(&self) -> &Operation {
        &self.server
    }

    fn rules(&self) -> Vec<&WebRule> {
        self.judge.rules().filter(|rule| rule.effect == Effect::Allow).collect()
    }

    fn decide(&self, part: &Operation) -> Result<Option<&Origin>, Denial<'_>> {
        match self.judge.decide(&Facts { head: None, body: None, part }, None, false) {
            Ruling::Allowed(rules) => Ok(rules.first().map(|rule| &rule.origin)),
            // The user has started this server, so with no rule it still answers, and offers nothing.
            Ruling::Default(_) if part.is_opening() => Ok(None),
            ruling => Err(Denial::by(None, part, ruling, &Dialect::TEXT)),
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
}
