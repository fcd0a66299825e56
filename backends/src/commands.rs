//! Lowers rules on commands.

use aee_lang::Targets;
use aee_plan::{CommandPattern, CommandRule, Glob, Origin};

pub fn rule(origin: Origin, asks: bool, targets: &Targets<aee_lang::CommandPattern>) -> CommandRule {
    let glob = |glob: &aee_lang::Glob| Glob(glob.0.clone());
    let pattern = |pattern: &aee_lang::CommandPattern| CommandPattern {
        program: glob(&pattern.program),
        words: pattern.words.iter().map(glob).collect(),
    };
    let [commands, except] = [&targets.list, &targets.except].map(|list| list.iter().map(pattern).collect());
    CommandRule { origin, asks, commands, except }
}
