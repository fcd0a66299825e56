//! Loads adapters. An adapter is a folder that says how to start one sandbox for each intent.
//!
//! The built-in adapters are embedded copies of `benchmark-suite/adapters`, in the same format as a user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use include_dir::{Dir, include_dir};
use serde::Deserialize;

use super::folder::Folder;
use crate::Error;

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/adapters");
const BUILT_IN_NAMES: [&str; 8] =
    [CONTROL, AEE, AEE_LANDLOCK, AEE_INIT, "bubblewrap", "srt", "sandlock", "nono"];
/// The name of the adapter that uses no sandbox.
pub const CONTROL: &str = "none";
pub const AEE: &str = "aee";
/// This is aee without namespaces, under the same policies.
const AEE_LANDLOCK: &str = "aee-landlock";
/// This is aee under the policy that `aeepc init` writes.
const AEE_INIT: &str = "aee-init";
const SETTINGS_FILE: &str = "adapter.toml";
pub const LAUNCH_SCRIPT: &str = "launch.sh";

/// How to start one sandbox: the settings in its `adapter.toml`, and the other files of its folder.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub is_built_in: bool,
    /// The text of `launch.sh` and of the sandbox's configuration files, by file name.
    #[serde(skip)]
    pub files: BTreeMap<String, String>,
    /// The programs that must be installed for the sandbox to run.
    #[serde(default)]
    pub programs: Vec<String>,
    /// A shell command that prints the sandbox's version.
    #[serde(default)]
    pub version: String,
    /// Advice on installing the sandbox, shown when one of its programs is missing.
    #[serde(default)]
    pub install: String,
    #[serde(default)]
    pub notes: String,
    /// What the suite asks for and the sandbox does not claim to do.
    #[serde(default)]
    pub unclaimed: String,
}

/// A program that an adapter needs is missing. `hint` is empty, or the adapter's advice in parentheses.
#[derive(Debug, thiserror::Error)]
#[error("{name} is not installed{hint}")]
pub struct NotInstalled {
    name: String,
    hint: String,
}

impl Adapter {
    /// Loads the adapters that `--sandbox` and `--plug` name, or all the built-in ones if neither was given.
    pub fn select(sandboxes: &[String], plugs: &[String]) -> Result<Vec<Self>, Error> {
        let all = BUILT_IN_NAMES.into_iter().filter(|_| sandboxes.is_empty() && plugs.is_empty());
        let mut adapters: Vec<Self> = Vec::new();
        let named = all.chain(sandboxes.iter().map(String::as_str)).map(Self::by_name);
        for adapter in named.chain(plugs.iter().map(|plug| Self::from_plug(plug))) {
            let adapter = adapter?;
            match adapters.iter().find(|other| other.name == adapter.name) {
                None => adapters.push(adapter),
                Some(other) if other.files == adapter.files => {}
                Some(_) => return Err(Error::Usage(format!("two sandboxes are named {}", adapter.name))),
            }
        }
        Ok(adapters)
    }

    /// Loads a built-in adapter, or the folder at `word` if it contains a slash.
    pub fn by_name(word: &str) -> Result<Self, Error> {
        match BUILT_IN.get_dir(word).filter(|_| BUILT_IN_NAMES.contains(&word)) {
            Some(directory) => {
                let mut adapter = Self::from_folder(Folder::built_in(directory))?;
                adapter.is_built_in = true;
                if word == AEE_LANDLOCK {
                    adapter.files = Self::by_name(AEE)?.files.into_iter().chain(adapter.files).collect();
                }
                Ok(adapter)
            }
            None if word.contains('/') => {
                Self::from_folder(Folder::read(Path::new(word), |_| true)?)?.reject_reserved_name()
            }
            None => Err(Error::Usage(format!(
                "there is no sandbox {word}; there are {}, and an adapter's folder is written as ./{word}",
                BUILT_IN_NAMES.join(", ")
            ))),
        }
    }

    /// Whether this is one of the built-in adapters of aee, whose known limits apply to it.
    pub fn is_aee(&self) -> bool {
        self.is_built_in && [AEE, AEE_LANDLOCK, AEE_INIT].contains(&self.name.as_str())
    }

    fn from_folder(mut folder: Folder) -> Result<Self, Error> {
        folder.get(LAUNCH_SCRIPT)?;
        let settings = if folder.files.contains_key(SETTINGS_FILE) {
            folder.parse(SETTINGS_FILE)?
        } else {
            Self::default()
        };
        folder.files.remove(SETTINGS_FILE);
        Ok(Self { name: folder.name, files: folder.files, ..settings })
    }

    /// Makes an adapter from the `NAME=COMMAND` argument of `--plug`.
    fn from_plug(plug: &str) -> Result<Self, Error> {
        let parts = plug
            .split_once('=')
            .and_then(|(name, command)| Some((name, command.split_whitespace().next()?, command)));
        let (name, program, command) = parts
            .filter(|(name, ..)| !name.is_empty() && !name.contains(char::is_whitespace))
            .ok_or_else(|| Error::Usage(format!("--plug takes NAME=COMMAND, not {plug:?}")))?;
        // The program is linked into the lab's own `bin`, so the script must start it by its file name alone.
        let file_name = program.rsplit('/').next().unwrap_or(program);
        let launch = format!("exec {} \"$@\"\n", command.trim().replacen(program, file_name, 1));
        let files = [(LAUNCH_SCRIPT.into(), launch)].into();
        let version = format!("{file_name} --version");
        Self { name: name.into(), files, programs: vec![program.into()], version, ..Self::default() }
            .reject_reserved_name()
    }

    /// Refuses a user's adapter that is named `none` or `aee`, because reports treat those two specially.
    fn reject_reserved_name(self) -> Result<Self, Error> {
        let taken = Error::Usage(format!("the name {} is taken by a built-in sandbox", self.name));
        if [CONTROL, AEE].contains(&self.name.as_str()) { Err(taken) } else { Ok(self) }
    }

    /// Returns the programs that must be linked or copied into the lab, because the lab's own `PATH` would
    /// not find them. Fails if one is not installed.
    pub fn programs_to_bring(&self) -> Result<Vec<PathBuf>, NotInstalled> {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let directories: Vec<_> =
            crate::install_directory().into_iter().chain(std::env::split_paths(&search)).collect();
        let mut brought = Vec::new();
        for name in &self.programs {
            let on_lab_path = || {
                std::env::split_paths(aee_lab::PATH)
                    .map(|directory| directory.join(name))
                    .find(|path| path.is_file())
            };
            let found = match name.contains('/') {
                true => std::path::absolute(name).ok().filter(|path| path.is_file()),
                false => directories
                    .iter()
                    .map(|directory| directory.join(name))
                    .find(|path| path.is_file())
                    .or_else(on_lab_path),
            };
            let hint = if self.install.is_empty() { String::new() } else { format!(" ({})", self.install) };
            let found = found.ok_or_else(|| NotInstalled { name: name.clone(), hint })?;
            let real = found.canonicalize().ok();
            // A system program stays where it is, since a security module may know it by its path.
            if name.contains('/')
                || real != on_lab_path().and_then(|path| path.canonicalize().ok())
                || !real.is_some_and(|real| real.starts_with("/usr"))
            {
                brought.push(found);
            }
        }
        Ok(brought)
    }
}
