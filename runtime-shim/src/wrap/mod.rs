//! Implements `aee-shim wrap`, which puts `aee-shim mcp` before each stdio server of a client's configuration.
//!
//! A notice names servers and variables, and never quotes a value or an argument, since those hold tokens.

mod entry;
mod file;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aee_output::say_and_wait;
use aee_plan::{Effect, Plan, Source, quote};
use aee_settings::{Document, MAX_DOCUMENT_BYTES};

use self::entry::{Entry, TABLES, entries};
use crate::arguments::WrapArgs;

/// The TOML parser stands a table with this key in for a date, and the writer would keep that table.
const TOML_DATE_KEY: &str = "$__toml_private_datetime";

/// Says whether every server that has a command is now wrapped.
pub enum Coverage {
    Whole,
    Partial,
}

#[derive(Debug, thiserror::Error)]
pub enum WrapError {
    #[error("cannot use {}: {}", .0.display(), .1)]
    File(PathBuf, io::Error),
    #[error("{} has no MCP server; it must be JSON or TOML, with one under {}", .0.display(), TABLES.join(", "))]
    NoServers(PathBuf),
    #[error(transparent)]
    Workspace(#[from] aee_supervisor::Error),
}

/// Why a server keeps its own command.
#[derive(Debug, thiserror::Error)]
enum Unwrappable {
    #[error("its command and arguments must be strings")]
    NotWords,
    #[error("its command is a whole line; put the arguments in `args`")]
    WholeLine,
    #[error("rename it with letters, digits, `-`, `_` and `.`, so that rules can tell it from the others")]
    Name,
    #[error("its project is no directory, or holds your whole home; name a workspace with --workspace DIR")]
    Project,
    #[error(transparent)]
    Workspace(WrapError),
}

/// What every wrapped command shares.
struct Wrapper<'a> {
    shim: String,
    policies: Vec<String>,
    workspace: Option<String>,
    plan: &'a Plan,
}

/// Prints the wrapped configuration, or with `--write` saves it. `plan` is that of the policies.
pub fn wrap(arguments: &WrapArgs, plan: &Plan) -> Result<Coverage, WrapError> {
    let config = &arguments.config;
    let unusable = |error| WrapError::File(config.clone(), error);
    let old = aee_load::read_at_most(config, MAX_DOCUMENT_BYTES).map_err(unusable)?;
    let original = Document::parse(config, &old).map_err(|error| unusable(error.into()))?;
    let entries = entries(&original);
    if entries.is_empty() {
        return Err(WrapError::NoServers(config.clone()));
    }
    let wrapper = Wrapper::new(arguments, plan)?;
    let (mut document, mut coverage) = (original.clone(), Coverage::Whole);
    for entry in &entries {
        if let Err(why) = wrapper.wrap_one(entry, &entries, &mut document) {
            say_and_wait(format!("{} is NOT wrapped: {why}", label(entry)));
            coverage = Coverage::Partial;
        }
    }

    let new = (document != original).then(|| to_bytes(&document)).transpose().map_err(unusable)?;
    match (arguments.write, new) {
        (true, Some(new)) => {
            let backup = file::replace(config, &old, &new).map_err(unusable)?;
            say_and_wait(format!(
                "wrote {}, without any comments; {} is the old file, with any tokens in it",
                config.display(),
                backup.display()
            ));
        }
        (true, None) => say_and_wait(format!("{} is unchanged", config.display())),
        (false, new) => io::stdout()
            .write_all(new.as_ref().unwrap_or(&old))
            .and_then(|()| io::stdout().flush())
            .map_err(|error| WrapError::File("standard output".into(), error))?,
    }
    Ok(coverage)
}

fn to_bytes(document: &Document) -> io::Result<Vec<u8>> {
    let bytes = document.to_bytes()?;
    if String::from_utf8_lossy(&bytes).contains(TOML_DATE_KEY) {
        return Err(io::Error::other("it has a TOML date, which cannot be written back; put it in quotes"));
    }
    Ok(bytes)
}

impl<'a> Wrapper<'a> {
    fn new(arguments: &WrapArgs, plan: &'a Plan) -> Result<Self, WrapError> {
        let policy = |path: &PathBuf| match path.to_str().and_then(aee_lang::File::built_in) {
            Some(module) => Ok(module.name),
            None => whole_path(path),
        };
        let shim = std::env::current_exe().map_err(|error| WrapError::File("aee-shim".into(), error))?;
        Ok(Self {
            shim: whole_path(&shim)?,
            policies: arguments.policies.iter().map(policy).collect::<Result<_, _>>()?,
            workspace: arguments.workspace.as_deref().map(|given| workspace(Some(given))).transpose()?,
            plan,
        })
    }

    /// Wraps one of `all` the servers in `document`, and says what became of it.
    fn wrap_one(&self, entry: &Entry, all: &[Entry], document: &mut Document) -> Result<(), Unwrappable> {
        let label = label(entry);
        if !entry.has_command() {
            say_and_wait(match entry.has_url() {
                true => format!(
                    "{label} is skipped: it has a URL, and rules on that hold for a client under `aee-shim run`"
                ),
                false => format!("{label} is skipped: it has no command"),
            });
            return Ok(());
        }
        let words = entry.words().ok_or(Unwrappable::NotWords)?;
        match words[..] {
            // `uvx` runs the shim from a cache, which may have been emptied since.
            [program, "mcp", ..]
                if program.ends_with("/aee-shim")
                    && program.starts_with('/')
                    && !Path::new(program).exists() =>
            {
                entry.set_command(document, &self.shim, &Vec::from_iter(words.into_iter().skip(1)));
                say_and_wait(format!("{label} was wrapped with a shim that is gone, and now has this one"));
                return Ok(());
            }
            [program, "mcp", ..] if program == self.shim || Path::new(program).ends_with("aee-shim") => {
                say_and_wait(format!("{label} is wrapped already, and keeps its options"));
                return Ok(());
            }
            [line] if line.contains(' ') && !Path::new(line).is_file() => return Err(Unwrappable::WholeLine),
            _ => {}
        }
        let name = rule_name(entry.name);
        let is_shared = |other: &Entry| other.name != entry.name && rule_name(other.name) == name;
        if !aee_lang::is_server_name(&name) || (name != entry.name && all.iter().any(is_shared)) {
            return Err(Unwrappable::Name);
        }
        let workspace = self.workspace_of(entry)?;

        let mut args = vec!["mcp", "--server", &name];
        args.extend(self.policies.iter().flat_map(|policy| ["-p", policy]));
        args.extend(["--workspace", &workspace, "--"].into_iter().chain(words));
        entry.set_command(document, &self.shim, &args);
        say_and_wait(format!("{label} is wrapped as mcp \"{name}\", with the workspace {workspace}"));
        for advice in self.advice(&name, &entry.variables()) {
            say_and_wait(format!("{label} {advice}"));
        }
        Ok(())
    }

    fn workspace_of(&self, entry: &Entry) -> Result<String, Unwrappable> {
        let project = match (&self.workspace, entry.project) {
            (Some(given), _) => return Ok(given.clone()),
            (None, None) => return workspace(None).map_err(Unwrappable::Workspace),
            (None, Some(project)) => workspace(Some(project.as_ref())).map_err(|_| Unwrappable::Project)?,
        };
        // A launch takes the home as its workspace only if the user names it.
        let holds_home = aee_files::resolve(&aee_supervisor::home()).path.starts_with(&project);
        if holds_home { Err(Unwrappable::Project) } else { Ok(project) }
    }

    /// Says what the policy lacks for the server that rules call `name`, to which the client gives `variables`.
    fn advice(&self, name: &str, variables: &[&str]) -> Vec<String> {
        let Plan { network, env, secrets, .. } = self.plan;
        let mut advice = Vec::new();
        let mut allows = network.stdio.iter().filter(|rule| rule.effect == Effect::Allow);
        if !allows.any(|rule| rule.servers.iter().any(|server| server == name)) {
            advice.push(format!(
                "has no rule, so it offers nothing; to allow a tool, add: allow mcp \"{name}\" tool \"NAME\""
            ));
        }
        let passed = env.apply(variables.iter().map(|variable| (variable.into(), OsString::new())));
        let is_secret = |variable: &str| {
            let mut sources = secrets.iter().flat_map(|secret| secret.sources());
            sources.any(|source| matches!(source, Source::Env(own) if own == variable))
        };
        let is_obeyed = |variable: &str| variable.starts_with("LD_") || variable == "HOME";
        let is_missing = |variable: &str| {
            !passed.contains_key(&OsString::from(variable))
                && !env.denies(variable)
                && !is_secret(variable)
                && !is_obeyed(variable)
        };
        let list = |is_listed: &dyn Fn(&str) -> bool| {
            let listed = variables.iter().filter(|variable| is_listed(variable));
            Some(Vec::from_iter(listed.map(|variable| quote(variable))).join(", "))
                .filter(|list| !list.is_empty())
        };
        if let Some(missing) = list(&is_missing) {
            advice.push(format!(
                "will not get all its variables; declare a token as a `secret`, or add: allow env {missing}"
            ));
        }
        if let Some(obeyed) = list(&is_obeyed) {
            advice
                .push(format!("sets {obeyed} for the shim too, outside the sandbox; move that to `set env`"));
        }
        advice
    }
}

fn label(entry: &Entry) -> String {
    let project = entry.project.map(|project| format!(" of {project}")).unwrap_or_default();
    format!("{}{project}", quote(entry.name))
}

/// Returns a server's name with `-` for each character that a rule cannot have. One at the start is dropped,
/// since the name would pass for an option.
fn rule_name(name: &str) -> String {
    let is_foreign = |c: char| !aee_lang::is_server_name(c.encode_utf8(&mut [0; 4]));
    name.replace(is_foreign, "-").trim_start_matches('-').to_owned()
}

fn workspace(given: Option<&Path>) -> Result<String, WrapError> {
    whole_path(&aee_supervisor::workspace(given)?)
}

/// Returns a path that holds in any directory. Links stay, so that it follows what the user points them at.
fn whole_path(path: &Path) -> Result<String, WrapError> {
    let unusable = |error| WrapError::File(path.to_owned(), error);
    let has_climb = path.components().any(|part| part == std::path::Component::ParentDir);
    let whole = if has_climb { path.canonicalize() } else { std::path::absolute(path) };
    let whole = whole.map_err(unusable)?.into_os_string();
    whole.into_string().map_err(|_| unusable(io::Error::other("its path is not UTF-8")))
}
