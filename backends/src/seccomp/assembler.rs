//! Assembles classic BPF from its last instruction to its first, so that every
//! jump's target already exists.

use aee_plan::Instruction;

/// An instruction's distance from the end of the program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Label(usize);

#[derive(Default)]
pub struct Assembler {
    reversed: Vec<Instruction>,
}

impl Assembler {
    pub fn len(&self) -> usize {
        self.reversed.len()
    }

    /// Adds an instruction that falls through to the one added before it.
    pub fn step(&mut self, code: u16, constant: u32) -> Label {
        self.push(Instruction(code, 0, 0, constant))
    }

    pub fn branch(&mut self, code: u16, constant: u32, mut yes: Label, mut no: Label) -> Label {
        loop {
            // A branch reaches 255 instructions. Past that it goes through a stand-in.
            match (u8::try_from(self.distance(yes)), u8::try_from(self.distance(no))) {
                (Ok(yes), Ok(no)) => return self.push(Instruction(code, yes, no, constant)),
                (Err(_), _) => yes = self.stand_in(yes),
                (_, Err(_)) => no = self.stand_in(no),
            }
        }
    }

    /// Makes `target` the instruction that the next one added falls through to.
    pub fn go_to(&mut self, target: Label) {
        if self.distance(target) != 0 {
            self.stand_in(target);
        }
    }

    pub fn finish(mut self) -> Vec<Instruction> {
        self.reversed.reverse();
        self.reversed
    }

    fn stand_in(&mut self, target: Label) -> Label {
        self.step(Instruction::JUMP, self.distance(target) as u32)
    }

    fn distance(&self, target: Label) -> usize {
        self.reversed.len() - 1 - target.0
    }

    fn push(&mut self, instruction: Instruction) -> Label {
        self.reversed.push(instruction);
        Label(self.reversed.len() - 1)
    }
}
