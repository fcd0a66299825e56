//! Answers the sandbox's clients, each on a thread of its own.
//!
//! When there are too many, the one that has kept us waiting longest is dropped, so stalled clients shut nobody out.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use crate::key::PublicKey;
use crate::request::{GitDigest, Purpose, Request};
use crate::signer::{SignError, Signer};
use crate::socket;
use crate::wire::{SSH_AGENT_FAILURE, SSH_AGENT_IDENTITIES_ANSWER, SSH_AGENT_SIGN_RESPONSE, strings};

const MAX_CLIENTS: usize = 64;
/// A request to sign has a public key and a digest, and a login adds the host's key. Each is far smaller.
const MAX_REQUEST_BYTES: usize = 32 << 10;
/// After a failure to accept, such as for a lack of descriptors, the next attempt waits this long.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const KEY_COMMENT: &[u8] = b"signs for git only";

/// A key that the sandbox may sign with. `label` is the caller's own, and comes back in each event.
pub struct Key<L> {
    pub public: PublicKey,
    pub private_file: Option<PathBuf>,
    pub label: L,
}

/// Something that a client has caused.
pub enum Event<'a, L> {
    /// The client gets the signature only if this is recorded.
    Signed(&'a Key<L>, &'a GitDigest<'a>),
    Failed(&'a Key<L>, &'a SignError),
    /// A signature was refused. The purpose is `Git` if the key is not ours, or the algorithm is weak.
    Refused(&'a Purpose<'a>),
    /// A client asked for something other than keys and signatures.
    RefusedChange,
}

/// Takes each event, and returns false if it had to be recorded and could not be.
type Observer<L> = Box<dyn Fn(Event<'_, L>) -> bool + Send + Sync>;

/// A running agent. Once this is dropped, it gives no signature and causes no event.
pub struct Server<L>(Arc<Shared<L>>);

struct Shared<L> {
    listener: UnixListener,
    keys: Vec<Key<L>>,
    signer: Signer,
    /// This is `None` once the server has stopped.
    observer: RwLock<Option<Observer<L>>>,
    clients: Mutex<Vec<Arc<Client>>>,
    is_stopped: AtomicBool,
}

struct Client {
    stream: UnixStream,
    /// This is `None` while the client waits for us.
    idle_since: Mutex<Option<Instant>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<L: Send + Sync + 'static> Server<L> {
    pub fn start(
        listener: UnixListener,
        keys: Vec<Key<L>>,
        signer: Signer,
        observer: impl Fn(Event<'_, L>) -> bool + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let observer = RwLock::new(Some(Box::new(observer) as Observer<L>));
        let shared = Arc::new(Shared {
            listener,
            keys,
            signer,
            observer,
            clients: Mutex::default(),
            is_stopped: false.into(),
        });
        let accepting = Arc::clone(&shared);
        std::thread::Builder::new().name("signing".into()).spawn(move || accepting.accept_all())?;
        Ok(Self(shared))
    }
}

impl<L> Drop for Server<L> {
    fn drop(&mut self) {
        let shared = &self.0;
        shared.is_stopped.store(true, Ordering::SeqCst);
        *shared.observer.write().unwrap_or_else(PoisonError::into_inner) = None;
        // This wakes the thread that waits in `accept`.
        let _ = rustix::net::shutdown(&shared.listener, rustix::net::Shutdown::Both);
        shared.signer.close();
    }
}

impl<L: Send + Sync + 'static> Shared<L> {
    fn accept_all(self: Arc<Self>) {
        loop {
            match self.listener.accept() {
                _ if self.is_stopped.load(Ordering::SeqCst) => return,
                Ok((stream, _)) => self.admit(stream),
                Err(_) => std::thread::sleep(ACCEPT_PAUSE),
            }
        }
    }

    /// Starts serving a connection. It is closed instead if every other client is waiting for a signature.
    fn admit(self: &Arc<Self>, stream: UnixStream) {
        let mut clients = lock(&self.clients);
        // Only the list still holds a client whose thread has ended.
        clients.retain(|client| Arc::strong_count(client) > 1);
        if clients.len() >= MAX_CLIENTS {
            let idle = clients
                .iter()
                .enumerate()
                .filter_map(|(at, client)| Some(((*lock(&client.idle_since))?, at)));
            let Some((_, longest)) = idle.min() else { return };
            let dropped = clients.swap_remove(longest);
            *lock(&dropped.idle_since) = None;
            let _ = dropped.stream.shutdown(Shutdown::Both);
        }
        let client = Arc::new(Client { stream, idle_since: Mutex::new(Some(Instant::now())) });
        clients.push(Arc::clone(&client));
        let shared = Arc::clone(self);
        let _ = std::thread::Builder::new().name("signing client".into()).spawn(move || {
            let _ = shared.serve(&client);
            let _ = client.stream.shutdown(Shutdown::Both);
        });
    }

    /// Answers one client until it leaves, is late or is dropped.
    fn serve(&self, client: &Client) -> io::Result<()> {
        loop {
            let message = socket::receive(&client.stream, MAX_REQUEST_BYTES)?;
            // A client that was dropped meanwhile no longer counts, so it must not join the queue for a signature.
            if lock(&client.idle_since).take().is_none() {
                return Ok(());
            }
            let reply = Request::parse(&message).and_then(|request| self.answer(&request));
            *lock(&client.idle_since) = Some(Instant::now());
            socket::send(&client.stream, reply.as_deref().unwrap_or(&[SSH_AGENT_FAILURE]))?;
        }
    }

    /// Returns `None` for a request that fails.
    fn answer(&self, request: &Request<'_>) -> Option<Vec<u8>> {
        match request {
            Request::ListKeys => {
                let mut reply = vec![SSH_AGENT_IDENTITIES_ANSWER];
                reply.extend((self.keys.len() as u32).to_be_bytes());
                reply.extend(self.keys.iter().flat_map(|key| strings(&[&key.public.blob, KEY_COMMENT])));
                Some(reply)
            }
            Request::Sign { key, purpose, flags } => {
                let signature = self.sign(key, purpose, *flags)?;
                Some([&[SSH_AGENT_SIGN_RESPONSE], &*strings(&[&signature])].concat())
            }
            Request::Extension => None,
            Request::Other => {
                self.report(Event::RefusedChange);
                None
            }
        }
    }

    fn sign(&self, blob: &[u8], purpose: &Purpose<'_>, flags: u32) -> Option<Vec<u8>> {
        let key = self.keys.iter().find(|key| key.public.blob == blob && key.public.takes_flags(flags));
        let (Some(key), Purpose::Git(digest)) = (key, purpose) else {
            self.report(Event::Refused(purpose));
            return None;
        };
        let signed = self.signer.sign((&key.public, key.private_file.as_deref()), digest, flags);
        let signature = signed.inspect_err(|error| _ = self.report(Event::Failed(key, error))).ok()?;
        self.report(Event::Signed(key, digest)).then_some(signature)
    }

    fn report(&self, event: Event<'_, L>) -> bool {
        self.observer.read().is_ok_and(|observer| observer.as_ref().is_some_and(|observe| observe(event)))
    }
}
