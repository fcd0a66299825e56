//! Carries out `aeepc init`: looks at a project, and writes a first policy for it.
//!
//! It asks the user's own tools about their settings, and runs nothing of the project's. What needs a secret
//! or a decision is left as a comment.

mod agents;
mod cargo;
mod forge;
mod git;
mod go;
mod maven;
mod node;
mod project;
mod python;
mod signing;
mod toolchains;
mod unknown;

use std::io::Write;
use std::path::{Path, PathBuf};

use aee_lang::{Evaluator, Policy, Source};
use aee_plan::{Architecture, quote};

use self::project::Project;
use aee_draft::Draft;
use aee_draft::secrets::TOKEN_MARK;
use aee_load::compile_text;
use aee_review::DeniedFilesInGit;

/// The targets of the rule on `.env` files.
const ENV_FILES: &str = r#""./**/.env", "./**/.env.*""#;
/// The suffixes of templates beside a `.env`, which hold no secret.
const TEMPLATES: [&str; 4] = ["example", "sample", "template", "dist"];
/// At most this many of the project's `.env` files get an `expect` line.
const MAX_ENV_FILE_TESTS: usize = 5;

/// Why `init` wrote no policy.
#[derive(Debug, thiserror::Error)]
pub enum InitError {
    #[error("{} is there already, and init never overwrites; move it away first", .0.display())]
    AlreadyExists(PathBuf),
    #[error("cannot use {} as a project: {error}", directory.display())]
    UnreadableProject { directory: PathBuf, error: std::io::Error },
    #[error("cannot use {} as a project: it holds your whole home; change to a project's directory", .0.display())]
    HoldsHome(PathBuf),
    #[error("cannot write {}: {error}", path.display())]
    Unwritable { path: PathBuf, error: std::io::Error },
}

/// What `init` wrote.
pub struct WrittenPolicy {
    pub path: PathBuf,
    pub rules: usize,
    /// The number of statements left as comments for the user to decide.
    pub undecided: usize,
    /// The built-in modules among them, for the agents and the forge that were found.
    pub offered_modules: Vec<&'static str>,
    /// The toolchains that the project uses and that got no rules.
    pub unknown_toolchains: Vec<&'static str>,
    pub history: DeniedFilesInGit,
}

/// The policy so far, to which each tool's module adds a section.
struct StarterPolicy {
    draft: Draft,
    /// The requests that are worth an `expect` line.
    expectations: Vec<String>,
    offered_modules: Vec<&'static str>,
}

/// Writes `policy.aee` in `directory`. It never overwrites a file.
pub fn write(directory: &Path, offline: bool) -> Result<WrittenPolicy, InitError> {
    let path = if directory == Path::new(".") { "policy.aee".into() } else { directory.join("policy.aee") };
    if path.symlink_metadata().is_ok() {
        return Err(InitError::AlreadyExists(path));
    }
    let project = Project::find(directory, offline)?;
    let head = "aee 1\n\n# Written by `aeepc init`. Everything is denied unless a rule allows it.\n\
                # When a command fails, `aee-shim run --trace` names the line that would allow it.\n";
    let mut starter = StarterPolicy {
        draft: Draft::new(head.to_owned()),
        expectations: Vec::new(),
        offered_modules: Vec::new(),
    };
    starter.section("System programs, this project, and no writes to git hooks or editor settings.");
    starter.draft.rule("use std.agent".to_owned());
    let is_env_rule_tailored = deny_env_files(&project, &mut starter);
    agents::offer(&project, &mut starter, is_env_rule_tailored);
    for part in
        [toolchains::write, git::write, node::write, python::write, cargo::write, go::write, maven::write]
    {
        part(&project, &mut starter);
    }
    let unknown_toolchains = unknown::note(&project, &mut starter);
    starter.draft.paragraph();
    starter.draft.comment("Quotas for the whole sandbox, such as:");
    for limit in ["limit memory 8GiB", "limit time 2h"] {
        starter.draft.comment(limit);
    }
    let policy = compile_text(&starter.draft.finish(), Architecture::NATIVE).policy;
    let history = DeniedFilesInGit::search(&policy, &project.places);
    starter.draft.paragraph();
    for line in history.lines() {
        starter.draft.comment(&format!("Warning: {line}."));
    }
    write_expectations(&project, &policy, &history, &mut starter);

    let created = std::fs::File::create_new(&path).map_err(|error| match error.kind() {
        std::io::ErrorKind::AlreadyExists => InitError::AlreadyExists(path.clone()),
        _ => InitError::Unwritable { path: path.clone(), error },
    });
    created?.write_all(starter.draft.finish().as_bytes()).map_err(|error| {
        let _ = std::fs::remove_file(&path);
        InitError::Unwritable { path: path.clone(), error }
    })?;
    Ok(WrittenPolicy {
        path,
        rules: starter.draft.rules,
        undecided: starter.draft.undecided,
        offered_modules: starter.offered_modules,
        unknown_toolchains,
        history,
    })
}

impl StarterPolicy {
    fn section(&mut self, comment: &str) {
        self.draft.paragraph();
        self.draft.comment(comment);
    }

    /// Offers a `use` of a built-in module. `rest` is what follows its name.
    fn offer_module(&mut self, module: &'static str, rest: &str, why: &str) {
        self.draft.offer(format!("use {module}{rest}"), why);
        self.offered_modules.push(module);
    }

    /// Adds a rule, unless the draft has it already.
    fn rule_once(&mut self, rule: String) {
        if !self.draft.text.contains(&format!("\n{rule}\n")) {
            self.draft.rule(rule);
        }
    }

    /// Lets the sandbox read a tool's settings file, unless it holds a token. Returns whether the file exists
    /// and is kept out.
    fn grant_settings(&mut self, project: &Project, file: &Path) -> bool {
        let rule = format!("read {}", project.spell(file));
        let is_secret = aee_draft::secrets::holds_token(file);
        match (is_secret, file.starts_with(&project.top)) {
            (true, true) => self.rule_once(format!("deny {rule} because \"it holds a token\"")),
            (true, false) => self
                .draft
                .offer(format!("allow {rule}"), "it holds a token; a `secret` and `with` keep that outside"),
            (false, false) if file.is_file() => self.rule_once(format!("allow {rule}")),
            _ => {}
        }
        is_secret
    }
}

/// Returns whether the rule has a stand-in or an exception that is this project's own.
fn deny_env_files(project: &Project, starter: &mut StarterPolicy) -> bool {
    starter.section("Files that usually hold keys.");
    // Some people call a virtual environment `.env`.
    let environments = project
        .files(|name| name == "pyvenv.cfg")
        .filter_map(Path::parent)
        .filter(|path| path.ends_with(".env"));
    let spared = TEMPLATES
        .iter()
        .map(|kind| format!("\"./**/.env*.{kind}\""))
        .chain(environments.map(|path| project.spell(path)));
    let spared = spared.collect::<Vec<_>>();
    // Vite and others crash on a `.env` that they cannot read.
    let template = TEMPLATES
        .iter()
        .map(|kind| project.top.join(format!(".env.{kind}")))
        .find(|path| path.symlink_metadata().is_ok_and(|found| found.is_file()));
    let is_tailored = template.is_some() || spared.len() > TEMPLATES.len();
    let spared = spared.join(", ");
    let stand_in = template.map_or_else(|| "empty".to_owned(), |path| project.spell(&path));
    starter.draft.rule(format!("deny read {ENV_FILES}\n  except {spared}\n  instead {stand_in}"));
    let found = project.files(|name| name == ".env" || name.starts_with(".env."));
    starter
        .expectations
        .extend(found.take(MAX_ENV_FILE_TESTS).map(|path| format!("read {}", project.spell(path))));
    is_tailored
}

/// Writes the `expect` lines. Each has the verdict that the new policy gives, so that a later change to that
/// verdict is noticed.
fn write_expectations(
    project: &Project,
    policy: &Policy,
    history: &DeniedFilesInGit,
    starter: &mut StarterPolicy,
) {
    let usual = [
        "write \".\"",
        "read \"./.env\"",
        "read \"~/.ssh/id_ed25519\"",
        "write \"./.git/hooks/pre-commit\"",
        "connect \"paste.example\"",
    ];
    // An `expect deny` would promise that a committed file is out of reach.
    let mut seen: Vec<_> = history.committed.iter().map(|file| format!("read {}", file.path)).collect();
    starter.expectations.retain(|phrase| !phrase.contains(TOKEN_MARK));
    let evaluator = Evaluator::new(policy, project.places.clone());
    starter.section("`aeepc check` runs these.");
    for phrase in usual.into_iter().map(str::to_owned).chain(std::mem::take(&mut starter.expectations)) {
        let request = aee_lang::request(&Source::new("", &phrase)).ok().and_then(|mut all| all.pop());
        let decision = request
            .map(|request| evaluator.decide(&request))
            .filter(|one| !one.varies && !seen.contains(&phrase));
        if let Some(decision) = decision {
            starter.draft.text += &format!("expect {} {phrase}\n", decision.verdict());
        }
        seen.push(phrase);
    }
}

fn set_env(name: &str, value: &str) -> String {
    format!("set env {} = {}", quote(name), quote(value))
}
