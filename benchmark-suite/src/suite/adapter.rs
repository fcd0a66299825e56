//! Adapters: how each sandbox is started for each intent. The built-in ones are folders like anyone's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use include_dir::{Dir, include_dir};
use serde::Deserialize;

use super::folder::Folder;
use crate::Error;

static BUILT_IN: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/adapters");
const NAMES: [&str; 6] = [CONTROL, OURS, "bubblewrap", "srt", "sandlock", "nono"];
pub const CONTROL: &str = "none";
pub const OURS: &str = "aee";
const FILE: &str = "adapter.toml";
pub const LAUNCH: &str = "launch.sh";

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    #[serde(skip)]
    pub name: String,
    /// `launch.sh`, and the configuration.
    #[serde(skip)]
    pub files: BTreeMap<String, String>,
    #[serde(default)]
    pub programs: Vec<String>,
    /// A shell command that prints it.
    #[serde(default)]
    pub version: String,
    /// How to install it.
    #[serde(default)]
    pub install: String,
    #[serde(default)]
    pub notes: String,
}

impl Adapter {
    pub fn chosen(sandboxes: &[String], plugs: &[String]) -> Result<Vec<Self>, Error> {
        let all = NAMES.into_iter().filter(|_| sandboxes.is_empty() && plugs.is_empty());
        let mut adapters: Vec<Self> = Vec::new();
        let named = all.chain(sandboxes.iter().map(String::as_str)).map(Self::named);
        for adapter in named.chain(plugs.iter().map(|plug| Self::plugged(plug))) {
            let adapter = adapter?;
            match adapters.iter().find(|other| other.name == adapter.name) {
                None => adapters.push(adapter),
                Some(other) if other.files == adapter.files => {}
                Some(_) => return Err(Error::Usage(format!("two sandboxes are named {}", adapter.name))),
            }
        }
        Ok(adapters)
    }

    pub fn named(word: &str) -> Result<Self, Error> {
        match BUILT_IN.get_dir(word).filter(|_| NAMES.contains(&word)) {
            Some(directory) => Self::of(Folder::built_in(directory)),
            None if word.contains('/') => Self::of(Folder::read(Path::new(word), |_| true)?)?.foreign(),
            None => Err(Error::Usage(format!(
                "there is no sandbox {word}; there are {}, and an adapter's folder is written as ./{word}",
                NAMES.join(", ")
            ))),
        }
    }

    fn of(mut folder: Folder) -> Result<Self, Error> {
        folder.get(LAUNCH)?;
        let settings = if folder.files.contains_key(FILE) { folder.parse(FILE)? } else { Self::default() };
        folder.files.remove(FILE);
        Ok(Self { name: folder.name, files: folder.files, ..settings })
    }

    fn plugged(plug: &str) -> Result<Self, Error> {
        let parts = plug
            .split_once('=')
            .and_then(|(name, command)| Some((name, command.split_whitespace().next()?, command)));
        let (name, program, command) = parts
            .filter(|(name, ..)| !name.is_empty() && !name.contains(char::is_whitespace))
            .ok_or_else(|| Error::Usage(format!("--plug takes NAME=COMMAND, not {plug:?}")))?;
        // The lab has its own directory, so the program is started by the name that it gets there.
        let short = program.rsplit('/').next().unwrap_or(program);
        let launch = format!("exec {} \"$@\"\n", command.trim().replacen(program, short, 1));
        let (files, version) = ([(LAUNCH.into(), launch)].into(), format!("{short} --version"));
        Self { name: name.into(), files, programs: vec![program.into()], version, ..Self::default() }
            .foreign()
    }

    /// These two names mean something in a report.
    fn foreign(self) -> Result<Self, Error> {
        let taken = Error::Usage(format!("the name {} is taken by a built-in sandbox", self.name));
        if [CONTROL, OURS].contains(&self.name.as_str()) { Err(taken) } else { Ok(self) }
    }

    /// The programs that the lab's own `PATH` would not find, or why the sandbox cannot run.
    pub fn programs_to_bring(&self) -> Result<Vec<PathBuf>, String> {
        let search = std::env::var_os("PATH").unwrap_or_default();
        let directories: Vec<_> =
            crate::own_directory().into_iter().chain(std::env::split_paths(&search)).collect();
        let mut brought = Vec::new();
        for name in &self.programs {
            let in_lab = || {
                std::env::split_paths(aee_lab::PATH).map(|place| place.join(name)).find(|path| path.is_file())
            };
            let found = match name.contains('/') {
                true => std::path::absolute(name).ok().filter(|path| path.is_file()),
                false => directories
                    .iter()
                    .map(|place| place.join(name))
                    .find(|path| path.is_file())
                    .or_else(in_lab),
            };
            let how = if self.install.is_empty() { String::new() } else { format!(" ({})", self.install) };
            let found = found.ok_or_else(|| format!("{name} is not installed{how}"))?;
            let real = found.canonicalize().ok();
            // A system program stays where it is, since a security module may know it by its path.
            if name.contains('/')
                || real != in_lab().and_then(|path| path.canonicalize().ok())
                || !real.is_some_and(|real| real.starts_with("/usr"))
            {
                brought.push(found);
            }
        }
        Ok(brought)
    }
}
