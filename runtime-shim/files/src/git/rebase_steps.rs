//! Finds the commands among a rebase's steps, and keeps them from running outside a sandbox.
//!
//! `git rebase --exec` saves its commands for `--continue`, which the user may run outside. So each is saved
//! behind a test of a variable that is set only inside.

use std::collections::HashSet;

/// This variable is set inside a sandbox, and nowhere else.
pub const INSIDE_VARIABLE: &str = "AEE_SANDBOX";
const GUARD: &str = "test -n \"$AEE_SANDBOX\" && eval ";
/// This is how a single quote is written inside a single-quoted shell word.
const QUOTE: &str = r"'\''";

/// Returns the command of an `exec` step, or `None` for any other line.
fn command_of(line: &str) -> Option<&str> {
    let (step, command) = line.trim().split_once(char::is_whitespace)?;
    ["exec", "x"].contains(&step).then(|| command.trim())
}

/// Whether the line is an `exec` of the guard followed by exactly one quoted word.
fn is_guarded(line: &str) -> bool {
    let word = line
        .strip_prefix("exec ")
        .and_then(|rest| rest.strip_prefix(GUARD)?.strip_prefix('\'')?.strip_suffix('\''));
    word.is_some_and(|word| word.split(QUOTE).all(|part| !part.contains('\'')))
}

/// Returns the commands without a guard, which git would run outside a sandbox too.
pub fn commands(steps: &str) -> HashSet<String> {
    steps.lines().filter(|line| !is_guarded(line)).filter_map(command_of).map(str::to_owned).collect()
}

/// Returns `new` with a guard before each command that `old` does not have.
pub fn guard_rebase_steps(old: &[u8], new: &[u8]) -> Vec<u8> {
    let known = commands(&String::from_utf8_lossy(old));
    let guard = |line: &[u8]| {
        let text = str::from_utf8(line).ok()?.trim_end_matches('\n');
        let command = command_of(text).filter(|command| !is_guarded(text) && !known.contains(*command))?;
        Some(format!("exec {GUARD}'{}'\n", command.replace('\'', QUOTE)).into_bytes())
    };
    new.split_inclusive(|byte| *byte == b'\n')
        .flat_map(|line| guard(line).unwrap_or_else(|| line.to_vec()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_quoted_word_behind_the_guard_counts_as_guarded() {
        let guarded = guard_rebase_steps(b"exec own\n", b"pick 1 a\nexec own\nx echo 'it''s'; b\n");
        assert_eq!(commands(str::from_utf8(&guarded).unwrap()), ["own".to_owned()].into());
        for rest in ["'a'; planted; 'b'", "'a' || planted ''", r"'a'\'; planted; ''", "planted"] {
            assert_eq!(commands(&format!("exec {GUARD}{rest}\n")).len(), 1, "{rest}");
        }
    }

    #[test]
    fn only_an_exec_step_has_a_command() {
        let steps = "pick 1 exec a\n# exec b\nexecute c\nexec\n  exec  make test \nx\tlint\n";
        assert_eq!(commands(steps), ["make test".to_owned(), "lint".to_owned()].into());
    }

    #[test]
    fn a_new_command_is_quoted_behind_the_guard_once() {
        let guarded = guard_rebase_steps(b"", b"pick 1 a\nx echo 'a'\n");
        let expected = r#"exec test -n "$AEE_SANDBOX" && eval 'echo '\''a'\'''"#;
        assert_eq!(str::from_utf8(&guarded).unwrap(), format!("pick 1 a\n{expected}\n"));
        assert_eq!(guard_rebase_steps(b"", &guarded), guarded);
    }

    #[test]
    fn a_command_that_is_not_utf8_gets_no_guard_and_still_counts() {
        let steps = b"exec caf\xe9\n";
        assert_eq!(guard_rebase_steps(b"", steps), steps);
        assert_eq!(commands(&String::from_utf8_lossy(steps)).len(), 1);
    }
}
