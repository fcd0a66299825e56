//! Fetches each secret from its source, and keeps that source and the value from the sandbox.

use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aee_files::{Controls, Places, ok_unless_fault};
use aee_gateway::{MAX_SECRET_BYTES, Secret};
use aee_plan::{Source, quote};

use super::{Environment, is_file, literal_path};
use crate::error::Error;
use crate::options::Options;

/// A shorter value could be part of another word by chance.
const MIN_SEARCHED_BYTES: usize = 8;
/// A larger file that a command names is taken for a program, and is not searched for the secret.
const MAX_SEARCHED_FILE_BYTES: u64 = 1 << 20;

/// Why a secret could not be read. The text continues a sentence that names the secret.
#[derive(Debug, thiserror::Error)]
#[error("cannot be taken from {from}: {cause}")]
struct FetchError {
    /// The secret's source, in words.
    from: String,
    cause: io::Error,
}

/// Fetches the plan's secrets. Wherever `environment` holds a secret's value, that is replaced by its
/// placeholder.
pub fn load(
    options: &Options,
    places: &Places,
    environment: &mut Environment,
    controls: &mut Controls,
) -> Result<Vec<Secret>, Error> {
    let mut loaded = Vec::<(&str, Secret)>::new();
    let mut placeholders = Vec::new();
    for aee_plan::Secret { origin, name, source, or: _, variable } in &options.plan.secrets {
        if !loaded.iter().any(|(known, _)| known == name) {
            let refused = |why: String| Error::Refused(format!("{}: the secret `{name}` {why}", origin.rule));
            let secret = fetch(name, source, places, controls).map_err(|error| refused(error.to_string()))?;
            let value = secret.value();
            // Init's command line can be read inside, and the audit log holds it too.
            if options.command.iter().any(|word| contains_secret(word.as_bytes(), &value)) {
                return Err(refused("is written in the command; put its variable in single quotes, for a shell inside to expand".to_owned()));
            }
            for other in environment.values_mut().filter(|other| contains_secret(other.as_bytes(), &value)) {
                let replaced =
                    String::from_utf8_lossy(other.as_bytes()).replace(&value, secret.placeholder());
                *other = OsStringExt::from_vec(replaced.into_bytes());
            }
            loaded.push((name, secret));
        }
        if let Some(variable) = variable
            && let Some((_, secret)) = loaded.iter().find(|(known, _)| known == name)
        {
            placeholders.push((variable.into(), secret.placeholder().into()));
        }
    }
    environment.extend(placeholders);
    Ok(loaded.into_iter().map(|(_, secret)| secret).collect())
}

/// Returns whether `text` is the value, or contains it and the value is too long for that to be chance.
fn contains_secret(text: &[u8], value: &str) -> bool {
    text.trim_ascii() == value.as_bytes()
        || (value.len() >= MIN_SEARCHED_BYTES
            && text.windows(value.len()).any(|part| part == value.as_bytes()))
}

/// Reads one secret. A file that it comes from is hidden from the sandbox.
fn fetch(
    name: &str,
    source: &Source,
    places: &Places,
    controls: &mut Controls,
) -> Result<Secret, FetchError> {
    match source {
        Source::Env(variable) => {
            let value = std::env::var_os(variable).ok_or_else(|| io::Error::other("it is not set"));
            value
                .and_then(|value| Secret::new(name, value.as_bytes()))
                .map_err(|cause| FetchError { from: format!("the variable {variable}"), cause })
        }
        Source::File(pattern) => {
            let path = literal_path(places, pattern);
            let secret = is_file(&path).map_err(io::Error::other).and_then(|is_file| {
                if is_file {
                    controls.hidden.push(path.clone());
                }
                Secret::from_file(name, &path)
            });
            secret.map_err(|cause| FetchError { from: format!("the file {pattern}"), cause })
        }
        Source::Field { .. } => {
            Err(FetchError { from: "a field".to_owned(), cause: io::ErrorKind::Unsupported.into() })
        }
        Source::Command(words) => {
            let output = run_command(words, places, controls).and_then(|output| Secret::new(name, &output));
            let program = words.first().map_or("", String::as_str);
            output.map_err(|cause| FetchError { from: format!("the command {}", quote(program)), cause })
        }
    }
}

/// Runs the command that prints a secret, and returns its output.
///
/// It runs outside the sandbox, so it must meet nothing that a sandbox planted: it starts in `/`, is not
/// looked for in the workspace, and the files that it names become read-only inside.
fn run_command(words: &[String], places: &Places, controls: &mut Controls) -> io::Result<Vec<u8>> {
    let mut words: Vec<_> = words.iter().map(|word| crate::programs::anchored(word, places)).collect();
    if let Some(program) = words.first_mut() {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let mut outside = Vec::new();
        for folder in std::env::split_paths(&search) {
            if !aee_files::try_resolve(&folder)?.path.starts_with(&places.workspace) {
                outside.push(folder);
            }
        }
        *program = crate::programs::find(program, std::env::join_paths(outside).ok().as_ref())
            .ok_or(io::ErrorKind::NotFound)?;
    }
    let paths: Vec<&PathBuf> = words.iter().filter(|word| word.is_absolute()).collect();
    for &path in &paths {
        if is_file(path).map_err(io::Error::other)? {
            controls.read_only.push(path.clone());
        }
    }
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::NotFound)?;
    let mut child = Command::new(program)
        .args(arguments)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = Vec::new();
    let read =
        child.stdout.take().map(|stdout| stdout.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut output));
    let status = child.wait()?;
    read.transpose()?;
    // A file that merely holds the secret, as with `cat`, must not be read inside either.
    let value = String::from_utf8_lossy(output.trim_ascii());
    for path in paths {
        if file_contains_secret(path, &value).map_err(io::Error::other)? {
            controls.hidden.push(path.clone());
        }
    }
    if status.success() || output.len() > MAX_SECRET_BYTES {
        Ok(output)
    } else {
        Err(io::Error::other(format!("it ended with {status}")))
    }
}

fn file_contains_secret(path: &Path, value: &str) -> Result<bool, aee_files::Error> {
    let is_small = ok_unless_fault(path.metadata(), path)?
        .is_some_and(|found| found.is_file() && found.len() <= MAX_SEARCHED_FILE_BYTES);
    Ok(is_small
        && !value.is_empty()
        && ok_unless_fault(std::fs::read(path), path)?.is_some_and(|bytes| contains_secret(&bytes, value)))
}
