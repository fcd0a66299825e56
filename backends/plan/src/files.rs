//! Defines a plan's file rules.
//!
//! Anchors such as the workspace and the home stay symbolic until the launch, so a plan can move between
//! hosts.

use aee_vocabulary::Presentation;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::text::escape;
use crate::{Anchor, Effect, Glob, Origin, Unless};

/// A plan's rules on files, and the directories that the sandbox has to itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Files {
    pub rules: Vec<FileRule>,
    pub directories: Vec<Directory>,
}

/// An `allow` or a `deny` on files or sockets.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileRule {
    pub origin: Origin,
    pub effect: Effect,
    /// This is all the access that the rule gives or takes, including what its actions imply.
    pub access: Access,
    /// The rule names `write` itself, and does not only imply it.
    #[serde(rename = "watched")]
    pub names_write: bool,
    pub paths: Vec<Pattern>,
    pub except: Vec<Pattern>,
    /// A deny lets these kinds of write through all the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<Unless>,
    /// The deny applies only to content that would make git run a command.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub if_harmful: bool,
    /// A reader gets this in place of a denied file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead: Option<StandIn>,
    /// For a deny in a built-in module, this names the module on whose `use` an `except` lifts the deny.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// How the files that an `allow` grants appear inside, if not as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub presentation: Option<Box<Presentation<Pattern>>>,
}

impl FileRule {
    /// Returns a rule with no exception and no modifier.
    pub fn new(origin: Origin, effect: Effect, access: Access, paths: Vec<Pattern>) -> Self {
        Self {
            origin,
            effect,
            access,
            names_write: false,
            paths,
            except: Vec::new(),
            unless: Vec::new(),
            if_harmful: false,
            instead: None,
            module: None,
            presentation: None,
        }
    }
}

/// The content that `instead` shows in place of a denied file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StandIn {
    Empty,
    File(Pattern),
}

/// A directory of the sandbox's own. It comes from `cache` if it is `kept` between runs, and else from
/// `private`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Directory {
    pub origin: Origin,
    pub kept: bool,
    pub path: Pattern,
    /// This variable holds the directory's path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub variable: Option<String>,
}

/// A path that may have wildcards, relative to its anchor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pattern {
    pub anchor: Anchor,
    pub segments: Vec<Segment>,
}

/// One component of a pattern: a literal name, a name with `*` in it, or `**`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Segment {
    Name(String),
    Glob(Glob),
    AnyDepth,
}

impl Segment {
    /// Returns the name, if the segment has no wildcard.
    pub fn name(&self) -> Option<&str> {
        if let Self::Name(name) = self { Some(name) } else { None }
    }
}

impl Pattern {
    /// Returns the pattern for an absolute path. No character in it is a wildcard.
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
            (Anchor::Program(name), _) => write!(f, "program \"{name}\""),
            (Anchor::Variable(name), _) => write!(f, "env \"{name}\""),
        }
    }
}

bitflags::bitflags! {
    /// A set of file actions. A plan stores it as a list of their names.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Access: u8 {
        const READ = 1;
        const WRITE = 2;
        const EXEC = 4;
        const SOCKET = 8;
        const FILE = Self::READ.bits() | Self::WRITE.bits() | Self::EXEC.bits();
    }
}

impl Access {
    const NAMES: [(&str, Self); 4] =
        [("read", Self::READ), ("write", Self::WRITE), ("exec", Self::EXEC), ("socket", Self::SOCKET)];
}

impl From<Access> for Vec<&'static str> {
    fn from(access: Access) -> Self {
        Access::NAMES.iter().filter(|(_, one)| access.contains(*one)).map(|(name, _)| *name).collect()
    }
}

impl Serialize for Access {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Vec::from(*self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Access {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let named = |name: &String| match Self::NAMES.iter().find(|(known, _)| known == name) {
            Some((_, access)) => Ok(*access),
            None => Err(serde::de::Error::custom(format!("unknown access `{name}`"))),
        };
        Vec::<String>::deserialize(deserializer)?.iter().map(named).collect()
    }
}
