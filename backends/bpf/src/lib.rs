//! Assembles and interprets the classic BPF of seccomp filters.
//!
//! The policy's filter, the broker's and that of `--trace` are all assembled here. A thread can have only one
//! seccomp listener, so filters that notify are joined into one program with [`followed_by`].

mod assembler;
mod instruction;
mod table;

pub use assembler::{Assembler, Label};
pub use instruction::{Architecture, Instruction, verdict};
pub use table::{ArgumentTest, CallTable};

/// The kernel takes at most this many instructions in one filter (`BPF_MAXINSNS`).
pub const MAX_INSTRUCTIONS: usize = 4096;

/// Joins two filters into one, which leaves to `second` whatever `first` allows.
pub fn followed_by(first: &[Instruction], second: &[Instruction]) -> Vec<Instruction> {
    let jump_on_allow = |(position, instruction): (usize, &Instruction)| match *instruction {
        Instruction(Instruction::RETURN, _, _, Instruction::ALLOW) => {
            Instruction(Instruction::JUMP, 0, 0, (first.len() - position - 1) as u32)
        }
        instruction => instruction,
    };
    first.iter().enumerate().map(jump_on_allow).chain(second.iter().copied()).collect()
}

/// Returns `program` with the verdict `new` wherever it has `old`.
pub fn replace_verdict(program: &[Instruction], old: u32, new: u32) -> Vec<Instruction> {
    let returns = |verdict| Instruction(Instruction::RETURN, 0, 0, verdict);
    program
        .iter()
        .map(|&instruction| if instruction == returns(old) { returns(new) } else { instruction })
        .collect()
}
