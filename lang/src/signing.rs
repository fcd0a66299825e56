//! Names the key of a `git sign` rule or request, as git's `user.signingkey` does.

use std::fmt;

use crate::path::{PathPattern, Segment, matching_depths};
use crate::places::Places;
use crate::text::Glob;

/// A `git sign` rule puts the path of the sandbox's own agent in this variable.
pub const AGENT_VARIABLE: &str = "SSH_AUTH_SOCK";

/// An SSH key that git may sign with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SigningKey {
    /// The file of the public key, or of the private one. The path has no wildcard.
    File(PathPattern),
    /// The public key itself: its type, a space, and its Base64.
    Literal(String),
}

impl SigningKey {
    /// Returns the file that holds the private key: the named one, without any `.pub`.
    pub fn private_file(&self) -> Option<PathPattern> {
        let Self::File(named) = self else { return None };
        let mut path = named.clone();
        let last = path.segments.last_mut()?;
        if let Some(stem) = last.literal()?.strip_suffix(".pub").filter(|stem| !stem.is_empty()) {
            *last = Segment::Name(Glob(vec![stem.to_owned()]));
        }
        Some(path)
    }

    /// Whether `pattern` covers either file of the pair.
    pub(crate) fn is_under(&self, pattern: &PathPattern) -> bool {
        let Some(private) = self.private_file().filter(|file| file.anchor == pattern.anchor) else {
            return false;
        };
        let names = Vec::from_iter(private.segments.iter().filter_map(Segment::literal).map(str::to_owned));
        let mut public = names.clone();
        if let Some(last) = public.last_mut() {
            last.push_str(".pub");
        }
        [names, public].iter().any(|file| !matching_depths(&pattern.segments, file).is_empty())
    }

    /// Returns a text that is the same for two spellings of one key. The two files of a pair are one key. Only
    /// the shim reads them, so here a file is never the same key as a literal.
    pub fn identity(&self, places: &Places) -> String {
        let Some(path) = self.private_file() else { return self.to_string() };
        let names = path.segments.iter().filter_map(Segment::literal).map(str::to_owned);
        places
            .paths_of(&path.anchor)
            .concat()
            .into_iter()
            .chain(names)
            .map(|name| format!("/{name}"))
            .collect()
    }
}

impl fmt::Display for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.fmt(f),
            Self::Literal(key) => write!(f, "\"key::{key}\""),
        }
    }
}
