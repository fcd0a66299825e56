//! Finds the credentials that are known by their place among a command's words, such as after `--password`.

use std::ops::Range;

use super::{is_credential, shell, slice};

/// Scripts inside scripts are read to this depth.
const MAX_DEPTH: usize = 4;

/// A short option that takes a password, in the commands that have one of these words.
struct ShortOption {
    commands: &'static [&'static str],
    option: &'static str,
    /// The password may be the next word. Otherwise the option alone makes the program ask for it.
    takes_next: bool,
}

const SHORT_OPTIONS: [ShortOption; 7] = [
    ShortOption {
        commands: &[
            "7z",
            "7za",
            "mariadb",
            "mariadb-admin",
            "mariadb-dump",
            "mysql",
            "mysqladmin",
            "mysqlcheck",
            "mysqldump",
            "mysqlimport",
            "mysqlsh",
            "mysqlshow",
            "rar",
            "unrar",
        ],
        option: "-p",
        takes_next: false,
    },
    ShortOption {
        commands: &[
            "login",
            "mongo",
            "mongodump",
            "mongoexport",
            "mongoimport",
            "mongorestore",
            "mongosh",
            "sshpass",
            "twine",
        ],
        option: "-p",
        takes_next: true,
    },
    ShortOption {
        commands: &["bcp", "ipmitool", "mosquitto_pub", "mosquitto_sub", "sqlcmd", "unzip", "zip"],
        option: "-P",
        takes_next: true,
    },
    ShortOption { commands: &["redis-cli", "valkey-cli"], option: "-a", takes_next: true },
    ShortOption {
        commands: &["ldapadd", "ldapdelete", "ldapmodify", "ldapsearch"],
        option: "-w",
        takes_next: true,
    },
    ShortOption { commands: &["curl"], option: "-b", takes_next: true },
    ShortOption { commands: &["openssl"], option: "-k", takes_next: true },
];

/// Searches the words of one command, which are ranges of `text`. Those of a script, at a `depth` above 0,
/// still have their quotes.
pub fn find(text: &str, words: &[Range<usize>], depth: usize, found: &mut Vec<Range<usize>>) {
    let mut short_options: Vec<&ShortOption> = Vec::new();
    let mut is_setting = false;
    let mut previous = "";
    for raw in words {
        let range = if depth == 0 { raw.clone() } else { shell::unquoted(text, raw.clone()) };
        let word = slice(text, range.clone());
        let is_value = !word.starts_with('-');
        let is_whole = match previous.strip_prefix('-').map(|name| name.trim_start_matches('-')) {
            Some(_) if short_options.iter().any(|short| short.takes_next && short.option == previous) => true,
            Some(name) => {
                is_value
                    && name.len() > 1
                    && !name.contains('=')
                    && !name.starts_with("no-")
                    && is_credential(name, word)
            }
            None if previous.eq_ignore_ascii_case("bearer") => is_credential("token", word),
            // These are SQL's `PASSWORD 'x'` and `IDENTIFIED BY 'x'`.
            None if range != *raw
                && ["password", "by"].iter().any(|sql| sql.eq_ignore_ascii_case(previous)) =>
            {
                true
            }
            None => is_setting && is_value && !previous.contains('=') && is_credential(previous, word),
        };
        let attached = || {
            short_options.iter().find(|short| word.starts_with(short.option)).map(|short| short.option.len())
        };
        let start = if is_whole { Some(0) } else { attached().or_else(|| password_in(previous, word)) };
        found.extend(start.map(|start| range.start + start..range.end));
        if depth < MAX_DEPTH && word.contains(char::is_whitespace) {
            for command in shell::commands(text, range) {
                find(text, &command, depth + 1, found);
            }
        }

        let program = word.rsplit('/').next().unwrap_or(word);
        for short in SHORT_OPTIONS.iter().filter(|short| short.commands.contains(&program)) {
            if !short_options.iter().any(|known| std::ptr::eq(*known, short)) {
                short_options.push(short);
            }
        }
        // After these, as in `npm config set NAME VALUE`, a name needs no dashes.
        is_setting |= ["config", "set"].contains(&word);
        previous = word;
    }
}

/// Returns where a password starts that fills the rest of the word.
fn password_in(previous: &str, word: &str) -> Option<usize> {
    let assignment = word.split_once('=');
    let account = match assignment {
        _ if names_user(previous) => Some(word),
        Some((option, account)) if names_user(option) => Some(account),
        _ => word.strip_prefix("-u"),
    };
    // In `docker run -u 1000:1000`, both are IDs.
    let is_id = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()) || part.starts_with("$(id");
    if let Some((user, password)) = account.and_then(|account| account.split_once([':', '%']))
        && !(is_id(user) && is_id(password) || password.starts_with("//"))
    {
        // With no password, the user is a key.
        return Some(word.len() - if password.is_empty() { user.len() + 1 } else { password.len() });
    }
    // A script may start with an assignment, whose value then ends long before the script does.
    let is_script = is_cluster_ending_in(previous, 'c') && word.contains(char::is_whitespace);
    let (name, value) = assignment.filter(|_| !is_script)?;
    let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    (is_name && is_credential(name.trim_start_matches('-'), value)).then_some(name.len() + 1)
}

/// Returns whether the option takes `user:password`.
fn names_user(option: &str) -> bool {
    ["--user", "--proxy-user", "-U", "-a"].contains(&option) || is_cluster_ending_in(option, 'u')
}

/// Recognises a short option, which others may come before, as in `-su`.
fn is_cluster_ending_in(word: &str, last: char) -> bool {
    let others = word.strip_prefix('-').and_then(|letters| letters.strip_suffix(last));
    others.is_some_and(|letters| letters.bytes().all(|byte| byte.is_ascii_alphabetic()))
}
