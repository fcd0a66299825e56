//! Serves a sandbox an SSH agent that signs git's commits and tags, and nothing else.
//!
//! `server` takes the sandbox's connections, and `request` parses what they send. No byte of that is passed on:
//! `signer` is asked for a signature of data that is built anew from a hash algorithm and a digest. This crate
//! has no cryptography of its own, and knows nothing of policies.

mod file_agent;
mod key;
mod request;
mod server;
mod signer;
mod socket;
mod wire;

pub use file_agent::OpenSsh;
pub use key::{KeyError, KeyFile, PublicKey};
pub use request::{GitDigest, Purpose, Request};
pub use server::{Event, Key, Server};
pub use signer::{SignError, Signer};
pub use socket::listen;
