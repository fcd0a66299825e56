//! Defines a plan's system-call rules, which it stores beside the filter that was compiled from them.

use serde::{Deserialize, Serialize};

use crate::{Effect, Instruction, Origin};

/// The system-call rules, and their compiled filter.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seccomp {
    /// The rules are kept so that the filter can be compiled again when the plan is joined with other
    /// policies.
    pub rules: Vec<SyscallRule>,
    pub program: Vec<Instruction>,
}

/// An `allow syscall` or a `deny syscall`, with its groups expanded to calls.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SyscallRule {
    pub origin: Origin,
    pub effect: Effect,
    pub calls: Vec<String>,
    /// Evaluation starts at the last test and only goes to earlier ones. With none, the rule always holds.
    pub when: Vec<Test>,
}

/// The comparison `argN & mask OPERATOR value`, and where evaluation goes if it holds and if it fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Test {
    pub arg: u8,
    pub mask: u64,
    pub operator: Comparison,
    pub value: u64,
    pub then: Next,
    pub otherwise: Next,
}

/// An operator that classic BPF has. The others are written by swapping a test's branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Comparison {
    Equal,
    Greater,
    GreaterOrEqual,
}

/// Where evaluation goes after a test: to the result of the whole condition, or to the test with this index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Next {
    Holds,
    Fails,
    Test(usize),
}
