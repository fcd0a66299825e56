//! System-call rules, and the filter compiled from them.

use serde::{Deserialize, Serialize};

use crate::{Effect, Instruction, Origin};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seccomp {
    /// Kept so that a plan can be joined with other policies.
    pub rules: Vec<SyscallRule>,
    pub program: Vec<Instruction>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SyscallRule {
    pub origin: Origin,
    pub effect: Effect,
    pub calls: Vec<String>,
    /// Evaluation starts at the last test and only goes to earlier ones. With none, the rule always holds.
    pub when: Vec<Test>,
}

/// `argN & mask OPERATOR value`, and where to go from there.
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

/// The other comparisons swap a test's branches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Comparison {
    Equal,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Next {
    Holds,
    Fails,
    Test(usize),
}
