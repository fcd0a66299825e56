//! Stands between an MCP client, on our standard streams, and a confined server, on pipes.
//!
//! The server never holds the client's own descriptors, so nothing passes unread.

use std::fs::File;
use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread::{Builder, JoinHandle};

use aee_plan::{Effect, Origin, WebRule};

use super::lines::{Line, lines, send};
use super::replies::{self, Passing};
use super::{Bounce, Gate, Refused, requests};
use crate::inspect::body::{MAX_LARGE_BYTES, MAX_PARSED_BYTES};
use crate::inspect::claim::Part;
use crate::inspect::denial::Denial;
use crate::inspect::judge::{Facts, Judge, Ruling};
use crate::rpc::{self, Fault, Message, Outline};
use crate::{Event, STACK_BYTES, lock};

/// Errors that wait for a server which is not reading. Further ones are dropped.
const MAX_WAITING: usize = 256;

type Record = Box<dyn Fn(&Event<'_>) -> bool + Send + Sync>;

pub struct McpServer {
    pub name: String,
    /// Those that name it.
    pub rules: Vec<WebRule>,
    /// What `.` and `~` stand for.
    pub workspace: String,
    pub home: String,
}

pub struct McpRelay(JoinHandle<()>);

struct Stdio {
    server: Part,
    judge: Judge,
    record: Record,
    /// `None` once the client has no more to send.
    to_server: Mutex<Option<File>>,
    to_client: Mutex<File>,
}

impl McpRelay {
    /// Each pair is the stream that is read, and the one that is written.
    pub fn start(
        McpServer { name, rules, workspace, home }: McpServer,
        (from_client, to_client): (File, File),
        (from_server, to_server): (File, File),
        record: Record,
    ) -> io::Result<Self> {
        let stdio = Arc::new(Stdio {
            server: Part::of_server(name),
            judge: Judge::new(rules, workspace, home),
            record,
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
        thread("mcp-server").spawn(move || stdio.serve_server(from_server, &errors)).map(Self)
    }

    /// Whether all that the server wrote has been passed on.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl Stdio {
    fn serve_client(&self, stream: File) {
        for line in lines(stream, MAX_PARSED_BYTES) {
            match self.pass(line, "client", |bytes| self.request(bytes).map(|()| Passing::Unchanged)) {
                Ok(message) | Err(Bounce::ToReceiver(message)) => self.tell_server(message),
                Err(Bounce::ToSender(error) | Bounce::Stray(error)) => {
                    drop(send(&lock(&self.to_client), error))
                }
                Err(Bounce::Nothing) => {}
            }
        }
        lock(&self.to_server).take();
    }

    fn serve_server(&self, stream: File, errors: &SyncSender<Vec<u8>>) {
        for line in lines(stream, MAX_LARGE_BYTES) {
            match self.pass(line, "server", |bytes| replies::filter(self, bytes)) {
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

    fn request(&self, bytes: &[u8]) -> Result<(), Refused> {
        let refuse = |fault| self.refuse("client", fault);
        let message = rpc::read(bytes).map_err(refuse)?;
        let is_request = matches!(message, Message::Call { id: Some(_), .. });
        let parts = requests::parts(self, message).map_err(refuse)?;
        // What asks for nothing is recorded only if it is denied.
        if !is_request && self.decide(&self.server).is_ok() { Ok(()) } else { self.admit(&parts) }
    }

    fn pass(
        &self,
        line: Line,
        sender: &str,
        check: impl Fn(&[u8]) -> Result<Passing, Refused>,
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

    /// If the server has stopped reading, its exit says why.
    fn tell_server(&self, message: Vec<u8>) {
        let _ = lock(&self.to_server).as_ref().map(|pipe| send(pipe, message));
    }
}

impl Gate for Stdio {
    fn server(&self) -> &Part {
        &self.server
    }

    fn rules(&self) -> Vec<&WebRule> {
        self.judge.rules().filter(|rule| rule.effect == Effect::Allow).collect()
    }

    fn decide(&self, part: &Part) -> Result<Option<&Origin>, Denial<'_>> {
        match self.judge.decide(&Facts { head: None, body: None, part }, None, false) {
            Ruling::Allowed(rules) => Ok(rules.first().map(|rule| &rule.origin)),
            // The user has started this server, so with no rule it still answers, and offers nothing.
            Ruling::Default(_) if part.is_opening() => Ok(None),
            ruling => Err(Denial::by(None, part, ruling, &Default::default())),
        }
    }

    fn record(&self, request: &str, rule: Option<&Origin>, refusal: Option<&str>) -> bool {
        (self.record)(&Event::Message {
            server: self.server.server.as_deref().unwrap_or_default(),
            request,
            rule,
            refusal,
        })
    }
}
