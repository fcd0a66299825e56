//! Defines the target of a `command` rule, and the command line that a request names.

use std::fmt;

use crate::text::Glob;

/// What a command line holds where its pattern has a `*`, in an example.
const FILLER: &str = "example";

/// A program's name, and words that its arguments hold in this order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandPattern {
    pub program: Glob,
    pub words: Vec<Glob>,
}

/// A program's name, and all of its arguments.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommandLine {
    pub program: String,
    pub arguments: Vec<String>,
}

impl CommandPattern {
    pub(crate) fn matches(&self, line: &CommandLine) -> bool {
        // `found` holds every number of leading words that the arguments so far can stand for.
        let mut found = vec![0];
        for argument in &line.arguments {
            let fits = |count: &&usize| self.words.get(**count).is_some_and(|word| word.matches(argument));
            found.extend(Vec::from_iter(found.iter().filter(fits).map(|count| count + 1)));
            found.sort_unstable();
            found.dedup();
        }
        self.program.matches(&line.program) && found.contains(&self.words.len())
    }

    /// Returns false only if no command line matches both. One line can hold the words of any two.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        self.program.may_overlap(&other.program)
    }

    /// Returns a command line that matches.
    pub fn example(&self) -> CommandLine {
        let fill = |glob: &Glob| glob.0.join(FILLER);
        CommandLine { program: fill(&self.program), arguments: self.words.iter().map(fill).collect() }
    }
}

impl fmt::Display for CommandPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.program)?;
        self.words.iter().try_for_each(|word| write!(f, " \"{word}\""))
    }
}

impl fmt::Display for CommandLine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let literal = |text: &String| Glob(vec![text.clone()]);
        let words = self.arguments.iter().map(literal).collect();
        CommandPattern { program: literal(&self.program), words }.fmt(f)
    }
}
