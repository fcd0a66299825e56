//! Implements `aee-shim learn`, which runs a trusted command and writes a policy for what it used.
//!
//! While it is observed, the command may do all that no `deny` rule forbids.

mod environment;
mod files;
mod network;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aee_denials::{CallLearner, FileUse, PROBED_CALLS};
use aee_draft::Draft;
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
    places: aee_files::Places,
}

impl BasePolicy<'_> {
    fn allows(&self, request: &str) -> bool {
        let requests = aee_lang::request(&Source::new("request", request));
        requests
            .is_ok_and(|all| all.iter().all(|request| self.evaluator.decide(request).effect == Effect::Allow))
    }
}

/// Runs the command, writes the policy, and returns the command's exit status. `show` is given each error in
/// a policy.
pub fn learn(options: &LearnOptions, show: impl Fn(&LoadError)) -> u8 {
    let load = |text: String| {
        let file = File {
            id: "<learn>".to_owned(),
            name: "learn".to_owned(),
            bytes: format!("aee 1\n{text}").into(),
        };
        let launch = load_with(&options.bases, Some(file)).inspect_err(&show).map_err(|_| None)?;
        let source_only = || Some("learn needs the source of its -p, and not a built plan".to_owned());
        launch.policy.clone().map(|policy| (launch, policy)).ok_or_else(source_only)
    };
    run(options, &load).unwrap_or_else(|why| {
        why.iter().for_each(say);
        SETUP_FAILED
    })
}

type Loaded = Result<(Launch, Policy), Option<String>>;

fn run(options: &LearnOptions, load: &dyn Fn(String) -> Loaded) -> Result<u8, Option<String>> {
    let workspace =
        aee_supervisor::workspace(options.workspace.as_deref()).map_err(|error| error.to_string())?;
    let resolve = |path: &Path| aee_files::try_resolve(path).map_err(|fault| fault.to_string());
    let places = aee_files::Places::new(workspace, resolve(&aee_supervisor::home())?.path);
    places.repository.check().map_err(|fault| fault.to_string())?;
    let (Launch { controls, .. }, bases) = load(String::new())?;
    let output = resolve(&std::path::absolute(&options.output).map_err(|error| error.to_string())?)?;
    let folder = output.path.parent().filter(|folder| folder.is_dir() && !output.path.is_dir());
    let folder = folder.ok_or_else(|| {
        format!("cannot write {}: it is no file in a directory that exists", options.output.display())
    })?;
    let controls = controls.iter().map(|file| resolve(file)).collect::<Result<Vec<_>, _>>()?;
    if controls.iter().any(|file| file.path == output.path) {
        return Err(Some(format!(
            "{} is one of the policies to build on; name a new file",
            options.output.display()
        )));
    }
    if std::fs::read_to_string(&output.path)
        .is_ok_and(|text| !text.trim().is_empty() && !text.contains(HEADING))
    {
        return Err(Some(format!(
            "{} exists, and learn did not write it; name a new file",
            options.output.display()
        )));
    }
    let modules = if options.bases.is_empty() {
        "use std.base\nuse std.protect\n"
    } else if bases
        .rules
        .iter()
        .any(|rule| matches!(rule.kind, aee_lang::Kind::Syscalls { .. }) && rule.effect == Effect::Allow)
    {
        ""
    } else {
        "use std.base\n"
    };
    let (_, policy) = load(modules.to_owned())?;
    let (Launch { plan, controls, .. }, _) =
        load([modules, &files::permissive_rules(&places), &network::permissive_rules()].concat())?;

    say(
        "learning: only `deny` rules, such as std.protect's, confine the command, so run only what you trust",
    );
    let observer = Arc::new(Observer::default());
    let (workspace, command, learner) =
        (options.workspace.clone(), options.command.clone(), Some(Arc::clone(&observer) as _));
    let status = aee_supervisor::run(&Options {
        workspace,
        command,
        learner,
        trace: true,
        ..Options::new(plan, controls)
    });
    let observations = std::mem::take(&mut *observer.observations());
    if observations.files.is_empty() {
        return Ok(status);
    }

    let text = |path: &Path| path.to_string_lossy().into_owned();
    let (workspace, home) = (text(&places.workspace), text(&places.home));
    let repository = places.repository.directories().iter().map(|path| text(path)).collect();
    let evaluator = Evaluator::new(
        &policy,
        aee_lang::Places { workspace, home, repository, variables: Default::default() },
    );
    let uses = options.bases.iter().map(|base| format!("use {}\n", use_target(folder, base)));
    let written = draft_policy(
        observations,
        &BasePolicy { evaluator, places },
        &options.command,
        &uses.chain([modules.to_owned()]).collect::<String>(),
    );
    std::fs::write(&output.path, written.text.trim_end().to_owned() + "\n")
        .map_err(|error| format!("cannot write {}: {error}", options.output.display()))?;
    let Draft { rules, undecided, .. } = written;
    say(format!(
        "wrote {} (rules: {rules}, left as comments for you to decide: {undecided})",
        options.output.display()
    ));
    if status != 0 {
        say(format!("the command ended with status {status}, so it may not have used all that it needs"));
    }
    Ok(status)
}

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
