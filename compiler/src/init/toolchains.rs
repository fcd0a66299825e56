//! Grants the programs that the project is built with, where `std.base` does not reach them.
//!
//! A program is granted with the tree that it was installed in, unless that tree also holds other things.

use aee_programs::Search;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use aee_lang::{Effect, Evaluator, FileAction, Request};
use aee_plan::{Architecture, quote};

use super::StarterPolicy;
use super::project::Project;
use aee_load::absolute_pattern;
use aee_load::compile_text;

/// For each kind of project: the files that mark it, its programs, and the variables that say where they are.
const PROJECT_KINDS: [(&[&str], &[&str], &[&str]); 5] = [
    (
        &["package.json"],
        &["node", "npm", "npx", "pnpm", "yarn", "corepack", "bun"],
        &["NVM_DIR", "VOLTA_HOME", "PNPM_HOME"],
    ),
    (
        super::python::MARKER_FILES,
        &["python", "python3", "pip", "pip3", "uv", "poetry", "pytest"],
        &["PYENV_ROOT", "PYENV_VERSION", "VIRTUAL_ENV", "CONDA_PREFIX"],
    ),
    (&["Cargo.toml"], &["cargo", "rustc", "rustup"], &["CARGO_HOME", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN"]),
    (&["go.mod"], &["go"], &["GOROOT"]),
    (&["pom.xml", "build.gradle", "build.gradle.kts"], &["java", "mvn", "gradle"], &["JAVA_HOME"]),
];

/// Adds the section on toolchains, if any needs a grant or a variable.
pub fn write(project: &Project, starter: &mut StarterPolicy) {
    let kinds = PROJECT_KINDS.iter().filter(|(marks, ..)| project.has(marks));
    let mut programs: Vec<_> =
        kinds.clone().flat_map(|(_, names, _)| *names).filter_map(|name| project.program(name)).collect();
    programs.extend(project.files(|name| name == "pyvenv.cfg").map(|path| path.with_file_name("bin/python")));
    let mut places: BTreeSet<_> =
        programs.iter().flat_map(|program| installation(program, project)).collect();
    let variable = |name: &str, usual: &str| {
        std::env::var_os(name).map_or_else(|| project.home.join(usual), PathBuf::from)
    };
    if project.has(&["Cargo.toml"]) {
        places.insert(variable("RUSTUP_HOME", ".rustup"));
    }
    if project.has(&["package.json"]) {
        places.insert(variable("PNPM_HOME", ".local/share/pnpm").join(".tools"));
    }
    if project.has(super::python::MARKER_FILES) {
        places.insert(variable("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python"));
        let user_libraries = project.home.join(".local/lib").read_dir().into_iter().flatten().flatten();
        places.extend(user_libraries.map(|entry| entry.path().join("site-packages")));
    }

    let policy = compile_text(&starter.draft.text, Architecture::NATIVE).policy;
    let evaluator = Evaluator::new(&policy, project.places.clone());
    let is_granted = |path: &Path| {
        evaluator.decide(&Request::File(FileAction::Exec, absolute_pattern(path, &[]))).effect
            == Effect::Allow
    };
    let is_needed = |path: &&PathBuf| {
        path.exists() && !is_granted(path) && !path.ancestors().skip(1).any(|above| places.contains(above))
    };
    let needed: Vec<_> = places.iter().filter(is_needed).map(|path| project.spell(path)).collect();
    let is_set = |name: &&&str| std::env::var_os(name).is_some();
    let variables: Vec<_> =
        kinds.flat_map(|(.., names)| *names).filter(is_set).map(|name| quote(name)).collect();
    if !(needed.is_empty() && variables.is_empty()) {
        starter.section("Toolchains outside the system's directories.");
        starter.draft.list("allow exec", needed);
        starter.draft.list("allow env", variables);
    }
}

/// Returns the paths that a program needs.
fn installation(program: &Path, project: &Project) -> Vec<PathBuf> {
    let search = Search::new(&project.home, &project.top);
    if !program.starts_with(&project.top) {
        return search.needs_of(program).paths.into_iter().collect();
    }
    // A project's own link could lead anywhere, so only a Python with its library is followed from there.
    let has_library = |hop: &PathBuf| {
        let libraries = hop.ancestors().nth(2).into_iter().flat_map(|top| top.join("lib").read_dir());
        libraries.flatten().flatten().any(|entry| entry.path().join("os.py").is_file())
    };
    let hops = aee_programs::hops(program).into_iter().filter(has_library);
    hops.flat_map(|hop| search.installation_of(&hop)).collect()
}
