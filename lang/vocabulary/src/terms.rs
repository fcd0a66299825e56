//! The small enums that both a policy's rules and a plan's rules are made of.

use std::fmt;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Whether a rule grants or forbids. An `ask` is an allow that is marked as needing approval.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allow,
    Deny,
}

impl Effect {
    /// Returns the word that a rule starts with.
    pub fn verdict(self, asks: bool) -> &'static str {
        match self {
            Self::Allow if asks => "ask",
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.verdict(false))
    }
}

/// The transport protocol of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    /// Returns the action as a policy spells it.
    pub fn action(self) -> &'static str {
        match self {
            Self::Tcp => "connect",
            Self::Udp => "connect udp",
        }
    }
}

/// A kind of write that `unless` lets through a `deny write`. A request in `expect` or `explain` stands for a
/// write of none of these kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unless {
    /// The file is in a directory that this run made.
    New,
    /// The file is one of git's own, and its new content makes git run nothing.
    Harmless,
    /// Git writes the content that the file has in a commit which no sandbox made.
    Committed,
}

/// Where a path pattern starts. It stays symbolic until the launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Anchor {
    Root,
    Workspace,
    Home,
    /// Each git directory of the workspace.
    Repository,
    /// The path that this variable holds at the launch.
    Variable(String),
    /// Each path that the program of this name needs, as the caller's `PATH` finds it at the launch.
    Program(String),
}

/// The host of a rule's endpoint. Names are in lower case, without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Host {
    Name(String),
    /// `*.NAME`, which is every name under `NAME` at any depth, but not `NAME` itself.
    Subdomains(String),
    /// `*`, which is every name in an `allow`, and every name and address in a `deny` or an `except`.
    Any,
    Localhost,
    /// A CIDR block. A single address is a block with the longest prefix.
    Block(IpNet),
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Subdomains(parent) => write!(f, "*.{parent}"),
            Self::Any => f.write_str("*"),
            Self::Localhost => f.write_str("localhost"),
            Self::Block(block) => {
                let one = block.prefix_len() == block.max_prefix_len();
                let text = if one { block.addr().to_string() } else { block.to_string() };
                if block.addr().is_ipv6() { write!(f, "[{text}]") } else { f.write_str(&text) }
            }
        }
    }
}

/// The GPUs that a rule names. Only the host knows which index has which UUID.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Gpu {
    /// The index as NVML and `nvidia-smi` count. CUDA may number the GPUs differently.
    Index(u8),
    /// `GPU-` and lower-case hexadecimal digits.
    Uuid(String),
    All,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(index) => write!(f, "{index}"),
            Self::Uuid(uuid) => write!(f, "\"{}\"", uuid.escape_default()),
            Self::All => f.write_str("all"),
        }
    }
}

/// The names of the labels that a sandbox holds, or that a rule waits for.
pub type Labels = std::collections::BTreeSet<String>;

/// Spells labels as they follow `after`.
pub fn spell_labels(labels: &Labels) -> String {
    Vec::from_iter(labels.iter().map(String::as_str)).join(", ")
}
