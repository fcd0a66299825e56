//! Keeps the secrets, which stay outside the sandbox. The sandbox has a placeholder for each, which is worth
//! nothing elsewhere.

mod command;
mod credential;
mod jwt;
mod login;
mod login_locks;
mod scrub;
mod wrapping;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aee_settings::{Document, MAX_DOCUMENT_BYTES};

pub use self::command::SecretCommand;
pub use self::credential::Credential;
pub use self::login::LoginFile;
pub use self::scrub::{Needles, Scrubber};
use crate::lock;
use crate::refusal::Refusal;

/// A longer secret is refused.
pub const MAX_SECRET_BYTES: usize = 16 << 10;
/// A shorter secret would be masked all over a reply.
const MIN_SECRET_BYTES: usize = 4;
/// Replies are still searched for this many earlier values of secrets from files.
const MAX_RETIRED: usize = 32;
const PLACEHOLDER_HASH_BYTES: usize = 16;

/// Where a secret's value comes from after the launch.
pub enum Supply {
    /// The value stays as it is.
    Fixed,
    /// The file is read again for each request.
    File(PathBuf),
    /// So is this one, of which the secret is a field.
    Field {
        file: PathBuf,
        field: String,
    },
    Login(Arc<LoginFile>),
    Command(SecretCommand),
}

/// A named credential, and the placeholder that stands for it inside the sandbox.
pub struct Secret {
    name: String,
    placeholder: String,
    /// The credential comes first. A login's other tokens follow it, since replies are searched for them too.
    values: Mutex<Vec<String>>,
    supply: Supply,
    /// The `refresh` URLs of all its sources. They issue tokens, so they get nothing but a refresh.
    pub token_urls: Vec<String>,
}

impl Secret {
    /// Makes a secret of `bytes`, as its source gave them. The error never quotes them.
    pub fn new(name: &str, bytes: &[u8], supply: Supply) -> io::Result<Self> {
        Ok(Self {
            name: name.to_owned(),
            placeholder: placeholder(name),
            values: Mutex::new(vec![clean(bytes)?]),
            supply,
            token_urls: Vec::new(),
        })
    }

    pub fn value(&self) -> String {
        lock(&self.values).first().cloned().unwrap_or_default()
    }

    /// Returns the values that the source has now, or `None` if it cannot have changed.
    fn read_again(&self) -> Option<io::Result<Vec<String>>> {
        let alone = |bytes: io::Result<Vec<u8>>| Some(bytes.and_then(|bytes| Ok(vec![clean(&bytes)?])));
        match &self.supply {
            Supply::Fixed => None,
            Supply::File(file) if file.is_file() => alone(read_secret(file)),
            Supply::File(_) => Some(Err(io::ErrorKind::NotFound.into())),
            Supply::Field { file, field } => {
                alone(read_document(file).and_then(|document| Ok(required(&document, field)?.into())))
            }
            Supply::Login(login) => Some(login.tokens()),
            Supply::Command(command) => alone(Ok(command.output()?)),
        }
    }
}

/// Returns what stands for the secret `name` inside the sandbox. It is the same in each run, so that an agent
/// which remembers its key does not ask about it again.
pub fn placeholder(name: &str) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, name.as_bytes());
    let digits = hash.as_ref().iter().take(PLACEHOLDER_HASH_BYTES).map(|byte| format!("{byte:02x}"));
    format!("aee_placeholder_{}", String::from_iter(digits))
}

/// Reads a regular file of settings.
pub fn read_document(path: &Path) -> io::Result<Document> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Document::parse(path, &bytes)?)
}

fn required<'a>(document: &'a Document, field: &str) -> io::Result<&'a str> {
    document
        .text(field)
        .ok_or_else(|| io::Error::other(format!("it has no field {}", aee_plan::quote(field))))
}

/// Reads a file that holds a secret and nothing else.
pub fn read_secret(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Strips what an editor or `echo` puts around a secret, and checks that only a credential is left.
fn clean(bytes: &[u8]) -> io::Result<String> {
    let text = std::str::from_utf8(bytes).unwrap_or("\0").trim_start_matches('\u{feff}').trim();
    let problem = match text {
        _ if bytes.len() > MAX_SECRET_BYTES => format!("it is longer than {} KiB", MAX_SECRET_BYTES >> 10),
        "" => "it is empty".to_owned(),
        _ if text.contains('\0') => "it is not UTF-8 text; save it as UTF-8".to_owned(),
        _ if let Some(wrapping) = wrapping::describe(text) => {
            format!("{wrapping}; it must be the credential alone")
        }
        _ if text.contains(['\n', '\r']) => {
            "it has more than one line; it must be the credential alone".to_owned()
        }
        _ if !text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) => {
            "it holds a character that is not printable ASCII".to_owned()
        }
        _ if text.len() < MIN_SECRET_BYTES => format!("it is shorter than {MIN_SECRET_BYTES} characters"),
        _ => return Ok(text.to_owned()),
    };
    Err(io::Error::other(problem))
}

/// All the secrets of a run.
#[derive(Default)]
pub struct Secrets {
    all: Vec<Secret>,
    searched: Mutex<SearchedValues>,
}

#[derive(Default)]
struct SearchedValues {
    retired: VecDeque<String>,
    needles: Option<Arc<Needles>>,
}

impl Secrets {
    pub fn new(all: Vec<Secret>) -> Self {
        Self { all, searched: Mutex::default() }
    }

    /// Returns every value that the secrets are known to have or to have had, for keeping them out of the log.
    pub fn values(&self) -> Vec<String> {
        let searched = lock(&self.searched);
        let current = self.all.iter().flat_map(|secret| lock(&secret.values).clone());
        current.chain(searched.retired.iter().cloned()).collect()
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.all.iter().map(|secret| secret.name.as_str())
    }

    pub(crate) fn is_token_url(&self, url: &impl std::fmt::Display, name: &str) -> bool {
        let mut urls =
            self.all.iter().filter(|secret| secret.name == name).flat_map(|secret| &secret.token_urls);
        urls.any(|known| *known == url.to_string())
    }

    pub(crate) fn supply(&self, name: &str) -> Option<&Supply> {
        self.all.iter().find(|secret| secret.name == name).map(|secret| &secret.supply)
    }

    /// Reads the secrets' files again. Returns the secret of this name, and what to search replies for.
    pub(crate) fn current(
        &self,
        name: Option<&str>,
    ) -> Result<(Option<Credential<'_>>, Option<Arc<Needles>>), Refusal> {
        let mut searched = lock(&self.searched);
        for secret in &self.all {
            let Some(now) = secret.read_again() else { continue };
            let mut values = lock(&secret.values);
            match now {
                Ok(now) if now != *values => {
                    for old in std::mem::replace(&mut *values, now) {
                        searched.retired.push_front(old);
                    }
                    searched.retired.truncate(MAX_RETIRED);
                    searched.needles = None;
                }
                Err(error) if name == Some(&secret.name) => {
                    return Err(Refusal::forbidden(format!(
                        "the file of the secret `{}` cannot be used any more: {error}",
                        secret.name
                    )));
                }
                _ => {}
            }
        }
        if searched.needles.is_none() && !self.all.is_empty() {
            let needles = Needles::new(
                self.all
                    .iter()
                    .flat_map(|secret| lock(&secret.values).clone())
                    .chain(searched.retired.iter().cloned()),
            );
            searched.needles = Some(Arc::new(
                needles.map_err(|_| Refusal::forbidden("replies cannot be searched for so many secrets"))?,
            ));
        }
        let credential = name.map(|name| {
            let secret = self.all.iter().find(|secret| secret.name == name);
            let secret = secret.ok_or_else(|| {
                Refusal::forbidden(format!(
                    "none of the sources of its secret `{name}` was there at the launch"
                ))
            })?;
            Ok(Credential { name: &secret.name, placeholder: &secret.placeholder, value: secret.value() })
        });
        Ok((credential.transpose()?, searched.needles.clone()))
    }
}
