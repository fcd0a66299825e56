//! `aee-shim learn`: runs a trusted command with all that is not denied allowed, and writes a policy for what it used.

mod environment;
mod files;
mod network;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use aee_denials::{CallLearner, PROBED_CALLS, Touch};
use aee_draft::Draft;
use aee_lang::{Effect, Evaluator, File, Policy, Source};
use aee_load::{Launch, LoadError, load_with};
use aee_output::say;
use aee_plan::quote;
use aee_supervisor::{Learner, Options, SETUP_FAILED};

const HEADING: &str = "# Learnt from one run of";

pub struct Lesson {
    pub output: PathBuf,
    /// Policies that the result uses, and whose rules it does not repeat.
    pub bases: Vec<PathBuf>,
    pub workspace: Option<PathBuf>,
    pub command: Vec<OsString>,
}

#[derive(Default)]
struct Notes {
    files: files::Used,
    network: network::Used,
    /// Each request, and whether it was let through.
    calls: BTreeSet<(String, bool)>,
}

#[derive(Default)]
struct Notebook(Mutex<Notes>);

impl Notebook {
    fn open(&self) -> MutexGuard<'_, Notes> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl CallLearner for Notebook {
    fn file(&self, touch: Touch<'_>) {
        self.open().files.note(&touch);
    }

    fn call(&self, name: &str, request: &str) -> bool {
        let goes_on = !PROBED_CALLS.contains(&name);
        self.open().calls.insert((request.to_owned(), goes_on));
        goes_on
    }
}

impl Learner for Notebook {
    fn network(&self, event: &aee_gateway::Event<'_>) {
        self.open().network.note(event);
    }
}

/// What the policy being written already allows.
pub(crate) struct Given<'a> {
    evaluator: Evaluator<'a>,
    places: aee_files::Places,
}

impl Given<'_> {
    fn allows(&self, request: &str) -> bool {
        let requests = aee_lang::request(&Source::new("request", request));
        requests
            .is_ok_and(|all| all.iter().all(|request| self.evaluator.decide(request).effect == Effect::Allow))
    }
}

/// Returns the command's exit status. `show` is given what is wrong with a policy.
pub fn learn(lesson: &Lesson, show: impl Fn(&LoadError)) -> u8 {
    let load = |text: String| {
        let file = File {
            id: "<learn>".to_owned(),
            name: "learn".to_owned(),
            bytes: format!("aee 1\n{text}").into(),
        };
        let launch = load_with(&lesson.bases, Some(file)).inspect_err(&show).map_err(|_| None)?;
        let source_only = || Some("learn needs the source of its -p, and not a built plan".to_owned());
        launch.policy.clone().map(|policy| (launch, policy)).ok_or_else(source_only)
    };
    run(lesson, &load).unwrap_or_else(|why| {
        why.iter().for_each(say);
        SETUP_FAILED
    })
}

type Loaded = Result<(Launch, Policy), Option<String>>;

fn run(lesson: &Lesson, load: &dyn Fn(String) -> Loaded) -> Result<u8, Option<String>> {
    let workspace =
        aee_supervisor::workspace(lesson.workspace.as_deref()).map_err(|error| error.to_string())?;
    let resolve = |path: &Path| aee_files::try_resolve(path).map_err(|fault| fault.to_string());
    let places = aee_files::Places::new(workspace, resolve(&aee_supervisor::home())?.path);
    places.repository.check().map_err(|fault| fault.to_string())?;
    let (Launch { controls, .. }, bases) = load(String::new())?;
    let output = resolve(&std::path::absolute(&lesson.output).map_err(|error| error.to_string())?)?;
    let folder = output.path.parent().filter(|folder| folder.is_dir() && !output.path.is_dir());
    let folder = folder.ok_or_else(|| {
        format!("cannot write {}: it is no file in a directory that exists", lesson.output.display())
    })?;
    let controls = controls.iter().map(|file| resolve(file)).collect::<Result<Vec<_>, _>>()?;
    if controls.iter().any(|file| file.path == output.path) {
        return Err(Some(format!(
            "{} is one of the policies to build on; name a new file",
            lesson.output.display()
        )));
    }
    if std::fs::read_to_string(&output.path)
        .is_ok_and(|text| !text.trim().is_empty() && !text.contains(HEADING))
    {
        return Err(Some(format!(
            "{} exists, and learn did not write it; name a new file",
            lesson.output.display()
        )));
    }
    let modules = if lesson.bases.is_empty() {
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
        load([modules, &files::everything(&places), &network::everything()].concat())?;

    say(
        "learning: only `deny` rules, such as std.protect's, confine the command, so run only what you trust",
    );
    let notebook = Arc::new(Notebook::default());
    let (workspace, command, learner) =
        (lesson.workspace.clone(), lesson.command.clone(), Some(Arc::clone(&notebook) as _));
    let status = aee_supervisor::run(&Options {
        workspace,
        command,
        learner,
        trace: true,
        ..Options::new(plan, controls)
    });
    let notes = std::mem::take(&mut *notebook.open());
    if notes.files.is_empty() {
        return Ok(status);
    }

    let text = |path: &Path| path.to_string_lossy().into_owned();
    let (workspace, home) = (text(&places.workspace), text(&places.home));
    let repository = places.repository.directories().iter().map(|path| text(path)).collect();
    let evaluator = Evaluator::new(
        &policy,
        aee_lang::Places { workspace, home, repository, variables: Default::default() },
    );
    let uses = lesson.bases.iter().map(|base| format!("use {}\n", from(folder, base)));
    let written = write(
        notes,
        &Given { evaluator, places },
        &lesson.command,
        &uses.chain([modules.to_owned()]).collect::<String>(),
    );
    std::fs::write(&output.path, written.text.trim_end().to_owned() + "\n")
        .map_err(|error| format!("cannot write {}: {error}", lesson.output.display()))?;
    let Draft { rules, undecided, .. } = written;
    say(format!(
        "wrote {} (rules: {rules}, left as comments for you to decide: {undecided})",
        lesson.output.display()
    ));
    if status != 0 {
        say(format!("the command ended with status {status}, so it may not have used all that it needs"));
    }
    Ok(status)
}

fn write(notes: Notes, given: &Given<'_>, command: &[OsString], uses: &str) -> Draft {
    let program =
        command.first().map(|word| aee_plan::printable(&word.to_string_lossy())).unwrap_or_default();
    let mut draft =
        Draft::new(format!("aee 1\n\n{HEADING} {program}. Read it before you rely on it.\n\n{uses}"));
    notes.files.write(given, &mut draft);
    draft.paragraph();
    let kept_outside = notes.network.write(given, &mut draft);
    draft.paragraph();
    environment::write(
        given,
        command,
        notes.files.read_in(&given.places.workspace),
        &kept_outside,
        &mut draft,
    );
    for (request, went_on) in notes.calls {
        match went_on {
            true => draft.rule(format!("allow {request}")),
            false => draft.offer(format!("allow {request}"), "tried, and refused while learning too"),
        }
    }
    draft
}

/// How a file in `folder` names `base`. One that is no file is a built-in module.
fn from(folder: &Path, base: &Path) -> String {
    let Ok(real) = base.canonicalize() else { return base.to_string_lossy().into_owned() };
    quote(
        &real
            .strip_prefix(folder)
            .map_or_else(|_| real.clone(), |rest| Path::new(".").join(rest))
            .to_string_lossy(),
    )
}
