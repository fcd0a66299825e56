//! Reads the files of a scenario or an adapter, from the executable or from disk.
//!
//! Files on disk must be small UTF-8 texts. A byte order mark is dropped and line ends become `\n`.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use include_dir::Dir;
use serde::de::DeserializeOwned;

use crate::Error;

/// A script is passed as one argument, which Linux caps at 128 KiB, and a sandbox may quote it once more.
const MAX_FILE_BYTES: u64 = 24 << 10;

/// The text files of one folder, held in memory by file name.
pub struct Folder {
    pub path: PathBuf,
    pub name: String,
    pub files: BTreeMap<String, String>,
}

impl Folder {
    pub fn built_in(directory: &Dir<'_>) -> Self {
        let files =
            directory.files().filter_map(|file| Some((file_name(file.path()), file.contents_utf8()?.into())));
        Self { path: directory.path().to_owned(), name: file_name(directory.path()), files: files.collect() }
    }

    /// Reads those files of the folder at `path` whose names `wanted` accepts.
    pub fn read(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self, Error> {
        let real = path.canonicalize().map_err(|error| Error::in_file(path, error))?;
        let mut folder = Self { path: path.to_owned(), name: file_name(&real), files: BTreeMap::new() };
        for file in entries(path)?.into_iter().filter(|file| file.is_file() && wanted(&file_name(file))) {
            folder
                .files
                .insert(file_name(&file), read_text(&file).map_err(|error| Error::in_file(&file, error))?);
        }
        Ok(folder)
    }

    /// Parses one of the files as TOML.
    pub fn parse<T: DeserializeOwned>(&self, file: &str) -> Result<T, Error> {
        toml::from_str(self.get(file)?).map_err(|error| self.error(file, error))
    }

    pub fn get(&self, file: &str) -> Result<&str, Error> {
        self.files.get(file).map(String::as_str).ok_or_else(|| self.error(file, "this file is missing"))
    }

    pub fn error(&self, file: &str, reason: impl std::fmt::Display) -> Error {
        Error::in_file(&self.path.join(file), reason)
    }
}

/// Lists a directory in sorted order, leaving out names that start with a dot.
pub fn entries(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let listed = std::fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = listed.map_err(|error| Error::in_file(path, error))?;
    entries.retain(|entry| !file_name(entry).starts_with('.'));
    entries.sort();
    Ok(entries)
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn read_text(path: &Path) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if std::fs::File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(std::io::Error::other(format!("it is larger than {} KiB", MAX_FILE_BYTES >> 10)));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| std::io::Error::other("it is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
