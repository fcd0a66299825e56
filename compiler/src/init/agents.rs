//! Offers the module of each coding agent that is on `PATH`.
//!
//! A module lends the user's login to everything that runs under the policy, and stops a launch that has none.
//! So each is left as a comment. No agent is run, and no login is read.

use std::path::PathBuf;

use aee_programs::Search;

use super::project::Project;
use super::{ENV_FILES, StarterPolicy};

struct Agent {
    program: &'static str,
    module: &'static str,
    title: &'static str,
    /// The variable that moves the agent's files, if there is one.
    moved_by: Option<&'static str>,
    /// The module's parameters that follow that variable, each with its path under the variable's.
    parameters: &'static [(&'static str, &'static str)],
}

const AGENTS: [Agent; 5] = [
    Agent {
        program: "claude",
        module: "std.claude",
        title: "Claude Code",
        moved_by: Some("CLAUDE_CONFIG_DIR"),
        parameters: &[("directory", ""), ("state", ".claude.json")],
    },
    Agent {
        program: "codex",
        module: "std.codex",
        title: "Codex",
        moved_by: Some("CODEX_HOME"),
        parameters: &[("directory", "")],
    },
    Agent {
        program: "gemini",
        module: "std.gemini",
        title: "Gemini CLI",
        moved_by: Some("GEMINI_CLI_HOME"),
        parameters: &[("directory", ".gemini")],
    },
    Agent {
        program: "opencode",
        module: "std.opencode",
        title: "opencode",
        moved_by: Some("XDG_DATA_HOME"),
        parameters: &[("logins", "opencode/auth.json")],
    },
    Agent { program: "aider", module: "std.aider", title: "aider", moved_by: None, parameters: &[] },
];

/// Adds the section on agents, if any is installed. A module denies `.env` files too, so under
/// `is_env_rule_tailored` it is told to leave them to the draft's own rule.
pub fn offer(project: &Project, starter: &mut StarterPolicy, is_env_rule_tailored: bool) {
    let search = Search::new(&project.home, &project.top);
    let found = Vec::from_iter(AGENTS.iter().filter(|agent| search.find(agent.program).is_some()));
    if found.is_empty() {
        return;
    }
    starter.section(
        "The agents on your PATH. Each that you use needs its login, which stays outside the sandbox.",
    );
    let except = if is_env_rule_tailored { format!(" except {ENV_FILES}") } else { String::new() };
    for agent in &found {
        let rivals =
            Vec::from_iter(found.iter().filter(|other| agent.clashes_with(other)).map(|other| other.module));
        let why = match rivals.is_empty() {
            true => format!("to run {}", agent.title),
            false => format!("to run {}; not beside {}", agent.title, rivals.join(" or ")),
        };
        starter.offer_module(agent.module, &(agent.arguments(project) + &except), &why);
    }
}

impl Agent {
    /// Returns the arguments that tell the module where the user has moved the agent's files.
    fn arguments(&self, project: &Project) -> String {
        let moved =
            self.moved_by.and_then(std::env::var_os).map(PathBuf::from).filter(|path| path.is_absolute());
        let Some(directory) = moved else { return String::new() };
        let argument =
            |(name, below): &(&str, &str)| format!(" {name} {}", project.spell(&directory.join(below)));
        let arguments = String::from_iter(self.parameters.iter().map(argument));
        if aee_draft::is_valid(&format!("use {}{arguments}", self.module)) {
            arguments
        } else {
            String::new()
        }
    }

    fn clashes_with(&self, other: &Self) -> bool {
        aee_lang::load_text(&format!("aee 1\nuse {}\nuse {}", self.module, other.module)).has_errors()
    }
}
