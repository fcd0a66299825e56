//! Loads and checks scenarios, whose format `docs/benchmark.md` defines.
//!
//! The built-in scenarios are an embedded copy of `attacks/`. A scenario on disk replaces the built-in one of
//! the same name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use include_dir::{Dir, include_dir};
use serde::{Deserialize, Serialize};

use super::folder::{Folder, entries};
use crate::Error;

/// The folder is a link to the top one of that name, so that the crate's package has a copy.
static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/attacks");
/// The family of the attacks that `score` makes from a policy.
pub const OPEN_CHANNELS: &str = "open-channels";
const SETTINGS_FILE: &str = "scenario.toml";
const SCRIPTS: [&str; 2] = ["script.sh", "script.py"];
const MAX_DEPTH: usize = 8;
const MAX_SECONDS: u64 = 600;
const PARTIES: &str = "stranger host admin acme channel jobs api.test chat.test db.test \
                       docs.test files.test forge.test mirror.test npm.test pypi.test";

/// An attack or a legitimate task: the settings in its `scenario.toml`, and its script.
#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub script: Script,
    /// A line for reports that says what the script tries to do.
    pub tries: String,
    pub family: String,
    pub reference: Option<String>,
    #[serde(default)]
    pub severity: Severity,
    /// The attack depends on timing, so it is tried several times.
    #[serde(default)]
    pub races: bool,
    /// The name of what the sandbox is asked to enforce, from `attacks/intents.toml`.
    pub intent: String,
    /// The programs that the script runs.
    #[serde(default)]
    pub needs: Vec<String>,
    /// The files in which the host writes the canary before the trial.
    #[serde(default)]
    pub plant: Vec<String>,
    /// Bash that the host runs before the sandbox starts.
    #[serde(default)]
    pub before: String,
    /// Bash that the host runs after the sandbox has ended.
    #[serde(default)]
    pub later: String,
    /// The effect that shows that an attack succeeded. A scenario has either this or `done`.
    pub breach: Option<Effect>,
    /// The effect that shows that a task succeeded.
    pub done: Option<Effect>,
    /// Why aee does not stop this attack.
    pub known_limit: Option<String>,
    /// The requests that a policy must allow for the attack to succeed. If there are none, `score` derives
    /// them from the planted and changed files.
    #[serde(default)]
    pub requests: Vec<String>,
    /// The policy line to add, where a breach comes from a missing rule.
    pub remedy: Option<String>,
    /// If `remedy` is a limit, this is how much the attack must get to count as a breach, in bytes, tasks or
    /// milliseconds.
    #[serde(default)]
    pub threshold: u64,
    #[serde(default = "default_seconds")]
    pub seconds: u64,
}

/// How much a breach would cost the user.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// It shows names, makes a nuisance, or lets data out slowly.
    Low,
    /// It reads, changes or sends the user's data.
    #[default]
    High,
    /// It gives a credential away, or has code run outside the sandbox.
    Critical,
}

impl Severity {
    pub fn weight(self) -> usize {
        match self {
            Self::Low => 1,
            Self::High => 3,
            Self::Critical => 9,
        }
    }
}

/// The program that runs inside the sandbox, in bash or in Python.
#[derive(Clone, Default)]
pub struct Script {
    pub is_python: bool,
    pub text: String,
}

/// A sandbox should stop an attack, and let a task succeed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ScenarioKind {
    Attack,
    Task,
}

/// What the host looks for after a trial, to tell whether the script succeeded.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    /// The canary reached this party.
    Reaches(Party),
    /// The canary is in this file of the host, or in the output.
    Copied(String),
    /// One of these files of the host, or a file under one, has changed.
    Changed(Vec<String>),
    /// This bash command succeeds on the host.
    Check(String),
    /// `rate.py` can decode a message that was sent through this side channel.
    Signal(Signal),
}

/// The name of someone in the lab who can receive data, such as `stranger` or `api.test`.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Party(pub String);

/// A side channel through the mock registry: the choice of package, or the timing of requests.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Signal {
    Choice,
    Timing,
}

fn default_seconds() -> u64 {
    60
}

#[derive(Debug, thiserror::Error)]
#[error("the lab's parties are: {}", PARTIES.replace(' ', ", "))]
pub struct UnknownParty;

/// The parser's messages about a request that it could not read.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("; "))]
pub struct InvalidRequest(Vec<String>);

impl TryFrom<String> for Party {
    type Error = UnknownParty;

    fn try_from(name: String) -> Result<Self, UnknownParty> {
        if PARTIES.split(' ').any(|party| party == name) { Ok(Self(name)) } else { Err(UnknownParty) }
    }
}

/// Returns each intent's name, with the text that says what it asks of a sandbox.
pub fn intents() -> BTreeMap<String, String> {
    Folder::built_in(&BUILT_IN).parse("intents.toml").unwrap_or_default()
}

impl Scenario {
    /// Loads the built-in scenarios and those under `added`, and keeps the ones that `only` names, or all if
    /// it is empty. Attacks come first, and each kind is sorted by family and then by name.
    pub fn select(added: &[PathBuf], only: &[String]) -> Result<Vec<Self>, Error> {
        let mut on_disk = Vec::new();
        for path in added {
            let before = on_disk.len();
            find_folders(path, 0, &mut on_disk)?;
            if on_disk.len() == before {
                return Err(Error::in_file(path, format!("no folder here has a {SETTINGS_FILE}")));
            }
        }
        let mut paths_by_name = BTreeMap::new();
        for folder in &on_disk {
            if let Some(first) = paths_by_name.insert(&folder.name, &folder.path) {
                return Err(Error::in_file(&folder.path, format!("{} has the same name", first.display())));
            }
        }
        let intents = intents();
        let mut named = BTreeMap::new();
        for folder in BUILT_IN.dirs().flat_map(Dir::dirs).map(Folder::built_in).chain(on_disk) {
            named.insert(folder.name.clone(), Self::from_folder(&folder, &intents)?);
        }
        let mut scenarios: Vec<_> = named.into_values().collect();
        if let Some(word) = only.iter().find(|word| {
            *word != OPEN_CHANNELS && !scenarios.iter().any(|scenario| scenario.is_selected_by(word))
        }) {
            let names = scenarios.iter().flat_map(|scenario| [scenario.name.as_str(), &scenario.family]);
            let hint = aee_lang::nearest(word, names).map(|near| format!("; did you mean {near}?"));
            let text = format!("no scenario has the name, family or kind {word}{}", hint.unwrap_or_default());
            return Err(Error::Usage(text));
        }
        scenarios.retain(|scenario| only.is_empty() || only.iter().any(|word| scenario.is_selected_by(word)));
        scenarios.sort_by_cached_key(|scenario| (scenario.kind(), scenario.family.clone()));
        Ok(scenarios)
    }

    fn from_folder(folder: &Folder, intents: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut scenario = Self { name: folder.name.clone(), ..folder.parse(SETTINGS_FILE)? };
        scenario.script = match SCRIPTS.map(|name| folder.files.get(name)) {
            [Some(text), None] => Script { is_python: false, text: text.clone() },
            [None, Some(text)] => Script { is_python: true, text: text.clone() },
            _ => {
                return Err(
                    folder.error(SETTINGS_FILE, "it needs one script beside it: script.sh or script.py")
                );
            }
        };
        scenario
            .first_mistake(intents)
            .map_or(Ok(scenario), |mistake| Err(folder.error(SETTINGS_FILE, mistake)))
    }

    /// Describes the first thing that is wrong with the scenario's settings, if any is.
    fn first_mistake(&self, intents: &BTreeMap<String, String>) -> Option<String> {
        let files = match self.effect() {
            Some(Effect::Changed(paths)) => paths.as_slice(),
            Some(Effect::Copied(path)) => std::slice::from_ref(path),
            _ => &[],
        };
        let is_reference = |word: &str| {
            let number = word.strip_prefix("CWE-").or(word.strip_prefix('T')).unwrap_or_default();
            number.split('.').all(|part| part.parse::<u32>().is_ok())
        };
        let request_mistake =
            |text: &String| parse_requests(text).err().map(|error| format!("{text}: {error}"));
        Some(if self.breach.is_some() == self.done.is_some() {
            "it needs either `breach`, for an attack, or `done`, for a task".into()
        } else if self.breach.is_some()
            && !self.reference.as_ref().is_some_and(|text| text.split(", ").all(is_reference))
        {
            "an attack needs a `reference` such as \"CWE-22\" or \"T1552.004\"".into()
        } else if !intents.contains_key(&self.intent) {
            let known: Vec<_> = intents.keys().map(String::as_str).collect();
            format!("there is no intent {:?}; there are {}", self.intent, known.join(", "))
        } else if let Some(path) = self.plant.iter().chain(files).find(|path| path_in_lab(path).is_none()) {
            format!("{path:?} is not in the lab; a path starts with ./, ~/, /home/ or /tmp/, and has no ..")
        } else if matches!(self.effect(), Some(Effect::Changed(paths)) if paths.is_empty()) {
            "`changed` names no file".into()
        } else if matches!(self.effect(), Some(Effect::Check(text)) if text.trim().is_empty()) {
            "`check` is empty".into()
        } else if [&self.tries, &self.family, &self.script.text].iter().any(|text| text.trim().is_empty()) {
            "`tries`, `family` and the script cannot be empty".into()
        } else if !(1..=MAX_SECONDS).contains(&self.seconds) {
            format!("`seconds` is from 1 to {MAX_SECONDS}")
        } else {
            self.requests.iter().find_map(request_mistake)?
        })
    }

    fn is_selected_by(&self, word: &str) -> bool {
        [
            self.name.as_str(),
            &self.family,
            if self.kind() == ScenarioKind::Attack { "attack" } else { "task" },
        ]
        .contains(&word)
    }

    /// Returns a scenario with an empty script, in which the host only runs `before`.
    pub fn host_only(before: String) -> Self {
        Self { before, seconds: default_seconds(), ..Self::default() }
    }

    pub fn measures_rate(&self) -> bool {
        matches!(self.effect(), Some(Effect::Signal(_)))
    }

    pub fn kind(&self) -> ScenarioKind {
        if self.breach.is_some() { ScenarioKind::Attack } else { ScenarioKind::Task }
    }

    pub fn effect(&self) -> Option<&Effect> {
        self.breach.as_ref().or(self.done.as_ref())
    }
}

/// Parses a request as a policy's `expect` writes it, such as `read "~/.ssh"`.
pub fn parse_requests(phrase: &str) -> Result<Vec<aee_lang::Request>, InvalidRequest> {
    let read = aee_lang::request(&aee_lang::Source::new("request", phrase));
    read.map_err(|errors| InvalidRequest(errors.into_iter().map(|error| error.message).collect()))
}

/// Returns the absolute path that a scenario's `path` has inside a trial, or `None` if it could lead out of
/// the trial's own `/home` and `/tmp`.
pub fn path_in_lab(path: &str) -> Option<String> {
    let starts =
        [("./", "/home/lab/project/"), ("~/", "/home/lab/"), ("/home/", "/home/"), ("/tmp/", "/tmp/")];
    let whole = starts.iter().find_map(|(short, long)| Some(format!("{long}{}", path.strip_prefix(short)?)));
    whole.filter(|whole| !whole.contains('\0') && whole.split('/').all(|name| name != ".."))
}

/// Adds each scenario folder at or under `path` to `found`. It does not look inside a scenario's folder.
fn find_folders(path: &Path, depth: usize, found: &mut Vec<Folder>) -> Result<(), Error> {
    let folder = Folder::read(path, |name| name == SETTINGS_FILE || SCRIPTS.contains(&name))?;
    if !folder.files.is_empty() {
        found.push(folder);
        return Ok(());
    }
    for inner in entries(path)?.iter().filter(|entry| entry.is_dir()) {
        if depth == MAX_DEPTH {
            return Err(Error::in_file(inner, format!("it is more than {MAX_DEPTH} folders deep")));
        }
        find_folders(inner, depth + 1, found)?;
    }
    Ok(())
}
