//! Reads which packages a lockfile pins, for `locked`.
//!
//! What comes from git, a path or a workspace is left out. A message never quotes
//! the file: a link could have put any of the user's files in its place.

mod javascript;
mod requirements;
mod tables;

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use aee_plan::Service;
use rustix::fs::{Mode, OFlags};

pub use crate::tables::{MAX_TABLE_BYTES, tables};

pub const MAX_BYTES: u64 = 64 << 20;

#[derive(Debug, Default)]
pub struct Lock {
    versions: HashMap<String, Vec<String>>,
    /// The file itself, and those that it includes.
    pub files: Vec<PathBuf>,
    /// Each download that the file spells out, with its package and version.
    pub downloads: Vec<(String, String, String)>,
}

#[derive(Debug)]
pub struct Error {
    pub file: PathBuf,
    pub reason: String,
}

impl Lock {
    /// The file's name says which tool wrote it.
    pub fn read(path: &Path, service: Service) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let mut lock = Self { files: vec![path.to_owned()], ..Self::default() };
        let read = match (service, name.rsplit('.').next().unwrap_or_default()) {
            (Service::Npm, "json") => javascript::npm,
            (Service::Npm, "yaml" | "yml") => javascript::pnpm,
            (Service::Npm, _) => javascript::yarn,
            (Service::Pip, "lock" | "toml") if !name.starts_with("requirements") => tables::python,
            (Service::Pip, _) => return requirements::read(path, &mut lock).map(|()| lock),
            _ => tables::cargo,
        };
        read(&text(path)?, &mut lock).map_err(|reason| Error { file: path.to_owned(), reason })?;
        Ok(lock)
    }

    /// `name` is as [`package_name`] gives it. With no version, whether any is pinned.
    pub fn holds(&self, service: Service, name: &str, version: Option<&str>) -> bool {
        let pinned = self.versions.get(name).map_or(&[][..], Vec::as_slice);
        match version {
            None => !pinned.is_empty(),
            Some(version) if service == Service::Pip => {
                pinned.iter().any(|pin| requirements::admits(pin, version))
            }
            Some(version) => pinned.iter().any(|pin| pin == version),
        }
    }

    fn pin<'a>(
        &mut self,
        service: Service,
        name: &str,
        version: &str,
        urls: impl IntoIterator<Item = &'a str>,
    ) {
        let name = package_name(service, name);
        let urls = urls.into_iter().filter(|url| url.starts_with("http"));
        self.downloads.extend(urls.map(|url| (url.to_owned(), name.clone(), version.to_owned())));
        self.versions.entry(name).or_default().push(version.to_owned());
    }
}

/// As the registry's index has it.
pub fn package_name(service: Service, name: &str) -> String {
    match service {
        Service::Pip => {
            let words: Vec<_> = name.split(['-', '_', '.']).filter(|word| !word.is_empty()).collect();
            words.join("-").to_ascii_lowercase()
        }
        Service::Cargo => name.to_ascii_lowercase(),
        _ => name.to_owned(),
    }
}

/// With `\n` for line ends, and no byte-order mark.
fn text(path: &Path) -> Result<String, Error> {
    let error = |reason: &dyn std::fmt::Display| Error { file: path.to_owned(), reason: reason.to_string() };
    // A pipe in its place must not hold up the launch.
    let file = rustix::fs::open(path, OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty());
    let file = std::fs::File::from(file.map_err(|reason| error(&reason))?);
    let found = file.metadata().map_err(|reason| error(&reason))?;
    if !found.is_file() {
        return Err(error(&"it is not a regular file"));
    }
    if found.len() > MAX_BYTES {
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
