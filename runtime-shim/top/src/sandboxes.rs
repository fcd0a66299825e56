//! Talks to the supervisors, on threads that may wait for as long as a supervisor takes.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use aee_control::{Client, Directory, Reply, Request, STATUS_TIMEOUT};

use crate::Event;
use crate::item::{Item, ItemKey};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// One question waits this long. Asking a suspended shim again and again would fill its socket's backlog, and
/// lock every other command out.
const POLL_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// An answer that adds a statement has the policy compiled again.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);

/// Keeps one thread asking each sandbox for its status.
pub struct Poller {
    directory: Arc<Directory>,
    events: Sender<Event>,
    threads: HashMap<String, JoinHandle<()>>,
}

impl Poller {
    pub fn new(directory: Arc<Directory>, events: Sender<Event>) -> Self {
        Self { directory, events, threads: HashMap::new() }
    }

    /// Starts to poll each sandbox that is new, and returns their names.
    pub fn find_new(&mut self) -> io::Result<Vec<String>> {
        self.threads.retain(|_, thread| !thread.is_finished());
        let mut names = self.directory.names();
        names.retain(|name| !self.threads.contains_key(name));
        for name in &names {
            let (directory, events, own) = (Arc::clone(&self.directory), self.events.clone(), name.clone());
            let thread = Builder::new().name("poll".into()).spawn(move || poll(&directory, &own, &events))?;
            self.threads.insert(name.clone(), thread);
        }
        Ok(names)
    }
}

fn poll(directory: &Directory, name: &str, events: &Sender<Event>) {
    let mut goes_on = true;
    while goes_on {
        let status = aee_control::status(directory, name, POLL_TIMEOUT).map(Box::new);
        goes_on = status.is_some();
        goes_on &= events.send(Event::Status(name.to_owned(), status)).is_ok();
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Sends the answer on an item. Its reply comes as an event.
pub fn send(
    directory: Arc<Directory>,
    key: ItemKey,
    request: Request,
    events: Sender<Event>,
) -> io::Result<()> {
    let work = move || {
        let reply = answer(&directory, &key, &request).unwrap_or_else(Reply::failed);
        let _ = events.send(Event::Reply(key, Box::new(reply)));
    };
    Builder::new().name("answer".into()).spawn(work).map(drop)
}

/// Another sandbox may have taken the name, and numbers its requests from 1 again. So the item is looked for
/// on the connection that then carries the answer.
fn answer(directory: &Directory, key: &ItemKey, request: &Request) -> io::Result<Reply> {
    let mut client = Client::connect(directory, &key.sandbox)?;
    let status = match client.ask(&Request::Status, STATUS_TIMEOUT) {
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            return Ok(Reply::failed("its shim is silent, so the answer was not sent"));
        }
        reply => reply?.sandbox,
    };
    if !status.is_some_and(|status| Item::all_of(&status).any(|item| item.key() == *key)) {
        return Ok(Reply::failed("that request is gone, so the answer was not sent"));
    }
    client.ask(request, ANSWER_TIMEOUT)
}
