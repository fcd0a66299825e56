//! Carries out `redacted` and `into`: gives the sandbox the user's settings without their credentials, and puts
//! them where an agent looks for them.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use aee_confine::{MountKind, MountStep};
use aee_files::{Author, CacheFile, Places, Supplied, View};
use aee_plan::{Access, Files, Origin, Pattern, Presentation, SettingValue, WORKSPACE_FIELD};
use aee_settings::{Document, MAX_DOCUMENT_BYTES};

use super::inspection::{LoginCopies, is_file, literal_path, path_in_cache};
use crate::error::Error;

/// A file or directory that a rule presents.
pub struct Presented<'a> {
    origin: &'a Origin,
    path: PathBuf,
    /// Where it also appears, in a cache.
    inside: Option<PathBuf>,
    /// The contents of the redacted copy. With `None`, the sandbox gets a link.
    copy: Option<Vec<u8>>,
    settings: &'a [(String, SettingValue)],
}

/// Makes the redacted copies, and adds to `supplied` those that stand in for the host's files.
pub fn read<'a>(
    files: &'a Files,
    places: &Places,
    supplied: &mut Vec<Supplied>,
) -> Result<Vec<Presented<'a>>, Error> {
    let mut all = Vec::new();
    for (rule, presentation) in
        files.rules.iter().filter_map(|rule| Some((rule, rule.presentation.as_deref()?)))
    {
        for path in rule
            .paths
            .iter()
            .filter(|path| !rule.except.contains(path))
            .map(|path| literal_path(places, path))
        {
            let unusable = |error| {
                Error::Refused(format!(
                    "{}: cannot make a redacted copy of {}: {error}",
                    rule.origin.rule,
                    places.spell(&path)
                ))
            };
            let copy = presentation
                .redacted
                .then(|| redacted_copy(&path, presentation, places))
                .transpose()
                .map_err(unusable)?;
            if let Some(bytes) = &copy
                && is_file(&path)?
            {
                supplied.push(Supplied {
                    path: aee_files::try_resolve(&path)?.path,
                    bytes: bytes.clone().into(),
                    stand_in: true,
                });
            }
            let inside = presentation.into.as_ref().map(|into| path_in_cache(places, into, &path));
            all.push(Presented {
                origin: &rule.origin,
                path,
                inside,
                copy,
                settings: &presentation.settings,
            });
        }
    }
    Ok(all)
}

/// Returns no bytes for a file that is missing, unless the rule has settings to put in it.
fn redacted_copy(path: &Path, presentation: &Presentation<Pattern>, places: &Places) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match aee_files::ok_unless_fault(path.metadata(), path).map_err(io::Error::other)? {
        Some(found) if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
        Some(found) if found.is_file() => {
            _ = std::fs::File::open(path)?.take(MAX_DOCUMENT_BYTES as u64 + 1).read_to_end(&mut bytes)?
        }
        _ => {}
    }
    if !presentation.keep.is_empty() && !bytes.is_empty() {
        let whole = Document::parse(path, &bytes)?;
        let mut kept = whole.without_fields();
        let workspace = places.workspace.to_string_lossy();
        for field in &presentation.keep {
            let names = field.split('.').map(|name| if name == WORKSPACE_FIELD { &workspace } else { name });
            if let Some(value) = whole.get(names.clone()) {
                kept.set(names, value.clone());
            }
        }
        bytes = kept.to_bytes()?;
    }
    let mut text = if bytes.is_empty() { String::new() } else { aee_settings::redact(&bytes)? };
    if (path.ends_with(".gitconfig") || path.ends_with("git/config"))
        && text.to_ascii_lowercase().contains("[include")
    {
        text += &git_identity(path, &places.workspace);
    }
    with_settings(path, text.into_bytes(), &presentation.settings)
}

fn with_settings(path: &Path, bytes: Vec<u8>, settings: &[(String, SettingValue)]) -> io::Result<Vec<u8>> {
    if settings.is_empty() {
        return Ok(bytes);
    }
    let mut document = Document::parse(path, &bytes)?;
    for (field, value) in settings {
        document.set(field.split('.'), serde_json::to_value(value)?);
    }
    Ok(document.to_bytes()?)
}

/// Returns a section with the name and address that git's settings at `path` give in `workspace`. The files that
/// they include are missing inside, and commits would otherwise go silently under another name.
fn git_identity(path: &Path, workspace: &Path) -> String {
    let Some(git) = aee_files::find_installed("git", workspace) else { return String::new() };
    let line = |key: &str| {
        let name = format!("user.{key}");
        let arguments = ["--includes".as_ref(), "--file".as_ref(), path.as_os_str(), name.as_ref()];
        let value = crate::programs::git_config(&git, workspace, &arguments).ok()?;
        let escaped =
            value.strip_suffix('\0')?.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        Some(format!("\t{key} = \"{escaped}\"\n"))
    };
    format!("\n[user]\n{}", String::from_iter(["name", "email"].into_iter().filter_map(line)))
}

/// Returns a notice for each redacted file whose whole directory another rule grants. The copy covers only the
/// file that is there at the launch.
pub fn notices(presented: &[Presented<'_>], view: &View, steps: &[MountStep]) -> Vec<String> {
    let is_in_a_grant = |path: &Path| {
        let real = aee_files::resolve(path).path;
        let mut above = steps.iter().rev().filter(|step| step.path != real && real.starts_with(&step.path));
        let top = above.find(|step| matches!(step.what, MountKind::Bind { .. } | MountKind::Private { .. }));
        top.is_some_and(|step| matches!(step.what, MountKind::Bind { .. }))
            && view.access(&real).contains(Access::READ)
    };
    let notice = |one: &Presented<'_>| {
        let path = view.places.spell(&one.path);
        format!(
            "{}: {path} is redacted only until it is next saved, since another rule grants its directory; narrow that rule",
            one.origin.rule
        )
    };
    presented
        .iter()
        .filter(|one| one.copy.is_some() && one.path.exists() && is_in_a_grant(&one.path))
        .map(notice)
        .collect()
}

/// Puts the copies, the links and the login files in their caches.
pub fn fill_caches(
    presented: &[Presented<'_>],
    logins: &LoginCopies,
    view: &View,
    steps: &[MountStep],
) -> Result<(), Error> {
    let failed = |inside: &Path, error| {
        Error::Refused(format!(
            "cannot put {} in its cache: {error}; remove what is in the way there",
            view.places.spell(inside)
        ))
    };
    for one in presented {
        let Some(inside) = &one.inside else { continue };
        let names = [one.path.clone(), aee_files::try_resolve(&one.path)?.path];
        let is_denied = names
            .iter()
            .flat_map(|name| view.rules.denials(name, Access::READ))
            .any(|denial| denial.rule.author == Author::Policy);
        let put = |file: CacheFile| match &one.copy {
            Some(_) if is_denied => {
                update_copy(&file, inside, &with_settings(inside, Vec::new(), one.settings)?, one.settings)
            }
            Some(copy) => update_copy(&file, inside, copy, one.settings),
            None if one.path.exists() => file.link(&one.path),
            None => file.remove_link(&one.path),
        };
        CacheFile::at(inside, steps)
            .and_then(put)
            .map_err(|error| failed(inside, format!("{}: {error}", one.origin.rule)))?;
    }
    for (inside, login) in logins {
        let put =
            |file: CacheFile| if login.is_empty() { file.remove() } else { file.write(&login.to_bytes()?) };
        CacheFile::at(inside, steps).and_then(put).map_err(|error| failed(inside, error.to_string()))?;
    }
    Ok(())
}

/// Brings the sandbox's copy up to date with the user's file, whose redacted contents are `newer`. What the
/// sandbox saved in a JSON or TOML file stays, unless the user has changed the same field since.
fn update_copy(
    file: &CacheFile,
    name: &Path,
    newer: &[u8],
    settings: &[(String, SettingValue)],
) -> io::Result<()> {
    let (older, own) = (file.read_base(), file.read(MAX_DOCUMENT_BYTES));
    let merged = |own: &[u8]| {
        let parse = |bytes| Document::parse(name, bytes).ok();
        let mut merged =
            parse(own).filter(|_| name.extension().is_some_and(|end| end == "json" || end == "toml"))?;
        merged.apply_changes(&parse(&older)?, &parse(newer)?);
        with_settings(name, merged.to_bytes().ok()?, settings).ok()
    };
    match own {
        Some(_) if older == newer && settings.is_empty() => return Ok(()),
        Some(own) => match merged(&own).unwrap_or_else(|| newer.to_vec()) {
            updated if updated == own => {}
            updated => file.write(&updated)?,
        },
        None if newer.is_empty() => {}
        None => file.write(newer)?,
    }
    if older == newer { Ok(()) } else { file.write_base(newer) }
}
