//! Parses and compares the path patterns of file rules.
//!
//! A pattern is only text: its anchor stays symbolic, and no link is followed. A pattern that matches a
//! directory also covers everything under it.

use std::fmt;

pub use aee_vocabulary::Anchor;

use crate::diagnostic::{Code, Diagnostic, Span};
use crate::text::Glob;

const MAX_PATH_BYTES: usize = 4096;

/// A path that starts at an anchor, and that may hold `*` and `**`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PathPattern {
    pub anchor: Anchor,
    /// The components after the anchor. The last is never `AnyDepth`, since a directory already covers what
    /// is under it.
    pub segments: Vec<Segment>,
}

/// One component of a pattern for paths, URLs or refs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Segment {
    Name(Glob),
    /// `**`, which matches any number of components, including none.
    AnyDepth,
}

impl Segment {
    /// Returns the component's text, or `None` if it holds a wildcard.
    pub fn literal(&self) -> Option<&str> {
        match self {
            Self::Name(glob) => glob.literal(),
            Self::AnyDepth => None,
        }
    }
}

impl PathPattern {
    /// Parses a string literal. Any `..` after the first component is kept, because a request may hold one. A
    /// rule may not, and so calls [`Self::refuse_parent_dir`].
    pub(crate) fn parse(raw: &str, span: &Span) -> Result<Self, Diagnostic> {
        let bad =
            |message: &str, help: String| Err(Diagnostic::new(Code::BadPath, span.clone(), message, help));
        let (first, rest) = raw.split_once('/').unwrap_or((raw, ""));
        let anchor = match first {
            _ if raw.is_empty() => return bad("the path is empty", "the workspace is \".\"".into()),
            "" => Anchor::Root,
            "." => Anchor::Workspace,
            "~" => Anchor::Home,
            ".." => return Err(parent_dir_error(span)),
            "$HOME" => {
                return bad("variables are not expanded in a path", format!("write \"~/{rest}\""));
            }
            _ if first.starts_with('~') => {
                return bad(
                    "`~` stands alone, for the caller's own home",
                    "write \"~/NAME\", or the absolute path".into(),
                );
            }
            "**" => {
                return bad(
                    "this path does not say where it starts",
                    format!("for the workspace write \"./{raw}\""),
                );
            }
            _ => {
                let help = format!(
                    "write \"./{raw}\" for the workspace's top, \"./**/{raw}\" for any depth in it, \
                     or \"~/{raw}\" for the home"
                );
                return bad("this path does not say where it starts", help);
            }
        };
        Self::parse_relative(anchor, rest, span)
    }

    /// Parses a string literal as a path under `anchor`.
    pub(crate) fn parse_relative(anchor: Anchor, raw: &str, span: &Span) -> Result<Self, Diagnostic> {
        if raw.len() > MAX_PATH_BYTES {
            let message = format!("this path is longer than {MAX_PATH_BYTES} bytes");
            return Err(Diagnostic::new(Code::TooLarge, span.clone(), message, "name a directory above it"));
        }
        let mut segments = Vec::new();
        for part in raw.split('/').filter(|part| !matches!(*part, "" | ".")) {
            let glob = Glob::parse(part);
            if part == "**" {
                if segments.last() != Some(&Segment::AnyDepth) {
                    segments.push(Segment::AnyDepth);
                }
            } else if glob.0.iter().skip(1).rev().skip(1).any(String::is_empty) {
                let help = format!("for any depth write `**/{}`", part.replace("**", "*"));
                return Err(Diagnostic::new(
                    Code::BadPath,
                    span.clone(),
                    "`**` must be a whole component",
                    help,
                ));
            } else {
                segments.push(Segment::Name(glob));
            }
        }
        segments.pop_if(|last| *last == Segment::AnyDepth);
        Ok(Self { anchor, segments })
    }

    pub(crate) fn refuse_parent_dir(self, span: &Span) -> Result<Self, Diagnostic> {
        if self.segments.iter().any(|s| s.literal() == Some("..")) {
            Err(parent_dir_error(span))
        } else {
            Ok(self)
        }
    }

    pub fn is_literal(&self) -> bool {
        self.segments.iter().all(|segment| segment.literal().is_some())
    }

    /// Returns false only if no path lies under both patterns, wherever the anchors are.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let agree = |(a, b): (&Segment, &Segment)| match (a, b) {
            (Segment::Name(a), Segment::Name(b)) => Some(a.may_overlap(b)),
            _ => None,
        };
        let is_program = |pattern: &Self| matches!(pattern.anchor, Anchor::Program(_));
        if is_program(self) || is_program(other) {
            // A path is taken out of a program's grant, but a program is taken out of no other.
            return self.anchor == other.anchor || !is_program(other);
        }
        self.anchor != other.anchor || self.segments.iter().zip(&other.segments).map_while(agree).all(|ok| ok)
    }
}

/// Returns, in rising order, each `n` for which `segments` match exactly the first `n` components of `path`.
pub(crate) fn matching_depths(segments: &[Segment], path: &[impl AsRef<str>]) -> Vec<usize> {
    segments.iter().fold(vec![0], |depths, segment| match segment {
        Segment::AnyDepth => depths.first().map_or_else(Vec::new, |&least| (least..=path.len()).collect()),
        Segment::Name(glob) => {
            let fits = |depth: &usize| path.get(*depth).is_some_and(|name| glob.matches(name.as_ref()));
            depths.into_iter().filter(fits).map(|depth| depth + 1).collect()
        }
    })
}

fn parent_dir_error(span: &Span) -> Diagnostic {
    let help = "write the path from \"/\" or \"~/\" instead";
    Diagnostic::new(
        Code::BadPath,
        span.clone(),
        "`..` cannot stand in a rule: a link would change its meaning",
        help,
    )
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |segment: &Segment| match segment {
            Segment::Name(glob) => glob.to_string(),
            Segment::AnyDepth => "**".to_owned(),
        };
        let rest = self.segments.iter().map(show).collect::<Vec<_>>().join("/");
        let slash = if rest.is_empty() { "" } else { "/" };
        match &self.anchor {
            Anchor::Root => write!(f, "\"/{rest}\""),
            Anchor::Workspace => write!(f, "\".{slash}{rest}\""),
            Anchor::Home => write!(f, "\"~{slash}{rest}\""),
            Anchor::Repository if rest.is_empty() => f.write_str("repository"),
            Anchor::Repository => write!(f, "repository \"{rest}\""),
            Anchor::Program(name) => write!(f, "program \"{name}\""),
            Anchor::Variable(name) => write!(f, "env \"{name}\""),
        }
    }
}
