//! System-call rules, and the filter compiled from them.

use serde::{Deserialize, Serialize};

use crate::{Effect, Origin};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seccomp {
    /// Kept so that a plan can be joined with other policies.
    pub rules: Vec<SyscallRule>,
    pub program: Vec<Instruction>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SyscallRule {
    pub origin: Origin,
    pub effect: Effect,
    pub calls: Vec<String>,
    /// Evaluation starts at the last test and only goes to earlier ones. With none, the rule always holds.
    pub when: Vec<Test>,
}

/// `argN & mask OPERATOR value`, and where to go from there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Comparison {
    Equal,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Next {
    Holds,
    Fails,
    Test(usize),
}

/// Classic BPF: code, jump if true, jump if false, constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instruction(pub u16, pub u8, pub u8, pub u32);

impl Instruction {
    pub const LOAD: u16 = 0x20;
    pub const AND: u16 = 0x54;
    pub const JUMP: u16 = 0x05;
    pub const JUMP_EQUAL: u16 = 0x15;
    pub const JUMP_GREATER: u16 = 0x25;
    pub const JUMP_GREATER_OR_EQUAL: u16 = 0x35;
    pub const RETURN: u16 = 0x06;

    pub const ALLOW: u32 = 0x7fff_0000;
    pub const NOTIFY: u32 = 0x7fc0_0000;
    pub const EPERM: u32 = 0x0005_0001;
    pub const ENOSYS: u32 = 0x0005_0026;
    pub const KILL: u32 = 0x8000_0000;
}

/// What `program` returns for a call. `None` if it is not a program that the compiler could have made.
pub fn verdict(program: &[Instruction], architecture: u32, number: u32, args: [u64; 6]) -> Option<u32> {
    let (mut at, mut held) = (0, 0);
    loop {
        let Instruction(code, yes, no, k) = *program.get(at)?;
        let branch = |taken: bool| usize::from(if taken { yes } else { no });
        at += 1;
        match code {
            Instruction::LOAD if k == 0 => held = number,
            Instruction::LOAD if k == 4 => held = architecture,
            Instruction::LOAD => held = (args.get(k.checked_sub(16)? as usize / 8)? >> (k % 8 * 8)) as u32,
            Instruction::AND => held &= k,
            Instruction::JUMP => at += k as usize,
            Instruction::JUMP_EQUAL => at += branch(held == k),
            Instruction::JUMP_GREATER => at += branch(held > k),
            Instruction::JUMP_GREATER_OR_EQUAL => at += branch(held >= k),
            Instruction::RETURN => return Some(k),
            _ => return None,
        }
    }
}
