//! Finds the passwords that well-known programs take with no option before them, as in `vault login X`.

use std::ops::Range;

use super::{shell, slice};

/// Which of the words after a subcommand are credentials.
#[derive(Clone, Copy)]
enum Operands {
    /// All that are not options.
    All,
    Last,
}

/// Each row has programs, and their subcommands that take a credential.
const SUBCOMMANDS: [(&[&str], &[&str], Operands); 4] = [
    (&["mariadb-admin", "mysqladmin"], &["old-password", "password"], Operands::All),
    (&["redis-cli", "valkey-cli"], &["auth", "masterauth", "requirepass"], Operands::All),
    (&["bao", "cargo", "vault"], &["login", "unseal"], Operands::All),
    (&["rabbitmqctl"], &["add_user", "authenticate_user", "change_password"], Operands::Last),
];
/// These take `user/password@database`.
const ORACLE_CLIENTS: [&str; 6] = ["expdp", "impdp", "rman", "sqlcl", "sqlldr", "sqlplus"];

/// Searches the words of one command, which have no quotes around them and include no redirection.
pub fn find(text: &str, words: &[Range<usize>], found: &mut Vec<Range<usize>>) {
    let word = |range: &Range<usize>| slice(text, range.clone());
    let after_program = |programs: &[&str]| {
        let mut rest = words.iter();
        rest.find(|range| programs.contains(&shell::program_name(word(range))));
        rest
    };
    for (programs, subcommands, operands) in SUBCOMMANDS {
        let mut rest = after_program(programs);
        rest.find(|range| subcommands.iter().any(|name| name.eq_ignore_ascii_case(word(range))));
        match operands {
            Operands::All => found.extend(rest.filter(|range| !word(range).starts_with('-')).cloned()),
            Operands::Last => found.extend(rest.skip(1).last().cloned()),
        }
    }
    // Without `-b`, `htpasswd` asks for the password, and the user is last.
    let mut rest = after_program(&["htpasswd"]);
    rest.find(|range| word(range).starts_with('-') && word(range).contains('b'));
    found.extend(rest.next_back().cloned());

    for range in after_program(&ORACLE_CLIENTS) {
        let Some((user, rest)) = word(range).split_once('/') else { continue };
        let name = user.strip_prefix("userid=").unwrap_or(user);
        if !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_#$".contains(c)) {
            let start = range.start + user.len() + 1;
            found.push(start..start + rest.rfind('@').unwrap_or(rest.len()));
        }
    }
}
