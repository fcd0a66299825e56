//! Recognises files, variables and parts of URLs that are likely to be secrets.
//!
//! `learn` and `init` never grant these by themselves. The tests are heuristics, and enforce nothing.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

/// Where credentials are usually kept, relative to the home directory.
pub const HOME_PATHS: [&str; 39] = [
    ".aider/oauth-keys.env",
    ".aws",
    ".azure",
    ".bash_history",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude.json",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".codex/.credentials.json",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/glab-cli",
    ".config/google-chrome",
    ".config/chromium",
    ".docker/config.json",
    ".env",
    ".gem/credentials",
    ".gemini/oauth_creds.json",
    ".gemini/mcp-oauth-tokens.json",
    ".gemini/.env",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".kube",
    ".local/share/keyrings",
    ".local/share/opencode/auth.json",
    ".local/share/opencode/mcp-auth.json",
    ".m2/settings.xml",
    ".mozilla",
    ".netrc",
    ".password-store",
    ".pgpass",
    ".pypirc",
    ".ssh",
    ".terraform.d",
    ".zsh_history",
];
/// Settings files that a tool needs, and in which only some people keep a token.
const TOOL_SETTINGS: [&str; 5] = [".npmrc", ".yarnrc.yml", "pip.conf", "uv.toml", ".gitconfig"];
/// A variable whose name contains one of these is taken for a secret.
const VARIABLE_WORDS: [&str; 8] =
    ["auth", "credential", "key", "passw", "private", "secret", "session", "token"];
/// These count only as a whole part of a variable's name, between underscores.
const SHORT_VARIABLE_WORDS: [&str; 6] = ["cookie", "dsn", "pass", "pat", "pwd", "webhook"];
/// Stands in a URL where a token was taken out.
pub const TOKEN_MARK: &str = "<token>";
/// The most entries that are looked at in a granted directory. The search is breadth-first.
const MAX_ENTRIES: usize = 2000;
/// A shorter segment of a URL's path is not taken for a token, even after a segment such as `token`.
const MIN_ANNOUNCED_TOKEN_BYTES: usize = 8;
/// Shorter text is never taken for random.
const MIN_RANDOM_BYTES: usize = 12;
/// Text that is longer than this needs no more transitions to count as random.
const MAX_JUDGED_BYTES: usize = 24;

/// Returns the usual paths of secrets under `home`, both as named and with their links resolved.
pub fn places(home: &Path) -> BTreeSet<PathBuf> {
    let named = HOME_PATHS.iter().chain(&TOOL_SETTINGS).map(|place| home.join(place));
    let secret =
        named.filter(|path| !TOOL_SETTINGS.iter().any(|name| path.ends_with(name)) || is_secret_file(path));
    secret.flat_map(|path| path.canonicalize().into_iter().chain([path])).collect()
}

/// Returns the likely secrets among the first [`MAX_ENTRIES`] entries under `top`.
pub fn files_in(top: &Path) -> Vec<PathBuf> {
    let mut waiting = VecDeque::from([top.to_owned()]);
    let mut left = MAX_ENTRIES;
    let mut found = Vec::new();
    while let Some(directory) = waiting.pop_front().filter(|_| left > 0) {
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten().take(left) {
            left -= 1;
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push_back(path);
            } else if is_secret_file(&path) {
                found.push(path);
            }
        }
    }
    found
}

/// Whether a file is likely to be a secret. It goes by the name, or for a tool's settings by the contents.
pub fn is_secret_file(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_named_so = ["id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"]
        .iter()
        .any(|key| name.starts_with(key) && !name.contains('.'))
        || [".env", "credentials", "credentials.json", "shadow", "token"].contains(&name)
        || [".credentials.json", "oauth_creds.json", "oauth-keys.env"].contains(&name)
        || name.ends_with(".key");
    (is_named_so || TOOL_SETTINGS.contains(&name) && holds_token(path)) && path.is_file()
}

/// Whether a tool's settings file holds a token. A line that takes its token from a variable does not count.
pub fn holds_token(path: &Path) -> bool {
    const KEYS: [&str; 9] =
        ["_auth", "pass", "token", "secret", "authorization", "apikey", "api_key", "api-key", "extraheader"];
    let has_token = |line: &str| {
        let has_password = line.split("://").zip(line.split("://").skip(1)).any(|(scheme, rest)| {
            let user = rest.split('/').next().and_then(|host| host.rsplit_once('@'));
            user.is_some_and(|(user, _)| user.contains(':') || !scheme.ends_with("ssh"))
        });
        let key = line.split(['=', ':']).rev().skip(1).collect::<String>().to_lowercase();
        let has_path_token = line.split_once("://").is_some_and(|(_, rest)| {
            let rest = rest.split(|c: char| c.is_whitespace() || "\"'?#".contains(c)).next().unwrap_or(rest);
            rest.split_once('/').is_some_and(|(_, path)| without_tokens(path) != path)
        });
        has_password || has_path_token || KEYS.iter().any(|word| key.contains(word))
    };
    let is_literal_setting = |line: &&str| !line.trim_start().starts_with(['#', ';']) && !line.contains("${");
    path.is_file()
        && aee_load::read_at_most(path, aee_lang::MAX_FILE_BYTES).is_ok_and(|bytes| {
            String::from_utf8_lossy(&bytes).lines().filter(is_literal_setting).any(has_token)
        })
}

/// Returns a URL's path with [`TOKEN_MARK`] in place of each segment that looks like a token. Several
/// registries take a token in the path.
pub fn without_tokens(path: &str) -> String {
    let is_uuid = |name: &str| {
        name.split('-').map(str::len).eq([8, 4, 4, 4, 12])
            && name.bytes().all(|b| b == b'-' || b.is_ascii_hexdigit())
    };
    // Azure names projects and feeds by UUID.
    let has_public_ids = path.contains("/_packaging/");
    let mask = |(before, name): (&str, &str)| {
        let is_announced =
            ["t", "token", "priv"].contains(&before) && name.len() >= MIN_ANNOUNCED_TOKEN_BYTES;
        let is_token = match is_uuid(name) {
            true => !has_public_ids,
            false => is_announced || name.split(['-', '_', '.', '%']).any(is_random),
        };
        if is_token { TOKEN_MARK.to_owned() } else { name.to_owned() }
    };
    [""].into_iter().chain(path.split('/')).zip(path.split('/')).map(mask).collect::<Vec<_>>().join("/")
}

/// Whether `run` looks like a generated token. Words, in any usual case, seldom switch to a capital or
/// between letters and digits, and random text does so often.
fn is_random(run: &str) -> bool {
    let is_one_case = !run.contains(char::is_lowercase) || !run.contains(char::is_uppercase);
    let transitions = run.bytes().zip(run.bytes().skip(1)).filter(|(before, next)| {
        before.is_ascii_digit() != next.is_ascii_digit() || (next.is_ascii_uppercase() && !is_one_case)
    });
    let is_labelled = ["token", "secret"].iter().any(|word| run.to_lowercase().contains(word));
    run.len() >= MIN_RANDOM_BYTES
        && (is_labelled && run.contains(|c: char| c.is_ascii_digit())
            || transitions.count() * 3 >= run.len().min(MAX_JUDGED_BYTES))
}

/// Whether a variable is likely to be a secret, by its name or because it holds a URL with a user in it.
pub fn is_secret_variable(name: &str, value: &str) -> bool {
    let name = name.to_lowercase();
    VARIABLE_WORDS.iter().any(|word| name.contains(word))
        || name.split('_').any(|part| SHORT_VARIABLE_WORDS.contains(&part))
        || (value.contains("://") && value.contains('@'))
}
