//! Keeps the secrets, which stay outside the sandbox. The sandbox has a placeholder for each, which is worth
//! nothing elsewhere.

mod credential;
mod scrub;
mod wrapping;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

pub use self::credential::Credential;
pub use self::scrub::{Needles, Scrubber};
use crate::lock;
use crate::refusal::Refusal;

/// A longer secret is refused.
pub const MAX_SECRET_BYTES: usize = 16 << 10;
/// A shorter secret would be masked all over a reply.
const MIN_SECRET_BYTES: usize = 4;
/// Replies are still searched for this many earlier values of secrets from files.
const MAX_RETIRED: usize = 32;

/// A named credential, and the placeholder that stands for it inside the sandbox.
pub struct Secret {
    name: String,
    placeholder: String,
    value: Mutex<String>,
    /// The secret's file, which is read again for each request.
    file: Option<PathBuf>,
}

impl Secret {
    /// Makes a secret of `bytes`, as its source gave them. The error never quotes them.
    pub fn new(name: &str, bytes: &[u8]) -> io::Result<Self> {
        let mut random = [0; 16];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let placeholder = format!("aee_placeholder_{:032x}", u128::from_ne_bytes(random));
        Ok(Self { name: name.to_owned(), placeholder, value: Mutex::new(clean(bytes)?), file: None })
    }

    /// Reads a secret from a file. If that is a regular file, later changes to it are followed.
    pub fn from_file(name: &str, path: &Path) -> io::Result<Self> {
        // A pipe can be read only once.
        Ok(Self { file: path.is_file().then(|| path.to_owned()), ..Self::new(name, &read(path)?)? })
    }

    pub fn placeholder(&self) -> &str {
        &self.placeholder
    }

    pub fn value(&self) -> String {
        lock(&self.value).clone()
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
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

    /// Reads the secrets' files again. Returns the secret of this name, and what to search replies for.
    pub(crate) fn current(
        &self,
        name: Option<&str>,
    ) -> Result<(Option<Credential<'_>>, Option<Arc<Needles>>), Refusal> {
        let mut searched = lock(&self.searched);
        for secret in &self.all {
            let Some(file) = &secret.file else { continue };
            let now = if file.is_file() {
                read(file).and_then(|bytes| clean(&bytes))
            } else {
                Err(io::ErrorKind::NotFound.into())
            };
            match now {
                Ok(now) if now != *lock(&secret.value) => {
                    searched.retired.push_front(std::mem::replace(&mut lock(&secret.value), now));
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
            let needles =
                Needles::new(self.all.iter().map(Secret::value).chain(searched.retired.iter().cloned()));
            searched.needles = Some(Arc::new(
                needles.map_err(|_| Refusal::forbidden("replies cannot be searched for so many secrets"))?,
            ));
        }
        let credential = name.map(|name| {
            let secret = self.all.iter().find(|secret| secret.name == name);
            let secret = secret.ok_or_else(|| Refusal::forbidden(format!("there is no secret `{name}`")))?;
            Ok(Credential { name: &secret.name, placeholder: &secret.placeholder, value: secret.value() })
        });
        Ok((credential.transpose()?, searched.needles.clone()))
    }
}
