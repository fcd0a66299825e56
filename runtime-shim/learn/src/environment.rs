//! Chooses the environment variables that a learnt policy passes.
//!
//! Reading a variable makes no system call, so this goes by the names that appear in the command and in the
//! project's files that it read.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::Path;

use aee_draft::{Draft, secrets};
use aee_plan::quote;

use crate::BasePolicy;

const MAX_FILES: usize = 2000;
const MAX_FILE_BYTES: u64 = 256 << 10;
/// Variables with these prefixes tell a toolchain where it is, or which registry to use.
const TOOL_PREFIXES: [&str; 19] = [
    "ASDF_",
    "CARGO_",
    "CONDA_PREFIX",
    "GOFLAGS",
    "GOPATH",
    "GOPROXY",
    "GOROOT",
    "JAVA_HOME",
    "LD_LIBRARY_PATH",
    "MISE_",
    "NODE_PATH",
    "NPM_CONFIG_",
    "NVM_",
    "PIP_",
    "PYENV_",
    "PYTHON",
    "RUST",
    "UV_",
    "VIRTUAL_ENV",
];
/// A shell sets these itself.
const SHELL_VARIABLES: [&str; 5] = ["_", "OLDPWD", "PWD", "SHELL", "SHLVL"];

/// Adds the `allow env` rules to `draft`. `read` yields the files to search for names, and `secret_variables`
/// are those that the draft already keeps outside as secrets.
pub fn write<'a>(
    base_policy: &BasePolicy<'_>,
    command: &[OsString],
    read: impl Iterator<Item = &'a Path>,
    secret_variables: &BTreeSet<String>,
    draft: &mut Draft,
) {
    let is_small =
        |path: &&Path| path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_FILE_BYTES);
    let texts = read.filter(is_small).take(MAX_FILES).filter_map(|path| std::fs::read_to_string(path).ok());
    let mut words = HashSet::new();
    for text in command.iter().map(|word| word.to_string_lossy().into_owned()).chain(texts) {
        words.extend(text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').map(str::to_owned));
    }
    let is_for_a_tool = |name: &str| TOOL_PREFIXES.iter().any(|start| name.to_uppercase().starts_with(start));
    let all = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.to_string_lossy().into_owned())));
    let wanted = all.filter(|(name, _)| {
        (words.contains(name) || is_for_a_tool(name)) && !SHELL_VARIABLES.contains(&name.as_str())
    });
    let lacking = wanted.filter(|(name, _)| {
        !secret_variables.contains(name) && !base_policy.allows(&format!("env {}", quote(name)))
    });
    let (secret, plain): (BTreeSet<_>, BTreeSet<_>) =
        lacking.partition(|(name, value)| secrets::is_secret_variable(name, value));
    draft.list("allow env", plain.iter().map(|(name, _)| quote(name)));
    for (name, _) in secret {
        draft.offer(format!("allow env {}", quote(&name)), "may be a secret; a `secret` keeps one outside");
    }
}
