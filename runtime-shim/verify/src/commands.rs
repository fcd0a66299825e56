//! Probes the rules on commands without starting the programs that they name.
//!
//! A program also goes by its zeroth argument, so `true` is started under each name in turn.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use aee_lang::{CommandLine, CommandPattern, Effect, Evaluator, FileAction, Kind, Policy, Request};

const STAND_INS: [&str; 2] = ["/usr/bin/true", "/bin/true"];

/// A command line, and the program that is started in the place of its own.
#[derive(Clone)]
pub struct CommandProbe {
    stand_in: &'static str,
    pub line: CommandLine,
}

impl CommandProbe {
    pub fn runs(&self) -> bool {
        let CommandLine { program, arguments } = &self.line;
        let ran = Command::new(self.stand_in).arg0(program).args(arguments).env_clear().output();
        ran.is_ok_and(|output| output.status.success())
    }
}

/// Returns a probe for each target and exception of the rules, and one of the stand-in itself as the control.
/// There are none if the sandbox has no harmless stand-in.
pub fn probes(policy: &Policy, evaluator: &Evaluator<'_>) -> Vec<CommandProbe> {
    let mut lines = Vec::new();
    for rule in &policy.rules {
        if let Kind::Commands(targets) = &rule.kind {
            lines.extend(targets.list.iter().chain(&targets.except).map(CommandPattern::example));
        }
    }
    let named = |program: &str| CommandLine { program: program.to_owned(), arguments: Vec::new() };
    let is_allowed = |request| evaluator.decide(&request).verdict() == Effect::Allow.verdict(false);
    // BusyBox and its like choose what they do by the zeroth argument, and would run the real command.
    let is_usable = |stand_in: &&'static str| {
        is_allowed(Request::File(FileAction::Exec, aee_load::absolute_pattern(Path::new(stand_in), &[])))
            && is_allowed(Request::Command(named("true")))
            && CommandProbe { stand_in, line: named("false") }.runs()
    };
    let Some(stand_in) = STAND_INS.into_iter().filter(|_| !lines.is_empty()).find(is_usable) else {
        return Vec::new();
    };
    lines.into_iter().chain([named("true")]).map(|line| CommandProbe { stand_in, line }).collect()
}
