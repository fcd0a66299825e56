//! Assembles classic BPF from its last instruction to its first, so that every
//! jump's target already exists.

use crate::instruction::{Architecture, Instruction};

/// A jump target. It holds an instruction's distance from the end of the program, which never changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label(usize);

/// A program under construction. Each instruction that is added runs before those already there.
#[derive(Default)]
pub struct Assembler {
    reversed: Vec<Instruction>,
}

impl Assembler {
    pub fn instruction_count(&self) -> usize {
        self.reversed.len()
    }

    /// Adds an instruction that falls through to the one added before it.
    pub fn emit(&mut self, code: u16, constant: u32) -> Label {
        self.push(Instruction(code, 0, 0, constant))
    }

    /// Adds a conditional jump, which compares the accumulator with `constant`.
    pub fn branch(&mut self, code: u16, constant: u32, mut yes: Label, mut no: Label) -> Label {
        loop {
            // A branch reaches 255 instructions. Past that it goes through an unconditional jump.
            match (u8::try_from(self.distance(yes)), u8::try_from(self.distance(no))) {
                (Ok(yes), Ok(no)) => return self.push(Instruction(code, yes, no, constant)),
                (Err(_), _) => yes = self.long_jump(yes),
                (_, Err(_)) => no = self.long_jump(no),
            }
        }
    }

    /// Adds a load of 32 bits of the call's data, and leaves only the bits of `mask`.
    pub fn load(&mut self, offset: u32, mask: u32) -> Label {
        if mask != u32::MAX {
            self.emit(Instruction::AND, mask);
        }
        self.emit(Instruction::LOAD, offset)
    }

    /// Makes `target` the instruction that the next one added falls through to.
    fn fall_through_to(&mut self, target: Label) {
        if self.distance(target) != 0 {
            self.long_jump(target);
        }
    }

    /// Adds the start of the filter, which kills a process of another architecture and then dispatches on the
    /// call's number.
    ///
    /// Each of `ranges` gives the code for the calls from its number to the next one's. They are searched as
    /// a tree: the kernel runs a filter once for every number when it is installed, so a linear one is slow
    /// to start.
    pub fn finish(mut self, architecture: Architecture, mut ranges: Vec<(u32, Label)>) -> Vec<Instruction> {
        ranges.dedup_by_key(|(_, label)| *label);
        if let Some(tree) = self.search_tree(&ranges) {
            self.fall_through_to(tree);
        }
        let native = self.emit(Instruction::LOAD, Instruction::NUMBER_OFFSET);
        let foreign = self.emit(Instruction::RETURN, Instruction::KILL);
        self.branch(Instruction::JUMP_EQUAL, architecture.audit_number(), native, foreign);
        self.emit(Instruction::LOAD, Instruction::ARCHITECTURE_OFFSET);
        self.reversed.reverse();
        self.reversed
    }

    /// Adds a binary search over `ranges`, and returns where it starts.
    fn search_tree(&mut self, ranges: &[(u32, Label)]) -> Option<Label> {
        let (low, high) = ranges.split_at(ranges.len() / 2);
        let &(middle, only) = high.first()?;
        if low.is_empty() {
            return Some(only);
        }
        let high = self.search_tree(high)?;
        let low = self.search_tree(low)?;
        Some(self.branch(Instruction::JUMP_GREATER_OR_EQUAL, middle, high, low))
    }

    fn long_jump(&mut self, target: Label) -> Label {
        self.emit(Instruction::JUMP, self.distance(target) as u32)
    }

    fn distance(&self, target: Label) -> usize {
        self.reversed.len() - 1 - target.0
    }

    fn push(&mut self, instruction: Instruction) -> Label {
        self.reversed.push(instruction);
        Label(self.reversed.len() - 1)
    }
}
