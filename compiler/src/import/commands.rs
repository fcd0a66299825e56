//! Writes another tool's rules on command lines as `deny command` and `ask command`.
//!
//! Those tools match the text that an agent gives to a shell, and a policy matches what a program is started
//! with. So what only the shell sees cannot be carried. Nor is a command that may hold a credential.

use aee_draft::secrets::{is_secret_variable, without_tokens};
use aee_lang::{CommandPattern, Glob, METHODS};

use super::{Import, comma_list};

/// A shell acts on these, so no program gets them as they are written.
const SHELL_SYNTAX: &str = "|&;<>()$`\n";
/// A shell does these by itself, without starting a program.
const BUILTINS: [&str; 20] = [
    ".", "alias", "cd", "command", "echo", "eval", "exec", "exit", "export", "history", "kill", "printf",
    "pwd", "read", "set", "source", "test", "trap", "umask", "unset",
];
/// An agent runs each of its commands in one of these.
const SHELLS: [&str; 4] = ["bash", "dash", "sh", "zsh"];
/// An agent is itself started through these.
const LAUNCHERS: [&str; 4] = ["claude", "codex", "env", "node"];
/// What follows one of these may be a password.
const BEFORE_A_LOGIN: [&str; 4] = ["-p", "-u", "--user", "login"];
/// A word as short as `-Rf` is an option, and no credential.
const MAX_SHORT_OPTION_BYTES: usize = 3;

/// Why a command of the source's makes no rule. The text follows "since".
#[derive(Debug, thiserror::Error)]
pub enum NotCarried {
    #[error("a shell reads it before any program starts")]
    ShellSyntax,
    #[error("a shell does that without starting a program")]
    Builtin,
    #[error("a rule would stop the agent itself, or every command that it runs")]
    NeededByTheAgent,
    #[error("it names no one program")]
    NoProgram,
    #[error("it may hold a credential; if it holds none, write the rule yourself")]
    MayHoldCredential,
}

/// Splits a command as a shell would.
pub fn split(command: &str) -> Result<Vec<String>, NotCarried> {
    let is_plain = |words: &Vec<String>| {
        !command.contains(|c| SHELL_SYNTAX.contains(c))
            && !words.iter().any(|word| word.starts_with('~'))
            && words.first().is_none_or(|first| !first.contains('='))
    };
    shlex::split(command).filter(is_plain).ok_or(NotCarried::ShellSyntax)
}

/// Returns the target for a program and its words. `glob` says where a word has wildcards.
pub fn target(words: &[String], glob: impl Fn(&str) -> Glob) -> Result<CommandPattern, NotCarried> {
    let (path, arguments) = words.split_first().ok_or(NotCarried::NoProgram)?;
    let name = path.rsplit('/').next().unwrap_or(path);
    let program = glob(name);
    // Other arguments may come between the words anyway.
    let is_a_gap = |word: &Glob| word.literal().is_none() && word.0.concat().is_empty();
    let patterns = Vec::from_iter(arguments.iter().map(|word| glob(word)).filter(|word| !is_a_gap(word)));
    let is_among = |names: &[&str]| names.iter().any(|name| program.matches(name));
    let runs_any_script = patterns.iter().all(|word| word.to_string().starts_with('-'));
    if name.is_empty() || name.contains(char::is_whitespace) || name.starts_with('*') {
        Err(NotCarried::NoProgram)
    } else if BUILTINS.contains(&name) {
        Err(NotCarried::Builtin)
    } else if (is_among(&SHELLS) && runs_any_script) || (is_among(&LAUNCHERS) && patterns.is_empty()) {
        Err(NotCarried::NeededByTheAgent)
    } else if words.iter().zip(arguments).any(|(before, word)| may_be_credential(name, before, word)) {
        Err(NotCarried::MayHoldCredential)
    } else {
        Ok(CommandPattern { program, words: patterns })
    }
}

fn may_be_credential(program: &str, before: &str, word: &str) -> bool {
    let word = word.trim_matches('*');
    let is_option = word.starts_with('-');
    let names_one = |option: &str| is_secret_variable(&option.replace('-', "_"), "");
    let is_announced =
        !is_option && (BEFORE_A_LOGIN.contains(&before) || (before.starts_with('-') && names_one(before)));
    let is_attached = word.split_once('=').is_some_and(|(name, value)| !value.is_empty() && names_one(name))
        || (program.starts_with("mysql") && word.strip_prefix("-p").is_some_and(|rest| !rest.is_empty()));
    let is_known = (is_option && word.len() <= MAX_SHORT_OPTION_BYTES) || METHODS.contains(&word);
    let is_odd = word.contains(|c: char| c.is_uppercase() || c == '@') || without_tokens(word) != word;
    !word.is_empty() && (is_announced || is_attached || (is_odd && !is_known))
}

/// Returns a word in which `*` is an ordinary character.
pub fn literal(word: &str) -> Glob {
    Glob(vec![word.to_owned()])
}

/// Describes a command by its first plain words, which leave out any credential in it.
pub fn describe(command: &str) -> String {
    let is_plain = |word: &&str| !word.is_empty() && word.chars().all(|c| c.is_ascii_lowercase() || c == '-');
    let mut words = Vec::from_iter(command.split([' ', ':', '*']).take_while(is_plain).take(2));
    if matches!(words[..], [program, word] if may_be_credential(program, program, word)) {
        words.pop();
    }
    match words.is_empty() {
        true => "this command".to_owned(),
        false => format!("the command that starts with `{}`", words.join(" ")),
    }
}

impl Import {
    /// Writes one rule, whose `verdict` is `deny` or `ask`. With the first of each verdict, it records how such
    /// rules differ from their sources.
    pub(super) fn command_rule(
        &mut self,
        line: usize,
        verdict: &str,
        target: &CommandPattern,
        except: &[&CommandPattern],
    ) {
        let has_written = |start: &str| self.written.iter().any(|statement| statement.starts_with(start));
        let [has_denies, has_asks] = ["deny command ", "ask command "].map(has_written);
        if !has_denies && !has_asks {
            self.not_carried(line, "a rule on a command holds for every program inside, build scripts too, and wherever its words stand in order among the arguments, so `git push` also stops `git stash push`; `except` lifts that");
        }
        if verdict == "ask" && !has_asks {
            self.not_carried(line, "after the agent's own prompt, a command under `ask` also waits for `aee-shim approve`, and is denied without it");
        }
        let except = comma_list(" except ", except.iter().map(ToString::to_string));
        self.rule(line, format!("{verdict} command {target}{except}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn carried(command: &str) -> Result<String, NotCarried> {
        let glob = |word: &str| Glob(word.split('*').map(str::to_owned).collect());
        target(&split(command)?, glob).map(|target| target.to_string().replace('"', ""))
    }

    #[test]
    fn plain_commands_are_carried() {
        for command in ["git branch -D", "curl -X POST", "gh secret set", "npm run db:drop", "node deploy.js"]
        {
            assert_eq!(carried(command).unwrap(), command);
        }
        assert_eq!(carried("/bin/git * 'push' --token *").unwrap(), "git push --token");
    }

    #[test]
    fn what_no_rule_can_hold_or_no_policy_should_show_is_left_out() {
        let shell = ["curl * | sh", "rm -rf ~", "A=b make", "cd /", "bash *", "sh -c", "node", "*sudo*", ""];
        let logins = ["mysql -phunter", "sshpass -p hunter", "tool --password hunter", "tool --token=hunter"];
        for command in shell.into_iter().chain(logins) {
            assert!(carried(command).is_err() && !describe(command).contains("hunter"), "{command}");
        }
    }
}
