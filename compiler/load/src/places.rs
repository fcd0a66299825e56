//! Finds what a policy's anchors, such as `.` and `~`, stand for on this machine.

use std::collections::HashMap;
use std::path::{Component, MAIN_SEPARATOR, Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aee_lang::{Places, ProgramFinder};
use aee_programs::Search;

/// Returns where `.` and `~` would be for a launch in `workspace`, or else in the current directory.
pub fn places(workspace: Option<&Path>) -> std::io::Result<Places> {
    let home = std::env::home_dir().unwrap_or_else(|| PathBuf::from("/<home>"));
    let home = home.canonicalize().unwrap_or(home);
    let workspace = match workspace {
        Some(given) => given.canonicalize()?,
        // The shim never takes a directory that holds the home as its default workspace, so a placeholder
        // stands for a project elsewhere.
        None => Some(std::env::current_dir()?)
            .filter(|here| !home.starts_with(here))
            .unwrap_or_else(|| "/<workspace>".into()),
    };
    // Rules know only Linux's form of a path, which has no drive.
    let text = |path: &Path| {
        let rest: PathBuf = path.components().filter(|part| !matches!(part, Component::Prefix(_))).collect();
        rest.to_string_lossy().replace(MAIN_SEPARATOR, "/")
    };
    let paths = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    Ok(Places {
        programs: Some(program_finder(&home, &workspace)),
        repository: vec![text(&workspace.join(".git"))],
        workspace: text(&workspace),
        home: text(&home),
        variables: paths.filter(|(_, value)| value.starts_with('/')).collect(),
    })
}

/// Returns a finder of the programs on this process's `PATH`, which looks each one up once.
pub fn program_finder(home: &Path, workspace: &Path) -> ProgramFinder {
    let search = Search::new(home, workspace);
    let known = Mutex::new(HashMap::<String, Vec<String>>::new());
    Arc::new(move |name| {
        let find = || {
            let paths = search.installed(name).paths.into_iter();
            paths.filter_map(|path| path.canonicalize().ok()?.into_os_string().into_string().ok()).collect()
        };
        known
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(name.to_owned())
            .or_insert_with(find)
            .clone()
    })
}
