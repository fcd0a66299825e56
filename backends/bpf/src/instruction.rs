//! Defines a classic BPF instruction, and interprets a program of them on a system call.
//!
//! The interpreter knows only the opcodes that the assembler emits. Plans store both types here, so their
//! serialized form never changes.

use serde::{Deserialize, Serialize};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const AUDIT_ARCH_AARCH64: u32 = 0xc000_00b7;
// These are Linux's values on both architectures, whatever the host that compiles the filter.
const EPERM: u32 = 1;
const ENOSYS: u32 = 38;

/// The processor that a filter is for. Both are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Architecture {
    X86_64,
    Aarch64,
}

impl Architecture {
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Aarch64 } else { Self::X86_64 };

    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    /// Returns the kernel's `AUDIT_ARCH_*` number, which a filter sees.
    pub fn audit_number(self) -> u32 {
        match self {
            Self::X86_64 => AUDIT_ARCH_X86_64,
            Self::Aarch64 => AUDIT_ARCH_AARCH64,
        }
    }
}

/// The kernel's `sock_filter`: an opcode, the jump if true, the jump if false, and a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instruction(pub u16, pub u8, pub u8, pub u32);

impl Instruction {
    // These are the opcodes.
    pub const LOAD: u16 = 0x20;
    pub const AND: u16 = 0x54;
    pub const JUMP: u16 = 0x05;
    pub const JUMP_EQUAL: u16 = 0x15;
    pub const JUMP_GREATER: u16 = 0x25;
    pub const JUMP_GREATER_OR_EQUAL: u16 = 0x35;
    pub const RETURN: u16 = 0x06;

    // These are the offsets in the kernel's `seccomp_data`, which `LOAD` takes.
    pub const NUMBER_OFFSET: u32 = 0;
    pub const ARCHITECTURE_OFFSET: u32 = 4;
    pub const ARGUMENTS_OFFSET: u32 = 16;
    /// Each argument takes this many bytes of `seccomp_data`.
    pub const ARGUMENT_BYTES: u32 = 8;

    // These are the verdicts, which `RETURN` takes.
    pub const ALLOW: u32 = 0x7fff_0000;
    pub const NOTIFY: u32 = 0x7fc0_0000;
    pub const EPERM: u32 = Self::errno(EPERM);
    pub const ENOSYS: u32 = Self::errno(ENOSYS);
    pub const KILL: u32 = 0x8000_0000;

    /// Returns the verdict that fails a call with `errno`. With 0, the call succeeds and does nothing.
    pub const fn errno(errno: u32) -> u32 {
        const SECCOMP_RET_ERRNO: u32 = 0x0005_0000;
        SECCOMP_RET_ERRNO | errno
    }

    /// Returns the offset of an argument's lower half. Its upper half is four bytes further.
    pub const fn argument_offset(position: u32) -> u32 {
        Self::ARGUMENTS_OFFSET + Self::ARGUMENT_BYTES * position
    }
}

/// Runs `program` on a call. Returns `None` if it is not a program that the assembler could have made.
pub fn verdict(program: &[Instruction], architecture: u32, number: u32, args: [u64; 6]) -> Option<u32> {
    let mut position = 0;
    let mut accumulator = 0;
    loop {
        let Instruction(code, yes, no, constant) = *program.get(position)?;
        let branch = |is_taken: bool| usize::from(if is_taken { yes } else { no });
        position += 1;
        match code {
            Instruction::LOAD if constant == Instruction::NUMBER_OFFSET => accumulator = number,
            Instruction::LOAD if constant == Instruction::ARCHITECTURE_OFFSET => accumulator = architecture,
            Instruction::LOAD => {
                let offset = constant.checked_sub(Instruction::ARGUMENTS_OFFSET)?;
                let argument = args.get((offset / Instruction::ARGUMENT_BYTES) as usize)?;
                accumulator = (argument >> (offset % Instruction::ARGUMENT_BYTES * u8::BITS)) as u32;
            }
            Instruction::AND => accumulator &= constant,
            Instruction::JUMP => position += constant as usize,
            Instruction::JUMP_EQUAL => position += branch(accumulator == constant),
            Instruction::JUMP_GREATER => position += branch(accumulator > constant),
            Instruction::JUMP_GREATER_OR_EQUAL => position += branch(accumulator >= constant),
            Instruction::RETURN => return Some(constant),
            _ => return None,
        }
    }
}
