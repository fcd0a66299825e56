//! pip's requirements files, in which every package must be pinned.

use std::collections::HashSet;
use std::path::Path;

use aee_plan::Service;

use crate::{Error, Lock, text};

const MAX_FILES: usize = 64;

pub fn read(path: &Path, lock: &mut Lock) -> Result<(), Error> {
    let (mut waiting, mut seen) = (vec![path.to_owned()], HashSet::new());
    while let Some(path) = waiting.pop() {
        let error = |reason| Error { file: path.clone(), reason };
        if !seen.insert(path.canonicalize().map_err(|reason| error(reason.to_string()))?) {
            continue;
        }
        if seen.len() > MAX_FILES {
            return Err(error(format!("`-r` leads to more than {MAX_FILES} files")));
        }
        lock.files.extend((seen.len() > 1).then(|| path.clone()));
        for (number, line) in statements(&text(&path)?) {
            if let Some(other) = ["--requirement", "-r"].iter().find_map(|flag| line.strip_prefix(flag)) {
                waiting.push(
                    path.with_file_name("")
                        .join(other.trim_start_matches('=').trim().trim_matches(['"', '\''])),
                );
                continue;
            }
            let wanted =
                line.split(';').next().and_then(|wanted| wanted.split(" --").next()).unwrap_or_default();
            // Options, paths and URLs take nothing from the index.
            if wanted.is_empty()
                || wanted.starts_with(['-', '.'])
                || wanted.contains(['/', '@'])
                || wanted.ends_with(".whl")
            {
                continue;
            }
            let (name, version) = pinned(wanted)
                .ok_or_else(|| error(format!("line {number} is not pinned as NAME==VERSION; `pip freeze` or `uv pip compile` pins them all")))?;
            lock.pin(Service::Pip, name, version, None);
        }
    }
    Ok(())
}

/// Each with the number of its first line, continued lines joined and comments gone.
fn statements(text: &str) -> Vec<(usize, String)> {
    let (mut all, mut continues) = (Vec::<(usize, String)>::new(), false);
    for (number, line) in (1..).zip(text.lines()) {
        let spaced = format!(" {}", line.replace(char::is_whitespace, " "));
        let line = spaced.split(" #").next().unwrap_or_default().trim();
        let own = line.trim_end_matches('\\');
        match all.last_mut() {
            Some((_, statement)) if continues => statement.extend([" ", own]),
            _ => all.push((number, own.to_owned())),
        }
        continues = own != line;
    }
    all
}

fn pinned(wanted: &str) -> Option<(&str, &str)> {
    let (name, version) = wanted.split_once("==")?;
    let (name, version) = (name.split(['[', '(']).next()?.trim(), version.trim_matches(['=', ' ', ')']));
    let plain = |text: &str, marks: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    (plain(name, "-_.") && plain(version, "-_.+!")).then_some((name, version))
}

/// Whether `==pin` selects `version`: 1.0 is 1.0.0, and a pin with no local part takes any.
pub fn admits(pin: &str, version: &str) -> bool {
    let ((public, local), (other_public, other_local)) = (parts(pin), parts(version));
    public == other_public && (local.is_none() || local == other_local)
}

fn parts(version: &str) -> ((Vec<String>, String), Option<String>) {
    let version = version.to_ascii_lowercase();
    let (public, local) =
        version.split_once('+').map_or((version.as_str(), None), |(public, local)| (public, Some(local)));
    let public = public.trim_start_matches('v');
    let (release, rest) =
        public.split_at(public.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(public.len()));
    let mut release: Vec<_> =
        release.split('.').map(|number| number.trim_start_matches('0').to_owned()).collect();
    while release.pop_if(|last| last.is_empty()).is_some() {}
    let rest = rest.replace(['-', '_', '.'], "").replace("alpha", "a").replace("beta", "b");
    ((release, rest), local.map(|local| local.replace(['-', '_'], ".")))
}
