//! Makes and loads the user's Ed25519 key, with which all of their logs are signed.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use ring::rand::SystemRandom;
use ring::signature::{ED25519, ED25519_PUBLIC_KEY_LEN, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rustix::fs::{FlockOperation, OFlags, flock, renameat};

use crate::store::SigningStore;

const PRIVATE_FILE: &str = "key.pk8";
const PUBLIC_FILE: &str = "key.pub";
/// Either file is far smaller than this.
const MAX_FILE_BYTES: u64 = 1024;

/// A public key, which is written as 64 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicKey([u8; ED25519_PUBLIC_KEY_LEN]);

/// What was given as a public key is none.
#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("it is neither 64 hexadecimal digits nor a file that can be read: {0}")]
    Unreadable(io::Error),
    #[error("{} does not hold a public key; give the file {PUBLIC_FILE}, or its 64 hexadecimal digits", .0.display())]
    Malformed(PathBuf),
}

impl PublicKey {
    /// Reads a key from its digits, or else from the file of that name.
    pub fn from_argument(given: &Path) -> Result<Self, KeyError> {
        if let Some(key) = Self::from_digits(given.as_os_str().as_encoded_bytes()) {
            return Ok(key);
        }
        let digits = File::open(given).and_then(read_small).map_err(KeyError::Unreadable)?;
        Self::from_digits(&digits).ok_or_else(|| KeyError::Malformed(given.to_owned()))
    }

    pub(crate) fn from_digits(digits: &[u8]) -> Option<Self> {
        HEXLOWER_PERMISSIVE.decode(digits.trim_ascii()).ok()?.try_into().ok().map(Self)
    }

    /// Returns the key that this user's logs are signed with, if one has been made.
    pub(crate) fn of_user(store: &SigningStore) -> Option<Self> {
        Self::from_digits(&store.file(PUBLIC_FILE, OFlags::RDONLY).and_then(read_small).ok()?)
    }

    pub(crate) fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.0).verify(message, signature).is_ok()
    }
}

impl Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&HEXLOWER.encode(&self.0))
    }
}

pub struct SigningKey {
    pub pair: Ed25519KeyPair,
    pub public: PublicKey,
}

impl SigningKey {
    /// Loads the key, or makes it if there is none. A damaged one is never replaced.
    pub fn load_or_make(store: &SigningStore) -> io::Result<Self> {
        // Runs that start together must all come to the same key.
        let lock = store.file("lock", OFlags::WRONLY | OFlags::CREATE)?;
        rustix::io::retry_on_intr(|| flock(&lock, FlockOperation::LockExclusive))?;
        let document = match store.file(PRIVATE_FILE, OFlags::RDONLY).and_then(read_small) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                let made = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new())
                    .map_err(|_| io::Error::other("the kernel gave no random bytes for a key"))?;
                replace(store, PRIVATE_FILE, made.as_ref())?;
                made.as_ref().to_vec()
            }
            read => read?,
        };
        let key = Self::from_pkcs8(&document)
            .ok_or_else(|| io::Error::other(format!("{PRIVATE_FILE} is not an Ed25519 key in PKCS #8")))?;
        if PublicKey::of_user(store) != Some(key.public) {
            replace(store, PUBLIC_FILE, format!("{}\n", key.public).as_bytes())?;
        }
        Ok(key)
    }

    pub fn from_pkcs8(document: &[u8]) -> Option<Self> {
        let pair = Ed25519KeyPair::from_pkcs8_maybe_unchecked(document).ok()?;
        let public = PublicKey(pair.public_key().as_ref().try_into().ok()?);
        Some(Self { pair, public })
    }
}

fn read_small(file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

/// Writes a file so that a crash leaves it whole or absent.
fn replace(store: &SigningStore, name: &str, bytes: &[u8]) -> io::Result<()> {
    let draft = format!("{name}.new");
    let mut file = store.file(&draft, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    Ok(renameat(&store.0, &draft, &store.0, name)?)
}
