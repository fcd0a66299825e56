//! Implements `aee-shim learn`, which runs a trusted command and writes a policy for what it used.
//!
//! While it is observed, the command may do all that no `deny` rule forbids.

mod environment;
mod files;
mod network;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aee_denials::{CallLearner, FileUse, PROBED_CALLS};
use aee_draft::Draft;
use aee_files::{Places, try_resolve};
use aee_lang::{Effect, Evaluator, File, Policy, Source};
use aee_load::{Launch, LoadError, load_with};
use aee_output::say;
use aee_plan::quote;
use aee_supervisor::{Learner, Options, SETUP_FAILED};

/// This marks a file as one that `learn` wrote, and may therefore replace.
const HEADING: &str = "# Learnt from one run of";

/// The arguments of `aee-shim learn`.
pub struct LearnOptions {
    pub output: PathBuf,
    /// Policies that the result uses, and whose rules it does not repeat.
    pub bases: Vec<PathBuf>,
    pub workspace: Option<PathBuf>,
    pub command: Vec<OsString>,
}

/// Why no policy was written.
#[derive(Debug, thiserror::Error)]
enum LearnError {
    #[error(transparent)]
    Policy(#[from] LoadError),
    #[error("learn needs the source of its -p, and not a built plan")]
    BuiltPlan,
    #[error(transparent)]
    Workspace(#[from] aee_supervisor::Error),
    #[error(transparent)]
    Lookup(#[from] aee_files::IoFault),
    #[error(transparent)]
    OutputPath(io::Error),
    #[error("cannot write {}: it is no file in a directory that exists", .0.display())]
    OutputNotAFile(PathBuf),
    #[error("{} is one of the policies to build on; name a new file", .0.display())]
    OutputIsBase(PathBuf),
    #[error("{} exists, and learn did not write it; name a new file", .0.display())]
    OutputExists(PathBuf),
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
}

#[derive(Default)]
struct Observations {
    files: files::UsedFiles,
    network: network::UsedNetwork,
    /// Each system call that no rule allows, as a request, and whether it was let through.
    calls: BTreeSet<(String, bool)>,
}

/// Collects observations from the supervisor's threads.
#[derive(Default)]
struct Observer(Mutex<Observations>);

impl Observer {
    fn observations(&self) -> MutexGuard<'_, Observations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CallLearner for Observer {
    fn file(&self, file_use: FileUse<'_>) {
        self.observations().files.note(&file_use);
    }

    fn call(&self, name: &str, request: &str) -> bool {
        let goes_on = !PROBED_CALLS.contains(&name);
        self.observations().calls.insert((request.to_owned(), goes_on));
        goes_on
    }
}

impl Learner for Observer {
    fn network(&self, event: &aee_gateway::Event<'_>) {
        self.observations().network.note(event);
    }
}

/// The policy that the draft builds on. What it already allows needs no new rule.
pub(crate) struct BasePolicy<'a> {
    evaluator: Evaluator<'a>,
    places: Places,
}

impl<'a> BasePolicy<'a> {
    fn new(policy: &'a Policy, places: Places) -> Self {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let as_text = aee_lang::Places {
            programs: Some(aee_load::program_finder(&places.home, &places.workspace)),
            workspace: text(&places.workspace),
            home: text(&places.home),
            repository: places.repository.directories().iter().map(|path| text(path)).collect(),
            variables: Default::default(),
        };
        Self { evaluator: Evaluator::new(policy, as_text), places }
    }

    /// Returns whether the policy allows `request`, which is written as in an `expect` line.
    fn allows(&self, request: &str) -> bool {
        let requests = aee_lang::request(&Source::new("request", request));
        requests
            .is_ok_and(|all| all.iter().all(|request| self.evaluator.decide(request).effect == Effect::Allow))
    }
}

/// Runs the command, writes the policy, and returns the command's exit status. `show` is given each error in
/// a policy.
pub fn learn(options: &LearnOptions, show: impl Fn(&LoadError)) -> u8 {
    run(options).unwrap_or_else(|error| {
        match error {
            LearnError::Policy(error) => show(&error),
            other => say(other.to_string()),
        }
        SETUP_FAILED
    })
}

fn run(options: &LearnOptions) -> Result<u8, LearnError> {
    let workspace = aee_supervisor::workspace(options.workspace.as_deref())?;
    let places = Places::new(workspace, try_resolve(&aee_supervisor::home())?.path);
    places.repository.check()?;
    let (Launch { controls, .. }, bases) = load(options, "")?;
    let output = Output::check(&options.output, &controls)?;
    let modules = modules_to_use(options, &bases);
    let (_, policy) = load(options, modules)?;
    let permissive = [modules, &files::permissive_rules(&places), &network::permissive_rules()].concat();
    let (launch, _) = load(options, &permissive)?;

    let (status, observations) = observe(options, launch);
    if observations.files.is_empty() {
        return Ok(status);
    }

    let uses = options.bases.iter().map(|base| format!("use {}\n", use_target(&output.folder, base)));
    let base_policy = BasePolicy::new(&policy, places);
    let uses: String = uses.chain([modules.to_owned()]).collect();
    let Draft { text, rules, undecided, .. } =
        draft_policy(observations, &base_policy, &options.command, &uses);
    output
        .write(&(text.trim_end().to_owned() + "\n"))
        .map_err(|cause| LearnError::Write { path: options.output.clone(), cause })?;
    say(format!(
        "wrote {} (rules: {rules}, left as comments for you to decide: {undecided})",
        options.output.display()
    ));
    if status != 0 {
        say(format!("the command ended with status {status}, so it may not have used all that it needs"));
    }
    Ok(status)
}

/// Compiles the base policies together with `more_rules`.
fn load(options: &LearnOptions, more_rules: &str) -> Result<(Launch, Policy), LearnError> {
    let file = File {
        id: "<learn>".to_owned(),
        name: "learn".to_owned(),
        bytes: format!("aee 1\n{more_rules}").into(),
    };
    let launch = load_with(&options.bases, Some(file))?;
    let policy = launch.policy.clone().ok_or(LearnError::BuiltPlan)?;
    Ok((launch, policy))
}

/// The file to which the policy will be written, with its links resolved.
struct Output {
    path: PathBuf,
    folder: PathBuf,
}

impl Output {
    /// Checks, before the command runs, that writing to `given` would replace neither one of `base_files` nor
    /// a file that `learn` did not write.
    fn check(given: &Path, base_files: &[PathBuf]) -> Result<Self, LearnError> {
        let path = try_resolve(&std::path::absolute(given).map_err(LearnError::OutputPath)?)?.path;
        let folder = path.parent().filter(|folder| folder.is_dir() && !path.is_dir());
        let folder = folder.ok_or_else(|| LearnError::OutputNotAFile(given.to_owned()))?.to_owned();
        let base_files = base_files.iter().map(|file| try_resolve(file)).collect::<Result<Vec<_>, _>>()?;
        if base_files.iter().any(|file| file.path == path) {
            return Err(LearnError::OutputIsBase(given.to_owned()));
        }
        if std::fs::read_to_string(&path).is_ok_and(|text| !text.trim().is_empty() && !text.contains(HEADING))
        {
            return Err(LearnError::OutputExists(given.to_owned()));
        }
        Ok(Self { path, folder })
    }

    /// Writes the policy. An earlier one that differs is kept under a numbered name, since it may have been edited.
    fn write(&self, text: &str) -> io::Result<()> {
        if self.path.is_file()
            && std::fs::read(&self.path).is_ok_and(|old| !old.is_empty() && old != text.as_bytes())
        {
            let mut numbered =
                (1..u32::MAX).map(|number| self.path.with_added_extension(format!("~{number}~")));
            let backup =
                numbered.find(|path| path.symlink_metadata().is_err()).ok_or(io::ErrorKind::AlreadyExists)?;
            std::fs::copy(&self.path, &backup)?;
            say(format!("kept the earlier policy as {}", backup.display()));
        }
        std::fs::write(&self.path, text)
    }
}

/// Returns the `use` lines that the result needs besides its bases. No command starts without system calls,
/// so `std.base` is added unless the bases allow some.
fn modules_to_use(options: &LearnOptions, bases: &Policy) -> &'static str {
    let allows_syscalls = bases
        .rules
        .iter()
        .any(|rule| matches!(rule.kind, aee_lang::Kind::Syscalls { .. }) && rule.effect == Effect::Allow);
    if options.bases.is_empty() {
        "use std.base\nuse std.protect\n"
    } else if allows_syscalls {
        ""
    } else {
        "use std.base\n"
    }
}

/// Runs the command under the permissive policy. Returns its exit status, and what it used.
fn observe(options: &LearnOptions, Launch { plan, controls, .. }: Launch) -> (u8, Observations) {
    say(
        "learning: only `deny` rules, such as std.protect's, confine the command, so run only what you trust",
    );
    let observer = Arc::new(Observer::default());
    let status = aee_supervisor::run(&Options {
        workspace: options.workspace.clone(),
        command: options.command.clone(),
        learner: Some(Arc::clone(&observer) as _),
        trace: true,
        ..Options::new(plan, controls)
    });
    let observations = std::mem::take(&mut *observer.observations());
    (status, observations)
}

/// Returns the text of the learnt policy. `uses` holds its `use` lines.
fn draft_policy(
    observations: Observations,
    base_policy: &BasePolicy<'_>,
    command: &[OsString],
    uses: &str,
) -> Draft {
    let program =
        command.first().map(|word| aee_plan::printable(&word.to_string_lossy())).unwrap_or_default();
    let mut draft =
        Draft::new(format!("aee 1\n\n{HEADING} {program}. Read it before you rely on it.\n\n{uses}"));
    observations.files.write(base_policy, &mut draft);
    draft.paragraph();
    let secret_variables = observations.network.write(base_policy, &mut draft);
    draft.paragraph();
    environment::write(
        base_policy,
        command,
        observations.files.read_in(&base_policy.places.workspace),
        &secret_variables,
        &mut draft,
    );
    for (request, went_on) in observations.calls {
        match went_on {
            true => draft.rule(format!("allow {request}")),
            false => draft.offer(format!("allow {request}"), "tried, and refused while learning too"),
        }
    }
    draft
}

/// Returns how a `use` line in a policy in `folder` names `base`. A base that is not a file is a built-in
/// module.
fn use_target(folder: &Path, base: &Path) -> String {
    let Ok(real) = base.canonicalize() else { return base.to_string_lossy().into_owned() };
    quote(
        &real
            .strip_prefix(folder)
            .map_or_else(|_| real.clone(), |rest| Path::new(".").join(rest))
            .to_string_lossy(),
    )
}
