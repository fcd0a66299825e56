//! Parses what a client asks of an agent, and tells a signature for git from any other.
//!
//! The data of a signature for git is described in OpenSSH's `PROTOCOL.sshsig`. That of a login starts with the
//! length of a session's ID, which no server makes as long as the number that `SSHSIG` spells.

use std::fmt;

use crate::wire::{
    Reader, SSH_AGENTC_EXTENSION, SSH_AGENTC_REQUEST_IDENTITIES, SSH_AGENTC_SIGN_REQUEST, strings,
};

const SSHSIG_MAGIC: &[u8] = b"SSHSIG";
const GIT_NAMESPACE: &[u8] = b"git";
/// The hash algorithms of SSHSIG, each with the length of its digest.
const HASHES: [(&str, usize); 2] = [("sha256", 32), ("sha512", 64)];
const SSH_MSG_USERAUTH_REQUEST: u8 = 50;

/// One message from a client.
#[derive(Debug, PartialEq, Eq)]
pub enum Request<'a> {
    ListKeys,
    Sign {
        key: &'a [u8],
        purpose: Purpose<'a>,
        flags: u32,
    },
    /// Clients try these, and do without them. `ssh` sends one before it lists the keys.
    Extension,
    /// It would add or remove a key, lock the agent, or do something that we do not know.
    Other,
}

/// What a signature is asked for.
#[derive(Debug, PartialEq, Eq)]
pub enum Purpose<'a> {
    Git(GitDigest<'a>),
    /// It is an SSHSIG for another program than git.
    Namespace(&'a [u8]),
    Login {
        user: &'a [u8],
    },
    Unknown,
}

/// The digest of a commit, a tag or a push certificate. Only the parser makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct GitDigest<'a> {
    algorithm: &'static str,
    digest: &'a [u8],
}

impl<'a> Request<'a> {
    /// Parses a message without its length. Returns `None` if it is malformed.
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(message);
        let request = match reader.byte()? {
            SSH_AGENTC_REQUEST_IDENTITIES => Self::ListKeys,
            SSH_AGENTC_SIGN_REQUEST => {
                let (key, data, flags) = (reader.string()?, reader.string()?, reader.number()?);
                Self::Sign {
                    key,
                    purpose: sshsig(data).or_else(|| login(data)).unwrap_or(Purpose::Unknown),
                    flags,
                }
            }
            SSH_AGENTC_EXTENSION => return Some(Self::Extension),
            _ => return Some(Self::Other),
        };
        reader.end().map(|()| request)
    }
}

fn sshsig(data: &[u8]) -> Option<Purpose<'_>> {
    let mut reader = Reader(data.strip_prefix(SSHSIG_MAGIC)?);
    let namespace = reader.string()?;
    if namespace != GIT_NAMESPACE {
        return Some(Purpose::Namespace(namespace));
    }
    let (reserved, hash, digest) = (reader.string()?, reader.string()?, reader.string()?);
    reader.end()?;
    let (algorithm, _) =
        HASHES.into_iter().find(|(name, length)| (name.as_bytes(), *length) == (hash, digest.len()))?;
    reserved.is_empty().then_some(Purpose::Git(GitDigest { algorithm, digest }))
}

/// Reads only as far as the user's name, since a login is refused whatever follows.
fn login(data: &[u8]) -> Option<Purpose<'_>> {
    let mut reader = Reader(data);
    let (_session, kind, user) = (reader.string()?, reader.byte()?, reader.string()?);
    (kind == SSH_MSG_USERAUTH_REQUEST).then_some(Purpose::Login { user })
}

impl GitDigest<'_> {
    /// Builds the data that the key signs.
    pub fn signed_data(&self) -> Vec<u8> {
        [SSHSIG_MAGIC, &strings(&[GIT_NAMESPACE, b"", self.algorithm.as_bytes(), self.digest])].concat()
    }
}

impl fmt::Display for GitDigest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.algorithm)?;
        self.digest.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sign(data: &[u8]) -> Vec<u8> {
        [&[SSH_AGENTC_SIGN_REQUEST], &*strings(&[b"key", data]), &[0; 4]].concat()
    }

    fn data(parts: &[&[u8]]) -> Vec<u8> {
        [SSHSIG_MAGIC, &strings(parts)].concat()
    }

    fn purpose(message: &[u8]) -> Purpose<'_> {
        match Request::parse(message) {
            Some(Request::Sign { purpose, .. }) => purpose,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn gits_data_is_rebuilt_as_it_was() {
        for (hash, length) in HASHES {
            let data = data(&[b"git", b"", hash.as_bytes(), &vec![7; length]]);
            assert!(matches!(purpose(&sign(&data)), Purpose::Git(digest) if digest.signed_data() == data));
        }
    }

    #[test]
    fn nothing_else_passes_for_gits() {
        let cases: [&[&[u8]]; 5] = [
            &[b"git", b"x", b"sha256", &[7; 32]],
            &[b"git", b"", b"sha1", &[7; 20]],
            &[b"git", b"", b"sha512", &[7; 32]],
            &[b"git", b"", b"sha256", &[7; 32], b""],
            &[b"git", b"", b"sha256"],
        ];
        for parts in cases {
            assert_eq!(purpose(&sign(&data(parts))), Purpose::Unknown, "{parts:?}");
        }
        for namespace in [&b"file"[..], b"git\0", b"Git", b""] {
            let message = sign(&data(&[namespace, b"", b"sha256", &[7; 32]]));
            assert_eq!(purpose(&message), Purpose::Namespace(namespace));
        }
        let login = [&*strings(&[&[1; 32]]), &[SSH_MSG_USERAUTH_REQUEST], &strings(&[b"root"])].concat();
        assert_eq!(purpose(&sign(&login)), Purpose::Login { user: b"root" });
    }

    #[test]
    fn a_message_that_is_cut_or_too_long_is_malformed() {
        let whole = sign(&data(&[b"git", b"", b"sha256", &[7; 32]]));
        for length in 0..whole.len() {
            assert_eq!(Request::parse(&whole[..length]), None);
        }
        assert_eq!(Request::parse(&[&*whole, &[0]].concat()), None);
        assert_eq!(Request::parse(&[SSH_AGENTC_REQUEST_IDENTITIES, 0]), None);
    }
}
