//! Reads the public key from a line of text, or from the file of a public or a private key.
//!
//! OpenSSH's own format for a private key has the public one in the clear, even under a passphrase.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use ring::digest::{SHA256, digest};
use rustix::fs::{Mode, OFlags};

use crate::wire::Reader;

const RSA: &str = "ssh-rsa";
const ED25519: &str = "ssh-ed25519";
const KEY_TYPES: [&str; 7] = [
    ED25519,
    RSA,
    "ecdsa-sha2-nistp256",
    "ecdsa-sha2-nistp384",
    "ecdsa-sha2-nistp521",
    "sk-ssh-ed25519@openssh.com",
    "sk-ecdsa-sha2-nistp256@openssh.com",
];
const SSH_AGENT_RSA_SHA2_256: u32 = 2;
const SSH_AGENT_RSA_SHA2_512: u32 = 4;
const PRIVATE_KEY_MAGIC: &[u8] = b"openssh-key-v1\0";
/// The file of a 16,384-bit RSA key, which is the largest, has about 13 KiB.
const MAX_FILE_BYTES: u64 = 32 << 10;

/// Why a key cannot be used. The text follows the key's name.
#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("cannot be read: {0}")]
    Unreadable(#[from] io::Error),
    #[error("is not an Ed25519, ECDSA or RSA key in a format of SSH's")]
    NotAKey,
    #[error("is a private key in PEM format, with no .pub file beside it; `ssh-keygen -y` prints that file")]
    NoPublicHalf,
}

/// A public key, in the agent protocol's encoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    kind: &'static str,
    pub(crate) blob: Vec<u8>,
}

impl PublicKey {
    /// Parses a line as in a `.pub` file: the key's type, its Base64, and any comment.
    pub fn parse(line: &str) -> Result<Self, KeyError> {
        let mut words = line.split_whitespace();
        let (kind, data) = words.next().zip(words.next()).ok_or(KeyError::NotAKey)?;
        let key = BASE64_STANDARD.decode(data).ok().and_then(|blob| Self::from_blob(&blob));
        key.filter(|key| key.kind == kind).ok_or(KeyError::NotAKey)
    }

    fn from_blob(blob: &[u8]) -> Option<Self> {
        let mut reader = Reader(blob);
        let name = reader.string()?;
        reader.string()?;
        while reader.end().is_none() {
            reader.string()?;
        }
        Some(Self { kind: KEY_TYPES.into_iter().find(|kind| kind.as_bytes() == name)?, blob: blob.to_vec() })
    }

    /// Returns the fingerprint that `ssh-add -l` shows.
    pub fn fingerprint(&self) -> String {
        format!("SHA256:{}", BASE64_STANDARD_NO_PAD.encode(digest(&SHA256, &self.blob)))
    }

    /// Whether SSHSIG takes the signature that these flags ask of this key. With none, RSA would use SHA-1.
    pub(crate) fn takes_flags(&self, flags: u32) -> bool {
        if self.kind == RSA {
            matches!(flags, SSH_AGENT_RSA_SHA2_256 | SSH_AGENT_RSA_SHA2_512)
        } else {
            flags == 0
        }
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, BASE64_STANDARD.encode(&self.blob))
    }
}

/// What a key's file holds.
#[derive(Debug, PartialEq, Eq)]
pub enum KeyFile {
    Public(PublicKey),
    /// A key in PEM format has no `public` part that we can read.
    Private {
        public: Option<PublicKey>,
        has_passphrase: bool,
    },
}

impl KeyFile {
    pub fn read(path: &Path) -> Result<Self, KeyError> {
        Self::parse(&read_bytes(path)?)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, KeyError> {
        let text = String::from_utf8_lossy(bytes);
        let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        match lines.next().unwrap_or_default() {
            "-----BEGIN OPENSSH PRIVATE KEY-----" => {
                let encoded: String = lines.take_while(|line| !line.starts_with('-')).collect();
                BASE64_STANDARD
                    .decode(encoded)
                    .ok()
                    .and_then(|key| openssh_private(&key))
                    .ok_or(KeyError::NotAKey)
            }
            first if first.starts_with("-----BEGIN ") && first.ends_with(" PRIVATE KEY-----") => {
                let has_passphrase =
                    [first].into_iter().chain(lines.next()).any(|line| line.contains("ENCRYPTED"));
                Ok(Self::Private { public: None, has_passphrase })
            }
            first => PublicKey::parse(first).map(Self::Public),
        }
    }
}

/// Reads the clear part of a private key, as OpenSSH's `PROTOCOL.key` describes it.
fn openssh_private(key: &[u8]) -> Option<KeyFile> {
    let mut reader = Reader(key.strip_prefix(PRIVATE_KEY_MAGIC)?);
    let (cipher, _kdf, _kdf_options, _count) =
        (reader.string()?, reader.string()?, reader.string()?, reader.number()?);
    let public = PublicKey::from_blob(reader.string()?)?;
    Some(KeyFile::Private { public: Some(public), has_passphrase: cipher != b"none" })
}

/// Reads a regular file of a key's size. It never waits for a pipe.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, KeyError> {
    let flags = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty()).map_err(io::Error::from)?);
    let found = file.metadata()?;
    if !found.is_file() || found.len() > MAX_FILE_BYTES {
        return Err(KeyError::NotAKey);
    }
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::strings;

    fn zero_key() -> PublicKey {
        PublicKey { kind: ED25519, blob: strings(&[ED25519.as_bytes(), &[0; 32]]) }
    }

    #[test]
    fn a_line_must_hold_a_whole_key_of_the_type_that_it_names() {
        let line = zero_key().to_string();
        assert_eq!(PublicKey::parse(&format!("{line} a comment")).unwrap(), zero_key());
        for bad in [&line.replace(ED25519, RSA), &line[..line.len() - 4], ED25519, ""] {
            assert!(PublicKey::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn rsa_never_signs_with_sha1() {
        let rsa = PublicKey::from_blob(&strings(&[RSA.as_bytes(), b"e", b"n"])).unwrap();
        assert_eq!([0, 1, 2, 4, 6].map(|flags| rsa.takes_flags(flags)), [false, false, true, true, false]);
        assert_eq!([0, 4].map(|flags| zero_key().takes_flags(flags)), [true, false]);
    }
}
