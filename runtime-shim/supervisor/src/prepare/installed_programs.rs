//! Replaces each `program "NAME"` in the file rules with the paths that it stands for on this host.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use aee_files::Places;
use aee_plan::{Access, Anchor, Effect, FileRule, Files, Pattern, quote};
use aee_programs::Search;

use crate::error::Error;

/// Returns a notice for each program that is not granted because a sandbox could have planted it.
pub fn resolve(files: &mut Cow<'_, Files>, places: &Places) -> Result<Vec<String>, Error> {
    let names_a_program = |rule: &FileRule| {
        rule.paths.iter().chain(&rule.except).any(|path| matches!(path.anchor, Anchor::Program(_)))
    };
    if !files.rules.iter().any(names_a_program) {
        return Ok(Vec::new());
    }
    let search = Search::new(&places.home, &places.workspace);
    let writable = writable_directories(files, places)?;
    let is_writable = |path: &Path| writable.iter().any(|top| path.starts_with(top));
    let mut notices = Vec::new();
    for rule in files.to_mut().rules.iter_mut().filter(|rule| names_a_program(rule)) {
        let except = std::mem::take(&mut rule.except);
        rule.paths.retain(|path| !(matches!(path.anchor, Anchor::Program(_)) && except.contains(path)));
        rule.except = except;
        for pattern in std::mem::take(&mut rule.paths) {
            let Anchor::Program(name) = &pattern.anchor else {
                rule.paths.push(pattern);
                continue;
            };
            let installed = search.installed(name);
            match installed.consulted.iter().find(|path| is_writable(path)) {
                Some(planted) => notices.push(format!(
                    "{}: program {} grants nothing, since the sandbox can write {}; name its paths with `allow exec`",
                    rule.origin.rule,
                    quote(name),
                    places.spell(planted)
                )),
                None => rule.paths.extend(installed.paths.iter().filter_map(|path| path.to_str()).map(Pattern::at)),
            }
        }
    }
    Ok(notices)
}

/// Returns the real path at which each write grant starts, or at which its first wildcard stands.
fn writable_directories(files: &Files, places: &Places) -> Result<Vec<PathBuf>, Error> {
    let grants =
        files.rules.iter().filter(|rule| rule.effect == Effect::Allow && rule.access.contains(Access::WRITE));
    let mut directories = Vec::new();
    for Pattern { anchor, segments } in grants.flat_map(|rule| &rule.paths) {
        let segments = segments.iter().take_while(|segment| segment.name().is_some()).cloned().collect();
        for path in places.literal(&Pattern { anchor: anchor.clone(), segments }, Effect::Allow) {
            directories.push(aee_files::try_resolve(&path)?.path);
        }
    }
    Ok(directories)
}

/// Returns what to tell the user if the policy is for a program that is not installed, and that is the command.
pub fn missing_command(files: &Files, places: &Places, command: &std::ffi::OsStr) -> Option<String> {
    let name = command.to_str()?;
    let rule = files
        .rules
        .iter()
        .find(|rule| rule.paths.iter().any(|path| path.anchor == Anchor::Program(name.to_owned())))?;
    let search = std::env::var_os("PATH");
    let is_on_path =
        aee_confine::candidates(command, search.as_ref()).any(|path| places.workspace.join(path).is_file());
    let advice = rule.origin.because.as_deref().unwrap_or("install it, or add its directory to PATH");
    (!is_on_path).then(|| format!("{} was not found on PATH; {advice}", quote(name)))
}
