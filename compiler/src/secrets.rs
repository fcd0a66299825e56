//! What is likely to be a secret. `learn` and `init` never grant these by itself.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

/// In the home.
const PLACES: [&str; 30] = [
    ".aws",
    ".azure",
    ".bash_history",
    ".cache/huggingface/token",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".claude.json",
    ".claude/.credentials.json",
    ".codex/auth.json",
    ".config/gcloud",
    ".config/gh",
    ".config/git/credentials",
    ".config/google-chrome",
    ".config/chromium",
    ".docker/config.json",
    ".gem/credentials",
    ".git-credentials",
    ".gnupg",
    ".gradle/gradle.properties",
    ".kube",
    ".local/share/keyrings",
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
/// Settings that a tool needs, and that only some people keep a token in.
const MIXED: [&str; 5] = [".npmrc", ".yarnrc.yml", "pip.conf", "uv.toml", ".gitconfig"];
const WORDS: [&str; 8] = ["auth", "credential", "key", "passw", "private", "secret", "session", "token"];
/// Parts of a name between underscores.
const SHORT_WORDS: [&str; 6] = ["cookie", "dsn", "pass", "pat", "pwd", "webhook"];
/// Of a granted directory, nearest its top first.
const MAX_ENTRIES: usize = 2000;

/// The usual places, by name and by where their links lead.
pub fn places(home: &Path) -> BTreeSet<PathBuf> {
    let named = PLACES.iter().chain(&MIXED).map(|place| home.join(place));
    let secret = named.filter(|path| !MIXED.iter().any(|name| path.ends_with(name)) || is_file(path));
    secret.flat_map(|path| path.canonicalize().into_iter().chain([path])).collect()
}

pub fn files_in(top: &Path) -> Vec<PathBuf> {
    let (mut waiting, mut left, mut found) = (VecDeque::from([top.to_owned()]), MAX_ENTRIES, Vec::new());
    while let Some(directory) = waiting.pop_front().filter(|_| left > 0) {
        for entry in std::fs::read_dir(directory).into_iter().flatten().flatten().take(left) {
            left -= 1;
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => waiting.push_back(entry.path()),
                _ => found.extend(Some(entry.path()).filter(|path| is_file(path))),
            }
        }
    }
    found
}

/// Goes by its name, or for a tool's settings by what they hold.
pub fn is_file(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let is_named_so = ["id_dsa", "id_ecdsa", "id_ed25519", "id_rsa"]
        .iter()
        .any(|key| name.starts_with(key) && !name.contains('.'))
        || [".env", "credentials", "credentials.json", "shadow", "token"].contains(&name)
        || name.ends_with(".key");
    (is_named_so || MIXED.contains(&name) && holds_token(path)) && path.is_file()
}

/// For a tool's settings. A line that takes its token from a variable holds none.
pub fn holds_token(path: &Path) -> bool {
    const KEYS: [&str; 9] =
        ["_auth", "pass", "token", "secret", "authorization", "apikey", "api_key", "api-key", "extraheader"];
    let has_token = |line: &str| {
        let has_password = line.split("://").zip(line.split("://").skip(1)).any(|(scheme, rest)| {
            let user = rest.split('/').next().and_then(|host| host.rsplit_once('@'));
            user.is_some_and(|(user, _)| user.contains(':') || !scheme.ends_with("ssh"))
        });
        let key = line.split(['=', ':']).rev().skip(1).collect::<String>().to_lowercase();
        has_password || KEYS.iter().any(|word| key.contains(word))
    };
    let is_set = |line: &&str| !line.trim_start().starts_with(['#', ';']) && !line.contains("${");
    path.is_file()
        && crate::disk::read_at_most(path, aee_lang::MAX_FILE_BYTES)
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).lines().filter(is_set).any(has_token))
}

pub fn is_variable(name: &str, value: &str) -> bool {
    let name = name.to_lowercase();
    WORDS.iter().any(|word| name.contains(word))
        || name.split('_').any(|part| SHORT_WORDS.contains(&part))
        || (value.contains("://") && value.contains('@'))
}
