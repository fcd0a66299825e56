//! Records the packages that a lockfile pins, for `locked`.
//!
//! An error never quotes the file, since a link could have put any of the user's files in its place.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aee_vocabulary::{NameFolding, RegistryKind};

/// A larger lockfile is refused.
pub const MAX_BYTES: u64 = 64 << 20;
/// No more pins than this are implied by one lockfile.
const MAX_IMPLIED: usize = 1 << 16;

/// The packages and versions that one lockfile pins.
#[derive(Debug)]
pub struct Lock {
    pub kind: RegistryKind,
    version_match: VersionMatch,
    versions: HashMap<String, Vec<String>>,
    /// The pinned packages' own metadata needs these names and versions, which the file does not list.
    implied: Mutex<HashSet<(String, String)>>,
    /// These are the lockfile itself and the files that it includes.
    pub files: Vec<PathBuf>,
    /// Each entry is a URL that the file spells out, with its package and version.
    pub downloads: Vec<(String, String, String)>,
}

/// How a pin selects versions.
#[derive(Clone, Copy, Debug)]
pub enum VersionMatch {
    /// A pin selects only the version with the same text.
    Exact,
    /// A pin selects each version for which this function, given the pin and the version, returns true.
    Loose(fn(&str, &str) -> bool),
}

/// A lockfile that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Error {
    pub file: PathBuf,
    pub reason: String,
}

/// Says what is wrong with the text of a lockfile or of a registry's page.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

/// Adds the pins of one format to a lock.
pub(crate) type Parser = fn(&str, &mut Lock) -> Result<(), Malformed>;

impl Lock {
    pub(crate) fn new(path: &Path, kind: RegistryKind, version_match: VersionMatch) -> Self {
        Self {
            kind,
            version_match,
            versions: HashMap::new(),
            implied: Mutex::default(),
            files: vec![path.to_owned()],
            downloads: Vec::new(),
        }
    }

    /// Returns whether the file pins this version or, given none, any version. `name` must be as
    /// [`package_name`] gives it.
    pub fn holds(&self, name: &str, version: Option<&str>) -> bool {
        let mut pins = self.versions.get(name).into_iter().flatten();
        pins.any(|pin| match (version, self.version_match) {
            (None, _) => true,
            (Some(version), VersionMatch::Exact) => pin == version,
            (Some(version), VersionMatch::Loose(selects)) => selects(pin, version),
        }) || version.is_some_and(|version| self.implies(name, version))
    }

    /// Returns the names that the file pins.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.versions.keys().map(String::as_str)
    }

    /// Returns each name that the file pins, with each of its versions.
    pub fn pins(&self) -> impl Iterator<Item = (&str, &str)> {
        self.versions
            .iter()
            .flat_map(|(name, pins)| pins.iter().map(move |pin| (name.as_str(), pin.as_str())))
    }

    /// Pins a version that the registry's metadata of a pinned package needs, such as a POM's parent.
    pub fn imply(&self, name: &str, version: &str) {
        if let Ok(mut implied) = self.implied.lock()
            && implied.len() < MAX_IMPLIED
        {
            implied.insert((name.to_owned(), version.to_owned()));
        }
    }

    fn implies(&self, name: &str, version: &str) -> bool {
        self.implied.lock().is_ok_and(|implied| implied.contains(&(name.to_owned(), version.to_owned())))
    }

    pub(crate) fn parse(&mut self, path: &Path, parser: Parser) -> Result<(), Error> {
        parser(&read_text(path)?, self).map_err(|Malformed(reason)| Error { file: path.to_owned(), reason })
    }

    /// Records a pinned version, and those of its download `urls` that are HTTP or HTTPS.
    pub(crate) fn pin<'a>(&mut self, name: &str, version: &str, urls: impl IntoIterator<Item = &'a str>) {
        let name = package_name(self.kind, name);
        let urls = urls.into_iter().filter(|url| url.starts_with("http"));
        self.downloads.extend(urls.map(|url| (url.to_owned(), name.clone(), version.to_owned())));
        self.versions.entry(name).or_default().push(version.to_owned());
    }
}

/// Returns the file's name and what follows its last dot, both in lower case.
pub(crate) fn name_and_extension(path: &Path) -> (String, String) {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    let extension = name.rsplit('.').next().unwrap_or_default().to_owned();
    (name, extension)
}

/// Returns a package's name as the registry's index has it.
pub fn package_name(kind: RegistryKind, name: &str) -> String {
    match kind.row().name_folding {
        NameFolding::CaseAndSeparators => {
            let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
            words.join("-").to_ascii_lowercase()
        }
        NameFolding::Case => name.to_ascii_lowercase(),
        NameFolding::Exact => name.to_owned(),
    }
}

/// Reads a file, with `\n` for its line ends and no byte-order mark.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let error = |reason: &dyn std::fmt::Display| Error { file: path.to_owned(), reason: reason.to_string() };
    let mut options = File::options();
    // A named pipe in its place must not hold up the launch.
    #[cfg(unix)]
    {
        use rustix::fs::OFlags;
        let flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        std::os::unix::fs::OpenOptionsExt::custom_flags(&mut options, flags.bits().cast_signed());
    }
    let file = options.read(true).open(path).map_err(|reason| error(&reason))?;
    let metadata = file.metadata().map_err(|reason| error(&reason))?;
    if !metadata.is_file() {
        return Err(error(&"it is not a regular file"));
    }
    if metadata.len() > MAX_BYTES {
        return Err(error(&format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes).map_err(|reason| error(&reason))?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| error(&"it is not UTF-8 text; save it as UTF-8"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    match text.lines().position(|line| line.starts_with("<<<<<<< ")) {
        Some(line) => Err(error(&format!("line {} starts a merge conflict; resolve it", line + 1))),
        None => Ok(text),
    }
}
