//! Ends a process that is stopped after `execve` as a shell ends one that it cannot start: with a line on its
//! standard error, and status 126.
//!
//! It is too late for the call to fail, so a few instructions of ours run in the program's place. They are
//! written over the process's private copy of the page that it would have started in.

use std::io;

use aee_plan::Architecture;
use aee_sys::Tracee;
use rustix::process::{Signal, kill_process};
use syscalls::Sysno;

const STATUS: u32 = 126;
const STDERR: u32 = 2;
const WORD_BYTES: usize = 8;
/// No page is smaller than this.
const PAGE_BYTES: u64 = 4096;
/// A longer line is cut, so that it fits in that page after the instructions.
const MAX_LINE_BYTES: usize = 2048;

/// Arranges that the process runs none of its program once it is resumed. One whose memory is hidden, since its
/// program may be run and not read, is killed.
pub fn refuse(process: Tracee, line: &str) {
    if replace_program(process, line.as_bytes().get(..MAX_LINE_BYTES).unwrap_or(line.as_bytes())).is_err() {
        let _ = kill_process(process.0, Signal::KILL);
    }
}

fn replace_program(process: Tracee, line: &[u8]) -> io::Result<()> {
    let mut registers = process.registers()?;
    let page = *registers.instruction_pointer() & !(PAGE_BYTES - 1);
    let code = instructions(Architecture::NATIVE);
    let mut bytes = [&code, line].concat();
    bytes.resize(bytes.len().next_multiple_of(WORD_BYTES), 0);
    for (address, word) in (page..).step_by(WORD_BYTES).zip(bytes.as_chunks().0) {
        process.poke(address, u64::from_ne_bytes(*word))?;
    }
    let [_, text, length, ..] = registers.arguments();
    (*text, *length) = (page + code.len() as u64, line.len() as u64);
    *registers.instruction_pointer() = page;
    process.set_registers(registers)
}

/// Returns the code for `write` and `exit_group`, followed by a trap in case a filter refuses to end the
/// process. The second and third arguments of `write` are in their registers already.
fn instructions(architecture: Architecture) -> Vec<u8> {
    let calls = [(Sysno::write, STDERR), (Sysno::exit_group, STATUS)];
    let calls = calls.map(|(call, argument)| (call.id().cast_unsigned(), argument));
    let mut code = Vec::new();
    match architecture {
        Architecture::X86_64 => {
            const MOV_EAX: u8 = 0xb8;
            const MOV_EDI: u8 = 0xbf;
            const SYSCALL: [u8; 2] = [0x0f, 0x05];
            const UD2: [u8; 2] = [0x0f, 0x0b];
            for (number, argument) in calls {
                code.extend([MOV_EAX].into_iter().chain(number.to_le_bytes()));
                code.extend([MOV_EDI].into_iter().chain(argument.to_le_bytes()));
                code.extend(SYSCALL);
            }
            code.extend(UD2);
        }
        Architecture::Aarch64 => {
            const MOVZ: u32 = 0xd280_0000;
            const IMMEDIATE_SHIFT: u32 = 5;
            const X0: u32 = 0;
            const X8: u32 = 8;
            const SVC: u32 = 0xd400_0001;
            const UDF: u32 = 0;
            let set = |register: u32, value: u32| MOVZ | value << IMMEDIATE_SHIFT | register;
            let words =
                calls.into_iter().flat_map(|(number, argument)| [set(X8, number), set(X0, argument), SVC]);
            code.extend(words.chain([UDF]).flat_map(u32::to_le_bytes));
        }
    }
    code
}
