//! Reads policies from the disk, and replaces files on it.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use aee_lang::{File, Files, MAX_FILE_BYTES};

#[derive(Default)]
pub struct Disk {
    /// Every path read, as it was reached: the sandbox must not change these, nor links on the way.
    pub paths_read: Vec<PathBuf>,
}

impl Disk {
    /// Reads a file named on the command line, or a built-in module.
    pub fn root(&mut self, path: &Path, name: String) -> io::Result<File> {
        match path.to_str().and_then(File::built_in) {
            // A file that happens to have a module's name is reached as ./std.NAME.
            Some(module) => Ok(module),
            None => self.file(path, name),
        }
    }

    fn file(&mut self, path: &Path, name: String) -> io::Result<File> {
        let bytes = read_at_most(path, MAX_FILE_BYTES)?;
        // A pipe has no real path.
        let real = fs::canonicalize(path);
        if real.is_ok() {
            self.paths_read.push(std::path::absolute(path)?);
        }
        Ok(File { id: real.as_deref().unwrap_or(path).to_string_lossy().into_owned(), name, bytes })
    }
}

impl Files for Disk {
    fn read(&mut self, from_id: &str, from_name: &str, path: &str) -> Result<File, String> {
        let beside = |file: &str| Path::new(file).parent().unwrap_or(Path::new("")).join(path);
        let name: PathBuf =
            beside(from_name).components().filter(|part| *part != Component::CurDir).collect();
        let path = beside(from_id);
        if fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
            return Err("it is not a regular file".to_owned());
        }
        self.file(&path, name.to_string_lossy().into_owned()).map_err(|error| error.to_string())
    }
}

/// Reads one byte past `limit`, so that the caller can tell that it was passed.
pub fn read_at_most(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// What a plan calls its root file. It leaves out the directory, so that a build does not depend on it.
pub fn base_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// By rename, so that nobody reads half of it, and a link at `path` is not written through.
pub fn replace_file(path: &Path, bytes: &[u8], permissions: Option<fs::Permissions>) -> io::Result<()> {
    let temporary = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file = fs::File::create_new(&temporary)?;
    let written =
        permissions.map_or(Ok(()), |kept| file.set_permissions(kept)).and_then(|()| file.write_all(bytes));
    written.and_then(|()| fs::rename(&temporary, path)).inspect_err(|_| drop(fs::remove_file(&temporary)))
}
