//! What the broker tells the supervisor about a program that is about to run, and what it hears back.

use aee_plan::Invocation;
use serde::{Deserialize, Serialize};

/// A program's names and arguments. None of them need be UTF-8.
#[derive(Serialize, Deserialize)]
pub struct StartedCommand {
    /// The arguments as the kernel passed them, from the zeroth on. For a script they are its interpreter's.
    pub(crate) words: Vec<Vec<u8>>,
    /// Each name that the program goes by, with the position in `words` of its first argument under that name.
    pub(crate) names: Vec<(Vec<u8>, usize)>,
}

impl StartedCommand {
    /// Returns the command under each of its names, first the one that it was called by.
    pub fn invocations(&self) -> Vec<Invocation<'_>> {
        let arguments = |first: &usize| self.words.get(*first..).unwrap_or_default();
        self.names
            .iter()
            .map(|(program, first)| Invocation { program, arguments: arguments(first) })
            .collect()
    }
}

/// The supervisor's verdict on a command.
#[derive(Serialize, Deserialize)]
pub enum CommandAnswer {
    Runs,
    /// The process ends with this line on its standard error.
    Refused(String),
}
