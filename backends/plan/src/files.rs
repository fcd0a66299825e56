//! File rules. Anchors stay symbolic until launch.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};

use serde::{Deserialize, Serialize};

use crate::text::escape;
use crate::{Effect, Glob, Origin};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Files {
    pub rules: Vec<FileRule>,
    pub directories: Vec<Directory>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRule {
    pub origin: Origin,
    pub effect: Effect,
    /// All that the rule gives or takes, with what its actions imply.
    pub access: Access,
    /// The rule names `write` itself, and does not only imply it.
    #[serde(rename = "watched")]
    pub names_write: bool,
    pub paths: Vec<Pattern>,
    pub except: Vec<Pattern>,
    /// The writes that a deny lets through all the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<Unless>,
    /// The deny is only of content that would make git run a command.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub if_harmful: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead: Option<StandIn>,
    /// For a deny in a built-in module, the module on whose `use` an `except` lifts it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
}

impl FileRule {
    /// A rule with no exception and no modifier.
    pub fn new(origin: Origin, effect: Effect, access: Access, paths: Vec<Pattern>) -> Self {
        let (names_write, except, unless, if_harmful, instead, module) = Default::default();
        Self { origin, effect, access, names_write, paths, except, unless, if_harmful, instead, module }
    }

    pub(crate) fn needs_format_6(&self) -> bool {
        !self.unless.is_empty() || self.if_harmful || self.instead.is_some() || self.module.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unless {
    New,
    Harmless,
    Committed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StandIn {
    Empty,
    File(Pattern),
}

/// `private`, or `cache` when kept.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Directory {
    pub origin: Origin,
    pub kept: bool,
    pub path: Pattern,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pattern {
    pub anchor: Anchor,
    pub segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Anchor {
    Root,
    Workspace,
    Home,
    Repository,
    Variable(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Segment {
    Name(String),
    Glob(Glob),
    AnyDepth,
}

impl Segment {
    pub fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

impl Pattern {
    /// An absolute path, with no wildcard.
    pub fn at(path: &str) -> Self {
        let names = path.split('/').filter(|name| !name.is_empty());
        Self { anchor: Anchor::Root, segments: names.map(|name| Segment::Name(name.to_owned())).collect() }
    }

    pub fn is_literal(&self) -> bool {
        self.segments.iter().all(|segment| segment.name().is_some())
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |segment: &Segment| match segment {
            Segment::Name(name) => format!("/{}", escape(name)),
            Segment::Glob(glob) => format!("/{glob}"),
            Segment::AnyDepth => "/**".to_owned(),
        };
        let rest: String = self.segments.iter().map(show).collect();
        match (&self.anchor, rest.get(1..).unwrap_or("")) {
            (Anchor::Root, names) => write!(f, "\"/{names}\""),
            (Anchor::Workspace, _) => write!(f, "\".{rest}\""),
            (Anchor::Home, _) => write!(f, "\"~{rest}\""),
            (Anchor::Repository, "") => f.write_str("repository"),
            (Anchor::Repository, names) => write!(f, "repository \"{names}\""),
            (Anchor::Variable(name), _) => write!(f, "env \"{name}\""),
        }
    }
}

/// A set of file actions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Vec<&'static str>", try_from = "Vec<String>")]
pub struct Access(u8);

impl Access {
    pub const NONE: Self = Self(0);
    pub const READ: Self = Self(1);
    pub const WRITE: Self = Self(2);
    pub const EXEC: Self = Self(4);
    pub const SOCKET: Self = Self(8);
    /// Read, write and exec.
    pub const FILE: Self = Self(7);
    const NAMES: [(&str, Self); 4] =
        [("read", Self::READ), ("write", Self::WRITE), ("exec", Self::EXEC), ("socket", Self::SOCKET)];

    pub fn has(self, other: Self) -> bool {
        self & other == other
    }
}

impl BitOr for Access {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Access {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Access {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl From<Access> for Vec<&'static str> {
    fn from(access: Access) -> Self {
        Access::NAMES.iter().filter(|(_, one)| access.has(*one)).map(|(name, _)| *name).collect()
    }
}

impl TryFrom<Vec<String>> for Access {
    type Error = String;
    fn try_from(names: Vec<String>) -> Result<Self, String> {
        names.iter().try_fold(Self::NONE, |all, name| {
            match Self::NAMES.iter().find(|(known, _)| known == name) {
                Some((_, one)) => Ok(all | *one),
                None => Err(format!("unknown access `{name}`")),
            }
        })
    }
}
