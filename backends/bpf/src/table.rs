//! Builds a filter for the native architecture from a list of cases for each system call.
//!
//! Unlike the policy's filter, it allows what it does not list. Calls of the x32 ABI fail with `ENOSYS`.

use std::collections::{BTreeMap, HashMap};

use crate::assembler::{Assembler, Label};
use crate::instruction::{Architecture, Instruction};

/// The numbers of the x32 ABI's calls start here.
const X32_SYSCALL_BIT: u32 = 0x4000_0000;

/// A test of the lower 32 bits of an argument.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ArgumentTest {
    position: u32,
    mask: u32,
    value: u32,
}

impl ArgumentTest {
    /// Returns a test that holds if the argument at `position`, under `mask`, equals `value`.
    pub const fn masked(position: u32, mask: u32, value: u32) -> Self {
        Self { position, mask, value }
    }

    pub const fn equals(position: u32, value: u32) -> Self {
        Self::masked(position, u32::MAX, value)
    }

    pub const fn has_all(position: u32, flags: u32) -> Self {
        Self::masked(position, flags, flags)
    }

    pub const fn has_none(position: u32, flags: u32) -> Self {
        Self::masked(position, flags, 0)
    }
}

/// The verdict for a call whose arguments pass all of the tests.
type Case = (Vec<ArgumentTest>, u32);

/// The cases of each system call. The first case that fits a call gives its verdict, and a call that none
/// fits is allowed.
#[derive(Default)]
pub struct CallTable(BTreeMap<u32, Vec<Case>>);

impl CallTable {
    /// Appends a case: call `number` gets `verdict` if its arguments pass all of `tests`.
    pub fn add(&mut self, number: u32, tests: &[ArgumentTest], verdict: u32) {
        self.0.entry(number).or_default().push((tests.to_vec(), verdict));
    }

    pub fn assemble(&self) -> Vec<Instruction> {
        let mut code = Assembler::default();
        let allow = code.emit(Instruction::RETURN, Instruction::ALLOW);
        let enosys = code.emit(Instruction::RETURN, Instruction::ENOSYS);
        // Calls with the same cases share their code, and then neighbours share a range.
        let mut assembled = HashMap::new();
        let mut ranges = vec![(0, allow)];
        for (&number, cases) in &self.0 {
            let start = *assembled.entry(cases).or_insert_with(|| assemble_cases(&mut code, cases, allow));
            ranges.pop_if(|(first, _)| *first == number);
            ranges.extend([(number, start), (number + 1, allow)]);
        }
        ranges.push((X32_SYSCALL_BIT, enosys));
        code.finish(Architecture::NATIVE, ranges)
    }
}

fn assemble_cases(code: &mut Assembler, cases: &[Case], otherwise: Label) -> Label {
    let mut next_case = otherwise;
    for (tests, verdict) in cases.iter().rev() {
        let mut next_test = code.emit(Instruction::RETURN, *verdict);
        for test in tests.iter().rev() {
            code.branch(Instruction::JUMP_EQUAL, test.value, next_test, next_case);
            next_test = code.load(Instruction::argument_offset(test.position), test.mask);
        }
        next_case = next_test;
    }
    next_case
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{followed_by, replace_verdict, verdict};

    fn run(program: &[Instruction], number: u32, first: u64, second: u64) -> u32 {
        verdict(program, Architecture::NATIVE.audit_number(), number, [first, second, 0, 0, 0, 0]).unwrap()
    }

    #[test]
    fn the_first_case_that_fits_decides_however_far_its_code_is() {
        let mut table = CallTable::default();
        for number in (0..400).step_by(2) {
            table.add(
                number,
                &[ArgumentTest::equals(0, number), ArgumentTest::has_all(1, 6)],
                Instruction::NOTIFY,
            );
            table.add(number, &[ArgumentTest::has_none(1, 1)], Instruction::errno(number));
        }
        let program = table.assemble();
        for number in (0..400).step_by(2) {
            let argument = u64::from(number);
            assert_eq!(run(&program, number, argument | 1 << 32, 6), Instruction::NOTIFY);
            assert_eq!(run(&program, number, argument, 2), Instruction::errno(number));
            assert_eq!(run(&program, number, argument + 1, 7), Instruction::ALLOW);
            assert_eq!(run(&program, number + 1, argument, 6), Instruction::ALLOW);
        }
        assert_eq!(run(&program, X32_SYSCALL_BIT, 0, 0), Instruction::ENOSYS);
        assert_eq!(verdict(&program, 3, 1, [0; 6]), Some(Instruction::KILL));
    }

    #[test]
    fn the_second_of_two_joined_filters_decides_only_what_the_first_allows() {
        let (mut first, mut second) = (CallTable::default(), CallTable::default());
        first.add(1, &[], Instruction::EPERM);
        second.add(1, &[], Instruction::ENOSYS);
        second.add(2, &[], Instruction::ENOSYS);
        let both = followed_by(&first.assemble(), &second.assemble());
        let both = replace_verdict(&both, Instruction::EPERM, Instruction::NOTIFY);
        let verdicts = [1, 2, 3].map(|number| run(&both, number, 0, 0));
        assert_eq!(verdicts, [Instruction::NOTIFY, Instruction::ENOSYS, Instruction::ALLOW]);
    }
}
