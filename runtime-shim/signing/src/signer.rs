//! Gets a signature from the user's own agent, or else from the private key's file.
//!
//! If the user's agent has the key, its answer is final. A refusal there may be the user's own, at a prompt.

use std::io;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use crate::file_agent::{FileAgent, OpenSsh};
use crate::key::{self, KeyError, KeyFile, PublicKey};
use crate::request::GitDigest;
use crate::socket;
use crate::wire::{
    Reader, SSH_AGENT_IDENTITIES_ANSWER, SSH_AGENT_SIGN_RESPONSE, SSH_AGENTC_REQUEST_IDENTITIES,
    SSH_AGENTC_SIGN_REQUEST, strings,
};

/// This is OpenSSH's own limit.
const MAX_REPLY_BYTES: usize = 256 << 10;

/// Why there is no signature, and what the user can do about it.
#[derive(Debug, thiserror::Error)]
pub enum SignError {
    #[error("your SSH agent has the key, and {0}; confirm its prompt or touch the key, and try again")]
    Agent(AgentError),
    #[error("{0}, and {1}; {fix}", fix = .0.fix())]
    NoSource(NotInAgent, NotFromFile),
}

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("refused to sign")]
    Refused,
    #[error("did not answer: {0}")]
    Silent(#[from] io::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum NotInAgent {
    #[error("SSH_AUTH_SOCK names no agent outside the sandbox")]
    Unset,
    #[error("your SSH agent cannot be reached ({0})")]
    Unreachable(#[from] io::Error),
    #[error("your SSH agent does not have the key")]
    Missing,
}

impl NotInAgent {
    fn fix(&self) -> &'static str {
        match self {
            Self::Unset | Self::Unreachable(_) => {
                "set SSH_AUTH_SOCK to an agent that has the key, and start the sandbox again"
            }
            Self::Missing => "add it there, as with `ssh-add` outside the sandbox, and try again",
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NotFromFile {
    #[error("no file of the private key was found")]
    Missing,
    #[error("the private key's file has a passphrase")]
    Passphrase,
    #[error("the private key's file {0}")]
    Unusable(#[from] KeyError),
    #[error("the private key's file holds another key")]
    OtherKey,
    #[error("signing from the key's file takes OpenSSH's ssh-agent and ssh-add, which are not on PATH")]
    NoOpenSsh,
    #[error("the private key's file could not be loaded ({0})")]
    NotLoaded(#[from] io::Error),
    #[error("the ssh-agent that was given the key's file {0}")]
    Agent(#[from] AgentError),
}

/// The places outside the sandbox where a signature can come from.
pub struct Signer {
    users_agent: Option<PathBuf>,
    file_agent: Option<FileAgent>,
    /// One signature is made at a time, so that the user has one prompt at a time.
    turn: Mutex<()>,
}

impl Signer {
    /// `directory` must be one that no sandbox can reach.
    pub fn new(users_agent: Option<PathBuf>, openssh: Option<OpenSsh>, directory: &Path) -> Self {
        let file_agent = openssh.map(|programs| FileAgent::new(programs, directory.to_owned()));
        Self { users_agent, file_agent, turn: Mutex::default() }
    }

    /// Fails if neither source has the key. Nothing is signed.
    pub fn check(&self, key: &PublicKey, file: Option<&Path>) -> Result<(), SignError> {
        let Err(absence) = self.agent_with(key) else { return Ok(()) };
        self.private_key(key, file).map(drop).map_err(|why| SignError::NoSource(absence, why))
    }

    pub(crate) fn sign(
        &self,
        (key, file): (&PublicKey, Option<&Path>),
        digest: &GitDigest<'_>,
        flags: u32,
    ) -> Result<Vec<u8>, SignError> {
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let ask = |agent: &UnixStream| request_signature(agent, key, digest, flags);
        let from_file = || -> Result<_, NotFromFile> {
            let (agent, private_key) = self.private_key(key, file)?;
            Ok(agent.with_key(&private_key, ask)??)
        };
        match self.agent_with(key) {
            Ok(agent) => ask(&agent).map_err(SignError::Agent),
            Err(absence) => from_file().map_err(|why| SignError::NoSource(absence, why)),
        }
    }

    /// Ends any process that is signing.
    pub(crate) fn close(&self) {
        if let Some(agent) = &self.file_agent {
            agent.close();
        }
    }

    /// Returns a connection to the user's agent, if that lists `key`.
    fn agent_with(&self, key: &PublicKey) -> Result<UnixStream, NotInAgent> {
        let agent = socket::connect(self.users_agent.as_deref().ok_or(NotInAgent::Unset)?)?;
        socket::send(&agent, &[SSH_AGENTC_REQUEST_IDENTITIES])?;
        lists(&socket::receive(&agent, MAX_REPLY_BYTES)?, key).map(|()| agent).ok_or(NotInAgent::Missing)
    }

    /// Returns the contents of `file` if they can sign for `key`, with the agent to load them into.
    fn private_key(
        &self,
        key: &PublicKey,
        file: Option<&Path>,
    ) -> Result<(&FileAgent, Vec<u8>), NotFromFile> {
        let bytes = key::read_bytes(file.filter(|file| file.exists()).ok_or(NotFromFile::Missing)?)?;
        match KeyFile::parse(&bytes)? {
            KeyFile::Public(_) => Err(NotFromFile::Missing),
            KeyFile::Private { public: Some(public), .. } if public != *key => Err(NotFromFile::OtherKey),
            KeyFile::Private { has_passphrase: true, .. } => Err(NotFromFile::Passphrase),
            KeyFile::Private { .. } => Ok((self.file_agent.as_ref().ok_or(NotFromFile::NoOpenSsh)?, bytes)),
        }
    }
}

/// Returns `None` unless `reply` is a list of keys that has `key`.
fn lists(reply: &[u8], key: &PublicKey) -> Option<()> {
    let mut reader = Reader(reply.strip_prefix(&[SSH_AGENT_IDENTITIES_ANSWER])?);
    for _ in 0..reader.number()? {
        let (blob, _comment) = (reader.string()?, reader.string()?);
        if blob == key.blob {
            return Some(());
        }
    }
    None
}

fn request_signature(
    agent: &UnixStream,
    key: &PublicKey,
    digest: &GitDigest<'_>,
    flags: u32,
) -> Result<Vec<u8>, AgentError> {
    let fields = strings(&[&key.blob, &digest.signed_data()]);
    socket::send(agent, &[&[SSH_AGENTC_SIGN_REQUEST], &*fields, &flags.to_be_bytes()].concat())?;
    let reply = socket::receive(agent, MAX_REPLY_BYTES)?;
    let signature = reply.strip_prefix(&[SSH_AGENT_SIGN_RESPONSE]).and_then(|rest| Reader(rest).string());
    signature.map(<[u8]>::to_vec).ok_or(AgentError::Refused)
}
