//! Finds the credentials that are known by their place among a command's words, such as after `--password`.

use std::ops::Range;

use super::{input, is_credential, operands, shell, slice};

/// Scripts inside scripts are read to this depth.
const MAX_DEPTH: usize = 4;

/// An option whose name does not say that it takes a password, in the commands that have one of these words.
struct ClientOption {
    commands: &'static [&'static str],
    option: &'static str,
    /// The password may be the next word. Otherwise the option alone makes the program ask for it.
    takes_next: bool,
}

const CLIENT_OPTIONS: [ClientOption; 14] = [
    ClientOption {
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
    ClientOption {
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
    ClientOption {
        commands: &["bcp", "ipmitool", "mosquitto_pub", "mosquitto_sub", "sqlcmd", "unzip", "zip"],
        option: "-P",
        takes_next: true,
    },
    ClientOption { commands: &["redis-cli", "valkey-cli"], option: "-a", takes_next: true },
    ClientOption {
        commands: &["ldapadd", "ldapdelete", "ldapmodify", "ldapsearch"],
        option: "-w",
        takes_next: true,
    },
    ClientOption { commands: &["curl"], option: "-b", takes_next: true },
    ClientOption { commands: &["openssl"], option: "-k", takes_next: true },
    ClientOption { commands: &["ssh-keygen"], option: "-N", takes_next: true },
    ClientOption { commands: &["ssh-keygen"], option: "-P", takes_next: true },
    ClientOption { commands: &["secret"], option: "-b", takes_next: true },
    ClientOption { commands: &["secret"], option: "--body", takes_next: true },
    ClientOption { commands: &["secret"], option: "--from-literal", takes_next: true },
    ClientOption { commands: &["secret"], option: "--value", takes_next: true },
    ClientOption { commands: &["secretsmanager"], option: "--secret-string", takes_next: true },
];

impl ClientOption {
    /// Returns where the password starts, if `word` is this option with the password attached.
    fn attached(&self, word: &str) -> Option<usize> {
        let rest = word.strip_prefix(self.option)?;
        let password = if self.option.starts_with("--") { rest.strip_prefix('=')? } else { rest };
        Some(word.len() - password.len())
    }
}

/// Searches the words of one command, which are ranges of `text`. Those of a script, at a `depth` above 0,
/// still have their quotes. The last byte of each word of a search is added to `pattern_ends`.
pub fn find(
    text: &str,
    words: &[Range<usize>],
    depth: usize,
    found: &mut Vec<Range<usize>>,
    pattern_ends: &mut Vec<usize>,
) {
    let is_search = shell::is_search(text, words);
    let unquoted =
        |raw: &Range<usize>| if depth == 0 { raw.clone() } else { shell::unquoted(text, raw.clone()) };
    if !is_search {
        let arguments =
            words.iter().take_while(|raw| depth == 0 || !shell::is_redirection(slice(text, (*raw).clone())));
        operands::find(text, &Vec::from_iter(arguments.map(unquoted)), found);
    }
    let mut client_options: Vec<&ClientOption> = Vec::new();
    let mut is_setting = false;
    let mut previous = "";
    for raw in words {
        let range = unquoted(raw);
        let word = slice(text, range.clone());
        if is_search {
            pattern_ends
                .extend((range.start + word.trim_end_matches(['"', '\'', '\\', ' ']).len()).checked_sub(1));
        }
        let is_value = !word.starts_with('-');
        let is_whole = match previous.strip_prefix('-').map(|name| name.trim_start_matches('-')) {
            _ if is_search => false,
            Some(_) if client_options.iter().any(|client| client.takes_next && client.option == previous) => {
                true
            }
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
        let attached = || client_options.iter().find_map(|client| client.attached(word));
        let start = if is_whole { Some(0) } else { attached().or_else(|| password_in(previous, word)) };
        found.extend(start.map(|start| range.start + start..range.end));
        if depth < MAX_DEPTH && word.contains(|c: char| c.is_whitespace() || c == '<') {
            let commands = shell::commands(text, range.clone());
            input::find(text, &commands, range.end, found);
            for command in commands {
                find(text, &command, depth + 1, found, pattern_ends);
            }
        }

        let program = shell::program_name(word);
        for client in CLIENT_OPTIONS.iter().filter(|client| client.commands.contains(&program)) {
            if !client_options.iter().any(|known| std::ptr::eq(*known, client)) {
                client_options.push(client);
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
