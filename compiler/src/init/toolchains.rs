//! Grants the programs that the project is built with, where `std.base` does not reach them.
//!
//! A program is granted with the tree that it was installed in, unless that tree also holds other things.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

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
/// These directories of the home hold other things too, so a program in one is granted without its tree.
const SHARED_DIRECTORIES: [&str; 5] = ["", ".local", ".cargo", ".config", ".local/share"];
/// An installation has one of these directories beside its `bin` or `shims`.
const INSTALLATION_PARTS: [&str; 6] = ["lib", "libexec", "versions", "installs", "tools", "pkg"];
/// Linux follows at most this many links in a path (`MAXSYMLINKS`).
const MAX_LINKS: usize = 40;
/// Linux reads this much of a script to find its `#!` line.
const BINPRM_BUF_SIZE: usize = 256;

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

/// Returns the paths that a program needs: the tree that it was installed in, and the same for each link on
/// the way to it and for its interpreter.
fn installation(program: &Path, project: &Project) -> Vec<PathBuf> {
    let hops = |first: PathBuf| {
        let next = |link: &PathBuf| Some(link.parent()?.join(link.read_link().ok()?));
        let real = first.canonicalize().ok();
        let plain = |hop: &PathBuf| hop.components().all(|part| part != Component::ParentDir);
        std::iter::successors(Some(first), next).take(MAX_LINKS).filter(plain).chain(real)
    };
    // A project's own link could lead anywhere, so only a Python with its library is followed from there.
    let is_in_project = program.starts_with(&project.top);
    let has_library = |top: &PathBuf| {
        let mut entries = top.join("lib").read_dir().into_iter().flatten().flatten();
        entries.any(|entry| entry.path().join("os.py").is_file())
    };
    if is_in_project {
        return hops(program.to_owned())
            .filter_map(|hop| installation_root(&hop, project))
            .filter(has_library)
            .collect();
    }
    let head = aee_load::read_at_most(program, BINPRM_BUF_SIZE).unwrap_or_default();
    let line = head.strip_prefix(b"#!").map(String::from_utf8_lossy).unwrap_or_default();
    let interpreter = line.split_whitespace().next().map(PathBuf::from);
    [program.to_owned()]
        .into_iter()
        .chain(interpreter)
        .flat_map(hops)
        .map(|hop| installation_root(&hop, project).unwrap_or(hop))
        .collect()
}

/// Returns the directory to grant for `program`, or `None` if it has no tree of its own.
fn installation_root(program: &Path, project: &Project) -> Option<PathBuf> {
    let package = program
        .ancestors()
        .filter(|above| above.parent().is_some_and(|parent| parent.ends_with("node_modules")))
        .last();
    let directory =
        program.parent().filter(|directory| directory.ends_with("bin") || directory.ends_with("shims"));
    let is_shared = |top: &Path| {
        SHARED_DIRECTORIES.iter().any(|name| project.home.join(name) == top)
            || project.top.starts_with(top)
            || top.components().count() <= 2
            || !INSTALLATION_PARTS.iter().any(|part| top.join(part).is_dir())
            || aee_draft::secrets::places(&project.home).iter().any(|secret| secret.starts_with(top))
    };
    match directory.and_then(Path::parent) {
        _ if package.is_some() => package.map(Path::to_owned),
        Some(top) if !is_shared(top) => Some(top.to_owned()),
        // Such a directory holds a toolchain's commands, and nothing else.
        Some(top) if top.join("bin/rustup").exists() && !top.ends_with(".local") && top != project.home => {
            directory.map(Path::to_owned)
        }
        _ => None,
    }
}
