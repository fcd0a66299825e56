//! What is likely to be a secret. `learn` never grants these by itself.

use std::path::Path;

/// In the home.
pub const PLACES: [&str; 30] = [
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

/// The secret place that `path` is or lies in.
pub fn around<'a>(path: &'a Path, home: &Path) -> Option<&'a Path> {
    let known = path.ancestors().find(|above| {
        above.strip_prefix(home).is_ok_and(|rest| PLACES.iter().any(|place| rest == Path::new(place)))
    });
    let name = path.file_name()?.to_str()?;
    let is_named_so = name == ".env"
        || name.starts_with("id_") && path.extension().is_none()
        || ["credentials", "credentials.json", "shadow", "token"].contains(&name)
        || name.ends_with(".key");
    let has_token = |line: &str| {
        let has_password = line
            .split_once("://")
            .is_some_and(|(_, rest)| rest.split('/').take(1).any(|host| host.contains('@')));
        has_password
            || ["_auth", "password", "token", "authorization"]
                .iter()
                .any(|word| line.to_lowercase().contains(word))
    };
    let is_mixed =
        MIXED.contains(&name) && std::fs::read_to_string(path).is_ok_and(|text| text.lines().any(has_token));
    known.or(((is_named_so || is_mixed) && path.is_file()).then_some(path))
}

pub fn is_variable(name: &str, value: &str) -> bool {
    let name = name.to_lowercase();
    WORDS.iter().any(|word| name.contains(word)) || (value.contains("://") && value.contains('@'))
}
